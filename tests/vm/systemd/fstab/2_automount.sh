# shellcheck shell=bash
# The first use mounts the disk, and so does the first use after an unmount.
timeout 100 touch /mnt/auto/first
systemctl stop mnt-auto.mount
eventually no_scope_of auto
timeout 100 test -e /mnt/auto/first
