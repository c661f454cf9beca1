"""The Gymnasium adapter. It keeps the true last observation of each episode, and leaves resets out.

Gymnasium is optional, so it is imported on first use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tdstream.data.transitions import Transitions
from tdstream.errors import SpecError
from tdstream.sim.finite import OutcomeTable
from tdstream.sim.policies import Array, Behaviour, Seed, chooser
from tdstream.sim.simulator import Step, by_lane

if TYPE_CHECKING:
    from gymnasium import Env, Space
    from gymnasium.vector import AutoresetMode, VectorEnv

# From a batch of states: the actions for the environment, and the `action` column if there is one.
Actor = Callable[[Array], tuple[Any, Array | None]]


def gym_source(env: Any, seed: Seed = None, *, policy: Behaviour = None, steps: int = 64) -> Iterator[Transitions]:
    """Endless batches from a single or vector environment, one for every `steps` calls of `env.step`.

    Each sub-environment is a lane. Box observations are flattened; Discrete observations and actions count from 0.
    A policy function takes a batch of such states, also for a single environment, and gives an action for each.
    """
    from gymnasium.vector import VectorEnv

    batches = _vector_batches if isinstance(env, VectorEnv) else _single_batches
    return batches(env, policy, np.random.default_rng(seed), steps)


def gym_table(env: Any) -> OutcomeTable:
    """The model that FrozenLake, CliffWalking and Taxi publish as `env.unwrapped.P`. It knows no time limit."""
    model = getattr(env.unwrapped, "P", None)
    if model is None:
        raise SpecError(f"{type(env.unwrapped).__name__} has no table of transitions P, so it has no exact values")
    widest = max(len(outcomes) for actions in model.values() for outcomes in actions.values())
    cells = np.zeros((len(model), len(model[0]), widest, 4))
    for state, actions in model.items():
        for action, outcomes in actions.items():
            cells[state, action, : len(outcomes)] = outcomes
    probability, next_state, reward, terminated = np.moveaxis(cells, -1, 0)
    return OutcomeTable(probability, next_state.astype(int), reward, terminated.astype(bool))


def _single_batches(
    env: Env[Any, Any], policy: Behaviour, rng: np.random.Generator, steps: int
) -> Iterator[Transitions]:
    from gymnasium import spaces
    from gymnasium.vector.utils import batch_space, iterate

    read = _state_reader(env.observation_space)
    batched = batch_space(env.action_space, 1)
    act = _actor(env.action_space, batched, policy, rng)
    discrete = isinstance(env.action_space, spaces.Discrete)
    state = read([env.reset(seed=_seed(rng))[0]])
    while True:
        rows, actions = [], []
        for _ in range(steps):
            chosen, action = act(state)
            observation, reward, terminated, truncated, _ = env.step(
                int(chosen[0]) if discrete else next(iterate(batched, chosen))
            )
            next_state = read([observation])
            rows.append((state[0], float(reward), next_state[0], terminated, truncated and not terminated))
            actions.append(action)
            state = read([env.reset()[0]]) if terminated or truncated else next_state
        columns = dict(zip(Step._fields, map(np.array, zip(*rows, strict=True)), strict=False))
        yield Transitions(**columns, action=np.array(actions)[:, 0] if discrete else None)


def _vector_batches(
    env: VectorEnv[Any, Any, Any], policy: Behaviour, rng: np.random.Generator, steps: int
) -> Iterator[Transitions]:
    from gymnasium.vector import AutoresetMode

    read = _state_reader(env.single_observation_space)
    act = _actor(env.single_action_space, env.action_space, policy, rng)
    mode = _autoreset_mode(env)
    states = read(env.reset(seed=_seed(rng))[0])
    ended = np.zeros(env.num_envs, bool)
    while True:
        taken, after_ending = [], []
        for _ in range(steps):
            after_ending.append(ended)
            chosen, actions = act(states)
            observations, rewards, terminated, truncated, info = env.step(chosen)
            terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
            ended = terminated | truncated
            following = next_states = read(observations)
            if mode is AutoresetMode.SAME_STEP and ended.any():
                next_states = following.copy()
                next_states[ended] = read(list(info["final_obs"][ended]))
            elif mode is AutoresetMode.DISABLED and ended.any():
                following = next_states.copy()
                following[ended] = read(env.reset(options={"reset_mask": ended})[0])[ended]
            taken.append(Step(states, np.array(rewards), next_states, terminated, truncated & ~terminated, actions))
            states = following
        batch = by_lane(taken)
        # In this mode the step after an ending only resets: its row joins two episodes and never happened.
        yield batch[~np.ravel(after_ending, order="F")] if mode is AutoresetMode.NEXT_STEP else batch


def _autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Gymnasium 1.1 to 1.3 write the mode into a `metadata` that other environments share, and overwrite."""
    from gymnasium.vector import AutoresetMode

    own = getattr(env.unwrapped, "autoreset_mode", None)
    if own is not None and own != env.unwrapped.metadata.get("autoreset_mode"):
        return AutoresetMode(own)
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))  # a wrapper may declare another


def _seed(rng: np.random.Generator) -> int:
    """Drawn, because a vector environment counts up from its seed: workers 0 and 1 would share all lanes but one."""
    return int(rng.integers(2**62))


def _state_reader(space: Space[Any]) -> Callable[[Any], Array]:
    """Reads a batch of observations into a new array, since an environment may reuse its own."""
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        first = int(space.start)
        return lambda observations: np.asarray(observations, np.int64) - first
    if isinstance(space, spaces.Box):
        return lambda observations: np.array(observations, space.dtype).reshape(len(observations), -1)
    raise SpecError(
        f"observations must be Discrete or Box, not {type(space).__name__}: "
        "wrap the environment in gymnasium.wrappers.FlattenObservation"
    )


def _actor(single: Space[Any], batched: Space[Any], policy: Behaviour, rng: np.random.Generator) -> Actor:
    """Discrete actions are recorded, numbered from 0. Any other kind is passed on unrecorded."""
    from gymnasium import spaces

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
