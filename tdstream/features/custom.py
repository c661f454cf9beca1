"""The user's own features: sent ready-made and sparse, or computed by the user's function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdstream.data.numbers import LARGEST, Floats, as_table, check_range, read_only
from tdstream.errors import InputError, SpecError, UserCodeError
from tdstream.features.arguments import whole
from tdstream.features.base import NO_INDICES, NO_VALUES, Features, Rows
from tdstream.features.code import UserFunction, allow


class Sparse(Features):
    """A state lists `active` indices below `size`, with -1 for an unused place; if `weighted`, their values follow."""

    active: int
    largest = 0.0
    takes_indices = True

    def __init__(self, size: int, active: int, weighted: bool = False) -> None:
        self.size = self.count = whole("size", size)
        self.active = whole("active", active, most=65_536)
        if not isinstance(weighted, bool):
            raise SpecError(f"weighted: expected true or false, got {weighted!r}")
        self.weighted = self.has_units = weighted
        self.state_size = self.active * (1 + weighted)

    def pack(self, matrix: Any) -> Floats:
        """The states that stand for the rows of a SciPy sparse matrix."""
        rows = matrix.tocsr()
        lengths = np.diff(rows.indptr)
        if lengths.max(initial=0) > self.active:
            raise InputError(f"{lengths.max()} features are active, over {self.active}", row=int(lengths.argmax()))
        if not self.weighted and (rows.data != 1).any():
            raise InputError("the matrix holds values other than 1: use Sparse(..., weighted=True)")
        used = np.arange(self.active) < lengths[:, None]
        indices, values = np.full(used.shape, -1.0), np.zeros(used.shape)
        indices[used], values[used] = rows.indices, rows.data
        return np.hstack([indices, values]) if self.weighted else indices

    def check(self, states: NDArray[Any], column: str) -> None:
        indices = states[:, : self.active]
        check_range(indices, column, -1, self.size - 1)
        if indices.dtype.kind == "f" and (fractional := indices != np.floor(indices)).any():
            row, place = np.argwhere(fractional)[0]
            raise InputError(f"expected an index, got {indices[row, place]}", row=int(row), column=f"{column}[{place}]")

    def rows(self, states: Floats) -> Rows:
        indices = np.ascontiguousarray(states[:, : self.active], np.int32)
        values = as_table(states[:, self.active :]) if self.weighted else NO_VALUES
        if indices.min(initial=0) < 0:
            values = np.where(indices < 0, 0.0, values if self.weighted else 1.0)
            indices = np.maximum(indices, 0)
        return Rows(indices, values)


class Function(Features):
    """`function` maps an (n, state_size) array of states to (n, size) features.

    With `active`, it returns (n, active) indices instead, as the states of `Sparse` would hold them.
    """

    fallible = True

    def __init__(
        self,
        function: str | Callable[[Floats], Any] | UserFunction,
        size: int,
        state_size: int = 1,
        active: int | None = None,
        weighted: bool = False,
    ) -> None:
        if isinstance(function, str):
            allow(function)
        self.code = function if isinstance(function, UserFunction) else UserFunction(function)
        self.function = self.code.name
        self.size = self.count = whole("size", size)
        self.state_size = whole("state_size", state_size)
        self._sparse = None if active is None else Sparse(size, active, weighted)
        self.active, self.weighted, self.has_units = active, weighted, active is None or weighted

    def rows(self, states: Floats) -> Rows:
        expected = (len(states), self._sparse.state_size if self._sparse else self.size)
        output = np.asarray(self.code(read_only(states))) if len(states) else np.empty(expected)
        if output.shape != expected or output.dtype.kind not in "biuf":
            raise UserCodeError(f"{self.function} must return {expected} numbers, not {output.shape} of {output.dtype}")
        table = as_table(output).copy()  # the function may reuse its buffer
        check_range(table, "features", -LARGEST, LARGEST)
        if self._sparse is None:
            return Rows(NO_INDICES, table)
        self._sparse.check(table, "features")
        return self._sparse.rows(table)
