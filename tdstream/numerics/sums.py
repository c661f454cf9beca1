"""The sums of least squares, A and b, kept apart for each group of the jackknife."""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array, Floats
from tdstream.features.base import Rows
from tdstream.jit import aside, disjoint, kernel, leaf
from tdstream.jit.primitives import Buffers, add_product, aligned_zeros, unsigned
from tdstream.numerics import memory
from tdstream.numerics.layout import Layout, group_bytes
from tdstream.numerics.sparse_matrix import Queue, SparseMatrix, column_key, table_bytes
from tdstream.numerics.traces import Trace, add_trace
from tdstream.numerics.vectors import add_features, add_squares, value_at

_COPIES = 3  # the live one, the one that checkpoints compare with, and the one being solved
_SPARSE_COPIES = 6  # a hash table is also copied as it grows, and read out and converted for each solve
_NARROW = 32  # with so few features, BLAS spends a third of its time packing them, and a plain loop is faster
_NARROWEST_PART, _WIDEST_SPLIT, _LEAST_SPLIT_WORK = 40, 768, 3e7


class Blocks(NamedTuple):
    """Dense rows that wait for their product, by group. They add to the k rows of A and b from `start` on."""

    start: int
    left: Floats  # (G, B, k)
    right: Floats  # (G, B, K + R)
    filled: Array  # (G,)
    spare: Floats  # (2, K) stand in for columns past the last


