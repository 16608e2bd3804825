"""--read-cache on real stores. The simulator tries the layer's rules, and these what lies around it."""

import gzip
import os
import random
import shutil

import pytest

from devices import unique_name, what_is_missing
from harness import GIB, KIB, MIB, ROOT, TIB, WEIR, connect, run, status_of, wait_until, weir
from workers import kill, worker_of

DISK_BYTES, PIECE_BYTES = 4 * MIB, 64 * KIB
DATA = random.Random(1).randbytes(DISK_BYTES)
needs_devices = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))

# No start compares this place with the store, unless it is among the sampled pages.
FAR = 3 * MIB + 36 * KIB


def changed(data, offset, piece):
    return data[:offset] + piece + data[offset + len(piece) :]


def serve(rig, *arguments, ssd=None):
    cache = [ssd] if ssd else [rig.folder / "ssd", "--read-cache-size", "16M"]
    return rig.serve(*arguments, "--memory", "1M", "--read-cache", *cache)


def tier_of(status):
    (tier,) = [tier for tier in status["tiers"] if tier["role"] == "read_cache"]
    return tier


def share_from_store(server, data=DATA):
    """Reads and checks the whole disk, backwards so that nothing is read ahead."""

    def read_bytes():
        return sum(store["read_bytes"] for store in server.status()["stores"])

    disk, before = server.connect(), read_bytes()
    for offset in reversed(range(0, len(data), PIECE_BYTES)):
        assert disk.pread(PIECE_BYTES, offset) == data[offset : offset + PIECE_BYTES], f"wrong bytes at {offset}"
    return (read_bytes() - before) / len(data)


def warm_and_stop(rig, *arguments, ssd=None):
    server = serve(rig, *arguments, ssd=ssd)
    share_from_store(server)
    server.stop()


def assert_cold(server, data):
    assert tier_of(server.status())["used_bytes"] == 0 and "starts empty" in server.log
    share_from_store(server, data)


def write_behind_weir(path, piece):
    with open(path, "r+b") as file:
        file.seek(FAR)
        file.write(piece)
        os.fsync(file.fileno())
    return changed(DATA, FAR, piece)


@pytest.fixture
def image(rig):
    return rig.image("disk.img", DATA)


def test_it_is_warm_after_a_pass_a_dead_worker_and_a_stop(rig, image):
    server = serve(rig, image)
    assert share_from_store(server) >= 1 and share_from_store(server) == 0
    tier = tier_of(server.status())
    assert tier["health"] == "ok" and tier["miss_bytes"] >= tier["used_bytes"] == DISK_BYTES
    assert tier["hit_bytes"] >= DISK_BYTES - MIB and tier["capacity_bytes"] == 16 * MIB - 512 * KIB
    assert "read cache" in weir("status", server.name).stdout
    metrics = weir("status", "--format", "prometheus").stdout.splitlines()
    assert [line.split()[-1] for line in metrics if line.startswith("weir_tier_used_bytes{")] == [str(DISK_BYTES)]

    server.connect().pwrite(b"unflushed", FAR)
    data = changed(DATA, FAR, b"unflushed")
    kill(worker_of(server))
    assert share_from_store(server, data) < 0.05
    server.stop()
    assert image.read_bytes() == data
    assert share_from_store(serve(rig, image), data) < 0.05


@pytest.mark.parametrize("mode", ["safe", "deferred"])
def test_it_holds_what_was_written_to_a_stripe(rig, mode):
    members = [rig.image("one", 4 * MIB), rig.image("two", 4 * MIB)]
    server = serve(rig, *members, "--durability", mode)
    server.connect().pwrite(DATA, 0)
    server.stop()
    assert share_from_store(serve(rig, *members, "--durability", mode)) == 0


def test_a_crash_leaves_it_cold(rig, image):
    store = rig.model_disk(image)
    warm_and_stop(rig, store.uri)
    server = serve(rig, store.uri)
    disk = server.connect()
    disk.pwrite(b"new", FAR)
    disk.flush()
    server.kill()
    assert_cold(serve(rig, store.uri), changed(DATA, FAR, b"new"))


def test_a_use_of_an_export_by_weir_is_noticed(rig, image):
    store = rig.model_disk(image)
    warm_and_stop(rig, store.uri)
    rig.serve(store.uri, "--read-only").stop()
    server = serve(rig, store.uri)
    assert share_from_store(server) == 0
    server.stop()
    server = rig.serve(store.uri)
    server.connect().pwrite(b"new", FAR)
    server.stop()
    assert_cold(serve(rig, store.uri), changed(DATA, FAR, b"new"))


