"""A bounded sample of rows, with the returns that have followed them so far."""

from __future__ import annotations

import copy
import zlib
from typing import NamedTuple

import numpy as np

from tdstream.data.archive import Arrays, fields_in, within
from tdstream.data.numbers import Array, Floats, read_only
from tdstream.jit import kernel, leaf
from tdstream.jit.primitives import copy_row, unsigned
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.hashing import GOLDEN, scrambled
from tdstream.numerics.links import Links, continues
from tdstream.numerics.memory import copied
from tdstream.numerics.steps import Steps

_NEGLIGIBLE = 1e-30  # added to a discount, it keeps it from becoming a slow subnormal number


class Probes(NamedTuple):
    states: Floats
    returns: Floats
    unseen: Floats  # the discount on rewards that have not come yet
    taken: Array  # 1 + the row's number in the whole stream; 0 for an empty place
    slot: Array  # 1 + the slot of the lane that is still adding to the return; else 0
    group: Array
    tails: Floats  # the state at which the return stops
    weight: Floats  # 0 for a place that is not in use
    rewards: Floats  # this and the rest are of the row's own step
    discount: Floats
    next_states: Floats
    ratio: Floats


class Runs(NamedTuple):
    """For each lane, the run of rows that has been walked so far, backwards."""

    returns: Floats  # (L, R) from its first row to its end
    unseen: Floats  # the discount on what follows it
    waits: Array  # as `Probes.slot`
    last: Array  # its last row


