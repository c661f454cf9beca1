"""What every kind of file is to the reader: named columns that can be scanned, a chunk at a time, again and again."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.mapping import ColumnMapping

Cells = Any  # a pyarrow.Array: one column of one chunk

COMPRESSED = (".gz", ".zst")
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
    textual: bool = False  # so a scan costs far more than a copy of its result
    semicolons: bool = False  # they go with decimal commas

    def scan(self, names: list[str]) -> Iterator[CellChunk]:
        """One pass over these columns, in one or more chunks."""
        chunks = self.chunks(names)
        if (first := next(chunks, None)) is None:
            raise InputError("there are column names, but no rows of data")
        return chain([first], chunks)


class Request(NamedTuple):
    """What a source may use to find its table: the spec's keys, the names that it gives, and those that need none."""

    columns: ColumnMapping
    named: list[str]
    known: frozenset[str]


Opener = Callable[[Path, Request], Table]
OPENERS: dict[str, Opener] = {}


def opens(*suffixes: str) -> Callable[[Opener], Opener]:
    """Registers a function as the way to open files with these suffixes."""

    def register(opener: Opener) -> Opener:
        OPENERS.update(dict.fromkeys(suffixes, opener))
        return opener

    return register


def chunk_rows(width: int) -> int:
    """How many rows of `width` numbers to handle at a time."""
    return max(1, min(_CHUNK_ROWS, _CHUNK_CELLS // max(1, width)))


def numbered(chunks: Iterator[dict[str, Cells]], first: int = 0) -> Iterator[CellChunk]:
    for cells in chunks:
        count = len(next(iter(cells.values())))
        if count:
            yield CellChunk(cells, np.arange(first, first + count))
        first += count


def fold(name: str) -> str:
    """What is left of a name or label when letter case, stray spaces and Unicode spelling are ignored."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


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
