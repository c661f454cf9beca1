"""Freezes the best candidate as `Automatic` features, with what a user would ask about it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.counters import drift_in
from tdstream.estimators.design.regions import untried_regions
from tdstream.estimators.design.search import Search
from tdstream.estimators.design.trial import Trial
from tdstream.estimators.design.unexplained import regressed
from tdstream.features.automatic import Automatic
from tdstream.features.boxes import Box
from tdstream.numerics.outgrowing import reward_errors, with_actions
from tdstream.numerics.patterns import Leans

_PROBES, _LEAN_ROWS, _REWARD_ROWS = 1024, 16_384, 4096
_PATCH_LEVEL, _PATCH_SLOPE = 4.0, 0.15  # how large those may be, beside its height; a slope is by standard deviation
_DOUBTED = 2.0  # standard errors
_EVEN = 0.15  # of the features' own error is taken to be everywhere alike, and the rest to lie where the noise does


def described(search: Search, best: Trial, columns: list[str]) -> dict[str, Any]:
    folds, basis = search.folds, best.basis
    ridges = best.ridges * max(np.sqrt(search.sampled), 0.25)  # more rows show detail that the sample could not
    features = [(), *((each,) for each in basis.linear), *[()] * len(basis.bends), *map(tuple, basis.pairs)]
    for place, feature in enumerate(features):
        if effects := search.effects.get(feature):
            ridges[place] = effects.ridge
    shares = _shares(search, best, len(columns))
    by_column: dict[str, float] = {}
    for place in np.argsort(-shares, kind="stable"):
        by_column[columns[place]] = round(float(shares[place]), 3)
    penalty = basis.roughness() * best.ridges[:, None]
    scale = np.sqrt(
        np.einsum("akr,kl,alr->r", best.weights, penalty, best.weights, optimize=True)
        / (best.freedom.sum() * folds.actions)
    )
    _loosen_patches(ridges, search, best, scale)
    found = {
        "kind": "automatic",
        "rows": folds.rows,
        "columns": by_column,
        "size": columns[search.inputs.owners[int(basis.size[0])]] if len(basis.size) else None,
        "curves": len(set(basis.bends[:, 0])),
        "pairs": len(basis.pairs),
        "patches": sum(max(map(len, box)) == 3 for box in search.inputs.patches),  # without the ramps
        "bumps": len(basis.centres),
        "freedom": round(float(best.freedom.sum()), 1),
    }
    misfit, errors = search.misfit(), folds.errors(best.values[:, None], 0)[:, 0]
    doubts: dict[str, Any] = {
        "shares": np.where(_never_varies(folds.states[: folds.rows]), 1 / len(columns), shares).tolist(),
        "scale": (scale * folds.scale).tolist(),
        "deviation": (best.values.std(axis=0) * folds.scale).tolist(),
        "drift": drift_in(folds, search.inputs.number_places).tolist(),
        "explained": (_explained(errors, folds.rewards) * folds.scale).tolist(),
        "misfit": float(np.sqrt(search.hidden + _EVEN * misfit) / max(np.sqrt(np.square(scale).sum()), 1e-300)),
        "inflation": min(float((1 - _EVEN) * misfit / max(best.variance, 1e-300)), 1e6) / folds.rows,
    }
    doubts |= _usual_errors(search, best, errors * folds.scale, search.inputs.by_share(np.array(doubts["shares"])))
    doubts |= {"holes": search.voids.holes, "voids": search.voids.empty, "edges": _edges(search, best)}
    regions = [] if folds.taken is None else untried_regions(search.inputs(folds.states[: folds.rows]), folds.taken)
    return Automatic(
        columns, search.inputs.arguments, basis.arguments, regions, ridges.tolist(), found, doubts
    ).describe()


def _loosen_patches(ridges: Floats, search: Search, best: Trial, scale: Floats) -> None:
    """A patch is known to be real, so its few rows are not pulled to the level or the slopes of the others."""
    basis, first = best.basis, len(search.inputs) - len(search.inputs.patches)
    for place in np.flatnonzero(basis.linear >= first):
        shown, units = search.patches[basis.linear[place] - first].height, scale.clip(1e-300)
        height = max(np.abs(best.weights[:, 1 + place] / units).max(), (shown / units[: len(shown)]).max(), 1e-9)
        slopes = basis.kernel_start - len(basis.pairs) + np.flatnonzero(basis.pairs[:, 0] == basis.linear[place])
        ridges[1 + place] = min(ridges[1 + place], 1 / (_PATCH_LEVEL * height) ** 2)
        ridges[slopes] = ridges[slopes].clip(max=1 / (_PATCH_SLOPE * height) ** 2)


def _edges(search: Search, best: Trial) -> list[tuple[Box, float]]:
    """Each with the height of its patch, in standard deviations of the values."""
    first, deviation = len(search.inputs) - len(search.patches), best.values.std(axis=0).clip(1e-300)
    found = []
    for place in np.flatnonzero(best.basis.linear >= first):
        patch = search.patches[best.basis.linear[place] - first]
        height = max(
            abs(best.weights[:, 1 + place] / deviation).max(), (patch.height / deviation[: len(patch.height)]).max()
        )
        found += [(edge, float(height)) for edge in patch.edges if edge[-1][0] < search.inputs.numeric]
    for patch in search.suspected:
        found += [(edge, float((patch.height / deviation[: len(patch.height)]).max())) for edge in patch.edges]
    return found


def _usual_errors(search: Search, best: Trial, errors: Floats, among: Array) -> dict[str, Any]:
    """What later rows are held against: the `noise`, `lean` and `rewards` of a `Prior`."""
    folds, found = search.folds, {}
    rows = np.arange(0, folds.rows, 1 + folds.rows // _LEAN_ROWS)
    if folds.taken is None:
        noise, errors = np.sqrt(np.square(errors).mean(axis=0)), errors[rows]
        x = search.inputs(folds.states[rows])
    else:
        fitted, rows = (half[:: 1 + len(half) // _REWARD_ROWS] for half in np.array_split(rows, 2))
        rows = rows if len(rows) else fitted
        phi, x = best.basis(search.inputs(folds.states[fitted])), search.inputs(folds.states[rows])
        blocks = (folds.shares[fitted, :, None] * phi[:, None]).reshape(len(phi), -1)
        weights = regressed(folds, best, blocks, folds.paid[fitted]).reshape(best.weights.shape)
        errors = reward_errors(best.basis(x), weights, folds.taken[rows], folds.paid[rows])
        (x, among), found["rewards"] = with_actions(x, among, folds.taken[rows]), weights.tolist()
        noise = np.sqrt(np.square(errors).mean(axis=0))
    strengths = [
        each.surely(_DOUBTED) * np.sqrt(each.share)
        for each in Leans(x, among, folds.weight[rows]).strongest(errors, noise)
    ]
    return found | {"noise": noise.tolist(), "lean": np.max([0 * noise, *strengths], axis=0).tolist()}


def _explained(errors: Floats, rewards: Floats) -> Floats:
    """(2, R): by how much the extreme rewards lie further out than the extreme TD errors."""
    rewards = rewards - rewards.mean(axis=0)
    return np.maximum([errors.min(axis=0) - rewards.min(axis=0), rewards.max(axis=0) - errors.max(axis=0)], 0)


def _never_varies(states: Floats) -> Array:
    """The data says nothing of such a place, so it may matter as much as any."""
    return np.asarray(~(np.fmin.reduce(states) < np.fmax.reduce(states)))


def _shares(search: Search, best: Trial, width: int) -> Floats:
    """How much the values change when one place of the state is shuffled, as a share of that for all places."""
    random, folds, inputs = np.random.default_rng(0), search.folds, search.inputs
    states = folds.states[random.choice(folds.rows, min(_PROBES, folds.rows), replace=False)]
    weights, changes, used = np.hstack(list(best.weights)), np.zeros(width), best.basis.used
    values = best.basis(inputs(states)) @ weights
    for place in {*inputs.owners[used], *inputs.crossed}:
        shuffled = states.copy()
        shuffled[:, place] = np.roll(states[:, place], 1)
        changes[place] = np.square(best.basis(inputs(shuffled)) @ weights - values).sum()
    return np.asarray(changes / changes.sum() if changes.any() else np.full(width, 1 / width))
