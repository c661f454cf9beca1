"""One row of features, dense or sparse, against whole vectors."""

from __future__ import annotations

from tdstream.data.numbers import Floats
from tdstream.estimators.kernels.jit import disjoint, leaf, value_at
from tdstream.estimators.kernels.prefetch import prefetch_beyond
from tdstream.features.base import Rows

_STRETCH = 128


@leaf
def products(rows: Rows, row: int, trace: Floats, weights: Floats) -> tuple[float, float, float]:
    """φ·trace, φ·weights and φ·φ"""
    along = value = square = 0.0
    if rows.indices.shape[1]:
        for active in range(rows.indices.shape[1]):
            feature, number = rows.indices[row, active], value_at(rows, row, active)
            along += number * trace[feature]
            value += number * weights[feature]
            square += number * number
    else:
        phi = rows.values[row]
        for feature in range(len(phi)):
            along += phi[feature] * trace[feature]
            value += phi[feature] * weights[feature]
            square += phi[feature] * phi[feature]
    return along, value, square


@leaf
def add_features(rows: Rows, row: int, factor: float, vector: Floats) -> None:
    if rows.indices.shape[1]:
        for active in range(rows.indices.shape[1]):
            vector[rows.indices[row, active]] += factor * value_at(rows, row, active)
    else:
        phi = rows.values[row]
        for feature in range(len(phi)):
            vector[feature] += factor * phi[feature]


@leaf
def add_and_look_ahead(
    phi: Floats, into_trace: float, trace: Floats, into_weights: float, weights: Floats, following: Floats
) -> tuple[float, float, float]:
    """Two `add_features` of a dense φ, then the `products` of φ', in one pass that overlaps with fetching more."""
    along = value = square = 0.0
    for start in range(0, len(phi), _STRETCH):
        end = min(start + _STRETCH, len(phi))
        ahead = following[start:end]
        prefetch_beyond(ahead)
        sums = _fused(phi[start:end], into_trace, trace[start:end], into_weights, weights[start:end], ahead)
        along, value, square = along + sums[0], value + sums[1], square + sums[2]
    return along, value, square


@disjoint
def _fused(
    phi: Floats, into_trace: float, trace: Floats, into_weights: float, weights: Floats, following: Floats
) -> tuple[float, float, float]:
    along = value = square = 0.0
    for feature in range(len(phi)):
        z, w = trace[feature] + into_trace * phi[feature], weights[feature] + into_weights * phi[feature]
        trace[feature], weights[feature] = z, w
        along += following[feature] * z
        value += following[feature] * w
        square += following[feature] * following[feature]
    return along, value, square
