"""BLAS's matrix product from inside a kernel. Numba's own cannot add to its output."""

from __future__ import annotations

import llvmlite.binding
import numba
import numpy as np
from numba.extending import get_cython_function_address

from tdstream.data.numbers import Array
from tdstream.estimators.kernels.jit import leaf

# A named symbol, unlike a pointer, can be cached on disk.
llvmlite.binding.add_symbol("tdstream_dgemm", get_cython_function_address("scipy.linalg.cython_blas", "dgemm"))
_dgemm = numba.types.ExternalFunction("tdstream_dgemm", numba.void(*[numba.intp] * 13))


def new_call() -> Array:
    """BLAS takes every number by address. Here are its two flags, room for four sizes, and the factor 1.0."""
    call = np.array([ord("N"), ord("T"), 0, 0, 0, 0, 0, 0], np.int32)
    call[6:].view(np.float64)[0] = 1.0
    return call


@leaf
def add_product(target: Array, row: int, column: int, left: Array, right: Array, count: int, call: Array) -> None:
    """target[row:, column:] += left[:count].T @ right[:count], for C-ordered arrays."""
    call[2], call[3], call[4], call[5] = right.shape[1], left.shape[1], count, target.shape[1]
    at = np.intp(call.ctypes.data)
    wide, high, deep, stride, one = at + 8, at + 12, at + 16, at + 20, at + 24
    corner = np.intp(target.ctypes.data) + 8 * (row * target.shape[1] + column)
    first, second = np.intp(right.ctypes.data), np.intp(left.ctypes.data)
    _dgemm(at, at + 4, wide, high, deep, one, first, wide, second, high, one, corner, stride)
