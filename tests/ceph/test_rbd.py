"""RBD stores on a real cluster. What Weir wrote is always compared with `rbd export`."""

import os
import random
import signal
from pathlib import Path

import nbd
import pytest

from ceph_cluster import free_port
from harness import KIB, MIB, WEIR, wait_until, weir

SIZE = 16 * MIB
LOST = "lock was lost"


def scribble(disk, model, seed, count=100):
    """Writes and zeroes of all sizes, aligned only to sectors."""
    chance = random.Random(seed)
    for _ in range(count):
        length = 512 * chance.choice([1, 8, 9, 130, 600, 3000])
        offset = chance.randrange(0, len(model) - length + 1, 512)
        if chance.random() < 0.2:
            disk.zero(length, offset, chance.choice([0, nbd.CMD_FLAG_NO_HOLE]))
            model[offset : offset + length] = bytes(length)
        else:
            model[offset : offset + length] = data = chance.randbytes(length)
            disk.pwrite(data, offset)
    return model


def same(one, other):
    """Keeps pytest from describing how megabytes differ."""
    return one == other


def clients_of(server):
    """The processes in which librbd runs. Threads rename themselves, so they are known by their libraries."""
    found = []
    for pid in server.pids():
        try:
            found += [pid] if "librados" in Path(f"/proc/{pid}/maps").read_text() else []
        except (FileNotFoundError, ProcessLookupError):
            continue
    return found


def refusal(*arguments, **options):
    message = weir("serve", *arguments, status=1, **options).stderr
    assert message.count("\n") == 1, message
    return message


def store_error(server):
    return server.status()["stores"][0]["error"] or ""


def test_writes_outlast_a_paused_osd(rig, ceph):
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}", "--memory", "8M", "--store-timeout", "2s", "--delay", "100ms")
    disk = server.connect()
    model = scribble(disk, bytearray(SIZE), 1, 200)
    assert same(disk.pread(SIZE, 0), model)
    weir("sync", server.name)
    with ceph.paused():
        model[: 256 * KIB] = data = random.Random(2).randbytes(256 * KIB)
        disk.pwrite(data, 0)
        with pytest.raises(nbd.Error):
            disk.flush()
        assert server.status()["state"] == "failing"
        assert same(disk.pread(len(data), 0), data)
    wait_until(lambda: server.status()["state"] == "serving", "the store to recover")
    scribble(disk, model, 3)
    server.stop()
    assert same(ceph.export(image), model)
    assert ceph.locks(image) == []
    assert "weir" not in ceph.tool("rbd", "image-meta", "list", image)


def test_a_trim_frees_objects_and_an_odd_size_is_kept(rig, ceph):
    image = ceph.create(SIZE + 1536)
    server = rig.serve(f"rbd:{image}")
    disk = server.connect()
    disk.pwrite(b"x" * (SIZE + 1536), 0)
    disk.flush()
    disk.trim(SIZE, 0)
    server.stop()
    assert same(ceph.export(image), bytes(SIZE) + b"x" * 1536)
    assert ceph.tool("rbd", "diff", image).count("data") == 1


def test_ctrl_c_reaches_the_whole_group_and_loses_nothing(rig, ceph):
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}", "--delay", "1h")
    model = scribble(server.connect(), bytearray(SIZE), 4, 20)
    os.killpg(server.pid, signal.SIGINT)
    assert server.wait() == 0
    assert server.pids() == []
    assert same(ceph.export(image), model)


def test_the_lock_keeps_others_out(rig, ceph):
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}", name="first")
    locks = ceph.locks(image)
    for options in [], ["--read-only"]:
        assert f'in use by the disk "first" (pid {server.pid} on ' in refusal(f"rbd:{image}", *options)
    with pytest.raises(AssertionError, match="Read-only file system"):
        ceph.tool("rbd", "bench", "--io-type=write", "--io-total=4K", image)
    weir("restart", "first")
    model = scribble(server.connect(), bytearray(SIZE), 5, 10)
    assert ceph.locks(image) == locks
    server.stop()
    assert same(ceph.export(image), model)
    assert same(rig.serve(f"rbd:{image}", "--read-only").connect().pread(SIZE, 0), model)


def test_another_writer_keeps_its_lock_until_the_user_blocklists_it(rig, ceph):
    image = ceph.create(SIZE)
    writer = ceph.spawn(rig, "rbd", "bench", "--io-type=write", "--io-threads=1", "--io-total=1T", image)
    (lock,) = wait_until(lambda: ceph.locks(image), "the writer's lock")
    message = refusal(f"rbd:{image}")
    assert "in use by another Ceph client" in message
    assert writer.is_running() and ceph.locks(image) == [lock]
    writer.kill()
    ceph.tool(*message.split('"')[-2].split())
    wait_until(lambda: not ceph.is_watched(image), "the watch to end")
    rig.serve(f"rbd:{image}").stop()


