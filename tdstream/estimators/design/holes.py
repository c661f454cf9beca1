"""Finds the holes in a sample: wide gaps in a number, and what two columns never are together.

A cell of their grid is a hole if a box around it is empty, though many visits would fall there were the columns
independent. A state in it is far from every row, however many other columns there are, and a thin tail makes none.
"""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds
from tdstream.features.holes import BINS, SIDE, Holes
from tdstream.features.inputs import Inputs

_EXPECTED = 20  # visits
_RADII = np.array([2, 3, 5, 8, 12])  # of the boxes, in bins
_MOST_AXES, _MOST_GRIDS, _FIRST_ROWS = 48, 32, 4096
_TAIL = 0.002


def holes_in(folds: Folds, inputs: Inputs, shares: Floats) -> dict[str, Any] | None:
    """The arguments of `Holes`, if there are any. With too many, those in columns with large `shares` come first."""
    step = 1 + len(folds.states) // _FIRST_ROWS
    some = inputs.with_gaps(folds.states[: folds.rows : step])
    by_place = {
        int(inputs.owners[each]): each for each in range(inputs.numeric) if each not in inputs.phases
    }  # logs win
    low, high = np.quantile(inputs.numbers(some), [_TAIL, 1 - _TAIL], axis=0)
    places = sorted((place for place, each in by_place.items() if low[each] < high[each]), key=lambda at: -shares[at])
    numbers = [by_place[place] for place in places[:_MOST_AXES]]

    def with_axes(axes: list[int]) -> dict[str, Any]:
        own = [numbers[axis] for axis in axes if axis < len(numbers)]
        labels = [axis - len(numbers) for axis in axes[len(own) :]]
        return {"numbers": own, "labels": labels, "low": low[own].tolist(), "high": high[own].tolist()}

    places = places[:_MOST_AXES] + [column["place"] for column in inputs.labels]
    binner = Holes(inputs, **with_axes(list(range(len(places)))), grids=[])
    parts = np.array_split(folds.states, step)
    bins = np.hstack([binner.bins(part).T.astype(np.uint8, "C") for part in parts])
    # Rows that stay in a bin are one visit to it.
    visits = [int(np.sum(~folds.goes_on | (each[: folds.rows] != each[folds.following]))) for each in bins]
    bins = bins[:, : folds.rows]
    boxes = [_boxes(is_ordered=axis < len(numbers)) for axis in range(len(bins))]
    importance, first = shares[places] + 1 / len(shares), np.ascontiguousarray(bins[:, ::step])

    found: list[tuple[float, tuple[int, int], Array]] = []
    for axis in range(len(numbers)):
        if not _counts_up(some[:, places[axis]]) and (gaps := _gaps(bins[axis], boxes[axis][0], visits[axis])).any():
            found.append((importance[axis] * gaps.mean(), (axis, axis), np.diag(gaps)))
    for one, other in combinations(np.argsort(-importance, kind="stable")[:_MOST_AXES].tolist(), 2):
        rest = boxes[one], boxes[other], min(visits[one], visits[other])
        if _empty(first[one], first[other], *rest)[1]:  # most pairs have none even among a few rows
            cells, share = _empty(bins[one], bins[other], *rest)
            found += [((importance[one] + importance[other]) * share, (one, other), cells)] * (share > 0)
    found = sorted(found, key=lambda each: -each[0])[:_MOST_GRIDS]
    used = sorted({axis for _, pair, _ in found for axis in pair})
    grids = [
        {"axes": [*map(used.index, pair)], "cells": np.packbits(cells).tobytes().hex()} for _, pair, cells in found
    ]
    return with_axes(used) | {"grids": grids} if grids else None


def _boxes(is_ordered: bool) -> Floats:
    """(radii, bins, bins): which bins lie within each radius of each."""
    positions = np.r_[:BINS, 2 * BINS] if is_ordered else np.arange(SIDE) * BINS
    return np.asarray(abs(positions[:, None] - positions) <= _RADII[:, None, None], float)


def _counts_up(column: Floats) -> bool:
    """Nothing is missing between one whole number and the next."""
    return bool((np.diff(np.unique(column[~np.isnan(column)])) == 1).all())


def _gaps(bins: Array, box: Floats, visits: int) -> Array:
    shares = np.bincount(bins, minlength=SIDE) / len(bins)
    below = shares.cumsum()
    return np.asarray((box @ shares == 0) & (np.minimum(below, below[BINS - 1] - below) * visits > _EXPECTED))


def _empty(one: Array, other: Array, boxes: Floats, other_boxes: Floats, visits: int) -> tuple[Array, float]:
    """The cells that are holes, and the share of the rows that independent columns would put in them."""
    shares = np.bincount(one.astype(np.intp) * SIDE + other, minlength=SIDE**2).reshape(SIDE, SIDE) / len(one)
    down, across = shares.sum(axis=1), shares.sum(axis=0)
    expected = (boxes @ down)[:, :, None] * (other_boxes @ across)[:, None] * visits
    cells = ((boxes @ shares @ other_boxes == 0) & (expected > _EXPECTED)).any(axis=0)
    return cells, float(down @ cells @ across)
