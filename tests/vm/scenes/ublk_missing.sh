# shellcheck shell=bash
# A start that cannot work says why, and undoes its steps; auto goes on to the next driver.
refused 'cannot mount' weir mount --size 16M --via ublk -o no-such-option mnt
refused CAP_SYS_ADMIN setpriv --bounding-set -sys_admin "$WEIR" attach --size 1M --via ublk

sysctl kernel.io_uring_disabled=2
refused io_uring_disabled weir attach --size 1M --via ublk
sysctl kernel.io_uring_disabled=0

/busybox/rmmod ublk_drv
refused 'modprobe ublk_drv.*weir serve' weir attach --size 1M --via ublk
weir attach --size 1M --name other
test "$(key other route)" = fuse
weir stop other
/busybox/insmod /modules/*ublk_drv.ko
nothing_is_left
