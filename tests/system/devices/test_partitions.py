"""The sectors of an attached disk, its partitions, and what is stacked on them."""

import glob
import random
from pathlib import Path

import pytest

from clones import mount_clone
from devices import attach, loop_devices, mount, mount_entry, partition_table, unique_name, what_is_missing
from harness import MIB, run, weir

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
SPANS = (MIB, 8 * MIB), (12 * MIB, 4 * MIB)


def loop_on(rig, path, *options):
    device = run("losetup", "--find", "--show", *options, path).stdout.strip()
    rig.callback(run, "losetup", "--detach", device)
    return device


def mount_by_hand(rig, device):
    place = rig.folder / "by hand"
    place.mkdir()
    run("mount", device, place)
    rig.callback(run, "umount", place, status=None)
    return place


def span_of(partition):
    folder = Path("/sys/class/block", Path(partition).name)
    return tuple(512 * int((folder / name).read_text()) for name in ("start", "size"))


@pytest.mark.parametrize("sector", [512, 4096])
def test_partitions_come_and_go_with_the_device(rig, sector):
    image = rig.image("disk.img", partition_table(16 * MIB, *SPANS, sector=sector))
    disk = attach(rig, loop_on(rig, image, "--sector-size", sector))
    assert run("blockdev", "--getss", disk.device).stdout == f"{sector}\n"
    assert tuple(map(span_of, sorted(glob.glob(f"{disk.device}p*")))) == SPANS
    # Another test may take the device's number at once, but not with a partition in this place.
    disk.stop()
    assert SPANS[1] not in [span_of(path) for path in glob.glob(f"{disk.device}p2")]


def test_xfs_made_on_a_drive_with_4k_sectors_mounts_without_weir(rig):
    drive = loop_on(rig, rig.image("disk.img", 320 * MIB), "--sector-size", 4096)
    disk = mount(rig, drive, "--mkfs", "--fs", "xfs", "--memory", "16M")
    (disk.directory / "file").write_text("kept")
    disk.stop()
    assert (mount_by_hand(rig, drive) / "file").read_text() == "kept"


def test_a_partition_can_be_added_later(rig):
    disk = attach(rig, "--size", "16M", "--via", "kernel")
    Path(disk.device).write_bytes(partition_table(16 * MIB, SPANS[0]))
    run("partx", "--update", disk.device)
    assert span_of(f"{disk.device}p1") == SPANS[0]


@pytest.mark.parametrize("stacked", [False, True])
def test_a_file_system_on_a_partition_is_synced_and_is_a_user(rig, stacked):
    image, data = rig.image("disk.img", partition_table(16 * MIB, SPANS[0])), random.Random(1).randbytes(4096)
    disk = attach(rig, image, "--delay", "1h")
    device = loop_on(rig, f"{disk.device}p1") if stacked else f"{disk.device}p1"
    run("mkfs.ext4", "-q", "-b4096", device)
    place = mount_by_hand(rig, device)
    (place / "file").write_bytes(data)
    weir("sync", disk.name)
    assert data in image.read_bytes()
    assert "is busy" in weir("stop", disk.name, status=1).stderr
    run("umount", place)
    run("e2fsck", "-fn", device)


def test_buffered_writes_to_a_partition_are_synced(rig):
    image = rig.image("disk.img", partition_table(16 * MIB, SPANS[0]))
    disk = attach(rig, image, "--delay", "1h")
    with open(f"{disk.device}p1", "r+b", buffering=0) as partition:
        partition.write(b"p" * 4096)
        weir("sync", disk.name)
        assert image.read_bytes()[MIB : MIB + 4096] == b"p" * 4096
        assert "is busy" in weir("stop", disk.name, status=1).stderr
    disk.stop()


def test_a_partition_is_formatted_mounted_and_reset_by_itself(rig):
    before = bytearray(partition_table(16 * MIB, *SPANS))
    before[12 * MIB :] = random.Random(1).randbytes(4 * MIB)
    image, qcow2 = rig.image("disk.img", before), rig.folder / "disk.qcow2"
    disk = mount(rig, image, "--partition", 1, "--mkfs")
    assert mount_entry(disk.directory)["source"] == f"{disk.device}p1"
    (disk.directory / "file").write_text("base")
    copy = mount_clone(rig, disk.name)
    assert (copy.directory / "file").read_text() == "base"
    copy.stop()
    disk.stop()
    after = image.read_bytes()
    assert after[:MIB] == before[:MIB] and after[9 * MIB :] == before[9 * MIB :]

    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", image, qcow2)
    disk = mount(rig, f"qcow2:{qcow2}", "--overlay", "--partition", 1)
    with (disk.directory / "file").open("r+") as file:
        file.write("busy")
        assert "is busy" in weir("stop", disk.directory, status=1).stderr
    weir("reset", disk.directory)
    assert (disk.directory / "file").read_text() == "base"
    weir("stop", disk.directory)
    assert not mount_entry(disk.directory) and not loop_devices(disk.name)


def test_a_partition_that_cannot_be_mounted_is_refused(rig):
    before = partition_table(16 * MIB, *SPANS)[: 12 * MIB] + random.Random(1).randbytes(4 * MIB)
    image, name = rig.image("disk.img", before), unique_name(rig)
    for arguments, status, words in [
        ([image], 1, "mount one with --partition"),
        ([image, "--partition", 3], 1, "has no partition 3; it has 1, 2"),
        ([image, "--partition", 1], 1, f"partition 1 of {image} is blank"),
        ([image, "--partition", 2, "--mkfs"], 1, f"partition 2 of {image} already holds data"),
        ([rig.image("blank.img", MIB), "--partition", 1, "--mkfs"], 1, "has no partitions"),
        ([image, "--partition", 0], 2, "from 1 to 255"),
        (["--size", "8M", "--partition", 1], 2, "needs a store"),
    ]:
        assert words in weir("mount", "--name", name, *arguments, rig.folder / name, status=status).stderr
    assert image.read_bytes() == before and not loop_devices(name)
