"""States made of named numbers, vectors and labels.

In normal form such a state is a row of floats in the spec's order: a label is its code, and what is missing is NaN.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from tdstream.data.frames import column_in, common_length, names_in
from tdstream.data.labels import are_codes, is_missing, label_code, label_codes, label_text, label_texts
from tdstream.data.nested import as_tuples, nested_column, place_in_array
from tdstream.data.numbers import LARGEST, Array, Floats, as_array, check_numbers, is_ordinary
from tdstream.errors import InputError

MOST_NUMBERS = 4096  # in one state
_REAL = (int, float, np.integer, np.floating, np.bool_)


@dataclass(frozen=True)
class Field:
    """One entry of `[state]`: a label, a number, or a vector of `size` numbers."""

    name: str
    is_label: bool = False
    labels: tuple[str, ...] | None = None  # if only these are allowed
    size: int | None = None
    low: float | None = None
    high: float | None = None
    bins: int | None = None
    shape: tuple[int, ...] | None = None  # in which a vector may also be given

    @property
    def width(self) -> int:
        return self.size or 1

    @property
    def parts(self) -> list[str]:
        """A name for each of its numbers."""
        return [self.name] if self.size is None else [f"{self.name}[{place}]" for place in range(self.size)]

    @cached_property
    def codes(self) -> Floats:
        """Of the listed labels."""
        return np.array([label_code(label) for label in self.labels or ()])


CellReader = Callable[[Field | None, Array], Array]  # of one field's column, or of states that have no names


@dataclass(frozen=True)
class NamedState:
    fields: tuple[Field, ...]

    def __post_init__(self) -> None:
        for field in self.fields:
            field.codes  # noqa: B018 (so that the process knows their texts)

    @staticmethod
    def from_json(stored: dict[str, Any]) -> NamedState:
        fields = stored["fields"]
        frozen: list[Any] = [{key: tuple(v) if isinstance(v, list) else v for key, v in f.items()} for f in fields]
        return NamedState(tuple(Field(**field) for field in frozen))

    @staticmethod
    def of_records(records: Array) -> NamedState:
        """What a structured array's types suggest: a column with any text is a label."""
        names = records.dtype.names or ()
        fields = (Field(name, size=records[name].shape[1] if records[name].ndim > 1 else None) for name in names)
        has_text = {name for name in names if any(isinstance(value, str) for value in records[name].flat)}
        return NamedState(tuple(dataclasses.replace(field, is_label=field.name in has_text) for field in fields))

    @cached_property
    def places(self) -> dict[str, slice]:
        """Where each field lies in the row."""
        ends = accumulate(field.width for field in self.fields)
        return {field.name: slice(end - field.width, end) for field, end in zip(self.fields, ends, strict=True)}

    @cached_property
    def owners(self) -> list[Field]:
        """The field of each place in the row."""
        return [field for field in self.fields for _ in range(field.width)]

    @cached_property
    def names(self) -> list[str]:
        """Of each place in the row."""
        return [part for field in self.fields for part in field.parts]

    @cached_property
    def label_places(self) -> list[int]:
        return [place for place, field in enumerate(self.owners) if field.is_label]

    def check(self, states: Any, role: str, sources: Sequence[str] = (), read: CellReader | None = None) -> Floats:
        """The normal form of states that are given by name, or are in it already.

        `sources` are the fields' columns in a log. A frame that has them all is read by them.
        """
        if (names := names_in(states)) is None:
            table = self._by_position(states, role, read)
        else:
            is_log = len(sources) == len(self.fields) and all(name in names for name in sources)
            table = self._by_name(states, names, role, read, sources if is_log else ())
        table = self.check_sizes(table, role)
        for place in self.label_places:
            _check_labels(self.owners[place], np.ascontiguousarray(table[:, place]), role)
        return table

    def check_sizes(self, table: Floats, role: str) -> Floats:
        """The part of `check` that refuses a number that is too large. NaNs differ in their bits, and become one."""
        if is_ordinary(table):
            return table
        is_absent, is_huge = np.isnan(table), (table > LARGEST) | (table < -LARGEST)
        if is_huge.any():
            row, place = np.argwhere(is_huge)[0]
            problem = f"{table[row, place]} is not a finite number up to {LARGEST:g}"
            raise InputError(problem, row=int(row), column=f"{role}.{self.names[place]}")
        return np.where(is_absent, np.nan, table) if is_absent.any() else table

    def columns(self, states: Floats) -> dict[str, Array]:
        """The inverse of `check`."""
        columns = {}
        for field in self.fields:
            values = states[:, self.places[field.name]]
            columns[field.name] = (
                label_texts(values[:, 0]) if field.is_label else values if field.size else values[:, 0]
            )
        return columns

    def _by_position(self, states: Any, role: str, read: CellReader | None) -> Floats:
        if tuples := as_tuples(states, self.places):
            return self._by_name(tuples, (), role, read)
        if hasattr(states, "to_dict") and self.places.keys() <= set(getattr(states, "index", ())):  # a frame's row
            return self._by_name(states.to_dict(), self.places, role, read)
        array, width = as_array(states, role), len(self.names)
        grid = tuple(last + 1 for last in place_in_array(self.fields[-1].name)[1])
        if grid[1:] and array.shape[-len(grid) :] == grid and prod(grid) == width:  # the columns are its cells
            array = array.reshape(-1, width)
        if len(self.fields) == 1 and (array.dtype.kind not in "iuf" or not self.label_places):
            is_column = array.shape[1:] == (1,) and not self.fields[0].size
            return self._by_name({self.fields[0].name: array[:, 0] if is_column else states}, self.places, role, read)
        if array.size and (
            array.dtype.kind not in "biuf" or (array.shape[-1:] != (width,) and width > 1) or array.ndim > 2
        ):
            listed = ", ".join(list(self.places)[:12])
            raise InputError(f"give each state by name, in a dict or a data frame with {listed}", column=role)
        return np.asarray(array.reshape(-1, width), np.float64)

    def _by_name(
        self, frame: Any, names: Collection[str], role: str, read: CellReader | None, sources: Sequence[str] = ()
    ) -> Floats:
        wanted = (
            [dataclasses.replace(f, name=name) for f, name in zip(self.fields, sources, strict=True)]
            if sources
            else self.fields
        )
        columns = {
            field: _as_declared(field, _column_of(source, frame, names, role))
            for field, source in zip(self.fields, wanted, strict=True)
        }
        if read:
            columns = {field: read(field, values) for field, values in columns.items()}
        shapes = {field.name: values.shape[: values.ndim - bool(field.size)] for field, values in columns.items()}
        table = np.empty((common_length(shapes, role), len(self.names)))
        for field, values in columns.items():
            column = f"{role}.{field.name}"
            if len(shapes[field.name]) > 1 or (field.size and values.size and values.shape[-1:] != (field.size,)):
                expected = f"{field.size} numbers" if field.size else "one value"
                raise InputError(f"expected {expected} for each state, got shape {values.shape}", column=column)
            rows = values.reshape(-1, field.width)
            table[:, self.places[field.name]] = (
                label_codes(rows[:, 0], column)[:, None] if field.is_label else _numbers(rows, column)
            )
        return table


