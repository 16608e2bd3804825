"""An SSD before a slow volume: Weir against bcache and dm-writecache, in a guest"""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial

from bench.caches import model, model_ssd
from bench.figures import Bench, Figure, Unavailable
from bench.fio import Job
from bench.in_guest import BenchGuest
from guest import quote_option
from harness import KIB, MIB, WEIR, Server

MEMORY_BYTES = 2 * MIB
WORKING_SET_BYTES = 16 * MEMORY_BYTES
VOLUME_BYTES, SSD_BYTES = 64 * MIB, 256 * MIB
SECTOR_BYTES = 512

WARM_UP = Job("randread", 64 * KIB, 4)
READS, WRITES = Job("randread", 4 * KIB, 1), Job("randwrite", 4 * KIB, 1)

# By default bcache leaves out sequential I/O, and all I/O while its SSD seems slow, as an emulated one does.
_MAKE_BCACHE = """
make-bcache --writeback --bucket 256k --bdev "$1" --cache "$2"
for device; do echo "$device" >/sys/fs/bcache/register; done
until test -e /sys/block/bcache0/bcache/cache; do sleep 0.1; done
cd /sys/block/bcache0/bcache
echo 0 | tee sequential_cutoff cache/congested_{read,write}_threshold_us
"""


def as_virtio_disks(models: Sequence[Server]) -> list[str]:
    """QEMU's options that make these /dev/vda, /dev/vdb and so on, with no cache in between."""
    options = []
    for number, disk in enumerate(models):
        export = f"driver=nbd,node-name=model{number},server.type=unix,server.path={quote_option(disk.socket)}"
        options += ["-blockdev", export, "-device", f"virtio-blk-pci,drive=model{number}"]
    return options


def map_device(guest: BenchGuest, name: str, size_bytes: int, target: str) -> str:
    guest.run("dmsetup", "create", "--noudevsync", name, "--table", f"0 {size_bytes // SECTOR_BYTES} {target}")
    guest.run("dmsetup", "mknodes", name)
    return f"/dev/mapper/{name}"


def make_weir(guest: BenchGuest, volume: str, ssd: str) -> str:
    half_bytes = SSD_BYTES // 2
    log = map_device(guest, "log", half_bytes, f"linear {ssd} 0")
    cache = map_device(guest, "cache", half_bytes, f"linear {ssd} {half_bytes // SECTOR_BYTES}")
    tiers = ["--write-log", log, "--read-cache", cache]
    return guest.run(WEIR, "attach", volume, *tiers, "--memory", MEMORY_BYTES, "--via", "ublk").stdout.strip()


def make_bcache(guest: BenchGuest, volume: str, ssd: str) -> str:
    guest.run("bash", "-ec", _MAKE_BCACHE, "bash", volume, ssd)
    return "/dev/bcache0"


def make_writecache(guest: BenchGuest, volume: str, ssd: str) -> str:
    return map_device(guest, "writecache", VOLUME_BYTES, f"writecache s {volume} {ssd} 4096 0")


def fio(guest: BenchGuest, job: Job, device: str, seconds: float | None) -> float:
    target = ["--ioengine=psync", "--direct=1", "--fsync=1", "--randrepeat=0", f"--filename={device}"]
    return job.requests_per_second(target, WORKING_SET_BYTES, seconds, run=guest.run)


def measure(bench: Bench) -> Iterator[Figure]:
    if not shutil.which("make-bcache") or not shutil.which("dmsetup"):
        raise Unavailable("needs make-bcache and dmsetup")
    models = [disk for _ in range(3) for disk in (model(bench.rig, VOLUME_BYTES), model_ssd(bench.rig, SSD_BYTES))]
    guest = BenchGuest(bench.rig, options=as_virtio_disks(models))
    weir = make_weir(guest, "/dev/vda", "/dev/vdb")
    peers = {
        "bcache": make_bcache(guest, "/dev/vdc", "/dev/vdd"),
        "dm-writecache": make_writecache(guest, "/dev/vde", "/dev/vdf"),
    }
    for device in weir, peers["bcache"]:
        fio(guest, WARM_UP, device, None)
    for job, title in (READS, "4 KiB reads, warm"), (WRITES, "4 KiB write and flush"):
        for name, device in peers.items():
            ours, theirs = (partial(fio, guest, job, side, bench.runtime_seconds) for side in (weir, device))
            yield bench.compare(f"{title}, against {name}, {guest.kind}", ours, theirs, "requests/s")
