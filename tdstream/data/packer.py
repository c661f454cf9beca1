"""Rows that come one or a few at a time, copied into bytes until there are enough for a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import hypot, nan
from operator import index, itemgetter
from struct import Struct
from struct import error as PackError
from typing import Any

import numpy as np

from tdstream.data.columns import COLUMNS, OPTIONAL, Column
from tdstream.data.labels import label_code
from tdstream.data.named import Field, NamedState
from tdstream.data.numbers import LARGEST
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions, by_name, lane_id
from tdstream.errors import InputError

_PLAIN_NUMBERS = frozenset({float, int, bool, np.bool_, np.float64, np.float32, np.int64, np.int32})
_FLAGS = {False: False, True: True}
_NOT_PLAIN = (TypeError, ValueError, KeyError, OverflowError, PackError)
_SHORT_VECTOR = 48  # up to here a list is quicker to copy than an array

# A copier takes plainly good values only. It refuses nothing: for any other value it raises, and `check` decides.
Copier = Callable[[Any], Any]


class RowPacker:
    """Packs rows into bytes, and unpacks many into a batch. As Python objects, rows would cost more to keep.

    A model gives its own `check`, which states no larger than `largest` are sure to pass.
    """

    def __init__(
        self, schema: Schema, largest: float = LARGEST, check: Callable[[Transitions], Transitions] | None = None
    ) -> None:
        self._check, self._terminal = check or schema.check, schema.terminal
        codes, copiers = zip(*(_cell(column, schema, largest) for column in COLUMNS.values()), strict=True)
        self._state, self._reward = copiers[:2]
        self._optional = {column.name: (place, copiers[4 + place]) for place, column in enumerate(OPTIONAL)}
        # A stream without actions ignores them. In one with actions, a missing action is None and fails to pack.
        self._defaults = [
            0 if column.type == "choice" and not schema.actions else column.default for column in OPTIONAL
        ]
        self._pack = Struct("=" + "".join(codes)).pack
        kinds = (("d", int(code[:-1]) // 8) if code.endswith("s") else code for code in codes)
        self._record = np.dtype(list(zip(COLUMNS, kinds, strict=True)))
        self.row_bytes = self._record.itemsize
        self._blank = np.array([(0, 0, 0, 0, *(each or 0 for each in self._defaults))], self._record).tobytes()

    def pack(
        self, state: Any, reward: Any, next_state: Any, terminated: Any, more: Sequence[Any], named: dict[str, Any]
    ) -> bytes:
        """Raises InputError for a bad row. `more` and `named` are the optional columns, by position and by name."""
        optional, cells = by_name(more, named) if more else named, self._defaults
        try:
            if optional:
                cells = cells.copy()
                for name, value in optional.items():
                    place, copy = self._optional[name]
                    if value is not None:
                        cells[place] = copy(value)
            copied = self._state(state)
            if copied in self._terminal:
                raise ValueError
            following = self._after_ending(next_state, copied) if _FLAGS[terminated] else self._state(next_state)
            return self._pack(copied, self._reward(reward), following, terminated, *cells)
        except _NOT_PLAIN:
            pass
        try:
            batch = self._check(Transitions.of_row(state, reward, next_state, terminated, by_name((), optional)))
        except InputError as error:
            raise error.at_row(None) from None
        return self.pack_checked(batch)

    def pack_checked(self, batch: Transitions) -> bytes:
        packed = bytearray(self._blank * len(batch))
        records = np.frombuffer(packed, self._record)
        for name, values in batch.columns().items():
            records[name] = values
        return bytes(packed)

    def _after_ending(self, next_state: Any, state: Any) -> Any:
        """It may be anything. A real state is kept, since it gives away the row that an autoreset adds."""
        try:
            return state if next_state is None else self._state(next_state)
        except _NOT_PLAIN:
            return state

    def unpack(self, rows: Sequence[bytes]) -> Transitions:
        records = np.frombuffer(b"".join(rows), self._record)
        defaults = zip(self._optional, self._defaults, strict=True)
        unused = {name for name, default in defaults if default is not None and (records[name] == default).all()}
        return Transitions(**{name: records[name].copy() for name in COLUMNS if name not in unused})


def _cell(column: Column, schema: Schema, largest: float) -> tuple[str, Copier]:
    """How a column's value is stored, as a `struct` code, and its copier."""
    match column.type:
        case "state" if schema.named:
            return f"{8 * schema.width}s", named_copier(schema.named) if largest else _never
        case "state" if schema.codes:
            codes = {code: code for code in schema.codes if abs(code) <= largest}
            return "q", (codes | {str(code): code for code in codes}).__getitem__
        case "state" if schema.states:
            return "q", _choice(min(schema.states, largest + 1), schema.label_numbers)
        case "state":
            return f"{8 * schema.width}s", _vector(schema.width, largest)
        case "reward" if schema.signals:
            return f"{8 * schema.signals}s", _vector(schema.signals, LARGEST)
        case "reward":
            return "d", _number(-LARGEST, LARGEST)
        case "flag":
            return "?", _FLAGS.__getitem__
        case "label":
            return "q", lambda label: label if type(label) is int else lane_id(label)
        case "choice":
            return "q", _choice(schema.actions, schema.action_numbers) if schema.actions else lambda _: 0
        case "number":
            return "d", _number(0, column.largest)


