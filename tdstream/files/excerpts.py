"""Knows a log again under other trajectory labels, even where each of its transitions recurs.

An *excerpt* is a digest of some consecutive events of one trajectory or, if its length is given as negative, of the
file. An imprint lists, in the log's order, a sample of the excerpts that occur once. A copy of the log has a long run
of them once too. Another run of the same process has not: however likely an excerpt is, its count is about Poisson, and
so is exactly 1 at most 37 times in 100.
"""

import base64
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from tdstream.data.digests import added, scrambled
from tdstream.data.numbers import Array
from tdstream.files.rows import NamedArrays, by_lane, distinct, join, repeats, take
from tdstream.files.spill import Spool, sort

_LENGTHS = 2, 4, 8, 32, 256  # short ones outlast a cut, and long ones are rare even where little is left to chance
_LENGTHS_IN_FILE = -32, -256  # for trajectories that are nearly all alike
_SPREAD, _AT_EACH_END = 120, 24
_CANDIDATES = 2048  # of which those that occur once are kept
_TELLING_BITS = 24
_DATES = 32
TELLING = 32  # logs with so many different words do not agree by chance
# For a count of 0, 1 or more. The mean of these factors is below 1 for every Poisson count, so their product over a run
# that starts at a given place reaches the threshold by chance less than once in 59,000 times.
_EVIDENCE, _THRESHOLD = np.log([0.02, 2, 0.7]), 11

# Chunks with each transition's `event`, its `trajectory`, and the `key` that orders the log: its date, if any.
Events = Callable[[], Iterator[NamedArrays]]


@dataclass(frozen=True)
class Imprint:
    """A log without its labels. A sum is left out if another log might have it by chance."""

    samples: dict[str, str] = field(default_factory=dict)  # by length, `packed`
    in_order: int | None = None  # the sum of its events in their order
    total: int | None = None  # the sum of excerpts, whatever the order of its trajectories
    dates: str = ""  # some of its dates, and then the sum of the events at each


def imprint_of(events: Events, seldom_recur: bool, dated: bool) -> Imprint:
    """Events that seldom recur are excerpts enough."""
    if seldom_recur:
        return Imprint(_stored(_samples(lambda: _excerpts(events, [1]), [1])))
    with Spool(_excerpts(events, _LENGTHS)) as spool:
        samples = _samples(spool.__iter__, _LENGTHS)
        total, kinds = 0, np.empty(0, np.uint64)
        for rows in spool.chunks([longest := f"words {_LENGTHS[-1]}"]):
            total = added(total, rows[longest])
            kinds = kinds if len(kinds) >= TELLING else distinct(kinds, rows[longest])
    if max(map(len, samples.values())) < _SPREAD // 2:
        samples |= _samples(lambda: _excerpts(events, _LENGTHS_IN_FILE), _LENGTHS_IN_FILE)
    dates = _telling_dates(events) if dated else ""
    if _bits(next(events())) < _TELLING_BITS:
        return Imprint(_stored(samples), dates=dates)
    for sums in _running_sums(events):
        in_order = int(sums[-1])
    return Imprint(_stored(samples), in_order, total if len(kinds) >= TELLING else None, dates)


class Comparison:
    """Looks in a log for the imprints of others, which are given with their numbers of rows."""

    def __init__(self, events: Events, own: Imprint, others: list[tuple[Imprint, int]]) -> None:
        self._own, self._counts, self._sums = own, defaultdict[int, Counter[int]](Counter), dict[int, int]()
        wanted = defaultdict[int, list[Array]](list)
        for text, sample in chain.from_iterable(imprint.samples.items() for imprint, _ in others):
            wanted[int(text)].append(unpacked(sample))
        for lengths in [each for each in wanted if each > 0], [each for each in wanted if each < 0]:
            for rows in _excerpts(events, lengths) if lengths else ():
                for length in lengths:
                    self._counts[length].update(counts_of([rows[f"words {length}"]], np.concatenate(wanted[length])))
        ends, first = {rows for imprint, rows in others if imprint.in_order is not None}, 0
        for sums in _running_sums(events) if ends else ():
            self._sums |= {end: int(sums[end - first - 1]) for end in ends if first < end <= first + len(sums)}
            first += len(sums)
        dates = np.unique([date for imprint, _ in others for date in _dates_of(imprint)[0].view(np.float64)])
        self._date_sums = np.zeros(len(dates), np.uint64)
        for rows in _at(events, dates) if len(dates) else ():
            np.add.at(self._date_sums, rows["date"], rows["event"])

    def repeats(self, other: Imprint, rows: int) -> bool:
        """Whether the log agrees with the other on a date, starts with it, is it, or has a run of its excerpts."""
        if np.isin(_dates_of(other)[1], self._date_sums).any():
            return True
        if other.in_order == self._sums.get(rows, -1) or (other.total is not None and other.total == self._own.total):
            return True
        for length, sample in other.samples.items():
            counts = [min(self._counts[int(length)][word], 2) for word in unpacked(sample).tolist()]
            evidence = np.append(0, np.cumsum(_EVIDENCE[counts]))
            if (evidence - np.minimum.accumulate(evidence)).max() > _THRESHOLD:
                return True
        return False


