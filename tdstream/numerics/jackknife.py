"""Intervals from a delete-a-group jackknife."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Floats
from tdstream.features.base import Rows

DEFAULT_LEVEL = 0.95
_FEWEST_GROUPS = 4  # a state seen in fewer says too little about its own spread
_FEWEST_VISITS = 2  # with fewer for each feature, the fit is exact and shows no spread at all
_VISITS_TO_BE_SURE = 300  # until then, no spread may only mean that a rare outcome has not come up yet
_ROUNDING = 1e-10


@dataclass(frozen=True, eq=False)
class Jackknife:
    """How the weights move when one of G groups of episodes is left out."""

    shifts: Floats  # (K, G, R); zero for a group with no data
    in_use: Floats  # (G,) 1 for a group with data
    mass: Floats  # (K,) Σ φ²
    support: Floats  # (K,) over how many groups that mass is spread, in effect
    usual_quantiles: Floats  # kept so that a query at the usual level needs no SciPy

    @staticmethod
    def of(shifts: Floats, mass_by_group: Floats) -> Jackknife:
        mass = mass_by_group.sum(axis=0)
        concentration = np.square(mass_by_group / np.where(mass > 0, mass, 1)).sum(axis=0)
        support = np.divide(1, concentration, out=np.ones(len(mass)), where=mass > 0)
        in_use = np.asarray(mass_by_group.any(axis=1), np.float64)
        return Jackknife(shifts, in_use, mass, support, _quantiles(DEFAULT_LEVEL, len(in_use)))

    @staticmethod
    def unknown(shifts: Floats) -> Jackknife:
        """For data in too few groups: every interval is unbounded."""
        return Jackknife.of(shifts, np.zeros(shifts.shape[1::-1]))

    def arrays(self) -> Arrays:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    def _moves(self, terms: Rows) -> Floats:
        """(n, G, R): the change in each value when each group is left out."""
        return terms.times(self.shifts.reshape(len(self.shifts), -1)).reshape(-1, *self.shifts.shape[1:])

    def margins(self, terms: Rows, values: Floats, level: float) -> Floats:
        """(n, R) half-widths of the intervals around `values`, which is terms @ weights."""
        groups = max(1, self.in_use.sum())
        moves = self._moves(terms)
        moves -= moves.sum(axis=1, keepdims=True) / groups
        errors = np.sqrt(np.einsum("ngr,ngr,g->nr", moves, moves, self.in_use * (groups - 1) / groups))
        visits, support = self._evidence(terms)
        quantiles = self.usual_quantiles if level == DEFAULT_LEVEL else _quantiles(level, len(self.in_use))
        margins = errors * np.interp(support, np.arange(2, len(quantiles) + 2), quantiles)[:, None]
        rounding = _ROUNDING * np.abs(values)
        known = ((support >= _FEWEST_GROUPS - 1e-9) & (visits >= _FEWEST_VISITS))[:, None]
        known = known & ((errors > rounding) | (visits >= _VISITS_TO_BE_SURE)[:, None])
        return np.where(known, np.maximum(margins, rounding), np.inf)

    def _evidence(self, terms: Rows) -> tuple[Floats, Floats]:
        """How many visits, and how many groups, stand behind each row. For a table, just those of its state.

        Otherwise features count by φ² / mass, because the rarely seen ones carry the variance.
        """
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            sums = terms.squared().times(self._rarity)
            return 1 / sums[:, 0], sums[:, 0] / sums[:, 1]

    @cached_property
    def _rarity(self) -> Floats:
        rarity = 1 / np.maximum(self.mass, 1e-200)
        return np.column_stack([rarity, rarity / self.support])


@lru_cache(maxsize=32)
def _quantiles(level: float, groups: int) -> Floats:
    """Student's t for 2 .. `groups` groups."""
    from scipy.special import stdtrit

    return np.asarray(stdtrit(np.arange(1, groups), (1 + level) / 2))
