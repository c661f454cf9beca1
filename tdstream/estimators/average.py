"""Average-reward LSTD(λ): the gain g, which is reward per unit of time, and relative values h = φ·θ.

    z = ρ (λ z + φ)        A += z (φ − φ')ᵀ        b += z r        c += z d        A θ + c g = b

The duration d is learned as one more reward signal, so the sums are LSTD's at γ = 1. `numerics/gain.py` solves them.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np

from tdstream.data.numbers import Floats, read_only
from tdstream.data.schema import Schema
from tdstream.errors import NoValueError, SpecError
from tdstream.estimators.estimate import Average
from tdstream.estimators.lstd import LSTD
from tdstream.estimators.options import Options
from tdstream.estimators.with_constant import WithConstant
from tdstream.features import Features
from tdstream.numerics.audit import has_many_cuts, has_wild_ratios
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.layout import Layout
from tdstream.numerics.observed import Background
from tdstream.numerics.returns import Probes


class AverageLSTD(LSTD):
    """For a process that never ends, such as a queue. It takes no gamma.

    model = AverageLSTD(Tabular(11), lam=0.5)
    model.learn_many(batch)
    model.estimate().gain, model.estimate().gain_interval()
    """

    algorithm = "average"
    takes: ClassVar[tuple[str, ...]] = ("lam", "half_life", "intervals", "lanes", "autoresets", "censored")
    is_discounted = False

    def __init__(self, features: Features, lam: float = 0.0, *, schema: Schema | None = None, **options: Any) -> None:
        self._start(features, schema, None, options | {"lam": lam})

    def __repr__(self) -> str:
        return f"AverageLSTD({self.features}, {self.transitions:,} transitions)"

    def _start(self, features: Features, schema: Schema | None, actions: Any, options: dict[str, Any]) -> None:
        if options.get("gamma", 1) != 1:
            raise SpecError("gamma: it does not apply to average, which does not discount")
        lacks_constant = isinstance(features, Features) and features.constant() is None
        super()._start(WithConstant(features) if lacks_constant else features, schema, actions, options | {"gamma": 1})

    @classmethod
    def plan(cls, features: Features, schema: Schema, options: Options) -> tuple[int, int, Layout]:
        if options.lam == 1:
            raise SpecError("lambda: with no discount and no ending, a trace fades only if lambda is below 1")
        return super().plan(features, dataclasses.replace(schema, signals=(schema.signals or 1) + 1), options)

    def _learn_chunk(self, chunk: Chunk) -> None:
        durations = chunk.column("duration")
        chunk.rewards = read_only(
            np.column_stack([chunk.rewards, durations if len(durations) else np.ones(len(chunk))])
        )
        super()._learn_chunk(chunk)

    def estimate(self) -> Average:
        from tdstream.numerics.gain import LongRun  # SciPy is slow to import

        sums, totals, lam = self._sums(), self._totals[0], self.options.lam
        if totals.terminations:
            raise NoValueError(
                f"average reward is for a process that never ends, and {totals.terminations:,} rows are terminated. "
                "If it starts again, let those rows lead to the next start; if the log only stops, mark them as "
                'truncated; or else use algorithm = "lstd"'
            )
        assert self._sample is not None
        doubt = None
        if lam and has_wild_ratios(totals, lam):
            doubt = "products of the ratios vary without bound: lower lambda"
        elif lam and has_many_cuts(totals, self._background()):
            doubt = "many traces were cut: put the rows in order, or use lambda 0"
        long_run = LongRun(sums, self._setting(), self._sample.probes, self.features, self._solved)
        fields, notes = long_run.fields(doubt, self._starts.episodes / self.transitions if self.options.censored else 0)
        return Average(**self._described(fields, **({"notes": notes} if notes else {})))

    @property
    def b(self) -> Floats:
        """Σ z r: (K,), or (K, R)."""
        b: Floats = self._sums().b.sum(axis=0)[:-1].T / self._newest_weight
        return b if self.schema.signals else b[:, 0]

    def scored_rows(self, estimate: Any = None) -> None:
        """There are no returns to predict."""

    def _background(self) -> Background:
        """Relative values have no bounds, and a row counts once towards the gain."""
        usual = super()._background()
        extremes = self._extremes(usual.extremes)
        bounds = np.full(extremes.shape, np.inf) * [[-1], [1]]
        return dataclasses.replace(
            usual, is_undiscounted=False, is_endless=False, horizon=1.0, bounds=bounds, extremes=extremes
        )

    def _extremes(self, raw: Floats) -> Floats:
        """Those of r − g d, by the sample; or if a reward stands out by more than any duration explains, by that."""
        assert self._sample is not None
        probes = self._sample.probes
        rewards, durations = np.hsplit(probes.rewards[probes.weight > 0], [-1])
        if not (len(durations) and np.ptp(durations)):
            return raw[:, :-1]
        rate = rewards.sum(axis=0) / durations.sum()
        surplus = rewards - durations * rate
        unexplained = raw[:, :-1] - abs(rate) * raw[:, -1].max()
        return np.asarray(np.maximum([-surplus.min(axis=0), surplus.max(axis=0)], unexplained))

    def _probes(self, fields: dict[str, Any]) -> Probes | None:
        if (probes := super()._probes(fields)) is None:
            return None
        return probes._replace(rewards=probes.rewards[:, :-1] - probes.rewards[:, -1:] * fields["rate"].value)