def _as_declared(field: Field, values: Array) -> Array:
    if field.shape and values.shape[-len(field.shape) :] == field.shape:
        return values.reshape(*values.shape[: -len(field.shape)], field.width)
    return values.astype(np.int8) if values.dtype == bool and field.labels == ("0", "1") else values


def _column_of(field: Field, frame: Any, names: Collection[str], role: str) -> Array:
    """A vector is one column of lists, or a column for each of its numbers."""
    if field.name in names:
        values = column_in(frame, field.name, role)
        if not field.size or values.dtype != object:
            return values
        if not values.ndim and is_missing(values.item()):
            return np.full(field.size, np.nan)
        if values.ndim == 1 and (any(map(np.ndim, values)) or len(values) != field.size):
            return as_array(
                [[None] * field.size if is_missing(each) else each for each in values], f"{role}.{field.name}"
            )
        return values
    for parts in (field.parts, [f"{field.name}_{place}" for place in range(field.width)]) if field.size else ():
        if all(part in names for part in parts):
            return np.stack([column_in(frame, part, role) for part in parts], axis=-1)
    if (inner := nested_column(frame, field.name)) is not None:
        return inner
    found = ", ".join(map(str, list(names)[:12])) or "none"
    raise InputError(f"it lacks {field.name!r}; its columns are {found}", column=role)


def _numbers(values: Array, column: str) -> Array:
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind != "O":
        return check_numbers(values, column, -LARGEST, LARGEST)
    numbers = np.full(values.shape, np.nan)
    for place, value in np.ndenumerate(values):
        if (isinstance(value, _REAL) or type(value).__name__ == "Decimal") and not abs(value) > 10 * LARGEST:
            numbers[place] = value
        elif not is_missing(value):
            raise InputError(f"expected a number up to {LARGEST:g}, got {value!r:.60}", row=place[0], column=column)
    return numbers


def _check_labels(field: Field, codes: Floats, role: str) -> None:
    if field.labels and (np.isin(codes, field.codes) | np.isnan(codes)).all():
        return
    column = f"{role}.{field.name}"
    for row in np.flatnonzero(~are_codes(codes))[:1]:
        problem = f"expected a label, which is text or a whole number, got {codes[row]}"
        raise InputError(problem, row=int(row), column=column)
    for row in np.flatnonzero(~(np.isin(codes, field.codes) | np.isnan(codes)))[:1] if field.labels else ():
        known = ", ".join((field.labels or ())[:12]) + ", ..." * (len(field.codes) > 12)
        problem = f"{label_text(codes[row])!r:.60} is not one of its labels ({known})"
        raise InputError(problem, row=int(row), column=column)
