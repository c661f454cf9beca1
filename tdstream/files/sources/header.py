"""The top of a text file: where its header is, and what separates its cells."""

import csv
import io
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from tdstream.errors import InputError
from tdstream.files.sources.table import fold, reading
from tdstream.files.usual import USUAL_NAMES

COMPRESSED = (".gz", ".zst")
SPACES = " "
_SEPARATORS = (",", ";", "\t", "|", SPACES)
_HEAD_CHARACTERS = 1 << 20
_HEADER_LINES = 100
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
        self.lines = text.split("\n", _HEADER_LINES)[:_HEADER_LINES]
        self.line_length = len(text) // (text.count("\n") + 1) + 1
        size = path.stat().st_size * (_USUAL_COMPRESSION if path.suffix in COMPRESSED else 1)
        self.total_lines = size // self.line_length


@dataclass(frozen=True)
class Dialect:
    separator: str
    names: list[str]
    skipped: int  # lines above the data


def _split(line: str, separator: str) -> list[str]:
    if separator == SPACES:
        return line.split()
    try:
        return next(csv.reader([line], delimiter=separator), [])
    except csv.Error:
        return []


def find_header(lines: list[str], expected: list[str]) -> Dialect:
    """The header is the line, and the separator is the one, that show most of the names we are looking for."""
    named = set(map(fold, expected))

    def merit(dialect: Dialect) -> tuple[int, int]:
        names = {fold(name).strip('"') for name in dialect.names}
        return len(names & named), len(names & USUAL_NAMES)

    bare = [line.removeprefix("#") for line in lines]  # NumPy writes a header as a comment
    dialects = [Dialect(mark, _split(line, mark), row + 1) for row, line in enumerate(bare) for mark in _SEPARATORS]
    best = max(dialects, key=merit)
    if not any(merit(best)):
        first = next((line for line in lines if line.strip()), "")
        raise InputError(
            f"no line near the top names the columns ({', '.join(expected or ['state', 'reward'])}); the file starts"
            f' with {first[:80]!r}. Name its columns under [columns], or if it has no header add header = ["...", ...]'
        )
    return Dialect(best.separator, _padded(best, lines), best.skipped)


def _padded(dialect: Dialect, lines: list[str]) -> list[str]:
    """A separator at the end of each line makes a nameless column, which the header may show or not."""
    names = [name.strip().strip('"') for name in dialect.names]
    while not names[-1]:
        names.pop()
    cells = next((_split(line, dialect.separator) for line in lines[dialect.skipped :] if line.strip()), [])
    spare = cells[len(names) :] if len(cells) <= len(dialect.names) or not cells[-1].strip() else []
    return names + [""] * len(spare)


def supply_header(lines: list[str], header: list[str]) -> Dialect:
    row, line = next(((row, line) for row, line in enumerate(lines) if line.strip()), (0, ""))
    for separator in _SEPARATORS:
        cells = _split(line, separator)
        if len(cells) == len(header) or (len(cells) == len(header) + 1 and not cells[-1].strip()):
            has_own = list(map(fold, cells[: len(header)])) == list(map(fold, header))
            return Dialect(separator, [*header, ""][: len(cells)], row + has_own)
    raise InputError(f"[columns] header has {len(header)} names, but {line[:80]!r} has not as many cells", row=row + 1)
