"""CSV, TSV and columns lined up with spaces. Rows are numbered as a spreadsheet shows them."""

import csv
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.sources.header import HEADER_ROWS, SPACES, likeliest_lines, merit, no_header, separator_of
from tdstream.files.sources.table import COMPRESSED, CellChunk, Cells, Request, Table, fold, opens, reading

_BLOCK_BYTES = 1 << 21
_COLUMNS_A_BLOCK, _MOST_BLOCKS = 128, 8  # each column of a block has a fixed cost, so wide files take several at once
_HEAD_CHARACTERS = 1 << 20
_USUAL_COMPRESSION = 4


def open_text(path: Path) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", "replace")


class Head:
    """The first lines of a text file, and what they suggest about its size."""

    def __init__(self, path: Path) -> None:
        with reading(path, OSError), open_text(path) as file:
            text = file.read(_HEAD_CHARACTERS)
        if "\0" in text[:8]:
            raise InputError(f"{path} is not UTF-8 text: save it as UTF-8, or give it the extension of its format")
        self.lines = text.split("\n", HEADER_ROWS)[:HEADER_ROWS]
        self.line_length = len(text) // (text.count("\n") + 1) + 1
        size = path.stat().st_size * (_USUAL_COMPRESSION if path.suffix in COMPRESSED else 1)
        self.total_lines = size // self.line_length


class Dialect(NamedTuple):
    separator: str
    names: list[str]
    skipped: int  # lines above the data


def _split(line: str, separator: str) -> list[str]:
    return line.split() if separator == SPACES else next(csv.reader([line], delimiter=separator), [])


def _dialect(lines: list[str], request: Request) -> Dialect:
    row, first = next(((row, line) for row, line in enumerate(lines) if line.strip()), (0, ""))
    if header := request.columns.header:
        cells = _split(first, separator := separator_of(first))
        if len(cells) != len(header) + (len(cells) > len(header) and not cells[-1].strip()):
            problem = f"[columns] header has {len(header)} names, but {first[:80]!r} has not as many cells"
            raise InputError(problem, row=row + 1)
        has_own = list(map(fold, cells[: len(header)])) == list(map(fold, header))
        return Dialect(separator, [*header, ""][: len(cells)], row + has_own)
    bare = {row: lines[row].removeprefix("#") for row in likeliest_lines(lines, request)}  # NumPy's is a comment
    found = [Dialect(separator_of(line), _split(line, separator_of(line)), row + 1) for row, line in bare.items()]
    best = max(found, key=lambda dialect: merit(dialect.names, request), default=None)
    if not best or not any(merit(best.names, request)):
        raise no_header(first, request)
    return best._replace(names=_padded(best, lines))


def _padded(dialect: Dialect, lines: list[str]) -> list[str]:
    """A separator at the end of each line makes a nameless column, which the header may show or not."""
    names = [name.strip().strip('"') for name in dialect.names]
    while not names[-1]:
        names.pop()
    cells = next((_split(line, dialect.separator) for line in lines[dialect.skipped :] if line.strip()), [])
    spare = cells[len(names) :] if len(cells) <= len(dialect.names) or not cells[-1].strip() else []
    return names + [""] * len(spare)


@opens(".csv", ".tsv", ".txt")
def open_delimited(path: Path, request: Request) -> Table:
    head = Head(path)
    dialect = _dialect(head.lines, request)
    scan = partial(_scan, path, dialect)
    return Table(dialect.names, head.total_lines, scan, textual=True, semicolons=dialect.separator == ";")


def _scan(path: Path, dialect: Dialect, names: list[str]) -> Iterator[CellChunk]:
    places = [dialect.names.index(name) for name in names]
    with reading(path, pa.ArrowException, OSError):
        for columns, rows in _blocks(path, dialect):
            columns, rows = _without_blank_rows(columns, rows)
            if not len(rows):
                continue
            if dialect.separator == SPACES:
                columns = _split_at_spaces(columns[0], len(dialect.names), rows)
            if 0 not in places:
                _check_for_totals(columns[0], rows[-1])
            yield CellChunk({n: _utf8(columns[place], n, rows) for n, place in zip(names, places, strict=True)}, rows)


