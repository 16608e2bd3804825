"""What each release stored still opens whole. tests/fixtures/README.md describes the samples."""

import json
import os

import pytest

from harness import MIB, ROOT, weir
from samples import SAMPLE_BYTES, after_the_epoch, check_config, note_name, unpack


RELEASES = sorted(path.parent for path in (ROOT / "tests/fixtures").glob("*/marks.json"))
pytestmark = pytest.mark.parametrize("samples", RELEASES, ids=lambda path: path.name)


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
