"""A store that a new worker cannot open holds up no other disk, and its own disk comes back when the store does."""

import contextlib
import ctypes
import os
import random

import pytest

from harness import MIB, wait_until, weir

DATA = random.Random(5).randbytes(MIB)
FAN_CLOEXEC, FAN_CLASS_CONTENT, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD = 1, 4, 1, 0x10000, -100


@contextlib.contextmanager
def forbidden(path):
    path.chmod(0)
    try:
        yield "Permission denied"
    finally:
        path.chmod(0o600)


@contextlib.contextmanager
def hanging(path):
    """Whoever opens this one file waits for a permission that comes only at the end of the block."""
    libc = ctypes.CDLL(None)
    watch = libc.fanotify_init(FAN_CLOEXEC | FAN_CLASS_CONTENT, os.O_RDONLY)
    if watch < 0:
        pytest.skip("cannot use fanotify")
    try:
        if libc.fanotify_mark(watch, FAN_MARK_ADD, ctypes.c_uint64(FAN_OPEN_PERM), AT_FDCWD, bytes(path)) < 0:
            pytest.skip("fanotify has no permission events")
        yield "hangs"
    finally:
        os.close(watch)


@contextlib.contextmanager
def shrunk(path):
    size = path.stat().st_size
    os.truncate(path, size // 2)
    yield "smaller"
    os.truncate(path, size)


def serve(rig, options=""):
    """Two disks that hold unwritten DATA, in a server that obeys the modes of files even if it is root's."""
    rig.image("a.img", 16 * MIB)
    rig.image("b.img", 16 * MIB)
    text = f"[weir]\nmemory = 48M\n[disk a]\nstore = a.img\nstore-timeout = 100ms\n{options or 'delay = 1h'}\n"
    text += "[disk b]\nstore = b.img\ndelay = 1h\n"
    wrapper = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    server = rig.serve("--config", rig.image("weir.conf", text.encode()), wrapper=wrapper)
    for name in "a", "b":
        server.connect(name).pwrite(DATA, 0)
    return server


def stored(rig, name):
    return (rig.folder / name).read_bytes()[:MIB]


@pytest.mark.parametrize("fault", [forbidden, hanging, shrunk])
def test_the_other_disk_serves_and_this_one_comes_back(rig, fault):
    server = serve(rig)
    with fault(rig.folder / "a.img") as cause:
        weir("restart", "b")
        server.connect("b").pwrite(DATA, MIB)
        weir("sync", "b")
        assert stored(rig, "b.img") == DATA and server.status("b")["state"] == "serving"

        for command in "sync", "stop":
            line = weir(command, "a", status=1).stderr
            assert "a.img" in line and cause in line
        status = server.status("a")
        assert status["state"] == "failing" and cause in status["stores"][0]["error"]
        assert status["stores"][0]["failing_seconds"] > 0 and status["dirty_bytes"] == MIB
        assert server.connect("a").pread(MIB, 0) == DATA

    wait_until(lambda: server.status("a")["state"] == "serving", "the disk to come back")
    assert server.status("a")["restarts"] == 1
    server.stop()
    assert stored(rig, "a.img") == DATA


def test_a_journal_that_cannot_be_opened(rig):
    server = serve(rig, "durability = deferred\njournal = a.journal")
    with forbidden(rig.folder / "a.journal") as cause:
        weir("restart", "b")
        wait_until(lambda: cause in (server.status("a")["journal"]["error"] or ""), "the journal to fail")
        weir("stop", "b")
    wait_until(lambda: "works again" in server.log, "the journal to open")
    server.stop()
    assert server.log.count(cause) == 1 and stored(rig, "a.img") == stored(rig, "b.img") == DATA


@pytest.mark.parametrize("ending", ["mended", "forced"])
def test_a_signal_writes_the_other_disk_and_waits_for_this_one(rig, ending):
    server = serve(rig)
    with forbidden(rig.folder / "a.img") as cause:
        weir("restart", "b")
        server.process.terminate()
        wait_until(lambda: cause in (server.status("b")["stop_obstacle"] or ""), "the stop to be refused")
        assert stored(rig, "b.img") == DATA
        if ending == "forced":
            assert "discarded 1 MiB" in weir("stop", "--force", "a").stderr
    assert server.wait() == 0 and (stored(rig, "a.img") == DATA) == (ending == "mended")
