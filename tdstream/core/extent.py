"""The range of the states seen, and how many fell outside the features' box."""

from __future__ import annotations

import copy

import numpy as np

from tdstream.core.kernels.jit import kernel
from tdstream.features import Features
from tdstream.features.base import Floats

_WIDEST_TRACKED = 64  # wider states are feature vectors, whose range nobody plots


class Extent:
    def __init__(self, features: Features) -> None:
        self._box = features.bounds()
        tracked = features.state_size if features.state_size <= _WIDEST_TRACKED else 0
        self.limits = np.array([[np.inf], [-np.inf]]).repeat(tracked, axis=1)

    @property
    def range(self) -> tuple[Floats, Floats] | None:
        low, high = self.limits.copy()
        return (low, high) if len(low) and (low <= high).all() else None

    def observe(self, states: Floats) -> int:
        """Returns how many of the states are clipped."""
        if self.limits.size:
            _widen(states, self.limits)
        return _count_outside(states, *self._box) if self._box else 0

    def copy(self) -> Extent:
        twin = copy.copy(self)
        twin.limits = self.limits.copy()
        return twin

    def merge(self, other: Extent) -> None:
        np.minimum(self.limits[0], other.limits[0], out=self.limits[0])
        np.maximum(self.limits[1], other.limits[1], out=self.limits[1])


@kernel
def _widen(states: Floats, limits: Floats) -> None:
    # Many rows at a time, as one long vector, so that narrow states vectorise too.
    width, numbers = states.shape[1], states.reshape(-1)
    span = width * (256 // width)
    low, high = np.full(span, np.inf), np.full(span, -np.inf)
    for start in range(0, len(numbers), span):
        part = numbers[start : start + span]
        for place in range(len(part)):
            low[place] = part[place] if part[place] < low[place] else low[place]
            high[place] = part[place] if part[place] > high[place] else high[place]
    for place in range(span):
        limits[0, place % width] = min(limits[0, place % width], low[place])
        limits[1, place % width] = max(limits[1, place % width], high[place])


@kernel
def _count_outside(states: Floats, low: Floats, high: Floats) -> int:
    count = 0
    for row in range(len(states)):
        outside = False
        for place in range(len(low)):
            outside |= (states[row, place] < low[place]) | (states[row, place] > high[place])
        count += outside
    return count
