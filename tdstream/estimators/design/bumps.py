"""Places the bumps, in a space whose distances follow the value's own gradients.

Radhakrishnan, Beaglehole, Pandit and Belkin learn a kernel's metric so, in their recursive feature machines.
"""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.trial import FEW_INPUTS, Trial
from tdstream.features.automatic import Basis

_MOST_INPUTS, _MOST_DIMENSIONS = 64, 16
_PROBES, _CANDIDATES = 1024, 4096
# Of the gradients' outer product: below a half, so that a weak direction can still prove itself. Many weak ones
# together would drown the strong.
_POWER, _POWER_OF_MANY = 0.3, 0.4
_FLOOR = 0.003  # of that product, spread over all inputs for the same reason
_FAINT, _FAINT_TO_BUMPS = 0.001, 0.02  # of the strongest input; bumps have shown what more it could do
_SUSPECTED, _CURVED = 0.1, 0.3  # of the strongest direction, for those that only the TD errors point to
_EVEN = 0.2  # of the places for centres are drawn as the rows are, and the rest by the squared TD errors
_WIDTH = 2.0  # times the typical distance


def with_bumps(plain: Basis, trial: Trial, folds: Folds, x: Floats, usable: Array, count: int, evenly: bool) -> Basis:
    """`plain` and about `count` bumps, along the `usable` of the inputs `x`: `evenly`, or by `trial`'s gradients."""
    random, has_bumps = np.random.default_rng(len(trial.basis.centres)), len(trial.basis.centres) > 0
    errors = folds.errors(trial.values[:, None], 0)[:, 0]
    need = np.square(errors).sum(axis=1) * folds.weight
    typical = x[random.choice(folds.rows, min(_CANDIDATES, folds.rows), replace=False)]
    gradients, variances = _gradients(trial, typical[:_PROBES], usable, random), typical.var(axis=0)
    gradients = np.eye(len(usable)) if evenly else gradients / np.sqrt(len(gradients))
    squares = np.square(gradients).sum(axis=0)
    suspicion = 0 if has_bumps else _suspicion(folds, x, np.sqrt(need))[usable]
    unseen = (_SUSPECTED * suspicion * squares.max(initial=0) - squares).clip(0)
    strongest = np.argsort(-(squares + unseen) * variances[usable], kind="stable")[:_MOST_INPUTS]
    inputs, outer = usable[strongest], gradients[:, strongest].T @ gradients[:, strongest] + np.diag(unseen[strongest])
    if len(inputs) > FEW_INPUTS:
        outer += _CURVED * np.linalg.norm(outer, 2) * _curvature(folds, x, inputs, errors[:, 0] * folds.weight)
    if not len(kept := _worth_keeping(np.diag(outer) * variances[inputs], has_bumps)):
        return plain
    inputs, projection = inputs[kept], _projection(outer[np.ix_(kept, kept)])
    projection /= _WIDTH * np.sqrt(2 * (typical[:, inputs] @ projection).var(axis=0).sum()) or 1
    chances = (1 - _EVEN) * need + (_EVEN * need.mean() or 1)
    places = x[random.choice(folds.rows, len(typical), p=chances / chances.sum())][:, inputs] @ projection
    centres = spread_out(places, min(count, len(places) // 4), random)
    return plain.replace(projected=inputs, projection=projection, centres=centres)


def _worth_keeping(strength: Floats, has_bumps: bool) -> Array:
    faint, fewest = (_FAINT_TO_BUMPS, FEW_INPUTS) if has_bumps else (_FAINT, 3 * FEW_INPUTS)
    count = max(fewest, np.count_nonzero(strength > faint * strength.max(initial=0)))
    return np.argsort(-strength, kind="stable")[:count]


def _projection(outer: Floats) -> Floats:
    outer = outer / (np.trace(outer) or 1)
    sizes, directions = np.linalg.eigh(outer + np.diag(0.1 * np.diag(outer) + _FLOOR / len(outer)))
    power = _POWER if len(outer) <= FEW_INPUTS else _POWER_OF_MANY
    return np.asarray(directions * sizes.clip(0) ** power)[:, ::-1][:, :_MOST_DIMENSIONS]


def _suspicion(folds: Folds, x: Floats, sizes: Floats) -> Floats:
    """From 0 to 1, how much the `sizes` of the TD errors depend on each input; 0 where chance would explain it.

    An input that acts only together with others has no gradient yet, but it shows here.
    """
    parts = folds.moments(x, sizes[:, None])[..., 0]
    chance = (np.sqrt(2 * np.log(2 * x.shape[1] + 2)) + 1) * parts.std(axis=0, ddof=1) / np.sqrt(len(parts))
    dependence = np.abs(parts.mean(axis=0))
    dependence = np.where(dependence > chance, dependence, 0).max(axis=0)
    return np.asarray(dependence / (dependence.max(initial=0) or 1))


def _curvature(folds: Folds, x: Floats, among: Array, errors: Floats) -> Floats:
    """An outer product of norm 1, or 0, of the mixtures of inputs along which the TD `errors` bend.

    It is the product of two halves' second moments, so that its negative eigenvalues show what chance can do.
    """
    halves, errors = np.zeros((2, len(among), len(among))), errors - errors.mean()
    for number, rows in enumerate(folds.parts):
        some = x[rows].take(among, axis=1)
        halves[2 * number // len(folds.parts)] += (some * errors[rows, None]).T @ some
    square = halves[0] @ halves[1]
    sizes, directions = np.linalg.eigh(square + square.T)
    sizes = (sizes + 2 * min(sizes[0], 0)).clip(0)
    return np.asarray(directions * (sizes / (sizes[-1] or 1)) @ directions.T)


def _gradients(trial: Trial, x: Floats, among: Array, random: np.random.Generator) -> Floats:
    """(states × actions × signals, inputs)"""
    weights = np.hstack(list(trial.weights))
    gradients, values = np.zeros((len(x) * weights.shape[1], len(among))), trial.basis(x) @ weights
    steps = random.choice([-0.1, 0.1], len(x))
    for place in np.flatnonzero(np.isin(among, trial.basis.used)):
        moved = x.copy()
        moved[:, among[place]] += steps
        gradients[:, place] = ((trial.basis(moved) @ weights - values) / steps[:, None]).ravel()
    return gradients


def spread_out(points: Floats, count: int, random: np.random.Generator) -> Floats:
    """The seeding of k-means++: each next point is drawn by its squared distance from those before."""
    chosen, by_dimension = [0], np.ascontiguousarray(points.T)
    nearest = np.full(len(points), np.inf)
    for draw in random.random(max(0, count - 1)):
        nearest = np.minimum(nearest, np.square(by_dimension - by_dimension[:, chosen[-1:]]).sum(axis=0))
        if (running := nearest.cumsum())[-1] < 1e-12:
            break
        chosen.append(int(np.searchsorted(running, draw * running[-1])))
    return points[chosen]
