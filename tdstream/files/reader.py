"""The one path from a file or a data frame to transitions."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.arrow.numbers import Numbers
from tdstream.data.bounds import Bounds
from tdstream.data.columns import COLUMNS
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import FormatError, InputError
from tdstream.files.episodes import (
    closed,
    cut_at_gaps,
    ends_of,
    linked,
    with_counted_states,
    with_endings,
)
from tdstream.files.filler import questioning_filler
from tdstream.files.horizon import Horizon, StrayCuts, are_material, find_horizon, held_back
from tdstream.files.order import AS_STORED, FirstLook, RowOrder, check_file_order, is_chronological, unknown_file_order
from tdstream.files.parser import RowParser
from tdstream.files.questions import DroppedRewards, UnusedColumns
from tdstream.files.roles import (
    ENDINGS,
    EXPORT_MARK,
    EXPORT_VERSION,
    Header,
    Roles,
    assign_roles,
    request_for,
    state_roles,
)
from tdstream.files.rows import NamedArrays, Scan, ahead, count, take
from tdstream.files.silence import with_silence
from tdstream.files.sources import open_table
from tdstream.files.sources.table import Table
from tdstream.files.spill import Spool, sort
from tdstream.files.zeros import questioning_zeros
from tdstream.mapping import ColumnMapping, Silence
from tdstream.spec import ModelSpec, Spec, load_spec

OnProgress = Callable[[float], None]  # told of each further share of the job that is done

_SHOWING_ENDS = ["trajectory", "time", "start", *ENDINGS]
_OF_EXPORTS = ColumnMapping(decimal=".", missing=[], similar_labels="different")


def read(source: Any, spec: Any) -> Iterator[Transitions]:
    """The transitions in a file, a folder, a list of them, a data frame or a dict of arrays, in checked batches.

    `spec` is a path, a dict or a Spec. A bad cell raises InputError when reading reaches it.
    """
    log = SourceReader(source, load_spec(spec))
    return map(log.checked, log.batches())


def read_states(source: Any, schema: Schema, columns: ColumnMapping | None = None) -> Array:
    """The states in a file, one a row, ready for a query. With the spec's `columns`, it may be the log itself."""
    columns = columns or ColumnMapping()
    request = request_for(columns, schema)
    try:
        table = open_table(source, request)
    except InputError:
        if not columns.header:
            raise
        return read_states(source, schema, columns.model_copy(update={"header": None}))  # not the log, then
    with table.naming_files():
        parser = RowParser(table, state_roles(Header(table.names, columns), columns, schema), columns, schema)
        parts = [rows["state"][~rows["gap"]] if "gap" in rows else rows["state"] for rows in parser.scan()]
    return np.concatenate(parts)


class Reading(NamedTuple):
    """All of a spec that a reader needs."""

    schema: Schema
    columns: ColumnMapping
    models: Mapping[str, ModelSpec]
    limits: Bounds | None = None


class NumberedBatch(NamedTuple):
    """`steps` has what the reader knows of each transition, such as its `row` in the file and its `time`."""

    transitions: Transitions
    steps: NamedArrays


@dataclass
class ReadSummary:
    """What a log came to, for checking that it was read as meant. `[columns.blank]` says what is left out.

    `endings_held_back` are terminated rows that made no step, as they lie where no row could be seen to go on.
    """

    rows: int = 0
    transitions: int = 0
    terminated: int = 0
    truncated: int = 0
    rows_left_out: int = 0
    steps_left_out: int = 0
    caution: str | None = None
    endings_held_back: int = 0


