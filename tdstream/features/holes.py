"""Where a design's sample had no states, though each column was in range: `estimators/design/holes.py` finds them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.inputs import Inputs

BINS = 24  # and one more, for a missing number or for all the rarer labels
SIDE = BINS + 1


class Holes:
    """A column is an axis of bins: first come the `numbers`, and then the `labels`, both by their place in `inputs`.

    A number's axis is cut evenly from `low` to `high`. Each of `grids` has two `axes`,
    and its `cells` that are holes, as bits in hexadecimal. A gap in one column has that axis twice.
    """

    def __init__(
        self,
        inputs: Inputs,
        numbers: list[int],
        labels: list[int],
        low: list[float],
        high: list[float],
        grids: list[dict[str, Any]],
    ) -> None:
        self._inputs, self._numbers, self._low = inputs, np.array(numbers, int), np.array(low)
        self._scale, self._places = BINS / (np.array(high) - self._low), inputs.owners[self._numbers]
        self._labels = labels
        self._first, self._second = np.array([grid["axes"] for grid in grids], int).reshape(-1, 2).T
        bits = np.unpackbits(np.frombuffer(bytes.fromhex("".join(grid["cells"] for grid in grids)), np.uint8))
        self._cells, self._starts = bits.astype(bool), np.arange(len(grids)) * (len(bits) // max(1, len(grids)))

    def bins(self, states: Floats) -> Array:
        """(n, axes)"""
        states = self._inputs.with_gaps(states)
        x = self._inputs.numbers(states).take(self._numbers, axis=1)
        x -= self._low
        x *= self._scale
        bins = x.clip(0, BINS - 1, out=x).astype(np.int16)
        bins[np.isnan(states.take(self._places, axis=1))] = BINS
        labels = [np.minimum(self._inputs.ranks(states, column), BINS) % SIDE for column in self._labels]
        return np.column_stack([bins, *labels]) if labels else bins

    def hold(self, states: Floats) -> Array:
        """(n,) which states lie in one."""
        bins = self.bins(states)
        cells = bins.take(self._first, axis=1) * SIDE + bins.take(self._second, axis=1) + self._starts
        return np.asarray(self._cells.take(cells).any(axis=1))
