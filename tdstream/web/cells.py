"""Turns JSON lists into arrays, at about the speed of the parser."""

import struct
from itertools import starmap
from typing import Any

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.web.limits import MOST_LABEL_CHARACTERS


def column(cells: list[Any], name: str) -> Array | list[Any]:
    """An array if the cells are all numbers, or all rows of as many numbers. The core judges any others."""
    try:
        return _rows(cells) if cells and isinstance(cells[0], list) else _numbers(cells)
    except (struct.error, TypeError):
        return plain_column(cells, name)


def _rows(cells: list[Any]) -> Array:
    width = len(cells[0])
    return np.ndarray((len(cells), width), np.float64, b"".join(starmap(struct.Struct(f"{width}d").pack, cells)))


def _numbers(cells: list[Any]) -> Array:
    try:
        return np.frombuffer(struct.pack(f"{len(cells)}q", *cells), np.int64)
    except struct.error:
        return np.frombuffer(struct.pack(f"{len(cells)}d", *cells), np.float64)


def plain_column(cells: list[Any], name: str) -> Array | list[Any]:
    """Refuses what NumPy must not see: it would nest as deep as the input, and pad every cell to the longest text."""
    for row, cell in enumerate(cells):
        if not _is_plain(cell):
            problem = f"expected a number, a list of numbers, or a label of up to {MOST_LABEL_CHARACTERS} characters"
            raise InputError(problem, row=row, column=name)
    return cells if list in set(map(type, cells)) else np.array(cells, object)


def _is_plain(cell: Any) -> bool:
    if isinstance(cell, list):
        return all(item is None or isinstance(item, int | float) for item in cell)
    return len(cell) <= MOST_LABEL_CHARACTERS if isinstance(cell, str) else not isinstance(cell, dict)
