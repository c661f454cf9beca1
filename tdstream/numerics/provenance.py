"""Checksums by which two models are known to have read the same rows, and to have dealt them to the same groups.

They are sums over the rows, so they do not depend on order, and add across shards. Ratios and weights are left out,
since those are how two models ask different questions of one log.
"""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.jit import kernel
from tdstream.numerics.groups import FEWEST_GROUPS
from tdstream.numerics.hashing import GOLDEN

_HALF = np.uint64(32)


@kernel
def note_rows(totals: Array, states: Floats, rewards: Floats, terminated: Array, group: Array, groups: int) -> None:
    """Of the states, the first and the last number stand for all."""
    state, reward = states.reshape(-1).view(np.uint64), rewards.reshape(-1).view(np.uint64)
    width, signals, rows, dealt = states.shape[1], rewards.shape[1], np.uint64(0), np.uint64(0)
    joined = np.uint8(2 * (groups > FEWEST_GROUPS))  # four fine groups make one of those that all models have
    for row in range(len(terminated)):
        first, last = state[np.uint64(row * width)], state[np.uint64(row * width + width - 1)]
        mark = first ^ (last >> np.uint64(21)) ^ (reward[np.uint64(row * signals)] >> _HALF)
        mark += np.uint64(terminated[row])
        mark = (mark ^ (mark >> np.uint64(43))) * GOLDEN >> _HALF
        rows += mark
        dealt += mark * np.uint64(group[row] >> joined)
    totals[0].row_sum += np.int64(rows)
    totals[0].group_sum += np.int64(dealt)
