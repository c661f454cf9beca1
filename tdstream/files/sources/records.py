"""JSON: a record a line, an array of records, a batch a line as RLlib writes them, or one object that holds a table.

Records are read as text, so that a stray value cannot change a column's type.
"""

import json
import re
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files import database
from tdstream.files.sources.arrays import from_mapping, gathered
from tdstream.files.sources.table import Cells, Table, TableRequest, chunk_rows, flattened, loose, numbered, opens
from tdstream.files.sources.text import DECOMPRESSORS, TextFile

_LINES = "newline_delimited"
_SAMPLE_RECORDS, _NESTING_RECORDS = 20_000, 2000
_KEYS = """SELECT key, count(*) FROM (SELECT unnest(json_keys(json)) AS key
    FROM (FROM read_json_objects(?, format = ?) LIMIT ?)) GROUP BY key ORDER BY key"""
_VALUES = "FROM read_json(?, format = ?, columns = ?, records = true, hive_partitioning = false)"
_NESTED_VALUES = "SELECT json_extract_string(json, $3) FROM read_json_objects($1, format = $2)"


@opens(".json", ".jsonl", ".ndjson", signature=b"{")
def open_json(path: Path, request: TableRequest) -> Table:
    text = TextFile(path, request)
    if text.head.lstrip().startswith("["):
        return _records(text, "array", request)
    with text.reading(RecursionError), text.open() as file:
        lines = filter(str.strip, file)
        first, second = _object(next(lines, "")), next(lines, "")
        if first and (
            first.get("type") in ("SampleBatch", "MultiAgentBatch") or (second and _is_batch(first, request))
        ):
            return _batches(text, first)
        if first is None and not (second and _object(second)):  # one object, over many lines
            with text.open() as whole, suppress(json.JSONDecodeError):
                first, second = json.load(whole), ""
    if isinstance(first, dict) and not second:
        return from_mapping(_columns_in(first, request), request)
    return _records(text, _LINES, request)


def _object(line: str) -> dict[str, Any] | None:
    with suppress(json.JSONDecodeError):
        if isinstance(value := json.loads(line), dict):
            return value
    return None


