"""Parquet and Feather files and data frames, which are already columns. A struct's fields are named as in obs/goal."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tdstream.errors import InputError
from tdstream.files.buffers import as_bits
from tdstream.files.sources.table import (
    HEAD_ROWS,
    Cells,
    Table,
    TableRequest,
    chunk_rows,
    flattened,
    numbered,
    opens,
    reading,
)

_BUFFER_BYTES = 1 << 16
_FEATHER = b"ARROW1"
_PERIOD = "pandas.period"


@opens(".parquet", ".pq", signature=b"PAR1")
def open_parquet(path: Path, _request: TableRequest) -> Table:
    def chunks(rows: int, names: list[str]) -> Iterator[dict[str, Cells]]:
        stored = list(dict.fromkeys(paths[name][0] for name in names))
        # With pre_buffer, every row group that has been read stays in memory.
        with _reading(path), pq.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
            for batch in file.iter_batches(rows, columns=stored):
                yield {name: leaf(batch, paths[name]) for name in names}

    with _reading(path), pq.ParquetFile(path) as file:
        schema, metadata = file.schema_arrow, file.metadata
    fields = list(leaves(schema))
    paths, size = dict(fields), chunk_rows(_numbers_a_row(metadata))
    return Table(
        [name for name, _ in fields],
        metadata.num_rows,
        lambda names: numbered(chunks(size, names)),
        lambda names: numbered(chunks(min(size, HEAD_ROWS), names)),
        scans_at_once=True,
        periods=_periods(schema),
    )


@opens(".feather", ".arrow", ".arrows", ".ipc", signature=_FEATHER)
def open_feather(path: Path, _request: TableRequest) -> Table:
    def chunks(names: list[str], most: int = sys.maxsize) -> Iterator[dict[str, Cells]]:
        wanted = {paths[name][0] for name in names}
        stored = [place for place, column in enumerate(schema.names) if column in wanted]
        with _record_batches(path, stored) as (_, batches):
            for table in _joined_batches(batches, most):
                yield from _sliced({name: leaf(table, paths[name]) for name in names})

    with _record_batches(path, []) as (schema, _):
        fields = list(leaves(schema))
    paths = dict(fields)
    length = path.stat().st_size // (4 * max(1, len(fields)))
    return Table(
        [name for name, _ in fields],
        length,
        lambda names: numbered(chunks(names)),
        lambda names: numbered(chunks(names, HEAD_ROWS)),
        periods=_periods(schema),
    )


def _joined_batches(batches: Iterable[Any], most: int) -> Iterator[Any]:
    """A writer's batches may be small, and each chunk has a fixed cost. Those of half a chunk are not worth a copy."""
    held, rows, size = [], 0, 0
    for batch in filter(len, batches):
        size = size or min(most, chunk_rows(batch.nbytes // (8 * len(batch))) // 2)
        held.append(batch)
        rows += len(batch)
        if rows + len(batch) > size:
            yield pa.Table.from_batches(held).combine_chunks() if held[1:] else batch
            held, rows = [], 0
    if held:
        yield pa.Table.from_batches(held).combine_chunks()


@contextmanager
def _record_batches(path: Path, columns: list[int]) -> Iterator[tuple[Any, Iterable[Any]]]:
    """Arrow has a format for files, which is Feather, and one for streams. No `columns` means all of them."""
    options = pa.ipc.IpcReadOptions(included_fields=columns)
    with _reading(path), pa.OSFile(str(path)) as file:
        is_feather = file.read(len(_FEATHER)) == _FEATHER
        file.seek(0)
        if is_feather:
            reader = pa.ipc.open_file(file, options=options)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(file, options=options)
            yield reader.schema, reader


def _reading(path: Path) -> Any:
    return reading(path, pa.ArrowException, OSError)


def leaves(fields: Iterable[Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each column that is no struct: its name, and the path to it."""
    for field in fields:
        path = (*above, field.name)
        yield from leaves(field.type, path) if pa.types.is_struct(field.type) else [("/".join(path), path)]


def leaf(table: Any, path: tuple[str, ...]) -> Cells:
    if path[1:]:
        return _without_periods(pc.struct_field(table[path[0]], list(path[1:])), {})
    return _without_periods(table[path[0]], table.schema.field(path[0]).metadata or {})


def _frequency(kind: Any, metadata: dict[bytes, bytes]) -> str | None:
    """Of a column of pandas Periods. Until pandas is loaded, only `metadata` tells."""
    if getattr(kind := _value_type(kind), "extension_name", None) == _PERIOD:
        return str(kind.freq)
    is_period = metadata.get(b"ARROW:extension:name") == _PERIOD.encode()
    return json.loads(metadata[b"ARROW:extension:metadata"])["freq"] if is_period else None


def _value_type(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _periods(schema: Any) -> dict[str, str]:
    return {field.name: found for field in schema if (found := _frequency(field.type, field.metadata or {}))}


def _periods_among(columns: Mapping[str, Any]) -> dict[str, str]:
    """The frequency of each column that is a pandas Series of Periods, or of categories that are."""
    kinds = {name: getattr(column, "dtype", None) for name, column in columns.items()}
    kinds = {name: getattr(getattr(kind, "categories", None), "dtype", kind) for name, kind in kinds.items()}
    return {
        name: str(kind)[len("period[") : -1] for name, kind in kinds.items() if type(kind).__name__ == "PeriodDtype"
    }


def _without_periods(cells: Cells, metadata: dict[bytes, bytes]) -> Cells:
    """A pandas Period is stored as a count, and stands for its start."""
    if not (frequency := _frequency(cells.type, metadata)):
        return cells
    try:
        import pandas as pd  # type: ignore[import-untyped]
    except ImportError:
        raise InputError("reading a column of pandas Periods needs pandas: pip install pandas") from None
    counts = cells.cast(_value_type(cells.type)).cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
    return pa.array(pd.PeriodIndex.from_ordinals(counts, freq=frequency).to_timestamp())


def _numbers_a_row(metadata: Any) -> int:
    """Counted in the first row group, because a list column does not state its length."""
    if not metadata.num_rows:
        return 1
    group = metadata.row_group(0)
    return int(sum(group.column(place).num_values for place in range(group.num_columns)) // max(1, group.num_rows))


def from_frame(frame: Any) -> Table:
    """A pandas, Polars or Arrow table, or anything else that offers Arrow's stream interface."""
    is_series = len(getattr(frame, "shape", ())) == 1
    if is_series or not (hasattr(frame, "__arrow_c_stream__") or hasattr(frame, "reset_index")):
        raise InputError(f"expected a path, a data frame or a dict of arrays, got {type(frame).__name__}")
    if not hasattr(frame, "reset_index"):
        table = pa.table(frame)
        columns = [(name, leaf(table, path)) for name, path in leaves(table.schema)]
        return replace(_from_columns(columns), periods=_periods(table.schema))
    # pandas goes column by column, so that a column which Arrow cannot hold does no harm unless it is used.
    indexes = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [part for name, column in frame.items() for part in without_objects(name, column)]
    return _from_columns([*columns, *((name, frame.index.get_level_values(name)) for name in indexes)])


def without_objects(name: Any, column: Any) -> list[tuple[Any, Any]]:
    """The column with its name; or if it holds dicts, one for each of their keys."""
    if column.dtype != object or not column.shape or not any(isinstance(each, Mapping) for each in islice(column, 100)):
        return [(name, column)]
    records = [flattened(each, f"{name}/") if isinstance(each, Mapping) else {} for each in column]
    keys = dict.fromkeys(chain.from_iterable(records))
    return [(key, np.fromiter((record.get(key) for record in records), object, len(records))) for key in keys]


def _from_columns(named: list[tuple[Any, Any]]) -> Table:
    columns = {str(name): column for name, column in named}

    @cache  # even a look at the first rows converts a whole column
    def converted(name: str) -> Cells:
        return as_cells(columns[name])

    def chunks(names: list[str]) -> Iterator[dict[str, Cells]]:
        return _sliced({name: converted(name) for name in names})

    length = len(named[0][1]) if named else 0
    return Table(
        [str(name) for name, _ in named], length, lambda names: numbered(chunks(names)), periods=_periods_among(columns)
    )


def _sliced(columns: dict[str, Any]) -> Iterator[dict[str, Cells]]:
    length = max(map(len, columns.values()))
    rows = chunk_rows(sum(column.nbytes for column in columns.values()) // (8 * max(1, length)))
    for start in range(0, length, rows):
        yield {name: _whole(column.slice(start, rows)) for name, column in columns.items()}


def _whole(column: Any) -> Cells:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def as_cells(column: Any) -> Cells:
    """Values of mixed types become text, so that the one which does not belong is named like any bad cell."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    kind = getattr(column, "dtype", None)
    if isinstance(kind, np.dtype) and kind.kind in "bf" and kind.isnative and not np.ma.isMaskedArray(column):
        # Arrow would look for NaN, and pack flags, a cell at a time.
        values = np.asarray(column)
        if kind == np.bool_:
            return as_bits(values)
        if kind.itemsize <= 8 and not np.isnan(values.min(initial=0)):
            return pa.array(values)
    try:
        return _without_periods(pa.array(column, from_pandas=True), {})
    except (pa.ArrowException, OverflowError):
        return pa.array([None if value is None else str(value) for value in column], pa.string())
