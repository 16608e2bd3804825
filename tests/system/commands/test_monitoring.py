"""What `weir status` says, in each of its formats."""

import os
import re
import shutil
import signal

import pytest

from harness import KIB, MIB, ROOT, run, wait_until, weir

ODD_NAME = os.fsdecode('a "b" \\n,{c}\n\x1b[2J%s é'.encode())


def metrics(*name):
    lines = weir("status", *name, "--format", "prometheus").stdout.split("\n")
    return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line and line[0] != "#"}


def test_scattered_pages_are_forecast_to_take_longer_than_pages_in_a_row(rig):
    volume = rig.model_disk(rig.image("disk.img", 64 * MIB), 200e6, 0.001, requests_per_second=500)
    server = rig.serve(volume.uri, "--memory", "64M", "--delay", "1h")
    disk = server.connect()

    def forecast_and_sync(stride):
        for page in range(128):
            disk.pwrite(b"x" * 4096, page * stride * 4096)
        seconds = server.status()["sync_seconds"]
        weir("sync", server.name)
        return seconds

    forecast_and_sync(4)
    disk.pwrite(b"y" * 32 * MIB, 0)
    weir("sync", server.name)
    assert forecast_and_sync(4) > 3 * forecast_and_sync(1)


def test_the_second_line_says_how_much_is_unwritten_and_for_how_long(rig):
    server = rig.serve(rig.image("disk.img", 64 * MIB), "--memory", "64M", "--delay", "1h")
    disk = server.connect()

    def headline():
        return weir("status", server.name).stdout.splitlines()[1]

    assert "all is safe" in headline() and server.status()["sync_seconds"] == 0
    disk.pwrite(b"x" * 2 * MIB, 0)
    assert re.match(r"unwritten +2 MiB; .* not measured", headline()) and server.status()["sync_seconds"] is None

    def is_measured():
        disk.pwrite(b"y" * 8 * MIB, 0)
        disk.flush()
        return server.status()["drain_bytes_per_second"] > 0

    wait_until(is_measured)
    disk.pwrite(b"z" * 2 * MIB, 0)
    assert re.fullmatch(r"unwritten +2 MiB; a sync would take about [\d.]+[num]?s", headline())
    disk.zero(MIB, 16 * MIB)
    assert re.match(r"unwritten +2 MiB.*; a sync would take about ", headline())
    status = server.status()
    assert status["sync_seconds"] > 0
    assert status["behind_seconds"] > 0 and status["journal"] is None
    assert "memory disk" in weir("status", rig.serve("--size", "1M").name).stdout.splitlines()[1]


def test_compressed_memory_is_not_shown_as_a_spill(rig):
    options = "--size", "16M", "--memory", "4M", "--spill", rig.folder
    plain, compressed = rig.serve(*options), rig.serve(*options, "--compress", "lz4")
    assert re.search(r"^spill ", weir("status", plain.name).stdout, re.MULTILINE)
    assert re.search(r"^compressor +compressed memory", weir("status", compressed.name).stdout, re.MULTILINE)


def test_latency_tells_hits_from_a_slow_store(rig):
    store = rig.nbdkit("--filter=delay", "memory", "64M", "rdelay=100ms", "wdelay=100ms")
    server = rig.serve(store.uri, "--memory", "16M", "--delay", "1h")
    assert server.status()["latency"]["read"]["p50_seconds"] is None
    disk = server.connect()
    for _ in range(400):
        disk.pread(4 * KIB, 0)
    disk.pwrite(b"x" * 4 * KIB, 0)
    disk.flush()

    latency = server.status()["latency"]
    assert latency["read"]["p50_seconds"] < 0.09 < latency["read"]["p999_seconds"]
    assert 100 <= latency["read"]["count"] <= 530
    assert (latency["write"]["count"], latency["flush"]["count"]) == (1, 1)
    assert latency["flush"]["p50_seconds"] > 0.09
    assert re.search(r"^  flush +p50 .*, p99 .*, p99\.9 ", weir("status").stdout, re.MULTILINE)


