"""Where the data is: a range or the labels for each part of the state, and a typical state."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tdstream.data.labels import FIRST_HASH, label_code, label_text
from tdstream.data.numbers import Array, Floats, as_table
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError
from tdstream.estimators.estimate import Estimate
from tdstream.features.custom import Sparse
from tdstream.features.named import Numbers
from tdstream.web.extents import MOST_LABELS_SHOWN, extents

Cell = str | float | None  # one part of a state as people give it: a label, a number, or missing

MOST_PLOTTED_LABELS = 60
MOST_WHOLE_STATES = 1200  # up to this many numbered states are all plotted
_WIDEST_UNNAMED = 512  # wider states are feature vectors
_SAMPLED_ROWS, _SAMPLED_NUMBERS = 16_384, 2_000_000
_TAIL = 0.005  # of the sample lies beyond each end of an axis
_FEWEST_TO_TRIM = 20
_ENOUGH_FOR_TYPICAL = 100
_MOST_LEVELS = 32
_SLIDER_STOPS = 101
_DRIFT = 0.15  # of its length: an axis stays as it is until an end is this far off


class StateSample:
    """A uniform sample of the states that go by."""

    def __init__(self, schema: Schema) -> None:
        self.states = np.empty((0, schema.width))
        self._size = min(_SAMPLED_ROWS, _SAMPLED_NUMBERS // schema.width)
        self._ranks, self._random = np.empty(0), np.random.default_rng(0)

    def add(self, batch: Transitions) -> None:
        ranks = self._random.random(len(batch))
        entering = ranks < (self._ranks[-1] if len(self._ranks) == self._size else 1)
        if entering.any():
            ranks = np.concatenate([self._ranks, ranks[entering]])
            kept = np.argsort(ranks, kind="stable")[: self._size]
            self._ranks, self.states = ranks[kept], np.vstack([self.states, as_table(batch.state[entering])])[kept]


@dataclass(frozen=True)
class Axis:
    """One label or number of the state. A number that is always missing has no `low` and `high`."""

    name: str
    labels: list[str | None] | None = None  # those that a plot shows come first
    low: float | None = None
    high: float | None = None
    is_whole: bool = False
    levels: list[float] | None = None  # if the number takes only a few values

    def points(self, most: int, between: Sequence[float] | None = None) -> list[Cell]:
        """Round numbers, so that the state that a plot shows is exactly the one that it asks about."""
        if self.labels is not None:
            return list(self.labels[: min(most, MOST_PLOTTED_LABELS)])
        if self.levels and not between and len(self.levels) <= most:
            return list(self.levels)
        low, high = between or (self.low, self.high)
        if low is None or high is None:
            return []
        step = max(_round_step((high - low) / (most - 1)), self.is_whole)
        inner = _multiples(np.arange(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1.0), step)
        return list(np.unique(inner).tolist()) if low < high else [low]

    def rounded(self, values: Floats) -> Floats:
        """To about a thousandth of the range."""
        if self.low is None or self.high is None or self.low == self.high or self.is_whole or self.levels:
            return values
        step = 10.0 ** math.floor(math.log10((self.high - self.low) / 1000))
        return _multiples(np.round(values / step), step)

    def is_near(self, other: Axis) -> bool:
        if self.low is None or self.high is None or other.low is None or other.high is None:
            return self.low == other.low
        return max(abs(self.low - other.low), abs(self.high - other.high)) <= _DRIFT * (self.high - self.low)


@dataclass(frozen=True)
class Space:
    """`sample` and `typical` are in normal form. States that are feature vectors or lists of indices have no `axes`."""

    schema: Schema
    axes: list[Axis]
    sample: Floats
    typical: Floats

    @staticmethod
    def of(
        schema: Schema, names: list[str], sample: Floats, estimates: Sequence[Estimate], earlier: Space | None = None
    ) -> Space:
        """What is still near enough to the `earlier` one is kept, so that plots hold still while data arrives."""
        is_opaque = any(isinstance(estimate.features, Sparse) for estimate in estimates)
        if is_opaque or (not schema.named and schema.width > _WIDEST_UNNAMED):
            return Space(schema, [], sample, np.empty(0))
        known = _known(schema, estimates)
        axes = [_axis(schema, place, name, sample[:, place], known[place]) for place, name in enumerate(names)]
        if not earlier or not earlier.axes:
            return Space(schema, axes, sample, _typical(schema, axes, sample))
        near = [old.is_near(new) for old, new in zip(earlier.axes, axes, strict=True)]
        axes = [
            replace(new, low=old.low, high=old.high) if is_near else new
            for old, new, is_near in zip(earlier.axes, axes, near, strict=True)
        ]
        is_settled = all(near) and len(earlier.sample) >= min(len(sample) / 2, _ENOUGH_FOR_TYPICAL)
        return Space(schema, axes, sample, earlier.typical if is_settled else _typical(schema, axes, sample))

    def described(self) -> list[dict[str, Any]]:
        return [
            vars(axis) | {"typical": typical, "stops": None if axis.labels else axis.points(_SLIDER_STOPS)}
            for axis, typical in zip(self.axes, self.typical_cells, strict=True)
        ]

    @property
    def typical_cells(self) -> list[Cell]:
        return [self.cells(place, self.typical[place : place + 1])[0] for place in range(len(self.axes))]

    def cells(self, place: int, values: Floats) -> list[Cell]:
        """Values of one place in normal form, as people give them."""
        if self.axes[place].labels is None:
            return [None if math.isnan(value) else value for value in values.tolist()]
        if self.schema.named:
            return list(map(label_text, values.tolist()))
        return [self.schema.labels[int(value)] if self.schema.labels else str(int(value)) for value in values]

    def numbers(self, place: int, cells: Iterable[Cell]) -> Floats:
        """The inverse of `cells`."""
        if self.axes[place].labels is None:
            return np.array(list(cells), float)
        return np.array([_code(self.schema, cell) for cell in cells], float)

    def sample_for(self, estimate: Estimate, rows: int) -> Floats:
        """Some sampled states that the model takes."""
        sample = self.sample
        if isinstance(estimate.features, Numbers):
            sample = sample[~np.isnan(sample[:, estimate.features.places]).any(axis=1)]
        return sample[np.random.default_rng(0).permutation(len(sample))[:rows]]


def place_names(schema: Schema, in_log: Any) -> list[str]:
    """An unnamed state's numbers are called as their columns `in_log` are, if there is one for each."""
    if schema.named:
        return schema.named.names
    if isinstance(in_log, list) and len(set(in_log)) == schema.width:
        return list(dict.fromkeys(in_log))
    return [f"state[{place}]" for place in range(schema.width)] if schema.width > 1 else ["state"]


