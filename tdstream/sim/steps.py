"""Wrappers that tell an environment's real steps from its resets, and keep the true last observation of an episode."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial, reduce
from operator import iadd
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from tdstream.data.transitions import Transitions
from tdstream.errors import InputError
from tdstream.sim.policies import Array
from tdstream.sim.simulator import lane_by_lane
from tdstream.sim.spaces import Observations, may_be_reused, spaces_of

log = logging.getLogger(__name__)

_TERMINATED, _TRUNCATED = 1, 2

# What turns a list of these into a batch, the number of real rows, and then the cells. A loop pays only for the copies.
RawStep = tuple[Any, ...]


class Steps:
    """Gives each step to `put`. A `policy` hears of each step through `observe`, and of a cut through `cut`."""

    env: Any
    batch: Callable[[list[RawStep]], Transitions]
    truncated: Callable[[RawStep, Array], RawStep]  # a step, had it ended these lanes' episodes

    def __init__(self, env: Any, policy: Any, put: Callable[[RawStep], None]) -> None:
        super().__init__(env)  # type: ignore[call-arg]  # Gymnasium's wrapper comes next
        observations, actions = spaces_of(env)
        self.observations = Observations(observations)
        self.latest: Any = None  # what the next step starts from
        self._first_action = int(actions.start) if isinstance(actions, spaces.Discrete) else None
        self._observe: Callable[[Array, Array], None] | None = getattr(policy, "observe", None)
        self._tell_of_cut: Callable[[Array], None] | None = getattr(policy, "cut", None)
        self._put, self._build = put, self.batch
        self._ratio_of: Callable[[Any, Any], Any] | None = None
        self._shown: Any = None  # the latest observation, as the user got it
        self._lanes: Any = 0
        self._last: RawStep = ()
        self._refusal: InputError | None = None
        self._has_warned = False

    def _before_step(self) -> None:
        self._raise_refusal()
        if self.latest is None:
            raise gymnasium.error.ResetNeeded("its state is unknown: reset the whole environment after wrapping it")

    def _raise_refusal(self) -> None:
        if refusal := self._refusal:
            self._refusal = None
            raise refusal

    def _transitions(self, columns: Sequence[Any], actions: Any, lanes: Any, ratios: Any) -> Transitions:
        states, rewards, next_states, terminated, truncated = columns
        choices = None if self._first_action is None else actions - self._first_action
        return Transitions(
            states, rewards, next_states, terminated, truncated > terminated, lanes, choices, ratio=ratios
        )

    def _cut(self, lanes: Array, look_alike: Array) -> None:
        """These lanes were reset in mid-episode. Those that `look_alike` start again in the state that they left."""
        if self._tell_of_cut:
            self._tell_of_cut(lanes)

    def _warn(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(problem)

    def _warn_of_steps_after_the_end(self) -> None:
        self._warn("the environment was stepped after it terminated; such steps are left out until it is reset")


class SingleSteps(Steps, gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], policy: Any, put: Callable[[RawStep], None]) -> None:
        super().__init__(env, policy, put)
        self._read, self._resets_itself = self.observations.one, _has_autoreset(env)
        self._is_under_way = self._is_over = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._shown, info = self.env.reset(seed=seed, options=options)
        left, self.latest = self.latest, self._read(self._shown)
        if self._is_under_way:
            self._cut(np.ones(1, bool), _equal(*map(self.observations.stacked, ([left], [self.latest]))))
        self._is_under_way = self._is_over = False
        return self._shown, info

    def step(self, action: Any) -> Any:
        if (state := self.latest) is None or self._refusal:
            self._before_step()
        ratio = float(self._ratio_of(self._shown, action)) if self._ratio_of and not self._is_over else 1.0
        choice = None if self._first_action is None else int(action)
        result = self._shown, reward, terminated, truncated, _ = self.env.step(action)
        self.latest = after = self._read(self._shown)
        if self._is_over:
            self._pass_over()
            return result
        ending = _TERMINATED if terminated else _TRUNCATED if truncated else 0
        self._is_under_way = not ending
        if ending:
            self._is_over = bool(terminated or self._resets_itself)
        reward = reward if type(reward) is float else np.array(reward).tolist()
        self._last = step = self._build, 1, state, reward, after, ending, choice, self._lanes, ratio
        self._put(step)
        if self._observe:
            self._observe(np.array([reward], float), np.array([ending], bool))
        return result

    def batch(self, steps: list[RawStep]) -> Transitions:
        states, rewards, after, endings, actions, lanes, ratios = _cells(steps)
        stacked, count = self.observations.stacked, len(steps)
        flags = np.frombuffer(bytes(endings), np.uint8) == [[_TERMINATED], [_TRUNCATED]]
        return self._transitions(
            (stacked(states), np.array(rewards, float), stacked(after), *flags),
            None if self._first_action is None else np.fromiter(actions, np.int64, count),
            np.array(lanes) if any(lanes) else None,
            self._ratio_of and np.array(ratios),
        )

    @staticmethod
    def truncated(step: RawStep, _lanes: Array) -> RawStep:
        *earlier, _, choice, lane, ratio = step
        return *earlier, _TRUNCATED, choice, lane, ratio

    def _pass_over(self) -> None:
        self._is_over = not self._resets_itself
        if self._is_over:
            self._warn_of_steps_after_the_end()
        if self._observe:
            self._observe(np.zeros(1), np.zeros(1, bool))


class VectorSteps(Steps, VectorWrapper):
    def __init__(self, env: VectorEnv[Any, Any, Any], policy: Any, put: Callable[[RawStep], None]) -> None:
        super().__init__(env, policy, put)
        self.mode, self._lanes, base = _autoreset_mode(env), np.arange(env.num_envs), env.unwrapped
        self._none = self._under_way = self._over = np.zeros(env.num_envs, bool)
        self._honours_masks = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        # Without shared memory, Gymnasium's workers still spend a step on an autoreset after `reset` has done it.
        self._resets_twice = self.mode is AutoresetMode.NEXT_STEP and getattr(base, "shared_memory", None) is False
        self._trusts_finals = isinstance(base, SyncVectorEnv) or not may_be_reused(self.observations.space)
        for lane in base.envs if isinstance(base, SyncVectorEnv) and self.mode is AutoresetMode.SAME_STEP else ():
            lane.step = partial(_step_and_keep_the_last, lane.step)  # type: ignore[method-assign]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        lanes = np.array((options or {}).get("reset_mask", ~self._none), bool)  # Gymnasium takes it out of the dict
        self._shown, info = self.env.reset(seed=seed, options=options)
        left, self.latest = self.latest, self.observations.many(self._shown)
        if left is None:
            self.latest = self.latest if lanes.all() else None  # another lane may be about to reset itself
        else:
            look_alike = _equal(left, self.latest)
            lanes = lanes if self._honours_masks else lanes | ~look_alike
            if (cut := lanes & self._under_way).any():
                self._cut(cut, cut & look_alike)
        self._under_way = self._under_way & ~lanes
        self._over = self._over if self._resets_twice else self._over & ~lanes
        return self._shown, info

    def step(self, actions: Any) -> Any:
        self._before_step()
        states, ratios = self.latest, None
        if self._ratio_of:
            ratios = np.full(len(states), self._ratio_of(self._shown, actions), float)
        choices = None if self._first_action is None else np.array(actions, np.int64).reshape(len(states))
        result = self._shown, rewards, terminated, truncated, info = self.env.step(actions)
        self.latest = after = self.observations.many(self._shown)
        rewards, terminated, truncated = np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool)
        kept = real = ~self._over
        ended = (terminated | truncated) & real
        self._under_way = real ^ ended
        if self.mode is AutoresetMode.NEXT_STEP:
            self._over = ended
        elif self.mode is AutoresetMode.DISABLED:
            if not real.all():
                self._warn_of_steps_after_the_end()
            self._over = self._over | terminated
        elif ended.any():
            lanes, after = np.flatnonzero(ended), after.copy()
            finals = (info[lane]["final_obs"] if isinstance(info, list) else info["final_obs"][lane] for lane in lanes)
            after[lanes] = self.observations.stacked([*map(self.observations.one, finals)])
            kept = real if self._trusts_finals else ~self._overwritten(after, truncated > terminated)
        cells = states, rewards, after, terminated, truncated, choices, self._lanes, ratios
        self._last = step = self._build, int(np.count_nonzero(kept)), kept, *cells
        self._put(step)
        if self._observe:
            self._observe(np.where(real, rewards.T, 0).T, ended.copy())
        return result

    def batch(self, steps: list[RawStep]) -> Transitions:
        kept, *cells = _cells(steps)
        rows = np.flatnonzero(lane_by_lane(kept))
        *columns, actions, lanes, ratios = (
            None if arrays[0] is None else lane_by_lane(arrays).take(rows, axis=0) for arrays in cells
        )
        return self._transitions(columns, actions, lanes, ratios)

    @staticmethod
    def truncated(step: RawStep, lanes: Array) -> RawStep:
        *earlier, truncated, choices, numbers, ratios = step
        return *earlier, truncated | lanes, choices, numbers, ratios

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


def _cells(steps: list[RawStep]) -> list[list[Any]]:
    """As columns. `zip` would make an iterator for each step, and so many objects set off the garbage collector."""
    joined: list[Any] = reduce(iadd, steps, [])
    return [joined[place :: len(steps[0])] for place in range(2, len(steps[0]))]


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
