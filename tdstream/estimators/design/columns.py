"""Looks at each column of the sample, and decides how it becomes inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.labels import Vocabulary, label_text
from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds
from tdstream.features.inputs import Inputs

_LOOKED_AT = 16_384
_MOST_FLAGS, _FLAGS_OF_MANY, _ALL_FLAGS = 48, 16, 256
_SKEWED = 1.5
_KEYS = "place", "low", "high", "fill", "soft", "mean", "scale", "least", "most"


def inputs_of(states: Floats, label_places: list[int], left_out: list[int]) -> Inputs:
    places = [place for place in range(states.shape[1]) if place not in left_out]
    numbers: list[tuple[float, ...]] = []
    gaps = []
    for place in (place for place in places if place not in label_places):
        column = states[:, place]
        present = column[~np.isnan(column)]
        gaps += [place] * (0 < len(present) < len(column))
        numbers += [(place, *scaling) for scaling in _scalings(present)] if len(present) else []
    labelled = [place for place in places if place in label_places]
    labels = [_label_column(states[:, place], place, max(2, _ALL_FLAGS // len(labelled))) for place in labelled]
    return Inputs({key: [row[at] for row in numbers] for at, key in enumerate(_KEYS)}, gaps, labels)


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
        low = max(low, least)
        soft = np.quantile(values[values > low] - low, 0.2)
        logs = np.log(values - low + soft)
        scalings.append([low, high, middle, soft, logs.mean(), logs.std()])
    return [[*map(float, scaling), float(least), float(most)] for scaling in scalings]


def _label_column(codes: Floats, place: int, most_flags: int) -> dict[str, Any]:
    distinct, counts = np.unique(codes, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    flags = len(order) if len(order) <= min(_MOST_FLAGS, most_flags) else min(_FLAGS_OF_MANY, most_flags)
    labels = [label_text(code) for code in distinct[order].tolist()]
    return {"place": place, "labels": labels, "shares": (counts[order[:flags]] / len(codes)).tolist(), "effects": []}


class Effects:
    """What each of a column's many labels adds to the value, shrunk by how little is known of it.

    This is ridge regression on a flag for each label, with the TD errors that the other features leave. All the
    effects together make one input. `ridge` is the penalty on it that keeps the final fit from undoing the shrinking.
    """

    def __init__(self, folds: Folds, column: dict[str, Any], errors: Floats) -> None:
        flags, count = len(column["shares"]), len(column["labels"])
        places = Vocabulary.of(column["labels"]).places(folds.states[:, column["place"]])
        own, weight = places[: folds.rows], folds.weight * (places[: folds.rows] >= flags)
        leaving = weight * (1 - folds.discount * (places[folds.following] == own))
        errors = weight * errors - leaving * (weight @ errors) / max(leaving.sum(), 1e-300)
        cells = folds.fold[: folds.rows] * count + own
        b, a = (np.bincount(cells, each, len(folds.slices) * count).reshape(-1, count) for each in (errors, leaving))
        shrinking, self.is_real = _best_ridge(a, b)
        effects = b.sum(axis=0) / (a.sum(axis=0) + shrinking)
        size = float(np.sqrt(np.square(effects[own]).mean())) or 1.0
        self.values = effects[flags:] / size
        self.ridge = shrinking * float(np.square(self.values).sum())
        self.reliability = float(
            np.average((a.sum(axis=0) / (a.sum(axis=0) + shrinking))[own], weights=weight + 1e-300)
        )
        self.hidden = float(np.square(effects[own]).mean()) * (1 / max(self.reliability, 0.02) - 1)  # a variance
        # While models are compared, no row may have helped to make its own input.
        self.held_out = ((b.sum(axis=0) - b) / (a.sum(axis=0) - a + shrinking))[folds.fold, places] / size


def _best_ridge(a: Array, b: Array) -> tuple[float, bool]:
    """The best on held-out folds, and whether it does better than no effects by more than chance."""
    ridges = np.geomspace(1e-3, 1e3, 19) * max(a.sum(axis=0).mean(), 1e-300)
    gains: Array = np.empty((len(ridges), len(a)))
    for gain, ridge in zip(gains, ridges, strict=True):
        effects = (b.sum(axis=0) - b) / (a.sum(axis=0) - a + ridge)
        gain[:] = (effects * (2 * b - a * effects)).sum(axis=1)
    best = gains.sum(axis=1).argmax()
    return float(ridges[best]), bool(gains[best].mean() > 2 * gains[best].std() / np.sqrt(len(a) - 1))