class SourceReader:
    """A source, read as a spec says. Opening checks the columns; `batches` or `every_row` reads the rows, once.

    With `placing`, each step also has the `place` of its row in the source, counted from 0. With `every_ending`, none
    is held back, which is how the loads of format 1 were read.
    """

    def __init__(
        self,
        source: Any,
        spec: Spec | Reading,
        progress: OnProgress | None = None,
        placing: bool = False,
        every_ending: bool = False,
    ) -> None:
        self._spec, self._progress, self._placing, self._every_ending = spec, progress, placing, every_ending
        self.schema, self.has_limits = spec.schema, bool(spec.limits)
        self._request = request_for(spec.columns, self.schema)  # it owns the table's temporary files
        self._request.forgets = self._has_half_life and not spec.columns.time
        self.table = table = open_table(source, self._request)
        with table.naming_files():
            self.columns = _OF_EXPORTS if _is_export(table) else spec.columns
            header = Header(table.names, self.columns)
            self.roles = assign_roles(header, self.columns, self.schema)
            self._parser = RowParser(table, self.roles, self.columns, self.schema)
            # A λ that is left open is chosen for the rows as they come, so it makes no demand on their order.
            self._traces = any(model.options.lam for model in spec.models.values() if not model.leaves_lambda)
            self._unused = UnusedColumns(table, header, self.roles, self.columns, self._traces)
        self._dropped, self._stray = DroppedRewards(), StrayCuts(header, self.roles)
        self.summary = ReadSummary(caution=None if self.schema.terminal else _caution(self.roles, self.columns))
        self.proven_mark = self._parser.proven_mark
        self.dated = "time" in self.roles and self._parser.clock.is_dated
        self._keeps_all = self._marks_last = False
        self._horizon: Horizon | None = None
        self.interleaved = False  # if so, the order between trajectories depends on where chunks end

    def batches(self) -> Iterator[NumberedBatch]:
        """Not yet checked against the shape, which a model does anyway."""
        return ahead(self._batches())

    def every_row(self, marking_last: bool) -> Iterator[NamedArrays]:
        """Each row with its step, in any order, and with its `index` in the source.

        `idle` marks the rows that make no step, `blank` those with no state, and `silent` those that silence adds.
        With `marking_last`, `final` marks each trajectory's last row, and `ended` those that the log terminates.
        """
        self._keeps_all, self._marks_last = True, marking_last
        return ahead(self._every_row())

    def _every_row(self) -> Iterator[NamedArrays]:
        with self._ordered() as (ordered, scan):
            for rows in filter(count, self._steps(ordered, scan)):
                yield rows | {"idle": rows["idle"] | rows.get("gap", False)}
        if self.summary.rows == self.summary.rows_left_out:
            raise InputError(f"all of the {self.summary.rows:,} rows are left out by [columns]")

    def checked(self, batch: NumberedBatch) -> Transitions:
        with self.naming(batch):
            check = self.schema.check_beside_states if self._parser.checks_vectors else self.schema.check
            checked = check(batch.transitions[:])
            return self._spec.limits.check(checked) if self._spec.limits else checked

    def naming(self, batch: NumberedBatch) -> AbstractContextManager[None]:
        """Within this, an InputError about the batch names the file's row and column."""
        return self.naming_rows(batch.steps["row"])

    @contextmanager
    def naming_rows(self, numbers: Array) -> Iterator[None]:
        with self.table.naming_files(), self._parser.naming(numbers):
            yield

    @property
    def forgets(self) -> bool:
        """Forgetting goes by order of arrival, so all trajectories must then be merged in time order."""
        return bool(self.columns.time_unit) and self._has_half_life

    @property
    def _has_half_life(self) -> bool:
        return any(model.options.half_life for model in self._spec.models.values())

    @contextmanager
    def _ordered(self) -> Iterator[tuple[RowOrder, Scan]]:
        with self.table.naming_files(), ExitStack() as cleanup:
            scan: Scan = self._scan
            if self.table.textual and self._needs_order and {"time", "trajectory"} & set(self.roles):
                spool = cleanup.enter_context(Spool(self._scan(None)))  # parse once for several passes
                scan = partial(_replay, spool)
            ordered = self._find_order(scan) if self._needs_order else RowOrder()
            yield ordered, scan
            if not self.table.in_sure_order:
                self._check_file_order(scan, ordered.restarts)

    def _find_order(self, scan: Scan) -> RowOrder:
        """The same pass finds the horizon of a log that is in order. A time limit could refuse one that is not."""
        shares = self._may_have_horizon(restarts=False) and not self.columns.time_limit
        look = FirstLook(scan, self.roles, _SHOWING_ENDS if shares else ())
        horizon = self._find_horizon(AS_STORED, look.rows) if shares else None
        ordered = look.order(self.columns.time_order, self.dated)
        self._horizon = horizon if ordered == AS_STORED else None
        return ordered

    def _batches(self) -> Iterator[NumberedBatch]:
        with self._ordered() as (ordered, scan):
            yield from map(self._batch, filter(count, self._steps(ordered, scan)))
        with self.table.naming_files():
            if self.columns.last_row != "truncated":
                self._dropped.finish(self.roles, bool(self.schema.terminal), self.columns)
                self._stray.finish(self.summary.transitions, self.summary.terminated, self.columns)
        if not self.summary.transitions:
            cure = "a row needs a next state, a later row in its trajectory, or a terminated flag"
            cure = "all lie within silence.every of the end of observation" if self.columns.silence else cure
            if self.summary.endings_held_back:
                cure = "none is seen to go on, so the endings alone would count. Give a longer log, or next states"
            raise InputError(f"the {self.summary.rows:,} rows hold no transition: {cure}")

    def _scan(self, wanted: Collection[str] | None) -> Iterator[NamedArrays]:
        """All the roles are read just once, so that is the pass to count and to question."""
        if wanted is not None:
            yield from self._parser.scan(wanted)
            return
        for rows in ahead(self._parser.scan(None, self._unused, self._keeps_all)):
            if self._placing:
                rows["place"] = self.summary.rows + np.arange(count(rows))
            self.summary.rows += count(rows)
            if self._progress:
                self._progress(count(rows) / max(1, self.table.length))
            yield rows
        self._unused.finish()
        self.summary.rows_left_out = self._parser.rows_left_out
        self.summary.rows += self._parser.rows_left_out

    @property
    def _needs_successors(self) -> bool:
        return "next_state" not in self.roles or self.columns.time_unit is not None

    @property
    def _has_only_flags_in_doubt(self) -> bool:
        """These keys say what became of a trajectory's last row, but nothing of a row that is flagged as truncated."""
        return self._needs_successors and (self.columns.last_row == "terminated" or bool(self.columns.silence))

    @property
    def _may_be_padded(self) -> bool:
        """A blank that is left out becomes a zero."""
        is_said = self.columns.padding == "real" or self._has_gaps or self.columns is _OF_EXPORTS
        return "state" in self.roles and not is_said

    @property
    def _has_gaps(self) -> bool:
        return any(self.columns.skips(role) for role in self.roles.keys() - {"trajectory", "time"})

    @property
    def _needs_order(self) -> bool:
        said = self.columns.time_limit or self.columns.last_row == "terminated" or self._has_gaps or self._marks_last
        return self._needs_successors or bool(said or {"time", "start"} & set(self.roles))

    def _check_file_order(self, scan: Scan, restarts: bool) -> None:
        if self._has_half_life and not self.forgets:
            raise unknown_file_order(self.table.files[0], self.table.files[1], "half_life forgets by arrival")
        if self._needs_successors or self._traces or self.columns.time_limit or self.columns.last_row == "terminated":
            check_file_order(scan(["trajectory", *ENDINGS] + ["time"] * (not restarts)), self.table.files)

    def _steps(self, ordered: RowOrder, scan: Scan) -> Iterator[NamedArrays]:
        columns, parser = self.columns, self._parser
        ticks_in_unit = parser.clock.ticks_in_unit if columns.time_unit else None
        self.interleaved = ordered.interleaved
        rows = self._unused.checking_order(ordered.arranged(scan(None)), ordered.reverses_ties)
        if self._may_be_padded:
            rows = self._questioning_padding(rows)
        if self._has_only_flags_in_doubt:
            rows = (chunk | {"flagged": chunk["truncated"]} for chunk in rows)
        rows = with_endings(rows, ordered.restarts, self.roles, columns)
        if self._marks_last:  # before a horizon takes any ending back
            rows = (chunk | {"ended": closed(chunk, columns.last_row)["terminated"]} for chunk in rows)
        if columns.state_by_count:
            rows = with_counted_states(rows, parser.listed_states("state_by_count", columns.state_by_count))
        if (silence := columns.silence) and ticks_in_unit:
            states = parser.listed_states("silence.states", silence.states)
            rows = with_silence(rows, silence.every * ticks_in_unit, states, self._observed_until(silence, scan))
        rows = (closed(chunk, columns.last_row) for chunk in rows)
        if self._may_have_horizon(ordered.restarts):
            horizon = self._horizon or self._find_horizon(ordered, ordered.arranged(scan(_SHOWING_ENDS)))
            if horizon.limits or are_material(horizon.stray_cuts, horizon.steps):
                rows = self._within(horizon, rows, ordered.interleaved)
        if self._keeps_all:
            rows = (_kept(chunk, self._needs_successors) for chunk in rows)
        if self._needs_successors:
            rows = linked(rows, ordered.interleaved, ticks_in_unit, self._dropped)
        if self._keeps_all:
            return rows
        if self._has_gaps:
            rows = map(self._without_gaps, cut_at_gaps(rows))
        if self.forgets and not ordered.restarts and (silence or not is_chronological(scan(["time"]))):
            rows = sort(rows, ["time"])
        return rows

    def _questioning_padding(self, rows: Iterator[NamedArrays]) -> Iterator[NamedArrays]:
        schema = self.schema
        if not (schema.labels or (schema.named and schema.is_discrete)):  # text is not padded with zeros
            is_bare = self.roles.keys().isdisjoint({"trajectory", "time", "next_state"}) and schema.states != 1
            rows = questioning_zeros(rows, is_bare, schema.width)
        return questioning_filler(rows, schema.width, self.columns.last_row == "terminated")

    def _has_cuts_within(self, restarts: bool) -> bool:
        return bool(self.columns.time_limit or restarts or self.roles.keys() & {"truncated", "done", "start"})

    def _may_have_horizon(self, restarts: bool) -> bool:
        columns, roles = self.columns, self.roles.keys()
        has_endings = columns.time_limit or columns.last_row == "terminated" or roles & {"terminated", "done"}
        # Silence has a horizon of its own.
        has_cuts = not columns.silence and (self._has_cuts_within(restarts) or "trajectory" in roles)
        return self._needs_successors and bool(has_endings) and has_cuts and not self._every_ending

    def _find_horizon(self, ordered: RowOrder, arranged: Iterator[NamedArrays]) -> Horizon:
        rows = with_endings(arranged, ordered.restarts, self.roles, self.columns)
        rows = (closed(chunk, self.columns.last_row) for chunk in rows)
        return find_horizon(ends_of(rows, self._has_cuts_within(ordered.restarts), ordered.interleaved))

    def _within(self, horizon: Horizon, chunks: Iterator[NamedArrays], interleaved: bool) -> Iterator[NamedArrays]:
        for rows, places, ends in ends_of(chunks, "step" in horizon.limits, interleaved):
            past = horizon.is_past(ends)
            held = places[past & ends["terminated"]]
            self.summary.endings_held_back += len(held)
            if horizon.stray_cuts:
                cut = places[~past & ends["truncated"]]
                self._stray.note(rows, cut[rows["flagged"][cut]] if "flagged" in rows else cut)
            yield held_back(rows, held)

    def _observed_until(self, silence: Silence, scan: Scan) -> float:
        if silence.until is None:
            return float(max((rows["time"].max() for rows in scan(["time"])), default=0))
        return self._parser.clock.moment(silence.until)

    def _without_gaps(self, steps: NamedArrays) -> NamedArrays:
        self.summary.steps_left_out += int(np.count_nonzero(steps["gap"]))
        return take(steps, np.flatnonzero(~steps["gap"]))

    def _batch(self, steps: NamedArrays) -> NumberedBatch:
        ended, cut = steps["terminated"], steps["truncated"]
        if terminal := self.schema.terminal:  # the check will end these
            ended = ended | np.isin(steps["next_state"], terminal)
            cut = cut & ~ended
        self.summary.transitions += count(steps)
        self.summary.terminated += int(np.count_nonzero(ended))
        self.summary.truncated += int(np.count_nonzero(cut))
        roles = [role for role in COLUMNS if role in steps and (role != "trajectory" or role in self.roles)]
        return NumberedBatch(Transitions(**{role: steps[role] for role in roles}), steps)


def _kept(rows: NamedArrays, needs_successors: bool) -> NamedArrays:
    """Linking drops a row that has no successor, but keeps one that is terminated, as its own successor."""
    idle = rows["truncated"] & needs_successors
    marks = {name: rows[role] for role, name in (("last", "final"), ("no_state", "blank")) if role in rows}
    return (
        rows | marks | {"idle": idle, "terminated": rows["terminated"] | idle, "truncated": rows["truncated"] & ~idle}
    )


def _replay(spool: Spool, wanted: Collection[str] | None) -> Iterator[NamedArrays]:
    return spool.chunks(spool.kinds if wanted is None else {*wanted, "row", "trajectory", "terminated", "truncated"})


def _caution(roles: Roles, columns: ColumnMapping) -> str | None:
    """Two kinds of log are read by the rules and may yet not be read as meant."""
    if {"terminated", "done"} & roles.keys() or columns.time_limit or columns.silence or columns.last_row:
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
    if (version := Numbers()(next(table.scan([EXPORT_MARK])).cells[EXPORT_MARK])[0]) > EXPORT_VERSION:
        raise FormatError(f"this export has format {version:g}, and this release reads {EXPORT_VERSION}: upgrade")
    return True
