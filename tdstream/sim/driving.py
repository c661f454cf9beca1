"""Steps a Gymnasium environment under a policy, and gathers its real steps into batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from tdstream.data.transitions import Transitions
from tdstream.errors import SpecError
from tdstream.sim.policies import Array, Behaviour, chooser
from tdstream.sim.spaces import Observations, spaces_of
from tdstream.sim.steps import RawStep, SingleSteps, VectorSteps


def batches(env: Any, policy: Behaviour, rng: np.random.Generator, steps: int) -> Iterator[Transitions]:
    return (_vector_batches if isinstance(env, VectorEnv) else _single_batches)(env, policy, rng, steps)


def _single_batches(
    env: Env[Any, Any], policy: Behaviour, rng: np.random.Generator, steps: int
) -> Iterator[Transitions]:
    taken: list[RawStep] = []
    watched = SingleSteps(env, policy, taken.append)
    stacked, space = watched.observations.stacked, env.action_space
    batched = batch_space(space, 1)
    act = _actor(env, watched.observations, batched, policy, rng)
    watched.reset(seed=_seed(rng))
    while True:
        if not isinstance(space, spaces.Discrete):
            actions = (next(iterate(batched, act(stacked([watched.latest])))) for _ in range(steps))
        elif policy is None:  # one draw for the whole batch costs as little as one for a step
            actions = (space.start + rng.integers(space.n, size=steps)).tolist()
        else:
            actions = (act(stacked([watched.latest])).item() for _ in range(steps))
        for action in actions:
            _, _, terminated, truncated, _ = watched.step(action)
            if terminated or truncated:
                watched.reset()
        yield watched.batch(taken)
        taken.clear()


def _vector_batches(
    env: VectorEnv[Any, Any, Any], policy: Behaviour, rng: np.random.Generator, steps: int
) -> Iterator[Transitions]:
    taken: list[RawStep] = []
    watched = VectorSteps(env, policy, taken.append)
    act = _actor(env, watched.observations, env.action_space, policy, rng)
    watched.reset(seed=_seed(rng))
    while True:
        for _ in range(steps):
            _, _, terminated, truncated, _ = watched.step(act(watched.latest))
            if watched.mode is AutoresetMode.DISABLED and (ended := np.logical_or(terminated, truncated)).any():
                watched.reset(options={"reset_mask": ended})
        yield watched.batch(taken)
        taken.clear()


def _seed(rng: np.random.Generator) -> int:
    """Drawn, because a vector environment counts up from its seed: workers 0 and 1 would share all lanes but one."""
    return int(rng.integers(2**62))


def _actor(
    env: Any, observations: Observations, batched: spaces.Space[Any], policy: Behaviour, rng: np.random.Generator
) -> Callable[[Array], Any]:
    """From a batch of states to the environment's actions. A policy counts Discrete ones from 0."""
    seen, actions = spaces_of(env)
    if callable(policy):
        function = policy
        policy = lambda states: function(observations.for_policy(states))  # noqa: E731
    elif policy is not None and not (isinstance(seen, spaces.Discrete) and isinstance(actions, spaces.Discrete)):
        raise SpecError("a policy table needs Discrete observations and Discrete actions: give a function")
    if isinstance(actions, spaces.Discrete):
        choose, first = chooser(policy, int(actions.n), rng), int(actions.start)
        if not callable(policy) and isinstance(seen, spaces.Discrete):
            return lambda states: choose(states - seen.start) + first
        return (lambda states: choose(states) + first) if first else choose
    if callable(policy):
        return policy
    batched.seed(int(rng.integers(2**31)))
    return lambda _states: batched.sample()
