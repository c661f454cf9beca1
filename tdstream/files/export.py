"""Results and retained transitions as files for other programs. Each function returns how many rows it wrote."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tdstream.data.atomic import replacing
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError
from tdstream.estimators.estimate import Estimate, Policy
from tdstream.files.rows import Rows, count
from tdstream.files.sources.table import chunk_rows
from tdstream.files.usual import EXPORT_MARK, EXPORT_VERSION
from tdstream.files.writers import write
from tdstream.numerics.jackknife import DEFAULT_LEVEL

Target = str | os.PathLike[str]


def coefficients(estimate: Estimate, path: Target) -> int:
    """One row a feature, for each action and each signal."""
    action, feature = np.divmod(np.arange(len(estimate.weights)), estimate.features.count)
    keys = ({"action": action} if isinstance(estimate, Policy) else {}) | {"feature": feature}
    return write([_by_signal(estimate.schema, keys, {"coefficient": estimate.coefficients})], path)


def values(estimate: Estimate, path: Target, states: Any = None, level: float = DEFAULT_LEVEL) -> int:
    """Values with their intervals, one row a state and signal. By default, for every discrete state."""
    schema = estimate.schema
    if states is None and schema.states is None:
        raise InputError("these states are vectors: say which of them to export, with --states FILE")
    checked = np.arange(schema.states or 0) if states is None else schema.check_states(states)
    size = chunk_rows(schema.width * (schema.signals or 1))
    return write((_valued(estimate, checked[at : at + size], level) for at in range(0, len(checked), size)), path)


def _valued(estimate: Estimate, states: Array, level: float) -> Rows:
    keys = {"state": _labelled(estimate.schema, states)}
    low, high = estimate.interval(states, level)
    answers = {"value": estimate.value(states), "low": low, "high": high}
    if isinstance(estimate, Policy):
        keys["greedy"] = estimate.greedy(states)
        answers |= {f"q_{action}": q for action, q in enumerate(estimate.q(states).swapaxes(0, 1))}
    return _by_signal(estimate.schema, keys, answers)


def _by_signal(schema: Schema, keys: Rows, answers: Rows) -> Rows:
    if not schema.signals:
        return keys | answers
    signals = np.tile(schema.signal_names or np.arange(schema.signals), count(keys))
    repeated = {name: column.repeat(schema.signals, axis=0) for name, column in keys.items()}
    return repeated | {"signal": signals} | {name: column.ravel() for name, column in answers.items()}


def _labelled(schema: Schema, states: Array) -> Array:
    return np.array(schema.labels)[states] if schema.labels else states


def statistics(model: Any, path: Target) -> int:
    """The sums A and b of an LSTD or LSTDQ model: arrays in an npz, else a table of the entries that are not zero."""
    from scipy import sparse

    if not hasattr(model, "A"):
        raise InputError("only lstd and lstdq models have A and b")
    a, b = model.A, model.b
    if Path(path).suffix.lower() != ".npz":
        matrices = {"A": sparse.coo_array(a), "b": sparse.coo_array(b.reshape(len(b), -1))}
        entries = (
            {"matrix": np.full(m.nnz, name), "row": m.row, "column": m.col, "value": m.data}
            for name, m in matrices.items()
        )
        return write(entries, path)
    arrays = {"A": a}
    if sparse.issparse(a):
        a = a.tocoo()
        arrays = {"A_row": a.row, "A_column": a.col, "A_value": a.data}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, b=b, **arrays)
    return len(b)


def transitions(batches: Iterable[Transitions], schema: Schema, path: Target) -> int:
    """A file that `read`, `fit` and `push` take as it is, with any spec of the same shape."""
    return write(_exported(batches, schema), path, "no transitions are retained: a spec keeps them with retain_mb")


def _exported(batches: Iterable[Transitions], schema: Schema) -> Iterator[Rows]:
    for batch in _gathered(batches, chunk_rows(2 * schema.width + (schema.signals or 1))):
        checked = schema.check(batch)
        rows = checked.columns() | {EXPORT_MARK: np.full(len(batch), EXPORT_VERSION, np.uint8)}
        ended = checked.terminated.reshape(-1, *[1] * (checked.state.ndim - 1))
        rows["state"] = _labelled(schema, checked.state)
        rows["next_state"] = _labelled(schema, np.where(ended, checked.state, checked.next_state))
        yield rows


def _gathered(batches: Iterable[Transitions], size: int) -> Iterator[Transitions]:
    """A stream may hold one row an entry."""
    held: list[Transitions] = []
    rows = 0
    for batch in batches:
        held.append(batch)
        rows += len(batch)
        if rows >= size:
            yield Transitions.concatenate(held)
            held, rows = [], 0
    if rows:
        yield Transitions.concatenate(held)
