"""The states in which episodes have started, and how often, in a table of fixed size.

While it has room, the table is exact. After that a new state takes over the lightest of some places, with a chance
that follows its weight, and the place keeps both weights. Any weighted mean over the table therefore stays unbiased.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tdstream.data.archive import Arrays, within
from tdstream.data.numbers import Array, Floats, read_only
from tdstream.jit import kernel, leaf
from tdstream.jit.primitives import unsigned
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.handovers import Handovers
from tdstream.numerics.hashing import scrambled
from tdstream.numerics.lanes import fingerprint
from tdstream.numerics.layout import DEFAULT_LANES
from tdstream.numerics.links import Links

_PROBES = 16
_MOST_BYTES, _MOST_PLACES = 1 << 19, 1 << 14
_TOLERATED = 0.02  # of the episodes


@dataclass(frozen=True, eq=False)
class Starts:
    states: Floats  # (n, width)
    shares: Floats  # (n,) they add up to 1
    squares: Floats  # (n,) times a state's squared distance from the mean, its part in the variance of that mean
    episodes: Array  # ()
    breaks: Array  # () the places where an episode may have started unseen, or only seemed to
    handovers: Array  # () the episodes that only went on under another writer, or in another model
    unfinished: Array | int = 0  # () the episodes that have no ending

    def doubt(self, blind_spot: str | None) -> str | None:
        """Why these may not be where episodes start. A `blind_spot` hides where those under way came from."""
        tolerated = 2 + _TOLERATED * self.episodes
        if self.handovers > tolerated and len(self.states) > 1:
            return (
                f"about {self.handovers:,} of the {self.episodes:,} that seem to start go on from where another "
                "writer or push, or an added model, left the same trajectory. Give each its own label and keep it to "
                f"one writer or model. Push the whole log each time that it has grown, or with over {DEFAULT_LANES:,} "
                "trajectories under way, fit it"
            )
        if self.breaks > tolerated:
            return (
                f"beside {self.episodes:,} that seem to, {self.breaks:,} rows do not follow from the row before them. "
                "Give each trajectory's rows in order with none left out, and mark their endings"
            )
        if blind_spot and self.unfinished > tolerated:
            return (
                f"{blind_spot}, and {self.unfinished:,} of the {self.episodes:,} episodes are unfinished, so about as "
                "many may have been under way at what seems their first row"
            )
        return None

    def unsure_share(self, blind_spot: str | None) -> float:
        """Of the starts, those that may be false or missing, though they are too few to `doubt` the rest."""
        return float(
            (self.breaks + max(int(self.handovers), int(self.unfinished) if blind_spot else 0))
            / max(1, int(self.episodes))
        )

    def arrays(self) -> Arrays:
        return dict(vars(self))


class _Places(NamedTuple):
    states: Floats
    marks: Array
    weights: Floats  # 0 for an empty place
    squares: Floats


class StartTable:
    """`states` is how many different ones there can be, if that is known."""

    def __init__(self, width: int, states: int | None) -> None:
        room = min(_MOST_PLACES, _MOST_BYTES // (8 * (width + 2)), _PROBES * (states or _MOST_PLACES))
        size = 1 << (max(room, _PROBES).bit_length() - 1)
        self._places = _Places(np.zeros((size, width)), np.zeros(size, np.uint64), np.zeros(size), np.zeros(size))
        self._episodes = np.zeros(1, np.int64)

    @property
    def episodes(self) -> int:
        return int(self._episodes[0])

    def arrays(self) -> Arrays:
        return within("starts", self._places._asdict() | {"episodes": self._episodes})

    def observe(
        self, chunk: Chunk, are_new: Array, autoresets: Array, clock: int, unit: float, half_life: float
    ) -> None:
        """`are_new` marks the lanes that this chunk opens, and `unit` is what the row before the chunk weighs."""
        rows = chunk.states, chunk.next_states, chunk.column("weight"), chunk.links
        self._episodes += _observe(self._places, *rows, are_new, autoresets, clock, unit, half_life)

    def scale(self, factor: float) -> None:
        self._places.weights[:] *= factor
        self._places.squares[:] *= factor**2

    def merge(self, other: StartTable, factor: float) -> None:
        theirs = other._places
        weights = theirs.weights * factor, theirs.squares * factor**2
        _merge(self._places, read_only(theirs.states), *weights, self.episodes)
        self._episodes += other._episodes

    def starts(self, endings: int, breaks: int, handovers: Handovers) -> Starts | None:
        states, marks, weights, squares = self._places
        if not len(used := np.flatnonzero(weights > 0)):
            return None
        used = used[np.argsort(marks[used])]  # an order that two models share
        total, unfinished = weights.sum(), max(0, self.episodes - endings)
        counts = map(np.array, (self._episodes[0], breaks, handovers.count(unfinished), unfinished))
        return Starts(states[used], weights[used] / total, squares[used] / total / total, *counts)


@kernel
def _observe(
    places: _Places, states: Floats, next_states: Floats, weights: Floats, links: Links, are_new: Array,
    autoresets: Array, clock: int, unit: float, half_life: float,
) -> int:  # fmt: skip
    may_start, episodes, skipped = are_new.copy(), 0, 0
    for row in range(len(states)):
        if links.starts[row] or links.ends[row]:
            lane = links.lane[row]
            if may_start[lane] and (len(weights) == 0 or weights[row] > 0):
                weight = unit * (weights[row] if len(weights) else 1.0)
                weight *= 2.0 ** ((row + 1) / half_life) if half_life < np.inf else 1.0
                while skipped < len(autoresets) and autoresets[skipped] < row:
                    skipped += 1
                is_reset = skipped < len(autoresets) and autoresets[skipped] == row  # it leads to the real start
                _add(places, next_states if is_reset else states, row, weight, weight * weight, clock + row)
                episodes += 1
            may_start[lane] = links.ends[row]
    return episodes


@kernel
def _merge(places: _Places, states: Floats, weights: Floats, squares: Floats, seed: int) -> None:
    for row in range(len(weights)):
        if weights[row] > 0:
            _add(places, states, row, weights[row], squares[row], seed + row)


@leaf
def _add(places: _Places, states: Floats, row: int, weight: float, square: float, number: int) -> None:
    mark, mask = fingerprint(states, row), len(places.marks) - 1
    home = np.int64(scrambled(mark) >> np.uint64(40))
    place = unsigned(home & mask)
    for probe in range(_PROBES):
        at = unsigned((home + probe) & mask)
        if places.marks[at] == mark or places.weights[at] == 0:
            place = at
            break
        place = at if places.weights[at] < places.weights[place] else place
    before = places.weights[place]
    places.weights[place] += weight
    places.squares[place] += square
    if before == 0 or places.marks[place] != mark:
        places.squares[place] += 2 * weight * before  # what the draw adds to the variance
        if (scrambled(scrambled(number + 1)) >> np.uint64(11)) * 2.0**-53 * (before + weight) < weight:
            places.marks[place] = mark
            for index in range(states.shape[1]):
                places.states[place, index] = states[row, index]
