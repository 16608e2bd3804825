"""What the samples of released formats in tests/fixtures/ hold."""

import ctypes
import gzip
import struct

from harness import GIB, KIB, MIB, status_of

# What every sample's disk held, and the epoch that was committed over that.
SAMPLE_BYTES = MIB
WRITES = (0, b"a" * 8192), (100 * KIB + 512, b"b" * 1024), (900 * KIB, b"c" * 96 * KIB)
ZERO = slice(128 * KIB, 320 * KIB)


def filled(length):
    """Each sector holds its own number, so that one in the wrong place shows."""
    return b"".join(struct.pack("<I", sector + 1) * 128 for sector in range(length // 512))


def after_the_epoch():
    disk = bytearray(filled(SAMPLE_BYTES))
    for offset, data in WRITES:
        disk[offset : offset + len(data)] = data
    disk[ZERO] = bytes(ZERO.stop - ZERO.start)
    return disk


def unpack(rig, samples, *names):
    return [rig.image(name, gzip.decompress((samples / f"{name}.gz").read_bytes())) for name in names]


def note_name(store):
    """As docs/reference/formats.md gives it."""
    checksum = ctypes.CDLL("libxxhash.so.0").XXH3_64bits
    checksum.argtypes, checksum.restype = (ctypes.c_char_p, ctypes.c_size_t), ctypes.c_uint64
    return f"{checksum(store.encode(), len(store.encode())):016x}.journal-mark"


def check_config(rig, samples):
    unpack(rig, samples, "disk.img", "disk.img.weir-journal", "one.img", "two.img", "one.img.weir-journal")
    server = rig.serve("--config", rig.image("weir.conf", (samples / "weir.conf").read_bytes()))
    assert server.socket == rig.folder / "weir.sock"
    disks = {disk["name"]: disk for disk in status_of()}
    assert [disks[name]["size_bytes"] for name in ("data", "new", "scratch", "ram")] == [MIB, 2 * MIB, GIB, 2 * MIB]
    assert [disks[name]["durability"] for name in ("data", "stripe", "new")] == ["deferred", "through", "deferred"]
    assert disks["ram"]["read_only"] and (rig.folder / "new.journal").exists()
    for name in "data", "stripe":
        assert server.connect(name).pread(SAMPLE_BYTES, 0) == after_the_epoch()
