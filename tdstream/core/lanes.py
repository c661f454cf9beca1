"""The lanes that are open between batches, each with its trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba import int64
from numba.typed import Dict

from tdstream.core.arrays import Arrays
from tdstream.core.kernels.jit import Buffers, kernel, new_buffers
from tdstream.core.kernels.steps import LANE, Rules, Steps, advance, claim_slots, close_slot, release_slots
from tdstream.core.piece import Piece
from tdstream.core.transitions import Array

_STORED_FIELDS = [name for name in LANE.names or () if name != "changed"]


class Lanes:
    """At most `limit` stay open; past that, the longest idle lose their traces. A trace's layout is its model's."""

    def __init__(self, limit: int) -> None:
        self.traces: Buffers = new_buffers()
        self._limit = limit
        self._lanes = np.zeros(0, LANE)
        self._slot_of = _new_index()
        self._cursor = 0

    def __len__(self) -> int:
        return int(_count(self._slot_of))

    @property
    def slots(self) -> int:
        return len(self._lanes)

    @contextmanager
    def stepping(self, piece: Piece, progress: Array, rules: Rules) -> Iterator[Steps]:
        """Give the piece's lanes their slots while a model learns it."""
        links = piece.links
        self._reserve(len(self) + len(links.first))
        slots = claim_slots(self._lanes, self._slot_of, progress, links, piece.states, self._cursor)
        self._cursor = int(slots[-1])
        yield advance(self._lanes, progress, rules, links, slots, piece.terminated, piece.durations, piece.ratios)
        clock = progress["transitions"][0]
        release_slots(self._lanes, self._slot_of, self.traces, clock, links, slots, piece.next_states)
        if len(self) > self._limit:
            progress["evicted"] += self.close_idlest(len(self) - self._limit + self._limit // 16)

    def close_idlest(self, count: int) -> int:
        slots = np.flatnonzero(self._lanes["open"])
        idlest = slots[np.argsort(self._lanes["used"][slots])[:count]].astype(np.uint32)
        _close(self._lanes, self._slot_of, self.traces, idlest)
        return len(idlest)

    def _reserve(self, needed: int) -> None:
        # Spare slots keep the search for a free one short.
        if needed + needed // 8 >= self.slots:
            grown = np.zeros(needed + needed // 4 + 8, LANE)
            grown[: self.slots] = self._lanes
            self._lanes = grown
            _extend(self.traces, self.slots)

    def checkpoint(self, full: bool) -> Arrays:
        slots = np.flatnonzero(self._lanes["open" if full else "changed"]).astype(np.uint32)
        self._lanes["changed"] = False
        lengths, traces = _gather(self.traces, slots)
        fields = {name: self._lanes[name][slots] for name in _STORED_FIELDS}
        return {"slots": slots, "lengths": lengths, "traces": traces, **fields}

    def restore(self, arrays: Arrays) -> None:
        slots = arrays["slots"].astype(np.uint32)
        if len(slots) and slots.max() >= self.slots:
            self._reserve(int(slots.max()) + 1)
        _close(self._lanes, self._slot_of, self.traces, slots)
        for name in _STORED_FIELDS:
            self._lanes[name][slots] = arrays[name]
        self._lanes["changed"] = False
        _reopen(self._lanes, self._slot_of, self.traces, slots, np.array(arrays["lengths"]), np.array(arrays["traces"]))


# Numba's containers are only touched from kernels: from Python, each method would be compiled anew in every process.


@kernel
def _new_index() -> Any:
    return Dict.empty(int64, int64)


@kernel
def _count(slot_of: Any) -> int:
    return len(slot_of)


@kernel
def _extend(traces: Buffers, length: int) -> None:
    nothing = np.empty(0)
    while len(traces) < length:
        traces.append(nothing)


@kernel
def _close(lanes: Array, slot_of: Any, traces: Buffers, slots: Array) -> None:
    for slot in slots:
        close_slot(lanes, slot_of, traces, slot)


@kernel
def _gather(traces: Buffers, slots: Array) -> tuple[Array, Array]:
    lengths, total = np.empty(len(slots), np.int64), 0
    for index, slot in enumerate(slots):
        lengths[index] = len(traces[slot])
        total += lengths[index]
    joined, at = np.empty(total), 0
    for slot in slots:
        for number in traces[slot]:
            joined[at] = number
            at += 1
    return lengths, joined


@kernel
def _reopen(lanes: Array, slot_of: Any, traces: Buffers, slots: Array, lengths: Array, joined: Array) -> None:
    at = 0
    for index, slot in enumerate(slots):
        traces[slot] = joined[at : at + lengths[index]].copy()
        at += lengths[index]
        if lanes[slot].open:
            slot_of[lanes[slot].label] = slot
