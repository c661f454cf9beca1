"""The `[bounds]` table of a spec: the least and the most that a reward or a number of the state may be."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from struct import Struct
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, SpecError


class _Limit(NamedTuple):
    role: str  # "reward" or "state"
    place: int
    suffix: str  # names the place in a message
    low: float
    high: float


class Bounds:
    """Each key is `reward`, `state`, a reward's name or a state's column, and gives `[low, high]`, ends included.

    A key of several numbers may give a pair for each. A missing number is within any bounds.
    """

    def __init__(self, table: dict[str, Any], schema: Schema) -> None:
        known = _places(schema) if table else {}
        self._limits: list[_Limit] = []
        for key, given in table.items():
            if key not in known:
                raise SpecError(f"bounds.{key}: expected one of the numbers {', '.join(known):.200}")
            pairs = _pairs(key, given, len(known[key]))
            self._limits += (_Limit(*place, *pair) for place, pair in zip(known[key], pairs, strict=True))
        # A packed row starts with its state, rewards, next state and `terminated`. A discrete state has no bounds.
        self._width, self._signals = schema.width, schema.signals or 1
        self._unpack = Struct(f"={2 * self._width + self._signals}d?").unpack_from

    def __bool__(self) -> bool:
        return bool(self._limits)

    def check(self, batch: Transitions) -> Transitions:
        """Takes rows in normal form. InputError names one that is out of bounds."""
        for limit, role, values, is_outside in self._verdicts(batch):
            for row in np.flatnonzero(is_outside):
                raise _refusal(limit, role, values[row]).at_row(int(row))
        return batch

    def outside(self, batch: Transitions) -> Array:
        """Which rows `check` would refuse."""
        return reduce(np.logical_or, (each[-1] for each in self._verdicts(batch)), np.zeros(len(batch), bool))

    def excludes(self, role: str, place: int, value: float) -> bool:
        return any(each[:2] == (role, place) and not each.low <= value <= each.high for each in self._limits)

    def _verdicts(self, batch: Transitions) -> Iterator[tuple[_Limit, str, Array, Array]]:
        for limit in self._limits if len(batch) else ():
            for role in ("reward",) if limit.role == "reward" else ("state", "next_state"):
                values = getattr(batch, role).reshape(len(batch), -1)[:, limit.place].astype(np.float64, copy=False)
                is_outside = (values < limit.low) | (values > limit.high)
                yield limit, role, values, is_outside & ~batch.terminated if role == "next_state" else is_outside

    def check_packed(self, row: bytes) -> bytes:
        """As `check`, for one row from a `RowPacker`."""
        cells = self._unpack(row)
        for limit in self._limits:
            role, place, _, low, high = limit
            value = cells[place + self._width if role == "reward" else place]
            if value < low or value > high:
                raise _refusal(limit, role, value)
            if role == "state" and not cells[-1]:
                value = cells[place + self._width + self._signals]
                if value < low or value > high:
                    raise _refusal(limit, "next_state", value)
        return row


def _refusal(limit: _Limit, role: str, value: float) -> InputError:
    problem = f"{value:.10g} is outside the spec's bounds, {limit.low:.10g} to {limit.high:.10g}"
    return InputError(problem, column=role + limit.suffix)


def numbers_of(schema: Schema) -> list[tuple[str, int, str]]:
    """The role, place and suffix of each number in a row's rewards and state. Labels are not numbers."""
    names = schema.signal_names or (None,)
    found = [("reward", place, f".{name}" if name else "") for place, name in enumerate(names)]
    if named := schema.named:
        return found + [
            ("state", at, f".{name}") for at, name in enumerate(named.names) if not named.owners[at].is_label
        ]
    return found + [("state", place, f"[{place}]" * (schema.width > 1)) for place in range(schema.state_size or 0)]


def _places(schema: Schema) -> dict[str, list[tuple[str, int, str]]]:
    """What each key stands for. Where names clash, `state.NAME` and `reward.NAME` tell them apart."""
    found: dict[str, list[tuple[str, int, str]]] = {}
    for number in numbers_of(schema):
        role, place, suffix = number
        name = schema.named.owners[place].name if role == "state" and schema.named else suffix[1:] * (role == "reward")
        short = [name] if name not in ("", "reward", "state") else []
        for key in dict.fromkeys([role, *short, role + f".{name}" * bool(name), role + suffix]):
            if found.setdefault(key, [number])[0][0] == role and found[key][-1] != number:
                found[key].append(number)
    return found


def _pairs(key: str, given: Any, count: int) -> list[list[float]]:
    try:
        pairs = np.array(given)
        if pairs.dtype.kind not in "iuf" or pairs.shape not in ((2,), (count, 2)) or not np.isfinite(pairs).all():
            raise ValueError
    except ValueError:
        each = f", or {count} such pairs" * (count > 1)
        raise SpecError(f"bounds.{key}: expected two finite numbers, [low, high]{each}; got {given!r:.60}") from None
    if (pairs[..., 0] > pairs[..., 1]).any():
        raise SpecError(f"bounds.{key}: low must not be above high, got {given!r:.60}")
    return [list(map(float, pair)) for pair in np.broadcast_to(pairs, (count, 2))]
