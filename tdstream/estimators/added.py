"""The value that steps add, r + γᵈ V(s') − V(s), and its totals over groups of them.

A total is linear in the weights, so its interval is that of one row of features: the group's Σ γᵈ φ(s') − φ(s).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from tdstream.data.numbers import Array, Floats, as_table
from tdstream.estimators.estimate import Average, Estimate, Policy, Terms
from tdstream.features.base import NO_INDICES, Rows
from tdstream.numerics.totals import check_level

_MOST_CELLS = 1 << 22


class Moves(NamedTuple):
    """Checked steps. After an ending, `next_state` is any state and `discount` is 0."""

    state: Array
    next_state: Array
    reward: Floats  # (n, R)
    discount: Floats
    duration: Floats
    weight: Floats

    def added(self, estimate: Estimate, values: Floats, next_values: Floats) -> Floats:
        """(n, R), where `next_values` are 0 after an ending."""
        added = self.discount[:, None] * next_values
        added += self.reward
        added -= values
        if isinstance(estimate, Average):
            added -= np.outer(self.duration, estimate.rate.value)
        return np.asarray(added)


class Valuer:
    """`Estimate.answers` for a long log. A table answers for each of its cells only once."""

    def __init__(self, estimate: Estimate, level: float) -> None:
        check_level(level)
        self._estimate, self._level, features = estimate, level, estimate.features
        has_own_policy = isinstance(estimate, Policy) and (estimate.target or estimate.plan)
        is_table = features.active == 1 and not features.has_units and features.count <= _MOST_CELLS
        cells = features.count if is_table and not (has_own_policy or features.fallible) else 0
        # A table's answers are shared, and the user's own functions may not expect a second thread.
        self.may_share = not (cells or features.fallible or (isinstance(estimate, Policy) and estimate.target))
        self._is_kept, self._kept = np.zeros(cells, bool), np.empty((3, cells, estimate.weights.shape[1]))

    def __call__(self, states: Array) -> list[Floats]:
        """The (n, R) values, lows and highs."""
        if (cells := self._cells(states)) is None:
            return list(self._estimate.answers(states, self._level))
        return [each.take(cells, axis=0) for each in self._kept]

    def values(self, states: Array) -> Floats:
        if (cells := self._cells(states)) is None:
            return self._estimate.values_at(states)
        return np.asarray(self._kept[0].take(cells, axis=0))

    def _cells(self, states: Array) -> Array | None:
        """The states' cells, if the answers for those are kept and hold for every state in them."""
        estimate, features = self._estimate, self._estimate.features
        if not len(self._is_kept) or (estimate.schema.terminal and features.count != estimate.schema.states):
            return None
        rows = features.compute(states[:, None] if features.takes_indices and states.ndim == 1 else as_table(states))
        if rows.values.shape[1]:
            return None
        cells = rows.indices[:, 0].astype(np.intp)
        if len(new := np.flatnonzero(~self._is_kept.take(cells))):
            # A cell for other labels also takes the missing ones, and the two have different intervals.
            if features.is_designed and (novelty := estimate.terms(states[new]).novelty):
                new, others = new[novelty.share == 0], True
            else:
                others = False
            fresh, first = np.unique(cells[new], return_index=True)
            self._kept[:, fresh] = estimate.answers(states[new[first]], self._level)
            self._is_kept[fresh] = ~np.isnan(as_table(states[new[first]])).any(axis=1)
            if others:
                return None
        return cells


class _Summed(Rows):
    """Rows whose `values` are a SciPy sparse matrix."""

    @property
    def length(self) -> int:
        return int(self.values.shape[0])

    def squared(self) -> Rows:
        return _Summed(NO_INDICES, self.values * self.values)


