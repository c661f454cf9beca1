"""Seeded sampling from any problem that can step many copies of itself at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tdstream.data.transitions import Transitions
from tdstream.errors import SpecError
from tdstream.sim.policies import Array, Behaviour, Seed, chooser

DEFAULT_LANES = 512


class Step(NamedTuple):
    """One step of every lane."""

    state: Array
    reward: Array
    next_state: Array
    terminated: Array
    truncated: Array
    action: Array | None


class Simulator(ABC):
    """A problem to sample from. A subclass gives `gamma`, `reset` and `step`, and gets `episodes` and `source`."""

    gamma: float
    actions: int | None = None
    time_limit: int | None = None
    endless: bool = False

    @abstractmethod
    def reset(self, count: int, rng: np.random.Generator) -> Array:
        """`count` start states."""

    @abstractmethod
    def step(self, states: Array, actions: Array | None, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """The rewards, next states and terminated flags, as new arrays."""

    def observed(self, batch: Transitions) -> Transitions:
        """The rows as a learner gets them."""
        return batch

    def episodes(
        self, count: int, seed: Seed = None, *, policy: Behaviour = None, time_limit: int | None = None
    ) -> Transitions:
        """Whole episodes, one after another in one lane. Those that reach the time limit are truncated."""
        limit = time_limit or self.time_limit
        if count < 1:
            raise SpecError(f"ask for at least one episode, not {count}")
        if self.endless and limit is None:
            raise SpecError("this problem never ends: give a time_limit, or use source()")
        rng = _generator(seed, policy)
        advance = self._stepper(policy, limit, rng)
        states, running = self.reset(count, rng), np.arange(count)
        steps: list[Step] = []
        owners = []
        while len(running):
            step = advance(states, len(steps) + 1)
            steps.append(step)
            owners.append(running)
            going = ~(step.terminated | step.truncated)
            states, running = step.next_state.compress(going, axis=0), running[going]
        return self.observed(by_episode(steps, owners))

    def source(
        self, seed: Seed = None, *, policy: Behaviour = None, lanes: int = DEFAULT_LANES, steps: int = 64
    ) -> Iterator[Transitions]:
        """Endless batches of `steps` rows from each of `lanes` copies, which start again when they end."""
        rng = _generator(seed, policy)
        advance = self._stepper(policy, self.time_limit, rng)
        states, ages = self.reset(lanes, rng), np.zeros(lanes, np.int64)
        while True:
            taken = []
            for _ in range(steps):
                ages += 1
                step = advance(states, ages)
                taken.append(step)
                states = step.next_state
                ended = (step.terminated | step.truncated).nonzero()[0]
                if len(ended):
                    states = states.copy()
                    states[ended] = self.reset(len(ended), rng)
                    ages[ended] = 0
            yield self.observed(by_lane(taken))

    def _stepper(
        self, policy: Behaviour, limit: int | None, rng: np.random.Generator
    ) -> Callable[[Array, Array | int], Step]:
        if self.actions is None and policy is not None:
            raise SpecError("this problem has no actions, so it cannot follow a policy")
        choose = chooser(policy, self.actions, rng) if self.actions else None

        def advance(states: Array, ages: Array | int) -> Step:
            actions = choose(states) if choose else None
            rewards, next_states, terminated = self.step(states, actions, rng)
            truncated = ~terminated & (ages >= limit) if limit else np.zeros(len(states), bool)
            return Step(states, rewards, next_states, terminated, truncated, actions)

        return advance


def _generator(seed: Seed, policy: Behaviour) -> np.random.Generator:
    """A policy function may have been given the same seed, and its draws must not be the problem's."""
    rng = np.random.default_rng(seed)
    return rng.spawn(1)[0] if callable(policy) else rng


def by_lane(steps: Sequence[Step]) -> Transitions:
    """The steps as a batch with each lane's rows together, which the wire and the learner handle fastest."""
    columns = {name: lane_by_lane(arrays) for name, arrays in _columns(steps).items()}
    return Transitions(**columns, trajectory=np.arange(len(steps[0].state)).repeat(len(steps)))


def by_episode(steps: Sequence[Step], episodes: Sequence[Array]) -> Transitions:
    """One episode after another in one lane. `episodes` says, step by step, which episode each row is of."""
    order = np.concatenate(episodes).argsort(kind="stable")
    return Transitions(**{name: np.concatenate(arrays).take(order, axis=0) for name, arrays in _columns(steps).items()})


def _columns(steps: Sequence[Step]) -> dict[str, Sequence[Array]]:
    columns = zip(Step._fields, zip(*steps, strict=True), strict=True)
    return {name: arrays for name, arrays in columns if arrays[0] is not None}


def lane_by_lane(arrays: Sequence[Array]) -> Array:
    return np.array(arrays).swapaxes(0, 1).reshape(-1, *arrays[0].shape[1:])
