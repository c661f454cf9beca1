"""A batch of experience, as columns."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tdstream.errors import InputError

Array = NDArray[Any]

COLUMNS = ("state", "reward", "next_state", "terminated", "truncated", "trajectory", "action", "duration", "ratio")
# What an absent column stands for. An action has no such value.
DEFAULTS = {"truncated": False, "trajectory": 0, "duration": 1.0, "ratio": 1.0}


class Transitions:
    """One row a transition. Arrays are kept as given, with no copy; a scalar flag or label stands for every row."""

    __slots__ = COLUMNS

    def __init__(
        self,
        state: ArrayLike,
        reward: ArrayLike,
        next_state: Any,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        trajectory: ArrayLike | None = None,
        action: ArrayLike | None = None,
        duration: ArrayLike | None = None,
        ratio: ArrayLike | None = None,
    ) -> None:
        self.state = as_array(state, "state")
        if self.state.ndim == 0:
            raise InputError("expected one row a transition, got a single value", column="state")
        rows = len(self.state)
        self.reward = _column(reward, "reward", rows)
        self.terminated = _flags(False if terminated is None else terminated, "terminated", rows)
        self.next_state = _column(self._without_ignored(next_state), "next_state", rows)
        self.truncated = None if truncated is None else _flags(truncated, "truncated", rows)
        self.trajectory = None if trajectory is None else lane_ids(_scalars(trajectory, "trajectory", rows))
        self.action = None if action is None else _scalars(action, "action", rows)
        self.duration = None if duration is None else _scalars(duration, "duration", rows)
        self.ratio = None if ratio is None else _scalars(ratio, "ratio", rows)

    @staticmethod
    def of_row(state: Any, reward: Any, next_state: Any, *optional: Any) -> Transitions:
        """A batch of one, from its values in the order of the columns."""
        return Transitions([state], [reward], [next_state], *(None if value is None else [value] for value in optional))

    def _without_ignored(self, next_state: Any) -> Any:
        """A list may hold anything after a termination, even what would not fit an array."""
        if next_state is None and self.terminated.all():
            return self.state
        loose = isinstance(next_state, list | tuple) or getattr(next_state, "dtype", None) == np.dtype(object)
        if not loose or len(next_state) != len(self.state):
            return next_state
        rows = list(next_state)
        for row in np.flatnonzero(self.terminated):
            rows[row] = self.state[row]
        return rows

    def __len__(self) -> int:
        return len(self.state)

    def __getitem__(self, rows: slice | Array | list[int]) -> Transitions:
        part = object.__new__(Transitions)
        for name in COLUMNS:
            column = getattr(self, name)
            setattr(part, name, None if column is None else column[rows])
        return part

    def __repr__(self) -> str:
        return f"Transitions({len(self)} rows: {', '.join(self.columns())})"

    def columns(self) -> dict[str, Array]:
        """The columns that are present, by name."""
        return {name: column for name in COLUMNS if (column := getattr(self, name)) is not None}

    def replace(self, **columns: Any) -> Transitions:
        return Transitions(**(self.columns() | columns))

    @staticmethod
    def concatenate(batches: Sequence[Transitions]) -> Transitions:
        """Join batches in order. A column that only some have takes its default in the others."""
        if len(batches) == 1:
            return batches[0]
        present = [name for name in COLUMNS if any(getattr(batch, name) is not None for batch in batches)]
        return Transitions(**{name: np.concatenate([batch._filled(name) for batch in batches]) for name in present})

    def _filled(self, name: str) -> Array:
        column: Array | None = getattr(self, name)
        if column is not None:
            return column
        if name not in DEFAULTS:
            raise InputError("some batches have it and some do not", column=name)
        return np.full(len(self), DEFAULTS[name])


def lane_id(label: object) -> int:
    """A whole number is its own lane; any other label is hashed, the same way in every process."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        label = int(label)
    if isinstance(label, int | np.integer | np.bool_) and -(2**63) <= int(label) < 2**63:
        return int(label)
    text = label if isinstance(label, bytes) else str(label).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def lane_ids(labels: ArrayLike) -> NDArray[np.int64]:
    """`lane_id` of each label."""
    array = np.asarray(labels)
    if array.dtype.kind in "iub":
        return array.astype(np.int64, copy=False)
    listed = array.tolist()
    ids = {label: lane_id(label) for label in set(listed)}
    return np.fromiter(map(ids.__getitem__, listed), np.int64, len(listed))


def as_array(values: Any, column: str) -> Array:
    if type(values).__name__ == "MaskedArray" and values.mask.any():  # by name, to spare importing numpy.ma
        raise InputError("the cell is masked", row=int(np.argwhere(np.atleast_1d(values.mask))[0, 0]), column=column)
    try:
        array = np.asarray(values)
        # A data frame's column of vectors comes as an array of lists.
        nested = array.dtype == object and array.ndim == 1 and len(array) and isinstance(array[0], list | np.ndarray)
        return np.asarray(array.tolist()) if nested else array
    except ValueError:
        shapes = [np.asarray(row, dtype=object).shape for row in values]
        row = next((row for row, shape in enumerate(shapes) if shape != shapes[0]), 0)
        raise InputError("the rows differ in length", row=row, column=column) from None


def _column(values: Any, column: str, rows: int) -> Array:
    array = as_array(values, column)
    if array.ndim == 0:
        return np.full(rows, array)
    if len(array) != rows:
        raise InputError(f"it has {len(array)} rows, but state has {rows}", column=column)
    return array


def _scalars(values: Any, column: str, rows: int) -> Array:
    array = _column(values, column, rows)
    if array.size != rows:
        raise InputError(f"expected one value a row, got shape {array.shape}", column=column)
    return array.reshape(rows)


def _flags(values: Any, column: str, rows: int) -> NDArray[np.bool_]:
    array = _scalars(values, column, rows)
    if array.dtype == np.bool_:
        return array
    flags: NDArray[np.bool_] = array == 1
    wrong = np.flatnonzero(~flags & (array != 0))
    if len(wrong):
        row = int(wrong[0])
        raise InputError(f"expected true, false, 0 or 1, got {array.item(row)!r}", row=row, column=column)
    return flags
