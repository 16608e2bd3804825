# shellcheck shell=bash
# What every script of scenes/ starts with. ../payload is 4 MiB of random bytes, and mnt an empty folder.
unset BASH_ENV
PS4='+ $SECONDS '
export WEIR_RUN_DIR=$PWD/run
dmesg --clear

weir() { "$WEIR" "$@"; }

# key NAME KEY: the first value of that name in the disk's status.
key() { weir status "$1" --format json | grep -oP "\"$2\": *\"?\K[^\",}]*" | sed -n 1p; }

# refused PATTERN COMMAND...
refused() {
    local said
    if said=$("${@:2}" 2>&1); then return 1; fi
    [[ $said =~ $1 ]]
}

eventually() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        ((SECONDS < deadline)) || return
        sleep 0.1
    done
}

has_ended() { ! grep -qs '^State:.[^Z]' "/proc/$1/status"; }

kill_worker() {
    local pid
    pid=$(key "$1" worker_pid)
    kill -KILL "$pid"
    eventually has_ended "$pid"
}

# Both are frozen first, so that neither can react to the other's death.
kill_server() {
    local pid pids=("$(key "$1" keeper_pid)" "$(key "$1" worker_pid)")
    kill -STOP "${pids[@]}"
    kill -KILL "${pids[@]}"
    for pid in "${pids[@]}"; do eventually has_ended "$pid"; done
}

# await_progress NAME: the load may report I/O that the last worker did, so a read shows that the new one serves.
await_progress() {
    rm -f progress
    eventually test -e progress || { describe_stall "$1" && return 1; }
    dd if=mnt/blocks of=/dev/null bs=4K count=1 iflag=direct status=none
}

describe_stall() {
    weir status "$1" --format json
    grep -s . run/*.log /sys/block/*/inflight /proc/"$(key "$1" worker_pid)"/task/*/{comm,stack} || true
}

# survives_kills NAME COUNT: with the disk mounted on mnt.
survives_kills() {
    local load round
    python3 -S "$HERE/load.py" mnt/blocks &
    load=$!
    for ((round = 0; round < $2; round++)); do
        await_progress "$1"
        case $((round % 6)) in
        2) weir restart "$1" --upgrade ;;
        5) weir restart "$1" ;;
        *) kill_worker "$1" ;;
        esac
    done
    await_progress "$1"
    touch enough
    wait $load
    test "$(key "$1" restarts)" = "$2"
    cp ../payload mnt/last
    weir stop "$1"
    if dmesg | grep -E 'I/O error|EXT4-fs error'; then return 1; fi
}

# A log that has something to say is kept.
nothing_is_left() {
    test -z "$(ls -A /sys/class/ublk-char)$(compgen -G '/dev/ublk[bc]*')$(losetup)$(ls -A -I '*.log' run)"
    if mountpoint -q mnt || dmesg | grep -E 'WARNING:|BUG:|Oops'; then return 1; fi
}
