"""Entries of one transition each, in text fields, as any Redis client can XADD them. Parsed a column at a time."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from tdstream.core.shape import Shape
from tdstream.core.transitions import COLUMNS, Array, Transitions, lane_id
from tdstream.errors import InputError
from tdstream.store.log import Fields

_KNOWN = frozenset(name.encode() for name in (*COLUMNS, "writer", "sequence"))
_FLAGS = {
    spell(word): truth
    for truth, words in ((False, (b"0", b"0.0", b"false")), (True, (b"1", b"1.0", b"true")))
    for word in words
    for spell in (bytes.lower, bytes.title, bytes.upper)
}


def parse(entries: Sequence[Fields], shape: Shape) -> Transitions:
    """Still to be checked against the shape. The error describes one entry exactly only when given one."""
    present: set[bytes] = set().union(*entries)
    if unknown := present - _KNOWN:
        raise InputError(f"unknown field {_shown(min(unknown))}; the fields are {', '.join(COLUMNS)}, writer, sequence")
    columns: dict[str, Array] = {}
    for name in ("terminated", "truncated"):
        if name.encode() in present:
            columns[name] = _flags(_texts(entries, name, b"0"), name)
    for name in ("duration", "ratio"):
        if name.encode() in present:
            columns[name] = _numbers(_texts(entries, name, b"1"), name)
    if b"trajectory" in present:
        columns["trajectory"] = _lanes(_texts(entries, "trajectory", b""))
    if shape.actions:
        columns["action"] = _numbers(_texts(entries, "action"), "action")
    states, next_states = _texts(entries, "state"), _texts(entries, "next_state")
    for row in np.flatnonzero(columns.get("terminated", False)).tolist():
        next_states[row] = states[row]
    state, next_state = _states(states, "state", shape), _states(next_states, "next_state", shape)
    reward = (_vectors if shape.signals else _numbers)(_texts(entries, "reward"), "reward")
    return Transitions(state, reward, next_state, **columns)


def _texts(entries: Sequence[Fields], name: str, default: bytes | None = None) -> list[Any]:
    key = name.encode()
    return [fields.get(key, default) for fields in entries]


def _states(texts: list[bytes], column: str, shape: Shape) -> Array:
    if shape.labels is None:
        return _numbers(texts, column) if shape.states else _vectors(texts, column)
    try:
        return np.array([text.decode(errors="replace") for text in texts], object)
    except AttributeError:
        raise _refusal("one of the states", texts, column) from None


def _numbers(texts: list[bytes], column: str) -> Array:
    try:
        return np.fromiter(map(float, texts), np.float64, len(texts))
    except (ValueError, TypeError):
        raise _refusal("a number", texts, column) from None


def _vectors(texts: list[bytes], column: str) -> Array:
    try:
        # One parse for all. A null between the texts keeps an unclosed one from passing by merging with the next.
        values = orjson.loads(b"[%b]" % b",null,".join(texts))
        if len(values) != 2 * len(texts) - 1:
            raise ValueError
        return np.array(values[::2], np.float64)
    except (ValueError, TypeError):
        raise _refusal("a JSON array of numbers", texts, column) from None


def _flags(texts: list[bytes], column: str) -> Array:
    try:
        return np.fromiter(map(_FLAGS.__getitem__, texts), bool, len(texts))
    except KeyError:
        raise _refusal("0, 1, true or false", texts, column) from None


def _lanes(texts: list[bytes]) -> Array:
    lanes = {text: _lane(text) if len(text) < 128 else lane_id(text) for text in set(texts)}
    return np.fromiter(map(lanes.__getitem__, texts), np.int64, len(texts))


@lru_cache(maxsize=4096)
def _lane(text: bytes) -> int:
    return lane_id(text) if text else 0


def _refusal(expected: str, texts: Sequence[bytes | None], column: str) -> InputError:
    problem = "it is missing" if texts[0] is None else f"expected {expected}, got {_shown(texts[0])}"
    return InputError(problem, column=column)


def _shown(text: bytes) -> str:
    return repr(text[:60].decode(errors="replace"))
