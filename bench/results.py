"""What one run of a group leaves behind, as a JSON file."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.figures import Figure, Target


def _figure(row: dict[str, Any]) -> Figure:
    given = {field.name: row[field.name] for field in dataclasses.fields(Figure) if field.name in row}
    given["target"] = Target(**row["target"]) if row["target"] else None
    return Figure(**given)


@dataclass(frozen=True)
class Result:
    group: str
    title: str
    conditions: str
    figures: list[Figure]
    skipped: str = ""  # why there are no figures

    @property
    def plot_name(self) -> str:
        return f"bench-{self.group}.png"

    def save(self, path: Path) -> None:
        rows = [dataclasses.asdict(row) | {"median": row.median, "missed": row.is_missed} for row in self.figures]
        path.write_text(json.dumps(dataclasses.asdict(self) | {"figures": rows}, indent=2) + "\n")

    @staticmethod
    def load(path: Path) -> "Result":
        saved = json.loads(path.read_text())
        figures = [_figure(row) for row in saved["figures"]]
        return Result(path.stem, saved["title"], saved["conditions"], figures, saved.get("skipped", ""))
