"""Past each limit of docs/reference/limits.md that no other test reaches, there is a refusal."""

import json
import os
import socket

import pytest

from clones import clone
from harness import weir


@pytest.mark.parametrize(
    "words, cause",
    [
        ("--size 4097T", "at most 4 PiB"),
        ("--size 1M --memory 4097G", "at most 4 TiB"),
        ("new.img --size 1M --write-log log --write-log-size 1025G", "at most 1 TiB"),
        (" ".join(f"member{number}" for number in range(33)), "at most 32 stores"),
    ],
    ids=["disk", "memory", "write log", "stripe"],
)
def test_a_start_past_a_limit_is_refused_and_creates_nothing(rig, words, cause):
    assert cause in weir("serve", *words.split(), status=2, cwd=rig.folder).stderr
    assert sorted(os.listdir(rig.folder)) == ["logs", "run"]


def open_link(rig, name):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, socket.socket(socket.AF_UNIX) as control:
        control.connect(str(rig.run_dir / f"{name}.control"))
        socket.send_fds(control, [b'{"command":"link"}\n'], [theirs.fileno()])
        assert json.loads(control.makefile().readline()) == {}
    return rig.enter_context(ours)


def test_a_disk_has_at_most_256_clones_at_a_time(rig):
    source = rig.serve("--size", "1M")
    source.connect().pwrite(b"old", 0)
    # A link counts from the moment that it is made, and these are much quicker to make than clones.
    links = [open_link(rig, source.name) for _ in range(255)]
    last = clone(rig, source.name)
    assert "256 snapshots and clones" in weir("clone", source.name, status=1).stderr
    source.connect().pwrite(b"new", 0)
    assert last.connect().pread(3, 0) == b"old"
    links[0].close()
    assert clone(rig, source.name).connect().pread(3, 0) == b"new"
