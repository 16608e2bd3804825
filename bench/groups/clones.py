"""Clones of a full 1 GiB memory disk, against cp in RAM, a qcow2 overlay and nbdkit's cow filter"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench.figures import Bench, Figure, at_least, at_most
from bench.fio import Job, nbd_target
from bench.stalls import stall_figures
from harness import GIB, KIB, MIB, Rig, connect, held_bytes, run, status_of, weir

CLONE_COUNT = 16
READS = Job("randread", 4 * KIB, 1), Job("randread", 4 * KIB, 32)


def random_image(path: Path, size_bytes: int) -> Path:
    with path.open("wb") as file:
        for _ in range(size_bytes // MIB):
            file.write(os.urandom(MIB))
    return path


def serve_copy_of(rig: Rig, image: Path) -> str:
    server = rig.serve("--size", image.stat().st_size)
    run("nbdcopy", image, server.uri)
    return server.name


def timed_ms(action: Callable[[], object]) -> float:
    start = time.monotonic()
    action()
    return 1000 * (time.monotonic() - start)


def start_clone(rig: Rig, source: str, name: str) -> str:
    rig.callback(weir, "stop", "--force", name, status=None)
    return weir("clone", source, "--name", name).stdout.strip()


def start_qcow2(rig: Rig, image: Path) -> str:
    folder = Path(tempfile.mkdtemp(dir=image.parent))
    top, socket, pid_file = folder / "top.qcow2", folder / "socket", folder / "pid"
    run("qemu-img", "create", "-f", "qcow2", "-b", image, "-F", "raw", top)
    rig.spawn("qemu-nbd", "--format=qcow2", "--persistent", "--socket", socket, "--pid-file", pid_file, top)
    return await_listening(pid_file, socket)


def start_cow(rig: Rig, image: Path) -> str:
    folder = Path(tempfile.mkdtemp(dir=image.parent))
    socket, pid_file = folder / "socket", folder / "pid"
    rig.spawn("nbdkit", "--foreground", "--unix", socket, "--pidfile", pid_file, "--filter=cow", "file", image)
    return await_listening(pid_file, socket)


def await_listening(pid_file: Path, socket: Path) -> str:
    """This looks far more often than the harness does, whose pauses would be a large part of a peer's time."""
    deadline = time.monotonic() + 60
    while not pid_file.exists() and time.monotonic() < deadline:
        time.sleep(0.0002)
    return f"nbd+unix:///?socket={socket}"


def first_read_ms(start: Callable[[], str]) -> float:
    return timed_ms(lambda: connect(start()).pread(4 * KIB, 0))


def clone_ms(rig: Rig, source: str) -> float:
    """Each clone is stopped again, so that the next one takes a snapshot of its own."""
    milliseconds = first_read_ms(partial(start_clone, rig, source, "timed"))
    weir("stop", "timed")
    return milliseconds


def copy_ms(image: Path) -> float:
    milliseconds = timed_ms(lambda: run("cp", image, image.with_name("copy")))
    image.with_name("copy").unlink()
    return milliseconds


def held_by(names: list[str]) -> int:
    return held_bytes([status_of(name)[key] for name in names for key in ("keeper_pid", "worker_pid")])


def measure_memory(rig: Rig, source: str) -> Figure:
    alone_bytes = held_by([source])
    names = [f"clone{number}" for number in range(CLONE_COUNT)]
    for name in names:
        run("nbdcopy", start_clone(rig, source, name), "null:")
    together_bytes = held_by([source, *names])
    for name in names:
        weir("stop", name)
    label = f"RAM of the source and {CLONE_COUNT} clones, each read in full, over that of the source"
    return Figure(label, [together_bytes / alone_bytes], "x", at_most(1.2))


def measure_reads(bench: Bench, source: str, image: Path) -> Iterator[Figure]:
    def speed(job: Job, uri: str) -> float:
        return job.requests_per_second(nbd_target(uri), GIB, bench.runtime_seconds)

    ours = start_clone(bench.rig, source, "read")
    for name, start in ("nbdkit's cow filter", start_cow), ("a qcow2 overlay", start_qcow2):
        peer = start(bench.rig, image)
        for job in READS:
            measures = partial(speed, job, ours), partial(speed, job, peer)
            target = at_least(1.3) if start is start_cow else None
            yield bench.compare(f"{job}: against {name}", *measures, "requests/s", target)
    weir("stop", "read")


def measure(bench: Bench) -> Iterator[Figure]:
    rig = bench.rig
    ram = Path(rig.enter_context(tempfile.TemporaryDirectory(prefix="weir-", dir="/dev/shm")))
    image = random_image(ram / "full.img", GIB)
    source, small = serve_copy_of(rig, image), serve_copy_of(rig, random_image(ram / "small.img", 102 * MIB))

    ours = partial(clone_ms, rig, source)
    for name, peer, target in [
        ("cp in RAM", partial(copy_ms, image), at_most(0.1)),
        ("a clone of a tenth the size", partial(clone_ms, rig, small), at_most(1.5)),
        ("a qcow2 overlay", partial(first_read_ms, partial(start_qcow2, rig, image)), None),
        ("nbdkit's cow filter", partial(first_read_ms, partial(start_cow, rig, image)), None),
    ]:
        yield bench.compare(f"Time to make a clone: against {name}", ours, peer, "ms", target)
    yield measure_memory(rig, source)
    yield from measure_reads(bench, source, image)

    writer = connect(status_of(source)["uris"][0])
    yield from stall_figures(bench, "over NBD", source, writer.pwrite, GIB)
