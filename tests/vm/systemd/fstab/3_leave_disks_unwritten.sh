# shellcheck shell=bash
# Leaves the payload in the memory of each disk, and gives each unmount less time than its drain takes.
for unit in mnt-{file,remote,auto}.mount; do
    mkdir "/run/systemd/system/$unit.d"
    printf '[Mount]\nTimeoutSec=2s\n' >"/run/systemd/system/$unit.d/short.conf"
done
systemctl daemon-reload
mountpoint /mnt/file
mountpoint /mnt/remote

leave_unwritten /mnt/auto
writes_when_stopped /mnt/file/payload 1 --property=RequiresMountsFor=/mnt/file

# Nothing orders this service against the mount, so systemd's own unmount finds the mount busy.
cat >/run/late-writer <<'END'
cd /mnt/remote
trap 'while systemctl list-jobs | grep -q mnt-remote.mount; do sleep 1; done; cp /payload .' TERM
sleep infinity &
wait
END
systemd-run --quiet --property=TimeoutStopSec=100 bash /run/late-writer

systemctl start weir@unit.socket
uri='nbd+unix:///unit?socket=/run/weir/unit.socket'
nbdcopy /payload "$uri"
test "$(unit_of "$(key unit keeper_pid)")" = weir@unit.service

# The service is the same one after a reload and an upgrade, and still has its socket.
printf '[disk added]\nsize = 1M\n' >>/etc/weir/unit.conf
systemctl reload weir@unit
weir restart added --upgrade
test "$(systemctl show --value --property=MainPID weir@unit)" = "$(key added keeper_pid)"
weir sync unit
nbdcopy /payload "$uri"
test "$(key unit dirty_bytes)" = "$(stat -c %s /payload)"
