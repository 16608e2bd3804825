"""Work on a mounted memory disk, against ext4 on a loop device on tmpfs"""

import contextlib
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench import kernel
from bench.commits import count_per_commit, sqlite_commits_per_second
from bench.figures import Bench, Figure, Unavailable, at_least
from bench.fio import Job
from devices import mount, what_is_missing
from harness import GIB, KIB, MIB, ROOT, run

DISK_BYTES = GIB
FILE_BYTES = 128 * MIB
FIO_JOBS = [
    (Job("randread", 4 * KIB, 32), "direct", ["--ioengine=io_uring", "--direct=1"]),
    (Job("randwrite", 4 * KIB, 1), "buffered, an fsync each", ["--fsync=1"]),
    (Job("write", MIB, 1), "buffered, an fsync each 32", ["--fsync=32"]),
]
SOURCES = ["-C", str(ROOT), "src", "include", "-C", "/usr/include", "linux"]


@contextlib.contextmanager
def busy_task() -> Iterator[None]:
    with subprocess.Popen(["sha1sum", "/dev/zero"]) as task:
        try:
            yield
        finally:
            task.kill()


def fio(job: Job, options: list[str], seconds: float, place: Path) -> float:
    # fio reads a colon or a backslash in a file's name as syntax, so it runs in the folder.
    return job.requests_per_second([*options, "--filename=fio"], FILE_BYTES, seconds, run=partial(run, cwd=place))


def trees_per_minute(archive: Path, builds: bool, place: Path) -> float:
    """Unpacks the archive, perhaps compiles a part of it, and removes it, with a sync after each half."""
    tree = place / "tree"
    tree.mkdir()
    start = time.monotonic()
    run("tar", "--extract", f"--file={archive}", cwd=tree)
    if builds:
        sources = sorted(path.relative_to(tree) for path in tree.glob("src/core/cache/*.c"))
        run(
            "gcc", "-D_GNU_SOURCE", "-Isrc", "-Iinclude", "-g", "-save-temps=obj", "-r", "-o", "out", *sources, cwd=tree
        )
    run("sync", "-f", place)
    shutil.rmtree(tree)
    run("sync", "-f", place)
    return 60 / (time.monotonic() - start)


def measure(bench: Bench) -> Iterator[Figure]:
    if missing := what_is_missing():
        raise Unavailable(missing)
    disk = mount(bench.rig, "--size", DISK_BYTES, "--via", "fuse")
    peer_device, peer = kernel.ext4_on_tmpfs(bench.rig, DISK_BYTES)
    seconds = bench.runtime_seconds / 2

    def sides(work: Callable[[Path], float]) -> tuple[Callable[[], float], Callable[[], float]]:
        return partial(work, disk.directory), partial(work, peer)

    commits = partial(sqlite_commits_per_second, syncs=True, seconds=seconds)
    yield bench.compare("SQLite, a commit a row", *sides(commits), "commits/s", at_least(0.9))
    with busy_task():
        yield bench.compare("The same, beside a task that keeps one core busy", *sides(commits), "commits/s")
    yield from count_per_commit((disk.device, disk.directory), (peer_device, peer))

    for job, manner, options in FIO_JOBS:
        yield bench.compare(f"fio: {job}, {manner}", *sides(partial(fio, job, options, seconds)), "requests/s")

    archive = kernel.tmpfs(bench.rig) / "sources.tar"
    run("tar", "--create", f"--file={archive}", *SOURCES)
    for label, builds in ("Untar and remove", False), ("Untar, build and remove", True):
        yield bench.compare(label, *sides(partial(trees_per_minute, archive, builds)), "trees/min")

    # The peer sends no discards either, and so never returns a deleted file's memory.
    keeping = mount(bench.rig, "--size", DISK_BYTES, "--via", "fuse", "-o", "nodiscard")
    ours, theirs = (partial(trees_per_minute, archive, False, place) for place in (keeping.directory, peer))
    yield bench.compare("Untar and remove, with -o nodiscard", ours, theirs, "trees/min")
