"""`weir restart --upgrade`: a server moves between two builds, and loses nothing if the new one is no good."""

import json
import os
import random
import signal
import socket
import threading
from pathlib import Path

import pytest

import libweir
from devices import Attached, unique_name, what_is_missing
from harness import MIB, WEIR, WeirServer, run, status_of, wait_until, weir
from vhost_client import FrontEnd
from workers import kill, worker_of

OTHER = WEIR.parent / "tests/weir-other"
DATA = random.Random(1).randbytes(2 * MIB)
needs_devices = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))


def install(rig, program):
    """Points the path that the server is started from at that program."""
    (rig.folder / "next").symlink_to(program)
    return (rig.folder / "next").replace(rig.folder / "weir")


def serve(rig, *arguments):
    command = [install(rig, WEIR), "serve", *arguments, *([] if "--config" in arguments else ["--name", "disk"])]
    server = rig._start(WeirServer, command, cwd=rig.folder)
    server.name = "disk"
    server.await_uri(server.printed_uri)
    return server


def programs(name):
    status = status_of(name)
    return [Path(f"/proc/{status[role]}/exe").resolve() for role in ("keeper_pid", "worker_pid")]


def upgrade(rig, name, program):
    keeper = status_of(name)["keeper_pid"]
    install(rig, program)
    weir("restart", name, "--upgrade")
    assert programs(name) == [program, program] and status_of(name)["keeper_pid"] == keeper


KINDS = {
    "memory": "--size 8M",
    "wired": "--size 8M --wired",
    "spilling": "--size 8M --memory 1M --spill .",
    "compressed": "--size 8M --memory 1M --compress lz4 --spill .",
    "overlay": "disk.img --overlay",
    "safe": "disk.img --warm-start",
    "deferred": "disk.img --durability deferred",
    "stripe": "one.img two.img --size 8M",
    "tiers": "disk.img --write-log log.img --write-log-size 32M --read-cache cache.img --read-cache-size 32M",
    "qcow2": "qcow2:disk.qcow2",
    "remote": "REMOTE --listen 127.0.0.1:0",
}


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_every_kind_of_disk_keeps_its_unwritten_data(rig, options):
    image = rig.image("disk.img", 8 * MIB)
    run("qemu-img", "convert", "-O", "qcow2", image, rig.folder / "disk.qcow2")
    words = [rig.model_disk(image).uri if word == "REMOTE" else word for word in options.split()]
    server = serve(rig, *words, "--delay", "1h")
    server.connect().pwrite(DATA, MIB)
    weir("set", "disk", "--store-timeout", "7s")
    keys = "size_bytes memory_bytes uris durability wired store_timeout_seconds delay_seconds".split()
    before = [server.status()[key] for key in keys]
    descriptors = []
    for program in OTHER, WEIR, OTHER:
        upgrade(rig, "disk", program)
        assert server.connect().pread(len(DATA), MIB) == DATA and [server.status()[key] for key in keys] == before
        descriptors.append(len(os.listdir(f"/proc/{server.pid}/fd")))
    assert descriptors[2] <= descriptors[0] + 1
    kill(worker_of(server))
    weir("stop", "disk")
    assert server.wait() == 0 and not list(rig.run_dir.glob("disk*")) and server.log.count("upgraded on command") == 3
    if "qcow2" in options:
        run("qemu-img", "convert", "-O", "raw", rig.folder / "disk.qcow2", image)
    if "--size" not in words and "--overlay" not in words:
        assert image.read_bytes()[MIB : MIB + len(DATA)] == DATA
        rig.serve(image)


def test_the_store_and_the_name_stay_claimed(rig):
    serve(rig, rig.image("disk.img", MIB))
    upgrade(rig, "disk", OTHER)
    assert 'in use by the disk "disk"' in weir("serve", rig.folder / "disk.img", status=1).stderr
    assert "already running" in weir("serve", "--size", "1M", "--name", "disk", status=1).stderr


def test_a_mapped_client_and_a_guest_go_on(rig):
    server = serve(rig, "--size", "8M", "--vhost-user", "vm.sock")
    with libweir.connect("disk") as mapped, FrontEnd(rig.folder / "vm.sock") as guest:
        mapped.pwrite(DATA, 0)
        install(rig, OTHER)
        upgrading = rig.spawn(WEIR, "restart", "disk", "--upgrade")
        while upgrading.is_running():
            assert mapped.pread(4096, 0) == DATA[:4096]
        assert upgrading.wait() == 0
        guest.reconnect()
        guest.queues[0].write(0, bytes(512))
        before = mapped.stats().mapped_read_bytes
        assert mapped.pread(1024, 0) == bytes(512) + DATA[512:1024]
        wait_until(lambda: mapped.pread(1, 0) and mapped.stats().mapped_read_bytes > before, "a mapped read")
        server.kill()
        with pytest.raises(OSError):
            mapped.pread(1, 0)  # the new keeper's death ends the lease, as the old one's would have


