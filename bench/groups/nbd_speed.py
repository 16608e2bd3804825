"""A memory disk over NBD, against nbdkit's memory plugin"""

from collections.abc import Iterator
from functools import partial

from bench.figures import Bench, Figure, at_least, geometric_mean
from bench.fio import FILL, USUAL_JOBS, Job, nbd_target
from harness import KIB, MIB, TIMEOUT_SECONDS, WEIR, Server, run

DISK_MIB = 512
JOBS = [*USUAL_JOBS, Job("write", 64 * KIB, 8)]
PIPELINE_DEPTH = 64


def fio(job: Job, server: Server, seconds: float | None) -> float:
    return job.requests_per_second(nbd_target(server.uri), DISK_MIB * MIB, seconds)


def pipeline(server: Server, seconds: float) -> float:
    client = WEIR.parent / "bench/nbd_pipeline"
    return float(run(client, server.socket, PIPELINE_DEPTH, str(seconds), timeout=seconds + TIMEOUT_SECONDS).stdout)


def measure(bench: Bench) -> Iterator[Figure]:
    weir, peer = bench.rig.serve("--size", f"{DISK_MIB}M"), bench.rig.nbdkit("memory", f"{DISK_MIB}M")
    seconds = bench.runtime_seconds
    # Both answer a read of a hole without touching memory, which would flatter them.
    for server in weir, peer:
        fio(FILL, server, None)

    comparisons = []
    for job in JOBS:
        ours, theirs = partial(fio, job, weir, seconds), partial(fio, job, peer, seconds)
        comparisons.append(bench.compare(f"fio: {job}", ours, theirs, "requests/s", at_least(0.85)))
        yield comparisons[-1]
    yield geometric_mean("fio: geometric mean", comparisons, at_least(1.15))

    ours, theirs = partial(pipeline, weir, seconds), partial(pipeline, peer, seconds)
    label = f"Pipelining client: 4 KiB random reads, depth {PIPELINE_DEPTH}"
    yield bench.compare(label, ours, theirs, "requests/s", at_least(5))
