"""`weir stop --force` on a server that does not answer, and commands whose client has gone."""

import contextlib
import json
import os
import random
import signal
import socket
from pathlib import Path

import pytest

from devices import loop_devices, mount, mount_entry, what_is_missing
from harness import MIB, TIMEOUT_SECONDS, wait_until, weir

DATA = random.Random(3).randbytes(MIB)
FORCE = b'{"command":"stop","force":true}\n'

needs_devices = pytest.mark.skipif(what_is_missing() is not None, reason=what_is_missing() or "")


def state_of(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    return "Z"


def suspend(rig, pid):
    watch = os.pidfd_open(pid)
    rig.callback(os.close, watch)

    def resume():
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(watch, signal.SIGCONT)

    rig.callback(resume)
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: state_of(pid) == "T", "the process to be suspended")


def send(rig, name, request):
    client = rig.enter_context(socket.socket(socket.AF_UNIX))
    client.settimeout(TIMEOUT_SECONDS)
    client.connect(str(rig.run_dir / f"{name}.control"))
    client.sendall(request)
    return client


def serve_two(rig, second="size = 4M"):
    server = rig.serve("--config", rig.image("weir.conf", f"[disk a]\nsize = 4M\n[disk b]\n{second}\n".encode()))
    for name in "a", "b":
        server.connect(name).pwrite(DATA, 0)
    return server


@pytest.mark.parametrize(
    "request_line, leave",
    [
        (FORCE, "close"),
        (FORCE, "stop reading"),
        (b'{"command":"stop"}\n', "close"),
        (b'{"command":"restart"}\n', "close"),
    ],
)
def test_a_request_whose_client_has_gone_does_nothing(rig, request_line, leave):
    """A client that only stops reading is like one that goes between the server's check and its reply."""
    server = rig.serve("--size", "4M")
    server.connect().pwrite(DATA, 0)
    worker = server.status()["worker_pid"]
    suspend(rig, worker)
    client = send(rig, server.name, request_line)
    client.close() if leave == "close" else client.shutdown(socket.SHUT_RD)
    os.kill(worker, signal.SIGCONT)

    assert (server.status()["state"], server.status()["worker_pid"]) == ("serving", worker)
    disk = server.connect()
    disk.pwrite(b"more", MIB)
    assert disk.pread(MIB, 0) == DATA


def test_a_client_that_has_only_finished_sending_is_served(rig):
    server = rig.serve("--size", "4M")
    worker = server.status()["worker_pid"]
    suspend(rig, worker)
    client = send(rig, server.name, FORCE)
    client.shutdown(socket.SHUT_WR)
    os.kill(worker, signal.SIGCONT)
    assert json.loads(client.recv(4096)) == {"discarded_bytes": 0} and server.wait() == 0


def test_force_ends_one_disk_of_a_suspended_worker_and_keeps_the_other(rig):
    server = serve_two(rig)
    suspend(rig, server.status("a")["worker_pid"])
    assert "worker is being killed" in weir("stop", "--force", "a").stderr
    assert weir("status", "a", status=1) and server.connect("b").pread(MIB, 0) == DATA


def test_a_force_that_fails_discards_nothing_later(rig):
    """With the keeper lost, killing the worker would lose the other disk."""
    store = rig.nbdkit("memory", "4M")
    server = serve_two(rig, f"store = {store.uri}\nstore-timeout = 100ms\ndelay = 1h")
    store.kill()
    worker = server.status("a")["worker_pid"]
    server.process.kill()
    wait_until(lambda: server.status("a")["stop_obstacle"], "the stop to be refused")

    suspend(rig, worker)
    assert "nothing was discarded" in weir("stop", "--force", "a", status=1).stderr
    os.kill(worker, signal.SIGCONT)
    assert server.connect("a").pread(MIB, 0) == server.connect("b").pread(MIB, 0) == DATA


@needs_devices
@pytest.mark.parametrize("keeper", ["running", "suspended", "killed"])
def test_force_ends_a_mount_whose_worker_is_wedged(rig, keeper):
    """The clean-up of `mount` is a forced stop too, which aborts the FUSE connection."""
    bystander = rig.serve("--size", "1M")
    disk = mount(rig, rig.folder / "new.img", "--size", "32M", "--memory", "16M", "--via", "fuse")
    keeper_pid, worker_pid = disk.pids()
    suspend(rig, worker_pid)
    writer = rig.spawn("dd", "if=/dev/zero", f"of={disk.directory}/file", "bs=1M", "count=1", "conv=fsync")
    wait_until(lambda: state_of(writer.pid) == "D", "the writer to hang")
    if keeper == "suspended":
        suspend(rig, keeper_pid)
    if keeper == "killed":
        os.kill(keeper_pid, signal.SIGKILL)

    weir("stop", "--force", disk.name)
    assert writer.wait() != 0 and mount_entry(disk.directory) is None
    wait_until(lambda: state_of(keeper_pid) == state_of(worker_pid) == "Z", "the server to end")
    wait_until(lambda: not loop_devices(disk.name), "the device to go")
    assert disk.name not in weir("list").stdout and bystander.status()["restarts"] == 0


@needs_devices
def test_force_clears_up_after_a_server_that_cannot_even_die(rig):
    """The freezer of cgroup v1 holds a process as reclaim can: SIGKILL takes effect only afterwards."""
    paths = [line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().split() if ":freezer:" in line]
    if not paths or not os.access(f"/sys/fs/cgroup/freezer{paths[0]}", os.W_OK):
        pytest.skip("needs the freezer of cgroup v1")
    group = Path(f"/sys/fs/cgroup/freezer{paths[0]}", rig.folder.name)
    group.mkdir()
    rig.callback(group.rmdir)
    rig.callback(wait_until, lambda: not (group / "tasks").read_text(), "the server to end")
    disk = mount(rig, "--size", "32M", "--via", "fuse")
    for pid in disk.pids():
        (group / "cgroup.procs").write_text(str(pid))
    rig.callback((group / "freezer.state").write_text, "THAWED")
    (group / "freezer.state").write_text("FROZEN")

    assert "stuck in the kernel" in weir("stop", "--force", disk.name).stderr
    assert mount_entry(disk.directory) is None and not loop_devices(disk.name) and weir("list").stdout == ""
    assert rig.serve("--size", "1M", name=disk.name).status()["state"] == "serving"
