"""Stopping and syncing, with stores that work and stores that do not, and the control socket."""

import contextlib
import json
import os
import pty
import random
import resource
import select
import signal
import socket
import subprocess
import threading

import nbd
import pytest

from harness import MIB, TIMEOUT_SECONDS, WEIR, connect, run, wait_until, weir

DATA = random.Random(1).randbytes(MIB)
PLACE = 8 * MIB


def limit_file_size(pid, limit):
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))


class Stuck:
    """A disk that holds DATA at PLACE, where its store fails every write until `mend`."""

    def __init__(self, rig, timeout):
        self.image = rig.image("disk.img", 16 * MIB)
        self.server = rig.serve(self.image, "--memory", "32M", "--store-timeout", timeout, name="stuck")
        rig.callback(self.server.kill)
        self.worker = self.server.status()["worker_pid"]
        limit_file_size(self.worker, MIB)
        self.disk = self.server.connect()
        self.disk.pwrite(DATA, PLACE)

    def mend(self):
        limit_file_size(self.worker, resource.RLIM_INFINITY)

    def await_state(self, state):
        wait_until(lambda: self.server.status()["state"] == state, f"the state {state}")

    def is_written(self):
        return self.image.read_bytes()[PLACE : PLACE + MIB] == DATA


@pytest.mark.parametrize("how", ["stop", signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU])
def test_a_stop_writes_everything(rig, how):
    image = rig.image("disk.img", MIB)
    server = rig.serve(image, "--delay", "1h", preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    disk = server.connect()
    disk.pwrite(DATA, 0)
    for ignored in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM):
        server.process.send_signal(ignored)
    if how == "stop":
        done = weir("stop", server.name)
        assert done.stdout + done.stderr == ""
    else:
        server.stop(how)
    assert os.listdir(rig.run_dir) == []
    assert image.read_bytes() == DATA
    assert rig.serve(image, name=server.name).connect().pread(MIB, 0) == DATA
    assert server.wait() == 0


def test_a_stop_under_load_keeps_every_acknowledged_write(rig):
    image = rig.image("disk.img", 4 * MIB)
    server = rig.serve(image, "--memory", "1M")
    disk, acknowledged = server.connect(), [0]

    def write():
        with contextlib.suppress(nbd.Error):
            while True:
                count = acknowledged[0] + 1
                disk.pwrite(count.to_bytes(8, "big") * 512, count % 1024 * 4096)
                acknowledged[0] = count

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    wait_until(lambda: acknowledged[0] > 1024)
    weir("sync", server.name)
    weir("stop", server.name)
    writer.join()
    content = image.read_bytes()
    for count in range(acknowledged[0] - 1022, acknowledged[0] + 1):
        assert content[count % 1024 * 4096 :][:4096] == count.to_bytes(8, "big") * 512


def test_a_stop_that_fails_keeps_the_data_and_keeps_serving(rig):
    stuck = Stuck(rig, "200ms")
    for command in "sync", "stop":
        line = weir(command, "stuck", status=1).stderr
        assert "1 MiB" in line and str(stuck.image) in line and "too large" in line
    assert "weir stop --force stuck" in line

    status = stuck.server.status()
    assert not status["stop_pending"]
    assert (status["state"], status["dirty_bytes"], status["stores"][0]["health"]) == ("failing", MIB, "failing")
    assert "too large" in weir("status").stdout
    stuck.disk.pwrite(b"more", 0)
    assert stuck.disk.pread(MIB, PLACE) == DATA

    stuck.mend()
    stuck.await_state("serving")
    weir("stop", "stuck")
    assert stuck.is_written() and stuck.image.read_bytes()[:4] == b"more"


@pytest.mark.root
def test_a_full_file_system(rig):
    place = rig.folder / "small"
    place.mkdir()
    if run("mount", "-t", "tmpfs", "-o", "size=1536k", "tmpfs", place, status=None).returncode:
        pytest.skip("cannot mount a tmpfs")
    rig.callback(run, "umount", place)
    image, ballast = rig.image("small/disk.img", MIB), rig.image("small/ballast", DATA)
    server = rig.serve(image, "--store-timeout", "200ms")
    server.connect().pwrite(DATA, 0)
    assert "No space left" in weir("stop", server.name, status=1).stderr
    ballast.unlink()
    wait_until(lambda: server.status()["state"] == "serving")
    weir("stop", server.name)
    assert image.read_bytes() == DATA


def test_force_overtakes_a_stop_that_waits(rig):
    stuck = Stuck(rig, "1h")
    patient = rig.spawn(WEIR, "stop", "stuck")
    stuck.await_state("stopping")
    assert "discarded 1 MiB" in weir("stop", "--force", "stuck").stderr
    assert os.listdir(rig.run_dir) == []
    assert patient.wait() == 1 and "by force" in patient.log
    assert stuck.server.wait() == 0 and not stuck.is_written()


