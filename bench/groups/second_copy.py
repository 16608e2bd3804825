"""What the page cache's second copy of a file on a memory disk costs"""

import random
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from bench import kernel
from bench.figures import Bench, Figure, Unavailable, at_least
from bench.fio import Job
from cgroups import memory_cgroup
from devices import mount, what_is_missing
from harness import GIB, KIB, MIB, Rig, Word, run

DATA_BYTES = GIB
DISK_BYTES = DATA_BYTES * 35 // 32  # with room for the file system's tables
LIMIT_BYTES = DATA_BYTES * 5 // 4
HOT_BYTES = 32 * MIB


def seconds_of_dd(wrapper: Sequence[Word], *operands: str) -> float:
    start = time.monotonic()
    run(*wrapper, "dd", "bs=1M", f"count={DATA_BYTES // MIB}", *operands)
    return time.monotonic() - start


def make_source(rig: Rig) -> Path:
    """The data is not zeroes, which a memory disk would not keep."""
    source, piece = kernel.tmpfs(rig) / "source", random.Random(1).randbytes(MIB)
    with source.open("wb") as file:
        file.writelines(piece for _ in range(DATA_BYTES // MIB))
    return source


def write_and_read(rig: Rig, source: Path, server: Sequence[Word], user: Sequence[Word]) -> float:
    """The MB/s of the two together, on a new disk. The server and its user are each started through a wrapper."""
    disk = mount(rig, "--size", DISK_BYTES, "--memory", DISK_BYTES, wrapper=server)
    path = disk.directory / "file"
    seconds = seconds_of_dd(user, f"if={source}", f"of={path}", "conv=fsync")
    seconds += seconds_of_dd(user, f"if={path}", "of=/dev/null")
    disk.stop()
    return DATA_BYTES / 1e6 / seconds


def compare_dropped_copy(bench: Bench) -> Figure:
    """What a file's user would pay if its copy had been taken for idle, and dropped."""
    disk = mount(bench.rig, "--size", 2 * HOT_BYTES)
    run("dd", "if=/dev/urandom", "of=file", "bs=1M", f"count={HOT_BYTES // MIB}", "conv=fsync", cwd=disk.directory)

    def read(drops: bool) -> float:
        run("dd", "if=file", "of=/dev/null", "bs=1M", cwd=disk.directory)
        target = ["--filename=file", f"--invalidate={drops:d}"]
        return Job("randread", 4 * KIB, 1).requests_per_second(target, HOT_BYTES, run=partial(run, cwd=disk.directory))

    label = "4 KiB random reads of a file whose copy was dropped, against one that kept it"
    return bench.compare(label, partial(read, True), partial(read, False), "requests/s")


def measure(bench: Bench) -> Iterator[Figure]:
    if missing := what_is_missing():
        raise Unavailable(missing)
    try:
        for_both, for_user = (memory_cgroup(bench.rig, limit) for limit in (LIMIT_BYTES, LIMIT_BYTES - DISK_BYTES))
    except OSError as error:
        raise Unavailable(f"cannot make a memory cgroup: {error}") from error

    work = partial(write_and_read, bench.rig, make_source(bench.rig))
    unlimited = partial(work, [], [])
    unlimited()  # A virtual machine is slow to touch its memory for the first time.
    for label, limited in (
        ("Write and read back in a cgroup of 1.25 times the data, against no limit", partial(work, for_both, for_both)),
        ("The same room for the page cache, with the server outside the cgroup", partial(work, [], for_user)),
    ):
        yield bench.compare(label, limited, unlimited, "MB/s", at_least(0.8))
    yield compare_dropped_copy(bench)
