"""What a server in the background keeps of the command that started it."""

import fcntl
import os
import random

import pytest

from devices import attach, unique_name, what_is_missing
from harness import MIB, weir

pytestmark = pytest.mark.skipif(what_is_missing() is not None, reason=str(what_is_missing()))
DATA = random.Random(4).randbytes(MIB)


def test_a_pipe_and_a_lock_of_the_caller_are_let_go(rig):
    read_end, write_end = os.pipe2(os.O_NONBLOCK)
    rig.callback(os.close, read_end)
    with open(write_end, "wb"), (rig.folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        attach(rig, "--size", "1M", pass_fds=[write_end, lock.fileno()])
    assert os.read(read_end, 1) == b""
    with (rig.folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_store_and_a_config_file_may_be_descriptors(rig):
    image = rig.image("disk.img", MIB)
    name = unique_name(rig)
    with image.open("r+b") as store:
        text = f"[disk {name}]\nstore = /dev/fd/{store.fileno()}\n"
        with rig.image("weir.conf", text.encode()).open() as config:
            fds = [store.fileno(), config.fileno()]
            path = weir("attach", "--config", f"/dev/fd/{config.fileno()}", pass_fds=fds).stdout.strip()
    weir("restart", name)
    with open(path, "r+b") as device:
        device.write(DATA)
    weir("stop", name)
    assert image.read_bytes() == DATA
