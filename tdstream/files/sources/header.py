"""Finds the header among the first rows of a text file or a sheet."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from tdstream.errors import InputError
from tdstream.files import database
from tdstream.files.sources.table import Request, fold

HEADER_ROWS = 100
SPACES = " "
_SNIFF = "SELECT Delimiter, len(Columns) FROM sniff_csv(?, all_varchar = true, ignore_errors = true)"


def merit(cells: Sequence[str], request: Request) -> tuple[int, int]:
    """How much these cells look like the header."""
    names = {fold(cell).strip('"') for cell in cells}
    return len(names & set(map(fold, request.named))), len(names & request.known)


def likeliest_lines(lines: list[str], request: Request) -> list[int]:
    """The places of the few lines that mention most of the names we are looking for."""
    words = {word for name in [*request.named, *request.known] for word in re.findall(r"\w+", fold(name))}
    counts = [len(words & set(re.findall(r"\w+", fold(line)))) for line in lines]
    return [place for place in sorted(range(len(lines)), key=lambda place: -counts[place])[:3] if counts[place]]


@lru_cache(maxsize=16)  # the files of a folder share their header
def separator_of(line: str) -> str:
    """DuckDB knows every separator but runs of spaces, in which it sees a single column."""
    with TemporaryDirectory(prefix="tdstream-") as folder, database.connect() as connection:
        (sample := Path(folder, "line.csv")).write_text(line + "\n", "utf-8")
        ((separator, width),) = connection.execute(_SNIFF, [database.literal_path(sample)]).fetchall()
    return str(separator) if width > 1 else SPACES


def no_header(first: str, request: Request) -> InputError:
    return InputError(
        f"no line near the top names the columns ({', '.join(request.named or ['state', 'reward'])}); the file starts"
        f' with {first[:80]!r}. Name its columns under [columns], or if it has no header add header = ["...", ...]'
    )
