"""A stop, and the page cache above the device."""

import contextlib
import ctypes
import os
import random
import socket
import time
from pathlib import Path

import pytest

from devices import attach, loop_devices, mount, mount_entry, partition_table, what_is_missing
from harness import KIB, MIB, WEIR, run, wait_until, weir

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))


@contextlib.contextmanager
def hidden(fd):
    """Takes a descriptor and keeps it open where /proc does not show it, as a process in another namespace would."""
    one, other = socket.socketpair()
    with one, other:
        socket.send_fds(one, [b"x"], [fd])
        os.close(fd)
        yield


@pytest.mark.parametrize("suffix, offset", [("", 0), ("p1", MIB)])
@pytest.mark.parametrize("shows", [True, False])
def test_a_writer_that_closes_during_the_stop_loses_nothing(rig, suffix, offset, shows):
    chance = random.Random(1)
    for _ in range(10):
        image, data = rig.image("disk.img", partition_table(4 * MIB, (MIB, 2 * MIB))), chance.randbytes(MIB)
        disk = attach(rig, image, "--memory", "8M")
        fd = os.open(disk.device + suffix, os.O_WRONLY)
        os.write(fd, data)
        with open(fd, "wb") if shows else hidden(fd):
            stop = rig.spawn(WEIR, "stop", disk.name)
            time.sleep(chance.uniform(0, 0.04))
        if stop.wait():
            assert "is busy" in stop.log
            disk.stop()
        assert image.read_bytes()[offset : offset + MIB] == data


@pytest.mark.parametrize("driver", ["fuse", "kernel"])
def test_an_opener_that_does_not_show_is_a_user_too(rig, driver):
    disk = attach(rig, "--size", "1M", "--via", driver)
    with hidden(os.open(disk.device, os.O_RDONLY)):
        assert "is busy" in weir("stop", disk.name, status=1).stderr
    assert loop_devices(disk.name) == [disk.device]
    disk.stop()


def test_a_write_back_error_that_nobody_saw_fails_the_stop(rig):
    store = rig.model_disk(rig.image("disk.img", 4 * MIB))
    disk = attach(rig, store.uri, "--durability", "through", "--store-timeout", "100ms")
    store.set_fault("full")
    with open(disk.device, "wb", buffering=0) as device:
        device.write(b"x" * 4096)
    store.set_fault(None)
    assert f"could not write all that it held for {disk.device}" in weir("stop", disk.name, status=1).stderr
    assert loop_devices(disk.name) == []


def test_a_file_system_that_dropped_data_fails_the_stop_but_goes(rig):
    disk = mount(rig, rig.folder / "new.img", "--size", "320M", "--fs", "xfs", "--memory", "16M")
    (disk.directory / "file").write_bytes(b"x" * 64 * KIB)
    run("xfs_io", "-x", "-c", "shutdown", disk.directory)
    assert "could not write all that it held" in weir("stop", disk.name, status=1).stderr
    assert mount_entry(disk.directory) is None and loop_devices(disk.name) == []
    wait_until(lambda: not list(rig.run_dir.glob("*.lock")), "the server to end")


def test_an_earlier_users_error_is_not_blamed_on_the_next(rig):
    earlier = attach(rig, "--size", "1M")
    with open(earlier.device, "wb", buffering=0) as device:
        device.write(b"x" * 4096)
        weir("stop", "--force", earlier.name)
    wait_until(lambda: not loop_devices(earlier.name), "the device to go")
    # The lowest free number, and so most likely the same one.
    attach(rig, "--size", "1M").stop()


def test_the_record_of_a_released_server_still_loads(rig):
    disk = mount(rig, "--size", "8M", "--spill", rig.folder)
    disk.kill()
    (record,) = rig.run_dir.glob("*.device")
    os.truncate(record, 6801)
    assert "cleared up" in weir("stop", disk.directory).stderr
    assert mount_entry(disk.directory) is None and loop_devices(disk.name) == []


def borrow_fuse_connection(pid):
    """A copy of the process's descriptor of /dev/fuse, which keeps the connection alive as a stuck worker would."""
    sys_pidfd_getfd = 438
    number = next(int(link.name) for link in Path(f"/proc/{pid}/fd").iterdir() if os.readlink(link) == "/dev/fuse")
    with open(os.pidfd_open(pid), "rb") as process:
        fd = ctypes.CDLL(None).syscall(sys_pidfd_getfd, process.fileno(), number, 0)
    if fd < 0:
        pytest.skip("cannot copy another process's descriptor")
    return open(fd, "rb", buffering=0)


def test_clearing_up_fails_the_requests_that_nobody_will_answer(rig):
    disk, bystander = attach(rig, "--size", "1M", "--via", "fuse"), attach(rig, "--size", "1M", "--via", "fuse")
    with borrow_fuse_connection(disk.status()["keeper_pid"]):
        disk.kill()
        reader = rig.spawn("dd", f"if={disk.device}", "iflag=direct", "count=1")
        wait_until(lambda: Path("/sys/block", Path(disk.device).name, "inflight").read_text().split()[0] != "0")
        weir("stop", "--force", disk.name)
        assert reader.wait() != 0
    assert Path(bystander.device).read_bytes() == bytes(MIB)
