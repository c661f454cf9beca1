"""Where each episode ends and how, and the transitions that its rows make."""

from collections.abc import Iterable, Iterator

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.roles import Roles
from tdstream.files.rows import NamedArrays, count, lane_order, take, windows


def with_endings(chunks: Iterable[NamedArrays], roles: Roles, time_limit: int | None) -> Iterator[NamedArrays]:
    if time_limit:
        return _by_time_limit(chunks, roles, time_limit)
    return _by_starts(chunks) if "start" in roles else iter(chunks)


def closed(rows: NamedArrays) -> NamedArrays:
    """A trajectory that merely stops was truncated. No row is both terminated and truncated."""
    return rows | {"truncated": (rows["truncated"] | rows.get("last", False)) & ~rows["terminated"]}


def _before_start(rows: NamedArrays, following: Array) -> Array:
    return rows["start"].take(following) & (following >= 0) if "start" in rows else np.zeros(len(following), bool)


def _by_starts(chunks: Iterable[NamedArrays]) -> Iterator[NamedArrays]:
    for rows, following, settled in windows(chunks):
        yield take(rows | {"truncated": rows["truncated"] | _before_start(rows, following)}, np.flatnonzero(settled))


def _by_time_limit(chunks: Iterable[NamedArrays], roles: Roles, limit: int) -> Iterator[NamedArrays]:
    """An episode of `limit` rows was truncated. With no terminated column, a shorter one terminated."""
    for rows, following, settled in windows(_with_counters(chunks, "step", "age")):
        marked = rows["terminated"] | rows["truncated"] | _before_start(rows, following)
        order = lane_order(rows["trajectory"])
        rows["step"] = _count_on(rows["step"], order, marked | (following < 0))
        rows["age"] = _count_on(rows["age"], order, following < 0)
        if len(over := np.flatnonzero(rows["step"] > limit)):
            problem = (
                f"this episode is longer than the time_limit of {limit:,} rows: raise it, or mark where episodes end"
            )
            raise InputError(problem, row=int(rows["row"][over[0]]))
        flags = _flags(rows, marked, roles, limit)
        yield take(rows | flags, np.flatnonzero(settled))


def _flags(rows: NamedArrays, marked: Array, roles: Roles, limit: int) -> NamedArrays:
    in_time = rows["step"] < limit
    if "terminated" in roles:
        # Beside a truncated column, it means what it says. Alone, it is a "done" flag that time limits set too.
        terminated = rows["terminated"] & (in_time | ("truncated" in roles))
    else:
        # A trajectory of one episode is complete. Where episodes follow one another, the log may have cut the last.
        complete = rows["last"] & (rows["step"] == rows["age"]) & ("trajectory" in roles)
        terminated = (marked | complete) & in_time & ~rows["truncated"]
    return {"terminated": terminated, "truncated": marked & ~terminated}


def with_counted_states(chunks: Iterable[NamedArrays], states: Array) -> Iterator[NamedArrays]:
    """An episode's first row gets the first state, and so on. The last state is for all the rest."""
    for rows, following, settled in windows(_with_counters(chunks, "step")):
        stops = rows["terminated"] | rows["truncated"] | (following < 0)
        rows["step"] = _count_on(rows["step"], lane_order(rows["trajectory"]), stops)
        yield take(rows | {"state": states.take(rows["step"] - 1, axis=0, mode="clip")}, np.flatnonzero(settled))


def _with_counters(chunks: Iterable[NamedArrays], *names: str) -> Iterator[NamedArrays]:
    return (rows | dict.fromkeys(names, np.ones(count(rows), np.int64)) for rows in chunks)


def _count_on(counts: Array, order: Array, stops: Array) -> Array:
    """Along `order`, count up from each first row's own count until a stop."""
    places = np.arange(len(order))
    firsts = np.maximum.accumulate(places * np.roll(stops.take(order), 1))
    counted = np.empty_like(counts)
    counted[order] = counts.take(order).take(firsts) + places - firsts
    return counted


_SPENT = ("last", "start", "step", "age", "truncated")


def linked(chunks: Iterable[NamedArrays], ticks_in_unit: float | None) -> Iterator[NamedArrays]:
    """A truncated row has no successor, so it only supplies the state that the row before it reached."""
    for rows, following, settled in windows(chunks):
        kept = np.flatnonzero(settled & ~rows["truncated"])
        steps = take({role: rows[role] for role in rows if role not in _SPENT}, kept)
        after = np.where(steps["terminated"], kept, following.take(kept))
        steps["truncated"] = rows["truncated"].take(after)
        if "next_state" not in steps:
            steps["next_state"] = rows["state"].take(after, axis=0)
        if ticks_in_unit:
            steps["duration"] = (rows["time"].take(after) - steps["time"]) / ticks_in_unit
        yield steps
