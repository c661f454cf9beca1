"""Where each episode ends and how, and the transitions that its rows make."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.buffers import as_bits, counted, empty, filtered, joined, taken
from tdstream.files.questions import DroppedRewards
from tdstream.files.roles import ENDINGS, Roles
from tdstream.files.rows import NamedArrays, count, windows
from tdstream.mapping import ColumnMapping

# What a step takes from the row that it leads to, and under which name.
_FROM_SUCCESSOR = {"truncated": "truncated", "open": "open", "time": "next_time", "place": "next_place"}
_SPENT = ("last", "start", "step", "age", "truncated", "open", "no_state", "flagged")


def with_endings(
    chunks: Iterator[NamedArrays], restarts: bool, roles: Roles, columns: ColumnMapping
) -> Iterator[NamedArrays]:
    """Flags the ends of episodes that a time limit, start flags or a restarting clock show."""
    if columns.time_limit:
        return _by_time_limit(chunks, restarts, roles, columns.time_limit, columns.last_row == "terminated")
    if "start" in roles or restarts:
        return _by_starts(chunks, restarts, columns.last_row or "truncated")
    return chunks


def closed(rows: NamedArrays, last_row: str | None) -> NamedArrays:
    """A trajectory that merely stops was truncated, unless `last_row` ends it. No row has both flags.

    `open` marks the rows that are truncated only because the log stops there.
    """
    stops = rows["last"] & ~rows["truncated"] if "last" in rows else np.zeros(count(rows), bool)
    terminated = rows["terminated"] | stops if last_row == "terminated" else rows["terminated"]
    going_on, left_open = ~terminated, stops | rows["open"] if "open" in rows else stops
    return rows | {
        "terminated": terminated,
        "truncated": (rows["truncated"] | stops) & going_on,
        "open": left_open & going_on,
    }


def _before_start(rows: NamedArrays, following: Array, restarts: bool) -> Array:
    starts = rows["start"].take(following) if "start" in rows else False
    goes_back = rows["time"].take(following) < rows["time"] if restarts else False
    before: Array = (following >= 0) & (starts | goes_back)
    return before


def _by_starts(chunks: Iterable[NamedArrays], restarts: bool, ending: str) -> Iterator[NamedArrays]:
    for window in windows(chunks):
        ends = _before_start(window.rows, window.following, restarts) & ~window.rows["truncated"]
        yield window.settled_rows(**{ending: window.rows[ending] | ends})


def _by_time_limit(
    chunks: Iterable[NamedArrays], restarts: bool, roles: Roles, limit: int, last_row_ends: bool
) -> Iterator[NamedArrays]:
    """An episode of `limit` rows was truncated. With no terminated column, a shorter one terminated."""
    for window in windows(_with_counters(chunks, "step", "age")):
        rows, following, order = window.rows, window.following, window.order
        marked = rows["terminated"] | rows["truncated"] | _before_start(rows, following, restarts)
        rows["step"] = _count_on(rows["step"], order, marked | (following < 0))
        rows["age"] = _count_on(rows["age"], order, following < 0)
        if len(over := np.flatnonzero(rows["step"] > limit)):
            problem = (
                f"this episode is longer than the time_limit of {limit:,} rows: raise it, or mark where episodes end"
            )
            raise InputError(problem, row=int(rows["row"][over[0]]))
        terminated = _terminations(rows, marked, roles, limit)
        if last_row_ends:
            marked |= rows["last"] & (rows["step"] == limit)
        yield window.settled_rows(terminated=terminated, truncated=marked & ~terminated)


def _terminations(rows: NamedArrays, marked: Array, roles: Roles, limit: int) -> Array:
    in_time = rows["step"] < limit
    if {"terminated", "done"} & roles.keys():
        # Beside a second flag, it means what it says. Alone, it is a done flag that time limits set too.
        terminated: Array = rows["terminated"] & (in_time | (len(ENDINGS & roles.keys()) > 1))
    else:
        # A trajectory of one episode is complete. Where episodes follow one another, the log may have cut the last.
        complete = rows["last"] & (rows["step"] == rows["age"]) & ("trajectory" in roles)
        terminated = (marked | complete) & in_time & ~rows["truncated"]
    return terminated


def with_counted_states(chunks: Iterable[NamedArrays], states: Array) -> Iterator[NamedArrays]:
    """An episode's first row gets the first state, and so on. The last state is for all the rest."""
    return (rows | {"state": states.take(rows["step"] - 1, axis=0, mode="clip")} for rows in with_steps(chunks))


def with_steps(chunks: Iterable[NamedArrays]) -> Iterator[NamedArrays]:
    """Numbers each episode's rows from 1, as `step`."""
    for window in windows(_with_counters(chunks, "step")):
        rows = window.rows
        stops = rows["terminated"] | rows["truncated"] | (window.following < 0)
        rows["step"] = _count_on(rows["step"], window.order, stops)
        yield window.settled_rows()


class Ends(NamedTuple):
    """A chunk, the `places` of the rows that end an episode, and those rows' flags and clocks."""

    rows: NamedArrays
    places: Array
    ends: NamedArrays


