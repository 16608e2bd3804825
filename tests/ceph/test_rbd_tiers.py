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


def test_images_that_a_reload_added_go_through_an_upgrade(rig, ceph):
    image = ceph.create(SIZE)
    config = rig.image("weir.conf", b"[disk first]\nsize = 8M\n")
    server = rig.serve("--config", config, "--memory", "32M")
    added = f"[disk added]\nstore = rbd:{image}\nread-cache = rbd:{ceph.create(SIZE)}\ndelay = 1h\n"
    config.write_text(config.read_text() + added)
    weir("reload", "first")
    model = scribble(server.connect("added"), bytearray(SIZE), seed=2, count=10)
    weir("restart", "added", "--upgrade")
    model = scribble(server.connect("added"), model, seed=3, count=10)
    weir("stop", "added")
    assert same(ceph.export(image), model)
    assert same(rig.serve(f"rbd:{image}").connect().pread(SIZE, 0), model)
