"""What the rows of a stream or a model look like, and the check that refuses any others."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tdstream.data.columns import OPTIONAL, Column
from tdstream.data.numbers import LARGEST, Array, as_array, check_choices, check_numbers, is_shifted
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError

StateCheck = Callable[[Array, str], None]


@dataclass(frozen=True)
class Schema:
    """Discrete `states` (perhaps with `labels`) or vectors of `state_size`; `signals` is None for a scalar reward.

    Discrete states are numbered from 0, unless they have `codes`: then a state is its code. A row that leads to one of
    the `terminal` states is terminated.
    """

    states: int | None = None
    state_size: int | None = None
    actions: int | None = None
    signals: int | None = None
    labels: tuple[str, ...] | None = None
    signal_names: tuple[str, ...] | None = None
    codes: tuple[int, ...] | None = None
    terminal: tuple[int, ...] = ()

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Schema:
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
        return Schema(**values)

    @property
    def width(self) -> int:
        """How many numbers make one state."""
        return self.state_size or 1

    @property
    def all_states(self) -> Array:
        """Every discrete state, in the spec's order."""
        return np.array(self.codes) if self.codes else np.arange(self.states or 0)

    @cached_property
    def label_numbers(self) -> dict[str, int]:
        """The state that each text stands for."""
        if self.codes:
            return {str(code): code for code in self.codes}
        return {label: number for number, label in enumerate(self.labels or ())}

    def check(self, batch: Transitions, also: StateCheck | None = None) -> Transitions:
        """The batch in normal form, or an InputError that names a bad row and its column.

        `also` checks states further.
        """
        if not isinstance(batch, Transitions):
            raise InputError(f"expected Transitions(state=..., reward=..., ...), got {type(batch).__name__}")
        checked = batch[:]
        checked.state = self._states(batch.state, "state", also)
        checked.next_state = self._next_states(batch, checked.state, also)
        checked.reward = self._rewards(batch.reward)
        if self.terminal:
            checked.terminated = self._with_terminal_states(checked)
        for column in OPTIONAL:
            setattr(checked, column.name, self._optional(column, getattr(batch, column.name)))
        return checked

    def _with_terminal_states(self, batch: Transitions) -> Array:
        at_the_end = np.isin(batch.state, self.terminal)
        for row in np.flatnonzero(at_the_end & batch.reward.reshape(len(batch), self.signals or 1).any(axis=1)):
            raise InputError(
                "it starts from one of the terminal_states, which are worth 0, so its reward would be lost; "
                "take that state out of terminal_states, and mark this row as terminated",
                row=int(row),
                column="reward",
            )
        return np.asarray(batch.terminated | at_the_end | np.isin(batch.next_state, self.terminal))

    def _optional(self, column: Column, values: Array | None) -> Array | None:
        if column.type == "choice":
            if self.actions is None:
                return None
            if values is None:
                raise InputError(f"it is missing: give each row one of 0 to {self.actions - 1}", column=column.name)
            return check_choices(values, column.name, self.actions)
        if column.type == "number" and values is not None:
            return check_numbers(values, column.name, 0, column.largest)
        return values

    def check_states(self, states: Any, also: StateCheck | None = None) -> Array:
        """The states of a query in normal form. One state alone counts as a batch of one."""
        array = np.atleast_1d(as_array(states, "state"))
        if self.width > 1 and array.shape == (self.width,):
            array = array[None]
        return self._states(array, "state", also)

    def _states(self, states: Array, column: str, also: StateCheck | None) -> Array:
        checked = self._normal_states(states, column)
        if also:
            also(checked.reshape(len(checked), self.width), column)
        return checked

    def _normal_states(self, states: Array, column: str) -> Array:
        if self.states is None:
            return check_numbers(_table(states, column, self.width), column, -LARGEST, LARGEST)
        states = _table(states, column, 1)[:, 0]
        if (self.labels or self.codes) and states.dtype.kind in "UOT":
            states = self._numbered(states, column)
        if not self.codes:
            return check_choices(states, column, self.states)
        states = check_numbers(states, column, -LARGEST, LARGEST)
        for row in np.flatnonzero(~np.isin(states, self.codes)):
            raise self._unknown(states, int(row), column)
        return states.astype(np.int64, copy=False)

    def _numbered(self, states: Array, column: str) -> Array:
        given = states.tolist()
        numbers = [self.label_numbers.get(state) if isinstance(state, str) else state for state in given]
        if None in numbers:
            raise self._unknown(states, numbers.index(None), column)
        return as_array(numbers, column)

    def _unknown(self, states: Array, row: int, column: str) -> InputError:
        known = ", ".join(list(self.label_numbers)[:12]) + (", ..." if len(self.label_numbers) > 12 else "")
        return InputError(f"{states.item(row)!r:.60} is not one of the states ({known})", row=row, column=column)

    def _next_states(self, batch: Transitions, states: Array, also: StateCheck | None) -> Array:
        if states.dtype == batch.state.dtype and is_shifted(batch.state, batch.next_state):
            with suppress(InputError):  # only the last row is new
                self._states(batch.next_state[-1:], "next_state", also)
                return batch.next_state.reshape(states.shape)
        try:
            return self._states(batch.next_state, "next_state", also)
        except InputError:
            if not batch.terminated.any() or batch.next_state.size != batch.state.size:
                raise
        # What follows a termination is ignored, so look again with those rows made harmless.
        repaired = batch.next_state.astype(np.result_type(batch.next_state, batch.state))
        ended = np.flatnonzero(batch.terminated)
        repaired[ended] = batch.state[ended].reshape(len(ended), *repaired.shape[1:])
        return self._states(repaired, "next_state", also)

    def _rewards(self, rewards: Array) -> Array:
        table = _table(rewards, "reward", self.signals or 1)
        return check_numbers(table if self.signals else table[:, 0], "reward", -LARGEST, LARGEST)


def _table(values: Array, column: str, width: int) -> Array:
    if not len(values) or (values.ndim == 1 and width == 1):
        return values.reshape(len(values), width)
    if values.shape[1:] != (width,):
        found = " x ".join(map(str, values.shape[1:])) or "1"
        raise InputError(f"expected {width} value{'s' * (width > 1)} a row, got {found}", row=0, column=column)
    return values