def ends_of(chunks: Iterable[NamedArrays], counting: bool, interleaved: bool) -> Iterator[Ends]:
    """From closed rows. With `counting`, each end has its `step`, which is the length of its episode."""
    latest = -1  # the place of the last end, counted from the start of this chunk
    for rows in filter(count, with_steps(chunks) if counting and interleaved else chunks):
        places = np.flatnonzero(rows["terminated"] | rows["truncated"])
        roles = ["terminated", "truncated", "open", "time"] + ["step"] * (counting and interleaved)
        ends = {role: rows[role].take(places) for role in roles if role in rows}
        if counting and not interleaved:
            bounds = np.append(latest, places)
            ends["step"], latest = bounds[1:] - bounds[:-1], bounds[-1] - count(rows)
        yield Ends(rows, places, ends)


def _with_counters(chunks: Iterable[NamedArrays], *names: str) -> Iterator[NamedArrays]:
    return (rows | dict.fromkeys(names, np.broadcast_to(np.int64(1), count(rows))) for rows in chunks)


def _count_on(counts: Array, order: Array, stops: Array) -> Array:
    """Along `order`, count up from each first row's own count until a stop. The last row is one."""
    bounds = np.append(0, np.flatnonzero(stops.take(order)) + 1)
    in_order = counted(0, len(order))
    in_order += np.repeat(counts[order.take(bounds[:-1])] - bounds[:-1], np.diff(bounds))
    numbers = empty(counts.shape, counts.dtype)
    numbers[order] = in_order
    return numbers


def linked(
    chunks: Iterable[NamedArrays], interleaved: bool, ticks_in_unit: float | None, dropped: DroppedRewards
) -> Iterator[NamedArrays]:
    """Takes from each row's successor what the row does not say itself: the next state, and how long the step took.

    A truncated row has no successor, so it only supplies the state that the row before it reached.
    """
    for rows, ends, own, of_successors in (_in_windows if interleaved else _in_runs)(chunks):
        steps = {role: own(role) for role in rows if role not in _SPENT}
        steps |= {name: of_successors(role) for role, name in _FROM_SUCCESSOR.items() if role in rows}
        if "next_state" not in steps:
            steps["next_state"] = of_successors("state")
            steps |= {"gap": steps["gap"] | of_successors("no_state")} if "no_state" in rows else {}
        if ticks_in_unit:
            steps["duration"] = (steps["next_time"] - steps["time"]) / ticks_in_unit
        ends = ends[rows["flagged"][ends]] if "flagged" in rows else ends
        dropped.note(steps["reward"], rows["reward"].take(ends, axis=0), rows["row"].take(ends))
        yield steps


class _Links(NamedTuple):
    """A column of the rows that make a step, or of their successors. A terminated row is its own successor.

    `ends` has the places of the rows that make none.
    """

    rows: NamedArrays
    ends: Array
    own: Callable[[str], Array]
    of_successors: Callable[[str], Array]


def _in_windows(chunks: Iterable[NamedArrays]) -> Iterator[_Links]:
    for window in windows(chunks):
        rows, settled = window.rows, window.settled
        kept, ended = np.flatnonzero(settled & ~rows["truncated"]), np.flatnonzero(rows["terminated"])
        window.following[ended] = ended
        after = taken(window.following, kept)
        ends = np.flatnonzero(settled & rows["truncated"])
        yield _Links(rows, ends, partial(_at, rows, kept), partial(_at, rows, after))


def _at(rows: NamedArrays, places: Array, role: str) -> Array:
    return taken(rows[role], places)


def _in_runs(chunks: Iterable[NamedArrays]) -> Iterator[_Links]:
    for rows, later in pairwise(chain(filter(count, chunks), [{}])):
        runs = _Runs(rows, later)
        yield _Links(rows, runs.cuts, runs.own, runs.of_successors)


class _Runs:
    """Where trajectories come whole, a step leads to the next step, except at the few that end an episode."""

    def __init__(self, rows: NamedArrays, later: NamedArrays) -> None:
        terminated, truncated = rows["terminated"], rows["truncated"]
        self._rows, self._kept, self._own = rows, as_bits(~truncated), dict[str, Array]()
        self._beyond = {} if terminated[-1] or truncated[-1] else later
        self.cuts, ended = np.flatnonzero(truncated), np.flatnonzero(terminated)
        before = self.cuts[self.cuts > 0] - 1
        before = before[~(terminated[before] | truncated[before])]
        self._reached, last = np.append(before + 1, ended), np.append(before, ended)
        self._last_steps = last - np.searchsorted(self.cuts, last)

    def own(self, role: str) -> Array:
        if role not in self._own:
            self._own[role] = filtered(self._rows[role], self._kept) if len(self.cuts) else self._rows[role]
        return self._own[role]

    def of_successors(self, role: str) -> Array:
        own = self.own(role)
        values = joined([own[1:], self._beyond[role][:1] if self._beyond else own[-1:]])
        values[self._last_steps] = self._rows[role].take(self._reached, axis=0)
        return values


def cut_at_gaps(chunks: Iterable[NamedArrays]) -> Iterator[NamedArrays]:
    """Truncates each step that comes before one that is to be left out, so that no trace crosses the gap."""
    for window in windows(steps | {"last": steps["terminated"] | steps["truncated"]} for steps in chunks):
        steps, following = window.rows, window.following
        before_gap = steps["gap"].take(following) & (following >= 0) & ~steps["terminated"]
        yield window.settled_rows(truncated=steps["truncated"] | before_gap)
