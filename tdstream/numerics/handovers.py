"""Notices trajectories that one writer or push leaves unfinished and another takes up, as with a log sent monthly.

Each writer's lanes are its own, so the second part looks like a new episode, and its first state like a start.
A sample of the trajectories' labels is followed: each place keeps the one with the least hash.
"""

from __future__ import annotations

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array, Floats, read_only
from tdstream.jit import kernel
from tdstream.jit.primitives import record_type
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.hashing import scrambled
from tdstream.numerics.lanes import fingerprint
from tdstream.numerics.links import Links

_PLACES = 256
_FOLLOWED = record_type(
    rank="<u8",  # of its label's hash among those of this place; 0 for none
    writers="<u8",  # a bit for each that has used the label
    expected="<u8",  # the fingerprint of the state at which it was left; 0 if it terminated
    taken_up="<i8",
)
_ONE, _PLACE_BITS = np.uint64(1), np.uint64(8)


class Handovers:
    def __init__(self) -> None:
        self._followed, self._of_others = np.zeros(_PLACES, _FOLLOWED), 0

    @property
    def count(self) -> int:
        """About how many there have been."""
        ranks = self._followed["rank"]
        sampled = np.where(ranks > 0, ranks / 2.0**64, 1).mean()
        return int(self._followed["taken_up"].sum() / sampled) + self._of_others

    def arrays(self) -> Arrays:
        return {"handovers": self._followed}

    def observe(self, chunk: Chunk, salts: Array) -> None:
        """`salts` are what was added to each row's label, to make the lane its writer's own."""
        rows = chunk.states, chunk.next_states, chunk.terminated, read_only(salts)
        _follow(self._followed, *rows, chunk.links)

    def merge(self, other: Handovers) -> None:
        self._of_others += other.count


@kernel
def _follow(
    followed: Array, states: Floats, next_states: Floats, terminated: Array, salts: Array, links: Links
) -> None:
    for lane in range(len(links.labels)):
        first, last = links.first[lane], links.last[lane]
        mark = scrambled(scrambled(np.uint64(links.labels[lane]) - np.uint64(salts[first]) + _ONE))
        label, rank = followed[mark >> np.uint64(56)], mark << _PLACE_BITS | _ONE
        if label.rank == 0 or rank < label.rank:
            label.rank, label.writers, label.expected, label.taken_up = rank, 0, 0, 0
        if rank == label.rank:
            writer = _ONE << (scrambled(scrambled(salts[first])) >> np.uint64(58))
            if not label.writers & writer and label.expected == fingerprint(states, first) | _ONE:
                label.taken_up += 1
            label.writers |= writer
            label.expected = np.uint64(0) if terminated[last] else fingerprint(next_states, last) | _ONE
