"""A flood on the modelled disk, drawn over time"""

import json
import random
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench import caches, clients
from bench.figures import Bench, Figure, at_most
from harness import GIB, KIB, MIB

STEP_SECONDS = 0.01
QUIET_SECONDS, READING_SECONDS = 1.5, 1.5
ALL_SECONDS = 5.0

Samples = list[tuple[float, Any]]


def watch(control: Path, start: float) -> Samples:
    samples = []
    while (now := time.monotonic() - start) < ALL_SECONDS:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(control))
            connection.sendall(b'{"command":"status"}\n')
            samples.append((now, json.loads(connection.makefile().readline())))
        time.sleep(STEP_SECONDS)
    return samples


def draw(samples: Samples, waits: list[tuple[float, float]], reading: tuple[float, float], path: Path) -> None:
    from matplotlib.figure import Figure as Plot  # slow to import, and only this group needs it

    plot = Plot(figsize=(8, 5.5), layout="constrained")
    dirty, flight, latency = plot.subplots(3, sharex=True)
    times, statuses = zip(*samples)
    dirty.plot(times, [status["dirty_bytes"] / MIB for status in statuses], linewidth=1)
    for mark in "throttle", "limit":
        level = statuses[0][f"dirty_{mark}_bytes"] / MIB
        dirty.axhline(level, color="grey", linestyle=":", linewidth=1)
        dirty.text(ALL_SECONDS, level, f"{mark} ", ha="right", va="top", color="grey")
    flight.plot(times, [status["in_flight_bytes"] / KIB for status in statuses], linewidth=1, label="in flight")
    flight.plot(times, [status["stores"][0]["window_bytes"] / KIB for status in statuses], linewidth=1, label="window")
    flight.legend(loc="upper right", frameon=False)
    latency.plot([end for end, _ in waits], [seconds * 1e3 for _, seconds in waits], ".", markersize=1)
    latency.set_xlabel("seconds; random reads run in the shaded part")
    for axes, label in (dirty, "dirty, MiB"), (flight, "KiB"), (latency, "each write, ms"):
        axes.axvspan(*reading, color="0.93", zorder=0)
        axes.set(ylabel=label, xlim=(0, ALL_SECONDS), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    plot.savefig(path, dpi=100)


def measure(bench: Bench) -> Iterator[Figure]:
    server = caches.weir_cache(bench.rig, caches.model(bench.rig, 4 * GIB))
    reader, writer, start = server.connect(), server.connect(), time.monotonic()
    with ThreadPoolExecutor() as pool:
        samples = pool.submit(watch, bench.rig.run_dir / f"{server.name}.control", start)
        with clients.flood(writer, GIB, 32 * KIB) as flood:
            time.sleep(QUIET_SECONDS)
            clients.read_at_random(reader, range(1 << 18, 1 << 20), READING_SECONDS, random.Random(1))
            time.sleep(1)
        writer.flush()
    waits = [(end - start, seconds) for end, seconds in flood.waits]
    draw(samples.result(), waits, (QUIET_SECONDS, QUIET_SECONDS + READING_SECONDS), bench.output / "writeback.png")
    yield Figure("The longest write in writeback.png", [max(wait for _, wait in waits) * 1e3], "ms", at_most(100))
