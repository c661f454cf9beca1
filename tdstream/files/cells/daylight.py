"""Times with no zone are read as the clock showed them, unless they show that it was put forward or back."""

from datetime import datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.numbers import Array
from tdstream.errors import InputError

_HOUR = 3.6e9
_HOURS = 131 * 366 * 24  # from 1970 to past the last plausible date
_RARE = 0.001  # what happens in more of a log's hours than this is no sign of anything


class ClockChanges:
    """Watches one pass. In spring an hour has no rows. In autumn one has twice as many, or time goes back within it."""

    def __init__(self, takes_durations: bool) -> None:
        self._takes_durations = takes_durations
        self._counts = np.zeros(_HOURS, np.int64)
        self._back = np.zeros((2, _HOURS), bool)  # from one row to the next; and to the next of the same trajectory
        self._previous: tuple[Array, Array] = np.empty(0), np.empty(0, np.int64)

    def note(self, times: Array, lanes: Array) -> None:
        hours = (times / _HOUR).clip(0, _HOURS - 1).astype(np.int64)
        counts = np.bincount(hours - (first := hours.min()))
        self._counts[first : first + len(counts)] += counts
        self._note_order(np.append(self._previous[0], times[0]), np.append(self._previous[1], lanes[0]))
        self._note_order(times, lanes)
        self._previous = times[-1:], lanes[-1:]

    def _note_order(self, times: Array, lanes: Array) -> None:
        back = np.flatnonzero(times[1:] < times[:-1])
        hours = (times[[back, back + 1]] / _HOUR).clip(0, _HOURS - 1).astype(np.int64)
        within = hours[0] == hours[1]
        self._back[0, hours[0, within]] = self._back[1, hours[0, within & (lanes[back] == lanes[back + 1])]] = True

    def finish(self, column: str) -> None:
        filled = np.flatnonzero(self._counts)
        signs = [(filled[back[filled]], -1) for back in self._back]
        if self._takes_durations:
            gaps, counts = np.diff(filled), self._counts[filled]
            doubled = (gaps[:-1] == 1) & (gaps[1:] == 1) & (counts[1:-1] > 1.5 * np.maximum(counts[:-2], counts[2:]))
            signs += [(filled[:-1][gaps == 2] + 1, 1), (filled[1:-1][doubled], -1)]
        for hours, way in signs:
            if len(hours) <= 1 + _RARE * len(filled):
                for hour in hours.tolist():
                    _ask_if_changed(datetime(1970, 1, 1) + timedelta(hours=hour), way, filled, column)


def _ask_if_changed(hour: datetime, way: int, filled: Array, column: str) -> None:
    for zone in _zones():
        before, after = (hour.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
        # A log cannot be from a zone that skipped one of the hours in which it has rows.
        if (before - after) * way > 0 and not _readings((filled + 0.5) * _HOUR, zone.key)[2].any():
            sign = "has no rows" if way > 0 else "seems to come twice"
            raise InputError(
                f"the hour from {hour:%Y-%m-%d %H:%M} {sign}, as when daylight saving time changes the clocks: give the"
                " times in UTC or with their offsets, or name the column as time in [columns] and add their zone, as in"
                ' time_zones = { LOCAL = "Europe/Berlin" }, or time_zones = { LOCAL = 0 } to take them as they stand',
                column=column,
            )


@cache
def _zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones() if "/" in name]


def from_zone(times: Array, zone: str) -> Array:
    """From microseconds as the zone's clocks showed them, to UTC."""
    in_utc, repeated, skipped = _readings(times, zone)
    if (unclear := repeated | skipped).any():
        row = int(unclear.argmax())
        problem = "came twice, as the clocks went back" if repeated[row] else "never came, as the clocks went forward"
        raise InputError(
            f"in {zone}, {np.datetime64(int(times[row] // 1e6), 's')} {problem}: give this time with its offset, or put"
            " time_zones = { LOCAL = 0 } in [columns] to take all times as they stand",
            row=row,
        )
    return in_utc


def _readings(times: Array, zone: str) -> tuple[Array, Array, Array]:
    """The times in UTC, and which of them the zone repeated and skipped."""
    shown = pa.array(times.astype(np.int64), pa.timestamp("us"))
    early, late = (
        pc.assume_timezone(shown, zone, ambiguous=end, nonexistent=end).cast(pa.int64()).to_numpy()
        for end in ("earliest", "latest")
    )
    return early.astype(np.float64), late - early > 1, late - early == 1  # the two sides of a gap are a tick apart
