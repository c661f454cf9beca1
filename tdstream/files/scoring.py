"""Puts an estimate's answers beside the rows of a log."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tdstream.data.numbers import Array, Floats, as_table
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, SpecError
from tdstream.estimators.added import Moves, Valuer
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.tables import Columns, as_arrow, by_signal, library_of, like, state_columns
from tdstream.files.reader import OnProgress, Reading, SourceReader
from tdstream.files.rows import NamedArrays, count, in_parallel, take
from tdstream.files.verbatim import column_names, conformed, settled, tables_of
from tdstream.files.writing import WRITERS, Target, write, writer_for
from tdstream.mapping import ColumnMapping
from tdstream.numerics import cores
from tdstream.numerics.jackknife import DEFAULT_LEVEL
from tdstream.spec import load_spec

_MOST_THREADS, _FEW_ROWS = 4, 50_000
_OF_ROWS, _OF_TODAY = ("value", "low", "high", "next_value", "added"), ("value", "low", "high")


def score(
    estimate: Estimate,
    log: Any,
    spec: Any = None,
    *,
    latest: bool = False,
    level: float = DEFAULT_LEVEL,
    prefix: str = "",
    out: Target | None = None,
    progress: OnProgress | None = None,
) -> Any:
    """The log's rows, in their order, with `value`, `low`, `high`, `next_value` and `added`.

    With `latest`, only each trajectory's last row, with the state that it is in now and that state's value.
    The result is the kind of frame that `log` is, and an Arrow table for a path. With `out`, the rows go to that file
    without being held in memory, and the result is their count. `spec` defaults to the one that `fit` was given.
    """
    reader, valuer = reader_for(estimate, log, spec, progress), Valuer(estimate, level)
    if out is not None:
        writer_for(out)
    empty = estimate.checked(np.zeros((0, reader.schema.width)))
    names = _today(reader.schema, {"ended": empty, "state": empty}) if latest else {}
    names |= by_signal(reader.schema, dict.fromkeys(_OF_TODAY if latest else _OF_ROWS, estimate.weights))
    for name in {prefix + name for name in names}.intersection(reader.table.names):
        cure = 'give the new columns a prefix, such as prefix="td_" or --prefix td_'
        raise InputError(f"the log has a column of this name already: {cure}", column=name)
    with ExitStack() as cleanup:
        store = RowStore(reader.table.length, cleanup if out is not None or latest else None)
        work = partial(_of_trajectories if latest else _of_rows, estimate, valuer, reader)
        threads = min(os.cpu_count() or 1, _MOST_THREADS) if valuer.may_share else 1
        own_columns: Callable[[], Any] = partial(_own_columns, reader)
        if out is None and reader.table.scans_at_once:
            own_columns = cleanup.enter_context(ThreadPoolExecutor(1, "tdstream-read")).submit(own_columns).result
        # BLAS's own threads would only compete with these.
        with cores.from_blas(threads if reader.table.length > _FEW_ROWS else 1):
            for index, columns in in_parallel(work, every_row(estimate, reader, latest), threads):
                store.put(index, columns)

        def answers(start: int, stop: int) -> tuple[Array | None, Columns]:
            """For those of the rows that are handed back, and which those are unless it is all."""
            places, found = store.present(start, stop) if latest else (None, store.all(start, stop))
            columns = _today(reader.schema, found) if latest else {}
            columns |= by_signal(reader.schema, {name: found[name] for name in _OF_ROWS if name in found})
            return places, {prefix + name: column for name, column in columns.items()}

        if out is not None:
            return _written(reader, answers, out)
        if library_of(log) in ("pandas", "polars", "pyarrow"):
            return _beside(log, *answers(0, len(log)))
        own = own_columns()
        return like(log, _joined(own, *answers(0, len(own))))


def reader_for(estimate: Estimate, log: Any, spec: Any, progress: OnProgress | None) -> SourceReader:
    if not isinstance(estimate, Estimate):
        raise InputError(f"expected an estimate, such as fit(spec, log)[NAME]; got {type(estimate).__name__}")
    if isinstance(log, Transitions):
        log = log.columns()
    schema, columns = estimate.schema, ColumnMapping.model_validate(estimate.columns or {})
    if spec is not None:
        spec = load_spec(spec)
        schema, columns = _agreed(estimate.schema, spec.schema), spec.columns
    if ratio := columns.named().get("ratio"):  # it plays no part in a score, so the log need not have it
        columns = columns.model_copy(update={"ratio": False, "ignore": [*(columns.ignore or ()), *ratio]})
    return SourceReader(log, Reading(schema, columns, {}), progress)


def _agreed(own: Schema, given: Schema) -> Schema:
    """A model that was fitted on arrays has no names of its own, and takes the spec's."""
    if (own.labels, own.codes, own.named) == (None, None, None):
        is_alike, agreed = own.width == given.width and own.states in (None, given.states), given
    else:
        names = [each.named and each.named.names for each in (own, given)]
        is_alike, agreed = names[0] == names[1] and (own.states is None) == (given.states is None), own
    if not is_alike or own.signals != given.signals or own.signal_names not in (None, given.signal_names):
        raise SpecError("this spec has other states or rewards than the estimate")
    return agreed


