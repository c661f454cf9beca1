"""Loops over states: their range, and how many lie outside a box."""

from __future__ import annotations

from tdstream.data.numbers import Floats
from tdstream.estimators.kernels.jit import kernel


@kernel
def widen(states: Floats, first: int, stride: int, limits: Floats) -> None:
    """Stretch `limits` (lows, highs) over every `stride`-th state."""
    for place in range(states.shape[1]):
        low, high = limits[0, place], limits[1, place]
        for row in range(first, len(states), stride):
            value = states[row, place]
            low, high = value if value < low else low, value if value > high else high
        limits[0, place], limits[1, place] = low, high


@kernel
def count_outside(states: Floats, low: Floats, high: Floats) -> int:
    count = 0
    for row in range(len(states)):
        outside = False
        for place in range(len(low)):
            outside |= (states[row, place] < low[place]) | (states[row, place] > high[place])
        count += outside
    return count
