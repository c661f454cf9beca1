"""The time column: dates in their many spellings, or plain numbers."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.numbers import Array
from tdstream.errors import InputError, SpecError
from tdstream.files import database
from tdstream.files.cells.numbers import numbers
from tdstream.files.cells.text import as_numpy, by_distinct, is_text, plain, refuse, trimmed
from tdstream.files.sources.table import Cells
from tdstream.mapping import SECONDS, ColumnMapping

_SAMPLE = 2_000
_ISO, _NUMBER, _COMPACT = "iso", "number", "%Y%m%d"


@dataclass(frozen=True)
class _Count:
    """Dates stored as a count of ticks since `origin` (in seconds after 1970), and the counts of recent decades."""

    tick: float
    usual: tuple[float, float]
    origin: float = 0


_COUNTS = {
    "unix": _Count(1, (5e8, 3e9)),
    "unix_ms": _Count(1e-3, (5e11, 3e12)),
    "unix_us": _Count(1e-6, (5e14, 3e15)),
    "unix_ns": _Count(1e-9, (5e17, 3e18)),
    "spreadsheet": _Count(86_400, (30_000, 55_000), origin=-25_569 * 86_400),
}
_TIMES_OF_DAY = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DATES = {
    "%d/%m/%Y": ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y"),
    "%m/%d/%Y": ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y"),
    "%y/%m/%d": ("%y/%m/%d", "%y-%m-%d"),
    "%d.%m.%Y": ("%d.%m.%y", "%d.%m.%Y"),
    "%Y.%m.%d": ("%Y.%m.%d",),
    "%d %b %Y": ("%d %b %Y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
}
_FAMILIES = {name: [date + time for time in _TIMES_OF_DAY for date in dates] for name, dates in _DATES.items()}


@dataclass(frozen=True)
class Clock:
    """Reads times as float64: microseconds since 1970 for dates, which is exact, and plain numbers as they are."""

    spelling: str = _NUMBER
    marks: str = "."

    def ticks_in(self, unit: str) -> float:
        return 1 if self.spelling == _NUMBER else SECONDS[unit] * 1e6

    def __call__(self, cells: Cells) -> Array:
        times = self.read(plain(cells))
        like = {_NUMBER: "a number", _ISO: "a date such as 2024-01-31"}.get(self.spelling, f"a {self.spelling} date")
        refuse(~np.isfinite(times), cells, like)
        return times

    def read(self, cells: Cells) -> Array:
        """NaN for what is no date."""
        if pa.types.is_temporal(cells.type):
            return _microseconds(cells)
        if self.spelling == _NUMBER:
            return numbers(cells, self.marks).astype(np.float64, copy=False)
        if count := _COUNTS.get(self.spelling):
            return np.round(numbers(cells, self.marks) * (count.tick * 1e6) + count.origin * 1e6)
        if self.spelling == _ISO and is_text(cells):
            for zone in None, "UTC":
                with suppress(pa.ArrowInvalid):
                    cells[:1].cast(pa.timestamp("us", zone))  # failing costs far more than parsing
                    return _microseconds(cells.cast(pa.timestamp("us", zone)))
        return by_distinct(cells, lambda distinct: _dates(distinct, self.spelling))

    def moment(self, value: float | str) -> float:
        """A time from the spec, spelled as in the file or as a TOML date."""
        for clock in [self] if self.spelling == _NUMBER else [self, Clock(_ISO, self.marks)]:
            with suppress(InputError):
                return float(clock(pa.array([value]))[0])
        raise SpecError(f"columns.silence.until: {value!r} is not a time like those in the time column")


def _microseconds(cells: Cells) -> Array:
    if pa.types.is_time(cells.type):
        common = pa.time64("us")
    else:
        common = pa.duration("us") if pa.types.is_duration(cells.type) else pa.timestamp("us")
    return as_numpy(cells.cast(common, safe=False).cast(pa.int64())).astype(np.float64)


@cache
def _database() -> Any:
    return database.connect()


def _dates(cells: Cells, spelling: str) -> Array:
    import duckdb

    if pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.equal(cells, pc.floor(cells)), cells, None).cast(pa.int64(), safe=False)
    refuse([pa.types.is_nested(cells.type)], cells, "a date")
    # DuckDB would take 1/5/24 for the year 1, and 1997011 for a day in January.
    shape = {_ISO: r"^\d{4}[-/]", _COMPACT: r"^\d{8}$"}.get(spelling, "")
    text = pc.replace_substring_regex(trimmed(cells.cast(pa.string())), r"^(\d+)\.0+$", r"\1")
    with _database().cursor() as cursor:
        cursor.register("cells", pa.table({"cell": pc.if_else(pc.match_substring_regex(text, shape), text, None)}))
        if spelling == _ISO:
            cursor.execute("SET TimeZone = 'UTC'")
            query, formats = "SELECT epoch_us(try_cast(cell AS TIMESTAMPTZ)) FROM cells", []
        else:
            query, formats = "SELECT epoch_us(try_strptime(cell, ?)) FROM cells", [_FAMILIES.get(spelling, [spelling])]
        try:
            (parsed,) = cursor.execute(query, formats).fetchnumpy().values()
        except duckdb.InvalidInputException as error:
            raise SpecError(f"columns.time_format: {str(error).partition(chr(10))[0]}") from None
    times: Array = np.ma.filled(parsed.astype(np.float64), np.nan)
    return times


def find_clock(first: Cells, later: Iterable[Cells], columns: ColumnMapping, marks: str) -> Clock:
    """The spelling that most of the first cells have. `later` is read only while day and month are in doubt."""
    if columns.time_format:
        return Clock(columns.time_format, marks)
    first = plain(first)
    sample = first[:_SAMPLE]
    if pa.types.is_temporal(first.type):
        return Clock(_ISO, marks)
    if not is_text(sample) or _share(sample, r"^\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*$") > 0.5 > _share(
        sample, r"\..*\."
    ):
        return Clock(_numeric_spelling(sample, columns.time_unit, marks), marks)
    if _share(sample, r"^\W*\d{4}[-/]") > 0.5:
        return Clock(_ISO, marks)
    return Clock(_worded_spelling(first, map(plain, later)), marks)


def _share(text: Cells, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern).fill_null(False).cast(pa.int8())).as_py())


def _numeric_spelling(sample: Cells, unit: str | None, marks: str) -> str:
    """Numbers count in the stated unit, unless they look like dates."""
    values = Clock(_NUMBER, marks)(sample)
    if unit is None:
        return _NUMBER
    middle = np.median(values)
    if 19e6 < middle < 21e6 and np.mean(np.isfinite(_dates(sample, _COMPACT))) > 0.5:
        return _COMPACT
    suspects = {name: count.usual for name, count in _COUNTS.items() if count.tick != SECONDS[unit]}
    for name, (low, high) in (suspects | {"%Y%m%d%H%M%S": (19e12, 21e12), "%Y%m%d%H%M": (19e10, 21e10)}).items():
        if low < np.quantile(values, 0.01) <= middle < high:
            cure = f'add time_format = "{name}" to [columns], or time_format = "number"'
            raise InputError(f"{values[0]:.15g} may be a date, or a count of {unit}: {cure}", row=0)
    return _NUMBER


def _worded_spelling(first: Cells, later: Iterable[Cells]) -> str:
    candidates = list(_FAMILIES)
    for cells in chain([first], later):
        distinct = pc.unique(cells)
        for part in distinct[:_SAMPLE], distinct:
            misses = {name: np.isnan(_dates(part, name)).sum() for name in candidates}
            refuse([min(misses.values()) == len(part)], first, "a date or a number", "describe it with time_format")
            candidates = [name for name in candidates if misses[name] == min(misses.values())]
            if len(candidates) == 1:
                return candidates[0]
    choices = " or ".join(f'time_format = "{name}"' for name in candidates)
    raise InputError(f"{first[0].as_py()!r} can be read in several ways: add {choices} to [columns]", row=0)
