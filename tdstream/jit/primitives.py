"""What kernels need and Numba lacks. These are the plain meanings; `compiler` has the compiled forms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Buffers = Any  # a list of float64 vectors, whose items a kernel can replace


class PlainBuffers(list[Array]):
    """Buffers that an interpreted kernel made. Once a compiled one has needed them, `typed` holds them instead."""

    alive = False  # whether this process has made any
    typed: tuple[Buffers] | None = None


def new_buffers() -> Buffers:
    PlainBuffers.alive = True
    return PlainBuffers()


def unsigned(index: Any) -> int:
    """An index that is known not to be negative, which spares compiled code the test for counting from the end."""
    return int(index)


def prefetch(array: Array, offset: int) -> None:
    """Ask the processor for the memory `offset` bytes into an array. Any offset is safe, also one past its end."""


def add_multiple(vector: Array, factor: float, values: Array) -> None:
    """Numba would make a temporary array of this, and the interpreter would crawl through a loop."""
    vector += factor * values


def copy_row(target: Array, place: Any, source: Array, row: Any, factor: float = 1.0) -> None:
    """The interpreter would crawl through a loop. The two arrays must not overlap."""
    target[place] = source[row] if factor == 1 else factor * source[row]


def add_product(target: Array, row: int, column: int, left: Array, right: Array, count: int) -> None:
    """target[row:, column:] += left[:count].T @ right[:count], for C-ordered arrays."""
    target[row : row + left.shape[1], column : column + right.shape[1]] += left[:count].T @ right[:count]


def aligned_zeros(*shape: int) -> Array:
    """Zeros that start on a cache line. NumPy's start 16 bytes in, which splits every other vector access."""
    count = math.prod(shape)
    room = np.zeros(count + 8)
    start = -room.ctypes.data % 64 // 8
    return room[start : start + count].reshape(shape)


def record_type(**fields: str) -> np.dtype[Any]:
    """A structured type whose items have their fields as attributes, compiled or not."""
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)))
