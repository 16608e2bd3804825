"""Starting and exercising disks whose store is an NBD export."""

import random

from harness import KIB, weir


def churn(disk, expected, seed=1):
    """Writes, zeroes and reads at any alignment and through a small cache, and keeps `expected` up to date."""
    dice = random.Random(seed)
    for _ in range(120):
        offset = dice.randrange(len(expected))
        length = min(dice.choice([700, 4 * KIB, 70 * KIB, 1500 * KIB]), len(expected) - offset)
        action = dice.choice(["write", "write", "zero", "read"])
        if action == "write":
            expected[offset : offset + length] = data = dice.randbytes(length)
            disk.pwrite(data, offset)
        elif action == "zero":
            expected[offset : offset + length] = bytes(length)
            disk.zero(length, offset)
        else:
            assert disk.pread(length, offset) == expected[offset : offset + length]
    expected[-3:] = b"end"
    disk.pwrite(b"end", len(expected) - 3)
    disk.flush()


def refusal(*arguments):
    log = weir("serve", *arguments, status=1).stderr
    assert log.count("\n") == 1
    return log


# Hands descriptor $1 to a program as systemd would, so that the port stays the test's own while servers come and go.
ACTIVATE = """import os, sys
os.dup2(int(sys.argv[1]), 3)
os.execvpe(sys.argv[2], sys.argv[2:], {**os.environ, "LISTEN_FDS": "1", "LISTEN_PID": str(os.getpid())})"""
