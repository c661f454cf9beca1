"""The interval of a weighted sum of values, and of the difference between two models' sums."""

from __future__ import annotations

from dataclasses import dataclass, replace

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

    def unsmoothed(self) -> Total:
        return replace(self, allowance=self.allowance - self.smoothing, smoothing=np.zeros(self.smoothing.shape))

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
    return _with_allowances(spread[:, 0], a, b, level)


def _with_allowances(spread: Floats, a: Total, b: Total, level: float) -> Floats:
    """What the rows do not show misleads both models alike, or at worst independently, and never in opposite ways.

    So what both allow for adds in squares. What only one of them allows for counts in full.
    """
    none = np.zeros((2, 1, spread.shape[1]))
    one, other = a.around(level, none), b.around(level, none)
    common = np.nan_to_num(np.minimum(one, other), posinf=0)
    # Outcomes that have not come up cancel as far as those that have, unless they outweigh them.
    sampled = [replace(each, allowance=none[:, 0]) for each in (a, b)]
    rare = np.minimum.reduce([common, *(each.around(level, none) for each in sampled)])
    alone = np.minimum(*(each.margins(level) for each in sampled))
    cancelled = rare * np.maximum(1 - (spread + rare).sum(axis=0) / (alone.sum(axis=0) + 1e-300), 0)
    return np.asarray(np.hypot(spread, np.hypot(*(common - cancelled))) + (one - common) + (other - common)[::-1])


def _with_noise(parts: Floats, noise: Floats) -> Floats:
    """As two opposite parts, it adds no skew."""
    return np.concatenate([parts, noise[None, :, None] * np.sqrt(0.5) * [1, -1]], axis=2)


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level}")
