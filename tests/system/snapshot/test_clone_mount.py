"""Snapshots of mounted disks, which are frozen for them, and clones that are mounted."""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from clones import clone, mount_clone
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
    mount_clone(rig, gold.name, "--memory", "8M", "--overcommit")
    job = mount_clone(rig, gold.name, "--memory", "8M", "--spill", rig.folder)
    (job.directory / "file").write_bytes(b"x" * 16 * MIB)
    run("sync", "-f", job.directory)
    assert job.status()["resident_bytes"] <= 8 * MIB and job.status()["own_bytes"] >= 16 * MIB


def test_a_disk_in_the_kernel_cannot_be_cloned(rig):
    disk = attach(rig, "--size", "4M", "--via", "kernel")
    for words in ["clone", disk.name], ["save", disk.name, rig.folder / "saved.img"]:
        assert "--via kernel" in weir(*words, status=1).stderr
