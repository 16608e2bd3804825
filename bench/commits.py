"""Commits rows to SQLite on a mount, and counts what each commit asks of the kernel."""

import contextlib
import re
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

from bench.figures import Figure, ratio
from devices import device_requests

COUNTED_COMMITS = 500
INSERT = "insert into rows (body) values (randomblob(100))"


@contextlib.contextmanager
def _open_database(place: Path, syncs: bool) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(place / "rows.db", isolation_level=None)) as database:
        database.execute(f"pragma synchronous = {'full' if syncs else 'off'}")
        database.execute("create table if not exists rows (number integer primary key, body blob)")
        yield database


def sqlite_commits_per_second(place: Path, syncs: bool, seconds: float) -> float:
    with _open_database(place, syncs) as database:
        count, start = 0, time.monotonic()
        while time.monotonic() - start < seconds:
            database.execute(INSERT)
            count += 1
        return count / (time.monotonic() - start)


def _counters(device: str) -> dict[str, int]:
    requests = device_requests(device)
    switches = re.findall(r"^ctxt (\d+)", Path("/proc/stat").read_text(), re.MULTILINE)
    return {
        "writes": requests.writes,
        "flushes": requests.flushes,
        "discards": requests.discards,
        "switches": int(switches[0]),
    }


def _per_commit(device: str, place: Path) -> dict[str, float]:
    with _open_database(place, syncs=True) as database:
        before = _counters(device)
        for _ in range(COUNTED_COMMITS):
            database.execute(INSERT)
        return {name: (count - before[name]) / COUNTED_COMMITS for name, count in _counters(device).items()}


def count_per_commit(weir: tuple[str, Path], peer: tuple[str, Path]) -> Iterator[Figure]:
    """Each side is a device and the folder where it is mounted."""
    ours, theirs = _per_commit(*weir), _per_commit(*peer)
    for name in "writes", "flushes", "discards":
        yield Figure(f"One commit's {name}", [ours[name]], "requests", None, [ours[name]], [theirs[name]], "requests")
    yield ratio("One commit's context switches", [ours["switches"]], [theirs["switches"]], "switches")
