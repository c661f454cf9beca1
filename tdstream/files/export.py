"""Results and retained transitions as files for other programs. Each function returns how many rows it wrote."""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.lib import format as npy

from tdstream.data.atomic import replacing
from tdstream.data.columns import FORMAT_1_COLUMNS
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.data.words import FORMULA
from tdstream.errors import InputError
from tdstream.estimators.estimate import Estimate, Policy
from tdstream.estimators.tables import every_state
from tdstream.files import writing
from tdstream.files.roles import EXPORT_MARK, EXPORT_VERSION, KNOWN_NAMES
from tdstream.files.rows import NamedArrays, count
from tdstream.files.sources.table import chunk_rows, loose
from tdstream.files.spill import Spool
from tdstream.numerics.jackknife import DEFAULT_LEVEL

Target = str | os.PathLike[str]
Sourced = tuple[Transitions, NamedArrays]

ORIGINS = ("tdstream_writer", "tdstream_time", "tdstream_row")

_ANSWERS = ("value", "low", "high", "signal", "greedy", "unsupported")
_TAKEN = {loose(name) for names in (*KNOWN_NAMES.values(), _ANSWERS, [EXPORT_MARK, *ORIGINS]) for name in names}
_MISTAKABLE = re.compile(rf"{FORMULA}|(?i:next|q_)|.*/")


def coefficients(estimate: Estimate, path: Target) -> int:
    """One row a feature, for each action and each signal."""
    action, feature = np.divmod(np.arange(len(estimate.weights)), estimate.features.count)
    keys = {"action": _named_actions(estimate.schema, action)} if isinstance(estimate, Policy) else {}
    is_named = estimate.schema.named or estimate.design
    keys["feature"] = np.array(estimate.features.names())[feature] if is_named else feature
    return _write([_by_signal(estimate.schema, keys, {"coefficient": estimate.coefficients})], path)


def values(estimate: Estimate, path: Target, states: Any = None, level: float = DEFAULT_LEVEL) -> int:
    """Values with their intervals, one row a state and signal. By default, for all of `every_state`."""
    schema = estimate.schema
    if (checked := every_state(estimate) if states is None else estimate.checked(states)) is None:
        what = "are not those of a table" if schema.named else "are vectors"
        raise InputError(f"these states {what}: say which of them to export, with --states FILE")
    size = chunk_rows(schema.width * (schema.signals or 1))
    return _write((_valued(estimate, checked[at : at + size], level) for at in range(0, len(checked), size)), path)


def _valued(estimate: Estimate, states: Array, level: float) -> NamedArrays:
    keys = _state_columns(estimate.schema, states, "state")
    low, high = estimate.interval(states, level)
    answers = {"value": estimate.value(states), "low": low, "high": high}
    if isinstance(estimate, Policy):
        keys["greedy"] = _named_actions(estimate.schema, estimate.greedy(states))
        by_action = zip(estimate.action_names, estimate.q(states).swapaxes(0, 1), strict=True)
        answers |= {f"q_{action}": q for action, q in by_action}
    unsupported = estimate.unsupported(states).repeat(estimate.schema.signals or 1)
    return _by_signal(estimate.schema, keys, answers) | {"unsupported": unsupported}


def _by_signal(schema: Schema, keys: NamedArrays, answers: NamedArrays) -> NamedArrays:
    if not schema.signals:
        return keys | answers
    signals = np.tile(schema.signal_names or np.arange(schema.signals), count(keys))
    repeated = {name: column.repeat(schema.signals, axis=0) for name, column in keys.items()}
    return repeated | {"signal": signals} | {name: column.ravel() for name, column in answers.items()}


def _state_columns(schema: Schema, states: Array, role: str) -> NamedArrays:
    """A named state's are tier and next_tier; or if a name could be mistaken, state/tier and next_state/tier."""
    if not schema.named:
        return {role: np.array(schema.labels)[states] if schema.labels else states}
    is_plain = not any(loose(name) in _TAKEN or _MISTAKABLE.match(name) for name in schema.named.places)
    prefix = role.removesuffix("state") if is_plain else f"{role}/"
    return {
        prefix + name: np.where(column.astype(bool), column, "").astype(str) if column.dtype == object else column
        for name, column in schema.named.columns(states).items()
    }


