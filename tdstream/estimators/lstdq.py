"""Least-squares action values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError
from tdstream.estimators.estimate import Policy
from tdstream.estimators.kernels.blas import new_call
from tdstream.estimators.kernels.scan_pairs import add_dense_pairs, add_rewards, add_sparse_pairs
from tdstream.estimators.kernels.steps import Steps
from tdstream.estimators.piece import Piece
from tdstream.estimators.settings import MOST_ACTIONS, Settings
from tdstream.estimators.sums import SumModel
from tdstream.estimators.target import TargetPolicy
from tdstream.features import Features
from tdstream.features.arguments import whole
from tdstream.features.base import Rows


class Samples(NamedTuple):
    """What is needed to add a piece's next states to A, for any policy."""

    rows: Rows
    next_rows: Rows
    group: Array
    action: Array
    pull: Floats  # −γ, times the row's weight; 0 after a termination


class ActionModel(SumModel):
    """A = Σ φ(s, a) (φ(s, a) − γ Σ π(a'|s') φ(s', a'))ᵀ and b = Σ φ(s, a) r, of which only the last term needs π."""

    def __init__(self, features: Features, actions: int, settings: Settings, schema: Schema | None) -> None:
        self.actions = whole("actions", actions, most=MOST_ACTIONS)
        super().__init__(features, settings, schema, self.actions)

    def _allocate(self) -> None:
        self._allocate_sums(self.actions)

    def _check(self, batch: Transitions, schema: Schema | None = None, trusting: bool = False) -> Transitions:
        checked = super()._check(batch, schema, trusting)
        checked.ratio = None  # the action is given, so how it was chosen does not matter
        return checked

    def _worth_trusting(self, batch: Transitions) -> bool:
        return False  # the user's policy must never see a bad state

    def _add_taken(self, piece: Piece, steps: Steps) -> Samples:
        action = np.array(piece.batch.action, np.int64)
        samples = Samples(piece.rows, piece.next_rows(), steps.group, action, -steps.discount * steps.gain)
        add_rewards(
            self._statistics.table, self.features.count, piece.rows, piece.rewards, steps.group, action, steps.gain
        )
        self._add_pairs(samples, piece.rows, np.arange(len(piece)), action, steps.gain)
        return samples

    def _add_following(self, samples: Samples, rows: Array, next_actions: Array, shares: Any) -> None:
        """For each of `rows`, let its next state take one action with some probability (or take that back)."""
        self._add_pairs(samples, samples.next_rows, rows, next_actions, samples.pull[rows] * shares)

    def _add_pairs(self, samples: Samples, right: Rows, rows: Array, others: Array, weights: Floats) -> None:
        statistics, left = self._statistics, samples.rows
        if left.dense:
            block = (samples.group[rows].astype(np.int64) * self.actions + samples.action[rows]) * self.actions + others
            together = np.argsort(block.astype(np.min_scalar_type(block.max(initial=0))), kind="stable")
            pairs = rows[together], samples.group, samples.action, others[together], weights[together]
            add_dense_pairs(statistics.table, left.values, right.values, *pairs, new_call())
        else:
            store = (
                statistics.table,
                statistics.entries_with_room(left.indices),
                statistics.layout.dense,
                self.features.count,
            )
            rows, others = np.ascontiguousarray(rows), np.ascontiguousarray(others)
            add_sparse_pairs(*store, left, right, rows, samples.group, samples.action, others, weights)


class _TargetPiece(Piece):
    def __init__(self, batch: Transitions, features: Features, offset: int, target: TargetPolicy) -> None:
        super().__init__(batch, features, offset)
        live = np.flatnonzero(~batch.terminated)
        try:
            shares = target.shares(batch.next_state[live])
        except InputError as error:
            raise self.located(error, live) from error.__cause__
        places, actions = np.nonzero(shares)
        self.choices = live[places], actions, shares[places, actions]


class LSTDQ(ActionModel):
    """The action values of `policy`, from samples that any behaviour collected.

    `policy` is a table or a function that gives each state an action or a row of probabilities, or a `Policy` whose
    greedy actions to take. A function is given a batch of states.
    """

    algorithm = "lstdq"

    def __init__(
        self,
        features: Features,
        actions: int,
        gamma: float,
        policy: Any,
        *,
        ridge: float = 0.0,
        half_life: float | None = None,
        intervals: bool | None = None,
        schema: Schema | None = None,
    ) -> None:
        super().__init__(features, actions, Settings(gamma, 0.0, ridge, half_life, intervals), schema)
        self.target = policy if isinstance(policy, TargetPolicy) else TargetPolicy(policy, self.schema)

    def estimate(self) -> Policy:
        return Policy(target=self.target, **self._solved())

    def _definition(self) -> list[Any]:
        return [*super()._definition(), self.actions, self.target.code or self.target.describe()]

    @property
    def _fallible(self) -> bool:
        return super()._fallible or self.target.fallible

    def _piece(self, batch: Transitions, offset: int) -> Piece:
        return _TargetPiece(batch, self.features, offset, self.target)

    def _learn_piece(self, piece: Piece, steps: Steps) -> None:
        assert isinstance(piece, _TargetPiece)
        self._add_following(self._add_taken(piece, steps), *piece.choices)
