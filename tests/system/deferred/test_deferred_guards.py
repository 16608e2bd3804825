"""A store that needs its journal, and the journal itself, survive mistakes in naming them."""

import os
import resource
import signal

import pytest

from crashes import BEFORE, DEFERRED, Crash, commit_twice, is_committed
from devices import attach, what_is_missing
from harness import MIB, WEIR, run, wait_until, weir

needs_devices = pytest.mark.skipif(bool(what_is_missing()), reason=str(what_is_missing()))


@pytest.mark.parametrize("options", [(), ("--force",)])
def test_a_store_that_needs_its_journal_is_not_made_a_member_of_a_stripe(rig, options):
    crash = Crash(rig)
    for members in (crash.image, crash.journal), (rig.image("blank.img", MIB), crash.image):
        assert f"{crash.image} was not stopped cleanly" in crash.refused("serve", *members, *options)


def test_a_stop_removes_no_journal_but_its_own(rig):
    image, journal = rig.image("disk.img", BEFORE), rig.folder / "disk.img.weir-journal"
    first = rig.serve(image, *DEFERRED)
    image.rename(rig.folder / "old.img")
    journal.rename(rig.folder / "old.img.weir-journal")
    crash = Crash(rig)
    first.stop()
    weir("recover", image)
    assert image.read_bytes() == crash.after


def test_a_crash_among_the_marks_of_a_stripe_needs_no_force(rig):
    members, journal = (rig.image("one", 3 * MIB), rig.image("two", 3 * MIB)), rig.folder / "journal"
    server = rig.serve(*members, *DEFERRED, "--journal", journal)
    commit_twice(server.connect())
    weir("sync", server.name)
    server.kill()
    if not os.listxattr(members[0]):
        pytest.skip("this file system has no extended attributes")
    os.removexattr(members[0], "user.weir.journal")
    assert "without its journal" in weir("recover", *members, status=1).stderr
    weir("recover", *members, "--journal", journal)
    assert os.listxattr(members[1]) == []


def test_no_commit_is_sent_while_the_store_cannot_be_marked(rig):
    image, journal = rig.image("disk.img", BEFORE), rig.folder / "journal"
    server = rig.serve(rig.model_disk(image).uri, *DEFERRED, "--journal", journal, "--delay", "1h")
    after = commit_twice(server.connect())
    weir("sync", server.name)
    (note,) = rig.run_dir.glob("*.journal-mark")
    note.unlink()
    note.mkdir()
    weir("restart", server.name)

    disk = server.connect()
    for offset in 0, 4096:
        disk.pwrite(b"c" * 4096, offset)
        disk.flush()
    syncing = rig.spawn(WEIR, "sync", server.name)
    wait_until(lambda: "needing their journal is failing: File exists" in server.log, "the cause to be logged")
    wait_until(lambda: server.status()["journal"]["health"] == "failing", "status to show it")
    assert not is_committed(journal) and image.read_bytes() == after
    note.rmdir()
    assert syncing.wait(30) == 0
    assert note.is_symlink() and image.read_bytes()[:8192] == b"c" * 8192


def test_a_signal_ends_a_recovery_that_a_store_holds_up(rig):
    image, journal, stuck = rig.image("disk.img", BEFORE), rig.folder / "journal", rig.folder / "stuck"
    store = rig.model_disk(image)
    server = rig.serve(store.uri, *DEFERRED, "--journal", journal, "--delay", "1h")
    after = commit_twice(server.connect())
    store.set_fault("full")
    rig.spawn(WEIR, "sync", server.name)
    wait_until(lambda: is_committed(journal), "the commit")
    server.kill()
    store.kill()

    pread = f"pread=dd if={image} skip=$4 count=$3 iflag=skip_bytes,count_bytes bs=64k status=none"
    store = rig.nbdkit("eval", "get_size=echo 4M", pread, f"pwrite=touch {stuck}; sleep 600", socket=store.socket)
    starting = rig.spawn(WEIR, "serve", store.uri, "--journal", journal)
    wait_until(stuck.exists, "the replay to stick")
    starting.process.terminate()
    assert starting.wait(10) == -signal.SIGTERM
    store.kill()

    rig.serve(rig.model_disk(image, socket=store.socket).uri, "--journal", journal)
    assert image.read_bytes() == after


@needs_devices
@pytest.mark.parametrize("crashed, reopened", [(0, 1), (1, 0), (1, 2)])
def test_a_block_device_needs_its_journal_under_any_name(rig, crashed, reopened):
    device, journal = attach(rig, "--via=kernel", "--size=4M").device, rig.folder / "journal"
    names = device, "/dev/disk/by-id/one", "/dev/mapper/two"
    number = os.stat(device).st_rdev
    script = f"""mount -t tmpfs none /dev && mknod {device} b {os.major(number)} {os.minor(number)} &&
        mkdir -p /dev/disk/by-id /dev/mapper && ln -s {device} {names[1]} && ln -s {device} {names[2]} && exec "$@" """
    own_dev = "unshare", "--mount", "--propagation=private", "sh", "-c", script, "sh"

    server = rig.serve(names[crashed], *DEFERRED, "--journal", journal, wrapper=own_dev)
    commit_twice(server.connect())
    weir("sync", server.name)
    server.kill()
    assert "without its journal" in run(*own_dev, WEIR, "recover", names[reopened], status=1).stderr
    run(*own_dev, WEIR, "recover", names[reopened], "--journal", journal)
    assert not list(rig.run_dir.glob("*.journal-mark"))


@needs_devices
def test_a_disk_in_the_background_still_finds_the_key_of_its_journal(rig):
    key = rig.image("key.psk", b"user:" + b"5a" * 32 + b"\n")
    store = rig.nbdkit("--tls=require", f"--tls-psk={key}", "memory", "1M")
    journal = f"nbds+unix://user@/?socket={store.socket}&tls-psk-file={key.name}"
    image = rig.image("disk.img", MIB)
    disk = attach(rig, image, *DEFERRED, "--journal", journal, "--store-timeout=10s", cwd=rig.folder)
    weir("restart", disk.name)
    with open(disk.device, "wb") as device:
        device.write(b"hello")
    disk.stop()
    assert image.read_bytes()[:5] == b"hello"


@pytest.mark.parametrize("others", ["", "[disk other]\nsize = 1M\n"], ids=["alone", "one of two"])
def test_a_forced_stop_keeps_a_journal_that_holds_a_commit(rig, others):
    image = rig.image("disk.img", BEFORE)
    text = f"[weir]\nmemory = 16M\n[disk a]\nstore = {image}\ndurability = deferred\ndelay = 1h\n{others}"
    server = rig.serve("--config", rig.image("weir.conf", text.encode()))
    resource.prlimit(server.status("a")["worker_pid"], resource.RLIMIT_FSIZE, (3 * MIB, 3 * MIB))
    after = commit_twice(server.connect("a"))
    rig.spawn(WEIR, "sync", "a")
    wait_until(lambda: server.status("a")["stores"][0]["health"] == "failing", "the epoch to stick")
    weir("stop", "--force", "a")
    assert "Replayed" in weir("recover", image).stdout
    assert image.read_bytes() == after
