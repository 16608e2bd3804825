"""Real data to compress, and the compressors on their own."""

import ctypes
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from bench.groups import deferred_databases as databases
from harness import MIB, Rig

ALGORITHMS = "lz4", "zstd"
ZRAM_ZSTD_LEVEL, WEIR_ZSTD_LEVEL = 3, 2


def archive(folder: Path | str, most_bytes: int) -> bytes:
    """The start of a tar archive of the folder, in whole MiB."""
    command = ["tar", "--sort=name", "-cf", "-", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as tar:
        assert tar.stdout
        data = tar.stdout.read(most_bytes)
        tar.kill()
    return data[: len(data) // MIB * MIB]


def corpora(rig: Rig, most_bytes: int) -> dict[str, bytes]:
    """Making the database takes root and PostgreSQL, and is left out without them."""
    found = {"source code": archive("/usr/include", most_bytes), "programs": archive("/usr/bin", most_bytes)}
    if os.geteuid() == 0 and Path("/usr/lib/postgresql").exists():
        rig.folder.chmod(0o755)
        databases.create_postgres(rig.folder)
        with databases.running_postgres(rig.folder, syncs=False) as folder:
            databases.postgres("pgbench", "-h", folder, "-i", "-s", str(most_bytes // (16 * MIB)), "postgres")
        found["pgbench database"] = archive(folder / "base", most_bytes)
    return found


def compressor(algorithm: str, zstd_level: int) -> Callable[[bytes], int]:
    """A function that compresses up to 64 KiB, and returns the length of the result."""
    output = ctypes.create_string_buffer(MIB)
    if algorithm == "lz4":
        lz4 = ctypes.CDLL("liblz4.so.1")
        return lambda data: int(lz4.LZ4_compress_default(data, output, len(data), MIB))
    zstd, size = ctypes.CDLL("libzstd.so.1"), ctypes.c_size_t
    zstd.ZSTD_createCCtx.restype = ctypes.c_void_p
    context = ctypes.c_void_p(zstd.ZSTD_createCCtx())
    return lambda data: int(zstd.ZSTD_compressCCtx(context, output, size(MIB), data, size(len(data)), zstd_level))
