"""Least-squares policy iteration."""

from __future__ import annotations

import hashlib

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, SpecError
from tdstream.estimators.actions import ActionValues
from tdstream.estimators.estimate import Policy
from tdstream.estimators.kernels.scan_pairs import UNDECIDED, better_actions
from tdstream.estimators.kernels.steps import Steps
from tdstream.estimators.layout import check_sample_memory
from tdstream.estimators.lstdq import ActionModel, Samples
from tdstream.estimators.piece import Piece
from tdstream.estimators.settings import Settings
from tdstream.features import Features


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
    schema: Schema | None = None,
) -> Policy:
    """Alternate LSTDQ and greedy improvement on the same samples, from `start` or from a uniformly random policy.

    `policy.outcome` says whether it converged, began to cycle, or reached the cap on `iterations`.
    """
    iteration = _Iteration(
        features, actions, Settings(gamma, ridge=ridge, intervals=intervals, iterations=iterations), schema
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
        if (self.schema.signals or 1) > 1:
            raise InputError(f"policy iteration maximises one reward, not {self.schema.signals}", column="reward")
        super()._allocate()
        self._samples: list[Samples] = []
        self._choices: list[Array] = []

    def _learn_piece(self, piece: Piece, steps: Steps) -> None:
        self._samples.append(self._add_taken(piece, steps))
        self._choices.append(np.full(len(piece), UNDECIDED))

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
        dense, size = undecided.layout.dense, self.features.count
        for samples in self._samples:
            live = np.flatnonzero(samples.pull)
            for action in range(1 if dense else self.actions):
                self._add_following(samples, live, np.full(len(live), action), 1 / self.actions)
        if dense:  # every action's block of columns gains the same
            table = self._statistics.table
            gained = table[:, :size] - undecided.table[:, :size]
            table[:, size : self.actions * size] += np.tile(gained, (1, self.actions - 1, 1))
        weights, self._statistics = self._weights(), undecided
        return weights

    def _improve(self, values: ActionValues) -> bool:
        """Make every next action greedy. Returns whether any changed."""
        moved = False
        for samples, choices in zip(self._samples, self._choices, strict=True):
            rows, better = better_actions(values.of(samples.next_rows, -np.inf)[:, :, 0], choices, samples.pull)
            if len(rows):
                undone = rows[choices[rows] != UNDECIDED]
                signs = np.repeat([-1.0, 1.0], [len(undone), len(rows)])
                self._add_following(samples, np.r_[undone, rows], np.r_[choices[undone], better], signs)
                choices[rows], moved = better, True
        return moved

    def _fingerprint(self) -> bytes:
        digest = hashlib.sha1(usedforsecurity=False)
        for choices in self._choices:
            digest.update(choices.astype(np.min_scalar_type(-self.actions)).data)
        return digest.digest()
