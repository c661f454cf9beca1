"""The eligibility trace z of the lane that is being learned.

Two things are put off, so that a row touches only its own features. The trace is `scale` × the stored vector, so
decaying it changes one number. The true weights are the stored ones plus `deferred` × the stored vector, so that
w += α δ z changes one number too. `normalise` carries both out.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.base import Rows
from tdstream.jit import leaf, part
from tdstream.jit.primitives import aligned_zeros, record_type, unsigned
from tdstream.numerics.vectors import add_features, add_to_three, dots

FAINTEST = 1e-150  # whole traces are zeroed here, long before they become subnormal numbers, which are slow
_FADED = 2.0**-45  # a listed feature is dropped once its latest visit has decayed to this
_LEAST_SCALE, _GREATEST_SCALE = 1e-4, 1e4  # beyond these, rounding would show in the weights
_HEAD = record_type(scale="f8", length="i8")


class Trace(NamedTuple):
    """A whole trace works on all K features. A listed one keeps a list of those that it holds.

    If `vectors` has rows after z, they receive the weights' updates in place of the weights.
    """

    vectors: Floats  # (V, K)
    features: Array  # (K,) the list; empty for a whole trace
    fades: Floats  # (K,) × scale is how far a feature's latest visit has decayed; 0 if it is not listed
    deferred: Floats  # one for each row of the weights, of which there is an even number
    head: Array

    @staticmethod
    def of(size: int, whole: bool, signals: int = 0, holds_updates: bool = False) -> Trace:
        listed, head = 0 if whole else size, np.array([(1.0, 0)], _HEAD)
        vectors = aligned_zeros(1 + signals * holds_updates, size)
        return Trace(vectors, np.zeros(listed, np.uint32), np.zeros(listed), np.zeros(signals), head)


@leaf
def decay(z: Trace, w: Floats, factor: float) -> None:
    """z *= factor"""
    z.head[0].scale *= factor
    if not _LEAST_SCALE < z.head[0].scale < _GREATEST_SCALE:
        normalise(z, w)


@leaf
def add_visit(z: Trace, w: Floats, gain: float, rows: Rows, row: int) -> None:
    """z += gain · φ"""
    head, target = z.head[0], z.vectors[1:] if len(z.vectors) > 1 else w
    unit, length = 1 / head.scale, head.length
    for place in range(rows.indices.shape[1] if len(z.features) else 0):
        feature = rows.indices[row, place]
        if z.fades[feature] == 0:
            z.features[length] = feature
            length += 1
        z.fades[feature] = unit
    head.length, growth = length, gain * unit
    if len(z.deferred) == 0:
        add_features(z.vectors[0], growth, rows, row)
    for signal in range(0, len(z.deferred), 2):  # earlier updates must not grow with the trace
        one, two = -z.deferred[signal] * growth, -z.deferred[signal + 1] * growth
        add_to_three(z.vectors[0], 0.0 if signal else growth, target[signal], one, target[signal + 1], two, rows, row)


@leaf
def step_along(z: Trace, signal: int, amount: float) -> None:
    """w[signal] += amount · z"""
    z.deferred[signal] += amount * z.head[0].scale


@leaf
def predict(values: Floats, z: Trace, w: Floats, rows: Rows, row: int) -> float:
    """values = w φ. Returns φ·z."""
    along = 0.0
    for signal in range(0, len(w), 2):
        along, one, two = dots(rows, row, z.vectors[0], w[signal], w[signal + 1])
        share = along if len(z.vectors) == 1 else 0.0
        values[signal], values[signal + 1] = one + z.deferred[signal] * share, two + z.deferred[signal + 1] * share
    return float(along * z.head[0].scale)


@leaf
def add_trace(vector: Floats, factor: float, z: Trace) -> None:
    """vector += factor · z"""
    _add_stored(vector, factor * z.head[0].scale, z, z.vectors[0])


@leaf
def dot_trace(vector: Floats, z: Trace) -> float:
    """vector·z"""
    total, values = 0.0, z.vectors[0]
    for feature in range(0 if len(z.features) else len(values)):
        total += vector[feature] * values[feature]
    for feature in z.features[: z.head[0].length]:
        total += vector[feature] * values[feature]
    return float(total * z.head[0].scale)


@leaf
def _add_stored(vector: Floats, factor: float, z: Trace, values: Floats) -> None:
    if factor == 0:
        return
    for feature in range(0 if len(z.features) else len(values)):
        vector[feature] += factor * values[feature]
    for feature in z.features[: z.head[0].length]:
        vector[feature] += factor * values[feature]


@leaf
def normalise(z: Trace, w: Floats) -> None:
    """Apply the deferred updates, multiply the scale in, and drop the features that have faded."""
    head, values, target = z.head[0], z.vectors[0], z.vectors[1:] if len(z.vectors) > 1 else w
    for signal in range(len(z.deferred)):
        _add_stored(target[signal], z.deferred[signal], z, values)
        z.deferred[signal] = 0.0
    scale, kept = head.scale, 0
    for feature in range(0 if len(z.features) else len(values)):
        value = scale * values[feature]
        values[feature] = value if abs(value) > FAINTEST else 0.0
    for feature in z.features[: head.length]:
        fade = scale * z.fades[feature]
        stays = fade > _FADED or len(z.vectors) > 1
        values[feature] *= scale if fade > _FADED else 0.0
        z.features[kept], z.fades[feature] = feature, min(max(fade, _FADED), 1 / FAINTEST) if stays else 0.0
        kept += int(stays)
    head.scale, head.length = 1.0, kept


@leaf
def release_updates(z: Trace, w: Floats) -> None:
    """Add the updates that the trace holds to the weights, and empty it."""
    normalise(z, w)
    for signal in range(len(z.vectors) - 1):
        _add_stored(w[signal], 1.0, z, z.vectors[1 + signal])
    _clear(z)


@leaf
def _clear(z: Trace) -> None:
    for vector in range(len(z.vectors)):
        for feature in range(0 if len(z.features) else z.vectors.shape[1]):
            z.vectors[vector, feature] = 0.0
        for feature in z.features[: z.head[0].length]:
            z.vectors[vector, feature], z.fades[feature] = 0.0, 0.0
    z.head[0].length = 0


@leaf
def load(z: Trace, stored: Floats) -> None:
    """Fill an empty trace from what `unload` gave."""
    vectors, size = z.vectors.shape
    if len(z.features) == 0:
        for vector in range(vectors if len(stored) else 0):
            values = stored[vector * size :]
            for feature in range(size):
                z.vectors[vector, feature] = values[feature]
        return
    z.head[0].length = len(stored) // (vectors + 2)
    for place in range(z.head[0].length):
        entry = stored[place * (vectors + 2) :]
        feature = z.features[place] = unsigned(entry[0])
        z.fades[feature] = entry[vectors + 1]
        for vector in range(vectors):
            z.vectors[vector, feature] = entry[vector + 1]


@part
def unload(z: Trace, w: Floats, stored: Floats) -> Floats:
    """Empty the trace into one vector, which is `stored` if that has the right size.

    That holds a whole trace's vectors, or (feature, each vector's value, fade) for each listed feature.
    """
    normalise(z, w)
    size = z.head[0].length * (len(z.vectors) + 2) if len(z.features) else z.vectors.size
    stored = stored if len(stored) == size else np.empty(size)
    _store(z, stored)
    _clear(z)
    return stored


@leaf
def _store(z: Trace, stored: Floats) -> None:
    vectors, size = z.vectors.shape
    for vector in range(0 if len(z.features) else vectors):
        values = stored[vector * size :]
        for feature in range(size):
            values[feature] = z.vectors[vector, feature]
    for place in range(z.head[0].length):
        entry, feature = stored[place * (vectors + 2) :], z.features[place]
        entry[0], entry[vectors + 1] = feature, z.fades[feature]
        for vector in range(vectors):
            entry[vector + 1] = z.vectors[vector, feature]
