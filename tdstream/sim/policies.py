"""The forms a policy can take: None (uniformly random), a function of a batch of states, or a table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tdstream.errors import InputError

Array = NDArray[Any]
Chooser = Callable[[Array], ArrayLike]
Behaviour = Chooser | ArrayLike | None
Seed = int | np.random.Generator | np.random.SeedSequence | None


def probabilities(table: ArrayLike, actions: int) -> Array:
    """(states, actions) probabilities, from those or from one action per state."""
    rows = np.asarray(table)
    if rows.ndim == 1:
        return np.eye(actions)[_checked(rows, len(rows), actions)]
    if rows.ndim != 2 or rows.shape[1] != actions:
        raise InputError(f"a policy table has an action or {actions} probabilities per state, not shape {rows.shape}")
    wrong = ~np.isclose(rows.sum(axis=1), 1) | (rows < 0).any(axis=1)
    if wrong.any():
        raise InputError("a policy's probabilities must be non-negative and sum to one", row=int(wrong.argmax()))
    return rows


def chooser(policy: Behaviour, actions: int, rng: np.random.Generator) -> Callable[[Array], Array]:
    """Any form of policy, as a function from states to checked actions."""
    if policy is None:
        return lambda states: rng.integers(actions, size=len(states))
    if callable(policy):
        return lambda states: _checked(np.array(policy(states)), len(states), actions)
    edges = probabilities(policy, actions).cumsum(axis=1)[:, :-1]
    return lambda states: (edges[states] <= rng.random((len(states), 1))).sum(axis=1)


def _checked(chosen: Array, count: int, actions: int) -> Array:
    if chosen.shape != (count,) or chosen.dtype.kind not in "iub":
        raise InputError(f"a policy gives one integer for each of {count} states, not {chosen.dtype} {chosen.shape}")
    chosen = chosen.astype(np.int64, copy=False)
    wrong = (chosen < 0) | (chosen >= actions)
    if wrong.any():
        raise InputError(f"the policy chose action {chosen[wrong][0]}, outside 0 to {actions - 1}")
    return chosen
