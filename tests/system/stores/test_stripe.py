"""Several stores as one disk, and the labels that keep them together."""

import os
import random
import shutil
from pathlib import Path

import pytest

from harness import KIB, MIB, run, weir

FIXTURES = Path(__file__).parents[2] / "fuzz/corpus/label"
LABEL = 4 * KIB


def members_of(rig, *sizes, prefix="m"):
    return [rig.image(f"{prefix}{index}.img", size) for index, size in enumerate(sizes)]


def labelled(rig, *sizes, prefix="m"):
    members = members_of(rig, *sizes, prefix=prefix)
    rig.serve(*members).stop()
    return members


def put_label(member, label):
    with member.open("r+b") as file:
        file.seek(-LABEL, os.SEEK_END)
        file.write(label.ljust(LABEL, b"\0"))


def assert_refused(rig, arguments, culprit, cause, status=1):
    before = {image: image.read_bytes() for image in rig.folder.glob("*.img")}
    log = weir("serve", *arguments, status=status).stderr
    assert log.count("\n") == 1 and str(culprit) in log and cause in log
    assert {image: image.read_bytes() for image in rig.folder.glob("*.img")} == before


def test_unequal_members_of_any_kind_are_used_in_full(rig):
    small, large, odd = members_of(rig, MIB + LABEL, 3 * MIB + LABEL, 2 * MIB + LABEL + 777)
    stores = [small, rig.nbdkit("file", large).uri, odd]
    server = rig.serve(*stores, "--stripe", "16K", "--memory", "1M")
    disk, data = server.connect(), random.Random(1).randbytes(6 * MIB)
    assert disk.get_size() == len(data)
    disk.pwrite(data, 0)
    server.stop()
    for index, member in enumerate([small, large, odd]):
        assert member.read_bytes()[: 16 * KIB] == data[index * 16 * KIB :][: 16 * KIB]
    assert large.read_bytes()[2 * MIB : 3 * MIB] == data[5 * MIB :]

    server = rig.serve(*stores)
    assert server.connect().pread(len(data), 0) == data
    server.connect().zero(len(data), 0)
    server.stop()
    assert rig.serve(*stores, "--read-only").connect().pread(len(data), 0) == bytes(len(data))