def named_copier(state: NamedState) -> Copier:
    """From a dict to the bytes of its normal form. Its numbers are checked all at once, unless one is missing."""
    fields, places = state.fields, range(len(state.fields))
    numbers = [place for place in places if not (fields[place].is_label or fields[place].size)]
    others = [(place, _label_or_vector(fields[place])) for place in sorted(set(places) - set(numbers))]
    cells_of, numbers_of = _getter([field.name for field in fields]), _getter(numbers)
    pack = Struct("=" + "".join(f"{8 * field.size}s" if field.size else "d" for field in fields)).pack

    def copy(value: Any) -> bytes:
        if type(value) is not dict:
            raise ValueError
        cells = [*cells_of(value)]
        for place, copy_cell in others:
            cells[place] = copy_cell(cells[place])
        if None in (given := numbers_of(cells)) or not hypot(*given) <= LARGEST:
            for place in numbers:
                cells[place] = _number_or_gap(cells[place])
        return pack(*cells)

    return copy


def _getter(keys: list[Any]) -> Callable[[Any], Any]:
    """`itemgetter` gives a sequence only for two keys or more."""
    return itemgetter(*keys) if len(keys) > 1 else lambda source: [source[key] for key in keys]


def _label_or_vector(field: Field) -> Copier:
    if field.size:
        return _vector_with_gaps(field.size)
    return _ListedLabels(field).__getitem__ if field.labels else label_code


class _ListedLabels(dict[Any, float]):
    """Codes by text. Any other spelling of a label, or a missing one, takes the longer way."""

    def __init__(self, field: Field) -> None:
        super().__init__(zip(field.labels or (), field.codes.tolist(), strict=True))
        self._codes = set(self.values())

    def __missing__(self, label: Any) -> float:
        if (code := label_code(label)) == code and code not in self._codes:
            raise ValueError
        return code


def _number_or_gap(value: Any) -> float:
    if type(value) in _PLAIN_NUMBERS and -LARGEST <= (number := float(value)) <= LARGEST:
        return number
    if value is None or (type(value) in _PLAIN_NUMBERS and value != value):
        return nan
    raise ValueError


def _vector_with_gaps(size: int) -> Copier:
    whole, pack = _vector(size, LARGEST), Struct(f"={size}d").pack

    def copy(value: Any) -> Any:
        try:
            return whole(value)
        except _NOT_PLAIN:
            if value is not None and type(value) not in (list, tuple, np.ndarray):
                raise
            return pack(*map(_number_or_gap, [None] * size if value is None else value))

    return copy


def _never(_: Any) -> Any:
    raise ValueError


def _choice(count: float, labels: dict[str, int]) -> Copier:
    def copy(value: Any) -> int:
        number = labels[value] if type(value) is str else index(value)
        if not 0 <= number < count:
            raise ValueError
        return number

    return copy


def _number(low: float, high: float) -> Copier:
    def copy(value: Any) -> float:
        if type(value) not in _PLAIN_NUMBERS or not low <= (number := float(value)) <= high:
            raise ValueError
        return number

    return copy


def _vector(size: int, largest: float) -> Copier:
    pack = Struct(f"={size}d").pack

    def copy_short(value: Any) -> bytes:
        numbers = value.tolist() if type(value) is np.ndarray else value if type(value) in (list, tuple) else (value,)
        if not hypot(*numbers) <= largest:
            raise ValueError
        return pack(*numbers)

    def copy_long(value: Any) -> bytes:
        numbers = np.asarray(value).astype(np.float64, casting="safe", copy=False)
        if numbers.shape != (size,) or not np.abs(numbers).max() <= largest:
            raise ValueError
        return numbers.tobytes()

    return copy_short if size <= _SHORT_VECTOR else copy_long
