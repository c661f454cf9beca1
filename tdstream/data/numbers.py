"""Arrays of numbers, and the checks that refuse a bad cell by its row and column."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdstream.errors import InputError

Array = NDArray[Any]
Floats = NDArray[np.float64]

LARGEST = 1e50  # sums of products of such numbers cannot overflow, however long a model runs
_CHECK_BLOCK = 1 << 16  # numbers at a time, so that the second look finds them in cache
_DOT_BLOCK = 8192  # a longer product would wake BLAS's threads, which then spin
_SHORT = 256
_FEW = 64  # so few numbers are quicker to check one by one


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


def as_table(values: Array) -> Floats:
    """A C-ordered float64 (n, width) array, with no copy if it is one already."""
    return np.ascontiguousarray(values if values.ndim == 2 else values[:, None], np.float64)


def is_shifted(states: Array, next_states: Array) -> bool:
    """Whether they are path[:-1] and path[1:] of one long array, so that no row need be read twice."""
    if len(states) <= _SHORT or states.base is None or states.base is not next_states.base:
        return False
    alike = (states.shape, states.strides, states.dtype) == (next_states.shape, next_states.strides, next_states.dtype)
    return alike and next_states.ctypes.data - states.ctypes.data == states.strides[0]


def places_of(values: Array, among: Array) -> Array:
    """Where each value is in `among`, which holds them all."""
    order = np.argsort(among)
    return np.asarray(order[np.searchsorted(among, values, sorter=order).clip(max=len(among) - 1)])


def read_only(array: Array) -> Array:
    """Numba compiles read-only and writable arrays apart. Users bring both, so it only ever sees the first."""
    view = array.view()
    view.setflags(write=False)
    return view


def check_range(values: Array, column: str, low: float, high: float) -> None:
    """Refuse NaN and whatever lies outside [low, high], naming the first such cell."""
    if low == -high and values.dtype.kind == "f" and _sum_of_squares(values) < high**2:
        return
    if values.size <= _FEW and all(low <= value <= high for value in values.ravel().tolist()):
        return
    block = max(1, _CHECK_BLOCK * len(values) // max(1, values.size))
    for start in range(0, len(values), block):
        part = values[start : start + block]
        if low <= float(part.min()) and float(part.max()) <= high:
            continue
        wide = part.astype(np.float64)
        place = tuple(np.argwhere(~((wide >= low) & (wide <= high)))[0])
        value = part.item(*place)
        problem = f"is outside {low:.10g} to {high:.10g}" if np.isfinite(value) else "is not a finite number"
        cell = f"{column}[{place[1]}]" if part.ndim == 2 and part.shape[1] > 1 else column
        raise InputError(f"{value} {problem}", row=start + int(place[0]), column=cell)


def is_ordinary(values: Array) -> bool:
    """A quick proof that none of these floats is NaN or beyond `LARGEST`. False proves nothing."""
    return _sum_of_squares(values) < LARGEST**2


def _sum_of_squares(values: Array) -> float:
    """In one pass, at the speed of memory; or infinity."""
    if values.size <= _DOT_BLOCK:
        return float(np.vdot(values, values))
    if not values.flags.c_contiguous:
        return np.inf
    flat, whole = values.reshape(-1), values.size - values.size % _DOT_BLOCK
    with np.errstate(all="ignore"):
        blocks = flat[:whole].reshape(-1, _DOT_BLOCK)
        return _sum_of_squares(flat[whole:]) + float(np.vecdot(blocks, blocks).sum())


def check_numbers(values: Array, column: str, low: float, high: float) -> Array:
    if values.dtype.kind in "mM" and len(values):
        raise InputError(
            "expected numbers, got times: divide them by their unit, such as one day", row=0, column=column
        )
    if values.dtype.kind == "b":
        values = values.astype(np.uint8)
    elif values.dtype.kind not in "iuf":
        for place, value in np.ndenumerate(values):
            if np.asarray(value).dtype.kind not in "biuf" or np.ndim(value):
                raise InputError(f"expected a number, got {values.item(place)!r:.60}", row=place[0], column=column)
        values = values.astype(np.float64)
    check_range(values, column, low, high)
    return values


def check_choices(values: Array, column: str, count: int) -> Array:
    values = check_numbers(values, column, 0, count - 1)
    if values.dtype.kind != "f":
        return values
    whole = values.astype(np.int64)
    if len(wrong := np.flatnonzero(whole != values)):
        raise InputError(f"expected a whole number, got {values[wrong[0]]}", row=int(wrong[0]), column=column)
    return whole
