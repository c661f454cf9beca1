"""Rows of zeros that only fill an episode or a buffer up to a fixed length, in a log of any format."""

from collections.abc import Iterable, Iterator

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.rows import NamedArrays, by_lane, count, join, take
from tdstream.numerics.layout import DEFAULT_LANES

_VALUES = ("reward", "action", "state", "next_state", "terminated", "truncated", "start")
_TELLING_RUNS = 10
_LONG_TAIL = 32  # numbers in its states, since a vector is seldom zero by chance


def questioning_zeros(chunks: Iterable[NamedArrays], is_bare: bool, width: int) -> Iterator[NamedArrays]:
    """Passes on the ordered rows, and then asks about runs of zeros that no step leads into or out of.

    Zero may also be a state in which nothing happens for a while. The runs that steps do connect show for how long.
    In a log that `is_bare`, no column could show that a run is not connected, so a long one at its end is enough.
    """
    runs = _Runs()
    for rows in chunks:
        runs.note(rows)
        yield rows
    runs.finish(_LONG_TAIL / width if is_bare else np.inf)


class _Runs:
    def __init__(self) -> None:
        self._waiting: list[NamedArrays] = []  # the latest row, and one for each run that may go on
        self._longest_real = self._longest_loose = self._loose = self._example = 0

    def note(self, rows: NamedArrays) -> None:
        zero = _are_zero(rows)
        if zero.any() or any(part["length"].any() for part in self._waiting):
            self._follow(join([*self._waiting, _facts(rows, zero)]))
        else:
            self._waiting = [_facts({role: column[-1:] for role, column in rows.items()}, zero[-1:])]

    def _follow(self, rows: NamedArrays) -> None:
        latest = rows["row"][-1]
        rows = by_lane(rows)
        zero, same = rows["length"] > 0, rows["trajectory"][1:] == rows["trajectory"][:-1]
        inner = same & zero[1:] & zero[:-1]
        firsts, lasts = np.flatnonzero(zero & np.append(True, ~inner)), np.flatnonzero(zero & np.append(~inner, True))
        sums, runs = np.cumsum(rows["length"]), take(rows, firsts)
        runs["length"] += sums[lasts] - sums[firsts]
        for mark in "ended", "jumps":  # a run takes these from the row before it
            runs[mark] |= rows[mark][firsts - 1] & np.append(False, same)[firsts]
        followed = np.append(same, False)[lasts]
        stranded = runs["ended"] & rows["elsewhere"].take(lasts + 1, mode="wrap")
        self._judge(take(runs, np.flatnonzero(followed)), stranded[followed])
        is_latest = rows["row"][lasts] == latest
        kept = np.flatnonzero(~followed & (runs["ended"] | runs["jumps"] | is_latest))
        self._waiting = [take(runs, kept[-DEFAULT_LANES:]), take(rows, np.flatnonzero(~zero & (rows["row"] == latest)))]

    def _judge(self, runs: NamedArrays, loose: Array) -> None:
        self._longest_real = max(self._longest_real, int(runs["length"].max(initial=0, where=~loose)))
        self._loose += int(np.count_nonzero(loose & (runs["length"] > 1)))
        if (lengths := runs["length"] * loose).max(initial=0) > self._longest_loose:
            self._longest_loose, self._example = int(lengths.max()), int(runs["row"][lengths.argmax()])

    def finish(self, long_tail: float) -> None:
        for runs in self._waiting[:1]:
            loose = (runs["length"] > 0) & (runs["ended"] | runs["jumps"] | (runs["length"] > long_tail))
            self._judge(take(runs, np.flatnonzero(loose)), loose[loose])
        # The longest of many real runs is seldom three times the next.
        if self._longest_loose > 3 * self._longest_real + 2 or (
            self._loose >= _TELLING_RUNS and not self._longest_real
        ):
            raise InputError(
                f"{self._longest_loose:,} rows of its trajectory are all zeros from here on, and may be padding: remove"
                ' such rows, or add padding = "real" to [columns] if they are steps that were taken',
                row=self._example,
            )


def _are_zero(rows: NamedArrays) -> Array:
    zero = ~_any(rows["reward"])
    for role in _VALUES[1:]:
        if not zero.any():
            return zero
        if role in rows:
            zero &= rows[role].reshape(len(zero), -1)[:, 0] == 0  # which nearly always settles it
    places = np.flatnonzero(zero)
    for role in {"state", "next_state"} & rows.keys():
        zero[places] &= ~_any(rows[role][places])
    return zero


def _facts(rows: NamedArrays, zero: Array) -> NamedArrays:
    """A row `jumps` if zeros cannot follow it, and is `elsewhere` if it cannot follow them."""
    stored, never = "next_state" in rows and "state" in rows, np.zeros(count(rows), bool)
    return {
        "row": rows["row"],
        "trajectory": rows["trajectory"],
        "length": zero.astype(np.int64),
        "ended": rows["terminated"] | rows["truncated"],
        "jumps": _any(rows["next_state"]) if stored else never,
        "elsewhere": _any(rows["state"]) if stored else never,
    }


def _any(values: Array) -> Array:
    return np.asarray(values != 0 if values.ndim == 1 else values.any(axis=1))
