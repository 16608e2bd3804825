"""Overlays as block devices and mounts: what must fit in RAM, and resets under the kernel."""

import os
import stat

import pytest

from devices import attach, mount, mount_entry, unique_name, what_is_missing
from harness import MIB, WEIR, run, weir

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))


@pytest.fixture
def base(rig):
    (rig.folder / "seed").mkdir()
    (rig.folder / "seed/file").write_text("base")
    image = rig.image("base.img", 16 * MIB)
    run("mkfs.ext4", "-q", "-d", rig.folder / "seed", image)
    return image


def test_a_mount_is_reset_unless_it_is_in_use(rig, base):
    before = base.read_bytes()
    disk = mount(rig, base, "--overlay", "--owner", "12:34", "--mode", "1770", "-o", "noatime")
    file, elsewhere = disk.directory / "file", rig.folder / "elsewhere"
    file.write_text("changed")
    with file.open():
        assert "is busy" in weir("reset", disk.name, status=1).stderr
    elsewhere.mkdir()
    run("mount", "--bind", disk.directory, elsewhere)
    try:
        assert "is busy" in weir("reset", disk.name, status=1).stderr
    finally:
        run("umount", elsewhere)
    assert file.read_text() == "changed"

    weir("reset", disk.directory)
    top = disk.directory.stat()
    assert file.read_text() == "base" and "noatime" in mount_entry(disk.directory)["options"]
    assert (top.st_uid, top.st_gid, stat.S_IMODE(top.st_mode)) == (12, 34, 0o1770)

    # This is what a reset leaves if it is killed half way.
    file.write_text("again")
    run("umount", "--internal-only", disk.directory)
    weir("reset", disk.name)
    assert file.read_text() == "base"
    disk.stop()
    assert base.read_bytes() == before


def test_a_device_is_reset_with_its_page_cache(rig):
    disk = attach(rig, rig.image("base.img", b"b" * MIB), "--overlay")
    with open(disk.device, "r+b") as device:
        device.write(b"c" * 8192)
        assert "has it open" in weir("reset", disk.name, status=1).stderr
    weir("reset", disk.name)
    with open(disk.device, "rb") as device:
        assert device.read() == b"b" * MIB


def test_a_file_system_that_is_itself_a_change_is_not_reset(rig):
    disk = mount(rig, rig.image("blank.img", 16 * MIB), "--overlay", "--mkfs")
    assert "--mkfs" in weir("reset", disk.name, status=1).stderr
    assert mount_entry(disk.directory)


@pytest.mark.parametrize("overlay", [False, True], ids=["memory disk", "overlay"])
def test_a_device_that_could_run_out_of_ram_needs_a_spill_or_overcommit(rig, base, overlay):
    arguments = [base, "--overlay"] if overlay else ["--size", "16M"]
    arguments += ["--memory", "8M"]
    assert "--overcommit" in weir("attach", "--name", unique_name(rig), *arguments, status=2).stderr
    for way_out in ["--overcommit"], ["--spill", rig.folder]:
        disk = attach(rig, *arguments, *way_out)
        with open(disk.device, "r+b") as device:
            device.write(b"x" * MIB)
            device.flush()
            os.fsync(device.fileno())
        assert disk.status()["written_bytes"] == MIB
        disk.stop()


def test_an_fstab_line_makes_an_overlay(rig, base):
    name = unique_name(rig)
    (rig.folder / "mount.weir").symlink_to(WEIR)
    line = rig.folder / "mount.weir", base, rig.folder / name, "-o", f"name={name},overlay,memory=8M,overcommit"
    run(*line)
    (rig.folder / name / "file").write_text("changed")
    run(*line)
    weir("reset", name)
    assert (rig.folder / name / "file").read_text() == "base"
    assert "helper=weir" in run("findmnt", "--mtab", "-no", "OPTIONS", rig.folder / name).stdout
