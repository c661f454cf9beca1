"""Entries of one transition each, in text fields, as any Redis client can XADD them. Parsed a column at a time."""

import struct
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np
import orjson

from tdstream.data.columns import COLUMNS, Column
from tdstream.data.named import NamedState
from tdstream.data.numbers import Array
from tdstream.data.packer import named_copier
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions, lane_id
from tdstream.errors import InputError
from tdstream.service.entries.objects import columns_of, normal_states
from tdstream.service.entries.wire import MOST_ENTRY_BYTES
from tdstream.store.log import Fields, Words, all_words, fields_of

Texts = list[Any]  # bytes, or None where an entry lacks a field that it needs

_FIELDS = {name.encode(): name for name in (*COLUMNS, "writer", "sequence")}
_DEFAULTS = {
    name: b"" if column.type == "label" else b"%g" % column.default
    for name, column in COLUMNS.items()
    if column.default is not None
}
_BETWEEN_OBJECTS = -7046029254386353131  # any number that no entry holds by chance
_FLAGS = {
    spell(word): truth
    for truth, words in ((False, (b"0", b"0.0", b"false")), (True, (b"1", b"1.0", b"true")))
    for word in words
    for spell in (bytes.lower, bytes.title, bytes.upper)
}


def parse(entries: Sequence[Words], schema: Schema) -> Transitions:
    """Still to be checked against the shape. The error describes one entry exactly only when given one."""
    texts, absent = _by_field(entries), [None] * len(entries)
    readers = {name: _reader(c, schema) for name, c in COLUMNS.items() if name in texts or c.default is None}
    read_next = readers.pop("next_state")
    columns = {name: read(texts.get(name, absent), name) for name, read in readers.items() if read}
    ended = np.flatnonzero(columns.get("terminated", False)).tolist()
    following = list(texts.get("next_state", absent))
    assert read_next
    # After a termination, the state stands in for a next state that is absent, or else for all if one is unreadable.
    for row in ended:
        following[row] = following[row] or texts["state"][row]
    with suppress(InputError):
        found = read_next(following, "next_state")
        if found.shape == columns["state"].shape and (schema.named or (found == found).all()):
            return Transitions(next_state=found, **columns)
    for row in ended:
        following[row] = texts["state"][row]
    return Transitions(next_state=read_next(following, "next_state"), **columns)


