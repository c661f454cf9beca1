"""Numbers that steps move along, such as a tenure or a countdown: where the log cuts them off, and what recurs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds

STRAYS = 7  # so few rows say nothing of the place where they lie
_LOOKED_AT = 16_384
_ENDINGS_A_LOOP, _LONGEST_LOOP = 100, 1 / 3  # that is horizons' worth of rows; a share of the range
_COUNTS, _LONGEST_PERIOD, _MOST_SIGNALS = 4096, 400, 8
_SURE, _MOSTLY = 6.0, 0.3  # standard errors; of the changes from one count to the next


class Cycle(NamedTuple):
    period: float
    start: float  # a count at which it begins, just after its largest change


class Counter(NamedTuple):
    """If steps carry the number out of the rows' range, no row says what lies beyond, and a fit that went on there
    could be bent at will. It is taken to go through its last `loop` again and again."""

    runs_down: bool = False
    runs_up: bool = False
    loop: float = 0.0  # at 0, it stays at the end
    cycle: Cycle | None = None


def counter_at(folds: Folds, place: int) -> Counter:
    here, tails = folds.states[: folds.rows, place], folds.states[folds.rows :, place]
    some = slice(0, folds.rows, 1 + folds.rows // _LOOKED_AT)
    steps = (folds.states[folds.following[some], place] - here[some])[folds.discount[some] > 0]
    falls, rises = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
    below, above = np.count_nonzero(tails < np.nanmin(here)), np.count_nonzero(tails > np.nanmax(here))
    runs_down, runs_up = bool(below > STRAYS * bool(rises) and falls), bool(above > STRAYS * bool(falls) and rises)
    counts = max(np.count_nonzero(steps == 1), np.count_nonzero(steps == -1)) > (falls + rises) / 2
    cycle = _cycle(folds, here, bool(rises > falls)) if counts else None
    if runs_down == runs_up:
        return Counter(runs_down, runs_up, 0.0, cycle)
    loop = _loop(here if runs_up else -here, _ENDINGS_A_LOOP * folds.horizon)
    if cycle:
        loop = max(1, np.ceil(loop / cycle.period)) * cycle.period
    return Counter(runs_down, runs_up, float(loop), cycle)


def _loop(column: Floats, wanted: float) -> float:
    """The stretch at the top that has the `wanted` rows. All that lies beyond would hang on the last count's few."""
    values, rows = np.unique(column[~np.isnan(column)], return_counts=True)
    back = values[-1] - values[::-1]
    last = min(np.searchsorted(rows[::-1].cumsum(), wanted), np.searchsorted(back, _LONGEST_LOOP * back[-1]) - 1)
    return float(back[last + 1]) if last > 0 else 0.0


def _cycle(folds: Folds, column: Floats, counts_up: bool) -> Cycle | None:
    """The period at which the rewards or the endings change alike from one count to the next, as at renewals."""
    rows = np.flatnonzero((column == column.round()) & (abs(column - np.nanmedian(column)) < _COUNTS / 2))
    if not len(rows):
        return None
    first, weight = column[rows].min(), folds.weight[rows]
    counts = (column[rows] - first).astype(int)
    mass = np.bincount(counts, weight)
    periods = np.arange(2, min(_LONGEST_PERIOD, len(mass) * 2 // 3) + 1)
    if not len(periods):
        return None
    # The change from each count to the next is weighed by the rows on its thinner side.
    weights = mass[1:] * mass[:-1] / (mass[1:] + mass[:-1]).clip(1e-300)
    best, found, pairs = 0.0, None, _alike(weights, periods).clip(1e-300)
    for seen in (*folds.plain_rewards[rows, :_MOST_SIGNALS].T, folds.discount[rows]):
        if np.ptp(seen) <= 1e-9 * abs(seen).max():
            continue
        seen = seen - np.average(seen, weights=weight)
        changes = np.diff(np.bincount(counts, weight * seen) / mass.clip(1e-300))
        changes -= weights @ changes / max(weights.sum(), 1e-300)
        noise = np.bincount(counts, np.square(weight * seen)) / np.square(mass).clip(1e-300)
        noise = (noise[1:] + noise[:-1]) * np.square(weights)
        shared = _alike(weights * changes, periods)
        clarity = shared / np.sqrt(_alike(noise, periods).clip(1e-9 * noise.max() ** 2 + 1e-300))
        whole = (np.square(weights * changes).sum() - noise.sum()) / max(np.square(weights).sum(), 1e-300)
        scores = clarity * shared / pairs / max(whole, 1e-300)
        scores *= (clarity > _SURE) & (shared / pairs > _MOSTLY * whole) & (whole > 0)
        if scores.max() > best:
            best, period = scores.max(), int(periods[scores.argmax()])
            found = Cycle(float(period), float(first + _after_the_peak(counts % period, weight, seen, counts_up)))
    return found


def _alike(series: Floats, periods: Array) -> Floats:
    """For each period, the sum of the products of all two entries that lie a whole number of periods apart."""
    products = np.fft.irfft(np.square(abs(np.fft.rfft(series, 2 * len(series)))))[: len(series)]
    return np.array([products[period::period].sum() for period in periods])


def _after_the_peak(phases: Array, weight: Floats, seen: Floats, counts_up: bool) -> int:
    """The values build up towards the most unusual phase, and start afresh after it."""
    sums, mass = np.bincount(phases, weight * seen), np.bincount(phases, weight)
    return int((np.square(sums) / mass.clip(1e-300)).argmax()) + counts_up
