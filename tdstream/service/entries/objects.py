"""Named states from parsed JSON, as plain entries and HTTP bring them.

NumPy is given no list to make sense of: it would nest as deep as the input, and pad every cell to the longest text.
"""

from collections.abc import Collection, Iterator
from itertools import chain
from operator import itemgetter
from types import NoneType
from typing import Any

import numpy as np

from tdstream.data.named import Field, NamedState
from tdstream.data.numbers import Array, Floats
from tdstream.errors import InputError

Columns = dict[str, list[Any]]

_NUMBERS = frozenset({float, int, bool, NoneType})


def keys_of(named: NamedState, given: Collection[str], role: str) -> Iterator[tuple[str, Field]]:
    """Those of the given keys that make up the state. A vector may come as a key for each of its numbers."""
    for field in named.fields:
        if field.name in given:
            yield field.name, field
            continue
        spellings = (field.parts, [f"{field.name}_{place}" for place in range(field.width)]) if field.size else ()
        if not (parts := next((parts for parts in spellings if all(part in given for part in parts)), None)):
            raise _lacking(field.name, role, None)
        yield from ((part, Field(part)) for part in parts)


def columns_of(named: NamedState, objects: list[Any], role: str) -> Columns:
    """From one object for each state."""
    for row, given in enumerate(objects) if set(map(type, objects)) != {dict} else ():
        if type(given) is not dict:
            names = ", ".join(list(named.places)[:12])
            raise InputError(f"expected a JSON object with {names}", row=row, column=role)
    keys = [key for key, _ in keys_of(named, objects[0] if objects else named.places, role)]
    try:
        return {key: list(map(itemgetter(key), objects)) for key in keys}
    except KeyError as error:
        (key,) = error.args
        raise _lacking(key, role, next(row for row, given in enumerate(objects) if key not in given)) from None


def normal_states(named: NamedState, columns: Columns, role: str) -> Floats:
    """The checked normal form of columns of one length."""
    arrays = {key: _array(field, columns[key], f"{role}.{key}") for key, field in keys_of(named, columns, role)}
    return named.check(arrays, role)


def _lacking(key: str, role: str, row: int | None) -> InputError:
    return InputError("it is absent; give null for a value that is missing", row=row, column=f"{role}.{key}")


def _array(field: Field, cells: list[Any], column: str) -> Array:
    if field.is_label:
        return np.fromiter(cells, object, len(cells))
    if field.size:
        gap = [None] * field.size
        cells = [gap if cell is None else cell for cell in cells]
        for row, cell in enumerate(cells):
            if type(cell) is not list or len(cell) != field.size:
                raise InputError(f"expected a list of {field.size} numbers", row=row, column=column)
        cells = list(chain.from_iterable(cells))
    for place, cell in enumerate(cells) if not _NUMBERS.issuperset(map(type, cells)) else ():
        if type(cell) not in _NUMBERS:
            found = repr(cell[:60]) if type(cell) is str else "a list" if type(cell) is list else "an object"
            raise InputError(f"expected a number or null, got {found}", row=place // field.width, column=column)
    numbers = np.fromiter(cells, np.float64, len(cells))
    return numbers.reshape(-1, field.size) if field.size else numbers
