"""Usage: load.py FILE

Writes and checks blocks that say where they belong and which write made them, with direct I/O from several threads.
It keeps making the file "progress", and ends once there is a file "enough". Any error or wrong block ends it at once.
"""

import mmap
import os
import random
import struct
import sys
import threading
from pathlib import Path

THREADS, BLOCKS_EACH, BLOCK_BYTES, LONGEST_RUN = 8, 256, 4096, 16


def contents(first: int, generations: list[int]) -> bytes:
    stamps = (struct.pack("<QQ", first + i, generation) for i, generation in enumerate(generations))
    return b"".join(stamp * (BLOCK_BYTES // len(stamp)) for stamp in stamps)


def work(fd: int, number: int) -> None:
    chance, base, generations = random.Random(number), number * BLOCKS_EACH, [0] * BLOCKS_EACH
    buffer = memoryview(mmap.mmap(-1, BLOCKS_EACH * BLOCK_BYTES))

    def write(first: int, count: int, generation: int) -> None:
        generations[first : first + count] = [generation] * count
        view = buffer[: count * BLOCK_BYTES]
        view[:] = contents(base + first, [generation] * count)
        assert os.pwrite(fd, view, (base + first) * BLOCK_BYTES) == len(view)

    def check(first: int, count: int) -> None:
        view = buffer[: count * BLOCK_BYTES]
        assert os.preadv(fd, [view], (base + first) * BLOCK_BYTES) == len(view)
        expected = contents(base + first, generations[first : first + count])
        assert bytes(view) == expected, f"one of {count} blocks from {base + first} is wrong"

    generation = 1
    write(0, BLOCKS_EACH, generation)
    while not Path("enough").exists():
        generation += 1
        write(chance.randrange(BLOCKS_EACH - LONGEST_RUN), chance.randint(1, LONGEST_RUN), generation)
        check(chance.randrange(BLOCKS_EACH - LONGEST_RUN), LONGEST_RUN)
        if generation % 16 == 0:
            os.fdatasync(fd)
        if generation % 4 == 0:
            Path("progress").touch()
    check(0, BLOCKS_EACH)


def give_up(failure: threading.ExceptHookArgs) -> None:
    print(f"load.py: {failure.exc_value!r}", flush=True)
    os._exit(1)


if __name__ == "__main__":
    threading.excepthook = give_up
    file_fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    for index in range(THREADS):
        threading.Thread(target=work, args=(file_fd, index)).start()
