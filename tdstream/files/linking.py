"""Takes from each row's successor what the row does not say itself: the next state, and how long the step took."""

from collections.abc import Iterable, Iterator

import numpy as np

from tdstream.files.rows import Rows, take, windows

_SPENT = ("last", "start", "step", "age", "truncated")


def linked(chunks: Iterable[Rows], ticks_in_unit: float | None) -> Iterator[Rows]:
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
