"""A memory disk over vhost-user-blk, against SPDK's RAM disk"""

import json
import os
import signal
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.figures import Bench, Figure, Unavailable, at_least, at_most, geometric_mean
from harness import KIB, MIB, Process, Rig, wait_until
from vhost_client import FrontEnd, Load, drive

DISK_BYTES = 512 * MIB
FILL = Load("fill", 64 * KIB, depth=8)
WORKS = ("read", 4 * KIB), ("write", 4 * KIB), ("read", 64 * KIB)
IDLE_SECONDS = 2


class Spdk:
    """SPDK's vhost target with one RAM disk. It polls a whole core, so it is stopped between its turns."""

    def __init__(self, rig: Rig, program: str) -> None:
        self.socket = rig.folder / "spdk.sock"
        disk = {"name": "disk", "num_blocks": DISK_BYTES // 512, "block_size": 512}
        controller = {"ctrlr": self.socket.name, "dev_name": "disk"}
        subsystems = [
            {"subsystem": "bdev", "config": [{"method": "bdev_malloc_create", "params": disk}]},
            {"subsystem": "vhost_blk", "config": [{"method": "vhost_create_blk_controller", "params": controller}]},
        ]
        config = rig.image("spdk.json", json.dumps({"subsystems": subsystems}).encode())
        memory = "--no-huge", "--mem-size", 2 * DISK_BYTES // MIB, "--num-trace-entries", 0
        core = "--cpumask", f"[{max(os.sched_getaffinity(0))}]", "--disable-cpumask-locks"
        files = "-S", rig.folder, "--rpc-socket", rig.folder / "spdk.rpc", "--config", config
        environment = os.environ | {"RUNTIME_DIRECTORY": str(rig.folder)}
        self.process = rig.spawn(program, "--no-pci", *memory, *core, *files, env=environment)
        wait_until(lambda: self.socket.exists() or not self.process.is_running(), "SPDK to listen")
        if not self.process.is_running():
            raise Unavailable(f"SPDK does not start: {self.process.log}")

    def drive(self, load: Load, seconds: float) -> float:
        self.process.process.send_signal(signal.SIGCONT)
        try:
            return drive(self.socket, load, seconds)
        finally:
            self.process.freeze()


def cpu_seconds(server: Process) -> float:
    tasks = (task for pid in server.pids() for task in Path(f"/proc/{pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def idle_cpu(server: Process, socket: Path) -> Figure:
    """With a guest attached, which has just been busy."""
    with FrontEnd(socket) as front:
        front.drive(Load("read", 4 * KIB, depth=1, polls=True), 0.1)
        before = cpu_seconds(server)
        time.sleep(IDLE_SECONDS)
        percent = 100 * (cpu_seconds(server) - before) / IDLE_SECONDS
    return Figure("Weir's CPU while its guest is idle", [percent], "% of a core", at_most(0.1))


def measure(bench: Bench) -> Iterator[Figure]:
    program = os.environ.get("SPDK_VHOST")
    if not program or not os.access(program, os.X_OK):
        raise Unavailable("SPDK_VHOST is not the path of SPDK's vhost program")
    if len(os.sched_getaffinity(0)) < 2:
        raise Unavailable("the driver and the server need a core each")
    socket, seconds = bench.rig.folder / "weir.sock", bench.runtime_seconds / 4
    spdk = Spdk(bench.rig, program)
    spdk.drive(FILL, 0)
    server = bench.rig.serve("--size", DISK_BYTES, "--vhost-user", socket)
    drive(socket, FILL, 0)

    def compare(load: Load) -> Figure:
        label = f"{load.request_bytes // KIB} KiB random {load.work}s, depth {load.depth}"
        label += "" if load.polls else ", from a driver that sleeps"
        ours, theirs = partial(drive, socket, load, seconds), partial(spdk.drive, load, seconds)
        return bench.compare(label, ours, theirs, "requests/s", at_least(0.9))

    figures = [compare(Load(work, size, depth, polls=True)) for work, size in WORKS for depth in (1, 32)]
    yield from figures
    yield geometric_mean("The geometric mean of those", figures, at_least(1))
    yield from (compare(Load("read", 4 * KIB, depth)) for depth in (1, 32))
    yield idle_cpu(server, socket)
