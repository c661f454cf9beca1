"""Least-squares temporal difference learning."""

from __future__ import annotations

from functools import cached_property
from typing import Self

import numpy as np

from tdstream.data.archive import within
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.kernels.scan_dense import Blocks, scan_dense
from tdstream.estimators.kernels.scan_sparse import scan_sparse
from tdstream.estimators.kernels.steps import Steps
from tdstream.estimators.piece import Piece
from tdstream.estimators.returns import HeldOut, Returns
from tdstream.estimators.settings import Settings
from tdstream.estimators.sums import SumModel
from tdstream.features import Features


class LSTD(SumModel):
    """LSTD(λ):  z = ρ (γλ z + φ),  A += z (φ − γ φ')ᵀ,  b += z r,  and the weights solve (A + ridge·I) θ = b.

    `half_life` is in transitions. `intervals` overrides the memory budget that decides whether they are kept.
    `lanes` is how many trajectories may be open at once.
    """

    algorithm = "lstd"

    def __init__(
        self,
        features: Features,
        gamma: float,
        lam: float = 0.0,
        *,
        ridge: float = 0.0,
        half_life: float | None = None,
        intervals: bool | None = None,
        lanes: int | None = None,
        schema: Schema | None = None,
    ) -> None:
        super().__init__(features, Settings(gamma, lam, ridge, half_life, intervals, lanes), schema)

    def estimate(self) -> Estimate:
        """Raises NoValueError if no value function fits the data."""
        return Estimate(**self._solved())

    def held_out(self, estimate: Estimate | None = None) -> HeldOut | None:
        self._settle()
        # Off-policy returns belong to the behaviour policy, so they say nothing of the target's values.
        if self._returns is None or self._progress["off_policy"][0]:
            return None
        tally = self._progress[0]
        traces = max(1, tally["episodes"] + tally["cuts"] + tally["evicted"])
        return self._returns.score(estimate or self.estimate(), tally["terminations"] / traces)

    def copy(self) -> Self:
        twin = super().copy()
        twin._returns = self._returns and self._returns.copy()
        vars(twin).pop("_blocks", None)
        vars(twin).pop("_places", None)
        return twin

    def __add__(self, other: Self) -> Self:
        total = super().__add__(other)
        if (
            total is not NotImplemented
            and total._returns
            and other._returns
            and self._signals_known
            and other.transitions
        ):
            total._returns.merge(other._returns)
        return total

    def _allocate(self) -> None:
        self._allocate_sums(1)
        self._returns = Returns(self.schema, self.settings.half_life) if self._statistics.layout.groups > 1 else None

    def _arrays(self) -> dict[str, Array]:
        return super()._arrays() | (within("returns", self._returns.probes._asdict()) if self._returns else {})

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks.of(self._statistics.layout)

    @cached_property
    def _places(self) -> Array:
        return np.zeros(self.features.count if self.settings.lam else 0, np.uint32)

    def _learn_piece(self, piece: Piece, steps: Steps) -> None:
        table, traces, links, rewards = self._statistics.table, self._lanes.traces, piece.links, piece.rewards
        if piece.rows.dense:
            phi, tails = piece.rows.values, piece.tails.values
            scan_dense(table, self._blocks, traces, phi, tails, rewards, links, steps, self.settings.lam > 0)
        else:
            entries = self._statistics.entries_with_room(piece.rows.indices)
            scan_sparse(table, entries, self._places, traces, piece.rows, piece.tails, rewards, links, steps)
        if self._returns:
            clock = int(self._progress["transitions"][0]) - len(piece)
            self._returns.observe(piece.states, rewards, links, steps, clock, self._lanes.slots)
