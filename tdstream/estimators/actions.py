"""State-action features: φ(s, a) is φ(s) placed in the a-th of A blocks."""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features.base import NO_INDICES, Rows


class ActionValues:
    """Q from (A·K, R) weights, with every action's block in one product."""

    def __init__(self, weights: Floats, visited: Array, actions: int, required: Array | None) -> None:
        self._layout = (actions, weights.shape[1])
        blocks = weights.reshape(actions, -1, weights.shape[1])
        self._weights = np.ascontiguousarray(blocks.transpose(1, 0, 2)).reshape(blocks.shape[1], -1)
        self._visited = None if visited.all() else np.ascontiguousarray(visited.reshape(actions, -1).T)
        self._untried = None if required is None or self._visited is None else ~self._visited & required[:, None]

    def of(self, rows: Rows, unknown: float = np.nan) -> Floats:
        """(n, A, R)"""
        q = rows.times(self._weights).reshape(-1, *self._layout)
        if self._visited is not None:
            q[~rows.touch(self._visited)] = unknown
        if self._untried is not None:
            q[rows.touch(self._untried)] = unknown
        return q

    def best(self, rows: Rows) -> Array:
        return np.asarray(self.of(rows, -np.inf)[:, :, 0].argmax(axis=1))

    def tried(self, rows: Rows) -> Array:
        """(n, A): False in the regions where the behaviour never takes an action."""
        return np.ones((rows.length, self._layout[0]), bool) if self._untried is None else ~rows.touch(self._untried)

    def best_tried(self, rows: Rows, q: Floats) -> Array:
        """By the (n, A) values of a plan."""
        return np.asarray(np.where(self.tried(rows), q, -np.inf).argmax(axis=1))


def one_hot(actions: Array, count: int) -> Floats:
    return np.asarray(actions[:, None] == np.arange(count), np.float64)


def blend(rows: Rows, shares: Floats, count: int) -> Rows:
    """Σ_a shares[:, a] φ(s, a), where `rows` is φ(s) with `count` features."""
    values = rows.values if rows.values.shape[1] else np.ones(rows.indices.shape)
    width = shares.shape[1] * values.shape[1]
    blended = (shares[:, :, None] * values[:, None]).reshape(-1, width)
    if rows.dense:
        return Rows(NO_INDICES, blended)
    offsets = np.arange(shares.shape[1], dtype=np.int32) * count
    return Rows((offsets[:, None] + rows.indices[:, None]).reshape(-1, width), blended)
