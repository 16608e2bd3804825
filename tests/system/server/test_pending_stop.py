"""A stop that a signal began is never forgotten: it finishes as soon as the mount is free and the store works."""

import contextlib
import os
import random
import resource
import signal
import socket
import time

import pytest

from devices import mount, mount_entry, what_is_missing
from harness import MIB, TIMEOUT_SECONDS, run, wait_until, weir

DATA = random.Random(12).randbytes(MIB)
PLACE = 8 * MIB

needs_devices = pytest.mark.skipif(what_is_missing() is not None, reason=what_is_missing() or "")


def limit_file_size(pid, limit):
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


def failing_server(rig, **options):
    """Returns a server that holds DATA at PLACE, where its worker cannot write, and its image and that worker."""
    image = rig.image("disk.img", 16 * MIB)
    server = rig.serve(image, "--memory", "32M", "--delay", "1h", "--store-timeout", "100ms", **options)
    worker = server.status()["worker_pid"]
    limit_file_size(worker, MIB)
    server.connect().pwrite(DATA, PLACE)
    return server, image, worker


def await_obstacle(disk, words):
    wait_until(lambda: words in (disk.status().get("stop_obstacle") or ""), f"an obstacle with {words}")


def await_end(rig, name):
    wait_until(lambda: not (rig.run_dir / f"{name}.lock").exists(), "the server to end")


@pytest.mark.parametrize("event", ["signal", "signal to the worker", "lost keeper", "dead worker"])
def test_it_finishes_when_the_store_is_mended(rig, event):
    server, image, worker = failing_server(rig)
    if event == "lost keeper":
        server.process.kill()
    else:
        os.kill(worker if event == "signal to the worker" else server.pid, signal.SIGTERM)
    await_obstacle(server, "too large")
    server.connect().pwrite(b"more", 0)
    assert "pending" in weir("status", server.name).stdout
    assert f'weir_stop_pending{{disk="{server.name}"}} 1' in weir("status", "--format", "prometheus").stdout
    time.sleep(0.6)
    assert server.log.count("cannot stop") == 1

    if event == "dead worker":
        os.kill(worker, signal.SIGKILL)
    else:
        limit_file_size(worker, resource.RLIM_INFINITY)
    await_end(rig, server.name)
    content = image.read_bytes()
    assert content[PLACE : PLACE + MIB] == DATA and content[:4] == b"more"


def test_systemd_is_asked_for_no_more_time_while_the_store_keeps_failing(rig):
    manager = rig.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(str(rig.folder / "notify"))
    manager.settimeout(TIMEOUT_SECONDS)
    server, _, _ = failing_server(rig, env=os.environ | {"NOTIFY_SOCKET": str(rig.folder / "notify")})
    server.process.terminate()
    while b"pending" not in manager.recv(4096):
        pass
    manager.settimeout(1.5)
    with pytest.raises(TimeoutError):
        manager.recv(4096)


@needs_devices
@pytest.mark.parametrize("event", ["signal", "lost keeper", "restart"])
def test_it_finishes_when_the_mount_is_free(rig, event):
    image = rig.folder / "new.img"
    disk = mount(rig, image, "--size", "32M", "--memory", "16M", "--delay", "1h")
    with (disk.directory / "file").open("wb", buffering=0) as file:
        os.kill(disk.status()["keeper_pid"], signal.SIGKILL if event == "lost keeper" else signal.SIGTERM)
        await_obstacle(disk, "is busy")
        if event == "restart":
            weir("restart", disk.name)
        assert "is busy" in weir("stop", disk.name, status=1).stderr
        assert disk.status()["state"] == "stopping"
        file.write(DATA)
    await_end(rig, disk.name)
    assert mount_entry(disk.directory) is None
    run("debugfs", "-R", f"dump file {rig.folder}/copy", image)
    assert (rig.folder / "copy").read_bytes() == DATA
    with contextlib.suppress(FileNotFoundError):  # under systemd, the log is the journal
        assert (rig.run_dir / f"{disk.name}.log").read_text().count("is busy") <= 2
