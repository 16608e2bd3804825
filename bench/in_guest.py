"""Runs a benchmark's commands in the guest of `make test-vm`, whose kernel has drivers that the host's may lack.

    guest = BenchGuest(bench.rig)
    device = guest.run(WEIR, "attach", "--size", "64M").stdout.strip()
    speed = job.requests_per_second([f"--filename={device}"], 64 * MIB, seconds, run=guest.run)

The guest stays up until the rig is cleared away, so `Bench.compare` can let two sides take turns in it.
"""

import itertools
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from bench.figures import Unavailable
from guest import Guest, accelerator, fetch_kernel
from harness import TIMEOUT_SECONDS, Rig, Word

# The guest runs the scripts 0.sh, 1.sh and so on as they appear in its folder, and does nothing else meanwhile.
_RUN_SCRIPTS = """
set +x
mount -t tmpfs tmpfs /mnt
export WEIR_RUN_DIR=/mnt/run
for ((number = 0; ; number++)); do
    until test -e $number.sh; do sleep 0.1; done
    status=0
    bash $number.sh </dev/null >/mnt/$number.out 2>/mnt/$number.err || status=$?
    echo $status >$number.status
    cp /mnt/$number.out /mnt/$number.err .
    touch $number.ended
done
"""


class BenchGuest:
    """A guest that runs one command at a time. Each socket of `disks` is a device in it: /dev/vda, /dev/vdb and so on.

    Its /mnt is a tmpfs, and its other folders are those that tests/vm/guest.py describes. `options` go to QEMU.
    """

    def __init__(self, rig: Rig, disks: Sequence[Path] = (), options: Sequence[str] = ()) -> None:
        if platform.machine() != "x86_64" or not shutil.which("qemu-system-x86_64"):
            raise Unavailable("needs an x86-64 host with qemu-system-x86_64")
        fetch_kernel()
        self._guest = Guest(rig, _RUN_SCRIPTS, disks, options=options)
        self._numbers = itertools.count()

    @property
    def kind(self) -> str:
        """For the labels of figures, since an emulated processor changes what each step costs."""
        return "under KVM" if "kvm" in accelerator() else "emulated"

    def run(self, *command: Word, timeout: float = TIMEOUT_SECONDS) -> subprocess.CompletedProcess[str]:
        """Runs a command in the guest and returns its output as text. It must succeed within `timeout` seconds."""
        words = [str(word) for word in command]
        stem = self._guest.folder / str(next(self._numbers))
        stem.write_text(shlex.join(["timeout", "--verbose", str(timeout), *words]))
        stem.rename(stem.with_suffix(".sh"))
        self._guest.await_file(f"{stem.name}.ended")
        status, output, errors = (stem.with_suffix(end).read_text() for end in (".status", ".out", ".err"))
        if int(status) != 0:
            raise AssertionError(f"{words} exited with {int(status)} in the guest:\n{output}{errors}")
        return subprocess.CompletedProcess(words, 0, output, errors)

    def reload_module(self, name: str, *parameters: str) -> None:
        """Gives parameters to a module of tests/vm/modules.txt, all of which were loaded without any."""
        self.run("/busybox/rmmod", name)
        self.run("sh", "-c", 'name=$1; shift; /busybox/insmod /modules/??-"$name".ko "$@"', "sh", name, *parameters)
