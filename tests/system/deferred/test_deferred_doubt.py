"""Recovery takes no doubt for absence, and a store that has changed size is replayed or refused."""

import os
import random

import pytest

from crashes import BEFORE, DEFERRED, DISK_BYTES, Crash, commit_twice, is_committed, patch
from harness import MIB, WEIR, run, wait_until, weir
from samples import note_name

NOBODY = 65534
# A longer zero is taken on a slice at a time, and would wait for the store.
SMALL_BYTES = MIB // 2


@pytest.mark.parametrize(
    "backup", [random.Random(3).randbytes(SMALL_BYTES), b"\xff" * SMALL_BYTES], ids=["any", "0xff"]
)
def test_an_epoch_of_zeroes_does_not_erase_a_backup(rig, backup):
    before = BEFORE[:SMALL_BYTES]
    image, journal = rig.image("disk.img", before), rig.folder / "journal"
    store = rig.model_disk(image)
    server = rig.serve(store.uri, *DEFERRED, "--journal", journal, "--delay", "1h")
    store.set_fault("full")
    disk = server.connect()
    for _ in range(2):
        disk.zero(SMALL_BYTES, 0)
        disk.flush()
    rig.spawn(WEIR, "sync", server.name)
    wait_until(lambda: is_committed(journal), "the commit")
    server.kill()
    store.set_fault(None)

    patch(image, 0, backup)
    assert "has been written to since" in weir("recover", store.uri, "--journal", journal, status=1).stderr
    assert image.read_bytes() == backup
    patch(image, 0, before)
    weir("recover", store.uri, "--journal", journal)
    assert image.read_bytes() == bytes(SMALL_BYTES)


@pytest.mark.parametrize("offset, data", [(0, b"x"), (12, b"damage"), (100, b"x"), (0, bytes(4096))], ids=range(4))
def test_a_damaged_commit_is_refused_and_kept(rig, offset, data):
    crash = Crash(rig)
    patch(crash.journal, 4096 + offset, data)
    assert "damaged at byte 4096" in crash.refused("serve", crash.image)
    assert "damaged at byte 4096" in crash.refused("recover", crash.image)


def test_a_journal_that_cannot_be_looked_up_is_not_taken_for_none(rig):
    image = rig.image("disk.img", MIB)
    (rig.folder / "disk.img.weir-journal").symlink_to("unmounted/journal")
    assert "disk.img.weir-journal" in weir("serve", image, status=1).stderr


def test_an_empty_attribute_is_a_mark(rig):
    image = rig.image("disk.img", MIB)
    try:
        os.setxattr(image, "user.weir.journal", b"")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    assert "without its journal" in weir("serve", image, status=1).stderr


def test_a_note_that_cannot_be_read_is_not_taken_for_none(rig):
    store, journal = rig.model_disk(rig.image("disk.img", BEFORE)), rig.folder / "journal"
    server = rig.serve(store.uri, *DEFERRED, "--journal", journal)
    commit_twice(server.connect())
    weir("sync", server.name)
    server.kill()
    (note,) = rig.run_dir.glob("*.journal-mark")
    note.unlink()
    note.write_text("a backup program has replaced the link")
    message = weir("serve", store.uri, status=1).stderr
    assert "cannot tell whether" in message and str(note) in message
    weir("recover", "--force", store.uri)
    rig.serve(store.uri)


@pytest.mark.root
@pytest.mark.unsanitized
@pytest.mark.parametrize("owner, status", [(NOBODY, 1), (0, 0)], ids=["the user's own", "another user's"])
def test_a_closed_folder_of_notes_is_a_doubt_only_for_its_owner(rig, owner, status):
    image, binary = rig.image("disk.img", MIB), rig.image("weir", WEIR.read_bytes())
    (rig.run_dir / note_name(str(image))).symlink_to("journal")
    for path, mode in (rig.folder, 0o755), (binary, 0o755), (image, 0o666), (rig.run_dir, 0):
        path.chmod(mode)
    os.chown(rig.run_dir, owner, owner)
    done = run(binary, "recover", image, status=status, user=NOBODY, group=NOBODY)
    assert ("cannot tell whether" in done.stderr) == bool(status)


@pytest.mark.parametrize("mode", ["safe", "deferred"])
def test_a_store_that_has_grown_is_replayed_and_served_whole(rig, mode):
    crash = Crash(rig)
    patch(crash.image, DISK_BYTES, b"n" * MIB)
    assert rig.serve(crash.image, "--durability", mode).connect().pread(5 * MIB, 0) == crash.after + b"n" * MIB


def test_a_store_that_has_shrunk_is_refused(rig):
    crash = Crash(rig)
    os.truncate(crash.image, DISK_BYTES - 4096)
    assert f"has only {DISK_BYTES - 4096}" in crash.refused("recover", "--force", crash.image)
