"""--write-log on a running server: what a flush waits for, and what happens when a store or the worker fails."""

import os
import random
import re
import signal

import nbd
import pytest

from devices import unique_name, what_is_missing
from harness import KIB, MIB, WEIR, run, status_of, wait_until, weir

DISK_BYTES = 8 * MIB


def tier(server, name=None):
    return next(tier for tier in server.status(name)["tiers"] if tier["role"] == "write_log")


def commit(disk, model, count, seed=1):
    """Writes of any alignment and zeroes of any length, each with a flush."""
    chance = random.Random(seed)
    for _ in range(count):
        length = chance.choice([1, 512, 4096, 4096, 20 * KIB, 300 * KIB])
        offset = chance.randrange(len(model) - length)
        if chance.random() < 0.1:
            disk.zero(length, offset)
            model[offset : offset + length] = bytes(length)
        else:
            model[offset : offset + length] = data = chance.randbytes(length)
            disk.pwrite(data, offset)
        disk.flush()


@pytest.fixture
def image(rig):
    return rig.image("disk.img", DISK_BYTES)


def test_status_accounts_for_the_data_and_the_memory_of_the_log(rig, image):
    store = rig.model_disk(image)
    server = rig.serve(store.uri, "--write-log", rig.image("log", 4 * MIB), "--memory", "8M", "--delay", "1h")
    store.set_fault("full")
    disk = server.connect()
    disk.pwrite(b"x" * 8 * KIB, 0)
    disk.flush()
    disk.pwrite(b"y" * 4 * KIB, MIB)
    shown = weir("status", server.name).stdout
    store.set_fault(None)
    assert re.search(r"^unwritten +4 KiB, beside 8 KiB in the write log;", shown, re.MULTILINE)
    assert re.search(r"^memory .* of 6 MiB; another 2 MiB is for the write log$", shown, re.MULTILINE)


def test_flushes_succeed_while_the_store_refuses_writes(rig, image):
    store = rig.model_disk(image)
    options = "--write-log", rig.image("log", 4 * MIB), "--memory", "8M", "--delay", "0", "--store-timeout", "200ms"
    server = rig.serve(store.uri, *options)
    store.set_fault("full")
    disk = server.connect()
    for page in range(20):
        disk.pwrite(b"x" * 4096, page * 8192)
        disk.flush()
    wait_until(lambda: server.status()["stores"][0]["health"] == "failing", "the store's failure to show")
    status = server.status()
    assert (status["dirty_bytes"], status["undrained_bytes"], status["sync_seconds"]) == (0, 80 * KIB, None)
    assert tier(server)["health"] == "ok" and tier(server)["hit_bytes"] == 80 * KIB
    assert status["stores"][0]["written_bytes"] == 0 and status["stores"][0]["errors"] > 0
    assert "80 KiB, which is safe in the write log" in weir("status", server.name).stdout
    metrics = weir("status", server.name, "--format", "prometheus").stdout
    assert f'weir_undrained_bytes{{disk="{server.name}"}} {80 * KIB}\n' in metrics
    message = weir("stop", server.name, status=1).stderr
    assert "80 KiB of data could not be written" in message and "No space left" in message

    store.set_fault(None)
    wait_until(lambda: weir("sync", server.name, status=None).returncode == 0, "a sync")
    assert image.read_bytes()[: 20 * 8192] == (b"x" * 4096 + bytes(4096)) * 20
    assert tier(server)["used_bytes"] == 0 and server.status()["stores"][0]["health"] == "ok"
    assert server.status()["stores"][0]["written_bytes"] == 80 * KIB


def test_the_flushes_of_many_clients_share_those_of_the_log(rig, image):
    """Each record takes a block beside its data, so the log's traffic tells how many there were."""
    ssd = rig.model_disk(rig.image("log", 4 * MIB), latency_seconds=0.005)
    server = rig.serve(image, "--write-log", ssd.uri, "--delay", "1h")
    clients = [server.connect() for _ in range(16)]
    for page, client in enumerate(clients):
        client.pwrite(b"x" * 4096, page * 8192)
    for client, flush in [(client, client.aio_flush()) for client in clients]:
        while not client.aio_command_completed(flush):
            client.poll(-1)
    assert 16 < tier(server)["written_bytes"] / 4096 <= 20


