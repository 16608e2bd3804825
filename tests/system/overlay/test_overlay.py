"""--overlay and `weir reset`, for clients that need no root."""

import errno
import random
import threading

import nbd
import pytest

import libweir
from crashes import Crash
from harness import KIB, MIB, TIB, memfd_bytes, status_of, wait_until, weir
from vhost_client import FrontEnd
from workers import kill, worker_of

SIZE = 2 * MIB + 700
BASE = random.Random(1).randbytes(SIZE)


def scribble(disk, model, seed, count=200):
    chance = random.Random(seed)
    for _ in range(count):
        length = chance.choice([1, 512, 4096, 30000])
        offset = min(chance.randrange(len(model)), len(model) - length)
        data = chance.randbytes(length) if chance.random() < 0.7 else bytes(length)
        if any(data):
            disk.pwrite(data, offset)
        else:
            chance.choice([disk.zero, disk.trim])(length, offset)
        model[offset : offset + length] = data


def extents(disk, length):
    found = []
    while (offset := sum(length for length, _ in found)) < length:
        disk.block_status(length - offset, offset, lambda _, __, words, ___: found.extend(zip(words[::2], words[1::2])))
    return found


@pytest.mark.parametrize("memory", [("--memory", "4M"), ("--memory", "256K", "--spill", ".")], ids=["held", "spilled"])
def test_overlays_keep_their_own_changes_through_a_crash_until_a_reset(rig, memory):
    base = rig.image("base.img", BASE)
    servers = [rig.serve(base, "--overlay", *memory, cwd=rig.folder) for _ in range(2)]
    models = [bytearray(BASE), bytearray(BASE)]
    for seed, (server, model) in enumerate(zip(servers, models)):
        scribble(server.connect(), model, seed)
        kill(worker_of(server))
    assert [server.connect().pread(SIZE, 0) for server in servers] == models
    status = servers[0].status()
    assert (status["derives_from"], status["durability"], status["dirty_bytes"]) == (str(base), None, 0)
    assert 512 * KIB < status["own_bytes"] < 2 * SIZE

    connected = servers[0].connect()
    weir("reset", servers[0].name)
    assert connected.pread(SIZE, 0) == BASE and servers[0].status()["own_bytes"] == 0
    models[0] = bytearray(BASE)
    scribble(connected, models[0], 2, 20)
    weir("restart", servers[0].name)
    assert [server.connect().pread(SIZE, 0) for server in servers] == models
    for server in servers:
        server.stop()
    assert base.read_bytes() == BASE


def test_a_full_overlay_refuses_new_pages_and_keeps_the_rest(rig):
    disk = rig.serve(rig.image("base.img", BASE), "--overlay", "--memory", "1M").connect()
    room = MIB - MIB // 32
    disk.pwrite(b"a" * room, 0)
    with pytest.raises(nbd.Error) as refusal:
        disk.pwrite(b"b", MIB)
    assert refusal.value.errnum == errno.ENOSPC
    disk.pwrite(b"c" * 4096, 0)
    disk.trim(4096, 4096)
    disk.pwrite(b"d", MIB)
    start = b"c" * 4096 + bytes(4096) + b"a" * (room - 8192)
    assert disk.pread(SIZE, 0) == start + BASE[room:MIB] + b"d" + BASE[MIB + 1 :]


