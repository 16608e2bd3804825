"""Modelled disks, and the caches that are compared in front of them. Each is reached over NBD."""

import os
import shutil
from pathlib import Path

from bench.figures import Unavailable
from bench.kernel import device_over_nbd
from harness import MIB, Rig, Server, WeirServer

MODEL_BYTES_PER_SECOND = 100e6
MODEL_LATENCY_SECONDS = 0.002
SSD_BYTES_PER_SECOND = 1e9
SSD_LATENCY_SECONDS = 0.0001
MEMORY_BYTES = 32 * MIB


def image_in_ram(rig: Rig, size_bytes: int) -> Path:
    """An image on which no real disk's speed shows."""
    image = os.memfd_create("model")
    rig.callback(os.close, image)
    os.ftruncate(image, size_bytes)
    return Path(f"/proc/{os.getpid()}/fd/{image}")


def model(rig: Rig, size_bytes: int, share: float = 1) -> Server:
    """A disk with that share of the model's bandwidth."""
    return rig.model_disk(image_in_ram(rig, size_bytes), share * MODEL_BYTES_PER_SECOND, MODEL_LATENCY_SECONDS)


def model_ssd(rig: Rig, size_bytes: int) -> Server:
    return rig.model_disk(image_in_ram(rig, size_bytes), SSD_BYTES_PER_SECOND, SSD_LATENCY_SECONDS)


def weir_cache(rig: Rig, store: Server) -> WeirServer:
    return rig.serve(store.uri, "--memory", MEMORY_BYTES)


def cache_filter(rig: Rig, *plugin: str | Path) -> Server:
    return rig.nbdkit("--filter=cache", *plugin, "cache=writeback", f"cache-max-size={MEMORY_BYTES}")


def nbdkit_cache(rig: Rig, store: Server) -> Server:
    return cache_filter(rig, "nbd", f"socket={store.socket}")


def _set_until_closed(rig: Rig, setting: Path, value: int, restored_by: Path) -> None:
    rig.callback(restored_by.write_text, restored_by.read_text())
    setting.write_text(str(value))


def page_cache(rig: Rig, store: Server) -> Server:
    """Buffered I/O to a loop device over the store, which may hold as much dirty data as Weir has memory."""
    if os.geteuid() != 0 or not shutil.which("nbdfuse") or not all(map(os.path.exists, ["/dev/fuse", "/dev/loop0"])):
        raise Unavailable("the page cache needs root, nbdfuse, FUSE and loop devices")
    device = device_over_nbd(rig, store)
    limits = Path("/sys/block", Path(device).name, "bdi")
    if not (limits / "max_bytes").exists():
        raise Unavailable("limiting one device's dirty data needs Linux 6.2")
    _set_until_closed(rig, limits / "strict_limit", 1, limits / "strict_limit")
    _set_until_closed(rig, limits / "max_bytes", MEMORY_BYTES, limits / "max_ratio_fine")
    return rig.nbdkit("file", device)
