"""How kernels are compiled, and the few things they share."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.compiler import Compiler
from numba.typed import List

from tdstream.data.numbers import Floats, read_only
from tdstream.features.base import Rows

Function = TypeVar("Function", bound=Callable[..., Any])
Buffers = Any  # a Numba list of float64 vectors, whose items a kernel can replace

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
FAINTEST = 1e-150  # dense traces are zeroed here, long before they become subnormal numbers, which are slow
FADED = 2.0**-45  # a sparse trace drops a feature that has decayed to this
# Given a literal, or another kind of integer, Numba would compile the callee a second time.
ZERO, NO = cast(int, np.int64(0)), cast(bool, np.False_)
signed = cast(Callable[[Any], int], np.int64)
unsigned = cast(Callable[[Any], int], np.uint32)  # such an index needs no test for counting from the end

# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}, "no_cfunc_wrapper": True}
# Numba's disk cache watches only a function's own file, though its code includes whatever it calls.
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def kernel(function: Function) -> Function:
    """A compiled function that Python calls."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))


def part(function: Function) -> Function:
    """A compiled function that only other compiled functions call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def leaf(function: Function, **options: Any) -> Function:
    """A part that allocates nothing, and so can skip reference counting, which would cost more than its work."""
    compile_it = numba.njit(forceinline=True, _nrt=False, no_cpython_wrapper=True, **_OPTIONS, **options)
    return cast(Function, compile_it(function))


def view(function: Function) -> Function:
    """A part that returns views of its arguments. A leaf cannot, so this one's body is copied into its caller."""
    return cast(Function, numba.njit(inline="always")(function))


def disjoint(function: Function) -> Function:
    """A leaf that writes to no array that overlaps another, so its short loops need not test for that."""
    return leaf(function, pipeline_class=_DisjointCompiler)


class _DisjointCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


def aligned_zeros(*shape: int) -> Floats:
    """Zeros that start on a cache line. NumPy's start 16 bytes in, which splits every other vector access."""
    count = math.prod(shape)
    room = np.zeros(count + 8)
    start = -room.ctypes.data % 64 // 8
    return room[start : start + count].reshape(shape)


def for_kernel(rows: Rows) -> Rows:
    return Rows(read_only(rows.indices.view(np.uint32)), read_only(rows.values))


@leaf
def value_at(rows: Rows, row: int, place: int) -> float:
    """The value of a sparse row's feature."""
    return rows.values[row, place] if rows.values.shape[1] else 1.0


@kernel
def new_buffers() -> Buffers:
    return List.empty_list(_VECTOR)


_VECTOR = numba.float64[::1]


@leaf
def home(key: Any, size: int) -> Any:
    """Where a key's search starts in a hash table whose size is a power of two."""
    mixed = np.uint64(key) * GOLDEN
    return np.int64(((mixed ^ (mixed >> np.uint64(32))) * GOLDEN >> np.uint64(24)) & np.uint64(size - 1))
