"""The one path from a file or a data frame to transitions."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.columns import COLUMNS
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import FormatError, InputError, SpecError
from tdstream.files.cells.numbers import numbers
from tdstream.files.episodes import closed, linked, with_counted_states, with_endings
from tdstream.files.order import in_order, is_chronological
from tdstream.files.parser import RowParser
from tdstream.files.roles import EXPORT_MARK, EXPORT_VERSION, Roles, assign_roles, request_for, state_roles
from tdstream.files.rows import NamedArrays, Scan, ahead, count
from tdstream.files.silence import with_silence
from tdstream.files.sources import open_table
from tdstream.files.sources.table import Table
from tdstream.files.spill import Spool, sort
from tdstream.mapping import ColumnMapping, Silence
from tdstream.spec import Spec, load_spec

OnProgress = Callable[[float], None]  # told of each further share of the job that is done


def read(source: Any, spec: Any) -> Iterator[Transitions]:
    """The transitions in a file, a data frame or a dict of arrays, in checked batches.

    `spec` is a path, a dict or a Spec. A bad cell raises InputError when reading reaches it.
    """
    log = LogReader(source, load_spec(spec))
    return map(log.checked, log.batches())


def read_states(source: Any, schema: Schema, columns: ColumnMapping | None = None) -> Array:
    """The states in a file, one a row, ready for a query."""
    columns = columns or ColumnMapping()
    table = open_table(source, request_for(columns, schema))
    parser = RowParser(table, state_roles(table.names, columns), columns, schema)
    return np.concatenate([rows["state"] for rows in parser.scan()])


class NumberedBatch(NamedTuple):
    transitions: Transitions
    row_numbers: Array


@dataclass
class ReadSummary:
    """What a log came to, for checking that it was read as meant."""

    rows: int = 0
    transitions: int = 0
    terminated: int = 0
    truncated: int = 0
    caution: str | None = None


class LogReader:
    """A source, read as a spec says. Opening checks the columns; `batches` reads the rows."""

    def __init__(self, source: Any, spec: Spec, progress: OnProgress | None = None) -> None:
        self._table = open_table(source, request_for(spec.columns, spec.schema))
        self._columns = ColumnMapping(decimal=".") if _is_export(self._table) else spec.columns
        self.roles = assign_roles(self._table.names, self._columns, spec.schema)
        self.summary = ReadSummary(caution=_caution(self.roles, self._columns))
        self._parser = RowParser(self._table, self.roles, self._columns, spec.schema)
        self._spec, self._progress = spec, progress

    def batches(self) -> Iterator[NumberedBatch]:
        """Not yet checked against the shape, which a model does anyway."""
        return ahead(self._batches())

    def checked(self, batch: NumberedBatch) -> Transitions:
        with self.naming(batch):
            return self._spec.schema.check(batch.transitions)

    def naming(self, batch: NumberedBatch) -> AbstractContextManager[None]:
        """Within this, an InputError about the batch names the file's row and column."""
        return self._parser.naming(batch.row_numbers)

    def _batches(self) -> Iterator[NumberedBatch]:
        with ExitStack() as cleanup:
            scan: Scan = self._scan
            if self._table.textual and self._needs_order and {"time", "trajectory"} & set(self.roles):
                spool = cleanup.enter_context(Spool(self._scan(None)))  # parse once for several passes
                scan = partial(_replay, spool)
            yield from map(self._batch, filter(count, self._steps(scan)))
        if not self.summary.transitions:
            cure = "a row needs a next state, a later row in its trajectory, or a terminated flag"
            cure = "all lie within silence.every of the end of observation" if self._columns.silence else cure
            raise InputError(f"the {self.summary.rows:,} rows hold no transition: {cure}")

    def _scan(self, wanted: Collection[str] | None) -> Iterator[NamedArrays]:
        """All the roles are read just once, so that is the pass to count."""
        for rows in self._parser.scan(wanted):
            if wanted is None:
                self.summary.rows += count(rows)
                if self._progress:
                    self._progress(count(rows) / max(1, self._table.length))
            yield rows

    @property
    def _needs_successors(self) -> bool:
        return "next_state" not in self.roles or self._columns.time_unit is not None

    @property
    def _needs_order(self) -> bool:
        return self._needs_successors or bool(self._columns.time_limit or {"time", "start"} & set(self.roles))

    def _steps(self, scan: Scan) -> Iterator[NamedArrays]:
        columns = self._columns
        ticks_in_unit = self._parser.clock.ticks_in(columns.time_unit) if columns.time_unit else None
        rows = in_order(scan, self.roles) if self._needs_order else scan(None)
        rows = with_endings(rows, self.roles, columns.time_limit)
        if columns.state_by_count:
            rows = with_counted_states(rows, self._states("state_by_count", columns.state_by_count))
        if columns.silence and ticks_in_unit:
            every, until = columns.silence.every * ticks_in_unit, self._observed_until(columns.silence, scan)
            rows = with_silence(rows, every, self._states("silence.states", columns.silence.states), until)
        rows = map(closed, rows)
        if self._needs_successors:
            rows = linked(rows, ticks_in_unit)
        # Forgetting goes by order of arrival, and a log sorted by customer arrives in the wrong one.
        forgets = columns.time_unit and any(model.options.half_life for model in self._spec.models.values())
        if forgets and (columns.silence or not is_chronological(scan(["time"]))):
            rows = sort(rows, ["time"])
        return rows

    def _states(self, key: str, listed: list[Any]) -> Array:
        try:
            return np.concatenate([self._spec.schema.check_states([state]) for state in listed])
        except InputError as error:
            raise SpecError(f"columns.{key}: {error.problem}") from None

    def _observed_until(self, silence: Silence, scan: Scan) -> float:
        if silence.until is None:
            return float(max(rows["time"].max() for rows in scan(["time"])))
        return self._parser.clock.moment(silence.until)

    def _batch(self, rows: NamedArrays) -> NumberedBatch:
        self.summary.transitions += count(rows)
        self.summary.terminated += int(np.count_nonzero(rows["terminated"]))
        self.summary.truncated += int(np.count_nonzero(rows["truncated"]))
        roles = [role for role in COLUMNS if role in rows and (role != "trajectory" or role in self.roles)]
        return NumberedBatch(Transitions(**{role: rows[role] for role in roles}), rows["row"])


def _replay(spool: Spool, _roles: Collection[str] | None) -> Iterator[NamedArrays]:
    return iter(spool)


def _caution(roles: Roles, columns: ColumnMapping) -> str | None:
    """Two kinds of log are read by the rules and may yet not be read as meant."""
    if "terminated" in roles or columns.time_limit or columns.silence:
        return None
    if "start" in roles:
        return "No episode counts as terminated. If those that end early did terminate, add time_limit to [columns]."
    if columns.time_unit and "trajectory" in roles:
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
