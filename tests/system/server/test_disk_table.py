"""The keeper's table of disks: a disk that is stopped among several leaves nothing in the keeper or the worker."""

import collections
import os
import re
import signal
import socket
from pathlib import Path

import pytest

import libweir
from harness import KIB, MIB, WEIR, wait_until, weir
from vhost_client import FrontEnd
from workers import kill, starve_workers

DATA = bytes(range(256)) * 4 * KIB
# It has a store so that every keeper starts threads. ThreadSanitizer then adds one of its own to all of them alike.
KEPT = "[weir]\nmemory = 64M\nsocket = all.nbd\n[disk kept]\nstore = kept.img\nsize = 8M\n"
KINDS = {
    "memory": "size = 8M\n",
    "stored": "store = gone.img\n",
    "deferred": "store = gone.img\ndurability = deferred\n",
    "spilling": "size = 128M\nspill = .\n",
}


def serve(rig, text):
    return rig.serve("--config", rig.image("weir.conf", text.encode()))


def without_numbers(name):
    return re.sub(r"\d+", "", name)


def inventory(pid):
    """What the process holds, in terms that are the same for two servers with the same disks."""
    process = Path(f"/proc/{pid}")
    try:
        found = [("descriptor", without_numbers(os.readlink(fd))) for fd in (process / "fd").iterdir()]
        threads = [(task / "comm").read_text() for task in (process / "task").iterdir()]
        # The kernel starts and ends io_uring's own threads as it sees fit.
        found += [("thread", without_numbers(name)) for name in threads if not name.startswith("iou-")]
    except (FileNotFoundError, ProcessLookupError):  # one was closed meanwhile
        return inventory(pid)
    # Private mappings are left out, since malloc and the threads library keep freed memory for later use.
    mappings = [line.split(maxsplit=5) for line in (process / "maps").read_text().splitlines()]
    found += [("mapping", without_numbers(fields[-1])) for fields in mappings if fields[1].endswith("s")]
    return collections.Counter(found)


def inventories(server):
    """The keeper's and the worker's, once they have let go of the connection that asked for their ids."""
    status, previous = server.status("kept"), []

    def steady():
        previous.append({role: inventory(status[f"{role}_pid"]) for role in ("keeper", "worker")})
        return previous[-3:] == [previous[-1]] * 3 and previous[-1]

    return wait_until(steady)


@pytest.fixture
def alone(rig):
    """The inventories and the run folder of a server that never had any disk but `kept`."""
    server = serve(rig, KEPT)
    found = inventories(server), sorted(os.listdir(rig.run_dir))
    server.stop()
    return found


def assert_only_kept_is_left(rig, server, alone):
    expected, files = alone
    for role, found in inventories(server).items():
        assert (role, found - expected[role], expected[role] - found) == (role, {}, {})
    assert sorted(os.listdir(rig.run_dir)) == files
    assert not (rig.folder / "gone.vhost").exists()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("force", [[], ["--force"]], ids=["drained", "forced"])
def test_a_stopped_disk_leaves_nothing_though_its_clients_stay(rig, alone, kind, force):
    rig.image("gone.img", 8 * MIB)
    server = serve(rig, f"{KEPT}[disk gone]\nvhost-user = gone.vhost\n{KINDS[kind]}")
    handle = server.connect("gone")
    handle.pwrite(DATA, 0)
    for name in ("gone.control", "gone.direct"):
        rig.enter_context(socket.socket(socket.AF_UNIX)).connect(str(rig.run_dir / name))
    with FrontEnd(rig.folder / "gone.vhost") as guest:
        assert guest.queues[0].read(0, 4 * KIB) == DATA[: 4 * KIB]
        assert all(found - alone[0][role] for role, found in inventories(server).items())
        weir("stop", "gone", *force)
        assert_only_kept_is_left(rig, server, alone)
    assert server.status("kept")["restarts"] == 0


@pytest.mark.unsanitized
def test_a_mapped_client_keeps_nothing_of_a_stopped_disk_in_the_server(rig, alone):
    server = serve(rig, f"{KEPT}[disk gone]\nsize = 8M\n")
    with libweir.connect("gone") as mapped:
        mapped.pwrite(DATA, 0)
        assert mapped.pread(len(DATA), 0) == DATA
        weir("stop", "gone")
        assert_only_kept_is_left(rig, server, alone)


def test_a_later_worker_removes_a_disk_as_the_first_does(rig, alone):
    image = rig.image("gone.img", 8 * MIB)
    server = serve(rig, f"{KEPT}[disk gone]\nstore = gone.img\ndelay = 1h\n")
    server.connect("gone").pwrite(DATA, 0)
    weir("restart", "kept")
    weir("stop", "gone")
    assert image.read_bytes()[: len(DATA)] == DATA
    assert_only_kept_is_left(rig, server, alone)


def test_the_keeper_removes_a_disk_by_itself_when_there_is_no_worker(rig, alone):
    server = serve(rig, f"{KEPT}[disk gone]\nsize = 8M\nvhost-user = gone.vhost\n")
    server.connect("kept").pwrite(DATA, 0)
    status = server.status("kept")
    os.kill(status["worker_pid"], signal.SIGSTOP)
    starve_workers(server)
    kill(status["worker_pid"])
    wait_until(lambda: server.status("gone").get("trouble"))
    weir("stop", "--force", "gone")
    starve_workers(server, False)
    weir("restart", "kept")
    assert_only_kept_is_left(rig, server, alone)
    assert server.connect("kept").pread(len(DATA), 0) == DATA


def test_a_removal_outlives_the_worker_that_began_it(rig, alone):
    server = serve(rig, f"{KEPT}[disk gone]\nsize = 8M\n")
    status = server.status("kept")
    os.kill(status["keeper_pid"], signal.SIGSTOP)
    rig.callback(server.process.send_signal, signal.SIGCONT)
    stop = rig.spawn(WEIR, "stop", "gone")
    wait_until(lambda: not (rig.run_dir / "gone.control").exists())
    os.kill(status["worker_pid"], signal.SIGKILL)
    os.kill(status["keeper_pid"], signal.SIGCONT)
    assert stop.wait() == 0
    wait_until(lambda: server.status("kept").get("worker_pid") not in (None, status["worker_pid"]))
    assert_only_kept_is_left(rig, server, alone)


def test_each_disk_keeps_its_own_data_as_those_around_it_go(rig):
    names = [f"d{number}" for number in range(6)]
    server = serve(rig, "[weir]\nmemory = 64M\n" + "".join(f"[disk {name}]\nsize = 1M\n" for name in names))
    for name in names:
        server.connect(name).pwrite(name.encode() * 256, 0)
    for turn, gone in enumerate(["d0", "d3", "d5", "d1", "d4"]):
        weir("stop", gone)
        names.remove(gone)
        if turn % 2:
            weir("restart", names[-1])
        for name in names:
            assert server.status(name)["name"] == name
            assert server.connect(name).pread(512, 0) == name.encode() * 256


def test_status_shows_the_stack_of_each_store(rig):
    server = rig.serve(rig.image("a.img", 8 * MIB))
    for _ in ("the first worker", "a later one"):
        (store,) = server.status()["stores"]
        stack = store["stack"]
        assert (stack["name"], stack["size_bytes"], stack["pressure"]) == (store["name"], 8 * MIB, "none")
        assert (stack["kind"], stack["undrained_bytes"], stack["below"]) == ("file", 0, [])
        weir("restart", server.status()["name"])
