"""Turns figures into Markdown."""

import os
import platform
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from bench.figures import Figure
from bench.results import Result
from harness import GIB


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, {memory_gib:.0f} GiB, "
        f"Linux {platform.release()}, {platform.freedesktop_os_release()['PRETTY_NAME']}"
    )


def quantity(value: float, unit: str) -> str:
    number = f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
    return number + unit if unit in ("", "x", "%") else f"{number} {unit}"


def _cells(figure: Figure) -> dict[str, str]:
    cells = {"Figure": figure.label, "Weir": "", "Peer": "", "Result": "", "Spread": "", "Target": ""}
    cells["Result"] = f"**{quantity(figure.median, figure.unit)}**"
    if figure.weir:
        cells["Weir"] = quantity(statistics.median(figure.weir), figure.side_unit)
        cells["Peer"] = quantity(statistics.median(figure.peer), figure.side_unit)
    if len(figure.values) > 1:
        cells["Spread"] = f"{quantity(min(figure.values), '')} to {quantity(max(figure.values), '')}"
    if figure.target:
        bound = f"{'≥' if figure.target.is_floor else '≤'} {quantity(figure.target.bound, figure.unit)}"
        cells["Target"] = f"{bound}, {'**missed**' if figure.is_missed else 'met'}"
    return cells


def progress_line(figure: Figure) -> str:
    return "  " + " | ".join(filter(None, _cells(figure).values())).replace("**", "")


def _table(figures: Sequence[Figure]) -> str:
    rows = [_cells(figure) for figure in figures]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] + ["---:"] * (len(columns) - 1), *([row[column] for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def markdown(results: Sequence[Result]) -> str:
    """The commonest conditions head the report, and a group that ran under others says so."""
    usual = statistics.mode(result.conditions for result in results)
    parts = [usual + "\n"]
    for result in results:
        parts.append(f"### {result.title}\n")
        if not result.figures:
            parts.append(f"Skipped: {result.skipped}\n")
            continue
        if result.conditions != usual:
            parts.append(result.conditions + "\n")
        parts += [_table(result.figures), f"![Medians and spread of {result.group}]({result.plot_name})\n"]
    return "\n".join(parts)
