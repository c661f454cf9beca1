"""How kernels are compiled, and the few things they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.binding
import numba
import numpy as np
from numba.extending import get_cython_function_address
from numba.typed import List

from tdstream.core.transitions import Array
from tdstream.features.base import Rows
from tdstream.features.compiled import read_only

Function = TypeVar("Function", bound=Callable[..., Any])
Buffers = Any  # a Numba list of float64 vectors, whose items a kernel can replace

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
FAINTEST = 1e-150  # dense traces are zeroed here, long before they become subnormal numbers, which are slow
FADED = 2.0**-45  # a sparse trace drops a feature that has decayed to this


def kernel(function: Function) -> Function:
    return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))


def leaf(function: Function) -> Function:
    """A part of a kernel that allocates nothing, and so can skip reference counting, which would cost more than it."""
    return cast(Function, numba.njit(forceinline=True, _nrt=False, no_cpython_wrapper=True, **_OPTIONS)(function))


def for_kernel(rows: Rows) -> Rows:
    """Unsigned indices spare each access the test for counting from the end."""
    return Rows(read_only(rows.indices.view(np.uint32)), read_only(rows.values))


@leaf
def value_at(rows: Rows, row: int, place: int) -> float:
    """The value of a sparse row's feature."""
    return rows.values[row, place] if rows.values.shape[1] else 1.0


@kernel
def new_buffers() -> Buffers:
    return List([np.empty(0)][:0])


@leaf
def home(key: Any, size: int) -> Any:
    """Where a key's search starts in a hash table whose size is a power of two."""
    mixed = np.uint64(key) * GOLDEN
    return np.int64(((mixed ^ (mixed >> np.uint64(32))) * GOLDEN >> np.uint64(24)) & np.uint64(size - 1))


# Numba's own matrix product cannot add to its output. A named symbol, unlike a pointer, can be cached on disk.
llvmlite.binding.add_symbol("tdstream_dgemm", get_cython_function_address("scipy.linalg.cython_blas", "dgemm"))
_dgemm = numba.types.ExternalFunction("tdstream_dgemm", numba.void(*[numba.intp] * 13))


@kernel
def add_product(target: Array, row: int, column: int, left: Array, right: Array, count: int, call: Array) -> None:
    """target[row:, column:] += left[:count].T @ right[:count], for C-ordered arrays.

    BLAS takes its numbers by address, so they go into `call`, eight int32 that the caller keeps alive.
    """
    call[0], call[1], call[2], call[3] = ord("N"), ord("T"), right.shape[1], left.shape[1]
    call[4], call[5] = count, target.shape[1]
    call[6:].view(np.float64)[0] = 1.0
    at = np.intp(call.ctypes.data)
    wide, high, deep, stride, one = at + 8, at + 12, at + 16, at + 20, at + 24
    corner = np.intp(target.ctypes.data) + 8 * (row * target.shape[1] + column)
    first, second = np.intp(right.ctypes.data), np.intp(left.ctypes.data)
    _dgemm(at, at + 4, wide, high, deep, one, first, wide, second, high, one, corner, stride)
