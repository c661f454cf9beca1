"""What every benchmark shares: a row of the table, and a timer."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """Two rates from the same run. `target` is the least ratio wanted."""

    job: str
    ours: float
    baseline: float
    unit: str
    against: str
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The best time of `repeats` runs, after one that warms up."""
    work()
    return min(seconds(work) for _ in range(repeats))


def in_turn(*works: Callable[[], object], repeats: int = 7) -> list[float]:
    """The best time of each. They take turns, so that a change in the machine's speed falls on all alike."""
    return [min(times) for times in zip(*([seconds(work) for work in works] for _ in range(repeats)), strict=True)]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
