"""`weir mount`, `weir stop` of a mount, and the helpers for fstab."""

import contextlib
import hashlib
import os
import random
import signal
import stat

import pytest

from devices import Attached, attach, loop_devices, mount, mount_entry, unique_name, what_is_missing
from harness import MIB, WEIR, run, wait_until, weir

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))


def assert_nothing_left(rig, disk):
    assert mount_entry(disk.directory) is None and loop_devices(disk.name) == []
    assert [path.name for path in rig.run_dir.iterdir() if path.suffix != ".log"] == []


def refusal(rig, *arguments, status=1, **options):
    """Returns the message, having checked that every step was undone."""
    name = unique_name(rig)
    line = weir("mount", "--name", name, *arguments, rig.folder / name, status=status, **options).stderr
    assert line.count("\n") == 1
    assert_nothing_left(rig, Attached(name, "", rig.folder / name))
    return line


def digest(path):
    return hashlib.sha256(path.read_bytes()).digest()


@pytest.mark.parametrize("driver, filesystem", [("fuse", "ext4"), ("kernel", "ext4"), ("fuse", "xfs")])
def test_a_ram_disk_returns_the_memory_of_deleted_files(rig, driver, filesystem):
    if filesystem == "xfs" and "xfs" not in run("sh", "-c", "modprobe -q xfs; cat /proc/filesystems").stdout:
        pytest.skip("this kernel has no XFS")
    options = ["-o", "noatime", "-o", "nosuid", "--owner", "123:456", "--mode", "1750"]
    disk = mount(rig, "--size", "320M", "--via", driver, "--fs", filesystem, *options)
    entry, top = mount_entry(disk.directory), disk.directory.stat()
    assert (entry["source"], entry["fstype"]) == (disk.device, filesystem)
    assert {"discard", "noatime", "nosuid"} <= set(entry["options"].split(","))
    assert (top.st_uid, top.st_gid, stat.S_IMODE(top.st_mode)) == (123, 456, 0o1750)
    assert list(disk.directory.iterdir()) == [] and disk.status()["mount_point"] == str(disk.directory)

    empty = disk.status()["resident_bytes"]
    (disk.directory / "big").write_bytes(b"x" * (16 * MIB))
    run("sync", "-f", disk.directory)
    assert 16 * MIB <= disk.status()["resident_bytes"] - empty <= 17 * MIB
    (disk.directory / "big").unlink()
    wait_until(lambda: run("sync", "-f", disk.directory) and disk.status()["resident_bytes"] < empty + MIB, "the RAM")
    weir("stop", f"{disk.directory}/")
    assert_nothing_left(rig, disk)


def test_a_new_file_is_formatted_once_and_held_once(rig):
    image, data = rig.folder / "new disk.img", random.Random(1).randbytes(8 * MIB)
    disk = mount(rig, image, "--size", "64M", "--memory", "4M")
    (disk.directory / "file").write_bytes(data)
    run("sync", "-f", disk.directory)
    if "direct" in disk.status()["stores"][0]["method"] and run("stat", "-fc%T", image).stdout != "tmpfs\n":
        assert int(run("fincore", "--bytes", "--noheadings", "--output=RES", image).stdout) < MIB
    assert run("losetup", "--noheadings", "--output=DIO", disk.device).stdout.strip() == "1"
    disk.stop()
    run("e2fsck", "-fn", image)

    before = digest(image)
    disk = mount(rig, image, "--read-only")
    assert (disk.directory / "file").read_bytes() == data
    with pytest.raises(OSError, match="Read-only"):
        (disk.directory / "other").touch()
    disk.stop()
    assert "--force" in refusal(rig, image, "--mkfs")
    assert "holds ext4, not xfs" in refusal(rig, image, "--fs", "xfs")
    assert digest(image) == before
    assert not (mount(rig, image, "--mkfs", "--force").directory / "file").exists()


@pytest.mark.parametrize("durability", ["safe", "deferred"])
def test_sync_covers_what_the_kernel_still_holds(rig, durability):
    image, data = rig.folder / "new.img", random.Random(4).randbytes(MIB)
    disk = mount(rig, image, "--size", "32M", "--memory", "16M", "--durability", durability, "--delay", "1h")
    (disk.directory / "file").write_bytes(data)
    weir("sync", disk.name)
    disk.kill()
    weir("stop", disk.name)
    weir("recover", image)
    assert (mount(rig, image, "--memory", "16M").directory / "file").read_bytes() == data


