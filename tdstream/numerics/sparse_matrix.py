"""A sparse A: a hash table of the entries that data has touched, which knows which ones changed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.jit import kernel, leaf, part
from tdstream.jit.primitives import Buffers, new_buffers, prefetch
from tdstream.numerics.hashing import find, first_place

# From its highest bit, a key is: changed | 1 | group | column | row.
_INDEX_BITS = 28
_PRESENT, _CHANGED = 1 << 60, 1 << 61
_BLOCK = 64  # places that share one mark, so that finding changes need not read the whole table
_PAIRS, _MARKS, _COUNT = 0, 1, 2  # the table's buffers
_LOOK_AHEAD = 24
_FULLEST = 0.7
QUEUE_LENGTH = 8192


class Queue(NamedTuple):
    """Additions on their way into the table. Made in runs, their cache misses overlap."""

    keys: Array
    values: Floats
    length: Array


class SparseMatrix:
    """One matrix for each of up to 16 groups."""

    def __init__(self) -> None:
        self.table: Buffers = _new_table()

    def __len__(self) -> int:
        return int(_count(self.table))

    def read(self, changed_only: bool = False) -> tuple[Array, Floats]:
        """The keys and values of all entries, or of those that changed since `mark_saved`."""
        return _read(self.table, changed_only)

    def mark_saved(self) -> None:
        _mark_saved(self.table)

    def restore(self, keys: Array, values: Floats) -> None:
        self.reserve(len(keys))
        _merge_now(self.table, np.array(keys), np.array(values), True)

    def reserve(self, more: int) -> None:
        """Kernels can grow the table too, but NumPy's memory has huge pages, which halve the cost of a miss."""
        if size := _size_now(self.table, more):
            _rehash_now(self.table, np.zeros(2 * size))

    def add(self, other: SparseMatrix, factor: float) -> None:
        keys, values = other.read()
        self.reserve(len(keys))
        _merge_now(self.table, keys, values * factor, False)

    def scale(self, factor: float) -> None:
        _scale(self.table, factor)

    def copy(self) -> SparseMatrix:
        twin = SparseMatrix()
        twin.table = _copy(self.table)
        return twin

    def entries(self) -> tuple[Array, Array, Array, Floats]:
        """The group, row, column and value of every entry."""
        keys, values = self.read()
        mask = (1 << _INDEX_BITS) - 1
        groups = ((keys ^ _PRESENT) >> 2 * _INDEX_BITS).astype(np.uint8)
        return groups, (keys & mask).astype(np.int32), (keys >> _INDEX_BITS & mask).astype(np.int32), values


def table_bytes(entries: int) -> int:
    """The size of the table that holds so many entries."""
    return 16 << int(entries / _FULLEST).bit_length()


@part
def new_queue(room: int) -> Queue:
    return Queue(np.empty(room, np.int64), np.empty(room), np.zeros(1, np.int64))


@leaf
def column_key(group: int, column: int) -> int:
    """Add a row to this to get an entry's key."""
    return int(_PRESENT | np.int64(group) << 2 * _INDEX_BITS | np.int64(column) << _INDEX_BITS)


@part
def flush(table: Buffers, queue: Queue) -> None:
    _merge(table, queue.keys[: queue.length[0]], queue.values[: queue.length[0]], False)
    queue.length[0] = 0


@kernel
def _new_table() -> Buffers:
    table = new_buffers()
    table.append(np.zeros(2 * 8 * _BLOCK))
    table.append(np.zeros(1))
    table.append(np.zeros(1))
    return table


@kernel
def _count(table: Buffers) -> float:
    return float(table[_COUNT][0])


@part
def _views(table: Buffers) -> tuple[Array, Floats, Array]:
    """The pairs as whole numbers and as floats, and the marks. A key and its value share a cache line."""
    pairs = table[_PAIRS].reshape(-1, 2)
    return pairs.view(np.int64), pairs, table[_MARKS].view(np.uint8)


@part
def _merge(table: Buffers, keys: Array, values: Floats, restoring: bool) -> None:
    size = _size_for(table, len(keys))
    if size:
        _rehash(table, np.zeros(2 * size))
    stored, pairs, marks = _views(table)
    added = 0
    for index, key in enumerate(keys):
        prefetch(pairs, 16 * first_place(stored, keys[min(index + _LOOK_AHEAD, len(keys) - 1)]))
        place = find(stored, key, _CHANGED)
        added += stored[place, 0] == 0
        if restoring:
            stored[place, 0], pairs[place, 1] = key, values[index]
        else:
            stored[place, 0], marks[place // _BLOCK] = key | _CHANGED, 1
            pairs[place, 1] += values[index]
    table[_COUNT][0] += added


@part
def _size_for(table: Buffers, more: int) -> int:
    """The size to grow to before adding entries, or 0 if there is room."""
    size = present = len(table[_PAIRS]) // 2
    while table[_COUNT][0] + more > size * _FULLEST:
        size *= 2
    return size if size > present else 0


@part
def _rehash(table: Buffers, zeros: Floats) -> None:
    old = _views(table)[0]
    table[_PAIRS], table[_MARKS] = zeros, np.zeros(len(zeros) // 2 // _BLOCK // 8)
    stored, _, marks = _views(table)
    for source in range(len(old)):
        if old[source, 0]:
            place = find(stored, old[source, 0] & ~_CHANGED, _CHANGED)
            stored[place, 0], stored[place, 1] = old[source, 0], old[source, 1]
            marks[place // _BLOCK] |= old[source, 0] & _CHANGED != 0


_merge_now, _size_now, _rehash_now = kernel(_merge), kernel(_size_for), kernel(_rehash)


@kernel
def _read(table: Buffers, changed_only: bool) -> tuple[Array, Floats]:
    stored, pairs, marks = _views(table)
    room, wanted = int(table[_COUNT][0]) + 1, _CHANGED if changed_only else _PRESENT
    keys, values, found = np.empty(room, np.int64), np.empty(room), 0
    for block in range(len(marks)):
        for place in range(block * _BLOCK, (block + 1) * _BLOCK if marks[block] or not changed_only else 0):
            keys[found], values[found] = stored[place, 0] & ~_CHANGED, pairs[place, 1]
            found += stored[place, 0] & wanted != 0
    return keys[:found], values[:found]


@kernel
def _mark_saved(table: Buffers) -> None:
    stored, _, marks = _views(table)
    for block in range(len(marks)):
        for place in range(block * _BLOCK, (block + 1) * _BLOCK if marks[block] else 0):
            stored[place, 0] &= ~_CHANGED
        marks[block] = 0


@kernel
def _scale(table: Buffers, factor: float) -> None:
    stored, pairs, marks = _views(table)
    for place in range(len(pairs)):
        if pairs[place, 1] != 0:
            pairs[place, 1] *= factor
            stored[place, 0] |= _CHANGED
            marks[place // _BLOCK] = 1


@kernel
def _copy(table: Buffers) -> Buffers:
    twin = new_buffers()
    for buffer in table:
        twin.append(buffer.copy())
    return twin
