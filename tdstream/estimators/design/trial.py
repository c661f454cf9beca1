"""One candidate, fitted on the sample: a ridge for each kind of feature, and values that are held out by fold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import FOLDS, Folds
from tdstream.features.automatic import Basis
from tdstream.features.base import for_actions

_ROUNDS, _PROBES = 5, 2048
_STRENGTHS = 1.0, 0.2, 5.0, 25.0  # multiples of the ridges, among which held-out error chooses
# The ridges and the bumps' space are chosen on all folds, so noise that they have fitted looks real when held out too.
_SURELY_WEAKER = 2.0  # standard errors, at most
_FEW_GROUPS, _FOR_MORE_GROUPS, _FOR_A_PICKED_INPUT = 8, 2.5, 2.0
FEW_INPUTS = 6  # so many are never dropped from the bumps' space


@dataclass(frozen=True)
class Trial:
    basis: Basis
    lam: float
    ridges: Floats  # for each feature
    freedom: Floats  # for each feature: the share of its weight that the data decides, and not the ridge
    weights: Floats  # (A, K, R)
    values: Floats  # (states, R), each by the folds that do not hold it
    variance: float  # of a value, by the jackknife: the mean over states, summed over signals


def attempt(
    folds: Folds, basis: Basis, x: Floats, sums: Floats, lam: float, groups: Array, among: int, ridges: Floats
) -> Trial:
    """Features of one of `groups`, which were picked `among` so many, share a ridge. Its search starts at `ridges`."""
    size, roughness = sums.shape[1], basis.roughness()
    total = sums.sum(axis=0)
    floor = 1e-10 * np.abs(np.diag(total)) + 1e-12
    chance = _chance(basis, groups.max() + 1, among)
    for _ in range(_ROUNDS):
        penalty = for_actions(roughness * ridges[:, None], folds.actions)
        factors, freedom = _corrections(sums, total, penalty, floor, np.tile(groups, folds.actions), chance)
        ridges = (ridges * factors[groups]).clip(max=1e9)
    penalty = for_actions(roughness * ridges[:, None], folds.actions)
    weights = np.empty((FOLDS, size, len(_STRENGTHS), total.shape[1] - size))
    for place, strength in enumerate(_STRENGTHS):
        whole = total[:, :size] + strength * penalty + np.diag(floor)
        for fold, own in enumerate(sums):
            weights[fold, :, place] = np.linalg.solve(whole - own[:, :size], total[:, size:] - own[:, size:])
    values = _held_out(folds, basis, x, weights)
    best = _best_strength(folds, values, lam, min(_SURELY_WEAKER, chance.max() - 1))
    by_action = weights[:, :, best].mean(axis=0).reshape(folds.actions, basis.count, -1)
    some = folds.features(basis, x, np.arange(0, folds.rows, 1 + folds.rows // _PROBES)) @ weights[:, :, best]
    variance = float((FOLDS - 1) * some.var(axis=0).mean(axis=0).sum())
    freedom = freedom.reshape(folds.actions, -1).mean(axis=0)
    return Trial(basis, lam, ridges * _STRENGTHS[best], freedom, by_action, values[:, best].copy(), variance)


def _chance(basis: Basis, groups: int, among: int) -> Floats:
    """How many weights' worth of noise each group may hold for having been picked among many. The bumps are last."""
    chance = np.full(groups, max(1, _FOR_MORE_GROUPS * np.log(among / _FEW_GROUPS)))
    chance[-1] += _FOR_A_PICKED_INPUT * len(basis.projected) * (len(basis.projected) > FEW_INPUTS)
    return chance


def _best_strength(folds: Folds, values: Floats, lam: float, margin: float) -> int:
    """A weaker ridge must lead by `margin` standard errors."""
    gaps = _gaps(folds, values, lam)
    worst, (lead, doubt) = _worst(gaps), _leads(gaps)
    return int(np.where((np.array(_STRENGTHS) < 1) & (lead <= margin * doubt), np.inf, worst).argmin())


def _corrections(
    sums: Floats, total: Floats, penalty: Floats, floor: Floats, groups: Array, chance: Floats
) -> tuple[Floats, Floats]:
    """By what factor each group's ridge is off; and each feature's freedom.

    If the data decides a share s of a weight and the ridge is right, then 1 − s of the weight's square is noise. The
    folds show how much is.
    """
    size = len(total)
    inverse = np.linalg.inv(total[:, :size] + penalty + np.diag(floor))
    weights, held = inverse @ total[:, size:], inverse @ penalty
    left = sums[:, :, size:] - sums[:, :, :size] @ weights
    shifts = inverse @ np.hstack(list(left - left.mean(axis=0)))
    freedom = (1 - np.diag(held)).clip(0, 1)
    noise, squares, decided, expected = (
        np.bincount(groups, each).clip(1e-300)
        for each in (
            (shifts * (penalty @ shifts)).sum(axis=1) * FOLDS / (FOLDS - 1),
            (weights * (penalty @ weights)).sum(axis=1),
            1 - np.diag(held),
            np.diag(held) - (held * held.T).sum(axis=1),
        )
    )
    factors = noise / squares * (1 + chance / np.maximum(decided, 1)) / (expected / decided).clip(1e-6, 1)
    return np.nan_to_num(factors, nan=1).clip(1 / 20, 20), freedom


def _held_out(folds: Folds, basis: Basis, x: Floats, weights: Floats) -> Floats:
    flat = weights.reshape(*weights.shape[:2], -1)
    values = np.empty((len(x), flat.shape[2]))
    for block, phi in folds.blocks(basis, x):
        values[block.states] = phi @ flat[block.fold]
    return values.reshape(len(x), *weights.shape[2:])


def _gaps(folds: Folds, values: Floats, lam: float) -> Floats:
    """(parts, C, C): by how much each candidate's squared error on held-out returns exceeds each other's.

    Returns that bootstrap from one candidate would favour it, so each pair is scored on returns from their mean.
    They look about one horizon ahead, or as far as `lam` does.
    """
    errors = folds.errors(values, max(lam, 1 - 1 / folds.horizon))
    errors *= folds.weight[:, None, None]
    apart = (values[rows] - values[rows, :1] for rows in folds.parts)  # what all share would only add rounding
    products = np.array(
        [np.tensordot(own, errors[rows], ([0, 2], [0, 2])) for own, rows in zip(apart, folds.parts, strict=True)]
    )
    each = np.einsum("fcc->fc", products)
    return np.asarray(each[:, None] - each[:, :, None] + products.transpose(0, 2, 1) - products)


def _worst(gaps: Floats) -> Floats:
    return np.asarray(gaps.sum(axis=0).max(axis=1))


def _leads(gaps: Floats) -> tuple[Floats, Floats]:
    return gaps[:, 0].sum(axis=0), gaps[:, 0].std(axis=0, ddof=1) * np.sqrt(len(gaps))


def losses(folds: Folds, values: Floats, lam: float) -> Floats:
    """For each candidate, its worst gap."""
    return _worst(_gaps(folds, values, lam))


def leads(folds: Folds, values: Floats, lam: float) -> tuple[Floats, Floats]:
    """How much better each candidate is than the first, and the standard error of that."""
    return _leads(_gaps(folds, values, lam))