def _named_actions(schema: Schema, actions: Array) -> Array:
    return np.array(schema.action_names)[actions] if schema.action_names else actions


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
        return _write(entries, path)
    arrays = {"A": a}
    if sparse.issparse(a):
        a = a.tocoo()
        arrays = {"A_row": a.row, "A_column": a.col, "A_value": a.data}
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, b=b, **arrays)
    return len(b)


def transitions(batches: Iterable[Transitions | Sourced], schema: Schema, path: Target) -> int:
    """A file that `read`, `fit` and `push` take as it is, with any spec of the same shape.

    A batch may come with columns that say where its rows came from, which reading passes over.
    """
    with Spool(_exported(batches, schema)) as spool:
        # The first release would pass over a column that it does not know, and misread the rest.
        version = (
            1
            if FORMAT_1_COLUMNS.issuperset(spool.kinds.keys() - ORIGINS) and not schema.action_names
            else EXPORT_VERSION
        )
        marked = (rows | {EXPORT_MARK: np.full(count(rows), version, np.uint8)} for rows in spool)
        return _write(marked, path, "no transitions are retained: a spec keeps them with retain_mb")


def _exported(batches: Iterable[Transitions | Sourced], schema: Schema) -> Iterator[NamedArrays]:
    for batch, origins in _gathered(batches, chunk_rows(2 * schema.width + (schema.signals or 1))):
        checked = schema.check(batch)
        rows = checked.columns()
        ended = checked.terminated.reshape(-1, *[1] * (checked.state.ndim - 1))
        rows["next_state"] = np.where(ended, checked.state, checked.next_state)
        rows |= {"action": _named_actions(schema, rows["action"])} if "action" in rows else {}
        parts = (
            _state_columns(schema, column, role) if role in ("state", "next_state") else {role: column}
            for role, column in rows.items()
        )
        yield {name: column for part in parts for name, column in part.items()} | origins


def _gathered(batches: Iterable[Transitions | Sourced], size: int) -> Iterator[Sourced]:
    """A stream may hold one row an entry."""

    def joined() -> Sourced:
        origins = {f"tdstream_{name}": np.concatenate([each[name] for _, each in held]) for name in held[0][1]}
        return Transitions.concatenate([batch for batch, _ in held]), origins

    held: list[Sourced] = []
    rows = 0
    for batch in batches:
        held.append(batch if isinstance(batch, tuple) else (batch, {}))
        rows += len(held[-1][0])
        if rows >= size:
            yield joined()
            held, rows = [], 0
    if rows:
        yield joined()


def _write(chunks: Iterable[NamedArrays], path: str | os.PathLike[str], if_empty: str = "there are no rows") -> int:
    """Returns the count of rows. In a table, a column of vectors becomes name_0, name_1 and so on."""
    kind = Path(path).suffix.lower()
    if kind not in (kinds := [*writing.WRITERS, ".npz"]):
        raise InputError(f"cannot tell what to write to {path}: end its name with one of {', '.join(kinds)}")
    with Spool(chunks) as spool:
        if not spool.length:
            raise InputError(f"nothing was written, because {if_empty}")
        if kind == ".npz":
            _write_npz(spool, path)
        else:
            writing.write(_tables(spool, as_text=kind != ".parquet"), path)
    return spool.length


def _tables(spool: Spool, as_text: bool = True) -> Iterator[Any]:
    """NaN, which stands for no data, becomes null, and so does the empty text of a missing label."""
    for rows in spool:
        columns: dict[str, Any] = {}
        for name, column in rows.items():
            if as_text and column.dtype.kind == "f":  # a float32's digits would read back as another float64
                column = column.astype(np.float64)
            parts = {f"{name}_{n}": part for n, part in enumerate(column.T)} if column.ndim == 2 else {name: column}
            blank = column == "" if column.dtype.kind == "U" else None
            columns |= {part: pa.array(values, mask=blank, from_pandas=True) for part, values in parts.items()}
        yield pa.table(columns)


def _write_npz(spool: Spool, path: Target) -> None:
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, (kind, shape) in spool.kinds.items():
            header = {"descr": npy.dtype_to_descr(kind), "fortran_order": False, "shape": (spool.length, *shape)}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                member.writelines(rows[name].tobytes() for rows in spool)
