"""Solves A θ + c g = b for the gain g and the relative values θ.

A takes the constant to nothing, which leaves room for g. With v the features of any one state, (A + c vᵀ) w = b has a
single solution, in which g = v·w and θ is w less any constant. That is a system like LSTD's, so all else is as there:
features with no data, the ridge and the jackknife. θ is then shifted to have a mean of 0 over time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from tdstream.data.numbers import Array, Floats
from tdstream.errors import NoValueError
from tdstream.features import Features
from tdstream.numerics.fixed_point import FixedPoint, Setting
from tdstream.numerics.jackknife import DEFAULT_LEVEL, Jackknife
from tdstream.numerics.returns import Probes
from tdstream.numerics.sums import Sums
from tdstream.numerics.support import Support
from tdstream.numerics.totals import Total
from tdstream.numerics.traps import recurrent_classes

_PROBED_NUMBERS = 1 << 21
_MOST_ASTRAY = 0.1  # of the rows
_SOME_SWEEPS, _ENOUGH_SWEEPS = 0.5, 15
_TILT = 2.0  # the error's skew over that of a mean of independent values; set on queues
_LOST_STEPS = 3.0  # allowed for at each end, since traces weigh the last step most and the longest go unseen
_NOTICEABLE = 0.25  # of the sampling margin
_MOST_UNSEEN = 0.05  # of the time
_CENSORED = (
    "there is no gain, since the time after each trajectory's last row counts for nothing, and with so few rows at "
    "uneven times that decides it. If that time was observed, as in a log of repairs or purchases, add "
    "[columns.silence], or a `duration` column in place of time_unit. If observation stopped at the last row, add "
    'last_row = "truncated" to [columns]'
)
_UNMIXED = (
    "no single gain fits this data: {}. If they never mix, as with servers of different kinds, fit each by itself, or "
    "leave what tells them apart out of the state. If they do, it takes more data"
)


class _Anchored(Sums):
    """The sums with A + c vᵀ in place of A. Features that are not `known` count as having no data."""

    def __init__(self, sums: Sums, b: Floats, c: Floats, anchor: Floats, known: Array) -> None:
        vars(self).update(vars(sums))
        self._b, self._c, self._anchor, self._known = b, c, anchor, known

    @property
    def b(self) -> Floats:
        return self._b

    @property
    def mass(self) -> Floats:
        return np.asarray(super().mass * self._known)

    def matrices(self, among: slice = slice(None)) -> tuple[Any, Callable[[Floats], Floats]]:
        (matrix, by_group), c, anchor = super().matrices(among), self._c[among], self._anchor
        column = c.sum(axis=0)[:, None]
        added = column * anchor if self.dense else sparse.csr_array(column) @ sparse.csr_array(anchor[None])
        return matrix + added, lambda vectors: by_group(vectors) + (vectors @ anchor)[:, :, None] * c[:, None]


class LongRun:
    """The last signal of the `sums` and the `probes` is the duration."""

    def __init__(
        self, sums: Sums, setting: Setting, probes: Probes, features: Features, solve: Callable[[Sums], FixedPoint]
    ) -> None:
        background = setting.background
        assert background.constant is not None
        self._sums, self._background, self._features, self._constant = sums, background, features, background.constant
        counted = np.flatnonzero(probes.weight * probes.ratio > 0)
        totals = sums.b.sum(axis=0) @ self._constant
        if not (len(counted) and totals[-1] > 0):
            raise NoValueError("there is no gain yet: no time has passed in the rows so far")
        counted = counted[np.argsort(-probes.taken[counted], kind="stable")]
        self._probes = Probes(
            *(array[counted[:: 1 + len(counted) * features.per_state // _PROBED_NUMBERS]] for array in probes)
        )
        self._matrix, self._mass = sums.matrices()[0], sums.mass.sum(axis=0)
        self._row_weight = setting.unit * background.mean_weight
        self._rows = min(background.rows, (setting.half_life or np.inf) / np.log(2))
        self._known, self._recurrent, self._anchor = self._classes()
        # The solve is for what the plain mean leaves, in units of a typical step, so that it suits any units.
        self._step, self._plain = float(self._probes.rewards[:, -1].mean()) or 1.0, totals[:-1] / totals[-1]
        self._c = sums.b[:, -1]
        b = sums.b[:, :-1] - self._plain[:, None] * self._c[:, None]
        self._mean = self._c.sum(axis=0) / totals[-1]  # of the features, over time
        try:
            self._fields = solve(_Anchored(sums, b, self._c / self._step, self._anchor, self._known)).fields()
        except NoValueError:
            raise NoValueError(_UNMIXED.format("some states never lead to the others")) from None

    def fields(self, doubt: str | None, censored: float) -> tuple[dict[str, Any], list[str]]:
        """Those of an estimate, and its notes. A `doubt` is a reason to leave the intervals unbounded.

        After a `censored` share of the rows, observation stopped during a step, which is therefore missing.
        """
        solved, jackknife, support = (self._fields[name] for name in ("weights", "jackknife", "support"))
        weights, notes = self._centred(solved), []
        values, following = (
            self._features.compute(each).times(weights) for each in (self._probes.states, self._probes.next_states)
        )
        if (sweeps := self._sweeps(weights, values, following)).min() < _SOME_SWEEPS:
            raise NoValueError(_UNMIXED.format("the rows stay among states of high reward, or among those of low"))
        if sweeps.min() < _ENOUGH_SWEEPS:
            doubt = "the rows have too seldom gone between states of high and of low value"
        if support.untaken is not None:
            doubt = "the policy takes actions that the log lacks"
        if astray := np.count_nonzero(self._mass * ~self._known):
            notes.append(f"{astray:,} states have no value, since the data shows no way from them to those that recur")
        own = jackknife and replace(self._of_gain(jackknife), tilt=_tilt(values, sweeps))
        if jackknife and doubt:
            notes += [f"the intervals are unbounded, since {doubt}"] * jackknife.is_known
            jackknife, own = (Jackknife.unknown(each.shifts, each.mass) for each in (jackknife, own))
        elif jackknife:
            jackknife = replace(jackknife, shifts=self._shifts(jackknife, weights), may_end=None, sway=None)
        gain = self._plain + self._anchor @ solved / self._step
        rate = Total.of_one(gain, self._allowance(support) / self._step, own, 1 / self._step)
        if censored and (allowance := self._for_lost_steps(rate, following - values, censored)).any():
            rate = replace(rate, allowance=rate.allowance + allowance)
            notes.append(
                "the gain's interval allows for the time after each trajectory's last row, which counts for nothing. "
                'If it was observed, add [columns.silence]; if not, add last_row = "truncated" to [columns]'
            )
        changes = {"weights": weights, "jackknife": jackknife, "support": self._support(support), "rate": rate}
        return self._fields | changes, notes

    def _classes(self) -> tuple[Array, Array, Floats]:
        """The features that lead to the recurrent ones, those, and v."""
        visited, size = self._mass > 0, len(self._mass)
        if not self._background.is_table:
            return visited, visited, self._features.compute(self._probes.states[:1]).total(np.ones(1), size)
        visits = self._mass / self._row_weight
        classes, known = recurrent_classes(self._matrix, self._mass, visits)
        if (count := len(np.unique(classes[classes >= 0]))) > 1:
            raise NoValueError(_UNMIXED.format(f"its states fall into {count:,} sets that are never left"))
        if not count:
            raise NoValueError("there is no gain yet: no state has been come back to")
        if (astray := visits @ ~known / visits.sum()) > _MOST_ASTRAY:
            raise NoValueError(_UNMIXED.format(f"{astray:.0%} of the rows are in states that never lead to the others"))
        anchor = np.eye(1, size, int((visits * (classes >= 0)).argmax())).ravel()
        return known, classes >= 0, anchor / (anchor @ self._constant)

    def _centred(self, weights: Floats) -> Floats:
        """For (K, ...) weights."""
        return np.asarray(weights - np.multiply.outer(self._constant, np.tensordot(self._mean, weights, 1)))

    def _shifts(self, jackknife: Jackknife, weights: Floats) -> Floats:
        """The mean that is taken away has an error too."""
        times = self._c @ self._constant
        moves = self._c @ weights / np.maximum(times.sum() - times, 1e-300)[:, None]
        return np.asarray(self._centred(jackknife.shifts) + np.multiply.outer(self._constant, moves))

    def _of_gain(self, jackknife: Jackknife) -> Jackknife:
        shifts, background = np.tensordot(self._anchor, jackknife.shifts, 1)[None], self._background
        if not jackknife.is_known:
            return Jackknife.unknown(shifts, np.zeros(1))
        mass = self._sums.mass @ self._recurrent if background.is_table else np.maximum(self._c @ self._constant, 0)
        rows = (mass.sum() / self._mass.sum() if background.is_table else 1) / jackknife.leverage[0]
        by_group = mass[:, None] * rows / mass.sum()
        return Jackknife.of(
            shifts, by_group, np.ones(1), jackknife.extremes, jackknife.leverage, False, background.latest_block
        )

    def _allowance(self, support: Support) -> Floats:
        """(2, R): how far the features with no data, and the ridge, may have moved v·w."""
        sides = support.room * (0 if support.unseen is None else abs(self._anchor @ support.unseen))
        return np.asarray(
            sides + (0 if support.pull is None else np.outer([-1, 1], self._anchor @ support.pull).clip(0))
        )

    def _for_lost_steps(self, rate: Total, rises: Floats, censored: float) -> Floats:
        """(2, R): how far the missing steps may have moved the gain, if that is noticeable.

        The step under way when observation stops is drawn in proportion to its duration. So leaving it out does harm
        as far as r − g d + h' − h goes together with d, and none on a regular clock.
        """
        probes = self._probes
        rewards, durations = np.hsplit(probes.rewards, [-1])
        shares = probes.weight * probes.ratio / (probes.weight @ probes.ratio)
        if not np.ptp(durations):
            return np.zeros(rate.allowance.shape)
        mean = shares @ durations
        excess = censored * shares * (durations[:, 0] - mean) / mean**2
        shift = _LOST_STEPS * excess @ (rewards - rate.value * durations + rises)
        margin = rate.margins(DEFAULT_LEVEL).min(axis=0)
        is_decisive = abs(shift) > np.where(np.isfinite(margin), margin, _MOST_UNSEEN * abs(rate.value))
        if excess @ durations[:, 0] > _MOST_UNSEEN and is_decisive.any():
            raise NoValueError(_CENSORED)
        return np.asarray(np.outer([-1, 1], shift).clip(0) * (abs(shift) > _NOTICEABLE * margin))

    def _support(self, support: Support) -> Support:
        moved = {
            name: self._centred(each) for name in ("unseen", "pull") if (each := getattr(support, name)) is not None
        }
        return replace(support, **moved)

    def _sweeps(self, weights: Floats, values: Floats, following: Floats) -> Floats:
        """(R,) about how many independent looks the rows have had at h: Σ (h' − h)² / 2 over the variance of h."""
        # The sample may lack a rare leap, and the sums have a term for each end of a run.
        sampled = self._rows * np.square(following - values).mean(axis=0) / 2
        summed = np.einsum("kr,kr->r", weights, self._matrix @ weights) / self._row_weight
        variance = values.var(axis=0)
        is_flat = variance <= 1e-12 * np.square(self._probes.rewards[:, :-1]).mean(axis=0)
        return np.where(is_flat, np.inf, np.maximum(sampled, summed) / np.where(is_flat, 1, variance))


def _tilt(values: Floats, sweeps: Floats) -> Floats:
    """(R,) the skew of the gain's error. A run that lacks a long excursion shows too small a spread as well."""
    deviations = values - values.mean(axis=0)
    scores = deviations / np.maximum(deviations.std(axis=0), 1e-300)
    return np.asarray(_TILT * (scores**3).mean(axis=0) / np.sqrt(sweeps))
