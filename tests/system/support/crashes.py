"""A deferred disk that was killed with a commit in its journal, and ways to tamper with what it left."""

import os
import random
import resource

from harness import KIB, MIB, WEIR, wait_until, weir

DISK_BYTES = 4 * MIB
BEFORE = random.Random(1).randbytes(DISK_BYTES)
DEFERRED = "--durability", "deferred"


def commit_twice(disk):
    """An epoch that spans a flush, with whole pages, part of one, and a zero. Returns what the disk then holds."""
    after = bytearray(BEFORE)
    for offset, data in (0, b"a" * 8192), (MIB + 512, b"b" * 1024), (3 * MIB, random.Random(2).randbytes(200 * KIB)):
        disk.pwrite(data, offset)
        disk.flush()
        after[offset : offset + len(data)] = data
    disk.zero(64 * KIB, 2 * MIB)
    after[2 * MIB : 2 * MIB + 64 * KIB] = bytes(64 * KIB)
    return bytes(after)


def is_committed(journal):
    with journal.open("rb") as file:
        return os.pread(file.fileno(), 8, 4096) == b"WEIRCMIT"


class Crash:
    """A file whose server died with an epoch committed. A limit on file size keeps the last of it from its place."""

    def __init__(self, rig, journal=None):
        self.image = rig.image("disk.img", BEFORE)
        self.journal = journal or rig.folder / "disk.img.weir-journal"
        self.options = ("--journal", journal) if journal else ()
        server = rig.serve(self.image, *DEFERRED, *self.options, "--memory", "4M", "--delay", "1h")
        resource.prlimit(server.status()["worker_pid"], resource.RLIMIT_FSIZE, (3 * MIB, 3 * MIB))
        self.after = commit_twice(server.connect())
        rig.spawn(WEIR, "sync", server.name)
        wait_until(lambda: server.status()["stores"][0]["health"] == "failing", "the epoch to stick")
        server.kill()
        assert is_committed(self.journal) and self.image.read_bytes() not in (BEFORE, self.after)

    def refused(self, *command):
        files = [path for path in self.image.parent.iterdir() if path.is_file()]
        contents = [path.read_bytes() for path in files]
        message = weir(*command, status=1).stderr
        assert [path.read_bytes() for path in files] == contents
        assert message.count("\n") == 1
        return message


def patch(path, offset, data):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)
