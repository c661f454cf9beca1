"""Collects transitions one at a time, checking and copying each as it comes."""

from __future__ import annotations

from collections.abc import Callable
from math import hypot
from operator import index
from struct import Struct
from struct import error as PackError
from typing import Any

import numpy as np

from tdstream.core.shape import LARGEST_RATIO, Shape
from tdstream.core.transitions import COLUMNS, DEFAULTS, Transitions, lane_id
from tdstream.errors import InputError
from tdstream.features.base import LARGEST

_PLAIN_NUMBERS = frozenset({float, int, bool, np.bool_, np.float64, np.float32, np.int64, np.int32})
_FLAGS = {False: False, True: True}
_SHORT_VECTOR = 48  # up to here a list is quicker to check than an array

# A copier takes plainly good values only. For any other it raises, and the full check then decides and words the error.
Copier = Callable[[Any], Any]


class RowBuffer:
    """Not thread-safe. A model gives its own `check`, which states no larger than `largest` are sure to pass.

    Rows are kept as bytes: as Python objects they would cost more in garbage collection than in checking.
    """

    def __init__(
        self, shape: Shape, largest: float = LARGEST, check: Callable[[Transitions], Transitions] | None = None
    ) -> None:
        self._check = check or shape.check
        self._state = (
            _vector(shape.width, largest)
            if shape.states is None
            else _choice(min(shape.states, largest + 1), shape.label_numbers)
        )
        self._reward = _vector(shape.signals, LARGEST) if shape.signals else _number(-LARGEST, LARGEST)
        self._action = _choice(shape.actions, {}) if shape.actions else None
        self._duration, self._ratio = _number(0, LARGEST), _number(0, LARGEST_RATIO)
        state = "q" if shape.states else f"{8 * shape.width}s"
        codes = state, f"{8 * shape.signals}s" if shape.signals else "d", state, *"??qqdd"
        self._pack = Struct("=" + "".join(codes)).pack
        kinds = (("d", int(code[:-1]) // 8) if code.endswith("s") else code for code in codes)
        self._record = np.dtype(list(zip(COLUMNS, kinds, strict=True)))
        self._rows: list[bytes] = []

    def __len__(self) -> int:
        return len(self._rows)

    def append(
        self,
        state: Any,
        reward: Any,
        next_state: Any,
        terminated: Any = False,
        truncated: Any = False,
        trajectory: Any = 0,
        action: Any = None,
        duration: Any = None,
        ratio: Any = None,
    ) -> None:
        try:
            copied = self._state(state)
            row = self._pack(
                copied,
                self._reward(reward),
                copied if _FLAGS[terminated] else self._state(next_state),
                terminated,
                _FLAGS[truncated],
                trajectory if type(trajectory) is int else 0 if trajectory is None else lane_id(trajectory),
                self._action(action) if self._action else 0,
                1.0 if duration is None else self._duration(duration),
                1.0 if ratio is None else self._ratio(ratio),
            )
        except (TypeError, ValueError, KeyError, OverflowError, PackError):
            row = self._checked(state, reward, next_state, terminated, truncated, trajectory, action, duration, ratio)
        self._rows.append(row)

    def _checked(self, *values: Any) -> bytes:
        try:
            batch = self._check(Transitions.of_row(*values))
        except InputError as error:
            raise error.at_row(None) from None
        record = np.zeros(1, self._record)
        for name, column in (DEFAULTS | batch.columns()).items():
            record[name] = column
        return record.tobytes()

    def take(self) -> Transitions:
        """Hand over the rows so far, and start again."""
        records, self._rows = np.frombuffer(b"".join(self._rows), self._record), []
        unused = {name for name, default in DEFAULTS.items() if (records[name] == default).all()}
        unused |= set() if self._action else {"action"}
        return Transitions(**{name: records[name].copy() for name in COLUMNS if name not in unused})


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
