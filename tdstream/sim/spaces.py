"""Gymnasium's observation and action spaces, as a stream sees them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from tdstream.errors import SpecError
from tdstream.sim.behaviour import Array, Behaviour, chooser

# From a batch of states: the actions for the environment, and the `action` column if there is one.
Actor = Callable[[Array], tuple[Any, Array | None]]


def state_reader(space: spaces.Space[Any]) -> Callable[[Any], Array]:
    """Reads a batch of observations into a new array, since an environment may reuse its own."""
    if isinstance(space, spaces.Discrete):
        first = int(space.start)
        return lambda observations: np.asarray(observations, np.int64) - first
    if isinstance(space, spaces.Box):
        return lambda observations: np.array(observations, space.dtype).reshape(len(observations), -1)
    raise SpecError(
        f"observations must be Discrete or Box, not {type(space).__name__}: "
        "wrap the environment in gymnasium.wrappers.FlattenObservation"
    )


def actor(single: spaces.Space[Any], batched: spaces.Space[Any], policy: Behaviour, rng: np.random.Generator) -> Actor:
    """Discrete actions are recorded, numbered from 0. Any other kind is passed on unrecorded."""
    if isinstance(single, spaces.Discrete):
        choose, first = chooser(policy, int(single.n), rng), int(single.start)

        def act(states: Array) -> tuple[Array, Array]:
            actions = choose(states)
            return actions + first, actions

        return act
    if callable(policy):
        return lambda states: (policy(states), None)
    if policy is not None:
        raise SpecError(f"a policy table needs Discrete actions, not {type(single).__name__}: give a function")
    batched.seed(int(rng.integers(2**31)))
    return lambda _states: (batched.sample(), None)
