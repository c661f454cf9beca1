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
from tdstream.jit import aside, disjoint, leaf
from tdstream.jit.primitives import add_multiple, aligned_zeros, record_type, unsigned
from tdstream.numerics.vectors import add_features, add_to_three, dots

FAINTEST = 1e-150  # whole traces are zeroed here, long before they become subnormal numbers, which are slow
_FADED = 2.0**-45  # a listed feature is dropped once its latest visit has decayed to this
_LEAST_SCALE, _GREATEST_SCALE = 1e-4, 1e4  # beyond these, rounding would show in the weights
_HEAD = record_type(scale="f8", length="i8", known="i8", along="f8", square="f8")
_SIGNAL = record_type(deferred="f8", product="f8", value="f8")


class Trace(NamedTuple):
    """A whole trace works on all K features. A listed one keeps a list of those that it holds.

    If `vectors` has rows after z, they receive the weights' updates in place of the weights.
    """

    vectors: Floats  # (V, K)
    features: Array  # the list, with one place to spare; empty for a whole trace
    fades: Floats  # (K,) × scale is how far a feature's latest visit has decayed; 0 if it is not listed
    signals: Array  # one for each row of the weights, of which there is an even number
    head: Array

    @staticmethod
    def of(size: int, whole: bool) -> Trace:
        """For a trace that updates no weights."""
        return Trace._on(aligned_zeros(1, size), np.zeros(0 if whole else size), 0)

    @staticmethod
    def with_weights(w: Floats, whole: bool, holds_updates: bool) -> tuple[Trace, Floats]:
        """A trace, and the copy of the weights to use with it."""
        signals, size = w.shape
        vectors = 1 + signals * holds_updates
        if whole:
            block = aligned_zeros(vectors + signals, size)
            block[vectors:] = w
            return Trace._on(block[:vectors], np.zeros(0), signals), block[vectors:]
        # A listed trace jumps about, so each feature's numbers lie side by side, in one cache line.
        block = aligned_zeros(size, vectors + signals + 1).T
        block[vectors:-1] = w
        return Trace._on(block[:vectors], block[-1], signals), block[vectors:-1]

    @staticmethod
    def _on(vectors: Floats, fades: Floats, signals: int) -> Trace:
        head = np.array([(1.0, 0, -1, 0.0, 0.0)], _HEAD)
        return Trace(
            vectors, np.zeros(len(fades) and len(fades) + 1, np.uint32), fades, np.zeros(signals, _SIGNAL), head
        )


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
        z.features[unsigned(length)] = feature
        length += int(z.fades[feature] == 0)
        z.fades[feature] = unit
    head.length, head.known, growth = length, -1, gain * unit
    if len(z.signals) == 0:
        add_features(z.vectors[0], growth, rows, row)
    for pair in range(len(z.signals) // 2):  # earlier updates must not grow with the trace
        first, second = unsigned(2 * pair), unsigned(2 * pair + 1)
        one, two = -z.signals[first].deferred * growth, -z.signals[second].deferred * growth
        add_to_three(z.vectors[0], 0.0 if pair else growth, target[first], one, target[second], two, rows, row)


@leaf
def step_along(z: Trace, signal: int, amount: float) -> None:
    """w[signal] += amount · z"""
    z.signals[signal].deferred += amount * z.head[0].scale


@leaf
def add_to_weights(z: Trace, w: Floats, signal: int, factor: float, rows: Rows, row: int) -> None:
    """w[signal] += factor · φ"""
    add_features(w[signal], factor, rows, row)
    z.head[0].known = -1


@leaf
def predict(z: Trace, w: Floats, rows: Rows, row: int, name: int) -> tuple[float, float]:
    """Set each signal's `value` to w·φ, and return φ·z and φ·φ.

    Unless `name` is -1, the products with the stored vectors are kept under it for as long as they hold.
    """
    head = z.head[0]
    for pair in range(len(w) // 2):
        first, second = unsigned(2 * pair), unsigned(2 * pair + 1)
        one, two = z.signals[first], z.signals[second]
        if not name == head.known >= 0:
            head.along, one.product, two.product, head.square = dots(rows, row, z.vectors[0], w[first], w[second])
        share = head.along if len(z.vectors) == 1 else 0.0
        one.value, two.value = one.product + one.deferred * share, two.product + two.deferred * share
    head.known = name
    return head.along * head.scale, head.square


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
    if len(z.features) == 0:
        add_multiple(vector, factor, values)
    for feature in z.features[: z.head[0].length]:
        vector[feature] += factor * values[feature]


@aside
def normalise(z: Trace, w: Floats) -> None:
    """Apply the deferred updates, multiply the scale in, and drop the features that have faded."""
    head, values, target = z.head[0], z.vectors[0], z.vectors[1:] if len(z.vectors) > 1 else w
    for pair in range(len(z.signals) // 2):
        one, two = z.signals[2 * pair], z.signals[2 * pair + 1]
        _add_to_two(
            target[2 * pair],
            one.deferred,
            target[2 * pair + 1],
            two.deferred,
            values,
            z.features[: head.length],
            len(z.features) == 0,
        )
        one.deferred = two.deferred = 0.0
    scale, kept = head.scale, 0
    for feature in range(0 if len(z.features) else len(values)):
        value = scale * values[feature]
        values[feature] = value if abs(value) > FAINTEST else 0.0
    for feature in z.features[: head.length]:
        fade = scale * z.fades[feature]
        stays = (fade > _FADED) | (len(z.vectors) > 1)
        values[feature] *= scale if fade > _FADED else 0.0
        z.features[unsigned(kept)], z.fades[feature] = feature, min(max(fade, _FADED), 1 / FAINTEST) if stays else 0.0
        kept += int(stays)
    head.scale, head.length, head.known = 1.0, kept, -1


@disjoint
def _add_to_two(
    first: Floats, one: float, second: Floats, two: float, values: Floats, listed: Array, whole: bool
) -> None:
    for k in range(len(values) if whole else 0):
        first[k], second[k] = first[k] + one * values[k], second[k] + two * values[k]
    for k in listed:
        first[k], second[k] = first[k] + one * values[k], second[k] + two * values[k]


@aside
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


@leaf
def stored_size(z: Trace) -> int:
    return int(z.head[0].length * (len(z.vectors) + 2) if len(z.features) else z.vectors.size)


@leaf
def unload(z: Trace, stored: Floats) -> None:
    """Empty a normalised trace: a whole one's vectors, or (feature, each vector's value, fade) for each in the list."""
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
    _clear(z)
