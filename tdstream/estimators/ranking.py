"""Which of several models is the most accurate.

Realised returns are mostly noise, so held-out error cannot separate good models. A model's squared error is instead
estimated as its squared distance from a reference model with next to no bias, less the part of that distance that is
chance, plus its own variance. The jackknife gives both variances. Among close models, the first is the one that is most
often nearly the best, over true values drawn around their consensus.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.errors import NoValueError
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.held_out import HeldOut, Targets, by_part, mean_and_error, score
from tdstream.estimators.model import Model
from tdstream.numerics.groups import FEWEST_GROUPS
from tdstream.numerics.jackknife import mixing_of

_REAL = 2.36  # standard errors: Student's t at 95% for the parts that models share
_REFUTED = 4.0
_COMPARED_ROWS = 4096
_ROWS_A_WEIGHT = 4
_NEAR = 0.1
_DRAWS = 400


@dataclass(frozen=True)
class Ranking:
    """Models that saw the same rows with the same γ and half-life, best first.

    `ties` are the others that may be as good as the best. If there are several reward `signals`, the order is that for
    the first. `str` gives it in words.
    """

    order: list[str]
    ties: list[str]
    held_out: dict[str, HeldOut]
    signals: list[str] | None = None

    @property
    def best(self) -> str:
        return self.order[0]

    def as_dict(self) -> dict[str, Any]:
        return {"best": self.best} | asdict(self)

    def __str__(self) -> str:
        behind = [name for name in self.order[1:] if name not in self.ties]
        useless = [name + self._worse_for(name) for name in self.order if self.held_out[name].worse_than_baseline]
        judged = f" for {self.signals[0]}" if self.signals else ""
        sentences = [
            (f"Of {len(self.order)} models, {self.best} is likely the most accurate{judged}.", True),
            (f"Its lead over {', '.join(self.ties)} may be chance.", self.ties),
            (f"Its lead over {', '.join(behind)} is real.", behind),
            (f"Worse than always predicting the mean return: {', '.join(useless)}.", useless),
        ]
        return " ".join(sentence for sentence, applies in sentences if applies)

    def _worse_for(self, name: str) -> str:
        worse = compress(self.signals or (), self.held_out[name].worse_by_signal or ())
        return f" (for {', '.join(worse)})" if self.signals else ""


class _Entry(NamedTuple):
    model: Model
    estimate: Estimate
    targets: Targets
    predicted: Floats
    held_out: HeldOut


def rank(models: Mapping[str, Model], estimates: Mapping[str, Estimate] | None = None) -> list[Ranking]:
    """One ranking for each set of two or more models that can be compared, by their first reward signal.

        [ranking] = tdstream.rank({"myopic": LSTD(features, 0.9, lam=0), "far": LSTD(features, 0.9, lam=1)})
        ranking.best

    Models that saw different rows are never compared. `estimates` spares solving again.
    """
    alike: defaultdict[Any, dict[str, _Entry]] = defaultdict(dict)
    for name, model in models.items():
        with suppress(NoValueError):
            estimate = (estimates or {}).get(name) or model.estimate()
            scored = None if model.stopped else model.scored_rows(estimate)
            if scored and (held_out := score(*scored, model.schema.signals is not None)):
                alike[model.rows_seen(), model.options.gamma, model.options.half_life][name] = _Entry(
                    model, estimate, *scored, held_out
                )
    return [_ranked(entries) for entries in alike.values() if len(entries) > 1]


def _ranked(entries: dict[str, _Entry]) -> Ranking:
    names, listed = list(entries), list(entries.values())
    errors, weights = _errors_on_shared_rows(listed)
    losses = errors.sum(axis=0)
    is_refuted, is_tied = np.zeros((2, len(names)), bool)
    # TD has no jackknife, and is held to the returns alone.
    solved = np.flatnonzero([entry.estimate.jackknife is not None for entry in listed])
    best, own = int(losses.argmin()), np.full(len(names), np.inf)
    if len(solved):
        comparison = _Comparison([listed[place] for place in solved])
        # Real returns have the last word: a model that they show to be biased is neither the reference nor the best.
        is_refuted[solved] = _are_refuted(errors[:, solved], weights, comparison.variances)
        own[solved], margins = comparison.losses(comparison.reference(~is_refuted[solved]))
        favourite = comparison.favourite(np.where(is_refuted, np.inf, own)[solved])
        is_tied[solved] = own[solved] - own[solved[favourite]] <= _REAL * np.hypot(margins, margins[favourite])
        best = int(solved[favourite])
    # Under the same features TD seldom does better than the solve, so it must show that it has.
    leads, doubts = mean_and_error(errors[:, [best]] - errors, weights)
    is_ahead = np.isinf(own) & (leads > _quantile(weights) * doubts)
    is_by_returns = np.isinf(own) | is_ahead.any()
    best = int(np.where(is_ahead, leads, -np.inf).argmax()) if is_ahead.any() else best
    lags, doubts = mean_and_error(errors - errors[:, [best]], weights)
    is_tied = ~is_refuted & np.where(is_by_returns, lags <= _quantile(weights) * doubts, is_tied)
    order = np.lexsort((losses, own, ~is_tied, is_refuted, np.arange(len(names)) != best))
    ties = [names[place] for place in order[1:] if is_tied[place]]
    schema, held_out = listed[0].model.schema, {name: entry.held_out for name, entry in entries.items()}
    signals = list(schema.signal_names or (f"reward {signal}" for signal in range(schema.signals or 0)))
    return Ranking([names[place] for place in order], ties, held_out, signals if len(signals) > 1 else None)


def _are_refuted(errors: Floats, weights: Floats, variances: Floats) -> Array:
    losses, doubts = mean_and_error(errors - errors[:, [errors.sum(axis=0).argmin()]], weights)
    return np.asarray(losses - 2 * variances > _REFUTED * doubts)


def _quantile(weights: Floats) -> float:
    """Student's t at 95%. The later rows of one long run lie in only a few of the parts."""
    from scipy.special import stdtrit

    return float(stdtrit(max(1, weights.sum() ** 2 / (weights @ weights) - 1), 0.975))


