"""The commands of the guide to clones, run as they stand."""

import os
import re
from pathlib import Path

import pytest

from devices import mount_entry, what_is_missing
from harness import MIB, ROOT, WEIR, connect, run, status_of, wait_until, weir

GUIDE = (ROOT / "docs/guide/clones.md").read_text()
needs_mounts = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))


def blocks(heading):
    return re.findall(r"(?s)```sh\n(.*?)```", GUIDE.partition(f"## {heading}\n")[2].partition("\n## ")[0])


def shell(rig, text):
    """The guide's text, with its paths moved into the rig's folder."""
    text = re.sub(r"/(mnt|backup)/", rf"{rig.folder}/\1-", text).replace("/var/tmp", str(rig.folder))
    return "env", f"--chdir={rig.folder}", f"PATH={WEIR.parent}:{os.environ['PATH']}:/usr/sbin", "sh", "-ec", text


def clear_away(rig, *names):
    for name in names:
        rig.callback(weir, "stop", "--force", name, status=None)


@needs_mounts
def test_a_database_for_each_test(rig):
    programs = Path("/usr/lib/postgresql/15/bin")
    if not programs.exists():
        pytest.skip("needs postgresql-15")
    rig.folder.chmod(0o711)
    clear_away(rig, "gold", "job1")
    for folder in "mnt-gold", "mnt-job1":
        stop = programs / "pg_ctl", "-D", rig.folder / folder, "-m", "immediate", "stop"
        rig.callback(run, *stop, user="postgres", cwd="/", status=None)
    output = run(*shell(rig, "".join(blocks("A database for each test")))).stdout
    assert re.search(r"(?s)DELETE 100000\n.*\n 100000\n", output)
    assert not weir("list").stdout and not mount_entry(rig.folder / "mnt-job1")


def test_virtual_machines_from_one_image(rig):
    serving, cloning, ending = blocks("Virtual machines from one image")
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", rig.image("raw", b"i" * MIB), rig.folder / "cloud.img")
    server = rig.spawn(*shell(rig, "exec " + serving.replace("&", "")))
    wait_until(lambda: server.output or not server.is_running(), "the server to listen")
    clear_away(rig, "vm1", "vm2")
    run(*shell(rig, cloning))
    assert (rig.folder / "vm1.sock").is_socket() and (rig.folder / "vm2.sock").is_socket()

    first, second = (connect(status_of(name)["uris"][0]) for name in ("vm1", "vm2"))
    first.pwrite(b"one", 0)
    assert first.pread(MIB, 0) == b"one".ljust(MIB, b"i")
    read_bytes = status_of("image")["stores"][0]["read_bytes"]
    assert second.pread(MIB, 0) == b"i" * MIB and status_of("image")["stores"][0]["read_bytes"] == read_bytes
    run(*shell(rig, ending))
    assert (rig.folder / "vm1.img").read_bytes() == b"one".ljust(MIB, b"i") and first.pread(3, 0) == b"iii"


@needs_mounts
def test_a_backup_of_a_running_disk(rig):
    saving, snapshotting, restoring = blocks("A backup of a running disk")
    data = rig.folder / "mnt-data"
    data.mkdir()
    clear_away(rig, data, "nightly", rig.folder / "mnt-old")
    weir("mount", rig.folder / "data.img", "--size", "32M", data)
    (data / "report.txt").write_text("never synced")
    run(*shell(rig, saving + snapshotting))
    run("e2fsck", "-fn", rig.folder / "backup-data.img")
    assert run("debugfs", "-R", "cat /report.txt", rig.folder / "backup-data.img").stdout == "never synced"

    (data / "report.txt").unlink()
    run(*shell(rig, restoring))
    assert (data / "report.txt").read_text() == "never synced"
