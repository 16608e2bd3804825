"""Every pair of features in the table of combinations works, or is refused at the start with the way out."""

import mmap
import os
import random

import pytest

import libweir
from clones import clone
from combinations import (
    DEVICE,
    DRIVERS,
    KERNEL,
    MEMORY,
    READ_ONLY,
    RULES,
    VHOST_USER,
    Parts,
    all_pairs,
    completions,
    covering_combinations,
    describe,
    is_allowed,
    plainest_allowed,
    tables,
)
from devices import attach, what_is_missing
from harness import KIB, MIB, ROOT, connect, status_of, weir
from vhost_client import FrontEnd
from workers import kill

SEED = random.Random(1).randbytes(2 * MIB) + b"text" * MIB + bytes(2 * MIB)
PIECE_BYTES = 64 * KIB


def make_parts(rig, combination):
    if combination & {DEVICE, *DRIVERS} and what_is_missing():
        pytest.skip(what_is_missing())
    return Parts(rig, combination, rig.image("seed.img", SEED))


def open_frontends(rig, name, combination):
    """Returns a function to read and one to write, for each frontend."""
    status, found = status_of(name), []
    if KERNEL not in combination:
        for handle in connect(status["uris"][0]), rig.enter_context(libweir.connect(name)):
            found.append((handle.pread, handle.pwrite))
    if VHOST_USER in combination:
        queue = rig.enter_context(FrontEnd(rig.folder / "vm.sock")).queues[0]
        found.append(
            (lambda length, offset: queue.read(offset, length), lambda data, offset: queue.write(offset, data))
        )
    if status.get("device"):

        def transfer(call, flags, data, offset):
            fd = os.open(status["device"], flags | os.O_DIRECT)
            with open(fd, "rb"), mmap.mmap(-1, len(data)) as aligned:
                aligned[:] = data
                assert call(fd, [aligned], offset) == len(data)
                return aligned[:]

        found.append(
            (
                lambda length, offset: transfer(os.preadv, os.O_RDONLY, bytes(length), offset),
                lambda data, offset: transfer(os.pwritev, os.O_WRONLY, data, offset),
            )
        )
    return found


def write_and_compare(frontends, model, chance, is_writable):
    for _, write in frontends:
        offset, data = chance.randrange(0, len(SEED), PIECE_BYTES), chance.randbytes(PIECE_BYTES)
        if is_writable:
            write(data, offset)
            model[offset : offset + len(data)] = data
        for read, _ in frontends:
            assert read(PIECE_BYTES, offset) == model[offset : offset + PIECE_BYTES]


@pytest.mark.parametrize("combination", covering_combinations(), ids=describe)
def test_a_combination_keeps_its_data_through_a_clone_a_kill_an_upgrade_and_a_stop(rig, combination):
    parts, chance, is_writable = make_parts(rig, combination), random.Random(2), READ_ONLY not in combination
    arguments = *parts.arguments(), "--memory", "6M" if parts.evicts else "32M"
    name = (attach(rig, *arguments) if combination & {*DRIVERS} else rig.serve(*arguments)).name
    model = bytearray(len(SEED) if MEMORY in combination else SEED)
    write_and_compare(open_frontends(rig, name, combination), model, chance, is_writable)
    if KERNEL not in combination:
        copy, moment = clone(rig, name), bytes(model)
        disk = connect(status_of(name)["uris"][0])
        if is_writable:
            model[: 7 * MIB] = bytes(MIB) + SEED[: 6 * MIB]
            disk.pwrite(model[: 7 * MIB], 0)
        kill(status_of(name)["worker_pid"])
        assert copy.connect().pread(len(SEED), 0) == moment
        copy.stop()
    weir("restart", name, "--upgrade")
    weir("set", name, "--memory", "5M" if parts.evicts else "24M")
    frontends = open_frontends(rig, name, combination)
    write_and_compare(frontends, model, chance, is_writable)
    assert frontends[0][0](len(SEED), 0) == model
    weir("stop", name)
    if parts.stores:
        parts.cut_power()
        parts.power_on()
        bare = rig.serve(*parts.stores, "--read-only").connect()
        assert bare.pread(len(SEED), 0) == (model if parts.is_durable else SEED)


def refused_combinations():
    """For each pair that a rule names or that nothing can make work, the combination that the fewest rules refuse."""
    found = set()
    for pair in all_pairs():
        if not is_allowed(pair) or not plainest_allowed(pair):
            refused = (one for one in completions(pair) if not is_allowed(one))
            found.add(min(refused, key=lambda one: sum(bool(rule.refuses(one)) for rule in RULES)))
    return sorted(found, key=sorted)


@pytest.mark.parametrize("combination", refused_combinations(), ids=describe)
def test_a_refusal_gives_the_reason_and_the_way_out(rig, combination):
    parts = make_parts(rig, combination)
    done = weir("attach" if KERNEL in combination else "serve", *parts.arguments(), status=None)
    assert any(rule.complaint in done.stderr for rule in RULES if rule.refuses(combination)), done.stderr
    assert done.returncode in (1, 2) and done.stderr.count("\n") == 1 and "; " in done.stderr


def test_the_reference_has_the_same_table():
    assert tables() in (ROOT / "docs/reference/combinations.md").read_text()
