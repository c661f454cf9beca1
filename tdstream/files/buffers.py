"""A chunk's large arrays, in Arrow's memory pool.

The pool hands a freed buffer to the next chunk. NumPy's memory goes back to the system instead, and touching fresh
pages takes longer than filling them.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from tdstream.data.numbers import Array

_LARGE_BYTES = 1 << 14
_PLACES = np.arange(1 << 15)


def empty(shape: tuple[int, ...], kind: DTypeLike) -> Array:
    """As `numpy.empty`, for any type but objects."""
    size = math.prod(shape) * np.dtype(kind).itemsize
    return np.empty(shape, kind) if size < _LARGE_BYTES else np.ndarray(shape, kind, pa.allocate_buffer(size))


def as_float64(numbers: Array) -> Array:
    if numbers.dtype == np.float64:
        return numbers
    wide = empty(numbers.shape, np.float64)
    wide[...] = numbers
    return wide


def counted(first: int, length: int) -> Array:
    """So many whole numbers, from the first on."""
    numbers = empty((length,), np.int64)
    for start in range(0, length, len(_PLACES)):
        np.add(_PLACES[: length - start], first + start, out=numbers[start : start + len(_PLACES)])
    return numbers


def joined(parts: Sequence[Array], axis: int = 0) -> Array:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return np.concatenate(parts, axis, out=empty(tuple(shape), np.result_type(*parts)))


def taken(column: Array, places: Array) -> Array:
    """The rows at these places, which wrap round at either end."""
    return column.take(places, axis=0, mode="wrap", out=empty((len(places), *column.shape[1:]), column.dtype))


def as_bits(flags: Array) -> pa.Array:
    """Many times as fast as Arrow's own conversion."""
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, pa.py_buffer(np.packbits(flags, bitorder="little"))])


def filtered(column: Array, kept: pa.Array) -> Array:
    """The rows whose bits are set. Arrow copies whole runs of them, where NumPy would go row by row."""
    stored = np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
    rows = pa.Array.from_buffers(pa.binary(stored.shape[1]), len(column), [None, pa.py_buffer(stored)]).filter(kept)
    return np.ndarray((len(rows), *column.shape[1:]), column.dtype, rows.buffers()[1])
