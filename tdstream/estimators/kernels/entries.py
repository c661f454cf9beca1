"""A sparse A: a hash table of the entries that data has touched, which knows which ones changed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.kernels.jit import NO, Buffers, home, kernel, leaf, new_buffers, part
from tdstream.estimators.kernels.prefetch import prefetch

# A key is 1 | group | column | row, so that 0 means an empty place. Above them, one bit marks a change.
INDEX_BITS = 28
_PRESENT = 1 << 60
_CHANGED = 1 << 61
_BLOCK = 64  # places that share one mark, so that finding changes need not read the whole table
# The table's buffers. A key and its value lie side by side, in one cache line.
_PAIRS, _MARKS, _COUNT = 0, 1, 2
_LOOK_AHEAD = 24


class Pending(NamedTuple):
    """Additions on their way in. Made in runs, their cache misses overlap."""

    keys: Array
    values: Floats


class Entries:
    def __init__(self) -> None:
        self.table: Buffers = _new_table()

    def read(self, changed_only: bool = False, mark_saved: bool = False) -> tuple[Array, Floats]:
        return _read(self.table, changed_only, mark_saved)

    def restore(self, keys: Array, values: Floats) -> None:
        self.reserve(len(keys))
        _merge(self.table, np.array(keys), np.array(values), True)

    def reserve(self, more: int) -> None:
        """Kernels can grow the table too, but NumPy's memory has huge pages, which halve the cost of a miss."""
        if size := _size_for(self.table, more):
            _rehash(self.table, np.zeros(2 * size))

    def add(self, other: Entries, factor: float) -> None:
        keys, values = other.read()
        self.reserve(len(keys))
        _merge(self.table, keys, values * factor, False)

    def scale(self, factor: float) -> None:
        _scale(self.table, factor)

    def copy(self) -> Entries:
        twin = Entries()
        twin.table = _copy(self.table)
        return twin

    def triples(self) -> tuple[Array, Array, Array, Floats]:
        """Group, row, column and value of every entry."""
        keys, values = self.read()
        mask = (1 << INDEX_BITS) - 1
        groups = ((keys ^ _PRESENT) >> 2 * INDEX_BITS).astype(np.uint8)
        return groups, (keys & mask).astype(np.int32), (keys >> INDEX_BITS & mask).astype(np.int32), values


@leaf
def column_key(group: int, column: int) -> int:
    """Add a row to this to get an entry's key."""
    return int(_PRESENT | np.int64(group) << 2 * INDEX_BITS | np.int64(column) << INDEX_BITS)


@part
def flush(table: Buffers, pending: Pending, count: int) -> None:
    _merge(table, pending.keys[:count], pending.values[:count], NO)


@kernel
def _new_table() -> Buffers:
    table = new_buffers()
    table.append(np.zeros(2 * 8 * _BLOCK))
    table.append(np.zeros(1))
    table.append(np.zeros(1))
    return table


@kernel
def _merge(table: Buffers, keys: Array, values: Floats, restoring: bool) -> None:
    size = _size_for(table, len(keys))
    if size:
        _rehash(table, np.zeros(2 * size))
    pairs, marks = table[_PAIRS], table[_MARKS].view(np.uint8)
    stored, start, added = pairs.view(np.int64), np.intp(pairs.ctypes.data), 0
    for index, key in enumerate(keys):
        coming = keys[min(index + _LOOK_AHEAD, len(keys) - 1)]
        prefetch(start + 16 * home(coming, len(stored) // 2))
        place = _find(stored, key)
        added += stored[2 * place] == 0
        if restoring:
            stored[2 * place], pairs[2 * place + 1] = key, values[index]
        else:
            stored[2 * place], marks[place // _BLOCK] = key | _CHANGED, 1
            pairs[2 * place + 1] += values[index]
    table[_COUNT][0] += added


@leaf
def _find(stored: Array, key: int) -> Any:
    size = len(stored) // 2
    place = home(key, size)
    while stored[2 * place] != 0 and stored[2 * place] & ~_CHANGED != key:
        place = (place + 1) & (size - 1)
    return place


@kernel
def _size_for(table: Buffers, more: int) -> int:
    """The size to grow to before adding entries, or 0 if there is room."""
    size = present = len(table[_PAIRS]) // 2
    while table[_COUNT][0] + more > size * 0.7:
        size *= 2
    return size if size > present else 0


@kernel
def _rehash(table: Buffers, zeros: Floats) -> None:
    old = table[_PAIRS].view(np.int64)
    table[_PAIRS], table[_MARKS] = zeros, np.zeros(len(zeros) // 2 // _BLOCK // 8)
    stored, marks = table[_PAIRS].view(np.int64), table[_MARKS].view(np.uint8)
    for source in range(0, len(old), 2):
        if old[source]:
            place = _find(stored, old[source] & ~_CHANGED)
            stored[2 * place], stored[2 * place + 1] = old[source], old[source + 1]
            marks[place // _BLOCK] |= old[source] & _CHANGED != 0


@kernel
def _read(table: Buffers, changed_only: bool, mark_saved: bool) -> tuple[Array, Floats]:
    pairs, marks = table[_PAIRS], table[_MARKS].view(np.uint8)
    stored, wanted = pairs.view(np.int64), _CHANGED if changed_only else _PRESENT
    room = int(table[_COUNT][0]) + 1
    keys, values, found = np.empty(room, np.int64), np.empty(room), 0
    for block in range(len(marks)):
        if changed_only and not marks[block]:
            continue
        for place in range(block * _BLOCK, (block + 1) * _BLOCK):
            keys[found], values[found] = stored[2 * place] & ~_CHANGED, pairs[2 * place + 1]
            found += stored[2 * place] & wanted != 0
            if mark_saved:
                stored[2 * place] &= ~_CHANGED
        if mark_saved:
            marks[block] = 0
    return keys[:found], values[:found]


@kernel
def _scale(table: Buffers, factor: float) -> None:
    pairs, marks = table[_PAIRS], table[_MARKS].view(np.uint8)
    stored = pairs.view(np.int64)
    for place in range(len(pairs) // 2):
        if pairs[2 * place + 1] != 0:
            pairs[2 * place + 1] *= factor
            stored[2 * place] |= _CHANGED
            marks[place // _BLOCK] = 1


@kernel
def _copy(table: Buffers) -> Buffers:
    twin = new_buffers()
    for buffer in table:
        twin.append(buffer.copy())
    return twin
