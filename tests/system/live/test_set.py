"""`weir set`: the budget and the pace of a running disk."""

import fcntl
import json
import os
import random
import re
import signal
import socket
import struct
import sys
from pathlib import Path

import nbd
import pytest

import libweir
from devices import mount, what_is_missing
from harness import MIB, WEIR, run, wait_until, weir
from workers import kill, without_worker, worker_of

DATA = random.Random(1).randbytes(24 * MIB)
LIVE = "memory_bytes", "delay_seconds", "max_rate_bytes_per_second", "store_timeout_seconds"


def live_settings(server, name=None):
    status = server.status(name)
    return [status[key] for key in LIVE]


def test_a_larger_budget_is_used_at_once_even_by_a_mapped_client(rig):
    server = rig.serve("--size", "64M", "--memory", "4M")
    disk = server.connect()
    with libweir.connect(server.name) as mapped:
        with pytest.raises(nbd.Error, match="No space"):
            disk.pwrite(DATA, 0)
        assert server.status()["fill_ratio"] > 0.9
        weir("set", server.name, "--memory", "32M")
        disk.pwrite(DATA, 0)
        assert mapped.pread(len(DATA), 0) == DATA and mapped.stats().mapped_read_bytes == len(DATA)
    assert server.status()["fill_ratio"] == 0.75


@pytest.mark.parametrize("options", [[], ["--wired"], ["--durability", "deferred"]], ids=["plain", "wired", "deferred"])
def test_a_smaller_budget_writes_and_gives_the_ram_back(rig, options):
    image = rig.image("disk.img", 64 * MIB)
    server = rig.serve(image, "--memory", "4M", "--delay", "1h", *options)
    weir("set", server.name, "--memory", "64M")
    disk = server.connect()
    disk.pwrite(DATA, 0)
    assert server.memfd_bytes() >= len(DATA)
    weir("set", server.name, "--memory", "4M")
    wait_until(lambda: server.memfd_bytes() < 7 * MIB, "the RAM to come back")
    assert disk.pread(len(DATA), 0) == DATA
    server.stop()
    assert image.read_bytes()[: len(DATA)] == DATA


def test_a_shorter_delay_applies_to_what_is_already_dirty(rig):
    image = rig.image("disk.img", 64 * MIB)
    server = rig.serve(image, "--delay", "1h")
    server.connect().pwrite(b"early", 0)
    weir("set", server.name, "--delay", "10ms")
    wait_until(lambda: image.read_bytes()[:5] == b"early", "the write-back")


def test_a_cap_can_be_lifted(rig):
    server = rig.serve(rig.image("disk.img", 64 * MIB), "--delay", "10ms", "--max-rate", "4K", "--memory", "256M")
    server.connect().pwrite(DATA, 0)
    weir("set", server.name, "--max-rate", "off")
    wait_until(lambda: server.status()["stores"][0]["written_bytes"] == len(DATA), "the write-back")


def test_a_shorter_timeout_ends_the_wait_for_a_dead_store(rig):
    store = rig.model_disk(rig.image("disk.img", 8 * MIB))
    server = rig.serve(store.uri, "--store-timeout", "1h")
    store.set_fault("failing")
    server.connect().pwrite(DATA[:4096], 0)
    syncing = rig.spawn(WEIR, "sync", server.name)
    wait_until(lambda: server.status()["state"] == "failing")
    weir("set", server.name, "--store-timeout", "50ms")
    assert syncing.wait() == 1
    store.set_fault(None)


def test_changes_outlive_a_worker_and_are_logged_once(rig):
    server = rig.serve(rig.image("disk.img", 64 * MIB), "--memory", "8M")
    for _ in range(2):
        weir("set", server.name, "--memory", "16M", "--delay", "2s", "--max-rate", "5M", "--store-timeout", "1m")
    kill(worker_of(server))
    assert live_settings(server) == [16 * MIB, 2, 5 * MIB, 60]
    lines = re.findall(rf"^weir: \d+-\d+-\d+T[\d:.]+Z {server.name}: (\S+) changed (.*), on command$", server.log, re.M)
    assert [option for option, _ in lines] == ["memory", "delay", "max-rate", "store-timeout"]
    assert lines[0][1] == "from 8 MiB to 16 MiB"


def test_a_change_that_is_asked_for_between_two_workers_is_made(rig):
    server = rig.serve("--size", "64M", "--memory", "8M")
    with without_worker(server):
        commands = [rig.spawn(WEIR, "set", server.name, *words) for words in (["--memory", "9M"], ["--delay", "1s"])]
    assert [command.wait() for command in commands] == [0, 0]
    assert live_settings(server)[:2] == [9 * MIB, 1]


@pytest.mark.parametrize(
    "options, status, complaint",
    [
        (["--memory", "16M"], 1, "its 24 MiB of data would not fit in 16 MiB"),
        (["--max-rate", "1M"], 1, "--max-rate needs a store or --spill"),
        (["--memory", "lots"], 2, "--memory"),
        (["--wired"], 2, "--wired"),
    ],
)
def test_a_refused_change_changes_nothing(rig, options, status, complaint):
    server = rig.serve("--size", "64M", "--memory", "32M")
    disk = server.connect()
    disk.pwrite(DATA, 0)
    before = live_settings(server)
    assert complaint in weir("set", server.name, "--delay", "1s", *options, status=status).stderr
    assert live_settings(server) == before
    disk.pwrite(DATA[: 8 * MIB], len(DATA))
    weir("restart", server.name)
    assert live_settings(server) == before and "changed" not in server.log


