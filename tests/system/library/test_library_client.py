"""A client beside its server: mappings, memory, restarts and stops."""

import ctypes
import errno
import os
import random
import re
import signal
import struct
from pathlib import Path

import pytest

import libweir
from harness import GIB, KIB, MIB, wait_until, weir
from libweir import fails_with

# Python cannot load a sanitized library.
pytestmark = pytest.mark.unsanitized

MAPPED = [libweir.DIRECT, libweir.WINDOW, libweir.EPHEMERAL]
FORMAT_OFFSET = 8


def arena_mappings(server, pid="self"):
    """Start, size, permissions and huge bytes of each mapping of the disk's arena."""
    pattern = rf"^(\w+)-(\w+) (\S+) .*/memfd:weir-{server.name} (?:.*\n)+?ShmemPmdMapped: *(\d+)"
    found = re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text(), re.MULTILINE)
    return [(int(start, 16), int(end, 16) - int(start, 16), mode, int(huge) * KIB) for start, end, mode, huge in found]


def arena_path(server):
    links = Path(f"/proc/{server.pid}/fd").iterdir()
    return next(link for link in links if os.readlink(link).startswith(f"/memfd:weir-{server.name} "))


def arena_bytes(server):
    return arena_path(server).stat().st_blocks * 512


def test_connect_explains_a_mistake(rig):
    with fails_with(errno.ENOENT, "No such disk"):
        libweir.connect("absent")
    with fails_with(errno.EINVAL):
        libweir.connect("../other")
    server = rig.serve("--size", "1M")
    with fails_with(errno.EINVAL):
        libweir.connect(server.name, 4)
    server.kill()
    with fails_with(errno.ENOENT):
        libweir.connect(server.name)


@pytest.mark.parametrize("mapping", MAPPED)
def test_a_hit_needs_no_server(rig, mapping):
    server, data = rig.serve("--size", "16M"), random.Random(1).randbytes(MIB)
    server.connect().pwrite(data, 4000)
    with libweir.connect(server.name, mapping) as disk:
        os.killpg(server.pid, signal.SIGSTOP)
        assert disk.pread(2 * MIB, 0) == (bytes(4000) + data).ljust(2 * MIB, b"\0")
        os.killpg(server.pid, signal.SIGCONT)
        assert (disk.stats().mapping, disk.stats().mapped_read_bytes) == (mapping, 2 * MIB)
        assert {mode for _, _, mode, _ in arena_mappings(server)} == {"r--s"}
        wait_until(lambda: disk.stats().hit_bytes == 2 * MIB, "the server to count the hits")
    assert not arena_mappings(server)


