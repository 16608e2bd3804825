# shellcheck shell=bash
# Leaves the payload in the memory of one disk of each kind, for the reboot to write.
slow=(--memory 32M --delay 1h)
mkdir /mnt/{file,remote,straggler,service}

# In a service of its own, which must go on owning it.
systemd-run --quiet --unit=owner --service-type=forking \
    weir mount "$(drive service)" --name service "${slow[@]}" -o nobarrier /mnt/service
test "$(unit_of "$(key service keeper_pid)")" = owner.service
leave_unwritten /mnt/service

# A program that nothing stops before the very end keeps this mount busy.
in_session weir mount "$(drive straggler)" "${slow[@]}" -o nobarrier /mnt/straggler
leave_unwritten /mnt/straggler
systemd-run --quiet --property=DefaultDependencies=no --working-directory=/mnt/straggler sleep infinity

# A device on a remote store, mounted by hand. A service writes to it only after the shutdown has begun.
mount -o nobarrier "$(in_session weir attach nbd://127.0.0.1/virtio-remote "${slow[@]}")" /mnt/remote
writes_when_stopped /mnt/remote/payload 2

# A file on another mount. A shell sits in the disk's mount, and has to be killed.
eventually mountpoint /mnt/outer
in_session weir mount /mnt/outer/inner.img --via fuse "${slow[@]}" -o nobarrier /mnt/file
leave_unwritten /mnt/file
in_session bash -c 'cd /mnt/file; trap "" TERM HUP; sleep infinity &'

# This store goes with its session, before the disk has drained.
in_session nbdkit --unix /run/doomed.sock --pidfile /run/doomed.pid memory 16M
eventually test -s /run/doomed.pid
device=$(in_session weir attach 'nbd+unix:///?socket=/run/doomed.sock' --name doomed --store-timeout 1s "${slow[@]}")
dd if=/payload of="$device" bs=1M oflag=direct

# In the foreground.
in_session weir serve "$(drive raw)" --name raw --socket /run/raw.sock "${slow[@]}" &
eventually test -S /run/raw.sock
nbdcopy /payload 'nbd+unix:///?socket=/run/raw.sock'
test "$(key raw dirty_bytes)" = "$(stat -c %s /payload)"
