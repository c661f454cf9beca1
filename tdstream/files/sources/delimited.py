"""CSV, TSV and columns lined up with spaces. Rows are numbered as a spreadsheet shows them."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tdstream.data.arrow.text import bytes_of, may_hold
from tdstream.data.numbers import Array
from tdstream.data.words import fold
from tdstream.errors import InputError
from tdstream.files import database
from tdstream.files.sources.grid import HEADER_ROWS, last_cell, no_header, refuse_totals, without_blank_rows
from tdstream.files.sources.table import CellChunk, Cells, Table, TableRequest, opens, reading
from tdstream.files.sources.text import ENCODING_CURE, TextFile, open_bytes

_SPACES = " "
_LINED_UP_CELL = r'"[^"]*"|[^ \t]+'
_SNIFF = "SELECT Delimiter, len(Columns) FROM sniff_csv(?, all_varchar = true, ignore_errors = true)"
_ESCAPED_QUOTE = '\\"'
_NUMBER = re.compile(r"\s*[-+]?\d[-+\d.,:/eET ]*")  # or a date
_BLOCK_BYTES = 1 << 21
_COLUMNS_A_BLOCK, _MOST_BLOCKS = 128, 8  # each column of a block has a fixed cost, so wide files take several at once

_Block = tuple[list[Cells], Array]  # every column, and the rows' numbers


class Dialect(NamedTuple):
    separator: str
    names: list[str]
    skipped: int  # lines above the data
    quoting: str | None


@opens(".csv", ".tsv", ".txt")
def open_delimited(path: Path, request: TableRequest) -> Table:
    text = TextFile(path, request)
    lines = text.head.split("\n", HEADER_ROWS)[:HEADER_ROWS]
    with text.reading(csv.Error):
        dialect = _given_header(lines, request) if request.columns.header else _found_header(lines, request)
    first_block = cache(lambda: list(islice(_filled_blocks(text, dialect), 1)))
    return Table(
        dialect.names,
        text.size * (text.head.count("\n") + 1) // max(1, len(text.head)),
        lambda names: _chosen(_filled_blocks(text, dialect), dialect, names),
        lambda names: _chosen(first_block(), dialect, names),
        textual=True,
        semicolons=dialect.separator == ";",
        guessed_encoding=text.guessed_encoding,
    )


@lru_cache(maxsize=16)  # the files of a folder share their header
def _sniffed_separator(line: str) -> str:
    """DuckDB knows every separator but runs of spaces, in which it sees a single column."""
    import duckdb

    with TemporaryDirectory(prefix="tdstream-") as folder, database.connect() as connection:
        (sample := Path(folder, "line.csv")).write_text(line + "\n", "utf-8")
        with reading("the header", duckdb.Error):
            ((separator, width),) = connection.execute(_SNIFF, [database.literal_path(sample)]).fetchall()
    return str(separator) if width > 1 else _SPACES


def _split(line: str, separator: str, quoting: str | None) -> list[str]:
    if separator == _SPACES:
        return re.findall(_LINED_UP_CELL, line)
    if quoting == "none":
        return line.split(separator)
    return next(csv.reader([line], delimiter=separator, escapechar="\\" if quoting == "backslash" else None), [])


def _as_header(line: str, row: int, request: TableRequest) -> Dialect:
    line = line.removeprefix("#")  # NumPy writes a header as a comment
    separator = request.columns.separator or _sniffed_separator(line)
    if separator == _SPACES and request.merit([line]) > request.merit(line.split()):  # one column, with a long name
        separator = ","
    names = [name.strip().strip('"') for name in _split(line, separator, request.columns.quoting)]
    return Dialect(separator, names, row + 1, request.columns.quoting)


def _found_header(lines: list[str], request: TableRequest) -> Dialect:
    """The header is the line that shows most of the names we are looking for."""
    words = set(_words(" ".join([*request.named, *request.known])))
    mentions = {row: count for row, line in enumerate(lines) if (count := len(words.intersection(_words(line))))}
    likeliest = sorted(mentions, key=lambda row: -mentions[row])[:3]
    found = [_as_header(lines[row], row, request) for row in likeliest]
    best = max(found, key=lambda found: (request.merit(found.names), found.separator != _SPACES), default=None)
    if not best or not any(request.merit(best.names)):
        widths = {row: len(re.findall("[,;|\t]", line)) for row, line in enumerate(lines) if line.strip()}
        if not (request.takes_any_header and widths):
            raise no_header(next((line for line in lines if line.strip()), ""), request)
        row = next(row for row, width in widths.items() if width >= min(list(widths.values())[len(widths) // 2 :]))
        best = _as_header(lines[row], row, request)
    return best._replace(names=_with_nameless(best, [line for line in lines[best.skipped :] if line.strip()]))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", fold(text))


def _with_nameless(header: Dialect, lines: list[str]) -> list[str]:
    """Rows may have a cell that the header lacks: R puts row names first, and a final separator adds one last."""
    named = len(header.names) - next(place for place, name in enumerate(reversed(header.names)) if name)
    rows = [
        cells for line in lines[:20] if any(map(str.strip, cells := _split(line, header.separator, header.quoting)))
    ]
    if not rows or len(rows[0]) <= len(header.names):
        return header.names[: max(named, len(rows[0]) if rows else 0)]
    if len(rows[0]) > len(header.names) + 1 or (_ESCAPED_QUOTE in lines[0] and not header.quoting):
        return header.names
    row_names = [found[1] for line in lines[:20] if (found := re.match(r'"(\d+)"', line))]
    first_is_spare = len(set(row_names)) == len(lines[:20])
    last_is_spare = not any(cells[-1].strip() for cells in rows)
    if first_is_spare != last_is_spare:
        return ["", *header.names] if first_is_spare else [*header.names, ""]
    names = ", ".join(f'"{name}"' for name in header.names)
    raise InputError(
        f"the header has {len(header.names)} names, and the rows have one cell more. If the first is a row's name, add"
        f' header = ["", {names}] to [columns]; or else put the "" where the spare cell is',
        row=header.skipped + 1,
    )


def _given_header(lines: list[str], request: TableRequest) -> Dialect:
    """The names in `[columns]` stand in for a missing header, or for one that is a cell short."""
    header = request.columns.header or []
    row, line = next(((row, line) for row, line in enumerate(lines) if line.strip()), (0, ""))
    separator, cells, _, quoting = _as_header(line, row, request)
    if list(map(fold, filter(None, cells))) == list(map(fold, filter(None, header))):
        row, cells = row + 1, _split(lines[row + 1], separator, quoting) if len(lines) > row + 1 else header
    if len(cells) == len(header) or (len(cells) == len(header) + 1 and not cells[-1].strip()):
        return Dialect(separator, [*header, ""][: len(cells)], row, quoting)
    raise InputError(f"[columns] header has {len(header)} names, but this row has {len(cells)} cells", row=row + 1)


def _chosen(blocks: Iterable[_Block], dialect: Dialect, names: list[str]) -> Iterator[CellChunk]:
    firsts = {name: place for place, name in reversed(list(enumerate(dialect.names)))}
    places = [firsts[name] for name in names]
    for columns, rows in blocks:
        if 0 not in places:
            refuse_totals(columns[0], rows[-1])
        yield CellChunk({n: _utf8(columns[place], n, rows) for n, place in zip(names, places, strict=True)}, rows)


def _filled_blocks(text: TextFile, dialect: Dialect) -> Iterator[_Block]:
    with text.reading(pa.ArrowException), open_bytes(text.path) as file:
        for columns, rows in _blocks(file, "utf8" if text.is_utf8 else text.encoding, dialect):
            columns, rows = without_blank_rows(columns, rows)
            if not len(rows):
                continue
            if dialect.separator == _SPACES:
                columns = _split_at_spaces(_utf8(columns[0], None, rows), len(dialect.names), rows)
            yield columns, rows


def _blocks(file: Any, encoding: str, dialect: Dialect) -> Iterator[_Block]:
    """Every cell as text. Lined-up columns come as whole lines."""
    lined_up = dialect.separator == _SPACES
    labels = [str(place) for place in range(1 if lined_up else len(dialect.names))]
    size = _BLOCK_BYTES * min(1 + len(dialect.names) // _COLUMNS_A_BLOCK, _MOST_BLOCKS)
    misfits: list[Any] = []

    def set_aside(row: Any) -> str:
        misfits.append(row)
        return "skip"

    reader = pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=size, skip_rows=dialect.skipped, column_names=labels, encoding=encoding
        ),
        pyarrow.csv.ParseOptions(
            delimiter="\x1f" if lined_up else dialect.separator,
            quote_char=not lined_up and dialect.quoting != "none" and '"',
            escape_char=dialect.quoting == "backslash" and "\\",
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
            _check_quotes(batch.columns, dialect, rows)
            yield batch.columns, rows
    _blank_lines(misfits, dialect)


def _blank_lines(misfits: list[Any], dialect: Dialect) -> list[int]:
    """The numbers of lines with the wrong count of cells, which is fine only where they hold nothing."""
    for row in misfits:
        if row.text.strip(f" \t\xa0{dialect.separator}"):
            raise _wrong_width(row.actual_columns, row.expected_columns, row.text, row.number)
    return [row.number for row in misfits]


def _wrong_width(found: int, expected: int, text: str, row: int) -> InputError:
    cure = f". {_quoting_cure(text)}" if _ESCAPED_QUOTE in text or "\n" in text or text.count('"') % 2 else ""
    return InputError(f"expected {expected} cells as in the header, got {found}: {text[:80]!r}{cure}", row=int(row))


def _quoting_cure(text: str) -> str:
    if _ESCAPED_QUOTE in text or "\\\n" in text:
        return 'If a backslash escapes quotes, as Spark writes them, add quoting = "backslash" to [columns]'
    return 'If quotes are plain text in this file, add quoting = "none" to [columns]'


def _check_quotes(columns: list[Cells], dialect: Dialect, rows: Array) -> None:
    """A stray quote swallows the rows up to the next one, or to the end of the file, as one cell."""
    separator, width = dialect.separator, len(dialect.names)
    for place, column in enumerate(columns if dialect.quoting is None else ()):
        if not may_hold(column, b"\n"):
            continue
        spans = pc.and_(
            pc.match_substring(column, "\n"), pc.greater_equal(pc.count_substring(column, separator), width - 1)
        )
        for index in pc.indices_nonzero(spans).to_pylist():
            cells = [last_cell(other[index : index + 1]).decode(errors="replace") for other in columns]
            if _holds_rows(cells, place, separator):
                cure = f'{_quoting_cure(cells[place])}; if it is one cell, add quoting = "doubled"'
                problem = f"a quote opens here and never closes on this line, so it swallows the next rows. {cure}"
                raise InputError(problem, row=int(rows[index]), column=dialect.names[place])
    text = last_cell(columns[-1]).decode(errors="replace")
    if text.partition("\n")[2].count(separator) >= max(1, width - 1):
        problem = f"a quote opens here and never closes. {_quoting_cure(text)}"
        raise InputError(problem, row=int(rows[-1]), column=dialect.names[-1])


def _holds_rows(cells: list[str], place: int, separator: str) -> bool:
    """Whether the cell's second line is like a row: as wide, and with numbers where this row has them."""
    rest = separator.join([cells[place], *(cell.replace(separator, "") for cell in cells[place + 1 :])])
    line = next(filter(str.strip, rest.splitlines()[1:]), "").split(separator)
    numeric = [other for own, other in zip(cells, line, strict=False) if _NUMBER.fullmatch(own) and "\n" not in own]
    return len(line) == len(cells) and (not numeric or any(map(_NUMBER.fullmatch, numeric)))


