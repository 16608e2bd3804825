"""Databases on ext4 with a write log on a modelled SSD, before a volume of 100 MB/s and 2 ms"""

import os
import re
import select
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench import caches
from bench.figures import Bench, Figure, Unavailable, at_least, at_most
from bench.groups import deferred_databases as databases
from harness import MIB, Rig, Server, wait_until, weir

SSD_BYTES, MEMORY_BYTES = 256 * MIB, 128 * MIB


def mount(rig: Rig, place: Path, volume: Server, ssd: Server, *options: str) -> Path:
    place.mkdir(exist_ok=True)
    weir("mount", volume.uri, "--write-log", ssd.uri, "--memory", MEMORY_BYTES, *options, place)
    rig.callback(weir, "stop", "--force", place, status=None)
    return place


def power_on(rig: Rig, volume: Path, ssd: Path) -> list[Server]:
    """A kill of these keeps, drops or tears each write that was not flushed."""
    model = partial(rig.model_disk, volatile="mixed")
    return [
        model(volume, caches.MODEL_BYTES_PER_SECOND, caches.MODEL_LATENCY_SECONDS, socket=rig.folder / "volume.sock"),
        model(ssd, caches.SSD_BYTES_PER_SECOND, caches.SSD_LATENCY_SECONDS, socket=rig.folder / "ssd.sock"),
    ]


def run_pgbench_into_a_cut(place: Path, disks: list[Server], seconds: float) -> int:
    """Returns how many commits pgbench was told of."""
    folder = databases.start_postgres(place, syncs=True)
    postmaster = os.pidfd_open(int((folder / "postmaster.pid").read_text().split()[0]))
    with ThreadPoolExecutor() as pool:
        report = pool.submit(databases.postgres, "pgbench", "-h", folder, "-n", "-T", "100", "postgres", status=None)
        time.sleep(seconds)
        for disk in disks:
            disk.freeze()
        for disk in disks:
            disk.kill()
        weir("stop", "--force", place)
    wait_until(lambda: select.select([postmaster], [], [], 0)[0], "PostgreSQL to give up")
    os.close(postmaster)
    return int(re.findall(r"actually processed: (\d+)", report.result())[0])


def commits_lost_at_a_cut(rig: Rig, seconds: float) -> int:
    images = caches.image_in_ram(rig, databases.VOLUME_BYTES), caches.image_in_ram(rig, SSD_BYTES)
    volume, ssd = power_on(rig, *images)
    place = mount(rig, rig.folder / "cut", volume, ssd, "--mkfs")
    databases.create_postgres(place)
    reported = run_pgbench_into_a_cut(place, [volume, ssd], seconds)
    assert reported > 0
    volume, ssd = power_on(rig, *images)
    mount(rig, place, volume, ssd)
    # The old server has ended, but its process id stays in use until it has been reaped.
    for lock in [*place.glob("postgres/postmaster.pid"), *place.glob("postgres/.s.PGSQL.*.lock")]:
        lock.unlink()
    with databases.running_postgres(place, syncs=True) as folder:
        rows = databases.postgres("psql", "-h", folder, "-Atc", "select count(*) from pgbench_history", "postgres")
    return max(0, reported - int(rows))


def measure(bench: Bench) -> Iterator[Figure]:
    if os.geteuid() != 0:
        raise Unavailable("it needs root, to mount")
    rig, seconds = bench.rig, bench.runtime_seconds
    rig.folder.chmod(0o711)
    volume, ssd = caches.model(rig, databases.VOLUME_BYTES), caches.model_ssd(rig, SSD_BYTES)
    places = mount(rig, rig.folder / "logged", volume, ssd, "--mkfs"), databases.mount_bare(rig)
    for place in places:
        databases.create_postgres(place)
    for name, job, target in (
        ("pgbench, one client", databases.pgbench_per_second, at_least(3)),
        ("SQLite, a commit a row", databases.sqlite_commits_per_second, None),
    ):
        ours, bare = (partial(job, place, True, seconds) for place in places)
        yield bench.compare(f"{name}: against the bare volume", ours, bare, "commits/s", target)
    lost = commits_lost_at_a_cut(rig, seconds)
    yield Figure("pgbench: reported commits that a power cut lost", [lost], "commits", at_most(0))
