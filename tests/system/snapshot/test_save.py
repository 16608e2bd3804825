"""`weir save`: the image, and the name that it gets only when it is whole."""

import os
import pty
import random
import signal
import stat
import subprocess

import pytest

from clones import clone, snapshot
from crashes import Crash
from harness import GIB, KIB, MIB, WEIR, run, wait_until, weir
from workers import kill, worker_of

DATA = random.Random(1).randbytes(3 * MIB + 700)


@pytest.fixture
def out(rig):
    (rig.folder / "out").mkdir()
    return rig.folder / "out/a $(b) c.img"


def start_slow_save(rig, out, *options):
    """Returns the source, its store, and a save that has its snapshot and waits for that store, which hangs."""
    store = rig.model_disk(rig.image("disk.img", DATA[: 3 * MIB]))
    source = rig.serve(store.uri)
    source.connect().pread(2 * MIB, 0)
    store.set_fault("hung")
    save = rig.spawn(WEIR, "save", source.name, out, *options)
    wait_until(lambda: source.status()["dependants"], "the save to have its snapshot")
    return source, store, save


def test_an_image_is_sparse_and_exact(rig, out):
    source = rig.serve("--size", "64G", "--memory", "16M")
    handle, patchy = source.connect(), b"".join(DATA[at : at + 4096] + bytes(4096) for at in range(0, MIB, 4096))
    handle.pwrite(patchy, 40 * GIB + 4096)
    handle.pwrite(b"end", 64 * GIB - 3)
    weir("save", source.name, out)
    with out.open("rb") as file:
        assert os.pread(file.fileno(), len(patchy) + 8192, 40 * GIB) == bytes(4096) + patchy + bytes(4096)
        assert os.pread(file.fileno(), 8, 64 * GIB - 4) == b"\0end"
    assert out.stat().st_blocks * 512 < MIB + 128 * KIB and stat.S_IMODE(out.stat().st_mode) == 0o600


def test_a_stored_disk_of_odd_size_its_snapshot_and_its_clone_are_saved(rig, out):
    source = rig.serve(rig.image("disk.img", DATA), "--memory", "256K")
    frozen, copy = snapshot(rig, source.name), clone(rig, source.name)
    source.connect().pwrite(b"source", MIB)
    copy.connect().pwrite(b"cloned", MIB)
    for disk, word in (source, b"source"), (copy, b"cloned"), *[(frozen, DATA[MIB : MIB + 6])] * 2:
        weir("save", disk.name, out, "--force")
        assert out.read_bytes() == DATA[:MIB] + word + DATA[MIB + 6 :]


def test_a_terminal_gets_a_progress_bar(rig, out):
    source = rig.serve(rig.image("disk.img", DATA[:MIB]))
    master, slave = pty.openpty()
    with open(master, "rb", buffering=0) as screen, open(slave, "wb"):
        subprocess.run([WEIR, "save", source.name, out], stderr=slave, check=True)
        assert b"0% [" in screen.read(4096)


def test_only_force_replaces_a_file_and_nothing_replaces_a_store_in_use(rig, out):
    image, base = rig.image("disk.img", DATA), rig.image("base.img", MIB)
    name = rig.serve(image).name
    overlay = rig.serve(base, "--overlay")
    out.write_text("old")
    out.chmod(0o640)
    (link := rig.folder / "link").symlink_to(out)
    (dangling := rig.folder / "dangling").symlink_to("nowhere")
    assert "add --force" in weir("save", name, link, status=1).stderr and out.read_text() == "old"
    for target, cause in [
        (image, f'in use by the disk "{name}"'),
        (base, f'in use by the disk "{overlay.name}"'),
        (out.parent, "no regular file"),
        (dangling, "no regular file"),
        (rig.folder / "absent/x", "directory does not exist"),
    ]:
        assert cause in weir("save", name, target, "--force", status=1).stderr
    weir("save", name, link, "--force")
    assert link.is_symlink() and out.read_bytes() == DATA and stat.S_IMODE(out.stat().st_mode) == 0o640
    assert list(out.parent.iterdir()) == [out]


def test_a_file_whose_journal_would_be_replayed_on_the_new_image_is_not_replaced(rig):
    crash, name = Crash(rig), rig.serve("--size", "1M").name
    assert "weir recover" in weir("save", name, crash.image, "--force", status=1).stderr
    crash.image.unlink()
    assert "journal" in weir("save", name, crash.image, status=1).stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_save_leaves_the_old_file_and_frees_the_source(rig, out, how):
    out.write_text("old")
    source, _, save = start_slow_save(rig, out, "--force")
    assert "weir save" in weir("stop", source.name, status=1).stderr
    save.process.send_signal(how)
    assert save.wait() == -how
    assert list(out.parent.iterdir()) == [out] and out.read_text() == "old"
    assert source.status()["dependants"] == []


def test_a_save_outlives_a_worker(rig, out):
    source, store, save = start_slow_save(rig, out)
    kill(worker_of(source))
    store.set_fault(None)
    assert save.wait() == 0 and out.read_bytes() == DATA[: 3 * MIB]


def test_a_file_that_appears_meanwhile_is_not_replaced(rig, out):
    _, store, save = start_slow_save(rig, out)
    assert not out.exists()
    out.write_text("rival")
    store.set_fault(None)
    assert save.wait() == 1 and "add --force" in save.log and out.read_text() == "rival"


def test_a_save_that_cannot_read_or_write_names_the_cause_and_leaves_no_file(rig, out):
    store = rig.model_disk(rig.image("disk.img", DATA[:MIB]))
    name = rig.serve(store.uri, "--store-timeout", "100ms").name
    assert "File too large" in run("prlimit", "--fsize=4096", WEIR, "save", name, out, status=1).stderr
    store.set_fault("failing")
    assert f'cannot read "{name}"' in weir("save", name, out, status=1).stderr
    assert not list(out.parent.iterdir())
