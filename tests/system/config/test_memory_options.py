"""--spill, --preload and --max-rate, and messages about a store's health."""

import errno
import os
import random
import time
from pathlib import Path

import nbd
import pytest

from harness import KIB, MIB, TIB, run, wait_until, weir


def spilled_bytes(server):
    for link in Path(f"/proc/{server.status()['worker_pid']}/fd").iterdir():
        try:
            if ".weir-spill-" in os.readlink(link):
                return link.stat().st_blocks * 512
        except FileNotFoundError:
            continue
    raise AssertionError("the worker has no spill file")


@pytest.fixture
def small_tmpfs(rig):
    folder = rig.folder / "small"
    folder.mkdir()
    if run("mount", "-t", "tmpfs", "-o", "size=2M", "tmpfs", folder, status=None).returncode != 0:
        pytest.skip("cannot mount a tmpfs")
    rig.callback(run, "umount", "--lazy", folder)
    return folder


def test_a_disk_spills_only_under_pressure_and_a_trim_returns_the_space(rig):
    folder = rig.folder / "spill"
    folder.mkdir()
    server = rig.serve("--size", "32M", "--memory", "4M", "--spill", folder, "--delay", "1ms")
    disk, data = server.connect(), random.Random(1).randbytes(24 * MIB)
    disk.pwrite(data[: 2 * MIB], 0)
    disk.flush()
    weir("sync", server.name)
    assert spilled_bytes(server) == 0

    disk.pwrite(data, 0)
    assert disk.pread(32 * MIB, 0) == data + bytes(8 * MIB)
    status = server.status()
    assert status["spills"] and status["durability"] is None and status["dirty_bytes"] == 0
    assert status["resident_bytes"] <= 4 * MIB + 256 * KIB and spilled_bytes(server) >= 19 * MIB
    assert not list(folder.iterdir())

    disk.trim(32 * MIB, 0)
    assert disk.pread(32 * MIB, 0) == bytes(32 * MIB)
    wait_until(lambda: spilled_bytes(server) < 256 * KIB, "the file's space to return")
    server.stop()


def test_a_doubtful_spill_folder_is_called_out(rig):
    room = os.statvfs(rig.folder)
    size = room.f_blocks * room.f_frsize + MIB
    if size > 8 * TIB:
        pytest.skip("the scratch folder is too large to outgrow")
    log = rig.serve("--size", size, "--memory", "1M", "--spill", rig.folder).log
    assert "free for a disk of" in log or "itself in RAM" in log
    assert "cannot make a file" in weir("serve", "--size", "1M", "--spill", rig.folder / "none", status=1).stderr


@pytest.mark.root
def test_a_full_spill_folder_fails_writes_and_loses_nothing(rig, small_tmpfs):
    server = rig.serve("--size", "16M", "--memory", "2M", "--spill", small_tmpfs, "--store-timeout", "200ms")
    assert "itself in RAM" in server.log
    disk, data, written = server.connect(), random.Random(2).randbytes(16 * MIB), 0
    with pytest.raises(nbd.Error) as refusal:
        for written in range(0, len(data), 64 * KIB):
            disk.pwrite(data[written : written + 64 * KIB], written)
    assert refusal.value.errnum == errno.ENOSPC
    assert disk.pread(written, 0) == data[:written]
    disk.trim(16 * MIB, 0)
    wait_until(lambda: server.status()["state"] == "serving", "the trim to make room")
    disk.pwrite(data[: 3 * MIB], 0)
    server.stop()


def test_options_that_make_no_sense_are_refused(rig):
    image = rig.image("disk.img", MIB)
    assert "--spill is for" in weir("serve", image, "--spill", rig.folder, status=2).stderr
    assert "--preload needs" in weir("serve", "--size", "1M", "--preload", status=2).stderr
    assert "--max-rate needs" in weir("serve", "--size", "1M", "--max-rate", "1M", status=2).stderr
    assert "did you mean 20M" in weir("serve", image, "--max-rate", "20", status=2).stderr


@pytest.mark.parametrize("size, loaded", [(5 * MIB + 512, 5 * MIB + 512), (24 * MIB, 8 * MIB)])
def test_preload_reads_as_much_as_fits(rig, size, loaded):
    data = random.Random(3).randbytes(size)
    server = rig.serve(rig.image("disk.img", data), "--memory", "8M", "--preload")
    wait_until(lambda: server.status()["preload"]["state"] == "done")
    assert server.status()["preload"] == {"state": "done", "loaded_bytes": loaded, "goal_bytes": loaded}
    assert server.connect().pread(loaded, 0) == data[:loaded]
    status = server.status()
    assert (status["miss_bytes"], status["stores"][0]["read_bytes"]) == (0, loaded)


def test_disks_that_preload_together_get_even_parts(rig):
    text = "[weir]\nmemory = 8M\n" + "".join(f"[disk {name}]\nstore = {name}\nsize = 16M\npreload\n" for name in "ab")
    server = rig.serve("--config", rig.image("weir.conf", text.encode()))
    for name in "ab":
        wait_until(lambda: server.status(name)["preload"]["state"] == "done")
        assert server.status(name)["preload"]["loaded_bytes"] >= 3 * MIB


def test_max_rate_caps_background_writing_but_not_a_sync(rig):
    image, data = rig.image("disk.img", 16 * MIB), random.Random(4).randbytes(16 * MIB)
    server = rig.serve(image, "--memory", "64M", "--delay", "1ms", "--max-rate", "128K/s")
    began = time.monotonic()
    server.connect().pwrite(data, 0)
    wait_until(lambda: server.status()["stores"][0]["written_bytes"] >= 32 * KIB)
    written = server.status()["stores"][0]["written_bytes"]
    assert written <= 128 * KIB * (time.monotonic() - began + 0.25)
    weir("sync", server.name)
    assert image.read_bytes() == data


def flap(server, filler, rounds):
    """Makes the store fail and recover, by filling its file system and emptying it."""
    disk = server.connect()
    for turn in range(rounds):
        run("dd", "if=/dev/zero", f"of={filler}", "bs=64K", status=1)
        disk.pwrite(b"x" * 4 * KIB, turn * 4 * KIB)
        wait_until(lambda: server.status()["state"] == "failing")
        filler.unlink()
        wait_until(lambda: server.status()["state"] == "serving")


@pytest.mark.root
def test_a_flapping_store_does_not_flood_the_log(rig, small_tmpfs):
    began = time.monotonic()
    server = rig.serve(small_tmpfs / "disk.img", "--size", "1M", "--delay", "1ms")
    flap(server, small_tmpfs / "filler", 8)
    wait_until(lambda: "is failing" in server.log and "works again" in server.log)
    assert server.log.count("\n") <= 1 + 6 + (time.monotonic() - began) / 10


@pytest.mark.root
def test_a_blocked_standard_error_does_not_freeze_the_disk(rig, small_tmpfs):
    pipe = rig.folder / "stderr"
    os.mkfifo(pipe)
    end = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    rig.callback(os.close, end)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(end, bytes(4 * KIB))
    wrapper = ["sh", "-c", 'exec "$@" 2>"$0"', pipe]
    server = rig.serve(small_tmpfs / "disk.img", "--size", "1M", "--delay", "1ms", wrapper=wrapper)
    flap(server, small_tmpfs / "filler", 2)
    server.stop()
