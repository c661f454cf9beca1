"""An estimate's answers as columns, and columns as the kind of data frame that the user works with."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.errors import InputError
from tdstream.features.named import Table

if TYPE_CHECKING:
    from tdstream.estimators.estimate import Estimate

Columns = dict[str, Array]


def every_state(estimate: Estimate) -> Array | None:
    """The discrete states, or one for each cell of a table. A cell for what is missing counts only if it has data."""
    if not isinstance(table := estimate.features, Table):
        return estimate.schema.all_states if estimate.schema.states else None
    cells, states = table.cell_states(np.arange(table.count))
    has_data = estimate.visited.reshape(-1, table.count)[:, cells].any(axis=0)
    return np.asarray(states[has_data | ~np.isnan(states[:, table.places]).any(axis=1)])


def state_columns(schema: Schema, states: Array) -> Columns:
    """One for each label or number of the checked states."""
    columns = schema.named.columns(states) if schema.named else {"state": states}
    if schema.labels:
        columns["state"] = np.array(schema.labels, object)[states]
    flat: Columns = {}
    for name, column in columns.items():
        flat |= {f"{name}_{n}": part for n, part in enumerate(column.T)} if column.ndim == 2 else {name: column}
    return flat


def by_signal(schema: Schema, answers: Columns) -> Columns:
    """From (n, R) answers. With several rewards, each gets a column such as value_cost."""
    suffixes = [f"_{name}" for name in schema.signal_names or range(schema.signals)] if schema.signals else [""]
    return {name + end: each[:, place] for place, end in enumerate(suffixes) for name, each in answers.items()}


def frame_of(estimate: Estimate, states: Any, level: float) -> Any:
    if (checked := every_state(estimate) if states is None else estimate.checked(states)) is None:
        raise InputError("this model is not a table, so its states cannot be listed: say which to show")
    values, low, high = estimate.answers(checked, level)
    answers = {"visits": estimate.visits(checked)} | by_signal(
        estimate.schema, {"value": values, "low": low, "high": high}
    )
    if hasattr(estimate, "greedy"):
        greedy = estimate.greedy_names if estimate.schema.action_names else estimate.greedy  # type: ignore[attr-defined]
        answers["greedy"] = np.asarray(greedy(checked))
    shown = state_columns(estimate.schema, checked)
    if shown.keys() & answers.keys():
        shown = {f"state_{name}": column for name, column in shown.items()}
    return like(states, as_arrow(shown | answers))


def as_arrow(columns: Columns) -> Any:
    """NaN, which stands for no value, becomes null."""
    import pyarrow as pa

    def cells(column: Array) -> Any:
        return pa.array(column, from_pandas=column.dtype.kind != "f" or bool(np.isnan(column.min(initial=0))))

    return pa.table({name: cells(column) for name, column in columns.items()})


def library_of(frame: Any) -> str | None:
    """Which kind of frame it is: "pandas", "polars", "pyarrow" or "dict"; or None for anything else."""
    for library, kind in (("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "Table")):
        if library in sys.modules and isinstance(frame, getattr(sys.modules[library], kind)):
            return library
    return "dict" if isinstance(frame, Mapping) else None


def like(frame: Any, table: Any) -> Any:
    """An Arrow table as the kind that `frame` is."""
    match library_of(frame):
        case "pandas":
            return table.to_pandas(integer_object_nulls=True)  # as floats, long ids would run together
        case "polars":
            return sys.modules["polars"].from_arrow(table)
        case "dict":
            return {name: _as_numpy(table[name]) for name in table.column_names}
    return table


def _as_numpy(column: Any) -> Array:
    has_gaps = column.null_count and str(column.type).endswith("int64")
    array: Array = np.array(column.to_pylist(), object) if has_gaps else column.to_numpy()
    is_vectors = array.dtype == object and len({getattr(each, "shape", None) for each in array} - {None}) == 1
    return np.stack(list(array)) if is_vectors and not column.null_count else array