def test_the_hit_ratio_counts_read_ahead_as_misses(rig):
    server = rig.serve(rig.image("disk.img", b"x" * 8 * MIB), "--memory", "32M")
    disk = server.connect()

    def read_all():
        for offset in range(0, 8 * MIB, 64 * KIB):
            disk.pread(64 * KIB, offset)
        found = re.search(r"hit ratio +([\d.]+)% recently; ([\d.]+)% overall", weir("status").stdout)
        return float(found[1]), float(found[2])

    assert max(read_all()) < 5
    recent, overall = read_all()
    assert recent > 45 and 45 < overall < 55
    assert metrics()[f'weir_recent_hit_bytes{{disk="{server.name}"}}'] > 0


def test_status_answers_while_writers_wait_for_a_dead_store(rig):
    store = rig.nbdkit("memory", "64M")
    server = rig.serve(store.uri, "--memory", "1M", "--store-timeout", "100ms")
    store.freeze()
    rig.callback(store.process.send_signal, signal.SIGCONT)
    flood = ["--name=flood", "--ioengine=nbd", f"--uri={server.uri}", "--rw=write", "--bs=64k", "--iodepth=32"]
    rig.spawn("fio", *flood, "--continue_on_error=all", "--time_based", "--runtime=60")
    wait_until(lambda: server.status()["state"] == "failing")
    assert server.status()["sync_seconds"] is None
    assert "not safe until" in weir("status").stdout.splitlines()[1]
    assert metrics()[f'weir_store_failing_seconds{{disk="{server.name}",store="{store.uri}",role="data"}}'] > 0


def test_metrics_agree_with_json_and_odd_names_stay_text(rig):
    server = rig.serve(rig.image(ODD_NAME, 8 * MIB), "--delay", "1h", name="odd")
    rig.serve(rig.image(os.fsdecode(b"latin\xe9"), MIB), name="latin")
    server.connect().pwrite(b"x" * 8 * KIB, 0)
    assert server.status()["stores"][0]["name"] == str(rig.folder / ODD_NAME)
    assert "\x1b" not in weir("status").stdout

    found = metrics()
    label = f"{rig.folder}/" + ODD_NAME.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    assert found[f'weir_store_errors_total{{disk="odd",store="{label}",role="data"}}'] == 0
    assert found[f'weir_store_errors_total{{disk="latin",store="{rig.folder}/latin\\\\xe9",role="data"}}'] == 0
    assert found['weir_dirty_bytes{disk="odd"}'] == found['weir_written_bytes_total{disk="odd"}'] == 8 * KIB
    assert found['weir_request_seconds_count{disk="odd",operation="write"}'] == found['weir_up{disk="latin"}'] == 1
    assert all('disk="odd"' in series for series in metrics("odd"))


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, from Debian's prometheus package")
def test_promtool_accepts_the_metrics(rig):
    run("promtool", "check", "metrics", input=weir("status", "--format", "prometheus").stdout)
    for server in rig.serve(rig.image(ODD_NAME, MIB)), rig.serve("--size", "1M", "--spill", rig.folder):
        disk = server.connect()
        disk.pwrite(disk.pread(4 * KIB, 0), 0)
        disk.flush()
    run("promtool", "check", "metrics", input=weir("status", "--format", "prometheus").stdout)


def test_the_manual_lists_every_key_and_metric(rig):
    manual = (ROOT / "docs/reference/monitoring.md").read_text()
    status = rig.serve(rig.image("disk.img", MIB), "--preload").status()
    names = [*status, *status["stores"][0], *status["latency"]["read"], *status["preload"]]
    names += re.findall(r"^# TYPE weir_(\w+)", weir("status", "--format", "prometheus").stdout, re.MULTILINE)
    assert [name for name in names if f"`{name}`" not in manual] == []
