# shellcheck shell=bash
# udev names a partition of an attached disk. It is left mounted, for the reboot to deal with.
device=$(in_session weir attach --size 16M --name parted --via fuse)
printf 'label-id: 0x12345678\n,\n' | sfdisk --quiet --lock "$device"
eventually test -b /dev/disk/by-partuuid/12345678-01
mkfs.ext4 -q "${device}p1"
mkdir /mnt/partition
mount "${device}p1" /mnt/partition
