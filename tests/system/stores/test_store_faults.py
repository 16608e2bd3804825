"""A store that is full, failing, hung or gone loses nothing, and gets everything once it is back."""

import contextlib
import os
import random
import signal
import time

import nbd
import pytest

from harness import KIB, MIB, wait_until


def flush_at_last(disk):
    """A flush may still get the error of a store that has only just been mended."""

    def attempt():
        with contextlib.suppress(nbd.Error):
            disk.flush()
            return True

    wait_until(attempt, "a flush to succeed")


@pytest.mark.parametrize(
    "fault, cause, errno",
    [
        ("full", "No space left on device", "ENOSPC"),
        ("failing", "Input/output error", "EIO"),
        ("hung", "Connection timed out", "EIO"),
        ("gone", "Connection refused", "EIO"),
    ],
)
def test_waiters_get_the_error_and_the_data_is_kept(rig, fault, cause, errno):
    image = rig.image("disk.img", 8 * MIB)
    store = rig.model_disk(image, volatile="drop")
    server = rig.serve(store.uri, "--memory", "2M", "--store-timeout", "300ms")
    disk, data = server.connect(), random.Random(1).randbytes(256 * KIB)
    disk.pwrite(data, 0)
    if fault == "gone":
        store.kill()
    else:
        store.set_fault(fault)

    with pytest.raises(nbd.Error) as refusal:
        disk.flush()
    assert refusal.value.errno == errno
    with pytest.raises(nbd.Error):
        disk.pwrite(b"x" * 4 * MIB, MIB)
    assert disk.pread(len(data), 0) == data
    wait_until(lambda: server.status()["stores"][0]["error"] == cause, "status to name the cause")
    assert server.status()["state"] == "failing"

    if fault == "gone":
        rig.model_disk(image, volatile="drop", socket=store.socket)
    else:
        store.set_fault(None)
    flush_at_last(disk)
    assert image.read_bytes()[: len(data)] == data
    wait_until(lambda: server.status()["state"] == "serving")


@pytest.mark.parametrize("volatile", ["drop", "mixed"])
def test_what_a_power_cut_of_the_store_lost_is_written_again(rig, volatile):
    image, dice = rig.image("disk.img", 4 * MIB), random.Random(2)
    store = rig.model_disk(image, 40e6, 0.002, volatile=volatile)
    server = rig.serve(store.uri, "--delay", "0")
    disk = server.connect()
    for _ in range(3):
        written_before = server.status()["stores"][0]["written_bytes"]
        disk.pwrite(data := dice.randbytes(4 * MIB), 0)
        wait_until(lambda: server.status()["stores"][0]["written_bytes"] > written_before + MIB)
        store.kill()
        store = rig.model_disk(image, 40e6, 0.002, volatile=volatile, socket=store.socket)
        disk.flush()
        assert image.read_bytes() == data


def test_a_failing_member_is_named_and_the_other_carries_on(rig):
    images = [rig.image(name, 2 * MIB) for name in "ab"]
    good, bad = map(rig.model_disk, images)
    server = rig.serve(good.uri, bad.uri, "--delay", "0")
    bad.set_fault("failing")
    disk = server.connect()
    disk.pwrite(b"x" * MIB, 0)
    wait_until(lambda: images[0].read_bytes()[: MIB // 2] == b"x" * (MIB // 2))
    wait_until(lambda: [store["health"] for store in server.status()["stores"]] == ["ok", "failing"])
    bad.set_fault(None)
    disk.flush()
    assert images[1].read_bytes()[: MIB // 2] == b"x" * (MIB // 2)


def test_a_late_write_of_a_dead_worker_cannot_overwrite_a_newer_one(rig):
    image, held, gate = rig.image("disk.img", MIB), rig.folder / "held", rig.folder / "gate"
    hold_the_first = f"if mkdir {held} 2>/dev/null; then until test -e {gate}; do sleep 0.02; done; late=1; fi"
    write = f"dd of={image} seek=$4 oflag=seek_bytes conv=notrunc bs=64k status=none"
    store = rig.nbdkit(
        "eval",
        "thread_model=echo parallel",
        "get_size=echo 1M",
        "pread=head -c $3 /dev/zero",
        f'pwrite={hold_the_first}; {write}; test -z "$late" || touch {held}/landed',
    )
    server = rig.serve(store.uri, "--delay", "0")
    server.connect().pwrite(b"o" * 4 * KIB, 0)
    wait_until(held.exists)
    os.kill(server.status()["worker_pid"], signal.SIGKILL)

    disk = server.connect()
    disk.pwrite(b"n" * 4 * KIB, 0)
    time.sleep(0.3)  # in which a worker without a fence would write
    gate.touch()
    disk.flush()
    wait_until((held / "landed").exists)
    assert image.read_bytes()[: 4 * KIB] == b"n" * 4 * KIB
