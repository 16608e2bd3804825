# shellcheck shell=bash
# This kernel sends FUSE requests again, so a mounted file system carries on while workers die.
weir mount disk.img --size 64M --memory 4M --name busy --via fuse mnt
test "$(key busy resends)" = true
survives_kills busy 6
e2fsck -fn disk.img
debugfs -R 'cat last' disk.img | cmp - ../payload
nothing_is_left