def _errors_on_shared_rows(entries: list[_Entry]) -> tuple[Floats, Floats]:
    """(P, models) squared held-out errors, summed in each part; and the parts' weights."""
    since = max(entry.targets.taken.min() for entry in entries) - 1
    targets = entries[0].targets.after(since)
    predicted = np.hstack([entry.predicted[entry.targets.taken > since, :1] for entry in entries])
    return by_part(targets, np.square(targets.returns[:, :1] - predicted)), by_part(
        targets, np.ones((len(predicted), 1))
    )[:, 0]


class _Comparison:
    """The models' values on the sampled states, scaled so that a sum of squares is a mean."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries, targets = entries, entries[0].targets
        rows = slice(None, None, -(-len(targets.states) // _COMPARED_ROWS))
        root = np.sqrt(targets.weight[rows] / targets.weight[rows].sum())[:, None]
        values, parts, finer, is_fine = [], [], [], []
        for entry in entries:
            estimate, own = entry.estimate, entry.targets
            assert estimate.jackknife is not None
            phi, shifts = estimate.features.compute(targets.states[rows]), estimate.jackknife.shifts[:, :, 0]
            groups, moves = np.arange(shifts.shape[1]), root * phi.times(np.ascontiguousarray(shifts))
            shares = np.bincount(own.group, own.weight, len(groups)) / own.weight.sum()
            shared = groups[:, None] * FEWEST_GROUPS // len(groups) == np.arange(FEWEST_GROUPS)
            values.append((root * phi.times(estimate.weights[:, :1]))[:, 0])
            parts.append(moves @ mixing_of(shares, 1.0 * shared))
            if len(groups) > FEWEST_GROUPS:
                finer.append(moves @ mixing_of(shares, np.eye(len(groups))))
            is_fine.append(len(groups) > FEWEST_GROUPS)
        self._values, self._parts = np.array(values), np.array(parts)  # (models, n), and the (models, n, P) errors
        self._is_fine, self._finer = np.array(is_fine), np.array(finer)
        self.variances = np.square(self._parts).sum(axis=(1, 2))
        # More groups measure a variance better. The models that have them show how far off the shared groups are.
        if finer and (fine := np.square(self._finer).sum(axis=(1, 2))).all():
            self.variances *= np.median(fine / self.variances[self._is_fine])
            self.variances[self._is_fine] = fine

    def reference(self, eligible: Array) -> int:
        """The richest features have the least bias, at their highest λ. A lower λ is taken if that does better."""
        sizes = np.array([entry.estimate.diagnostics["visited"] for entry in self._entries]) * eligible
        # With very few rows a weight the jackknife misses much of the variance, which would pass for others' bias.
        if (supported := sizes * (_ROWS_A_WEIGHT * sizes <= self._entries[0].estimate.transitions)).any():
            sizes = supported
        richest = sizes == sizes.max()
        highest = np.where(richest, [entry.model.options.lam for entry in self._entries], -1).argmax()
        return int(np.where(richest, self.losses(int(highest))[0], np.inf).argmin())

    def losses(self, reference: int) -> tuple[Floats, Floats]:
        """Each model's estimated mean squared error, and the standard error of that."""
        gaps, noise = self._values - self._values[reference], self._parts - self._parts[reference]
        squared_bias = np.maximum(np.square(gaps).sum(axis=1) - np.square(noise).sum(axis=(1, 2)), 0)
        doubts = 4 * np.square(np.einsum("mn,mnp->mp", gaps, noise)).sum(axis=1) + np.square(self.variances / 4)
        return squared_bias + self.variances, np.sqrt(doubts)

    def favourite(self, losses: Floats) -> int:
        least = max(losses.min(), np.finfo(float).tiny)
        shares = np.exp((1 - np.minimum(losses, 100 * least) / least) / _NEAR)
        if shares[self._is_fine].sum() >= shares.sum() / 2:
            truth, noise = _consensus(self._values[self._is_fine], self._finer, shares[self._is_fine])
        else:
            truth, noise = _consensus(self._values, self._parts, shares)
        gaps = self._values - truth
        draws = np.random.default_rng(0).normal(size=(noise.shape[1], _DRAWS))
        lengths = np.einsum("pd,pd->d", draws, noise.T @ noise @ draws)
        errors = np.square(gaps).sum(axis=1, keepdims=True) - 2 * gaps @ noise @ draws + lengths
        wins = (errors <= (1 + _NEAR) ** 2 * errors.min(axis=0)).sum(axis=1)
        return int(np.lexsort((losses, -wins * (losses <= 2 * least)))[0])


def _consensus(values: Floats, parts: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """The likeliest true values, and the (n, P) independent parts of their error.

    The same chance moves the models' mean and their gaps from it, so the gaps tell of that chance: a regression on them
    takes it out. A gap may also be bias, in any of P directions, and the more so the further it is beyond chance.
    """
    shares, count = shares / shares.sum(), parts.shape[2]
    mean, noise = shares @ values, np.tensordot(shares, parts, 1)
    precision, pull = np.eye(count), np.zeros(count)
    for share, gap, moves in zip(shares, values - mean, parts - noise, strict=True):
        if chance := np.square(moves).sum():
            size = max(gap @ gap, chance)
            trust = share * count * chance / size
            precision += trust * (moves.T @ moves / size)
            pull += trust * (gap @ moves / size)
    covariance = np.linalg.inv(precision)
    return mean - noise @ covariance @ pull, noise @ np.linalg.cholesky(covariance)
