"""Knows a part of a log under other trajectory labels, by the events that occur in that log only once.

Another run of the same process has some of them by chance. How many is told by the events that occur twice: chance
splits such a pair between two logs as it would any two rows, and a copy always puts one in each.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array
from tdstream.files.excerpts import Events, counts_of

_CHANCE_OF_LOG, _CHANCE_OF_TRAJECTORY = 1e-4, 0.01  # the second is reckoned from above
_TELLING_MATCHES = 3  # between logs in which no event comes twice


class Rarities(NamedTuple):
    """The words that occur `once` and `twice` in so many `rows`. Of a long log, only those below a ceiling."""

    once: Array
    twice: Array
    rows: int


def _ceiling(rows: int, most: int) -> np.uint64:
    return np.uint64((2**64 - 1) * most // max(rows, most))


def rarities_of(chunks: Iterable[Array], rows: int, most: int) -> Rarities:
    counted = (np.unique(words[words <= _ceiling(rows, most)], return_counts=True) for words in chunks)
    kept = np.concatenate([words.repeat(np.minimum(counts, 3)) for words, counts in counted])
    words, counts = np.unique(kept, return_counts=True)
    return Rarities(words[counts == 1], words[counts == 2], rows)


def shares_rarities(events: Events, own: Rarities, other: Rarities, most: int) -> bool:
    """Whether the log, or one of its trajectories, has more of the other's rare events than chance would give it."""
    from scipy.special import bdtrc  # the chance of more than k in n

    ceiling, share = _ceiling(max(own.rows, other.rows), most), own.rows / (own.rows + other.rows)
    split = len(np.intersect1d(own.once, other.once, assume_unique=True))
    pairs = np.append(own.twice, other.twice)
    unsplit = np.count_nonzero((pairs <= ceiling) & ~np.isin(pairs, np.append(own.once, other.once)))
    if split and bdtrc(split - 1, split + unsplit, 2 * share * (1 - share)) < _CHANCE_OF_LOG:
        return True
    if min(len(each.once) / min(each.rows, most) for each in (own, other)) < 0.8:
        return False  # chance is then far kinder to some trajectories than to others
    if split and not unsplit:
        contents = rarities_of((rows["content"] for rows in events()), own.rows, most)
        if split >= _TELLING_MATCHES or len(contents.once) == len(own.once):  # or not even at other dates
            return True
    lanes = [rows["trajectory"][_among(rows["event"], other.once)] for rows in events()]
    labels, matches = np.unique(np.concatenate(lanes).astype(np.int64), return_counts=True)
    counts = counts_of((rows["trajectory"].astype(np.int64) for rows in events()), labels)
    lengths, chance = (
        np.array([counts[label] for label in labels.tolist()], int),
        (2 * len(other.twice) + 1) / other.rows,
    )
    return bool((bdtrc(matches - 1, lengths, chance) * own.rows / lengths < _CHANCE_OF_TRAJECTORY).any())


def _among(words: Array, ordered: Array) -> Array:
    return np.asarray(ordered.take(np.searchsorted(ordered[:-1], words)) == words)
