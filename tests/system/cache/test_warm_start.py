"""--warm-start: what was cached comes back at the next start, and a bad list does no harm."""

import os
import random

import pytest

from devices import unique_name, what_is_missing
from harness import KIB, MIB, ROOT, WEIR, run, status_of, wait_until, weir
from workers import kill, worker_of

PAGE = 4 * KIB
DATA = random.Random(1).randbytes(8 * MIB)
# No two of these pages are neighbours, so nothing is read ahead.
PAGES = random.Random(2).sample(range(0, len(DATA), 2 * PAGE), 768)
HOT, COLD = PAGES[:128], PAGES[128:]
# It names page 2 as used once, pages 10 to 12 as busy, and pages 2046 to 2049 as reused.
SAMPLE = (ROOT / "tests/fuzz/corpus/warm_list/v1").read_bytes()


def loaded(name, state="done"):
    wait_until(lambda: status_of(name)["warm_start"]["state"] != "loading", "the list to be read in")
    warm_start = status_of(name)["warm_start"]
    assert warm_start["state"] == state
    return warm_start


def start(rig, *arguments):
    server = rig.serve(*arguments, "--warm-start")
    loaded(server.name)
    return server


def missed_bytes(server, offsets, name=None, data=DATA):
    before = server.status(name)["miss_bytes"]
    disk = server.connect(name)
    for offset in offsets:
        assert disk.pread(PAGE, offset) == data[offset : offset + PAGE]
    disk.shutdown()
    return server.status(name)["miss_bytes"] - before


def use_and_stop(server, offsets=HOT):
    missed_bytes(server, offsets)
    path = server.status()["warm_start"]["list"]
    server.stop()
    return path


@pytest.mark.parametrize("kind", ["file", "nbd", "read-only", "deferred"])
def test_what_was_cached_comes_back(rig, kind):
    image = rig.image("disk.img", DATA)
    store = rig.nbdkit("file", image).uri if kind == "nbd" else image
    options = {"read-only": ["--read-only"], "deferred": ["--durability", "deferred"]}.get(kind, [])
    use_and_stop(start(rig, store, *options))
    server = start(rig, store, *options)
    assert loaded(server.name)["loaded_bytes"] == server.status()["stores"][0]["read_bytes"] == len(HOT) * PAGE
    assert (missed_bytes(server, HOT), missed_bytes(server, COLD[:4])) == (0, 4 * PAGE)
    assert "done: 512 KiB of 512 KiB" in weir("status", server.name).stdout
    assert (
        f'weir_warm_start_loaded_bytes{{disk="{server.name}"}} 524288'
        in weir("status", "--format", "prometheus").stdout
    )


def test_a_stripe_has_a_list_and_written_pages_count(rig):
    members = [rig.image(name, 5 * MIB) for name in "ab"]
    server = start(rig, *members)
    disk = server.connect()
    for offset in HOT:
        disk.pwrite(DATA[offset : offset + PAGE], offset)
    server.stop()
    assert missed_bytes(start(rig, *members), HOT) == 0


def test_a_store_that_changed_meanwhile_is_not_stale(rig):
    use_and_stop(start(rig, rig.image("disk.img", DATA)))
    smaller = DATA[::-1][: 4 * MIB]
    server = start(rig, rig.image("disk.img", smaller))
    assert missed_bytes(server, [offset for offset in HOT if offset < len(smaller)], data=smaller) == 0


def test_the_hottest_pages_come_first_and_outlast_a_scan(rig):
    image = rig.image("disk.img", DATA)
    use_and_stop(start(rig, image, "--memory", "8M"), COLD + 3 * HOT)
    server = start(rig, image, "--memory", "1M")
    assert loaded(server.name)["loaded_bytes"] == server.status()["stores"][0]["read_bytes"] == MIB
    missed_bytes(server, COLD)
    assert missed_bytes(server, HOT) == 0


def test_it_comes_before_a_preload(rig):
    image = rig.image("disk.img", DATA)
    use_and_stop(start(rig, image))
    server = start(rig, image, "--memory", "1M", "--preload")
    wait_until(lambda: server.status()["preload"]["state"] == "done")
    assert server.status()["resident_bytes"] == MIB and missed_bytes(server, HOT) == 0


def test_a_new_worker_saves_the_list_and_a_crash_keeps_it(rig):
    image = rig.image("disk.img", DATA)
    server = start(rig, image)
    missed_bytes(server, HOT[:64])
    first = worker_of(server)
    kill(first)
    wait_until(lambda: server.status().get("worker_pid") not in (None, first), "a new worker")
    missed_bytes(server, HOT[64:])
    wait_until(lambda: server.status()["warm_start"]["saved_bytes"] == len(HOT) * PAGE, "a save")
    server.kill()
    assert missed_bytes(start(rig, image), HOT) == 0


