"""Exact answers from the full model of a finite problem. SciPy loads only when one is asked for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tdstream.errors import InputError, NoValueError
from tdstream.sim.behaviour import Array, Behaviour, probabilities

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
