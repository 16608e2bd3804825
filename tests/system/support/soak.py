"""Runs file systems and SQLite on random combinations, while workers die, stores fail, power is cut and disks change.

Each round takes one combination from the table. Every byte of its files is compared with a model, and no commit that
was reported may be missing. `make soak` runs this; it needs root.
"""

import argparse
import contextlib
import itertools
import os
import random
import re
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import combinations as table
from clones import mount_clone
from devices import Attached, unique_name
from harness import KIB, MIB, Rig, run, wait_until, weir
from power_cuts import COMMITTER
from workers import kill

SIZE = 320 * MIB  # the least that XFS takes, and a little
MOST_SIZE = 512 * MIB
FILE_COUNT, FILE_BYTES = 24, MIB
ROUND_SECONDS = 45

# The committer's own files would fill the disk, so it gets few of them.
SQLITE = COMMITTER.replace("count % 2000", "count % 200")


class Files:
    """Changes files at random, and keeps a model of them. Hold `lock` to keep both still."""

    def __init__(self, folder, chance):
        self.folder, self.chance, self.model, self.lock = folder, chance, {}, threading.Lock()

    def change_one(self):
        chance = self.chance
        name, offset = f"f{chance.randrange(FILE_COUNT)}", chance.randrange(FILE_BYTES)
        length = chance.choice([chance.randrange(1, 8 * KIB), chance.randrange(1, 256 * KIB)])
        model, action = self.model.setdefault(name, bytearray()), chance.random()
        with open(os.open(self.folder / name, os.O_RDWR | os.O_CREAT), "r+b", buffering=0) as file:
            if action < 0.1:
                file.truncate(offset)
                model[:] = model[:offset].ljust(offset, b"\0")
            elif action < 0.8:
                data = chance.choice([chance.randbytes(length), (chance.randbytes(7) * length)[:length], bytes(length)])
                assert os.pwrite(file.fileno(), data, offset) == length
                model[:] = model.ljust(offset, b"\0")
                model[offset : offset + length] = data
            elif action < 0.85:
                os.unlink(self.folder / name)
                del self.model[name]
            else:
                compare_file(self.folder / name, model)

    def copy_of_model(self):
        return {name: bytes(data) for name, data in self.model.items()}

    @contextlib.contextmanager
    def changing(self):
        is_done = threading.Event()

        def work():
            while not is_done.wait(0.001):
                with self.lock:
                    self.change_one()

        with ThreadPoolExecutor(1) as pool:
            worker = pool.submit(work)
            try:
                yield worker
            finally:
                is_done.set()
            worker.result()


def compare_file(path, expected):
    """Reads it from the disk, and not from the kernel's cache."""
    with path.open("rb", buffering=0) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert file.readall() == expected, f"{path} differs from its model"


def compare_tree(top, model, least_rows):
    assert sorted(os.listdir(top / "files")) == sorted(model)
    for name, data in model.items():
        compare_file(top / "files" / name, data)
    with contextlib.closing(sqlite3.connect(top / "rows.db")) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        count, highest = database.execute("select count(*), max(number) from rows").fetchone()
    assert count == highest >= least_rows, f"{count} rows up to {highest}, of {least_rows} that were committed"


