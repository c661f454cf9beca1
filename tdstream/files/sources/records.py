"""JSON Lines, or one JSON array of objects. Every value is read as text, so a stray one cannot change a type."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from tdstream.errors import InputError
from tdstream.files import database
from tdstream.files.sources.delimited import Head, open_text
from tdstream.files.sources.table import Cells, Request, Table, chunk_rows, fold, numbered, opens, reading

_LINES = "newline_delimited"
_SAMPLE_RECORDS = 20_000
_KEYS = "SELECT DISTINCT unnest(json_keys(json)) FROM (FROM read_json_objects(?, format = ?) LIMIT ?) ORDER BY 1"
_VALUES = "FROM read_json(?, format = ?, columns = ?, records = true, hive_partitioning = false)"


@opens(".jsonl", ".ndjson", ".json")
def open_json(path: Path, request: Request) -> Table:
    head = Head(path)
    layout = "array" if "".join(head.lines[:5]).lstrip().startswith("[") else _LINES
    file = [database.literal_path(path), layout]

    def keys(records: int | None) -> list[str]:
        with _connected(path, layout) as connection:
            return [key for (key,) in connection.execute(_KEYS, [*file, records]).fetchall()]

    def chunks(names: list[str]) -> Iterator[dict[str, Cells]]:
        with _connected(path, layout) as connection:
            records = connection.sql(_VALUES, params=[*file, dict.fromkeys(names, "VARCHAR")])
            for batch in records.to_arrow_reader(chunk_rows(head.line_length // 8)):
                yield dict(zip(names, batch.columns, strict=True))

    names = keys(_SAMPLE_RECORDS)
    if not set(map(fold, request.named)) <= set(map(fold, names)):  # a flag may be written only where it is true
        names = keys(None)
    return Table(names, head.total_lines, lambda names: numbered(chunks(names), first=1), textual=True)


@contextmanager
def _connected(path: Path, layout: str) -> Iterator[Any]:
    import duckdb

    with reading(path, duckdb.Error, OSError), database.connect() as connection:
        try:
            yield connection
        except (duckdb.Error, OSError):
            if layout == _LINES:
                _name_the_bad_line(path)  # DuckDB's own line number is only approximate
            raise


def _name_the_bad_line(path: Path) -> None:
    with open_text(path) as file:
        for row, line in enumerate(file, 1):
            try:
                if line.strip() and not isinstance(orjson.loads(line), dict):
                    raise InputError(f"expected a JSON object, got {line.strip()[:80]!r}", row=row)
            except orjson.JSONDecodeError as error:
                raise InputError(f"this is not valid JSON ({error.msg}): {line.strip()[:80]!r}", row=row) from None
        if file.newlines == "\r":
            raise InputError(f"the lines of {path} end in a carriage return alone: save it with LF or CRLF line ends")
