"""Power cuts under deferred durability, over stores that keep, drop or tear what was not flushed.

WEIR_POWER_CUTS=50 makes the long run.
"""

import os
import random
import signal
import sqlite3
import struct
import sys
import time

import pytest

from harness import KIB, MIB, run, wait_until, weir

CUTS = int(os.environ.get("WEIR_POWER_CUTS", 3))
DEFERRED = "--durability", "deferred", "--delay", "100ms"

COMMITTER = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1] + "/rows.db")
database.execute("pragma journal_mode = " + sys.argv[2])
database.execute("pragma synchronous = full")
database.execute("create table if not exists rows (number integer primary key, body blob)")
database.execute("create index if not exists bodies on rows (body)")
for count in range(10**9):
    with database:
        number = database.execute("insert into rows (body) values (randomblob(300))").lastrowid
    if count % 50 == 0:
        with open(f"{sys.argv[1]}/file{count % 2000}", "wb") as file:
            file.write(os.urandom(200_000))
    print(number, flush=True)
"""


class Stores:
    def __init__(self, rig, *sizes):
        self.rig = rig
        self.images = [rig.image(f"store{index}", size) for index, size in enumerate(sizes)]
        self.disks = []

    def power_on(self, seed):
        """Returns the arguments that name them; the last is the journal."""
        self.disks = [
            self.rig.model_disk(image, 100e6, 0.001, volatile="mixed", seed=seed, socket=image.with_suffix(".sock"))
            for image in self.images
        ]
        return *(disk.uri for disk in self.disks[:-1]), "--journal", self.disks[-1].uri

    def cut_power(self):
        for disk in self.disks:
            disk.freeze()
        for disk in self.disks:
            disk.kill()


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


def check_file_system(rig, image):
    """Returns the rows of the database, on a copy, so that the next mount meets the crash for itself."""
    copy, place = rig.folder / "copy.img", rig.folder / "dumped"
    run("cp", "--sparse=always", image, copy)
    assert run("e2fsck", "-p", "-E", "journal_only", copy, status=None).returncode in (0, 1)
    run("e2fsck", "-fn", copy)
    run("rm", "-rf", place)
    place.mkdir()
    run("debugfs", "-R", f"rdump / {place}", copy)
    database = sqlite3.connect(place / "rows.db")
    assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
    count, highest = database.execute("select count(*), max(number) from rows").fetchone()
    database.close()
    assert count == highest
    return count


@pytest.mark.root
@pytest.mark.timeout(60 + 30 * CUTS)
def test_ext4_and_sqlite_come_through_whole(rig):
    stores, chance, place = Stores(rig, 64 * MIB, 8 * MIB + 256 * KIB), random.Random(2), rig.folder / "mount"
    place.mkdir()
    run("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", stores.images[0])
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
