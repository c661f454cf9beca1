"""Sums over state-action features, block by block: φ(s, a) is never built."""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.kernels.blas import add_product
from tdstream.estimators.kernels.entries import Pending, flush
from tdstream.estimators.kernels.jit import ZERO, Buffers, kernel, value_at
from tdstream.estimators.kernels.scan_sparse import add_row
from tdstream.estimators.kernels.vectors import add_features
from tdstream.features.base import Rows

UNDECIDED = -1
_TIE = 1e-9  # a smaller gain, beside the values, is rounding, and would flip ties for ever
_BLOCK_ROWS = 256
_PENDING = 8192


@kernel
def add_dense_pairs(
    table: Floats,
    left: Floats,
    right: Floats,
    order: Array,
    group: Array,
    action: Array,
    other: Array,
    weight: Floats,
    call: Array,
) -> None:
    """For the k-th row of `order`: A[block action, block other[k]] += weight[k] · left rightᵀ.

    `order` must keep rows of the same group, action and other action together.
    """
    size = left.shape[1]
    lefts, rights, filled = np.empty((_BLOCK_ROWS, size)), np.empty((_BLOCK_ROWS, size)), ZERO
    for index, row in enumerate(order):
        for feature in range(size):
            lefts[filled, feature], rights[filled, feature] = weight[index] * left[row, feature], right[row, feature]
        filled += 1
        coming = min(index + 1, len(order) - 1)
        same = group[order[coming]] == group[row] and action[order[coming]] == action[row]
        if filled == _BLOCK_ROWS or coming == index or not same or other[coming] != other[index]:
            add_product(table[group[row]], other[index] * size, action[row] * size, rights, lefts, filled, call)
            filled = ZERO


@kernel
def add_sparse_pairs(
    table: Floats, entries: Buffers, dense: bool, size: int, left: Rows, right: Rows,
    order: Array, group: Array, action: Array, other: Array, weight: Floats,
) -> None:  # fmt: skip
    """As `add_dense_pairs`, for `size` sparse features."""
    room = 0 if dense else _PENDING + left.indices.shape[1]
    pending, count = Pending(np.empty(room, np.int64), np.empty(room)), ZERO
    for index, row in enumerate(order):
        for active in range(right.indices.shape[1]):
            column, factor = (
                other[index] * size + right.indices[row, active],
                weight[index] * value_at(right, row, active),
            )
            count = add_row(table, pending, count, group[row], column, factor, left, row, action[row] * size)
            if count >= _PENDING:
                flush(entries, pending, count)
                count = ZERO
    flush(entries, pending, count)


@kernel
def add_rewards(
    table: Floats, size: int, rows: Rows, rewards: Floats, group: Array, action: Array, gain: Floats
) -> None:
    """b += gain · φ(s, a) r, and the same for Σ φ²."""
    first = table.shape[1] - 1 - rewards.shape[1]
    for row in range(len(rewards)):
        sums, start = table[group[row]], action[row] * size
        for signal in range(rewards.shape[1]):
            if rewards[row, signal] != 0:
                add_features(rows, row, gain[row] * rewards[row, signal], sums[first + signal, start:])
        mass = sums[-1, start:]
        if rows.indices.shape[1]:
            for active in range(rows.indices.shape[1]):
                mass[rows.indices[row, active]] += gain[row] * value_at(rows, row, active) ** 2
        else:
            for feature in range(size):
                mass[feature] += gain[row] * rows.values[row, feature] ** 2


@kernel
def better_actions(q: Floats, choices: Array, pull: Floats) -> tuple[Array, Array]:
    """The rows that bootstrap and whose best action beats their present one, and those actions."""
    rows, actions, found = np.empty(len(q), np.int64), np.empty(len(q), np.int64), 0
    for row in range(len(q)):
        best, top = 0, q[row, 0]
        for action in range(1, q.shape[1]):
            best, top = (action if q[row, action] > top else best), max(top, q[row, action])
        gains = choices[row] == UNDECIDED or top - q[row, choices[row]] > _TIE * abs(top)
        rows[found], actions[found] = row, best
        found += gains & (pull[row] != 0)
    return rows[:found], actions[:found]
