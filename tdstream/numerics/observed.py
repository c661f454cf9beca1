"""What a model notes of its rows beside learning them: the range of states and rewards, and the kind of features."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array, Floats
from tdstream.features import Features
from tdstream.features.base import Rows
from tdstream.jit import kernel, leaf
from tdstream.jit.primitives import record_type
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.steps import Steps

_WIDEST_TRACKED = 512  # wider states are feature vectors, whose range nobody plots
_EXACT_ROWS = 65_536  # after these, the range is only sampled: it is for axes, and a full look is slow
_STRIDE = 61

_NOTES = record_type(
    total="<f8",  # what every state's features add up to; 0 before the first, and −1 once they have differed
    most_active="<i8",
    largest_discount="<f8",
    weight="<f8",  # of the rows that have any
    weighed="<i8",
    leaving="<f8",  # Σ (1 − discount) over those rows
)


@dataclass(frozen=True)
class Background:
    """What is known of a model's features and rows, for making an estimate."""

    constant: Floats | None  # the weights that give every state the value 1, if they are known
    is_partition: bool  # features are never negative, and add up to the same for every state
    is_table: bool  # each state has one feature
    wants_ridge: bool
    feature_share: float  # how much of a state one feature is taken to be: half, if they are dense
    is_undiscounted: bool  # some rows have a discount of 1
    is_endless: bool  # all have
    has_endings: bool
    rows: int
    horizon: float  # the mean number of steps that a value adds up
    mean_weight: float
    telling_weight: float  # weight × ratio, as a mean over the rows in proportion to itself
    bounds: Floats  # (2, R) the least and the most that the rewards could add up to
    extremes: Floats  # (2, R) how far the rewards have been below and above their mean
    latest_block: int | None


class Observed:
    def __init__(self, features: Features, signals: int) -> None:
        self._box = np.array(features.bounds() or np.empty((2, 0)))
        tracked = features.state_size if features.state_size <= _WIDEST_TRACKED else 0
        self._states = np.array([[np.inf], [-np.inf]]).repeat(tracked, axis=1)
        # For each signal: the least and greatest reward r, and the least and greatest r / (1 − discount).
        self._rewards = np.tile([np.inf, -np.inf], (signals, 2))
        self._reward_sums, self._notes = np.zeros(signals), np.zeros(1, _NOTES)
        self._infers_constant, self._is_table = features.constant() is None, features.per_state == 1

    @property
    def state_range(self) -> tuple[Floats, Floats] | None:
        low, high = self._states.copy()
        return (low, high) if (low <= high).any() else None  # a column may always be missing

    @property
    def has_constant(self) -> bool:
        return bool(not self._infers_constant or self._notes["total"][0] > 0)

    @property
    def may_be_a_table(self) -> bool:
        return self._is_table or bool(self._notes["most_active"][0] == 1 and self._notes["total"][0] > 0)

    def arrays(self) -> Arrays:
        return {
            "extent": self._states,
            "rewards": self._rewards,
            "reward_sums": self._reward_sums,
            "notes": self._notes,
        }

    def observe(self, chunk: Chunk, steps: Steps, weights: Floats, clock: int) -> int:
        """Returns how many of the states are clipped. `clock` counts the rows before them."""
        if self._infers_constant and self._notes["total"][0] >= 0:
            _observe_features(self._notes, chunk.phi)
            _observe_features(self._notes, chunk.tails)
        rows = chunk.states, chunk.rewards, steps.discount, steps.interest, weights
        return _observe_rows(self._states, self._box, self._rewards, self._reward_sums, self._notes, *rows, clock)

    def merge(self, other: Observed) -> None:
        for mine, theirs in ((self._states, other._states), (self._rewards.T, other._rewards.T)):
            mine[::2], mine[1::2] = np.minimum(mine[::2], theirs[::2]), np.maximum(mine[1::2], theirs[1::2])
        self._reward_sums += other._reward_sums
        notes, others = self._notes[0], other._notes[0]
        totals = [total for total in (notes.total, others.total) if total]
        notes.total = -1 if totals and not np.isclose(totals[0], totals[-1], rtol=1e-6) else sum(totals[:1])
        notes.most_active = max(notes.most_active, others.most_active)
        notes.largest_discount = max(notes.largest_discount, others.largest_discount)
        notes.leaving += others.leaving
        notes.weight, notes.weighed = notes.weight + others.weight, notes.weighed + others.weighed

    def background(self, features: Features, gamma: float, totals: Any, latest_block: int | None) -> Background:
        notes, constant, has_endings = self._notes[0], features.constant(), bool(totals["terminations"])
        total, weighed, ratio_sum = notes["total"], notes["weighed"], totals["ratio_sum"]  # attributes are slow
        if constant is not None:
            constant = np.asarray(constant, np.float64)
        elif total > 0:
            constant = np.full(features.count, 1 / total)
        is_partition = constant is not None and bool(constant.all())
        least, most, low, high = self._rewards.T
        if has_endings:  # an ending is worth 0
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        mean_weight = notes["weight"] / weighed if weighed else 1.0
        mean = self._reward_sums / max(1, weighed)
        # Rewards that have never varied might yet, by about their own size.
        extremes = np.where(least < most, [mean - least, most - mean], np.where(least == most, abs(most), 0))
        return Background(
            constant=constant,
            is_partition=is_partition,
            is_table=is_partition and self.may_be_a_table,
            wants_ridge=features.wants_ridge,
            feature_share=1 / (features.active or 2),
            is_undiscounted=gamma == 1 or notes["largest_discount"] == 1,
            is_endless=gamma == 1 and not has_endings,
            has_endings=has_endings,
            horizon=weighed / max(notes["leaving"], 1),
            rows=int(totals["transitions"]),
            mean_weight=mean_weight,
            telling_weight=totals["ratio_square_sum"] / ratio_sum
            if totals["off_policy"] and ratio_sum
            else mean_weight,
            bounds=np.where(low <= high, [low, high], [[-np.inf], [np.inf]]),
            extremes=np.maximum(extremes, 0),
            latest_block=latest_block,
        )


