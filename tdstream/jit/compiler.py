"""Compiles kernels. This is the only file that imports Numba, and so the only one that uses its private parts."""

from __future__ import annotations

import inspect
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler import Compiler
from numba.extending import get_cython_function_address, intrinsic, overload, register_jitable
from numba.typed import List

from tdstream.jit import primitives


class _DisjointCompiler(Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


# Sums may be reordered so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}, "no_cfunc_wrapper": True}
_PART = _OPTIONS | {"no_cpython_wrapper": True}
_ASIDE = _PART | {"_nrt": False}
_LEAF = _ASIDE | {"forceinline": True}
_KINDS = {"part": _PART, "aside": _ASIDE, "leaf": _LEAF, "disjoint": _LEAF | {"pipeline_class": _DisjointCompiler}}
_VECTOR = numba.float64[::1]

_registered: set[Callable[..., Any]] = set()
_registering = threading.Lock()


def compiled(function: Any) -> Callable[..., Any]:
    parts = _parts_of(function, [])
    with _registering:
        for part in set(parts) - _registered:
            register_jitable(**_KINDS[part.compiled_as])(part)
            _registered.add(part)
    # Numba's disk cache watches only a kernel's own file, so its name must stand for the other files too.
    files = sorted({__file__, *(part.__code__.co_filename for part in parts)})
    checksum = zlib.crc32(b"".join(Path(file).read_bytes() for file in files))
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_{checksum:08x}"
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(renamed)
    with suppress(RuntimeError):  # with no folder to write to, each process compiles for itself
        dispatcher.enable_caching()
    return dispatcher  # type: ignore[no-any-return]


def compile_for(dispatcher: Any, arguments: tuple[Any, ...]) -> None:
    """Compiles what a call with these would, and runs nothing."""
    buffers = numba.types.ListType(_VECTOR)
    types = (buffers if type(each) is primitives.PlainBuffers else dispatcher.typeof_pyval(each) for each in arguments)
    dispatcher.compile(tuple(types))


def _parts_of(function: Any, found: list[Any]) -> list[Any]:
    names = inspect.getclosurevars(function)
    for value in (*names.globals.values(), *names.nonlocals.values()):
        if inspect.isfunction(value) and hasattr(value, "compiled_as") and value not in found:
            found.append(value)
            _parts_of(value, found)
    return found


@overload(primitives.new_buffers)
def _new_buffers():  # type: ignore[no-untyped-def]
    return lambda: List.empty_list(_VECTOR)


@overload(primitives.unsigned, jit_options=_LEAF)
def _unsigned(index):  # type: ignore[no-untyped-def]
    return lambda index: np.uint32(index)


@overload(primitives.add_multiple, jit_options=_LEAF)
def _add_multiple(vector, factor, values):  # type: ignore[no-untyped-def]
    def add_multiple(vector, factor, values):  # type: ignore[no-untyped-def]
        for place in range(len(values)):
            vector[place] += factor * values[place]

    return add_multiple


@overload(primitives.copy_row, jit_options=_KINDS["disjoint"])
def _copy_row(target, place, source, row, factor=1.0):  # type: ignore[no-untyped-def]
    def copy_row(target, place, source, row, factor=1.0):  # type: ignore[no-untyped-def]
        for index in range(source.shape[1]):
            target[np.uint32(place), index] = factor * source[np.uint32(row), index]

    return copy_row


@overload(primitives.prefetch, jit_options=_LEAF)
def _prefetch(array, offset):  # type: ignore[no-untyped-def]
    return lambda array, offset: _prefetch_address(np.intp(array.ctypes.data) + offset)


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch_address(_context: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(3), number(1)])

    return numba.void(numba.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def _address_of(_context: Any, value: Any) -> Any:
    """BLAS takes every number by address, so this copies one to the stack."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, arguments[0]), cgutils.intp_t)

    return numba.intp(value), generate


# Numba's own product cannot add to its output. A named symbol, unlike a pointer, can be cached on disk.
llvmlite.binding.add_symbol("tdstream_dgemm", get_cython_function_address("scipy.linalg.cython_blas", "dgemm"))
_dgemm = numba.types.ExternalFunction("tdstream_dgemm", numba.void(*[numba.intp] * 13))
_PLAIN, _TRANSPOSED = ord("N"), ord("T")


@overload(primitives.add_product, jit_options=_LEAF)
def _add_product(target, row, column, left, right, count):  # type: ignore[no-untyped-def]
    def add_product(target, row, column, left, right, count):  # type: ignore[no-untyped-def]
        plain, transposed = _address_of(np.uint8(_PLAIN)), _address_of(np.uint8(_TRANSPOSED))
        wide, high = _address_of(np.int32(right.shape[1])), _address_of(np.int32(left.shape[1]))
        deep, stride, one = _address_of(np.int32(count)), _address_of(np.int32(target.shape[1])), _address_of(1.0)
        corner = np.intp(target.ctypes.data) + 8 * (row * target.shape[1] + column)
        first, second = np.intp(right.ctypes.data), np.intp(left.ctypes.data)
        _dgemm(plain, transposed, wide, high, deep, one, first, wide, second, high, one, corner, stride)

    return add_product
