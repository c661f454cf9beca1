"""A problem given by a table, so that the same model is sampled and solved exactly."""

import numpy as np
from numpy.typing import ArrayLike

from tdstream.core.transitions import Transitions
from tdstream.sim.behaviour import Array, Behaviour, Seed
from tdstream.sim.simulator import Simulator
from tdstream.sim.table import OutcomeTable

# Visits discounted this little are the stationary distribution, to about seven digits.
ALMOST_ONE = 1 - 1e-9


class FiniteProblem(Simulator):
    """`next_state` is (states, outcomes) or (states, actions, outcomes), and `reward` and `terminated` broadcast to it.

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
            spread: Array = np.ascontiguousarray(np.broadcast_to(values, next_state.shape), dtype)
            return spread.reshape(self.states, -1, self.outcomes)

        self.table = OutcomeTable(
            full(1 / self.outcomes, float), full(next_state, int), full(reward, float), full(terminated, bool)
        )
        self.endless = not self.table.terminated.any()

    def values(self, policy: Behaviour = None, gamma: float | None = None) -> Array:
        """The exact value of each state."""
        return self.table.values(self.gamma if gamma is None else gamma, policy)

    def q_values(self, policy: Behaviour = None) -> Array:
        return self.table.q_values(self.gamma, policy)

    def optimal_q(self) -> Array:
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

    def path(self, steps: int, seed: Seed = None) -> Transitions:
        """One lane of exactly `steps` rows under the random policy, starting again after each ending."""
        rng = np.random.default_rng(seed)
        width = self.table.next_state[0].size
        following = np.where(self.table.terminated, -1, self.table.next_state).ravel().data
        # Stepping one lane in Python is some fifty times as fast as through NumPy.
        state, cells = -1, []
        for start, draw in zip(self.reset(steps, rng).tolist(), _draw(width, steps, rng).tolist(), strict=True):
            cell = (start if state < 0 else state) * width + draw
            cells.append(cell)
            state = following[cell]
        taken = np.array(cells, np.int64)
        action = taken % width // self.outcomes if self.actions else None
        return self.observed(Transitions(taken // width, *self._look_up(taken), action=action))

    def _look_up(self, cells: Array) -> tuple[Array, Array, Array]:
        return self.table.reward.take(cells), self.table.next_state.take(cells), self.table.terminated.take(cells)


def _draw(choices: int, count: int, rng: np.random.Generator) -> Array:
    """As `rng.integers`, at a third of its cost a call."""
    return (rng.random(count) * choices).astype(np.int64)
