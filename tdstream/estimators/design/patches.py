"""Finds where the values jump, as at a threshold or in a narrow band. Each patch is a feature that is 1 in a box.

A jump shows in the backed-up values r + γV(s'), and often far more clearly in the rewards or in the endings. Each is
regressed on a trial's features, and boxes are added to that regression one at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.jumps import Jump, Regression, edges_of
from tdstream.estimators.design.trial import Trial
from tdstream.features.base import for_actions
from tdstream.features.boxes import Box, inside
from tdstream.numerics.patterns import FEWEST_ROWS, Lean, Leans

_ROWS, _MOST_NUMBERS, _ODD = 8192, 1_400_000, 8  # one row in `_ODD` is picked for its large error
_MOST_PATCHES, _MOST_SIGNALS, _TRIED = 8, 8, 2
_WORTH_A_LOOK = 4.0  # standard errors
_SURE, _SURE_A_SIDE = 22, 8  # squared standard errors: the more sides, the more boxes for chance to pick from
_NOTICEABLE = 0.1  # of the values' standard deviation
_SUSPECT_ROWS, _MOST_SLOPES = 50_001, 32
_MOST_ISLANDS, _WIDE, _SURE_OF_AN_ISLAND = 4, 0.3, 10  # inputs; standard deviations; squared standard errors
_AROUND = 0.15  # standard deviations: the rows that show where a box ends
_ABRUPT = 0.5  # of a jump's height must lie between neighbouring rows
_ROUNDING = 1e-7


class Patch(NamedTuple):
    box: Box
    height: Floats  # (R,) of the jump in one step; that in the values is as large, or larger
    edges: list[Box]


def patches_for(folds: Folds, trial: Trial, x: Floats, among: Array, thin: list[Box], is_first: bool) -> list[Patch]:
    """In the `among` of the inputs `x`. Where the rows are `thin`, it takes less to show one.

    Only a first look is at rewards and endings. If they show a jump, the trial's values are too far off to show more.
    """
    errors = folds.errors(trial.values[:, None], trial.lam)[:, 0, :_MOST_SIGNALS]
    leaning = next(suspects := _suspects(folds, x, among, errors))
    if not (is_first or leaning):
        return []
    islands, paying, ending = [_islands(x[: folds.rows], among) + thin, *suspects] if is_first else [[], [], []]
    rows, weight = _picked(
        errors,
        x,
        [*islands, *leaning, *paying, *ending],
        min(_ROWS, _MOST_NUMBERS // (trial.basis.count * folds.actions)),
    )
    weight *= folds.weight[rows] * folds.ratio[rows]
    if np.count_nonzero(weight) <= 2 * FEWEST_ROWS:
        return []
    ridges, plain = trial.ridges.copy(), slice(trial.basis.kernel_start)
    ridges[plain] = ridges[plain].clip(max=folds.weight.mean())  # a slope that the values could not show is no jump
    penalty = for_actions(trial.basis.roughness() * ridges[:, None], folds.actions)
    fit = Regression(x[rows], folds.features(trial.basis, x, rows), weight, penalty)
    leans, values = Leans(x[rows], among, weight), trial.values[:, :_MOST_SIGNALS]
    least = _NOTICEABLE * values.std(axis=0) / np.sqrt(folds.horizon)
    likeness, runs = _likeness(folds, errors), np.cumsum(np.roll(~folds.goes_on, 1))[rows]

    def is_real(jump: Jump, doubt: Floats) -> bool:
        rows_a_run = jump.flag.sum() / max(1, len(np.unique(runs[jump.flag > 0])))
        chance = _SURE_OF_AN_ISLAND if jump.box in islands else _SURE + _SURE_A_SIDE * len(jump.box)
        squared = chance * (1 + likeness * max(0, rows_a_run - 1))
        surely = abs(jump.height) - jump.unseen - np.sqrt(squared) * doubt
        is_sure = ((abs(jump.height) > least) & (surely > 0)).any()
        return bool(is_sure and (jump.box in islands or fit.steps(jump).mean() > _ABRUPT))

    def as_found(box: Box) -> Jump:
        jump = fit.jump(box)
        is_doubtful = box not in islands and is_real(jump, jump.doubt) and fit.steps(jump).min() < _ABRUPT
        return fit.sharpened(jump) if is_doubtful else jump

    def boxes_in(targets: Floats, are_plain: bool, exact: list[Box]) -> Iterator[Patch]:
        fit.aim_at(targets)
        for _ in range(_MOST_PATCHES * bool((np.ptp(targets, axis=0) > least).any())):
            seen = _worth_a_look(leans.strongest(fit.left, fit.noise))
            near = [jump for jump in map(fit.jump, leaning) if (abs(jump.height) > _WORTH_A_LOOK * jump.doubt).any()]
            likeliest = sorted([*map(fit.jump, seen), *near], key=lambda jump: -jump.gain.max())[:_TRIED]
            jumps = chain(map(as_found, exact), map(fit.sharpened, likeliest))
            # Where a run of luck has raised V, the backed-up values are both high and alike.
            real = (jump for jump in jumps if is_real(jump, jump.doubt if are_plain else jump.doubt_if_chance))
            if not (jump := next(real, None)):
                return
            fit.add(jump)
            yield Patch(jump.box, abs(jump.height), [] if jump.box in islands else list(edges_of(jump, x[rows])))

    rewards, backed_up = folds.plain_rewards[rows, :_MOST_SIGNALS], values[rows] + errors[rows]
    worth = abs(rewards.mean(axis=0)) * folds.horizon + values.std(axis=0)  # about what an ending loses
    found = list(boxes_in(rewards, True, islands + paying)) if is_first else []
    found += boxes_in(np.outer(folds.discount[rows], worth), True, islands + ending) if islands or ending else []
    return found or list(boxes_in(backed_up, False, islands) if islands or leaning else [])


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
    around = [[(each, at - _AROUND if above else at + _AROUND, above) for each, at, above in box] for box in suspects]
    for is_special in is_odd, *(inside(x[: len(errors)], box) for box in around):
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
