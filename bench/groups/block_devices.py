"""Block devices and mounts, against other ways to make them"""

import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench.figures import Bench, Figure, Target, Unavailable, at_least, geometric_mean
from bench.fio import FILL, USUAL_JOBS, Job
from bench.kernel import tmpfs
from devices import attach, loop_device, mount, what_is_missing
from harness import MIB, Rig, held_bytes, run, wait_until

DISK_BYTES = 512 * MIB
JOBS = [*USUAL_JOBS, Job("read", MIB, 4)]
RETURN_SECONDS = 3


def fio(job: Job, device: str, seconds: float | None) -> float:
    return job.requests_per_second(["--ioengine=io_uring", "--direct=1", f"--filename={device}"], DISK_BYTES, seconds)


def file_in_ram(rig: Rig) -> Path:
    path = tmpfs(rig) / "disk"
    run("truncate", "--size", DISK_BYTES, path)
    return path


def storage_daemon_device(rig: Rig) -> str:
    exported = rig.image("exported", 0)
    source = f"file,node-name=file,filename={file_in_ram(rig)}"
    export = f"fuse,id=export,node-name=file,mountpoint={exported},writable=on"
    rig.spawn("qemu-storage-daemon", "--blockdev", source, "--export", export)
    wait_until(lambda: exported.stat().st_size == DISK_BYTES, "qemu-storage-daemon's export")
    return loop_device(rig, exported, "--direct-io=on")


def compare_speed(bench: Bench, driver: str, peer: str, peer_name: str, target: Target) -> Iterator[Figure]:
    disk = attach(bench.rig, "--size", DISK_BYTES, "--via", driver)
    for device in disk.device, peer:
        fio(FILL, device, None)
    comparisons = []
    for job in JOBS:
        ours, theirs = (partial(fio, job, device, bench.runtime_seconds) for device in (disk.device, peer))
        comparisons.append(bench.compare(f"{driver}: {job}", ours, theirs, "requests/s"))
        yield comparisons[-1]
    yield geometric_mean(f"{driver}: geometric mean, against {peer_name}", comparisons, target)
    disk.stop()


def cached_bytes(path: Path) -> int:
    return int(run("fincore", "--bytes", "--noheadings", "--output=RES", path).stdout)


def write_file(path: Path, direct: bool) -> None:
    job = f"--name=file --rw=write --bs=1M --size={DISK_BYTES} --direct={direct:d} --fallocate=none --end_fsync=1"
    run("fio", *job.split(), f"--filename={path.name}", cwd=path.parent)


def ram_per_byte(path: Path, direct: bool, below: Callable[[], int]) -> float:
    before = below()
    write_file(path, direct)
    return (below() - before + cached_bytes(path)) / DISK_BYTES


def measure_memory(bench: Bench, driver: str) -> Iterator[Figure]:
    disk = mount(bench.rig, "--size", 2 * DISK_BYTES, "--via", driver)
    path, below = disk.directory / "file", partial(held_bytes, disk.pids())
    for direct in False, True:
        empty = below()
        label = f"{driver}: RAM per file byte, {'direct' if direct else 'buffered'} I/O"
        yield Figure(label, [ram_per_byte(path, direct, below)], "x")
        full = below()
        path.unlink()
        time.sleep(RETURN_SECONDS)
        if direct:
            label = f"{driver}: RAM returned {RETURN_SECONDS} s after deleting {DISK_BYTES // MIB} MiB"
            yield Figure(label, [100 * (full - below()) / (full - empty)], "%", at_least(90))
    disk.stop()


def measure(bench: Bench) -> Iterator[Figure]:
    if missing := what_is_missing():
        raise Unavailable(missing)
    if not shutil.which("qemu-storage-daemon"):
        raise Unavailable("needs qemu-storage-daemon")
    rig = bench.rig
    yield from compare_speed(bench, "fuse", storage_daemon_device(rig), "qemu-storage-daemon", at_least(2.5))
    yield from compare_speed(bench, "kernel", loop_device(rig, file_in_ram(rig)), "loop on tmpfs", at_least(0.95))
    for driver in "fuse", "kernel":
        yield from measure_memory(bench, driver)
    yield Figure("tmpfs: RAM per file byte", [ram_per_byte(tmpfs(rig) / "file", False, lambda: 0)], "x")
