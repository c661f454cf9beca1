"""Finds where the values jump, as at a threshold or in a narrow band. Each patch is a feature that is 1 in a box.

A jump shows in the backed-up values r + γV(s'), and often far more clearly in the rewards or in the endings. Each is
regressed on a trial's features, and boxes are added to that regression one at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.trial import Trial
from tdstream.features.base import for_actions
from tdstream.features.boxes import Box, inside
from tdstream.numerics.box_search import sharpened
from tdstream.numerics.patterns import FEWEST_ROWS, UNSEEN, Leans

_ROWS, _MOST_NUMBERS, _ODD = 8192, 2_000_000, 8  # one row in `_ODD` is picked for its large error
_MOST_PATCHES, _MOST_SIGNALS, _TRIED = 8, 8, 2
_WORTH_A_LOOK = 4.0  # standard errors
_SURE, _SURE_A_SIDE = 22, 8  # squared standard errors: the more sides, the more boxes for chance to pick from
_NOTICEABLE = 0.1  # of the values' standard deviation
_ENDING_ROWS, _MOST_SLOPES = 32_768, 32
_ROUNDING = 1e-7


def patches_for(folds: Folds, trial: Trial, x: Floats, among: Array) -> list[Box]:
    """In the `among` of the inputs `x`. Where rewards or endings show some, the trial's values cannot show more."""
    errors = folds.errors(trial.values[:, None], trial.lam)[:, 0, :_MOST_SIGNALS]
    suspects = _where_endings_differ(folds, x, among)
    rows, weight = _picked(errors, x, suspects, min(_ROWS, _MOST_NUMBERS // (trial.basis.count * folds.actions)))
    weight *= folds.weight[rows] * folds.ratio[rows]
    if np.count_nonzero(weight) <= 2 * FEWEST_ROWS:
        return []
    penalty = for_actions(trial.basis.roughness() * trial.ridges[:, None], folds.actions)
    fit = _Regression(x[rows], folds.features(trial.basis, x, rows), weight, penalty)
    leans, values = Leans(x[rows], among, weight), trial.values[:, :_MOST_SIGNALS]
    least = _NOTICEABLE * values.std(axis=0) / np.sqrt(folds.horizon)
    likeness, runs = _likeness(folds, errors), np.cumsum(np.roll(~folds.goes_on, 1))[rows]

    def is_real(jump: _Jump, doubt: Floats) -> bool:
        rows_a_run = jump.flag.sum() / max(1, len(np.unique(runs[jump.flag > 0])))
        squared = (_SURE + _SURE_A_SIDE * len(jump.box)) * (1 + likeness * max(0, rows_a_run - 1))
        surely = abs(jump.height) - jump.unseen - np.sqrt(squared) * doubt
        return bool(((abs(jump.height) > least) & (surely > 0)).any())

    def boxes_in(targets: Floats, are_plain: bool, suspects: Sequence[Box] = ()) -> Iterator[Box]:
        fit.aim_at(targets)
        for _ in range(_MOST_PATCHES * bool((np.ptp(targets, axis=0) > least).any())):
            seen = [lean.box for lean in leans.strongest(fit.left, fit.noise) if lean.surely(_WORTH_A_LOOK).any()]
            likeliest = sorted(map(fit.jump, seen), key=lambda jump: -jump.gain.max())[:_TRIED]
            jumps = chain(map(fit.jump, suspects), map(fit.sharpened, likeliest))
            # Where a run of luck has raised V, the backed-up values are both high and alike.
            real = (jump for jump in jumps if is_real(jump, jump.doubt if are_plain else jump.doubt_if_chance))
            if not (jump := next(real, None)):
                return
            fit.add(jump)
            yield jump.box

    rewards, backed_up = folds.plain_rewards[rows, :_MOST_SIGNALS], values[rows] + errors[rows]
    worth = abs(rewards.mean(axis=0)) * folds.horizon + values.std(axis=0)  # about what an ending loses
    found = [*boxes_in(rewards, are_plain=True), *boxes_in(np.outer(folds.discount[rows], worth), True, suspects)]
    return found or list(boxes_in(backed_up, are_plain=False))


class _Jump(NamedTuple):
    """What a box would add to the regression."""

    box: Box
    flag: Floats  # (n,)
    own: Floats  # (n,) the part of the flag that the features cannot make
    height: Floats  # (R,) as are the rest
    doubt: Floats  # its standard error
    doubt_if_chance: Floats  # the same, with the height itself counted as noise
    unseen: Floats  # as in `Lean`
    gain: Floats  # the share of the squared errors that it takes away


class _Regression:
    """With its basis Ψ and the rows' weights W, the fit of y is Ψ Ψᵀ W y."""

    left: Floats  # (n, R) of the targets

    def __init__(self, x: Floats, phi: Floats, weight: Floats, penalty: Floats) -> None:
        self._x, self._weight, self._rounding = x, weight, _ROUNDING * weight.sum()
        scaled = phi * np.sqrt(weight)[:, None]
        root = np.linalg.cholesky(scaled.T @ scaled + penalty + self._rounding / 10 * np.eye(len(penalty)))
        self._basis = np.matmul(phi, np.linalg.inv(root).T, out=scaled)

    def aim_at(self, targets: Floats) -> None:
        targets = targets - self._weight @ targets / self._weight.sum()
        self.left = targets - self._fitted(targets)

    @property
    def noise(self) -> Floats:
        return np.asarray(np.sqrt(self._weight @ np.square(self.left) / self._weight.sum()).clip(1e-6))

    def _fitted(self, targets: Floats) -> Floats:
        return np.asarray(self._basis @ ((targets.T * self._weight) @ self._basis).T)

    def jump(self, box: Box) -> _Jump:
        flag, noise = inside(self._x, box) * 1.0, self.noise
        own = flag - self._fitted(flag)
        size = max(own * self._weight @ flag, self._rounding)
        is_new = bool(box) and size > self._rounding and flag.sum() >= FEWEST_ROWS
        height, squares = is_new * flag * self._weight @ self.left / size, np.square(own * self._weight)
        after = self.left - np.outer(own, height)
        # Among many boxes, some have errors that are alike by chance. Those around it show how they vary.
        usual = np.maximum(self._fitted(np.square(after)), np.square(noise))
        variance = np.maximum(squares @ np.square(after), squares @ usual)
        doubts = np.sqrt(variance) / size, np.sqrt(np.maximum(variance, squares @ np.square(self.left))) / size
        unseen = UNSEEN * np.where(height > 0, -after.min(axis=0), after.max(axis=0)) / max(1, flag.sum())
        return _Jump(box, flag, own, height, *doubts, unseen, np.square(height / noise) * size / self._weight.sum())

    def sharpened(self, jump: _Jump) -> _Jump:
        """With each side where it gains most. A smooth fit errs only near a jump, so a box of errors may stop short."""
        signal, weight = jump.gain.argmax(), self._weight
        size = max(jump.own * weight @ jump.flag, self._rounding)
        errors = self.left[:, signal] * weight / (jump.doubt[signal] * np.sqrt(size) + 1e-300)

        def gains(rows: Array) -> Floats:
            made = self._basis[rows] * weight[rows, None]
            np.cumsum(made, axis=0, out=made)
            sizes = (weight[rows].cumsum() - np.einsum("nk,nk->n", made, made)).clip(self._rounding)
            sizes[: FEWEST_ROWS - 1] = np.inf
            return np.asarray(np.square(errors[rows].cumsum()) / sizes)

        closed = {(each, above) for each, _, above in jump.box}
        ends = sorted({(each, not above) for each, above in closed} - closed)
        start = (*((each, -np.inf if above else np.inf, above) for each, above in ends), *jump.box)
        return self.jump(sharpened(self._x, start, gains))

    def add(self, jump: _Jump) -> None:
        self._basis = np.column_stack([self._basis, jump.own / np.sqrt(jump.own * self._weight @ jump.flag)])
        self.left -= np.outer(jump.own, jump.height)


def _where_endings_differ(folds: Folds, x: Floats, among: Array) -> list[Box]:
    """From a plane. Endings are noisy, so it takes more rows than the regression has, and all of a jump's height."""
    rows = slice(0, folds.rows, 1 + folds.rows // _ENDING_ROWS)
    if not np.ptp(discount := folds.discount[rows]):
        return []
    plane = np.column_stack([np.ones(len(discount)), x[rows].take(among[:_MOST_SLOPES], axis=1)])
    left = discount - plane @ np.linalg.solve(plane.T @ plane + np.eye(plane.shape[1]) * 1e-6, plane.T @ discount)
    leans = Leans(x[rows], among, folds.weight[rows]).strongest(left[:, None], left.std(keepdims=True))
    leans.sort(key=lambda lean: -abs(lean.mean / lean.doubt).max())
    return [lean.box for lean in leans if lean.surely(_WORTH_A_LOOK).any()]


def _picked(errors: Floats, x: Floats, suspects: list[Box], count: int) -> tuple[Array, Floats]:
    """About `count` rows, and how many each stands for. Large errors and small `suspects` get more than their share."""
    sizes, chances = np.square(errors).sum(axis=1), np.full(len(errors), min(1.0, count / len(errors)))
    is_odd = sizes > np.quantile(sizes, max(0, 1 - count / _ODD / len(sizes)))
    for is_special in is_odd, *(inside(x[: len(errors)], box) for box in suspects):
        chances[is_special] = chances[is_special].clip(min(1, count / _ODD / max(1, is_special.sum())))
    rows = np.flatnonzero(np.random.default_rng(0).random(len(chances)) < chances)
    return rows, 1 / chances[rows]


def _likeness(folds: Folds, errors: Floats) -> float:
    """How far successive errors agree in sign, as where a trajectory has something that its states do not show."""
    signs = np.sign(errors - np.median(errors, axis=0))
    signs -= signs.mean(axis=0)
    rows = np.flatnonzero(folds.goes_on)
    agreement = (signs[rows] * signs[rows + 1]).sum(axis=0) / (np.square(signs[rows]).sum(axis=0) + 1e-300)
    return max(0.0, float(agreement.max()))
