"""The keeper and its workers: kills, planned restarts, the fence, and workers that keep failing."""

import fcntl
import json
import os
import random
import resource
import signal
import socket
import struct
import threading
import time

import nbd
import pytest

from harness import KIB, MIB, TIMEOUT_SECONDS, WEIR, run, wait_until, weir
from workers import kill, starve_workers, without_worker, worker_of

DATA = random.Random(4).randbytes(MIB)
PLACE = 8 * MIB
BLOCK = 4 * KIB


def await_state(server, state):
    wait_until(lambda: server.status()["state"] == state, f"the state {state}")


def holding_data(rig, *options):
    """A server whose store does not yet have the DATA that was written at PLACE."""
    image = rig.image("disk.img", 16 * MIB)
    server = rig.serve(image, "--memory", "32M", "--delay", "1h", *options)
    server.connect().pwrite(DATA, PLACE)
    return server, image


def has_data(image):
    return image.read_bytes()[PLACE : PLACE + MIB] == DATA


def block(number, generation):
    return struct.pack(">QQ", number, generation) * (BLOCK // 16) if generation else bytes(BLOCK)


class Writer(threading.Thread):
    """Writes, zeroes and checks its own blocks, which say where and when they were written, across lost connections."""

    def __init__(self, server, numbers):
        super().__init__(daemon=True)
        self.server, self.numbers, self.random = server, numbers, random.Random(numbers[0])
        self.expected = dict.fromkeys(numbers, 0)
        self.in_doubt = {}
        self.steps, self.ending, self.error = 0, False, None

    def step(self, disk):
        first = self.random.choice(self.numbers[:-16])
        run_of_blocks = range(first, first + self.random.randint(1, 16))
        dice = self.random.random()
        if dice < 0.35:
            self.check(disk.pread(len(run_of_blocks) * BLOCK, first * BLOCK), run_of_blocks)
        elif dice < 0.36:
            disk.flush()
        else:
            self.in_doubt = dict.fromkeys(run_of_blocks, 0 if dice < 0.42 else self.steps + 1)
            self.settle(disk)
        self.steps += 1

    def settle(self, disk):
        """Sends the change that is in doubt, as a client does after it reconnects."""
        if self.in_doubt:
            offset = min(self.in_doubt) * BLOCK
            if any(self.in_doubt.values()):
                disk.pwrite(b"".join(block(*each) for each in self.in_doubt.items()), offset)
            else:
                disk.zero(len(self.in_doubt) * BLOCK, offset)
        self.expected |= self.in_doubt
        self.in_doubt = {}

    def check(self, content, numbers):
        for at, number in enumerate(numbers):
            found = bytes(content[at * BLOCK : (at + 1) * BLOCK])
            if found != block(number, self.expected[number]):
                raise AssertionError(f"block {number} starts {found[:16].hex()}, not at {self.expected[number]}")

    def run(self):
        try:
            while not self.ending or self.in_doubt:
                disk = None
                try:
                    disk = self.server.connect()
                    self.settle(disk)
                    while not self.ending:
                        self.step(disk)
                except nbd.Error as error:
                    # Only the loss of the connection is in order: never an error reply, nor a refused connect.
                    if (disk and disk.aio_is_ready()) or error.errno in ("ECONNREFUSED", "ENOENT"):
                        raise
        except Exception as error:
            self.error = error


@pytest.mark.parametrize("kind", ["memory", "safe", "through", "spill"])
def test_a_kill_loop_under_load_loses_nothing(rig, kind):
    size, image = 8 * MIB, rig.image("disk.img", 8 * MIB)
    options = {
        "memory": ["--size", size],
        "spill": ["--size", size, "--memory", "1M", "--spill", rig.folder],
    }.get(kind, [image, "--memory", "1M", "--delay", "20ms", "--durability", kind])
    server = rig.serve(*options)
    half = size // BLOCK // 2
    writers = [Writer(server, range(start, start + half)) for start in (0, half)]
    for writer in writers:
        writer.start()
        rig.callback(setattr, writer, "ending", True)

    for turn in range(16):
        goals = {writer: writer.steps + 40 for writer in writers}
        wait_until(lambda: all(writer.error or writer.steps > goal for writer, goal in goals.items()), "progress")
        if turn % 4 == 3:
            weir("restart", server.name)
        else:
            kill(worker_of(server))
    for writer in writers:
        writer.ending = True
        writer.join(TIMEOUT_SECONDS)
        assert not writer.is_alive() and writer.error is None

    worker_of(server)
    assert server.status()["restarts"] == 16
    contents = [server.connect().pread(size, 0)]
    weir("stop", server.name)
    if image in options:
        contents.append(image.read_bytes())
    for content in contents:
        for writer in writers:
            writer.check(content[writer.numbers[0] * BLOCK :], writer.numbers)
    assert server.wait() == 0 and os.listdir(rig.run_dir) == []


def test_restart_returns_with_a_new_worker_and_writes_nothing(rig):
    server, image = holding_data(rig)
    before, descriptors = server.status(), os.listdir(f"/proc/{server.pid}/fd")
    done = weir("restart", server.name)
    assert done.stdout + done.stderr == ""
    after = server.status()
    assert after["worker_pid"] != before["worker_pid"] and after["keeper_pid"] == server.pid
    assert server.connect().pread(MIB, PLACE) == DATA
    assert server.output.count("\n") == 1 and "warning" not in server.log
    wait_until(lambda: len(os.listdir(f"/proc/{server.pid}/fd")) == len(descriptors), "the keeper to close its copies")
    server.stop()
    assert has_data(image)


def test_clients_wait_for_the_next_worker(rig):
    server, image = holding_data(rig)
    with without_worker(server):
        status = rig.spawn(WEIR, "status", server.name, "--format", "json")
        sync = rig.spawn(WEIR, "sync", server.name)
        copy = rig.spawn("nbdcopy", server.uri, rig.folder / "copy")
        time.sleep(0.2)
        assert status.is_running() and sync.is_running() and copy.is_running()
    assert (status.wait(), sync.wait(), copy.wait()) == (0, 0, 0)
    assert json.loads(status.output)["restarts"] == 1
    assert has_data(image) and has_data(rig.folder / "copy")
    assert "the worker died (Killed)" in server.log


@pytest.mark.parametrize("how", ["command", "signal"])
def test_a_stop_carries_on_in_the_next_worker(rig, how):
    server, image = holding_data(rig, "--store-timeout", "1h")
    resource.prlimit(worker_of(server), resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    stop = rig.spawn(WEIR, "stop", server.name) if how == "command" else server.process.terminate()
    await_state(server, "stopping")
    kill(worker_of(server))
    assert server.wait() == 0 and has_data(image)
    assert how == "signal" or (stop.wait(), stop.log) == (0, "")


def test_a_signal_between_workers_stops_the_next(rig):
    server, image = holding_data(rig)
    with without_worker(server):
        server.process.terminate()
    assert server.wait() == 0 and has_data(image)


def test_a_worker_that_loses_its_keeper_drains_and_stops(rig):
    server, image = holding_data(rig)
    server.process.kill()
    wait_until(lambda: os.listdir(rig.run_dir) == [], "the worker to clear up")
    assert has_data(image) and "lost its keeper" in server.log


def test_a_successor_serves_from_memory_until_the_old_io_has_ended(rig):
    server, image = holding_data(rig)
    with image.open("rb") as old_io:
        with without_worker(server):
            fcntl.flock(old_io, fcntl.LOCK_EX)
        disk = server.connect()
        assert disk.pread(MIB, PLACE) == DATA
        disk.pwrite(b"x" * BLOCK, 0)
        sync = rig.spawn(WEIR, "sync", server.name)
        time.sleep(0.2)
        await_state(server, "waiting")
        assert sync.is_running() and not any(image.read_bytes())
    assert sync.wait() == 0 and has_data(image)
    assert server.status()["state"] == "serving"


def test_read_only_servers_do_not_fence_each_other(rig):
    image = rig.image("disk.img", DATA)
    servers = [rig.serve(image, "--read-only") for _ in range(2)]
    for server in servers:
        kill(worker_of(server))
        assert server.connect().pread(MIB, 0) == DATA


def test_a_first_start_is_refused_while_old_io_holds_the_store(rig):
    image = rig.image("disk.img", MIB)
    with image.open("rb") as old_io:
        fcntl.flock(old_io, fcntl.LOCK_EX)
        line = weir("serve", image, status=1).stderr
    assert str(image) in line and "earlier server" in line and line.count("\n") == 1
    assert os.listdir(rig.run_dir) == []


@pytest.mark.root
def test_a_dead_worker_that_is_stuck_in_the_store_is_replaced(rig, mount_ext4):
    place = mount_ext4(32 * MIB)
    rig.callback(wait_until, lambda: run("umount", place, status=None).returncode == 0, "the mount to be free")
    image = rig.image("frozen/disk.img", MIB)
    server = rig.serve(image, "--store-timeout", "1h", "--delay", "10ms")
    run("fsfreeze", "--freeze", place)
    rig.callback(run, "fsfreeze", "--unfreeze", place, status=None)
    server.connect().pwrite(bytes(reversed(DATA)), 0)
    wait_until(lambda: server.status()["in_flight_bytes"] > 0, "a write to hang")
    os.kill(worker_of(server), signal.SIGKILL)

    wait_until(lambda: server.status()["restarts"] and server.status()["state"] == "waiting", "a successor")
    disk = server.connect()
    assert disk.pread(MIB, 0) == bytes(reversed(DATA))
    disk.pwrite(DATA, 0)
    run("fsfreeze", "--unfreeze", place)
    server.stop()
    assert image.read_bytes() == DATA


@pytest.mark.unsanitized
@pytest.mark.parametrize("ending", ["mended", "forced"])
def test_workers_that_keep_failing(rig, ending):
    server, image = holding_data(rig)
    with without_worker(server):
        starve_workers(server)
    line = weir("stop", server.name, status=1).stderr
    assert "has no worker" in line and f"weir stop --force {server.name}" in line
    status = server.status()
    assert status["state"] == "restarting" and 4 < status["restarts"] < 30
    assert "restarting" in weir("list").stdout and "restarting" in weir("status", server.name).stdout

    if ending == "mended":
        starve_workers(server, False)
        weir("restart", server.name)
        weir("stop", server.name)
    else:
        assert "discarded" in weir("stop", "--force", server.name).stderr
    assert server.wait() == 0 and has_data(image) == (ending == "mended")
    assert os.listdir(rig.run_dir) == []


@pytest.mark.unsanitized
def test_a_stop_that_the_keeper_refused_is_not_carried_on(rig):
    server, _ = holding_data(rig, "--store-timeout", "1h")
    worker = worker_of(server)
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    stop = rig.spawn(WEIR, "stop", server.name)
    await_state(server, "stopping")
    starve_workers(server)
    kill(worker)
    assert stop.wait() == 1 and "has no worker" in stop.log

    starve_workers(server, False)
    weir("restart", server.name)
    assert server.status()["state"] == "serving" and server.connect().pread(MIB, PLACE) == DATA


@pytest.mark.unsanitized
def test_the_keeper_drops_a_forced_stop_whose_client_has_given_up(rig):
    server, _ = holding_data(rig)
    with socket.socket(socket.AF_UNIX) as client:
        with without_worker(server):
            starve_workers(server)
            client.connect(str(rig.run_dir / f"{server.name}.control"))
            client.sendall(b'{"command":"stop","force":true}\n')
            client.shutdown(socket.SHUT_RD)
        await_state(server, "restarting")
    starve_workers(server, False)
    weir("restart", server.name)
    assert server.connect().pread(MIB, PLACE) == DATA


@pytest.mark.root
@pytest.mark.parametrize("victim", ["worker_pid", "keeper_pid"])
def test_a_mounted_disk_in_the_background_stops_cleanly_despite_a_kill(rig, victim):
    if not (os.path.exists("/dev/fuse") and os.path.exists("/dev/loop-control")):
        pytest.skip("needs FUSE and loop devices")
    place, image = rig.folder / "place", rig.folder / "new.img"
    place.mkdir()
    rig.callback(weir, "stop", "--force", "data", status=None)
    weir("mount", "--name", "data", "--size", "32M", "--memory", "8M", image.name, place.name, cwd=rig.folder)
    status = json.loads(weir("status", "data", "--format", "json").stdout)
    assert {os.readlink(f"/proc/{status[key]}/cwd") for key in ("worker_pid", "keeper_pid")} == {"/"}
    (place / "file").write_bytes(DATA)

    kill(status[victim])
    if victim == "worker_pid":
        weir("stop", "data")
    wait_until(lambda: not (rig.run_dir / "data.lock").exists(), "the server to end")
    assert not os.path.ismount(place)
    assert set(os.listdir(rig.run_dir)) <= {"data.log"}
    run("e2fsck", "-fn", image)
    run("debugfs", "-R", f"dump file {rig.folder}/copy", image)
    assert (rig.folder / "copy").read_bytes() == DATA
