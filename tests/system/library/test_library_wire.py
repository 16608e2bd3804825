"""The server under clients that break the rules of src/export/direct/direct.h."""

import contextlib
import errno
import mmap
import os
import random
import resource
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import libweir
from harness import KIB, MIB, TIMEOUT_SECONDS, wait_until

READ, WRITE, ZERO, TRIM, FLUSH, SYNC, STATS, WATCH = range(1, 9)
REFERENCES_BYTES, DATA_BYTES, MAX_CONNECTIONS = 64 * KIB, 128 * KIB, 256


class Wire:
    def __init__(self, rig, name):
        self.socket = rig.enter_context(socket.socket(socket.AF_UNIX))
        self.socket.settimeout(TIMEOUT_SECONDS)
        self.socket.connect(str(rig.run_dir / f"{name}.direct"))
        greeting, self.fds, _, _ = socket.recv_fds(self.socket, 40, 4)
        for fd in self.fds:
            rig.callback(os.close, fd)
        _, _, self.error, self.size_bytes, _, _ = struct.unpack("QIiQQQ", greeting)

    def send(self, op, offset=0, length=0):
        self.socket.sendall(struct.pack("QQQ", op, offset, length))

    def ask(self, *request):
        self.send(*request)
        return -struct.unpack("q", self.socket.recv(8))[0]


def await_connections(server, count):
    wait_until(lambda: server.status()["library_connections"] == count, f"{count} connections")


def test_a_client_gets_only_its_own_disk_and_cannot_change_it(rig):
    rig.serve("--config", rig.image("weir.ini", b"[disk one]\nsize = 1M\n[disk two]\nsize = 2M\n"))
    wire = Wire(rig, "two")
    mailbox, arena = wire.fds
    assert wire.size_bytes == 2 * MIB and os.readlink(f"/proc/self/fd/{arena}").startswith("/memfd:weir-two ")
    for change in (
        lambda: os.pwrite(arena, b"x", 0),
        lambda: mmap.mmap(arena, 4096),
        lambda: os.ftruncate(arena, 0),
        lambda: os.ftruncate(mailbox, 0),
        lambda: os.ftruncate(mailbox, 16 * MIB),
    ):
        with pytest.raises(OSError):
            change()


