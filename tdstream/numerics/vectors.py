"""One row of features, dense or sparse, against whole vectors."""

from __future__ import annotations

from tdstream.data.numbers import Floats
from tdstream.features.base import Rows
from tdstream.jit import disjoint, leaf
from tdstream.jit.primitives import prefetch, unsigned

_AHEAD_BYTES, _LINE_BYTES = 4096, 64


@leaf
def value_at(rows: Rows, row: int, place: int) -> float:
    """The value of a sparse row's feature."""
    return rows.values[row, place] if rows.values.shape[1] else 1.0


@leaf
def prefetch_beyond(phi: Floats) -> None:
    """Fetch as much as this row holds, further on in its array. The processor's own guesses stop at each page."""
    for line in range(0, 8 * len(phi), _LINE_BYTES):
        prefetch(phi, _AHEAD_BYTES + line)


@leaf
def dots(rows: Rows, row: int, first: Floats, second: Floats, third: Floats) -> tuple[float, float, float, float]:
    """φ·first, φ·second, φ·third and φ·φ, in one pass."""
    one = two = three = square = 0.0
    if rows.indices.shape[1]:
        later = unsigned(min(row + 2, len(rows.indices) - 1))
        for place in range(rows.indices.shape[1]):
            # This also keeps the loop from being vectorised, with gathers that are slower than plain loads.
            prefetch(first, first.strides[0] * int(rows.indices[later, place]))
            k, value = rows.indices[row, place], value_at(rows, row, place)
            one, two, three = one + value * first[k], two + value * second[k], three + value * third[k]
            square += value * value
    else:
        for k in range(len(first)):
            value = rows.values[row, k]
            one, two, three = one + value * first[k], two + value * second[k], three + value * third[k]
            square += value * value
    return one, two, three, square


@leaf
def add_features(vector: Floats, factor: float, rows: Rows, row: int) -> None:
    """vector += factor · φ"""
    for place in range(rows.indices.shape[1]):
        vector[rows.indices[row, place]] += factor * value_at(rows, row, place)
    for feature in range(0 if rows.indices.shape[1] else rows.values.shape[1]):
        vector[feature] += factor * rows.values[row, feature]


@disjoint
def add_to_three(
    first: Floats, one: float, second: Floats, two: float, third: Floats, three: float, rows: Rows, row: int
) -> None:
    """Three `add_features` in one pass."""
    for place in range(rows.indices.shape[1]):
        feature, value = rows.indices[row, place], value_at(rows, row, place)
        first[feature] += one * value
        second[feature] += two * value
        third[feature] += three * value
    for feature in range(0 if rows.indices.shape[1] else len(first)):
        value = rows.values[row, feature]
        first[feature] += one * value
        second[feature] += two * value
        third[feature] += three * value


@leaf
def add_squares(vector: Floats, factor: float, rows: Rows, row: int) -> None:
    """vector += factor · φ², feature by feature"""
    for place in range(rows.indices.shape[1]):
        vector[rows.indices[row, place]] += factor * value_at(rows, row, place) ** 2
    for feature in range(0 if rows.indices.shape[1] else rows.values.shape[1]):
        vector[feature] += factor * rows.values[row, feature] ** 2
