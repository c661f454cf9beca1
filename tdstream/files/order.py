"""Brings each trajectory's rows into time order, and marks its last one, in memory that does not follow the file.

Most logs are in order already. A first look at the trajectory and time columns alone shows whether this one is.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.roles import ENDINGS, Roles
from tdstream.files.rows import NamedArrays, Scan, join, repeats, successors, take
from tdstream.files.sources.table import PART_ROWS
from tdstream.files.spill import sort
from tdstream.numerics.layout import DEFAULT_LANES


class RowOrder(NamedTuple):
    arranged: Callable[[Iterator[NamedArrays]], Iterator[NamedArrays]] = iter  # takes any pass over the log
    restarts: bool = False  # the clock starts again with each episode
    interleaved: bool = False
    reverses_ties: bool = False


class FirstLook:
    """One pass that finds a log's order.

    Another job that needs such a pass may share it by reading `rows`, with the `also` roles in them. What it finds
    holds if the order then turns out to be `AS_STORED`.
    """

    def __init__(self, scan: Scan, roles: Roles, also: Sequence[str] = ()) -> None:
        self._scan, self._roles, self._drift, self._grouped = scan, roles, _ClockDrift(), False
        self._keys = [role for role in ("trajectory", "time") if role in roles]
        self._wanted = [*self._keys, *ENDINGS, "start"] if "time" in roles else self._keys
        self.rows = self._while_grouped(_marking_changes(scan([*self._wanted, *also])))

    def _while_grouped(self, chunks: Iterable[NamedArrays]) -> Iterator[NamedArrays]:
        """Stops early, unless trajectories come whole, one after another."""
        seen: list[Array] = []
        previous: list[NamedArrays] = []
        for rows in chunks:
            seen.append(rows["trajectory"].take(np.flatnonzero(rows["last"])))
            if repeats(seen[-1]):
                return
            if "time" in rows:
                for part in join([*previous, take(rows, np.array([0]))]), rows:
                    self._drift.note(part, slice(1, None), ~part["last"][:-1])
                if self._drift.is_shuffled:
                    return
                previous = [take(rows, np.array([-1]))]
            yield rows
        self._grouped = not (seen and repeats(np.concatenate(seen)))

    def order(self, time_order: str | None, dated: bool) -> RowOrder:
        if not self._keys:
            return AS_STORED
        deque(self.rows, 0)
        drift, last_rows = self._drift, None
        if not self._grouped:
            drift = _ClockDrift()
            last_rows = _last_rows(self._scan(self._wanted), drift)
        time_order = drift.verdict(self._roles, dated) if time_order is None and "time" in self._keys else time_order
        restarts = time_order == "restarts"
        if restarts or not (drift.back or time_order == "newest_first"):
            if self._grouped:
                return AS_STORED._replace(restarts=restarts)
            if last_rows is not None:
                return RowOrder(partial(_marking_rows, last_rows), restarts, interleaved=True)
        keys = ["trajectory"] if restarts else self._keys
        reverse = time_order == "newest_first"
        return RowOrder(lambda chunks: _marking_changes(sort(chunks, keys, reverse)), restarts, reverses_ties=reverse)


class _ClockDrift:
    """How time moves from each row to the next of its trajectory."""

    def __init__(self) -> None:
        self.forward = self.back = self.back_within_episodes = 0
        self._first_back = 0
        self._starts = self._later = (np.inf, -np.inf)  # the range of the times that it goes back to, and on to

    def note(self, rows: NamedArrays, following: Array | slice, linked: Array) -> None:
        """Each row is compared with the one `following` it, where the two are `linked`."""
        if "time" not in rows:
            return
        times, reached = rows["time"][: len(linked)], rows["time"][following]
        forward, back = (reached > times) & linked, np.flatnonzero((reached < times) & linked)
        between = rows["terminated"][back] | rows["truncated"][back]
        if "start" in rows:
            between |= rows["start"][following][back]
        if len(back) and not self.back:
            self._first_back = int(rows["row"][following][back[0]])
        self._starts = _widened(self._starts, np.append(reached[back], rows["time"][: int(np.isinf(self._starts[0]))]))
        self._later = _widened(self._later, reached, forward)
        self.forward += int(np.count_nonzero(forward))
        self.back += len(back)
        self.back_within_episodes += len(back) - int(np.count_nonzero(between))

    @property
    def is_shuffled(self) -> bool:
        """So clearly that there is no need to look further."""
        return self.back_within_episodes > 1000 and 0 < self.forward < 1.5 * self.back and not self._returns_to_start

    @property
    def _returns_to_start(self) -> bool:
        """Time goes back only to about where it began: closer to that than to any time that it goes on to."""
        spread = self._starts[1] - self._starts[0]
        return not spread or spread < self._later[0] - self._starts[1]

    def verdict(self, roles: Roles, dated: bool) -> str:
        """One of the choices of `time_order`, or a question."""
        if not self.back or not self.forward:
            return "newest_first" if self.back_within_episodes else "sort"
        if not self.back_within_episodes:
            if self._returns_to_start:
                return "restarts"
            unclear = not dated
        elif self._returns_to_start:
            unclear = self.forward > self.back and not (dated and "trajectory" in roles)
        else:  # long rises, each from low down
            low = self._starts[1] < (self._starts[0] + self._later[1]) / 2
            unclear = low and not dated and self.forward >= 2 * self.back > 2
        if unclear:
            raise InputError(
                'time goes back here. Add to [columns] time_order = "restarts" if it starts again with each episode, or'
                ' time_order = "sort" if the rows are out of order',
                row=self._first_back,
                column=roles["time"][0],
            )
        return "sort"


def _widened(extent: tuple[float, float], times: Array, among: Array | bool = True) -> tuple[float, float]:
    return float(times.min(initial=extent[0], where=among)), float(times.max(initial=extent[1], where=among))


def _last_rows(chunks: Iterable[NamedArrays], drift: _ClockDrift) -> Array | None:
    """Where each of the interleaved trajectories ends. None if they are shuffled, or too many for a model."""
    latest: list[NamedArrays] = []
    crowded = False
    for chunk in chunks:
        rows = join([*latest, chunk])
        following = successors(rows["trajectory"])
        drift.note(rows, following, following >= 0)
        ends = np.flatnonzero(following < 0)
        crowded |= len(ends) > DEFAULT_LANES
        latest = [take(rows, ends[-DEFAULT_LANES:])]
        if drift.is_shuffled or (crowded and "time" not in rows):
            return None
    return None if crowded else latest[0]["row"]


def _marking_rows(last_rows: Array, chunks: Iterable[NamedArrays]) -> Iterator[NamedArrays]:
    return (rows | {"last": _among(rows["row"], last_rows)} for rows in chunks)


def _among(numbers: Array, wanted: Array) -> Array:
    """Both are ascending."""
    found = np.zeros(len(numbers), bool)
    found[np.searchsorted(numbers, wanted[(wanted >= numbers[0]) & (wanted <= numbers[-1])])] = True
    return found


def _marking_changes(chunks: Iterable[NamedArrays]) -> Iterator[NamedArrays]:
    for rows, after in pairwise(chain(chunks, [{}])):
        lanes = rows["trajectory"]
        yield rows | {"last": np.append(lanes[1:] != lanes[:-1], not after or after["trajectory"][0] != lanes[-1])}


AS_STORED = RowOrder(_marking_changes)


def check_file_order(chunks: Iterable[NamedArrays], files: Sequence[str]) -> None:
    """Asks if a trajectory goes on from one file into another, and only the order of the files says which way."""
    edges = join([_edges(rows) for rows in chunks])
    keys = [edges[role] for role in ("time", "trajectory") if role in edges]
    order = np.lexsort(keys)
    edges, tied = take(edges, order), np.all([np.diff(key.take(order)) == 0 for key in keys], axis=0)
    parts, groups = edges["row"] // PART_ROWS, np.append(0, np.cumsum(~tied))
    crosses = tied & (np.diff(parts) != 0)
    left_open = np.append(crosses | ~tied, True) & ~(edges["terminated"] | edges["truncated"])
    for place in np.flatnonzero(crosses & np.isin(groups[:-1], groups[left_open])):
        raise unknown_file_order(files[parts[place] - 1], files[parts[place + 1] - 1], "a trajectory has rows in both")


def unknown_file_order(first: str, second: str, reason: str) -> InputError:
    return InputError(
        f'nothing shows whether {first} or {second} is older, and {reason}: add to [columns] file_order = "ascending"'
        ' if the names go from old to new, "descending" if they go from new to old, as when log.1 is older than log, or'
        ' "listed" and list the files oldest first'
    )


def _edges(rows: NamedArrays) -> NamedArrays:
    """The first and the last row of each trajectory."""
    lanes = rows["trajectory"]
    return take(rows, np.flatnonzero((successors(lanes) < 0) | (successors(lanes[::-1]) < 0)[::-1]))


def is_chronological(chunks: Iterable[NamedArrays]) -> bool:
    """Whether time never goes back, even between trajectories."""
    latest = -np.inf
    for rows in chunks:
        if np.any(np.diff(rows["time"], prepend=latest) < 0):
            return False
        latest = rows["time"][-1]
    return True
