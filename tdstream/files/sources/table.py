"""What every kind of file is to the reader: named columns that can be scanned, a chunk at a time, again and again."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from tdstream.data.arrow.text import Cells as Cells
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.words import fold
from tdstream.errors import InputError
from tdstream.files.buffers import counted
from tdstream.mapping import ColumnMapping

FILE_COLUMN = "file"  # in a table of several files, the name of each row's file
PART_ROWS = 1 << 40  # such a table numbers the rows of its nth file from n times this
HEAD_ROWS = 20_000
_CHUNK_ROWS = 1 << 17
_CHUNK_CELLS = 1 << 21


class CellChunk(NamedTuple):
    """The columns asked for, by name, and the number by which a message names each row."""

    cells: dict[str, Cells]
    rows: Array


@dataclass(frozen=True)
class Table:
    """`length` is only for showing progress, and may be a guess."""

    names: list[str]
    length: int
    chunks: Callable[[list[str]], Iterator[CellChunk]]
    head_chunks: Callable[[list[str]], Iterator[CellChunk]] | None = None  # a quicker way to the first rows
    textual: bool = False  # so a scan costs far more than a copy of its result
    scans_at_once: bool = False  # whether two threads may scan it
    semicolons: bool = False  # they go with decimal commas
    guessed_encoding: str | None = None
    files: Sequence[str] = ()
    in_sure_order: bool = True  # false if nothing shows that the oldest of the files comes first
    one_data_set: bool = True  # false for files that may each be a trajectory of their own
    periods: Mapping[str, str] = field(default_factory=dict)  # the frequencies of pandas Periods, scanned as starts

    def scan(self, names: list[str]) -> Iterator[CellChunk]:
        """One pass over these columns, in one or more chunks."""
        chunks = self.chunks(names)
        if (first := next(chunks, None)) is None:
            raise InputError("there are column names, but no rows of data")
        return chain([first], chunks)

    def head(self, names: list[str]) -> CellChunk:
        """Some of the first rows of these columns."""
        return next(replace(self, chunks=self.head_chunks or self.chunks).scan(names))

    @contextmanager
    def naming_files(self) -> Iterator[None]:
        """Within this, an error about a row of one of several files names that file."""
        try:
            yield
        except InputError as error:
            part, row = divmod(error.row or 0, PART_ROWS)
            if not part:
                raise
            raise in_file(error.at_row(row), self.files[part - 1]) from None


def in_file(error: InputError, name: str) -> InputError:
    return InputError(f"{error.problem} (in {name})", row=error.row, column=error.column)


class TableRequest:
    """What a source may use to find its table: the spec, and the column names that need no entry in `[columns]`."""

    def __init__(self, columns: ColumnMapping, schema: Schema, known: Iterable[str]) -> None:
        self.columns, self.schema = columns, schema
        self.named = [name for names in columns.named().values() for name in names] + list(schema.signal_names or ())
        self.named += schema.named.places if schema.named and not columns.state else ()
        self.known = list(known)
        self.takes_any_header = False  # so that a log can be looked at before any of its columns is named
        self.forgets = False  # a model does and there is no time, so the order of whole episodes matters
        self._scratch: Path | None = None

    def merit(self, names: Iterable[str]) -> tuple[int, int]:
        """How much these look like the log's column names. The parts of a vector count as its name."""
        found = {loose(name) for name in names}
        found |= {name.removesuffix("0") for name in found}
        return len(found & set(map(loose, self.named))), len(found & set(map(loose, self.known)))

    def scratch(self) -> Path:
        """A new folder that lasts as long as this request."""
        if self._scratch is None:
            self._scratch = Path(tempfile.mkdtemp(prefix="tdstream-"))
            weakref.finalize(self, shutil.rmtree, self._scratch, ignore_errors=True)
        return Path(tempfile.mkdtemp(dir=self._scratch))


Opener = Callable[[Path, TableRequest], Table]
OPENERS: dict[str, Opener] = {}
SIGNATURES: dict[bytes, str] = {}  # the suffix for a file that starts with these bytes


def opens(*suffixes: str, signature: bytes = b"") -> Callable[[Opener], Opener]:
    """Registers a function as the way to open files with these suffixes, and nameless ones with this signature."""

    def register(opener: Opener) -> Opener:
        OPENERS.update(dict.fromkeys(suffixes, opener))
        if signature:
            SIGNATURES[signature] = suffixes[0]
        return opener

    return register


def chunk_rows(width: int) -> int:
    """How many rows of `width` numbers to handle at a time."""
    return max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // max(1, width)))


def numbered(chunks: Iterator[dict[str, Cells]], first: int = 0) -> Iterator[CellChunk]:
    for cells in chunks:
        count = len(next(iter(cells.values())))
        if count:
            yield CellChunk(cells, counted(first, count))
        first += count


@lru_cache(maxsize=1 << 14)
def loose(name: str) -> str:
    """A column's name, also without what parts its words: Next State, nextState and next_state are one."""
    return re.sub(r'[ _.\-"\[\]]', "", fold(name))


def flattened(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """The leaves of nested dicts, by paths such as observations/goal."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flattened(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def natural_order(name: str) -> list[Any]:
    """A sort key that puts part_2 before part_10."""
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"(\d+)", name))]


@contextmanager
def reading(what: object, *failures: type[Exception]) -> Iterator[None]:
    """A library's complaint about a damaged file becomes ours."""
    try:
        yield
    except InputError:
        raise
    except failures as error:
        raise InputError(f"{what} cannot be read: {str(error).partition(chr(10))[0]:.300}") from error