def test_a_stop_while_loading_keeps_the_list(rig):
    store = rig.model_disk(rig.image("disk.img", DATA))
    use_and_stop(start(rig, store.uri), PAGES)
    store.stop()
    slow = rig.model_disk(rig.folder / "disk.img", 100e3, socket=store.socket)
    server = rig.serve(slow.uri, "--warm-start")
    missed_bytes(server, [PAGE])
    assert server.status()["warm_start"]["state"] == "loading"
    server.stop()
    slow.kill()
    store = rig.model_disk(rig.folder / "disk.img", socket=store.socket)
    assert missed_bytes(start(rig, store.uri), PAGES) == 0


def test_a_store_that_cannot_be_read_ends_the_loading(rig):
    image = rig.image("disk.img", DATA)
    store = rig.model_disk(image)
    use_and_stop(start(rig, store.uri))
    store.stop()
    store = rig.model_disk(image, 200e3, socket=store.socket)
    server = rig.serve(store.uri, "--warm-start", "--store-timeout", "200ms")
    store.set_fault("failing")
    loaded(server.name, "failed")
    store.set_fault(None)
    assert missed_bytes(server, COLD[:1]) == PAGE


def test_the_first_version_of_the_list_is_read_and_written(rig):
    image = rig.image("disk.img", DATA + bytes(8 * KIB))
    path = use_and_stop(start(rig, image), [2 * PAGE])
    with open(path, "rb") as written:
        assert written.read(24) == SAMPLE[:24]
    rig.image(path, SAMPLE)
    server = start(rig, image)
    assert loaded(server.name)["loaded_bytes"] == 8 * PAGE
    assert missed_bytes(server, [page * PAGE for page in (2, 10, 11, 12, 2046, 2047)]) == 0


BAD_LISTS = {
    "empty": (b"", "damaged"),
    "cut short": (SAMPLE[:-8], "damaged"),
    "changed": (SAMPLE[:16] + b"\3" + SAMPLE[17:], "damaged"),
    "later": (SAMPLE[:8] + b"\2" + SAMPLE[9:], "later version"),
    "a FIFO": (None, "damaged"),
}


@pytest.mark.parametrize("content, reason", BAD_LISTS.values(), ids=BAD_LISTS)
def test_a_bad_list_is_ignored_and_replaced(rig, content, reason):
    image = rig.image("disk.img", DATA)
    path = use_and_stop(start(rig, image), COLD[:1])
    os.unlink(path)
    os.mkfifo(path) if content is None else rig.image(path, content)
    server = rig.serve(image, "--warm-start")
    assert loaded(server.name, "ignored")["loaded_bytes"] == server.status()["resident_bytes"] == 0
    assert path in server.log and reason in server.log
    use_and_stop(server)
    assert missed_bytes(start(rig, image), HOT) == 0


def test_a_list_that_cannot_be_saved_is_reported(rig):
    server = start(rig, rig.image("disk.img", DATA))
    os.mkdir(loaded(server.name)["list"] + ".new")
    missed_bytes(server, HOT)
    assert wait_until(lambda: server.status()["warm_start"]["save_error"]) == "Is a directory"
    assert "cannot save the list" in weir("status", server.name).stdout
    server.stop()
    assert server.log.count("cannot save") == 1


def test_in_a_config_file_each_disk_has_its_list_also_when_stopped_alone(rig):
    text = "".join(f"[disk {name}]\nstore = {rig.image(name, DATA)}\nwarm-start = yes\n" for name in "ab")
    config, used = rig.image("weir.conf", text.encode()), {"a": HOT, "b": COLD[:16]}
    server = rig.serve("--config", config)
    for name, offsets in used.items():
        missed_bytes(server, offsets, name)
    weir("stop", "a")
    server.stop()
    server = rig.serve("--config", config)
    for name, offsets in used.items():
        assert loaded(name)["loaded_bytes"] == len(offsets) * PAGE and missed_bytes(server, offsets, name) == 0


@pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
def test_in_fstab(rig):
    name, image = unique_name(rig), rig.image("disk.img", 32 * MIB)
    place, helper = rig.folder / name, rig.folder / "mount.weir"
    helper.symlink_to(WEIR)
    run("mkfs.ext4", "-q", image)
    run(helper, image, place, "-o", f"name={name},warm-start")
    (place / "file").write_bytes(DATA[: 4 * MIB])
    weir("stop", name)
    run(helper, image, place, "-o", f"name={name},warm-start")
    assert loaded(name)["loaded_bytes"] >= 4 * MIB
    before = status_of(name)["miss_bytes"]
    assert (place / "file").read_bytes() == DATA[: 4 * MIB]
    assert status_of(name)["miss_bytes"] - before < MIB


def test_it_needs_a_store(rig):
    assert "--warm-start needs a store" in weir("serve", "--size", "1M", "--warm-start", status=2).stderr
    assert rig.serve(rig.image("disk.img", MIB)).status()["warm_start"] is None
