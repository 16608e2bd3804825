"""A dead worker's write to qemu-nbd, which shuts a half-closed socket down without waiting for its requests."""

import contextlib
import os
import random
import signal
import socket
import struct
import sys
import threading
import time

import pytest

from harness import KIB, MIB, wait_until
from nbd_stores import ACTIVATE

OLD, NEW = b"o" * 4 * KIB, b"n" * 4 * KIB


class StickyStore:
    """qemu-nbd in front of a disk whose first write sticks until it is released."""

    def __init__(self, rig, transport, tls=False):
        self.image, self.stuck, self.gate = rig.image("disk.img", 8 * MIB), rig.folder / "stuck", rig.folder / "gate"
        disk = rig.nbdkit(
            "eval",
            "thread_model=echo parallel",
            "get_size=echo 8M",
            f"pread=dd if={self.image} skip=$4 count=$3 iflag=skip_bytes,count_bytes bs=64k status=none",
            f"""pwrite=if mkdir {self.stuck} 2>/dev/null; then until [ -e {self.gate} ]; do sleep 0.02; done; late=1; fi
            dd of={self.image} seek=$4 oflag=seek_bytes conv=notrunc bs=64k status=none
            [ -z "$late" ] || touch {self.stuck}/landed""",
        )
        scheme, query, options = "nbd", [], ["--persistent", "--shared=0", "--format=raw"]
        if tls:
            keys = rig.image("keys.psk", f"alice:{'11' * 32}\n".encode())
            scheme, query = "nbds", [f"tls-psk-file={keys}"]
            options += [f"--object=tls-creds-psk,id=keys,endpoint=server,dir={rig.folder}", "--tls-creds=keys"]
        if transport == "unix":
            listener = socket.create_server(str(rig.folder / "qemu.sock"), family=socket.AF_UNIX)
            self.uri = f"{scheme}+unix://alice@/?" + "&".join([f"socket={listener.getsockname()}", *query])
        else:
            listener = socket.create_server(("127.0.0.1", 0))
            self.uri = f"{scheme}://alice@127.0.0.1:{listener.getsockname()[1]}/?" + "&".join(query)
        with listener:
            fd = listener.fileno()
            self.qemu = rig.spawn(sys.executable, "-c", ACTIVATE, fd, "qemu-nbd", *options, disk.uri, pass_fds=[fd])

    def release(self):
        self.gate.touch()
        wait_until((self.stuck / "landed").exists, "the old write to land")


def kill_worker(server):
    os.kill(pid := server.status()["worker_pid"], signal.SIGKILL)
    wait_until(lambda: server.status().get("worker_pid") not in (pid, None), "a new worker")


def with_a_stuck_write(rig, store):
    server = rig.serve(store.uri, "--delay", "0")
    server.connect().pwrite(OLD, 0)
    wait_until(store.stuck.exists, "the write to stick")
    server.connect().pwrite(NEW, 0)
    return server


@pytest.mark.parametrize("transport, tls", [("unix", False), ("tcp", False), ("unix", True)])
def test_a_late_write_does_not_land_on_a_newer_one(rig, transport, tls):
    store = StickyStore(rig, transport, tls)
    server = with_a_stuck_write(rig, store)
    for _ in range(2):  # the second worker dies while it waits at the fence
        kill_worker(server)
        time.sleep(0.3)  # in which a worker without a fence would write
    assert not any(store.image.read_bytes())
    store.release()
    server.stop()
    assert store.image.read_bytes()[: len(NEW)] == NEW
    assert "cannot be fenced" not in server.log


@pytest.mark.parametrize("transport, tls", [("unix", False), ("tcp", False), ("unix", True)])
def test_a_write_that_was_sent_by_half_is_not_waited_for(rig, transport, tls):
    store, data = StickyStore(rig, transport, tls), random.Random(1).randbytes(4 * MIB)
    store.gate.touch()
    server = rig.serve(store.uri, "--delay", "0")
    server.connect().pread(1, 0)
    os.kill(store.qemu.pid, signal.SIGSTOP)
    server.connect().pwrite(data, 0)
    wait_until(lambda: server.status()["in_flight_bytes"], "a write to be sent")
    kill_worker(server)
    os.kill(store.qemu.pid, signal.SIGCONT)
    server.stop()
    assert store.image.read_bytes()[: len(data)] == data
    assert "cannot be fenced" not in server.log


def test_a_write_that_cannot_be_fenced_is_reported_and_waited_out(rig):
    store = StickyStore(rig, "tcp", tls=True)
    server = with_a_stuck_write(rig, store)
    kill_worker(server)
    wait_until(lambda: "cannot be fenced" in (server.status()["stores"][0]["error"] or ""), "status to show the doubt")
    assert not any(store.image.read_bytes())
    store.release()
    server.stop()
    assert store.image.read_bytes()[: len(NEW)] == NEW
    assert "cannot be fenced" in server.log


class CongestedStore:
    """An NBD server on TCP that, once told to, reads a few writes slowly and then no more, and answers none of them."""

    def __init__(self, listener):
        self.listener, self.held = listener, []
        self.congest, self.is_congested, self.go_on = threading.Event(), threading.Event(), threading.Event()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.serve, args=(self.listener.accept()[0],), daemon=True).start()

    def serve(self, peer):
        def receive():
            _, _, command, cookie, _, length = struct.unpack(">IHHQQI", peer.recv(28, socket.MSG_WAITALL))
            if command == 1 and len(peer.recv(length, socket.MSG_WAITALL)) < length:
                raise TimeoutError
            return command, struct.pack(">IIQ", 0x67446698, 0, cookie) + bytes(length if command == 0 else 0)

        def send(reply):
            with lock, contextlib.suppress(OSError):
                peer.sendall(reply)

        lock = threading.Lock()
        with peer, contextlib.suppress(OSError, struct.error):
            send(b"NBDMAGIC" + struct.pack(">QQI", 0x420281861253, 64 * MIB, 5) + bytes(124))
            while (request := receive())[0] != 1 or not self.congest.is_set():
                threading.Timer(0.03, send, [request[1]]).start()  # the latency widens Weir's window
            self.congest.clear()
            replies = [request[1]]
            time.sleep(0.3)
            replies += [receive()[1] for _ in range(2)]
            time.sleep(0.3)
            self.is_congested.set()
            self.go_on.wait()
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 300000))
            with contextlib.suppress(OSError, struct.error):
                while True:
                    replies.append(receive()[1])
            send(b"".join(replies[:-1]))
            self.held.append(lambda: send(replies[-1]))
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
            while peer.recv(MIB):
                pass


def test_a_write_that_went_out_whole_behind_a_backlog_is_waited_for(rig):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        store = CongestedStore(listener)
        server = rig.serve(f"nbd://127.0.0.1:{listener.getsockname()[1]}", "--memory", "128M")
        disk = server.connect()
        for _ in range(6):
            disk.pwrite(b"w" * 16 * MIB, 0)
            disk.flush()
        store.congest.set()
        disk.pwrite(b"o" * 16 * MIB, 0)
        disk.aio_flush()
        wait_until(store.is_congested.is_set, "the store to stop reading")
        kill_worker(server)
        store.go_on.set()
        wait_until(lambda: store.held, "the store to hold one reply back")
        time.sleep(2)
        assert "cannot be fenced" not in server.log and server.status()["stores"][0]["writes"] == 0
        store.held[0]()
        server.stop()
