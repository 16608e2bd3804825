"""An NBD store over TCP, and one whose server has FUA but no flush."""

import os
import random
import signal
import socket
import sys

import pytest

from harness import KIB, MIB, wait_until, weir
from nbd_stores import ACTIVATE, churn, refusal


class TcpStore:
    def __init__(self, rig):
        self.rig = rig
        self.listener = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.uri = f"nbd://127.0.0.1:{self.listener.getsockname()[1]}/"

    def start(self, *arguments):
        fd = self.listener.fileno()
        return self.rig.spawn(sys.executable, "-c", ACTIVATE, fd, "nbdkit", "--foreground", *arguments, pass_fds=[fd])


def test_an_export_over_tcp_gets_every_byte_across_lost_links_and_workers(rig):
    expected = bytearray(random.Random(0).randbytes(2 * MIB))
    image, store = rig.image("disk.img", bytes(expected)), TcpStore(rig)
    nbdkit = store.start("file", image)
    server = rig.serve(store.uri, "--memory", "1M")
    assert "in use" in refusal(store.uri) and "in use" in refusal(store.uri.rstrip("/"))
    churn(server.connect(), expected, seed=1)

    nbdkit.kill()
    expected[:MIB] = bytes(MIB)
    server.connect().zero(MIB, 0)
    store.start("file", image)
    churn(server.connect(), expected, seed=2)

    os.kill(server.status()["worker_pid"], signal.SIGKILL)
    churn(server.connect(), expected, seed=3)
    server.stop()
    assert image.read_bytes() == expected


def test_a_late_write_over_tcp_does_not_land_on_a_newer_one(rig):
    image, store = rig.image("disk.img", MIB), TcpStore(rig)
    stuck, released = rig.folder / "stuck", rig.folder / "released"
    pread = f"pread=dd if={image} skip=$4 count=$3 iflag=skip_bytes,count_bytes bs=64k status=none"
    pwrite = f"""pwrite=if mkdir {stuck} 2>/dev/null; then until [ -e {released} ]; do sleep 0.02; done; fi
        dd of={image} seek=$4 oflag=seek_bytes conv=notrunc bs=64k status=none"""
    store.start("eval", "thread_model=echo parallel", "get_size=echo 1M", pread, pwrite)
    server = rig.serve(store.uri, "--delay", "0")
    server.connect().pwrite(b"a" * 4 * KIB, 0)
    wait_until(stuck.exists, "the write to stick")
    weir("restart", server.name)
    server.connect().pwrite(b"b" * 4 * KIB, 0)
    wait_until(lambda: server.status()["oldest_dirty_seconds"] > 0.3, "the newer write to be held back")
    assert image.read_bytes() == bytes(MIB)
    released.touch()
    server.stop()
    assert image.read_bytes()[: 4 * KIB] == b"b" * 4 * KIB


@pytest.mark.parametrize("mode", ["safe", "through", "deferred"])
def test_a_server_with_fua_and_no_flush_is_sent_every_change_with_fua(rig, mode):
    image, log = rig.image("disk.img", b"x" * MIB), rig.folder / "changes"
    put = f"dd of={image} seek=$4 oflag=seek_bytes conv=notrunc bs=64k status=none"
    store = rig.nbdkit(
        "eval",
        "get_size=echo 1M",
        "can_fua=echo native",
        f"pread=dd if={image} skip=$4 count=$3 iflag=skip_bytes,count_bytes bs=64k status=none",
        f"pwrite=echo write $5 >>{log}; {put}",
        f"zero=echo zero $5 >>{log}; head -c $3 /dev/zero | {put}",
        f"trim=echo trim $5 >>{log}",
    )
    assert store.connect().can_fua() and not store.connect().can_flush()
    journal = ["--journal", rig.folder / "journal"] if mode == "deferred" else []
    server = rig.serve(store.uri, "--durability", mode, *journal)
    disk = server.connect()
    disk.pwrite(b"hello", 0)
    disk.flush()
    disk.zero(8 * KIB, 4 * KIB)
    disk.trim(4 * KIB, 64 * KIB)
    weir("sync", server.name)
    assert image.read_bytes()[: 12 * KIB + 1] == b"hello".ljust(4 * KIB, b"x") + bytes(8 * KIB) + b"x"
    changes = [line.partition(" ") for line in log.read_text().splitlines()]
    assert {kind for kind, _, _ in changes} == {"write", "zero", "trim"}
    assert all("fua" in flags for _, _, flags in changes)
    assert server.status()["stores"][0]["errors"] == 0
