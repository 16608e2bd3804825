"""Memory beyond the data itself, as the kernel counts it"""

import random
from collections.abc import Iterator

import nbd

from bench.figures import Bench, Figure, at_most
from harness import KIB, MIB, TIB, Server

PAGE = b"\xa5" * (4 * KIB)
DISK_TIB = 8


def scatter(server: Server, limit_bytes: int) -> int:
    """Writes single pages all over the disk, which is an index's worst case. Returns how many bytes it took."""
    disk, held_bytes = server.connect(), 0
    try:
        for page in random.Random(1).sample(range(DISK_TIB * TIB // len(PAGE)), limit_bytes // len(PAGE)):
            disk.pwrite(PAGE, page * len(PAGE))
            held_bytes += len(PAGE)
    except nbd.Error as error:
        if error.errno != "ENOSPC":
            raise
    disk.shutdown()
    return held_bytes


def arena_overhead_percent(server: Server, data_bytes: int) -> float:
    return 100 * (server.memfd_bytes() - data_bytes) / data_bytes


def measure(bench: Bench) -> Iterator[Figure]:
    server = bench.rig.serve("--size", f"{DISK_TIB}T", "--memory", "512M")
    yield Figure(f"Whole server, with an empty {DISK_TIB} TiB disk", [server.held_bytes() / MIB], "MiB")
    data_bytes = scatter(server, 512 * MIB)
    overhead = arena_overhead_percent(server, data_bytes)
    yield Figure("Descriptors and index, with a 512 MiB budget full", [overhead], "%", at_most(2))
    yield Figure("Whole server less the data, with that budget full", [(server.held_bytes() - data_bytes) / MIB], "MiB")
    server.stop()

    # An index sized for the budget, not for the data, would show here.
    for data_mib in 8, 80:
        server = bench.rig.serve("--size", f"{DISK_TIB}T", "--memory", "8G")
        overhead = arena_overhead_percent(server, scatter(server, data_mib * MIB))
        yield Figure(f"Descriptors and index, with {data_mib} MiB in an 8 GiB budget", [overhead], "%")
        server.stop()
