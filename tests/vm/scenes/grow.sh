# shellcheck shell=bash
# A mounted ext4 grows while a file is open. A ublk device of this kernel cannot, and nothing changes.
weir mount --size 16M --name ram --via fuse mnt
exec 3>mnt/open
weir set ram --size 48M
for copy in 1 2 3 4 5 6; do cp ../payload mnt/$copy; done
sync mnt
dd if=mnt/6 bs=1M iflag=direct | cmp - ../payload
exec 3>&-
weir stop ram

weir attach disk.img --size 8M --name fixed --via ublk
refused 'Linux 6.16.*--via fuse' weir set fixed --size 16M
test "$(key fixed size_bytes) $(stat -c %s disk.img)" = "8388608 8388608"
weir stop fixed
nothing_is_left
