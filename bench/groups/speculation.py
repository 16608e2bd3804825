"""Read-ahead, --preload and --warm-start, on a modelled volume of 100 MB/s and 2 ms"""

import random
import statistics
import time
from collections.abc import Iterator
from functools import partial

from bench.caches import MODEL_BYTES_PER_SECOND, model
from bench.figures import Bench, Figure, at_least, at_most
from harness import GIB, KIB, MIB, Rig, Server, WeirServer

STORE_BYTES = 2 * GIB
RUN_COUNT, RUN_REQUEST_BYTES = 200, 32 * KIB
STREAM_BYTES = 128 * MIB
MISS_COUNT = 200
HOT_COUNT, HOT_REQUEST_BYTES, WARMING_SECONDS = 3000, 8 * KIB, 1.5
MOST_ROUNDS = 2


def store_read_bytes(server: WeirServer) -> int:
    return int(server.status()["stores"][0]["read_bytes"])


def short_runs_excess(server: WeirServer, chance: random.Random) -> float:
    disk, asked_bytes = server.connect(), 0
    for start in chance.sample(range(STREAM_BYTES, STORE_BYTES, 4 * MIB), RUN_COUNT):
        for step in range(chance.randint(2, 6)):
            asked_bytes += len(disk.pread(RUN_REQUEST_BYTES, start + step * RUN_REQUEST_BYTES))
    return store_read_bytes(server) / asked_bytes


def stream_share(server: WeirServer) -> float:
    disk, start = server.connect(), time.monotonic()
    for offset in range(0, STREAM_BYTES, RUN_REQUEST_BYTES):
        disk.pread(RUN_REQUEST_BYTES, offset)
    return STREAM_BYTES / (time.monotonic() - start) / MODEL_BYTES_PER_SECOND


def median_miss_ms(rig: Rig, *options: str) -> float:
    server = rig.serve(model(rig, STORE_BYTES).uri, "--memory", "512M", *options)
    disk, waits = server.connect(), []
    for offset in random.Random(1).sample(range(GIB, STORE_BYTES, 8 * KIB), MISS_COUNT):
        start = time.monotonic()
        disk.pread(4 * KIB, offset)
        waits.append(time.monotonic() - start)
    server.stop()
    return 1000 * statistics.median(waits)


def hot_set_missed_percent(rig: Rig, store: Server, hot: list[int]) -> float:
    server = rig.serve(store.uri, "--memory", "64M", "--warm-start")
    time.sleep(WARMING_SECONDS)
    disk, before_bytes = server.connect(), store_read_bytes(server)
    for offset in hot:
        disk.pread(HOT_REQUEST_BYTES, offset)
    missed_bytes = store_read_bytes(server) - before_bytes
    server.stop()
    return 100 * missed_bytes / (HOT_REQUEST_BYTES * len(hot))


def measure(bench: Bench) -> Iterator[Figure]:
    rig, rounds = bench.rig, range(min(bench.rounds, MOST_ROUNDS))
    # Debian's nbdkit aborts when a client leaves with reads in flight, so each server that may do so has its own.
    excesses, shares = [], []
    for seed in rounds:
        server = rig.serve(model(rig, STORE_BYTES).uri, "--memory", "128M")
        excesses.append(short_runs_excess(server, random.Random(seed)))
        shares.append(stream_share(server))
        server.stop()
    yield Figure("Short sequential runs: store reads over client reads", excesses, "x", at_most(1.25))
    yield Figure("A long stream after them: share of the bandwidth", shares, "x", at_least(0.95))

    busy, idle = partial(median_miss_ms, rig, "--preload"), partial(median_miss_ms, rig)
    yield bench.compare("A miss beside --preload, over one at the idle store", busy, idle, "ms", at_most(2))

    store = model(rig, STORE_BYTES)
    hot = random.Random(1).sample(range(0, STORE_BYTES, HOT_REQUEST_BYTES), HOT_COUNT)
    yield Figure("The hot set that misses 1.5 s after a cold start", [hot_set_missed_percent(rig, store, hot)], "%")
    missed = [hot_set_missed_percent(rig, store, hot) for _ in rounds]
    yield Figure("The hot set that misses 1.5 s after a warm start", missed, "%", at_most(5))
