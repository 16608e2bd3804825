"""Page-out policies in the simulator: the default, S3-FIFO, over each of the others"""

from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean

from bench import simulator
from bench.figures import Bench, Figure, at_most, geometric_mean as mean_of, ratio
from harness import MIB

DEFAULT = "s3-fifo"
MOST_SEEDS = 2


def counts(rows: list[simulator.Row], disk: str, column: str) -> dict[str, dict[str, int]]:
    """By policy, and then by trace. A trace that does not write says nothing about writes."""
    found: dict[str, dict[str, int]] = defaultdict(dict)
    for row in rows:
        if row["disk"] == disk and (column, row["trace"]) != ("writes", "skewed reads"):
            found[row["policy"]][row["trace"]] = int(row[column])
    return found


def mixed_traces(seeds: range) -> Iterator[Figure]:
    figures = []
    for rows in zip(*(simulator.table("mixed", seed) for seed in seeds)):
        ours, theirs = ([int(row[column]) / MIB for row in rows] for column in ("read_bytes", "lru_read_bytes"))
        figures.append(ratio(f"Bytes read, {rows[0]['trace']}: over plain LRU", ours, theirs, "MiB", at_most(1)))
    yield from figures
    yield mean_of("Bytes read, the mean of those four", figures, at_most(1))


def measure(bench: Bench) -> Iterator[Figure]:
    yield from mixed_traces(range(1, min(bench.rounds, MOST_SEEDS) + 1))
    tables = [simulator.table("pageout", seed) for seed in range(1, min(bench.rounds, MOST_SEEDS) + 1)]
    for disk in "cache", "spill":
        for column in "misses", "writes":
            seeds = [counts(rows, disk, column) for rows in tables]
            for policy in seeds[0]:
                if policy != DEFAULT:
                    ours = [geometric_mean(seed[DEFAULT].values()) for seed in seeds]
                    theirs = [geometric_mean(seed[policy].values()) for seed in seeds]
                    ratios = [one / other for one, other in zip(ours, theirs)]
                    yield Figure(
                        f"{disk.capitalize()}, {column}: over {policy}", ratios, "x", None, ours, theirs, "pages"
                    )
