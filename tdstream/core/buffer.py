"""Collects transitions one at a time, checking and copying each as it comes."""

from __future__ import annotations

from collections.abc import Callable
from math import hypot
from operator import index
from typing import Any

import numpy as np

from tdstream.core.shape import LARGEST_RATIO, Shape
from tdstream.core.transitions import DEFAULTS, Transitions, lane_id
from tdstream.errors import InputError
from tdstream.features.base import LARGEST

_PLAIN_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64, np.int32})
_FLAGS = {False: False, True: True}
_SHORT_VECTOR = 32  # up to here a list is quicker to check than an array

# A copier takes plainly good values only. For any other it raises, and the full check then decides and words the error.
Copier = Callable[[Any], Any]


class RowBuffer:
    """Not thread-safe. A model gives its own `check`, which states no larger than `largest` are sure to pass."""

    def __init__(
        self, shape: Shape, largest: float = LARGEST, check: Callable[[Transitions], Transitions] | None = None
    ) -> None:
        self._shape, self._check = shape, check or shape.check
        self._rows: list[tuple[Any, ...]] = []
        self._state = (
            _vector(shape.width, largest)
            if shape.states is None
            else _choice(min(shape.states, largest + 1), shape.label_numbers)
        )
        self._reward = _vector(shape.signals, LARGEST) if shape.signals else _number(-LARGEST, LARGEST)
        self._action = _choice(shape.actions, {}) if shape.actions else None
        self._duration = _number(0, LARGEST)
        self._ratio = _number(0, LARGEST_RATIO)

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
            row = (
                copied,
                self._reward(reward),
                copied if _FLAGS[terminated] else self._state(next_state),
                _FLAGS[terminated],
                _FLAGS[truncated],
                trajectory if type(trajectory) is int and 0 <= trajectory < 2**63 else lane_id(trajectory or 0),
                self._action(action) if self._action else None,
                1.0 if duration is None else self._duration(duration),
                1.0 if ratio is None else self._ratio(ratio),
            )
        except (TypeError, ValueError, KeyError, OverflowError):
            row = self._checked(state, reward, next_state, terminated, truncated, trajectory, action, duration, ratio)
        self._rows.append(row)

    def _checked(self, *values: Any) -> tuple[Any, ...]:
        try:
            batch = self._check(Transitions.of_row(*values))
        except InputError as error:
            raise InputError(error.problem, column=error.column) from None
        columns = {name: column[0].tolist() for name, column in batch.columns().items()}
        return tuple(columns.get(name, DEFAULTS.get(name)) for name in Transitions.__slots__)

    def take(self) -> Transitions:
        """Hand over the rows so far, and start again."""
        rows, self._rows = self._rows, []
        if not rows:
            return self._shape.check(Transitions([], [], [], action=[]))
        columns: dict[str, Any] = {}
        for name, values in zip(Transitions.__slots__, zip(*rows, strict=True), strict=True):
            optional = name in DEFAULTS or name == "action"
            if not optional or values.count(DEFAULTS.get(name)) < len(rows):
                columns[name] = np.array(values)
        return Transitions(**columns)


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
    def copy_short(value: Any) -> list[float]:
        if type(value) is np.ndarray:
            numbers: list[float] = value.tolist()
        elif type(value) is list or type(value) is tuple:
            numbers = list(map(float, value)) if _PLAIN_NUMBERS.issuperset(map(type, value)) else []
        else:
            numbers = [float(value)] if type(value) in _PLAIN_NUMBERS else []
        if len(numbers) != size or not hypot(*numbers) <= largest:
            raise ValueError
        return numbers

    def copy_long(value: Any) -> Any:
        numbers = np.asarray(value).astype(np.float64, casting="safe")
        if numbers.shape != (size,) or not np.abs(numbers).max() <= largest:
            raise ValueError
        return numbers

    return copy_short if size <= _SHORT_VECTOR else copy_long
