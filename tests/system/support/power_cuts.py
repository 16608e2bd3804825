"""Stores that lose power together, and SQLite on ext4 to commit until they do."""

import os
import sqlite3

from harness import run

CUTS = int(os.environ.get("WEIR_POWER_CUTS", 3))

COMMITTER = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1] + "/rows.db")
database.execute("pragma journal_mode = " + sys.argv[2])
database.execute("pragma synchronous = extra")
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
    def __init__(self, rig, *sizes, last="--journal"):
        self.rig, self.last = rig, last
        self.images = [rig.image(f"store{index}", size) for index, size in enumerate(sizes)]
        self.disks = []

    def power_on(self, seed):
        """Returns the arguments that name them; the last store is the value of the option `last`."""
        self.disks = [
            self.rig.model_disk(image, 100e6, 0.001, volatile="mixed", seed=seed, socket=image.with_suffix(".sock"))
            for image in self.images
        ]
        return *(disk.uri for disk in self.disks[:-1]), self.last, self.disks[-1].uri

    def cut_power(self):
        for disk in self.disks:
            disk.freeze()
        for disk in self.disks:
            disk.kill()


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


def make_ext4(image):
    run("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0,lazy_journal_init=0", image)
