"""Intervals from a delete-a-group jackknife."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array, Floats
from tdstream.features.base import Rows

DEFAULT_LEVEL = 0.95
FEWEST_SUPPORT = 4  # a state seen in fewer groups says too little about its own spread
_FEWEST_VISITS = 2  # with fewer for each feature, the fit is exact and shows no spread at all
_ROUNDING = 1e-10
_ORDINARY = 4.7  # a reward within this many standard deviations of the mean is no surprise
_LONG_TAILED = 10.0  # what lies beyond this many counts twice, since the next such reward may be larger still
_SLOW_GROUPS = 4  # where neighbouring blocks are alike, they are joined into this many
_SIDES = np.array([-1, 1])[:, None, None]  # below and above
_CHANCE_SKEW = 3.0  # over the number of groups, a skew that normal errors seldom pass
_ALIKE = 0.2  # a correlation between neighbours above this is taken to be real


@dataclass(frozen=True, eq=False)
class Jackknife:
    """How the weights move when one of G groups of episodes is left out."""

    shifts: Floats  # (K, G, R); zero for a group with no data
    mixing: Floats  # (G, M) turns a value's G moves into M independent parts of its error
    mass: Floats  # (K,) Σ φ²
    support: Floats  # (K,) over how many groups that mass is spread, in effect
    stays: Floats  # (K,) how many steps in a row a visit lasts, where that is known; else 1
    quantiles: Floats  # Student's t for 2 .. M groups, kept so that a query at the default level needs no SciPy
    extremes: Floats  # (2, R) how far the rewards have been below and above their mean; 0 if there is no telling
    leverage: Floats  # (2,) H / n and H² / n: what one of n rows adds to a value over a horizon H, and to its variance
    may_end: Array | None = None  # () whether the rows are of many trajectories, none of which has ended yet
    sway: Floats | None = None  # (K, P) ‖φ·sway‖² is the share of its value that one ending at a state takes away
    tilt: Floats | None = None  # (R,) a skew of every error that is known, though the groups are too few to show it

    @staticmethod
    def of(
        shifts: Floats,
        mass_by_group: Floats,
        stays: Floats,
        extremes: Floats,
        leverage: Floats,
        may_end: bool,
        latest_block: int | None,
    ) -> Jackknife:
        """`latest_block` is given if the groups are blocks of time, and says where their order ends."""
        mass = mass_by_group.sum(axis=0)
        parts = mass_by_group / np.where(mass > 0, mass, 1)
        support = np.divide(1, np.square(parts).sum(axis=0), out=np.ones(len(mass)), where=mass > 0)
        shares = mass_by_group.sum(axis=1) / mass.sum()
        mixing = mixing_of(shares, np.eye(len(shares)))
        if latest_block is not None and len(shares) >= 4 * _SLOW_GROUPS:
            order = np.roll(np.arange(len(shares)), -1 - latest_block)
            order = order[shares[order] > 0]
            if (excess := _correlation_of_neighbours(shifts[:, order], mass, shares[order]) - _ALIKE) > 0:
                joined = np.zeros((len(shares), _SLOW_GROUPS))
                joined[order, ((shares[order].cumsum() - shares[order] / 2) * _SLOW_GROUPS).astype(int)] = 1
                mixing = mixing_of(shares, joined) * (1 + excess)  # even these long blocks are somewhat alike
        quantiles = _quantiles(DEFAULT_LEVEL, mixing.shape[1])
        return Jackknife(shifts, mixing, mass, support, stays, quantiles, extremes, leverage, np.array(may_end))

    @staticmethod
    def unknown(shifts: Floats, mass: Floats) -> Jackknife:
        """For too little data: every interval is unbounded."""
        size, groups, signals = shifts.shape
        evidence = mass, np.ones(size), np.ones(size), _quantiles(DEFAULT_LEVEL, groups)
        return Jackknife(shifts, np.zeros((groups, groups)), *evidence, np.zeros((2, signals)), np.zeros(2))

    @staticmethod
    def from_format_1(arrays: Arrays) -> Jackknife:
        """Format 1 took its groups to be of one size, and knew nothing of the rewards."""
        used, shifts = arrays["in_use"], arrays["shifts"]
        mixing = mixing_of(used / max(1, used.sum()), np.diag(used))
        stored = arrays["mass"], arrays["support"], np.ones(len(shifts)), arrays["usual_quantiles"]
        return Jackknife(shifts, mixing, *stored, np.zeros((2, shifts.shape[2])), np.zeros(2))

    @property
    def is_known(self) -> bool:
        return bool(self.mixing.any())

    def arrays(self) -> Arrays:
        return {name: array for name in self.__dataclass_fields__ if (array := getattr(self, name)) is not None}

    def margins(
        self, terms: Rows, values: Floats, level: float, net: float | Floats = 1, spread: Floats | None = None
    ) -> Floats:
        """(2, n, R): how far the intervals reach below and above `values`, which is terms @ weights.

        `net` is how much of a change to every value would show in these: none, in a difference. `spread` stands in for
        their own, where they are only a part of what is asked for.
        """
        parts = self.parts(terms)
        errors, rounding = np.sqrt(np.vecdot(parts, parts)), _ROUNDING * abs(values)
        visits, support, *own_leverage = (each[:, None] for each in self.evidence(terms))
        if spread is None:
            spread = self._spread(parts, errors, support, level, self.tilt)
        sides = np.maximum(spread, rounding)
        with np.errstate(all="ignore"):
            # Rare rewards and long tails are mostly missing from a sample. An outcome like the most extreme one so far
            # may have a chance of −ln((1 − level) / 2) / n, and yet not come up in n visits. So may an ending.
            effect, variance = map(np.maximum, own_leverage, (self.leverage[0] * net, self.leverage[1] * net**2))
            chance = -np.log((1 - level) / 2) * effect
            extremes, deviation = self.extremes[:, None], errors / np.sqrt(variance)
            sides += chance * sum(np.maximum(extremes - usual * deviation, 0) for usual in (_ORDINARY, _LONG_TAILED))
            if self.may_end:
                sides = np.maximum(sides, _SIDES * -values * chance / (1 + chance))
            if self.sway is not None:
                chance = -np.log((1 - level) / 2) * net * np.square(terms.times(self.sway)).sum(axis=1, keepdims=True)
                sides = np.maximum(sides, _SIDES * -values * chance / (1 + chance))
        known = (support >= FEWEST_SUPPORT - 1e-9) & (visits >= _FEWEST_VISITS)
        return np.where(known & ((errors > rounding) | self.extremes.any(axis=0)), sides, np.inf)

    def spread(self, parts: Floats, support: Floats, level: float) -> Floats:
        """(2, n, R): how far errors with these independent parts reach, if (n,) `support` groups stand behind them."""
        return self._spread(parts, np.linalg.norm(parts, axis=2), support[:, None], level)

    def _spread(
        self, parts: Floats, errors: Floats, support: Floats, level: float, tilt: Floats | None = None
    ) -> Floats:
        quantiles = self.quantiles if level == DEFAULT_LEVEL else _quantiles(level, self.mixing.shape[1])
        quantile = np.interp(support, np.arange(2, len(quantiles) + 2), quantiles)
        with np.errstate(all="ignore"):
            # Where a few events make up the error, too few of them also give too small a spread. The long side is
            # then that of a score interval, as for a count.
            skew = np.vecdot(parts * parts, parts) / (errors * errors * errors)
            lean = quantile / 2 * np.fmax(_SIDES * skew - _CHANCE_SKEW / np.minimum(support, self.mixing.shape[1]), 0)
            if tilt is not None:
                lean += quantile / 2 * np.maximum(_SIDES * tilt, 0)
            return np.asarray(errors * quantile * (lean + np.sqrt(lean * lean + 1)))

    def parts(self, terms: Rows) -> Floats:
        """(n, R, M): the independent parts of each row's error."""
        return terms.times(self._parts).reshape(terms.length, self.shifts.shape[2], self.mixing.shape[1])

    def moves(self, terms: Rows, groups: int) -> Floats:
        """(n, R, groups): how each row moves as a group is left out, for a model that has that many groups."""
        size, own, signals = self.shifts.shape
        moves = terms.times(self.shifts.reshape(size, -1)).reshape(-1, own, signals).transpose(0, 2, 1)
        if groups >= own:
            moves = moves.repeat(groups // own, axis=2) * (own / groups)
        else:
            moves = moves.reshape(len(moves), signals, groups, -1).sum(axis=3)
        return np.asarray(moves * (1 - 1 / own) / (1 - 1 / groups))

    @cached_property
    def _parts(self) -> Floats:
        """(K, R·M)"""
        return np.asarray(self.shifts.transpose(0, 2, 1) @ self.mixing).reshape(len(self.shifts), -1)

    def evidence(self, terms: Rows) -> tuple[Floats, Floats, Floats, Floats]:
        """How many visits and groups stand behind each row, and the `leverage` of one of those visits.

        For a table they are just those of its state. Otherwise
        features count by φ² / mass, because the rarely seen ones carry the variance.
        """
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            sums = terms.squared().times(self._rarity)
            return 1 / sums[:, 0], sums[:, 0] / sums[:, 1], sums[:, 2], sums[:, 3]

    @cached_property
    def _rarity(self) -> Floats:
        rarity = 1 / np.maximum(self.mass, 1e-200)
        return np.column_stack([rarity, rarity / self.support, rarity * self.stays, rarity * self.stays**2])


def mixing_of(shares: Floats, joined: Floats) -> Floats:
    """For groups with these shares of the data, joined as the (G, M) matrix of ones says.

    A group's part in the error is −(1 − share) times its move. Those parts add up to nothing, and the square of each
    is on average (1 − share) of what it would be if they did not have to.
    """
    parts = (np.outer(1 - shares, shares) - np.diag(1 - shares)) * (shares > 0)[:, None]
    return np.asarray(parts @ joined / np.sqrt(np.maximum(1 - shares @ joined, 1e-12)))


def _correlation_of_neighbours(shifts: Floats, mass: Floats, shares: Floats) -> float:
    """Successive blocks move the values the same way when something unseen changes slowly."""
    moves = np.einsum("k,kgr->rg", mass, shifts) * (1 - shares) / np.sqrt(shares)
    together, apart = (moves[:, 1:] * moves[:, :-1]).sum(axis=1), np.square(moves).sum(axis=1)
    return float(np.median(together / np.where(apart > 0, apart, 1)))


@lru_cache(maxsize=32)
def _quantiles(level: float, groups: int) -> Floats:
    """Student's t for 2 .. `groups` groups."""
    from scipy.special import stdtrit

    return np.asarray(stdtrit(np.arange(1, groups), (1 + level) / 2))
