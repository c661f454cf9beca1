"""Finds the rows of a log that a model leaves out as a vector environment's resets, by the model's own test."""

import numpy as np

from tdstream.data.numbers import Array, as_table, read_only
from tdstream.data.schema import Schema
from tdstream.files.rows import NamedArrays, count, take
from tdstream.jit.tiers import tiers
from tdstream.numerics.lanes import Lanes
from tdstream.numerics.links import link
from tdstream.numerics.restarts import find_restarts, new_history

_OPEN_LANES = 1 << 18
_STEPS_A_ROW = 10  # that the interpreter takes
_ENOUGH = 20  # resets, to prove them by any sign
_READ = ("state", "reward", "next_state", "terminated", "truncated", "trajectory", "duration")


class Autoresets:
    """Marks them as rows with no step and no state. If they `are_known` to occur, a short log need not prove it."""

    def __init__(self, schema: Schema, are_known: bool) -> None:
        self._schema, self._history, self._lanes, self._clock = schema, new_history(), Lanes(_OPEN_LANES, 0), 0
        for sign in ("suspects", "varied", "leaps", "restarts", "rewards") if are_known else ():
            self._history[sign][-1] = _ENOUGH

    def __call__(self, rows: NamedArrays) -> NamedArrays:
        places, steps = np.flatnonzero(~rows["idle"]), {role: rows[role] for role in _READ if role in rows}
        if not len(places) or not len(found := self._among(take(steps, places) if rows["idle"].any() else steps)):
            return rows
        marks = np.zeros(count(rows), bool)
        marks[places[found]] = True
        return rows | {"idle": rows["idle"] | marks, "blank": marks | rows.get("blank", False)}

    def _among(self, steps: NamedArrays) -> Array:
        def typed(values: Array, kind: type) -> Array:
            """As a model passes it, so that no kernel is compiled anew."""
            return read_only(np.ascontiguousarray(values, kind))

        tiers.expect(count(steps) * _STEPS_A_ROW)
        states, rewards, next_states = (read_only(as_table(steps[role])) for role in _READ[:3])
        terminated = typed(steps["terminated"], bool)
        if self._schema.terminal:
            terminated = typed(terminated | np.isin(steps["next_state"], self._schema.terminal), bool)
        ends, durations = terminated | steps["truncated"], typed(steps.get("duration", np.empty(0)), float)
        links = link(states, next_states, terminated, ends, typed(steps["trajectory"], np.int64), False)
        slots = self._lanes.enter(links, states)[0]
        columns = states, rewards, next_states, terminated, durations
        found = find_restarts(self._history, *columns, links, self._clock, self._schema.is_discrete, True)[1]
        self._clock += len(states)
        self._lanes.leave(links, slots, next_states, self._clock)
        return found
