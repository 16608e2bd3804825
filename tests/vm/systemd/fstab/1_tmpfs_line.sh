# shellcheck shell=bash
# A line of fstab that was written for tmpfs is mounted at boot.
systemctl start mnt-scratch.mount
test "$(stat -c '%a %u %g' /mnt/scratch)" = "1777 7 8"
test "$(key /mnt/scratch mount_point)" = /mnt/scratch
test ! -e /tmpfs
cp /payload /mnt/scratch
