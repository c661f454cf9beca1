"""Least-squares policy iteration."""

from __future__ import annotations

import hashlib

import numpy as np

from tdstream.core.actions import ActionValues
from tdstream.core.estimate import Policy
from tdstream.core.kernels.jit import kernel
from tdstream.core.kernels.steps import Steps
from tdstream.core.layout import check_sample_memory
from tdstream.core.lstdq import ActionModel, Samples
from tdstream.core.piece import Piece
from tdstream.core.settings import Settings
from tdstream.core.shape import Shape
from tdstream.core.transitions import Array, Transitions
from tdstream.errors import InputError, SpecError
from tdstream.features import Features
from tdstream.features.base import Floats

_UNDECIDED = -1
_TIE = 1e-9  # a smaller gain, beside the values, is rounding, and would flip ties for ever


def lspi(
    batch: Transitions,
    features: Features,
    actions: int,
    gamma: float,
    *,
    ridge: float = 0.0,
    iterations: int = 100,
    start: Policy | None = None,
    intervals: bool | None = None,
    shape: Shape | None = None,
) -> Policy:
    """Alternate LSTDQ and greedy improvement on the same samples, from `start` or from a uniformly random policy.

    `policy.outcome` says whether it converged, began to cycle, or reached the cap on `iterations`.
    """
    iteration = _Iteration(
        features, actions, Settings(gamma, ridge=ridge, intervals=intervals, iterations=iterations), shape
    )
    if start is not None and (start.features.describe(), start.actions) != (features.describe(), actions):
        raise SpecError("start: that policy has other features or actions")
    if isinstance(batch, Transitions):
        check_sample_memory(features, len(batch))
    iteration.learn_many(batch)
    return iteration.estimate(start)


class _Iteration(ActionModel):
    """Keeps each sample's features. A change of policy redoes only the rows whose next action it changes."""

    algorithm = "lspi"

    def _allocate(self) -> None:
        if (self.shape.signals or 1) > 1:
            raise InputError(f"policy iteration maximises one reward, not {self.shape.signals}", column="reward")
        super()._allocate()
        self._samples: list[Samples] = []
        self._choices: list[Array] = []

    def _learn_piece(self, piece: Piece, steps: Steps) -> None:
        self._samples.append(self._add_taken(piece, steps))
        self._choices.append(np.full(len(piece), _UNDECIDED))

    def estimate(self, start: Policy | None = None) -> Policy:
        visited = self._visited(self._statistics.mass.sum(axis=0))
        if not visited.any():
            raise InputError("there are no samples to improve a policy on")
        self._improve(ActionValues(start.weights if start else self._random_policy_weights(), visited, self.actions))
        outcome, tried = "cap", {self._fingerprint()}
        while len(tried) < self.settings.iterations:
            if not self._improve(ActionValues(self._weights(), visited, self.actions)):
                outcome = "converged"
                break
            if (fingerprint := self._fingerprint()) in tried:
                outcome = "cycling"
                break
            tried.add(fingerprint)
        return Policy(**self._solved(outcome=outcome, iterations=len(tried)))

    def _weights(self) -> Floats:
        return self._system(self._statistics.matrices()[0]).weights.T

    def _random_policy_weights(self) -> Floats:
        """The random policy reaches an ending if any policy does, so its values exist even with no discount."""
        undecided = self._statistics.copy()
        for samples in self._samples:
            live = np.flatnonzero(samples.pull)
            for action in range(self.actions):
                self._add_following(samples, live, np.full(len(live), action), 1 / self.actions)
        weights, self._statistics = self._weights(), undecided
        return weights

    def _improve(self, values: ActionValues) -> bool:
        """Make every next action greedy. Returns whether any changed."""
        moved = False
        for samples, choices in zip(self._samples, self._choices, strict=True):
            rows, better = _better_actions(values.of(samples.next_rows, -np.inf)[:, :, 0], choices, samples.pull)
            if len(rows):
                undone = rows[choices[rows] != _UNDECIDED]
                signs = np.repeat([-1.0, 1.0], [len(undone), len(rows)])
                self._add_following(samples, np.r_[undone, rows], np.r_[choices[undone], better], signs)
                choices[rows], moved = better, True
        return moved

    def _fingerprint(self) -> bytes:
        digest = hashlib.sha1(usedforsecurity=False)
        for choices in self._choices:
            digest.update(choices.astype(np.min_scalar_type(-self.actions)).data)
        return digest.digest()


@kernel
def _better_actions(q: Floats, choices: Array, pull: Floats) -> tuple[Array, Array]:
    """The rows that bootstrap and whose best action beats their present one, and those actions."""
    rows, actions, found = np.empty(len(q), np.int64), np.empty(len(q), np.int64), 0
    for row in range(len(q)):
        best, top = 0, q[row, 0]
        for action in range(1, q.shape[1]):
            best, top = (action if q[row, action] > top else best), max(top, q[row, action])
        gains = choices[row] == _UNDECIDED or top - q[row, choices[row]] > _TIE * abs(top)
        rows[found], actions[found] = row, best
        found += gains & (pull[row] != 0)
    return rows[:found], actions[:found]
