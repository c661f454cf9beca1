"""From a table's cells to checked rows. A bad cell is named by its row and by the file's own name for its column."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.numbers import Numbers, decimal_marks, flags, proven_mark, width_of
from tdstream.data.arrow.text import is_blank, plain, without
from tdstream.data.named import NamedState
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.words import numbers_in
from tdstream.errors import InputError, SpecError
from tdstream.files.buffers import empty, joined
from tdstream.files.cells.clock import Clock, Placeholders, find_clock, times_of_day
from tdstream.files.cells.daylight import ClockChanges
from tdstream.files.cells.labels import FieldLabels, StateLabels, TrajectoryLabels
from tdstream.files.questions import BlankNextStates, UnusedColumns
from tdstream.files.roles import EXPORT_MARK, Roles
from tdstream.files.rows import NamedArrays, ahead
from tdstream.files.sources.table import CellChunk, Cells, Table
from tdstream.mapping import ABOVE, ROLES, SKIP, ColumnMapping

_FLAGS = [role for role, kind in ROLES.items() if kind == "flag"]
_NUMERIC = [role for role, kind in ROLES.items() if kind in ("state", "reward", "time", "number")]
_SAMPLE_CELLS = 20_000
_MIXER = np.int64(0x2545F4914F6CDD1D)  # odd, so that multiplying by it loses nothing


class RowParser:
    """`rows_left_out` counts the rows of the latest full pass that `[columns.blank]` leaves out.

    If it `checks_vectors`, the states come in normal form, and so do the next states that are taken from them.
    """

    def __init__(self, table: Table, roles: Roles, columns: ColumnMapping, schema: Schema) -> None:
        self.roles, self.rows_left_out = roles, 0
        self.checks_vectors = "state" in roles and "next_state" not in roles and not schema.states
        self._table, self._columns, self._schema = table, columns, schema
        self._states = StateLabels(schema.labels, table.guessed_encoding) if schema.labels else None
        self._actions = schema.action_names and StateLabels(schema.action_names, table.guessed_encoding, "actions")
        self._is_export = EXPORT_MARK in table.names
        self._labels = {
            place: FieldLabels(field, columns, table.guessed_encoding, self._is_export)
            for place, field in enumerate(schema.named.owners if schema.named else ())
            if field.is_label
        }
        self._lanes = {name: TrajectoryLabels(columns, table.textual) for name in roles.get("trajectory", ())}
        self._skipping = [role for role in ("trajectory", "time") if role in roles and columns.skips(role)]
        first = self._cleaned(table.head(self._names(_NUMERIC) or self._names(roles)))
        samples = [] if columns.decimal else self._number_samples(first)
        self.proven_mark = proven_mark(samples)
        marks = columns.decimal or self.proven_mark or decimal_marks(samples, table.semicolons, columns.likely_decimal)
        self._numbers = {name: Numbers(marks) for name in self._names(ROLES)}
        self._widths: dict[str, list[int]] = {
            role: self._column_widths(role, first)
            for role in (["reward"] if schema.named else ["state", "reward"])
            if role in roles
        }
        self.clock = self._find_clock(roles["time"][0], marks) if "time" in roles else Clock(columns)
        if not self.clock.is_dated and (len(roles.get("time", ())) > 1 or self.clock.local_zone) and "time" in roles:
            problem = 'beside a time of day or a zone it must be a date: add to [columns] time_format = "spreadsheet"'
            raise InputError(f"{problem}, or the format that it has", column=roles["time"][0])

    def scan(
        self, wanted: Collection[str] | None = None, unused: UnusedColumns | None = None, indexing: bool = False
    ) -> Iterator[NamedArrays]:
        """One pass over the table, for all roles or only some. Both end flags and `trajectory` are always there.

        `gap` marks the rows whose step is to be left out, and `no_state` those that no step may lead to either.
        With `indexing`, each row has its `index` among all the table's, those that are left out included.
        """
        roles = [role for role in self.roles if wanted is None or role in wanted]
        roles.sort(key=lambda role: role not in _FLAGS)  # next_state needs terminated
        skips_placeholders = "time" in self.roles and self._columns.placeholder_dates == SKIP
        deciding = self._skipping + ["time"] * skips_placeholders
        chunks = self._table.scan(list(dict.fromkeys(self._names(roles + deciding) + (unused.names if unused else []))))
        placeholders = Placeholders(self.clock)
        changes = ClockChanges(bool(self._columns.time_unit)) if wanted is None and self.clock.is_dated else None
        left_out, seen, above, nowhere = 0, 0, dict[str, Cells](), BlankNextStates()
        for whole in ahead(chunks) if self._table.textual else chunks:
            chunk = self._without_skipped(self._filled(self._cleaned(whole), above))
            if skips_placeholders and len(chunk.rows):
                chunk = _without(chunk, placeholders.outside(_read(self.clock, self.roles["time"][0], chunk)))
            left_out, seen = left_out + len(whole.rows) - len(chunk.rows), seen + len(whole.rows)
            if len(chunk.rows):
                rows = self._parsed(chunk, roles, is_full=wanted is None)
                if indexing:
                    index = np.arange(seen - len(whole.rows), seen)
                    rows["index"] = index if chunk.rows is whole.rows else index[np.isin(whole.rows, chunk.rows)]
                if "time" in rows and not self._columns.placeholder_dates:
                    placeholders.note(rows["time"], rows["row"])
                if changes and self.clock.is_local:
                    changes.note(self.clock.as_shown(rows["time"]), rows["trajectory"])
                if self._schema.named and not self._is_export and {"state", "next_state"} <= rows.keys():
                    nowhere.note(rows)
                if unused:
                    unused.check(chunk, rows)
                yield rows
        placeholders.finish(", ".join(self.roles.get("time", ())))
        if changes and self.clock.is_local:
            changes.finish(", ".join(self.roles["time"]))
        nowhere.finish(self.roles)
        self.rows_left_out = left_out

    def listed_states(self, key: str, listed: list[Any]) -> Array:
        """States that the spec names under `key`, in normal form."""
        try:
            return np.concatenate([self._schema.check_states([state]) for state in listed])
        except InputError as error:
            raise SpecError(f"columns.{key}: {error.problem}") from None

    def _names(self, roles: Collection[str]) -> list[str]:
        return list(dict.fromkeys(name for role in roles for name in self.roles.get(role, ())))

    def _cleaned(self, chunk: CellChunk) -> CellChunk:
        if not (words := self._columns.missing):
            return chunk
        return CellChunk({name: without(plain(cells), words) for name, cells in chunk.cells.items()}, chunk.rows)

    def _are_blank(self, name: str, chunk: CellChunk) -> Array:
        return _read(self._lanes[name].are_blank if name in self._lanes else is_blank, name, chunk)

    def _filled(self, chunk: CellChunk, above: dict[str, Cells]) -> CellChunk:
        """Blanks that stand for the cell above take its value. `above` carries it from one chunk to the next."""
        roles = [role for role in ("trajectory", "time") if (self._columns.blank or {}).get(role) == ABOVE]
        for name in chunk.cells.keys() & self._names(roles):
            cells = pc.if_else(self._are_blank(name, chunk), None, plain(chunk.cells[name]))
            if name in above and not cells[0].is_valid:
                cells = pa.concat_arrays([above[name], cells[1:].cast(above[name].type)])
            cells = pc.fill_null_forward(cells)
            chunk, above[name] = CellChunk(chunk.cells | {name: cells}, chunk.rows), cells[-1:]
        return chunk

    def _without_skipped(self, chunk: CellChunk) -> CellChunk:
        blank = np.zeros(len(chunk.rows) if self._skipping else 0, bool)
        for name in self._names(self._skipping):
            blank |= self._are_blank(name, chunk)
        return _without(chunk, blank)

    def _number_samples(self, first: CellChunk) -> list[Cells]:
        states = filter(None, map(self.roles.get, ("state", "next_state")))
        labels = {names[place] for names in states for place in self._labels}
        size = _SAMPLE_CELLS // len(first.cells) + 1
        return [cells[:size] for name, cells in first.cells.items() if name not in labels]

    def _column_widths(self, role: str, first: CellChunk) -> list[int]:
        """How many numbers each of the role's columns holds. A Dict observation has a vector in each."""
        names, width = self.roles[role], self._schema.width if role == "state" else self._schema.signals or 1
        widths = [width_of(first.cells[name]) for name in names] if len(names) > 1 else [width]
        if sum(widths) != width:
            raise InputError(f"[columns] {role} comes to {sum(widths)} columns, but the spec calls for {width}")
        if role == "state" and len(self.roles.get("next_state", names)) not in (1, len(names), width):
            found = len(self.roles["next_state"])
            raise InputError(f"[columns] next_state comes to {found} columns, but the spec calls for {width}")
        return widths

    def _find_clock(self, name: str, marks: str) -> Clock:
        def times() -> Iterator[CellChunk]:
            for chunk in map(self._cleaned, self._table.scan([name])):
                kept = ~is_blank(chunk.cells[name])
                yield from [CellChunk({name: chunk.cells[name].filter(kept)}, chunk.rows[kept])] * bool(kept.any())

        chunks = times()
        if (first := next(chunks, None)) is None:
            raise InputError("all its cells are empty", column=name)
        with cell_of(name, first.rows):
            return find_clock(first.cells[name], (chunk.cells[name] for chunk in chunks), self._columns, marks)

    def _parsed(self, chunk: CellChunk, roles: list[str], is_full: bool) -> NamedArrays:
        never = np.zeros(len(chunk.rows), bool)
        rows = {"row": chunk.rows, "terminated": never, "truncated": never, "trajectory": never.view(np.uint8)}
        rows |= {role: _read(flags, self.roles[role][0], chunk) for role in roles if role in _FLAGS}
        if "done" in rows:
            self._split_done(rows)
        for role in roles:
            if role not in _FLAGS:
                rows[role] = self._parse(role, chunk, rows["terminated"])
                self._settle_blanks(role, rows)
        if is_full and isinstance(self._columns.reward, float):
            shape = (len(never), self._schema.signals) if self._schema.signals else len(never)
            rows["reward"] = np.full(shape, self._columns.reward)
        if "state" in rows and "next_state" not in rows:
            with self.naming(chunk.rows):  # later, as another row's next state, it would be named by that row
                rows["state"] = self._checked_states(rows["state"])
        return rows

    def _checked_states(self, states: Array) -> Array:
        """Of a named state, reading has checked all but the size of its numbers."""
        named = self._schema.named
        return named.check_sizes(states, "state") if named else self._schema.check_states(states)

    def _split_done(self, rows: NamedArrays) -> None:
        """`done` is set at endings of both kinds, so beside a flag for one kind it gives the other."""
        done = rows.pop("done")
        if "terminated" not in self.roles:
            rows["terminated"] = done & ~rows["truncated"]
            return
        (name,), (other,) = self.roles["done"], self.roles["terminated"]
        # In SCOPE-RL, terminal is the time limit and done every ending. Elsewhere they are the other way round.
        is_unclear = (name, other) == ("done", "terminal") and not self._columns.terminated
        odd = done != rows["terminated"] if is_unclear else rows["terminated"] & ~done
        if odd.any() and not self._columns.done:
            raise InputError(
                f'it disagrees with {other}: add done = "{name}" to [columns] if it marks every ending, with terminated'
                f' = "{other}", or truncated = "{other}" if that is a time limit; or add ignore = ["{name}"]',
                row=int(rows["row"][odd.argmax()]),
                column=name,
            )
        rows["truncated"] = rows["truncated"] | (done & ~rows["terminated"])

    def _parse(self, role: str, chunk: CellChunk, terminated: Array) -> Array:
        if role == "state":
            return self._read_states(role, chunk)
        if role == "next_state":
            return self._read_next_states(chunk, terminated)
        if role == "reward":
            rewards = self._read_numbers(role, chunk, self._widths[role])
            return rewards if self._schema.signals else rewards[:, 0]
        if role == "trajectory":
            lanes, *more = (_read(read, name, chunk) for name, read in self._lanes.items())
            for part in more:
                lanes = (lanes ^ (lanes >> 29)) * _MIXER + part
            return lanes
        if role == "action" and self._actions:
            return _read(self._actions, self.roles[role][0], chunk)
        if role == "time":
            date, *hours = self.roles[role]
            since_midnight = _read(times_of_day, hours[0], chunk) if hours else None
            with cell_of(date, chunk.rows):
                self.clock.check_precision(chunk.cells[date])
                return self.clock(chunk.cells[date], since_midnight)
        return self._read_numbers(role, chunk, [1])[:, 0]

    def _read_next_states(self, chunk: CellChunk, terminated: Array) -> Array:
        """What follows a termination may be anything. It is kept where it is a state."""
        with suppress(InputError):
            return self._read_states("next_state", chunk)
        cells = {name: plain(chunk.cells[name]) for name in self.roles["next_state"]}
        if self._states:
            ((name, labels),) = cells.items()
            terminated = terminated & _read(self._states.are_unknown, name, CellChunk({name: labels}, chunk.rows))
        blanked = {name: pc.if_else(terminated, None, column) for name, column in cells.items()}
        return self._read_states("next_state", CellChunk(blanked, chunk.rows))

    def _read_states(self, role: str, chunk: CellChunk) -> Array:
        names = self.roles[role]
        if self._schema.named:
            return self._read_named(self._schema.named, names, chunk)
        if self._states:
            return _read(self._states, names[0], chunk)
        widths = self._widths["state"]
        if len(names) != len(widths):
            widths = [self._schema.width // len(names)] * len(names)
        states = self._read_numbers(role, chunk, widths)
        return states[:, 0] if self._schema.states else states

    def _read_named(self, named: NamedState, names: list[str], chunk: CellChunk) -> Array:
        parts: list[Array] = []
        for places in named.places.values():
            columns = list(dict.fromkeys(names[places]))
            if places.start in self._labels:
                parts.append(_read(self._labels[places.start], columns[0], chunk)[:, None])
            else:
                parts += (self._read_column(name, chunk, len(names[places]) // len(columns)) for name in columns)
        return np.concatenate(parts, axis=1, out=empty((len(chunk.rows), len(names)), np.float64))

    def _read_numbers(self, role: str, chunk: CellChunk, widths: list[int]) -> Array:
        parts = [self._read_column(name, chunk, width) for name, width in zip(self.roles[role], widths, strict=True)]
        return parts[0] if len(parts) == 1 else joined(parts, axis=1)

    def _read_column(self, name: str, chunk: CellChunk, width: int) -> Array:
        with cell_of(name, chunk.rows):
            values = self._numbers[name].vectors(chunk.cells[name], width)
        for number in numbers_in(self._columns.missing or ()):  # also in a list, as money, or at single precision
            values = np.where(blank, np.nan, values) if (blank := values == number).any() else values
        return values

    def _settle_blanks(self, role: str, rows: NamedArrays) -> None:
        """A blank that `[columns.blank]` gives no meaning stays NaN, and is an error where its value is needed."""
        meaning = (self._columns.blank or {}).get("state" if role == "next_state" else role)
        if meaning is None or role in ("trajectory", "time"):
            return
        blank = np.isnan(rows[role])
        if ROLES[role] != "state":
            stand_in = np.asarray(0 if meaning == SKIP else meaning)
        elif meaning == SKIP:
            stand_in = self._schema.all_states[0] if self._schema.states else np.zeros(())
        else:
            stand_in = self.listed_states("blank.state", [meaning])[0] if self._schema.states else np.asarray(meaning)
        if stand_in.dtype.kind not in "iuf":
            raise SpecError(f'columns.blank.state: expected a number or "{SKIP}", got {meaning!r}')
        filled = blank.copy()
        if ROLES[role] == "state" and self._labels:  # a number cannot stand in for a label
            filled[:, list(self._labels)] = False
        rows[role] = np.where(filled, stand_in, rows[role]) if filled.any() else rows[role]
        if meaning == SKIP:
            blank = np.asarray(blank.reshape(len(blank), -1).any(axis=1))
            rows["gap"] = (blank & ~rows["terminated"] if role == "next_state" else blank) | rows.get("gap", False)
            rows |= {"no_state": blank} if role == "state" else {}

    @contextmanager
    def naming(self, row_numbers: Array) -> Iterator[None]:
        """Restate an error about a batch, such as row 3 of state[1], in the file's own terms."""
        try:
            yield
        except InputError as error:
            role, _, part = (error.column or "").rstrip("]").partition("[")
            names = self.roles.get(role, [])
            if (named := self._schema.named) and error.column:
                owner, _, place = error.column.partition(".")
                if place in named.names and (found := self.roles.get(owner) or self.roles.get("state")):
                    names = [found[named.names.index(place)]]
            if part and len(names) > 1:
                widths = self._widths.get(role, [1] * len(names))
                names = [names[min(int(np.searchsorted(np.cumsum(widths), int(part), "right")), len(names) - 1)]]
            problem = _blank_cell(role) if error.problem.startswith("nan ") else error.problem
            row = None if error.row is None else int(row_numbers[error.row])
            raise InputError(problem, row=row, column=", ".join(dict.fromkeys(names)) or error.column) from None


def _without(chunk: CellChunk, rows: Array) -> CellChunk:
    if not rows.any():
        return chunk
    return CellChunk({name: plain(cells).filter(~rows) for name, cells in chunk.cells.items()}, chunk.rows[~rows])


def _blank_cell(role: str) -> str:
    key = "state" if role == "next_state" else role
    worth = f"blank = {{ {key} = 0 }} if it stands for 0, or " if role == "reward" else ""
    cure = f'{worth}blank = {{ {key} = "{SKIP}" }} to leave out the steps that need it'
    return f"the cell is empty or not a number: add to [columns] {cure}"


def _read(convert: Callable[[Cells], Array], name: str, chunk: CellChunk) -> Array:
    with cell_of(name, chunk.rows):
        return convert(chunk.cells[name])


@contextmanager
def cell_of(name: str, row_numbers: Array) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if error.column or error.row is None:
            raise
        raise InputError(error.problem, row=int(row_numbers[error.row]), column=name) from None
    except pa.ArrowException as error:
        raise InputError(f"its values cannot be used: {error}", column=name) from None
