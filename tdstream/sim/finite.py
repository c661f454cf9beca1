"""A problem given by a table, which is both sampled and solved exactly. SciPy loads only for a solve."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, NoValueError
from tdstream.sim.policies import Array, Behaviour, Seed, probabilities
from tdstream.sim.simulator import Simulator

# Visits discounted this little are the stationary distribution, to about seven digits.
ALMOST_ONE = 1 - 1e-9
FEW_EPISODES = 100  # from about here, stepping them all at once pays
STRETCH = 512
MAX_SWEEPS = 100_000


@dataclass(frozen=True)
class OutcomeTable:
    """What can follow each action in each state. Every array has the shape (states, actions, outcomes)."""

    probability: Array
    next_state: Array
    reward: Array
    terminated: Array

    def values(self, gamma: float, policy: Behaviour = None) -> Array:
        """V = (I − γP)⁻¹ r for a policy, by default the uniformly random one."""
        weight = self._weights(policy)
        moves = self._moves(weight)
        if gamma == 1 and not _all_reach(moves, (weight * self.terminated).sum(axis=(1, 2)) > 0):
            raise NoValueError("with gamma = 1 every state must lead to an ending, and some never do: lower gamma")
        return _solve_discounted(gamma * moves, (weight * self.reward).sum(axis=(1, 2)))

    def q_values(self, gamma: float, policy: Behaviour = None) -> Array:
        """(states, actions): the worth of one action, with the policy followed after it."""
        return self._backup(gamma, self.values(gamma, policy))

    def optimal_q(self, gamma: float) -> Array:
        """Q* by value iteration."""
        q = np.zeros(self.probability.shape[:2])
        for _ in range(MAX_SWEEPS):
            q, previous = self._backup(gamma, q.max(axis=1)), q
            if np.abs(q - previous).max() <= 1e-14 * np.abs(q).max():
                return q
        raise NoValueError(f"value iteration did not settle in {MAX_SWEEPS:,} sweeps: lower gamma")

    def visits(self, start: Array, gamma: float = 1.0, policy: Behaviour = None) -> Array:
        """The discounted number of visits to each state in one episode, given the start probabilities."""
        return _solve_discounted(gamma * self._moves(self._weights(policy)).T, start)

    def _backup(self, gamma: float, values: Array) -> Array:
        later = np.where(self.terminated, 0.0, values[self.next_state])
        return np.asarray((self.probability * (self.reward + gamma * later)).sum(axis=2))

    def _weights(self, policy: Behaviour) -> Array:
        """The probability of each action and outcome together."""
        states, actions, _ = self.probability.shape
        if policy is None:
            return np.asarray(self.probability / actions)
        table = probabilities(policy(np.arange(states)) if callable(policy) else policy, actions)
        if len(table) != states:
            raise InputError(f"the policy covers {len(table)} states, and the problem has {states}")
        return np.asarray(self.probability * table[:, :, None])

    def _moves(self, weight: Array) -> Any:
        """The sparse matrix P of moves that do not end the episode."""
        from scipy import sparse

        goes_on = ~self.terminated & (weight > 0)
        entries = weight[goes_on], (goes_on.nonzero()[0], self.next_state[goes_on])
        return sparse.csc_array(entries, shape=(len(weight), len(weight)))


def _all_reach(moves: Any, targets: Array) -> bool:
    from scipy.sparse.csgraph import dijkstra

    return bool(targets.any() and np.isfinite(dijkstra(moves.T, indices=targets.nonzero()[0], min_only=True)).all())


def _solve_discounted(moves: Any, right: Array) -> Array:
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    return np.atleast_1d(spsolve(sparse.csc_array(sparse.eye_array(len(right)) - moves), right))


class FiniteProblem(Simulator):
    """A problem with finitely many states, whose values are known exactly.

    `next_state` is (states, outcomes) or (states, actions, outcomes), and `reward` and `terminated` broadcast to it.
    Outcomes are equally likely, so that a step is one draw and one look-up: repeat one to make it likelier.
    Episodes start at one of `starts`, equally likely too.
    """

    def __init__(
        self, next_state: Array, reward: ArrayLike, terminated: ArrayLike, *, starts: ArrayLike, gamma: float
    ) -> None:
        self.states, self.outcomes = len(next_state), next_state.shape[-1]
        self.actions = next_state.shape[1] if next_state.ndim == 3 else None
        self.starts = np.atleast_1d(starts)
        self.gamma = gamma

        def full(values: ArrayLike, dtype: type) -> Array:
            cells: Array = np.ascontiguousarray(np.broadcast_to(values, next_state.shape), dtype)
            return cells.reshape(self.states, -1, self.outcomes)

        self.table = OutcomeTable(
            full(1 / self.outcomes, float), full(next_state, int), full(reward, float), full(terminated, bool)
        )
        self.endless = not self.table.terminated.any()

    def values(self, policy: Behaviour = None, gamma: float | None = None) -> Array:
        """The exact value of each state."""
        return self.table.values(self.gamma if gamma is None else gamma, policy)

    def q_values(self, policy: Behaviour = None) -> Array:
        """(states, actions): the exact value of each action, with the policy followed after it."""
        return self.table.q_values(self.gamma, policy)

    def optimal_q(self) -> Array:
        """(states, actions): the exact value of each action, with the best policy followed after it."""
        return self.table.optimal_q(self.gamma)

    def distribution(self, policy: Behaviour = None) -> Array:
        """The long-run share of steps taken from each state: the weights of an RMS error."""
        start = np.bincount(self.starts, minlength=self.states).astype(float)
        visits = self.table.visits(start, ALMOST_ONE if self.endless else 1.0, policy)
        return np.asarray(visits / visits.sum())

    def reset(self, count: int, rng: np.random.Generator) -> Array:
        return self.starts.repeat(count) if len(self.starts) == 1 else self.starts[_draw(len(self.starts), count, rng)]

    def step(self, states: Array, actions: Array | None, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        rows = states if actions is None else states * (self.actions or 1) + actions
        return self._look_up(rows * self.outcomes + _draw(self.outcomes, len(states), rng))

    def episodes(
        self, count: int, seed: Seed = None, *, policy: Behaviour = None, time_limit: int | None = None
    ) -> Transitions:
        if policy is not None or time_limit or self.time_limit or self.endless or not 0 < count < FEW_EPISODES:
            return super().episodes(count, seed, policy=policy, time_limit=time_limit)
        stretches, parts, endings = self._one_lane(STRETCH, seed), [], 0
        while endings < count:
            parts.append(next(stretches))
            endings += int(self.table.terminated.take(parts[-1]).sum())
        cells = np.concatenate(parts)
        return self._rows(cells[: self.table.terminated.take(cells).nonzero()[0][count - 1] + 1])

    def path(self, steps: int, seed: Seed = None) -> Transitions:
        """One lane of exactly `steps` rows under the random policy, starting again after each ending."""
        return self._rows(next(self._one_lane(steps, seed)))

    def _one_lane(self, steps: int, seed: Seed) -> Iterator[Array]:
        """Endless stretches of the table's cells. Python steps one lane far faster than NumPy does."""
        rng = np.random.default_rng(seed)
        width, state = self.table.next_state[0].size, -1
        following = np.where(self.table.terminated, -1, self.table.next_state).ravel().data
        while True:
            cells = []
            for start, draw in zip(self.reset(steps, rng).tolist(), _draw(width, steps, rng).tolist(), strict=True):
                cell = (start if state < 0 else state) * width + draw
                cells.append(cell)
                state = following[cell]
            yield np.array(cells, np.int64)

    def _rows(self, cells: Array) -> Transitions:
        states, actions = np.divmod(cells // self.outcomes, self.actions or 1)
        batch = Transitions(states, *self._look_up(cells), truncated=False, action=actions if self.actions else None)
        return self.observed(batch)

    def _look_up(self, cells: Array) -> tuple[Array, Array, Array]:
        return self.table.reward.take(cells), self.table.next_state.take(cells), self.table.terminated.take(cells)


def _draw(choices: int, count: int, rng: np.random.Generator) -> Array:
    """As `rng.integers`, at a third of its cost a call."""
    return (rng.random(count) * choices).astype(np.int64)
