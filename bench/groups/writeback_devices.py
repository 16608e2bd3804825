"""Write-back in the simulator, from a USB stick to NVMe, with no setting changed"""

from collections.abc import Iterator

from bench import simulator
from bench.figures import Bench, Figure, at_least, at_most, ratio


def measure(bench: Bench) -> Iterator[Figure]:
    for row in simulator.table("devices", 1):
        name, busy, idle = row["device"], float(row["busy_read_ms"]), float(row["idle_read_ms"])
        yield Figure(f"{name}: a flood's share of the bandwidth", [float(row["share"])], "", at_least(0.95))
        yield Figure(f"{name}: its longest write", [float(row["longest_write_ms"])], "ms", at_most(100))
        yield Figure(f"{name}: its share beside random reads", [float(row["share_with_reads"])], "")
        yield ratio(f"{name}: their p99, flooded over idle", [busy], [idle], "ms")
    for row in simulator.table("volumes", 1):
        label = f"200 MB/s and {int(row['requests_per_second']):,} requests/s: a stream's share"
        yield Figure(label, [float(row["share"])], "", at_least(0.9))
    for row in simulator.table("credit", 1):
        name = row["device"]
        yield Figure(f"{name}: a stream's share before", [float(row["share_before"])], "", at_least(0.9))
        yield Figure(f"{name}: its share after", [float(row["share_after"])], "", at_least(0.9))
        yield Figure(f"{name}: the forecast for a sync, over its time", [float(row["forecast_over_sync"])], "x")
    for row in simulator.table("commits", 1):
        name, longest_ms = row["device"], float(row["longest_commit_ms"])
        yield Figure(f"{name}: the longest commit beside a stream", [longest_ms], "ms", at_most(500))
        yield Figure(f"{name}: that stream's share", [float(row["share"])], "", at_least(0.85))
    own, shared = (float(row["share"]) for row in simulator.table("isolation", 1))
    yield Figure("A fast disk's share beside a flooded slow one: a window each", [own], "", at_least(0.9))
    yield Figure("The same, with one system-wide window of 1 MiB", [shared], "")
