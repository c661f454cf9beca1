"""Parts of the space of inputs, each bounded by thresholds on a few of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats

Side = tuple[int, float, bool]  # an input, a threshold, and whether the box lies above that
Box = tuple[Side, ...]


def inside(x: Floats, box: Sequence[Side]) -> Array:
    """(n,) which rows of inputs lie in it."""
    is_inside = np.ones(len(x), bool)
    for each, at, above in box:
        is_inside &= x[:, each] > at if above else x[:, each] <= at
    return is_inside


def degree(x: Floats, box: Sequence[Any]) -> Floats:
    """(n,) as `inside`; but a side with a fourth number fades to 0 over that distance beyond it."""
    degrees = 1.0 * inside(x, [side for side in box if len(side) == 3])
    for each, at, above, width in (side for side in box if len(side) > 3):
        degrees *= (1 + (x[:, each] - at) / (width if above else -width)).clip(0, 1)
    return degrees


def widened(box: Sequence[Side], by: float) -> Box:
    return tuple((each, at - by if above else at + by, above) for each, at, above in box)


def without(box: Sequence[Side], place: int) -> Box:
    return (*box[:place], *box[place + 1 :])
