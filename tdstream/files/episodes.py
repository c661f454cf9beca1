"""Where each episode ends and how, and which of its rows each one is."""

from collections.abc import Iterable, Iterator

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.layout import Layout
from tdstream.files.rows import Rows, count, lane_order, take, windows


def with_endings(chunks: Iterable[Rows], layout: Layout, time_limit: int | None) -> Iterator[Rows]:
    if time_limit:
        return _by_time_limit(chunks, layout, time_limit)
    return _by_starts(chunks) if "start" in layout else iter(chunks)


def closed(rows: Rows) -> Rows:
    """A trajectory that merely stops was truncated. No row is both terminated and truncated."""
    return rows | {"truncated": (rows["truncated"] | rows.get("last", False)) & ~rows["terminated"]}


def _before_start(rows: Rows, following: Array) -> Array:
    return rows["start"].take(following) & (following >= 0) if "start" in rows else np.zeros(len(following), bool)


def _by_starts(chunks: Iterable[Rows]) -> Iterator[Rows]:
    for rows, following, settled in windows(chunks):
        yield take(rows | {"truncated": rows["truncated"] | _before_start(rows, following)}, np.flatnonzero(settled))


def _by_time_limit(chunks: Iterable[Rows], layout: Layout, limit: int) -> Iterator[Rows]:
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
        flags = _flags(rows, marked, layout, limit)
        yield take(rows | flags, np.flatnonzero(settled))


def _flags(rows: Rows, marked: Array, layout: Layout, limit: int) -> Rows:
    in_time = rows["step"] < limit
    if "terminated" in layout:
        # Beside a truncated column, it means what it says. Alone, it is a "done" flag that time limits set too.
        terminated = rows["terminated"] & (in_time | ("truncated" in layout))
    else:
        # A trajectory of one episode is complete. Where episodes follow one another, the log may have cut the last.
        complete = rows["last"] & (rows["step"] == rows["age"]) & ("trajectory" in layout)
        terminated = (marked | complete) & in_time & ~rows["truncated"]
    return {"terminated": terminated, "truncated": marked & ~terminated}


def with_counted_states(chunks: Iterable[Rows], states: Array) -> Iterator[Rows]:
    """An episode's first row gets the first state, and so on. The last state is for all the rest."""
    for rows, following, settled in windows(_with_counters(chunks, "step")):
        stops = rows["terminated"] | rows["truncated"] | (following < 0)
        rows["step"] = _count_on(rows["step"], lane_order(rows["trajectory"]), stops)
        yield take(rows | {"state": states.take(rows["step"] - 1, axis=0, mode="clip")}, np.flatnonzero(settled))


def _with_counters(chunks: Iterable[Rows], *names: str) -> Iterator[Rows]:
    return (rows | dict.fromkeys(names, np.ones(count(rows), np.int64)) for rows in chunks)


def _count_on(counts: Array, order: Array, stops: Array) -> Array:
    """Along `order`, count up from each first row's own count until a stop."""
    places = np.arange(len(order))
    firsts = np.maximum.accumulate(places * np.roll(stops.take(order), 1))
    counted = np.empty_like(counts)
    counted[order] = counts.take(order).take(firsts) + places - firsts
    return counted
