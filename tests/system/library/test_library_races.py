"""No torn or stale bytes, across processes. library_stress.c has the checks."""

import os
import signal
import struct
import time

import pytest

from harness import MIB, WEIR, wait_until

DISK_BYTES = 3 * MIB
WRITERS, MAPPINGS = 3, 4


class Race:
    def __init__(self, rig, workers_are_killed=False):
        self.rig, self.actors = rig, []
        self.ledger = rig.image("ledger", struct.pack("QQ4096x", False, workers_are_killed))

    def start(self, *arguments):
        self.actors.append(self.rig.spawn(WEIR.parent / "tests/library_stress", self.ledger, *arguments))

    def start_clients(self, server):
        self.start("write", server.name)
        self.start("nbd", server.uri)
        for mapping in range(MAPPINGS):
            self.start("read", server.name, mapping)

    def counts(self):
        for actor in self.actors:
            assert actor.is_running(), actor.log
        return struct.unpack_from(f"{WRITERS + MAPPINGS}Q", self.ledger.read_bytes(), 16)

    def advance(self, steps, actors=WRITERS + MAPPINGS):
        before = self.counts()[:actors]
        wait_until(lambda: all(now >= then + steps for now, then in zip(self.counts(), before)), "progress")

    def finish(self):
        with self.ledger.open("r+b") as file:
            file.write(struct.pack("Q", True))
        for actor in self.actors:
            assert actor.wait() == 0, actor.log


@pytest.fixture(params=["memory disk", "small cache"])
def options(request, rig):
    if request.param == "memory disk":
        return ["--size", DISK_BYTES]
    return [rig.image("disk.img", DISK_BYTES), "--memory", "512K", "--delay", "10ms"]


def test_clients_see_whole_and_current_pages(rig, options):
    race = Race(rig)
    race.start_clients(rig.serve(*options))
    race.advance(100)
    time.sleep(1)
    race.finish()


def test_clients_carry_on_while_workers_are_killed(rig, options):
    server = rig.serve(*options)
    race = Race(rig, workers_are_killed=True)
    race.start_clients(server)
    for _ in range(4):
        race.advance(20)
        os.kill(server.status()["worker_pid"], signal.SIGKILL)
    race.advance(20)
    race.finish()


def test_threads_share_an_embedded_disk(rig, options):
    race = Race(rig)
    race.start("embedded", *options)
    race.advance(300, WRITERS + 1)
    race.finish()
