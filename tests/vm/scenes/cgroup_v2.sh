# shellcheck shell=bash
# A memory disk fills most of a v2 cgroup through the page cache, while its server may not be an I/O flusher.
mkdir cgroups
mount -t cgroup2 cgroup2 cgroups
echo +memory +io >cgroups/cgroup.subtree_control
group=cgroups/small
mkdir $group
echo 80M >$group/memory.max
confined() (
    echo $BASHPID >$group/cgroup.procs
    exec setpriv --bounding-set -sys_resource "$@"
)

device=$(confined "$WEIR" mount --size 48M --memory 48M --via fuse --name ram mnt)
test "$(key ram io_flusher)" = false
# The page cache is promised 16 MiB, and half of that may be dirty.
dirty_bytes=$(<"/sys/block/${device#/dev/}/bdi/max_bytes")
((dirty_bytes > 4 << 20 && dirty_bytes < 16 << 20))
# shellcheck disable=SC2046 # each word is a file
confined cat $(printf '../payload %.0s' {1..10}) >mnt/file
sync mnt/file
confined cmp -i 36M:0 mnt/file ../payload
test "$(key ram restarts)" = 0
weir stop mnt

grep -x 'oom_kill 0' $group/memory.events
grep -E '^max [1-9]' $group/memory.events
eventually rmdir $group
umount cgroups
nothing_is_left
