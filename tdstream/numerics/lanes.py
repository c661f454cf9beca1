"""The lanes that are open between chunks. Each has a slot, which holds its trace and whatever else it carries."""

from __future__ import annotations

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array, Floats
from tdstream.jit import kernel, leaf
from tdstream.jit.primitives import Buffers, new_buffers, record_type
from tdstream.numerics.hashing import GOLDEN, find, label_key, new_table
from tdstream.numerics.links import Links

_STORED = {
    "label": "<i8",
    "expected": "<u8",  # the fingerprint of its last next_state
    "used": "<i8",  # the clock at its last row
    "block": "<i8",  # rows that it may still give to its group
    "origin": "<i8",  # the origin of the weights in its trace
    "reach": "<f8",  # the product of importance ratios in its trace, at most
    "group": "u1",
    "open": "?",
}
_LANE = record_type(**_STORED, changed="?")


class Lanes:
    """At most `limit` stay open; past that, the longest idle lose their traces.

    `carried` has `width` numbers for each slot, which an estimator uses as it likes.
    """

    def __init__(self, limit: int, width: int) -> None:
        self.records = np.zeros(0, _LANE)
        self.traces: Buffers = _empty_traces()
        self.carried = np.zeros((0, width))
        self._limit = limit
        self._index = new_table(0)  # from labels to slots; it still lists lanes that have closed since it was built
        self._listed = self._open = self._cursor = 0

    def __len__(self) -> int:
        return self._open

    def enter(self, links: Links, states: Floats) -> tuple[Array, Array, int]:
        """Find or open each lane of a chunk. Returns their slots, which are new, and how many others were cut."""
        needed = self._open + len(links.first)
        if needed + needed // 8 >= len(self.records):  # spare slots keep the search for a free one short
            self._grow(needed + needed // 4 + 8)
        if 2 * (self._listed + len(links.first)) > len(self._index):
            self._index, self._listed = _indexed(self.records, 2 * needed + 64), self._open
        slots, are_new, cuts = _enter(self.records, self._index, links, states, self._cursor)
        opened = int(np.count_nonzero(are_new))
        self._cursor, self._open, self._listed = int(slots[-1]), self._open + opened, self._listed + opened
        return slots, are_new, cuts

    def leave(self, links: Links, slots: Array, next_states: Floats, clock: int) -> int:
        """Close the lanes whose episodes have ended. Returns how many others were evicted."""
        self._open -= _leave(self.records, self.traces, clock, links, slots, next_states)
        return self.close_idlest(self._open - self._limit + self._limit // 16) if self._open > self._limit else 0

    def close_idlest(self, count: int) -> int:
        slots = np.flatnonzero(self.records["open"])
        idlest = slots[np.argsort(self.records["used"][slots])[:count]]
        _put_traces(self.traces, idlest, np.zeros(len(idlest), np.int64), np.empty(0))
        self.records["open"][idlest], self.records["changed"][idlest], self.records["reach"][idlest] = False, True, 0
        self._open -= len(idlest)
        return len(idlest)

    def _grow(self, slots: int) -> None:
        more = slots - len(self.records)
        self.records = np.concatenate([self.records, np.zeros(more, _LANE)], dtype=_LANE)
        self.carried = np.concatenate([self.carried, np.zeros((more, self.carried.shape[1]))])
        _extend(self.traces, slots)

    def stored(self, full: bool) -> Arrays:
        """The open lanes, or those that changed since `mark_saved`."""
        slots = np.flatnonzero(self.records["open" if full else "changed"])
        lengths, traces = _get_traces(self.traces, slots)
        fields = {name: self.records[name][slots] for name in _STORED}
        return {"slots": slots, "lengths": lengths, "traces": traces, "carried": self.carried[slots], **fields}

    def mark_saved(self) -> None:
        self.records["changed"] = False

    def restore(self, arrays: Arrays) -> None:
        slots = arrays["slots"].astype(np.int64)
        if len(slots) and slots.max() >= len(self.records):
            self._grow(int(slots.max()) + 1)
        for name in _STORED:
            self.records[name][slots] = arrays[name]
        self.carried[slots] = arrays["carried"]
        _put_traces(self.traces, slots, np.array(arrays["lengths"]), np.array(arrays["traces"]))
        self._open, self._index = int(np.count_nonzero(self.records["open"])), new_table(0)
        self._listed = len(self._index)  # so that the next chunk builds it again


@kernel
def _indexed(lanes: Array, room: int) -> Array:
    index = new_table(room)
    for slot in range(len(lanes)):
        if lanes[slot].open:
            key = label_key(lanes[slot].label)
            place = find(index, key, 0)
            index[place, 0], index[place, 1] = key, slot
    return index


@kernel
def _enter(lanes: Array, index: Array, links: Links, states: Floats, cursor: int) -> tuple[Array, Array, int]:
    slots, are_new, cuts = np.empty(len(links.first), np.uint32), np.zeros(len(links.first), np.bool_), 0
    for number, label in enumerate(links.labels):
        row, key = links.first[number], label_key(label)
        place = find(index, key, 0)
        known = lanes[index[place, 1]]
        if known.open and known.label == label:
            links.starts[row] = known.expected != fingerprint(states, row)
            cuts += int(links.starts[row])
        else:
            while lanes[cursor].open:
                cursor = (cursor + 1) % len(lanes)
            index[place, 0], index[place, 1] = key, cursor
            lanes[cursor].label, lanes[cursor].open, links.starts[row] = label, True, True
            are_new[number] = True
        slots[number] = index[place, 1]
    return slots, are_new, cuts


@kernel
def _leave(lanes: Array, traces: Buffers, clock: int, links: Links, slots: Array, next_states: Floats) -> int:
    closed, nothing = 0, np.empty(0)
    for number, slot in enumerate(slots):
        lane, row = lanes[slot], links.last[number]
        lane.used, lane.changed = clock - len(links.lane) + int(row), True
        if links.ends[row]:
            lane.open, lane.reach, traces[slot] = False, 0.0, nothing
            closed += 1
        else:
            lane.expected = fingerprint(next_states, row)
    return closed


@leaf
def fingerprint(states: Floats, row: int) -> np.uint64:
    mark = np.uint64(0)
    for place in range(states.shape[1]):
        bits = np.float64(states[row, place]).view(np.uint64)
        bits = bits if bits << np.uint64(1) else np.uint64(0)  # -0.0 equals 0.0
        mark = (mark ^ bits) * GOLDEN
        mark ^= mark >> np.uint64(32)
        mark *= GOLDEN
    return mark


# Called from Python, each method of a Numba list would be compiled in every process. These kernels are cached.


@kernel
def _empty_traces() -> Buffers:
    return new_buffers()


@kernel
def _extend(traces: Buffers, length: int) -> None:
    nothing = np.empty(0)
    while len(traces) < length:
        traces.append(nothing)


@kernel
def _get_traces(traces: Buffers, slots: Array) -> tuple[Array, Floats]:
    lengths = np.empty(len(slots), np.int64)
    for number, slot in enumerate(slots):
        lengths[number] = len(traces[slot])
    joined, at = np.empty(lengths.sum()), 0
    for slot in slots:
        for value in traces[slot]:
            joined[at] = value
            at += 1
    return lengths, joined


@kernel
def _put_traces(traces: Buffers, slots: Array, lengths: Array, joined: Floats) -> None:
    at = 0
    for number, slot in enumerate(slots):
        traces[slot] = joined[at : at + lengths[number]].copy()
        at += lengths[number]