def test_sync_does_not_open_a_fifo_that_is_bound_elsewhere(rig):
    image, data = rig.folder / "new.img", random.Random(6).randbytes(4096)
    disk = mount(rig, image, "--size", "32M", "--memory", "16M", "--delay", "1h")
    os.mkfifo(disk.directory / "fifo")
    place = rig.image("bound", 0)
    run("mount", "--bind", disk.directory / "fifo", place)
    rig.callback(run, "umount", place)
    (disk.directory / "file").write_bytes(data)
    weir("sync", disk.name)
    assert data in image.read_bytes()


def test_sync_covers_a_file_system_that_is_not_in_its_table_of_mounts(rig):
    """As one in a container would be."""
    image, data = rig.folder / "new.img", random.Random(5).randbytes(4096)
    disk = mount(rig, image, "--size", "32M", "--memory", "16M", "--delay", "1h")
    with open(disk.directory / "file", "wb", buffering=0) as file:
        run("umount", "--lazy", "--internal-only", disk.directory)
        file.write(data)
        weir("sync", disk.name)
        assert image.read_bytes().count(data) == 1


def test_a_blank_store_is_formatted_only_on_request(rig):
    image = rig.image("disk.img", 8 * MIB)
    assert "is blank; add --mkfs" in refusal(rig, image)
    assert image.read_bytes() == bytes(8 * MIB)
    assert mount_entry(mount(rig, image, "--mkfs").directory)["fstype"] == "ext4"


@pytest.mark.parametrize("kind", ["qcow2", "vmdk", "vdi", "vpc", "tar", "unknown"])
def test_a_store_that_is_not_blank_is_erased_only_by_force(rig, kind):
    image = rig.folder / "disk.img"
    if kind == "unknown":
        image.write_bytes(b"precious" * MIB)
    elif kind == "tar":
        run("tar", "-cf", image, rig.image("member", b"precious" * MIB))
    else:
        run("qemu-img", "create", "-f", kind, *(["-o", "subformat=fixed"] if kind == "vpc" else []), image, "8M")
    os.truncate(image, max(image.stat().st_size, 8 * MIB))
    before, plain = digest(image), refusal(rig, image)
    assert kind in plain.partition(" holds ")[2] and "--mkfs" not in plain
    assert kind in refusal(rig, image, "--mkfs").partition(" holds ")[2]
    assert digest(image) == before
    mount(rig, image, "--mkfs", "--force").stop()
    assert b"conectix" not in image.read_bytes()
    assert mount_entry(mount(rig, image).directory)["fstype"] == "ext4"


@pytest.mark.parametrize("kind", ["swap", "dos"])
def test_other_signatures_need_force(rig, kind):
    partition = bytes([0, 0, 0, 0, 0x83, 0, 0, 0]) + (2048).to_bytes(4, "little") + (4096).to_bytes(4, "little")
    image = rig.image("disk.img", (bytes(446) + partition).ljust(510, b"\0") + b"\x55\xaa" if kind == "dos" else 0)
    os.truncate(image, 8 * MIB)
    if kind == "swap":
        run("mkswap", image)
    before = digest(image)
    assert f"({kind})" in refusal(rig, image) and f"({kind})" in refusal(rig, image, "--mkfs")
    assert digest(image) == before
    mount(rig, image, "--mkfs", "--force").stop()
    assert set(run("wipefs", "--noheadings", "--output=TYPE", image).stdout.split()) == {"ext4"}


