"""Sums over state-action features, block by block: φ(s, a) is never built."""

from __future__ import annotations

import numpy as np

from tdstream.core.kernels.entries import Pending, flush
from tdstream.core.kernels.jit import Buffers, add_product, kernel, value_at
from tdstream.core.kernels.scan_sparse import add_row
from tdstream.core.transitions import Array
from tdstream.features.base import Floats, Rows

_BLOCK_ROWS = 256
_PENDING = 8192


@kernel
def add_dense_pairs(
    table: Floats, left: Floats, right: Floats, order: Array, group: Array, action: Array, other: Array, weight: Floats
) -> None:
    """For the k-th row of `order`: A[block action, block other[k]] += weight[k] · left rightᵀ.

    `order` must keep rows of the same group, action and other action together.
    """
    size, call = left.shape[1], np.empty(8, np.int32)
    lefts, rights, filled = np.empty((_BLOCK_ROWS, size)), np.empty((_BLOCK_ROWS, size)), 0
    for index, row in enumerate(order):
        for feature in range(size):
            lefts[filled, feature], rights[filled, feature] = weight[index] * left[row, feature], right[row, feature]
        filled += 1
        coming = min(index + 1, len(order) - 1)
        same = group[order[coming]] == group[row] and action[order[coming]] == action[row]
        if filled == _BLOCK_ROWS or coming == index or not same or other[coming] != other[index]:
            add_product(table[group[row]], other[index] * size, action[row] * size, rights, lefts, filled, call)
            filled = 0


@kernel
def add_sparse_pairs(
    table: Floats, entries: Buffers, dense: bool, size: int, left: Rows, right: Rows,
    order: Array, group: Array, action: Array, other: Array, weight: Floats,
) -> None:  # fmt: skip
    """As `add_dense_pairs`, for `size` sparse features."""
    room = 0 if dense else _PENDING + left.indices.shape[1]
    pending, count = Pending(np.empty(room, np.int64), np.empty(room)), 0
    for index, row in enumerate(order):
        for active in range(right.indices.shape[1]):
            column, factor = (
                other[index] * size + right.indices[row, active],
                weight[index] * value_at(right, row, active),
            )
            count = add_row(table, pending, count, group[row], column, factor, left, row, action[row] * size)
            if count >= _PENDING:
                flush(entries, pending, count)
                count = 0
    flush(entries, pending, count)


@kernel
def add_rewards(
    table: Floats, size: int, rows: Rows, rewards: Floats, group: Array, action: Array, gain: Floats
) -> None:
    """b += gain · φ(s, a) r, and the same for Σ φ²."""
    signals, sparse = rewards.shape[1], rows.indices.shape[1] > 0
    first = table.shape[1] - 1 - signals
    for row in range(len(rewards)):
        for active in range(rows.indices.shape[1] if sparse else size):
            feature = np.uint64(action[row] * size + (rows.indices[row, active] if sparse else active))
            value = value_at(rows, row, active)
            table[group[row], first + signals, feature] += gain[row] * value * value
            for signal in range(signals):
                table[group[row], first + signal, feature] += gain[row] * value * rewards[row, signal]
