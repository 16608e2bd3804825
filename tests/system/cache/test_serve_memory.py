"""Memory disks, and what they cost in RAM."""

import errno
import os
import random
import re
from pathlib import Path

import nbd
import pytest

from harness import GIB, MIB, TIB, WEIR, run, wait_until

DATA = random.Random(1).randbytes(MIB)


def fill(disk, length):
    for offset in range(0, length, MIB):
        disk.pwrite(DATA, offset)


def fill_until_full(disk):
    """Returns how much fitted."""
    for offset in range(0, disk.get_size(), MIB):
        try:
            disk.pwrite(DATA, offset)
        except nbd.Error as error:
            assert error.errnum == errno.ENOSPC
            return offset
    raise AssertionError("the disk never filled")


def test_a_huge_disk_is_sparse(rig):
    server = rig.serve("--size", "8T")
    disk = server.connect()
    places = [0, 4 * GIB, 2 * TIB, 8 * TIB - 8]
    for place in places:
        disk.pwrite((place + 1).to_bytes(8, "big"), place)
    assert [int.from_bytes(disk.pread(8, place), "big") - 1 for place in places] == places
    assert disk.pread(4096, TIB) == bytes(4096)
    assert server.memfd_bytes() < 8 * MIB


def test_zeroes_take_no_frames(rig):
    server = rig.serve("--size", "1G")
    server.connect().pwrite(bytes(16 * MIB), 0)
    assert server.status()["resident_bytes"] == 0


def test_trim_returns_ram(rig):
    server = rig.serve("--size", "1G")
    disk, empty = server.connect(), server.memfd_bytes()
    fill(disk, 64 * MIB)
    assert server.memfd_bytes() >= 64 * MIB
    disk.trim(64 * MIB, 0)
    wait_until(lambda: server.memfd_bytes() - empty < 6 * MIB, "the RAM to return")
    assert disk.pread(MIB, MIB) == bytes(MIB)


def test_the_default_budget_holds_the_whole_disk(rig):
    disk = rig.serve("--size", "8M").connect()
    for _ in range(2):
        fill(disk, 8 * MIB)
    assert disk.pread(8 * MIB, 0) == DATA * 8


def test_a_disk_at_its_budget_answers_enospc(rig):
    disk = rig.serve("--size", "1G", "--memory", "8M").connect()
    fitted = fill_until_full(disk)
    assert 7 * MIB <= fitted <= 8 * MIB
    assert disk.pread(fitted, 0) == DATA * (fitted // MIB)
    disk.trim(2 * MIB, 0)
    disk.pwrite(DATA, 512 * MIB)
    assert disk.pread(MIB, 512 * MIB) == DATA


@pytest.mark.unsanitized
def test_wired_memory_is_locked_at_start(rig):
    server = rig.serve("--size", "4M", "--wired")
    locked = re.search(r"VmLck:\s*(\d+)", Path(f"/proc/{server.status()['worker_pid']}/status").read_text())
    assert int(locked[1]) * 1024 >= 4 * MIB
    disk = server.connect()
    fill(disk, 4 * MIB)
    disk.trim(4 * MIB, 0)
    assert server.memfd_bytes() >= 4 * MIB


@pytest.mark.unsanitized
def test_wired_names_the_limit_that_stops_it(rig):
    unprivileged = ["setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock"] if os.geteuid() == 0 else []
    image = rig.folder / "new.img"
    command = [WEIR, "serve", image, "--size", "64M", "--memory", "16M", "--wired"]
    line = run("prlimit", f"--memlock={MIB}", *unprivileged, *command, status=1).stderr
    assert re.search("ulimit -l|MEMLOCK", line), line
    assert not image.exists() and os.listdir(rig.run_dir) == []


@pytest.mark.root
@pytest.mark.unsanitized
def test_a_memory_disk_is_never_killed_for_memory(rig, small_cgroup):
    line = run(*small_cgroup, WEIR, "serve", "--size", "1G", "--memory", "120M", status=1).stderr
    assert "cgroup" in line and "128 MiB" in line
    cached = rig.serve(rig.image("disk.img", GIB), wrapper=small_cgroup)
    assert cached.status()["memory_bytes"] == 32 * MIB
    cached.stop()
    plain = rig.serve("--size", "1G", wrapper=small_cgroup)
    assert plain.status()["memory_bytes"] == 64 * MIB
    plain.stop()

    largest = rig.serve("--size", "1G", "--memory", re.search(r"at most (\w+)", line)[1], wrapper=small_cgroup)
    assert fill_until_full(largest.connect()) > 64 * MIB
    largest.stop()
