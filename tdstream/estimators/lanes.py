"""The lanes that are open between batches, each with its trace."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array
from tdstream.estimators.kernels.jit import Buffers, new_buffers
from tdstream.estimators.kernels.slots import close_slots, count_open, extend_traces, gather_traces, new_index, reopen
from tdstream.estimators.kernels.steps import LANE, Rules, Steps, advance, claim_slots, release_slots
from tdstream.estimators.piece import Piece

_STORED_FIELDS = [name for name in LANE.names or () if name != "changed"]


class Lanes:
    """At most `limit` stay open; past that, the longest idle lose their traces. A trace's layout is its model's."""

    def __init__(self, limit: int) -> None:
        self.traces: Buffers = new_buffers()
        self._limit = limit
        self._lanes = np.zeros(0, LANE)
        self._slot_of = new_index()
        self._cursor = 0

    def __len__(self) -> int:
        return int(count_open(self._slot_of))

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
        close_slots(self._lanes, self._slot_of, self.traces, idlest)
        return len(idlest)

    def _reserve(self, needed: int) -> None:
        # Spare slots keep the search for a free one short.
        if needed + needed // 8 >= self.slots:
            self._grow(needed + needed // 4 + 8)

    def _grow(self, slots: int) -> None:
        grown = np.zeros(slots, LANE)
        grown[: self.slots] = self._lanes
        self._lanes = grown
        extend_traces(self.traces, slots)

    def copy(self) -> Lanes:
        twin = Lanes(self._limit)
        twin._grow(self.slots)
        twin.restore(self._arrays(self._lanes["open"]))
        twin._lanes[:] = self._lanes
        return twin

    def checkpoint(self, full: bool) -> Arrays:
        arrays = self._arrays(self._lanes["open" if full else "changed"])
        self._lanes["changed"] = False
        return arrays

    def _arrays(self, wanted: Array) -> Arrays:
        slots = np.flatnonzero(wanted).astype(np.uint32)
        lengths, traces = gather_traces(self.traces, slots)
        fields = {name: self._lanes[name][slots] for name in _STORED_FIELDS}
        return {"slots": slots, "lengths": lengths, "traces": traces, **fields}

    def restore(self, arrays: Arrays) -> None:
        slots = arrays["slots"].astype(np.uint32)
        if len(slots) and slots.max() >= self.slots:
            self._reserve(int(slots.max()) + 1)
        close_slots(self._lanes, self._slot_of, self.traces, slots)
        for name in _STORED_FIELDS:
            self._lanes[name][slots] = arrays[name]
        self._lanes["changed"] = False
        reopen(self._lanes, self._slot_of, self.traces, slots, np.array(arrays["lengths"]), np.array(arrays["traces"]))
