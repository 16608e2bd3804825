"""A memory disk over vhost-user-blk, against qemu-storage-daemon on a tmpfs file"""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.figures import Bench, Figure, Unavailable, at_least
from harness import MIB, Rig, run, wait_until
from vhost_client import Load, drive, numbered_pages

DISK_BYTES = 512 * MIB
TMPFS = "/dev/shm"
TARGETS = {32: at_least(3), 1: None}  # by depth


def start_peer(rig: Rig, image: Path, aio: str) -> Path | None:
    """Returns its socket, or None if it cannot do I/O that way here."""
    socket, pid_file = rig.folder / f"{aio}.sock", rig.folder / f"{aio}.pid"
    peer = rig.spawn(
        "qemu-storage-daemon",
        f"--pidfile={pid_file}",
        f"--blockdev=driver=file,node-name=disk,filename={image},read-only=on,aio={aio}",
        f"--export=type=vhost-user-blk,id=export,node-name=disk,addr.type=unix,addr.path={socket}",
    )
    wait_until(lambda: pid_file.exists() or not peer.is_running(), "qemu-storage-daemon to listen")
    return socket if peer.is_running() else None


def measure(bench: Bench) -> Iterator[Figure]:
    if shutil.disk_usage(TMPFS).free < DISK_BYTES:
        raise Unavailable(f"{TMPFS} has less than {DISK_BYTES // MIB} MiB free")
    rig, seconds = bench.rig, bench.runtime_seconds
    file = rig.enter_context(tempfile.NamedTemporaryFile(dir=TMPFS, prefix="weir-"))
    file.writelines(numbered_pages(DISK_BYTES))
    file.flush()
    socket = rig.folder / "weir.sock"
    run("nbdcopy", file.name, rig.serve("--size", DISK_BYTES, "--vhost-user", socket).uri)
    peers = {aio: peer for aio in ("threads", "io_uring") if (peer := start_peer(rig, Path(file.name), aio))}
    if not peers:
        raise Unavailable(f"qemu-storage-daemon does not start: {rig.processes[-1].log}")

    for depth, target in TARGETS.items():
        load = Load("read", 4096, depth)
        aio = max(peers, key=lambda aio: drive(peers[aio], load, seconds / 2))
        ours, theirs = (partial(drive, path, load, seconds) for path in (socket, peers[aio]))
        yield bench.compare(f"4 KiB random reads, depth {depth} (peer: aio={aio})", ours, theirs, "requests/s", target)
