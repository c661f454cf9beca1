"""Steps of Gymnasium environments. Each keeps the true last observation of an episode, and leaves resets out."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Env, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from tdstream.data.transitions import Transitions
from tdstream.sim.behaviour import Behaviour
from tdstream.sim.spaces import actor, state_reader
from tdstream.sim.steps import Step, by_lane


def single_batches(
    env: Env[Any, Any], policy: Behaviour, rng: np.random.Generator, steps: int
) -> Iterator[Transitions]:
    read = state_reader(env.observation_space)
    batched = batch_space(env.action_space, 1)
    act = actor(env.action_space, batched, policy, rng)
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


def vector_batches(
    env: VectorEnv[Any, Any, Any], policy: Behaviour, rng: np.random.Generator, steps: int
) -> Iterator[Transitions]:
    read = state_reader(env.single_observation_space)
    act = actor(env.single_action_space, env.action_space, policy, rng)
    mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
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


def _seed(rng: np.random.Generator) -> int:
    """Drawn, because a vector environment counts up from its seed: workers 0 and 1 would share all lanes but one."""
    return int(rng.integers(2**62))
