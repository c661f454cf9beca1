"""From a table's cells to checked rows. A bad cell is named by its row and by the file's own name for its column."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.errors import InputError
from tdstream.files.cells.clock import Clock, find_clock
from tdstream.files.cells.labels import StateLabels, TrajectoryLabels
from tdstream.files.cells.numbers import decimal_marks, flags, numbers, vectors
from tdstream.files.cells.text import plain
from tdstream.files.roles import Roles
from tdstream.files.rows import NamedArrays, ahead
from tdstream.files.sources.table import CellChunk, Cells, Table
from tdstream.mapping import ROLES, ColumnMapping

_FLAGS = [role for role, kind in ROLES.items() if kind == "flag"]
_NUMERIC = [role for role, kind in ROLES.items() if kind in ("state", "reward", "time", "number")]
_SAMPLE_CELLS = 20_000
_MIXER = np.int64(0x2545F4914F6CDD1D)  # odd, so that multiplying by it loses nothing


class RowParser:
    def __init__(self, table: Table, roles: Roles, columns: ColumnMapping, schema: Schema) -> None:
        self.roles = roles
        self._table, self._columns, self._schema = table, columns, schema
        self._states = StateLabels(schema.labels) if schema.labels else None
        self._lanes = {name: TrajectoryLabels(columns.similar_labels) for name in self.roles.get("trajectory", ())}
        first = next(table.scan(self._names(_NUMERIC)))
        self._marks = self._decimal_marks(first)
        self.clock = self._find_clock(roles["time"][0], first) if "time" in roles else Clock()

    def scan(self, wanted: Collection[str] | None = None) -> Iterator[NamedArrays]:
        """One pass over the table, for all roles or only some. Both end flags and `trajectory` are always there."""
        wanted = [role for role in self.roles if wanted is None or role in wanted]
        wanted.sort(key=lambda role: role not in _FLAGS)  # next_state needs terminated
        chunks = self._table.scan(self._names(wanted))
        for chunk in ahead(chunks) if self._table.textual else chunks:
            never = np.zeros(len(chunk.rows), bool)
            rows = {"row": chunk.rows, "terminated": never, "truncated": never}
            for role in wanted:
                rows[role] = self._parse(role, chunk, rows["terminated"])
            yield rows if "trajectory" in rows else rows | {"trajectory": never.view(np.uint8)}

    def _names(self, wanted: Collection[str]) -> list[str]:
        return list(dict.fromkeys(name for role in wanted for name in self.roles.get(role, ())))

    def _decimal_marks(self, first: CellChunk) -> str:
        names = self._names(_NUMERIC)
        samples = [first.cells[name][: _SAMPLE_CELLS // len(names) + 1] for name in names]
        return self._columns.decimal or decimal_marks(samples, self._table.semicolons)

    def _find_clock(self, name: str, first: CellChunk) -> Clock:
        def later() -> Iterator[Cells]:
            yield from (chunk.cells[name] for chunk in self._table.scan([name]))

        with _cell_of(name, first.rows):
            return find_clock(first.cells[name], later(), self._columns, self._marks)

    def _parse(self, role: str, chunk: CellChunk, terminated: Array) -> Array:
        if role == "state":
            states = self._read_states(role, chunk)
            with self.naming(chunk.rows):  # later, as another row's next state, it would be named by that row
                return states if "next_state" in self.roles else self._schema.check_states(states)
        if role == "next_state":
            try:
                return self._read_states(role, chunk)
            except InputError:  # what follows a termination is ignored, whatever it holds
                cells = {name: pc.if_else(terminated, None, plain(chunk.cells[name])) for name in self.roles[role]}
                return self._read_states(role, CellChunk(cells, chunk.rows))
        if role == "reward":
            rewards = self._read_numbers(role, chunk, self._schema.signals or 1)
            return rewards if self._schema.signals else rewards[:, 0]
        if role == "trajectory":
            lanes, *more = (_read(read, name, chunk) for name, read in self._lanes.items())
            for part in more:
                lanes = (lanes ^ (lanes >> 29)) * _MIXER + part
            return lanes
        if role in _FLAGS or role == "time":
            return _read(self.clock if role == "time" else flags, self.roles[role][0], chunk)
        return self._read_numbers(role, chunk, 1)[:, 0]

    def _read_states(self, role: str, chunk: CellChunk) -> Array:
        if self._states:
            return _read(self._states, self.roles[role][0], chunk)
        states = self._read_numbers(role, chunk, self._schema.width)
        return states[:, 0] if self._schema.states else states

    def _read_numbers(self, role: str, chunk: CellChunk, width: int) -> Array:
        names, marks = self.roles[role], self._marks
        if len(names) == 1:
            return _read(lambda cells: vectors(cells, width, marks), names[0], chunk)
        return np.stack([_read(lambda cells: numbers(cells, marks), name, chunk) for name in names], axis=1)

    @contextmanager
    def naming(self, row_numbers: Array) -> Iterator[None]:
        """Restate an error about a batch, such as row 3 of state[1], in the file's own terms."""
        try:
            yield
        except InputError as error:
            role, _, part = (error.column or "").rstrip("]").partition("[")
            names = self.roles.get(role, [])
            column = names[int(part)] if part and len(names) > 1 else ", ".join(names) or error.column
            problem = "the cell is empty or not a number" if error.problem.startswith("nan ") else error.problem
            row = None if error.row is None else int(row_numbers[error.row])
            raise InputError(problem, row=row, column=column) from None


def _read(convert: Callable[[Cells], Array], name: str, chunk: CellChunk) -> Array:
    with _cell_of(name, chunk.rows):
        return convert(chunk.cells[name])


@contextmanager
def _cell_of(name: str, row_numbers: Array) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if error.column or error.row is None:
            raise
        raise InputError(error.problem, row=int(row_numbers[error.row]), column=name) from None
    except pa.ArrowException as error:
        raise InputError(f"its values cannot be used: {error}", column=name) from None
