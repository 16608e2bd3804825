"""Draws a group's figures: a panel for each unit, and a row for each figure."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import ticker
from matplotlib.figure import Figure as Plot

from bench.figures import Figure
from bench.report import quantity
from bench.results import Result

ROW_INCHES, PANEL_INCHES = 0.36, 0.55
LEGEND = "dot: median     line: lowest to highest     triangle: target, pointing to the good side     red: missed"


def _plain(text: str) -> str:
    return text.replace("`", "").replace("$", r"\$")


def _scale(axes: Any, unit: str, figures: Sequence[Figure]) -> None:
    """Ratios get a logarithmic axis, on which a loss and the same gain lie equally far from 1."""
    values = [value for figure in figures for value in figure.values]
    values += [figure.target.bound for figure in figures if figure.target]
    if unit == "x" and min(values) > 0:
        low, high = min(*values, 1) / 1.3, max(*values, 1) * 1.3
        axes.set(xscale="log", xlim=(low, high))
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)) if high / low > 4 else ticker.AutoLocator())
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.axvline(1, color="grey", linewidth=1)
    else:
        axes.set_xlim(min(*values, 0), max(values) * 1.1 or 1)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axes.set_xlabel("ratio" if unit == "x" else unit, fontsize=8)


def _panel(axes: Any, unit: str, figures: Sequence[Figure]) -> None:
    for row, figure in enumerate(figures):
        ink = {"color": "tab:red" if figure.is_missed else "tab:blue", "clip_on": False}
        axes.plot([min(figure.values), max(figure.values)], [row, row], linewidth=2, **ink)
        axes.plot(figure.median, row, "o", **ink)
        axes.text(1.01, row, quantity(figure.median, unit), transform=axes.get_yaxis_transform(), va="center", size=8)
        if figure.target:
            marker = ">" if figure.target.is_floor else "<"
            axes.plot(figure.target.bound, row, marker, color="black", fillstyle="none", clip_on=False)
    _scale(axes, unit, figures)
    axes.set_yticks(range(len(figures)), [textwrap.fill(_plain(figure.label), 55) for figure in figures])
    axes.set_ylim(len(figures) - 0.5, -0.5)
    axes.tick_params(labelsize=8)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def draw(result: Result, path: Path) -> None:
    panels: dict[str, list[Figure]] = {}
    for figure in result.figures:
        panels.setdefault(figure.unit, []).append(figure)
    inches = 0.7 + PANEL_INCHES * len(panels) + ROW_INCHES * len(result.figures)
    plot = Plot(figsize=(8.5, inches), layout="constrained")
    column = plot.subplots(len(panels), squeeze=False, height_ratios=[len(rows) for rows in panels.values()])[:, 0]
    for axes, (unit, figures) in zip(column, panels.items()):
        _panel(axes, unit, figures)
    plot.suptitle(_plain(result.title), fontsize=10)
    plot.supxlabel(LEGEND, fontsize=8, color="grey")
    plot.savefig(path, dpi=100)
