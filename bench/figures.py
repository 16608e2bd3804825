"""What a group of benchmarks is handed, and what it hands back."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness import Rig


class Unavailable(Exception):
    """A group cannot run here. The message says what it lacks."""


@dataclass(frozen=True)
class Target:
    bound: float
    is_floor: bool

    def is_met_by(self, value: float) -> bool:
        return value >= self.bound if self.is_floor else value <= self.bound


def at_least(bound: float) -> Target:
    return Target(bound, is_floor=True)


def at_most(bound: float) -> Target:
    return Target(bound, is_floor=False)


@dataclass(frozen=True)
class Figure:
    """One row of the report, with a value for each round. A comparison also keeps what each side measured."""

    label: str
    values: list[float]
    unit: str
    target: Target | None = None
    weir: list[float] = field(default_factory=list)
    peer: list[float] = field(default_factory=list)
    side_unit: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def is_missed(self) -> bool:
        return self.target is not None and not self.target.is_met_by(self.median)


def ratio(label: str, weir: list[float], peer: list[float], unit: str, target: Target | None = None) -> Figure:
    return Figure(label, [ours / theirs for ours, theirs in zip(weir, peer)], "x", target, weir, peer, unit)


@dataclass(frozen=True)
class Bench:
    rig: Rig
    rounds: int
    runtime_seconds: float  # of one timed run
    output: Path  # the folder of the results

    def compare(
        self, label: str, weir: Callable[[], float], peer: Callable[[], float], unit: str, target: Target | None = None
    ) -> Figure:
        """Weir's measure over its peer's. They take turns to go first, so that a machine's drift favours neither."""
        ours: list[float] = []
        theirs: list[float] = []
        turns = [(weir, ours), (peer, theirs)]
        for _ in range(self.rounds):
            for measure, values in turns:
                values.append(measure())
            turns.reverse()
        return ratio(label, ours, theirs, unit, target)


def geometric_mean(label: str, comparisons: Sequence[Figure], target: Target | None = None) -> Figure:
    """The mean of several comparisons' ratios, round by round."""
    rounds = zip(*(figure.values for figure in comparisons))
    return Figure(label, [statistics.geometric_mean(ratios) for ratios in rounds], "x", target)
