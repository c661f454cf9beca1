"""Episodes that one repeated row fills up to a fixed length, whatever that row holds.

A program that pads one episode pads them all, so the first rows of a log are enough to show it.
"""

from collections.abc import Iterator

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.rows import NamedArrays, by_lane, count, join

_VALUES = ("reward", "state", "action", "next_state")
_MOST_ROWS, _MOST_NUMBERS = 1 << 15, 1 << 22
# The episodes that it takes to rule out chance.
_FEW, _SEVERAL, _MANY = 3, 10, 20


def questioning_filler(chunks: Iterator[NamedArrays], width: int, last_row_ends: bool) -> Iterator[NamedArrays]:
    """Passes on the ordered rows."""
    head: list[NamedArrays] = []
    room = min(_MOST_ROWS, 1 + _MOST_NUMBERS // width)
    for rows in chunks:
        head.append({role: column[:room] for role, column in rows.items()})
        room -= count(head[-1])
        yield rows
        if not room:
            break
    if head:
        _check(by_lane(join(head)), last_row_ends)
    head.clear()
    yield from chunks


def _check(rows: NamedArrays, last_row_ends: bool) -> None:
    goes_on = rows["trajectory"][1:] == rows["trajectory"][:-1]
    repeats = _equal(rows, slice(1, None), slice(-1), goes_on)
    if not repeats.any():
        return
    run_ends, lane_ends = (np.flatnonzero(np.append(~same, True)) for same in (repeats, goes_on))
    ended = rows["terminated"] | rows["truncated"]
    endings = 1 + np.flatnonzero(ended[1:] & ~ended[:-1] & goes_on & ~repeats)
    after = _after_endings(endings, run_ends, lane_ends)
    filler = after if len(after) else _before_episodes(rows, run_ends, lane_ends, last_row_ends)
    if len(filler):
        place = "after the end of" if len(after) else "at the start of"
        raise InputError(
            f"a row of zeros or other values is repeated {place} this episode and others, and may be"
            ' padding: remove such rows, or add padding = "real" to [columns] if they are steps that were taken',
            row=int(rows["row"][filler[0]]),
        )


def _equal(rows: NamedArrays, these: Array | slice, those: Array | slice, among: Array) -> Array:
    for role in _VALUES:
        if role in rows and among.any():
            one, other = rows[role][these], rows[role][those]
            among = among & ((one == other) | ((one != one) & (other != other))).reshape(len(among), -1).all(axis=1)
    return among


def _after_endings(endings: Array, run_ends: Array, lane_ends: Array) -> Array:
    """Where filler starts. It lasts to the end of each trajectory, or else to each multiple of one length."""
    lanes = np.searchsorted(lane_ends, endings)
    rest = lane_ends[lanes] - endings
    # The first row after an ending may be the last observation.
    runs = run_ends[np.searchsorted(run_ends, endings + np.minimum(rest, 2))] - endings
    if np.all(runs == rest):
        return endings[rest > 2] + 1 if np.count_nonzero(rest > 2) >= _FEW else endings[:0]
    if np.count_nonzero(runs > 2) < _MANY:
        return endings[:0]
    counts = endings - np.append(-1, lane_ends)[lanes]
    within = runs < rest
    endings, counts, runs = np.compress(within, endings), counts[within], runs[within]
    lengths = np.arange(4, lane_ends[-1] // _MANY + 2)
    for some in np.argsort(runs)[:4], slice(None):  # a few short runs rule out nearly every length
        lengths = lengths[(-counts[some, None] % lengths <= runs[some, None]).all(axis=0)]
    for length in lengths:
        padded = (fill := -counts % length) > 2
        if padded.sum() >= _MANY and _explains(fill[padded], runs[padded], length):
            return np.compress(padded, endings + 1)
    return endings[:0]


def _explains(fill: Array, runs: Array, length: int) -> bool:
    """A run goes past the filler only where the next episode happens to start with the same row."""
    beyond = runs - fill
    return bool(beyond.mean() < min(length / 4, fill.mean()) and beyond.std() < runs.std() + 0.5)


def _before_episodes(rows: NamedArrays, run_ends: Array, lane_ends: Array, last_row_ends: bool) -> Array:
    """Trajectories terminate at one length, and wait in their first row far longer than in that row elsewhere."""
    lengths = np.diff(lane_ends, prepend=-1)
    firsts: Array = lane_ends - lengths + 1
    waits = run_ends[np.searchsorted(run_ends, firsts)] - firsts + 1
    rewards, states = (rows[role][firsts].reshape(len(firsts), -1)[:, 0] for role in ("reward", "state"))
    padded = (rows["terminated"][lane_ends] | last_row_ends) & (waits > 1) & (waits < lengths - 1)
    padded &= (rewards == 0) | ((rewards == states) & (rewards < 0))
    if padded.sum() < max(_SEVERAL, len(firsts) / 3) or np.ptp(lengths[:-1]):
        return firsts[:0]
    later = np.arange(count(rows)) >= np.repeat(firsts + waits, lengths)
    later[lane_ends] = False  # nothing shows whether these would have been left
    again = _equal(rows, slice(None), np.repeat(firsts, lengths), later)
    # How often it would be left elsewhere, at the rate at which it is left at the start.
    expected = again.sum() * np.count_nonzero(waits < lengths) / waits.sum()
    is_unlike = again[run_ends].sum() > 2 * expected + _SEVERAL if again.any() else padded.mean() > 0.5
    return np.compress(padded & is_unlike, firsts)
