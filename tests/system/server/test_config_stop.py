"""`weir stop` on one disk of several."""

import json
import os
import random
import signal

import nbd
import pytest

from harness import KIB, MIB, WEIR, wait_until, weir

DATA = random.Random(1).randbytes(4 * MIB)


def names():
    return [status["name"] for status in json.loads(weir("status", "--format", "json").stdout)]


def serve(rig, first_store="a.img"):
    rig.image("a.img", 16 * MIB)
    rig.image("b.img", 16 * MIB)
    text = f"[weir]\nmemory = 48M\n[disk a]\nstore = {first_store}\ndelay = 1h\nstore-timeout = 2s\n"
    text += "[disk b]\nstore = b.img\ndelay = 1h\n[disk ram]\nsize = 8M\n"
    server = rig.serve("--config", rig.image("weir.conf", text.encode()))
    handles = {name: server.connect(name) for name in ("a", "b", "ram")}
    for handle in handles.values():
        handle.pwrite(DATA, 0)
    return server, handles


def stored(rig, name):
    return (rig.folder / name).read_bytes()[: len(DATA)]


def suspended_store(rig):
    store = rig.nbdkit("memory", "16M")
    server, handles = serve(rig, store.uri)
    store.freeze()
    rig.callback(store.process.send_signal, signal.SIGCONT)
    return store, server, handles


def test_one_disk_stops_and_the_others_notice_nothing(rig):
    server, handles = serve(rig)
    weir("stop", "a")
    assert stored(rig, "a.img") == DATA and names() == ["b", "ram"]
    with pytest.raises(nbd.Error):
        handles["a"].pread(4 * KIB, 0)
    with pytest.raises(nbd.Error):
        server.connect("a")
    assert handles["b"].pread(len(DATA), 0) == handles["ram"].pread(len(DATA), 0) == DATA
    assert server.status("b")["dirty_bytes"] > 0 and server.status("b")["restarts"] == 0

    successor = rig.serve(rig.folder / "a.img", name="a")
    weir("stop", "b")
    assert stored(rig, "b.img") == DATA and server.is_running()
    weir("stop", "ram")
    assert server.wait() == 0
    assert names() == ["a"] and successor.connect().pread(len(DATA), 0) == DATA


@pytest.mark.unsanitized
def test_its_memory_is_freed(rig):
    def shared_bytes():
        with open(f"/proc/{server.status('b')['worker_pid']}/status") as lines:
            return next(int(line.split()[1]) * KIB for line in lines if line.startswith("RssShmem"))

    server, _ = serve(rig)
    before = shared_bytes()
    weir("stop", "ram")
    assert shared_bytes() <= before - len(DATA)


@pytest.mark.parametrize("restarts", [False, True])
def test_all_of_its_share_goes_to_the_others(rig, restarts):
    text = b"[weir]\nmemory = 4M\n[disk a]\nsize = 4M\n[disk b]\nsize = 4M\n"
    server = rig.serve("--config", rig.image("weir.conf", text))
    server.connect("a").pwrite(DATA[:MIB], 0)
    weir("stop", "a")
    if restarts:
        weir("restart", "b")
    disk = server.connect("b")
    disk.pwrite(DATA, 0)
    assert disk.pread(len(DATA), 0) == DATA


def test_it_stays_gone_in_later_workers(rig):
    server, _ = serve(rig)
    weir("stop", "a")
    (rig.folder / "a.img").unlink()
    weir("restart", "b")
    os.kill(server.status("b")["worker_pid"], signal.SIGKILL)
    assert server.connect("ram").pread(len(DATA), 0) == DATA
    assert names() == ["b", "ram"]
    with pytest.raises(nbd.Error):
        server.connect("a")
    server.stop()
    assert stored(rig, "b.img") == DATA and not list(rig.run_dir.iterdir())


def test_stopping_all_at_once_ends_the_server(rig):
    server, _ = serve(rig)
    stops = [rig.spawn(WEIR, "stop", name) for name in ("a", "b", "ram")]
    assert [stop.wait() for stop in stops] == [0, 0, 0] and server.wait() == 0
    assert stored(rig, "a.img") == stored(rig, "b.img") == DATA


def test_a_busy_disk_acknowledges_nothing_that_is_lost_and_reads_nothing_wrong(rig):
    _, handles = serve(rig)
    stop, acknowledged = rig.spawn(WEIR, "stop", "a"), 0
    with pytest.raises(nbd.Error):
        while True:
            assert handles["a"].pread(MIB, MIB) == DATA[MIB : 2 * MIB]
            handles["a"].pwrite((acknowledged + 1).to_bytes(512, "little"), 8 * MIB)
            acknowledged += 1
    assert stop.wait() == 0
    assert int.from_bytes((rig.folder / "a.img").read_bytes()[8 * MIB :][:512], "little") == acknowledged


def test_a_refused_stop_keeps_the_disk_and_force_discards_only_its_data(rig):
    _, server, handles = suspended_store(rig)
    stop = rig.spawn(WEIR, "stop", "a")
    handles["b"].pwrite(DATA, 0)
    assert stop.wait() == 1 and "weir stop --force a" in stop.log
    handles["a"].pwrite(b"x" * 512, 0)

    assert "discarded" in weir("stop", "--force", "a").stderr
    assert names() == ["b", "ram"]
    server.stop()
    assert stored(rig, "b.img") == DATA


def test_forcing_the_stuck_disk_lets_a_stop_of_the_server_finish(rig):
    _, server, _ = suspended_store(rig)
    server.process.terminate()
    wait_until(lambda: server.status("b")["state"] == "stopping")
    weir("stop", "--force", "a")
    if server.is_running():  # on a slow machine, the first stop has been refused by now
        server.process.terminate()
    assert server.wait() == 0 and stored(rig, "b.img") == DATA


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_a_deferred_disk_leaves_a_store_that_can_be_served_again(rig, force):
    image = rig.image("a.img", 16 * MIB)
    text = "[disk a]\nstore = a.img\ndurability = deferred\n[disk ram]\nsize = 1M\n"
    server = rig.serve("--config", rig.image("weir.conf", text.encode()))
    disk = server.connect("a")
    disk.pwrite(DATA[:MIB], 0)
    disk.flush()
    disk.pwrite(DATA[MIB : 2 * MIB], MIB)
    weir("sync", "a")
    assert server.status("a")["journal"]["health"] == "ok" and server.status("a")["behind_seconds"] == 0
    assert 'role="journal"' in weir("status", "a", "--format", "prometheus").stdout
    weir("stop", "a", *force)
    assert rig.serve(image).connect().pread(2 * MIB, 0) == DATA[: 2 * MIB]
