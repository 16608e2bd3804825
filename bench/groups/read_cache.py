"""A read cache on a modelled SSD of 1 GB/s and 100 us, before a volume of 100 MB/s and 2 ms"""

import os
import random
from collections.abc import Iterator
from functools import partial

from bench.caches import model, model_ssd
from bench.figures import Bench, Figure, at_most
from bench.fio import Job, nbd_target
from harness import KIB, MIB, Server, WeirServer

MEMORY_BYTES = 8 * MIB
WORKING_SET_BYTES = 16 * MEMORY_BYTES
SSD_BYTES, SCAN_BYTES = 192 * MIB, 512 * MIB
PIECE_BYTES = 32 * KIB


def read_from_store(server: WeirServer) -> int:
    return int(server.status()["stores"][0]["read_bytes"])


def percent_from_store(server: WeirServer) -> float:
    """Reads the working set once, in random order."""
    disk, before = server.connect(), read_from_store(server)
    offsets = range(0, WORKING_SET_BYTES, PIECE_BYTES)
    for offset in random.sample(offsets, len(offsets)):
        disk.pread(PIECE_BYTES, offset)
    return 100 * (read_from_store(server) - before) / WORKING_SET_BYTES


def fill(store: Server) -> None:
    disk, piece = store.connect(), os.urandom(4 * MIB)
    for offset in range(0, WORKING_SET_BYTES, len(piece)):
        disk.pwrite(piece, offset)


def scan(server: WeirServer) -> None:
    disk = server.connect()
    for offset in range(WORKING_SET_BYTES, WORKING_SET_BYTES + SCAN_BYTES, MIB):
        disk.pread(MIB, offset)


def measure(bench: Bench) -> Iterator[Figure]:
    store, ssd = model(bench.rig, WORKING_SET_BYTES + SCAN_BYTES), model_ssd(bench.rig, SSD_BYTES)
    fill(store)
    start = partial(bench.rig.serve, store.uri, "--read-cache", ssd.uri, "--memory", MEMORY_BYTES)
    server = start()
    percent_from_store(server)
    label = "16 times --memory: read from the volume"
    yield Figure(f"{label}, second pass", [percent_from_store(server)], "%", at_most(5))
    server.stop()
    server = start()
    yield Figure(f"{label}, after a restart", [percent_from_store(server)], "%", at_most(5))
    scan(server)
    yield Figure(f"{label}, after a scan", [percent_from_store(server)], "%", at_most(5))

    job = Job("randread", 4 * KIB, 1)
    ours, bare_store, bare_ssd = (
        partial(job.requests_per_second, nbd_target(side.uri), WORKING_SET_BYTES, bench.runtime_seconds / 2)
        for side in (server, store, ssd)
    )
    yield bench.compare(f"{job}, against the bare volume", ours, bare_store, "requests/s")
    yield bench.compare(f"{job}, against the SSD alone", ours, bare_ssd, "requests/s")
