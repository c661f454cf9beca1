"""The range of the states seen, and how many fell outside the features' box."""

from __future__ import annotations

import copy

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.estimators.kernels.extent import count_outside, widen
from tdstream.features import Features

_WIDEST_TRACKED = 512  # wider states are feature vectors, whose range nobody plots
_EXACT_ROWS = 65_536  # after these, the range is only sampled: it is for axes, and a full look is slow
_STRIDE = 61


class Extent:
    def __init__(self, features: Features) -> None:
        self._box = features.bounds()
        tracked = features.state_size if features.state_size <= _WIDEST_TRACKED else 0
        self.limits = np.array([[np.inf], [-np.inf]]).repeat(tracked, axis=1)

    @property
    def range(self) -> tuple[Floats, Floats] | None:
        low, high = self.limits.copy()
        return (low, high) if len(low) and (low <= high).all() else None

    def observe(self, states: Floats, clock: int) -> int:
        """Returns how many of the states are clipped. `clock` counts the rows before them."""
        if self.limits.size:
            if clock < _EXACT_ROWS:
                widen(states[: _EXACT_ROWS - clock], 0, 1, self.limits)
            stride = _STRIDE * (1 + states.shape[1] // 8)
            widen(states, -clock % stride, stride, self.limits)
        return count_outside(states, *self._box) if self._box else 0

    def copy(self) -> Extent:
        twin = copy.copy(self)
        twin.limits = self.limits.copy()
        return twin

    def merge(self, other: Extent) -> None:
        np.minimum(self.limits[0], other.limits[0], out=self.limits[0])
        np.maximum(self.limits[1], other.limits[1], out=self.limits[1])
