"""`weir set --size` on a served disk: each kind of store, each kind of client, and what is refused."""

import os
import random
import resource
import socket
import struct
import threading

import nbd
import pytest

import libweir
from crashes import is_committed
from harness import KIB, MIB, TIMEOUT_SECONDS, WEIR, run, wait_until, weir
from vhost_client import CONFIG_WCE_OFFSET, SECTOR, FrontEnd, Message
from workers import kill, worker_of

OLD, NEW = 4 * MIB, 12 * MIB
DATA = random.Random(1).randbytes(NEW)


def grow(server, size=NEW):
    weir("set", server.name, "--size", size)
    assert server.status()["size_bytes"] == size


def refusal(server, size, *options):
    """Returns the message, having checked that the disk is as it was."""
    before = server.status()
    said = weir("set", server.name, "--size", size, *options, status=None)
    after = server.status()
    assert said.returncode and said.stderr.count("\n") == 1
    assert all(before[key] == after[key] for key in ("size_bytes", "memory_bytes"))
    return said.stderr


def holds(server, data):
    """Keeps pytest from describing how megabytes differ."""
    return server.connect().pread(len(data), 0) == data


def test_a_memory_disk_and_its_default_budget_grow(rig):
    server = rig.serve("--size", OLD - 100)
    old_client = server.connect()
    old_client.pwrite(DATA[: OLD - 100], 0)
    grow(server)
    assert holds(server, DATA[: OLD - 100] + bytes(NEW - OLD + 100))
    server.connect().pwrite(DATA, 0)
    assert old_client.get_size() == OLD - 100 and old_client.pread(MIB, 2 * MIB) == DATA[2 * MIB : 3 * MIB]
    kill(worker_of(server))
    assert holds(server, DATA)


def test_a_budget_that_was_given_stays(rig):
    server = rig.serve("--size", OLD, "--memory", "2M", "--spill", rig.folder)
    grow(server)
    server.connect().pwrite(DATA, 0)
    kill(worker_of(server))
    assert holds(server, DATA) and server.status()["memory_bytes"] == 2 * MIB


@pytest.mark.parametrize("layer", ["none", "journal", "write-log", "read-cache"])
def test_a_file_grows_under_each_layer_and_each_worker(rig, layer):
    options = {
        "none": [],
        "journal": ["--durability", "deferred"],
        "write-log": ["--write-log", rig.image("log", 8 * MIB)],
        "read-cache": ["--read-cache", rig.image("cache", 16 * MIB)],
    }[layer]
    image = rig.folder / "disk.img"
    options = [image, "--size", OLD, "--memory", "2M", *options]
    server = rig.serve(*options)
    for size in 8 * MIB, NEW:
        grow(server, size)
        server.connect().pwrite(DATA[:size], 0)
        kill(worker_of(server))
        assert holds(server, DATA[:size]) and server.status()["stores"][0]["size_bytes"] == size
    server.stop()
    assert image.read_bytes() == DATA
    assert holds(rig.serve(*options), DATA), "the line that made the file must still start it"


def test_a_commit_beyond_the_old_end_is_replayed(rig):
    image = rig.image("disk.img", OLD)
    server = rig.serve(image, "--durability", "deferred", "--memory", "4M", "--delay", "1h")
    grow(server)
    resource.prlimit(worker_of(server), resource.RLIMIT_FSIZE, (OLD, OLD))
    disk = server.connect()
    disk.pwrite(DATA[: 64 * KIB], 8 * MIB)
    disk.flush()
    disk.pwrite(b"after a flush, so that the epoch needs the journal", 0)
    rig.spawn(WEIR, "sync", server.name)
    wait_until(lambda: server.status()["stores"][0]["health"] == "failing", "the epoch to stick")
    server.kill()
    assert is_committed(rig.folder / "disk.img.weir-journal") and not any(image.read_bytes()[8 * MIB : 9 * MIB])
    weir("recover", image)
    assert image.read_bytes()[8 * MIB : 8 * MIB + 64 * KIB] == DATA[: 64 * KIB]


def test_a_log_beyond_the_old_end_is_replayed(rig):
    image = rig.image("disk.img", OLD)
    options = image, "--write-log", rig.image("log", 8 * MIB), "--memory", "4M", "--delay", "1h"
    server = rig.serve(*options)
    grow(server)
    resource.prlimit(worker_of(server), resource.RLIMIT_FSIZE, (8 * MIB, 8 * MIB))
    server.connect().pwrite(DATA[: 4 * KIB], 10 * MIB, nbd.CMD_FLAG_FUA)
    server.kill()
    assert not any(image.read_bytes()[10 * MIB : 11 * MIB])
    assert rig.serve(*options).connect().pread(4 * KIB, 10 * MIB) == DATA[: 4 * KIB]


def test_a_preallocated_file_stays_so_and_a_longer_one_is_not_cut(rig):
    image = rig.image("disk.img", DATA[:OLD])
    server = rig.serve(image)
    grow(server, 6 * MIB)
    assert image.stat().st_blocks * 512 >= 6 * MIB
    with image.open("r+b") as file:
        os.pwrite(file.fileno(), DATA[6 * MIB :], 6 * MIB)
    grow(server, 8 * MIB)
    assert image.stat().st_size == NEW
    assert server.connect().pread(2 * MIB, 6 * MIB) == DATA[6 * MIB : 8 * MIB]


