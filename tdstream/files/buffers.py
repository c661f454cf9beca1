"""A chunk's large arrays, in Arrow's memory pool.

The pool hands a freed buffer to the next chunk. NumPy's memory goes back to the system instead, and touching fresh
pages takes longer than filling them.
"""

import math

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from tdstream.data.numbers import Array


def empty(shape: tuple[int, ...], kind: DTypeLike) -> Array:
    """As `numpy.empty`, for any type but objects."""
    return np.ndarray(shape, kind, pa.allocate_buffer(math.prod(shape) * np.dtype(kind).itemsize))


def taken(column: Array, places: Array) -> Array:
    """The rows at these places, which wrap round at either end."""
    return column.take(places, axis=0, mode="wrap", out=empty((len(places), *column.shape[1:]), column.dtype))
