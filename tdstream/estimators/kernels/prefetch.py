"""Asks the processor for memory ahead of its use. Its own guesses stop at each page's edge."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic

from tdstream.data.numbers import Floats
from tdstream.estimators.kernels.jit import leaf

_AHEAD_BYTES = 4096
_LINE_BYTES = 64


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_context: Any, address: Any) -> Any:
    """Any address is safe, also one past an array's end."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), number(0), number(3), number(1)])

    return numba.void(numba.intp), generate


@leaf
def prefetch_beyond(row: Floats) -> None:
    """Fetch as much as this row holds, some way further on in its array."""
    start = numba.intp(row.ctypes.data) + _AHEAD_BYTES
    for line in range(0, 8 * len(row), _LINE_BYTES):
        prefetch(start + line)