@pytest.mark.parametrize("mapping", [libweir.WINDOW, libweir.EPHEMERAL])
def test_windows_need_little_address_space(rig, mapping):
    server, data = rig.serve("--size", "512M"), random.Random(1).randbytes(16 * MIB)
    with libweir.connect(server.name, mapping) as disk:
        disk.pwrite(data, GIB // 4)
        assert disk.pread(len(data), GIB // 4) == data
        assert disk.stats().mapped_read_bytes == len(data)
        assert sum(size for _, size, _, _ in arena_mappings(server)) <= 3 * MIB + 64 * KIB


def test_another_arena_format_falls_back_to_the_socket(rig):
    server = rig.serve("--size", "1M")
    with arena_path(server).open("r+b") as arena:
        os.pwrite(arena.fileno(), struct.pack("I", 9999), FORMAT_OFFSET)
    with libweir.connect(server.name) as disk:
        disk.pwrite(b"hello", 0)
        assert disk.pread(5, 0) == b"hello"
        assert (disk.stats().mapping, disk.stats().mapped_read_bytes) == (libweir.NONE, 0)


@pytest.mark.parametrize("mapping", [libweir.DIRECT, libweir.WINDOW, libweir.NONE])
@pytest.mark.parametrize("end", ["stop", "kill"])
def test_calls_fail_for_good_once_the_disk_has_gone(rig, mapping, end):
    server = rig.serve("--size", "1M", name="same")
    with libweir.connect("same", mapping) as disk:
        disk.pwrite(b"old", 0)
        assert disk.pread(3, 0) == b"old"
        getattr(server, end)()
        successor = rig.serve("--size", "1M", name="same")
        for call in lambda: disk.pread(3, 0), lambda: disk.pwrite(b"new", 0), disk.stats:
            with fails_with(errno.ESHUTDOWN, "has stopped"):
                call()
        assert successor.connect().pread(3, 0) == bytes(3)


def test_the_keepers_death_ends_hits_at_once(rig):
    server = rig.serve("--size", "1M")
    with libweir.connect(server.name) as disk:
        disk.pwrite(b"old", 0)
        server.process.kill()
        server.wait()
        with fails_with(errno.ESHUTDOWN):
            disk.pread(3, 0)


@pytest.mark.parametrize("restarts", [False, True])
def test_what_a_client_reads_stays_cached(rig, restarts):
    server = rig.serve(rig.image("disk.img", 32 * MIB), "--memory", "8M")
    with libweir.connect(server.name) as disk:
        if restarts:
            weir("restart", server.name)
        disk.pwrite(b"h" * MIB, 0)
        disk.pwrite(b"c" * MIB, MIB)
        disk.call("sync")
        # The server counts the bytes in the same round as it takes the bits.
        for passes in range(1, 4):
            assert disk.pread(MIB, 0) == b"h" * MIB
            wait_until(lambda: disk.stats().hit_bytes >= min(passes * MIB, disk.stats().mapped_read_bytes), "a fold")
        scanner = server.connect()
        for offset in range(2 * MIB, 32 * MIB, 256 * KIB):
            scanner.pread(256 * KIB, offset)

        before = disk.stats().mapped_read_bytes
        disk.pread(MIB, 0)
        assert disk.stats().mapped_read_bytes == before + MIB
        disk.pread(4 * KIB, MIB)
        assert disk.stats().mapped_read_bytes == before + MIB


def test_huge_pages_reach_the_client_and_trim_returns_them(rig):
    server = rig.serve("--size", "64M")
    with libweir.connect(server.name) as disk:
        disk.pwrite(b"x" * (64 * MIB), 0)
        assert disk.pread(64 * MIB, 0) == b"x" * (64 * MIB)
        huge_bytes = sum(huge for *_, huge in arena_mappings(server, server.status()["worker_pid"]))
        if not huge_bytes:
            pytest.skip("the kernel gave no huge pages")
        assert sum(huge for *_, huge in arena_mappings(server)) >= huge_bytes

        for offset in range(0, 64 * MIB, MIB):
            disk.call("trim", MIB - 4 * KIB, offset + 4 * KIB)
        wait_until(lambda: arena_bytes(server) < 2 * MIB, "the memory to come back")
        assert disk.pread(MIB, 63 * MIB) == (b"x" * (4 * KIB)).ljust(MIB, b"\0")


def test_holes_that_a_client_touches_are_punched_again(rig):
    server = rig.serve("--size", "16M")
    with libweir.connect(server.name) as disk:
        disk.pwrite(b"x" * (4 * MIB), 0)
        disk.call("trim", 2 * MIB, MIB)
        wait_until(lambda: arena_bytes(server) < 2 * MIB + 256 * KIB, "the trim")
        # A reader that loses a race with a trim touches one hole. This touches the first frames, which
        # begin on a huge page. The arena's header counts them, and they come last.
        [(start, size, _, _)] = arena_mappings(server)
        capacity_frames = ctypes.c_uint32.from_address(start + 12).value
        ctypes.string_at(start + (size - capacity_frames * 4 * KIB) // (2 * MIB) * 2 * MIB, 16 * MIB)
        wait_until(lambda: arena_bytes(server) < 2 * MIB + 256 * KIB, "the sweep")
        assert disk.pread(4 * MIB, 0) == b"x" * MIB + bytes(2 * MIB) + b"x" * MIB


@pytest.mark.parametrize("mapping", [*MAPPED, libweir.NONE])
def test_every_call_fails_once_its_disk_among_several_has_stopped(rig, mapping):
    image = rig.image("a.img", MIB)
    rig.serve("--config", rig.image("weir.ini", b"[disk a]\nstore = a.img\n[disk b]\nsize = 1M\n"))
    with libweir.connect("a", mapping) as stopped, libweir.connect("b", mapping) as other:
        for disk in (stopped, other):
            disk.pwrite(b"old", 0)
            assert disk.pread(3, 0) == b"old"
        weir("stop", "a")
        rig.serve(image, name="a")
        for call in (lambda: stopped.pread(3, 0), lambda: stopped.pwrite(b"new", 0), stopped.stats):
            with fails_with(errno.ESHUTDOWN):
                call()
        with libweir.connect("a", mapping) as successor:
            assert successor.pread(3, 0) == other.pread(3, 0) == b"old"
