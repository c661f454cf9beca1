"""Seeded inputs for the estimators' benchmarks."""

import numpy as np
from scipy.signal import lfilter

from tdstream import Transitions

GAMMA, LAMBDA = 0.99, 0.9


def along(path, seed=0, **columns) -> Transitions:
    """One endless trajectory through `path`, with random rewards."""
    return Transitions(path[:-1], np.random.default_rng(seed).normal(size=len(path) - 1), path[1:], **columns)


def dense_path(rows: int, size: int):
    return np.random.default_rng(1).normal(size=(rows + 1, size))


def wandering_path(rows: int, size: int):
    """A point that drifts about the unit box, as a simulator's state does."""
    drift = lfilter([0.1], [1, -0.995], np.random.default_rng(2).normal(size=(rows + 1, size)), axis=0)
    return 0.5 + 0.5 * np.tanh(drift)


def sticky_indices(rows: int, active: int, size: int, kept: float):
    """Rows of indices, each of which stays from one step to the next with probability `kept`."""
    rng = np.random.default_rng(3)
    share = size // active
    drawn = rng.integers(share, size=(rows + 1, active)) + share * np.arange(active)
    changed_at = np.where(rng.random(drawn.shape) < kept, 0, np.arange(rows + 1)[:, None])
    return np.take_along_axis(drawn, np.maximum.accumulate(changed_at), axis=0).astype(np.int32)


def interleaved(path, lanes: int) -> Transitions:
    """`path` cut into `lanes` trajectories, which take one step each in turn."""
    batch = along(path)
    steps = len(batch) // lanes
    order = np.arange(steps * lanes).reshape(lanes, steps).T.ravel()
    return batch[order].replace(trajectory=order // steps)