def test_clones_and_their_source_are_upgraded_apart(rig):
    server = serve(rig, "--size", "8M")
    server.connect().pwrite(DATA, 0)
    run(rig.folder / "weir", "clone", "disk", "--name", "copy")
    rig.callback(weir, "stop", "--force", "copy", status=None)
    for name in "disk", "copy":
        upgrade(rig, name, OTHER)
        server.connect().pwrite(name.encode(), len(name) * 4096)
        with libweir.connect("copy") as copy:
            assert copy.pread(len(DATA), 0) == DATA
    assert "copy" in weir("stop", "disk", status=1).stderr
    weir("stop", "copy")
    weir("stop", "disk")


def test_a_config_can_be_reloaded_before_and_after(rig):
    config = rig.image("weir.conf", b"[disk disk]\nsize = 8M\n")
    server = serve(rig, "--config", "weir.conf", "--memory", "32M")
    for name, program in ("two", OTHER), ("three", WEIR):
        config.write_text(config.read_text() + f"[disk {name}]\nstore = {name}.img\nsize = 8M\n")
        weir("reload", "disk")
        server.connect(name).pwrite(DATA, 0)
        upgrade(rig, name, program)
    assert server.status("three")["memory_bytes"] == 24 * MIB
    weir("stop", "two")
    server.stop()
    assert all((rig.folder / f"{name}.img").read_bytes()[: len(DATA)] == DATA for name in ("two", "three"))


def test_a_sync_that_is_waiting_gets_its_answer_from_the_new_program(rig):
    store = rig.model_disk(rig.image("disk.img", 8 * MIB))
    server = serve(rig, store.uri)
    store.set_fault("failing")
    server.connect().pwrite(DATA, 0)
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(os.fspath(rig.run_dir / "disk.control"))
        control.sendall(b'{"command":"sync"}\n')
        wait_until(lambda: server.status()["state"] == "failing")
        upgrade(rig, "disk", OTHER)
        store.set_fault(None)
        assert control.makefile().readline() == "{}\n"


@needs_devices
@pytest.mark.parametrize("options", ["disk.img --memory 8M", "--via kernel"], ids=["fuse", "kernel"])
def test_a_mount_goes_on_under_fio_with_verification(rig, options):
    name = unique_name(rig)
    disk = Attached(name, "", rig.folder / name)
    run(install(rig, WEIR), "mount", "--name", name, "--size", "64M", *options.split(), name, cwd=rig.folder)
    if not disk.status().get("resends", True):
        pytest.skip("this kernel cannot resend FUSE requests")
    job = "--rw=randwrite --bsrange=4k-256k --iodepth=8 --ioengine=libaio --direct=1 --size=16M --fsync=64"
    checks = "--verify=crc32c --verify_backlog=32 --verify_fatal=1 --verify_state_save=0 --time_based --runtime=600"
    load = rig.spawn("fio", "--name=load", "--thread", *job.split(), *checks.split(), cwd=disk.directory)
    for program in OTHER, WEIR, OTHER:
        key = "resident_bytes" if "kernel" in options else "written_bytes"
        wait_until(lambda: not load.is_running() or disk.status()[key] > 8 * MIB, "more writes")
        upgrade(rig, name, program)
        assert load.is_running(), load.output + load.log
    load.process.terminate()
    load.wait()
    assert "err= 0" in load.output, load.output + load.log
    disk.stop()
    assert not os.path.ismount(disk.directory)
    if "disk.img" in options:
        run("e2fsck", "-fn", rig.folder / "disk.img")


@pytest.mark.parametrize(
    "program, fault, complaint",
    [
        ("/no/such/program", None, "cannot open"),
        (__file__, None, "it cannot be run"),
        ("/bin/true", None, "it is not Weir"),
        (OTHER, "other-format", "lay out a running server's memory differently"),
        (OTHER, "unknown-key", "delay"),
        (OTHER, "dies-in-rehearsal", "it crashed"),
    ],
    ids=["missing", "text", "foreign", "format", "key", "crash"],
)
def test_a_program_that_cannot_take_over_changes_nothing(rig, program, fault, complaint):
    server = serve(rig, "--size", "8M")
    disk, worker = server.connect(), worker_of(server)
    disk.pwrite(DATA, 0)
    install(rig, program)
    if fault:
        (rig.run_dir / fault).touch()
    assert complaint in weir("restart", "disk", "--upgrade", status=1).stderr
    assert disk.pread(len(DATA), 0) == DATA and worker_of(server) == worker and programs("disk") == [WEIR, WEIR]
    upgrade(rig, "disk", WEIR)


