"""`weir set --size` under a loop device and a file system. tests/vm grows ext4, which takes a right that few have."""

import os
import re
from pathlib import Path

import pytest

from devices import attach, mount, what_is_missing
from harness import MIB, run, wait_until, weir
from workers import kill

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
CAP_SYS_RESOURCE = 24


def device_bytes(device):
    return int(run("blockdev", "--getsize64", device).stdout)


def room_bytes(directory):
    room = os.statvfs(directory)
    return room.f_blocks * room.f_frsize


@pytest.mark.parametrize("driver", ["fuse", "kernel"])
def test_a_device_grows_under_constant_writes(rig, driver):
    disk = attach(rig, "--size", "8M", "--via", driver)
    load = "--name=load --rw=randwrite --direct=1 --ioengine=libaio --iodepth=16 --time_based --runtime=100".split()
    writer = rig.spawn("fio", *load, "--thread", f"--filename={disk.device}")
    wait_until(lambda: disk.status()["resident_bytes"] > MIB, "the writes to begin")
    for size in 9 * MIB, 10 * MIB, 16 * MIB:
        weir("set", disk.name, "--size", size)
        assert device_bytes(disk.device) == size and writer.is_running()
    writer.kill()
    with open(disk.device, "r+b", buffering=0) as device:
        os.pwrite(device.fileno(), b"end", 16 * MIB - 3)
        os.fsync(device.fileno())
    disk.stop()


def test_a_busy_xfs_grows(rig):
    if "xfs" not in run("sh", "-c", "modprobe -q xfs; cat /proc/filesystems").stdout:
        pytest.skip("this kernel has no XFS")
    image = rig.folder / "disk.img"
    disk = mount(rig, image, "--size", "320M", "--fs", "xfs", "--via", "fuse")
    with open(disk.directory / "open", "wb") as file:
        weir("set", disk.name, "--size", "640M")
        kill(disk.status()["worker_pid"])
        os.posix_fallocate(file.fileno(), 0, 500 * MIB)
    disk.stop()
    run("xfs_repair", "-n", image)


def test_ext4_grows_or_the_message_says_what_is_left(rig):
    rights = int(re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[1], 16)
    disk = mount(rig, "--size", "16M", "--via", "fuse")
    may_resize = rights >> CAP_SYS_RESOURCE & 1
    said = weir("set", disk.name, "--size", "48M", status=0 if may_resize else 1).stderr
    assert device_bytes(disk.device) == 48 * MIB and (room_bytes(disk.directory) > 32 * MIB) == bool(may_resize)
    assert may_resize or ("have grown to 48 MiB" in said and f"resize2fs {disk.device}" in said)


def test_a_mounted_memory_disk_may_not_outgrow_its_budget(rig):
    disk = mount(rig, "--size", "16M", "--memory", "16M", "--via", "fuse")
    assert "--memory" in weir("set", disk.name, "--size", "32M", status=None).stderr
    assert disk.status()["size_bytes"] == device_bytes(disk.device) == 16 * MIB


def test_a_block_device_is_followed(rig):
    image = rig.image("volume.img", 8 * MIB)
    volume = run("losetup", "--find", "--show", image).stdout.strip()
    rig.callback(run, "losetup", "--detach", volume)
    server = rig.serve(volume)
    assert "grow it first" in weir("set", server.name, "--size", "16M", status=1).stderr
    os.truncate(image, 16 * MIB)
    run("losetup", "--set-capacity", volume)
    weir("set", server.name, "--size", "16M")
    server.connect().pwrite(b"end", 16 * MIB - 3)
    server.stop()
    assert image.read_bytes().endswith(b"end")
