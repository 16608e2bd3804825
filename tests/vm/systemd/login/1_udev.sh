# shellcheck shell=bash
# udev goes on handling the events of a whole disk that is a store.
# A drop-in reaches the guard, and stopping the guard stops the disk and leaves no unit behind.
mkdir /run/systemd/system/weir-guard-probe-.scope.d
printf '[Unit]\nAfter=other.service\n' >/run/systemd/system/weir-guard-probe-.scope.d/order.conf
in_session weir attach "$(drive raw)" --name probe --memory 16M
rm "$(drive raw)"
udevadm trigger --action=change --subsystem-match=block --sysname-match='vd*'
udevadm settle --timeout=60
test -b "$(drive raw)"

guard=$(basename /sys/fs/cgroup/system.slice/weir-guard-probe-*.scope)
[[ $(systemctl show -p After "$guard") == *other.service* ]]
systemctl stop "$guard"
eventually no_scope_of probe
if weir status probe; then exit 1; fi
