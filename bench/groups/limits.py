"""Many clones and a large read cache, each against a tenth as much"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from bench.figures import Bench, Figure, at_most, ratio
from bench.groups.clones import held_by, random_image, serve_copy_of, timed_ms
from clones import Derived, clone
from harness import GIB, KIB, MIB, TIB, Rig, WeirServer, connect, held_bytes, status_of, weir

CLONE_COUNT = 200
SOURCE_BYTES = 64 * MIB

# Ten times the job may cost ten times as much. The rest allows for noise.
PROPORTIONAL = at_most(12)


@dataclass(frozen=True)
class Cost:
    value: float
    unit: str


Costs = dict[str, Cost]


def costs_of_clones(rig: Rig, source: str, count: int) -> Costs:
    """The source changes between any two clones, so that none can share another's snapshot."""
    clones: list[Derived] = []
    writer, alone_bytes = connect(status_of(source)["uris"][0]), held_by([source])

    def start() -> None:
        for _ in range(count):
            writer.pwrite(b"x" * 4 * KIB, 0)
            clones.append(clone(rig, source))
            clones[-1].connect().pread(MIB, 0)

    costs = {"time to start": Cost(timed_ms(start), "ms")}
    costs["RAM"] = Cost((held_by([source, *(copy.name for copy in clones)]) - alone_bytes) / MIB, "MiB")
    costs["the source's first write of 1 MiB"] = Cost(timed_ms(lambda: writer.pwrite(b"y" * MIB, MIB)), "ms")
    costs["time to stop"] = Cost(sum(timed_ms(copy.stop) for copy in clones), "ms")
    return costs


def costs_of_read_cache(rig: Rig, size_bytes: int) -> Costs:
    store, ssd = rig.folder / "store.img", rig.folder / "ssd"
    servers: list[WeirServer] = []

    def start() -> None:
        servers.append(rig.serve(store, "--memory", "8M", "--read-cache", ssd, "--read-cache-size", f"{size_bytes}B"))

    costs = {"time to start": Cost(timed_ms(start), "ms")}
    disk = servers[0].connect()
    for offset in range(0, SOURCE_BYTES, MIB):
        disk.pread(MIB, offset)
    costs["RAM"] = Cost(held_bytes(servers[0].pids()) / MIB, "MiB")
    costs["time to replace the worker"] = Cost(timed_ms(lambda: weir("restart", servers[0].name)), "ms")
    costs["time to stop"] = Cost(timed_ms(servers[0].stop), "ms")
    costs["time to start warm"] = Cost(timed_ms(start), "ms")
    servers[1].stop()
    ssd.unlink()
    return costs


def compare(bench: Bench, label: str, large: Callable[[], Costs], small: Callable[[], Costs]) -> Iterator[Figure]:
    rounds = [(small(), large()) for _ in range(bench.rounds)]
    for name, cost in rounds[0][0].items():
        theirs, ours = ([costs[name].value for costs in side] for side in zip(*rounds))
        yield ratio(f"{label}: {name}", ours, theirs, cost.unit, PROPORTIONAL)


def measure(bench: Bench) -> Iterator[Figure]:
    rig = bench.rig
    source = serve_copy_of(rig, random_image(rig.folder / "store.img", SOURCE_BYTES))
    clones, cache = partial(costs_of_clones, rig, source), partial(costs_of_read_cache, rig)
    yield from compare(bench, "A 1 TiB read cache, against 102 GiB", partial(cache, TIB), partial(cache, 102 * GIB))
    label = f"{CLONE_COUNT} clones, against {CLONE_COUNT // 10}"
    yield from compare(bench, label, partial(clones, CLONE_COUNT), partial(clones, CLONE_COUNT // 10))