@pytest.mark.parametrize("offset, length", [(KIB, 1), (3 * MIB, MIB)], ids=["head", "sample"])
def test_a_use_of_an_export_by_another_client_is_noticed(rig, image, offset, length):
    store = rig.model_disk(image)
    warm_and_stop(rig, store.uri)
    store.connect().pwrite(bytes(length), offset)
    assert_cold(serve(rig, store.uri), changed(DATA, offset, bytes(length)))


def test_a_change_to_a_file_is_noticed_even_with_its_old_time(rig, image):
    warm_and_stop(rig, image)
    before = image.stat()
    data = write_behind_weir(image, b"new")
    os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_cold(serve(rig, image), data)


def test_the_cache_of_another_disk_is_not_believed(rig, image):
    twin = rig.image("twin.img", changed(DATA, FAR, b"new"))
    warm_and_stop(rig, image)
    server = serve(rig, twin)
    assert_cold(server, twin.read_bytes())
    server.stop()
    assert_cold(serve(rig, image), DATA)


@needs_devices
def test_a_write_to_a_block_device_is_noticed(rig, image):
    device = run("losetup", "--find", "--show", image).stdout.strip()
    rig.callback(run, "losetup", "--detach", device)
    warm_and_stop(rig, device)
    server = serve(rig, device)
    assert share_from_store(server) == 0
    server.stop()
    data = write_behind_weir(device, b"new")
    assert_cold(serve(rig, device), data)


@pytest.mark.parametrize("option", ["--read-only", "--overlay"])
def test_readers_of_one_store_each_keep_a_warm_cache(rig, image, option):
    ssds = [rig.image(name, 16 * MIB) for name in ("ssd1", "ssd2")]
    for expected in 1, 0:
        servers = [serve(rig, image, option, ssd=ssd) for ssd in ssds]
        assert [min(share_from_store(server), 1) for server in servers] == [expected] * 2
        if option == "--overlay":
            servers[0].connect().pwrite(bytes(4 * KIB), FAR)
        for server in servers:
            server.stop()


@pytest.mark.parametrize("fault", ["failing", "hung", "gone"])
def test_a_bad_ssd_costs_only_time(rig, image, fault):
    ssd = rig.model_disk(rig.image("ssd", 16 * MIB))
    server = serve(rig, image, "--store-timeout", "1s", ssd=ssd.uri)
    share_from_store(server)
    ssd.kill() if fault == "gone" else ssd.set_fault(fault)
    disk = server.connect()
    disk.pwrite(b"new", FAR)
    disk.flush()
    data = changed(DATA, FAR, b"new")
    share_from_store(server, data)
    status = server.status()
    assert tier_of(status)["health"] == "failing" and status["stores"][0]["health"] == "ok"
    wait_until(lambda: "the disk does without it" in server.log, "a line in the log")
    if fault != "gone":
        ssd.set_fault(None)
        wait_until(lambda: share_from_store(server, data) < 0.05, "the cache to work again")
    server.stop()
    assert image.read_bytes() == data


@pytest.mark.parametrize("fate", ["removed", "overwritten"])
def test_a_disk_starts_without_the_ssd_that_it_had(rig, image, fate):
    ssd, foreign = rig.image("ssd", 16 * MIB), b"other data\n" * MIB
    warm_and_stop(rig, image, ssd=ssd)
    saved = ssd.rename(rig.folder / "away")
    if fate == "overwritten":
        ssd.write_bytes(foreign)
    server = serve(rig, image, ssd=ssd)
    assert "serving without the read cache" in server.log and tier_of(server.status())["health"] == "failing"
    server.connect().pwrite(b"new", FAR)
    server.stop()
    assert ssd.read_bytes() == foreign if fate == "overwritten" else not ssd.exists()
    saved.rename(ssd)
    assert_cold(serve(rig, image, ssd=ssd), changed(DATA, FAR, b"new"))


def test_somebody_s_data_is_erased_only_by_force(rig, image):
    ssd = rig.image("ssd", 16 * MIB)
    run("mkfs.ext4", "-q", ssd)
    before = ssd.read_bytes()
    for _ in range(2):
        assert "(ext4), which would be destroyed" in weir("serve", image, "--read-cache", ssd, status=1).stderr
    assert ssd.read_bytes() == before
    warm_and_stop(rig, image, "--force", ssd=ssd)
    assert share_from_store(serve(rig, image, ssd=ssd)) == 0


