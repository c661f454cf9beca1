"""Families for named states: a table over labels and bins, and any other family over the named numbers."""

from __future__ import annotations

from itertools import product
from math import prod
from typing import Any

import numpy as np

from tdstream.data.labels import Vocabulary
from tdstream.data.numbers import Array, Floats, as_table
from tdstream.errors import InputError
from tdstream.features.arguments import feature_count
from tdstream.features.base import NO_VALUES, Features, Novelty, Rows

_STAND_INS = 64


class _Bins:
    """Equal bins, of which the outer ones take what lies beyond; and a place for a missing number."""

    def __init__(self, low: float, high: float, bins: int) -> None:
        self._low, self._span, self.known = low, high - low, bins
        edges = np.linspace(low, high, bins + 1)
        self.names = [*(f"{edges[k]:.8g}..{edges[k + 1]:.8g}" for k in range(bins)), "(missing)"]
        self.values = np.append((edges[:-1] + edges[1:]) / 2, np.nan)

    def __call__(self, values: Floats) -> Array:
        bins = np.clip((values - self._low) / self._span * self.known, 0, self.known - 1)
        return np.where(np.isnan(values), self.known, bins).astype(np.int32)


class _Choices:
    """Labels or exact numbers; and one place for all others, a missing one included if it is not listed."""

    def __init__(self, labels: list[Any] | None = None, numbers: list[float | None] | None = None) -> None:
        self._vocabulary = Vocabulary.of(labels) if numbers is None else Vocabulary(np.array(numbers, float))
        listed = labels or [None if number is None else f"{number:.15g}" for number in numbers or ()]
        self.names = [*("(missing)" if each is None else str(each) for each in listed), "(other)"]
        self.values, self.known = self._vocabulary.codes, len(listed)

    def __call__(self, values: Floats) -> Array:
        return self._vocabulary.places(values)


class Table(Features):
    """One feature for each cell in the cross of `axes`, the last fastest.

    An axis has a `name`, a `place` in the state, and either `labels`, exact `numbers`, or `low`, `high` and `bins`.
    """

    places: list[int]
    active = 1
    has_units = False
    is_designed = True

    def __init__(self, state_size: int, axes: list[dict[str, Any]]) -> None:
        self.state_size, self.axes = state_size, axes
        kinds = ({key: axis[key] for key in axis.keys() - {"name", "place"}} for axis in axes)
        self._axes = [_Bins(**kind) if "bins" in kind else _Choices(**kind) for kind in kinds]
        self.places, self._shape = [axis["place"] for axis in axes], [axis.known + 1 for axis in self._axes]
        self.count = feature_count(prod(self._shape), "use fewer bins or columns, or leave `features` out")

    def constant(self) -> Floats:
        return np.ones(self.count)

    def rows(self, states: Floats) -> Rows:
        return Rows(np.ravel_multi_index(self._positions(states), self._shape).astype(np.int32)[:, None], NO_VALUES)

    def known_labels(self) -> dict[int, list[Any]]:
        return {axis["place"]: axis["labels"] for axis in self.axes if "labels" in axis}

    def _positions(self, states: Floats) -> tuple[Array, ...]:
        return tuple(axis(states[:, place]) for axis, place in zip(self._axes, self.places, strict=True))

    def names(self) -> list[str]:
        each = (
            [f"{given['name']}={name}" for name in axis.names]
            for given, axis in zip(self.axes, self._axes, strict=True)
        )
        return [", ".join(cell) for cell in product(*each)]

    def cell_states(self, cells: Array) -> tuple[Array, Floats]:
        """Those of the cells that a state can stand for, and those states. A bin is its middle."""
        positions = np.array(np.unravel_index(cells, self._shape))
        is_named = (positions < [[len(axis.values)] for axis in self._axes]).all(axis=0)
        states = np.full((np.count_nonzero(is_named), self.state_size), np.nan)
        for axis, place, position in zip(self._axes, self.places, positions[:, is_named], strict=True):
            states[:, place] = axis.values[position]
        return cells[is_named], states

    def findings(self) -> dict[str, Any]:
        return {"kind": "table", "columns": {axis["name"]: None for axis in self.axes}}

    def novelty(self, states: Floats, rows: Rows, visits: Floats) -> Novelty | None:
        """A cell of an unknown label, if it has no data, is the mean of those that differ from it only there."""
        positions, cells = np.array(self._positions(states)), rows.indices[:, 0]
        is_other = positions == [[axis.known] for axis in self._axes]
        is_other &= (visits[cells] == 0) | [[isinstance(axis, _Choices)] for axis in self._axes] & ~np.isnan(
            states[:, self.places].T
        )
        if not is_other.any():
            return None
        width = min(_STAND_INS, self.count)
        indices, values = np.repeat(rows.indices, width, axis=1), np.eye(1, width).repeat(len(cells), axis=0)
        lacking = np.flatnonzero(is_other.any(axis=0) & (visits[cells] == 0))
        for cell, row in zip(*np.unique(cells[lacking], return_index=True), strict=True):
            each = zip(positions[:, lacking[row]], is_other[:, lacking[row]], self._shape, strict=True)
            alike = np.ravel_multi_index(
                np.ix_(*(range(size) if free else [at] for at, free, size in each)), self._shape
            ).ravel()
            alike = alike[np.argsort(-visits[alike], kind="stable")[:width]]
            if total := visits[alike].sum():
                indices[cells == cell, : len(alike)], values[cells == cell, : len(alike)] = alike, visits[alike] / total
        return Novelty(Rows(indices, values), is_other.mean(axis=0), 1.0 * is_other.any(axis=0))


class Numbers(Features):
    """A `family` that is given only the numbers at `places` of a named state, which are called `columns`."""

    places: list[int]

    def __init__(self, state_size: int, places: list[int], columns: list[str], family: dict[str, Any]) -> None:
        from tdstream.features.catalog import from_description

        self.state_size, self.places, self.columns, self.family = state_size, places, columns, family
        self.inner = inner = from_description(family)
        self.count, self.active, self.has_units, self.largest = inner.count, inner.active, inner.has_units, 0.0
        self.fallible, self.wants_ridge = inner.fallible, inner.wants_ridge

    def check(self, states: Array, column: str) -> None:
        is_missing = np.isnan(numbers := self._own(states))
        for row, place in np.argwhere(is_missing)[:1] if is_missing.any() else ():
            problem = f"it is missing, which {self.inner.kind} features cannot take; the automatic ones can"
            raise InputError(problem, row=int(row), column=f"{column}.{self.columns[place]}")
        self.inner.check(numbers, column)

    def rows(self, states: Floats) -> Rows:
        return self.inner.compute(as_table(self._own(states)))

    def _own(self, states: Array) -> Array:
        return states if self.places == list(range(self.state_size)) else states.take(self.places, axis=1)

    def constant(self) -> Floats | None:
        return self.inner.constant()

    def bounds(self) -> tuple[Floats, Floats] | None:
        if (inner := self.inner.bounds()) is None:
            return None
        box = np.array([[-np.inf], [np.inf]]).repeat(self.state_size, axis=1)
        box[:, self.places] = inner
        return box[0], box[1]

    def names(self) -> list[str]:
        return self.inner.names_over(self.columns)
