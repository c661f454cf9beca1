"""Freezes the best candidate as `Automatic` features, with what a user would ask about it."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.design.holes import holes_in
from tdstream.estimators.design.regions import untried_regions
from tdstream.estimators.design.search import Search
from tdstream.estimators.design.trial import Trial
from tdstream.features.automatic import Automatic
from tdstream.numerics.patterns import strongest_lean

_PROBES, _LEAN_ROWS = 1024, 16_384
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
    found = {
        "kind": "automatic",
        "rows": folds.rows,
        "columns": by_column,
        "curves": len(set(basis.bends[:, 0])),
        "pairs": len(basis.pairs),
        "bumps": len(basis.centres),
        "freedom": round(float(best.freedom.sum()), 1),
    }
    misfit, errors = search.misfit(), folds.errors(best.values[:, None], 0)[:, 0]
    doubts: dict[str, Any] = {
        "shares": np.where(_never_varies(folds.states), 1 / len(columns), shares).tolist(),
        "scale": (scale * folds.scale).tolist(),
        "deviation": (best.values.std(axis=0) * folds.scale).tolist(),
        "explained": (_explained(errors, folds.rewards) * folds.scale).tolist(),
        "noise": (np.sqrt(np.square(errors).mean(axis=0)) * folds.scale).tolist(),
        "misfit": float(np.sqrt(search.hidden + _EVEN * misfit) / max(np.sqrt(np.square(scale).sum()), 1e-300)),
        "inflation": min(float((1 - _EVEN) * misfit / max(best.variance, 1e-300)), 1e6) / folds.rows,
    }
    some = slice(0, folds.rows, 1 + folds.rows // _LEAN_ROWS)
    x = search.inputs.by_share(folds.states[some], np.array(doubts["shares"]))
    lean, _ = strongest_lean(x, errors[some] * folds.scale, folds.weight[some], np.array(doubts["noise"]), 0)
    doubts["lean"] = lean.tolist()
    doubts["holes"] = holes_in(folds, search.inputs, shares)
    taken = folds.shares[: folds.rows].argmax(axis=1)
    regions = untried_regions(search.inputs(folds.states[: folds.rows]), taken) if folds.actions > 1 else []
    return Automatic(
        columns, search.inputs.arguments, basis.arguments, regions, ridges.tolist(), found, doubts
    ).describe()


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
    values, crossed = best.basis(inputs(states)) @ weights, [p for effect in inputs.effects for p in effect["places"]]
    for place in {*inputs.owners[used], *crossed}:
        shuffled = states.copy()
        shuffled[:, place] = np.roll(states[:, place], 1)
        changes[place] = np.square(best.basis(inputs(shuffled)) @ weights - values).sum()
    return np.asarray(changes / changes.sum() if changes.any() else np.full(width, 1 / width))