@pytest.mark.parametrize("start, options", [(attach, ["--force"]), (mount, ["--mkfs", "--force"])])
def test_force_also_reaches_a_new_stripe(rig, start, options):
    members = [rig.image(name, 8 * MIB) for name in ("a.img", "b.img")]
    run("mkfs.ext4", "-q", members[0])
    assert "add --force" in refusal(rig, *members, "--mkfs")
    assert len(start(rig, *members, *options).status()["stores"]) == 2


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--size=8M", "--fs=xfs"], "mkfs.xfs failed"),
        (["--size=8M", "-o", "no-such-option"], "no-such-option"),
        (["--size=8M", "-o", "ro", "--mode=700"], "--mode: cannot change"),
        (["--size=100B"], "at least one sector"),
    ],
)
def test_a_failed_step_undoes_the_earlier_ones(rig, arguments, words):
    assert words in refusal(rig, rig.folder / "new.img", *arguments)
    assert not (rig.folder / "new.img").exists()


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["--memory=4M"], "--spill"),
        (["--fs=../sh"], "ext4 or xfs"),
        (["--owner=no such user"], "no user"),
        (["--owner=0:no such group"], "no group"),
        (["--owner=-1"], "no user"),
        (["--mode=888"], "octal"),
        (["--force"], "add --mkfs"),
        (["--read-only"], "--read-only"),
        (["-o", "x" * 3000], "too long"),
    ],
)
def test_wrong_usage(rig, arguments, words):
    assert words in refusal(rig, "--size=8M", *arguments, status=2)


def test_places_that_cannot_be_mounted_on(rig):
    disk, command = mount(rig, "--size=8M"), ["mount", "--size=8M", "--name", unique_name(rig)]
    for place, words in [
        (rig.folder / "missing", "make the folder"),
        (rig.image("file", 0), "not a folder"),
        (rig.folder, "hide the run folder"),
        (disk.directory, disk.name),
    ]:
        assert words in weir(*command, place, status=1).stderr
    assert "needs a value" in weir(*command, disk.directory, "-o", status=2).stderr
    assert "no disk's mount or device" in weir("stop", rig.folder, status=1).stderr


def test_a_mount_point_or_a_device_stands_for_the_name(rig):
    disk = mount(rig, "--size=8M")
    for place in disk.directory, disk.device:
        assert f"{disk.name}, serving" in weir("status", place).stdout
        weir("sync", place)
    assert "no disk's mount or device" in weir("status", rig.folder, status=1).stderr


def test_a_busy_mount_is_refused_and_keeps_working(rig):
    disk, elsewhere = mount(rig, "--size=16M"), rig.folder / "elsewhere"
    with (disk.directory / "file").open("w") as file:
        assert f"{disk.directory} is busy" in weir("stop", disk.directory, status=1).stderr
        file.write("kept")
    elsewhere.mkdir()
    cases = [(disk.directory, elsewhere, f"mounted on {elsewhere}"), (elsewhere, disk.directory, "mounted over")]
    for source, place, words in cases:
        run("mount", "--bind", source, place)
        try:
            assert words in weir("stop", disk.name, status=1).stderr
        finally:
            run("umount", place)
        assert (disk.directory / "file").read_text() == "kept"
    weir("stop", disk.device)
    assert_nothing_left(rig, disk)


def test_a_mount_made_by_hand_is_not_weirs_to_unmount(rig):
    disk = attach(rig, "--size=8M")
    run("mkfs.ext4", "-q", disk.device)
    run("mount", disk.device, disk.directory)
    try:
        assert "unmount that first" in weir("stop", disk.directory, status=1).stderr
    finally:
        run("umount", disk.directory)
    disk.stop()


def test_force_ends_even_a_busy_mount(rig):
    disk = mount(rig, "--size=8M")
    with (disk.directory / "file").open("w"):
        weir("stop", "--force", disk.directory)
        assert mount_entry(disk.directory) is None
    wait_until(lambda: not loop_devices(disk.name), "the device to go with its last user")
    assert_nothing_left(rig, disk)


@pytest.mark.parametrize("driver, handle", [("fuse", "name"), ("fuse", "directory"), ("kernel", "device")])
def test_stop_clears_up_after_a_killed_server(rig, driver, handle):
    disk = mount(rig, "--size=8M", "--via", driver)
    with (disk.directory / "file").open("wb", buffering=0) as file:
        file.write(b"dirty")
        disk.kill()
        assert "is busy" in weir("stop", getattr(disk, handle), status=1).stderr
    assert "cleared up" in weir("stop", getattr(disk, handle)).stderr
    assert_nothing_left(rig, disk)


