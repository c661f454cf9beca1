"""The range of the states seen, and how many fell outside the features' box."""

from __future__ import annotations

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Floats
from tdstream.features import Features
from tdstream.jit import kernel, leaf

_WIDEST_TRACKED = 512  # wider states are feature vectors, whose range nobody plots
_EXACT_ROWS = 65_536  # after these, the range is only sampled: it is for axes, and a full look is slow
_STRIDE = 61


class Observed:
    def __init__(self, features: Features) -> None:
        self._box = np.array(features.bounds() or np.empty((2, 0)))
        tracked = features.state_size if features.state_size <= _WIDEST_TRACKED else 0
        self._states = np.array([[np.inf], [-np.inf]]).repeat(tracked, axis=1)

    @property
    def state_range(self) -> tuple[Floats, Floats] | None:
        low, high = self._states.copy()
        return (low, high) if len(low) and (low <= high).all() else None

    def arrays(self) -> Arrays:
        return {"extent": self._states}

    def observe(self, states: Floats, clock: int) -> int:
        """Returns how many of the states are clipped. `clock` counts the rows before them."""
        return _observe_states(self._states, self._box, states, clock)

    def merge(self, other: Observed) -> None:
        np.minimum(self._states[0], other._states[0], out=self._states[0])
        np.maximum(self._states[1], other._states[1], out=self._states[1])


@kernel
def _observe_states(limits: Floats, box: Floats, states: Floats, clock: int) -> int:
    stride, clipped = _STRIDE * (1 + states.shape[1] // 8), 0
    for row in range(min(len(states), _EXACT_ROWS - clock)):
        _widen(limits, states[row])
    for row in range(-clock % stride, len(states), stride):
        _widen(limits, states[row])
    for row in range(len(states) if box.shape[1] else 0):
        outside = False
        for place in range(box.shape[1]):
            outside |= (states[row, place] < box[0, place]) | (states[row, place] > box[1, place])
        clipped += int(outside)
    return clipped


@leaf
def _widen(limits: Floats, values: Floats) -> None:
    low, high = limits[0], limits[1]
    for place in range(len(low)):
        value = values[place]
        low[place], high[place] = value if value < low[place] else low[place], max(high[place], value)
