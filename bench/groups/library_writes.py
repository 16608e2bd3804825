"""Threads writing one disk through libweir, against memcpy"""

import os
from collections import defaultdict
from collections.abc import Iterator

from bench.figures import Bench, Figure, Unavailable, at_least, ratio
from harness import GIB, KIB, WEIR, Word, run

TARGETS = {4 * KIB: at_least(0.55), 64 * KIB: at_least(0.8)}  # for two threads, by the length of a write


def measure_disk(bench: Bench, kind: str, *options: Word) -> Iterator[Figure]:
    seconds = bench.runtime_seconds / 10
    command: list[Word] = [WEIR.parent / "bench/library_writes", bench.rounds, str(seconds), *options]
    speeds: dict[tuple[str, int, int], list[float]] = defaultdict(list)
    for line in run(*command, timeout=None).stdout.splitlines():
        side, length, threads, speed = line.split()
        speeds[side, int(length), int(threads)].append(float(speed))
    for size, target in TARGETS.items():
        for count, name in (1, "one thread"), (2, "two threads"):
            label = f"{kind}: {size // KIB} KiB random, {name}"
            ours, theirs = speeds["weir", size, count], speeds["memcpy", size, count]
            yield ratio(label, ours, theirs, "GiB/s", target if count == 2 else None)


def measure(bench: Bench) -> Iterator[Figure]:
    if len(os.sched_getaffinity(0)) < 2:
        raise Unavailable("two threads need two cores")
    yield from measure_disk(bench, "Memory disk", "--size", GIB)
    yield from measure_disk(bench, "With a spill file", "--size", GIB, "--memory", "2G", "--spill", bench.rig.folder)
    # All of the disk can be dirty, and stays so, which keeps the store's speed out of the figure.
    yield from measure_disk(bench, "Cache", bench.rig.image("disk.img", GIB), "--memory", "8G", "--delay", "10m")
