"""Columns that lie inside a state of dicts, tuples and arrays, such as a Gymnasium observation.

A column's name is its path. "arm/0/joints[2]" is `state["arm"][0]["joints"][2]`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import numpy as np

from tdstream.data.numbers import Array

_IN_TUPLE = re.compile(r"\d+($|[/[])")
_INDEXED = re.compile(r"(.+)\[(\d+(?:,\d+)*)\]")


@cache
def place_in_array(name: str) -> tuple[str, tuple[int, ...]]:
    """For grid[1,2] it gives grid and (1, 2). A name without brackets has an empty place."""
    found = _INDEXED.fullmatch(name)
    return (found[1], tuple(map(int, found[2].split(",")))) if found else (name, ())


def as_tuples(states: Any, names: Collection[str]) -> Any | None:
    """One tuple or a list of them, if the states come so and every name starts with a place in a tuple."""
    if not (isinstance(states, list | tuple) and states and all(map(_IN_TUPLE.match, names))):
        return None
    if isinstance(states[0], tuple) and (isinstance(states, list) or not any(name[:2] == "0/" for name in names)):
        return list(states)
    return states if isinstance(states, tuple) else None


def nested_column(states: Any, name: str) -> Array | None:
    """Of one state, a list of them, or one whose parts are columns. None if they have no such part."""
    path, place = place_in_array(name)
    try:
        part: Any = np.asarray(_part(states, path))
        return np.asarray(part[..., *place])
    except (LookupError, ValueError):
        return None


def _part(value: Any, path: str) -> Any:
    if not path:
        return value
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [_part(row, path) for row in value]
    parts: dict[Any, Any] = {}
    if isinstance(value, Mapping):
        parts = dict(value)
    elif isinstance(value, tuple):
        parts = dict(enumerate(value))
    elif isinstance(value, np.ndarray | np.void):
        parts = {key: value[key] for key in value.dtype.names or ()}
    for key, part in parts.items():
        if path == str(key) or path.startswith(f"{key}/"):
            return _part(part, path[len(str(key)) + 1 :])
    raise LookupError
