"""Lagoudakis and Parr's inverted pendulum on a cart."""

import itertools

import numpy as np

from tdstream.sim.policies import Array, Behaviour, Seed
from tdstream.sim.simulator import Simulator

GRAVITY, POLE_MASS, CART_MASS, LENGTH = 9.8, 2.0, 8.0, 0.5
FORCE, NOISE, SECONDS, START = 50.0, 10.0, 0.1, 0.2
TOTAL_MASS = POLE_MASS + CART_MASS
COUPLING = POLE_MASS * LENGTH / TOTAL_MASS


class Pendulum(Simulator):
    """A state is (angle, angular velocity). The actions push left, not at all, and right; falling pays −1.

    `RBF(Pendulum.centers, width=1.0)` gives the paper's features.
    """

    gamma = 0.95
    actions = 3
    time_limit = 3000
    centers = np.array(list(itertools.product([-np.pi / 4, 0, np.pi / 4], [-1, 0, 1])))

    def reset(self, count: int, rng: np.random.Generator) -> Array:
        return rng.uniform(-START, START, (count, 2))

    def step(self, states: Array, actions: Array | None, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        force = (np.asarray(actions) - 1) * FORCE + rng.uniform(-NOISE, NOISE, len(states))
        next_states = np.column_stack(_runge_kutta(states[:, 0], states[:, 1], force / TOTAL_MASS))
        fallen = np.abs(next_states[:, 0]) > np.pi / 2
        return np.where(fallen, -1.0, 0.0), next_states, fallen

    def steps_balanced(self, policy: Behaviour, episodes: int = 100, seed: Seed = None) -> float:
        """The mean length of an episode, which is at most 3,000."""
        return len(self.episodes(episodes, seed, policy=policy)) / episodes


def _runge_kutta(angle: Array, speed: Array, push: Array) -> tuple[Array, Array]:
    """One classical fourth-order step, written for a second-order equation."""
    half = SECONDS / 2
    k1 = _acceleration(angle, speed, push)
    k2 = _acceleration(angle + half * speed, speed + half * k1, push)
    k3 = _acceleration(angle + half * (speed + half * k1), speed + half * k2, push)
    k4 = _acceleration(angle + SECONDS * (speed + half * k2), speed + SECONDS * k3, push)
    return angle + SECONDS * (speed + SECONDS / 6 * (k1 + k2 + k3)), speed + SECONDS / 6 * (k1 + 2 * (k2 + k3) + k4)


def _acceleration(angle: Array, speed: Array, push: Array) -> Array:
    sin, cos = np.sin(angle), np.cos(angle)
    torque = GRAVITY * sin - (COUPLING * speed * speed * sin + push) * cos
    return np.asarray(torque / (4 * LENGTH / 3 - COUPLING * cos * cos))
