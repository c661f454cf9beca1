"""What each of many labels adds to the value, as one input in place of a flag for each."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import FOLDS, Folds

_RELIABLE, _MOST_SWEEPS = 0.7, 200
_REFUTED = 2.0  # standard errors


class Effects:
    """Ridge LSTD on `carrier` times a flag for each label, with the TD `errors` that the other features leave.

    The carrier is 1 for what a label adds, or a number for how the label changes that number's slope. `labels` is each
    state's label, counted from 0. `ridge` is the penalty that keeps the final fit from undoing the shrinking.
    """

    def __init__(
        self, folds: Folds, labels: Array, carrier: Floats, errors: Floats, margin: float, discount: Floats
    ) -> None:
        own, count, here = labels[: folds.rows], labels.max() + 1, carrier[: folds.rows]
        change = here - discount * carrier[folds.following] * (labels[folds.following] == own)
        a, b = folds.weight * here * change, folds.weight * here * errors
        b = b - a * b.sum() / max(a.sum(), 1e-300)  # what all labels share is for the other features
        cells = folds.fold[: folds.rows] * count + own
        a, b = (np.bincount(cells, each, FOLDS * count).reshape(FOLDS, count).astype(float) for each in (a, b))
        a = a.clip(0)
        shrinking, least, self.is_real = _best_ridge(a, b, margin)
        # The whole sample's effects come last, after those without each fold.
        a_without, b_without = (each.sum(axis=0) - np.pad(each, ((0, 1), (0, 0))) for each in (a, b))
        without = b_without / (a_without + shrinking)
        if self.is_real and carrier.min() >= 0:
            without = _carried_back(folds, labels, carrier, discount, without, a_without + shrinking)
        effects, reliability = without[-1], _reliability(a, shrinking, own, here)
        size = float(np.sqrt(np.square(effects[own]).mean())) or 1.0
        self.values, self.ridge = effects / size, shrinking * float(np.square(effects / size).sum())
        self.size, self.is_reliable = size, reliability > _RELIABLE
        # While models are compared, no row may have helped to make its own input.
        self.held_out = without[folds.fold, labels] / size
        added = self.held_out * size * carrier * self.is_real
        self.errors_left = errors + discount * added[folds.following] - added[: folds.rows]
        # The variance of what the effects still hide: by their shrinking, or by their noise.
        noise = np.bincount(own, np.square(folds.weight * here * self.errors_left), count)
        noise = (noise / np.square(a.sum(axis=0) + shrinking))[own] @ np.square(here) / folds.rows * self.is_real
        # Effects that the data cannot show may still be there, so they are taken to be as large as it allows.
        boldest = np.square((b.sum(axis=0) / (a.sum(axis=0) + least))[own] * here).mean()
        found = np.square(effects[own] * here).mean()
        spread = max(found / max(reliability, 0.02), boldest / max(_reliability(a, least, own, here), 0.02))
        self.hidden = max(noise, spread - found * self.is_real)


def _reliability(a: Floats, ridge: float, own: Array, here: Floats) -> float:
    """The share of a typical row's effect that the data decides."""
    trust = a.sum(axis=0) / (a.sum(axis=0) + ridge)
    return float(np.average(trust[own], weights=np.square(here) + 1e-300))


def _carried_back(
    folds: Folds, labels: Array, carrier: Floats, discount: Floats, effects: Floats, diagonal: Floats
) -> Floats:
    """A label also gains from the effects of the labels that follow it."""
    own, ahead, count = labels[: folds.rows], labels[folds.following], effects.shape[1]
    flows = folds.weight * carrier[: folds.rows] * discount * carrier[folds.following] * (own != ahead)
    solved = effects.copy()
    for fold in range(FOLDS + 1) if flows.any() else ():
        matrix = sparse.csr_array(
            (flows * (folds.fold[: folds.rows] != fold) / diagonal[fold, own], (own, ahead)), (count, count)
        )
        for _ in range(int(min(3 * folds.horizon, _MOST_SWEEPS))):
            solved[fold] = effects[fold] + matrix @ solved[fold]
    return solved


def _best_ridge(a: Floats, b: Floats, margin: float) -> tuple[float, float, bool]:
    """The best on held-out folds, and the least that is not surely worse.

    Also whether the best does better than no effects by `margin` standard errors.
    """
    ridges = np.geomspace(1e-3, 1e3, 13) * max(a.sum(axis=0).mean(), 1e-100)
    gains, others_a, others_b = np.empty((len(ridges), FOLDS)), a.sum(axis=0) - a, b.sum(axis=0) - b
    for gain, ridge in zip(gains, ridges, strict=True):
        effects = others_b / (others_a + ridge)
        gain[:] = (effects * (2 * b - a * effects)).sum(axis=1)
    best = gains.sum(axis=1).argmax()
    losses, root = gains[best] - gains, np.sqrt(FOLDS - 1)
    refuted = np.flatnonzero((losses.mean(axis=1) > _REFUTED * losses.std(axis=1) / root)[:best])
    least = ridges[refuted.max(initial=-1) + 1]
    return float(ridges[best]), float(least), bool(gains[best].mean() > margin * gains[best].std() / root)
