# shellcheck shell=bash
# A memory disk: the device's shape, data on every queue, zeroes, and the return of RAM.
device=$(weir attach --size 32M --name ram)
test "$device $(key ram route)" = "/dev/ublkb0 ublk"
block=/sys/block/ublkb0
test "$(<$block/size) $(<$block/queue/write_cache) $(<$block/queue/fua)" = "65536 write through 0"
test -d $block/mq/1

for cpu in 0 1; do
    taskset -c $cpu dd if=../payload of="$device" bs=1M seek=$((cpu * 4)) oflag=direct
    taskset -c $((1 - cpu)) dd if="$device" bs=1M skip=$((cpu * 4)) count=4 iflag=direct | cmp - ../payload
done
dd if=../payload of="$device" bs=512 seek=65535 count=1 oflag=direct
cmp -i $((65535 * 512)):0 -n 512 "$device" ../payload
blkdiscard --force --zeroout --offset 512 --length 1M "$device"
cmp -i 512 -n 1M "$device" /dev/zero
cmp -n 512 "$device" ../payload

holds_under() { (($(key ram resident_bytes) < $1 << 20)); }
refused '' holds_under 7
blkdiscard --force "$device"
eventually holds_under 1
weir stop "$device"

weir mount --size 32M --name ram --via ublk mnt
for copy in 1 2 3; do dd if=../payload of=mnt/$copy bs=1M conv=fsync; done
dd if=mnt/2 bs=1M iflag=direct | cmp - ../payload
refused '' holds_under 12
rm mnt/[123]
sync mnt
eventually holds_under 2
weir stop mnt
nothing_is_left
