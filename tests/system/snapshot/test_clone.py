"""`weir snapshot` and `weir clone`, for clients that need no root."""

import errno
import os
import random
import signal
import struct
import threading

import nbd
import pytest

import libweir
from clones import clone, snapshot
from devices import unique_name
from harness import KIB, MIB, TIB, WEIR, memfd_bytes, status_of, wait_until, weir
from vhost_client import FrontEnd
from workers import kill, without_worker, worker_of

SIZE = 2 * MIB + 512
OLD, NEW = (random.Random(seed).randbytes(SIZE) for seed in (1, 2))
SOURCES = {
    "memory": ["--size", f"{SIZE}B"],
    "spilling": ["--size", f"{SIZE}B", "--memory", "256K", "--spill", "."],
    "safe": ["disk.img", "--memory", "256K"],
    "through": ["disk.img", "--memory", "256K", "--durability", "through"],
    "deferred": ["disk.img", "--memory", "1M", "--durability", "deferred"],
    "overlay": ["disk.img", "--overlay", "--memory", "256K", "--spill", "."],
}


def serve(rig, kind="memory", *more):
    rig.image("disk.img", SIZE)
    server = rig.serve(*SOURCES[kind], *more, cwd=rig.folder)
    server.connect().pwrite(OLD, 0)
    return server


def read(disk):
    return disk.connect().pread(SIZE, 0)


