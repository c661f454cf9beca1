"""A bounded sample of states with the returns that really followed them, to score models against."""

from __future__ import annotations

import copy
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from tdstream.core.estimate import Estimate
from tdstream.core.kernels.jit import GOLDEN, kernel, leaf
from tdstream.core.kernels.links import Links, continues
from tdstream.core.kernels.steps import Steps
from tdstream.core.shape import Shape
from tdstream.core.transitions import Array
from tdstream.features.base import Floats

_MOST_SAMPLES, _FEWEST_SCORED = 16_384, 30
_SAMPLE_BYTES = 2e6
_COMPLETE = 0.01  # a return counts once the discount on what is still unseen is this small
_NEGLIGIBLE = 1e-30
_SCORED_NUMBERS = 1 << 20


@dataclass(frozen=True)
class HeldOut:
    """RMS error against realised returns, and that of always predicting their mean; lists, with several signals."""

    error: float | list[float]
    baseline: float | list[float]
    samples: int

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


class Probes(NamedTuple):
    states: Floats
    returns: Floats
    unseen: Floats  # the discount on rewards that have not come yet
    taken: Array  # 1 + the row's number in the whole stream; 0 for an empty place
    slot: Array  # 1 + the slot of the lane that is still adding to the return; else 0
    group: Array


class Returns:
    """Which rows are sampled depends only on their numbers, so every model of a stream holds the same sample."""

    def __init__(self, shape: Shape, half_life: float | None) -> None:
        signals = shape.signals or 1
        size = int(np.clip(_SAMPLE_BYTES // (8 * (shape.width + signals + 3)), 64, _MOST_SAMPLES))
        if half_life:
            size = min(size, max(64, int(half_life / np.log(2))))
        self._window = max(size, half_life / np.log(2)) if half_life else np.inf
        counters = (np.zeros(size, kind) for kind in (np.int64, np.uint32, np.uint8))
        self.probes = Probes(np.zeros((size, shape.width)), np.zeros((size, signals)), np.zeros(size), *counters)
        self._others: list[Probes] = []

    def observe(self, states: Floats, rewards: Floats, links: Links, steps: Steps, clock: int, slots: int) -> None:
        """`clock` counts the rows before these."""
        _observe(self.probes, states, rewards, links, steps, clock, float(self._window), slots)

    def copy(self) -> Returns:
        twin = copy.copy(self)
        twin.probes, twin._others = Probes(*(array.copy() for array in self.probes)), list(self._others)
        return twin

    def merge(self, other: Returns) -> None:
        self._others += [other.copy().probes, *other._others]

    def score(self, estimate: Estimate) -> HeldOut | None:
        """Each sample is predicted by the weights solved without its group."""
        probes = Probes(*(np.concatenate(arrays) for arrays in zip(self.probes, *self._others, strict=True)))
        scored = (probes.taken > 0) & (probes.unseen <= _COMPLETE)
        states, returns, groups = probes.states[scored], probes.returns[scored], probes.group[scored]
        spread = estimate.spread
        if spread is None or not spread.in_use.any() or len(states) < _FEWEST_SCORED or len(set(groups.tolist())) < 2:
            return None
        errors, baseline = np.empty_like(returns), np.empty_like(returns)
        step = max(1, _SCORED_NUMBERS // (estimate.features.active or estimate.features.count))
        for group in np.unique(groups):
            inside = np.flatnonzero(groups == group)
            others = (returns.sum(axis=0) - returns[inside].sum(axis=0)) / (len(returns) - len(inside))
            baseline[inside] = returns[inside] - others
            weights = estimate.weights + spread.shifts[:, group]
            for part in np.split(inside, range(step, len(inside), step)):
                errors[part] = returns[part] - estimate.features.rows(states[part]).times(weights)
        error, trivial = (np.sqrt(np.square(each).mean(axis=0)).tolist() for each in (errors, baseline))
        return HeldOut(*((error, trivial) if estimate.shape.signals else (error[0], trivial[0])), len(states))


@kernel
def _observe(
    probes: Probes, states: Floats, rewards: Floats, links: Links, steps: Steps, clock: int, window: float, slots: int
) -> None:
    """Walking backwards, each lane's `ahead` is the return from a row to the end of its run in this batch."""
    lanes, size = len(steps.slots), len(probes.taken)
    ahead, unseen, waits = np.zeros((lanes, rewards.shape[1])), np.ones(lanes), np.zeros(lanes, np.uint32)
    for row in range(len(states) - 1, -1, -1):
        lane, discount = links.lane[row], steps.discount[row]
        if continues(links, row):
            for signal in range(rewards.shape[1]):
                ahead[lane, signal] = rewards[row, signal] + discount * ahead[lane, signal]
            unseen[lane] = unseen[lane] * discount if unseen[lane] > _NEGLIGIBLE else 0.0
        else:
            for signal in range(rewards.shape[1]):
                ahead[lane, signal] = rewards[row, signal]
            unseen[lane] = discount
            waits[lane] = steps.slots[lane] + 1 if links.after[row] < 0 and not links.ends[row] else 0
        place = _place(clock + row, size, window)
        if place < size and probes.taken[place] <= clock + row:
            probes.taken[place], probes.group[place] = clock + row + 1, steps.group[row]
            probes.unseen[place], probes.slot[place] = unseen[lane], waits[lane]
            for number in range(states.shape[1]):
                probes.states[place, number] = states[row, number]
            for signal in range(rewards.shape[1]):
                probes.returns[place, signal] = ahead[lane, signal]
    lane_in = np.full(slots + 1, -1, np.int32)
    for lane in range(lanes):
        lane_in[steps.slots[lane] + 1] = lane
    for place in range(size):
        slot = probes.slot[place]
        if slot == 0 or slot > slots or lane_in[slot] < 0 or probes.taken[place] > clock:
            continue
        lane = lane_in[slot]
        if links.starts[links.first[lane]]:
            probes.slot[place] = 0
            continue
        for signal in range(rewards.shape[1]):
            probes.returns[place, signal] += probes.unseen[place] * ahead[lane, signal]
        probes.unseen[place] *= unseen[lane]
        probes.slot[place] = waits[lane] if probes.unseen[place] > 1e-15 else 0


@leaf
def _place(number: int, size: int, window: float) -> int:
    """Reservoir sampling: the place that a row takes, if it is below `size`."""
    if number < size:
        return number
    chance = np.int64(np.uint64(number) * GOLDEN >> np.uint64(11)) * 2.0**-53
    return int(chance * min(number + 1.0, window))
