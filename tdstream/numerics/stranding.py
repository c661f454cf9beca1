"""How much of each value rests on steps to states that automatic features have had no rows from.

Such a state has the value of the nearest or of a typical one. The share u of a value that comes from there is itself a
value, u = γ (lack' + (1 − lack') u'), and is found by LSTD on a sample of the steps.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tdstream.features import Features
from tdstream.features.base import Prior
from tdstream.numerics.returns import Probes

_SOLVED_ROWS, _MOST_RIDGE = 4096, 100.0
_SURE = 2.0  # standard errors, by which more steps must lead to such states than start from them
_NEAR = 0.4  # how much of a value is unknown just past the end of a counter
_DRAGGED = 1.5  # an unusual end has also drawn the typical value towards itself


def allowing_for_stranded(fields: dict[str, Any], features: Features, prior: Prior, probes: Probes) -> dict[str, Any]:
    """The fields of an estimate, with that share in its support."""
    probes = Probes(*(column[probes.weight > 0] for column in probes))
    lacks = prior.lacks(probes.next_states) & (probes.discount > 0)[:, None]
    if not lacks.any():
        return fields
    starts = prior.lacks(probes.states)
    # If rows have since got that far, or on the way there, it is no ending.
    if 2 * starts[lacks[:, 0]].any(axis=1).sum() > lacks[:, 0].sum():
        lacks, starts = (np.outer(each.any(axis=1), [False, True]) for each in (lacks, starts))
    arrivals, departures = lacks.sum(axis=0), starts.sum(axis=0)
    surplus = (arrivals - departures) * (arrivals - departures > _SURE * np.sqrt(arrivals + departures))
    if not surplus.any():
        return fields

    is_stranded, step = (lacks & (surplus > 0)).any(axis=1), 1 + len(lacks) // _SOLVED_ROWS
    is_picked = np.arange(len(lacks)) % step == 0
    rows = np.flatnonzero(is_picked | is_stranded)
    weight = (probes.weight * probes.ratio * np.where(is_stranded, 1, step))[rows, None]
    if not weight.any():
        return fields
    lack, discount = lacks[rows] * surplus / arrivals.clip(1), probes.discount[rows, None]
    phi, ahead = (features.compute(states[rows]).values for states in (probes.states, probes.next_states))
    matrix = (phi * weight).T @ (phi - discount * (1 - lack.max(axis=1, keepdims=True)) * ahead)
    loosening = np.sqrt(_MOST_RIDGE / np.diag(prior.penalty).clip(_MOST_RIDGE))  # what no value needs, a share may
    matrix += prior.penalty * np.outer(loosening, loosening) + 1e-9 * weight.sum() * np.eye(len(matrix))
    blocks = len(fields["weights"]) // len(matrix)
    shares = np.tile(np.linalg.solve(matrix, (phi * weight).T @ (discount * lack)).T, blocks)

    # A far state may be an ending that nobody marked, and a counter may have stopped at an odd place or in a trend.
    support, weights = fields["support"], np.mean(np.split(fields["weights"], blocks), axis=0)
    assumed = lack.T @ ahead @ weights / lack.sum(axis=0).clip(1e-300)[:, None]
    gaps = np.outer([0, 1], np.average(phi, axis=0, weights=weight[:, 0]) @ weights) - assumed
    gaps[1] *= _DRAGGED
    sides = np.array([gaps, np.outer([0, 1], prior.drift), 0 * gaps])
    doubts = {"falls": shares.T @ sides.min(axis=0), "rises": shares.T @ sides.max(axis=0)}
    doubts["unseen"] = shares.T @ [1, _NEAR] + (0 if support.unseen is None else support.unseen)
    return fields | {"support": replace(support, **doubts)}
