"""Checks on the arguments of features and models. Each error starts with the argument's name."""

from __future__ import annotations

from numbers import Integral, Real
from typing import Any

import numpy as np

from tdstream.data.numbers import LARGEST, Floats
from tdstream.errors import CapacityError, SpecError
from tdstream.features.base import MOST_FEATURES

_WIDEST_BOUND = 1e30  # environments write "unbounded" as ±3.4e38


def whole(name: str, value: Any, least: int = 1, most: int = MOST_FEATURES) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or not least <= int(value) <= most:
        raise SpecError(f"{name}: expected a whole number from {least} to {most:,}, got {value!r}")
    return int(value)


def number(name: str, value: Any, low: float = 0.0, high: float = LARGEST) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise SpecError(f"{name}: expected a number from {low:g} to {high:g}, got {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    return number(name, value, 1 / LARGEST)


def numbers(name: str, values: Any, finite: bool = True) -> Floats:
    try:
        array = np.array(values, np.float64, ndmin=1)
    except (TypeError, ValueError):
        raise SpecError(f"{name}: expected numbers in rows of equal length, got {values!r:.80}") from None
    if not array.size or (finite and not (np.abs(array) <= LARGEST).all()):
        raise SpecError(f"{name}: expected finite numbers, got {values!r:.80}")
    return array


def box(low: Any, high: Any) -> tuple[Floats, Floats]:
    lows, highs = numbers("low", low, finite=False), numbers("high", high, finite=False)
    if lows.ndim != 1 or lows.shape != highs.shape:
        raise SpecError(f"low, high: expected one number a dimension in each, got {lows.size} and {highs.size}")
    for dimension, (start, end) in enumerate(zip(lows, highs, strict=True)):
        if not (abs(start) < _WIDEST_BOUND and abs(end) < _WIDEST_BOUND):
            raise SpecError(
                f"low, high: dimension {dimension} is unbounded ({start:g} to {end:g}); "
                "give the range where its states really lie"
            )
        if not end - start >= 1 / LARGEST:
            raise SpecError(f"low, high: in dimension {dimension}, low ({start:g}) must be below high ({end:g})")
    return lows, highs


def feature_count(count: int, cure: str, most: int = MOST_FEATURES) -> int:
    if count > most:
        shown = f"{count:,}" if count < 10**18 else "over 10^18"
        raise CapacityError(f"{shown} features are more than the limit of {most:,}; {cure}")
    return count
