"""Brings each trajectory's rows into time order, and marks its last one, in memory that does not follow the file.

Most logs are in order already. A first look at the trajectory and time columns alone shows whether this one is.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import numpy as np

from tdstream.data.numbers import Array
from tdstream.files.roles import Roles
from tdstream.files.rows import NamedArrays, Scan, count, join, successors, take
from tdstream.files.spill import sort
from tdstream.numerics.layout import DEFAULT_LANES


def in_order(scan: Scan, roles: Roles) -> Iterator[NamedArrays]:
    keys = [role for role in ("trajectory", "time") if role in roles]
    wanted = [*keys, "terminated", "truncated", "start"] if "time" in keys else keys
    origin = next(scan(["time"]))["time"][0] if "time" in keys else 0
    if not keys or _is_grouped(scan(wanted), origin):
        return _marking_changes(scan(None))
    if (last_rows := _last_rows(scan(wanted), origin)) is not None:
        return (rows | {"last": _among(rows["row"], last_rows)} for rows in scan(None))
    return _marking_changes(sort(scan(None), keys))


def _is_grouped(chunks: Iterable[NamedArrays], origin: float) -> bool:
    """Whether trajectories come whole, one after another, each in time order."""
    seen: list[Array] = []
    previous: list[NamedArrays] = []
    for chunk in chunks:
        rows = join([*previous, chunk])
        lanes = rows["trajectory"]
        changes = lanes[1:] != lanes[:-1]
        seen.append(lanes[np.concatenate([[not previous], changes])])
        if _repeats(seen[-1]):
            return False
        if "time" in rows:
            back = np.flatnonzero((rows["time"][1:] < rows["time"][:-1]) & ~changes)
            if not _are_restarts(rows, back, back + 1, origin):
                return False
        previous = [take(rows, np.array([-1]))]
    return not (seen and _repeats(np.concatenate(seen)))


def _repeats(lanes: Array) -> bool:
    ordered = np.sort(lanes)
    return bool(np.any(ordered[1:] == ordered[:-1]))


def _last_rows(chunks: Iterable[NamedArrays], origin: float) -> Array | None:
    """Where each of the interleaved trajectories ends. None if one is out of order, or a model could not track all."""
    latest: list[NamedArrays] = []
    for chunk in chunks:
        rows = join([*latest, chunk])
        following = successors(rows["trajectory"])
        if "time" in rows:
            back = np.flatnonzero((rows["time"].take(following) < rows["time"]) & (following >= 0))
            if not _are_restarts(rows, back, following[back], origin):
                return None
        latest = [take(rows, np.flatnonzero(following < 0))]
        if count(latest[0]) > DEFAULT_LANES:
            return None
    return latest[0]["row"]


def _are_restarts(rows: NamedArrays, before: Array, after: Array, origin: float) -> bool:
    """Time may go back in one way: a clock that starts each episode where it started the first."""
    between_episodes = rows["terminated"][before] | rows["truncated"][before]
    if "start" in rows:
        between_episodes |= rows["start"][after]
    return bool(np.all(between_episodes & (rows["time"][after] == origin)))


def _among(numbers: Array, wanted: Array) -> Array:
    """Both are ascending."""
    found = np.zeros(len(numbers), bool)
    found[np.searchsorted(numbers, wanted[(wanted >= numbers[0]) & (wanted <= numbers[-1])])] = True
    return found


def _marking_changes(chunks: Iterable[NamedArrays]) -> Iterator[NamedArrays]:
    for rows, after in pairwise(chain(chunks, [{}])):
        lanes = rows["trajectory"]
        yield rows | {"last": np.append(lanes[1:] != lanes[:-1], not after or after["trajectory"][0] != lanes[-1])}


def is_chronological(chunks: Iterable[NamedArrays]) -> bool:
    """Whether time never goes back, even between trajectories."""
    latest = -np.inf
    for rows in chunks:
        if np.any(np.diff(rows["time"], prepend=latest) < 0):
            return False
        latest = rows["time"][-1]
    return True
