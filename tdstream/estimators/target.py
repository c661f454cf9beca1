"""The policy whose action values LSTDQ learns."""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats, as_array, check_numbers, places_of, read_only
from tdstream.data.schema import Schema
from tdstream.errors import InputError, SpecError
from tdstream.estimators.actions import one_hot
from tdstream.features.code import UserFunction, allow

_SUM_TOLERANCE = 1e-6
_EXPECTED = 'policy: expected a table, { function = "module:name" } or { greedy = "policy.npz" }'


class TargetPolicy:
    """A table or function that gives each state an action or a row of probabilities, or a `Policy` to follow."""

    def __init__(self, policy: Any, schema: Schema) -> None:
        self._schema, self._actions = schema, schema.actions or 0
        self.fallible = not isinstance(policy, list | tuple | np.ndarray)  # a table is checked once and for all
        self._source: Any
        self._codes = schema.all_states if schema.codes else None
        if hasattr(policy, "greedy"):
            if (policy.actions, *_state_of(policy.schema)) != (schema.actions, *_state_of(schema)):
                raise SpecError("policy: that estimate has other states or actions than this model")
            self._source = policy.replace(**dict.fromkeys(("jackknife", "support", "starts", "target", "cross_fit")))
        elif isinstance(policy, str) or callable(policy):
            if isinstance(policy, str):
                allow(policy)
            self._source = policy if isinstance(policy, UserFunction) else UserFunction(policy)
        elif policy is None:
            raise SpecError(_EXPECTED)
        elif schema.states is None:
            raise SpecError("policy: a table needs discrete states; give a function instead")
        else:
            try:
                self._source, self._given = self._as_shares(policy, schema.states), np.asarray(policy).tolist()
            except InputError as error:
                place = "" if error.row is None else f"state {error.row}: "
                raise SpecError(f"policy: {place}{error.problem}") from None

    def __eq__(self, other: object) -> bool:
        if isinstance(other, TargetPolicy) and isinstance(self._source, UserFunction):
            return bool(isinstance(other._source, UserFunction) and self._source == other._source)
        return isinstance(other, TargetPolicy) and self.describe() == other.describe()

    def describe(self) -> dict[str, Any]:
        if isinstance(self._source, UserFunction):
            return {"function": self._source.name}
        if isinstance(self._source, np.ndarray):
            return {"table": self._given}
        return {"estimate": base64.b64encode(self._source.to_bytes()).decode()}

    def shares(self, states: Array) -> Floats:
        """(n, A) probabilities for checked states."""
        if isinstance(self._source, np.ndarray):
            return np.asarray(self._source[states if self._codes is None else places_of(states, self._codes)])
        if not len(states):
            return np.empty((0, self._actions))
        if not isinstance(self._source, UserFunction):
            return self._as_shares(self._source.greedy(states), len(states))
        named, given = self._schema.named, read_only(states)
        return self._as_shares(self._source(named.columns(given) if named else given), len(states))

    def _as_shares(self, choices: Any, count: int) -> Floats:
        array = as_array(choices, "policy")
        if array.shape == (count,):
            return one_hot(self._schema.check_actions(array, "policy"), self._actions)
        if array.shape != (count, self._actions):
            expected = f"{count} actions, or {count} rows of {self._actions} probabilities"
            raise InputError(f"expected {expected}, got shape {array.shape}", column="policy")
        shares = check_numbers(array, "policy", 0, 1 + _SUM_TOLERANCE).astype(np.float64)
        sums = shares @ np.ones(self._actions)
        for row in np.flatnonzero(abs(sums - 1) > _SUM_TOLERANCE):
            raise InputError(f"the probabilities sum to {sums[row]:g}, not 1", row=int(row), column="policy")
        return np.asarray(shares / sums[:, None])

    @staticmethod
    def from_description(description: dict[str, Any], schema: Schema, load: Callable[[bytes], Any]) -> TargetPolicy:
        """The inverse of `describe`. It never allows the code that a description names."""
        match description:
            case {"table": table, **rest} if not rest and isinstance(table, list):
                return TargetPolicy(table, schema)
            case {"function": str(name), **rest} if not rest:
                return TargetPolicy(UserFunction(name), schema)
            case {"estimate": str(encoded), **rest} if not rest:
                return TargetPolicy(load(base64.b64decode(encoded)), schema)
        raise SpecError(_EXPECTED)


def _state_of(schema: Schema) -> tuple[int, list[str] | None]:
    return schema.width, schema.named.names if schema.named else None
