"""Wrappers that tell an environment's real steps from its resets, and keep the true last observation of an episode."""

from __future__ import annotations

import logging
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from tdstream.sim.policies import Array
from tdstream.sim.simulator import Step
from tdstream.sim.spaces import Observations, may_be_reused, spaces_of

log = logging.getLogger(__name__)

_RESET_FIRST = "call reset() after wrapping the environment, so that the state of its first step is known"


class Steps:
    """What both wrappers have. A `policy` hears of each step through `observe`, and of a cut through `abandon`."""

    def _watch(self, env: Any, policy: Any) -> None:
        observations, actions = spaces_of(env)
        self.observations = Observations(observations)
        self._first_action = int(actions.start) if isinstance(actions, spaces.Discrete) else None
        self._observe: Callable[[Array, Array], None] | None = getattr(policy, "observe", None)
        self._abandon: Callable[[Array], None] | None = getattr(policy, "abandon", None)
        self._has_warned = False

    def _cut(self, lanes: Array, look_alike: Array) -> None:
        """These lanes were reset in mid-episode. Those that `look_alike` start again in the state that they left."""
        if self._abandon:
            self._abandon(lanes)

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(problem)

    def _warn_of_steps_after_the_end(self) -> None:
        self._warn("the environment was stepped after it terminated; such steps are left out until it is reset")


class SingleSteps(Steps, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives each real step to `take`, with the arguments of `Writer.append` up to the action."""

    def __init__(self, env: gymnasium.Env[Any, Any], policy: Any, take: Callable[..., None]) -> None:
        gymnasium.Wrapper.__init__(self, env)
        self._watch(env, policy)
        self._take, self._read = take, self.observations.one
        self._resets_itself = _has_autoreset(env)
        self.latest: Any = None  # the state that the next step starts from
        self._is_under_way = self._is_over = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        left, self.latest = self.latest, self._read(result[0])
        if self._is_under_way:
            self._cut(np.ones(1, bool), np.array([left == self.latest]))
        self._is_under_way = self._is_over = False
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if (state := self.latest) is None:
            raise gymnasium.error.ResetNeeded(_RESET_FIRST)
        result = observation, reward, terminated, truncated, _ = self.env.step(action)
        self.latest = next_state = self._read(observation)
        if self._is_over:
            self._pass_over()
            return result
        ended = terminated or truncated
        self._is_under_way, self._is_over = not ended, ended and (terminated or self._resets_itself)
        if self._observe:
            self._observe(np.array([reward], float), np.array([ended], bool))
        choice = None if self._first_action is None else int(action) - self._first_action
        self._take(state, reward, next_state, terminated, truncated and not terminated, choice)
        return result

    def _pass_over(self) -> None:
        self._is_over = not self._resets_itself
        if self._is_over:
            self._warn_of_steps_after_the_end()
        if self._observe:
            self._observe(np.zeros(1), np.zeros(1, bool))


class VectorSteps(Steps, VectorWrapper):
    """Gives each step to `take`, with a mask of the lanes in which it really happened."""

    def __init__(self, env: VectorEnv[Any, Any, Any], policy: Any, take: Callable[[Step, Array], None]) -> None:
        VectorWrapper.__init__(self, env)
        self._watch(env, policy)
        self._take, self.mode, base = take, _autoreset_mode(env), env.unwrapped
        self.latest: Any = None  # the states that the next step starts from
        self._none = self._under_way = self._over = np.zeros(env.num_envs, bool)
        self._honours_masks = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Without shared memory, Gymnasium's workers still spend a step on an autoreset after `reset` has done it.
        self._resets_twice = self.mode is AutoresetMode.NEXT_STEP and getattr(base, "shared_memory", None) is False
        self._trusts_finals = isinstance(base, SyncVectorEnv) or not may_be_reused(self.observations.space)
        for lane in base.envs if isinstance(base, SyncVectorEnv) and self.mode is AutoresetMode.SAME_STEP else ():
            lane.step = partial(_step_and_keep_the_last, lane.step)  # type: ignore[method-assign]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        lanes = np.array((options or {}).get("reset_mask", ~self._none), bool)  # Gymnasium takes it out of the dict
        result = self.env.reset(seed=seed, options=options)
        left, self.latest = self.latest, self.observations.many(result[0])
        if left is not None:
            look_alike = _equal(left, self.latest)
            lanes = lanes if self._honours_masks else lanes | ~look_alike
            if (cut := lanes & self._under_way).any():
                self._cut(cut, cut & look_alike)
        self._under_way = self._under_way & ~lanes
        self._over = self._over if self._resets_twice else self._over & ~lanes
        return result

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if (states := self.latest) is None:
            raise gymnasium.error.ResetNeeded(_RESET_FIRST)
        choices = None if self._first_action is None else np.reshape(actions, -1).astype(int) - self._first_action
        result = observations, rewards, terminated, truncated, info = self.env.step(actions)
        self.latest = next_states = self.observations.many(observations)
        rewards, terminated = np.array(rewards, float), np.array(terminated, bool)
        truncated, real = np.array(truncated, bool) > terminated, ~self._over
        ended = (terminated | truncated) & real
        self._under_way = real ^ ended
        if self._observe:
            self._observe(np.where(real, rewards.T, 0).T, ended.copy())
        if self.mode is AutoresetMode.NEXT_STEP:
            self._over = ended
        elif self.mode is AutoresetMode.DISABLED:
            if not real.all():
                self._warn_of_steps_after_the_end()
            self._over = self._over | terminated
        elif ended.any():
            next_states = next_states.copy()
            next_states[ended] = self.observations.stacked([*map(self.observations.one, info["final_obs"][ended])])
            real = real if self._trusts_finals else ~self._overwritten(next_states, truncated)
        self._take(Step(states, rewards, next_states, terminated, truncated, choices), real)
        return result

    def _overwritten(self, next_states: Array, truncated: Array) -> Array:
        """Lanes whose last observation may be the next episode's first. One that differs clears the environment."""
        self._trusts_finals = not _equal(next_states, self.latest).all()
        if self._trusts_finals or not truncated.any():
            return self._none
        self._warn(
            "a truncated episode's last observation equals the next one's first, so that step is left out: "
            "under SAME_STEP, the environment's reset must return a new array and not overwrite the old one"
        )
        return truncated


def _step_and_keep_the_last(step: Callable[[Any], Any], action: Any) -> Any:
    """Gymnasium does not copy `final_obs` before it resets the lane, which may overwrite it."""
    result = observation, reward, terminated, truncated, info = step(action)
    return (deepcopy(observation), reward, terminated, truncated, info) if terminated or truncated else result


def _equal(states: Array, others: Array) -> Array:
    return np.asarray((states == others).reshape(len(states), -1).all(axis=1))


def _has_autoreset(env: gymnasium.Env[Any, Any]) -> bool:
    return isinstance(env, gymnasium.wrappers.Autoreset) or (
        isinstance(env, gymnasium.Wrapper) and _has_autoreset(env.env)
    )


def _autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Gymnasium 1.1 to 1.3 write the mode into a `metadata` that other environments share, and overwrite."""
    own = getattr(env.unwrapped, "autoreset_mode", None)
    if own is not None and own != env.unwrapped.metadata.get("autoreset_mode"):
        return AutoresetMode(own)
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))  # a wrapper may declare another
