"""Setting a model's sums so far apart as a sealed part, and adding parts back. Nothing is ever subtracted from a sum.

The model keeps its traces, its whole-number counts and its sample of returns, so it learns on as if nothing had
happened. It and its parts together are the model that it would have been.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from tdstream.estimators.model import Model
from tdstream.numerics.steps import TOTALS
from tdstream.numerics.sums import Sums

_COUNTS = [name for name in TOTALS.names or () if TOTALS[name].kind == "i" and name != "origin"]  # rows come first
_SUMS = [name for name in TOTALS.names or () if TOTALS[name].kind == "f"]


def can_seal(model: Model) -> bool:
    """With a half-life, a period's weight depends on how many rows came after it, and those on the rows before."""
    return model.keeps is Sums and not model.options.half_life


def bytes_of(model: Model) -> int:
    """About what its sums would take to store."""
    return int(8 * np.count_nonzero(model._state.table) + 16 * len(model._state.sparse))


def counts_of(model: Model) -> list[int]:
    return [int(model._totals[name][0]) for name in _COUNTS]


def has_traces(model: Model) -> bool:
    return bool(len(model._lanes) and (model.options.lam or model.lane_numbers))


def empty_part(model: Model) -> Model:
    part = copy.copy(model)
    part._reset(model.schema, model._layout)
    part._sample = None
    return part


def exchange(model: Model, part: Model) -> None:
    """With an empty part, this seals the model's sums. The next checkpoint of either must be a full one."""
    model._state, part._state = part._state, model._state
    model._observed, part._observed = part._observed, model._observed
    model._starts, part._starts = part._starts, model._starts
    for name in _SUMS:
        model._totals[name], part._totals[name] = part._totals[name].copy(), model._totals[name].copy()


def add_part(total: Model, part: Model | None) -> Model:
    """In place."""
    if part:
        total._state.add(part._state, 1.0)
        total._observed.merge(part._observed)
        total._starts.merge(part._starts, 1.0)
        for name in _SUMS:
            total._totals[name] += part._totals[name]
    return total


def uncount(model: Model, counts: Sequence[int], sampled: int) -> None:
    """Takes dropped rows out of the counts. The sample loses its rows through number `sampled`, whose returns may
    hold their rewards."""
    for name, count in zip(_COUNTS, counts, strict=True):
        model._totals[name] -= (count + 2**63) % 2**64 - 2**63  # checksums wrap around
    model._lanes.records["used"] -= counts[0]
    if model._sample:
        arrays = model._sample.arrays()
        taken = arrays["returns.taken"]
        is_spoiled = taken <= sampled
        for array in arrays.values():
            array[is_spoiled] = 0
        taken[~is_spoiled] -= counts[0]
