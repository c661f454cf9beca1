"""Compares two models that read the same rows. Most of their errors are then shared, and cancel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tdstream.data.numbers import Floats
from tdstream.errors import InputError
from tdstream.estimators.estimate import Average, Bounded, Estimate
from tdstream.numerics.jackknife import DEFAULT_LEVEL
from tdstream.numerics.totals import Total, margins_of_difference


def difference(
    a: Estimate, b: Estimate, states: Any = None, weights: ArrayLike | None = None, level: float = DEFAULT_LEVEL
) -> Bounded:
    """a − b, with a paired interval.

        value, low, high = tdstream.difference(new_policy, old_policy)

    It is of Σ weights × value(states), and by default of their mean. With no states it is of the start values,
    or for average reward, of the gains.
    """
    for each in (a, b):
        if not isinstance(each, Estimate):
            raise InputError(f"expected two estimates, such as model.estimate() gives; got {type(each).__name__}")
    _check_rows(a, b)
    if isinstance(a, Average) != isinstance(b, Average):
        raise InputError("one model has relative values and the other has discounted ones, so they do not compare")
    noise = np.zeros(a.weights.shape[1])
    if states is not None:
        one, other = a.sum_of(states, weights), b.sum_of(states, weights)
    elif weights is not None:
        raise InputError("there are weights, but no states for them")
    elif isinstance(a, Average) and isinstance(b, Average):
        one, other = a.rate, b.rate
    else:
        (one, deviations), (other, others) = a.sum_of_starts(), b.sum_of_starts()
        if not _start_alike(a, b):
            raise InputError(
                "the two models weigh the start states differently, by their half_life, their rows' weights or the "
                "order of the rows: name the states to compare"
            )
        noise = np.linalg.norm(deviations - others, axis=0)
    pull: Any = 0.0
    if _are_smoothed_alike(a, b) and one.rows and other.rows:
        pull, held_back = _smoothing_of_difference(a, b, one, other)
        one, other, noise = one.unsmoothed(), other.unsmoothed(), np.hypot(noise, held_back)
    margins = margins_of_difference(one, other, level, noise, a.checksums == b.checksums)
    return a.with_bounds(one.value - other.value, margins + np.maximum([[-1], [1]] * np.atleast_1d(pull), 0))


def _are_smoothed_alike(a: Estimate, b: Estimate) -> bool:
    """Whether one kind of ridge acts on the same weights in both. They were then probed with the same numbers."""
    if not all(each.support and each.support.slack is None for each in (a, b)):
        return False
    mine, theirs = (
        (each.features.describe(), each.weights.shape, each.support and each.support.probe_scale is None)
        for each in (a, b)
    )
    return mine == theirs and not isinstance(a, Average)


def _smoothing_of_difference(a: Estimate, b: Estimate, one: Total, other: Total) -> tuple[Floats, Floats]:
    """(R,) each: how far the ridge has moved a − b, and the standard deviation of what else it holds back.

    That cancels only so far as the two sums rest on the same weights, and the two models' weights are alike.
    """
    (pull, probed), (other_pull, other_probed) = _smoothing(a, one), _smoothing(b, other)
    shared = _likeness(a, b) * _overlap(one, other, len(a.weights)) if probed.any() else 0
    variance = (np.square(probed - other_probed) + 2 * (1 - shared) * probed * other_probed).mean(axis=0)
    return pull - other_pull, np.sqrt(np.maximum(variance, 0))


def _smoothing(estimate: Estimate, total: Total) -> tuple[Floats, Floats]:
    """The ridge's (R,) pull on the total, and (P, R) what it would hold back from it of P random sets of weights."""
    support, rows, none = estimate.support, total.rows, np.zeros((1, len(total.value)))
    assert support and rows
    pull = none if support.pull is None else rows.times(support.pull)
    probes, scale = support.probes, support.probe_scale
    probed = none if probes is None or scale is None else np.outer(rows.times(probes), scale)
    return total.size * pull[0], total.size * probed


def _likeness(a: Estimate, b: Estimate) -> Floats:
    """(R,) from 0 to 1: how the two sets of weights are correlated, as the ridge measures them."""
    prior, constant = a.features.prior(), a.features.constant()
    is_shrunk = 1 if constant is None else constant[:, None] == 0

    def squared_size(weights: Floats) -> Floats:
        blocks = weights.reshape(-1, a.features.count, weights.shape[1])
        return np.asarray((blocks * (prior.penalty @ blocks if prior else blocks * is_shrunk)).sum(axis=(0, 1)))

    both = squared_size(a.weights) + squared_size(b.weights)
    return np.maximum(1 - squared_size(a.weights - b.weights) / np.maximum(both, 1e-300), 0)


def _overlap(one: Total, other: Total, size: int) -> float:
    """The cosine between the two sums' features. It is 0 for policies that never take the same action."""
    mine, theirs = (each.rows.total(np.ones(1), size) for each in (one, other) if each.rows)
    return max(0.0, float(mine @ theirs / (np.linalg.norm(mine) * np.linalg.norm(theirs) + 1e-300)))


def read_the_same(a: Estimate, b: Estimate) -> bool:
    return bool(a.checksums and b.checksums and (a.transitions, a.checksums[0]) == (b.transitions, b.checksums[0]))


def _check_rows(a: Estimate, b: Estimate) -> None:
    if not (a.checksums and b.checksums):
        raise InputError("an estimate of release 0.1 does not say which rows it read: fit it again")
    if not read_the_same(a, b) or a.schema.signals != b.schema.signals:
        found = (
            f"one has {a.transitions:,} transitions and the other {b.transitions:,}"
            if a.transitions != b.transitions
            else "their states, rewards or endings differ"
        )
        raise InputError(f"the two models did not read the same rows, so they cannot be paired: {found}")


def _start_alike(a: Estimate, b: Estimate) -> bool:
    assert a.starts and b.starts
    same_states = np.array_equal(a.starts.states, b.starts.states, equal_nan=True)
    return same_states and np.allclose(a.starts.shares, b.starts.shares, rtol=1e-6, atol=0)
