# shellcheck shell=bash
# ext4 on the kernel's NBD client, with two connections, on a cached block device.
"$WEIR" serve /dev/ram0 --name export --memory 4M --delay 1h --socket nbd.sock >uri &
eventually test -s uri
nbd-client -unix nbd.sock /dev/nbd0 -name export -connections 2
test "$(blockdev --getsize64 /dev/nbd0)" = "$(blockdev --getsize64 /dev/ram0)"
mkfs.ext4 -q /dev/nbd0
mount -o discard /dev/nbd0 mnt
cp ../payload mnt/kept
dd if=../payload of=mnt/deleted bs=1M oflag=direct
dd if=mnt/deleted bs=1M iflag=direct | cmp - ../payload
rm mnt/deleted
umount mnt
nbd-client -d /dev/nbd0

# The unmount has flushed, so the store is whole while the server still runs.
debugfs -R 'cat kept' /dev/ram0 | cmp - ../payload
weir stop export
wait $!
e2fsck -fn /dev/ram0
if dmesg | grep 'EXT4-fs error'; then exit 1; fi
nothing_is_left
