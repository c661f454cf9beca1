"""Feature loops that are written once and compiled only when that pays."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tdstream.data.numbers import read_only

_INTERPRETED_STEPS = 100_000  # about as long as it takes to import Numba


class Loop:
    """A function that fills its last argument.

    A process that only answers a few queries runs it as plain Python, and so never imports Numba.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        self._steps_left = _INTERPRETED_STEPS

    @cached_property
    def _compiled(self) -> Callable[..., None]:
        import numba

        compiled: Callable[..., None] = numba.njit(cache=True, nogil=True, error_model="numpy")(self._function)
        return compiled

    def __call__(self, states: Any, *arguments: Any) -> None:
        self._steps_left -= arguments[-1].size * states.shape[1]
        if self._steps_left > 0 and "numba" not in sys.modules:
            self._function(states, *arguments)
        else:
            self._compiled(read_only(states), *arguments)
