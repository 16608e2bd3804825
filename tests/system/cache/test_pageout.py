"""--pageout."""

import random

import pytest

from harness import KIB, MIB, weir

PAGE = 4 * KIB


@pytest.mark.parametrize("policy, keeps_some", [(None, True), ("One-Pass", False), ("second-lap", False)])
def test_only_the_default_keeps_part_of_a_loop_larger_than_memory(rig, policy, keeps_some):
    data = random.Random(1).randbytes(3 * MIB // 2)
    server = rig.serve(rig.image("disk.img", data), "--memory", "1M", *(["--pageout", policy] if policy else []))
    disk = server.connect()
    # Backwards, so that nothing is read ahead.
    for _ in range(4):
        for offset in reversed(range(0, len(data), PAGE)):
            assert disk.pread(PAGE, offset) == data[offset : offset + PAGE]
    assert (server.status()["hit_bytes"] > len(data) / 2) == keeps_some


def test_wrong_uses_are_refused(rig):
    image = rig.image("disk.img", MIB)
    assert "choose s3-fifo, one-pass or second-lap" in weir("serve", image, "--pageout", "lru", status=2).stderr
    assert "--pageout needs a store" in weir("serve", "--size", "1M", "--pageout", "one-pass", status=2).stderr
