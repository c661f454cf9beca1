"""Families in which a state touches only a few features, kept as indices."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tdstream.data.numbers import Floats, places_of
from tdstream.errors import SpecError
from tdstream.features.arguments import box, feature_count, numbers, whole
from tdstream.features.base import NO_VALUES, Features, Rows
from tdstream.jit import query_kernel

_HASH_PRIME = 2**31 - 1


class Tabular(Features):
    """One feature for each of the states 0 .. states-1, or for each of their `codes`."""

    state_size = active = 1
    has_units = False

    def __init__(self, states: int, codes: Sequence[int] | None = None) -> None:
        self.states = self.count = whole("states", states)
        self.codes = None if codes is None else tuple(whole("codes", code, -(2**53), 2**53) for code in codes)
        if self.codes is not None and not len(self.codes) == len(set(self.codes)) == self.states:
            raise SpecError(f"codes: expected {self.states} different whole numbers")
        self._codes = np.array(self.codes or ())

    def constant(self) -> Floats:
        return np.ones(self.count)

    def rows(self, states: Floats) -> Rows:
        return Rows((places_of(states, self._codes) if self.codes else states).astype(np.int32), NO_VALUES)


class Interpolated(Features):
    """Linear interpolation between knots on a line, one feature a knot, in the order given."""

    state_size, active = 1, 2
    has_units = False

    def __init__(self, knots: ArrayLike) -> None:
        self.knots = numbers("knots", knots)
        self.count = len(self.knots)
        if self.knots.ndim != 1 or self.count < 2 or len(np.unique(self.knots)) < self.count:
            raise SpecError("knots: expected two or more different numbers")
        self._order = np.argsort(self.knots).astype(np.int32)
        self._sorted = self.knots[self._order]

    def constant(self) -> Floats:
        return np.ones(self.count)

    def bounds(self) -> tuple[Floats, Floats]:
        return self._sorted[:1], self._sorted[-1:]

    def rows(self, states: Floats) -> Rows:
        rows = Rows(np.empty((len(states), 2), np.int32), np.empty((len(states), 2)))
        _between_knots(states, self._sorted, self._order, *rows)
        return rows


@query_kernel
def _between_knots(
    states: Floats, knots: Floats, order: NDArray[np.int32], indices: NDArray[np.int32], values: Floats
) -> None:
    for row in range(len(states)):
        state = min(max(states[row, 0], knots[0]), knots[-1])
        left, span = 0, len(knots) - 1
        while span > 1:
            half = span // 2
            left += half * int(knots[left + half] <= state)
            span -= half
        share = (state - knots[left]) / (knots[left + 1] - knots[left])
        indices[row, 0], indices[row, 1] = order[left], order[left + 1]
        values[row, 0], values[row, 1] = 1.0 - share, share


class Tiles(Features):
    """`tilings` offset grids over a box, each with `tiles` tiles a dimension (one number, or one a dimension).

    There are tilings × Π tiles features, or `size` if it is given and smaller: each tiling then hashes into its own
    share of them. Tiling t is shifted by t × (1, 3, 5, ...) / tilings of a tile, and the tiles are just wide enough
    for every shifted grid to cover the box.
    """

    wants_ridge, has_units = True, False

    def __init__(
        self, low: ArrayLike, high: ArrayLike, tilings: int, tiles: ArrayLike, size: int | None = None
    ) -> None:
        self.low, self.high = box(low, high)
        self.state_size = len(self.low)
        self.tilings = self.active = whole("tilings", tilings, most=1024)
        self.tiles = [whole("tiles", count, most=2**20) for count in np.array(tiles, object, ndmin=1).ravel()]
        if len(self.tiles) == 1:
            self.tiles *= self.state_size
        if len(self.tiles) != self.state_size:
            raise SpecError(f"tiles: expected one number, or one for each of {self.state_size} dimensions")
        self.size = None if size is None else whole("size", size, self.tilings)
        cells = prod(self.tiles)
        self._hashed = self.size is not None and self.size < cells * self.tilings
        self.count = self.size if self.size and self._hashed else cells * self.tilings
        feature_count(self.count, "use fewer tiles, or give `size` to hash them")
        # A tile is `tilings` fine steps wide, so a grid's cell follows from a state's step in whole numbers.
        self._steps = np.array([(count - 1) * self.tilings + 1 for count in self.tiles], np.float64)
        self._scale = self._steps / (self.high - self.low)
        self._shifts = np.outer(_displacements(self.state_size, self.tilings), range(self.tilings)) % self.tilings
        self._strides = np.array([self._stride(dimension) for dimension in range(self.state_size)], np.int64)

    def _stride(self, dimension: int) -> int:
        return pow(950_706_376, dimension + 1, _HASH_PRIME) if self._hashed else prod(self.tiles[dimension + 1 :])

    def constant(self) -> Floats:
        return np.full(self.count, 1 / self.tilings)

    def bounds(self) -> tuple[Floats, Floats]:
        return self.low, self.high

    def rows(self, states: Floats) -> Rows:
        indices = np.empty((len(states), self.tilings), np.int32)
        grids = self.low, self._scale, self._steps, self._shifts, self._strides
        _tile_indices(states, *grids, self.count // self.tilings, self._hashed, indices)
        return Rows(indices, NO_VALUES)


def _displacements(dimensions: int, tilings: int) -> list[int]:
    """Odd numbers that share no factor with `tilings`, so that every dimension gets every shift."""
    usable = [step for step in range(1, 2 * tilings, 2) if gcd(step, tilings) == 1]
    return [usable[dimension % len(usable)] for dimension in range(dimensions)]


@query_kernel
def _tile_indices(
    states: Floats,
    low: Floats,
    scale: Floats,
    steps: Floats,
    shifts: NDArray[np.int64],
    strides: NDArray[np.int64],
    share: int,
    hashed: bool,
    indices: NDArray[np.int32],
) -> None:
    tilings = indices.shape[1]
    cells, per_step = np.empty(tilings, np.int64), 1 / tilings
    for row in range(len(states)):
        common = 0
        for tiling in range(tilings):
            cells[tiling] = 0
        for dimension in range(states.shape[1]):
            step = int(min(max((states[row, dimension] - low[dimension]) * scale[dimension], 0), steps[dimension] - 1))
            tile, stride = int((step + 0.5) * per_step), strides[dimension]
            common += tile * stride
            room = (tile + 1) * tilings - step
            for tiling in range(tilings):
                cells[tiling] += stride if shifts[dimension, tiling] >= room else 0
        for tiling in range(tilings):
            cell = common + cells[tiling]
            if hashed:
                # Squaring breaks up the lattice that a linear hash would leave. Nothing here passes 63 bits.
                mixed = (cell + tiling * 1_103_515_245) & 0x7FFFFFFF
                mixed = ((mixed * (mixed ^ 0x5BD1E995)) >> 16) & 0x7FFFFFFF
                cell = (mixed * share) >> 31
            indices[row, tiling] = tiling * share + cell
