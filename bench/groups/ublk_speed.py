"""A memory disk through ublk, against the kernel's RAM disk, in a guest"""

from collections.abc import Iterator
from functools import partial

from bench.figures import Bench, Figure, geometric_mean
from bench.fio import FILL, USUAL_JOBS, Job
from bench.in_guest import BenchGuest
from harness import KIB, MIB, WEIR

DISK_BYTES = 64 * MIB
BRD = "/dev/ram0"


def fio(guest: BenchGuest, job: Job, device: str, seconds: float | None) -> float:
    target = ["--ioengine=io_uring", "--direct=1", f"--filename={device}"]
    return job.requests_per_second(target, DISK_BYTES, seconds, run=guest.run)


def measure(bench: Bench) -> Iterator[Figure]:
    guest = BenchGuest(bench.rig)
    guest.reload_module("brd", "rd_nr=1", f"rd_size={DISK_BYTES // KIB}")
    ublk = guest.run(WEIR, "attach", "--size", DISK_BYTES, "--via", "ublk").stdout.strip()
    for device in ublk, BRD:
        fio(guest, FILL, device, None)
    comparisons = []
    for job in USUAL_JOBS:
        ours, theirs = (partial(fio, guest, job, device, bench.runtime_seconds) for device in (ublk, BRD))
        comparisons.append(bench.compare(f"{job}, {guest.kind}", ours, theirs, "requests/s"))
        yield comparisons[-1]
    yield geometric_mean(f"Geometric mean against brd, {guest.kind}", comparisons)