class Content:
    """What an entry says, whatever the order of its fields, their spelling, and the defaults that it leaves out."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._actions = schema, _action_texts(schema)
        self._copy_state = named_copier(schema.named) if schema.named else None

    def __call__(self, fields: Fields) -> bytes:
        parts: list[bytes] = []
        for field, text in sorted(fields.items()):
            column = COLUMNS.get(_FIELDS.get(field, ""))
            if column and column.type == "label":
                if not text:
                    continue
            elif column and not (column.type == "state" and self._schema.labels):
                with suppress(ValueError, TypeError, KeyError):  # `parse` will refuse it
                    if (values := self._values(column, text)) == [column.default]:
                        continue
                    text = array("d", [value + 0 for value in values]).tobytes()  # adding zero turns -0.0 into 0.0
            parts += field, text
        return b"\0".join(parts)

    def _values(self, column: Column, text: bytes) -> Any:
        if column.type == "flag":
            return [_FLAGS[text]]
        if column.type == "state" and self._schema.named and self._copy_state:
            with suppress(ValueError, TypeError, KeyError, struct.error):
                return array("d", self._copy_state(orjson.loads(text)))
            return _objects(self._schema.named, [text], column.name)[0].tolist()
        text = self._actions.get(text, text) if column.type == "choice" else text
        return orjson.loads(text) if text.startswith(b"[") else [float(text)]


def _reader(column: Column, schema: Schema) -> Callable[[Texts, str], Array] | None:
    match column.type:
        case "state" if schema.named:
            return partial(_objects, schema.named)
        case "state":
            return _labels if schema.labels else _numbers if schema.states else _vectors
        case "reward":
            return _vectors if schema.signals else _numbers
        case "flag":
            return _flags
        case "label":
            return _lanes
        case "choice" if schema.action_names:
            return partial(_actions, _action_texts(schema))
        case "choice":
            return _numbers if schema.actions else None
        case "number":
            return _numbers


def _by_field(entries: Sequence[Words]) -> dict[str, Texts]:
    words, names = all_words(entries), entries[0][::2]
    if words[::2] == names * len(entries) and set(map(len, entries)) == {2 * len(names)}:
        return {_known(name): words[2 * place + 1 :: 2 * len(names)] for place, name in enumerate(names)}
    tables = list(map(fields_of, entries))
    defaults = {name: _DEFAULTS.get(_known(name)) for name in set(words[::2])}
    return {_known(name): [fields.get(name, default) for fields in tables] for name, default in defaults.items()}


def _known(name: bytes) -> str:
    if name not in _FIELDS:
        raise InputError(f"unknown field {_shown(name)}; the fields are {', '.join(_FIELDS.values())}")
    return _FIELDS[name]


def _labels(texts: Texts, column: str) -> Array:
    try:
        return np.array([text.decode(errors="replace") for text in texts], object)
    except AttributeError:
        raise _refusal("one of the states", texts, column) from None


def _numbers(texts: Texts, column: str) -> Array:
    with suppress(InputError):
        if (table := _vectors(texts, column)).shape[1] == 1:
            return table[:, 0]
    try:  # slower, but it also reads .5 and +1
        return np.fromiter(map(float, texts), np.float64, len(texts))
    except (ValueError, TypeError):
        raise _refusal("a number", texts, column) from None


def _vectors(texts: Texts, column: str) -> Array:
    """One flat parse, with a null after each row. After a row of the wrong length it lands, as NaN, in a value."""
    try:
        joined = b",null,".join(texts).strip().replace(b"],null,[", b" ,null, ")  # twice as fast at equal length
        if len(joined) > MOST_ENTRY_BYTES:
            raise ValueError
        values = orjson.loads(joined if joined.startswith(b"[") else b"[%b]" % joined)
        values.append(None)
        return np.fromiter(values, np.float64, len(values)).reshape(len(texts), -1)[:, :-1]
    except (ValueError, TypeError):
        raise _refusal("a JSON array of numbers", texts, column) from None


def _objects(named: NamedState, texts: Texts, column: str) -> Array:
    """One parse, with a marker between the entries, which shows that each held exactly one value."""
    try:
        joined = (b",%d," % _BETWEEN_OBJECTS).join(texts)
        values = orjson.loads(b"[%b]" % joined) if len(joined) <= MOST_ENTRY_BYTES else []
        if len(values) != 2 * len(texts) - 1 or values[1::2] != [_BETWEEN_OBJECTS] * (len(texts) - 1):
            raise ValueError
    except (ValueError, TypeError):
        raise _refusal("a JSON object, with null for what is missing", texts, column) from None
    try:
        return normal_states(named, columns_of(named, values[::2], column), column)
    except InputError as error:
        raise error.at_row(None) from None


def _action_texts(schema: Schema) -> dict[bytes, bytes]:
    return {name.encode(errors="surrogatepass"): b"%d" % number for name, number in schema.action_numbers.items()}


def _actions(numbers: dict[bytes, bytes], texts: Texts, column: str) -> Array:
    try:
        return _numbers(list(map(numbers.get, texts, texts)), column)
    except InputError:
        names = b", ".join(list(numbers)[:12]).decode(errors="replace") + ", ..." * (len(numbers) > 12)
        raise _refusal(f"one of the actions ({names}) or its number", texts, column) from None


def _flags(texts: Texts, column: str) -> Array:
    try:
        return np.fromiter(map(_FLAGS.__getitem__, texts), bool, len(texts))
    except KeyError:
        raise _refusal("0, 1, true or false", texts, column) from None


def _lanes(texts: Texts, column: str) -> Array:
    lanes = {text: _lane(text) if len(text) < 128 else lane_id(text) for text in set(texts)}
    return np.fromiter(map(lanes.__getitem__, texts), np.int64, len(texts))


@lru_cache(maxsize=4096)
def _lane(text: bytes) -> int:
    return lane_id(text) if text else 0


def _refusal(expected: str, texts: Texts, column: str) -> InputError:
    problem = "it is missing" if texts[0] is None else f"expected {expected}, got {_shown(texts[0])}"
    return InputError(problem, column=column)


def _shown(text: bytes) -> str:
    return repr(text[:60].decode(errors="replace"))
