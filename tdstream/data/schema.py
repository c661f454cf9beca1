"""What the rows of a stream or a model look like, and the check that refuses any others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from tdstream.data.columns import OPTIONAL, Column
from tdstream.data.frames import as_records, by_position, names_in
from tdstream.data.named import CellReader, NamedState
from tdstream.data.numbers import LARGEST, Array, as_array, check_choices, check_numbers, is_shifted
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError

StateCheck = Callable[[Array, str], None]


@dataclass(frozen=True)
class Schema:
    """Discrete `states` (perhaps with `labels`) or vectors of `state_size`; `signals` is None for a scalar reward.

    Discrete states are numbered from 0, unless they have `codes`: then a state is its code. A row that leads to one of
    the `terminal` states is terminated. If a state is `named`, its normal form is a vector of `state_size`.
    """

    states: int | None = None
    state_size: int | None = None
    actions: int | None = None
    signals: int | None = None
    labels: tuple[str, ...] | None = None
    signal_names: tuple[str, ...] | None = None
    codes: tuple[int, ...] | None = None
    terminal: tuple[int, ...] = ()
    named: NamedState | None = None
    action_names: tuple[str, ...] | None = None

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Schema:
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()}
        if values.get("named"):
            values["named"] = NamedState.from_json(values["named"])
        return Schema(**values)

    @property
    def width(self) -> int:
        """How many numbers make one state."""
        return self.state_size or 1

    @property
    def is_discrete(self) -> bool:
        """Whether a state is or holds a label, so that the distance between two means nothing."""
        return self.states is not None or bool(self.named and self.named.label_places)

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

    @cached_property
    def action_numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.action_names or ())}

    def check(self, batch: Transitions, also: StateCheck | None = None) -> Transitions:
        """The batch in normal form, or an InputError that names a bad row and its column.

        `also` checks states further.
        """
        if not isinstance(batch, Transitions):
            raise InputError(f"expected Transitions(state=..., reward=..., ...), got {type(batch).__name__}")
        checked = batch[:]
        checked.state = self._states(batch.state, "state", also)
        if len(checked.state) != len(batch):
            raise InputError(f"expected {self.width} values a row, got 1", row=0, column="state")
        checked.next_state = self._next_states(batch, checked.state, also)
        return self.check_beside_states(checked)

    def check_beside_states(self, batch: Transitions) -> Transitions:
        """The rest of `check`, in place, for a batch whose states and next states are known to be in normal form."""
        batch.reward = self._rewards(batch.reward)
        if self.terminal:
            batch.terminated = self._with_terminal_states(batch)
        for column in OPTIONAL:
            setattr(batch, column.name, self._optional(column, getattr(batch, column.name)))
        return batch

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
            return self.check_actions(values, column.name)
        if column.type == "number" and values is not None:
            return check_numbers(values, column.name, 0, column.largest)
        return values

    def check_actions(self, actions: Array, column: str) -> Array:
        """As numbers. They may be given by name."""
        if self.action_names and actions.dtype.kind in "UOT":
            actions = _numbered(actions, self.action_numbers, "actions", column)
        return check_choices(actions, column, self.actions or 0)

    def check_states(
        self, states: Any, also: StateCheck | None = None, names: Sequence[str] = (), read: CellReader | None = None
    ) -> Array:
        """The states of a query in normal form. One state alone counts as a batch of one.

        `names` are those of the state's columns in a log. A frame that has any of an unnamed state's is read by them.
        """
        if self.named:
            checked = self.named.check(states, "state", names, read)
            if also:
                also(checked, "state")
            return checked
        if (found := names_in(states)) is not None:
            names = names if set(names) & set(found) else ()
            for name in (name for name in names if name not in found):
                raise InputError(f"it lacks {name!r}; the state is {', '.join(names)}", column="state")
            states = by_position(as_records(states, "state"), names)
        array = np.atleast_1d(as_array(states, "state"))
        array = read(None, array) if read else array
        if self.width > 1 and array.shape == (self.width,):
            array = array[None]
        return self._states(array, "state", also)

    def _states(self, states: Array, column: str, also: StateCheck | None) -> Array:
        checked = self._normal_states(states, column)
        if also:
            also(checked.reshape(len(checked), self.width), column)
        return checked

    def _normal_states(self, states: Array, column: str) -> Array:
        if self.named:
            return self.named.check(states, column)
        if states.dtype.names:
            states = by_position(states)
        if self.states is None:
            return check_numbers(_table(states, column, self.width), column, -LARGEST, LARGEST)
        states = _table(states, column, 1)[:, 0]
        if (self.labels or self.codes) and states.dtype.kind in "UOT":
            states = _numbered(states, self.label_numbers, "states", column)
        if not self.codes:
            return check_choices(states, column, self.states)
        states = check_numbers(states, column, -LARGEST, LARGEST)
        for row in np.flatnonzero(~np.isin(states, self.codes)):
            raise _unknown(states, int(row), self.label_numbers, "states", column)
        return states.astype(np.int64, copy=False)

    def _next_states(self, batch: Transitions, states: Array, also: StateCheck | None) -> Array:
        if states.dtype == batch.state.dtype and is_shifted(batch.state, batch.next_state):
            with suppress(InputError):  # only the last row is new
                self._states(batch.next_state[-1:], "next_state", also)
                return batch.next_state.reshape(states.shape)
        try:
            return self._states(batch.next_state, "next_state", also)
        except InputError:
            if not batch.terminated.any():
                raise
        # What follows a termination is ignored, so look again without those rows.
        live = np.flatnonzero(~batch.terminated)
        try:
            checked = self._states(batch.next_state[live], "next_state", also)
        except InputError as error:
            raise error.at_row(None if error.row is None else int(live[error.row])) from None
        following = states.astype(np.result_type(states, checked))
        following[live] = checked
        return following

    def _rewards(self, rewards: Array) -> Array:
        table = _table(rewards, "reward", self.signals or 1)
        return check_numbers(table if self.signals else table[:, 0], "reward", -LARGEST, LARGEST)


def schema_of(batch: Transitions) -> Schema:
    """The states of a batch that comes with no spec: named ones, labels, or else numbers."""
    states = batch.state if isinstance(batch, Transitions) else np.empty(0)
    if states.dtype.kind in "UO" and states.ndim == 1:
        states = as_records({"state": states}, "state")
    named = NamedState.of_records(states) if states.dtype.names else None
    return Schema(state_size=len(named.names) if named else prod(states.shape[1:]), named=named)


def _numbered(values: Array, numbers: dict[str, int], what: str, column: str) -> Array:
    found = [numbers.get(value) if isinstance(value, str) else value for value in values.tolist()]
    if None in found:
        raise _unknown(values, found.index(None), numbers, what, column)
    return as_array(found, column)


def _unknown(values: Array, row: int, numbers: dict[str, int], what: str, column: str) -> InputError:
    known = ", ".join(list(numbers)[:12]) + (", ..." if len(numbers) > 12 else "")
    return InputError(f"{values.item(row)!r:.60} is not one of the {what} ({known})", row=row, column=column)


def _table(values: Array, column: str, width: int) -> Array:
    if not len(values) or (values.ndim == 1 and width == 1):
        return values.reshape(len(values), width)
    if values.shape[1:] != (width,):
        found = " x ".join(map(str, values.shape[1:])) or "1"
        raise InputError(f"expected {width} value{'s' * (width > 1)} a row, got {found}", row=0, column=column)
    return values
