"""The one path from a file or a data frame to transitions."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tdstream.columns import Columns, Silence
from tdstream.core.shape import Shape
from tdstream.core.transitions import COLUMNS, Array, Transitions
from tdstream.errors import FormatError, InputError, SpecError
from tdstream.files.cells.numbers import numbers
from tdstream.files.episodes import closed, with_endings
from tdstream.files.layout import Layout, lay_out, lay_out_states, named
from tdstream.files.linking import linked
from tdstream.files.order import in_order, is_chronological
from tdstream.files.parser import Parser
from tdstream.files.rows import Rows, count
from tdstream.files.silence import with_silence
from tdstream.files.sorting import sort
from tdstream.files.sources import open_table
from tdstream.files.sources.table import Table
from tdstream.files.usual import EXPORT_MARK, EXPORT_VERSION
from tdstream.spec import Spec, load_spec

Progress = Callable[[float], None]  # told of each further share of the job that is done
Item = TypeVar("Item")


def read(source: Any, spec: Any) -> Iterator[Transitions]:
    """The transitions in a file, a data frame or a dict of arrays, in checked batches.

    `spec` is a path, a dict or a Spec. A bad cell raises InputError when reading reaches it.
    """
    return (batch.transitions for batch in Log(source, load_spec(spec)).batches())


def read_states(source: Any, shape: Shape, columns: Columns | None = None) -> Array:
    """The states in a file, one a row, ready for a query."""
    columns = columns or Columns()
    table = open_table(source, columns.state or [], None)
    parser = Parser(table, lay_out_states(table.names, columns), columns, shape)
    return np.concatenate([rows["state"] for rows in parser.scan()])


class Batch(NamedTuple):
    transitions: Transitions
    row_numbers: Array


@dataclass
class Summary:
    """What a log came to, for checking that it was read as meant."""

    rows: int = 0
    transitions: int = 0
    terminated: int = 0
    truncated: int = 0
    caution: str | None = None


class Log:
    """A source, read as a spec says. Opening checks the columns; `batches` reads the rows."""

    def __init__(self, source: Any, spec: Spec, progress: Progress | None = None) -> None:
        expected = [name for names in named(spec.columns).values() for name in names] + (spec.rewards or [])
        self._table = open_table(source, expected, spec.columns.header)
        self.columns = Columns(decimal=".") if _is_export(self._table) else spec.columns
        self.layout = lay_out(self._table.names, self.columns, spec.shape)
        self._parser = Parser(self._table, self.layout, self.columns, spec.shape)
        self._spec, self._progress = spec, progress
        self.summary = Summary(caution=_caution(self.layout, self.columns))

    def batches(self) -> Iterator[Batch]:
        """The next batch is read on another thread while the caller works on this one."""
        return _ahead(self._checked(rows) for rows in self._steps() if count(rows))

    def naming(self, batch: Batch) -> AbstractContextManager[None]:
        """Within this, an InputError about the batch names the file's row and column."""
        return self._parser.naming(batch.row_numbers)

    def _steps(self) -> Iterator[Rows]:
        columns, parser = self.columns, self._parser
        needs_linking = "next_state" not in self.layout or columns.time_unit
        needs_order = needs_linking or columns.time_limit or {"time", "start"} & set(self.layout)
        rows = self._counted(in_order(parser) if needs_order else parser.scan())
        rows = with_endings(rows, self.layout, columns.time_limit)
        ticks_in_unit = parser.clock.ticks_in(columns.time_unit) if columns.time_unit else None
        if columns.silence and ticks_in_unit:
            rows = self._with_silence(rows, columns.silence, ticks_in_unit)
        rows = map(closed, rows)
        if needs_linking:
            rows = linked(rows, ticks_in_unit)
        # Forgetting goes by order of arrival, and a log sorted by customer arrives in the wrong one.
        forgets = columns.time_unit and any(model.half_life for model in self._spec.models.values())
        if forgets and (columns.silence or not is_chronological(parser.scan(["time"]))):
            rows = sort(rows, ["time"])
        yield from rows
        if not self.summary.transitions:
            raise InputError(
                f"the {self.summary.rows:,} rows hold no transition: a row needs a next state, a later row in its"
                " trajectory, or a terminated flag"
                + (", and must be observed for silence.every" if columns.silence else "")
            )

    def _counted(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in chunks:
            self.summary.rows += count(rows)
            if self._progress:
                self._progress(count(rows) / max(1, self._table.length))
            yield rows

    def _with_silence(self, chunks: Iterable[Rows], silence: Silence, ticks_in_unit: float) -> Iterator[Rows]:
        try:
            states = np.concatenate([self._spec.shape.check_states([state]) for state in silence.states])
        except InputError as error:
            raise SpecError(f"columns.silence.states: {error.problem}") from None
        if silence.until is None:
            until = max(rows["time"].max() for rows in self._parser.scan(["time"]))
        else:
            until = self._parser.clock.moment(silence.until)
        return with_silence(chunks, silence.every * ticks_in_unit, states, until)

    def _checked(self, rows: Rows) -> Batch:
        roles = [role for role in COLUMNS if role in rows and (role != "trajectory" or role in self.layout)]
        with self._parser.naming(rows["row"]):
            transitions = self._spec.shape.check(Transitions(**{role: rows[role] for role in roles}))
        self.summary.transitions += len(transitions)
        self.summary.terminated += int(np.count_nonzero(rows["terminated"]))
        self.summary.truncated += int(np.count_nonzero(rows["truncated"]))
        return Batch(transitions, rows["row"])


def _caution(layout: Layout, columns: Columns) -> str | None:
    """Two kinds of log are read by the rules and may yet not be read as meant."""
    if "terminated" in layout or columns.time_limit or columns.silence:
        return None
    if "start" in layout:
        return "No episode counts as terminated. If those that end early did terminate, add time_limit to [columns]."
    if columns.time_unit and "trajectory" in layout:
        return (
            "The time after each trajectory's last row counts for nothing. If it was observed, as with customers who"
            " stop buying, values are overstated: add [columns.silence]."
        )
    return None


def _is_export(table: Table) -> bool:
    """Exported transitions describe themselves, whatever `[columns]` says about the user's own files."""
    if EXPORT_MARK not in table.names:
        return False
    if (version := numbers(next(table.scan([EXPORT_MARK])).cells[EXPORT_MARK])[0]) > EXPORT_VERSION:
        raise FormatError(f"this export has format {version:g}, and this release reads {EXPORT_VERSION}: upgrade")
    return True


def _ahead(items: Iterator[Item]) -> Iterator[Item]:
    with ThreadPoolExecutor(1, "tdstream-read") as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