def test_the_log_is_a_part_of_the_budget(rig, image):
    server = rig.serve(image, "--write-log", rig.folder / "log", "--write-log-size", "64M", "--memory", "4M")
    assert (tier(server)["capacity_bytes"], server.status()["memory_bytes"]) == (MIB, 3 * MIB)
    assert (rig.folder / "log").stat().st_mode & 0o777 == 0o600
    model = bytearray(DISK_BYTES)
    commit(server.connect(), model, 100)
    assert server.memfd_bytes() < 4.5 * MIB
    server.stop()
    assert image.read_bytes() == model
    rig.serve(image)


def test_a_stream_leaves_the_log_alone(rig, image):
    server = rig.serve(image, "--write-log", rig.image("log", 4 * MIB), "--memory", "1M")
    disk = server.connect()
    for offset in range(MIB, DISK_BYTES, 128 * KIB):
        disk.pwrite(b"s" * 128 * KIB, offset)
    assert tier(server)["written_bytes"] == 0 and tier(server)["miss_bytes"] > 5 * MIB


@pytest.mark.parametrize("durability", ["safe", "through"])
def test_a_stripe_with_both_tiers_outlives_its_workers_and_its_keeper(rig, durability):
    members = [rig.image(name, DISK_BYTES // 2 + 4096) for name in "ab"]
    options = "--write-log", rig.image("log", MIB), "--read-cache", rig.image("cache", 8 * MIB), "--memory", "1M"
    server, model = rig.serve(*members, *options, "--durability", durability), bytearray(DISK_BYTES)
    for seed in range(3):
        commit(server.connect(), model, 30, seed)
        os.kill(server.status()["worker_pid"], signal.SIGKILL)
        assert server.connect().pread(DISK_BYTES, 0) == model
    commit(server.connect(), model, 30)
    assert tier(server)["health"] == "ok"
    server.kill()
    assert rig.serve(*members, *options).connect().pread(DISK_BYTES, 0) == model


def test_a_disk_with_both_tiers_grows_and_is_replayed(rig, image):
    tiers = "--write-log", rig.image("log", 4 * MIB), "--read-cache", rig.image("cache", 16 * MIB)
    server, model = rig.serve(image, *tiers, "--memory", "16M", "--delay", "1h"), bytearray(DISK_BYTES)
    commit(server.connect(), model, 10)
    weir("set", server.name, "--size", str(2 * DISK_BYTES))
    model += bytes(DISK_BYTES)
    commit(server.connect(), model, 20, seed=2)
    server.kill()
    assert image.read_bytes() != model
    assert rig.serve(image, *tiers).connect().pread(len(model), 0) == model


@pytest.mark.parametrize("fault", ["failing", "hung", "gone", "gone with the worker"])
def test_an_ssd_that_fails_takes_nothing_with_it(rig, image, fault):
    ssd, model = rig.model_disk(rig.image("log", 8 * MIB)), bytearray(DISK_BYTES)
    server = rig.serve(image, "--write-log", ssd.uri, "--memory", "16M", "--delay", "1h", "--store-timeout", "3s")
    commit(server.connect(), model, 5)
    assert image.read_bytes() != model
    if fault.startswith("gone"):
        ssd.kill()
    else:
        ssd.set_fault(fault)
    if fault.endswith("worker"):
        os.kill(server.status()["worker_pid"], signal.SIGKILL)
    commit(server.connect(), model, 5, seed=2)
    assert image.read_bytes() == model
    assert tier(server)["health"] == "failing"
    wait_until(lambda: f"the write log {ssd.uri} has failed" in server.log, "a line in the log")
    assert "weir_tier_up" in weir("status", server.name, "--format", "prometheus").stdout
    server.kill()
    assert rig.serve(image).connect().pread(DISK_BYTES, 0) == model


def test_the_log_goes_on_through_an_upgrade_and_follows_new_settings(rig, image):
    ssd, model = rig.model_disk(rig.image("log", 8 * MIB)), bytearray(DISK_BYTES)
    options = "--write-log", ssd.uri, "--memory", "16M", "--delay", "1h", "--store-timeout", "1h"
    server = rig.serve(image, *options)
    commit(server.connect(), model, 5)
    weir("restart", server.name, "--upgrade")
    assert server.connect().pread(DISK_BYTES, 0) == model
    wait_until(lambda: server.status()["undrained_bytes"] == 0, "the new worker to write out what it found")

    commit(server.connect(), model, 5, seed=2)
    assert server.status()["undrained_bytes"] > 0
    weir("set", server.name, "--delay", "0", "--store-timeout", "2s", "--memory", "32M")
    wait_until(lambda: image.read_bytes() == model, "the new delay to apply")
    assert (tier(server)["capacity_bytes"], server.status()["memory_bytes"]) == (4 * MIB, 28 * MIB)
    ssd.set_fault("hung")
    commit(server.connect(), model, 1, seed=3)
    assert tier(server)["health"] == "failing"


def test_no_flush_succeeds_while_a_failed_log_could_still_be_replayed(rig, image):
    store, ssd = rig.model_disk(image), rig.model_disk(rig.image("log", MIB))
    server = rig.serve(store.uri, "--write-log", ssd.uri, "--store-timeout", "200ms")
    (mark,) = rig.run_dir.glob("*.journal-mark")
    mark.unlink()
    mark.mkdir()
    ssd.kill()
    disk = server.connect()
    disk.pwrite(b"x" * 4096, MIB)
    with pytest.raises(nbd.Error):
        disk.flush()
    wait_until(lambda: "clearing the stores' marks" in server.log, "a line in the log")
    mark.rmdir()
    wait_until(lambda: weir("sync", server.name, status=None).returncode == 0, "a sync")
    assert image.read_bytes()[MIB : MIB + 4096] == b"x" * 4096


def test_a_deleted_log_is_given_up(rig, image):
    log, model = rig.image("log", 4 * MIB), bytearray(DISK_BYTES)
    server = rig.serve(image, "--write-log", log, "--delay", "1h")
    commit(server.connect(), model, 3)
    log.unlink()
    commit(server.connect(), model, 3, seed=2)
    assert image.read_bytes() == model and tier(server)["health"] == "failing"


def test_each_disk_of_a_config_file_has_its_own_log(rig, image):
    config = rig.folder / "weir.conf"
    one = f"[disk one]\nstore = {image}\nwrite-log = {rig.folder}/log\nwrite-log-size = 2M\n"
    two = f"[disk two]\nstore = {rig.image('two.img', MIB)}\nwrite-log = {rig.folder}/log"
    config.write_text(f"{one}{two}\n")
    assert "already has another use" in weir("serve", "--config", config, status=2).stderr
    config.write_text(f"{one}{two}2\nwrite-log-size = 1M\n")
    server, model = rig.serve("--config", config), bytearray(DISK_BYTES)
    commit(server.connect("one"), model, 5)
    assert tier(server, "one")["hit_bytes"] > 0 == tier(server, "two")["hit_bytes"]
    weir("stop", "one")
    assert wait_until(lambda: weir("recover", image, status=None).returncode == 0, "the store to be free")
    assert image.read_bytes() == model


@pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
def test_an_fstab_line_on_block_devices(rig):
    name = unique_name(rig)
    place, helper = rig.folder / name, rig.folder / "mount.weir"
    helper.symlink_to(WEIR)
    devices = []
    for image, sector_bytes in (rig.image("volume", 32 * MIB), 512), (rig.image("log", 16 * MIB), 4096):
        run("mkfs.ext4", "-q", "-b", "4096", image)
        devices.append(run("losetup", "--find", "--show", "--sector-size", sector_bytes, image).stdout.strip())
        rig.callback(run, "losetup", "--detach", devices[-1])
    volume, log = devices
    options = f"name={name},delay=1h,write-log={log}"
    assert "add --force" in run(helper, volume, place, "-o", options, status=None).stderr
    run(helper, volume, place, "-o", f"{options},force")
    (place / "file").write_text("flushed")
    run("sync", place / "file")
    assert status_of(name)["undrained_bytes"] > 0
    weir("stop", "--force", name)
    assert f"without its write log, {log}" in run(helper, volume, place, "-o", f"name={name}", status=None).stderr
    run(helper, volume, place, "-o", options)
    assert (place / "file").read_text() == "flushed"
    weir("stop", name)
    assert run("debugfs", "-R", "cat /file", volume).stdout == "flushed"


@pytest.mark.parametrize(
    "options, words",
    [
        (["--durability", "deferred"], "give the SSD to --journal"),
        (["--overlay"], "cannot work with --overlay"),
        (["--read-cache", "log"], "already has another use"),
        (["--memory", "64K"], "leaves no room"),
        (["--write-log-size", "2M"], "already has 1 MiB"),
        (["--write-log", "disk.img"], "already has another use"),
    ],
)
def test_what_cannot_work_is_refused(rig, image, options, words):
    rig.image("log", MIB)
    assert words in weir("serve", image, "--write-log", "log", *options, cwd=rig.folder, status=2).stderr