def test_a_file_system_carries_on_while_workers_are_killed(rig):
    image, chance = rig.folder / "new.img", random.Random(2)
    disk = mount(rig, image, "--size", "128M", "--memory", "8M")
    if not disk.status()["resends"]:
        pytest.skip("this kernel cannot resend FUSE requests")
    # Each block holds its own offset and checksum, and is read back while the writing goes on.
    job = "--rw=randwrite --bsrange=4k-256k --iodepth=8 --ioengine=libaio --direct=1 --size=24M --fsync=64"
    checks = "--verify=crc32c --verify_backlog=32 --verify_fatal=1 --verify_state_save=0 --time_based --runtime=600"
    load = rig.spawn("fio", "--name=load", "--thread", *job.split(), *checks.split(), cwd=disk.directory)
    for _ in range(8):
        amount = chance.randrange(MIB, 8 * MIB)
        wait_until(lambda: not load.is_running() or disk.status()["written_bytes"] > amount, "more writes")
        assert load.is_running(), load.output + load.log
        os.kill(disk.status()["worker_pid"], signal.SIGKILL)
    weir("restart", disk.name)
    load.process.terminate()
    load.wait()
    assert "err= 0" in load.output and "verify" not in load.log
    disk.stop()
    run("e2fsck", "-fn", image)


@pytest.mark.unsanitized
def test_a_large_copy_inside_a_small_cgroup(rig, small_cgroup):
    """The page cache above the device and the server below it compete for the same 128 MiB."""
    image, source = rig.folder / "new.img", rig.image("source", random.Random(3).randbytes(MIB) * 32)
    disk = mount(rig, image, "--size", "512M", "--memory", "32M", wrapper=small_cgroup)
    copy = disk.directory / "copy"
    run(*small_cgroup, "sh", "-c", 'out=$1; shift; cat "$@" > "$out" && sync "$out"', "sh", copy, *[source] * 6)
    run(*small_cgroup, "cmp", "--ignore-initial", f"0:{5 * 32 * MIB}", source, copy)
    assert disk.status()["restarts"] == 0
    disk.stop()


def test_the_fstab_helpers(rig):
    name, image = unique_name(rig), rig.folder / "new disk.img"
    disk = Attached(name, "", rig.folder / name)
    for helper in "mount.weir", "umount.weir":
        (rig.folder / helper).symlink_to(WEIR)

    def mount_weir(source, options, *flags, status=0):
        return run(rig.folder / "mount.weir", source, disk.directory, *flags, "-o", options, status=status)

    options = f"rw,name={name},size=16M,memory=16M,owner=12:34,noatime,nofail,x-systemd.before=a.service"
    mount_weir("none", options, "-f")
    assert mount_entry(disk.directory) is None
    assert "needs a value" in mount_weir("none", "size", status=1).stderr
    for source in "none", image:
        for _ in range(2):
            assert mount_weir(source, options).stdout == ""
        for other in {"none", image, rig.folder / "other.img"} - {source}:
            assert "another disk" in mount_weir(other, options, status=32).stderr
        assert len(loop_devices(name)) == 1 and disk.directory.stat().st_gid == 34
        assert "noatime" in mount_entry(disk.directory)["options"]
        assert "helper=weir" in run("findmnt", "--mtab", "--mountpoint", disk.directory).stdout
        mount_weir(source, f"ro,remount,name={name}")
        assert mount_entry(disk.directory)["options"].startswith("ro,")
        run(rig.folder / "umount.weir", disk.directory)
        assert_nothing_left(rig, disk)
    mount_weir(image, f"ro,name={name}")
    assert disk.status()["read_only"]


@pytest.mark.parametrize("options", [(), ("--force",)])
def test_another_mount_at_the_same_path_is_left_alone(rig, options):
    disk = mount(rig, "--size=16M")
    with contextlib.ExitStack() as stack:
        for place in disk.directory.parent, disk.directory:
            place.mkdir(exist_ok=True)
            run("mount", "-t", "tmpfs", "none", place)
            stack.callback(run, "umount", place, status=None)
        (disk.directory / "file").write_text("kept")
        weir("stop", disk.name, *options, status=0 if options else 1)
        assert (disk.directory / "file").read_text() == "kept"
    weir("stop", disk.name)
    assert_nothing_left(rig, disk)
