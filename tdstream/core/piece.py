"""A cache-sized run of checked rows, in the one form that every kernel takes."""

from __future__ import annotations

import numpy as np

from tdstream.core.kernels.jit import for_kernel
from tdstream.core.kernels.links import link
from tdstream.core.transitions import Array, Transitions
from tdstream.errors import InputError
from tdstream.features import Features
from tdstream.features.base import Rows, as_table
from tdstream.features.compiled import read_only


class Piece:
    """Making one changes no model, so whatever can still fail fails here. `offset` is its first row in the batch."""

    def __init__(self, batch: Transitions, features: Features, offset: int) -> None:
        self.batch, self.offset = batch, offset
        self.states, self.next_states = read_only(as_table(batch.state)), read_only(as_table(batch.next_state))
        self.rewards = read_only(as_table(batch.reward))
        self.terminated = _vector(batch.terminated, np.bool_)
        self.durations, self.ratios = _vector(batch.duration, np.float64), _vector(batch.ratio, np.float64)
        ends = self.terminated.copy() if batch.truncated is None else self.terminated | batch.truncated
        self.links = link(self.states, self.next_states, self.terminated, ends, _vector(batch.trajectory, np.int64))
        self.rows = self._features(features, self.states, None)
        self.tails = self._features(features, self.next_states[self.links.tails], self.links.tails)

    def _features(self, features: Features, states: Array, rows: Array | None) -> Rows:
        try:
            return for_kernel(features.rows(states))
        except InputError as error:
            raise self.located(error, rows) from error.__cause__

    def next_rows(self) -> Rows:
        """φ(s') row by row; after a termination it means nothing."""
        own, tails = self.rows.with_values_like(self.tails), self.tails.with_values_like(self.rows)
        indices, values = (np.concatenate(parts) for parts in zip(own, tails, strict=True))
        return for_kernel(Rows(indices, values).take(self.links.following))

    def located(self, error: InputError, rows: Array | None) -> InputError:
        """An error about the n-th of `rows`, restated with that row's number in the whole batch."""
        if error.row is None:
            return error
        row = self.offset + (error.row if rows is None else int(rows[error.row]))
        return InputError(error.problem, row=row, column=error.column)

    def __len__(self) -> int:
        return len(self.states)


def _vector(column: Array | None, dtype: type) -> Array:
    vector: Array = read_only(np.ascontiguousarray(() if column is None else column, dtype))
    return vector
