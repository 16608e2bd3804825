"""Measures how long a disk's writer is held up while the disk is copied."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from bench.figures import Bench, Figure, at_most
from harness import KIB, weir

PAGE = os.urandom(4 * KIB)

# The writer runs for this long before and after the command, so that it meets all of the command's effects.
MARGIN_SECONDS = 0.1

Write = Callable[[bytes, int], object]


def longest_write_ms(write: Write, span_bytes: int, action: Callable[[], object]) -> float:
    """Writes random pages, one at a time, throughout the action."""
    is_done = threading.Event()

    def keep_writing() -> float:
        chance, longest = random.Random(1), 0.0
        while not is_done.is_set():
            offset, start = chance.randrange(0, span_bytes, len(PAGE)), time.monotonic()
            write(PAGE, offset)
            longest = max(longest, time.monotonic() - start)
        return 1000 * longest

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(keep_writing)
        try:
            time.sleep(MARGIN_SECONDS)
            action()
            time.sleep(MARGIN_SECONDS)
        finally:
            is_done.set()
        return writer.result()


def stall_figures(bench: Bench, how: str, name: str, write: Write, span_bytes: int) -> Iterator[Figure]:
    saved = bench.rig.folder / "saved.img"
    bench.rig.callback(weir, "stop", "--force", "moment", status=None)

    def snapshot() -> None:
        weir("snapshot", name, "moment")
        time.sleep(MARGIN_SECONDS)
        weir("stop", "moment")

    for label, action, target in [
        ("with nothing else running", lambda: time.sleep(MARGIN_SECONDS), None),
        ("while a snapshot is made and stopped", snapshot, at_most(50)),
        ("during a save", lambda: weir("save", name, saved, "--force"), at_most(50)),
    ]:
        stalls = [longest_write_ms(write, span_bytes, action) for _ in range(bench.rounds)]
        yield Figure(f"Longest write {how}, {label}", stalls, "ms", target)
