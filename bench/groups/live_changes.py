"""A writer's longest stall while its disk is changed, with 1 GiB dirty"""

from collections.abc import Callable, Iterator
from functools import partial

import libweir
from bench.figures import Bench, Figure, at_most
from bench.stalls import longest_write_ms
from harness import GIB, MIB, weir


def longest_stall_ms(change: Callable[[], object]) -> float:
    """The writer goes through libweir, which reconnects by itself."""
    with libweir.connect("live") as disk:
        return longest_write_ms(disk.pwrite, GIB, change)


def measure(bench: Bench) -> Iterator[Figure]:
    config = bench.rig.folder / "live.conf"
    config.write_text("[weir]\nmemory = 4G\n[disk live]\nstore = live.img\nsize = 2G\ndelay = 1h\n")
    server = bench.rig.serve("--config", config)
    disk, piece = server.connect(), b"d" * 4 * MIB
    for offset in range(0, GIB, len(piece)):
        disk.pwrite(piece, offset)

    def add_disk(number: int) -> None:
        config.write_text(config.read_text() + f"[disk new{number}]\nsize = 16M\n")
        weir("reload", "live")

    changes: list[tuple[str, Callable[[int], object], float | None]] = [
        ("no change, for comparison", lambda _: weir("status", "live"), None),
        ("an upgrade", lambda _: weir("restart", "live", "--upgrade"), 500),
        ("a reload that adds a disk", add_disk, 50),
        ("--delay", lambda number: weir("set", "live", "--delay", f"{2 + number}h"), 50),
        ("--size", lambda number: weir("set", "live", "--size", f"{3 + number}G"), 50),
        ("a larger --memory", lambda number: weir("set", "live", "--memory", f"{4352 + 64 * number}M"), 50),
        ("a smaller --memory", lambda number: weir("set", "live", "--memory", f"{3584 - 64 * number}M"), 50),
    ]
    for label, change, most_ms in changes:
        stalls = [longest_stall_ms(partial(change, number)) for number in range(bench.rounds)]
        yield Figure(label, stalls, "ms", at_most(most_ms) if most_ms else None)
    shrink = partial(weir, "set", "live", "--memory", "256M")
    yield Figure("a --memory of a quarter of what is dirty", [longest_stall_ms(shrink)], "ms")
