"""A bounded sample of states with the returns that really followed them, to score models against."""

from __future__ import annotations

import copy
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.data.schema import Schema
from tdstream.estimators.estimate import Estimate
from tdstream.numerics.links import Links
from tdstream.numerics.returns import Probes, observe_returns
from tdstream.numerics.steps import Steps

_FEWEST_SCORED = 30
_COMPLETE = 0.01  # a return counts once the discount on what is still unseen is this small
_MOST_LEFT_OUT, _FEW_TERMINATIONS = 0.1, 0.05
_SCORED_NUMBERS = 1 << 20


@dataclass(frozen=True)
class HeldOut:
    """RMS error against realised returns, and that of always predicting their mean; lists, with several signals."""

    error: float | list[float]
    baseline: float | list[float]
    samples: int

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


class Returns:
    """Which rows are sampled depends only on their numbers, so every model of a stream holds the same sample."""

    def __init__(self, schema: Schema, size: int, half_life: float | None) -> None:
        signals = schema.signals or 1
        self._window = max(size, half_life / np.log(2)) if half_life else np.inf
        counters = (np.zeros(size, kind) for kind in (np.int64, np.uint32, np.uint8))
        self.probes = Probes(np.zeros((size, schema.width)), np.zeros((size, signals)), np.zeros(size), *counters)
        self._others: list[Probes] = []

    def observe(self, states: Floats, rewards: Floats, links: Links, steps: Steps, clock: int, slots: int) -> None:
        """`clock` counts the rows before these."""
        observe_returns(self.probes, states, rewards, links, steps, clock, float(self._window), slots)

    def arrays(self) -> dict[str, Any]:
        return {f"returns.{name}": array for name, array in self.probes._asdict().items()}

    def merge(self, other: Returns) -> None:
        self._others += [copy.deepcopy(other.probes), *other._others]

    def score(self, estimate: Estimate, terminated_share: float) -> HeldOut | None:
        """Each sample is predicted by the weights solved without its group. The share is of all traces."""
        probes = Probes(*(np.concatenate(arrays) for arrays in zip(self.probes, *self._others, strict=True)))
        scored = (probes.taken > 0) & (probes.unseen <= _COMPLETE)
        states, returns, groups = probes.states[scored], probes.returns[scored], probes.group[scored]
        # If some traces terminate and many are cut short, the complete returns are the unusually short ones.
        if terminated_share > _FEW_TERMINATIONS and len(states) < (1 - _MOST_LEFT_OUT) * np.count_nonzero(probes.taken):
            return None
        spread = estimate.jackknife
        if spread is None or not spread.in_use.any() or len(states) < _FEWEST_SCORED or len(np.unique(groups % 8)) < 2:
            return None
        errors, baseline = np.empty_like(returns), np.empty_like(returns)
        step = max(1, _SCORED_NUMBERS // estimate.features.per_state)
        for group in np.unique(groups):
            inside = np.flatnonzero(groups == group)
            # Models keep 8 or 16 groups, and all must show the same baseline.
            baseline[inside] = returns[inside] - returns[groups % 8 != group % 8].mean(axis=0)
            weights = estimate.weights + spread.shifts[:, group]
            for part in np.split(inside, range(step, len(inside), step)):
                errors[part] = returns[part] - estimate.features.rows(states[part]).times(weights)
        error, trivial = (np.sqrt(np.square(each).mean(axis=0)).tolist() for each in (errors, baseline))
        return HeldOut(*((error, trivial) if estimate.schema.signals else (error[0], trivial[0])), len(states))
