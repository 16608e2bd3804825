# shellcheck shell=bash
# Before a suspend, systemd freezes user.slice and the kernel syncs. The server also keeps its caller's memory limit.
mkdir /mnt/memory
in_session --property=MemoryMax=200M weir mount --size 16M --name memory /mnt/memory
test "$(systemctl show --value -p MemoryMax "$(unit_of "$(key memory worker_pid)")")" = $((200 << 20))

cp /payload /mnt/memory
freezer=/sys/fs/cgroup/user.slice
echo 1 >$freezer/cgroup.freeze
trap 'echo 0 >$freezer/cgroup.freeze' EXIT
eventually grep 'frozen 1' $freezer/cgroup.events
(sync /mnt/memory/payload && touch /tmp/synced) &
eventually test -e /tmp/synced
