"""A cache-sized run of checked rows, in the one form that every kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tdstream.data.numbers import Array, Floats, as_table, is_shifted, read_only
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError
from tdstream.features import Features
from tdstream.features.base import Rows
from tdstream.numerics.links import link

Result = TypeVar("Result")

_ABSENT: dict[type, Array] = {kind: read_only(np.empty(0, kind)) for kind in (np.float64, np.int64)}


class Chunk:
    """The `rows` of a batch. Making one changes no model, so whatever can still fail fails here.

    `policy` gives the probability of each action in each of some states.
    """

    def __init__(
        self, whole: Transitions, rows: slice, features: Features, policy: Callable[[Array], Floats] | None
    ) -> None:
        self.batch = batch = whole[rows]
        self.offset, self.rows_after = rows.start, max(0, len(whole) - rows.stop)
        shifted = is_shifted(batch.state, batch.next_state)
        self.states, self.next_states = map(read_only, _tables(batch.state, batch.next_state, shifted))
        self.rewards = read_only(as_table(batch.reward))
        self.terminated = _vector(batch.terminated, np.bool_)
        ends = self.terminated.copy() if batch.truncated is None else self.terminated | batch.truncated
        labels = _vector(batch.trajectory, np.int64)
        self.links = link(self.states, self.next_states, self.terminated, ends, labels, shifted)
        tails, given = self.links.tails, self.states
        if features.takes_indices and batch.state.dtype.kind == "i":  # spares converting them back
            given = batch.state.reshape(self.states.shape)
        self.phi = _for_kernel(self._at_rows(None, features.compute, given))
        self.tails = _for_kernel(self._at_rows(tails, features.compute, self.next_states.take(tails, axis=0)))
        if policy:
            live = np.flatnonzero(~self.terminated)
            shares = self._at_rows(live, policy, batch.next_state[live])
            places, actions = np.nonzero(shares)
            self.next_actions = live[places], actions, shares[places, actions]

    def __len__(self) -> int:
        return len(self.states)

    def column(self, name: str) -> Floats:
        """An optional column of numbers. It is empty if the rows do not have it."""
        return _vector(getattr(self.batch, name), np.float64)

    def weights_without(self, rows: Array) -> Floats:
        """The weight column, with 0 for these rows."""
        weights = self.column("weight")
        if len(rows):
            weights = weights.copy() if len(weights) else np.ones(len(self))
            weights[rows] = 0
        return read_only(weights) if len(rows) else weights

    def next_phi(self) -> Rows:
        """φ(s') row by row; after a termination it means nothing."""
        own, tails = self.phi.with_values_like(self.tails), self.tails.with_values_like(self.phi)
        rows = own.take(np.minimum(self.links.following, len(self) - 1))
        for part, tail in zip(rows, tails, strict=True):
            if part.shape[1]:
                part[self.links.tails] = tail
        return _for_kernel(rows)

    def _at_rows(self, rows: Array | None, function: Callable[[Array], Result], states: Array) -> Result:
        """Call a function on the states of some rows. Its errors name rows by their numbers in the whole batch."""
        try:
            return function(states)
        except InputError as error:
            if error.row is None:
                raise
            row = self.offset + (error.row if rows is None else int(rows[error.row]))
            raise error.at_row(row) from error.__cause__


def _for_kernel(rows: Rows) -> Rows:
    return Rows(read_only(rows.indices.view(np.uint32)), read_only(rows.values))


def _tables(states: Array, next_states: Array, shifted: bool) -> tuple[Floats, Floats]:
    if shifted and states.dtype != np.float64:
        path = np.empty((len(states) + 1, states[0].size))
        path[:-1], path[-1] = states.reshape(len(states), -1), next_states[-1]
        return path[:-1], path[1:]
    return as_table(states), as_table(next_states)


def _vector(column: Array | None, dtype: type) -> Array:
    vector: Array = _ABSENT[dtype] if column is None else read_only(np.ascontiguousarray(column, dtype))
    return vector