def every_row(estimate: Estimate, reader: SourceReader, latest: bool = False) -> Iterator[NamedArrays]:
    """As the reader gives them, but a row that the model would leave out makes no step."""
    rows, are_known = reader.every_row(latest), bool(estimate.diagnostics.get("autoresets"))
    # Only a logged next state can show where an episode ended, which is where a reset starts.
    if latest or estimate.diagnostics.get("learns_autoresets") or not (are_known or "next_state" in reader.roles):
        return rows
    from tdstream.files.autoresets import Autoresets

    return map(Autoresets(reader.schema, are_known), rows)


def moves_of(estimate: Estimate, reader: SourceReader, rows: NamedArrays) -> Moves:
    """For a row that makes no step, only the state means anything."""
    idle, columns = rows["idle"], {name: rows[name] for name in ("reward", "duration", "weight") if name in rows}
    if idle.any():
        columns = {name: np.where(idle, 0, column.T).T for name, column in columns.items()}
    batch = Transitions(rows["state"], next_state=rows["next_state"], terminated=rows["terminated"] | idle, **columns)
    with reader.naming_rows(rows["row"]):
        batch = dataclasses.replace(reader.schema, actions=None).check(batch, estimate.features.check)
    duration = batch.filled("duration")
    discount = ~batch.terminated * estimate.gamma ** (1.0 if batch.duration is None else duration.astype(float))
    return Moves(
        _respelled(estimate, batch.state),
        _respelled(estimate, batch.next_state),
        as_table(batch.reward),
        discount,
        duration,
        batch.filled("weight").astype(float, copy=False),
    )


def _respelled(estimate: Estimate, states: Array) -> Array:
    """The first spelling of a label in this log need not be the one that was fitted."""
    return estimate.spelling.with_known_labels(states) if estimate.spelling else states