def test_extents_join_those_of_the_base_and_the_changes(rig):
    base = rig.image("base.img", 4 * MIB)
    with base.open("r+b") as file:
        file.write(BASE[: 2 * MIB])
    disk = rig.serve(base, "--overlay").connect()
    disk.zero(MIB, MIB)
    disk.pwrite(b"x" * MIB, 3 * MIB)
    flags = [flag for length, flag in extents(disk, 4 * MIB) for _ in range(length // (64 * KIB))]
    assert flags == [0] * 16 + [nbd.STATE_HOLE | nbd.STATE_ZERO] * 32 + [0] * 16


def test_trimming_a_huge_overlay_takes_little_memory(rig):
    server = rig.serve(rig.nbdkit("pattern", f"size={TIB}").uri, "--overlay", "--memory", "1M")
    disk = server.connect()
    for offset in range(0, TIB // 8, 2 << 30):
        disk.trim(2 << 30, offset)
    assert disk.pread(8, 4096) == bytes(8) and disk.pread(8, TIB - 8) == (TIB - 8).to_bytes(8, "big")
    assert server.memfd_bytes() < MIB


def test_overlays_share_an_export_and_count_only_its_reads(rig):
    uri = rig.serve(rig.image("base.img", BASE), "--read-only").uri
    one, two = (rig.serve(uri, "--overlay", "--memory", "256K", "--spill", rig.folder) for _ in range(2))
    one.connect().pwrite(b"x" * MIB, 0)
    assert one.connect().pread(MIB // 2, 0) == b"x" * (MIB // 2) and two.connect().pread(SIZE, 0) == BASE
    store = one.status()["stores"][0]
    assert store["read_bytes"] == 0 and store["name"] == f"{uri} with its changes in {rig.folder}"


def test_a_reset_gives_the_memory_back(rig):
    server = rig.serve(rig.image("base.img", 32 * MIB), "--overlay", "--memory", "32M")
    server.connect().pwrite(b"x" * 8 * MIB, 0)
    assert memfd_bytes([server.pid]) >= 8 * MIB
    weir("reset", server.name)
    wait_until(lambda: memfd_bytes([server.pid]) < 3 * MIB, "the memory to be given back")


def test_a_mapped_read_is_from_one_side_of_a_reset(rig):
    size = 512 * KIB
    server = rig.serve(rig.image("base.img", b"b" * size), "--overlay")
    seen, stopped = [], threading.Event()

    def read_on(disk):
        while not stopped.is_set():
            data = disk.pread(size, 0)
            seen.append((data[0], data[-1]))

    with libweir.connect(server.name) as disk:
        for _ in range(5):
            disk.pwrite(b"c" * size, 0)
            stopped.clear()
            reader = threading.Thread(target=read_on, args=(disk,))
            reader.start()
            try:
                weir("reset", server.name)
            finally:
                stopped.set()
                reader.join()
            assert disk.pread(size, 0) == b"b" * size
    assert seen and all(first == last for first, last in seen)


def test_reset_refuses_a_guest_and_a_disk_that_is_no_overlay(rig):
    server = rig.serve(rig.image("base.img", MIB), "--overlay", "--vhost-user", rig.folder / "vm.sock")
    server.connect().pwrite(b"kept", 0)
    with FrontEnd(rig.folder / "vm.sock"):
        assert "a virtual machine is connected" in weir("reset", server.name, status=1).stderr
    assert server.connect().pread(4, 0) == b"kept"
    assert "neither an overlay" in weir("reset", rig.serve("--size", "1M").name, status=1).stderr


def test_overlays_of_one_config_file_share_a_base_but_not_with_a_writer(rig):
    base = rig.image("base.img", BASE)
    text = "[weir]\nmemory = 8M\n" + "".join(f"[disk {name}]\nstore = base.img\noverlay\n" for name in "ab")
    server = rig.serve("--config", rig.image("weir.conf", text.encode()))
    server.connect("a").pwrite(b"a" * SIZE, 0)
    server.connect("b").pwrite(b"b" * SIZE, 0)
    weir("reset", "a")
    assert [server.connect(name).pread(SIZE, 0) for name in "ab"] == [BASE, b"b" * SIZE]
    assert status_of("b")["own_bytes"] == 513 * 4096
    assert "in use" in weir("serve", base, status=1).stderr


def test_a_base_that_needs_its_journal_is_refused(rig):
    crash = Crash(rig)
    assert "weir recover" in weir("serve", crash.image, "--overlay", "--spill", rig.folder, status=1).stderr
    weir("recover", crash.image)
    assert rig.serve(crash.image, "--overlay").connect().pread(len(crash.after), 0) == crash.after


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--size", "1M"], "needs a store"),
        (["a", "b"], "takes one store"),
        (["a", "--durability", "deferred"], "never durable"),
        (["a", "--max-rate", "1M"], "needs --spill"),
    ],
)
def test_what_cannot_work_with_an_overlay_is_refused(arguments, words):
    assert words in weir("serve", "--overlay", *arguments, status=2).stderr