@contextlib.contextmanager
def address_room(room_bytes):
    """Limits this process to the address space that it has, and that much more."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + room_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_the_first_library_finds_no_arena_that_it_has_no_room_for(rig):
    server = rig.serve("--size", "1M")
    with address_room(256 * MIB):
        wire = Wire(rig, server.name)
    assert [os.pread(fd, 8, 0) for fd in wire.fds[1:]] == [bytes(8), b"WEIR_ARA"]
    assert wire.ask(READ, 0, 512) == 0


@pytest.mark.unsanitized
def test_a_client_with_no_room_for_the_arena_reads_through_windows(rig):
    server = rig.serve("--size", "1M")
    server.connect().pwrite(b"hello", 0)
    with address_room(256 * MIB), libweir.connect(server.name) as disk:
        assert disk.pread(5, 0) == b"hello"
        assert (disk.stats().mapping, disk.stats().mapped_read_bytes) == (libweir.WINDOW, 5)


def test_bad_requests_and_reference_bits_do_no_harm(rig):
    server, dice = rig.serve(rig.image("disk.img", b"a" * (4 * MIB)), "--memory", "1M"), random.Random(1)
    wire = Wire(rig, server.name)
    assert wire.ask(0) == wire.ask(2**32 + READ) == errno.EOPNOTSUPP
    assert wire.ask(READ, 0, DATA_BYTES + 1) == wire.ask(WRITE, 0, 2**64 - 1) == errno.EINVAL
    assert wire.ask(WRITE, 2**64 - 1, 2) == wire.ask(ZERO, 1, 2**64 - 1) == errno.EINVAL
    assert wire.ask(READ, 0, DATA_BYTES) == 0

    words = (dice.getrandbits(dice.choice([36, 44, 64])) for _ in range(REFERENCES_BYTES // 8))
    os.pwrite(wire.fds[0], b"".join(struct.pack("Q", word) for word in words), 0)
    assert wire.ask(WATCH) == 0
    wait_until(lambda: os.pread(wire.fds[0], 8, 32 * KIB) == bytes(8), "the bits to be taken")
    assert server.connect().pread(4 * MIB, 0) == b"a" * (4 * MIB)
    server.stop()


def test_stalled_and_dying_clients_hold_nothing_up(rig):
    store = rig.nbdkit("--filter=delay", "memory", "16M", "delay-read=200ms")
    server = rig.serve(store.uri, "--memory", "4M")
    halfway, deaf, dying, good = (Wire(rig, server.name) for _ in range(4))
    halfway.socket.sendall(b"\x01\0\0")
    dying.send(READ, 8 * MIB, 4096)
    dying.socket.close()
    with contextlib.suppress(ConnectionError):
        while True:
            deaf.send(STATS)
    assert good.ask(WRITE, 0, DATA_BYTES) == good.ask(FLUSH) == 0
    await_connections(server, 2)
    good.send(READ, 12 * MIB, 4096)
    server.stop()


def test_clients_past_the_limit_are_turned_away(rig):
    server = rig.serve("--size", "1M")
    wires = [Wire(rig, server.name) for _ in range(MAX_CONNECTIONS + 1)]
    assert [wire.error for wire in wires] == [0] * MAX_CONNECTIONS + [-errno.EUSERS]
    wires[0].socket.close()
    await_connections(server, MAX_CONNECTIONS - 1)
    assert Wire(rig, server.name).ask(READ, 0, 1) == 0


@pytest.mark.unsanitized
def test_a_handle_that_was_refused_a_connection_asks_again(rig):
    store = rig.nbdkit("memory", "16M")
    server = rig.serve(store.uri, "--delay", "1h", "--store-timeout", "1h")
    with libweir.connect(server.name) as disk, ThreadPoolExecutor() as threads:
        wires = [Wire(rig, server.name) for _ in range(MAX_CONNECTIONS - 1)]
        disk.pwrite(b"x" * 512, MIB)
        store.freeze()
        try:
            flush = threads.submit(disk.call, "flush")
            wait_until(lambda: server.status()["in_flight_bytes"], "the flush")
            write = threads.submit(disk.pwrite, b"x" * 512, 0)
            assert not wait([write], 0.2).done
            wires[0].socket.close()
            write.result(TIMEOUT_SECONDS)
        finally:
            store.process.send_signal(signal.SIGCONT)
        assert flush.result() == 0


def test_requests_for_statistics_that_outlast_a_disks_store_do_no_harm(rig):
    """The statistics include the time that waiting zeroes will take, which depends on the store."""
    text = f"[disk a]\nstore = {rig.image('a.img', 16 * MIB)}\ndurability = deferred\ndelay = 1h\n[disk b]\nsize = 1M\n"
    server = rig.serve("--config", rig.image("weir.ini", text.encode()))
    worker_pid = server.status("b")["worker_pid"]
    wires = [Wire(rig, "a") for _ in range(100)]
    assert wires[0].ask(ZERO, 0, MIB) == 0 and server.status("a")["zeroing_bytes"] == MIB
    control = rig.enter_context(socket.socket(socket.AF_UNIX))
    control.connect(str(rig.run_dir / "a.control"))

    os.kill(worker_pid, signal.SIGSTOP)
    try:
        for wire in wires:
            wire.socket.sendall(struct.pack("QQQ", STATS, 0, 0) * 200)
        control.sendall(b'{"command": "stop", "force": true}\n')
    finally:
        os.kill(worker_pid, signal.SIGCONT)
    wait_until(lambda: not (rig.run_dir / "a.control").exists(), "the disk to be removed")
    assert server.status("b")["worker_pid"] == worker_pid