def _of_rows(estimate: Estimate, valuer: Valuer, reader: SourceReader, rows: NamedArrays) -> tuple[Array, Columns]:
    rows = take(rows, np.flatnonzero(~rows["silent"])) if "silent" in rows else rows
    moves = moves_of(estimate, reader, rows)
    values, low, high = valuer(moves.state)
    # Most rows lead to the state of the next, whose value is known.
    following = np.concatenate([values[1:], values[:1]])
    leaps = np.zeros(count(rows), bool)
    leaps[np.flatnonzero(moves.next_state[:-1] != moves.state[1:]) // reader.schema.width] = leaps[-1:] = True
    goes_on = ~(rows["terminated"] | rows["idle"])
    places = np.flatnonzero(leaps & goes_on)
    following[places] = valuer.values(moves.next_state[places])
    following[np.flatnonzero(rows["terminated"])] = 0
    following[np.flatnonzero(rows["idle"])] = np.nan
    if "blank" in rows:
        values[rows["blank"]], low[rows["blank"]], high[rows["blank"]] = np.nan, -np.inf, np.inf
    answers = values, low, high, following, moves.added(estimate, values, following)
    return rows["index"], dict(zip(_OF_ROWS, answers, strict=True))


def _of_trajectories(
    estimate: Estimate, valuer: Valuer, reader: SourceReader, rows: NamedArrays
) -> tuple[Array, Columns]:
    rows = take(rows, np.flatnonzero(rows["final"]))
    lost = rows.get("gap" if "next_state" in reader.roles else "blank", np.zeros(count(rows), bool)) & ~rows["ended"]
    with reader.naming_rows(rows["row"]):
        states = np.where(rows["ended"], rows["state"].T, rows["next_state"].T).T
        states = _respelled(estimate, reader.schema.check_states(states, estimate.features.check))
    answers = valuer(states)
    for each, unknown in zip(answers, (np.nan, -np.inf, np.inf), strict=True):
        each[rows["ended"]], each[lost] = 0, unknown
    ended = rows["ended"] | (np.isin(states, terminal) & ~lost if (terminal := reader.schema.terminal) else False)
    states = np.where(rows["ended"] | lost, np.nan, as_table(states).T).T
    return rows["index"], dict(zip(_OF_TODAY, answers, strict=True), state=states, ended=ended)


def _today(schema: Schema, found: Columns) -> Columns:
    states: Floats = found["state"]
    if schema.states:
        blank = np.isnan(states.reshape(-1))
        numbers = np.where(blank, schema.all_states[0], states.reshape(-1)).astype(np.int64)
        columns = {"state": np.where(blank, None, state_columns(schema, numbers)["state"])}  # type: ignore[call-overload]
    else:
        columns = state_columns(schema, states)
    return {f"now_{name}": column for name, column in columns.items()} | {"ended": found["ended"]}


class RowStore:
    """Numbers for the rows of a log, which may come in any order. Given a place to clean up, they are kept on disk."""

    def __init__(self, likely_rows: int, cleanup: ExitStack | None) -> None:
        self._room, self._cleanup = max(1, likely_rows), cleanup
        self._columns: Columns = {}
        self._files: dict[str, IO[bytes]] = {}

    def put(self, index: Array, columns: Columns) -> None:
        end = int(index.max(initial=-1)) + 1
        is_run = len(index) and index[0] == end - len(index) and bool((index[1:] > index[:-1]).all())
        for name, column in (columns | {"": np.ones(len(index), bool)}).items():
            if name not in self._columns or end > len(self._columns[name]):
                self._grow(name, column, max(self._room, 2 * end if name in self._columns else end))
            self._columns[name][slice(index[0], end) if is_run else index] = column

    def _grow(self, name: str, like: Array, rows: int) -> None:
        shape = (rows, *like.shape[1:])
        if self._cleanup is None:
            before, self._columns[name] = self._columns.get(name, like[:0]), np.zeros(shape, like.dtype)
            self._columns[name][: len(before)] = before
            return
        if name not in self._files:
            self._files[name] = self._cleanup.enter_context(TemporaryFile())  # noqa: SIM115
        self._columns[name] = np.asarray(np.memmap(self._files[name], like.dtype, "r+", shape=shape))

    def all(self, start: int, stop: int) -> Columns:
        """NaN for the rows that never came."""
        for name, column in self._columns.items():
            if stop > len(column):
                self._grow(name, column, stop)
        columns = {name: column[start:stop] for name, column in self._columns.items()}
        absent = np.flatnonzero(~columns.pop(""))
        for column in columns.values() if len(absent) else ():
            column[absent] = np.nan
        return columns

    def present(self, start: int, stop: int) -> tuple[Array, Columns]:
        """The rows that came, counted from `start`, and their numbers."""
        places = np.flatnonzero(self._columns[""][start:stop])
        return places, {name: column[start + places] for name, column in self._columns.items() if name}


def _beside(frame: Any, places: Array | None, columns: Columns) -> Any:
    """The user's own frame, so that its index and its types stay as they are."""
    if library_of(frame) == "pandas":
        import pandas as pd  # type: ignore[import-untyped]

        frame = frame if places is None else frame.iloc[places]
        return pd.concat([frame, pd.DataFrame(columns, frame.index, copy=False)], axis=1)
    if library_of(frame) == "polars":
        return (frame if places is None else frame[places]).hstack(like(frame, as_arrow(columns)))
    return _joined(frame, places, columns)


def _joined(table: Any, places: Array | None, columns: Columns) -> Any:
    table, new = table if places is None else table.take(places), as_arrow(columns)
    for field, column in zip(new.schema, new.columns, strict=True):
        table = table.append_column(field, column)
    return table


def _reads_points(reader: SourceReader) -> bool:
    return not reader.table.semicolons and reader.columns.decimal != ","


def _own_columns(reader: SourceReader) -> Any:
    parts = list(tables_of(reader.table, column_names(reader.table)))
    schema = settled(parts, _reads_points(reader))
    return pa.concat_tables(conformed(part, schema) for part in parts)


def _written(reader: SourceReader, answers: Any, out: Target) -> int:
    table, names, written = reader.table, column_names(reader.table), 0
    is_text = writer_for(out) in (WRITERS[".csv"], WRITERS[".tsv"])  # then each cell stays just as it was written
    schema = None if is_text else settled(tables_of(table, names), _reads_points(reader))

    def scored() -> Iterator[Any]:
        nonlocal written
        start = 0
        for part in tables_of(table, names):
            joined = _joined(conformed(part, schema) if schema else part, *answers(start, start + len(part)))
            start, written = start + len(part), written + len(joined)
            yield joined

    write(scored(), out)
    return written