@pytest.mark.parametrize("kind", SOURCES)
def test_each_disk_keeps_its_own_contents_through_the_death_of_every_worker(rig, kind):
    source = serve(rig, kind)
    frozen, copy = snapshot(rig, source.name), clone(rig, source.name)
    handle = source.connect()
    handle.pwrite(NEW[:MIB], 700)
    handle.zero(300 * KIB, MIB + 5000)
    kill(worker_of(source))
    source.connect().trim(256 * KIB, 3 * MIB // 2)
    copy.connect().pwrite(b"mine", 4094)
    late, grandchild = clone(rig, frozen.name), clone(rig, copy.name)
    copy.connect().pwrite(b"more", 4096)
    for disk in frozen, copy, source:
        kill(worker_of(disk))

    assert read(frozen) == read(late) == OLD and frozen.connect().is_read_only()
    assert read(copy) == OLD[:4094] + b"mimore" + OLD[4100:]
    assert read(grandchild) == OLD[:4094] + b"mine" + OLD[4098:]
    assert read(source)[: MIB + 700] == OLD[:700] + NEW[:MIB]
    assert grandchild.name in weir("reset", copy.name, status=1).stderr
    grandchild.stop()
    weir("reset", copy.name)
    assert read(copy) == OLD


@pytest.mark.parametrize("kind", ["memory", "safe", "deferred"])
def test_a_copy_of_a_busy_disk_is_one_moment(rig, kind):
    """Write number n goes to page 37n, so the highest number on a copy says what each of its pages must hold."""
    pages, done, stopped = SIZE // 4096, [0], threading.Event()
    source = serve(rig, kind)
    handle = source.connect()
    handle.zero(SIZE, 0)

    def write_on():
        while not stopped.is_set():
            handle.pwrite(struct.pack("<Q", done[0] + 1) * 512, (done[0] + 1) * 37 % pages * 4096)
            done[0] += 1

    writer = threading.Thread(target=write_on)
    writer.start()
    try:
        wait_until(lambda: done[0] > pages)
        earliest = done[0]
        copy = clone(rig, source.name)
        between = done[0]
        weir("save", source.name, rig.folder / "saved.img")
        latest, copied = done[0], read(copy)
    finally:
        stopped.set()
        writer.join()
    for image, first, last in (copied, earliest, between), ((rig.folder / "saved.img").read_bytes(), between, latest):
        moment = max(struct.unpack_from("<Q", image, page * 4096)[0] for page in range(pages))
        assert first <= moment <= last + 1
        for number in range(moment - pages + 1, moment + 1):
            assert image[number * 37 % pages * 4096 :][:4096] == struct.pack("<Q", number) * 512


def test_status_shows_the_family_and_what_each_holds_alone(rig):
    source = serve(rig)
    frozen = snapshot(rig, source.name)
    source.connect().pwrite(NEW[: 64 * KIB], 0)
    copy = clone(rig, source.name)
    source.connect().pwrite(NEW[: 16 * KIB], MIB)
    copy.connect().pwrite(NEW[: 8 * KIB], 0)
    facts = [(status["derives_from"], status["own_bytes"]) for status in (frozen.status(), copy.status())]
    assert facts == [(source.name, 80 * KIB), (source.name, 24 * KIB)]
    assert source.status()["dependants"] == [frozen.name, copy.name]
    assert f"{frozen.name}, {copy.name}" in weir("status", source.name).stdout
    assert f"{source.name}, and holds 80 KiB alone" in weir("status", frozen.name).stdout


def test_a_clone_is_reached_by_libweir_and_a_guest_and_caches_nothing_twice(rig):
    source = serve(rig)
    copy = clone(rig, source.name, "--vhost-user", rig.folder / "vm.sock", "--listen", "127.0.0.1:0")
    source.connect().pwrite(NEW[:MIB], 0)
    with libweir.connect(copy.name) as disk, FrontEnd(rig.folder / "vm.sock") as guest:
        assert disk.pread(SIZE, 0) == OLD and guest.queues[0].read(MIB - 4096, 8192) == OLD[MIB - 4096 : MIB + 4096]
        guest.queues[0].write(0, NEW[:4096])
        assert disk.pread(8192, 0) == copy.connect().pread(8192, 0) == NEW[:4096] + OLD[4096:8192]
    assert copy.status()["resident_bytes"] < 256 * KIB


def test_a_huge_sparse_disk_is_cloned_with_its_holes(rig):
    source = rig.serve("--size", "8T", "--memory", "8M")
    source.connect().pwrite(b"far", 7 * TIB)
    copy = clone(rig, source.name).connect()
    source.connect().zero(4096, 7 * TIB)
    found = []
    copy.block_status(MIB, 7 * TIB - 8192, lambda _, __, words, ___: found.extend(words))
    assert found[:4] == [8192, 3, 4096, 0] and copy.pread(3, 7 * TIB) == b"far"


@pytest.mark.timeout(20)  # a read that waited for --store-timeout would take longer
def test_a_snapshot_that_runs_out_of_room_fails_alone_and_one_that_spills_does_not(rig):
    source = serve(rig)
    small, spilling = (snapshot(rig, source.name, "--memory", "1M", *more) for more in ([], ["--spill", rig.folder]))
    copy = clone(rig, source.name, "--memory", "1M", "--spill", rig.folder)
    source.connect().pwrite(NEW, 0)
    assert read(source) == NEW and read(spilling) == read(copy) == OLD
    with pytest.raises(nbd.Error) as refusal:
        read(small)
    assert refusal.value.errnum == errno.EIO
    with libweir.connect(small.name) as disk, libweir.fails_with(errno.EIO):
        disk.pread(4096, 0)
    assert small.status()["state"] == "failing" and "ran out of room" in small.status()["stores"][0]["error"]
    assert "ran out of room" in weir("clone", small.name, status=1).stderr
    wait_until(lambda: f'the snapshot for "{small.name}" has failed' in source.log)
    small.stop()


def test_a_full_clone_refuses_writes_and_its_source_goes_on(rig):
    source = serve(rig)
    copy = clone(rig, source.name, "--memory", "1M").connect()
    copy.pwrite(NEW[: 512 * KIB], 0)
    with pytest.raises(nbd.Error) as refusal:
        copy.pwrite(NEW[MIB:], MIB)
    assert refusal.value.errnum == errno.ENOSPC and copy.pread(MIB, 0) == NEW[: 512 * KIB] + OLD[512 * KIB : MIB]
    source.connect().pwrite(NEW, 0)
    assert read(source) == NEW


@pytest.mark.unsanitized
def test_clones_together_stay_within_the_cgroup(rig, small_cgroup):
    group = small_cgroup[-1].parent
    next(path for path in (group / "memory.max", group / "memory.limit_in_bytes") if path.exists()).write_text("288M")
    source = rig.serve("--size", "128M", "--memory", "4M", wrapper=small_cgroup)
    data = NEW[:MIB]
    source.connect().pwrite(data, 0)
    copies, refusals = [clone(rig, source.name, wrapper=small_cgroup) for _ in range(2)], []
    for copy in copies:
        try:
            handle = copy.connect()
            for offset in range(0, 96 * MIB, MIB):
                handle.pwrite(OLD[:MIB], offset)
        except nbd.Error as error:
            refusals.append(error.errnum)
    assert refusals == [errno.ENOSPC]
    assert [disk.status()["restarts"] for disk in (source, *copies)] == [0] * 3
    assert source.connect().pread(MIB, 0) == data


def test_a_source_is_stopped_after_its_dependants_and_then_has_its_memory_back(rig):
    source = serve(rig)
    before = memfd_bytes([source.pid])
    frozen = snapshot(rig, source.name)
    copy = clone(rig, frozen.name)
    source.connect().pwrite(NEW, 0)
    weir("restart", source.name)
    assert f'"{frozen.name}", "{copy.name}" derive from it' in weir("stop", source.name, status=1).stderr
    frozen.stop()
    assert read(copy) == OLD
    status = copy.status()
    for pid in status["keeper_pid"], status["worker_pid"]:
        kill(pid)
    wait_until(lambda: memfd_bytes([source.pid]) < before + 256 * KIB, "the snapshot to be freed")
    weir("stop", source.name)


def test_sigterm_drains_a_source_and_its_clone_then_fails_rather_than_show_later_data(rig):
    source = serve(rig, "safe")
    copy = clone(rig, source.name)
    source.connect().pwrite(NEW[:MIB], 0)
    source.stop()
    assert (rig.folder / "disk.img").read_bytes() == NEW[:MIB] + OLD[MIB:]
    rig.serve(rig.folder / "disk.img").connect().pwrite(NEW, 0)
    assert copy.connect().pread(MIB, 0) == OLD[:MIB]
    with pytest.raises(nbd.Error):
        read(copy)
    assert "source has ended" in copy.status()["stores"][0]["error"]
    assert "source has ended" in weir("clone", copy.name, status=1).stderr
    copy.stop()


@pytest.mark.parametrize("end", ["SIGTERM", "SIGKILL", "force", "force one of two"])
def test_a_clone_outlives_a_memory_disk(rig, end):
    config = rig.image("weir.conf", f"[disk a]\nsize = {SIZE}B\n".encode() + b"[disk b]\nsize = 1M\n" * ("two" in end))
    source = rig.serve("--config", config)
    source.connect("a").pwrite(OLD, 0)
    copy, frozen = clone(rig, "a"), snapshot(rig, "a")
    source.connect("a").pwrite(NEW[:MIB], 0)
    {"SIGTERM": source.stop, "SIGKILL": source.kill}.get(end, lambda: weir("stop", "--force", "a"))()
    kill(worker_of(copy))
    assert read(copy) == OLD and copy.status()["state"] == "serving"
    weir("save", frozen.name, rig.folder / "saved.img")
    assert (rig.folder / "saved.img").read_bytes() == OLD


def test_a_read_of_a_clone_waits_for_the_next_worker_of_its_source(rig):
    source = serve(rig, "safe")
    copy = clone(rig, source.name).connect()
    buffer = nbd.Buffer(SIZE)
    with without_worker(source):
        cookie = copy.aio_pread(buffer, 0)
        copy.poll(20)
    while not copy.aio_command_completed(cookie):
        copy.poll(-1)
    assert buffer.to_bytearray() == OLD


def test_a_store_that_cannot_be_read_costs_the_snapshot_and_no_write(rig):
    store = rig.model_disk(rig.image("disk.img", OLD))
    source = rig.serve(store.uri, "--store-timeout", "100ms")
    frozen = snapshot(rig, source.name)
    store.set_fault("failing")
    source.connect().pwrite(NEW[:4096], MIB)
    store.set_fault(None)
    assert source.connect().pread(4096, MIB) == NEW[:4096]
    assert "could not read" in frozen.status()["stores"][0]["error"]


def test_a_command_that_is_killed_leaves_nothing_to_hold_the_source(rig):
    source = serve(rig)
    worker = worker_of(source)
    os.kill(worker, signal.SIGSTOP)
    command = rig.spawn(WEIR, "clone", source.name, "--name", unique_name(rig))
    wait_until(lambda: len(os.listdir(f"/proc/{command.pid}/fd")) > 5, "the command to ask")
    command.kill()
    os.kill(worker, signal.SIGCONT)
    weir("stop", source.name)


def test_clones_of_clones_have_a_limit(rig):
    last = serve(rig)
    for depth in range(16):
        last = clone(rig, last.name)
        last.connect().pwrite(b"x", depth * 4096)
    assert "can be 16 deep" in weir("clone", last.name, status=1).stderr
    assert read(last) == b"".join(b"x" + OLD[at + 1 : at + 4096] for at in range(0, 65536, 4096)) + OLD[65536:]


def test_wrong_requests_are_refused_and_leave_nothing(rig):
    name = serve(rig).name
    for status, words, cause in [
        (1, ["clone", "absent"], "absent"),
        (1, ["snapshot", name, name], "is already"),
        (2, ["snapshot", name], "a name for its snapshot"),
        (2, ["snapshot", name, "a/b"], "name"),
        (2, ["clone", name, "--size", "1G"], "size of its source"),
        (2, ["clone", name, "--memory", "64K"], "at least 1M"),
        (2, ["clone", name, "--via", "kernel"], "plain memory disk"),
        (2, ["clone", name, "--owner", "0"], "for a mount"),
        (1, ["clone", name, "--spill", rig.folder / "absent"], "--spill"),
    ]:
        assert cause in weir(*words, status=status).stderr
    assert [(status["name"], status["dependants"]) for status in status_of()] == [(name, [])]
