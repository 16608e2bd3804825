"""Write-back to a real file, against nbdkit's cache filter and the page cache"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench import caches, clients
from bench.caches import MEMORY_BYTES
from bench.figures import Bench, Figure
from harness import KIB, Rig, Server

STREAM_BYTES = 8 * MEMORY_BYTES


def stream(start: Callable[[Rig, Path], Server], longest_ms: list[float]) -> float:
    with Rig() as rig:
        server = start(rig, rig.image("disk.img", STREAM_BYTES))
        rate, waits = clients.write_stream(server.connect(), STREAM_BYTES, 32 * KIB)
    longest_ms.append(max(waits) * 1e3)
    return rate / 1e6


def against(bench: Bench, name: str, peer: Callable[[Rig, Path], Server]) -> Iterator[Figure]:
    ours: list[float] = []
    theirs: list[float] = []
    weir = partial(stream, lambda rig, image: rig.serve(image, "--memory", MEMORY_BYTES), ours)
    yield bench.compare(f"32 KiB stream and a flush, over {name}", weir, partial(stream, peer, theirs), "MB/s")
    yield Figure("Its longest write", [one / other for one, other in zip(ours, theirs)], "x", None, ours, theirs, "ms")


def measure(bench: Bench) -> Iterator[Figure]:
    yield from against(bench, "the cache filter", lambda rig, image: caches.cache_filter(rig, "file", image))
    yield from against(bench, "the page cache, with no limit", lambda rig, image: rig.nbdkit("file", image))
