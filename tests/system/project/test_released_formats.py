"""What each release stored still opens whole. tests/fixtures/README.md describes the samples."""

import ctypes
import gzip
import json
import os
import struct

import pytest

from harness import GIB, KIB, MIB, ROOT, status_of, weir

# What every sample's disk held, and the epoch that was committed over that.
SAMPLE_BYTES = MIB
WRITES = (0, b"a" * 8192), (100 * KIB + 512, b"b" * 1024), (900 * KIB, b"c" * 96 * KIB)
ZERO = slice(128 * KIB, 320 * KIB)

RELEASES = sorted(path.parent for path in (ROOT / "tests/fixtures").glob("*/marks.json"))
pytestmark = pytest.mark.parametrize("samples", RELEASES, ids=lambda path: path.name)


def filled(length):
    """Each sector holds its own number, so that one in the wrong place shows."""
    return b"".join(struct.pack("<I", sector + 1) * 128 for sector in range(length // 512))


def after_the_epoch():
    disk = bytearray(filled(SAMPLE_BYTES))
    for offset, data in WRITES:
        disk[offset : offset + len(data)] = data
    disk[ZERO] = bytes(ZERO.stop - ZERO.start)
    return disk


def unpack(rig, samples, *names):
    return [rig.image(name, gzip.decompress((samples / f"{name}.gz").read_bytes())) for name in names]


def note_name(store):
    """As docs/reference/formats.md gives it."""
    checksum = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    checksum.argtypes, checksum.restype = (ctypes.c_char_p, ctypes.c_size_t), ctypes.c_uint64
    return f"{checksum(store.encode(), len(store.encode())):016x}.journal-mark"


def check_config(rig, samples):
    unpack(rig, samples, "disk.img", "disk.img.weir-journal", "one.img", "two.img", "one.img.weir-journal")
    server = rig.serve("--config", rig.image("weir.conf", (samples / "weir.conf").read_bytes()))
    assert server.socket == rig.folder / "weir.sock"
    disks = {disk["name"]: disk for disk in status_of()}
    assert [disks[name]["size_bytes"] for name in ("data", "new", "scratch", "ram")] == [MIB, 2 * MIB, GIB, 2 * MIB]
    assert [disks[name]["durability"] for name in ("data", "stripe", "new")] == ["deferred", "through", "deferred"]
    assert disks["ram"]["read_only"] and (rig.folder / "new.journal").exists()
    for name in "data", "stripe":
        assert server.connect(name).pread(SAMPLE_BYTES, 0) == after_the_epoch()


def test_a_journal_is_replayed(rig, samples):
    image, _ = unpack(rig, samples, "disk.img", "disk.img.weir-journal")
    assert image.read_bytes() != after_the_epoch()
    assert "Replayed" in weir("recover", image).stdout
    assert image.read_bytes() == after_the_epoch()


def test_a_stripe_is_assembled_and_replayed(rig, samples):
    one, two, _ = unpack(rig, samples, "one.img", "two.img", "one.img.weir-journal")
    assert "correct the order" in weir("serve", two, one, status=1).stderr
    assert rig.serve(one, two).connect().pread(SAMPLE_BYTES, 0) == after_the_epoch()


def test_a_zero_of_the_whole_disk_spares_a_backup_and_can_be_replayed(rig, samples):
    image, _ = unpack(rig, samples, "zeroed.img", "zeroed.img.weir-journal")
    image.write_bytes(b"backup!\n" * (SAMPLE_BYTES // 8))
    assert "weir recover --force" in weir("recover", image, status=1).stderr
    assert image.read_bytes() == b"backup!\n" * (SAMPLE_BYTES // 8)
    weir("recover", "--force", image)
    assert image.read_bytes() == bytes(SAMPLE_BYTES)


def test_a_mark_in_an_attribute_is_heeded(rig, samples):
    (image,) = unpack(rig, samples, "disk.img")
    ((name, journal),) = json.loads((samples / "marks.json").read_text())["attributes"].items()
    try:
        os.setxattr(image, name, journal.encode())
    except OSError:
        pytest.skip("this file system has no extended attributes")
    assert f"without its journal, {journal}" in weir("serve", image, status=1).stderr
    unpack(rig, samples, "disk.img.weir-journal")
    weir("recover", image)
    assert image.read_bytes() == after_the_epoch() and os.listxattr(image) == []


def test_a_mark_in_a_note_is_heeded(rig, samples):
    note = json.loads((samples / "marks.json").read_text())["note"]
    assert note_name(note["store"]) == note["name"]
    # The sample's socket lay in a scratch folder, so the note is left for one that this test can make.
    store = rig.model_disk(rig.image("disk.img", MIB))
    name = f"{note['store'].partition('socket=')[0]}socket={store.socket}"
    (rig.run_dir / note_name(name)).symlink_to(note["link"])
    assert f"without its journal, {note['link']}" in weir("serve", store.uri, status=1).stderr


def test_a_config_file_is_served(rig, samples):
    check_config(rig, samples)
