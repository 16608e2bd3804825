"""A volume that is limited by requests, and commits beside a stream"""

import os
import time
from collections.abc import Iterator
from typing import Any

from bench import clients
from bench.caches import MODEL_BYTES_PER_SECOND, image_in_ram, model
from bench.figures import Bench, Figure, at_least, at_most
from harness import GIB, KIB, MIB, Rig

VOLUME_BYTES_PER_SECOND, VOLUME_LATENCY_SECONDS = 200e6, 0.001
STREAM_BYTES, BURST_BYTES = GIB, 128 * MIB
COMMIT_SECONDS = 4


def stream_share(requests_per_second: int) -> float:
    with Rig() as rig:
        image = image_in_ram(rig, STREAM_BYTES)
        volume = rig.model_disk(
            image, VOLUME_BYTES_PER_SECOND, VOLUME_LATENCY_SECONDS, requests_per_second=requests_per_second
        )
        disk = rig.serve(volume.uri, "--memory", "64M").connect()
        rate, _ = clients.write_stream(disk, STREAM_BYTES, 64 * KIB)
    return rate / VOLUME_BYTES_PER_SECOND


def commit_for(disk: Any, seconds: float) -> list[float]:
    """Writes a page and flushes, over and over. Returns each commit's seconds."""

    def commit() -> None:
        disk.pwrite(os.urandom(4 * KIB), STREAM_BYTES)
        disk.flush()

    waits, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        waits.append(clients.timed(commit))
    return waits


def commits_beside_stream(rig: Rig) -> Iterator[Figure]:
    bytes_per_second = MODEL_BYTES_PER_SECOND / 2
    server = rig.serve(model(rig, 2 * STREAM_BYTES, 0.5).uri, "--memory", "512M")
    disk, block = server.connect(), os.urandom(MIB)
    commit_for(disk, 1)
    with clients.flood(server.connect(), STREAM_BYTES) as flood:
        commit_for(disk, 1)
        before_bytes = flood.written_bytes
        waits = commit_for(disk, COMMIT_SECONDS)
        share = (flood.written_bytes - before_bytes) / sum(waits) / bytes_per_second
    yield Figure("50 MB/s: the longest commit beside a stream", [max(waits) * 1e3], "ms", at_most(500))
    yield Figure("That stream's share of the bandwidth", [share], "", at_least(0.85))

    time.sleep(3)
    seconds = sum(clients.timed(disk.pwrite, block, offset) for offset in range(0, BURST_BYTES, MIB))
    yield Figure("A burst 3 s later, over the bandwidth", [BURST_BYTES / seconds / bytes_per_second], "x", at_least(4))


def measure(bench: Bench) -> Iterator[Figure]:
    for requests_per_second in 100, 500, 16000:
        label = f"200 MB/s and {requests_per_second:,} requests/s: a stream's share"
        yield Figure(label, [stream_share(requests_per_second)], "", at_least(0.9))
    yield from commits_beside_stream(bench.rig)
