"""Families in which every feature can be non-zero at once."""

from __future__ import annotations

from functools import cached_property
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tdstream.data.numbers import LARGEST, Floats, check_range
from tdstream.errors import SpecError
from tdstream.features.arguments import box, feature_count, numbers, positive, whole
from tdstream.features.base import NO_INDICES, Features, Rows
from tdstream.jit import query_kernel

_MOST_DENSE = 2**22
_FAINTEST_EXPONENT = -230.0  # e^-230 is 1e-100: its products stay clear of the slow subnormal numbers


class Identity(Features):
    """The state is the feature vector, as given."""

    def __init__(self, size: int) -> None:
        self.size = self.state_size = self.count = whole("size", size, most=_MOST_DENSE)

    def rows(self, states: Floats) -> Rows:
        return Rows(NO_INDICES, states)

    def names_over(self, columns: list[str]) -> list[str]:
        return columns


class Polynomial(Features):
    """All monomials of `size` variables up to `degree`: the constant, then degree by degree."""

    def __init__(self, size: int, degree: int) -> None:
        self.size = self.state_size = whole("size", size, most=_MOST_DENSE)
        self.degree = whole("degree", degree, 0, 32)
        self.largest = LARGEST ** (1 / max(1, self.degree))
        self.count = feature_count(comb(self.size + self.degree, self.degree), "lower the degree", _MOST_DENSE)

    @cached_property
    def _recipe(self) -> NDArray[np.uint32]:
        """Each monomial after the constant is an earlier one times one variable."""
        places: dict[tuple[int, ...], int] = {(): 0}
        recipe = []
        for degree in range(1, self.degree + 1):
            for monomial in combinations_with_replacement(range(self.size), degree):
                places[monomial] = len(places)
                recipe.append((places[monomial[:-1]], monomial[-1]))
        return np.array(recipe, np.uint32).reshape(-1, 2)

    def constant(self) -> Floats:
        return np.eye(1, self.count).ravel()

    def names_over(self, columns: list[str]) -> list[str]:
        degrees = range(self.degree + 1)
        return [" × ".join(term) or "constant" for d in degrees for term in combinations_with_replacement(columns, d)]

    def check(self, states: NDArray[Any], column: str) -> None:
        check_range(states, column, -self.largest, self.largest)

    def rows(self, states: Floats) -> Rows:
        values = np.empty((len(states), self.count))
        _monomials(states, self._recipe, values)
        return Rows(NO_INDICES, values)


@query_kernel
def _monomials(states: Floats, recipe: NDArray[np.uint32], values: Floats) -> None:
    for row in range(len(states)):
        values[row, 0] = 1.0
        for step in range(len(recipe)):
            values[row, step + 1] = values[row, recipe[step, 0]] * states[row, recipe[step, 1]]


class RBF(Features):
    """A constant, then exp(−‖s − c‖² / (2 width²)) for each centre. `width` may differ by dimension."""

    wants_ridge, has_units = True, False

    def __init__(self, centers: ArrayLike, width: ArrayLike = 1.0) -> None:
        points = numbers("centers", centers)
        if points.ndim > 2:
            raise SpecError(f"centers: expected one row a centre, got shape {points.shape}")
        self.centers = points.reshape(len(points), -1)
        self.count, self.state_size = len(points) + 1, self.centers.shape[1]
        widths = [positive("width", each) for each in numbers("width", width).ravel()]
        if len(widths) not in (1, self.state_size):
            raise SpecError(f"width: expected one number, or one for each of {self.state_size} dimensions")
        self.width = widths[0] if len(widths) == 1 else widths
        self._sharpness = np.broadcast_to(-0.5 / np.square(widths), self.state_size).copy()
        self._by_dimension = np.ascontiguousarray(self.centers.T)

    def constant(self) -> Floats:
        return np.eye(1, self.count).ravel()

    def rows(self, states: Floats) -> Rows:
        values = np.zeros((len(states), self.count))
        _exponents(states, self._by_dimension, self._sharpness, values)
        return Rows(NO_INDICES, np.exp(values, out=values))


@query_kernel
def _exponents(states: Floats, centers: Floats, sharpness: Floats, values: Floats) -> None:
    for row in range(len(states)):
        for dimension in range(len(centers)):
            state, factor = states[row, dimension], sharpness[dimension]
            for center in range(centers.shape[1]):
                gap = state - centers[dimension, center]
                values[row, center + 1] += factor * gap * gap
        for feature in range(values.shape[1]):
            if values[row, feature] < _FAINTEST_EXPONENT:
                values[row, feature] = -np.inf


class Fourier(Features):
    """cos(π c·x) for every c in {0..order}^d, the last dimension fastest; x is the state scaled to [0, 1]."""

    wants_ridge, has_units = True, False

    def __init__(self, low: ArrayLike, high: ArrayLike, order: int) -> None:
        self.low, self.high = box(low, high)
        self.order = whole("order", order, 0, 4096)
        self.state_size = len(self.low)
        self.count = feature_count((self.order + 1) ** self.state_size, "lower the order", _MOST_DENSE)

    def constant(self) -> Floats:
        return np.eye(1, self.count).ravel()

    def bounds(self) -> tuple[Floats, Floats]:
        return self.low, self.high

    def rows(self, states: Floats) -> Rows:
        angles = (np.clip(states, self.low, self.high) - self.low) * (np.pi / (self.high - self.low))
        values = np.empty((len(states), self.count))
        _cosines(angles, self.order, values)
        return Rows(NO_INDICES, values)


@query_kernel
def _cosines(angles: Floats, order: int, values: Floats) -> None:
    """Rotates earlier features by each dimension's angle, so a state costs d cosines and not K."""
    sines = np.empty(values.shape[1])
    for row in range(len(angles)):
        cosines = values[row]
        cosines[0], sines[0] = 1.0, 0.0
        done = 1
        for dimension in range(angles.shape[1] - 1, -1, -1):
            cos, sin = np.cos(angles[row, dimension]), np.sin(angles[row, dimension])
            for source in range(done * order):
                old_cos, old_sin = cosines[source], sines[source]
                cosines[np.uint64(source + done)] = old_cos * cos - old_sin * sin
                sines[np.uint64(source + done)] = old_sin * cos + old_cos * sin
            done *= order + 1