@pytest.mark.parametrize("blocklists", ["true", "false"])
def test_a_broken_lock_stops_all_writing_for_good(rig, ceph, blocklists):
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}", "--store-timeout", "1s")
    disk = server.connect()
    model = scribble(disk, bytearray(SIZE), 6, 10)
    weir("sync", server.name)
    (lock,) = ceph.locks(image)
    ceph.tool("rbd", "lock", "rm", image, lock["id"], lock["locker"], f"--rbd_blocklist_on_break_lock={blocklists}")
    wait_until(lambda: LOST in store_error(server), "an idle disk to notice")
    assert server.status()["state"] == "failing"

    ceph.tool("ceph", "osd", "blocklist", "rm", lock["address"])
    disk.pwrite(b"late" * KIB, 0)
    with pytest.raises(nbd.Error):
        disk.flush()
    weir("restart", server.name)
    assert LOST in weir("stop", server.name, status=1).stderr
    weir("stop", server.name, "--force")
    assert same(ceph.export(image), model)


def test_a_watch_that_lapses_is_no_lost_lock(rig, ceph):
    """As after a long break in the network, when nobody else wanted the image."""
    ceph.tool("ceph", "tell", "osd.0", "config", "set", "osd_client_watch_timeout", 6)
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}")
    (client,) = clients_of(server)
    os.kill(client, signal.SIGSTOP)
    wait_until(lambda: not ceph.is_watched(image), "the watch to lapse")
    ceph.tool("ceph", "tell", "osd.0", "config", "unset", "osd_client_watch_timeout")
    os.kill(client, signal.SIGCONT)
    disk = server.connect()
    model = scribble(disk, bytearray(SIZE), 14, 10)
    disk.flush()
    wait_until(lambda: ceph.is_watched(image), "the watch to return")
    scribble(disk, model, 15, 10)
    server.stop()
    assert same(ceph.export(image), model)


def test_a_killed_workers_writes_end_before_its_successors_begin(rig, ceph):
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}", "--delay", "10ms")
    locks, model = ceph.locks(image), bytearray(SIZE)
    with ceph.paused():
        server.connect().pwrite(b"o" * MIB, 0)
        wait_until(lambda: server.status()["in_flight_bytes"], "a write to be on its way")
        worker = server.status()["worker_pid"]
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: worker not in server.pids(), "the worker to end")
        model[:MIB] = b"n" * MIB
        server.connect().pwrite(b"n" * MIB, 0)
    scribble(server.connect(), model, 7, 10)
    assert ceph.locks(image) == locks
    server.stop()
    assert same(ceph.export(image), model)


def test_a_killed_client_is_blocklisted_and_no_other(rig, ceph):
    image, other = ceph.create(SIZE), ceph.create(SIZE)
    server, bystander = rig.serve(f"rbd:{image}", "--delay", "10ms"), rig.serve(f"rbd:{other}")
    (lock,), listed, (client,) = ceph.locks(image), ceph.blocklist(), clients_of(server)
    assert client not in (server.pid, server.status()["worker_pid"])
    disk = server.connect()
    with ceph.paused():
        model = scribble(disk, bytearray(SIZE), 8, 20)
        wait_until(lambda: server.status()["in_flight_bytes"], "a write to be on its way")
        os.kill(client, signal.SIGKILL)
    scribble(disk, model, 9, 20)
    server.stop()
    assert same(ceph.export(image), model)
    assert ceph.blocklist() - listed == {lock["address"]}
    model = scribble(bystander.connect(), bytearray(SIZE), 10, 5)
    bystander.stop()
    assert same(ceph.export(other), model)


def test_a_new_client_does_not_take_back_a_lost_lock(rig, ceph):
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}")
    (lock,), (client,) = ceph.locks(image), clients_of(server)
    os.kill(client, signal.SIGSTOP)
    ceph.tool("rbd", "lock", "rm", image, lock["id"], lock["locker"])
    os.kill(client, signal.SIGKILL)
    wait_until(lambda: LOST in store_error(server), "the disk to notice")
    assert ceph.locks(image) == []


def test_a_server_killed_outright_is_replaced_at_once(rig, ceph, monkeypatch):
    ceph.add_user("client.plain", "mon", "profile rbd", "osd", "profile rbd")
    monkeypatch.setenv("CEPH_ARGS", "--id plain")
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}")
    disk = server.connect()
    model = scribble(disk, bytearray(SIZE), 11, 10)
    disk.flush()
    (lock,), listed = ceph.locks(image), ceph.blocklist()
    server.kill()
    assert same(rig.serve(f"rbd:{image}").connect().pread(SIZE, 0), model)
    assert ceph.blocklist() - listed == {lock["address"]}


