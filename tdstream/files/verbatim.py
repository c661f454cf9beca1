"""A log's own columns, to be handed back with answers beside them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.text import is_text, plain
from tdstream.errors import InputError
from tdstream.files.sources.table import Cells, Table, loose

# Only what loses nothing as a number: not 007, nor an id too long for a float.
_WHOLE = r"^(0|-?[1-9]\d{0,17})$"
_DECIMAL = r"^-?((0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?)$"


def column_names(table: Table) -> list[str]:
    """Without the arrays that have no row for each step, such as a buffer's `pos`."""
    names = list(filter(None, table.names))
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise InputError("several columns have this name, and all would be handed back: rename one", column=name)
    if table.textual or _can_read(table, names):
        return names
    longest = max(names, key=lambda name: len(table.head([name]).rows) if _can_read(table, [name]) else 0)
    return [name for name in names if _can_read(table, [longest, name])]


def _can_read(table: Table, names: list[str]) -> bool:
    with suppress(InputError):
        return len(set(map(len, table.head(names).cells.values()))) == 1
    return False


def tables_of(table: Table, names: list[str]) -> Iterator[Any]:
    with table.naming_files():
        for chunk in table.scan(names):
            yield with_periods(pa.table([chunk.cells[name] for name in names], names=names), table)


def with_periods(cells: Any, source: Table) -> Any:
    """A table's Periods are scanned as the times at which they start, and here become Periods again."""
    for place, name in enumerate(cells.column_names):
        if name in source.periods:
            cells = cells.set_column(place, name, pa.array(cells[name].to_pandas().dt.to_period(source.periods[name])))
    return cells


def settled(tables: Iterable[Any], reads_points: bool) -> Any:
    """The one schema that all these fit. A file of nothing but text has its columns of plain numbers typed as such."""
    kinds: dict[str, Any] = {}
    for table in tables:
        is_untyped = all(map(is_text, table.columns))
        for name, column in zip(table.column_names, table.columns, strict=True):
            kind = _spelled(column, reads_points) if is_untyped else column.type
            kinds[name] = _common(kinds.get(name, kind), kind)
    return pa.schema(kinds)


def _spelled(text: Cells, reads_points: bool) -> Any:
    if text.null_count == len(text):
        return pa.null()
    for pattern, kind in [(_WHOLE, pa.int64()), (_DECIMAL, pa.float64())][: 1 + reads_points]:
        if all(pc.all(pc.match_substring_regex(part, pattern), min_count=0).as_py() for part in (text[:64], text)):
            return pa.string() if kind == pa.float64() and _would_merge(text) else kind
    return pa.string()


def _would_merge(text: Cells) -> bool:
    """Versions 1.1 and 1.10 are two."""
    padded = text.filter(pc.ends_with(text, "0"))
    padded = pc.unique(padded.filter(pc.match_substring_regex(padded, r"\.\d*[1-9]0+$")))
    return bool(len(padded) and pc.any(pc.is_in(text, pc.utf8_rtrim(padded, "0"))).as_py())


def _common(one: Any, other: Any) -> Any:
    if one == other:
        return one
    with suppress(pa.ArrowException):
        both = [pa.schema({"": kind}) for kind in (one, other)]
        return pa.unify_schemas(both, promote_options="permissive").types[0]
    return pa.string()


def conformed(table: Any, schema: Any) -> Any:
    columns = [
        column
        if column.type == kind
        else pa.nulls(len(column), kind)
        if column.null_count == len(column)
        else column.cast(kind, safe=False)
        for column, kind in zip(table.columns, schema.types, strict=True)
    ]
    return pa.table(columns, schema=schema)


class Numbering:
    """Numbers the distinct values of one column, in order of appearance, across chunks."""

    def __init__(self) -> None:
        self.values = pa.nulls(0)

    def __call__(self, cells: Cells) -> Any:
        encoded = pc.dictionary_encode(plain(cells), null_encoding="encode")
        kind = _common(self.values.type, encoded.dictionary.type)
        known, distinct = self.values.cast(kind), encoded.dictionary.cast(kind)
        self.values = pa.concat_arrays([known, distinct.filter(pc.invert(pc.is_in(distinct, known)))])
        return pc.index_in(distinct, self.values).take(encoded.indices).to_numpy()


def found_in(names: Sequence[str], wanted: str, purpose: str) -> str:
    for name in (wanted, *names):
        if name in names and loose(name) == loose(str(wanted)):
            return name
    raise InputError(f"{purpose} names {wanted!r}, but the log has only {', '.join(names[:30])}")
