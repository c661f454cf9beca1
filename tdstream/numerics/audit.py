"""Checks weights against a sample of single steps, which says the same whatever order the rows came in.

TD forgets early rows and is slow on nearly dependent features, and a trace joins rows that a sorted file has put side
by side. LSTD(0) on the sample has none of those faults. It is noisy, but it shows when the weights are far off.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features import Features
from tdstream.numerics.observed import Background
from tdstream.numerics.returns import Probes

MANY_CUTS = 0.01
_FEWEST_ROWS, _ROWS_A_DIRECTION, _MOST_DIRECTIONS = 150, 20, 64
_AUDITED_NUMBERS = 1 << 20
_DEPENDENT = 1e-13
_MATERIAL = 0.15  # of the spread
_FEWEST_EVENTS, _NOTICEABLE = 10, 0.1  # the second is a share of the values


class _Audit(NamedTuple):
    """Each (R,) array is a root mean square over the sampled states."""

    correction: Floats  # (K, R) from the weights to those that fit the sample
    gap: Floats  # what that changes the values by
    noise: Floats  # the standard error of that change
    spread: Floats  # the standard deviation of r + γ V(s')
    leeway: Floats  # how far λ = 1 lies from λ = 0, as it does with features that cannot represent the values
    is_chancy: Array  # whether a few of all the rows decide the values


def has_many_cuts(totals: Any, background: Background) -> bool:
    """Whether traces were cut often enough to matter, should the cuts depend on what came next."""
    return bool(totals.cuts > 10 + MANY_CUTS * totals.transitions / max(background.horizon, 10))


def has_wild_ratios(totals: Any, decay: float) -> bool:
    """Whether products of ratios that fade by `decay` a step have no finite variance, so that their spread misleads."""
    staying = 1 - totals.episodes / max(1, totals.transitions)
    return bool(
        totals.off_policy and staying * decay**2 * totals.ratio_square_sum * totals.transitions > totals.ratio_sum**2
    )


def audited(
    fields: dict[str, Any], features: Features, probes: Probes, background: Background, totals: Any, lam: float,
    is_wild: bool = False,
) -> dict[str, Any]:  # fmt: skip
    """The fields of an estimate. Its intervals reach to the sample's values; if it has none, a gap withholds."""
    # Returns say nothing of another policy, or of rows that may be out of order.
    support, lam = fields["support"], 0 if totals.off_policy or has_many_cuts(totals, background) else lam
    if (found := _audit(features, fields["weights"], probes, background, lam > 0)) is None:
        return fields
    # The sample's values differ from those of all the rows by less than its noise, and by nothing if it has them all.
    chance = found.noise * np.sqrt(max(0, 1 - np.count_nonzero(probes.weight) / background.rows))
    excess = found.gap - 2 * found.noise - chance
    if not fields.get("jackknife"):
        refuted = excess > _MATERIAL * found.spread + lam * found.leeway
        chancy = found.is_chancy | (background.bounds == 0).all(axis=0)
        if (refuted | chancy).any():
            support = replace(support, refuted=refuted | chancy, chancy=chancy if chancy.any() else None)
    elif is_wild or (excess > 0).any() or totals.cuts > MANY_CUTS * totals.transitions:
        pull = (0 if support.pull is None else support.pull) + found.correction
        support = replace(support, pull=pull, slack=found.gap + 2 * chance)
    return fields | {"support": support}


def _audit(
    features: Features, weights: Floats, probes: Probes, background: Background, has_returns: bool
) -> _Audit | None:
    """None if the sample is too small."""
    sample = Probes(*(array[probes.weight * probes.ratio > 0] for array in probes))
    if (count := len(sample.weight)) < _FEWEST_ROWS:
        return None
    directions = _directions(weights, background, min(_MOST_DIRECTIONS, count // _ROWS_A_DIRECTION))
    signals, gain = weights.shape[1], sample.weight * sample.ratio / (sample.weight @ sample.ratio)

    def at(states: Floats, discount: Floats) -> list[Floats]:
        """The discounted values, and the same along each direction."""
        live, both = np.flatnonzero(discount > 1e-12), np.hstack([weights, directions])
        products, step = np.zeros((count, both.shape[1])), max(1, _AUDITED_NUMBERS // features.per_state)
        for start in range(0, len(live), step):
            rows = live[start : start + step]
            products[rows] = features.compute(states[rows]).times(both) * discount[rows, None]
        return np.hsplit(products, [signals])

    values, along = at(sample.states, np.ones(count))
    whitening = _whitening(along, gain)
    along = along @ whitening

    def fit(rewards: Floats, discount: Floats, following: Floats) -> tuple[Floats, Floats, Floats]:
        next_values, next_along = at(following, discount)
        weighted = along.T * gain
        influence = np.linalg.pinv(weighted @ (along - next_along @ whitening), 1e-9) @ weighted
        targets = rewards + next_values
        return influence @ (targets - values), np.square(influence).sum(axis=0), targets

    change, leverage, targets = fit(sample.rewards, sample.discount, sample.next_states)
    by_returns = fit(sample.returns, sample.unseen, sample.tails)[0] if has_returns else change
    # The rows may hold a rare reward or ending that the sample lacks.
    surprise = background.extremes.max(axis=0) + background.has_endings * np.sqrt(gain @ np.square(values))
    variance = leverage @ np.square(targets - values) + np.square(surprise * background.horizon / count)
    spread = np.sqrt(gain @ np.square(targets - gain @ targets))
    gap, leeway = (np.linalg.norm(each, axis=0) for each in (change, by_returns - change))
    # Each row's part in the variance of the values.
    parts, sampled = (
        leverage[:, None] * np.square(targets - values),
        min(1, len(probes.weight.nonzero()[0]) / background.rows),
    )
    total = parts.sum(axis=0)
    is_material = total * sampled > _NOTICEABLE**2 * (gain @ np.square(values + along @ change))
    concentration = np.square(parts / np.where(total > 0, total, 1)).sum(axis=0) * sampled
    is_chancy = is_material & (concentration > 1 / _FEWEST_EVENTS)
    return _Audit(directions @ (whitening @ change), gap, np.sqrt(variance), spread, leeway, is_chancy)


def _directions(weights: Floats, background: Background, most: int) -> Floats:
    """(K, D) the ways in which the weights may be corrected. With many features, only in their level and scale."""
    if len(weights) <= most:
        return np.eye(len(weights))
    return weights[:, :most] if background.constant is None else np.c_[background.constant, weights[:, :most]]


def _whitening(along: Floats, gain: Floats) -> Floats:
    """Combines the directions into independent ones, each of which has a mean square of 1."""
    products = along.T * gain @ along
    scale = np.divide(1, np.sqrt(products.diagonal()), out=np.zeros(len(products)), where=products.diagonal() > 0)
    sizes, axes = np.linalg.eigh(products * scale * scale[:, None])
    return np.asarray(scale[:, None] * axes[:, sizes > _DEPENDENT] / np.sqrt(sizes[sizes > _DEPENDENT]))
