"""Snapshots and clones for the system tests and benchmarks, always cleared away.

copy = clone(rig, server.name)
copy.connect().pwrite(b"mine", 0)
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from devices import Attached, unique_name
from harness import WEIR, Rig, Word, connect, run, status_of, weir


@dataclass(frozen=True)
class Derived:
    name: str
    uri: str

    def connect(self) -> Any:
        return connect(self.uri)

    def status(self) -> Any:
        return status_of(self.name)

    def stop(self) -> None:
        weir("stop", self.name)


def snapshot(rig: Rig, source: Word, *arguments: Word) -> Derived:
    name = unique_name(rig, "s")
    return Derived(name, weir("snapshot", source, name, *arguments).stdout.strip())


def clone(rig: Rig, source: Word, *arguments: Word, wrapper: Sequence[Word] = ()) -> Derived:
    name = unique_name(rig, "c")
    return Derived(name, run(*wrapper, WEIR, "clone", source, "--name", name, *arguments).stdout.strip())


def mount_clone(rig: Rig, source: Word, *arguments: Word) -> Attached:
    name = unique_name(rig, "c")
    directory = rig.folder / name
    return Attached(name, weir("clone", source, directory, "--name", name, *arguments).stdout.strip(), directory)
