"""--compress: RAM against an ideal zram, and speed against a plain disk and the compressor alone"""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.clients import timed
from bench.corpora import ALGORITHMS, WEIR_ZSTD_LEVEL, ZRAM_ZSTD_LEVEL, compressor, corpora
from bench.figures import Bench, Figure, at_least, at_most, ratio
from bench.fio import Job, nbd_target
from harness import KIB, MIB, Rig, WeirServer, run, wait_until, weir

CORPUS_BYTES, HOT_BYTES = 128 * MIB, 8 * MIB
PAGE_BYTES, UNIT_BYTES = 4 * KIB, 32 * KIB
READS = Job("randread", PAGE_BYTES, 1)


def ideal_zram_bytes(data: bytes, algorithm: str) -> int:
    """Each page is compressed alone, pages of zeroes are free, and the allocator wastes nothing."""
    compress, zeroes = compressor(algorithm, ZRAM_ZSTD_LEVEL), bytes(PAGE_BYTES)
    pages = (data[at : at + PAGE_BYTES] for at in range(0, len(data), PAGE_BYTES))
    return sum(min(compress(page), PAGE_BYTES) for page in pages if page != zeroes)


def copy(image: Path, server: WeirServer) -> None:
    run("nbdcopy", "--connections=1", "--requests=4", "--request-size=262144", "--sparse=0", image, server.uri)


def let_cool(server: WeirServer) -> None:
    """Returns once nothing is raw, and the frames' memory has been returned."""
    weir("set", server.name, "--delay", "0")
    wait_until(lambda: int(server.status()["compression"]["raw_bytes"]) == 0, "idle data to be compressed")
    wait_until(
        lambda: server.memfd_bytes() < int(server.status()["resident_bytes"]) + MIB / 2, "the frames to be freed"
    )
    weir("set", server.name, "--delay", "5s")


def cold_reads_per_second(server: WeirServer, span_bytes: int, seconds: float) -> float:
    """fio reads no page twice until it has read them all, so this stops after one pass at most."""
    let_cool(server)
    return READS.requests_per_second([*nbd_target(server.uri), f"--runtime={round(seconds * 1000)}ms"], span_bytes)


def measure_reads(bench: Bench, name: str, image: Path, server: WeirServer) -> Iterator[Figure]:
    size_bytes, seconds = image.stat().st_size, bench.runtime_seconds / 4
    plain = bench.rig.serve("--size", size_bytes)
    copy(image, plain)
    ours = partial(cold_reads_per_second, server, size_bytes, seconds)
    theirs = partial(READS.requests_per_second, nbd_target(plain.uri), size_bytes, seconds)
    yield bench.compare(f"lz4, {name}: cold reads, against a plain disk", ours, theirs, "requests/s", at_least(0.35))
    ours, theirs = (
        partial(READS.requests_per_second, nbd_target(side.uri), HOT_BYTES, seconds) for side in (server, plain)
    )
    # A page gets its raw copy at its second read.
    for _ in range(3):
        READS.requests_per_second(nbd_target(server.uri), HOT_BYTES)
    yield bench.compare(f"lz4, {name}: hot reads, against a plain disk", ours, theirs, "requests/s", at_least(0.9))
    plain.stop()


def write_mib_per_second(rig: Rig, image: Path, algorithm: str) -> float:
    size_bytes = image.stat().st_size
    server = rig.serve("--size", size_bytes, "--memory", size_bytes // 2, "--compress", algorithm)
    seconds = timed(copy, image, server)
    server.stop()
    return size_bytes / MIB / seconds


def compressor_mib_per_second(units: list[bytes], algorithm: str) -> float:
    compress, start = compressor(algorithm, WEIR_ZSTD_LEVEL), time.monotonic()
    for unit in units:
        compress(unit)
    return len(units) * UNIT_BYTES / MIB / (time.monotonic() - start)


def measure(bench: Bench) -> Iterator[Figure]:
    rig, samples = bench.rig, corpora(bench.rig, CORPUS_BYTES)
    for name, data in samples.items():
        image = rig.image("corpus.img", data)
        for algorithm in ALGORITHMS:
            server = rig.serve("--size", len(data), "--compress", algorithm)
            empty_bytes = server.held_bytes()
            copy(image, server)
            let_cool(server)
            ours, theirs = server.held_bytes() - empty_bytes, ideal_zram_bytes(data, algorithm)
            label = f"{algorithm}, {name}: RAM for {len(data) // MIB} MiB, against an ideal zram"
            yield ratio(label, [ours / MIB], [theirs / MIB], "MiB", at_most(1))
            if algorithm == "lz4":
                yield from measure_reads(bench, name, image, server)
            server.stop()

    data = 2 * samples["source code"]
    image = rig.image("corpus.img", data)
    units = [data[at : at + UNIT_BYTES] for at in range(0, len(data), UNIT_BYTES)]
    for algorithm in ALGORITHMS:
        write = partial(write_mib_per_second, rig, image, algorithm)
        alone = partial(compressor_mib_per_second, units, algorithm)
        label = f"{algorithm}, source code: writing twice the budget, against the compressor"
        yield bench.compare(label, write, alone, "MiB/s", at_least(0.7))