@kernel
def _observe_rows(
    limits: Floats, box: Floats, ranges: Floats, sums: Floats, notes: Array, states: Floats, rewards: Floats,
    discount: Floats, interest: Floats, weights: Floats, clock: int,
) -> int:  # fmt: skip
    stride, clipped = _STRIDE * (1 + states.shape[1] // 8), 0
    for row in range(min(len(states), _EXACT_ROWS - clock)):
        _widen(limits, states[row])
    for row in range(-clock % stride, len(states), stride):
        _widen(limits, states[row])
    for row in range(len(states) if box.shape[1] else 0):
        outside = False
        for place in range(box.shape[1]):
            outside |= (states[row, place] < box[0, place]) | (states[row, place] > box[1, place])
        clipped += int(outside)
    weight, weighed = (0.0, 0) if len(weights) else (float(len(states)), len(states))
    for each in weights:
        weight, weighed = weight + each, weighed + int(each > 0)
    notes[0].weight, notes[0].weighed = notes[0].weight + weight, notes[0].weighed + weighed
    for signal in range(len(ranges)):
        sums[signal] += _observe_rewards(ranges[signal], notes[0], rewards, signal, discount, interest)
    return clipped


@leaf
def _widen(limits: Floats, values: Floats) -> None:
    low, high = limits[0], limits[1]
    for place in range(len(low)):
        value = values[place]
        low[place], high[place] = value if value < low[place] else low[place], max(high[place], value)


@leaf
def _observe_rewards(
    ranges: Floats, notes: Any, rewards: Floats, signal: int, discount: Floats, interest: Floats
) -> float:
    """Returns their sum. A value is a weighted mean of r / (1 − discount), so it lies within the range of those."""
    total = leaving = 0.0
    least, most, low, high, largest = ranges[0], ranges[1], ranges[2], ranges[3], notes.largest_discount
    for row in range(len(discount)):
        if interest[row] > 0:
            reward = rewards[row, signal]
            total, leaving = total + reward, leaving + (1 - discount[row])
            rate = reward / (1 - discount[row])  # 0 / 0 says nothing, and as NaN it is neither least nor greatest
            least, most = reward if reward < least else least, reward if reward > most else most
            low, high = rate if rate < low else low, rate if rate > high else high
            largest = discount[row] if discount[row] > largest else largest
    ranges[0], ranges[1], ranges[2], ranges[3], notes.largest_discount = least, most, low, high, largest
    notes.leaving += 0.0 if signal else leaving
    return total


@kernel
def _observe_features(notes: Array, phi: Rows) -> None:
    """The user's own features may be a table or a tiling too. Most are not, which the first few rows show."""
    note = notes[0]
    for row in range(max(len(phi.indices), len(phi.values)) if note.total >= 0 else 0):
        active = 0 if phi.values.shape[1] else phi.indices.shape[1]
        total, least = float(active), 0.0
        for place in range(phi.values.shape[1]):
            value = phi.values[row, place]
            total, least, active = total + value, min(least, value), active + int(value != 0)
        if least < 0 or total == 0 or (note.total and abs(total - note.total) > 1e-6 * total):
            note.total = -1.0
            return
        note.total, note.most_active = note.total or total, max(note.most_active, active)
        if phi.values.shape[1] == 0:  # every row is then like this one
            return
