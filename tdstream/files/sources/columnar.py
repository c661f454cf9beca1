"""Parquet files and data frames, which are already columns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tdstream.errors import InputError
from tdstream.files.sources.table import Cells, Request, Table, chunk_rows, numbered, opens, reading

_BUFFER_BYTES = 1 << 20


@opens(".parquet", ".pq")
def open_parquet(path: Path, _request: Request) -> Table:
    return open_parts([path])


def open_parts(parts: list[Path]) -> Table:
    """The parts are read one after another, as one table."""

    def chunks(names: list[str]) -> Iterator[dict[str, Cells]]:
        for path in parts:
            # With pre_buffer, every row group that has been read stays in memory.
            with _reading(path), pq.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
                if missing := set(names) - set(file.schema_arrow.names):
                    raise InputError(f"{path} lacks it, though {parts[0].name} has it", column=min(missing))
                rows = chunk_rows(_numbers_a_row(file.metadata))
                for batch in file.iter_batches(rows, columns=names, use_threads=False):
                    yield {name: batch[name] for name in names}

    length = 0
    for path in parts:
        with _reading(path):
            length += pq.read_metadata(path).num_rows
    return Table(pq.read_schema(parts[0]).names, length, lambda names: numbered(chunks(names)))


def _reading(path: Path) -> Any:
    return reading(path, pa.ArrowException, OSError)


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
        return _from_columns(list(zip(table.column_names, table.columns, strict=True)))
    # pandas goes column by column, so that a column which Arrow cannot hold does no harm unless it is used.
    indexes = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return _from_columns([*frame.items(), *((name, frame.index.get_level_values(name)) for name in indexes)])


def _from_columns(named: list[tuple[Any, Any]]) -> Table:
    columns = {str(name): column for name, column in named}

    def chunks(names: list[str]) -> Iterator[dict[str, Cells]]:
        table = pa.table({name: as_cells(columns[name]) for name in names})
        rows = chunk_rows(table.nbytes // (8 * max(1, len(table))))
        for start in range(0, len(table), rows):
            yield {name: _whole(table[name].slice(start, rows)) for name in names}

    length = len(named[0][1]) if named else 0
    return Table([str(name) for name, _ in named], length, lambda names: numbered(chunks(names)))


def _whole(column: Any) -> Cells:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def as_cells(column: Any) -> Cells:
    """Values of mixed types become text, so that the one which does not belong is named like any bad cell."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return pa.array([None if value is None else str(value) for value in column], pa.string())