class Round:
    def __init__(self, rig, combination, chance):
        self.rig, self.combination, self.chance = rig, combination, chance
        self.filesystem, self.size = chance.choice(["ext4", "xfs"]), SIZE
        seed = rig.image("seed.img", SIZE)
        run(
            f"mkfs.{self.filesystem}", "-q", *(["-b", 4096] if self.filesystem == "ext4" else ["-s", "size=4096"]), seed
        )
        self.parts = table.Parts(rig, combination, seed)
        name = unique_name(rig)
        self.disk = Attached(name, "", rig.folder / name)
        self.files = Files(self.disk.directory / "files", random.Random(chance.random()))
        self.footprints, self.log_was_broken = {}, False
        self.mount()
        self.files.folder.mkdir()
        self.start_sqlite()

    def some_memory(self):
        return f"{self.chance.randrange(16, 48) if self.parts.evicts else self.chance.randrange(600, 900)}M"

    def mount(self):
        options = "--name", self.disk.name, "--fs", self.filesystem, "--memory", self.some_memory(), "--delay", "200ms"
        command = "mount", *self.parts.arguments(), *options, self.disk.directory
        done = weir(*command, status=None)
        if self.log_was_broken and "it is stale" in done.stderr:
            self.parts.replace_log()  # as the message says; the comparison that follows shows that nothing is lost
            done = weir(*command)
        assert done.returncode == 0, done.stderr
        self.log_was_broken = False

    def start_sqlite(self):
        mode = self.chance.choice(["delete", "wal"])
        self.sqlite = self.rig.spawn(sys.executable, "-c", SQLITE, self.disk.directory, mode)
        wait_until(self.committed_rows, "a commit")

    def committed_rows(self):
        assert self.sqlite.is_running(), self.sqlite.log
        return int(["0", *self.sqlite.output[-40:].split("\n")[1:-1]][-1])

    def note_footprint(self):
        """The descriptors and the private memory of the keeper and the worker.

        Memory counts once it is allocated. Resident memory rises for minutes, as the fixed buffers are first used.
        """
        for pid in self.disk.pids():
            process = Path(f"/proc/{pid}")
            allocated = KIB * int(re.search(r"VmData:\s*(\d+)", (process / "status").read_text())[1])
            self.footprints.setdefault(pid, []).append((len(os.listdir(process / "fd")), allocated))

    # The events.

    def kill_worker(self):
        kill(self.disk.status()["worker_pid"])

    def upgrade(self):
        weir("restart", self.disk.name, "--upgrade")

    def retune(self):
        weir("set", self.disk.name, "--memory", self.some_memory(), "--delay", f"{self.chance.randrange(1, 2000)}ms")

    def trim(self):
        run("fstrim", self.disk.directory)

    def grow(self):
        self.size = min(self.size + 4 * MIB, MOST_SIZE)
        done = weir("set", self.disk.name, "--size", self.size, status=None)
        assert done.returncode == 0 or "CAP_SYS_RESOURCE" in done.stderr, done.stderr
        assert self.disk.status()["size_bytes"] == self.size

    def break_a_store(self):
        role, model = self.chance.choice(list(self.parts.models.items()))
        self.log_was_broken |= role == table.WRITE_LOG
        model.set_fault(self.chance.choice(["failing", "full", "hung"]))
        time.sleep(self.chance.uniform(0.05, 0.5))
        model.set_fault(None)

    def clone(self):
        with self.files.lock:
            model, rows = self.files.copy_of_model(), self.committed_rows()
            copy = mount_clone(self.rig, self.disk.name, *self.chance.choice([[], ["--spill", self.rig.folder]]))
        time.sleep(self.chance.uniform(0, 0.3))
        compare_tree(copy.directory, model, rows)
        copy.stop()

    def save(self):
        saved = self.rig.folder / "saved.img"
        with self.files.lock:
            model, rows = self.files.copy_of_model(), self.committed_rows()
            weir("save", self.disk.name, saved, "--force")
        name = unique_name(self.rig)
        weir("mount", saved, "--overlay", "--overcommit", "--name", name, self.rig.folder / name)
        compare_tree(self.rig.folder / name, model, rows)
        weir("stop", name)

    def cut_power(self):
        """The files are synced first, so that their model holds. SQLite goes on committing until the cut."""
        with self.files.lock:
            rows = self.committed_rows()
            if table.DEFERRED in self.combination:
                weir("sync", self.disk.name)
            else:
                run("sync", "--file-system", self.disk.directory)
            time.sleep(self.chance.uniform(0, 0.3))
            rows = rows if table.DEFERRED in self.combination else self.committed_rows()
            self.parts.cut_power(self.disk.kill)
            weir("stop", "--force", self.disk.name)
            self.sqlite.kill()
            self.parts.power_on()
            self.mount()
            compare_tree(self.disk.directory, self.files.model, rows)
            self.start_sqlite()

    def events(self):
        """Some rounds keep one worker throughout, so that a leak in it can show."""
        found = [self.retune, self.trim, self.clone, self.save]
        if self.combination & {table.MEMORY, table.FILE} and table.OVERLAY not in self.combination:
            found.append(self.grow)
        if self.parts.models:
            found.append(self.break_a_store)
        if self.chance.random() < 0.75:
            found += [self.kill_worker, self.upgrade] if self.disk.status()["resends"] else []
            found += [self.cut_power] if self.parts.is_durable else []
        return found

    def run(self, seconds):
        """Every event comes once, and then they come at random until the time is up. Returns how many there were."""
        events, deadline = self.events(), time.monotonic() + seconds
        self.chance.shuffle(events)
        with self.files.changing() as worker:
            for count, event in enumerate(itertools.chain(events, iter(lambda: self.chance.choice(events), None))):
                if worker.done() or (count >= len(events) and time.monotonic() > deadline):
                    break
                time.sleep(self.chance.uniform(0, 0.2))
                event()
                self.note_footprint()
        rows = self.committed_rows()
        self.sqlite.kill()
        compare_tree(self.disk.directory, self.files.model, rows)
        self.disk.stop()
        if self.parts.is_durable:
            self.parts.cut_power()
            self.parts.power_on()
            weir("mount", *self.parts.stores, "--name", self.disk.name, self.disk.directory)
            compare_tree(self.disk.directory, self.files.model, rows)
            self.disk.stop()
        for samples in self.footprints.values():
            check_flat(samples)
        return count


def check_flat(samples):
    """A leak raises every late sample of a process above all its earlier ones, which a passing peak does not."""
    if len(samples) < 24:
        return
    early, late = samples[: 2 * len(samples) // 3], samples[-len(samples) // 6 :]
    for index, slack, what in (0, 2, "descriptors"), (1, 4 * MIB, "bytes of private memory"):
        most, least = max(sample[index] for sample in early), min(sample[index] for sample in late)
        assert least <= most + slack, f"a process held at most {most} {what} at first, and at least {least} in the end"


def run_round(seed, seconds, features=()):
    chance = random.Random(seed)
    stores = [one for one in table.STORES if one in features] or [chance.choice(table.STORES)]
    combination = table.draw(chance, {*features, *stores, table.FUSE}, avoided=[table.READ_ONLY])
    print(f"seed {seed}: {table.describe(combination)}", end="", flush=True)
    with Rig() as rig:
        try:
            print(f": {Round(rig, combination, chance).run(seconds)} events", flush=True)
        except BaseException:
            print("".join(f"\n--- {path.name}\n{path.read_text()}" for path in rig.run_dir.glob("*.log")))
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="of the first round")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    for seed in itertools.count(arguments.seed):
        if time.monotonic() > deadline:
            break
        run_round(seed, min(ROUND_SECONDS, deadline - time.monotonic()))
    print("Nothing was wrong.")


if __name__ == "__main__":
    main()
