"""The interval of a weighted sum of values, and of the difference between two models' sums."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.errors import InputError
from tdstream.features.base import Rows
from tdstream.numerics.jackknife import Jackknife


@dataclass(frozen=True)
class Total:
    value: Floats  # (R,)
    allowance: Floats  # (2, R) what its interval adds to the sampling error, below and above
    rows: Rows | None  # its features over Σ |weights|, as one row; None if it depends on no feature
    jackknife: Jackknife | None
    weights: Floats
    smoothing: Floats  # (2, R) the part of `allowance` that is for what a ridge holds back

    @staticmethod
    def of_one(value: Floats, allowance: Floats, jackknife: Jackknife | None, scale: float) -> Total:
        """A quantity that moves `scale` times as far as the one weight of its jackknife."""
        return Total(
            value, allowance, Rows.of(np.ones((1, 1))), jackknife, np.array([scale]), np.zeros(allowance.shape)
        )

    @property
    def size(self) -> float:
        return float(np.abs(self.weights).sum())

    def margins(self, level: float, noise: Floats | None = None) -> Floats:
        """(2, R). `noise` is the (R,) standard deviation of a further error, which is independent of the model's."""
        check_level(level)
        if noise is None or not (self.rows and self.jackknife):
            return self.around(level, None)
        parts = _with_noise(self.size * self.jackknife.parts(self.rows), noise)
        return self.around(level, self.jackknife.spread(parts, self.jackknife.evidence(self.rows)[1], level))

    def around(self, level: float, spread: Floats | None) -> Floats:
        """The margins, with a (2, 1, R) `spread` in place of its own."""
        if not self.rows:
            return self.allowance
        if not self.jackknife:
            return np.full(self.allowance.shape, np.inf)
        size, value = self.size, np.nan_to_num(self.value)[None]
        net, spread = abs(self.weights.sum()) / size, None if spread is None else spread / size
        margins = self.jackknife.margins(self.rows, value / size, level, net, spread)[:, 0]
        if (self.weights < 0).any():  # which turns a long tail of the rewards to the other side
            margins = np.maximum(margins[::-1], margins if (self.weights > 0).any() else 0)
        return np.asarray(size * margins + self.allowance)


def margins_of_difference(a: Total, b: Total, level: float, noise: Floats, are_paired: bool) -> Floats:
    """(2, R), for a − b. They `are_paired` if the two models dealt their rows to the same groups."""
    if not (are_paired and a.rows and b.rows and a.jackknife and b.jackknife):
        # However two errors go together, the spread of their difference is at most the sum of theirs.
        return np.asarray(a.margins(level, noise) + b.margins(level)[::-1])
    check_level(level)
    # The more cautious of the two says how the groups' moves make an error.
    judge = min(a.jackknife, b.jackknife, key=lambda each: (each.mixing.shape[1], -np.square(each.mixing).sum()))
    groups = len(judge.mixing)
    moves = a.size * a.jackknife.moves(a.rows, groups) - b.size * b.jackknife.moves(b.rows, groups)
    support = np.minimum(a.jackknife.evidence(a.rows)[1], b.jackknife.evidence(b.rows)[1])
    spread = judge.spread(_with_noise(moves @ judge.mixing, noise), support, level)
    none = np.zeros(spread.shape)
    return np.asarray(spread[:, 0] + a.around(level, none) + b.around(level, none)[::-1])


def _with_noise(parts: Floats, noise: Floats) -> Floats:
    """As two opposite parts, it adds no skew."""
    return np.concatenate([parts, noise[None, :, None] * np.sqrt(0.5) * [1, -1]], axis=2)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level}")
