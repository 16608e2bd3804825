"""Files and devices as stores: ones that are deleted or grow while they are served, and what Weir leaves alone."""

import fcntl
import os
import random

import nbd
import pytest

import devices
from harness import KIB, MIB, run, wait_until, weir

DATA = random.Random(1).randbytes(8 * MIB)
DEFERRED = ["--durability", "deferred"]

REMOVALS = {
    "unlinked": lambda path: path.unlink(),
    "replaced": lambda path: path.with_name("other").touch() or path.with_name("other").replace(path),
    "as on NFS": lambda path: path.rename(path.with_name(".nfs00000000001a2b3c00000001")),
}


def assert_refuses_to_finish(server, culprit):
    for command in "sync", "stop":
        line = weir(command, server.name, status=1).stderr
        assert str(culprit) in line and "deleted" in line and "nbdcopy" in line


def loop_device(rig, image):
    if devices.what_is_missing():
        pytest.skip(devices.what_is_missing())
    return devices.loop_device(rig, image)


@pytest.mark.parametrize("removal", REMOVALS)
def test_a_deleted_store_is_not_called_durable_and_can_be_copied_out(rig, removal):
    image, copy = rig.image("disk.img", DATA), rig.folder / "copy.img"
    server = rig.serve(image, "--memory", "2M", "--store-timeout", "200ms")
    REMOVALS[removal](image)
    disk = server.connect()
    disk.pwrite(b"x" * MIB, 0)
    with pytest.raises(nbd.Error):
        disk.flush()
    assert_refuses_to_finish(server, image)
    assert server.status()["state"] == "failing"

    weir("restart", server.name)
    assert_refuses_to_finish(server, image)
    run("nbdcopy", server.uri, copy)
    assert copy.read_bytes() == b"x" * MIB + DATA[MIB:]
    weir("stop", "--force", server.name)


@pytest.mark.parametrize("options", [[], DEFERRED], ids=["safe", "deferred"])
def test_a_deleted_store_can_be_copied_out_when_memory_is_full_of_unwritten_data(rig, options):
    image, copy = rig.image("disk.img", DATA), rig.folder / "copy.img"
    server = rig.serve(image, "--memory", "2M", "--store-timeout", "200ms", *options)
    image.unlink()
    disk, written = server.connect(), 0
    with pytest.raises(nbd.Error):
        while written < len(DATA):
            disk.pwrite(b"x" * 4 * KIB, written)
            written += 4 * KIB
    run("nbdcopy", server.uri, copy)
    assert copy.read_bytes() == b"x" * written + DATA[written:]


@pytest.mark.parametrize("options", [[], DEFERRED], ids=["safe", "deferred"])
def test_a_deleted_member_is_refused_with_nothing_left_to_write(rig, options):
    members = [rig.image(name, MIB) for name in "ab"]
    server = rig.serve(*members, "--store-timeout", "200ms", *options)
    server.connect().pwrite(DATA[:MIB], 0)
    weir("sync", server.name)
    members[1].unlink()
    assert_refuses_to_finish(server, members[1])
    assert server.connect().pread(MIB, 0) == DATA[:MIB]


def test_a_deleted_member_is_refused_when_only_another_has_something_to_write(rig):
    members = [rig.image(name, MIB) for name in "ab"]
    server = rig.serve(*members, "--store-timeout", "200ms", "--delay", "1h")
    members[0].unlink()
    server.connect().pwrite(DATA[: 4 * KIB], 64 * KIB)
    assert "deleted" in weir("sync", server.name, status=1).stderr
    server.connect().pwrite(DATA[: 4 * KIB], 64 * KIB)
    assert "deleted" in weir("stop", server.name, status=1).stderr


def test_a_deleted_journal_commits_nothing(rig):
    image, journal = rig.image("disk.img", MIB), rig.folder / "journal"
    server = rig.serve(image, *DEFERRED, "--journal", journal, "--delay", "1h", "--store-timeout", "200ms")
    journal.unlink()
    disk = server.connect()
    for offset in 0, 4 * KIB:  # only writes with a flush between them need the journal
        disk.pwrite(DATA[offset : offset + 4 * KIB], offset)
        disk.flush()
    assert_refuses_to_finish(server, journal)
    assert disk.pread(8 * KIB, 0) == DATA[: 8 * KIB] and not any(image.read_bytes())


