"""Snapshots of mounted disks, which are frozen for them, and clones that are mounted."""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

import nbd
import pytest

from clones import clone, mount_clone, snapshot
from devices import attach, mount, mount_entry, unique_name, what_is_missing
from harness import MIB, WEIR, run, wait_until, weir
from workers import kill, worker_of

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))

FIFREEZE = 0xC0045877


def is_frozen(disk):
    """It thaws a frozen file system, so that a test which fails can still clear up."""
    return run("fsfreeze", "-u", disk.directory, status=None).returncode == 0


@pytest.mark.parametrize("fs", ["ext4", "xfs"])
def test_a_clone_has_unsynced_files_mounts_beside_its_source_and_resets(rig, fs):
    if fs == "xfs" and not (shutil.which("mkfs.xfs") and "xfs" in Path("/proc/filesystems").read_text()):
        pytest.skip("needs XFS")
    gold = mount(rig, "--size", "320M", "--fs", fs)
    (gold.directory / "file").write_text("gold")
    job = mount_clone(rig, gold.directory, "--mode", "700")
    assert not is_frozen(gold)
    (gold.directory / "file").write_text("later")
    assert (job.directory / "file").read_text() == "gold"
    (job.directory / "file").write_text("job")
    assert (mount_clone(rig, job.name).directory / "file").read_text() == "job"
    assert job.name in weir("stop", gold.name, status=1).stderr and mount_entry(gold.directory)

    weir("stop", job.status()["dependants"][0])
    weir("reset", job.directory)
    assert (job.directory / "file").read_text() == "gold"
    weir("save", job.name, rig.folder / "job.img")
    if fs == "ext4":
        run("e2fsck", "-fn", rig.folder / "job.img")
        assert "needs_recovery" not in run("dumpe2fs", "-h", rig.folder / "job.img").stdout
    job.stop()
    gold.stop()


def test_a_file_system_that_somebody_else_froze_stays_frozen(rig):
    gold = mount(rig, "--size", "32M")
    run("fsfreeze", "-f", gold.directory)
    try:
        clone(rig, gold.name)
    finally:
        assert is_frozen(gold)


def test_a_mount_that_covers_the_source_is_not_taken_for_it(rig):
    gold, cover = mount(rig, "--size", "32M"), mount(rig, "--size", "32M")
    seen = rig.folder / "seen"
    seen.mkdir()
    run("mount", "--bind", gold.directory, seen)
    rig.callback(run, "umount", seen, status=None)
    run("mount", "--bind", cover.directory, gold.directory)
    try:
        (seen / "file").write_text("gold")
        (cover.directory / "file").write_text("cover")
        job = mount_clone(rig, gold.name)
        assert (job.directory / "file").read_text() == "gold"
        job.stop()
        assert "is mounted over" in weir("stop", gold.name, status=1).stderr
        assert (gold.directory / "file").read_text() == "cover"
    finally:
        run("umount", gold.directory)


def freezer_of(worker):
    for child in Path(f"/proc/{worker}/task/{worker}/children").read_text().split():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{child}/comm").read_text() == "weir-freeze\n":
                return int(child)
    return None


def is_in_call(pid, argument):
    """Whether the process waits in a system call with that among its arguments."""
    return hex(argument) in Path(f"/proc/{pid}/syscall").read_text().split()[1:7]


@pytest.mark.parametrize("victims", ["command", "worker", "freezer", "worker freezer"])
def test_a_mount_is_thawed_whoever_is_killed(rig, victims):
    """A freeze waits for writers, and cannot be interrupted. So it ends in success, even if its caller is killed."""
    gold = mount(rig, "--size", "32M")
    (gold.directory / "file").write_text("gold")
    script = "import os, sys; os.splice(os.pipe()[0], os.open(sys.argv[1], os.O_WRONLY), 12345)"
    writer = rig.spawn(sys.executable, "-c", script, gold.directory / "file")
    wait_until(lambda: is_in_call(writer.pid, 12345), "the writer to wait for its empty pipe")
    worker = worker_of(gold)
    command = rig.spawn(WEIR, "snapshot", gold.name, unique_name(rig))
    freezer = wait_until(lambda: freezer_of(worker), "the freezer to start")
    wait_until(lambda: is_in_call(freezer, FIFREEZE), "the freeze to begin")
    for victim in victims.split():
        os.kill({"command": command.pid, "worker": worker, "freezer": freezer}[victim], signal.SIGKILL)
    writer.kill()
    assert command.wait() == {"command": -signal.SIGKILL, "freezer": 1}.get(victims, 0)
    wait_until(lambda: not freezer_of(worker_of(gold)), "the freeze to end")
    assert not is_frozen(gold)
    assert (mount_clone(rig, gold.name).directory / "file").read_text() == "gold"


def test_a_device_without_a_mount_is_cloned_with_what_the_kernel_holds(rig):
    disk = attach(rig, "--size", "4M")
    with open(disk.device, "r+b", buffering=0) as device:
        device.write(b"unsynced")
        copy = clone(rig, disk.device, "--via", "auto")
    kill(worker_of(copy))
    assert Path(copy.uri).read_bytes() == b"unsynced".ljust(4 * MIB, b"\0")


def test_a_mounted_clone_that_could_run_out_of_ram_needs_a_spill_or_overcommit(rig):
    gold = mount(rig, "--size", "32M")
    words = "clone", gold.name, rig.folder, "--name", unique_name(rig), "--memory", "8M"
    assert "--overcommit" in weir(*words, status=2).stderr
    huge = rig.serve("--size", "8T", "--memory", "8M")
    assert "left for its clones" in weir("clone", huge.name, *words[2:5], status=2).stderr
    small = snapshot(rig, gold.name, "--memory", "8M")
    assert "could outgrow its --memory" in weir("clone", small.name, *words[2:5], status=2).stderr
    mount_clone(rig, gold.name, "--memory", "8M", "--overcommit")
    job = mount_clone(rig, gold.name, "--memory", "8M", "--spill", rig.folder)
    (job.directory / "file").write_bytes(b"x" * 16 * MIB)
    run("sync", "-f", job.directory)
    assert job.status()["resident_bytes"] <= 8 * MIB and job.status()["own_bytes"] >= 16 * MIB


