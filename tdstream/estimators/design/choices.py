"""Makes the choices that a model leaves open: its features, and λ."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from tdstream.data.numbers import Floats, as_table
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, SpecError
from tdstream.estimators.design.columns import inputs_of
from tdstream.estimators.design.families import completed, family_of, labels_axis
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.report import described
from tdstream.estimators.design.sample import Sample
from tdstream.estimators.design.search import Search
from tdstream.estimators.lstd import LSTD
from tdstream.estimators.model import Model
from tdstream.estimators.ranking import rank
from tdstream.features import Features
from tdstream.numerics.audit import MANY_CUTS

_SMALL_TABLE, _LARGEST_TABLE, _MOST_CELLS = 32, 1024, 2**20
_ROWS_A_LABELLED_CELL, _ROWS_A_NUMBERED_CELL = 100, 400
_ID_ROWS, _ID_TRAJECTORIES = 1000, 500
_MOST_ACTIONS, _MOST_SIGNALS, _MOST_ROW_ACTIONS = 32, 64, 360_000
_LAMBDAS = (0.0, 0.5, 0.8, 0.95, 1.0)
_PATIENT = 0.99  # the discount for a typical step


def choose(
    sample: Sample, description: dict[str, Any], gamma: float, lam: float | None, estimator: type[Model], is_final: bool
) -> tuple[dict[str, Any], float]:
    """The features' description and λ. `is_final` says that no more rows will come, so that ids can be told."""
    schema, learns_actions = sample.schema, estimator.learns_actions
    if not sample.seen:
        raise InputError("there are no rows to choose features from")
    batch, features = sample.batch(), completed(description, schema, sample)
    if batch.weight is not None and not batch.weight.all():  # if none counts, any design will learn nothing
        batch = batch[np.flatnonzero(batch.weight)] if batch.weight.any() else batch.replace(weight=None)
    if not estimator.is_discounted:  # relative values are much like those of a long horizon
        durations = batch.filled("duration")
        batch, gamma = batch.replace(duration=durations / (durations.mean() or 1)), _PATIENT
    most = 1.0 if estimator.is_discounted else _LAMBDAS[-2]
    if features is None:
        ids = _ids(schema, batch)
        for place in ids if is_final and schema.named else ():
            problem = f"it has a label for each {ids[place]}, so it looks like an id; take it out of [state]"
            raise InputError(problem, column=_columns(schema)[place])
        if (features := _table(sample, batch)) is None:
            actions = schema.actions if learns_actions else None
            _check_size(actions, schema.signals)
            folds = Folds(batch, gamma, actions, _MOST_ROW_ACTIONS // (actions or 1))
            labelled = schema.named.label_places if schema.named else []
            inputs = inputs_of(
                folds.states[: folds.rows], labelled, list(ids), folds.actions, folds, not estimator.is_discounted
            )
            search = Search(folds, inputs, None if learns_actions else lam, sample.seen)
            best = search.run(improves=estimator.needs_all_samples)
            return described(search, best, _columns(schema)), min(best.lam, most)
    return features, min(_best_lambda(family_of(features, schema), schema, batch, gamma), most) if lam is None else lam


def _check_size(actions: int | None, signals: int | None) -> None:
    for key, count, most in (("actions", actions, _MOST_ACTIONS), ("rewards", signals, _MOST_SIGNALS)):
        if count and count > most:
            raise SpecError(
                f"{key}: the automatic features take up to {most}, and there are {count}; name the features"
            )


def _columns(schema: Schema) -> list[str]:
    return schema.named.names if schema.named else [f"state[{place}]" for place in range(schema.width)]


def _ids(schema: Schema, batch: Transitions) -> dict[int, str]:
    """The label columns that only tell rows or trajectories apart, and which of the two."""
    found, lanes = {}, batch.filled("trajectory")
    for place in schema.named.label_places if schema.named else ():
        distinct, first, inverse = np.unique(batch.state[:, place], return_index=True, return_inverse=True)
        if len(batch) >= _ID_ROWS and len(distinct) > 0.99 * len(batch):
            found[place] = "row"
        elif _ID_TRAJECTORIES <= len(distinct) == len(np.unique(lanes)) and (lanes[first][inverse] == lanes).all():
            found[place] = "trajectory"
    return found


def _table(sample: Sample, batch: Transitions) -> dict[str, Any] | None:
    """If there are few states, and much data for each. Numbers have an order, so a smooth fit rivals a table sooner."""
    named, columns = sample.schema.named, _columns(sample.schema)
    rows_a_cell = _ROWS_A_LABELLED_CELL if len(sample.labels) == len(columns) else _ROWS_A_NUMBERED_CELL
    most = min(_LARGEST_TABLE, max(min(_SMALL_TABLE, len(batch) // 2 + 2), sample.seen // rows_a_cell))
    if _count_distinct(as_table(batch.state[: 4 * most])) > most:
        return None
    states = np.vstack([as_table(batch.state), as_table(batch.next_state[~batch.terminated])])
    if _count_distinct(states) > most:
        return None
    axes: list[Any] = []
    for place, name in enumerate(columns):
        numbers = [None if each != each else each for each in np.unique(states[:, place]).tolist()]
        is_label = named and place in sample.labels
        axes.append(
            labels_axis(named, place, sample)
            if named and is_label
            else {"name": name, "place": place, "numbers": numbers}
        )
    cells = prod(1 + len(axis.get("labels") or axis["numbers"]) for axis in axes)
    return {"kind": "table", "state_size": len(columns), "axes": axes} if cells <= _MOST_CELLS else None


def _count_distinct(states: Floats) -> int:
    return len(np.unique(np.ascontiguousarray(states + 0.0).view(f"V{8 * states.shape[1]}")))


def _best_lambda(features: Features, schema: Schema, batch: Transitions, gamma: float) -> float:
    """0, which is the most exact on a Markov state, unless another is better by more than chance."""
    models = {str(lam): LSTD(features, gamma, lam, schema=schema) for lam in _LAMBDAS}
    for model in models.values():
        model.learn_many(batch)
        if model.counts["cuts"] > 10 + MANY_CUTS * len(batch):  # among few states, rows out of order join by chance
            return 0.0
    for ranking in rank(models):
        return 0.0 if "0.0" in ranking.ties else float(ranking.best)
    return 0.0
