"""What the least-squares models share: forgetting, solving, the jackknife, and adding shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.data.numbers import Array, Floats
from tdstream.data.transitions import Transitions
from tdstream.errors import NoValueError, SpecError
from tdstream.estimators.kernels.entries import Entries
from tdstream.estimators.kernels.steps import Rules
from tdstream.estimators.layout import Layout
from tdstream.estimators.model import Model
from tdstream.estimators.solve import NO_VALUE, System
from tdstream.estimators.statistics import Statistics
from tdstream.numerics.jackknife import Spread

_HALF_LIVES_BEFORE_RESCALING = 256
_HALF_LIVES_A_PIECE = 128  # with the above, weights stay below 2^384
_PIECE_NUMBERS, _LONGEST_PIECE = 1 << 22, 32_768
_FORGOTTEN = 2.0**-40
_FEWEST_GROUPS = 8
_SUMMED = ("transitions", "episodes", "terminations", "cuts", "evicted", "clipped", "off_policy")


class SumModel(Model):
    """With a half-life, new rows weigh more instead of old ones less, so that only what a row touches changes."""

    _statistics: Statistics

    @property
    def A(self) -> Any:
        """Σ z (φ − γφ')ᵀ: an array, or a SciPy sparse array for a large sparse model."""
        self._settle()
        return self._statistics.matrices()[0] / self._weight

    @property
    def b(self) -> Floats:
        """Σ z r: (K,), or (K, R)."""
        self._settle()
        b: Floats = self._statistics.b.sum(axis=0).T / self._weight
        return b if self.schema.signals else b[:, 0]

    def copy(self) -> Self:
        twin = super().copy()
        twin._statistics = self._statistics.copy()
        return twin

    def __add__(self, other: Self) -> Self:
        """The model of both models' data. With a half-life, each has aged by its own rows."""
        if not isinstance(other, SumModel):
            return NotImplemented
        both_begun = self._signals_known and other._signals_known
        if self._definition() != other._definition() or (both_begun and self._identity() != other._identity()):
            raise SpecError("only models with the same features, signals and settings add")
        if not both_begun:
            return (self if self._signals_known else other).copy()
        total = self.copy()
        other._settle()
        total._statistics.add(other._statistics, total._weight / other._weight)
        total._extent.merge(other._extent)
        total._progress["origin"] += other._progress["transitions"]
        for name in (*_SUMMED, "ratio_sum", "ratio_square_sum"):
            total._progress[name] += other._progress[name]
        return total

    def checkpoint(self, full: bool = True) -> Arrays:
        arrays = super().checkpoint(full)
        if not self._statistics.layout.dense:
            arrays["keys"], arrays["values"] = self._statistics.entries.read(changed_only=not full, mark_saved=True)
        return arrays

    def _restore_more(self, arrays: Arrays, full: bool) -> None:
        if not self._statistics.layout.dense:
            if full:
                self._statistics.entries = Entries()
            self._statistics.entries.restore(arrays["keys"], arrays["values"])

    def _definition(self) -> list[Any]:
        return [type(self), self.settings, self.features.describe(), getattr(self.features, "code", None)]

    def _identity(self) -> dict[str, Any]:
        layout = self._statistics.layout
        return super()._identity() | {"unknowns": layout.unknowns, "groups": layout.groups, "dense": layout.dense}

    def _arrays(self) -> dict[str, Array]:
        return super()._arrays() | {"sums": self._statistics.table}

    def _largest_square(self) -> float:
        return float(self._statistics.mass.max())

    def _allocate_sums(self, blocks: int) -> None:
        self._statistics = Statistics(Layout.of(self.features, self.schema, self.settings, blocks))

    @property
    def _rules(self) -> Rules:
        settings = self.settings
        return Rules(settings.gamma, settings.lam, settings.half_life or np.inf, self._statistics.layout.groups)

    def _piece_rows(self, batch: Transitions) -> int:
        width = max(self.features.per_state, self.features.state_size)
        rows = min(max(_PIECE_NUMBERS // width, 1024), _LONGEST_PIECE)
        return int(min(rows, _HALF_LIVES_A_PIECE * (self.settings.half_life or np.inf)))

    @property
    def _weight(self) -> float:
        """What the newest row weighs."""
        age = int(self._progress["transitions"][0] - self._progress["origin"][0])
        return float(2.0 ** (age / (self.settings.half_life or np.inf)))

    def _before_piece(self) -> None:
        if self.settings.half_life and self._weight > 2.0**_HALF_LIVES_BEFORE_RESCALING:
            self._statistics.scale(1 / self._weight)
            self._progress["origin"] = self._progress["transitions"]

    def _visited(self, mass: Floats) -> Array:
        # Only where features have no units does a small Σ φ² show that a feature is long forgotten.
        unitless = self.features.active is not None and not getattr(self.features, "weighted", False)
        return mass > (_FORGOTTEN * self._weight if self.settings.half_life and unitless else 1e-250)

    def _system(self, matrix: Any) -> System:
        b, mass = self._statistics.b.sum(axis=0), self._statistics.mass.sum(axis=0)
        if self.settings.gamma == 1 and not self._progress["terminations"][0] and b.any():
            raise NoValueError(NO_VALUE)
        return System(
            matrix, b, mass, self._visited(mass), self.settings.ridge * self._weight, self.features.active == 1
        )

    def _solved(self, **diagnostics: Any) -> dict[str, Any]:
        """The fields of an estimate."""
        self._settle()
        statistics = self._statistics
        visited = self._visited(statistics.mass.sum(axis=0))
        if not visited.any():
            weights = np.zeros((len(visited), statistics.layout.signals))
            return self._facts(diagnostics | {"visited": 0, "rank": 0}) | {"weights": weights, "visited": visited}
        matrix, by_group = statistics.matrices()
        system = self._system(matrix)
        spread = self._spread(system, by_group, visited) if statistics.layout.groups > 1 else None
        fields = {"weights": np.ascontiguousarray(system.weights.T), "visited": visited, "spread": spread}
        return self._facts(diagnostics | system.diagnostics()) | fields

    def _spread(self, system: System, by_group: Callable[[Floats], Floats], visited: Array) -> Spread:
        """Leaving out group g moves the weights by d, where A d = A_g (θ + d) − b_g.

        A group is a small part of A, so iterating that equation with A's own factors soon settles.
        """
        b, mass = self._statistics.b, self._statistics.mass
        shifts = np.zeros(b.shape)
        if np.count_nonzero(mass.any(axis=1)) < _FEWEST_GROUPS:
            return Spread.unknown(shifts.transpose(2, 0, 1))
        for _ in range(4 if b.shape[2] <= 256 else 2):
            pull = by_group(system.weights + shifts) - b
            shifts = system.solve(pull.reshape(-1, b.shape[2])).reshape(b.shape)
        return Spread.of(np.ascontiguousarray(shifts.transpose(2, 0, 1)), mass * visited / self._weight)
