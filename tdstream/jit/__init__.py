"""Loops that are written as plain Python. They run as they are until `tiers` finds that compiling them pays.

Importing a module of kernels does not import Numba. With NUMBA_DISABLE_JIT=1 none is compiled, for a debugger.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar, cast

import numpy as np

from tdstream.jit.interrupts import uninterrupted
from tdstream.jit.primitives import Array, Buffers, PlainBuffers, new_buffers
from tdstream.jit.tiers import tiers

Function = TypeVar("Function", bound=Callable[..., Any])

_STEPS_A_CALL = 20
_NUMBERS_A_STEP = 250  # that NumPy gets through

_retyping = threading.Lock()


class _Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        if not tiers.is_compiled:
            tiers.expect(self._steps(arguments))
        if tiers.is_compiled:
            return self._compiled(*(_with_typed_buffers(arguments) if PlainBuffers.alive else arguments))
        if tiers.works_ahead:
            is_ready = tiers.prepare((self, types := _types(arguments)), lambda: self._compile_for(arguments))
            # Buffers change their form for all kernels at once. One that takes nothing is there to make some.
            if is_ready and types and PlainBuffers not in types:
                return self._compiled(*arguments)
        with np.errstate(all="ignore"):  # compiled arithmetic wraps and overflows in silence
            return self._function(*arguments)

    def _steps(self, arguments: tuple[Any, ...]) -> int:
        """The least that a call can take. A caller that knows of more says so through `tiers.expect`."""
        return _STEPS_A_CALL + max((len(each) for each in arguments if isinstance(each, np.ndarray | list)), default=0)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        with uninterrupted():  # or Numba would stay half imported
            from tdstream.jit.compiler import compiled

        return compiled(self._function)

    def _compile_for(self, arguments: tuple[Any, ...]) -> None:
        from tdstream.jit.compiler import compile_for

        compile_for(self._compiled, arguments)


class _QueryKernel(_Kernel):
    def __call__(self, *arguments: Any) -> Any:
        states = arguments[0].view()
        states.setflags(write=False)  # or else writable states would be compiled for a second time
        return super().__call__(states, *arguments[1:])

    def _steps(self, arguments: tuple[Any, ...]) -> int:
        return _STEPS_A_CALL + int(arguments[-1].size * arguments[0].shape[1])


class _ArrayKernel(_Kernel):
    def _steps(self, arguments: tuple[Any, ...]) -> int:
        return int(arguments[0].size) // _NUMBERS_A_STEP


def _with_typed_buffers(arguments: tuple[Any, ...]) -> list[Any]:
    return [(each.typed or _typed(each))[0] if type(each) is PlainBuffers else each for each in arguments]


def _typed(plain: PlainBuffers) -> tuple[Any]:
    """Moves the buffers that were made before compiling began into a list that compiled code can change."""
    with _retyping:
        if not plain.typed:
            typed = _new_buffers()
            for buffer in plain:
                _append(typed, buffer)
            plain.typed = (typed,)
            plain.clear()
        return plain.typed


def _types(value: Any) -> Any:
    """What a kernel is compiled anew for."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, (flags := value.flags).writeable, flags.c_contiguous
    return tuple(map(_types, value)) if isinstance(value, tuple) else type(value)


def kernel(function: Function) -> Function:
    """A loop that Python calls. Other loops cannot call it."""
    return cast(Function, _Kernel(function))


def query_kernel(function: Function) -> Function:
    """A kernel that takes states first and fills its last argument."""
    return cast(Function, _QueryKernel(function))


def array_kernel(function: Function) -> Function:
    """A kernel on whole arrays. It is fairly quick as it is, so only a long job compiles for its sake."""
    return cast(Function, _ArrayKernel(function))


@kernel
def _new_buffers() -> Buffers:
    return new_buffers()


@kernel
def _append(buffers: Buffers, buffer: Array) -> None:
    buffers.append(buffer)


def _called_by_kernels(kind: str) -> Callable[[Function], Function]:
    def mark(function: Function) -> Function:
        vars(function)["compiled_as"] = kind
        return function

    return mark


# A function that kernels call.
part = _called_by_kernels("part")
# A part that allocates nothing, and so skips reference counts, which would cost more than its work. For that reason
# only another leaf may receive an array from it.
leaf = _called_by_kernels("leaf")
# A leaf that is large or seldom run. It is not copied into its callers, which would take long to compile.
aside = _called_by_kernels("aside")
# A leaf that writes to no array that overlaps another, so its short loops need not test for that.
disjoint = _called_by_kernels("disjoint")
