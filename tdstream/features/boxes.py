"""Parts of the space of inputs, each bounded by thresholds on a few of them."""

from __future__ import annotations

from collections.abc import Sequence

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


def without(box: Sequence[Side], place: int) -> Box:
    return (*box[:place], *box[place + 1 :])
