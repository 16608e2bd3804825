"""Databases on ext4 under deferred durability, on a modelled volume of 100 MB/s and 2 ms"""

import contextlib
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import kernel
from bench.caches import model
from bench.figures import Bench, Figure, Unavailable, at_least
from bench.groups.deferred import deferred_options
from harness import MIB, Rig, run, weir

VOLUME_BYTES = 512 * MIB


def mount_bare(rig: Rig) -> Path:
    device = kernel.device_over_nbd(rig, model(rig, VOLUME_BYTES))
    run("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", device)
    return kernel.mount_new_folder(rig, device)


def mount_deferred(bench: Bench) -> Path:
    place = bench.rig.folder / "deferred"
    place.mkdir()
    weir("mount", model(bench.rig, VOLUME_BYTES).uri, "--mkfs", *deferred_options(bench), place)
    bench.rig.callback(weir, "stop", "--force", place)
    return place


def sqlite_commits_per_second(place: Path, syncs: bool, seconds: float) -> float:
    with contextlib.closing(sqlite3.connect(place / "rows.db", isolation_level=None)) as database:
        database.execute(f"pragma synchronous = {'full' if syncs else 'off'}")
        database.execute("create table if not exists rows (number integer primary key, body blob)")
        count, start = 0, time.monotonic()
        while time.monotonic() - start < seconds:
            database.execute("insert into rows (body) values (randomblob(100))")
            count += 1
        return count / (time.monotonic() - start)


def postgres(program: str, *arguments: str | Path, status: int | None = 0) -> str:
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    return run(programs / program, *arguments, user="nobody", cwd="/", timeout=300, status=status).stdout


def start_postgres(place: Path, syncs: bool) -> Path:
    """Listens only on a socket in its own folder, which it returns. It ends by itself if its disk fails."""
    folder = place / "postgres"
    options = f"-c listen_addresses= -k {folder} -c fsync={'on' if syncs else 'off'} -c max_wal_size=128MB"
    postgres("pg_ctl", "-D", folder, "-l", folder / "log", "-o", f"{options} -c restart_after_crash=off", "start")
    return folder


@contextlib.contextmanager
def running_postgres(place: Path, syncs: bool) -> Iterator[Path]:
    folder = start_postgres(place, syncs)
    try:
        yield folder
    finally:
        postgres("pg_ctl", "-D", folder, "stop")


def create_postgres(place: Path) -> None:
    (place / "postgres").mkdir()
    shutil.chown(place / "postgres", "nobody")
    postgres("initdb", "--no-sync", "-D", place / "postgres")
    with running_postgres(place, syncs=False) as socket_folder:
        postgres("pgbench", "-h", socket_folder, "--initialize", "postgres")
    run("sync", "-f", place)


def pgbench_per_second(place: Path, syncs: bool, seconds: float) -> float:
    with running_postgres(place, syncs) as socket_folder:
        report = postgres("pgbench", "-h", socket_folder, "-n", "-T", str(max(1, round(seconds))), "postgres")
    run("sync", "-f", place)
    return float(re.findall(r"tps = ([\d.]+)", report)[0])


def measure(bench: Bench) -> Iterator[Figure]:
    if os.geteuid() != 0:
        raise Unavailable("it needs root, to mount")
    bench.rig.folder.chmod(0o711)
    ours, bare, tmpfs = mount_deferred(bench), mount_bare(bench.rig), kernel.tmpfs(bench.rig)
    for place in ours, bare, tmpfs:
        create_postgres(place)

    peers = [("the bare volume", bare, True), ("the bare volume, fsync off", bare, False), ("tmpfs", tmpfs, True)]
    for name, job in ("SQLite, a commit a row", sqlite_commits_per_second), ("pgbench, one client", pgbench_per_second):
        for peer_name, place, syncs in peers:
            target = at_least(20) if job is sqlite_commits_per_second and (place, syncs) == (bare, True) else None
            seconds = bench.runtime_seconds
            measures = partial(job, ours, True, seconds), partial(job, place, syncs, seconds)
            yield bench.compare(f"{name}: against {peer_name}", *measures, "commits/s", target)
