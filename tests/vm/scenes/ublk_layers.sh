# shellcheck shell=bash
# The store's sector, partitions that the kernel finds by itself, and the page caches above them.
truncate -s 32M disk.img
# One partition, from 1 MiB to 17 MiB, counted in sectors of 4 KiB.
printf '\x83\0\0\0\0\x01\0\0\0\x10\0\0' | dd of=disk.img bs=1 seek=450 conv=notrunc
printf '\x55\xaa' | dd of=disk.img bs=1 seek=510 conv=notrunc
drive=$(losetup --find --show --sector-size 4096 disk.img)

for driver in ublk fuse; do
    # A writer closes the partition, with no sync, while the stop waits for it. The device itself is held open too.
    device=$(weir attach "$drive" --name raced --via $driver --memory 16M --delay 1h)
    test "$(blockdev --getss "$device")" = 4096
    head -c 1M /dev/urandom >written
    exec 3>"${device}p1" 4>"$device"
    cat written >&3
    dd if=written bs=1M seek=20 conv=notrunc >&4
    weir stop raced 3>&- 4>&- &
    sleep 0.5
    exec 3>&- 4>&-
    wait $! || weir stop raced
    cmp -n 1M -i 0:1M written "$drive"
    cmp -n 1M -i 0:20M written "$drive"
    test ! -e "${device}p1"

    # A sync reaches a file system on a device-mapper device on the partition.
    device=$(weir attach "$drive" --name stacked --via $driver --memory 16M --delay 1h)
    dmsetup create --noudevsync upper --table "0 32768 linear ${device}p1 0"
    upper=/dev/$(basename /sys/class/block/"${device#/dev/}"p1/holders/*)
    mkfs.ext4 -qF -b4096 "$upper"
    mount "$upper" mnt
    echo "synced by way of $driver" >mnt/file
    weir sync stacked
    grep -qa "synced by way of $driver" "$drive"
    refused 'is busy' weir stop stacked
    umount mnt
    dmsetup remove --noudevsync upper
    weir stop stacked

    # Weir mounts that partition itself, and freezes it for a clone.
    weir mount "$drive" --partition 1 --name part --via $driver --memory 16M --delay 1h mnt
    echo "mounted by way of $driver" >>mnt/file
    mkdir -p copy
    weir clone part --name copy --via $driver copy
    cmp mnt/file copy/file
    weir stop copy
    weir stop mnt
    grep -qa "mounted by way of $driver" "$drive"
done
losetup --detach "$drive"
nothing_is_left