def test_an_overlay_keeps_room_for_its_changes(rig):
    server = rig.serve(rig.image("base.img", 64 * MIB), "--overlay", "--memory", "40M")
    server.connect().pwrite(DATA, 0)
    assert "24 MiB of changes would not fit" in weir("set", server.name, "--memory", "24M", status=1).stderr
    weir("set", server.name, "--memory", "36M")
    assert server.connect().pread(len(DATA), 0) == DATA


def test_memory_disks_must_fit_together(rig):
    config = "[weir]\nmemory = 64M\n[disk one]\nsize = 32M\n[disk two]\nsize = 32M\n"
    server = rig.serve("--config", rig.image("weir.conf", config.encode()))
    for name in "one", "two":
        server.connect(name).pwrite(DATA, 0)
    assert "memory disks hold 48 MiB" in weir("set", "one", "--memory", "40M", status=1).stderr
    weir("set", "two", "--memory", "48M")
    with pytest.raises(nbd.Error, match="No space"):
        server.connect("one").pwrite(DATA[: 4 * MIB], len(DATA))


@pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
def test_a_mounted_memory_disk_keeps_room_for_all_of_itself(rig):
    disk = mount(rig, "--size", "32M")
    assert "does not fit its budget" in weir("set", disk.directory, "--memory", "16M", status=1).stderr


@pytest.mark.root
@pytest.mark.unsanitized
def test_the_promise_to_other_servers_follows_the_budget(rig, small_cgroup):
    def room_for_another():
        refusal = rig.spawn(*small_cgroup, WEIR, "serve", "--size", "1G", "--memory", "120M")
        assert refusal.wait() == 1
        return int(re.search(r"give at most (\d+)M", refusal.log)[1])

    server = rig.serve("--size", "1G", "--memory", "16M", wrapper=small_cgroup)
    before = room_for_another()
    assert "do not fit in" in weir("set", server.name, "--memory", "127M", status=1).stderr
    assert room_for_another() == before
    weir("set", server.name, "--memory", "48M")
    kill(worker_of(server))
    assert before - 34 <= room_for_another() <= before - 32
    weir("set", server.name, "--memory", "16M")
    assert room_for_another() == before


@pytest.mark.parametrize("options", [{"wired": "true"}, {"delay": 5}, {"store": "x"}, {"memory": ""}])
def test_the_server_checks_a_request_itself(rig, options):
    server = rig.serve("--size", "8M")
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(os.fspath(rig.run_dir / f"{server.name}.control"))
        control.sendall(json.dumps({"command": "set", "options": options}).encode() + b"\n")
        assert "cannot change" in json.loads(control.makefile().readline())["error"]


@pytest.mark.unsanitized
def test_the_room_for_a_larger_budget_keeps_out_no_client_with_little_address_space(rig):
    server = rig.serve("--size", "8M")
    server.connect().pwrite(b"seen", 0)
    program = "import libweir, sys; d = libweir.connect(sys.argv[1]); print(d.pread(4, 0), d.stats().mapped_read_bytes)"
    limited = "prlimit", f"--as={512 * MIB}", sys.executable, "-c", program
    assert run(*limited, server.name, cwd=Path(libweir.__file__).parent).stdout == "b'seen' 4\n"


def test_what_is_written_while_a_budget_shrinks_is_kept(rig):
    server = rig.serve("--size", "64M")
    disk = server.connect()
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(os.fspath(rig.run_dir / f"{server.name}.control"))
        os.kill(server.pid, signal.SIGSTOP)
        control.sendall(b'{"command":"set","options":{"memory":"4M"}}\n')
        assert server.status()["memory_bytes"] == server.status()["memory_bytes"] == 64 * MIB
        disk.pwrite(DATA, 0)
        os.kill(server.pid, signal.SIGCONT)
        assert "error" not in json.loads(control.makefile().readline())
    kill(worker_of(server))
    assert server.connect().pread(len(DATA), 0) == DATA
    with pytest.raises(nbd.Error, match="No space"):
        server.connect().pwrite(DATA, len(DATA))


def test_a_new_budget_is_planned_without_a_look_at_the_store(rig):
    """A store may hang, and its path may lead nowhere by now."""
    image = rig.image("disk.img", 8 * MIB)
    server = rig.serve(image, "--memory", "16M")
    image.rename(rig.folder / "moved.img")
    weir("set", server.name, "--memory", "256M")
    folder = os.open(rig.run_dir, os.O_RDONLY)
    lock = fcntl.fcntl(folder, fcntl.F_OFD_GETLK, struct.pack("hhqqq", fcntl.F_WRLCK, 0, 0, 0, 0))
    os.close(folder)
    promised_bytes = struct.unpack("hhqqq", lock)[3] * 1024
    assert 8 * MIB < promised_bytes < 128 * MIB


def test_a_read_cache_follows_the_store_timeout(rig):
    ssd = rig.model_disk(rig.image("ssd", 16 * MIB))
    server = rig.serve(rig.image("disk.img", DATA[: 4 * MIB]), "--memory", "1M", "--read-cache", ssd.uri)
    weir("set", server.name, "--store-timeout", "600ms")
    disk = server.connect()
    assert disk.pread(4 * MIB, 0) == DATA[: 4 * MIB]
    ssd.set_fault("hung")
    assert disk.pread(4 * MIB, 0) == DATA[: 4 * MIB] and server.status()["stores"][0]["health"] == "ok"
    ssd.set_fault(None)
