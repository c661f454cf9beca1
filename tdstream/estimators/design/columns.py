"""Looks at each column of the sample, and decides how it becomes inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.labels import label_text
from tdstream.data.numbers import LARGEST, Floats
from tdstream.features.inputs import Inputs

_LOOKED_AT = 16_384
_MOST_FLAGS, _FLAGS_OF_MANY, _ALL_FLAGS = 48, 16, 256
_SKEWED, _LONGEST_TAIL = 1.5, 50
_NEVER_SEEN = [0, 0, 0, 0, 0, 1, LARGEST, -LARGEST]  # any number lies far from what was seen
_FAR = 3  # times the range of the others
_STRAYS, _ROWS_A_STRAY, _TAIL_ROWS = 7, 500, 64
_KEYS = "place", "low", "high", "fill", "soft", "mean", "scale", "least", "most"


def inputs_of(states: Floats, label_places: list[int], left_out: list[int], actions: int) -> Inputs:
    places = [place for place in range(states.shape[1]) if place not in left_out]
    numbers: list[tuple[float, ...]] = []
    gaps, placeholders = [], []
    for place in (place for place in places if place not in label_places):
        column = states[:, place]
        present = column[~np.isnan(column)]
        if (placeholder := _placeholder(present)) is not None:
            placeholders.append((place, placeholder))
            present = present[present != placeholder]
        gaps += [place] * (len(present) < len(column))
        numbers += [(place, *scaling) for scaling in (_scalings(present) if len(present) else [_NEVER_SEEN])]
    labelled = [place for place in places if place in label_places]
    labels = [
        _label_column(states[:, place], place, max(1, _ALL_FLAGS // len(labelled) // max(1, actions // 2)))
        for place in labelled
    ]
    return Inputs({key: [row[at] for row in numbers] for at, key in enumerate(_KEYS)}, gaps, labels, [], placeholders)


def _placeholder(column: Floats) -> float | None:
    """A number such as −999 that comes again and again, far from all the others, and so says only "not known"."""
    for extreme in (column.min(), column.max()) if len(column) else ():
        rest = column[column != extreme]
        if 1 < len(rest) < len(column) - 1 and 0 < _FAR * np.ptp(rest) < np.abs(rest - extreme).min():
            return float(extreme)
    return None


def _scalings(column: Floats) -> list[list[float]]:
    """The number as it is, and its logarithm too if it has a long upper tail."""
    least, most, values = column.min(), column.max(), np.sort(column[:: 1 + len(column) // _LOOKED_AT])
    first, middle, last = values[(np.array([0.002, 0.5, 0.998]) * (len(values) - 0.5)).astype(int)]
    if first == last:  # nearly always the same, so it is the rare values that say something
        first, last, values = least, most, column
    low, high = first - (last - first), last + (last - first)  # so that a wild reading cannot flatten all the others
    values = values.clip(low, high)
    mean, scale = values.mean(), values.std() or max(abs(middle), 1.0) * 1e-3
    scalings = [[low, high, middle, 0, mean, scale]]
    if np.mean(((values - mean) / scale) ** 3) > _SKEWED and len(np.unique(values)) > 8:
        low, high = max(low, least), min(2 * most - least, first + _LONGEST_TAIL * (last - first))  # this tail is real
        soft = np.quantile(values[values > low] - low, 0.2)
        logs = np.log(values - low + soft)
        scalings = [[low, high, middle, 0, mean, scale], [low, high, middle, soft, logs.mean(), logs.std()]]
    least, most = max(-_without_strays(-column), low), min(_without_strays(column), high)
    return [[*map(float, (*scaling, least, most))] for scaling in scalings]


def _without_strays(column: Floats) -> float:
    """The largest number, unless a few lie far beyond where the others end. Those say little of what is between."""
    if not (strays := min(_STRAYS, len(column) // _ROWS_A_STRAY)):
        return float(column.max())
    top = np.sort(np.partition(column, -_TAIL_ROWS)[-_TAIL_ROWS:])
    return float(min(top[-1], top[-1 - strays] + _FAR * (top[-1 - strays] - top[0])))


def _label_column(codes: Floats, place: int, most_flags: int) -> dict[str, Any]:
    distinct, counts = np.unique(codes, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    flags = len(order) if len(order) <= min(_MOST_FLAGS, most_flags) else min(_FLAGS_OF_MANY, most_flags)
    labels = [label_text(code) for code in distinct[order].tolist()]
    return {"place": place, "labels": labels, "shares": (counts[order[:flags]] / len(codes)).tolist()}
