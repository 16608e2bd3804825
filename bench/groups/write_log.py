"""A write log on a modelled SSD of 1 GB/s and 100 us, before a volume of 100 MB/s and 2 ms"""

from collections.abc import Iterator
from functools import partial

from bench.caches import model, model_ssd
from bench.figures import Bench, Figure, at_least
from bench.groups.deferred import HOT_BYTES, STREAM_BYTES, commits_per_second, stream_share
from harness import MIB

SSD_BYTES, MEMORY_BYTES = 256 * MIB, 64 * MIB


def measure(bench: Bench) -> Iterator[Figure]:
    rig = bench.rig
    log = model_ssd(rig, SSD_BYTES)
    server = rig.serve(model(rig, STREAM_BYTES).uri, "--write-log", log.uri, "--memory", MEMORY_BYTES)
    ours, ssd, bare = (
        partial(commits_per_second, side, bench.runtime_seconds)
        for side in (server, model_ssd(rig, HOT_BYTES), model(rig, HOT_BYTES))
    )
    yield bench.compare("4 KiB write and flush, against the SSD alone", ours, ssd, "commits/s", at_least(0.6))
    yield bench.compare("4 KiB write and flush, against the bare volume", ours, bare, "commits/s")
    shares = [stream_share(server) for _ in range(min(bench.rounds, 3))]
    yield Figure("A stream with no flushes: share of the bandwidth", shares, "x", at_least(0.9))
