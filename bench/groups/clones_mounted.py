"""A private PostgreSQL from a seeded one, against overlayfs and cp -a, all in RAM"""

import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench import kernel
from bench.figures import Bench, Figure, Unavailable, ratio
from bench.groups.deferred_databases import postgres
from bench.stalls import stall_figures
from harness import MIB, TIMEOUT_SECONDS, Process, Rig, run, weir

# pgbench's scale. With its log, the database's folder then holds about 600 MiB.
SCALE = 20
WRITTEN_BYTES = 64 * MIB


class Copy(ABC):
    """A way to put a private copy of the seed's folder at `place`."""

    def __init__(self, rig: Rig, seed: Path, place: Path) -> None:
        self.rig, self.seed, self.place = rig, seed, place
        place.mkdir()

    @abstractmethod
    def make(self) -> None:
        pass

    @abstractmethod
    def drop(self) -> None:
        pass

    def reset(self) -> None:
        self.drop()
        self.make()


class Clone(Copy):
    def make(self) -> None:
        self.rig.callback(weir, "stop", "--force", "job", status=None)
        weir("clone", self.seed, self.place, "--name", "job", "--overcommit")

    def drop(self) -> None:
        weir("stop", "job")

    def reset(self) -> None:
        weir("reset", "job")


class Overlayfs(Copy):
    def make(self) -> None:
        upper, work = self.place.with_suffix(".upper"), self.place.with_suffix(".work")
        upper.mkdir()
        work.mkdir()
        self.rig.callback(run, "umount", "--lazy", self.place, status=None)
        options = f"lowerdir={self.seed},upperdir={upper},workdir={work}"
        run("mount", "-t", "overlay", "-o", options, "overlay", self.place)

    def drop(self) -> None:
        run("umount", self.place)
        run("rm", "-r", self.place.with_suffix(".upper"), self.place.with_suffix(".work"))


class PlainCopy(Copy):
    def make(self) -> None:
        run("cp", "-a", self.seed / "postgres", self.place)

    def drop(self) -> None:
        run("rm", "-r", self.place / "postgres")


def start_postgres(rig: Rig, folder: Path) -> Process:
    """Returns once it has answered a query. pg_ctl is not used, as it looks only ten times a second."""
    program = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
    server = rig.spawn(program, "-D", folder, "-k", folder, "-c", "listen_addresses=", user="nobody", cwd="/")
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while "ready to accept" not in server.log and server.is_running() and time.monotonic() < deadline:
        time.sleep(0.001)
    return server


def first_answer_ms(rig: Rig, copy: Copy, is_reset: bool) -> float:
    """The time until a query on the seeded rows is answered. The copy is then made dirty, and its server stopped."""
    folder, start = copy.place / "postgres", time.monotonic()
    (copy.reset if is_reset else copy.make)()
    server = start_postgres(rig, folder)
    query = "select abalance, (select count(*) from pgbench_history) from pgbench_accounts where aid = 1"
    answer = postgres("psql", "-h", folder, "-Atc", query, "postgres")
    milliseconds = 1000 * (time.monotonic() - start)
    assert answer.strip() == "0|0", f"the copy is not as the seed is: {answer}"
    postgres("pgbench", "-h", folder, "-n", "-t", "200", "postgres")
    server.stop()
    return milliseconds


def create_seed(rig: Rig, place: Path) -> None:
    folder = place / "postgres"
    folder.mkdir()
    shutil.chown(folder, "nobody")
    postgres("initdb", "--no-sync", "-D", folder)
    server = start_postgres(rig, folder)
    postgres("pgbench", "-h", folder, "--initialize", f"--scale={SCALE}", "postgres")
    server.stop()


def measure_copies(bench: Bench, copies: dict[str, Copy]) -> Iterator[Figure]:
    times: dict[tuple[str, bool], list[float]] = {(name, is_reset): [] for name in copies for is_reset in (False, True)}
    turns = list(copies.items())
    for _ in range(bench.rounds):
        for name, copy in turns:
            for is_reset in False, True:
                times[name, is_reset].append(first_answer_ms(bench.rig, copy, is_reset))
            copy.drop()
        turns.reverse()
    for is_reset, what in (False, "a private database"), (True, "a dirty one is reset and"):
        for name in "overlayfs", "cp -a":
            label = f"Time until {what} answers: against {name}"
            yield ratio(label, times["Weir", is_reset], times[name, is_reset], "ms")


def measure(bench: Bench) -> Iterator[Figure]:
    if os.geteuid() != 0:
        raise Unavailable("it needs root, to mount")
    rig = bench.rig
    rig.folder.chmod(0o711)
    gold, ram = rig.folder / "gold", kernel.tmpfs(rig)
    gold.mkdir()
    weir("mount", "--name", "gold", "--size", "1G", gold)
    rig.callback(weir, "stop", "--force", "gold")
    create_seed(rig, gold)
    run("cp", "-a", gold, ram / "seed")

    copies = {
        "Weir": Clone(rig, gold, rig.folder / "job"),
        "overlayfs": Overlayfs(rig, ram / "seed", ram / "overlaid"),
        "cp -a": PlainCopy(rig, ram / "seed", ram / "copied"),
    }
    yield from measure_copies(bench, copies)

    with (gold / "written").open("wb") as file:
        file.write(bytes(WRITTEN_BYTES))
        file.flush()
        os.fsync(file.fileno())
        yield from stall_figures(bench, "to a file", "gold", partial(os.pwrite, file.fileno()), WRITTEN_BYTES)
