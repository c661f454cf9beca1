"""Measures what a box would add to a regression on a trial's features: how high its jump is, how sure and how sharp."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.boxes import Box, inside, without
from tdstream.jit import kernel
from tdstream.numerics.box_search import sharpened
from tdstream.numerics.patterns import FEWEST_ROWS, UNSEEN

_AT_A_SIDE, _MOST_AT_AN_EDGE = 32, 8  # rows; the first is for noise as large as the height
_ROUNDING = 1e-7


class Jump(NamedTuple):
    """What a box would add to the regression."""

    box: Box
    flag: Floats  # (n,)
    own: Floats  # (n,) the part of the flag that the features cannot make
    height: Floats  # (R,) as are the rest
    doubt: Floats  # its standard error
    doubt_if_chance: Floats  # the same, with the height itself counted as noise
    unseen: Floats  # as in `Lean`
    gain: Floats  # the share of the squared errors that it takes away


class Regression:
    """With its basis Ψ and the rows' weights W, the fit of y is Ψ Ψᵀ W y."""

    left: Floats  # (n, R) of the targets

    def __init__(self, x: Floats, phi: Floats, weight: Floats, penalty: Floats) -> None:
        self.x, self._weight, self._rounding = x, weight, _ROUNDING * weight.sum()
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

    def jump(self, box: Box) -> Jump:
        flag, noise = inside(self.x, box) * 1.0, self.noise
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
        return Jump(box, flag, own, height, *doubts, unseen, np.square(height / noise) * size / self._weight.sum())

    def sharpened(self, jump: Jump) -> Jump:
        """With each side where it gains most. A smooth fit errs only near a jump, so a box of errors may stop short."""
        signal, weight = jump.gain.argmax(), self._weight
        size = max(jump.own * weight @ jump.flag, self._rounding)
        errors = self.left[:, signal] * weight / (jump.doubt[signal] * np.sqrt(size) + 1e-300)

        def gains(rows: Array) -> Floats:
            sizes = (weight[rows].cumsum() - _made_so_far(self._basis, weight, rows)).clip(self._rounding)
            sizes[: FEWEST_ROWS - 1] = np.inf
            return np.asarray(np.square(errors[rows].cumsum()) / sizes)

        closed = {(each, above) for each, _, above in jump.box}
        ends = sorted({(each, not above) for each, above in closed} - closed)
        start = (*((each, -np.inf if above else np.inf, above) for each, above in ends), *jump.box)
        return self.jump(sharpened(self.x, start, gains))

    def steps(self, jump: Jump) -> Floats:
        """At each side, the share of the height that lies between the nearest rows. A missed curve has none."""
        signal, steps, is_flag = jump.gain.argmax(), [], []
        left = self.left[:, signal] / jump.height[signal]
        for place, (each, at, _) in enumerate(jump.box):
            rows = np.flatnonzero(inside(self.x, without(jump.box, place)))
            rows = rows[np.argsort(abs(self.x[rows, each] - at), kind="stable")]
            within, beyond = rows[jump.flag[rows] > 0], rows[jump.flag[rows] == 0]
            if len(within) and len(beyond):
                is_flag.append(len(np.unique(self.x[rows[:: 1 + len(rows) // 256], each])) <= 2)
                noise = np.square((left - jump.own)[rows[:_AT_A_SIDE]]).mean()
                count = int(2 + _AT_A_SIDE * noise)
                steps.append(left[within[:count]].mean() - left[beyond[:count]].mean())
        # The other features can make a flag's own step, so it says something only where no number has a side.
        return np.array([step for step, flag in zip(steps, is_flag, strict=True) if not flag] or steps or [0.0])

    def add(self, jump: Jump) -> None:
        self._basis = np.column_stack([self._basis, jump.own / np.sqrt(jump.own * self._weight @ jump.flag)])
        self.left -= np.outer(jump.own, jump.height)


@kernel
def _made_so_far(basis: Floats, weight: Floats, rows: Array) -> Floats:
    """‖Ψᵀ W u‖², for the flag u of the first of some rows, of the first two, and so on."""
    total, squares = np.zeros(basis.shape[1]), np.empty(len(rows))
    for place, row in enumerate(rows):
        total += weight[row] * basis[row]
        squares[place] = total @ total
    return squares


def edges_of(jump: Jump, x: Floats) -> Iterator[Box]:
    """For each side, the sliver in which the rows do not show whether a state is inside. Noise widens it."""
    noise = (jump.doubt / np.maximum(abs(jump.height), 1e-300)).min() ** 2 * min(jump.flag.sum(), (1 - jump.flag).sum())
    count = int(min(1 + 3 * noise, _MOST_AT_AN_EDGE))
    for place, (each, at, _) in enumerate(jump.box):
        values = np.sort(x[inside(x, others := without(jump.box, place)), each])
        if 0 < (first := int(np.searchsorted(values, at, "right"))) < len(values):
            low, high = values[max(0, first - count)], values[min(len(values), first + count) - 1]
            yield (*others, (each, float(low + _ROUNDING), True), (each, float(high - _ROUNDING), False))