def _blocks(path: Path, dialect: Dialect) -> Iterator[tuple[list[Cells], Array]]:
    """Every cell as text. Lined-up columns come as whole lines."""
    lined_up = dialect.separator == SPACES
    labels = [str(place) for place in range(1 if lined_up else len(dialect.names))]
    size = _BLOCK_BYTES * min(1 + len(dialect.names) // _COLUMNS_A_BLOCK, _MOST_BLOCKS)
    misfits: list[Any] = []

    def set_aside(row: Any) -> str:
        misfits.append(row)
        return "skip"

    reader = pyarrow.csv.open_csv(
        pa.input_stream(path),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=size, skip_rows=dialect.skipped, column_names=labels),
        pyarrow.csv.ParseOptions(
            delimiter="\x1f" if lined_up else dialect.separator,
            quote_char=not lined_up and '"',
            newlines_in_values=not lined_up,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(labels, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
    last = dialect.skipped
    for batch in reader:
        gaps = _blank_lines(misfits, dialect)
        rows = np.arange(last + 1, last + 1 + len(batch) + len(gaps))
        rows = (rows[~np.isin(rows, gaps)] if gaps else rows)[: len(batch)]
        if len(rows):
            last = rows[-1]
            misfits[:] = [row for row in misfits if row.number > last]
            _check_quotes(batch.columns[-1], dialect, last)
            yield batch.columns, rows
    _blank_lines(misfits, dialect)


def _blank_lines(misfits: list[Any], dialect: Dialect) -> list[int]:
    """The numbers of lines with the wrong count of cells, which is fine only where they hold nothing."""
    for row in misfits:
        if row.text.strip(f" \t\xa0{dialect.separator}"):
            raise _wrong_width(row.actual_columns, row.expected_columns, row.text, row.number)
    return [row.number for row in misfits]


def _wrong_width(found: int, expected: int, text: str, row: int) -> InputError:
    return InputError(f"expected {expected} cells as in the header, got {found}: {text[:80]!r}", row=int(row))


def _check_quotes(last_column: Cells, dialect: Dialect, row: int) -> None:
    """A quote that never closes would swallow the rest of the file as one cell."""
    if _last_cell(last_column).partition(b"\n")[2].count(dialect.separator.encode()) >= max(1, len(dialect.names) - 1):
        raise InputError("a quote opens here and never closes", row=int(row), column=dialect.names[-1])


def _check_for_totals(first_column: Cells, row: int) -> None:
    """Where its label is in a column that we do not read, a row of totals would pass for data."""
    if _last_cell(first_column).lower().strip(b" :") in (b"total", b"totals", b"grand total"):
        raise InputError("this is a row of totals: remove it", row=int(row))


def _last_cell(column: Cells) -> bytes:
    return column[-1:].cast(pa.binary())[0].as_py() or b""


def _without_blank_rows(columns: list[Cells], rows: Array) -> tuple[list[Cells], Array]:
    blank = np.ones(len(rows), bool)
    for column in columns:
        lengths = pc.binary_length(pc.ascii_trim_whitespace(column)).fill_null(0)
        blank &= lengths.to_numpy() == 0
        if not blank.any():
            return columns, rows
    return [column.filter(~blank) for column in columns], rows[~blank]


def _split_at_spaces(lines: Cells, width: int, rows: Array) -> list[Cells]:
    cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
    counts = pc.list_value_length(cells).to_numpy()
    if len(wrong := np.flatnonzero(counts != width)):
        text = lines.cast(pa.binary())[wrong[0]].as_py().decode(errors="replace")
        raise _wrong_width(counts[wrong[0]], width, text, rows[wrong[0]])
    return [cells.values.take(np.arange(place, len(cells.values), width)) for place in range(width)]


def _utf8(cells: Cells, name: str, rows: Array) -> Cells:
    try:
        cells.validate(full=True)
    except pa.ArrowInvalid:
        stored = cells.cast(pa.binary()).fill_null(b"").to_pylist()
        place = next(place for place, cell in enumerate(stored) if cell.decode(errors="ignore").encode() != cell)
        raise InputError("this is not UTF-8 text: save the file as UTF-8", row=int(rows[place]), column=name) from None
    return cells