class GroupTotals:
    """Σ weight × added for each of some groups. Steps from or to a state with no value are left out."""

    def __init__(self, estimate: Estimate, groups: int) -> None:
        self._estimate, self._shape = estimate, (groups, len(estimate.weights))
        self.counts, self.added = np.zeros(groups, np.int64), np.zeros((groups, estimate.weights.shape[1]))
        self._features: Any = sparse.csr_array(self._shape) if estimate.features.active else np.zeros(self._shape)
        self._time, self._net, self._reach, self._far = np.zeros((4, groups))
        self._lengths = np.zeros(2)  # Σ |φ| over some states, and how many those are

    @staticmethod
    def numbers(estimate: Estimate, rows: Array) -> Array:
        """About how many it holds for groups with so many rows."""
        size, active = len(estimate.weights), estimate.features.active
        held = np.minimum(2 * rows * active * (size // estimate.features.count), size) if active else size + 0 * rows
        return np.asarray(held + 64 * estimate.weights.shape[1])

    def add(self, groups: Array, moves: Moves) -> None:
        for part in self._estimate.parts(len(groups)):
            self._add(groups[part], Moves(*(each[part] for each in moves)))

    def _add(self, groups: Array, moves: Moves) -> None:
        estimate, size = self._estimate, self._shape[0]
        here, there = estimate.terms(moves.state), estimate.terms(moves.next_state)
        is_live = (
            ~np.isin(moves.state, estimate.schema.terminal) if estimate.schema.terminal else np.ones(len(groups), bool)
        )
        values = np.where(is_live[:, None], estimate.values_of(here), 0)
        added = moves.added(estimate, values, np.where(moves.discount[:, None] > 0, estimate.values_of(there), 0))
        counted = ~np.isnan(added).any(axis=1)
        self.counts += np.bincount(groups[counted], minlength=size)
        weight = moves.weight * counted
        np.add.at(self.added, groups[counted], (weight[:, None] * added)[counted])
        np.add.at(self._time, groups, moves.duration * weight)
        self._add_features(groups, here, -weight * is_live)
        self._add_features(groups, there, moves.discount * weight)

    def _add_features(self, groups: Array, terms: Terms, factors: Floats) -> None:
        (indices, values), count = terms.rows, len(groups)
        np.add.at(self._net, groups, factors)
        if terms.novelty:
            is_far = np.isinf(terms.novelty.reach)
            np.add.at(self._reach, groups, np.where(is_far, 0, terms.novelty.reach) * abs(factors))
            np.add.at(self._far, groups, is_far * abs(factors))
        self._lengths += np.abs(values).sum() if values.shape[1] else indices.size, count
        if terms.rows.dense:
            present, places = np.unique(groups, return_inverse=True)
            self._features[present] += sparse.csc_array((factors, places, np.arange(count + 1))) @ values
            return
        starts = np.arange(count + 1)
        by_group = sparse.csc_array((factors, groups, starts), (self._shape[0], count)).tocsr()
        entries = values.ravel() if values.shape[1] else np.ones(indices.size)
        phi = sparse.csr_array((entries, indices.ravel(), starts * indices.shape[1]), (count, self._shape[1]))
        self._features += by_group @ phi

    def margins(self, level: float) -> Floats:
        """(2, groups, R): how far the totals might lie from `added` if the values were exact."""
        estimate, jackknife, support = self._estimate, self._estimate.jackknife, self._estimate.support
        if not jackknife:
            return np.where(self.counts[:, None] > 0, np.inf, np.zeros((2, *self.added.shape)))
        # Each total is scaled to the size of one state's features, as those are what the intervals are made for.
        sizes = abs(self._features).sum(axis=1)[:, None] * self._lengths[1] / max(self._lengths[0], 1e-300)
        scale = np.where(sizes > 0, sizes, 1)
        scaled = sparse.diags_array(1 / scale[:, 0]) @ self._features
        rows, spread, margins = (_Summed if sparse.issparse(scaled) else Rows)(NO_INDICES, scaled), None, np.zeros(())
        if isinstance(estimate, Average) and (rate := estimate.rate).jackknife and rate.rows:
            own = rate.size * rate.jackknife.moves(rate.rows, len(jackknife.mixing)) @ jackknife.mixing
            parts = jackknife.parts(rows) - (self._time[:, None] / scale)[:, :, None] * own
            evidence = np.nan_to_num(jackknife.evidence(rows)[1], nan=np.inf)
            spread = jackknife.spread(parts, evidence, level)
            rest = rate.around(level, np.zeros((2, 1, len(rate.value)))).max(axis=0)
            margins = self._time[:, None] * np.where(self._time[:, None] > 0, rest, 0)
        sides = jackknife.margins(rows, rows.times(estimate.weights), level, abs(self._net[:, None]) / scale, spread)
        sides = np.where(sizes > 0, sides, 0 if spread is None else spread).max(axis=0)
        if support:
            turned = type(rows)(NO_INDICES, -scaled)
            sides = sides + np.where(sizes > 0, np.maximum(support.allowance(rows), support.allowance(turned)[::-1]), 0)
            reach, far = self._reach[:, None], self._far[:, None]
            # A state far from all the rows may be worth anything that the rewards could add up to.
            margins = margins + np.where(far > 0, support.bounds[1] - support.bounds[0], 0) * far
            margins = margins + np.where(reach > 0, support.room.max(axis=0) + 1e-300, 0) * reach
        return np.broadcast_to(scale * sides + margins, (2, *self.added.shape))