@pytest.mark.root
def test_force_works_on_a_store_that_hangs(rig, mount_ext4):
    place = mount_ext4(16 * MIB)
    rig.callback(run, "umount", place)
    server = rig.serve(rig.image("frozen/disk.img", MIB), "--store-timeout", "1h")
    run("fsfreeze", "--freeze", place)
    rig.callback(run, "fsfreeze", "--unfreeze", place)

    server.connect().pwrite(DATA, 0)
    patient = rig.spawn(WEIR, "stop", server.name)
    wait_until(lambda: server.status()["state"] == "stopping")
    wait_until(lambda: server.status()["in_flight_bytes"] > 0, "a write to hang")
    assert "discarded 1 MiB" in weir("stop", "--force", server.name).stderr
    assert patient.wait() == 1
    assert weir("list").stdout == ""


def test_a_stop_goes_on_when_its_command_is_killed(rig):
    stuck = Stuck(rig, "1h")
    impatient = rig.spawn(WEIR, "stop", "stuck")
    stuck.await_state("stopping")
    impatient.kill()
    stuck.mend()
    assert stuck.server.wait() == 0 and stuck.is_written()


@contextlib.contextmanager
def on_terminal(*arguments):
    """Runs weir on a pty. Yields the process, and a function that returns the output up to the next given bytes."""
    master, slave = pty.openpty()
    process = subprocess.Popen([WEIR, *arguments], stdin=slave, stdout=slave, stderr=slave)

    def read_until(wanted):
        seen = b""
        while not seen.endswith(wanted):
            assert select.select([master], [], [], TIMEOUT_SECONDS)[0], seen
            seen += os.read(master, 1)
        return seen

    try:
        yield process, read_until
    finally:
        process.kill()
        process.wait()
        os.close(master)
        os.close(slave)


@pytest.mark.parametrize("command", ["sync", "stop"])
def test_progress_on_a_terminal(rig, command):
    stuck = Stuck(rig, "1h")
    with on_terminal(command, "stuck") as (process, read_until):
        assert b"0% [" in read_until(b"1 MiB left")
        stuck.mend()
        read_until(b"\r\x1b[K")
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert stuck.is_written()


def test_progress_counts_zeroes(rig):
    store = rig.nbdkit("memory", "64M")
    server = rig.serve(store.uri, "--delay", "1h", "--store-timeout", "1h")
    store.freeze()
    rig.callback(store.process.send_signal, signal.SIGCONT)
    server.connect().zero(MIB, 0)
    with on_terminal("sync", server.name) as (process, read_until):
        assert b" 0% [" in read_until(b"1 MiB of zeroes left")
        store.process.send_signal(signal.SIGCONT)
        assert process.wait(TIMEOUT_SECONDS) == 0


def test_progress_on_the_servers_own_terminal(rig):
    image = rig.image("disk.img", 16 * MIB)
    with on_terminal("serve", image, "--store-timeout", "1h") as (process, read_until):
        disk = connect(read_until(b".nbd\r\n").decode().split()[-1])
        worker = json.loads(weir("status", "weir0", "--format", "json").stdout)["worker_pid"]
        limit_file_size(worker, MIB)
        disk.pwrite(DATA, PLACE)
        process.send_signal(signal.SIGINT)
        read_until(b"1 MiB left")
        process.send_signal(signal.SIGINT)
        read_until(b"weir stop --force weir0")
        limit_file_size(worker, resource.RLIM_INFINITY)
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert image.read_bytes()[PLACE : PLACE + MIB] == DATA


def control_client(rig, name, request=b""):
    client = rig.enter_context(socket.socket(socket.AF_UNIX))
    client.connect(str(rig.run_dir / f"{name}.control"))
    client.settimeout(TIMEOUT_SECONDS)
    if request:
        client.sendall(request)
    return client


@pytest.mark.parametrize(
    "request_line", [b"junk\n", b"[]\n", b"{}\n", b'{"command":"dance"}\n', pytest.param(b"x" * 1024, id="long")]
)
def test_a_bad_control_request_gets_an_error(rig, request_line):
    server = rig.serve("--size", "1M")
    assert "error" in json.loads(control_client(rig, server.name, request_line).recv(4096))
    assert server.status()["state"] == "serving"


def test_stuck_control_clients_harm_nobody(rig):
    stuck = Stuck(rig, "1h")
    for request in b'{"command":"sync"}\n', b'{"command":"status"}\n', b'{"comm', b"":
        for _ in range(70):
            with contextlib.suppress(BrokenPipeError):
                control_client(rig, "stuck", request)
    assert stuck.server.status()["dirty_bytes"] == MIB
    weir("stop", "--force", "stuck")
    assert stuck.server.wait() == 0
