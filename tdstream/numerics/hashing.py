"""The one hash table: an array of (key, value) pairs with linear probing. Key 0 marks an empty place."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.numbers import Array
from tdstream.jit import leaf, part

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LABEL_MASK = 0x2545F4914F6CDD1D


@leaf
def scrambled(number: Any) -> np.uint64:
    mixed = np.uint64(number) * GOLDEN
    return np.uint64((mixed ^ (mixed >> np.uint64(32))) * GOLDEN)


@leaf
def first_place(table: Array, key: int) -> int:
    """Where a key's search starts. The table's length is a power of two."""
    return int(np.int64(scrambled(key) >> np.uint64(24)) & (len(table) - 1))


@leaf
def find(table: Array, key: int, flags: int) -> int:
    """The place that holds `key`, or the empty one where it belongs. Stored keys may have the bits of `flags` set."""
    place = first_place(table, key)
    while table[place, 0] != 0 and table[place, 0] & ~flags != key:
        place = (place + 1) & (len(table) - 1)
    return place


@leaf
def label_key(label: int) -> int:
    """A label may be 0, and a key may not."""
    return label ^ _LABEL_MASK if label != _LABEL_MASK else label


@part
def new_table(keys: int) -> Array:
    """An empty table that `keys` keys fill by half at most."""
    size = 2
    while size < 2 * keys:
        size *= 2
    return np.zeros((size, 2), np.int64)