def trajectories_of(events: Events) -> Iterator[Array]:
    """A digest of each trajectory, or of each piece of a very long one."""
    longest = _LENGTHS[-1]
    return (rows[f"words {longest}"][rows[f"tiles {longest}"]] for rows in _excerpts(events, [longest]))


def counts_of(chunks: Iterable[Array], wanted: Array) -> Counter[int]:
    """How often each of the wanted words occurs."""
    counts, sieve = Counter[int](), np.zeros(1 << 20, bool)
    sieve[wanted & 0xFFFFF] = True
    for words in chunks:
        values, found = np.unique(words[sieve.take((words & 0xFFFFF).view(np.int64))], return_counts=True)
        is_wanted = np.isin(values, wanted)
        counts.update(dict(zip(values[is_wanted].tolist(), found[is_wanted].tolist(), strict=True)))
    return counts


def packed(words: Array) -> str:
    return base64.b64encode(words.astype("<u8").tobytes()).decode()


def unpacked(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _stored(samples: dict[int, Array]) -> dict[str, str]:
    return {str(length): packed(sample) for length, sample in samples.items() if len(sample)}


def _dates_of(imprint: Imprint) -> Array:
    return unpacked(imprint.dates).reshape(2, -1)


def _telling_dates(events: Events) -> str:
    """Dates with so many events, of so many kinds, that no other log has just as many of each kind."""

    def thinned(dates: Array) -> Array:
        dates = np.unique(dates)
        return np.unique(dates[np.linspace(0, len(dates) - 1, _DATES).astype(int)])

    dates = thinned(np.concatenate([thinned(rows["key"]) for rows in events()]))
    sums, bits = np.zeros(len(dates), np.uint64), np.zeros(len(dates))
    for rows in _at(events, dates):
        np.add.at(sums, rows["date"], rows["event"])
        _, first, counts = np.unique(rows["event"], return_index=True, return_counts=True)
        # A count c comes again with a chance of about 1 / sqrt(2πc). The largest may follow from the others.
        date, each, largest = rows["date"].take(first), np.log2(2 * np.pi * counts) / 2, np.zeros(len(dates))
        np.maximum.at(largest, date, each)
        bits = np.maximum(bits, np.bincount(date, each, len(dates)) - largest)  # one chunk's are enough
    return packed(np.stack([dates.view(np.uint64), sums])[:, bits >= _TELLING_BITS])


def _at(events: Events, dates: Array) -> Iterator[NamedArrays]:
    """The events at these dates, with the place of each one's `date`."""
    for rows in events():
        places = np.searchsorted(dates[:-1], rows["key"])
        chosen = dates.take(places) == rows["key"]
        yield {"event": rows["event"][chosen], "date": places[chosen]}


def _running_sums(events: Events) -> Iterator[Array]:
    first, before = 0, np.uint64(0)
    for rows in events():
        sums = before + np.cumsum(scrambled(rows["event"] + np.arange(first, first + len(rows["event"]), dtype="u8")))
        yield sums
        first, before = first + len(sums), sums[-1]


def _bits(rows: NamedArrays) -> float:
    """How much is left to chance, if each event depends on the one before it."""
    rows = by_lane(rows)
    lanes, before = rows["trajectory"], np.zeros_like(rows["event"])
    before[1:] = scrambled(rows["event"][:-1]) * (lanes[1:] == lanes[:-1])
    causes, pairs = (np.unique(words, return_counts=True)[1] for words in (before, before + rows["event"]))
    return float(causes @ np.log2(causes) - pairs @ np.log2(pairs))


def _excerpts(events: Events, lengths: Collection[int]) -> Iterator[NamedArrays]:
    """For each length, the excerpt that ends at each row, and whether it is one of a set that `tiles` the log."""
    chunks, tail, longest, sign = events(), list[NamedArrays](), max(map(abs, lengths)), 1 if min(lengths) > 0 else -1
    if max(lengths) > 1 and any(repeats(rows["trajectory"][_starts(rows["trajectory"])]) for rows in events()):
        chunks = sort(chunks, ["trajectory"])
    for chunk in chunks:
        rows = join([*tail, chunk])
        words, found, is_first = rows["event"].copy(), {"key": rows["key"]}, _starts(rows["trajectory"] * (sign > 0))
        places = np.arange(len(words))
        steps, is_last = places - np.maximum.accumulate(places * is_first), np.append(is_first[1:], True)
        for length in (1 << doubling for doubling in range(longest.bit_length())):
            if half := length // 2:
                words[half:] += scrambled(words[:-half] + np.uint64(half)) * (steps[half:] >= half)
            if sign * length in lengths:
                found[f"words {sign * length}"] = words.copy()
                found[f"tiles {sign * length}"] = ((steps + 1) & (length - 1) == 0) | (is_last & (steps < length))
        yield {name: column[len(words) - len(chunk["key"]) :] for name, column in found.items()}
        tail = [take(rows, places[-longest:])]


def _starts(lanes: Array) -> Array:
    return np.append(True, lanes[1:] != lanes[:-1])


def _samples(excerpts: Callable[[], Iterator[NamedArrays]], lengths: Iterable[int]) -> dict[int, Array]:
    """Of two lengths at most: the first whose excerpts seldom recur, and one before it that has many rare ones."""
    found, rare = dict[int, Array](), dict[int, Array]()
    for length in lengths:
        candidates = _Candidates()
        for rows in excerpts():
            candidates.add(rows[f"words {length}"][tiles := rows[f"tiles {length}"]], rows["key"][tiles])
        counts = counts_of((rows[f"words {length}"] for rows in excerpts()), candidates.words)
        sample = candidates.sample(counts)
        if sum(count == 1 for count in counts.values()) >= 0.9 * len(counts):
            rare = {length: sample}
            break
        found[length] = sample
    fullest = sorted(found, key=lambda length: -min(len(found[length]), _SPREAD))
    return rare | {length: found[length] for length in fullest[: 2 - len(rare)]}


class _Candidates:
    """Excerpts from all over a log, and more densely from its ends, where a later export is likely to overlap it."""

    def __init__(self) -> None:
        self._spread = self._ends = np.empty(0, np.uint64), np.empty(0)

    def add(self, words: Array, keys: Array) -> None:
        low = words < self._spread[0][-1] if len(self._spread[0]) == _CANDIDATES else slice(None)
        least, first = np.unique(np.append(self._spread[0], words[low]), return_index=True)
        self._spread = least[:_CANDIDATES], np.append(self._spread[1], keys[low]).take(first[:_CANDIDATES])
        words, keys = np.append(self._ends[0], words), np.append(self._ends[1], keys)
        if len(keys) > 2 * _CANDIDATES:
            order = np.argpartition(keys, [_CANDIDATES, -_CANDIDATES])
            ends = np.append(order[:_CANDIDATES], order[-_CANDIDATES:])
            words, keys = words.take(ends), keys.take(ends)
        self._ends = words, keys

    @property
    def words(self) -> Array:
        return np.append(self._spread[0], self._ends[0])

    def sample(self, counts: Counter[int]) -> Array:
        spread, ends = (
            [(key, word) for word, key in zip(words.tolist(), keys.tolist(), strict=True) if counts[word] == 1]
            for words, keys in (self._spread, self._ends)
        )
        ends.sort()
        chosen = sorted({*spread[:_SPREAD], *ends[:_AT_EACH_END], *ends[-_AT_EACH_END:]})
        return np.array([word for _, word in chosen], np.uint64)
