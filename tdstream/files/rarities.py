"""Knows a part of a log under other trajectory labels, by the events or trajectories that occur in it only once.

Another run of the same process has some of them by chance. How many is told by those that occur twice: chance
splits such a pair between two logs as it would any two rows, and a copy always puts one in each.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from tdstream.data.numbers import Array
from tdstream.files.excerpts import Events, counts_of, packed, unpacked

_CHANCE_OF_LOG, _CHANCE_OF_TRAJECTORY = 1e-4, 0.01  # the second is reckoned from above
_TELLING_MATCHES = 3  # between logs in which no event comes twice


class Rarities(NamedTuple):
    """The words that occur `once` and `twice` in so many `rows`. Of a longer log than `most`, only the lowest."""

    once: Array
    twice: Array
    rows: int
    most: int

    @classmethod
    def parse(cls, texts: tuple[str, str], rows: int, most: int) -> Self:
        return cls(unpacked(texts[0]), unpacked(texts[1]), rows, most)

    def stored(self) -> tuple[str, str]:
        return packed(self.once), packed(self.twice)


def rarities_of(chunks: Iterable[Array], rows: int, most: int) -> Rarities:
    counted = (np.unique(words[words <= _ceiling(rows, most)], return_counts=True) for words in chunks)
    kept = np.concatenate([words.repeat(np.minimum(counts, 3)) for words, counts in counted])
    words, counts = np.unique(kept, return_counts=True)
    return Rarities(words[counts == 1], words[counts == 2], rows, most)


def is_beyond_chance(own: Rarities, other: Rarities) -> bool:
    (split, unsplit), share = _pairs(own, other), own.rows / (own.rows + other.rows)
    return bool(_chance_of(split, split + unsplit, 2 * share * (1 - share)) < _CHANCE_OF_LOG)


def shares_events(events: Events, own: Rarities, other: Rarities) -> bool:
    """Whether the log, or one of its trajectories, has more of the other's rare events than chance would give it."""
    if is_beyond_chance(own, other):
        return True
    if any(len(each.once) < 0.8 * min(each.rows, each.most) for each in (own, other)):
        return False  # where events recur, chance is far kinder to some trajectories than to others
    split, unsplit = _pairs(own, other)
    if split and not unsplit:
        contents = rarities_of((rows["content"] for rows in events()), own.rows, own.most)
        if split >= _TELLING_MATCHES or len(contents.once) >= len(
            own.once
        ):  # nor does a content come again at another date
            return True
    lanes = [rows["trajectory"][np.isin(rows["event"], other.once)] for rows in events()]
    labels, matches = np.unique(np.concatenate(lanes).astype(np.int64), return_counts=True)
    counts = counts_of((rows["trajectory"].astype(np.int64) for rows in events()), labels)
    lengths = np.array([counts[label] for label in labels.tolist()], int)
    chances = _chance_of(matches, lengths, (2 * len(other.twice) + 1) / other.rows)
    return bool((chances * own.rows / lengths < _CHANCE_OF_TRAJECTORY).any())


def _ceiling(rows: int, most: int) -> np.uint64:
    return np.uint64((2**64 - 1) * most // max(rows, most))


def _pairs(own: Rarities, other: Rarities) -> tuple[int, int]:
    """How many words occur once in each log, and how many twice in one of them."""
    twice, ceiling = np.append(own.twice, other.twice), _ceiling(max(own.rows, other.rows), own.most)
    unsplit = (twice <= ceiling) & ~np.isin(twice, np.append(own.once, other.once))
    return len(np.intersect1d(own.once, other.once, assume_unique=True)), int(unsplit.sum())


def _chance_of(at_least: Array | int, tries: Array | int, each: float) -> Array:
    from scipy.special import bdtrc

    return np.asarray(bdtrc(at_least - 1, tries, each))
