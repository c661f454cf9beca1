"""The table of states: every discrete one, a table's cells that have data, or else the sampled ones."""

import numpy as np

from tdstream.data.numbers import Floats, as_table
from tdstream.estimators.estimate import Estimate
from tdstream.features.named import Table
from tdstream.web.views.answers import Fields, answers
from tdstream.web.views.space import Space

MOST_ROWS, _MOST_SAMPLED_ROWS = 10_000, 1000
_MOST_NUMBERS = 200_000


def listing(space: Space, estimate: Estimate, signal: int) -> Fields:
    """The most visited of `count` states. If the model does not count visits, they are those in `sampled` rows."""
    schema, table = space.schema, estimate.features
    sample = _rounded(space, space.sample_for(estimate, len(space.sample)))
    most = min(MOST_ROWS, max(20, _MOST_NUMBERS // (schema.width + 3 * (schema.actions or 0))))
    bins = {}
    if isinstance(table, Table):
        kind, places = "cells", table.places
        _, states = table.cell_states(np.flatnonzero(estimate.visited.reshape(-1, table.count).any(axis=0)))
        bins = {axis["place"]: axis for axis in table.axes if "bins" in axis}
    elif schema.states and (schema.states <= most or table.states == table.count):
        kind, places, states = "states", [0], as_table(schema.all_states)
        if schema.states > most:
            kind, states = "visited", states[estimate.visited.reshape(-1, table.count).any(axis=0)]
    else:
        kind, places, most = "sampled", list(range(schema.width)), min(most, _MOST_SAMPLED_ROWS)
        states = sample[np.sort(np.unique(_keys(sample), return_index=True)[1])]
    visits = estimate.visits(states)
    if is_sampled := np.isnan(visits).all():
        visits = _occurrences(estimate, states, sample)
    shown = np.sort(np.argsort(-visits, kind="stable")[:most])
    columns = [
        {"place": place, "cells": space.cells(place, states[shown, place]), "bins": bins.get(place)} for place in places
    ]
    return answers(estimate, states[shown], signal) | {
        "kind": kind,
        "count": len(states),
        "columns": columns,
        "visits": visits[shown],
        "sampled": len(sample) if is_sampled else None,
    }


def _rounded(space: Space, states: Floats) -> Floats:
    return np.column_stack([axis.rounded(values) for axis, values in zip(space.axes, states.T, strict=True)])


def _keys(states: Floats) -> np.ndarray:
    """One for each row, which is equal for equal rows even if they have gaps."""
    return np.ascontiguousarray(np.nan_to_num(states + 0.0, nan=np.inf)).view(f"V{8 * states.shape[1]}").ravel()


def _occurrences(estimate: Estimate, states: Floats, sample: Floats) -> Floats:
    both = np.vstack([states, sample])
    table = estimate.features
    _, which = np.unique(table.rows(both).indices[:, 0] if isinstance(table, Table) else _keys(both), False, True)
    return np.bincount(which[len(states) :], minlength=len(both))[which[: len(states)]].astype(float)
