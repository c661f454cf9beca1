"""Held-out error: predictions for a sample of rows, against the returns that really followed them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.labels import FIRST_HASH
from tdstream.data.numbers import Array, Floats
from tdstream.features import Features
from tdstream.numerics.groups import FEWEST_GROUPS
from tdstream.numerics.returns import Probes

_FEWEST_SCORED = 30
_COMPLETE = 0.01  # a return is complete once the discount on what is still unseen is this small
_FEW_INCOMPLETE = 0.02
_MOST_CELLS, _ROWS_A_CELL, _WIDEST_LINEAR = 256, 200, 64
_FLAGGED_LABELS = 8
_SCORED_NUMBERS = 1 << 20
_WORSE = 1.01  # times the baseline: with many rows, even a gap that nobody would care about is not chance


@dataclass(frozen=True)
class HeldOut:
    """RMS error against returns, and that of always predicting their mean; lists, with several signals.

    `bootstrapped` is the share of those returns that had not been seen yet, and came from a reference model.
    With signals, `worse_by_signal` has a verdict for each, and `worse_than_baseline` says whether any is true.
    """

    error: float | list[float]
    baseline: float | list[float]
    samples: int
    bootstrapped: float
    worse_than_baseline: bool
    worse_by_signal: list[bool] | None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


class Targets(NamedTuple):
    """The sampled rows that can be scored."""

    states: Floats
    returns: Floats  # (n, R)
    weight: Floats
    group: Array  # in the model's own groups
    part: Array  # in the few groups that all models share
    taken: Array
    unseen: Floats

    def after(self, clock: int) -> Targets:
        return Targets(*(array[self.taken > clock] for array in self))


def targets_of(probes: Probes, groups: int) -> Targets:
    """A return that is cut short is completed by a reference model, unless so few are that they can be left out."""
    used = probes.weight > 0
    incomplete = used & (probes.unseen > _COMPLETE)
    bootstraps = np.count_nonzero(incomplete) > _FEW_INCOMPLETE * np.count_nonzero(used)
    sample = Probes(*(array[used if bootstraps else used & ~incomplete] for array in probes))
    returns, unseen = sample.returns, sample.unseen * bootstraps
    if bootstraps:
        returns = returns + unseen[:, None] * _reference_values(sample)
    part = sample.group.astype(int) * FEWEST_GROUPS // groups
    return Targets(sample.states, returns, sample.weight, sample.group, part, sample.taken, unseen)


def _reference_values(sample: Probes) -> Floats:
    """The values of the states at which the returns stop, by LSTD(1) on the sample alone.

    Its features are the nearest of some sampled states, and a vector's own numbers. It knows nothing of the model
    that is scored, so every model of a stream is held to the same returns.
    """
    from scipy import sparse

    count, both = len(sample.states), _coordinates(np.vstack([sample.states, sample.tails]))
    width, deviation = both.shape[1], both[:count].std(axis=0)
    both = (both - both[:count].mean(axis=0)) / np.where(deviation > 0, deviation, 1)
    centres = np.unique(both[:count], axis=0) if width > 1 else np.unique(both[:count])[:, None]
    if len(centres) > min(_MOST_CELLS, count // 4):
        centres = centres[np.linspace(0, len(centres) - 1, 1 + count // _ROWS_A_CELL).astype(int)]
    nearest = (np.square(centres).sum(axis=1) / 2 - both @ centres.T).argmin(axis=1)
    cells = sparse.csr_array((np.ones(2 * count), (np.arange(2 * count), nearest)), (2 * count, len(centres)))
    phi = sparse.hstack([cells, both.clip(-5, 5)[:, : width * (width <= min(_WIDEST_LINEAR, count // 20))]], "csr")
    weighted, gaps = phi[:count].T.multiply(sample.weight / sample.weight.mean()), 1 - sample.unseen
    typical = sample.weight @ sample.returns / max(sample.weight @ gaps, 1e-9 * sample.weight.sum())
    a = (weighted @ (phi[:count] - phi[count:].multiply(sample.unseen[:, None]))).toarray()
    b = weighted @ (sample.returns - np.outer(gaps, typical))
    return np.asarray(typical + phi[count:] @ np.linalg.solve(a + 0.1 * np.eye(len(a)), b))


def _coordinates(states: Floats) -> Floats:
    """A named state may have gaps, which get a flag, and hashed labels, of which the commonest get one each."""
    is_missing = np.isnan(states)
    is_hashed = ((states >= FIRST_HASH) & (states < 2 * FIRST_HASH)).any(axis=0)
    numbers = np.where(is_missing, np.nansum(states, axis=0) / (~is_missing).sum(axis=0).clip(1), states)
    columns = [numbers[:, ~is_hashed], is_missing[:, is_missing.any(axis=0)]]
    for codes in states.T[is_hashed]:
        labels, counts = np.unique(codes, return_counts=True)
        columns.append(codes[:, None] == labels[np.argsort(-counts, kind="stable")[:_FLAGGED_LABELS]])
    return np.hstack(columns)


def predictions(features: Features, targets: Targets, weights_without: Callable[[int], Floats]) -> Floats:
    """(n, R) by the weights that did not learn from each row's group."""
    values, step = np.empty(targets.returns.shape), max(1, _SCORED_NUMBERS // features.per_state)
    for group in np.unique(targets.group):
        inside, weights = np.flatnonzero(targets.group == group), weights_without(group)
        for rows in np.split(inside, range(step, len(inside), step)):
            values[rows] = features.compute(targets.states[rows]).times(weights)
    return values


def score(targets: Targets, values: Floats, has_signals: bool) -> HeldOut | None:
    weights = np.bincount(targets.part, targets.weight, FEWEST_GROUPS)
    if len(values) < _FEWEST_SCORED or np.count_nonzero(weights) < 2:
        return None
    totals = by_part(targets, targets.returns)
    means_without = (totals.sum(axis=0) - totals) / (weights.sum() - weights)[:, None]
    errors, trivial = (
        by_part(targets, np.square(targets.returns - each)) for each in (values, means_without[targets.part])
    )
    gap, doubt = mean_and_error(errors - trivial, weights)
    is_real = gap > 2 * doubt + 1e-6 * np.square(targets.returns).mean(axis=0)
    error, baseline = (np.sqrt(each.sum(axis=0) / weights.sum()).tolist() for each in (errors, trivial))
    worse = (is_real & np.greater(error, np.multiply(_WORSE, baseline))).tolist()
    bootstrapped = float(targets.weight @ targets.unseen / weights.sum())
    if has_signals:
        return HeldOut(error, baseline, len(values), bootstrapped, any(worse), worse)
    return HeldOut(error[0], baseline[0], len(values), bootstrapped, worse[0], None)


def by_part(targets: Targets, values: Floats) -> Floats:
    """(P, R) weighted sums."""
    return np.asarray(((targets.part == np.arange(FEWEST_GROUPS)[:, None]) * targets.weight) @ values)


def mean_and_error(sums: Floats, weights: Array) -> tuple[Floats, Floats]:
    """A weighted mean and its standard error, from its sums over independent parts."""
    mean, parts = sums.sum(axis=0) / weights.sum(), np.count_nonzero(weights)
    deviations = (sums - np.outer(weights, mean)) / weights.sum()
    return mean, np.sqrt(np.square(deviations).sum(axis=0) * parts / max(1, parts - 1))