def test_a_program_whose_worker_dies_gives_way_to_the_previous_one(rig):
    server = serve(rig, "--size", "8M")
    with libweir.connect("disk") as mapped:
        mapped.pwrite(DATA, 0)
        install(rig, OTHER)
        (rig.run_dir / "dies-as-worker").touch()
        assert "the previous one goes on" in weir("restart", "disk", "--upgrade", status=1).stderr
        assert programs("disk") == [WEIR, WEIR] and mapped.pread(len(DATA), 0) == DATA
    (rig.run_dir / "dies-as-worker").unlink()
    upgrade(rig, "disk", OTHER)
    assert server.status()["upgrade_trouble"] is None


def test_a_keeper_that_dies_as_it_takes_over_leaves_the_old_worker_serving(rig):
    image = rig.image("disk.img", 8 * MIB)
    server = serve(rig, image, "--delay", "1h")
    disk, worker = server.connect(), worker_of(server)
    disk.pwrite(DATA, 0)
    with libweir.connect("disk") as mapped:
        install(rig, OTHER)
        (rig.run_dir / "dies-as-keeper").touch()
        assert "the old worker serves on" in weir("restart", "disk", "--upgrade", status=1).stderr
        assert server.wait() == -signal.SIGKILL and worker_of(server) == worker
        assert disk.pread(len(DATA), 0) == DATA
        with pytest.raises(OSError):
            mapped.pread(1, 0)  # its lease was the keeper's
    with libweir.connect("disk") as mapped:
        assert mapped.pread(len(DATA), 0) == DATA
        weir("stop", "disk")
        with pytest.raises(OSError):
            mapped.pread(1, 0)
    assert image.read_bytes()[: len(DATA)] == DATA


def test_a_worker_that_dies_while_the_program_is_tried_is_replaced_as_usual(rig):
    server = serve(rig, "--size", "8M")
    server.connect().pwrite(DATA, 0)
    worker, children = worker_of(server), Path(f"/proc/{server.pid}/task/{server.pid}/children")
    install(rig, OTHER)
    (rig.run_dir / "waits-in-rehearsal").touch()
    upgrading = rig.spawn(WEIR, "restart", "disk", "--upgrade")
    wait_until(lambda: OTHER in [Path(f"/proc/{pid}/exe").resolve() for pid in children.read_text().split()])
    kill(worker)
    (rig.run_dir / "waits-in-rehearsal").unlink()
    assert upgrading.wait() == 0 and programs("disk") == [OTHER, OTHER]
    assert str(worker) not in children.read_text().split() and server.connect().pread(len(DATA), 0) == DATA


def test_a_worker_that_dies_as_it_plans_memory_holds_up_no_other_server(rig):
    server = serve(rig, "--size", "8M")
    upgrade(rig, "disk", OTHER)
    worker = worker_of(server)
    (rig.run_dir / "dies-in-its-turn").touch()
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(os.fspath(rig.run_dir / "disk.control"))
        control.sendall(b'{"command":"set","options":{"memory":"4M"}}\n')
        wait_until(lambda: not Path(f"/proc/{worker}").exists())
    assert worker_of(server) != worker
    run("flock", "--nonblock", rig.run_dir, "true")
    rig.serve("--size", "8M", name="other")


def test_a_server_whose_workers_keep_dying_can_be_upgraded(rig):
    server = serve(rig, "--size", "8M")
    server.connect().pwrite(DATA, 0)
    upgrade(rig, "disk", OTHER)
    (rig.run_dir / "dies-as-worker").touch()
    kill(worker_of(server))
    wait_until(lambda: server.status().get("trouble"))
    upgrade(rig, "disk", WEIR)
    assert server.connect().pread(len(DATA), 0) == DATA


@pytest.mark.parametrize(
    "command, complaint",
    [("restart disk --upgrade", "a version that cannot hand over"), ("reload ./weir.conf", '"disk" is of a version')],
    ids=["upgrade", "reload"],
)
def test_a_server_that_cannot_hand_over_is_told_apart(rig, command, complaint):
    """This plays the first release, whose status has no `upgrades`."""

    def answer(listener):
        with listener.accept()[0] as connection:
            connection.recv(1024)
            connection.sendall(json.dumps({"name": "disk", "state": "serving", "worker_pid": 1}).encode() + b"\n")

    rig.serve("--size", "1M", name="disk")
    path = rig.run_dir / "disk.control"
    path.unlink()
    with socket.create_server(os.fspath(path), family=socket.AF_UNIX) as listener:
        threading.Thread(target=answer, args=[listener], daemon=True).start()
        rig.image("weir.conf", b"[disk disk]\nsize = 1M\n")
        assert complaint in weir(*command.split(), status=1, cwd=rig.folder).stderr
