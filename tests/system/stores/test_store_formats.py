"""Images in formats other than raw, which Weir serves through a qemu-nbd of its own."""

import contextlib
import json
import os
import random
import signal
from pathlib import Path

import nbd
import pytest

from harness import KIB, MIB, run, wait_until, weir
from workers import kill, worker_of

SIZE = 2 * MIB
DATA = random.Random(1).randbytes(MIB) + bytes(MIB)


def convert(rig, kind="qcow2", name="disk.image", *options):
    image = rig.folder / name
    run("qemu-img", "convert", "-f", "raw", "-O", kind, *options, rig.image("source.raw", DATA), image)
    return image


def contents(image):
    """What QEMU reads from a qcow2 image, which must be undamaged. Status 3 is for clusters that were only leaked."""
    assert run("qemu-img", "check", "-f", "qcow2", image, status=None).returncode in (0, 3)
    run("qemu-img", "convert", "-f", "qcow2", "-O", "raw", image, image.with_name("contents.raw"))
    return image.with_name("contents.raw").read_bytes()


def named(server, name):
    found = []
    for pid in server.pids():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if f"({name}) Z" not in (stat := Path(f"/proc/{pid}/stat").read_text()) and f"({name}) " in stat:
                found.append(pid)
    return found


def sync(server):
    """The first sync after a lost connection may report that loss."""
    wait_until(lambda: weir("sync", server.name, status=None).returncode == 0, "a sync")


@pytest.mark.parametrize("kind", ["vmdk", "vhdx", "vdi", "vpc"])
def test_other_formats_are_only_read(rig, kind):
    image = convert(rig, kind)
    before = image.read_bytes()
    assert "add --overlay or --read-only" in weir("serve", f"{kind}:{image}", status=1).stderr
    overlay, reader = (rig.serve(f"{kind}:{image}", option).connect() for option in ("--overlay", "--read-only"))
    overlay.pwrite(b"changed", 5)
    assert overlay.pread(SIZE, 0) == DATA[:5] + b"changed" + DATA[12:]
    assert reader.pread(SIZE, 0) == DATA and image.read_bytes() == before


def test_a_qcow2_is_written_over_its_backing_file_and_closed_cleanly(rig):
    base, image = convert(rig, "qcow2", "base.qcow2", "-c"), rig.folder / "a,b=c: $(d).qcow2"
    run("qemu-img", "create", "-f", "qcow2", "-o", "lazy_refcounts=on", "-b", base.name, "-F", "qcow2", image)
    (rig.folder / "weir.conf").write_text(f"[disk vm]\nstore = qcow2:{image.name}\n")
    server = rig.serve("--config", rig.folder / "weir.conf", name="vm")
    disk = server.connect()
    disk.pwrite(b"x" * 5000, MIB + 100)
    disk.zero(128 * KIB, 64 * KIB)
    for locked in image, base:
        assert "lock" in run("qemu-io", "-f", "qcow2", "-c", "write 0 512", locked, status=1).stderr
    for store in image, f"qcow2:{image}":
        assert "in use" in weir("serve", store, "--read-only", status=1).stderr

    # A terminal and systemd both signal every process, and qemu-nbd must stay to take the data.
    before = named(server, "qemu-nbd")
    os.kill(before[0], signal.SIGTERM)
    sync(server)
    assert named(server, "qemu-nbd") == before
    disk.pwrite(b"y", 0)
    os.killpg(server.pid, signal.SIGTERM)
    assert server.wait() == 0 and not server.pids()
    assert not json.loads(run("qemu-img", "info", "--output=json", image).stdout)["dirty-flag"]
    model = bytearray(b"y" + DATA[1:])
    model[MIB + 100 : MIB + 5100], model[64 * KIB : 192 * KIB] = b"x" * 5000, bytes(128 * KIB)
    assert contents(image) == model and contents(base) == DATA


