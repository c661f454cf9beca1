"""Adds up the returns that follow a sample of rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.jit import kernel, leaf
from tdstream.jit.primitives import unsigned
from tdstream.numerics.hashing import GOLDEN
from tdstream.numerics.links import Links, continues
from tdstream.numerics.steps import Steps

_NEGLIGIBLE = 1e-30  # added to a discount, it keeps it from becoming a slow subnormal number


class Probes(NamedTuple):
    states: Floats
    returns: Floats
    unseen: Floats  # the discount on rewards that have not come yet
    taken: Array  # 1 + the row's number in the whole stream; 0 for an empty place
    slot: Array  # 1 + the slot of the lane that is still adding to the return; else 0
    group: Array


class Runs(NamedTuple):
    """For each lane, the run of rows that has been walked so far, backwards."""

    returns: Floats  # (L, R) from its first row to its end
    unseen: Floats  # the discount on what follows it
    waits: Array  # as `Probes.slot`


@kernel
def observe_returns(
    probes: Probes, states: Floats, rewards: Floats, links: Links, steps: Steps, clock: int, window: float, slots: int
) -> None:
    lanes = len(steps.slots)
    runs = Runs(np.zeros((lanes, rewards.shape[1])), np.zeros(lanes), np.zeros(lanes, np.uint32))
    _sample(probes, runs, states, rewards, links, steps, clock, window)
    lane_in = np.zeros(slots + 1, np.uint32)
    for lane in range(lanes):
        lane_in[steps.slots[lane] + 1] = lane + 1
    _extend(probes, runs, lane_in, links, clock)


@leaf
def _sample(
    probes: Probes, runs: Runs, states: Floats, rewards: Floats, links: Links, steps: Steps, clock: int, window: float
) -> None:
    """Reservoir sampling, in which a row's chance comes from its number."""
    size, lane = len(probes.taken), links.lane[-1]
    likeliest = size / min(clock + 1.0, window) * 2.0**53
    first = unseen = 0.0  # the present lane's first signal and discount, kept out of memory for speed
    for countdown in range(len(states)):
        row = unsigned(len(states) - 1 - countdown)
        if links.lane[row] != lane:
            runs.returns[lane, 0], runs.unseen[lane], lane = first, unseen, links.lane[row]
            first, unseen = runs.returns[lane, 0], runs.unseen[lane]
        carry = steps.discount[row]
        if not continues(links, row):
            carry, unseen = 0.0, 1.0
            runs.waits[lane] = steps.slots[lane] + 1 if links.after[row] < 0 and not links.ends[row] else 0
        first, unseen = rewards[row, 0] + carry * first, unseen * steps.discount[row] + _NEGLIGIBLE
        for signal in range(1, rewards.shape[1]):
            runs.returns[lane, signal] = rewards[row, signal] + carry * runs.returns[lane, signal]
        number = clock + row
        chance = np.int64(np.uint64(number) * GOLDEN >> np.uint64(11))
        if chance > likeliest:
            continue
        place = number if number < size else int(chance * 2.0**-53 * min(number + 1.0, window))
        if place < size and probes.taken[place] <= number:
            probes.taken[place], probes.group[place] = number + 1, steps.group[row]
            probes.unseen[place], probes.slot[place] = unseen, runs.waits[lane]
            for index in range(states.shape[1]):
                probes.states[place, index] = states[row, index]
            for signal in range(rewards.shape[1]):
                probes.returns[place, signal] = runs.returns[lane, signal] if signal else first
    runs.returns[lane, 0], runs.unseen[lane] = first, unseen


@leaf
def _extend(probes: Probes, runs: Runs, lane_in: Array, links: Links, clock: int) -> None:
    """Add each lane's first run to the returns that earlier batches left waiting for it."""
    for place in range(min(clock, len(probes.slot))):
        slot = probes.slot[place]
        if slot == 0 or slot >= len(lane_in) or lane_in[slot] == 0 or probes.taken[place] > clock:
            continue
        lane = lane_in[slot] - 1
        if links.starts[links.first[lane]]:
            probes.slot[place] = 0
            continue
        for signal in range(runs.returns.shape[1]):
            probes.returns[place, signal] += probes.unseen[place] * runs.returns[lane, signal]
        probes.unseen[place] *= runs.unseen[lane]
        probes.slot[place] = runs.waits[lane] if probes.unseen[place] > 1e-15 else 0