def normal_state(schema: Schema, cells: Sequence[Cell]) -> Floats:
    """(1, width). It refuses what a query would."""
    if len(cells) != schema.width:
        raise InputError(f"expected {schema.width:,} values, got {len(cells):,}", column="state")
    state: Any = list(cells)
    if named := schema.named:
        parts = ((field, state[named.places[field.name]]) for field in named.fields)
        state = {field.name: part if field.size else part[0] for field, part in parts}
    return as_table(schema.check_states([state]))


def _code(schema: Schema, label: Any) -> float:
    return label_code(label) if schema.named else schema.label_numbers[label]


def _known(schema: Schema, estimates: Sequence[Estimate]) -> list[list[Any]]:
    """For each place, the labels or the ends of ranges that the models know of."""
    known: list[list[Any]] = [[] for _ in range(schema.width)]
    for estimate in estimates:
        if schema.named:
            found: Any = (each.labels or (each.low, each.high) for each in extents(estimate, schema.named))
        else:
            found = np.transpose(estimate.state_range or np.empty((0, schema.width))).tolist()
        for values, more in zip(known, found, strict=True):
            values += [value for value in more if value is not None]
    return known


def _axis(schema: Schema, place: int, name: str, sampled: Floats, known: list[Any]) -> Axis:
    if schema.label_numbers:
        return Axis(name, _commonest_first(schema, list(schema.label_numbers), sampled))
    if schema.named and (field := schema.named.owners[place]).is_label:
        # A label that no model has a use for may be known here only by its code.
        seen = {str(label_text(code)) for code in np.unique(sampled).tolist() if _has_text(code)}
        labels = field.labels or sorted({*known, *seen}, key=lambda label: (len(label) * label.isdigit(), label))
        return Axis(name, _commonest_first(schema, [*labels, *[None] * bool(np.isnan(sampled).any())], sampled))
    values = np.sort(sampled[~np.isnan(sampled)])
    if schema.states and (schema.states <= MOST_WHOLE_STATES or not len(values)):
        return Axis(name, None, 0, schema.states - 1, True)
    if not len(values):
        return Axis(name, None, min(known, default=None), max(known, default=None))
    low, high = _bulk(values)
    is_whole, levels = bool((values == values.round()).all()), np.unique(values[(values >= low) & (values <= high)])
    if not schema.states and len(levels) <= min(_MOST_LEVELS, len(values) // 4):
        return Axis(name, None, low, high, is_whole, levels.tolist())
    if low < high:
        step = max(_round_step((high - low) / 50), is_whole)
        low, high = _multiples(np.array([math.floor(low / step), math.ceil(high / step)], float), step).tolist()
    return Axis(name, None, low, min(high, schema.states - 1) if schema.states else high, is_whole)


def _has_text(code: float) -> bool:
    return not math.isnan(code) and (code < FIRST_HASH or label_text(code) != str(int(code)))


def _commonest_first(schema: Schema, labels: list[Any], sampled: Floats) -> list[str | None]:
    """Those that a plot has room for keep their order."""
    counts = Counter(np.nan_to_num(sampled, nan=0.5).tolist())
    ranked = np.argsort([-counts[0.5 if label is None else _code(schema, label)] for label in labels], kind="stable")
    return [
        labels[at] for at in (*sorted(ranked[:MOST_PLOTTED_LABELS]), *ranked[MOST_PLOTTED_LABELS:MOST_LABELS_SHOWN])
    ]


def _bulk(ordered: Floats) -> tuple[float, float]:
    """The range without its tails; or, if that leaves one value, without one row at each end."""
    beyond = (1 + int(_TAIL * len(ordered))) * (len(ordered) >= _FEWEST_TO_TRIM)
    if ordered[beyond] == ordered[-1 - beyond]:
        beyond = min(beyond, 1)
    return float(ordered[beyond]), float(ordered[-1 - beyond])


def _typical(schema: Schema, axes: list[Axis], sample: Floats) -> Floats:
    """The sampled state that is nearest the middle. The middle itself may have no data, as between two clusters."""
    if not len(sample):
        return np.array([_middle(schema, axis) for axis in axes])
    oddness = np.zeros(len(sample))
    for axis, values in zip(axes, sample.T, strict=True):
        _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
        is_missing = np.isnan(values)
        if axis.labels is None:
            ranks = (counts.cumsum() - counts / 2) / max(1, np.count_nonzero(~is_missing))
            oddness += np.where(is_missing, len(axes), np.square(2 * ranks[which] - 1))
        else:
            oddness += 1 - counts[which] / counts.max()
    state = sample[oddness.argmin()]
    return np.array(
        [
            axis.rounded(np.array([value]))[0]
            if axis.labels is None or not schema.named or _has_text(value)
            else np.nan
            for axis, value in zip(axes, state.tolist(), strict=True)
        ]
    )


def _middle(schema: Schema, axis: Axis) -> float:
    if not (points := axis.points(21)):
        return np.nan
    return _code(schema, points[0]) if axis.labels else float(points[len(points) // 2] or 0)


def _round_step(least: float) -> float:
    """1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(least)) if least > 1e-300 else 1.0
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= least * (1 - 1e-9))


def _multiples(counts: Array, step: float) -> Floats:
    """Without the binary noise that a product would leave in the last digits."""
    return np.array([float(f"{count * step:.15g}") + 0.0 for count in counts.tolist()])
