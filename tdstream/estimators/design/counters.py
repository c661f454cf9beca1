"""Numbers that steps move along, such as a tenure or a countdown: where the log cuts them off."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.estimators.design.cycles import Cycle, cycles_of, steps_of
from tdstream.estimators.design.folds import Folds

STRAYS = 7  # so few rows say nothing of the place where they lie
_ENDINGS_A_LOOP, _LONGEST_LOOP = 100, 1 / 3  # that is horizons' worth of rows; a share of the range
_MOST_DRIFT = 2.5


class Counter(NamedTuple):
    """If steps carry the number out of the rows' range, no row says what lies beyond, and a fit that went on there
    could be bent at will. It is taken to go through its last `loop` again and again."""

    runs_down: bool = False
    runs_up: bool = False
    loop: float = 0.0  # at 0, it stays at the end
    cycles: tuple[Cycle, ...] = ()
    is_a_clock: bool = False  # it only ever goes on, and nothing ends


def counter_at(folds: Folds, place: int) -> Counter:
    steps, cycles = steps_of(folds, place), cycles_of(folds, place)
    runs_down, runs_up = _runs_out(folds, place, steps)
    is_a_clock = bool(((steps > 0).all() or (steps < 0).all()) and folds.discount.all())
    if runs_down == runs_up:
        return Counter(runs_down, runs_up, 0.0, cycles, is_a_clock)
    loop = _loop(folds.states[: folds.rows, place] * (runs_up - runs_down), _ENDINGS_A_LOOP * folds.horizon)
    if period := max((cycle.period for cycle in cycles), default=0):
        loop = max(1, np.ceil(loop / period)) * period
    return Counter(runs_down, runs_up, float(loop), cycles, is_a_clock)


def drift_in(folds: Folds, places: list[int]) -> Floats:
    """(R,) how much more the states past a counter's end may be worth than its loop says, if the trend goes on.

    That is a few times what the last third of its range would pay for ever, less what all rows would.
    """

    def for_ever(weight: Floats) -> Floats:
        return np.asarray(weight @ folds.paid / max(weight @ (1 - folds.discount), folds.weight.mean()))

    most = np.zeros(folds.paid.shape[1])
    for place in places:
        runs_down, runs_up = _runs_out(folds, place, steps := steps_of(folds, place))
        if runs_down != runs_up:
            column = folds.states[: folds.rows, place] * (runs_up - runs_down)
            stretch = _LONGEST_LOOP * (np.nanmax(column) - np.nanmin(column))
            drift = for_ever(folds.weight * (column >= np.nanmax(column) - stretch)) - for_ever(folds.weight)
            drift *= min(folds.horizon * np.nanmean(abs(steps)) / max(stretch, 1e-100), _MOST_DRIFT)
            most = np.where(abs(drift) > abs(most), drift, most)
    return most


def _runs_out(folds: Folds, place: int, steps: Floats) -> tuple[bool, bool]:
    """Below the rows' range, and above it."""
    here, tails = folds.states[: folds.rows, place], folds.states[folds.rows :, place]
    falls, rises = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
    below, above = np.count_nonzero(tails < np.fmin.reduce(here)), np.count_nonzero(tails > np.fmax.reduce(here))
    return bool(below > STRAYS * bool(rises) and falls), bool(above > STRAYS * bool(falls) and rises)


def _loop(column: Floats, wanted: float) -> float:
    """The stretch at the top that has the `wanted` rows. All that lies beyond would hang on the last count's few."""
    values, rows = np.unique(column[~np.isnan(column)], return_counts=True)
    back = values[-1] - values[::-1]
    last = min(np.searchsorted(rows[::-1].cumsum(), wanted), np.searchsorted(back, _LONGEST_LOOP * back[-1]) - 1)
    return float(back[last + 1]) if last > 0 else 0.0
