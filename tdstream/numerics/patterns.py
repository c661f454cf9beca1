"""Looks for a kind of state whose errors lean one way. That shows long before the errors as a whole grow."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.boxes import Box, inside
from tdstream.numerics.box_search import BoxSearch

FEWEST_ROWS = 8  # fewer may be outliers that happen to lie together
UNSEEN = 4.0  # so many of the largest error on the other side may just not have come yet
_PAIRED, _TRIPLED, _STARTS = 8, 5, 3


class Lean(NamedTuple):
    """Of the rows in a box. The arrays have a number for each signal."""

    box: Box
    share: float  # of the rows
    mean: Floats
    doubt: Floats  # the standard error of that, were the rows independent
    unseen: Floats  # how much of the mean may be owed to rare errors that these rows have been spared

    @property
    def clarity(self) -> float:
        """In standard errors, for the signal that leans most."""
        return float(abs(self.mean / self.doubt).max())

    def surely(self, doubted: float) -> Floats:
        """The least size that the mean can have."""
        return np.asarray((abs(self.mean) - self.unseen - doubted * self.doubt).clip(0))


class Leans:
    """Of (n, R) errors, in the `among` of the inputs `x`.

    Where large errors are rare, a box may have had none, so its errors are taken to vary by `noise` at least.
    """

    def __init__(self, x: Floats, among: Array, weight: Floats) -> None:
        self._x, self._weight = x, weight / (np.quantile(weight[weight > 0], 0.02) if weight.any() else 1)
        self._search = BoxSearch(x, among)

    def strongest(self, errors: Floats, noise: Floats, suspects: Iterable[Box] = ()) -> list[Lean]:
        """A few, which may overlap; and those of the `suspects`."""
        search, unit = self._search, np.maximum(noise, 1e-6 * abs(errors).max(axis=0)).clip(1e-300)
        weighted = (errors / unit).T * self._weight
        search.terms = np.vstack([np.square(self._weight), weighted, np.square(weighted)])
        starts = search.starts(_score, _PAIRED, _TRIPLED)[:_STARTS]
        peaks, found = dict.fromkeys([*(search.climbed(_score, start) for start in starts), *suspects]), []
        for box in dict.fromkeys([*(search.sharpened(_score, peak) for peak in peaks), ()]):
            if (is_inside := inside(self._x, box) & (self._weight > 0)).sum() >= FEWEST_ROWS:
                (total, variance), weight = _total_and_variance(search.terms @ is_inside), self._weight @ is_inside
                opposite = np.where(total > 0, -errors.min(axis=0), errors.max(axis=0)).clip(0)
                sizes = total * unit / weight, np.sqrt(variance) * unit / weight, UNSEEN * opposite / is_inside.sum()
                found.append(Lean(box, weight / self._weight.sum(), *sizes))
        return found


def _total_and_variance(sums: Floats) -> tuple[Floats, Floats]:
    """In units of the noise."""
    signals, rows = len(sums) // 2, np.maximum(sums[0], FEWEST_ROWS)
    total, squares = sums[1 : 1 + signals], sums[1 + signals :]
    return total, np.maximum(squares - np.square(total) / rows, rows)


def _score(sums: Floats) -> Floats:
    """By their own variance, a spike's rows would hide among the others of its bin; by the noise, an outlier wins."""
    total, variance = _total_and_variance(sums)
    return np.asarray((np.square(total) / np.sqrt(variance * sums[0].clip(1))).max(axis=0) * (sums[0] >= FEWEST_ROWS))
