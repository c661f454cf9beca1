"""Chooses the automatic features, λ and the ridges.

First comes a sum of one curve for each column, which shows the columns that matter, and the pairs that act together.
Then bumps are added, in a space whose distances follow the value's own gradients (Radhakrishnan and others, 2024,
"Mechanism for feature learning"). Each round learns that space from the round before, and held-out error picks one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.columns import Effects
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.trial import Trial, attempt, leads, losses
from tdstream.features.automatic import Basis
from tdstream.features.inputs import Inputs

_POWER, _WIDTH, _BENDS, _FLOOR = 0.3, 2.0, 8, 0.003
_FIRST_CENTRES, _MOST_CENTRES, _CENTRES_A_FREEDOM = 128, 288, 3
_LAMBDAS = 0.0, 0.9, 0.6, 1.0
_SURE, _REFUTED = 1.0, 2.0  # standard errors
_MOST_CURVES, _MOST_BENDS, _MOST_PAIRS, _MOST_PROJECTED, _MOST_DIMENSIONS = 48, 160, 28, 48, 16
_PROBES, _CANDIDATE_CENTRES = 1024, 4096
_IDLE = 0.02  # a feature group with less freedom than this adds nothing
_FEW = 6
_RELIABLE = 0.7


class Search:
    def __init__(self, folds: Folds, inputs: Inputs, lam: float | None, seen: int) -> None:
        self._growth = seen / folds.rows
        self.folds, self.inputs, self._given_lam = folds, inputs, lam
        self._random = np.random.default_rng(0)
        self._x = inputs(folds.states)
        self._probes = self._random.choice(folds.rows, min(_PROBES, folds.rows), replace=False)
        self.effects: dict[int, Effects] = {}  # by input
        self._hidden, self._memory = 0.0, np.empty(0)
        self.trials: list[Trial] = []

    def run(self) -> Trial:
        best = self._with_best_lambda(self._with_pairs(self._with_effects(self._additive())))
        latest = self._try(self._with_bumps(best, _FIRST_CENTRES), best.lam, best)
        latest, is_bumpy = self._with_best_lambda(latest), self._best(latest, best) is latest
        wanted = _CENTRES_A_FREEDOM * latest.freedom[latest.basis.kernel_start :].sum() * self._growth**0.4
        centres = int(np.clip(wanted, _FIRST_CENTRES, _MOST_CENTRES * min(2, self._growth**0.5)))
        best = latest if is_bumpy else best
        if centres < 1.5 * _FIRST_CENTRES and len(latest.basis.projected) <= _FEW:  # there is little more to find
            return best
        return self._best(self._try(self._with_bumps(latest, centres), latest.lam, latest), best)

    def misfit(self, best: Trial) -> float:
        """How far the best candidate lies from its nearest rival with other features, and what thin labels hide."""
        others = (trial for trial in self.trials if not np.array_equal(trial.basis.centres, best.basis.centres))
        apart = min((np.square(trial.values - best.values).mean(axis=0).sum() for trial in others), default=0.0)
        return float(np.sqrt(apart + self._hidden))

    # Trying candidates

    def _try(self, basis: Basis, lam: float, like: Trial | None = None, phi: Floats | None = None) -> Trial:
        keys = self._group_keys(basis)
        known = dict(zip(self._group_keys(like.basis), like.ridges, strict=True)) if like else {}
        usual = self.folds.weight.mean()
        ridges = np.array([0.0, *(np.clip(known.get(key, usual), 1e-3 * usual, 1e3 * usual) for key in keys[1:])])
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        phi = self._phi(basis) if phi is None else phi
        trial = attempt(self.folds, basis, phi, lam, np.array([numbers[key] for key in keys]), ridges)
        self.trials.append(trial)
        return trial

    def _phi(self, basis: Basis) -> Floats:
        """In the same memory each time, which costs as much to map as to fill."""
        size = len(self._x) * basis.count
        self._memory = self._memory if len(self._memory) >= size else np.empty(2 * size)
        return self.folds.by_action(basis(self._x, self._memory[:size].reshape(len(self._x), -1)))

    def _group_keys(self, basis: Basis) -> list[tuple[Any, ...]]:
        """A label column's flags share a ridge, as do an input's bends, the pairs, and the bumps."""
        is_flag = [each >= self.inputs.numeric and each not in self.effects for each in basis.linear]
        return [
            ("constant",),
            *(
                ("flags", self.inputs.owners[each]) if flag else ("linear", each)
                for each, flag in zip(basis.linear, is_flag, strict=True)
            ),
            *(("bends", int(each)) for each in basis.bends[:, 0]),
            *(("pair", *pair) for pair in basis.pairs.tolist()),
            *[("bumps",)] * len(basis.centres),
        ]

    def _best(self, favourite: Trial, other: Trial) -> Trial:
        """Held-out error is noisy, so the other must win by more than chance."""
        lead, doubt = leads(self.folds, _stacked([favourite, other]), favourite.lam)
        return other if lead[1] > _SURE * doubt[1] else favourite

    def _with_best_lambda(self, trial: Trial) -> Trial:
        """A low λ has the least noise. It stands unless whole returns show its bias, and then they choose."""
        if self._given_lam is not None or not self.folds.is_in_order:
            return trial
        basis = self._pruned(trial)
        phi = self._phi(basis)

        def at(*lambdas: float) -> list[Trial]:
            return [trial if lam == trial.lam else self._try(basis, lam, trial, phi) for lam in lambdas]

        trials = at(*_LAMBDAS[:2])
        lead, doubt = leads(self.folds, _stacked(trials), 1.0)
        if lead[1] <= _REFUTED * doubt[1]:
            return trials[0]
        trials += at(*_LAMBDAS[2:])
        return trials[int(losses(self.folds, _stacked(trials), 1.0).argmin())]

    # The additive part

    def _additive(self) -> Trial:
        curved = np.arange(self.inputs.numeric)
        if len(curved) > _MOST_CURVES:
            curved = np.sort(np.argsort(-self._marginal_effects())[:_MOST_CURVES])
        count = int(np.clip(_MOST_BENDS // max(1, len(curved)), 3, _BENDS))
        bends = [(each, knot) for each in curved for knot in self._knots(each, count)]
        return self._try(
            Basis(np.arange(len(self.inputs)), bends), _LAMBDAS[0] if self._given_lam is None else self._given_lam
        )

    def _marginal_effects(self) -> Floats:
        """How well each number alone, or its square, tells the next few rewards."""
        rewards = self.folds.errors(np.zeros((len(self._x), 1, 1)), 0.5)[:, 0]
        x, rewards = self._x[: self.folds.rows, : self.inputs.numeric], rewards - rewards.mean(axis=0)
        return np.asarray(np.square(x.T @ rewards).sum(axis=1) + np.square(abs(x).T @ rewards).sum(axis=1) / 0.36)

    def _knots(self, each: Any, count: int) -> Floats:
        """Half way between even spacing and equal shares of the data, so that the tails get some."""
        values = np.unique(column := self._x[self._probes, each])
        if len(values) <= count + 2:
            return values[1:-1]
        shares = np.arange(1, count + 1) / (count + 1)
        low, high = np.quantile(column, [0.002, 0.998])
        return np.unique((np.quantile(column, shares) + low + shares * (high - low)) / 2)

    def _pruned(self, trial: Trial) -> Basis:
        """Without the bumps' idle companions."""
        basis, keys = trial.basis, self._group_keys(trial.basis)
        freedom: dict[Any, float] = {}
        for key, share in zip(keys, trial.freedom, strict=True):
            freedom[key] = freedom.get(key, 0) + share
        is_busy = np.array([freedom[key] > _IDLE for key in keys[1 : basis.kernel_start]], bool)
        linear, bends, pairs = np.split(is_busy, np.cumsum([len(basis.linear), len(basis.bends)]))
        linear |= len(linear) <= 24
        return Basis(
            basis.linear[linear],
            basis.bends[bends],
            basis.pairs[pairs],
            basis.projected,
            basis.projection,
            basis.centres,
        )

    def _with_effects(self, trial: Trial) -> Trial:
        """Adds an input for each column with more labels than flags, where those labels matter."""
        columns, errors = self.inputs.arguments["labels"], self.folds.errors(trial.values[:, None], 0)[:, 0, 0]
        found = {c["place"]: Effects(self.folds, c, errors) for c in columns if len(c["labels"]) > len(c["shares"])}
        self._hidden = sum(effects.hidden for effects in found.values())
        if not (found := {place: effects for place, effects in found.items() if effects.is_real}):
            return trial
        labels = [c | {"effects": found[c["place"]].values.tolist()} if c["place"] in found else c for c in columns]
        self.inputs = Inputs(self.inputs.arguments["numbers"], self.inputs.arguments["gaps"], labels)
        self.effects = {int(np.flatnonzero(self.inputs.owners == place)[-1]): each for place, each in found.items()}
        self._x = self.inputs(self.folds.states)
        for each, effects in self.effects.items():
            self._x[:, each] = effects.held_out
        self.trials.clear()
        return self._try(Basis(np.arange(len(self.inputs)), self._pruned(trial).bends), trial.lam)

    def _with_pairs(self, trial: Trial) -> Trial:
        """Adds the products of two inputs that the TD errors still depend on."""
        folds, usable = self.folds, self._usable()[:256]
        x = self._x[: folds.rows].take(usable, axis=1)
        x = x - x.mean(axis=0)
        errors = folds.errors(trial.values[:, None], trial.lam / 2)[:, 0, 0] * folds.weight
        errors = errors - errors.mean()
        parts = np.array([(x[rows].T * errors[rows]) @ x[rows] for rows in folds.parts])
        scores = np.abs(parts.mean(axis=0)) / (parts.std(axis=0) + 1e-30) * np.sqrt(len(parts) - 1)
        owners = self.inputs.owners[usable]
        scores *= owners[:, None] < owners
        chance = np.sqrt(2 * np.log(2 + np.count_nonzero(scores))) + 0.5
        best = np.argsort(-scores, axis=None)[: min(_MOST_PAIRS, np.count_nonzero(scores > chance))]
        if not len(best):
            return trial
        basis, pairs = self._pruned(trial), usable[np.column_stack(np.unravel_index(best, scores.shape))]
        return self._best(self._try(Basis(basis.linear, basis.bends, pairs), trial.lam, trial), trial)

    def _usable(self) -> Array:
        """The inputs that may enter more than linearly. Bumps would learn the noise in unreliable effects."""
        shaky = [each for each, effects in self.effects.items() if effects.reliability < _RELIABLE]
        return np.setdiff1d(np.arange(len(self.inputs)), shaky)

    # The bumps

    def _gradients(self, trial: Trial, among: Array) -> Floats:
        """(probes × A × R, inputs)"""
        x, weights = self._x[self._probes], np.hstack(list(trial.weights))
        gradients, values = np.zeros((len(x) * weights.shape[1], len(among))), trial.basis(x) @ weights
        steps = self._random.choice([-0.1, 0.1], len(x))
        for place in np.flatnonzero(np.isin(among, trial.basis.used)):
            moved = x.copy()
            moved[:, among[place]] += steps
            gradients[:, place] = ((trial.basis(moved) @ weights - values) / steps[:, None]).ravel()
        return gradients

    def _with_bumps(self, latest: Trial, centres: int) -> Basis:
        usable = self._usable()
        gradients = self._gradients(latest, usable)
        strength = np.square(gradients).mean(axis=0) * self._x[self._probes][:, usable].var(axis=0)
        order = np.argsort(-strength, kind="stable")[:_MOST_PROJECTED]
        kept = np.sort(order[(strength[order] > 1e-4 * strength.max()) | (np.arange(len(order)) < _FEW)])
        outer = gradients[:, kept].T @ gradients[:, kept]
        outer = outer / (np.trace(outer) or 1)
        outer += np.diag(0.1 * np.diag(outer) + _FLOOR / len(outer))
        sizes, directions = np.linalg.eigh(outer)
        projection = (directions * sizes.clip(0) ** _POWER)[:, ::-1][:, :_MOST_DIMENSIONS]
        rows = self._random.choice(self.folds.rows, min(_CANDIDATE_CENTRES, self.folds.rows), replace=False)
        points = self._x[rows][:, usable[kept]] @ projection
        scale = _WIDTH * np.sqrt(2 * points.var(axis=0).sum()) or 1.0
        basis = self._pruned(latest)
        chosen = _spread_out(points / scale, min(centres, len(rows) // 4), self._random)
        return Basis(basis.linear, basis.bends, basis.pairs, usable[kept], projection / scale, chosen)


def _stacked(trials: list[Trial]) -> Floats:
    return np.stack([trial.values for trial in trials], axis=1)


def _spread_out(points: Floats, count: int, random: np.random.Generator) -> Floats:
    """The seeding of k-means++: each next point is drawn by its squared distance from those before."""
    chosen, by_dimension = [0], np.ascontiguousarray(points.T)
    nearest = np.full(len(points), np.inf)
    for draw in random.random(max(0, count - 1)):
        nearest = np.minimum(nearest, np.square(by_dimension - by_dimension[:, chosen[-1:]]).sum(axis=0))
        if (running := nearest.cumsum())[-1] < 1e-12:
            break
        chosen.append(int(np.searchsorted(running, draw * running[-1])))
    return points[chosen]