def test_no_write_is_lost_with_the_worker_or_with_qemu_nbd(rig):
    image, model, chance = convert(rig), bytearray(DATA), random.Random(2)
    server = rig.serve(f"qcow2:{image}", "--delay", "0")
    for victim in "worker", "qemu-nbd", "worker", "qemu-nbd", "weir-qemu-super":
        disk = server.connect()
        for _ in range(50):
            offset, data = chance.randrange(SIZE - 9000), chance.randbytes(9000)
            disk.pwrite(data, offset)
            model[offset : offset + 9000] = data
        kill(worker_of(server) if victim == "worker" else named(server, victim)[0])
        sync(server)
    server.stop()
    wait_until(lambda: not named(server, "qemu-nbd"), "qemu-nbd to end")
    assert contents(image) == model


def test_an_upgrade_keeps_the_same_qemu_nbd(rig):
    image = convert(rig)
    server = rig.serve(f"qcow2:{image}")
    server.connect().pwrite(b"old", 0)
    before = named(server, "qemu-nbd")
    weir("restart", server.name, "--upgrade")
    server.connect().pwrite(b"new", 3)
    sync(server)
    assert named(server, "qemu-nbd") == before != []
    server.stop()
    assert not server.pids() and contents(image) == b"oldnew" + DATA[6:]


def test_qemu_nbd_ends_with_a_server_that_is_killed_and_the_journal_is_replayed(rig):
    image = convert(rig)
    server = rig.serve(f"qcow2:{image}", "--durability", "deferred")
    server.connect().pwrite(b"kept", 0)
    sync(server)
    with_keeper = [worker_of(server), server.pid]
    for pid in with_keeper:
        os.kill(pid, signal.SIGSTOP)
    for pid in with_keeper:
        kill(pid)
    wait_until(lambda: not named(server, "qemu-nbd") and not named(server, "weir-qemu-super"), "qemu-nbd to end")
    journal = Path(f"{image}.weir-journal")
    assert journal.exists()
    weir("recover", f"qcow2:{image}")
    assert contents(image) == b"kept" + DATA[4:] and not journal.exists()


def test_another_file_that_takes_the_name_is_never_opened(rig):
    image, other, away = convert(rig), convert(rig, "qcow2", "other"), rig.folder / "away"
    server = rig.serve(f"qcow2:{image}", "--store-timeout", "500ms")
    image.rename(away)
    other.rename(image)
    kill(named(server, "qemu-nbd")[0])
    server.connect().pwrite(b"x" * 4096, 0)
    weir("sync", server.name, status=1)
    image.rename(other)
    away.rename(image)
    sync(server)
    server.stop()
    assert contents(other) == DATA and contents(image) == b"x" * 4096 + DATA[4096:]


def test_a_flush_to_a_deleted_image_fails(rig):
    image = convert(rig)
    server = rig.serve(f"qcow2:{image}", "--store-timeout", "200ms")
    disk = server.connect()
    image.unlink()
    disk.pwrite(b"x" * 4096, 0)
    with pytest.raises(nbd.Error):
        disk.flush()
    assert "deleted" in weir("sync", server.name, status=1).stderr
    assert disk.pread(SIZE, 0) == b"x" * 4096 + DATA[4096:]


def test_a_format_is_never_guessed(rig):
    image = convert(rig)
    assert rig.serve(image, "--read-only").connect().pread(4, 0) == b"QFI\xfb"
    assert "not in qcow2 format" in weir("serve", f"qcow2:{rig.folder}/source.raw", status=1).stderr


def test_an_image_that_cannot_be_served_is_refused_with_the_cause(rig):
    image, orphan = convert(rig), rig.folder / "orphan"
    assert "install qemu-utils" in weir("serve", f"qcow2:{image}", env=os.environ | {"PATH": "/none"}, status=1).stderr
    assert "qemu-img create" in weir("serve", f"qcow2:{orphan}", "--size", "1M", status=1).stderr
    run("qemu-img", "create", "-f", "qcow2", "-u", "-b", "gone.img", "-F", "raw", orphan, "1M")
    assert "gone.img" in weir("serve", f"qcow2:{orphan}", status=1).stderr
