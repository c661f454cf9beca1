"""Deals rows to the groups of the jackknife, which must be independent of one another.

A trajectory's episodes may be alike, so a trajectory goes to one group, chosen by a hash of its label. One that holds
over an eighth of the rows would crowd its group, unless twice as many came before it and have filled the others. Its
episodes go to random groups instead, whatever their order; and a long episode goes to one group after another, in
blocks that lengthen as data grows.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array
from tdstream.jit import kernel, leaf
from tdstream.jit.primitives import record_type, unsigned
from tdstream.numerics.hashing import scrambled
from tdstream.numerics.links import Links, run_end
from tdstream.numerics.steps import Steps

# Every model deals to the same fine groups. One with fewer groups joins neighbours, so models can be compared.
FINE_GROUPS, FEWEST_GROUPS = 32, 8
_BUCKETS = 1021
_CROWDED, _BLOCK_SHARE = 1 / 8, 1 / 16
_FIRST_BLOCK, _LATER_BLOCK = 256, 64

_BUCKET = record_type(
    rows="<f8",
    before="<f8",  # the rows that came before its first
    block="<i8",  # this and `group` are for a lane that resumes
    group="<i8",
)
_DEALER = record_type(rows="<f8", blocked="<f8", episodes="<i8", labels="<i8", latest="<i8")


class Groups:
    def __init__(self, count: int, half_life: float | None) -> None:
        self._count, self._half_life = count, half_life or np.inf
        self._dealer, self._buckets = np.zeros(1, _DEALER), np.zeros(_BUCKETS, _BUCKET)
        self._first_labels = np.zeros(FEWEST_GROUPS, np.int64)

    @property
    def latest_block(self) -> int | None:
        """The group of the newest block, if most rows came in blocks, so that the groups are in order of time."""
        latest, blocked, rows = (self._dealer[name].item() for name in ("latest", "blocked", "rows"))
        return latest * self._count // FINE_GROUPS if 2 * blocked > rows else None

    def arrays(self) -> Arrays:
        return {"dealer": self._dealer, "buckets": self._buckets, "first_labels": self._first_labels}

    def deal(self, lanes: Array, links: Links, steps: Steps, resumes: Array) -> None:
        """Fill in `steps.group`."""
        state = self._dealer, self._buckets, self._first_labels
        _deal(*state, lanes, links, steps, resumes, self._count, self._half_life)


@kernel
def _deal(
    dealers: Array, buckets: Array, first_labels: Array, lanes: Array, links: Links, steps: Steps, resumes: Array,
    count: int, half_life: float,
) -> None:  # fmt: skip
    dealer, row, places = dealers[0], 0, np.empty(len(links.labels), np.uint32)
    for number in range(len(places)):
        places[number] = links.labels[number] % _BUCKETS
    while row < len(steps.group):
        number = links.lane[unsigned(row)]
        lane, bucket = lanes[steps.slots[number]], buckets[places[number]]
        if links.starts[row] or lane.block <= 0:
            bucket.before = bucket.before if bucket.rows else dealer.rows
            is_crowded = bucket.rows > max(_CROWDED * dealer.rows, bucket.before / 2)
            if resumes[row] and is_crowded:
                lane.group, lane.block = bucket.group, bucket.block
            if not (resumes[row] and is_crowded and lane.block > 0):
                is_new = links.starts[row] and not resumes[row]
                _choose(dealer, first_labels, lane, is_crowded, is_new, half_life)
                _forget(dealer, buckets, half_life)
        end = run_end(links, row, min(len(steps.group), row + lane.block))
        group = np.int64(lane.group) * count // FINE_GROUPS
        for place in range(row, end):
            steps.group[unsigned(place)] = group
        lane.block -= end - row
        bucket.rows, bucket.block, bucket.group = bucket.rows + (end - row), lane.block, lane.group
        dealer.rows += end - row
        row = end


@leaf
def _choose(dealer: Any, first_labels: Array, lane: Any, is_crowded: bool, is_new: bool, half_life: float) -> None:
    """The first few labels and episodes get a group each, so that few are enough for an interval."""
    shortest = min(_FIRST_BLOCK if is_new else _LATER_BLOCK, max(1.0, half_life / 8))
    lane.block = int(max(shortest, _BLOCK_SHARE * min(dealer.rows, 2 * half_life)))
    spacing = FINE_GROUPS // FEWEST_GROUPS
    if not is_crowded:
        for place in range(min(dealer.labels + 1, FEWEST_GROUPS)):
            if place == dealer.labels:
                first_labels[place], dealer.labels = lane.label, place + 1
            if first_labels[place] == lane.label:
                lane.group = place * spacing
                return
        lane.group = scrambled(scrambled(lane.label)) >> np.uint64(59)
    elif is_new:
        dealer.episodes += 1
        at_random = np.int64(scrambled(scrambled(dealer.episodes)) >> np.uint64(59))
        lane.group = dealer.episodes * spacing if dealer.episodes < FEWEST_GROUPS else at_random
    else:
        lane.group = dealer.latest = (lane.group + 1) % FINE_GROUPS
        dealer.blocked += lane.block


@leaf
def _forget(dealer: Any, buckets: Array, half_life: float) -> None:
    """With a half-life, it is a trajectory's share of the recent rows that counts."""
    if dealer.rows > max(4 * half_life, _BUCKETS):
        dealer.rows, dealer.blocked = dealer.rows / 2, dealer.blocked / 2
        for place in range(len(buckets)):
            buckets[place].rows /= 2
            buckets[place].before /= 2
