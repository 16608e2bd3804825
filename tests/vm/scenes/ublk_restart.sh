# shellcheck shell=bash
# A mounted file system carries on while workers die.
weir mount disk.img --size 64M --memory 4M --name busy --via ublk mnt
survives_kills busy 9
e2fsck -fn disk.img
debugfs -R 'cat last' disk.img | cmp - ../payload

# A worker dies with every tag of a queue in its hands, since the store is frozen.
nbdkit --unix store.sock --pidfile store.pid memory 64M
eventually test -s store.pid
device=$(weir attach "nbd+unix://?socket=$PWD/store.sock" --memory 32M --name full --via ublk)
kill -STOP "$(<store.pid)"
taskset -c 0 fio --name=fill --filename="$device" --ioengine=libaio --direct=1 --rw=randread --iodepth=128 --io_size=1M &
is_full() { (($(awk '{print $1}' /sys/block/ublkb0/inflight) >= 63)); }
eventually is_full
test "$(</sys/block/ublkb0/queue/nr_requests)" = 63
kill_worker full
kill -CONT "$(<store.pid)"
wait $!
weir stop full
kill "$(<store.pid)"
nothing_is_left
