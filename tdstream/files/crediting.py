"""Totals the value that rows add, for each player, campaign or other group."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.numbers import flags
from tdstream.data.arrow.text import as_numpy, is_blank, is_text, plain, trimmed, without
from tdstream.data.frames import aligned
from tdstream.data.labels import is_missing
from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.estimators.added import GroupTotals, Moves
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.tables import as_arrow, by_signal, library_of, like
from tdstream.files.parser import cell_of
from tdstream.files.reader import OnProgress, SourceReader
from tdstream.files.rows import NamedArrays, take
from tdstream.files.scoring import RowStore, every_row, moves_of, reader_for
from tdstream.files.sources.table import Cells, Table
from tdstream.files.spill import Spool
from tdstream.files.verbatim import Numbering, conformed, found_in, settled, with_periods
from tdstream.numerics.jackknife import DEFAULT_LEVEL
from tdstream.numerics.totals import check_level

_NUMBERS_A_PASS = 1 << 23
_EXACT_DIGITS = 15  # longer ids would round to the same float


def credit(
    estimate: Estimate,
    log: Any,
    spec: Any = None,
    *,
    by: str | Sequence[str],
    where: Any = None,
    level: float = DEFAULT_LEVEL,
    progress: OnProgress | None = None,
) -> Any:
    """A row for each group, best first, with `count`, `added`, `low`, `high` and `unscored`.

        tdstream.credit(estimate, log, spec, by="player", where={"lost": False})

    The interval is for what those same rows would add up to if the values were exact. `where` keeps only some rows: it
    gives columns the value or the values that they must have, or it is true or false for each row.
    """
    check_level(level)
    reader, where = reader_for(estimate, log, spec, progress), aligned(where, log, "where")
    with ExitStack() as cleanup:
        store = RowStore(reader.table.length, cleanup)
        keys, sizes, length = _grouped(reader, [by] if isinstance(by, str) else list(by), where, store)
        groups = store.all(0, length)["group"]
        own = _own_cells(log, keys, groups) if library_of(log) == "pandas" else {}
        steps: Iterable[NamedArrays] = _steps(estimate, reader, groups)
        # Each group needs a number for each of its features, so very many groups take several passes.
        passes = np.cumsum(GroupTotals.numbers(estimate, sizes)) // _NUMBERS_A_PASS
        edges = [0, *(1 + np.flatnonzero(np.diff(passes))).tolist(), len(sizes)]
        steps = cleanup.enter_context(Spool(steps)) if len(edges) > 2 else steps
        parts = [_totals(estimate, steps, range(*ends), level) for ends in pairwise(edges)]
    counts, added, low, high = map(np.concatenate, zip(*parts, strict=True))
    answers = {"count": counts} | by_signal(reader.schema, {"added": added, "low": low, "high": high})
    table = as_arrow(answers | {"unscored": sizes - counts})
    for place, (name, column) in enumerate(zip(keys.column_names, keys.columns, strict=True)):
        table = table.add_column(place, f"by_{name}" if name in table.column_names else name, column)
    totals = like(log, table.take(order := np.argsort(-added[:, 0], kind="stable")))
    for place, name in enumerate(keys.column_names):
        if name in own:
            totals.isetitem(place, own[name].take(order))
    return totals


def _own_cells(frame: Any, keys: Any, groups: Array) -> dict[str, Any]:
    """A pandas frame's own cell for each group, where the key lost its type: categories, and what is read as text."""
    columns = {name: frame[name].array for name in keys.column_names if name in frame}
    columns = {name: each for name, each in columns.items() if hasattr(each, "categories") or is_text(keys[name])}
    members = np.zeros(len(keys) + 1, np.int64)  # the last is for rows in no group
    if columns:
        members[groups] = np.arange(len(groups))
    own = {name: column.take(members[:-1]) for name, column in columns.items()}
    return {
        name: cells
        for name, cells in own.items()
        if hasattr(cells, "categories") or not any(isinstance(cell, str) for cell in cells)
    }


