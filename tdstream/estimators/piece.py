"""A cache-sized run of checked rows, in the one form that every kernel takes."""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Array, Floats, as_table, read_only
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError
from tdstream.estimators.kernels.jit import for_kernel
from tdstream.estimators.kernels.links import link
from tdstream.features import Features
from tdstream.features.base import Rows

_FEW_ROWS = 256
_ABSENT: dict[type, Array] = {kind: read_only(np.empty(0, kind)) for kind in (np.float64, np.int64)}

# glibc hands a piece's scratch arrays back to the system each time, and faulting them in again can double the cost of
# a row. Once it has seen a larger block freed, it keeps them.
np.empty(3 << 17)


class Piece:
    """Making one changes no model, so whatever can still fail fails here. `offset` is its first row in the batch."""

    def __init__(self, batch: Transitions, features: Features, offset: int) -> None:
        self.batch, self.offset = batch, offset
        shifted = len(batch) > _FEW_ROWS and _shifted(batch.state, batch.next_state)
        self.states, self.next_states = map(read_only, _tables(batch.state, batch.next_state, shifted))
        self.rewards = read_only(as_table(batch.reward))
        self.terminated = _vector(batch.terminated, np.bool_)
        self.durations, self.ratios = _vector(batch.duration, np.float64), _vector(batch.ratio, np.float64)
        ends = self.terminated.copy() if batch.truncated is None else self.terminated | batch.truncated
        labels = _vector(batch.trajectory, np.int64)
        self.links = link(self.states, self.next_states, self.terminated, ends, labels, shifted)
        self.rows = self._features(features, self.states, None)
        self.tail_states = self.next_states.take(self.links.tails, axis=0)
        self.tails = self._features(features, self.tail_states, self.links.tails)

    def _features(self, features: Features, states: Array, rows: Array | None) -> Rows:
        try:
            return for_kernel(features.rows(states))
        except InputError as error:
            raise self.located(error, rows) from error.__cause__

    def next_rows(self) -> Rows:
        """φ(s') row by row; after a termination it means nothing."""
        own, tails = self.rows.with_values_like(self.tails), self.tails.with_values_like(self.rows)
        rows = own.take(np.minimum(self.links.following, len(self) - 1))
        for part, tail in zip(rows, tails, strict=True):
            if part.shape[1]:
                part[self.links.tails] = tail
        return for_kernel(rows)

    def located(self, error: InputError, rows: Array | None) -> InputError:
        """An error about the n-th of `rows`, restated with that row's number in the whole batch."""
        if error.row is None:
            return error
        return error.at_row(self.offset + (error.row if rows is None else int(rows[error.row])))

    def __len__(self) -> int:
        return len(self.states)


def _shifted(states: Array, next_states: Array) -> bool:
    """Whether they are path[:-1] and path[1:] of one array, so that nothing need be compared or converted twice."""
    alike = states.strides == next_states.strides and states.dtype == next_states.dtype
    return alike and next_states.ctypes.data - states.ctypes.data == states.strides[0]


def _tables(states: Array, next_states: Array, shifted: bool) -> tuple[Floats, Floats]:
    if shifted and states.dtype != np.float64:
        path = as_table(np.concatenate([states, next_states[-1:]], dtype=np.float64))
        return path[:-1], path[1:]
    return as_table(states), as_table(next_states)


def _vector(column: Array | None, dtype: type) -> Array:
    vector: Array = _ABSENT[dtype] if column is None else read_only(np.ascontiguousarray(column, dtype))
    return vector
