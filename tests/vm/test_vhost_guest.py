"""Linux's virtio-blk driver and QEMU's vhost-user front end, on Weir."""

import os
import random
import signal

from harness import MIB, run, wait_until, weir

SCRIPT = """
disk=/sys/block/vda
test "$(cat $disk/serial) $(cat $disk/size) $(cat $disk/cache_type)" = "system 131072 write back"
test -d $disk/mq/1
test "$(cat /sys/block/vdb/ro) $(cat /sys/block/vdb/size)" = "1 2048"
cmp -n 1M /dev/vdb payload

cp payload /tmp/payload
dd if=/tmp/payload of=/dev/vda bs=1M count=2 oflag=direct
blkdiscard --force --length 1M /dev/vda
blkdiscard --force --zeroout --offset 1M --length 1M /dev/vda
cmp -n 2M /dev/vda /dev/zero

mkfs.ext4 -q /dev/vda
mount /dev/vda /mnt
copies=0
until test -e enough; do
    dd if=/tmp/payload of=/mnt/copy$((copies % 4)).direct bs=256K oflag=direct conv=fsync status=none &
    dd if=/tmp/payload of=/mnt/copy$((copies % 4)).cached bs=256K conv=fsync status=none
    wait $!
    touch wrote$((++copies))
done

echo "write through" >$disk/cache_type
touch switched
until test -e restarted; do sleep 0.1; done
dd if=/dev/vda of=/dev/null count=1 iflag=direct status=none
touch resumed
until test "$(cat $disk/size)" = 163840; do sleep 0.1; done
dd if=/tmp/payload of=/dev/vda bs=1M seek=76 oflag=direct
cp /tmp/payload /mnt/last
umount /mnt
mount /dev/vda /mnt
for file in /mnt/copy* /mnt/last; do cmp /tmp/payload "$file"; done
umount /mnt
if dmesg | grep -E 'I/O error|EXT4-fs error'; then exit 1; fi
touch verified
until test -e seen; do sleep 0.1; done
"""


def kill_worker(server):
    pid = server.status()["worker_pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"), "the worker to go")
    wait_until(lambda: server.status()["vhost_user"]["connected"], "QEMU to reconnect")


def test_ext4_in_a_guest_survives_worker_kills_and_its_disk_grows(rig, boot):
    payload = random.Random(1).randbytes(4 * MIB)
    image, sockets = rig.image("system.img", 64 * MIB), [rig.folder / "system.sock", rig.folder / "media.sock"]
    server = rig.serve(image, "--memory", "4M", "--vhost-user", sockets[0], name="system")
    rig.serve(rig.image("media.img", payload[: MIB + 100]), "--read-only", "--vhost-user", sockets[1])
    guest = boot(SCRIPT, disks=sockets)
    (guest.folder / "payload").write_bytes(payload)

    for _ in range(3):
        guest.await_file(f"wrote{len(list(guest.folder.glob('wrote*'))) + 1}")
        written_bytes = server.status()["written_bytes"]
        wait_until(lambda: server.status()["written_bytes"] > written_bytes + MIB, "the next copy to be under way")
        kill_worker(server)
    assert not server.status()["vhost_user"]["write_through"]
    (guest.folder / "enough").touch()

    guest.await_file("switched")
    kill_worker(server)
    (guest.folder / "restarted").touch()
    guest.await_file("resumed")
    weir("set", server.name, "--size", "80M")
    guest.await_file("verified")
    status = server.status()
    assert status["vhost_user"]["write_through"] and status["dirty_bytes"] == 0
    (guest.folder / "seen").touch()
    guest.finish()

    assert "vhost-user" not in server.log
    weir("stop", server.name)
    assert image.read_bytes()[76 * MIB :] == payload
    run("e2fsck", "-fn", image)
    run("debugfs", "-R", f"dump last {rig.folder / 'last'}", image)
    assert (rig.folder / "last").read_bytes() == payload
