"""Parsed rows on their way to becoming transitions, and how each meets the next row of its trajectory.

Rows are arrays by role. `row` is the number that messages show, and `last` marks the final row of a trajectory.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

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


def repeats(lanes: Array) -> bool:
    if (lanes[1:] > lanes[:-1]).all():
        return False
    ordered = np.sort(lanes)
    return bool(np.any(ordered[1:] == ordered[:-1]))


def lane_order(lanes: Array) -> Array:
    """The permutation that brings each lane's rows together and keeps their order."""
    if np.all(lanes[1:] >= lanes[:-1]):
        return counted(0, len(lanes))
    codes = pa.array(lanes).dictionary_encode()
    narrow = np.min_scalar_type(len(codes.dictionary))  # NumPy sorts 16 bits by radix, in linear time
    return np.argsort(codes.indices.to_numpy().astype(narrow), kind="stable")


def successors(lanes: Array) -> Array:
    """For each row, the place of the next row in its lane, or -1."""
    changes = np.append(lanes[1:] != lanes[:-1], True)
    if 2 * np.count_nonzero(changes) > len(lanes):
        return _successors_by_sorting(lanes)
    ends = np.flatnonzero(changes)  # of runs in one lane, which are far fewer to sort
    next_runs = _successors_by_sorting(taken(lanes, ends))
    following = counted(1, len(lanes))
    following[ends] = np.where(next_runs < 0, -1, taken(ends, next_runs - 1) + 1)
    return following


def _successors_by_sorting(lanes: Array) -> Array:
    order = lane_order(lanes)
    together, following = taken(lanes, order), empty(order.shape, np.int64)
    following[order[:-1]] = order[1:]
    following[order[np.append(together[1:] != together[:-1], True)]] = -1
    return following


class RowWindow(NamedTuple):
    """A row is `settled` when its successor is in the window too, at `following`, or when it has none."""

    rows: NamedArrays
    following: Array
    settled: Array


def windows(chunks: Iterable[NamedArrays]) -> Iterator[RowWindow]:
    """Every row is settled in exactly one window. The others come again, with any changes made to `rows`."""
    waiting: list[NamedArrays] = []
    for chunk in filter(count, chunks):
        rows = join([*waiting, chunk])
        following = successors(rows["trajectory"])
        settled = (following >= 0) | rows["last"]
        yield RowWindow(rows, following, settled)
        waiting = [take(rows, np.flatnonzero(~settled))]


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
