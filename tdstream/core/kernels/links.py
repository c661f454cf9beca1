"""Which rows of a batch follow which. This looks at the batch alone, and changes nothing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.core.kernels.jit import home, kernel, leaf
from tdstream.core.transitions import Array
from tdstream.features.base import Floats


class Links(NamedTuple):
    """For n rows in L lanes. φ(s') of a row is φ(s) of the row that follows it, so only `tails` need their own."""

    lane: Array  # (n,) numbered by first appearance
    after: Array  # (n,) the lane's next row, or -1
    following: Array  # (n,) where φ(s') is: a later row; n + k for the k-th tail; the row itself if terminated
    starts: Array  # (n,) the trace starts anew; `Lanes` settles this for each lane's first row
    ends: Array  # (n,) terminated or truncated
    tails: Array  # rows that bootstrap from a state which no later row starts from
    first: Array  # (L,)
    last: Array  # (L,)
    labels: Array  # (L,)
    cuts: int


@kernel
def link(states: Floats, next_states: Floats, terminated: Array, ends: Array, labels: Array) -> Links:
    """`labels` is empty if there is one lane."""
    count = len(states)
    lane, first = _number_lanes(labels, count)
    last = np.full(len(first), -1, np.int32)
    after, following = np.full(count, -1, np.int32), np.full(count, -1, np.int32)
    starts, cuts = np.zeros(count, np.bool_), 0
    for row in range(count):
        before = last[lane[row]]
        last[lane[row]] = row
        if before < 0:
            continue
        after[before] = row
        if not ends[before] and _same(next_states, before, states, row):
            following[before] = row
        else:
            starts[row] = True
            cuts += not ends[before]
    tails, found = np.empty(count, np.int32), 0
    for row in range(count):
        if following[row] < 0:
            following[row] = row if terminated[row] else count + found
            tails[found] = row
            found += not terminated[row]
    lane_labels = np.zeros(len(first), np.int64)
    for index in range(len(first) if len(labels) else 0):
        lane_labels[index] = labels[first[index]]
    return Links(lane, after, following, starts, ends, tails[:found], first, last, lane_labels, cuts)


@leaf
def _same(these: Floats, this: int, those: Floats, that: int) -> bool:
    differing = 0
    for place in range(these.shape[1]):
        differing += these[this, place] != those[that, place]
    return differing == 0


@kernel
def _number_lanes(labels: Array, count: int) -> tuple[Array, Array]:
    lane = np.zeros(count, np.uint32)
    if len(labels) == 0:
        return lane, np.zeros(1, np.int32)
    size = 2
    while size < 2 * count:
        size *= 2
    table, first, lanes = np.full(size, -1, np.int32), np.empty(count, np.int32), 0
    for row in range(count):
        if row and labels[row] == labels[row - 1]:
            lane[row] = lane[row - 1]
            continue
        place = home(labels[row], size)
        while table[place] >= 0 and labels[first[table[place]]] != labels[row]:
            place = (place + 1) & (size - 1)
        if table[place] < 0:
            table[place], first[lanes] = lanes, row
            lanes += 1
        lane[row] = table[place]
    return lane, first[:lanes]


@leaf
def continues(links: Links, row: int) -> bool:
    """Whether a later row of this batch carries on the row's trace."""
    return bool(row < links.following[row] < len(links.following))
