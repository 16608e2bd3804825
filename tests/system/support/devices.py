"""Block devices and mounts for the system tests and benchmarks, always cleared away.

disk = mount(rig, "--size", "64M")
(disk.directory / "file").write_text("hello")
disk.stop()
"""

import contextlib
import json
import os
import select
import signal
import struct
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import TIMEOUT_SECONDS, WEIR, Rig, Word, run, status_of, weir


def what_is_missing() -> str | None:
    """Why this machine cannot make a block device, or None if it can."""
    if os.geteuid() != 0:
        return "needs root"
    for node in "/dev/fuse", "/dev/loop-control":
        try:
            os.close(os.open(node, os.O_RDWR))
        except OSError as error:
            return f"cannot open {node}: {error.strerror}"
    capabilities = int(Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0], 16)
    return None if capabilities >> 21 & 1 else "needs CAP_SYS_ADMIN"


def unique_name(rig: Rig, stem: str = "disk") -> str:
    """A name that no other test has, since loop devices are the whole machine's. Its disk is cleared away."""
    name = Path(tempfile.mkdtemp(prefix=f"{rig.folder.name}-{stem}", dir=rig.folder)).name
    rig.callback(weir, "stop", "--force", name, status=None)
    return name


def loop_device(rig: Rig, path: Path, *options: str) -> str:
    """A plain loop device over the file, which is cleared away."""
    device = run("losetup", "--find", "--show", *options, path).stdout.strip()
    rig.callback(run, "losetup", "--detach", device)
    return device


def loop_devices(name: str) -> list[str]:
    """The loop devices that belong to the disk of that name, by the kernel's account."""
    found = []
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            if f"weir-{name}-" in backing.read_text():
                found.append(f"/dev/{backing.parts[3]}")
    return found


@dataclass(frozen=True)
class Requests:
    reads: int
    writes: int
    discards: int
    flushes: int


def device_requests(device: str) -> Requests:
    """What the device has completed, by the kernel's account. An empty write that only flushes counts as both."""
    fields = [int(field) for field in Path("/sys/block", Path(device).name, "stat").read_text().split()]
    return Requests(reads=fields[0], writes=fields[4], discards=fields[11], flushes=fields[15])


def mount_entry(directory: Path) -> Any:
    """The source, fstype and options of what is mounted there, or None."""
    found = run("findmnt", "--json", "--mountpoint", directory, status=None).stdout
    return json.loads(found)["filesystems"][-1] if found else None


def partition_table(size: int, *spans: tuple[int, int], sector: int = 512) -> bytes:
    """A whole disk with an MBR and nothing else. A span is a partition's start and length, in bytes."""
    entries = [struct.pack("<4xB3xII", 0x83, start // sector, length // sector) for start, length in spans]
    return ((bytes(446) + b"".join(entries)).ljust(510, b"\0") + b"\x55\xaa").ljust(size, b"\0")


@dataclass(frozen=True)
class Attached:
    name: str
    device: str
    directory: Path

    def status(self) -> Any:
        return status_of(self.name)

    def pids(self) -> list[int]:
        status = self.status()
        return [status["keeper_pid"], status["worker_pid"]]

    def stop(self) -> None:
        weir("stop", self.name)

    def kill(self) -> None:
        """Kills the keeper and the worker, with no chance for either to act, and returns when both have gone."""
        members = [os.pidfd_open(pid) for pid in self.pids()]
        for how in signal.SIGSTOP, signal.SIGKILL:
            for member in members:
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(member, how)
        for member in members:
            select.select([member], [], [], TIMEOUT_SECONDS)
            os.close(member)


def attach(rig: Rig, *arguments: Word, **options: Any) -> Attached:
    name = unique_name(rig)
    return Attached(name, weir("attach", "--name", name, *arguments, **options).stdout.strip(), rig.folder / name)


def mount(rig: Rig, *arguments: Word, wrapper: Sequence[Word] = ()) -> Attached:
    """Mounts on a new folder, whose name would trip a shell or a careless reader of the mount table."""
    name = unique_name(rig)
    directory = rig.folder / name / "a $(mount) point\\"
    directory.mkdir()
    return Attached(name, run(*wrapper, WEIR, "mount", "--name", name, *arguments, directory).stdout.strip(), directory)
