"""Ceph images as the slow store, the write log and the read cache of one disk."""

import os
import signal

from harness import MIB, weir
from test_rbd import SIZE, same, scribble


def test_images_serve_as_both_tiers_through_a_dead_worker_and_a_crash(rig, ceph):
    image = ceph.create(SIZE)
    logged = f"rbd:{image}", "--write-log", f"rbd:{ceph.create(SIZE)}"
    server = rig.serve(*logged, "--read-cache", f"rbd:{ceph.create(SIZE)}", "--memory", "8M", "--delay", "1h")
    model = scribble(server.connect(), bytearray(SIZE), seed=1, count=20)
    os.kill(server.status()["worker_pid"], signal.SIGKILL)
    disk = server.connect()
    assert same(disk.pread(SIZE, 0), model)
    model[MIB : MIB + 4096] = last = b"last" * 1024
    disk.pwrite(last, MIB)
    disk.flush()
    assert [tier["health"] for tier in server.status()["tiers"]] == ["ok", "ok"]
    server.kill()
    assert "without its write log" in weir("serve", f"rbd:{image}", status=1).stderr
    assert "Replayed" in weir("recover", *logged).stdout
    assert same(ceph.export(image), model)
