"""Makes the time between and after a trajectory's rows count.

A log of events shows who came back, and only those. Rows added at fixed steps of silence show the others as well.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.rows import NamedArrays, take, windows
from tdstream.files.sources.table import chunk_rows

MOST_SILENT_STEPS = 100_000


def with_silence(chunks: Iterable[NamedArrays], every: float, states: Array, until: float) -> Iterator[NamedArrays]:
    """`every` and `until` are in the ticks of the time column."""
    for window in windows(chunks):
        rows = window.rows
        copies = (1 + _silent_steps(rows, window.following, every, until)) * window.settled
        ends = np.cumsum(copies)
        size = chunk_rows(states[0].size + rows["reward"][0].size)
        for start in range(0, int(copies.sum()), size):
            places = np.arange(start, min(start + size, ends[-1]))
            sources = np.searchsorted(ends, places, side="right")
            steps = places - (ends - copies)[sources]
            added = _silenced(take(rows, sources), steps, every, states)
            added["last"] &= places == ends[sources] - 1
            yield _censored(added, until - every)


def _silent_steps(rows: NamedArrays, following: Array, every: float, until: float) -> Array:
    """How many rows to add after each. A row that comes exactly on a step takes that step's place."""
    to_the_end = np.floor((until - rows["time"]) / every)
    to_the_next = np.ceil((rows["time"].take(following) - rows["time"]) / every) - 1
    steps = np.where(following >= 0, np.minimum(to_the_next, to_the_end), to_the_end * rows["last"]).clip(0)
    steps[rows["terminated"] | rows["truncated"]] = 0
    if len(wrong := np.flatnonzero(steps > MOST_SILENT_STEPS)):
        problem = f"over {MOST_SILENT_STEPS:,} steps of silence follow: check this row's time, or raise silence.every"
        raise InputError(problem, row=int(rows["row"][wrong[0]]))
    whole: Array = steps.astype(np.int64)
    return whole


def _silenced(rows: NamedArrays, steps: Array, every: float, states: Array) -> NamedArrays:
    """Copies of real rows, changed into the given step of the silence after them. Step 0 is the row itself."""
    silent = np.flatnonzero(steps)
    rows["state"] = rows["state"].astype(np.promote_types(rows["state"].dtype, states.dtype), copy=False)
    rows["state"][silent] = states.take(steps[silent] - 1, axis=0, mode="clip")
    rows["reward"][silent] = 0
    for mark in {"gap", "no_state"} & rows.keys():
        rows[mark][silent] = False
    if "index" in rows:
        rows["silent"] = steps > 0
    rows["time"] += steps * every
    if "ratio" in rows:  # silence takes no action, while a weight belongs to the whole trajectory
        rows["ratio"][silent] = 1
    return rows


def _censored(rows: NamedArrays, horizon: float) -> NamedArrays:
    """Past the horizon only the quick outcomes are seen, so keeping those would overstate them. Keep none."""
    late = rows["time"] > horizon
    return rows | {
        "terminated": rows["terminated"] & ~late,
        "truncated": rows["truncated"] | late,
        "open": late & ~rows["truncated"],
    }