def _grouped(reader: SourceReader, by: list[str], where: Any, store: RowStore) -> tuple[Any, Array, int]:
    """Stores each row's group, or -1. Returns the groups' keys and sizes, and the count of rows."""
    table, is_mask = reader.table, not (where is None or isinstance(where, Mapping))
    if not (by := list(dict.fromkeys(found_in(table.names, name, "by") for name in by))):
        raise InputError("by must name one or more columns")
    wanted = {} if is_mask else {found_in(table.names, name, "where"): each for name, each in (where or {}).items()}
    mask = _as_mask(where) if is_mask else None
    own, joint = [Numbering() for _ in by], [Numbering() for _ in by[1:]]
    sizes, start = np.zeros(0, np.int64), 0
    with table.naming_files():
        wanted = {name: _cells_meant(table, name, values) for name, values in wanted.items()}
        for cells, rows in table.scan(list(dict.fromkeys([*by, *wanted]))):
            kept = np.ones(len(rows), bool) if mask is None else mask[start : start + len(rows)].copy()
            kept.resize(len(rows), refcheck=False)
            for name, values in wanted.items():
                with cell_of(name, rows):
                    kept &= as_numpy(pc.is_in(_labels(cells[name]).cast(values.type), values))
            groups, keys = np.full(len(rows), -1, np.int32), []
            for name, numbering in zip(by, own, strict=True):
                with cell_of(name, rows):
                    keys.append(numbering(_labels(cells[name]).filter(kept)))
            numbers = keys[0]
            for more, numbering in zip(keys[1:], joint, strict=True):
                numbers = numbering(pa.array(numbers.astype(np.int64) << 32 | more))
            groups[kept], counts = numbers, np.bincount(numbers, minlength=len(sizes))
            counts[: len(sizes)] += sizes
            store.put(np.arange(start, start + len(rows)), {"group": groups})
            sizes, start = counts, start + len(rows)
    if mask is not None and len(mask) != start:
        raise InputError(f"where has {len(mask):,} rows, and the log has {start:,}")
    if not len(sizes):
        raise InputError("no row of the log matches where")
    numbers, columns = np.arange(len(sizes)), list[Cells]()
    for numbering, pairs in zip(own[:0:-1], joint[::-1], strict=True):
        numbers, last = np.divmod(as_numpy(pairs.values)[numbers], 1 << 32)
        columns.insert(0, numbering.values.take(last))
    found = pa.table([own[0].values.take(numbers), *columns], names=by)
    return conformed(found, settled([found], False)) if table.textual else with_periods(found, table), sizes, start


def _as_mask(where: Any) -> Array:
    mask = np.asarray(where)
    if mask.dtype != bool or mask.ndim != 1:
        raise InputError('where must be true or false for each row, or name columns as in {"lost": False}')
    return mask


def _cells_meant(table: Table, name: str, values: Any) -> Cells:
    """A value means the cells that are spelled as it is. If there are none, False also means no, and 1000 means 1e3."""
    seen = Numbering()
    for cells, rows in table.scan([name]):
        with cell_of(name, rows):
            seen(_labels(cells[name]))
    distinct, meant = seen.values, np.zeros(len(seen.values), bool)
    for value in values if isinstance(values, Iterable) and not isinstance(values, str) else [values]:
        word = "" if is_missing(value) else str(getattr(value, "start_time", value)).strip()  # of a period
        is_flag = word.lower() in ("true", "false") or pa.types.is_boolean(distinct.type)
        try:
            exact = _spelled_as(distinct, word, is_flag)
            meant |= exact if exact.any() else _read_as(distinct, word, is_flag)
        except (pa.ArrowException, InputError):
            raise InputError(f"where asks for {value!r:.60}, which is not of its kind", column=name) from None
    return distinct.filter(meant)


def _labels(cells: Cells) -> Cells:
    return trimmed(cells) if is_text(cells := plain(cells)) else cells


def _spelled_as(cells: Cells, word: str, is_flag: bool) -> Array:
    if not word:
        return as_numpy(cells.is_null(nan_is_null=True))
    text = cells.cast(pa.string())
    text, word = (pc.utf8_lower(text), word.lower()) if is_flag else (text, word)
    whole = word.removesuffix(".0")  # a column with a gap is often saved as floats
    return as_numpy(pc.is_in(text, pa.array([whole, f"{whole}.0"] if whole.lstrip("-").isdigit() else [word])))


def _read_as(cells: Cells, word: str, is_flag: bool) -> Array:
    if not word:
        return is_blank(cells)
    if is_flag:
        is_wanted, raised, blank = flags(pa.array([word]))[0], flags(cells), as_numpy(cells.is_null(nan_is_null=True))
        # Where only the raised flags are written, the blanks are the others.
        return raised if is_wanted else ~raised & (~blank if (~raised & ~blank).any() else True)
    if pa.types.is_temporal(cells.type):
        return as_numpy(pc.is_in(cells, pa.array([word]).cast(cells.type)))
    is_number = len(word) <= _EXACT_DIGITS or pa.types.is_floating(cells.type)
    return as_numpy(pc.and_(cells.is_valid(), without(cells, [word] * is_number).is_null()))


def _steps(estimate: Estimate, reader: SourceReader, groups: Array) -> Iterator[NamedArrays]:
    for rows in every_row(estimate, reader):
        group = groups[rows["index"]]
        kept = np.flatnonzero((group >= 0) & ~(rows["idle"] | rows.get("silent", False)))
        if len(kept):
            yield moves_of(estimate, reader, take(rows, kept))._asdict() | {"group": group[kept]}


def _totals(estimate: Estimate, steps: Iterable[NamedArrays], groups: range, level: float) -> tuple[Array, ...]:
    totals = GroupTotals(estimate, len(groups))
    for rows in steps:
        if not (inside := (groups.start <= rows["group"]) & (rows["group"] < groups.stop)).all():
            rows = take(rows, np.flatnonzero(inside))
        totals.add(rows.pop("group") - groups.start, Moves(**rows))
    below, above = totals.margins(level)
    return totals.counts, totals.added, totals.added - below, totals.added + above
