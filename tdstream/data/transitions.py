"""A batch of experience, as columns."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tdstream.data.columns import COLUMNS, OPTIONAL, Column
from tdstream.data.frames import as_records, names_in
from tdstream.data.numbers import Array, as_array
from tdstream.errors import InputError


class Transitions:
    """A batch with one row a transition. Arrays are kept as given, and a single value stands for every row.

    After `terminated`, any other column of `tdstream.data.columns.COLUMNS` may follow, by position or by name:

        Transitions(state=[2, 3], reward=[0, 1], next_state=[3, None], terminated=[False, True], trajectory="a")

    States with named columns, such as a data frame or a list of dicts, are kept as a structured array.
    """

    __slots__ = tuple(COLUMNS)

    if TYPE_CHECKING:  # the optional columns come from the table

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def __init__(
        self,
        state: ArrayLike,
        reward: ArrayLike,
        next_state: Any,
        terminated: ArrayLike | None = None,
        *more: ArrayLike | None,
        **named: ArrayLike | None,
    ) -> None:
        self.state = _states(state, "state")
        if self.state.ndim == 0:
            raise InputError("expected one row a transition, got a single value", column="state")
        rows = len(self.state)
        self.reward = _column(reward, "reward", rows)
        self.terminated = _flags(False if terminated is None else terminated, "terminated", rows)
        self.next_state = _column(_states(self._without_ignored(next_state), "next_state"), "next_state", rows)
        given = by_name(more, named)
        for column in OPTIONAL:
            values = given.get(column.name)
            setattr(self, column.name, None if values is None else _converted(column, values, rows))

    @staticmethod
    def of_row(state: Any, reward: Any, next_state: Any, terminated: Any, optional: dict[str, Any]) -> Transitions:
        """A batch of one."""
        columns = {name: [value] for name, value in optional.items() if value is not None}
        return Transitions([state], [reward], [next_state], None if terminated is None else [terminated], **columns)

    def _without_ignored(self, next_state: Any) -> Any:
        """A list may hold anything after a termination, even what would not fit an array."""
        if next_state is None and self.terminated.all():
            return self.state
        loose = isinstance(next_state, list | tuple) or getattr(next_state, "dtype", None) == np.dtype(object)
        if not loose or len(next_state) != len(self.state):
            return next_state
        rows = list(next_state)
        for row in np.flatnonzero(self.terminated):
            if self.state.dtype.names:
                rows[row] = _named_like(rows[row], self.state[row])
            elif not _is_like(rows[row], self.state[row]):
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
        return Transitions(**{name: np.concatenate([batch.filled(name) for batch in batches]) for name in present})

    def filled(self, name: str) -> Array:
        """The column, or its default for every row if the batch lacks it."""
        column: Array | None = getattr(self, name)
        if column is not None:
            return column
        if COLUMNS[name].default is None:
            raise InputError("some batches have it and some do not", column=name)
        return np.full(len(self), COLUMNS[name].default)


_OPTIONAL_NAMES = {column.name: None for column in OPTIONAL}.keys()


def by_name(more: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """The optional columns of a call that gave some by position and some by name."""
    given = dict(zip(_OPTIONAL_NAMES, more, strict=False), **named) if more else named
    if len(given) != len(more) + len(named) or not given.keys() <= _OPTIONAL_NAMES:
        found = ", ".join(named) if named else f"{len(more)} values"
        raise TypeError(f"after terminated come {', '.join(_OPTIONAL_NAMES)}, each at most once; got {found}")
    return given


def lane_id(label: object) -> int:
    """A whole number is its own lane; any other label is hashed, the same way in every process."""
    if not isinstance(label, str):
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


def _states(values: Any, column: str) -> Array:
    return as_array(values, column) if names_in(values) is None else as_records(values, column)


def _named_like(value: Any, state: np.void) -> dict[str, Any]:
    names = state.dtype.names or ()
    source = value if isinstance(value, Mapping) and value.keys() >= set(names) else state
    return {name: source[name] for name in names}


def _is_like(value: Any, state: Any) -> bool:
    try:
        array = np.asarray(value)
    except ValueError:
        return False
    kinds = array.dtype.kind, np.asarray(state).dtype.kind
    return array.shape == np.shape(state) and (kinds == ("U", "U") or set(kinds) <= set("biuf"))


def _converted(column: Column, values: Any, rows: int) -> Array:
    if column.type == "flag":
        return _flags(values, column.name, rows)
    if column.type != "label":
        return _scalars(values, column.name, rows)
    labels = _scalars(values, column.name, rows)
    if isinstance(values, list | tuple) and labels.dtype.kind not in "iub":
        labels = np.array(values, object).reshape(rows)  # NumPy would turn the 1 in [1, "a"] into text
    return lane_ids(labels)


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
