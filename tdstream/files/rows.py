"""Parsed rows on their way to becoming transitions, and how each meets the next row of its trajectory.

Rows are arrays by role. `row` is the number that messages show, and `last` marks the final row of a trajectory.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tdstream.data.arrow.text import as_numpy
from tdstream.data.columns import COLUMNS
from tdstream.data.numbers import Array
from tdstream.data.transitions import Transitions
from tdstream.files.buffers import counted, empty, joined, taken

NamedArrays = dict[str, Array]
Scan = Callable[[Collection[str] | None], Iterator[NamedArrays]]  # one pass over a log, for these roles or for all


def count(rows: NamedArrays) -> int:
    return len(next(iter(rows.values())))


def as_transitions(rows: NamedArrays) -> Transitions:
    return Transitions(**{name: rows[name] for name in COLUMNS if name in rows})


def take(rows: NamedArrays, places: Array) -> NamedArrays:
    return {role: taken(column, places) for role, column in rows.items()}


def join(parts: list[NamedArrays]) -> NamedArrays:
    filled = [part for part in parts if count(part)] or parts
    return filled[0] if len(filled) == 1 else {role: joined([part[role] for part in filled]) for role in parts[0]}


def evenly(chunks: Iterable[NamedArrays], size: int) -> Iterator[NamedArrays]:
    """The same rows in chunks of one size, however the file happened to be read."""
    rest: list[NamedArrays] = []
    for chunk in chunks:
        rest.append(chunk)
        if sum(map(count, rest)) >= size:
            rows = join(rest)
            whole = count(rows) // size * size
            for start in range(0, whole, size):
                yield {role: column[start : start + size] for role, column in rows.items()}
            rest = [{role: column[whole:] for role, column in rows.items()}]
    yield from filter(count, [join(rest)] if rest else [])


def distinct(*parts: Array) -> Array:
    """As `numpy.unique` of them all. That hashes whole numbers, which takes many times as long as sorting them."""
    values = np.sort(np.concatenate(parts))
    return np.append(values[:1], np.compress(values[1:] != values[:-1], values[1:]))


def repeats(lanes: Array) -> bool:
    if (lanes[1:] > lanes[:-1]).all():
        return False
    ordered = np.sort(lanes)
    return bool(np.any(ordered[1:] == ordered[:-1]))


def lane_order(lanes: Array) -> Array:
    """The permutation that brings each lane's rows together and keeps their order. Lanes come as they first appear."""
    if np.all(lanes[1:] >= lanes[:-1]):
        return counted(0, len(lanes))
    return _together(_codes(lanes))[0]


def by_lane(rows: NamedArrays) -> NamedArrays:
    """In `lane_order`, and not copied if they are in it."""
    lanes = rows["trajectory"]
    return take(rows, lane_order(lanes)) if np.any(lanes[1:] < lanes[:-1]) else rows


def sorted_order(values: Array) -> Array:
    """As a stable `argsort`."""
    if np.all(values[1:] >= values[:-1]):
        return counted(0, len(values))
    return _together(np.unique(values, return_inverse=True)[1])[0]


def _codes(lanes: Array) -> Array:
    """The lanes, numbered as they first appear."""
    return as_numpy(pa.array(lanes).dictionary_encode().indices)


def _together(lanes: Array) -> tuple[Array, Array]:
    """A permutation that brings each lane's rows together and keeps their order, and where in it each lane ends.

    Each row's place is packed under its lane, because NumPy sorts numbers many times as fast as it finds their order.
    Lanes come in ascending order, unless they are too far apart for that.
    """
    bits, low = (len(lanes) - 1).bit_length(), int(lanes.min())
    needed = bits + (int(lanes.max()) - low).bit_length()
    if needed > 64:
        return _together(_codes(lanes))
    keys = empty(lanes.shape, np.uint32 if needed <= 32 else np.uint64)
    np.subtract(lanes, low, out=keys, casting="unsafe")
    keys <<= bits
    order = counted(0, len(lanes))
    np.bitwise_or(keys, order, out=keys, dtype=keys.dtype, casting="unsafe")
    keys.sort()
    np.bitwise_and(keys, (1 << bits) - 1, out=order, casting="unsafe")
    keys >>= bits
    return order, np.flatnonzero(np.append(keys[1:] != keys[:-1], True))


def successors(lanes: Array) -> Array:
    """For each row, the place of the next row in its lane, or -1."""
    return _chained(lanes)[0]


def run_ends(lanes: Array) -> Array | None:
    """Where each run of rows in one lane ends. None if the runs are too short to be worth finding."""
    changes = np.append(lanes[1:] != lanes[:-1], True)
    return None if 2 * np.count_nonzero(changes) > len(lanes) else np.flatnonzero(changes)


def _chained(lanes: Array) -> tuple[Array, Array | None]:
    """The successors, and the rows lane by lane if finding them took that."""
    if (ends := run_ends(lanes)) is None:
        return _chained_by_sorting(lanes)
    next_runs = _chained_by_sorting(taken(lanes, ends))[0]  # runs are far fewer to sort
    following = counted(1, len(lanes))
    following[ends] = np.where(next_runs < 0, -1, taken(ends, next_runs - 1) + 1)
    return following, None


def _chained_by_sorting(lanes: Array) -> tuple[Array, Array]:
    (order, ends), following = _together(lanes), empty(lanes.shape, np.int64)
    following[order[:-1]] = order[1:]
    following[order.take(ends)] = -1
    return following, order


class RowWindow:
    """A row is `settled` when its successor is in the window too, at `following`, or when it has none."""

    def __init__(self, rows: NamedArrays) -> None:
        self.rows = rows
        self.following, self._order = _chained(rows["trajectory"])
        self.settled: Array = (self.following >= 0) | rows["last"]

    @cached_property
    def order(self) -> Array:
        """The places of the rows, lane by lane."""
        return lane_order(self.rows["trajectory"]) if self._order is None else self._order

    def settled_rows(self, **changes: Array) -> NamedArrays:
        return take(self.rows | changes, np.flatnonzero(self.settled))


def windows(chunks: Iterable[NamedArrays]) -> Iterator[RowWindow]:
    """Every row is settled in exactly one window. The others come again, with any changes made to `rows`."""
    waiting: list[NamedArrays] = []
    for chunk in filter(count, chunks):
        yield (window := RowWindow(join([*waiting, chunk])))
        waiting = [take(window.rows, np.flatnonzero(~window.settled))]


Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """As `map`. Unlike a pool's own, it holds only a few items at a time."""
    with ThreadPoolExecutor(threads, "tdstream-score") as pool:
        waiting = deque[Future[Result]]()
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The next item is made on another thread while the caller works on this one."""
    with ThreadPoolExecutor(1, "tdstream-read") as pool:
        item = next(items, None)  # the first may need a long sort, and only this thread hears Ctrl-C
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()
