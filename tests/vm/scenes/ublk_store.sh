# shellcheck shell=bash
# A cached file: a flush and FUA reach the store, and a read-only disk takes no write.
truncate --size 16M store.img
device=$(weir attach store.img --name cached --memory 32M --delay 1h --via ublk)
queue=/sys/block/${device#/dev/}/queue
test "$(<"$queue/write_cache") $(<"$queue/fua")" = "write back 1"
dd if=../payload of="$device" bs=64K count=1 oflag=direct
cmp -n 64K store.img /dev/zero
sync "$device"
cmp -n 64K store.img ../payload
dd if=../payload of="$device" bs=64K count=1 seek=1 oflag=direct,dsync
cmp -i 64K:0 -n 64K store.img ../payload
dd if=../payload of="$device" bs=1M
weir stop cached
cmp -n 4M store.img ../payload

device=$(weir attach store.img --read-only --memory 2M --via ublk)
test "$(blockdev --getro "$device")" = 1
refused 'not permitted|Read-only' dd if=/dev/zero of="$device" count=1 oflag=direct
cmp -n 4M "$device" ../payload
weir stop "$device"
nothing_is_left