def refuses_a_device(rig, source):
    words = "clone", source, "--via", "auto", "--name", unique_name(rig)
    return "add --spill DIR, or take the risk with --overcommit" in weir(*words, status=2).stderr


def quota_in(rig, cgroup):
    """The quota of a source in that cgroup, from the first word of its memfd."""
    probe = rig.serve("--size", "4M", "--memory", "1M", wrapper=cgroup)
    frozen = snapshot(rig, probe.name)
    links = Path(f"/proc/{worker_of(probe)}/fd").iterdir()
    quota = next(link for link in links if "weir-quota" in os.path.realpath(link)).read_bytes()
    frozen.stop()
    weir("stop", probe.name)
    return int.from_bytes(quota[:8], sys.byteorder)


@pytest.mark.unsanitized
def test_clones_with_devices_reserve_their_changes_and_shared_old_pages_once(rig, small_cgroup):
    size = quota_in(rig, small_cgroup) * 3 // 10 // MIB * MIB
    source = rig.serve(rig.image("gold.img", b"g" * size), "--memory", "1M", wrapper=small_cgroup)
    first, second = (clone(rig, source.name, "--via", "auto") for _ in range(2))
    assert refuses_a_device(rig, source.name)
    first.stop()
    kill(worker_of(source))
    third = clone(rig, source.name, "--via", "auto")
    assert refuses_a_device(rig, source.name)

    greedy = clone(rig, source.name)
    with pytest.raises(nbd.Error, match="No space"):
        greedy.connect().pwrite(b"x" * size, 0)
    source.connect().pwrite(b"s" * size, 0)
    assert Path(second.uri).read_bytes() == b"g" * size
    for copy in second, third:
        with open(copy.uri, "r+b", buffering=0) as device:
            device.write(b"c" * size)
            os.fsync(device.fileno())
    greedy.stop()
    third.stop()
    assert refuses_a_device(rig, source.name), "a later moment needs room for old pages of its own"
    clone(rig, source.name, "--via", "auto", "--overcommit")
    second.stop()
    clone(rig, source.name, "--via", "auto")


@pytest.mark.unsanitized
def test_a_clone_of_a_read_only_disk_reserves_no_old_pages(rig, small_cgroup):
    image = rig.image("gold.img", quota_in(rig, small_cgroup) * 7 // 10 // MIB * MIB)
    source = rig.serve(image, "--read-only", "--memory", "1M", wrapper=small_cgroup)
    clone(rig, source.name, "--via", "auto")
    assert refuses_a_device(rig, source.name)


def test_a_snapshot_has_what_was_written_during_the_sync_for_an_earlier_one(rig):
    store = rig.model_disk(rig.image("disk.img", 4 * MIB))
    disk = attach(rig, store.uri)
    worker = worker_of(disk)
    with open(disk.device, "r+b", buffering=0) as device:
        device.write(b"1" * 4096)
        store.set_fault("hung")
        first = rig.spawn(WEIR, "save", disk.name, rig.folder / "first.img", "--memory", "8M")
        wait_until(lambda: freezer_of(worker) and disk.status()["dirty_bytes"], "the sync to reach the store")
        device.write(b"2" * 4096)
        second = rig.spawn(WEIR, "save", disk.name, rig.folder / "second.img")
        wait_until(lambda: len(disk.status()["dependants"]) == 2, "the second save to wait")
        store.set_fault(None)
        assert (first.wait(), second.wait()) == (0, 0)
    assert (rig.folder / "second.img").read_bytes()[:8192] == b"1" * 4096 + b"2" * 4096


def test_a_snapshot_fails_rather_than_show_what_its_spill_file_lost(rig):
    """The spill file is on a thin volume, whose file system learns only at write-back that there is no room."""
    pool, thin = rig.folder / "pool", rig.folder / "thin"
    run("mount", "--mkdir", "-t", "tmpfs", "-o", "size=3M", "pool", pool)
    rig.callback(run, "umount", "--lazy", pool)
    run("mkfs.ext4", "-q", "-O", "^has_journal", pool / "volume", "64M")
    run("mount", "--mkdir", "-o", "loop", pool / "volume", thin)
    rig.callback(run, "umount", "--lazy", thin)
    source = rig.serve("--size", "8M")
    source.connect().pwrite(b"o" * 8 * MIB, 0)
    frozen = snapshot(rig, source.name, "--memory", "1M", "--spill", thin)
    source.connect().pwrite(b"n" * 8 * MIB, 0)
    links = Path(f"/proc/{worker_of(source)}/fd").iterdir()
    with next(link for link in links if os.path.realpath(link).startswith(str(thin))).open("rb") as spill:
        with pytest.raises(OSError, match="No space|Input/output"):
            os.fsync(spill.fileno())
        os.posix_fadvise(spill.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with pytest.raises(nbd.Error, match="Input/output"):
        assert frozen.connect().pread(8 * MIB, 0).count(b"o") == 8 * MIB
    assert "spill file" in frozen.status()["stores"][0]["error"]


def test_a_disk_in_the_kernel_cannot_be_cloned(rig):
    disk = attach(rig, "--size", "4M", "--via", "kernel")
    for words in ["clone", disk.name], ["save", disk.name, rig.folder / "saved.img"]:
        assert "--via kernel" in weir(*words, status=1).stderr
