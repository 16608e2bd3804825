"""--compress under real clients: idle data, the budget, spilling, filling up, damage, and the disks that derive."""

import errno
import functools
import os
import random
import re
from pathlib import Path

import nbd
import pytest

import libweir
from clones import clone, snapshot
from devices import mount, what_is_missing
from harness import KIB, MIB, run, wait_until, weir
from workers import kill, worker_of

QUICK = ("--delay", "300ms")
needs_devices = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))


@functools.cache
def text(size, seed=1):
    """Lines that compress to about a third. No two pages are alike."""
    chance = random.Random(seed)
    lines = [chance.randbytes(20).hex().encode() + b"\n" for _ in range(100)]
    return b"".join(chance.choices(lines, k=size // 41 + 1))[:size]


def noise(size, seed=1):
    return random.Random(seed).randbytes(size)


def put(disk, data, offset=0):
    for at in range(0, len(data), MIB):
        disk.pwrite(data[at : at + MIB], offset + at)


def get(disk, size):
    return b"".join(disk.pread(min(MIB, size - at), at) for at in range(0, size, MIB))


def settled(server):
    """The status of the compression, once nothing is raw."""
    wait_until(lambda: (server.status().get("compression") or {}).get("raw_bytes") == 0, "idle data to be compressed")
    return server.status()["compression"]


def fill_with_noise(disk, offset=0):
    """Returns what was written before the first refusal."""
    written = b""
    with pytest.raises(nbd.Error) as refusal:
        while True:
            part = noise(64 * KIB, len(written))
            disk.pwrite(part, offset + len(written))
            written += part
    assert refusal.value.errnum == errno.ENOSPC
    return written


@pytest.mark.parametrize("algorithm", ["lz4", "zstd"])
def test_idle_data_is_compressed_and_a_trim_returns_its_memory(rig, algorithm):
    server = rig.serve("--size", "1T", "--memory", "64M", "--compress", algorithm, *QUICK)
    disk, data, empty = server.connect(), text(16 * MIB), server.memfd_bytes()
    put(disk, data + bytes(8 * MIB))
    kill(worker_of(server))
    found = settled(server)
    assert found["algorithm"] == algorithm and found["original_bytes"] == len(data) and found["ratio"] > 2.5
    assert server.status()["resident_bytes"] == found["compressed_bytes"]
    wait_until(lambda: server.memfd_bytes() - empty < found["compressed_bytes"] + 256 * KIB, "the frames to be freed")
    assert re.search(rf"0 B raw, [\d.]+ MiB in {algorithm} \(ratio {found['ratio']:.2f}\)", weir("status").stdout)
    metrics = weir("status", "--format", "prometheus").stdout
    assert f'weir_compression_original_bytes{{disk="{server.name}"}} {len(data)}\n' in metrics

    disk = server.connect()
    assert get(disk, 24 * MIB) == data + bytes(8 * MIB)
    assert run("nbdinfo", "--map", server.uri).stdout.split()[:4] == ["0", str(len(data)), "0", "data"]
    disk.trim(1024 * MIB, 0)
    wait_until(lambda: server.memfd_bytes() - empty < 256 * KIB, "the memory to come back")
    assert server.status()["resident_bytes"] == 0 and get(disk, MIB) == bytes(MIB)


def test_what_a_mapped_client_uses_stays_raw(rig):
    server = rig.serve("--size", "8M", "--compress", "lz4", "--delay", "1.2s")
    data = text(4 * MIB)
    put(server.connect(), data)
    with libweir.connect(server.name) as mapped:

        def only_the_used_part_is_raw():
            assert mapped.pread(64 * KIB, 0) == data[: 64 * KIB]
            return server.status()["compression"]["raw_bytes"] == 64 * KIB

        wait_until(only_the_used_part_is_raw)
        before = mapped.stats().mapped_read_bytes
        assert only_the_used_part_is_raw() and mapped.stats().mapped_read_bytes == before + 64 * KIB
        assert mapped.pread(len(data), 0) == data


def test_the_budget_holds_more_than_itself_and_is_kept(rig):
    server = rig.serve("--size", "64M", "--memory", "16M", "--compress", "lz4")
    disk, data = server.connect(), text(32 * MIB)
    for at in range(0, len(data), MIB):
        disk.pwrite(data[at : at + MIB], at)
        assert server.memfd_bytes() < 17 * MIB
    assert get(disk, len(data)) == data and server.memfd_bytes() < 17 * MIB
    assert server.status()["memory_bytes"] == 16 * MIB and "nearly full" not in server.log


def test_a_burst_is_compressed_early_but_pages_that_keep_being_written_are_not(rig):
    server = rig.serve("--size", "64M", "--memory", "16M", "--compress", "lz4", "--delay", "1h")
    disk, data = server.connect(), text(8 * MIB)
    put(disk, data)
    wait_until(lambda: server.status()["compression"]["original_bytes"] > 3 * MIB, "the head start")
    for _ in range(10):
        put(disk, data)
    assert server.status()["stores"][0]["written_bytes"] < 2 * len(data)
    assert server.status()["compression"]["raw_bytes"] == len(data)


def test_by_default_it_has_room_for_data_that_does_not_compress(rig):
    server = rig.serve("--size", "16M", "--compress", "zstd", *QUICK)
    for seed in 1, 2:
        put(server.connect(), noise(16 * MIB, seed))
        assert settled(server)["ratio"] > 0.99
    assert get(server.connect(), 16 * MIB) == noise(16 * MIB, 2)
    assert server.status()["fill_ratio"] is None and "nearly full" not in server.log


def test_random_data_fills_it_after_a_warning_and_it_can_still_be_read_and_emptied(rig):
    server = rig.serve("--size", "64M", "--memory", "8M", "--compress", "lz4", *QUICK)
    disk, first = server.connect(), noise(7 * MIB)
    put(disk, first)
    wait_until(lambda: "warning: memory is nearly full" in server.log, "the warning")
    assert 0.9 < server.status()["fill_ratio"] < 1 and "nearly full" in weir("status").stdout
    data = bytearray(first + fill_with_noise(disk, len(first)))
    assert 7.25 * MIB < len(data) < 8 * MIB and server.status()["state"] == "serving"
    assert server.log.count("nearly full") == 1 and get(disk, len(data)) == data

    disk.pwrite(b"over", 5000)
    data[5000:5004] = b"over"
    for offset, length in (100, 1000), (40 * KIB, 4 * KIB), (MIB + 512, MIB):
        disk.trim(length, offset)
        data[offset : offset + length] = bytes(length)
    disk.pwrite(noise(512 * KIB), 32 * MIB)
    kill(worker_of(server))
    assert get(server.connect(), len(data)) == data


def test_pages_that_each_need_a_leaf_of_the_map_stay_within_the_budget(rig):
    server = rig.serve("--size", "1T", "--memory", "8M", "--compress", "lz4", "--delay", "1h", "--store-timeout", "1s")
    disk, count = server.connect(), 0
    with pytest.raises(nbd.Error) as refusal:
        while True:
            disk.pwrite(noise(4 * KIB, count), count * 16 * MIB)
            count += 1
    status = server.status()
    assert refusal.value.errnum == errno.ENOSPC and count > 900
    assert status["resident_bytes"] <= 8 * MIB and status["stores"][0]["errors"] == 0
    assert all(disk.pread(4 * KIB, at * 16 * MIB) == noise(4 * KIB, at) for at in range(count))


def test_a_full_overlay_loses_nothing_to_small_zeroes_and_can_be_emptied(rig):
    data = bytearray(noise(16 * MIB, 7))
    options = "--overlay", "--compress", "lz4", "--memory", "2M", "--store-timeout", "300ms"
    disk = rig.serve(rig.image("base.img", bytes(data)), *options, *QUICK).connect()
    written = fill_with_noise(disk)
    with pytest.raises(nbd.Error) as refusal:
        for offset in range(8 * MIB, 16 * MIB, 4 * KIB):
            disk.zero(512, offset)
            data[offset : offset + 512] = bytes(512)
    assert refusal.value.errnum == errno.ENOSPC and get(disk, len(written)) == written
    disk.trim(4 * MIB, 0)
    disk.pwrite(data[:MIB], 0)
    assert disk.pread(MIB, 0) == data[:MIB] and disk.pread(8 * MIB, 8 * MIB) == data[8 * MIB :]


def test_what_does_not_fit_is_spilled_compressed(rig):
    server = rig.serve("--size", "32M", "--memory", "2M", "--compress", "zstd", "--spill", rig.folder, *QUICK)
    disk, data = server.connect(), bytearray(text(16 * MIB) + noise(4 * MIB))
    put(disk, bytes(data))
    chance = random.Random(1)
    for _ in range(200):
        offset = chance.randrange(len(data) - 700)
        data[offset : offset + 700] = chance.randbytes(700)
        disk.pwrite(bytes(data[offset : offset + 700]), offset)
    kill(worker_of(server))
    found, disk = settled(server), server.connect()
    assert found["spilled_original_bytes"] > max(12 * MIB, 1.5 * found["spilled_bytes"])
    assert get(disk, len(data)) == data and server.memfd_bytes() < 3 * MIB and server.status()["fill_ratio"] is None
    [spill] = [link for link in Path(f"/proc/{server.pid}/fd").iterdir() if ".weir-spill-" in os.readlink(link)]
    disk.trim(32 * MIB, 0)
    wait_until(lambda: spill.stat().st_blocks * 512 < 2 * MIB, "the spill file to be emptied")


def test_a_damaged_unit_is_an_error_until_it_is_written_again(rig):
    server = rig.serve("--size", "1M", "--compress", "lz4", "--store-timeout", "100ms", *QUICK)
    disk, data = server.connect(), noise(64 * KIB)
    disk.pwrite(data, 0)
    settled(server)
    [heap] = [link for link in Path(f"/proc/{server.pid}/fd").iterdir() if "weir-compressed" in os.readlink(link)]
    with heap.open("r+b", buffering=0) as memory:
        memory.seek(memory.read(4 * MIB).index(data[:64]))
        memory.write(b"rot")
    disk.pwrite(data[:4096], 0)
    settled(server)
    with pytest.raises(nbd.Error, match="Input/output error"):
        disk.pread(4096, 4096)
    assert disk.pread(4096, 0) == data[:4096] and disk.pread(32 * KIB, 32 * KIB) == data[32 * KIB :]
    assert server.status()["compression"]["checksum_errors"] > 0
    disk.pwrite(data, 0)
    settled(server)
    assert disk.pread(len(data), 0) == data


@pytest.mark.parametrize("spills", [False, True])
def test_its_size_and_memory_change_while_it_runs(rig, spills):
    spill = ["--spill", rig.folder] if spills else []
    server = rig.serve("--size", "8M", "--memory", "8M", "--compress", "lz4", *spill, *QUICK)
    data = text(8 * MIB)
    put(server.connect(), data)
    weir("set", server.name, "--size", "1G", "--memory", "24M")
    put(server.connect(), noise(8 * MIB), 1016 * MIB)
    settled(server)
    if spills:
        weir("set", server.name, "--memory", "2M")
        wait_until(lambda: server.status()["resident_bytes"] < 2 * MIB, "the rest to be spilled")
    else:
        assert "would not fit" in weir("set", server.name, "--memory", "8M", status=1).stderr
        weir("set", server.name, "--memory", "13M")
    kill(worker_of(server))
    disk = server.connect()
    assert get(disk, len(data)) == data and disk.pread(8 * MIB, 1016 * MIB) == noise(8 * MIB)
    assert server.status()["memory_bytes"] == (2 if spills else 13) * MIB


def test_an_overlay_compresses_its_changes_and_goes_on_caching_its_base(rig):
    base, changes = noise(16 * MIB + 1000), text(12 * MIB)
    server = rig.serve(rig.image("base.img", base), "--overlay", "--compress", "lz4", "--memory", "8M", *QUICK)
    disk = server.connect()
    put(disk, changes, len(base) - len(changes))
    assert settled(server)["ratio"] > 2.5
    disk.pread(4096, 0)
    assert disk.pread(MIB, len(base) - MIB) == changes[-MIB:]
    wait_until(lambda: 0 < server.status()["compression"]["raw_bytes"] < 512 * KIB, "only the base to stay cached")
    assert get(disk, len(base)) == base[: -len(changes)] + changes
    weir("reset", server.name)
    assert get(disk, len(base)) == base and server.status()["compression"]["compressed_bytes"] == 0


def test_a_compressed_disk_has_snapshots_and_clones_that_compress(rig):
    server = rig.serve("--size", "32M", "--compress", "zstd", *QUICK)
    data, changes = text(4 * MIB), text(16 * MIB, 2)
    put(server.connect(), data)
    settled(server)
    before = snapshot(rig, server.name)
    copy = clone(rig, server.name, "--compress", "lz4", "--memory", "8M")
    put(server.connect(), noise(MIB))
    put(copy.connect(), changes, 2 * MIB)
    kill(copy.status()["worker_pid"])
    changes += fill_with_noise(copy.connect(), 18 * MIB)
    assert get(before.connect(), len(data)) == data
    assert get(copy.connect(), 2 * MIB + len(changes)) == data[: 2 * MIB] + changes
    assert copy.status()["resident_bytes"] < 7 * MIB + 256 * KIB and copy.status()["fill_ratio"] > 0.9


def test_each_disk_of_a_config_file_chooses(rig):
    config = rig.folder / "weir.conf"
    config.write_text("[disk one]\nsize = 8M\ncompress = zstd\n[disk two]\nsize = 8M\ncompress = off\n")
    server = rig.serve("--config", config)
    for name in "one", "two":
        put(server.connect(name), noise(8 * MIB))
    assert server.status("one")["compression"]["algorithm"] == "zstd" and server.status("two")["compression"] is None


@pytest.mark.parametrize(
    "options, words",
    [
        ("--size 8M --compress gzip", "choose lz4, zstd or off"),
        ("--size 8M --compress lz4 --wired", "--wired cannot work with --compress"),
        ("--size 8M --compress lz4 --memory 512K", "too small for --compress"),
        ("disk.img --size 8M --compress lz4", "--compress is for a memory disk or an --overlay"),
    ],
)
def test_refusals(rig, options, words):
    assert words in weir("serve", *options.split(), status=2, cwd=rig.folder).stderr


@needs_devices
def test_a_mount_that_could_run_out_needs_spill_or_overcommit(rig):
    options = "--size", "64M", "--memory", "16M", "--compress", "zstd"
    assert "--overcommit" in weir("mount", *options, rig.folder, status=2).stderr
    disk = mount(rig, *options, "--overcommit")
    (disk.directory / "file").write_bytes(text(32 * MIB))
    run("sync", "-f", disk.directory)
    assert run("dd", f"if={disk.directory}/file", "iflag=direct", "bs=1M").stdout.encode() == text(32 * MIB)
    disk.stop()
