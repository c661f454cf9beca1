"""Centres and scales features by their running moments, so that one step size suits them whatever their units.

TD then learns weights for ψ = (φ − centre) / scale. Centring needs a feature that is constant, called the anchor,
whose weight absorbs it. The transform changes only when it is well off, and the weights are converted when it does.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.features.base import Rows
from tdstream.jit import aside, disjoint, leaf
from tdstream.jit.primitives import record_type
from tdstream.numerics.vectors import prefetch_beyond

CENTRE, INVERSE_SCALE, MEAN, SQUARES, COUNT = range(5)  # the rows of `moments`
ANCHOR = record_type(feature="<i8", value="<f8")  # a value of 0 means that there is none
_LEAP = 30.0  # what was learned of a feature while it was this much smaller is noise


def new_moments(size: int) -> Floats:
    moments = np.zeros((5, size))
    moments[INVERSE_SCALE] = 1
    return moments


def to_raw(weights: Floats, moments: Floats, anchor: Any) -> Floats:
    """The (S, K) weights for φ that give the same values."""
    raw = weights * moments[INVERSE_SCALE]
    if anchor.value:
        raw[:, anchor.feature] -= raw @ moments[CENTRE] / anchor.value
    return np.asarray(raw)


@disjoint
def standardise(psi: Floats, moments: Floats, rows: Rows, row: int) -> float:
    """Fill `psi` with a row's values, and return ψ·ψ."""
    total, centre, inverse = 0.0, moments[CENTRE], moments[INVERSE_SCALE]
    for place in range(rows.indices.shape[1]):
        psi[place] = rows.values[row, place] * inverse[rows.indices[row, place]]
        total += psi[place] ** 2
    if rows.indices.shape[1] == 0:
        phi = rows.values[row]
        prefetch_beyond(phi)
        for k in range(len(psi)):
            psi[k] = value = (phi[k] - centre[k]) * inverse[k]
            total += value * value
    return total


@aside
def note_moments(moments: Floats, anchor: Any, rows: Rows, row: int) -> bool:
    """Take in one row. Returns whether the transform is now off by enough to change it."""
    is_off = False
    for place in range(rows.values.shape[1]):
        k, value = rows.indices[row, place] if rows.indices.shape[1] else place, rows.values[row, place]
        if value != 0 or not rows.indices.shape[1]:
            moments[COUNT, k] += 1
            gap = value - moments[MEAN, k]
            moments[MEAN, k] += gap / moments[COUNT, k]
            moments[SQUARES, k] += gap * (value - moments[MEAN, k])
            centre, scale = _wanted(moments, anchor, k)
            is_off |= not 0.5 < scale * moments[INVERSE_SCALE, k] < 2 or abs(centre - moments[CENTRE, k]) > scale / 2
    if rows.indices.shape[1]:
        return is_off
    return is_off or moments[COUNT, 0] == 1 or (anchor.value != 0 and moments[SQUARES, anchor.feature] > 0)


@leaf
def _wanted(moments: Floats, anchor: Any, k: int) -> tuple[float, float]:
    mean, variance = moments[MEAN, k], moments[SQUARES, k] / max(1.0, moments[COUNT, k])
    centre = mean if anchor.value != 0 and k != anchor.feature else 0.0
    scale = np.sqrt(variance + (mean - centre) ** 2) or abs(mean)
    return centre, scale if scale > 1e-100 else 1 / moments[INVERSE_SCALE, k]


@aside
def retransform(moments: Floats, anchor: Any, w: Floats, rows: Rows, row: int) -> None:
    """Fit the transform to the moments, for the features of a row, and convert the weights."""
    is_dense = rows.indices.shape[1] == 0
    for place in range(rows.values.shape[1]):
        k = place if is_dense else rows.indices[row, place]
        growth = _wanted(moments, anchor, k)[1] * moments[INVERSE_SCALE, k]
        for signal in range(len(w) if growth > _LEAP and moments[COUNT, k] > 1 else 0):
            w[signal, k] /= growth
    _move_centres(moments, anchor, w, -1.0)
    if is_dense:
        anchor.value = 0.0
        for k in range(moments.shape[1]):
            if moments[SQUARES, k] == 0 and moments[MEAN, k] != 0 and (anchor.value == 0 or moments[MEAN, k] == 1):
                anchor.feature, anchor.value = k, moments[MEAN, k]
    for place in range(rows.values.shape[1]):
        k = place if is_dense else rows.indices[row, place]
        moments[CENTRE, k], scale = _wanted(moments, anchor, k)
        for signal in range(len(w)):
            w[signal, k] *= scale * moments[INVERSE_SCALE, k]
        moments[INVERSE_SCALE, k] = 1 / scale
    _move_centres(moments, anchor, w, 1.0)


@leaf
def _move_centres(moments: Floats, anchor: Any, w: Floats, sign: float) -> None:
    """Add the value at the centre to the anchor's weight, or take it out."""
    for signal in range(len(w) if anchor.value != 0 else 0):
        total = 0.0
        for k in range(moments.shape[1]):
            total += w[signal, k] * moments[INVERSE_SCALE, k] * moments[CENTRE, k]
        w[signal, anchor.feature] += sign * total / (anchor.value * moments[INVERSE_SCALE, anchor.feature])