def test_a_store_that_has_another_name_is_not_deleted(rig):
    image, moved, link = rig.image("disk.img", MIB), rig.folder / "moved", rig.folder / "link"
    server = rig.serve(image)
    os.link(image.rename(moved), link)
    moved.unlink()
    server.connect().pwrite(DATA[:MIB], 0)
    server.stop()
    assert link.read_bytes() == DATA[:MIB]


def test_a_store_that_was_given_without_a_name_needs_none(rig):
    image = rig.image("disk.img", MIB)
    with image.open("rb") as file:
        image.unlink()
        server = rig.serve(f"/proc/self/fd/{file.fileno()}", pass_fds=[file.fileno()])
        server.connect().pwrite(DATA[:MIB], 0)
        server.stop()
        assert file.read() == DATA[:MIB]


@pytest.mark.parametrize(
    "kind", ["file", "odd size", "member", "journal", pytest.param("device", marks=pytest.mark.root)]
)
def test_a_store_that_has_grown_goes_on_at_its_old_size(rig, kind):
    grown = rig.image("grown", {"odd size": MIB + 333, "journal": 16 * MIB}.get(kind, MIB))
    if kind == "member":
        arguments = [rig.image("other", MIB), grown]
    elif kind == "journal":
        arguments = [rig.image("other", MIB), *DEFERRED, "--journal", grown]
    else:
        arguments = [loop_device(rig, grown) if kind == "device" else grown]
    server = rig.serve(*arguments)
    data = DATA[: server.connect().get_size()]
    server.connect().pwrite(bytes(reversed(data)), 0)
    with grown.open("ab") as file:
        file.write(b"g" * MIB)
    if kind == "device":
        run("losetup", "--set-capacity", *arguments)

    weir("restart", server.name)
    disk = server.connect()
    assert disk.get_size() == len(data)
    disk.zero(len(data), 0)
    disk.pwrite(data, 0)
    server.stop()
    assert grown.read_bytes()[-MIB:] == b"g" * MIB
    assert rig.serve(*arguments).connect().pread(len(data), 0) == data


def test_a_store_that_has_shrunk_fails_in_a_new_worker_until_it_is_mended(rig):
    image = rig.image("disk.img", MIB)
    server = rig.serve(image, "--store-timeout", "200ms")
    os.truncate(image, 0)
    server.connect().pwrite(DATA[:MIB], 0)
    weir("restart", server.name)
    assert "has become smaller" in weir("sync", server.name, status=1).stderr
    os.truncate(image, MIB)
    wait_until(lambda: weir("sync", server.name, status=None).returncode == 0, "a sync to succeed")
    assert image.read_bytes() == DATA[:MIB]


def zero_and_trim(server):
    disk = server.connect()
    disk.pwrite(DATA[: 4 * MIB], 0)
    disk.flush()
    weir("restart", server.name)
    disk = server.connect()
    disk.zero(2 * MIB, 4 * KIB)
    disk.trim(4 * MIB, 3 * MIB)
    server.stop()


@pytest.mark.parametrize(
    "preallocated, options, keeps_its_blocks", [(True, [], True), (True, ["--discard"], False), (False, [], False)]
)
def test_a_preallocated_image_gets_holes_only_with_discard(rig, preallocated, options, keeps_its_blocks):
    image = rig.image("disk.img", 8 * MIB)
    if preallocated:
        run("fallocate", "--length", 8 * MIB, image)
    for _ in range(2):
        zero_and_trim(rig.serve(image, *options))
        assert image.read_bytes()[: 3 * MIB] == DATA[: 4 * KIB] + bytes(2 * MIB) + DATA[2 * MIB + 4 * KIB : 3 * MIB]
        allocated = image.stat().st_blocks * 512
        assert allocated >= 8 * MIB if keeps_its_blocks else allocated < 3 * MIB


@pytest.mark.root
def test_a_device_is_left_open_to_the_shared_flock_of_udev(rig):
    device = loop_device(rig, rig.image("volume", MIB))
    with open(device, "rb") as udev:
        server = rig.serve(device)
        fcntl.flock(udev, fcntl.LOCK_SH | fcntl.LOCK_NB)
        weir("restart", server.name)
        server.connect().pwrite(DATA[:MIB], 0)
        server.stop()
        assert udev.read() == DATA[:MIB]


@pytest.mark.root
def test_a_device_waits_for_the_exclusive_flock_of_an_older_version(rig):
    device = loop_device(rig, rig.image("volume", MIB))
    with open(device, "rb") as old_io:
        fcntl.flock(old_io, fcntl.LOCK_EX)
        assert "earlier server" in weir("serve", device, status=1).stderr
