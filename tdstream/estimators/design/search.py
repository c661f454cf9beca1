"""Chooses the automatic features, λ and the ridges.

First comes a sum of one curve for each column. Its TD errors show which labels matter, and which pairs of columns act
together. Then bumps are added, in rounds that each learn from the one before. Held-out error decides those steps. Last
comes what is not smooth, where a patch stays unless held-out error refutes it.
"""

from __future__ import annotations

from collections import Counter
from itertools import combinations, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.labels import cell_codes
from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.bumps import with_bumps
from tdstream.estimators.design.columns import size_in
from tdstream.estimators.design.cycles import has_a_pattern
from tdstream.estimators.design.effects import Effects
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.patches import Patch, patches_for, ramps_to
from tdstream.estimators.design.trial import FEW_INPUTS, Trial, attempt, leads, losses
from tdstream.estimators.design.unexplained import unexplained
from tdstream.estimators.design.voids import voids_in
from tdstream.features.automatic import Basis
from tdstream.features.boxes import degree
from tdstream.features.inputs import Inputs

_LAMBDAS = 0.0, 0.9, 1.0, 0.6  # in the order in which they are tried
_SURE, _REFUTED, _AMONG_MANY = 1.0, 2.0, 3.0  # standard errors
_MOST_LINEAR, _MOST_CURVES, _BENDS, _MOST_BENDS = 512, 48, 8, 160
_MOST_PAIRS, _MOST_PAIRED, _MOST_SLOPES, _FEWEST_FOR_SLOPES = 28, 1024, 6, 8
_FIRST_BUMPS, _MOST_BUMPS, _BUMPS_A_FREEDOM, _MOST_ROUNDS = 128, 288, 3, 5
_WORTH_DOUBLING = 2.0  # what the last doubling of the bumps must gain, in sampling variances: the next adds to those
_MOST_GROWTH = 1.8  # of the bumps, for a log far larger than its sample
_QUICK_ROWS = 50_000  # with fewer, another round costs too little to spare
_MOST_CROSSES, _PATCH_SLOPES, _MOST_RAMPED = 12, 3, 3
_MATTERS = 0.3  # of the values' standard deviation
_ROUNDING = 1e-6
_NEARLY_EXACT = 0.06  # of the values' standard deviation
_IDLE = 0.1  # a group of features with less freedom than this adds nothing


class _Cross(NamedTuple):
    """An effect to try. If it changes the slope of an input, that is the `carrier`."""

    places: list[int]
    carrier: Floats
    slope: int | None
    margin: float