class Sums:
    """`table[g]` holds the columns of A (if it is dense), then those of b, then Σ φ²: each as one row of K numbers.

    That way one matrix product adds to A and b together, and a sparse φ adds to whole rows.
    """

    def __init__(self, unknowns: int, signals: int, layout: Layout) -> None:
        self.check_memory(unknowns, signals, layout)
        self.dense = layout.dense
        self.table = aligned_zeros(layout.groups, unknowns * layout.dense + signals + 1, unknowns)
        self.sparse = SparseMatrix()
        self.shortfall = np.zeros((2, unknowns))  # Σ (1 − ρ) φ, and the sum of its squares
        self.ended = np.zeros(unknowns, np.bool_)  # features of the rows that terminated
        self._b_starts = unknowns * layout.dense
        self._blocks: list[Blocks] = []

    @staticmethod
    def check_memory(unknowns: int, signals: int, layout: Layout) -> None:
        size = group_bytes(unknowns, signals, layout.dense)
        memory.require(size * (layout.groups * _COPIES + 3), f"a model of {unknowns:,} features")

    @property
    def b(self) -> Floats:
        """(G, R, K)"""
        return self.table[:, self._b_starts : -1]

    @property
    def mass(self) -> Floats:
        """(G, K)"""
        return self.table[:, -1]

    def most_parts(self, rows: int) -> int:
        """Into how many it pays to split so many dense rows' product. BLAS shares a wider one well by itself."""
        size = self.table.shape[2]
        return size // _NARROWEST_PART if size <= _WIDEST_SPLIT and rows * size**2 >= _LEAST_SPLIT_WORK else 1

    def blocks(self, parts: int) -> list[Blocks]:
        if len(self._blocks) != parts:
            groups, columns, size = self.table.shape
            rows = 48 if size <= _NARROW else 128 if size <= 256 else 512
            edges = [8 * round(size * part / parts / 8) for part in range(parts)]  # whole cache lines
            self._blocks = [
                Blocks(
                    start,
                    aligned_zeros(groups, rows, stop - start),
                    aligned_zeros(groups, rows, columns - 1),
                    np.zeros(groups, int),
                    aligned_zeros(2, size),
                )
                for start, stop in pairwise([*edges, size])
            ]
        return self._blocks

    def arrays(self) -> Arrays:
        return {"sums": self.table, "shortfall": self.shortfall, "ended": self.ended}

    def matrices(self, among: slice = slice(None)) -> tuple[Any, Callable[[Floats], Floats]]:
        """A new array with the whole of A, and a function that multiplies (G, R, K) vectors by each group's part."""
        if self.dense:
            parts = self.table[among, : self._b_starts]
            flat = self.table[among].reshape(len(parts), -1)[:, : parts[0].size]
            return (np.ones(len(parts)) @ flat).reshape(parts[0].shape).T, lambda vectors: vectors @ parts
        from scipy import sparse

        groups, rows, columns, values = self.sparse.entries()
        size, wanted = self.table.shape[2], range(len(self.table))[among]
        if len(wanted) < len(self.table):
            values = values * ((wanted.start <= groups) & (groups < wanted.stop))

        def multiply(vectors: Floats) -> Floats:
            offsets = groups.astype(np.int64) * size
            blocks = sparse.coo_array((values, (rows + offsets, columns + offsets)), (len(vectors) * size,) * 2)
            product = blocks @ vectors.transpose(0, 2, 1).reshape(len(vectors) * size, -1)
            return np.asarray(product.reshape(len(vectors), size, -1).transpose(0, 2, 1))

        return sparse.csr_array((values, (rows, columns)), (size, size)), multiply

    def diagonals(self) -> Floats:
        """(G, K) each group's part of the diagonal of A."""
        if self.dense:
            return self.table[:, : self._b_starts].diagonal(axis1=1, axis2=2)
        groups, rows, columns, values = self.sparse.entries()
        diagonals, own = np.zeros(self.mass.shape), rows == columns
        np.add.at(diagonals, (groups[own], rows[own]), values[own])
        return diagonals

    def sparse_table(self, phi: Rows) -> Buffers:
        """The hash table, grown for what such rows add at the least."""
        if not self.dense:
            self.sparse.reserve(2 * phi.indices.size)
        return self.sparse.table

    def note_endings(self, phi: Rows, terminated: Array, offsets: Array | None = None) -> None:
        """Only a table has use for this, so only a row's largest feature is noted. `offsets` are of its block."""
        if len(rows := np.flatnonzero(terminated)):
            ending = phi.take(rows)
            places = ending.values.argmax(axis=1) if ending.values.shape[1] else 0
            features = places if ending.dense else ending.indices[np.arange(len(rows)), places]
            self.ended[features if offsets is None else features + offsets[rows]] = True

    def check_growth(self, more: int) -> None:
        """Refuse to go on if a sparse A with `more` entries could no longer be saved and solved."""
        entries = len(self.sparse)
        needed = _SPARSE_COPIES * table_bytes(entries + more) + _COPIES * self.table.nbytes
        memory.require(needed, f"a sparse A that has grown to {entries:,} entries", table_bytes(entries))

    def copy(self) -> Sums:
        twin = copy.copy(self)
        twin.table, twin.sparse, twin.shortfall = self.table.copy(), self.sparse.copy(), self.shortfall.copy()
        twin.ended, twin._blocks = self.ended.copy(), []
        return twin

    def scale(self, factor: float) -> None:
        self.table *= factor
        self.sparse.scale(factor)
        self.shortfall *= [[factor], [factor**2]]

    def add(self, other: Sums, factor: float) -> None:
        for group, theirs in enumerate(other.table):
            self.table[group * len(self.table) // len(other.table)] += theirs * factor
        self.sparse.add(other.sparse, factor)
        self.ended |= other.ended
        self.shortfall += other.shortfall * [[factor], [factor**2]]


@kernel
def add_shortfall(shortfall: Floats, phi: Rows, interest: Floats, gain: Floats) -> None:
    for row in range(len(gain)):
        add_features(shortfall[0], interest[row] - gain[row], phi, row)
        add_squares(shortfall[1], (interest[row] - gain[row]) ** 2, phi, row)


@aside
def multiply_block(table: Floats, blocks: Blocks, group: int) -> None:
    """[A b] += leftᵀ right, for the rows that wait in one group."""
    sums, left, right, count = table[group], blocks.left[group], blocks.right[group], blocks.filled[group]
    blocks.filled[group], last = 0, right.shape[1] - 1
    whole = count - count % 3 if left.shape[1] <= _NARROW else 0
    for row in range(0, whole, 3):
        for column in range(0, last + 1, 3):
            second = sums[unsigned(column + 1)] if column < last else blocks.spare[0]
            third = sums[unsigned(column + 2)] if column + 1 < last else blocks.spare[1]
            _add_three_by_three(sums[unsigned(column)], second, third, left, right, row, column)
    if whole < count:
        add_product(sums, 0, blocks.start, right[whole:], left[whole:], count - whole)


@disjoint
def _add_three_by_three(
    first: Floats, second: Floats, third: Floats, left: Floats, right: Floats, row: int, column: int
) -> None:
    """Add three rows' products to three columns. Those nine factors stay in registers."""
    t, u, v, last = unsigned(row), unsigned(row + 1), unsigned(row + 2), right.shape[1] - 1
    i, j, k = unsigned(column), unsigned(min(column + 1, last)), unsigned(min(column + 2, last))
    a, b = (right[t, i], right[u, i], right[v, i]), (right[t, j], right[u, j], right[v, j])
    c = right[t, k], right[u, k], right[v, k]
    for place in range(len(first)):
        x, y, z = left[t, place], left[u, place], left[v, place]
        first[place] += a[0] * x + a[1] * y + a[2] * z
        second[place] += b[0] * x + b[1] * y + b[2] * z
        third[place] += c[0] * x + c[1] * y + c[2] * z


# In the two functions below, A is in `table` if the queue has no room, and else the queue is the way into it.


@leaf
def add_features_to_column(
    table: Floats, queue: Queue, group: int, column: int, factor: float, rows: Rows, row: int, offset: int
) -> None:
    """A[offset:, column] += factor · φ, for a sparse φ."""
    if len(queue.keys) == 0:
        add_features(table[group, column, offset:], factor, rows, row)
        return
    key, length = column_key(group, column) + offset, queue.length[0]
    for place in range(rows.indices.shape[1]):
        value = factor * value_at(rows, row, place)
        queue.keys[length], queue.values[length] = key + int(rows.indices[row, place]), value
        length += value != 0
    queue.length[0] = length


@leaf
def add_outer(table: Floats, queue: Queue, group: int, factor: float, z: Trace, rows: Rows, row: int) -> None:
    """A += factor · z φᵀ, for a sparse φ."""
    for place in range(rows.indices.shape[1] if factor != 0 else 0):
        column, scale = rows.indices[row, place], factor * value_at(rows, row, place)
        if len(queue.keys) == 0:
            add_trace(table[group, column], scale, z)
            continue
        key, length, scale = column_key(group, column), queue.length[0], scale * z.head[0].scale
        for feature in z.features[: z.head[0].length]:
            value = scale * z.vectors[0, feature]
            queue.keys[length], queue.values[length] = key + int(feature), value
            length += value != 0
        queue.length[0] = length
