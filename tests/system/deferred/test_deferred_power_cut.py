"""Power cuts under deferred durability, over stores that keep, drop or tear what was not flushed.

WEIR_POWER_CUTS=50 makes the long run.
"""

import os
import random
import signal
import struct
import sys
import time

import pytest

from harness import KIB, MIB, run, wait_until, weir
from power_cuts import COMMITTER, CUTS, Stores, check_file_system, make_ext4

DEFERRED = "--durability", "deferred", "--delay", "100ms"


def blocks_of(group):
    return random.Random(group).sample(range(2048), 5)


@pytest.mark.timeout(60 + 20 * CUTS)
def test_a_stripe_with_a_small_cache_holds_whole_groups(rig):
    """Group n writes n to five blocks and flushes. The worker is killed once on the way to each cut."""
    stores, chance = Stores(rig, 5 * MIB, 6 * MIB, MIB), random.Random(1)
    model, group, synced = [0] * 2048, 0, 0
    for cut in range(CUTS + 1):
        server = rig.serve(*stores.power_on(cut + 1), *DEFERRED, "--memory", "1M", "--stripe", "16K")
        disk = server.connect()
        contents = disk.pread(8 * MIB, 0)
        found = [struct.unpack_from("<Q", contents, block * 4096)[0] for block in range(2048)]
        newest = max(found)
        for whole in range(synced + 1, newest):
            for block in blocks_of(whole):
                model[block] = whole
        for block in range(2048):
            sectors = {struct.unpack_from("<Q", contents, block * 4096 + at)[0] for at in range(0, 4096, 512)}
            assert sectors <= {model[block], newest} if block in blocks_of(newest) else sectors == {model[block]}
        assert newest >= synced and (cut == 0 or newest > synced)

        group = newest
        for block in blocks_of(group) if group else []:
            model[block] = group
            disk.pwrite(struct.pack("<Q", group) * 512, block * 4096)
        disk.flush()
        synced = group
        for step in range(chance.randint(200, 400)):
            if step == 100:
                os.kill(server.status()["worker_pid"], signal.SIGKILL)
                disk = server.connect()
            group += 1
            for block in blocks_of(group):
                disk.pwrite(struct.pack("<Q", group) * 512, block * 4096)
            disk.flush()
        stores.cut_power()
        server.kill()


@pytest.mark.root
@pytest.mark.timeout(60 + 30 * CUTS)
def test_ext4_and_sqlite_come_through_whole(rig):
    stores, chance, place = Stores(rig, 64 * MIB, 8 * MIB + 256 * KIB), random.Random(2), rig.folder / "mount"
    place.mkdir()
    make_ext4(stores.images[0])
    rig.callback(weir, "stop", "--force", "cut", status=None)
    for cut in range(CUTS):
        weir(
            "mount",
            "--name",
            "cut",
            *stores.power_on(cut + 1),
            *DEFERRED,
            "--memory",
            "8M",
            place,
        )
        committer = rig.spawn(sys.executable, "-c", COMMITTER, place, ["delete", "wal"][cut % 2])
        synced = int(wait_until(lambda: committer.output.split()[:-1], "a commit")[-1])
        run("sync", "-f", place)
        weir("sync", "cut")
        time.sleep(chance.uniform(0.2, 0.6))
        assert committer.is_running(), committer.log
        stores.cut_power()
        committer.kill()
        weir("stop", "--force", "cut")

        weir("recover", *stores.power_on(cut + 1))
        stores.cut_power()
        assert check_file_system(rig, stores.images[0]) >= synced