class Search:
    """`seen` counts the rows that the sample stands for, and `lam` is None if it is to be chosen."""

    def __init__(self, folds: Folds, inputs: Inputs, lam: float | None, seen: int) -> None:
        self.folds, self.inputs = folds, inputs
        self.effects: dict[tuple[int, ...], Effects] = {}  # by the input, or the pair of inputs, that is their feature
        self._given_lam, self._growth = lam, min(_MOST_GROWTH, (seen / folds.rows) ** 0.25)
        self.x = inputs(folds.states)
        self.sampled = folds.rows / seen
        self.patches: list[Patch] = []
        self.suspected: list[Patch] = []
        self._trials: list[Trial] = []
        self._most_groups = 0
        self.hidden = 0.0  # the variance of what the values hold and no trial shows, such as the effects of rare labels
        self._sums: dict[float, tuple[Basis, Floats]] = {}  # by λ, of the last trial that had a new feature

    def run(self, improves: bool) -> Trial:
        """`improves` says that the features are for better policies than the logged one."""
        plain = self._with_best_lambda(self._with_pairs(self._with_label_effects(self._with_size(self._additive()))))
        plain = self._with_gains(plain) if improves else plain
        latest = self._with_bumps(plain, _FIRST_BUMPS)
        if self.folds.rows < _QUICK_ROWS and 1 < len(self._usable()) <= FEW_INPUTS:
            # Along the gradients, one steep input may hide what the others do together.
            even = self._with_bumps(plain, _FIRST_BUMPS, evenly=True)
            latest = even if self._beats(even, latest) else latest
        bumps_help = not self._beats(plain, latest)
        latest = self._with_best_lambda(latest) if plain.lam else latest  # bumps can only lessen the bias of λ = 0
        best = latest if bumps_help else plain
        lead, doubt = self._lead(latest, self._with_half_the_bumps(latest))
        wants_more = lead > max(_REFUTED * doubt, _WORTH_DOUBLING * latest.variance * self.folds.weight.sum())
        wants_more |= self.folds.actions > 1  # a better policy has other values than the logged one
        tries_again = wants_more or self._growth > 1 or self.folds.rows < _QUICK_ROWS
        for done in range(1, _MOST_ROUNDS):
            if len(latest.basis.projected) <= FEW_INPUTS and (done > 1 or not tries_again):
                break  # there is little more to find
            wanted = _BUMPS_A_FREEDOM * latest.freedom[latest.basis.kernel_start :].sum() * wants_more
            count = int(self._growth * np.clip(wanted, _FIRST_BUMPS, _MOST_BUMPS))
            before, latest = latest, self._with_bumps(latest, count)
            best = best if self._beats(best, latest) else latest
            if not self._beats(latest, before, _REFUTED):
                break
        self._smooth = best
        best = self._with_cell_effects(best)
        among = np.array([*dict.fromkeys([*best.basis.projected, *range(self.inputs.first_effect)])], int)
        among = among[among < self.inputs.first_effect]
        self.voids = voids_in(self.folds, self.inputs, self.x, among)
        best = self._with_patches(best, among)
        self.hidden = max(self.hidden, unexplained(self.folds, best, self.x), self._in_returns(best))
        return best

    def misfit(self) -> float:
        """The mean square by which the best smooth candidate differs from its nearest rival with other bumps."""
        best = self._smooth
        others = (trial for trial in self._trials if not np.array_equal(trial.basis.centres, best.basis.centres))
        return min((np.square(trial.values - best.values).mean(axis=0).sum() for trial in others), default=0.0)

    # Trying candidates

    def _try(self, basis: Basis, lam: float, like: Trial | None = None) -> Trial:
        """The search for the ridges starts from those of `like`."""
        keys, usual = self._group_keys(basis), self.folds.weight.mean()
        known = dict(zip(self._group_keys(like.basis), like.ridges, strict=True)) if like else {}
        ridges = np.array([0.0, *(min(known.get(key, usual), 1e3 * usual) for key in keys[1:])])
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        groups = np.array([numbers[key] for key in keys])
        self._most_groups = max(self._most_groups, len(numbers))
        sums = self.folds.sums(basis, self.x, lam, self._sums.get(lam))
        if lam not in self._sums or (self._sums[lam][0].places_of(basis) < 0).any():
            self._sums[lam] = basis, sums
        self._trials.append(attempt(self.folds, basis, self.x, sums, lam, groups, self._most_groups, ridges))
        return self._trials[-1]

    def _group_keys(self, basis: Basis) -> list[tuple[Any, ...]]:
        """A label column's flags share a ridge, as do an input's bends, and the bumps."""
        owners, flags = self.inputs.owners, range(self.inputs.numeric, self.inputs.first_effect)
        return [
            ("constant",),
            *(("flags", owners[each]) if each in flags else ("linear", each) for each in basis.linear.tolist()),
            *(("bends", int(each)) for each in basis.bends[:, 0]),
            *(("pair", *pair) for pair in basis.pairs.tolist()),
            *[("bumps",)] * len(basis.centres),
        ]

    def _pruned(self, trial: Trial) -> Basis:
        """Without the features that are idle."""
        basis, keys, freedom = trial.basis, self._group_keys(trial.basis), Counter[Any]()
        for key, share in zip(keys, trial.freedom, strict=True):
            freedom[key] += share
        is_busy = np.array([freedom[key] > _IDLE for key in keys[1 : basis.kernel_start]], bool)
        linear, bends, pairs = np.split(is_busy, np.cumsum([len(basis.linear), len(basis.bends)]))
        linear |= len(linear) <= _MOST_CURVES  # these are cheap, and more data may find a use for them
        linear |= np.isin(basis.linear, basis.size[:1])
        return basis.replace(linear=basis.linear[linear], bends=basis.bends[bends], pairs=basis.pairs[pairs])

    def _beats(self, one: Trial, other: Trial, margin: float = _SURE, lam: float | None = None) -> bool:
        """Whether its held-out error is lower by `margin` standard errors."""
        lead, doubt = self._lead(one, other, lam)
        return lead > margin * doubt

    def _lead(self, one: Trial, other: Trial, lam: float | None = None) -> tuple[float, float]:
        lead, doubt = leads(self.folds, _stacked([other, one]), max(one.lam, other.lam) if lam is None else lam)
        # Returns that are cut short end in the candidates' own values, so they miss the noise in those. A patch is
        # known to be real, and may be noisy just because one fold has all its rows.
        doubled = min(1.0, 2 * self.folds.cut_share) * (not self.inputs.patches)
        unseen = doubled * (other.variance - one.variance) * self.folds.weight.sum()
        return float(lead[1] + unseen), float(doubt[1])

    def _errors(self, trial: Trial) -> Floats:
        """The held-out TD errors of the first signal."""
        return self.folds.errors(trial.values[:, None], 0)[:, 0, 0]

    def _usable(self) -> Array:
        """The inputs that may enter in any way. Other features would learn the noise in unreliable effects."""
        shaky = [feature[0] for feature, effects in self.effects.items() if not effects.is_reliable]
        return np.setdiff1d(np.arange(len(self.inputs)), shaky)

    def _in_returns(self, trial: Trial) -> float:
        """The held-out returns' mean square error, where that may be all the features' own and no noise.

        So it is if they are nearly exact, or if the errors follow a pattern along a counter whose values seldom recur.
        """
        errors = self.folds.errors(trial.values[:, None], 1.0)[:, 0]
        square, one_step = float(np.square(errors).mean(axis=0).sum()), self._errors(trial)
        places = self.inputs.number_places
        is_exact = square < _NEARLY_EXACT**2 * trial.values.var(axis=0).sum()
        return square * (is_exact or any(has_a_pattern(self.folds, place, one_step) for place in places))

    # The steps

    def _additive(self) -> Trial:
        x, numeric = self.x[: self.folds.rows], self.inputs.numeric
        rewards = self.folds.errors(np.zeros((len(self.x), 1, 1)), 0.5)[:, 0]
        # With very many numbers, those are kept that best tell the next few rewards, by themselves or by their size.
        promise = np.square(self.folds.moments(x[:, :numeric], rewards).sum(axis=0)).sum(axis=(0, 2))
        order = np.argsort(-promise, kind="stable")
        crowding = max(1, self.folds.actions // 2)  # each action has its own weights
        curved, order = order[: max(4, _MOST_CURVES // crowding)], order[: _MOST_LINEAR // crowding]
        count = int(np.clip(_MOST_BENDS // crowding // max(1, len(curved)), 3, _BENDS))
        bends = [(each, knot) for each in np.sort(curved) for knot in _knots(x[:, each], count)]
        linear = np.r_[np.sort(order), numeric : len(self.inputs)]
        linear = linear[np.ptp(self.x, axis=0)[linear] > 0]  # or else it would share the constant's weight
        return self._try(Basis(linear, bends), self._given_lam or _LAMBDAS[0])

    def _with_size(self, trial: Trial) -> Trial:
        """Where the rewards are in proportion to a number, such as a fee, so may the values be."""
        size = size_in(self.folds, self.inputs, self.x)
        if not size or size[0] not in trial.basis.linear:
            return trial
        basis, others = trial.basis, self.inputs.owners != self.inputs.owners[size[0]]
        linear = basis.linear[others[basis.linear] | (basis.linear == size[0])]
        bends = basis.bends[others[basis.bends[:, 0].astype(int)]]
        sized = self._try(Basis(linear, bends, size=[*size[:2], self.inputs.first_effect]), trial.lam)
        return sized if self._beats(sized, trial, -_SURE if size[2] else _SURE) else trial

    def _with_label_effects(self, trial: Trial) -> Trial:
        """What labels add, where not all have a flag, and how they change the slopes of the strongest numbers."""
        strength = dict(zip(trial.basis.linear.tolist(), np.abs(trial.weights).sum(axis=(0, 2))[1:], strict=False))
        slopes = sorted(range(self.inputs.numeric), key=lambda each: -strength.get(each, 0))[:_MOST_SLOPES]
        tried = []
        for column in self.inputs.labels:
            place, flags, count = column["place"], len(column["shares"]), len(column["labels"])
            carriers = self.folds.shares.T  # each action's, and for state values just ones
            tried += [_Cross([place], carrier, None, _SURE) for carrier in carriers if count > flags]
            tried += [
                _Cross([place], self.x[:, each], each, _AMONG_MANY) for each in slopes * (count >= _FEWEST_FOR_SLOPES)
            ]
        if not tried:
            return trial
        # What a label pays shows far more clearly than what it is worth, and often leaves nothing more to find.
        return self._with_effects(self._with_effects(trial, tried, self._rewards_left()), tried)

    def _rewards_left(self) -> Floats:
        """By a level for each action, and a slope for each of the first numbers."""
        rows, rewards = self.folds.rows, self.folds.plain_rewards
        plane = np.hstack([self.folds.shares[:rows], self.x[:rows, : min(self.inputs.numeric, _MOST_CURVES)]])
        left = rewards - plane @ np.linalg.lstsq(plane.T @ plane, plane.T @ rewards)[0]
        return np.asarray(left * (left.std(axis=0) > _ROUNDING))

    def _with_cell_effects(self, trial: Trial) -> Trial:
        """What no smooth function finds: recurring numbers that act as codes, and combinations of a few labels."""
        states, labelled = self.inputs.with_gaps(self.folds.states), [column["place"] for column in self.inputs.labels]
        some = states[:: 1 + len(states) // 2048]
        is_whole = ((some == some.round()) | np.isnan(some)).all(axis=0)
        counts = {place: len(np.unique(some[:, place])) for place in np.unique(self.inputs.owners).tolist()}
        counts = {place: count for place, count in counts.items() if is_whole[place] or count < len(some) // 2}
        discrete = sorted((place for place in counts if counts[place] > 1), key=lambda place: counts[place])
        crosses = [[place] for place in discrete if place not in labelled and counts[place] > _BENDS][:_MOST_CROSSES]
        pairs = (list(pair) for pair in combinations(labelled[:_MOST_CROSSES], 2))
        crosses += [pair for pair in pairs if prod(counts.get(place, 1) for place in pair) > _MOST_PAIRS][
            :_MOST_CROSSES
        ]
        few = discrete[
            : int(np.searchsorted(np.cumsum([np.log(counts[place]) for place in discrete]), np.log(len(states))))
        ]
        crosses += [few] * (len(few) > 1 and few not in crosses)
        with_cells = self._with_effects(
            trial, [_Cross(each, np.ones(len(states)), None, _AMONG_MANY) for each in crosses]
        )
        return trial if with_cells is trial or self._beats(trial, with_cells) else with_cells

    def _with_effects(self, trial: Trial, crosses: list[_Cross], left: Floats | None = None) -> Trial:
        """Those that are real in what is `left`, which is by default the TD errors."""
        states, basis = self.inputs.with_gaps(self.folds.states), self._pruned(trial)
        errors = list((self.folds.errors(trial.values[:, None], 0)[:, 0] if left is None else left).T)
        # Which rows happened to end is noise that the final fit would find again in an effect on the rewards.
        discount = self.folds.discount if left is None else np.full(self.folds.rows, self.folds.discount.mean())
        linear, pairs, numbered = basis.linear.tolist(), basis.pairs.tolist(), dict[tuple[int, ...], Any]()
        for signal, (places, carrier, slope, margin) in product(range(len(errors)), crosses):
            if tuple(places) not in numbered:
                numbered[tuple(places)] = np.unique(cell_codes(states[:, places]), return_inverse=True)
            cells, labels = numbered[tuple(places)]
            effects = Effects(self.folds, labels, carrier, errors[signal], margin, discount)
            errors[signal] = effects.errors_left
            if left is not None and effects.is_reliable:  # another policy may need a large difference of two such
                effects.ridge = min(effects.ridge, self.folds.weight.mean())
            self.hidden += effects.hidden * (margin == _SURE or effects.is_real)
            if effects.is_real:
                own, matters = (
                    len(self.inputs),
                    bool(effects.size > _MATTERS * trial.values[:, signal].std()),
                )
                self.effects[(own,) if slope is None else (own, slope)] = effects
                linear, pairs = ([*linear, own], pairs) if slope is None else (linear, [*pairs, [own, slope]])
                found = {
                    "places": places,
                    "cells": cells.tolist(),
                    "values": effects.values.tolist(),
                    "matters": matters,
                }
                self.inputs, self.x = self.inputs.with_effects([found]), np.column_stack([self.x, effects.held_out])
        if len(linear) + len(pairs) == len(basis.linear) + len(basis.pairs):
            return trial
        return self._try(basis.replace(linear=linear, pairs=pairs), trial.lam, trial)

    def _with_pairs(self, trial: Trial) -> Trial:
        """Adds the products of two inputs that the TD errors still depend on."""
        folds, basis, usable = self.folds, self._pruned(trial), self._usable()
        usable = usable[np.argsort(~np.isin(usable, basis.used), kind="stable")[:_MOST_PAIRED]]
        errors, mean = (
            self._errors(trial) * folds.weight * basis.sizes(self.x[: folds.rows]),
            self.x[: folds.rows].mean(axis=0)[usable],
        )
        errors -= errors.mean()
        products, variances = np.zeros((2, len(usable), len(usable)))
        for rows in folds.parts:
            x = self.x[rows].take(usable, axis=1) - mean
            weighted = x * errors[rows, None]
            products += weighted.T @ x
            variances += np.square(weighted).T @ np.square(x)
        scores = np.abs(products) / np.sqrt(variances + 1e-300)
        scores *= self.inputs.owners[usable, None] < self.inputs.owners[usable]
        is_own = np.isin(self.inputs.owners[usable], self.inputs.owners[basis.size[:1].astype(int)])
        is_sized = usable < self.inputs.first_effect  # such inputs are products with the size already
        scores *= ~(np.outer(is_own, is_sized) | np.outer(is_sized, is_own))
        chance = np.sqrt(2 * np.log(2 + np.count_nonzero(scores))) + 0.5
        if np.count_nonzero(scores) <= _MOST_PAIRS:  # the errors miss a product whose factor each step moves alike
            chance = 0
        best = np.argsort(-scores, axis=None, kind="stable")[: min(_MOST_PAIRS, np.count_nonzero(scores > chance))]
        if not len(best):
            return trial
        pairs = np.vstack([basis.pairs, usable[np.column_stack(np.unravel_index(best, scores.shape))]])
        linear = np.union1d(basis.linear, pairs[len(basis.pairs) :])
        paired = self._try(basis.replace(linear=linear, pairs=pairs), trial.lam, trial)
        return trial if self._beats(trial, paired) else paired

    def _with_gains(self, trial: Trial) -> Trial:
        """What the best action would gain, by label. No logged value holds that, and a better policy's values do."""
        crowded = [column["place"] for column in self.inputs.labels if len(column["labels"]) > len(column["shares"])]
        if not crowded:
            return trial
        rows = np.array_split(np.arange(self.folds.rows), 1 + self.folds.rows // 4096)
        worth = np.vstack([trial.basis(self.x[some]) @ trial.weights[:, :, 0].T for some in rows])
        gains, ones = worth.max(axis=1) - worth.mean(axis=1), np.ones(len(self.x))
        return self._with_effects(
            trial, [_Cross([place], ones, None, _AMONG_MANY) for place in crowded], gains[:, None]
        )

    def _with_bumps(self, trial: Trial, count: int, evenly: bool = False) -> Trial:
        count = max(16, 2 * count // max(2, self.folds.actions))
        basis = with_bumps(self._pruned(trial), trial, self.folds, self.x, self._usable(), count, evenly)
        return self._try(basis, trial.lam, trial)

    def _with_patches(self, trial: Trial, among: Array) -> Trial:
        """Where the values jump. There they may also have other slopes along the first of the inputs `among`."""
        for is_first in True, False:
            inputs, x, basis = self.inputs, self.x, self._pruned(trial)
            found = patches_for(self.folds, trial, x, among, self.voids.thin, is_first)
            self.suspected += [patch for patch in found if not patch.is_sure]
            jumps = list({each.box: each for each in found if each.is_sure and each.box not in inputs.patches}.values())
            if not jumps:
                break
            patches = jumps + [ramp for jump in jumps[:_MOST_RAMPED] for ramp in ramps_to(jump, self.folds, x)]
            self.inputs = inputs.with_patches([patch.box for patch in patches])
            self.x = np.column_stack([x, *(degree(x, patch.box) for patch in patches)])
            new = range(len(inputs), len(self.inputs))
            slopes = [*dict.fromkeys([*basis.size[:1], *among])][: max(1, _PATCH_SLOPES // self.folds.actions)]
            pairs = [*basis.pairs, *product(new[: len(jumps)], slopes)]
            patched = self._try(basis.replace(linear=np.r_[basis.linear, new], pairs=pairs), trial.lam, trial)
            if self._beats(trial, patched, _REFUTED):
                self.inputs, self.x = inputs, x
                break
            self._smooth = trial = patched
            self.patches += patches
        if self.patches:
            self._with_half_the_bumps(trial)  # a rival for `misfit`, which has the same jumps
        return trial

    def _with_half_the_bumps(self, trial: Trial) -> Trial:
        centres = trial.basis.centres
        return self._try(trial.basis.replace(centres=centres[: len(centres) // 2]), trial.lam, trial)

    def _with_best_lambda(self, trial: Trial) -> Trial:
        """λ = 0 has the least noise. It stands unless whole returns show its bias, and then they choose."""
        if self._given_lam is not None or not self.folds.is_in_order:
            return trial
        basis = self._pruned(trial)

        def at(*lambdas: float) -> list[Trial]:
            return [trial if lam == trial.lam else self._try(basis, lam, trial) for lam in lambdas]

        low, high = at(*_LAMBDAS[:2])
        if not self._beats(high, low, _REFUTED, lam=1.0):
            return low

        def best_of(*trials: Trial) -> Trial:
            return trials[int(losses(self.folds, _stacked(list(trials)), 1.0).argmin())]

        [whole] = at(_LAMBDAS[2])
        return whole if best_of(low, high, whole) is whole else best_of(low, high, whole, *at(_LAMBDAS[3]))


def _knots(column: Floats, count: int) -> Floats:
    """Half way between even spacing and equal shares of the data, so that the tails get some."""
    column = column[:: 1 + len(column) // 4096]
    if len(values := np.unique(column)) <= count + 2:
        return values[1:-1]
    shares, (low, high) = np.arange(1, count + 1) / (count + 1), np.quantile(column, [0.002, 0.998])
    return np.unique((np.quantile(column, shares) + low + shares * (high - low)) / 2)


def _stacked(trials: list[Trial]) -> Floats:
    return np.stack([trial.values for trial in trials], axis=1)
