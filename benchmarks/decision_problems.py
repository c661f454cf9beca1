"""Problems whose credits, differences and gains are known exactly. The tests use them too."""

import numpy as np
from scipy.signal import lfilter

from tdstream import Transitions

ARRIVALS, SERVICES, PLACES = 0.8, 1.0, 10


def mean_queue_length(arrivals: float = ARRIVALS) -> float:
    """Of an M/M/1/10 queue."""
    chances = (arrivals / SERVICES) ** np.arange(PLACES + 1)
    return float(np.arange(PLACES + 1) @ chances / chances.sum())


def queue(events: int, seed: int, arrivals: float = ARRIVALS, places: float = PLACES) -> Transitions:
    """From empty. A row is the wait for the next event, and its reward is the customer-time that passes."""
    rng, path = np.random.default_rng(seed), [0]
    for is_arrival in (rng.random(events) < arrivals / (arrivals + SERVICES)).tolist():
        path.append(path[-1] + (1 if path[-1] == 0 or (is_arrival and path[-1] < places) else -1))
    lengths = np.array(path)
    waits = rng.exponential(1 / (arrivals * (lengths[:-1] < places) + SERVICES * (lengths[:-1] > 0)))
    return Transitions(lengths[:-1], lengths[:-1] * waits, lengths[1:], duration=waits)


def drifting(rows: int, seed: int) -> Transitions:
    """x' = 0.9 x + noise, with the reward x². The gain is 1 / 0.19, and h is (x² − the gain) / 0.19."""
    x = lfilter([1], [1, -0.9], np.random.default_rng(seed).normal(size=rows + 1))[:, None]
    return Transitions(x[:-1], x[:-1, 0] ** 2, x[1:])


class Decisions:
    """A random problem of 6 states and 2 actions, logged under coin flips. A step ends it with the chance `ending`."""

    states = 6
    policies = np.array([[0.4, 0.6]] * 6), np.array([[0.5, 0.5]] * 3 + [[0.45, 0.55]] * 3)
    starts = np.array([0.5, 0.3, 0.2, 0, 0, 0])

    def __init__(self, ending: float = 0.1) -> None:
        rng, self.ending = np.random.default_rng(7), ending
        self.moves, self.rewards = rng.dirichlet(np.ones(6), (6, 2)), rng.normal([0, 0.3], size=(6, 2))

    def values(self, policy: np.ndarray | None = None) -> np.ndarray:
        moves, rewards = self._under(policy)
        return np.linalg.solve(np.eye(6) - (1 - self.ending) * moves, rewards)

    def gain(self, policy: np.ndarray) -> float:
        moves, rewards = self._under(policy)
        return float(np.linalg.matrix_power(moves, 1000)[0] @ rewards)

    def _under(self, policy: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        policy = np.full((6, 2), 0.5) if policy is None else policy
        return np.einsum("sa,sat->st", policy, self.moves), (policy * self.rewards).sum(axis=1)

    def log(self, rows: int, seed: int) -> Transitions:
        rng = np.random.default_rng(seed)
        actions, ends = rng.integers(2, size=rows), rng.random(rows) < self.ending
        options = (rng.random(rows)[:, None, None] > self.moves.cumsum(axis=2)[:, actions].swapaxes(0, 1)).sum(axis=2)
        restarts, path = rng.choice(6, rows, p=self.starts), [int(rng.choice(6, p=self.starts))]
        for row in np.where(ends[:, None], restarts[:, None], options.clip(max=5)).tolist():
            path.append(row[path[-1]])
        states = np.array(path)
        rewards = self.rewards[states[:-1], actions] + rng.normal(size=rows)
        return Transitions(states[:-1], rewards, states[1:], ends, action=actions)

    def towards(self, policy: np.ndarray, log: Transitions) -> Transitions:
        return log.replace(ratio=2 * policy[log.state, log.action])
