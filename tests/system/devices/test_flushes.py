"""Which flushes a block device passes on: all that order or secure a write, and none that would do nothing."""

import os
from pathlib import Path

import pytest

from devices import attach, device_requests, mount, what_is_missing
from harness import MIB, run, wait_until, weir

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))

COMMITS = 20
DATA = b"c" * 4096


def commit(path):
    with open(path, "wb", buffering=0) as file:
        for _ in range(COMMITS):
            file.write(DATA)
            os.fsync(file.fileno())


def flushes_served(disk):
    return disk.status()["latency"]["flush"]["count"]


@pytest.mark.parametrize("driver", ["fuse", "kernel"])
def test_ext4_sends_a_memory_disk_no_flush_unless_it_is_told_to(rig, driver):
    disk = mount(rig, "--size", "16M", "--via", driver)
    before = device_requests(disk.device)
    commit(disk.directory / "file")
    assert device_requests(disk.device).flushes == before.flushes
    # An fsync has still put the file on the disk, where a snapshot or another frontend would look for it.
    copy = rig.folder / "copy.img"
    run("dd", f"if={disk.device}", f"of={copy}", "bs=1M", "iflag=direct")
    assert run("debugfs", "-c", "-R", "cat file", copy).stdout == DATA.decode() * COMMITS
    disk.stop()

    disk = mount(rig, "--size", "16M", "--via", driver, "-o", "barrier")
    assert "nobarrier" not in Path("/proc/fs/ext4", Path(disk.device).name, "options").read_text()


def test_the_flushes_of_a_memory_disk_end_in_the_kernel(rig):
    disk = attach(rig, "--size", "1M", "--via", "fuse")
    for _ in range(2):
        commit(disk.device)
        assert flushes_served(disk) == 0
        weir("restart", disk.name)


@pytest.mark.parametrize("durability", ["safe", "deferred"])
def test_a_disk_with_a_store_gets_every_flush(rig, durability):
    """A deferred disk answers at once, but takes the order of its writes from the flushes."""
    disk = mount(rig, rig.folder / "new.img", "--size", 16 * MIB, "--via", "fuse", "--durability", durability)
    sent, served = device_requests(disk.device).flushes, flushes_served(disk)
    commit(disk.directory / "file")
    assert device_requests(disk.device).flushes - sent >= COMMITS
    # The server counts quick requests by sampling, so its count may lag.
    wait_until(lambda: commit(disk.directory / "file") or flushes_served(disk) - served >= COMMITS, "the flushes")
