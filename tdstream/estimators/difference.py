"""Compares two models that read the same rows. Most of their errors are then shared, and cancel."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tdstream.data.numbers import Floats
from tdstream.errors import InputError
from tdstream.estimators.estimate import Average, Bounded, Estimate
from tdstream.numerics.jackknife import DEFAULT_LEVEL
from tdstream.numerics.totals import margins_of_difference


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
    margins = margins_of_difference(one, other, level, noise, a.checksums == b.checksums)
    if one.smoothing.any() and other.smoothing.any():
        margins = margins - _likeness(a, b) * (one.smoothing + other.smoothing[::-1])
    return a.with_bounds(one.value - other.value, margins)


def _likeness(a: Estimate, b: Estimate) -> Any:
    """(R,) from 0 to 1. One ridge holds back the same of what two sets of weights have in common, so that cancels."""
    settings = [
        (each.features.describe(), each.weights.shape, each.gamma, each.diagnostics["lambda"]) for each in (a, b)
    ]
    is_audited = any(each.support and each.support.slack is not None for each in (a, b))
    if settings[0] != settings[1] or is_audited or not a.jackknife or (constant := a.features.constant()) is None:
        return 0
    mass, constant = a.jackknife.mass, np.tile(constant, len(a.weights) // len(constant))

    def size(weights: Floats) -> Floats:
        """Without the constant, which no ridge holds back."""
        level = (mass * constant) @ weights / (mass @ constant**2 + 1e-300)
        return np.asarray(np.sqrt(mass @ np.square(weights - np.outer(constant, level))))

    return 1 - np.minimum(
        size(a.weights - b.weights) / np.maximum(np.minimum(size(a.weights), size(b.weights)), 1e-300), 1
    )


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