def test_a_shrunken_image_takes_no_more_writes(rig, ceph):
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}")
    ceph.tool("rbd", "resize", "--allow-shrink", "--no-progress", "--size=8M", image)
    wait_until(lambda: store_error(server) == "Wrong medium type", "the disk to notice")


def test_a_grown_image_is_followed(rig, ceph):
    image = ceph.create(SIZE)
    server = rig.serve(f"rbd:{image}")
    ceph.tool("rbd", "resize", "--no-progress", "--size=24M", image)
    weir("set", server.name, "--size", "24M")
    weir("restart", server.name)
    model = scribble(server.connect(), bytearray(24 * MIB), 14)
    server.stop()
    assert same(ceph.export(image), model)


def test_images_are_members_of_a_stripe(rig, ceph):
    first, second = ceph.create(SIZE), ceph.create(SIZE)
    stores = f"rbd:{first}", rig.image("member.img", SIZE), f"rbd:{second}"
    server = rig.serve(*stores, "--stripe", "64K", "--memory", "8M")
    disk = server.connect()
    model = scribble(disk, bytearray(disk.get_size()), 12)
    disk.pwrite(data := random.Random(13).randbytes(192 * KIB), 0)
    model[: len(data)] = data
    server.stop()
    assert same(ceph.export(first)[: 64 * KIB], data[: 64 * KIB])
    assert same(ceph.export(second)[: 64 * KIB], data[128 * KIB :])
    assert "stripe of 3" in refusal(stores[0])
    disk = rig.serve(*stores).connect()
    assert same(b"".join(disk.pread(min(SIZE, len(model) - at), at) for at in range(0, len(model), SIZE)), model)


def test_an_image_is_a_journal(rig, ceph):
    image, journal = ceph.create(SIZE), ceph.create(SIZE)
    options = f"rbd:{image}", "--journal", f"rbd:{journal}"
    server = rig.serve(*options, "--durability", "deferred", "--memory", "8M", "--delay", "1h")
    disk, model = server.connect(), bytearray(SIZE)
    for at, data in (0, b"first" * 4096), (MIB, b"later" * 4096):
        disk.pwrite(data, at)
        disk.flush()
        model[at : at + len(data)] = data
    weir("sync", server.name)
    assert b"later" * 512 in ceph.export(journal)
    server.kill()
    assert "without its journal" in refusal(f"rbd:{image}")
    weir("recover", *options)
    assert same(ceph.export(image), model)


def test_a_snapshot_in_a_namespace_is_read_while_its_image_is_written(rig, ceph):
    ceph.tool("rbd", "namespace", "create", "rbd/tenant")
    ceph.tool("rbd", "create", "rbd/tenant/disk", "--size=4M")
    disk = rig.serve("rbd:rbd/tenant/disk").connect()
    disk.pwrite(b"old!" * KIB, 0, nbd.CMD_FLAG_FUA)
    ceph.tool("rbd", "snap", "create", "rbd/tenant/disk@then")
    disk.pwrite(b"new!" * KIB, 0, nbd.CMD_FLAG_FUA)
    assert rig.serve("rbd:rbd/tenant/disk@then", "--read-only").connect().pread(4, 0) == b"old!"


def test_what_cannot_be_opened_is_explained(ceph):
    image = ceph.create(SIZE)
    assert "no such pool" in refusal("rbd:nowhere/disk")
    assert "no such image" in refusal("rbd:rbd/nothing")
    assert "no such snapshot" in refusal(f"rbd:{image}@never", "--read-only")
    assert "it is empty" in refusal("rbd:" + ceph.create(0))
    assert "rbd feature enable" in refusal("rbd:" + ceph.create(SIZE, "--image-feature=layering"))
    assert "as client.nobody" in refusal(f"rbd:{image}", env={**os.environ, "CEPH_ARGS": "--name=client.nobody"})
    assert "No such file" in refusal(f"rbd:{image}", env={**os.environ, "CEPH_CONF": f"{ceph.conf}.missing"})
    assert "leave --size out" in weir("serve", f"rbd:{image}", "--size", "1T", status=2).stderr
    assert ceph.locks(image) == []


def test_waits_for_a_cluster_that_is_away_are_bounded(rig, ceph):
    image = ceph.create(SIZE)
    running = rig.serve("rbd:" + ceph.create(SIZE))
    nowhere = {**os.environ, "CEPH_ARGS": f"--mon-host v2:127.0.0.1:{free_port()}"}
    with ceph.paused():
        starting = [rig.spawn(WEIR, "serve", f"rbd:{image}", env=environment) for environment in (None, nowhere)]
        running.stop()
        assert running.pids() == []
        for server in starting:
            assert server.wait() == 1
            assert "has not answered in 10 seconds" in server.log
            assert server.pids() == []
