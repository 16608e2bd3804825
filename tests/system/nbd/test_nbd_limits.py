"""Slow, vanishing and too many NBD clients."""

import contextlib
import os
import random
import resource
import socket
import time
from pathlib import Path

import pytest

import nbd_wire as wire
from harness import KIB, MIB, wait_until

MAX_CONNECTIONS = 512


def descriptor_count(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def stuff(client, message):
    """Sends as much as the socket takes now."""
    client.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        client.send(message)


def test_one_byte_at_a_time(rig):
    with wire.Client(rig.serve("--size", "1M").socket, flags=None) as client:
        message = b"\0\0\0\3" + wire.option(wire.EXPORT_NAME)
        message += wire.request(wire.WRITE, 4094, 4, cookie=1) + b"slow" + wire.request(wire.READ, 4094, 4, cookie=2)
        for byte in message:
            client.send(bytes([byte]))
            time.sleep(0.001)
        client.take(10)
        assert (client.reply(), client.reply(), client.take(4)) == ((0, 1), (0, 2), b"slow")


@pytest.mark.unsanitized
def test_clients_that_never_read_hold_little_and_starve_nobody(rig):
    server, data = rig.serve("--size", "32M"), random.Random(1).randbytes(32 * MIB)
    handle = server.connect()
    handle.pwrite(data, 0)
    before = server.held_bytes()
    clients = [rig.enter_context(wire.Client(server.socket)).start() for _ in range(300)]
    assert server.held_bytes() - before < 300 * 4 * KIB
    for client in clients:
        client.sendall(wire.request(wire.READ, 0, 32 * MIB) * 4000)
    for client in clients:
        client.recv(1, socket.MSG_PEEK)
    assert server.held_bytes() - before < 16 * MIB + 300 * 64 * KIB

    handle.pwrite(data, 0)
    assert (handle.pread(32 * MIB, 0) == data) is True
    assert clients[-1].reply() == (0, 0)
    assert (clients[-1].take(32 * MIB) == data) is True


def test_clients_that_vanish_leave_nothing_behind(rig):
    chance = random.Random(2)
    server = rig.serve(rig.image("disk.img", b"kept" * 4 * MIB), "--memory", "2M")
    worker, handle = server.status()["worker_pid"], server.connect()
    before = descriptor_count(worker)
    script = wire.go() + wire.request(wire.READ, 0, 8 * MIB) * 2 + wire.request(wire.FLUSH)
    write = wire.go() + wire.request(wire.WRITE, 8 * MIB, 8 * MIB) + b"x" * 100_000
    for _ in range(100):
        with wire.Client(server.socket) as client:
            message = chance.choice([script, write])
            stuff(client, message[: chance.choice([len(message), chance.randrange(len(message))])])
            time.sleep(chance.choice([0, 0.002]))
    wait_until(lambda: descriptor_count(worker) <= before, "the sockets to be closed")
    assert handle.pread(4, 0) == b"kept"
    server.stop()


def test_silent_clients_fill_the_server_only_until_their_deadline(rig):
    server = rig.serve("--size", "1M")
    handle = server.connect()
    silent = [rig.enter_context(wire.Client(server.socket)) for _ in range(MAX_CONNECTIONS - 1)]
    with socket.socket(socket.AF_UNIX) as extra:
        extra.connect(str(server.socket))
        assert extra.recv(1) == b""
    assert handle.pread(1, 0) == b"\0"
    assert all(client.is_hung_up() for client in silent)
    assert handle.pread(1, 0) == server.connect().pread(1, 0)


@pytest.mark.unsanitized
def test_running_out_of_descriptors_does_not_spin(rig):
    server = rig.serve("--size", "1M")
    worker, handle = server.status()["worker_pid"], server.connect()
    soft, hard = resource.prlimit(worker, resource.RLIMIT_NOFILE)
    resource.prlimit(worker, resource.RLIMIT_NOFILE, (3, hard))
    with socket.socket(socket.AF_UNIX) as waiting:
        waiting.connect(str(server.socket))
        assert handle.pread(1, 0) == b"\0"
        before = cpu_seconds(worker)
        time.sleep(0.5)
        assert cpu_seconds(worker) - before < 0.1
        resource.prlimit(worker, resource.RLIMIT_NOFILE, (soft, hard))
        assert waiting.recv(8) == b"NBDMAGIC"
