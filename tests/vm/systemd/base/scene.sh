# shellcheck shell=bash
# What every scene under systemd starts with. /payload is the file that the host looks for afterwards.
unset BASH_ENV
PS4='+ $SECONDS '

# drive NAME: the path of a slow drive.
drive() { echo "/dev/disk/by-id/virtio-$1"; }

# in_session COMMAND...: runs it in a new scope like the one that logind makes for a login.
in_session() {
    systemd-run --quiet --scope --slice=user-0.slice --unit="session-$SRANDOM" --property=SendSIGHUP=yes \
        --property=After=remote-fs.target "$@"
}

# key NAME KEY: the first value of that name in the disk's status.
key() { weir status "$1" --format json | grep -oP "\"$2\": *\"?\K[^\",}]*" | sed -n 1p; }

# unit_of PID
unit_of() { sed 's|.*/||' "/proc/$1/cgroup"; }

eventually() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        ((SECONDS < deadline)) || return
        sleep 0.2
    done
}

# leave_unwritten DIR: puts the payload in the memory of a disk. It is mounted with nobarrier, so no flush follows.
leave_unwritten() {
    cp /payload "$1"
    sync "$1/payload"
    test "$(key "$1" dirty_bytes)" -ge "$(stat -c %s /payload)"
}

no_scope_of() { ! compgen -G "/sys/fs/cgroup/system.slice/weir-*-$1-*.scope"; }

# writes_when_stopped FILE SECONDS [OPTION...]: a service that holds nothing open, and takes that long to write at last.
writes_when_stopped() {
    systemd-run --quiet --remain-after-exit --property=TimeoutStopSec=100 --property="ExecStop=sleep $2" \
        --property="ExecStop=cp /payload $1" "${@:3}" true
}
