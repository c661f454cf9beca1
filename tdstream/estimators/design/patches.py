"""Finds where the values jump, as at a threshold or in a narrow band. Each patch is a feature that is 1 in a box.

A jump shows in the backed-up values r + γV(s'), and often far more clearly in the rewards or in the endings. Each is
regressed on a trial's features, and boxes are added to that regression one at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.jumps import Jump, Regression, edges_of
from tdstream.estimators.design.trial import Trial
from tdstream.features.base import for_actions
from tdstream.features.boxes import Box, inside, widened
from tdstream.numerics.patterns import FEWEST_ROWS, Lean, Leans

_ROWS, _MOST_NUMBERS, _ODD = 8192, 1_400_000, 8  # one row in `_ODD` is picked for its large error
_MOST_PATCHES, _MOST_SIGNALS, _TRIED = 8, 8, 2
_WORTH_A_LOOK = 4.0  # standard errors
_SURE, _SURE_A_SIDE = 22, 8  # squared standard errors: the more sides, the more boxes for chance to pick from
_NOTICEABLE = 0.1  # of the values' standard deviation
_SUSPECT_ROWS, _MOST_SLOPES = 50_001, 32
_MOST_ISLANDS, _WIDE, _SURE_OF_AN_ISLAND = 4, 0.3, 10  # inputs; standard deviations; squared standard errors
_AROUND, _NEARBY = 0.15, 0.4  # standard deviations: the rows that show where a box ends, and those that it sways
_ABRUPT = 0.5  # of a jump's height must lie between neighbouring rows
_SMALL = 0.15  # of the rows that are picked
_LUCK = 1.8  # times the standard error
_LIKELY_DOUBT, _LIKELY = 0.8, 0.25  # of the standard error, and of the allowance for rare errors
_RAMPS, _WIDEST_RAMP, _RAMP_HEIGHT, _FEW_VALUES = np.array([1, 3, -1]), 1.5, 0.1, 16  # in steps, outside and in
_ROUNDING = 1e-7


class Patch(NamedTuple):
    box: Box
    height: Floats  # (R,) of the jump in one step; that in the values is as large, or larger
    edges: list[Box]  # where a state may be on either side of it
    is_sure: bool = True  # or else it is no feature, and only widens the intervals in its edges


def patches_for(folds: Folds, trial: Trial, x: Floats, among: Array, thin: list[Box], is_first: bool) -> list[Patch]:
    """In the `among` of the inputs `x`. Where the rows are `thin`, it takes less to show one.

    Only a first look is at rewards and endings. If they show a jump, the trial's values are too far off to show more.
    """
    errors = folds.errors(trial.values[:, None], trial.lam)[:, 0, :_MOST_SIGNALS]
    leaning = next(suspects := _suspects(folds, x, among, errors))
    if not (is_first or leaning):
        return []
    islands, paying, ending = [_islands(x[: folds.rows], among) + thin, *suspects] if is_first else [[], [], []]
    count = min(_ROWS, _MOST_NUMBERS // (trial.basis.count * folds.actions))
    rows, weight = _picked(errors, x, [*islands, *leaning, *paying, *ending], count)
    weight *= folds.weight[rows] * folds.ratio[rows]
    if np.count_nonzero(weight) <= 2 * FEWEST_ROWS:
        return []
    ridges, plain = trial.ridges.copy(), slice(trial.basis.kernel_start)
    ridges[plain] = ridges[plain].clip(max=folds.weight.mean())  # a slope that the values could not show is no jump
    penalty = for_actions(trial.basis.roughness() * ridges[:, None], folds.actions)
    values = trial.values[:, :_MOST_SIGNALS]
    finder = _Finder(
        Regression(x[rows], folds.features(trial.basis, x, rows), weight, penalty),
        Leans(x[rows], among, weight),
        _NOTICEABLE * values.std(axis=0) / np.sqrt(folds.horizon),
        _likeness(folds, errors),
        np.cumsum(np.roll(~folds.goes_on, 1))[rows],
        islands,
        thin,
        leaning,
    )
    rewards = folds.plain_rewards[rows, :_MOST_SIGNALS]
    worth = abs(rewards.mean(axis=0)) * folds.horizon + values.std(axis=0)  # about what an ending loses
    found = list(finder.within(rewards, True, paying)) if is_first else []
    found += finder.within(np.outer(folds.discount[rows], worth), True, ending) if islands or ending else []
    if (islands or leaning) and not any(patch.is_sure for patch in found):
        found += finder.within(values[rows] + errors[rows], False, [])
    return found


class _Finder(NamedTuple):
    """Adds boxes to a regression on some rows."""

    fit: Regression
    leans: Leans
    least: Floats  # (R,) height that is worth a patch
    likeness: float
    runs: Array  # of each row
    islands: list[Box]  # those that the rows' places point to, and not their errors
    thin: list[Box]  # some of those, whose sides are only roughly placed
    leaning: list[Box]  # where the TD errors lean

    def within(self, targets: Floats, are_plain: bool, exact: list[Box]) -> Iterator[Patch]:
        """`are_plain` unless the targets hold values. The `exact` boxes are tried as they are."""
        fit = self.fit
        fit.aim_at(targets)
        for _ in range(_MOST_PATCHES * bool((np.ptp(targets, axis=0) > self.least).any())):
            seen = map(fit.jump, _worth_a_look(self.leans.strongest(fit.left, fit.noise)))
            near = (
                jump for jump in map(fit.jump, self.leaning) if (abs(jump.height) > _WORTH_A_LOOK * jump.doubt).any()
            )
            likeliest, tried = sorted([*seen, *near], key=lambda jump: -jump.gain.max())[:_TRIED], []
            for jump in chain(map(self._as_found, self.islands + exact), map(fit.sharpened, likeliest)):
                if self._is_real(jump, jump.doubt if are_plain else _wary(jump)):
                    break
                tried.append(jump)
            else:
                likely = (jump for jump in tried if self._is_real(jump, jump.doubt * _LIKELY_DOUBT, _LIKELY))
                yield from map(self._as_suspected, islice(likely, 1))
                return
            fit.add(jump)
            yield Patch(jump.box, abs(jump.height), [] if jump.box in self.islands else list(edges_of(jump, fit.x)))

    def _as_suspected(self, jump: Jump) -> Patch:
        """A large box has enough rows for the smooth fit to follow, apart from its edges."""
        is_small = jump.flag.mean() < _SMALL
        edges = [widened(jump.box, _NEARBY)] if is_small else list(edges_of(jump, self.fit.x))
        return Patch(jump.box, abs(jump.height), edges, False)

    def _is_real(self, jump: Jump, doubt: Floats, unseen: float = 1.0) -> bool:
        rows_a_run = jump.flag.sum() / max(1, len(np.unique(self.runs[jump.flag > 0])))
        chance = _SURE_OF_AN_ISLAND if jump.box in self.islands else _SURE + _SURE_A_SIDE * len(jump.box)
        squared = chance * (1 + self.likeness * max(0, rows_a_run - 1))
        surely = abs(jump.height) - unseen * jump.unseen - np.sqrt(squared) * doubt
        is_sure = ((abs(jump.height) > self.least) & (surely > 0)).any()
        return bool(is_sure and (jump.box in self.islands or self.fit.steps(jump).mean() > _ABRUPT))

    def _as_found(self, box: Box) -> Jump:
        jump = self.fit.jump(box)
        if not self._is_real(jump, jump.doubt):
            return jump
        if box in self.thin:
            return sharper if self._is_real(sharper := self.fit.sharpened(jump), sharper.doubt) else jump
        return self.fit.sharpened(jump) if box not in self.islands and self.fit.steps(jump).min() < _ABRUPT else jump


def _wary(jump: Jump) -> Floats:
    """A run of luck can raise V so that backed-up values are both high and alike, but not to many times their noise."""
    return np.minimum(jump.doubt_if_chance, np.maximum(_LUCK * jump.doubt, jump.doubt_if_chance / _LUCK))


def ramps_to(patch: Patch, folds: Folds, x: Floats) -> Iterator[Patch]:
    """Where steps cross a side, the values also change on the way to it, over a distance of a few steps."""
    stride = 1 + folds.rows // _ROWS
    rows = np.flatnonzero(folds.discount[::stride]) * stride
    for place, (each, at, above) in enumerate(patch.box):
        here, ahead = x[rows, each], x[folds.following[rows], each]
        if np.count_nonzero((here > at) != (ahead > at)) >= FEWEST_ROWS and len(np.unique(here)) > _FEW_VALUES:
            for width in (np.abs(ahead - here).mean() * _RAMPS).clip(-_WIDEST_RAMP, _WIDEST_RAMP).tolist():
                side = each, at - min(width, 0) * (1 if above else -1), above, abs(width)
                box: Any = (*patch.box[:place], side, *patch.box[place + 1 :])
                yield Patch(box, patch.height * _RAMP_HEIGHT, [])


def _suspects(folds: Folds, x: Floats, among: Array, errors: Floats) -> Iterator[list[Box]]:
    """Among more rows than the regression has: where the errors lean, and where rewards and endings leave a plane.

    A plane leaves all of a jump's height, of which a smooth fit would take most away.
    """
    rows = slice(0, folds.rows, 1 + folds.rows // _SUSPECT_ROWS)
    leans, plane = Leans(x[rows], among, folds.weight[rows]), x[rows].take(among[:_MOST_SLOPES], axis=1)
    plane, plain = (
        plane - plane.mean(axis=0),
        np.column_stack([folds.plain_rewards[rows, :_MOST_SIGNALS], folds.discount[rows]]),
    )
    plain -= plain.mean(axis=0)
    plain -= plane @ np.linalg.solve(plane.T @ plane + np.eye(plane.shape[1]) * 1e-6, plane.T @ plain)
    for left in errors[rows], *np.hsplit(plain, [-1]):
        yield _worth_a_look(leans.strongest(left, left.std(axis=0))) if left.std() > _ROUNDING else []


def _worth_a_look(leans: list[Lean]) -> list[Box]:
    clearest = sorted(leans, key=lambda lean: -lean.clarity)
    return [lean.box for lean in clearest if lean.box and lean.clarity > _WORTH_A_LOOK and lean.surely(2).any()]


def _islands(x: Floats, among: Array) -> list[Box]:
    """Rows that a wide gap in one of the strongest inputs parts from the rest. Nothing says that they are alike."""
    found: list[Box] = []
    for each in among[:_MOST_ISLANDS].tolist():
        values = np.unique(x[:: 1 + len(x) // _SUSPECT_ROWS, each])
        if len(steps := np.diff(values)[FEWEST_ROWS:-FEWEST_ROWS]) and steps.max() > max(_WIDE, 8 * np.median(steps)):
            at = float(values[FEWEST_ROWS + steps.argmax() :][:2].mean())
            found.append(((each, at, at > 0),))
    return found


def _picked(errors: Floats, x: Floats, suspects: list[Box], count: int) -> tuple[Array, Floats]:
    """About `count` rows, and how many each stands for. Large errors and small `suspects` get more than their share."""
    sizes, chances = np.square(errors).sum(axis=1), np.full(len(errors), min(1.0, count / len(errors)))
    is_odd = sizes > np.quantile(sizes, max(0, 1 - count / _ODD / len(sizes)))
    for is_special in is_odd, *(inside(x[: len(errors)], widened(box, _AROUND)) for box in suspects):
        chances[is_special] = chances[is_special].clip(min(1, count / _ODD / max(1, is_special.sum())))
    rows = np.flatnonzero(np.random.default_rng(0).random(len(chances)) < chances)
    return rows, 1 / chances[rows]


def _likeness(folds: Folds, errors: Floats) -> float:
    """How far successive errors agree in sign, as where a trajectory has something that its states do not show."""
    signs = np.sign(errors - np.median(errors, axis=0))
    signs -= signs.mean(axis=0)
    rows = np.flatnonzero(folds.goes_on)
    agreement = (signs[rows] * signs[rows + 1]).sum(axis=0) / (np.square(signs[rows]).sum(axis=0) + 1e-300)
    return max(0.0, float(agreement.max()))