def test_a_file_that_cannot_grow_changes_nothing(rig):
    image = rig.image("disk.img", OLD)
    server = rig.serve(image, "--memory", "2M")
    resource.prlimit(worker_of(server), resource.RLIMIT_FSIZE, (8 * MIB, 8 * MIB))
    assert "File too large" in refusal(server, NEW, "--memory", "4M") and image.stat().st_size == OLD
    os.truncate(image, MIB)
    assert "smaller than it was" in refusal(server, 8 * MIB) and image.stat().st_size == MIB
    os.truncate(image, OLD)
    grow(server, 8 * MIB)


def test_an_nbd_export_is_followed_under_a_writer(rig):
    image = rig.image("disk.img", OLD)
    server = rig.serve(rig.nbdkit("file", image).uri, "--memory", "1M", "--delay", "0")
    disk, model, enough = server.connect(), bytearray(NEW), threading.Event()

    def write():
        chance = random.Random(2)
        while not enough.is_set():
            offset, data = chance.randrange(OLD - 64 * KIB), chance.randbytes(64 * KIB)
            disk.pwrite(data, offset)
            model[offset : offset + len(data)] = data

    writer = threading.Thread(target=write)
    writer.start()
    try:
        assert "grow it first" in refusal(server, NEW)
        os.truncate(image, NEW)
        grow(server)
    finally:
        enough.set()
        writer.join()
    weir("sync", server.name)
    assert server.status()["stores"][0]["errors"] == 0
    kill(worker_of(server))
    server.connect().pwrite(DATA[OLD:], OLD)
    server.stop()
    assert image.read_bytes() == model[:OLD] + DATA[OLD:]


def test_a_reload_grows_a_disk_and_a_snapshot_keeps_its_size(rig):
    config = rig.folder / "weir.conf"
    text = "[disk ram]\nsize = {0}\n[disk file]\nstore = {1}\nsize = {0}\n"
    config.write_text(text.format(OLD, rig.folder / "disk.img"))
    server = rig.serve("--config", config)
    server.connect("ram").pwrite(DATA[:OLD], 0)
    weir("snapshot", "ram", "before")
    rig.callback(weir, "stop", "--force", "before", status=None)
    config.write_text(text.format(NEW, rig.folder / "disk.img"))
    weir("reload", "ram")
    for name in "ram", "file":
        server.connect(name).pwrite(DATA[::-1], 0)
    weir("restart", "ram")
    assert all(server.connect(name).pread(NEW, 0) == DATA[::-1] for name in ("ram", "file"))
    assert server.log.count("size changed from 4 MiB to 12 MiB, by a reload") == 2
    with libweir.connect("before") as snapshot:
        assert snapshot.call("size") == OLD and snapshot.pread(OLD, 0) == DATA[:OLD]
    assert "snapshot" in weir("set", "before", "--size", NEW, status=1).stderr


def test_what_cannot_grow(rig):
    image = rig.image("disk.img", OLD)
    server = rig.serve(image)
    assert "shrink" in refusal(server, MIB) and "4 KiB" in refusal(server, NEW + 512)
    assert "at most" in refusal(server, "900000T")
    grow(server, OLD)
    server.stop()
    assert "read-only" in refusal(rig.serve(image, "--read-only"), NEW)
    assert "overlay" in refusal(rig.serve(image, "--overlay"), NEW)
    assert "4 KiB" in refusal(rig.serve(rig.image("odd.img", OLD + 512)), NEW)
    assert "stripe" in refusal(rig.serve(rig.folder / "a", rig.folder / "b", "--size", OLD), NEW)
    assert "sectors" in refusal(rig.serve("--size", OLD, "--sector-size", "4096"), NEW + 512)
    run("qemu-img", "create", "-f", "qcow2", rig.folder / "disk.qcow2", OLD)
    assert "qemu-img resize" in refusal(rig.serve(f"qcow2:{rig.folder / 'disk.qcow2'}"), NEW)
    assert image.stat().st_size == OLD


def test_library_clients_keep_the_size_that_they_were_told(rig):
    server = rig.serve("--size", OLD)
    with libweir.connect(server.name) as old_client:
        old_client.pwrite(b"old", 0)
        grow(server)
        with libweir.connect(server.name) as new_client:
            new_client.pwrite(b"new", NEW - 3)
            assert (new_client.call("size"), new_client.pread(3, NEW - 3)) == (NEW, b"new")
        kill(worker_of(server))
        assert (old_client.call("size"), old_client.pread(3, 0)) == (OLD, b"old")


def test_a_guest_is_told_and_keeps_its_cache_mode(rig):
    path = rig.folder / "vhost.sock"
    server = rig.serve("--size", OLD, "--vhost-user", path)
    ours, theirs = socket.socketpair()
    with FrontEnd(path) as front, ours, theirs:
        grow(server, 8 * MIB)
        wait_until(lambda: "was not told" in server.log, "a warning")

        # A front end that comes back with no in-flight region leaves the guest's cache mode unknown.
        front.inflight = None
        front.reconnect()
        front.tell(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        grow(server)
        ours.settimeout(TIMEOUT_SECONDS)
        assert struct.unpack("=III", ours.recv(64)) == (2, 1, 0)
        config = front.read_config()
        assert int.from_bytes(config[:8], "little") * SECTOR == NEW and config[CONFIG_WCE_OFFSET] == 0
        front.queues[0].write(NEW - SECTOR, DATA[:SECTOR])
        assert server.connect().pread(SECTOR, NEW - SECTOR) == DATA[:SECTOR]
        assert server.status()["vhost_user"]["write_through"]
