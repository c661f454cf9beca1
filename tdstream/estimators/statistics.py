"""The sums of least squares, A and b, kept apart for each group of episodes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.kernels.entries import Entries
from tdstream.estimators.kernels.jit import Buffers, aligned_zeros
from tdstream.estimators.layout import Layout


class Statistics:
    """`table[g]` holds the columns of A (if it is dense), then those of b, then Σ φ²: each as one row of K numbers.

    That way one matrix product adds to A and b together, and a sparse φ adds to whole rows.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._b_starts = layout.unknowns if layout.dense else 0
        self.table = aligned_zeros(layout.groups, self._b_starts + layout.signals + 1, layout.unknowns)
        self.entries = Entries()

    @property
    def b(self) -> Floats:
        """(G, R, K)"""
        return self.table[:, self._b_starts : -1]

    @property
    def mass(self) -> Floats:
        """(G, K)"""
        return self.table[:, -1]

    def matrices(self) -> tuple[Any, Callable[[Floats], Floats]]:
        """A new array with the whole of A, and a function that multiplies (G, R, K) vectors by each group's part."""
        if self.layout.dense:
            parts = self.table[:, : self._b_starts]
            flat = self.table.reshape(len(parts), -1)[:, : parts[0].size]
            return (np.ones(len(parts)) @ flat).reshape(parts[0].shape).T, lambda vectors: vectors @ parts
        groups, rows, columns, values = self.entries.triples()
        size = self.layout.unknowns

        def multiply(vectors: Floats) -> Floats:
            offsets = groups.astype(np.int64) * size
            blocks = sparse.coo_array((values, (rows + offsets, columns + offsets)), (len(vectors) * size,) * 2)
            product = blocks @ vectors.transpose(0, 2, 1).reshape(len(vectors) * size, -1)
            return np.asarray(product.reshape(len(vectors), size, -1).transpose(0, 2, 1))

        return sparse.csr_array((values, (rows, columns)), (size, size)), multiply

    def entries_with_room(self, indices: Array) -> Buffers:
        """The hash table, grown for what such rows add at the least."""
        if not self.layout.dense:
            self.entries.reserve(2 * indices.size)
        return self.entries.table

    def copy(self) -> Statistics:
        twin = copy.copy(self)
        twin.table, twin.entries = self.table.copy(), self.entries.copy()
        return twin

    def scale(self, factor: float) -> None:
        self.table *= factor
        self.entries.scale(factor)

    def add(self, other: Statistics, factor: float) -> None:
        for mine, theirs in zip(self.table, other.table, strict=True):
            mine += theirs * factor
        self.entries.add(other.entries, factor)
