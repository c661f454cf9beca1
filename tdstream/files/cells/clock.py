"""The time column: dates in their many spellings, or plain numbers."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.numbers import Numbers
from tdstream.data.arrow.text import EXACT_BELOW, as_numpy, by_distinct, is_blank, is_text, plain, refuse, trimmed
from tdstream.data.numbers import Array
from tdstream.errors import InputError, SpecError
from tdstream.files import database
from tdstream.files.buffers import as_float64
from tdstream.files.cells.daylight import from_zone
from tdstream.files.sources.table import Cells
from tdstream.mapping import ABOVE, SKIP, ColumnMapping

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
# Dates that pass for numbers, and the text that each of their fields may be.
_FIELDS = {"%Y": r"(19|20)\d\d", "%m": "(0[1-9]|1[0-2])", "%d": r"(0[1-9]|[12]\d|3[01])", "%y": r"\d\d"}
_FIELDS |= {"%j": r"([0-2]\d\d|3[0-6]\d)", "%H": r"([01]\d|2[0-3])", "%M": r"[0-5]\d"}
_YEAR_LAST = {"%d%m%Y": 8, "%m%d%Y": 8, "%m%Y": 6, "%d%m%y": 6, "%m%d%y": 6}  # digits, if a first zero is not lost
_DOTTED_MONTH = "%Y.%m"
_LATEST = 1e16  # microseconds, in the year 2286
_DAY = 86_400e6
_PLAUSIBLE = np.array(["1971", "2099"], "M8[us]").astype(np.float64)
_APART = 11 * 365 * _DAY  # more than lies between two censuses
_TIMES_OF_DAY = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DATES = {
    "%d/%m/%Y": ("%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y"),
    "%m/%d/%Y": ("%m/%d/%y", "%m/%d/%Y", "%m-%d-%y", "%m-%d-%Y"),
    "%y/%m/%d": ("%y/%m/%d", "%y-%m-%d"),
    "%d.%m.%Y": ("%d.%m.%y", "%d.%m.%Y"),
    "%Y.%m.%d": ("%Y.%m.%d",),
    "%d %b %Y": ("%d %b %Y", "%d %B %Y", "%d-%b-%y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    "%a, %d %b %Y": ("%a, %d %b %Y", "%A, %B %d, %Y"),
    "%b %Y": ("%b %Y", "%B %Y"),
}
_FAMILIES = {name: [date + time for time in _TIMES_OF_DAY for date in dates] for name, dates in _DATES.items()}


_ISO_FORMATS = ["%Y-%m", *(date + time for date in ("%Y-%m-%d", "%Y/%m/%d") for time in _TIMES_OF_DAY if "%p" in time)]
_ZONE = r"(?i)^(?P<time>.*:\d\d(?:\.\d+)?(?: ?[AP]M)?) *(?P<zone>[A-Z]{3,5})(?P<year> \d{4})?$"
_NAME_AFTER_OFFSET = r"(:\d\d(?:\.\d+)?) ?([-+]\d\d:?\d\d) \(?[A-Z]{3,5}\)?$"
_OFFSET = r"(?i):\d\d(?:[.,]\d+)?(?: ?[AP]M)? *(Z|(UTC|GMT)?[-+]\d\d?(:?\d\d)?)\b"
_LOCAL = "LOCAL"  # the zone of times that give none
# Hours east of UTC, for the names that have one meaning. BST, CST and IST, among others, have several.
_ZONES = {"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3}
_ZONES |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10}
_ZONES |= {"JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
_MONTH = 31 * 86_400  # each month has room for this long, so that from the 15th to the 15th is always one
_SECONDS = {"milliseconds": 0.001, "seconds": 1, "minutes": 60, "hours": 3_600, "days": 86_400, "weeks": 604_800}
_SECONDS |= {"months": _MONTH, "years": 12 * _MONTH}


class Clock:
    """Reads times as float64: microseconds since 1970 for dates, which is exact, and plain numbers as they are."""

    def __init__(self, columns: ColumnMapping, spelling: str = _NUMBER, marks: str = ".") -> None:
        self._columns, self._spelling, self._numbers = columns, re.sub(" ?%Z", "", spelling), Numbers(marks)
        given = {name.upper(): zone for name, zone in (columns.time_zones or {}).items()}
        self._zones = _ZONES | {name: 0 if isinstance(zone, str) else zone for name, zone in given.items()}
        self.local_zone = zone if isinstance(zone := given.get(_LOCAL), str) else None
        self._zones_seen: set[str] = set()
        self._is_zoned = False  # by the column's type
        self._is_relative = False  # a count has been seen that is no recent date in any unit
        self.is_dated = spelling != _NUMBER
        self.ticks_in_unit = _SECONDS[columns.time_unit] * 1e6 if self.is_dated and columns.time_unit else 1

    def __call__(self, cells: Cells, since_midnight: Array | None = None) -> Array:
        times = self.or_nan(cells := plain(cells))
        if (wrong := ~np.isfinite(times)).any():
            like = {_NUMBER: "a number", _ISO: "a date such as 2024-01-31"}.get(
                self._spelling, f"a {self._spelling} date"
            )
            cure = (
                f'add blank = {{ time = "{SKIP}" }} to [columns] to leave out such rows, or "{ABOVE}" for merged cells'
            )
            refuse(wrong, cells, like, cure if is_blank(cells)[wrong.argmax()] else "")
        times = times if since_midnight is None else times + since_midnight
        if self.local_zone and (local := self._have_no_zone(cells)).any():
            times = np.where(local, from_zone(np.where(local, times, 0), self.local_zone), times)
        return _by_calendar(times) if self._goes_by_calendar else times

    def check_precision(self, cells: Cells) -> None:
        if cells.type in (pa.float16(), pa.float32()):
            counts = as_numpy(cells)
            rounded = np.abs(counts) >= EXACT_BELOW[cells.type]
            rounded |= counts % 1 != 0 if self._spelling == "spreadsheet" else False
            if rounded.any():
                count = counts[row := int(rounded.argmax())]
                raise InputError(
                    f"{count:.15g} is stored as {counts.dtype}, which rounds such times to multiples of"
                    f" {abs(np.spacing(count)):g}: save the original times as float64, whole numbers or dates",
                    row=row,
                )

    def _have_no_zone(self, cells: Cells) -> Array:
        if is_text(cells) and self._zones_seen - {_LOCAL}:
            return by_distinct(cells, lambda text: as_numpy(pc.equal(_zone_names(_as_text(text)), _LOCAL)))
        is_absolute = self._spelling.startswith("unix") or pa.types.is_duration(cells.type)
        return np.full(len(cells), self.is_dated and not (is_absolute or getattr(cells.type, "tz", None)))

    @property
    def _goes_by_calendar(self) -> bool:
        return self.is_dated and self._columns.time_unit in ("months", "years")

    @property
    def is_local(self) -> bool:
        """Whether the times so far are dates in a zone that neither they nor the spec give."""
        is_unix = self._spelling.startswith("unix")
        return self.is_dated and not (is_unix or self._is_zoned or self._zones_seen - {_LOCAL} or _LOCAL in self._zones)

    def as_shown(self, times: Array) -> Array:
        """Microseconds since 1970, with each month at its own length."""
        if not self._goes_by_calendar:
            return times
        months, within = np.divmod(times, _MONTH * 1e6)
        return np.asarray(months.astype(np.int64).astype("M8[M]").astype("M8[us]").astype(np.int64) + within)

    @property
    def plausible(self) -> Array:
        """The range of times that cannot be placeholders, as 1970-01-01, 9999-12-31 and a count of 0 can."""
        if not self.is_dated:
            return np.array([np.finfo(float).tiny, np.inf])
        return _by_calendar(_PLAUSIBLE) if self._goes_by_calendar else _PLAUSIBLE

    def or_nan(self, cells: Cells) -> Array:
        """NaN for what is no date."""
        if pa.types.is_temporal(cells.type):
            self._is_zoned = not pa.types.is_timestamp(cells.type) or cells.type.tz is not None
            return _microseconds(cells)
        if self._spelling == _NUMBER:
            return as_float64(self._numbers(cells))
        if count := _COUNTS.get(self._spelling):
            counts = self._numbers(cells).astype(np.float64, copy=False)
            times: Array = np.round(counts * (count.tick * 1e6) + count.origin * 1e6)
            self._check_unit(counts, times, cells)
            return times
        if self._spelling == _ISO and is_text(cells):
            for zone in (None, "UTC") if cells.null_count < len(cells) else ():
                with suppress(pa.ArrowInvalid):
                    cells[:1].cast(pa.timestamp("us", zone))  # failing costs far more than parsing
                    times = _microseconds(cells.cast(pa.timestamp("us", zone)))
                    return times - float(self._zone_offsets(pa.array([zone or _LOCAL]))[0])
        return by_distinct(cells, self._in_utc)

    def _check_unit(self, counts: Array, times: Array, cells: Cells) -> None:
        """A count in another unit gives a date that is centuries away, or in January 1970."""
        fits = {name: (count.usual[0] < counts) & (counts < count.usual[1]) for name, count in _COUNTS.items()}
        self._is_relative |= bool(np.any(~np.any(list(fits.values()), axis=0) & (counts > 0)))
        wrong = times > _LATEST
        for name in fits.keys() - {self._spelling, "spreadsheet"}:
            misfit = fits[name] & (wrong | (not self._is_relative))
            cure = f'if all are like it, use time_format = "{name}"; if only some are, convert them'
            refuse(misfit, cells, f"a {self._spelling} date", cure)
        refuse(wrong, cells, f"a {self._spelling} date", 'if it is no date, use time_format = "number"')

    def _in_utc(self, cells: Cells) -> Array:
        times = _dates(cells, self._spelling)
        text = pc.if_else(np.isnan(times), None, _as_text(cells))  # what is no date has no zone either
        in_utc: Array = times - self._zone_offsets(_zone_names(text))
        return in_utc

    def _zone_offsets(self, zones: Cells) -> Array:
        """A zone that is in doubt does no harm while it is the only one."""
        self._zones_seen |= set(pc.unique(zones.drop_null()).to_pylist())
        if len(self._zones_seen) > 1 and (unknown := sorted(self._zones_seen - self._zones.keys())):
            cure = f"add time_zones = {{ {unknown[0]} = HOURS }} to [columns], with the hours that it is ahead of UTC"
            cure += ', or a name such as "Europe/Berlin"' * (unknown[0] == _LOCAL)
            problem = f"{unknown[0]} may stand for several time zones"
            problem = "only some times have a zone or an offset" if unknown[0] == _LOCAL else problem
            raise InputError(f"{problem}: {cure}", row=max(0, pc.index(zones, unknown[0]).as_py()))
        return by_distinct(
            zones, lambda names: 3.6e9 * np.array([self._zones.get(name, 0) for name in names.to_pylist()])
        )

    def moment(self, value: float | str) -> float:
        """A time from the spec, spelled as in the file or as a TOML date."""
        for spelling in (self._spelling, _ISO) if self.is_dated else (_NUMBER,):
            with suppress(InputError):
                return float(Clock(self._columns, spelling)(pa.array([value]))[0])
        raise SpecError(f"columns.silence.until: {value!r} is not a time like those in the time column")


class Placeholders:
    """Watches one pass for times that stand for an unknown one: they are implausible, and far from all others."""

    def __init__(self, clock: Clock) -> None:
        self._is_dated, (self._low, self._high) = clock.is_dated, clock.plausible
        self._first, self._last = np.inf, -np.inf  # of the plausible times
        self._early, self._late = (-np.inf, 0), (np.inf, 0)  # the others that are nearest to those, with their rows

    def outside(self, times: Array) -> Array:
        found: Array = (times < self._low) | (times >= self._high)
        return found

    def note(self, times: Array, row_numbers: Array) -> None:
        first, last = times.min(), times.max()
        if first < self._low:
            early = np.flatnonzero(times < self._low)
            nearest = early[times[early].argmax()]
            self._early = max(self._early, (times[nearest], int(row_numbers[nearest])))
            first = times.min(where=times >= self._low, initial=np.inf)
        if last >= self._high:
            late = np.flatnonzero(times >= self._high)
            nearest = late[times[late].argmin()]
            self._late = min(self._late, (times[nearest], int(row_numbers[nearest])))
            last = times.max(where=times < self._high, initial=-np.inf)
        if first < self._high and last >= self._low:
            self._first, self._last = min(first, self._first), max(last, self._last)

    def finish(self, column: str) -> None:
        if self._first > self._last:
            return
        counts_dates = any(low < self._first < high for low, high in (count.usual for count in _COUNTS.values()))
        apart = _APART if self._is_dated else self._last - self._first if counts_dates else np.inf
        for gap, row in (self._first - self._early[0], self._early[1]), (self._late[0] - self._last, self._late[1]):
            if apart < gap < np.inf:
                raise InputError(
                    "this time is decades from the others, and may stand for an unknown one, as 1970-01-01 and 0 often"
                    f' do: add to [columns] placeholder_dates = "{SKIP}" to leave such rows out, or "real"',
                    row=row,
                    column=column,
                )


def times_of_day(cells: Cells) -> Array:
    """Microseconds since midnight."""
    refuse(np.isnan(times := time_of_day_or_nan(cells := plain(cells))), cells, "a time of day such as 13:45")
    return times


def time_of_day_or_nan(cells: Cells) -> Array:
    if pa.types.is_temporal(cells.type):
        times = _microseconds(cells)
        return np.where(times < _DAY, times % _DAY, np.nan)  # a workbook puts them on a day in 1899
    return by_distinct(cells, lambda text: _dates(pc.binary_join_element_wise("1970-01-01", _as_text(text), " "), _ISO))


def _by_calendar(times: Array) -> Array:
    months = times.astype("M8[us]").astype("M8[M]")
    stretched: Array = months.astype(np.int64) * (_MONTH * 1e6) + times - months.astype("M8[us]").astype(np.int64)
    return stretched


def _as_text(cells: Cells) -> Cells:
    if pa.types.is_floating(cells.type):
        whole = pc.equal(cells, pc.floor(cells))
        digits = pc.if_else(whole, cells, None).cast(pa.int64(), safe=False).cast(pa.string())
        cells = pc.if_else(whole, digits, cells.cast(pa.string()))
    refuse([pa.types.is_nested(cells.type)], cells, "a date")
    return pc.replace_substring_regex(trimmed(cells.cast(pa.string())), r"^(\d+)\.0+$", r"\1")


def _zone_parts(text: Cells) -> tuple[Cells, Cells]:
    """Each time without the name of its zone, which DuckDB would guess at, and that name."""
    text = pc.replace_substring_regex(text, _NAME_AFTER_OFFSET, r"\1\2")
    return pc.replace_substring_regex(text, _ZONE, r"\1\3"), pc.struct_field(pc.extract_regex(text, _ZONE), 1)


def _zone_names(text: Cells) -> Cells:
    unnamed = pc.if_else(pc.match_substring_regex(text, _OFFSET), "UTC", _LOCAL)
    return pc.coalesce(pc.utf8_upper(_zone_parts(text)[1]), unnamed)


def _microseconds(cells: Cells) -> Array:
    if pa.types.is_time(cells.type):
        common = pa.time64("us")
    else:
        common = pa.duration("us") if pa.types.is_duration(cells.type) else pa.timestamp("us")
    return as_float64(as_numpy(cells.cast(common, safe=False).cast(pa.int64())))


def _dates(cells: Cells, spelling: str) -> Array:
    import duckdb

    # DuckDB would take 1/5/24 for the year 1, and 1997011 for a day in January.
    shape = {_ISO: r"^\d{4}[-/]", _COMPACT: r"^\d{8}$"}.get(spelling, "")
    text = _as_duckdb_parses(_zone_parts(_as_text(cells))[0], spelling)
    with database.connect() as cursor:
        cursor.register("cells", pa.table({"cell": pc.if_else(pc.match_substring_regex(text, shape), text, None)}))
        if spelling == _ISO:
            parse, formats = "coalesce(try_cast(cell AS TIMESTAMPTZ), try_strptime(cell, ?))", _ISO_FORMATS
        else:
            parse, formats = "try_strptime(cell, ?)", _FAMILIES.get(spelling, [spelling.replace("%n", "%f")])
        try:
            (parsed,) = cursor.execute(f"SELECT epoch_us({parse}) FROM cells", [formats]).fetchnumpy().values()
        except duckdb.Error as error:
            raise SpecError(f"columns.time_format: {str(error).partition(chr(10))[0]}") from None
    times: Array = np.ma.filled(parsed.astype(np.float64), np.nan)
    return times


def _as_duckdb_parses(text: Cells, spelling: str) -> Cells:
    """It takes six decimals at most, and no space before an ISO offset. A number may have lost a zero at either end."""
    text = pc.replace_substring_regex(text, r"(\d[.,]\d{6})\d+", r"\1")
    if spelling == _ISO:
        return pc.replace_substring_regex(text, r"(:\d\d(?:\.\d+)?) +([-+]\d\d(?::?\d\d)?|Z)$", r"\1\2")
    if digits := _YEAR_LAST.get(spelling):
        return pc.replace_substring_regex(text, rf"^(\d{{{digits - 1}}})$", r"0\1")
    if spelling == _DOTTED_MONTH and not _share(text, r"\.[2-9]$"):
        if not _share(text, r"\.0\d$"):
            doubtful = as_numpy(pc.ends_with(text, ".1").fill_null(False))
            refuse(
                doubtful, text, "a month that is clearly January or October", "save the column as text, with two digits"
            )
        return pc.replace_substring_regex(text, r"\.1$", ".10")
    return text


def find_clock(first: Cells, later: Iterable[Cells], columns: ColumnMapping, marks: str) -> Clock:
    """The spelling that most of the first cells have. `later` is read only while day and month are in doubt."""
    if columns.time_format == "unix" and "%Y%m%d%H" in _date_patterns(_as_text(plain(first[:_SAMPLE])), "hours"):
        raise InputError('these are dates with an hour, not Unix times: use time_format = "%Y%m%d%H"', row=0)
    if columns.time_format:
        return Clock(columns, columns.time_format, marks)
    first = plain(first)
    sample = first[:_SAMPLE]
    if pa.types.is_temporal(first.type):
        return Clock(columns, _ISO, marks)
    if not is_text(sample) or _share(sample, r"^\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*$") > 0.5 > _share(
        sample, r"\..*\."
    ):
        return Clock(columns, _numeric_spelling(sample, columns, marks), marks)
    if _share(sample, r"^\W*\d{4}[-/]") > 0.5:
        return Clock(columns, _ISO, marks)
    return Clock(columns, _worded_spelling(first, map(plain, later)), marks)


def _share(text: Cells, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(text, pattern).fill_null(False).cast(pa.int8())).as_py())


def _numeric_spelling(sample: Cells, columns: ColumnMapping, marks: str) -> str:
    """Numbers count in the stated unit, unless they look like dates."""
    values, unit = Clock(columns, _NUMBER, marks)(sample), columns.time_unit
    middle = np.median(values)
    if unit and 19e6 < middle < 21e6 and np.mean(np.isfinite(_dates(sample, _COMPACT))) > 0.5:
        return _COMPACT
    suspects = _date_patterns(_as_text(sample), unit)
    if unit and 1e5 < values.min() <= values.max() < 1e6 and not np.any(values % 1):
        patterns = ("%Y%m", "%y%m%d", "%G%V") if 19e4 < middle < 21e4 else ("%y%m%d",)
        suspects = [pattern for pattern in patterns if np.isfinite(_dates(sample, pattern)).all()] + suspects
    if unit and not suspects:
        ranges = {name: count.usual for name, count in _COUNTS.items() if count.tick != _SECONDS[unit]}
        ranges |= {"%Y%m%d%H%M%S": (19e12, 21e12), "%Y%m%d%H%M": (19e10, 21e10)}
        suspects = [name for name, (low, high) in ranges.items() if low < np.quantile(values, 0.01) <= middle < high]
    if suspects:
        choices = " or ".join(f'time_format = "{name}"' for name in suspects)
        cure = f'add {choices} to [columns], or time_format = "number"'
        raise InputError(f"{values[0]:.15g} may be a date, or a count of {unit or 'steps'}: {cure}", row=0)
    return _NUMBER


def _date_patterns(text: Cells, unit: str | None) -> list[str]:
    """Those that nearly all these numbers fit. With no unit, only those that sort wrongly as numbers."""
    patterns = ["%d%m%Y", "%m%d%Y", *(["%Y%j", "%Y%m%d%H"] if unit else [])]
    if unit and _SECONDS[unit] >= _SECONDS["days"]:
        patterns += ["%m%Y", "%d%m%y", "%m%d%y"] if _share(text, r"^\d{6}$") else []
        patterns += ["%y%m%d%H%M"]
    shapes = {pattern: re.sub("%.", lambda field: _FIELDS[field[0]], pattern) for pattern in patterns}
    shapes |= {pattern: shapes[pattern].replace("(0", "(0?", 1) for pattern in shapes.keys() & _YEAR_LAST}
    if unit == "months" or (_share(text, r"\.\d\d$") and (unit or _share(text, r"\.[2-9]$"))):
        shapes[_DOTTED_MONTH] = _FIELDS["%Y"] + r"\.(0?[1-9]|1[0-2])"
    return [pattern for pattern, shape in shapes.items() if _share(text, f"^{shape}$") > 0.95]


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
