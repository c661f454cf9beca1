"""Notices when rows no longer behave as those that automatic features were designed on.

The design's ridges silence whatever did not matter then. If it matters now, the TD errors are larger than they were,
or lean one way in some kind of state. For action values the same is asked of a fit of the rewards.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features import Features
from tdstream.features.base import Prior
from tdstream.numerics.observed import Background
from tdstream.numerics.patterns import FEWEST_ROWS, Lean, Leans
from tdstream.numerics.returns import Probes

_CHECKED_ROWS = 4096
_SURE, _SURE_OF_STRANGERS, _SURE_AMONG_MANY = 3.0, 4.0, 5.0  # standard errors
_TOLERATED, _SLIGHT = 0.25, 0.03  # of the design's squared errors; of the values' standard deviation
_SLIGHT_LEAN = 0.1  # of that slight square: a lean may lie all in a few states


def checked_against_design(
    fields: dict[str, Any],
    features: Features,
    prior: Prior,
    probes: Probes | None,
    background: Background,
    is_relative: bool,
) -> dict[str, Any]:
    """The fields of an estimate, with `outgrown` among its diagnostics and wider intervals if that is so."""
    slack = np.zeros(len(prior.noise))
    if probes is not None and _is_comparable(probes, prior) and np.count_nonzero(probes.weight > 0) > 1:
        probes, counts = _checked(probes)
        x, among = prior.inputs(probes.states), prior.among
        if prior.rewards is None:
            errors = _errors(features, fields["weights"], probes)
        else:  # the action is kept as a last reward
            probes, taken = probes._replace(rewards=probes.rewards[:, :-1]), probes.rewards[:, -1].astype(int)
            errors = reward_errors(features.compute(probes.states).values, prior.rewards, taken, probes.rewards)
            x, among = with_actions(x, among, taken)
        if is_relative:
            # Relative values were designed with a discount, under which the errors were smaller.
            oldest = np.sqrt(np.square(errors[len(errors) // 2 :]).mean(axis=0))
            growth = np.maximum(1, oldest / prior.noise.clip(1e-300))
            prior = prior._replace(noise=np.maximum(prior.noise, oldest), lean=prior.lean * growth)
        slight = (_SLIGHT * prior.deviation) ** 2 + (1e-6 * abs(probes.rewards).max(axis=0)) ** 2
        new = slice(_CHECKED_ROWS // 4)  # beside all the older rows, a small new kind would not stand out
        suspects = [lean.box for lean in Leans(x[new], among, probes.weight[new]).strongest(errors[new], prior.noise)]
        leans = Leans(x, among, counts * probes.weight).strongest(errors, prior.noise, suspects)
        excess, lean = _excess(errors, counts, prior, slight), _lean(leans, prior, slight)
        lean = np.maximum(lean, _lean_of_strangers(errors[prior.have_new_labels(probes.states)], prior.noise, slight))
        slack = 2 * np.maximum(excess * np.sqrt(background.horizon), lean * background.horizon)
    # A design that saw every value alike has found out nothing.
    slack[(prior.deviation == 0) & ~np.isclose(background.bounds[0], background.bounds[1], rtol=1e-9, atol=0)] = np.inf
    if not slack.any():
        return fields
    support = fields["support"]
    diagnostics = fields["diagnostics"] | {"outgrown": True}
    return fields | {
        "support": replace(support, slack=slack + (0 if support.slack is None else support.slack)),
        "diagnostics": diagnostics,
    }


def _is_comparable(probes: Probes, prior: Prior) -> bool:
    """Features that were chosen for state values may be put to use for action values, and the other way round."""
    if prior.rewards is None:
        return bool(probes.rewards.shape[1] == len(prior.noise))
    return probes.rewards.shape[1] == len(prior.noise) + 1 and bool(probes.rewards[:, -1].max() < len(prior.rewards))


def _checked(probes: Probes) -> tuple[Probes, Floats]:
    """The newest, among which a new kind of row shows first, and some of the others; and how many each stands for."""
    used = np.flatnonzero(probes.weight > 0)
    newest, older = np.split(used[np.argsort(-probes.taken[used], kind="stable")], [_CHECKED_ROWS // 2])
    step = 1 + (len(older) - 1) // (_CHECKED_ROWS // 2) if len(older) else 1
    rows = np.r_[newest, older[::step]]
    return Probes(*(column[rows] for column in probes)), np.where(np.arange(len(rows)) < len(newest), 1.0, step)


def _errors(features: Features, weights: Floats, probes: Probes) -> Floats:
    errors, live = probes.rewards - features.compute(probes.states).times(weights), probes.discount > 0
    errors[live] += probes.discount[live, None] * features.compute(probes.next_states[live]).times(weights)
    return np.asarray(errors * probes.ratio[:, None])


def reward_errors(phi: Floats, weights: Floats, taken: Array, rewards: Floats) -> Floats:
    """`weights` is (A, K, R). Features past those K only mark regions."""
    return np.asarray(rewards - (phi[:, : weights.shape[1]] @ weights)[taken, np.arange(len(phi))])


def with_actions(x: Floats, among: Array, taken: Array) -> tuple[Floats, Array]:
    """With the action as one more input, and the likeliest."""
    return np.column_stack([x, taken]), np.append(x.shape[1], among)


def _excess(errors: Floats, counts: Floats, prior: Prior, slight: Floats) -> Floats:
    """(R,) the root of what the mean squared TD error has gained, or 0 if that is slight or may be chance."""
    squares, shares = np.square(errors), counts / counts.sum()
    gained, doubt = shares @ squares - prior.noise**2, np.sqrt(shares**2 @ np.square(squares - shares @ squares))
    return np.sqrt(np.where(gained - _SURE * doubt > _TOLERATED * prior.noise**2 + slight, gained, 0))


def _lean(leans: list[Lean], prior: Prior, slight: Floats) -> Floats:
    """(R,) the mean TD error of some kind of state, or 0 unless the errors surely lean more than the design's did."""
    usual = (1 + _TOLERATED) * prior.lean**2 + slight * _SLIGHT_LEAN
    means = (abs(lean.mean) * (lean.share * lean.surely(_SURE_AMONG_MANY) ** 2 > usual) for lean in leans)
    return np.asarray(np.max([np.zeros(len(usual)), *means], axis=0))


def _lean_of_strangers(errors: Floats, noise: Floats, slight: Floats) -> Floats:
    """(R,) the same for rows with a label that the design does not know. They need no search, so less will show it."""
    if len(errors) < FEWEST_ROWS:
        return np.zeros(len(noise))
    mean, doubt = abs(errors.mean(axis=0)), np.maximum(errors.std(axis=0), noise) / np.sqrt(len(errors))
    return np.where(mean - _SURE_OF_STRANGERS * doubt > np.sqrt(slight), mean, 0)
