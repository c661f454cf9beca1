"""Places the bumps, in a space whose distances follow the value's own gradients.

Radhakrishnan, Beaglehole, Pandit and Belkin learn a kernel's metric so, in their recursive feature machines.
"""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.trial import Trial
from tdstream.features.automatic import Basis

FEW_INPUTS = 6  # so many are never dropped from the space
_MOST_INPUTS, _MOST_DIMENSIONS = 48, 16
_PROBES, _CANDIDATES = 1024, 4096
_POWER = 0.3  # of the gradients' outer product: below a half, so that a weak direction can still prove itself
_FLOOR = 0.003  # of that product, spread over all inputs for the same reason
_WIDTH = 2.0  # times the typical distance


def with_bumps(plain: Basis, trial: Trial, x: Floats, usable: Array, count: int) -> Basis:
    """`plain` and about `count` bumps, by the gradients of `trial` along the `usable` of the inputs `x`."""
    random = np.random.default_rng(len(trial.basis.centres))
    x = x[random.choice(len(x), min(_CANDIDATES, len(x)), replace=False)]
    gradients = _gradients(trial, x[:_PROBES], usable, random)
    strength = np.square(gradients).mean(axis=0) * x[:, usable].var(axis=0)
    order = np.argsort(-strength, kind="stable")[:_MOST_INPUTS]
    has_bumps, faint = len(trial.basis.centres) > 0, 1e-3 * strength.max(initial=0)
    is_kept = (strength[order] > faint) | (np.arange(len(order)) < FEW_INPUTS * (1 if has_bumps else 3))
    kept = np.sort(order[is_kept])
    if not len(kept):
        return plain
    outer = gradients[:, kept].T @ gradients[:, kept]
    outer /= np.trace(outer) or 1
    sizes, directions = np.linalg.eigh(outer + np.diag(0.1 * np.diag(outer) + _FLOOR / len(outer)))
    projection = (directions * sizes.clip(0) ** _POWER)[:, ::-1][:, :_MOST_DIMENSIONS]
    projection /= _WIDTH * np.sqrt(2 * (x[:, usable[kept]] @ projection).var(axis=0).sum()) or 1
    centres = spread_out(x[:, usable[kept]] @ projection, min(count, len(x) // 4), random)
    return Basis(plain.linear, plain.bends, plain.pairs, usable[kept], projection, centres)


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
