"""Finds the transitions of a log that an earlier push has sent, from a note of a few kilobytes.

Each transition has a *mark*: a digest of its columns and its time. A note lists the *editions* of a log that were
pushed. An edition has the sum of its marks, and how far it reached in each of a few orders in which logs grow. Those
transitions of a later export that lie within that reach are the edition if their marks have the same sum. A note also
has samples of marks, and the *contents* that occur just once, which show an overlap that no order explains. A content
is a digest without the time and the trajectory's label, so it also shows how often transitions agree by chance.
"""

import base64
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import bdtrc, pdtrc

from tdstream.data.digests import added, scrambled
from tdstream.data.numbers import Array
from tdstream.errors import FormatError
from tdstream.files.rows import NamedArrays, count

FORMAT = 2
MOST_EDITIONS = 32
_MOST_TIES = 256
_SAMPLED_MARKS, _SAMPLED_PASSAGES, _SAMPLED_LANES, _AT_EACH_END = 128, 32, 64, 8
_PASSAGE_DOUBLINGS = 6  # a passage is 64 runs of equal transitions
MOST_SINGLES = 1 << 18
_CHANCE = 1e-3  # an agreement that is less likely than this is a sign of overlap
_TELLING = 32  # logs with so many different marks do not agree by chance

# A pass over a log, in chunks that are the same each time. They hold the `mark` and the `content` of each transition,
# and its key in each of the orders.
Passes = Callable[[], Iterator[NamedArrays]]
_SAMPLES = ("marks", "passages", "events")
# Rows are added at the end of the file or at its top, or are known by when they end, when they start, or their episode.
ORDERS = ("from_top", "from_end", "next_time", "time", "trajectory")


@dataclass(frozen=True)
class Edition:
    """`in_order` is a sum that also depends on the order. `ties` are the marks that end at the latest time, if few."""

    rows: int
    total: int
    in_order: int
    reach: dict[str, float]
    ties: str = ""


@dataclass(frozen=True)
class Sample:
    """Some of a log's marks or passages: the least, and those at its ends. `once` are those that occur only once."""

    least: str = ""
    ends: str = ""
    once: str = ""

    @property
    def words(self) -> Array:
        return np.union1d(_unpacked(self.least), _unpacked(self.ends))


