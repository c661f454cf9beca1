"""Looks at each column of the sample, and decides how it becomes inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.labels import label_text
from tdstream.data.numbers import LARGEST, Floats
from tdstream.estimators.design.counters import STRAYS, Counter, counter_at
from tdstream.estimators.design.cycles import Cycle
from tdstream.estimators.design.folds import Folds
from tdstream.features.inputs import Inputs

_LOOKED_AT = 16_384
_MOST_FLAGS, _FLAGS_OF_MANY, _ALL_FLAGS = 48, 16, 256
_SKEWED, _LONGEST_TAIL = 1.5, 50
_NEVER_SEEN = [0, 0, 0, 0, 0, 1, LARGEST, -LARGEST, 0, 0, 0]  # any number lies far from what was seen
_PROPORTIONAL, _CLEAR = 2.5, 4.0  # the factor by which a slope may be off; standard errors
_CLOSELY = 0.8  # a correlation
_FAR = 3  # times the range of the others
_ROWS_A_STRAY, _TAIL_ROWS = 500, 64
_KEYS = "place", "low", "high", "fill", "soft", "mean", "scale", "least", "most", "loop", "period", "start"


def inputs_of(
    states: Floats,
    label_places: list[int],
    left_out: list[int],
    actions: int,
    folds: Folds | None = None,
    is_relative: bool = False,
) -> Inputs:
    """Of the `states` that rows start from. `folds` shows where their steps lead.

    Where values are relative to a gain, a slope along a clock would be just another gain, so only its phases count.
    """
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
        counter = counter_at(folds, place) if folds and len(present) else Counter()
        scalings = _scalings(present, counter) if len(present) else [_NEVER_SEEN]
        if is_relative and counter.is_a_clock:
            _, _, fill, _, mean, scale, *rest = scalings[0]
            scalings = [[mean, mean, fill, 0, mean, scale, *rest[:2], 0, 0, 0]]
        scalings += map(_phase, counter.cycles)
        numbers += [(place, *scaling) for scaling in scalings]
    labelled = [place for place in places if place in label_places]
    labels = [
        _label_column(states[:, place], place, max(1, _ALL_FLAGS // len(labelled) // max(1, actions // 2)))
        for place in labelled
    ]
    labels = [column | {"dead_ends": _dead_ends(folds, column["place"]) if folds else []} for column in labels]
    return Inputs({key: [row[at] for row in numbers] for at, key in enumerate(_KEYS)}, gaps, labels, [], placeholders)


def size_in(folds: Folds, inputs: Inputs, x: Floats) -> tuple[int, float, bool] | None:
    """The input that the first rewards are in proportion to, if any; where its number is 0; and whether closely so."""
    rows, numbers = slice(0, folds.rows, 1 + folds.rows // _LOOKED_AT), inputs.arguments["numbers"]
    zeros, rewards = -np.divide(numbers["mean"], numbers["scale"]), folds.plain_rewards[rows, 0]
    some = x[rows, : inputs.numeric] - x[rows, : inputs.numeric].mean(axis=0)
    slopes = rewards @ some / np.square(some).sum(axis=0).clip(1e-300)
    clarity = abs(slopes) * np.sqrt(np.square(some).sum(axis=0)) / (rewards.std() or np.inf)
    fits = abs(np.log((-zeros * slopes / (rewards.mean() or np.inf)).clip(1e-300))) < np.log(_PROPORTIONAL)
    clarity *= fits & inputs.is_plain & (np.array(numbers["least"]) >= 0)
    if clarity.max(initial=0) <= _CLEAR:
        return None
    best = int(clarity.argmax())
    return best, float(zeros[best]), bool(clarity[best] > _CLOSELY * np.sqrt(len(rewards)))


def _placeholder(column: Floats) -> float | None:
    """A number such as −999 that comes again and again, far from all the others, and so says only "not known"."""
    for extreme in (column.min(), column.max()) if len(column) else ():
        rest = column[column != extreme]
        if 1 < len(rest) < len(column) - 1 and 0 < _FAR * np.ptp(rest) < (distance := np.abs(rest - extreme).min()):
            is_a_code = extreme <= 0 <= rest.min() or set(f"{abs(extreme):.12g}") <= {"9", "."}
            if is_a_code or distance > _LONGEST_TAIL * np.ptp(rest):  # and not just the dearest of a few prices
                return float(extreme)
    return None


def _scalings(column: Floats, counter: Counter) -> list[list[float]]:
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
    runs_down = counter.runs_down and len(scalings) == 1  # a logarithm starts from its own low end
    for scaling in scalings:
        scaling[:2] = least if runs_down else scaling[0], most if counter.runs_up else scaling[1]
    loop = counter.loop * (counter.runs_up - runs_down)
    return [[*map(float, (*scaling, least, most, loop, 0, 0))] for scaling in scalings]


def _phase(cycle: Cycle) -> list[float]:
    middle = cycle.period / 2
    return [0, cycle.period, middle, 0, middle, cycle.period / 12**0.5, 0, cycle.period, 0, *cycle]


def _without_strays(column: Floats) -> float:
    """The largest number, unless a few lie far beyond where the others end. Those say little of what is between."""
    if not (strays := min(STRAYS, len(column) // _ROWS_A_STRAY)):
        return float(column.max())
    top = np.sort(np.partition(column, -_TAIL_ROWS)[-_TAIL_ROWS:])
    return float(min(top[-1], top[-1 - strays] + _FAR * (top[-1 - strays] - top[0])))


def _label_column(codes: Floats, place: int, most_flags: int) -> dict[str, Any]:
    distinct, counts = np.unique(codes, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    flags = len(order) if len(order) <= min(_MOST_FLAGS, most_flags) else min(_FLAGS_OF_MANY, most_flags)
    labels = [label_text(code) for code in distinct[order].tolist()]
    return {"place": place, "labels": labels, "shares": (counts[order[:flags]] / len(codes)).tolist()}


def _dead_ends(folds: Folds, place: int) -> list[str | None]:
    """Labels that many steps lead to, and none starts from."""
    codes, counts = np.unique(folds.states[folds.rows :, place], return_counts=True)
    codes = codes[counts > STRAYS]
    return [label_text(code) for code in codes[~np.isin(codes, folds.states[: folds.rows, place])].tolist()]
