"""Deferred durability and recovery, on the real binary. The simulator covers the orderings."""

import gzip
import os
import shutil
import struct

import pytest

from crashes import BEFORE, DEFERRED, DISK_BYTES, Crash, commit_twice, is_committed, patch
from harness import KIB, MIB, ROOT, wait_until, weir


def test_a_flush_does_not_wait_for_a_hung_store(rig):
    store = rig.model_disk(rig.image("disk.img", BEFORE))
    server = rig.serve(store.uri, *DEFERRED, "--journal", rig.folder / "journal", "--memory", "8M", "--delay", "10ms")
    store.set_fault("hung")
    after = commit_twice(server.connect())
    wait_until(lambda: server.status()["behind_seconds"] > 0.1, "status to fall behind")
    store.set_fault(None)
    weir("sync", server.name)
    assert (rig.folder / "disk.img").read_bytes() == after and not is_committed(rig.folder / "journal")
    assert (server.status()["behind_seconds"], server.status()["dirty_bytes"]) == (0, 0)


def test_a_clean_stop_leaves_a_plain_image_and_nothing_else(rig):
    image = rig.image("disk.img", BEFORE)
    server = rig.serve(image, *DEFERRED, "--delay", "1h")
    after = commit_twice(server.connect())
    assert (rig.folder / "disk.img.weir-journal").stat().st_mode & 0o777 == 0o600
    assert image.read_bytes() == BEFORE
    server.stop()
    assert image.read_bytes() == after
    assert not (rig.folder / "disk.img.weir-journal").exists()
    assert os.listxattr(image) == [] and os.listdir(rig.run_dir) == []


def test_a_memory_disk_needs_no_journal(rig):
    disk = rig.serve("--size", "1M", *DEFERRED).connect()
    disk.pwrite(b"hello", 0)
    disk.flush()
    assert disk.pread(5, 0) == b"hello"


def test_wrong_usage(rig):
    image = rig.image("disk.img", MIB)
    assert "add --journal" in weir("serve", rig.model_disk(image).uri, *DEFERRED, status=2).stderr
    assert "already a store" in weir("serve", image, *DEFERRED, "--journal", image, status=2).stderr
    assert "needs a store" in weir("serve", "--size", "1M", "--journal", image, status=2).stderr
    assert "nothing to recover" in weir("recover", status=2).stderr


@pytest.mark.parametrize(
    "content, cause", [(BEFORE, "holds other data"), (bytes(64 * KIB), "needs at least 256 KiB")], ids=["data", "small"]
)
def test_an_unfit_journal_is_left_alone(rig, content, cause):
    journal = rig.image("precious", content)
    assert cause in weir("serve", rig.image("disk.img", MIB), *DEFERRED, "--journal", journal, status=1).stderr
    assert journal.read_bytes() == content


def test_a_member_of_a_stripe_is_no_journal(rig):
    members = rig.image("one", MIB), rig.image("two", MIB)
    rig.serve(*members).stop()
    assert "stripe" in weir("serve", rig.image("disk.img", MIB), *DEFERRED, "--journal", members[0], status=1).stderr
    assert members[0].read_bytes()[:8192] == bytes(8192)


def test_recover_makes_no_stripe(rig):
    members = rig.image("one", MIB), rig.image("two", MIB)
    assert "no member of a stripe" in weir("recover", *members, status=1).stderr
    assert members[0].read_bytes() == members[1].read_bytes() == bytes(MIB)


@pytest.mark.parametrize("mode", ["safe", "through", "deferred"])
def test_every_mode_recovers_at_start(rig, mode):
    crash = Crash(rig)
    server = rig.serve(crash.image, "--durability", mode)
    assert server.connect().pread(DISK_BYTES, 0) == crash.image.read_bytes() == crash.after
    assert "replayed" in server.log
    assert crash.journal.exists() == (mode == "deferred")


def test_recover_can_be_repeated(rig):
    crash = Crash(rig, rig.folder / "elsewhere")
    assert weir("recover", crash.image, *crash.options).stdout == "Replayed 212 KiB of data and 64 KiB of zeroes.\n"
    assert weir("recover", crash.image, *crash.options).stdout == "There was nothing to replay.\n"
    assert crash.image.read_bytes() == crash.after
    assert rig.serve(crash.image).connect().pread(4, 0) == b"aaaa"