@dataclass(frozen=True)
class Singles:
    """The contents that occur once, and how many occur twice and more often. In a long log, of the least contents."""

    words: str = ""
    twice: int = 0
    more: int = 0

    @classmethod
    def of(cls, chunks: Iterable[Array], rows: int) -> Self:
        bound, kept = np.uint64((2**64 - 1) * min(rows, MOST_SINGLES) // rows), []
        for contents in chunks:
            values, counts = np.unique(contents[contents <= bound], return_counts=True)
            kept.append(np.repeat(values, np.minimum(counts, 3)))
        values, counts = np.unique(np.concatenate(kept), return_counts=True)
        return cls(_packed(values[counts == 1]), int(np.sum(counts == 2)), int(np.sum(counts > 2)))

    def __len__(self) -> int:
        return len(self.words) * 3 // 32


@dataclass(frozen=True)
class LogNote:
    """What a stream remembers of a log. All but the `editions` is of the latest."""

    editions: list[Edition]
    marks: Sample
    passages: Sample
    source: str  # a digest of its paths
    has_vectors: bool
    dates: tuple[float, float] | None = None
    lanes: str = ""  # a sample of its trajectories, if it has dates
    events: Sample = Sample()  # and of its contents with their dates
    singles: Singles = Singles()
    revision: int = field(default=0, compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        fields = json.loads(text)
        if (version := fields.pop("format")) > FORMAT:
            raise FormatError(f"a push to this stream has format {version}, and this release reads {FORMAT}: upgrade")
        editions = [Edition(**_known(Edition, edition)) for edition in fields["editions"]]
        samples = {name: Sample(**_known(Sample, fields[name])) for name in _SAMPLES if name in fields}
        fields |= samples | {"editions": editions, "singles": Singles(**_known(Singles, fields.get("singles", {})))}
        return cls(**_known(cls, fields))

    def __str__(self) -> str:
        return json.dumps({"format": FORMAT} | asdict(self), separators=(",", ":"))

    def after(self, earlier: list[Edition]) -> Self:
        """This note with earlier editions of the log before its own."""
        kept = [edition for edition in earlier if edition.rows < self.editions[-1].rows][1 - MOST_EDITIONS :]
        kept[:-2] = [replace(edition, ties="") for edition in kept[:-2]]  # only the last two are looked for
        return replace(self, editions=[*kept, self.editions[-1]])

    @property
    def is_distinctive(self) -> bool:
        """Whether the same transitions, in any order, can only be the same log."""
        return self.dates is not None or len(_unpacked(self.marks.least)) >= _TELLING

    @property
    def is_varied(self) -> bool:
        """Whether the same transitions, in the same order, can only be the same log."""
        return len(_once(self.passages)) >= _TELLING // 2


def _known(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in kind.__annotations__}


def _packed(words: Array) -> str:
    return base64.b64encode(words.astype("<u8").tobytes()).decode()


def _unpacked(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text), "<u8")


def _lanes(chunk: NamedArrays) -> Array:
    return scrambled(chunk.get("trajectory", np.zeros(1)).astype(np.int64).view(np.uint64))


def _events(chunk: NamedArrays) -> Array:
    return scrambled(chunk["content"] + scrambled(chunk["time"].view(np.uint64)))


def _passages(marks: Array) -> Array:
    """A digest of each stretch of the log. Even where the same few transitions recur, a long stretch does not."""
    starts = np.flatnonzero(np.append(True, marks[1:] != marks[:-1]))
    words = scrambled(marks.take(starts) + np.diff(starts, append=len(marks)).astype(np.uint64))
    for doubling in range(_PASSAGE_DOUBLINGS):
        words = (
            words[: -(1 << doubling)] * np.uint64(pow(0x9E3779B97F4A7C15, 1 << doubling, 2**64))
            + words[1 << doubling :]
        )
    return words


class _Sampler:
    """Keeps the least words with their counts, and those that come first and last by a key."""

    def __init__(self, size: int) -> None:
        self._size, self._least = size, Counter[int]()
        self._ends = np.empty(0, np.uint64), np.empty(0)

    def add(self, words: Array, keys: Array) -> None:
        low = words[words <= max(self._least)] if len(self._least) == self._size else words
        values, counts = np.unique(low, return_counts=True)
        self._least.update(dict(zip(values[: self._size].tolist(), counts.tolist(), strict=False)))
        self._least = Counter(dict(sorted(self._least.items())[: self._size]))
        words, keys = np.append(self._ends[0], words), np.append(self._ends[1], keys)
        if len(keys) > 2 * _AT_EACH_END:
            order = np.argsort(keys, kind="stable")
            ends = np.append(order[:_AT_EACH_END], order[-_AT_EACH_END:])
            words, keys = words.take(ends), keys.take(ends)
        self._ends = words, keys

    def sample(self, counts: Counter[int]) -> Sample:
        once = [word for word in self.words.tolist() if counts[word] == 1]
        flags = np.packbits(np.isin(self.words, np.array(once, np.uint64)))
        return Sample(_packed(np.array(list(self._least), np.uint64)), _packed(self._ends[0]), flags.tobytes().hex())

    @property
    def words(self) -> Array:
        return np.union1d(np.array(list(self._least), np.uint64), self._ends[0])


def _counts(chunks: Iterable[Array], wanted: Array) -> Counter[int]:
    """How often each of the wanted words occurs."""
    counts, sieve = Counter[int](), np.zeros(1 << 20, bool)
    sieve[wanted & 0xFFFFF] = True
    for words in chunks:
        words = words[sieve.take((words & 0xFFFFF).view(np.int64))]
        values, found = np.unique(words[np.isin(words, wanted)], return_counts=True)
        counts.update(dict(zip(values.tolist(), found.tolist(), strict=True)))
    return counts


class MarkedLog:
    """A log that is about to be pushed: its own `note`, and how it stands to the notes of earlier ones."""

    def __init__(self, passes: Passes, source: str, dated: bool, has_vectors: bool) -> None:
        self._passes, self._lanes = passes, Counter[int]()
        marks, events, passages = _Sampler(_SAMPLED_MARKS), _Sampler(_SAMPLED_PASSAGES), _Sampler(_SAMPLED_PASSAGES)
        lanes = np.empty(0, np.uint64)
        rows, earliest, reach = 0, np.inf, dict[str, float]()
        for chunk in passes():
            places = rows + np.arange(count(chunk), dtype=np.float64)
            marks.add(chunk["mark"], chunk["time"] if dated else places)
            passages.add(words := _passages(chunk["mark"]), places[: len(words)])
            if dated:
                events.add(_events(chunk), chunk["time"])
            lanes = np.union1d(lanes, _lanes(chunk))[:_SAMPLED_LANES] if dated else lanes
            reach = {
                order: max(chunk[order].max().item(), reach.get(order, -np.inf)) for order in ORDERS if order in chunk
            }
            rows, earliest = rows + count(chunk), min(earliest, chunk["time"].min()) if dated else earliest
        edition = Edition(*_sums(chunk["mark"] for chunk in passes()), reach, self._ties(reach))
        self._marks, self._passages = self._count(marks.words, passages.words)
        self._events = _counts(map(_events, passes()), events.words) if dated else Counter[int]()
        self._found, self._places = np.empty(0, np.uint64), np.empty(0, np.int64)
        dates = (float(earliest), reach["time"]) if dated else None
        self.note = LogNote(
            [edition],
            marks.sample(self._marks),
            passages.sample(self._passages),
            source,
            has_vectors,
            dates,
            _packed(lanes),
            events.sample(self._events),
            Singles.of((chunk["content"] for chunk in passes()), rows),
        )
        self.edition = edition

    def _ties(self, reach: dict[str, float]) -> str:
        ties = np.empty(0, np.uint64)
        for chunk in self._passes() if "next_time" in reach else ():
            ties = np.append(ties, chunk["mark"][chunk["next_time"] == reach["next_time"]])[: _MOST_TIES + 1]
        return _packed(ties) if len(ties) <= _MOST_TIES else ""

    def _count(self, marks: Array, passages: Array) -> tuple[Counter[int], Counter[int]]:
        return (
            _counts((chunk["mark"] for chunk in self._passes()), marks),
            _counts((_passages(chunk["mark"]) for chunk in self._passes()), passages),
        )

    def look_for(self, notes: list[LogNote]) -> None:
        """Counts these notes' samples in this log, which the questions below need."""
        if notes:
            samples = (np.concatenate([getattr(note, kind).words for note in notes]) for kind in ("marks", "passages"))
            self._marks, self._passages = self._count(*samples)
            self._locate(np.sort(np.concatenate([_unpacked(note.singles.words) for note in notes])))
        if self.note.dates and notes:
            self._lanes = _counts(map(_lanes, self._passes()), np.concatenate([_unpacked(n.lanes) for n in notes]))
            self._events = _counts(map(_events, self._passes()), np.concatenate([n.events.words for n in notes]))

    def _locate(self, contents: Array) -> None:
        """Which of these sorted contents the log has, and where each first comes."""
        found, places, first = [self._found[:0]], [self._places[:0]], 0
        for chunk in self._passes() if len(contents) else ():
            values, at = np.unique(chunk["content"], return_index=True)
            known = contents.take(np.searchsorted(contents, values), mode="clip") == values
            found.append(values[known])
            places.append(first + at[known])
            first += count(chunk)
        self._found, at = np.unique(np.concatenate(found), return_index=True)
        self._places = np.concatenate(places).take(at)

    def shares_a_mark(self, note: LogNote) -> bool:
        return any(self._marks[word] for word in note.marks.words.tolist())

    def may_overlap(self, note: LogNote) -> bool:
        """Whether it has more in common with that log than another log of the same process would.

        With dates, it is enough that the two have one trajectory over the same period.
        """
        if note.dates and self.note.dates:
            (first, last), (own_first, own_last) = note.dates, self.note.dates
            least = _unpacked(note.marks.least)
            # None of a small log's marks may be low enough to be in the sample, even if that log has them all.
            unseen = len(least) == _SAMPLED_MARKS and _unpacked(self.note.marks.least)[0] > least[-1]
            alike = unseen or any(self._lanes[word] for word in _unpacked(note.lanes).tolist())
            events = [self._events[word] == 1 for word in _once(note.events)]
            relabelled = len(events) >= _AT_EACH_END and np.mean(events) >= 0.9
            alike = alike or relabelled or self._shares_singles(note)
            return self.shares_a_mark(note) or bool(alike and own_first < last and first < own_last)
        single, passages = _once(note.marks), _once(note.passages)
        shared = sum(self._marks[word] == 1 for word in single)
        all_differ = len(single) >= 0.9 * len(note.marks.words)
        enough = 2 if note.has_vectors else max(2, len(single) / 2)
        if all_differ and (shared >= enough or (note.is_distinctive and self._joins(note))):
            return True
        return any(self._passages[word] == 1 for word in passages) or self._shares_singles(note)

    def _joins(self, note: LogNote) -> bool:
        """Whether one log starts with the last rows of the other, where hardly any rows are alike."""
        own, other = (_unpacked(log.marks.ends).tolist() for log in (self.note, note))
        meet = any(own[:rows] == other[-rows:] or other[:rows] == own[-rows:] for rows in range(1, _AT_EACH_END + 1))
        return meet and _mostly_differ(note.singles)

    def _shares_singles(self, note: LogNote) -> bool:
        """Whether it has more of that log's singles than chance explains, or has them one after another.

        By Good and Turing's estimate, an independent log as long as that one has two for each content that came twice.
        """
        singles, rows = _unpacked(note.singles.words), self.edition.rows
        if not len(singles) or not len(self._found):
            return False
        at = np.minimum(np.searchsorted(self._found, singles), len(self._found) - 1)
        places = np.sort(self._places[at[self._found[at] == singles]])
        shared, neighbours = len(places), int(np.count_nonzero(np.diff(places) == 1))
        differ = _mostly_differ(note.singles)
        odds = 2 * rows / note.editions[-1].rows * (1 if differ else 4)  # among few states, rare steps come in bursts
        if shared and bdtrc(shared - 1, shared + note.singles.twice, odds / (1 + odds)) < _CHANCE:
            return True
        return bool(differ and neighbours > 1 and pdtrc(neighbours - 1, shared**2 / rows) < _CHANCE)

    def find(self, edition: Edition) -> tuple[list[Array], bool] | None:
        """For each chunk, which transitions make up the edition, as packed bits; and whether they are in its order."""
        if edition.rows > self.edition.rows:
            return None
        choices = [(order, "") for order in ORDERS if order in edition.reach and order in self.edition.reach]
        choices += [("next_time", edition.ties)] if edition.ties and "next_time" in self.edition.reach else []
        for order, ties in choices if edition.rows < self.edition.rows else [("", "")]:
            chosen = list(map(np.packbits, self._within(edition, order, ties)))
            marks = (
                chunk["mark"][unpacked_bits(bits, chunk)] for chunk, bits in zip(self._passes(), chosen, strict=True)
            )
            rows, total, in_order = _sums(marks)
            if (rows, total) == (edition.rows, edition.total):
                return chosen, in_order == edition.in_order
        return None

    def _within(self, edition: Edition, order: str, ties: str) -> Iterator[Array]:
        """All that comes before the edition's reach, and of what is level with it the `ties`, or else the first."""
        if not order:
            yield from (np.ones(count(chunk), bool) for chunk in self._passes())
            return
        reach, listed = edition.reach[order], Counter(_unpacked(ties).tolist())
        room = max(0, edition.rows - sum(int(np.count_nonzero(chunk[order] < reach)) for chunk in self._passes()))
        for chunk in self._passes():
            chosen, level = chunk[order] < reach, np.flatnonzero(chunk[order] == reach)
            if ties:
                for place in level[np.isin(chunk["mark"].take(level), _unpacked(ties))]:
                    chosen[place] = listed[mark := int(chunk["mark"][place])] > 0
                    listed[mark] -= 1
            else:
                chosen[level[:room]] = True
                room = max(0, room - len(level))
            yield chosen


def _mostly_differ(singles: Singles) -> bool:
    return len(singles) > 9 * (singles.twice + singles.more)


def unpacked_bits(bits: Array, chunk: NamedArrays) -> Array:
    return np.unpackbits(bits, count=count(chunk)).view(bool)


def _once(sample: Sample) -> list[int]:
    words = sample.words
    return list(
        words[np.unpackbits(np.frombuffer(bytes.fromhex(sample.once), np.uint8), count=len(words)) == 1].tolist()
    )


def _sums(chunks: Iterable[Array]) -> tuple[int, int, int]:
    rows = total = in_order = 0
    for marks in chunks:
        in_order = added(in_order, scrambled(marks + np.arange(rows, rows + len(marks), dtype=np.uint64)))
        rows, total = rows + len(marks), added(total, marks)
    return rows, total, in_order