def _split_at_spaces(lines: Cells, width: int, rows: Array) -> list[Cells]:
    lines = pc.ascii_trim_whitespace(lines)
    if may_hold(lines, b'"'):
        marked = pc.replace_substring_regex(lines, rf"({_LINED_UP_CELL})[ \t]*", "\\1\x1f")
        cells = pc.split_pattern(pc.ascii_rtrim(marked, "\x1f"), "\x1f")
    else:
        cells = pc.ascii_split_whitespace(lines)
    counts = pc.list_value_length(cells).to_numpy()
    if len(wrong := np.flatnonzero(counts != width)):
        raise _wrong_width(counts[wrong[0]], width, lines[wrong[0]].as_py(), rows[wrong[0]])
    return [cells.values.take(np.arange(place, len(cells.values), width)) for place in range(width)]


def _utf8(cells: Cells, name: str | None, rows: Array) -> Cells:
    if bytes_of(cells).isascii():
        return cells
    try:
        cells.validate(full=True)
    except pa.ArrowInvalid:
        stored = cells.cast(pa.binary()).fill_null(b"").to_pylist()
        place = next(place for place, cell in enumerate(stored) if cell.decode(errors="ignore").encode() != cell)
        raise InputError(f"this is not UTF-8 text: {ENCODING_CURE}", row=int(rows[place]), column=name) from None
    return cells
