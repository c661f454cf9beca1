"""The policy whose action values LSTDQ learns."""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats, as_array, check_choices, check_numbers, read_only
from tdstream.data.schema import Schema
from tdstream.errors import InputError, SpecError
from tdstream.estimators.actions import one_hot
from tdstream.features.code import UserFunction, allow

_SUM_TOLERANCE = 1e-6


class TargetPolicy:
    """A table or function that gives each state an action or a row of probabilities, or a `Policy` to follow."""

    def __init__(self, policy: Any, schema: Schema) -> None:
        self._actions = schema.actions or 0
        self.code: UserFunction | None = None
        self._choose: Callable[[Array], Any]
        self.describe: Callable[[], dict[str, Any]]
        self.fallible = not isinstance(policy, list | tuple | np.ndarray)  # a table is checked once and for all
        if hasattr(policy, "greedy"):
            self._follow(policy, schema)
        elif isinstance(policy, str) or callable(policy):
            if isinstance(policy, str):
                allow(policy)
            function = self.code = policy if isinstance(policy, UserFunction) else UserFunction(policy)
            self._choose = lambda states: function(read_only(states))
            self.describe = lambda: {"function": function.name}
        else:
            self._look_up(policy, schema)

    def _follow(self, policy: Any, schema: Schema) -> None:
        if (policy.actions, policy.schema.width) != (schema.actions, schema.width):
            raise SpecError("policy: that estimate has other states or actions than this model")
        bare = policy.replace(spread=None, target=None)
        self._choose = bare.greedy
        self.describe = lambda: {"estimate": base64.b64encode(bare.to_bytes()).decode()}

    def _look_up(self, policy: Any, schema: Schema) -> None:
        if schema.states is None:
            raise SpecError("policy: a table needs discrete states; give a function instead")
        try:
            table = self._as_shares(policy, schema.states)
        except InputError as error:
            raise SpecError(f"policy: {'' if error.row is None else f'state {error.row}: '}{error.problem}") from None
        self._choose = table.__getitem__
        self.describe = lambda: {"table": np.asarray(policy).tolist()}

    def shares(self, states: Array) -> Floats:
        """(n, A) probabilities for checked states."""
        return self._as_shares(self._choose(states), len(states)) if len(states) else np.empty((0, self._actions))

    def _as_shares(self, choices: Any, count: int) -> Floats:
        array = as_array(choices, "policy")
        if array.shape == (count,):
            return one_hot(check_choices(array, "policy", self._actions), self._actions)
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
        raise SpecError('policy: expected a table, { function = "module:name" } or { greedy = "policy.npz" }')
