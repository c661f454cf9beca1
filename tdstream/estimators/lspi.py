"""Least-squares policy iteration, LSPI: LSTDQ and greedy improvement in turn, on the same samples.

    θ = LSTDQ(π)        π(s) = argmax_a φ(s, a)·θ

Lagoudakis and Parr (2003), "Least-squares policy iteration".
"""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, SpecError
from tdstream.estimators.actions import ActionValues
from tdstream.estimators.estimate import Policy
from tdstream.estimators.lstdq import Samples, add_following, add_taken
from tdstream.estimators.model import Model
from tdstream.features import Features
from tdstream.jit import kernel
from tdstream.numerics import memory
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.steps import Steps
from tdstream.numerics.sums import Sums

_UNDECIDED = -1
_TIE = 1e-9  # a smaller gain, beside the values, is rounding, and would flip ties for ever
_SAMPLE_BYTES = 2e9


def lspi(
    batch: Transitions, features: Features, actions: int, gamma: float, *, start: Policy | None = None, **options: Any
) -> Policy:
    """The best policy that these samples and features give, improved from `start` or from a uniformly random one.

        policy = lspi(samples, Tabular(4), actions=2, gamma=0.9)
        policy.greedy([0, 1, 2, 3])

    The options are `ridge`, `intervals` and `iterations`. `policy.outcome` says how the iteration ended.
    """
    model = LSPI(features, actions, gamma, **options)
    if start is not None and (start.features.describe(), start.actions) != (features.describe(), actions):
        raise SpecError("start: that policy has other features or actions")
    if isinstance(batch, Transitions):
        what = f"policy iteration on {len(batch):,} samples of {features.count:,} features"
        memory.require(len(batch) * _sample_bytes(features), what)
    model.learn_many(batch)
    return model.estimate(start)


def sample_limit(features: Features) -> int:
    """How many samples policy iteration uses by default, where there are more."""
    return int(_SAMPLE_BYTES // _sample_bytes(features))


def _sample_bytes(features: Features) -> int:
    return 2 * (12 * features.active if features.active else 8 * features.count) + 100


class LSPI(Model):
    """Keeps each sample's features. A change of policy redoes only the rows whose next action it changes."""

    algorithm = "lspi"
    takes = ("ridge", "iterations", "intervals", "samples")
    keeps = Sums
    learns_actions = needs_all_samples = True
    uses_ratios = False
    _samples: tuple[Samples, ...] = ()

    def __init__(
        self, features: Features, actions: int, gamma: float, *, schema: Schema | None = None, **options: Any
    ) -> None:
        self._start(features, schema, actions, options | {"gamma": gamma})

    def _check(self, batch: Transitions, schema: Schema | None = None) -> Transitions:
        if (signals := (schema or self.schema).signals or 1) > 1:
            raise InputError(f"policy iteration maximises one reward, not {signals}", column="reward")
        return super()._check(batch, schema)

    def _update(self, chunk: Chunk, steps: Steps) -> None:
        self._samples = (*self._samples, add_taken(self._state, self.features.count, chunk, steps))

    def estimate(self, start: Policy | None = None) -> Policy:
        visited, actions = self._visited(), self.schema.actions or 1
        if not visited.any():
            raise InputError("there are no samples to improve a policy on")
        evaluation = _Evaluation(self._sums().copy(), self._samples)
        weights = start.weights if start else self._solved(self._random_policy(), intervals=False)["weights"]
        evaluation.improve(ActionValues(weights, visited, actions))
        outcome, tried = "cap", {evaluation.fingerprint()}
        while len(tried) < self.options.iterations:
            weights = self._solved(evaluation.sums, intervals=False)["weights"]
            if not evaluation.improve(ActionValues(weights, visited, actions)):
                outcome = "converged"
                break
            if (fingerprint := evaluation.fingerprint()) in tried:
                outcome = "cycling"
                break
            tried.add(fingerprint)
        return Policy(**self._described(self._solved(evaluation.sums), outcome=outcome, iterations=len(tried)))

    def _random_policy(self) -> Sums:
        """The random policy reaches an ending if any policy does, so its values exist even with no discount."""
        sums, size, actions = self._sums().copy(), self.features.count, self.schema.actions or 1
        for samples in self._samples:
            live = np.flatnonzero(samples.pull)
            for action in range(1 if sums.dense else actions):
                add_following(sums, samples, live, np.full(len(live), action), 1 / actions)
        if sums.dense:  # every action's block of columns gains the same
            gained = sums.table[:, :size] - self._state.table[:, :size]
            sums.table[:, size : actions * size] += np.tile(gained, (1, actions - 1, 1))
        return sums


class _Evaluation:
    """LSTDQ's sums for a policy, which is held as the action that follows each sample."""

    def __init__(self, sums: Sums, samples: tuple[Samples, ...]) -> None:
        self.sums, self._samples = sums, samples
        self._choices = [np.full(len(each.action), _UNDECIDED) for each in samples]

    def improve(self, values: ActionValues) -> bool:
        """Make every next action greedy. Returns whether any changed."""
        moved = False
        for samples, choices in zip(self._samples, self._choices, strict=True):
            rows, better = _better_actions(values.of(samples.next_phi, -np.inf)[:, :, 0], choices, samples.pull)
            if len(rows):
                undone = rows[choices[rows] != _UNDECIDED]
                signs = np.repeat([-1.0, 1.0], [len(undone), len(rows)])
                add_following(self.sums, samples, np.r_[undone, rows], np.r_[choices[undone], better], signs)
                choices[rows], moved = better, True
        return moved

    def fingerprint(self) -> bytes:
        digest = hashlib.sha1(usedforsecurity=False)
        for choices in self._choices:
            digest.update(choices.astype(np.int16).data)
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