class ReturnSample:
    """Which rows are sampled depends only on their numbers, so every model of a stream holds the same sample."""

    def __init__(self, width: int, signals: int, size: int, half_life: float | None) -> None:
        self._window = float(max(size, half_life / np.log(2)) if half_life else np.inf)
        kinds = {"taken": np.int64, "slot": np.uint32, "group": np.uint8}
        rows = dict.fromkeys(("states", "tails", "next_states"), (width,))
        rows |= dict.fromkeys(("returns", "rewards"), (signals,))
        fields = [(name, kinds.get(name, np.float64), (size, *rows.get(name, ()))) for name in Probes._fields]
        self._hold(np.zeros((), np.dtype(fields, align=True)))
        self._others: list[Probes] = []

    def _hold(self, record: Array) -> None:
        self._record, self._own, self._is_shared = record, Probes(**fields_in(record)), False

    def copy(self) -> ReturnSample:
        """Someone may be waiting for a solve, so the rows are copied only when either sample next changes them."""
        self._is_shared = True
        twin = copy.copy(self)
        twin._others = list(self._others)
        return twin

    def _writable(self) -> Probes:
        if self._is_shared:
            self._hold(copied(self._record))
        return self._own

    @property
    def probes(self) -> Probes:
        return Probes(*(np.concatenate(arrays) for arrays in zip(self._own, *self._others, strict=True)))

    def digest(self) -> int:
        probes = self.probes
        returns = f"{np.abs(probes.returns).sum():.5e}".encode()  # batching moves their last digits
        return zlib.crc32(returns + b"".join(array.tobytes() for array in (probes.taken, probes.states, probes.weight)))

    def arrays(self) -> Arrays:
        return within("returns", self._writable()._asdict())

    def observe(self, chunk: Chunk, steps: Steps, weights: Floats, clock: int, slots: int) -> None:
        """`clock` counts the rows before these. A sample with room for one more signal keeps the action there."""
        rewards = chunk.rewards
        if self._own.rewards.shape[1] > rewards.shape[1]:
            rewards = read_only(np.column_stack([rewards, chunk.batch.action]))
        rows = Sampled(chunk.states, rewards, chunk.next_states, weights, chunk.column("ratio"))
        _observe(self._writable(), rows, chunk.links, steps, clock, self._window, slots)

    def merge(self, other: ReturnSample, groups: int, other_groups: int, rows: int, other_rows: int) -> None:
        """Each sample stands for its own rows, however many those are."""
        mine, theirs = self.probes, other.probes
        each = [
            total / max(1, int(np.count_nonzero(part.taken))) for total, part in ((rows, mine), (other_rows, theirs))
        ]
        group = (theirs.group.astype(int) * groups // other_groups).astype(np.uint8)
        self._others.append(theirs._replace(group=group, weight=theirs.weight * (each[1] / each[0] if rows else 1)))


class Sampled(NamedTuple):
    states: Floats
    rewards: Floats
    next_states: Floats
    weights: Floats  # empty if they are all 1
    ratios: Floats  # likewise


@kernel
def _observe(probes: Probes, rows: Sampled, links: Links, steps: Steps, clock: int, window: float, slots: int) -> None:
    lanes, signals = len(steps.slots), rows.rewards.shape[1]
    runs = Runs(np.zeros((lanes, signals)), np.zeros(lanes), np.zeros(lanes, np.uint32), np.zeros(lanes, np.uint32))
    likeliest = len(probes.taken) / min(clock + 1.0, window)
    plain = np.empty(len(links.lane), np.bool_)
    _mark_plain(plain, links, clock, likeliest if signals == 1 else 1.0)
    waiting = np.flatnonzero(probes.slot != 0)
    _sample(probes, runs, rows, links, steps, plain, clock, window)
    lane_in = np.zeros(slots + 1, np.uint32)
    for lane in range(lanes):
        lane_in[steps.slots[lane] + 1] = lane + 1
    _extend(probes, waiting, runs, rows.next_states, lane_in, links, clock)


@leaf
def _mark_plain(plain: Array, links: Links, clock: int, likeliest: float) -> None:
    """Most rows have no chance of being sampled, and lead straight to the row after them."""
    threshold, spun = np.uint64(min(likeliest, 1.0) * 2.0**32 + 1), np.uint64(clock) * GOLDEN
    for row in range(len(plain)):
        plain[row] = (spun >> np.uint64(32) > threshold) & (links.following[row] == row + 1)
        spun += GOLDEN
    plain[-1] = False


@leaf
def _sample(
    probes: Probes, runs: Runs, rows: Sampled, links: Links, steps: Steps, plain: Array, clock: int, window: float
) -> None:
    """Reservoir sampling, in which a row's chance comes from its number."""
    size, lane, states, rewards = len(probes.taken), links.lane[-1], rows.states, rows.rewards
    likeliest = size / min(clock + 1.0, window) * 2.0**53
    first = unseen = 0.0  # the present lane's first signal and discount, kept out of memory for speed
    for countdown in range(len(states)):
        row = unsigned(len(states) - 1 - countdown)
        if plain[row]:
            discount = steps.discount[row]
            first, unseen = rewards[row, 0] + discount * first, unseen * discount + _NEGLIGIBLE
            continue
        if links.lane[row] != lane:
            runs.returns[lane, 0], runs.unseen[lane], lane = first, unseen, links.lane[row]
            first, unseen = runs.returns[lane, 0], runs.unseen[lane]
        carry = steps.discount[row]
        if not continues(links, row):
            carry, unseen, runs.last[lane] = 0.0, 1.0, row
            runs.waits[lane] = steps.slots[lane] + 1 if links.after[row] < 0 and not links.ends[row] else 0
        first, unseen = rewards[row, 0] + carry * first, unseen * steps.discount[row] + _NEGLIGIBLE
        for signal in range(1, rewards.shape[1]):
            runs.returns[lane, signal] = rewards[row, signal] + carry * runs.returns[lane, signal]
        number = clock + row
        chance = np.int64(np.uint64(number) * GOLDEN >> np.uint64(11))
        if chance > likeliest:
            continue
        place = number if number < size else np.int64(scrambled(scrambled(number)) >> np.uint64(33)) % size
        if chance * 2.0**-53 * min(number + 1.0, window) < size and probes.taken[place] <= number:
            probes.taken[place], probes.group[place] = number + 1, steps.group[row]
            probes.unseen[place], probes.slot[place] = unseen, runs.waits[lane]
            probes.weight[place] = rows.weights[row] if len(rows.weights) else 1.0
            probes.ratio[place] = rows.ratios[row] if len(rows.ratios) else 1.0
            probes.discount[place] = steps.discount[row]
            copy_row(probes.states, place, states, row)
            copy_row(probes.next_states, place, rows.next_states, row)
            copy_row(probes.tails, place, rows.next_states, runs.last[lane])
            for signal in range(rewards.shape[1]):
                probes.rewards[place, signal] = rewards[row, signal]
                probes.returns[place, signal] = runs.returns[lane, signal] if signal else first
    runs.returns[lane, 0], runs.unseen[lane] = first, unseen


@leaf
def _extend(
    probes: Probes, waiting: Array, runs: Runs, next_states: Floats, lane_in: Array, links: Links, clock: int
) -> None:
    """Add each lane's first run to the returns that earlier chunks left waiting for it."""
    for place in waiting:
        slot = probes.slot[place]
        if slot == 0 or slot >= len(lane_in) or lane_in[slot] == 0 or probes.taken[place] > clock:
            continue
        lane, unseen = lane_in[slot] - 1, probes.unseen[place]
        if links.starts[links.first[lane]]:
            probes.slot[place] = 0
            continue
        for signal in range(runs.returns.shape[1]):
            probes.returns[place, signal] += unseen * runs.returns[lane, signal]
        copy_row(probes.tails, place, next_states, runs.last[lane])
        probes.unseen[place] = unseen = unseen * runs.unseen[lane]
        probes.slot[place] = runs.waits[lane] if unseen > 1e-12 else 0
