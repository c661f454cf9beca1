"""Finds the periods at which rewards or endings recur with a counter, as at yearly renewals or on weekends."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds

_LOOKED_AT, _COUNTS, _LONGEST_PERIOD, _MOST_SIGNALS, _MOST_CYCLES = 16_384, 32_768, 400, 8, 2
_SURE, _MOSTLY = 6.0, 0.3  # standard errors; of the changes from one count to the next
_PADDING, _NEIGHBOURS, _A_LINE, _FEWEST_TURNS = 16, 64, 40.0, 8  # a line has so many times its neighbours' power
_LEAKED = 1e-4  # of the power of a trend may show at other frequencies
_FEW_ROWS = 8  # for each count


class Cycle(NamedTuple):
    period: float
    start: float  # a place at which it begins, just after its most unusual phase


class _Counts(NamedTuple):
    """Of the rows that lie within `_COUNTS` steps of a counter."""

    step: float
    first: float
    rows: Array
    counts: Array  # for each of those, how many steps it lies above the first


def steps_of(folds: Folds, place: int) -> Floats:
    """By how much some of the rows that go on change one place of the state."""
    some = slice(0, folds.rows, 1 + folds.rows // _LOOKED_AT)
    return np.asarray(
        (folds.states[folds.following[some], place] - folds.states[some, place])[folds.discount[some] > 0]
    )


def _counts_at(folds: Folds, place: int) -> _Counts | None:
    """None unless most changes of the number are alike."""
    steps, column = steps_of(folds, place), folds.states[: folds.rows, place]
    if not len(steps := steps[abs(steps) > 0]):
        return None
    step = float(np.partition(steps, len(steps) // 2)[len(steps) // 2])
    if (is_usual := abs(steps - step) < 0.02 * abs(step)).mean() <= 0.5:
        return None
    step = float(steps[is_usual].mean())  # they may have been rounded
    rows = np.flatnonzero(abs(column - np.nanmedian(column)) < abs(step) * _COUNTS / 2)
    if not len(rows):
        return None
    first = float(column[rows].min())
    return _Counts(step, first, rows, ((column[rows] - first) / abs(step)).round().astype(int))


def cycles_of(folds: Folds, place: int) -> tuple[Cycle, ...]:
    if not (found := _counts_at(folds, place)) or found.counts.max() < 3:
        return ()
    step, first, rows, counts = found
    weight, cycles = folds.weight[rows], list[Cycle]()
    signals = np.vstack([folds.plain_rewards[rows, :_MOST_SIGNALS].T, folds.discount[rows]])
    signals = signals[np.ptp(signals, axis=1) > 1e-9 * abs(signals).max(axis=1)]
    signals -= (signals @ weight / max(weight.sum(), 1e-300))[:, None]
    for _ in range(_MOST_CYCLES * bool(len(signals))):
        lines, jumps = ([find(counts, weight, seen) for seen in signals] for find in (_line, _recurring_jump))
        clearest = lines if max(lines)[0] else jumps
        clarity, period = max(clearest)
        if not clarity:
            break
        phases = (counts % period).astype(int)
        mass = np.bincount(phases, weight).clip(1e-300)
        means = np.array([np.bincount(phases, weight * seen) / mass for seen in signals])
        peak = (np.square(means[clearest.index((clarity, period))]) * mass).argmax()
        # The values build up towards that phase, and start afresh after it.
        cycles.append(Cycle(period * abs(step), first + peak * abs(step) + step / 2))
        signals = signals - means[:, phases]
    return tuple(cycles)


def _line(counts: Array, weight: Floats, seen: Floats) -> tuple[float, float]:
    """The clarity and the period of the strongest line in the spectrum, or zeros. It takes many turns to make one."""
    mass = np.bincount(counts, weight)
    if len(mass) < 2 * _NEIGHBOURS:
        return 0.0, 0.0
    means = np.bincount(counts, weight * seen) / mass.clip(1e-300)
    size = _PADDING * _NEIGHBOURS * -(-len(mass) // _NEIGHBOURS)
    power = np.square(abs(np.fft.rfft(means * np.sqrt(mass) * np.hanning(len(mass)), size)))[:-1]
    usual = np.median(power.reshape(-1, _PADDING * _NEIGHBOURS // 2), axis=1)
    usual = np.maximum(usual, np.r_[usual[:1], usual[:-1]]).repeat(_PADDING * _NEIGHBOURS // 2)  # it falls steeply
    is_line = power > _A_LINE * usual + _LEAKED * power.max()
    is_line[: _FEWEST_TURNS * size // len(mass)] = False
    is_line[1:-1] &= (power[1:-1] >= power[:-2]) & (power[1:-1] >= power[2:])
    if not is_line.any():
        return 0.0, 0.0
    # A pattern with sharp edges has lines at all multiples of its own frequency.
    peak = int(np.flatnonzero(is_line & (power > _MOSTLY * power[is_line].max()))[0])
    period = size / peak
    is_whole = abs(size / round(period) - peak) < _PADDING / 4
    return float(power[peak] / max(usual[peak], 1e-300)), float(round(period) if is_whole else period)


def _recurring_jump(counts: Array, weight: Floats, seen: Floats) -> tuple[float, float]:
    """As `_line`, for changes from one count to the next that are alike a period later. Two turns will do."""
    mass = np.bincount(counts, weight)
    periods = np.arange(2, min(_LONGEST_PERIOD, len(mass) * 2 // 3) + 1)
    weights = mass[1:] * mass[:-1] / (mass[1:] + mass[:-1]).clip(1e-300)  # the rows on a change's thinner side
    changes = np.diff(np.bincount(counts, weight * seen) / mass.clip(1e-300))
    changes = weights * (changes - weights @ changes / max(weights.sum(), 1e-300))
    noise = np.bincount(counts, np.square(weight * seen)) / np.square(mass.clip(1e-150))
    noise = (noise[1:] + noise[:-1]) * np.square(weights)
    if np.square(changes).sum() < 1e-12 * weight @ np.square(weight) / len(mass):
        return 0.0, 0.0
    shared, pairs, variance = (
        np.array([products[period::period].sum() for period in periods])
        for products in map(_lagged_products, (changes, weights, noise))
    )
    clarity, size = shared / np.sqrt(variance.clip(1e-9 * noise.max() ** 2 + 1e-300)), shared / pairs.clip(1e-300)
    whole = (np.square(changes).sum() - noise.sum()) / max(np.square(weights).sum(), 1e-300)
    scores = clarity * size * ((clarity > _SURE) & (size > _MOSTLY * whole))
    return (float(clarity[scores.argmax()]), float(periods[scores.argmax()])) if scores.any() else (0.0, 0.0)


def has_a_pattern(folds: Folds, place: int, errors: Floats) -> bool:
    """Whether the `errors` are alike at some lag of a counter that has few rows for each count."""
    if not (found := _counts_at(folds, place)) or len(found.rows) > _FEW_ROWS * len(np.unique(found.counts)):
        return False
    errors = errors[found.rows] - errors[found.rows].mean()
    products, variances = (
        _lagged_products(np.bincount(found.counts, each))[1:_LONGEST_PERIOD] for each in (errors, np.square(errors))
    )
    return bool((np.square(products) > _SURE**2 * variances.clip(1e-9 * variances.max(initial=0))).any())


def _lagged_products(series: Array) -> Floats:
    """For each lag, the sum of the products of all two entries that lie so far apart."""
    return np.fft.irfft(np.square(abs(np.fft.rfft(series, 2 * len(series)))))[: len(series)]
