"""Reads the lists of mutants in this folder, and finds where each one applies."""

import functools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parents[1]


class StaleMutant(Exception):
    """The source has changed so that the mutant can no longer be made."""


@functools.cache
def _sources() -> dict[Path, str]:
    return {path: path.read_text() for path in sorted((ROOT / "src").rglob("*.c"))}


@dataclass(frozen=True)
class Mutant:
    name: str  # the list's name, a slash, and its own
    test: str  # the one to try first
    old: str
    new: str

    def apply(self) -> tuple[Path, str]:
        """Returns the one file that has the old text, and its broken contents. Line breaks and indents may differ."""
        pattern = re.compile(r"\s+".join(map(re.escape, self.old.split())))
        sites = [(path, found) for path, text in _sources().items() for found in pattern.finditer(text)]
        if len(sites) != 1:
            where = "".join(f" {path.relative_to(ROOT)}" for path, _ in sites)
            raise StaleMutant(f"its old text is in src/ {len(sites)} times, not once{where and ':'}{where}")
        path, found = sites[0]
        return path, found.string[: found.start()] + self.new + found.string[found.end() :]


def load() -> list[Mutant]:
    return [
        Mutant(f"{path.stem}/{name}", entry.get("test", ""), entry["old"], entry["new"])
        for path in sorted(FOLDER.glob("*.toml"))
        for name, entry in tomllib.loads(path.read_text()).items()
    ]