def test_wrong_members_are_refused_and_nothing_changes(rig):
    a, b, c = labelled(rig, MIB, MIB, MIB)
    _, foreign, _ = labelled(rig, MIB, MIB, MIB, prefix="other")
    blank, shrunk, damaged = rig.image("blank.img", MIB), rig.folder / "shrunk.img", rig.folder / "damaged.img"
    os.truncate(shutil.copy(b, shrunk), MIB // 2)
    larger = rig.image("larger.img", 2 * MIB)
    label = bytearray(b.read_bytes()[-LABEL:])
    label[100] ^= 1
    put_label(shutil.copy(b, damaged), label)
    for arguments, culprit, cause in [
        ([b], b, "member 2 of a stripe of 3, but 1 store was given"),
        ([b, "--force"], b, "give all 3"),
        ([a, c], a, "give all 3"),
        ([a, b, c, blank], a, "4 stores were given"),
        ([a, c, b], c, "is member 3 of its stripe, but was given as member 2"),
        ([a, foreign, c, "--force"], foreign, "another stripe"),
        ([blank, b, c, "--force"], blank, "no stripe label"),
        ([a, shrunk, c], shrunk, "resized"),
        ([a, larger, c], larger, "no stripe label"),
        ([a, damaged, c], damaged, "damaged"),
        ([damaged], damaged, "damaged"),
        ([a, b, c, "--stripe", "128K"], a, "striped by 64K, not 128K"),
        ([a, rig.folder / "new.img", c, "--size", "1M"], "new.img", "no stripe label"),
    ]:
        assert_refused(rig, arguments, culprit, cause)


@pytest.mark.parametrize("start, length", [(0, 1), (0, 8), (0, 32), (40, 8), (511, 1)])
def test_damage_to_any_part_of_a_label_is_not_taken_for_no_label(rig, start, length):
    members = labelled(rig, MIB, MIB)
    for member in members:
        label = bytearray(member.read_bytes()[-LABEL:])
        label[start : start + length] = bytes(byte ^ 0x5A for byte in label[start : start + length])
        put_label(member, label)
    assert_refused(rig, [*members, "--force"], members[0], "damaged")
    assert_refused(rig, members[1:], members[1], "damaged")


@pytest.mark.parametrize(
    "size, growth, zeroes_are_written",
    [
        (2 * MIB, [0, MIB], False),
        (2 * MIB, [512, 512], False),
        (2 * MIB + LABEL + 777, [MIB, 40 * MIB], False),
        (2 * MIB, [MIB, 3 * MIB], True),
    ],
    ids=["one member", "within a block", "all, from an odd size", "all, without holes"],
)
def test_a_stripe_whose_members_have_grown_goes_on_at_its_old_size(rig, size, growth, zeroes_are_written):
    members = members_of(rig, size, size)
    server = rig.serve(*members)
    data = random.Random(1).randbytes(server.connect().get_size())
    server.connect().pwrite(data, 0)
    server.stop()
    for member, more in zip(members, growth):
        with member.open("ab") as file:
            file.write(bytes(more)) if zeroes_are_written else file.truncate(size + more)

    assert_refused(rig, [*reversed(members), "--force"], members[1], "correct the order")
    server = rig.serve(*members, "--force")
    weir("restart", server.name)
    disk = server.connect()
    assert disk.get_size() == len(data) and disk.pread(len(data), 0) == data


def test_stripes_that_cannot_be_made_are_refused(rig):
    a, b, tiny = members_of(rig, MIB, MIB, 64 * KIB)
    assert_refused(rig, [a, tiny], tiny, "a member needs")
    assert_refused(rig, [a, b, "--read-only"], a, "leave --read-only out")
    assert_refused(rig, [a, a], a, "given twice", status=2)
    assert_refused(rig, [a, "--stripe", "64K"], "--stripe", "two stores", status=2)
    for size in "0", "6K", "2G":
        assert_refused(rig, [a, b, "--stripe", size], "--stripe", "multiple of 4K", status=2)


@pytest.mark.parametrize("remote", [False, True])
def test_a_file_system_needs_force_and_is_then_erased(rig, remote):
    image, other = members_of(rig, 8 * MIB, 8 * MIB)
    run("mkfs.ext4", "-q", image)
    store = rig.nbdkit("file", image).uri if remote else image
    assert_refused(rig, [other, store], store, "holds a file system (ext4)")
    rig.serve(other, store, "--force").stop()
    assert image.read_bytes()[:MIB] == bytes(MIB)
    rig.serve(other, store)


def test_a_partition_table_needs_force(rig):
    entry = bytes([0, 0, 0, 0, 0x83, 0, 0, 0]) + (64).to_bytes(4, "little") + (512).to_bytes(4, "little")
    table = (bytes(446) + entry).ljust(510, b"\0") + b"\x55\xaa"
    a, b = members_of(rig, MIB, table.ljust(MIB, b"\0"))
    assert_refused(rig, [a, b], b, "holds a partition table (dos)")


def test_a_journal_needs_force(rig):
    image, other, journal = *members_of(rig, MIB, MIB), rig.folder / "journal.img"
    rig.serve(image, "--durability", "deferred", "--journal", journal).stop()
    assert_refused(rig, [other, journal], journal, "holds a Weir journal")
    rig.serve(other, journal, "--force").stop()
    assert journal.read_bytes()[:LABEL] == bytes(LABEL)


def test_a_start_that_fails_leaves_no_half_of_a_new_stripe(rig):
    old, new, taken = rig.image("old.img", MIB), rig.folder / "new.img", rig.image("taken", 0)
    assert_refused(rig, [old, new, "--size", "1M", "--socket", taken], taken, "socket")


@pytest.mark.parametrize("labels", [["0-incomplete", None], ["0-incomplete", "1-incomplete"], ["0", "1-incomplete"]])
def test_interrupted_labelling_can_be_repeated(rig, labels):
    members = members_of(rig, MIB, 2 * MIB)
    for member, label in zip(members, labels):
        put_label(member, (FIXTURES / f"v1-{label}").read_bytes() if label else b"")
    rig.serve(*members).stop()
    for member in members:
        assert_refused(rig, [member], member, "give all 2")


def test_labelling_that_a_store_cut_short_can_be_repeated(rig):
    first, second = members_of(rig, MIB, MIB)
    store = rig.model_disk(second)
    store.set_fault("full")
    assert f"{store.uri}: No space left" in weir("serve", first, store.uri, status=1).stderr
    store.set_fault(None)
    rig.serve(first, store.uri)


def test_labels_of_version_1_are_read_and_newer_ones_refused(rig):
    a, b = members_of(rig, b"a" * MIB, b"b" * 2 * MIB)
    put_label(a, (FIXTURES / "v1-0").read_bytes())
    put_label(b, (FIXTURES / "v1-1").read_bytes())
    server = rig.serve(a, b)
    assert server.connect().get_size() == 3 * MIB - 64 * KIB
    assert server.connect().pread(2, 32 * KIB - 1) == b"ab"
    server.stop()
    put_label(b, (FIXTURES / "v2-1").read_bytes())
    assert_refused(rig, [a, b], b, "newer Weir")