@pytest.mark.parametrize("carry", [shutil.move, shutil.copyfile])
def test_an_image_recovers_wherever_its_journal_goes_with_it(rig, carry):
    crash = Crash(rig)
    carry(crash.image, rig.folder / "new.img")
    carry(crash.journal, rig.folder / "new.img.weir-journal")
    weir("recover", rig.folder / "new.img")
    assert (rig.folder / "new.img").read_bytes() == crash.after


def test_a_store_is_not_opened_without_its_journal(rig):
    crash = Crash(rig, rig.folder / "elsewhere")
    for options in (), DEFERRED, ("--read-only",), (*DEFERRED, "--journal", rig.folder / "another"):
        assert f"without its journal, {crash.journal}" in crash.refused("serve", crash.image, *options)
    assert sorted(path.name for path in rig.folder.iterdir() if path.is_file()) == ["disk.img", "elsewhere"]
    weir("recover", "--force", crash.image)
    assert rig.serve(crash.image).connect().pread(4, 0) == b"aaaa"


def test_a_remote_store_is_not_opened_without_its_journal(rig):
    store, journal = rig.model_disk(rig.image("disk.img", BEFORE)), rig.folder / "journal"
    server = rig.serve(store.uri, *DEFERRED, "--journal", journal)
    commit_twice(server.connect())
    weir("sync", server.name)
    server.kill()
    assert "without its journal" in weir("serve", store.uri, status=1).stderr
    weir("recover", store.uri, "--journal", journal)
    rig.serve(store.uri)


def test_a_store_that_never_committed_needs_no_journal(rig):
    image = rig.image("disk.img", BEFORE)
    rig.serve(image, *DEFERRED, "--journal", rig.folder / "journal").kill()
    assert rig.serve(image).connect().pread(DISK_BYTES, 0) == BEFORE


def test_the_journal_of_another_disk_is_refused(rig):
    crash = Crash(rig)
    twin = rig.image("twin.img", BEFORE)
    assert f"another disk, {crash.image}" in crash.refused("serve", twin, "--journal", crash.journal)


def test_a_new_image_does_not_inherit_a_journal(rig):
    crash = Crash(rig)
    crash.image.unlink()
    assert "an earlier disk of that name" in crash.refused("serve", crash.image, "--size", "4M")
    assert not crash.image.exists()


def test_a_store_that_has_moved_on_is_refused_until_forced(rig):
    crash = Crash(rig)
    patch(crash.image, 1024, b"mounted elsewhere")
    assert "has been written to since" in crash.refused("serve", crash.image)
    weir("recover", "--force", crash.image)
    assert crash.image.read_bytes() == crash.after


@pytest.mark.parametrize(
    "offset, data, cause",
    [(8, struct.pack("<I", 2), "format version 2"), (20, b"x", "damaged at byte 0"), (40 * 4096, b"x", "damaged at")],
    ids=["newer", "header", "record"],
)
def test_a_journal_that_cannot_be_trusted_is_refused(rig, offset, data, cause):
    crash = Crash(rig)
    patch(crash.journal, offset, data)
    assert cause in crash.refused("serve", crash.image)
    assert cause in crash.refused("recover", "--force", crash.image)


def test_a_read_only_server_does_not_replay(rig):
    crash = Crash(rig)
    assert "weir recover" in crash.refused("serve", crash.image, "--read-only")


@pytest.mark.parametrize("torn", [False, True])
def test_a_journal_of_version_1(rig, torn):
    """The fixture is an epoch that wrote "a" to two pages and "b" to two sectors, and zeroed 64 KiB, over 0xff."""
    journal = rig.image("disk.img.weir-journal", gzip.decompress((ROOT / "tests/fixtures/journal-v1.gz").read_bytes()))
    expected = bytearray(b"\xff" * MIB)
    image = rig.image("disk.img", bytes(expected))
    if torn:
        # The commit's write has replaced only the start of the retirement, which ends with this checksum.
        patch(journal, 4096 + 504, bytes.fromhex("ad0c380cb16acecb"))
    else:
        expected[:8192] = b"a" * 8192
        expected[900 * KIB + 512 : 900 * KIB + 1536] = b"b" * 1024
        expected[512 * KIB : 576 * KIB] = bytes(64 * KIB)
    weir("recover", image)
    assert image.read_bytes() == expected
