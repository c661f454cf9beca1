"""Arrow tables as files for other programs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from tdstream.data.arrow.text import is_of_pandas, is_text, plain
from tdstream.data.atomic import replacing
from tdstream.data.words import FORMULA
from tdstream.errors import InputError

Target = str | os.PathLike[str]
Writer = Callable[[Iterator[Any], Path], None]

_NUMBER = r"^\s*[-+]\p{Sc}?[\d.,' ]*\d([eE][-+]?\d+)? ?[%\p{Sc}]?\s*$"


def writer_for(path: Target) -> Writer:
    if (writer := WRITERS.get(Path(path).suffix.lower())) is None:
        raise InputError(f"cannot tell what to write to {path}: end its name with one of {', '.join(WRITERS)}")
    return writer


def write(tables: Iterator[Any], path: Target) -> None:
    """An older file of that name stays whole until the new one is."""
    with replacing(path) as draft:
        writer_for(path)(tables, draft)


def _inert(text: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. After an apostrophe, it stays text."""
    is_live = pc.match_substring_regex(text, f"^({FORMULA})")
    if not pc.any(is_live).as_py():
        return text
    is_live = pc.and_not(is_live, pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(is_live, pc.binary_join_element_wise("'", text, ""), text)


def _as_cells(column: Any) -> Any:
    cells = plain(column.combine_chunks())
    if pa.types.is_nested(cells.type):
        return pa.array([each if each is None else _json(each).decode() for each in cells.to_pylist()], pa.string())
    return _inert(cells) if is_text(cells) else cells


def _json(value: Any, option: int | None = None) -> bytes:
    return orjson.dumps(value, str, option)


def _write_delimited(separator: str, tables: Iterator[Any], path: Path) -> None:
    with path.open("wb") as file:
        for place, table in enumerate(tables):
            safe = pa.table(list(map(_as_cells, table.columns)), names=_inert(pa.array(table.column_names)).to_pylist())
            pyarrow.csv.write_csv(safe, file, pyarrow.csv.WriteOptions(include_header=not place, delimiter=separator))


def _spelled(table: Any, needs_it: Callable[[Any], bool]) -> Any:
    """With text in place of the columns of some types."""
    for place, field in enumerate(table.schema):
        if needs_it(field.type):
            table = table.set_column(place, field.name, plain(table[place].combine_chunks()))
    return table


def _write_jsonl(tables: Iterator[Any], path: Path) -> None:
    with path.open("wb") as file:
        for table in tables:
            file.writelines(
                _json(record, orjson.OPT_APPEND_NEWLINE) for record in _spelled(table, is_of_pandas).to_pylist()
            )


def _write_parquet(tables: Iterator[Any], path: Path) -> None:
    # Parquet has no categories but of plain values.
    tables = (_spelled(table, lambda kind: pa.types.is_dictionary(kind) and is_of_pandas(kind)) for table in tables)
    first = next(tables)
    labels = [field.name for field in first.schema if field.type == pa.string()]
    with pq.ParquetWriter(path, first.schema, use_dictionary=labels) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


WRITERS: dict[str, Writer] = {
    ".csv": partial(_write_delimited, ","),
    ".tsv": partial(_write_delimited, "\t"),
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}
