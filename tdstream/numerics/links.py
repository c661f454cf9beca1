"""Which rows of a chunk follow which. This looks at the chunk alone, and changes nothing."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.jit import kernel, leaf, part
from tdstream.jit.primitives import unsigned
from tdstream.numerics.hashing import find, label_key, new_table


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
def link(states: Floats, next_states: Floats, terminated: Array, ends: Array, labels: Array, shifted: bool) -> Links:
    """`labels` is empty if there is one lane. If `shifted`, next_states[n] is the very memory of states[n + 1]."""
    count = len(states)
    lane, first = _number_lanes(labels, count)
    last, after, following = first.copy(), np.empty(count, np.int32), np.empty(count, np.int32)
    starts, tails = np.zeros(count, np.bool_), np.empty(count, np.int32)
    _chain(lane, last, after)
    tailed, cuts = 0, 0
    for row in range(count):
        later = unsigned(after[row])
        joined = after[row] >= 0 and not ends[row]
        if joined and ((shifted and later == row + 1) or _same(next_states, row, states, later)):
            following[row] = later
            continue
        if after[row] >= 0:
            starts[later] = True
        following[row], tails[tailed] = row if terminated[row] else count + tailed, row
        tailed += int(not terminated[row])
        cuts += int(joined)
    lane_labels = np.zeros(len(first), np.int64)
    for index in range(len(first) if len(labels) else 0):
        lane_labels[index] = labels[first[index]]
    return Links(lane, after, following, starts, ends, tails[:tailed], first, last, lane_labels, cuts)


@leaf
def _chain(lane: Array, last: Array, after: Array) -> None:
    """Point each row at its lane's next. `last` comes in as each lane's first row."""
    for row in range(len(after)):
        after[row] = row + 1
    for row in range(1, len(after) if len(last) > 1 else 0):
        if lane[row] != lane[row - 1]:
            last[lane[row - 1]] = row - 1
            if last[lane[row]] != row:
                after[last[lane[row]]] = row
    last[lane[-1]] = len(after) - 1
    for row in last:
        after[row] = -1


@leaf
def _same(these: Floats, this: int, those: Floats, that: int) -> bool:
    differing = 0
    for place in range(these.shape[1]):
        one, other = these[this, place], those[that, place]
        differing += (one != other) & ((one == one) | (other == other))  # two missing numbers are the same
    return differing == 0


@part
def _number_lanes(labels: Array, count: int) -> tuple[Array, Array]:
    lane = np.zeros(count, np.uint32)
    if len(labels) == 0:
        return lane, np.zeros(1, np.int32)
    changes = 1
    for row in range(1, count):
        changes += labels[row] != labels[row - 1]
    table, first, lanes = new_table(changes), np.empty(changes, np.int32), 0
    for row in range(count):
        if row and labels[row] == labels[row - 1]:
            lane[row] = lane[row - 1]
            continue
        key = label_key(labels[row])
        place = find(table, key, 0)
        if table[place, 0] == 0:
            table[place, 0], table[place, 1], first[lanes] = key, lanes, row
            lanes += 1
        lane[row] = table[place, 1]
    return lane, first[:lanes]


@leaf
def continues(links: Links, row: int) -> bool:
    """Whether a later row of this chunk carries on the row's trace."""
    return bool(row < links.following[row] < len(links.following))


@leaf
def run_end(links: Links, start: int, limit: int) -> int:
    """The first row after `start` that is of another lane or starts a new trace, or else `limit`."""
    end = start + 1
    while end < limit and links.lane[unsigned(end)] == links.lane[start] and not links.starts[unsigned(end)]:
        end += 1
    return end