def _records(text: TextFile, layout: str, request: TableRequest) -> Table:
    file = [database.literal_path(_as_duckdb_reads(text, request)), layout]
    record_length = len(text.head) // max(1, len(re.findall(r"}\s*,?\s*{", text.head)))
    nested: dict[str, str] = {}  # JSON pointers, by name
    with suppress(ValueError, RecursionError):
        decoder, end = json.JSONDecoder(), 0
        for _ in range(_NESTING_RECORDS):  # the first may lack a part, or have null for its next state
            record, end = decoder.raw_decode(text.head, text.head.index("{", end))
            nested |= {name: f"/{name}" for name in flattened(record) if name not in record}

    def keys(records: int | None) -> dict[str, int]:
        """How many of the first records have each."""
        with _connected(text, layout) as connection:
            return dict(connection.execute(_KEYS, [*file, records]).fetchall())

    def chunks(names: list[str], most: int | None = None) -> Iterator[dict[str, Cells]]:
        rows, limit = chunk_rows(record_length // 8), f" LIMIT {most}" if most else ""  # any LIMIT leaves one thread
        with _connected(text, layout) as connection:
            if nested.keys().isdisjoint(names):
                records = connection.sql(_VALUES + limit, params=[*file, dict.fromkeys(names, "VARCHAR")])
                yield from (dict(zip(names, batch.columns, strict=True)) for batch in records.to_arrow_reader(rows))
                return
            pointers = [nested.get(name) or "/" + name.replace("~", "~0").replace("/", "~1") for name in names]
            for batch in connection.sql(_NESTED_VALUES + limit, params=[*file, pointers]).to_arrow_reader(rows):
                yield {name: pc.list_element(batch[0], place) for place, name in enumerate(names)}

    found = keys(_SAMPLE_RECORDS)
    # A flag may be written only where it is true, which may be far down.
    always = [loose(key) for key, records in found.items() if records == max(found.values())]
    flag = request.columns.terminated
    has_endings = flag is False or any(re.match("termin|done", key) or key == loose(flag or "") for key in always)
    if not has_endings or not set(map(loose, request.named)) <= set(map(loose, [*found, *nested])):
        found = keys(None)
    names = [key for key in found if not any(name.startswith(f"{key}/") for name in nested)] + list(nested)
    return Table(
        names,
        text.size // max(1, record_length),
        lambda names: numbered(chunks(names), first=1),
        head_chunks=lambda names: numbered(chunks(names, _SAMPLE_RECORDS), first=1),
        textual=True,
        guessed_encoding=text.guessed_encoding,
    )


def _as_duckdb_reads(text: TextFile, request: TableRequest) -> Path:
    """It takes UTF-8 with no byte order mark, plain or in two kinds of compression. All else is copied."""
    suffix = text.path.suffix
    if text.is_utf8 and not text.has_mark and (suffix in (".gz", ".zst") or suffix.lower() not in DECOMPRESSORS):
        return text.path
    copy = request.scratch() / "utf-8.json"
    with text.reading(), text.open() as file, copy.open("w", encoding="utf-8") as target:
        shutil.copyfileobj(file, target)
    return copy


@contextmanager
def _connected(text: TextFile, layout: str) -> Iterator[Any]:
    import duckdb

    with text.reading(duckdb.Error), database.connect() as connection:
        try:
            yield connection
        except (duckdb.Error, OSError):
            if layout == _LINES:  # DuckDB's own line number is only approximate
                deque(_lines(text), 0)
            raise


def _lines(text: TextFile) -> Iterator[dict[str, Any]]:
    with text.open() as file:
        for row, line in enumerate(file, 1):
            try:
                value = json.loads(line) if line.strip() else {}
            except json.JSONDecodeError as error:
                raise InputError(f"this is not valid JSON ({error.msg}): {line.strip()[:80]!r}", row=row) from None
            if not isinstance(value, dict):
                raise InputError(f"expected a JSON object, got {line.strip()[:80]!r}", row=row)
            yield from [value] if value else []
        if file.newlines == "\r":
            raise InputError(f"the lines of {text.path} end in a carriage return alone: save it with LF or CRLF")


def _is_batch(line: dict[str, Any], request: TableRequest) -> bool:
    """A line with several rewards for its one signal holds several steps."""
    rewards = [line.get(name) for name in request.columns.named().get("reward", ["reward", "rewards"])]
    return not request.schema.signals and any(isinstance(values, list) and len(values) > 1 for values in rewards)


def _batches(text: TextFile, first: dict[str, Any]) -> Table:
    if first.get("type") == "MultiAgentBatch":
        raise InputError(f"{text.path.name} holds RLlib's multi-agent batches: write one policy's SampleBatch a line")

    def arrays(names: list[str]) -> Iterator[dict[str, Array]]:
        with text.reading(ValueError):
            for number, batch in enumerate(map(flattened, _lines(text)), 1):
                steps = max((len(value) for value in batch.values() if isinstance(value, list)), default=0)
                batch.setdefault("line", number)
                yield {name: _batch_column(batch.get(name), steps, number, name) for name in names}

    names = list(flattened(first) | {"line": 0})
    length = len(next((v for v in first.values() if isinstance(v, list)), ())) * text.size // len(json.dumps(first))
    return Table(names, length, lambda names: numbered(gathered(arrays(names), names)), textual=True)


def _batch_column(values: Any, steps: int, batch: int, name: str) -> Array:
    if isinstance(values, int | str):  # a label for the whole line, or a pickle, which its first characters give away
        return np.full(steps, values[:200] if isinstance(values, str) else values)
    if not isinstance(values, list) or len(values) != steps:
        raise InputError(f"batch {batch} does not have one for each of its {steps} steps", column=name)
    return np.array(values)


def _columns_in(document: dict[str, Any], request: TableRequest) -> dict[str, Any]:
    """The table in an object: records under a key, a list a column, or one of pandas' orients."""
    flat = flattened(document)
    lists = {
        name: value
        for name, value in flat.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and any(request.merit(value[0]))
    }
    if (wanted := request.columns.table or (len(lists) == 1 and next(iter(lists)))) in lists:
        return _by_column(lists[str(wanted)])
    if lists:
        raise InputError(f'the records may be under {" or ".join(lists)}: add table = "..." to [columns]')
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        return _by_column([dict(zip(document["columns"], row, strict=False)) for row in document["data"]])
    values = list(document.values())
    if all(isinstance(value, dict) for value in values):
        if not any(request.merit(document)):
            return _by_column(values)
        return {name: [column.get(index) for index in values[0]] for name, column in document.items()}
    used = [value for name, value in flat.items() if any(request.merit([name.partition("/")[0]]))]
    return flat if used and all(isinstance(value, list) for value in used) else _by_column([document])


def _by_column(records: list[Any]) -> dict[str, Any]:
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(f"expected a JSON object, got {record!r:.80}", row=row)
    if any(isinstance(value, dict) for record in records[:1] for value in record.values()):
        records = list(map(flattened, records))
    return {name: [record.get(name) for record in records] for name in dict.fromkeys(chain.from_iterable(records))}