def test_mistakes_are_refused_and_create_nothing(rig, image):
    rig.image("small", MIB)
    rig.image("huge", 8 * TIB + MIB)
    rig.image("journal", b"WEIRJRNL".ljust(8 * MIB, b"\0"))
    for arguments, words in [
        ("disk.img --read-cache missing", "add --read-cache-size"),
        ("disk.img --read-cache disk.img", "already has another use"),
        ("disk.img --read-cache small", "at least 4 MiB"),
        ("disk.img --read-cache huge", "at most 8 TiB"),
        ("disk.img --read-cache small --read-cache-size 8M", "already has 1 MiB"),
        ("disk.img --read-cache journal --force", "a Weir journal"),
        ("disk.img --read-cache new --read-cache-size 9T", "at most 8 TiB"),
        ("disk.img --read-cache new --read-cache-size 8M --size 1G", "not the 1073741824"),
        ("disk.img --read-cache-size 8M", "needs --read-cache"),
        ("--size 8M --read-cache new", "needs a store"),
    ]:
        refusal = weir("serve", *arguments.split(), cwd=rig.folder, status=None)
        assert refusal.returncode in (1, 2) and words in refusal.stderr
    assert not (rig.folder / "new").exists() and image.read_bytes() == DATA


def test_the_index_counts_in_the_plan_for_memory(rig, image, small_cgroup):
    ssd = rig.image("ssd", 64 * GIB)
    assert "not enough memory" in run(*small_cgroup, WEIR, "serve", image, "--read-cache", ssd, status=1).stderr


@pytest.mark.skipif(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") < 8 * GIB, reason="needs 8 GiB of RAM")
def test_a_terabyte_costs_only_what_is_in_use(rig, image):
    ssd = rig.image("ssd", TIB)
    warm_and_stop(rig, image, ssd=ssd)
    server = serve(rig, image, ssd=ssd)
    assert share_from_store(server) == 0 and tier_of(server.status())["capacity_bytes"] > 0.99 * TIB
    assert server.memfd_bytes() < 64 * MIB and ssd.stat().st_blocks * 512 < 16 * MIB


def test_one_disk_of_a_config_file_saves_its_cache_when_it_stops_alone(rig, image):
    config = rig.folder / "weir.conf"
    config.write_text(
        "[weir]\nmemory = 4M\n[disk one]\nstore = disk.img\nread-cache = ssd\nread-cache-size = 16M\n"
        "[disk two]\nsize = 1M\n"
    )
    rig.serve("--config", config)
    assert connect(status_of("one")["uris"][0]).pread(DISK_BYTES, 0) == DATA
    weir("stop", "one")
    assert share_from_store(serve(rig, image)) == 0


@needs_devices
def test_an_fstab_line(rig):
    name = unique_name(rig)
    place, helper = rig.folder / name, rig.folder / "mount.weir"
    helper.symlink_to(WEIR)
    options = f"name={name},size=32M,memory=2M,read-cache={rig.folder}/ssd,read-cache-size=64M"
    run(helper, rig.folder / "disk.img", place, "-o", options)
    (place / "file").write_bytes(DATA)
    weir("stop", name)
    run(helper, rig.folder / "disk.img", place, "-o", options)
    assert (place / "file").read_bytes() == DATA
    assert tier_of(status_of(name))["hit_bytes"] > DISK_BYTES / 2


def test_a_sample_of_version_1_is_warm(rig):
    """The sample holds the first megabyte of a disk whose every page repeats its own number."""
    data = b"".join(page.to_bytes(4, "little") * KIB for page in range(256))
    store, ssd = rig.model_disk(rig.image("disk.img", data)), rig.folder / "ssd"
    serve(rig, store.uri, ssd=rig.image("ssd", 4 * MIB)).stop()
    with gzip.open(ROOT / "tests/fixtures/read-cache-v1.gz") as sample, ssd.open("wb") as file:
        shutil.copyfileobj(sample, file)
    (note,) = rig.run_dir.glob("*.read-cache")
    note.unlink()
    note.symlink_to("1 0 a9a9f5ec5144d4d3 100000 0 0 0")
    assert share_from_store(serve(rig, store.uri, ssd=ssd), data) == 0
