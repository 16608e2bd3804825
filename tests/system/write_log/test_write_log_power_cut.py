"""Power cuts with a write log, over stores that keep, drop or tear what was not flushed.

WEIR_POWER_CUTS=50 makes the long run.
"""

import random
import sys
import time

import pytest

from harness import MIB, wait_until, weir
from power_cuts import COMMITTER, CUTS, Stores, check_file_system, make_ext4


@pytest.mark.root
@pytest.mark.timeout(60 + 30 * CUTS)
def test_sqlite_on_ext4_loses_no_reported_commit(rig):
    """After every other cut the mount replays the log itself, on the way to the next cut."""
    stores, chance, place = Stores(rig, 64 * MIB, 2 * MIB, last="--write-log"), random.Random(3), rig.folder / "mount"
    place.mkdir()
    make_ext4(stores.images[0])
    name, reported, replays = rig.folder.name, 0, 0
    rig.callback(weir, "stop", "--force", name, status=None)
    for cut in range(CUTS):
        replays += (
            "replayed" in weir("mount", "--name", name, *stores.power_on(cut + 1), "--memory", "8M", place).stderr
        )
        committer = rig.spawn(sys.executable, "-c", COMMITTER, place, ["delete", "wal"][cut % 2])
        assert int(wait_until(lambda: committer.output.split()[:-1], "a commit")[0]) > reported
        time.sleep(chance.uniform(0.1, 0.4))
        assert committer.is_running(), committer.log
        stores.cut_power()
        weir("stop", "--force", name)
        committer.kill()
        reported = int(committer.output.rpartition("\n")[0].split()[-1])
        if cut % 2 == 0:
            replays += "Replayed" in weir("recover", *stores.power_on(cut + 1)).stdout
            stores.cut_power()
            assert check_file_system(rig, stores.images[0]) >= reported
    assert replays > 0
