"""Loops that are written as plain Python and compiled by Numba on first use.

Importing a module of kernels does not import Numba. With NUMBA_DISABLE_JIT=1 they run as they are, in a debugger too.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

_INTERPRETED_STEPS = 100_000  # about as long as it takes to import Numba


class _Kernel:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *arguments: Any) -> Any:
        return self._fastest(*arguments)

    @cached_property
    def _fastest(self) -> Callable[..., Any]:
        if not _can_compile():
            return self._interpreted
        from tdstream.jit.compiler import compiled

        return compiled(self._function)

    def _interpreted(self, *arguments: Any) -> Any:
        with np.errstate(all="ignore"):  # compiled arithmetic wraps and overflows in silence
            return self._function(*arguments)


class _QueryKernel(_Kernel):
    _steps_left = _INTERPRETED_STEPS

    def __call__(self, *arguments: Any) -> Any:
        states = arguments[0].view()
        states.setflags(write=False)  # or else writable states would be compiled for a second time
        self._steps_left -= arguments[-1].size * states.shape[1]
        is_small = self._steps_left > 0 and "numba" not in sys.modules
        return (self._interpreted if is_small else self._fastest)(states, *arguments[1:])


class _ArrayKernel(_Kernel):
    def __call__(self, *arguments: Any) -> Any:
        return (self._fastest if "numba" in sys.modules else self._interpreted)(*arguments)


@cache
def _can_compile() -> bool:
    return os.environ.get("NUMBA_DISABLE_JIT", "0") == "0" and find_spec("numba") is not None


def kernel(function: Function) -> Function:
    """A loop that Python calls. Other loops cannot call it."""
    return cast(Function, _Kernel(function))


def query_kernel(function: Function) -> Function:
    """A kernel that takes states first and fills its last argument. It is compiled only once that pays."""
    return cast(Function, _QueryKernel(function))


def array_kernel(function: Function) -> Function:
    """A kernel on whole arrays. It is quick as it is, so it is compiled only in a process that has loaded Numba."""
    return cast(Function, _ArrayKernel(function))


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
