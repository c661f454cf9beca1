"""What the rewards show of the features' own error.

Rewards are often far less noisy than TD errors. A pattern in them that the fit cannot follow, such as a staircase or
the sum of many faint slopes, is in the values too, even where no TD error can show it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.trial import Trial
from tdstream.features.base import for_actions

_MOST_ROWS, _PROBES, _MOST_INPUTS, _DIMENSIONS, _NEIGHBOURS = 4096, 2048, 512, 4, 4
_SURE = 4.0  # standard errors

Pattern = Callable[[Floats], Floats]  # from inputs to what the fit leaves of each reward there


def unexplained(folds: Folds, best: Trial, x: Floats) -> float:
    """The mean square that such a pattern adds to the values. Half of the folds find it, and the rest test it."""
    half = folds.rows // 2
    sought, tested = np.arange(0, half, 1 + half // _MOST_ROWS), np.arange(half, folds.rows, 1 + half // _PROBES)
    if len(sought) <= _NEIGHBOURS or not x.shape[1]:
        return 0.0
    left, seen = np.split(_rewards_left(folds, best, x, np.append(sought, tested)), [len(sought)])
    sizes = []
    for pattern in _by_slopes(x[sought], left), _by_neighbours(x[sought], left, _space(best, x.shape[1])):
        here, ahead = pattern(x[tested]), pattern(x[folds.following[tested]])
        shown, doubt = (here * seen).mean(axis=0), (here * seen).std(axis=0) / np.sqrt(len(tested))
        # The share of it that is paid again at the next step.
        lasting = folds.discount[tested] @ (here * ahead) / (np.square(here).sum(axis=0) + 1e-300)
        sizes.append(shown / np.square(1 - lasting.clip(0, 1 - 1 / folds.horizon)) @ (shown > _SURE * doubt))
    return float(max(sizes))


def _rewards_left(folds: Folds, best: Trial, x: Floats, rows: Array) -> Floats:
    phi, rewards = folds.features(best.basis, x, rows), folds.plain_rewards[rows]
    return np.asarray(rewards - phi @ regressed(folds, best, phi, rewards))


def regressed(folds: Folds, best: Trial, phi: Floats, rewards: Floats) -> Floats:
    """The weights that fit some rows' rewards, with the values' features and ridges."""
    penalty = for_actions(best.basis.roughness() * best.ridges[:, None], folds.actions) / folds.weight.sum()
    return np.linalg.solve(phi.T @ phi + len(phi) * (penalty + 1e-9 * np.eye(len(penalty))), phi.T @ rewards)


def _by_slopes(x: Floats, left: Floats) -> Pattern:
    mean = x[:, :_MOST_INPUTS].mean(axis=0)
    x = x[:, :_MOST_INPUTS] - mean
    slopes = np.linalg.solve(x.T @ x + np.eye(len(mean)), x.T @ left)
    return lambda inputs: (inputs[:, :_MOST_INPUTS] - mean) @ slopes


def _by_neighbours(x: Floats, left: Floats, space: Floats) -> Pattern:
    from scipy.spatial import KDTree

    nearest = partial(KDTree(x @ space).query, k=_NEIGHBOURS)
    return lambda inputs: left[nearest(inputs @ space)[1]].mean(axis=1)


def _space(best: Trial, inputs: int) -> Floats:
    """Projects the inputs on the few directions that matter most."""
    basis, space = best.basis, np.zeros((inputs, _DIMENSIONS))
    if len(basis.centres):
        space[basis.projected, : basis.projection.shape[1]] = basis.projection[:, :_DIMENSIONS]
    else:
        owners = np.r_[basis.linear, basis.bends[:, 0]].astype(int)
        slopes = np.bincount(owners, np.abs(best.weights).sum(axis=(0, 2))[1 : 1 + len(owners)], inputs)
        steepest = np.argsort(-slopes, kind="stable")[:_DIMENSIONS]
        space[steepest, np.arange(len(steepest))] = 1
    return space
