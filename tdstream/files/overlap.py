"""Finds the transitions of a log that an earlier push has sent, from a note on that push.

Each transition has a *mark*: a digest of its columns and its time. A note lists the *editions* of a log that were
pushed. An edition has the sum of its marks, and how far it reached in each of a few orders in which logs grow. Those
transitions of a later export that lie within that reach are the edition if their marks have the same sum.

Any other two logs are separate only if their dates are, or if they have no *member* in common. A *content* is a digest
without the time and the trajectory's label, and an *event* is a content with its date, if it has one. By its events,
and `excerpts` of them, a log is known under other labels. A part of it is known by its `rarities`.
"""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tdstream.data.digests import added, scrambled
from tdstream.data.numbers import Array
from tdstream.errors import FormatError
from tdstream.files.excerpts import (
    TELLING,
    Comparison,
    Imprint,
    counts_of,
    imprint_of,
    packed,
    trajectories_of,
    unpacked,
)
from tdstream.files.rarities import Rarities, is_beyond_chance, rarities_of, shares_events
from tdstream.files.rows import NamedArrays, count, distinct

FORMAT = 2
MOST_EDITIONS = 32
_MOST_TIES = 256
_SAMPLED_MARKS, _SAMPLED_PASSAGES, _SAMPLED_LANES, _AT_EACH_END = 128, 32, 64, 8
_PASSAGE_DOUBLINGS = 6  # a passage is 64 runs of equal transitions
MOST_MEMBERS = 1 << 18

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
        return np.union1d(unpacked(self.least), unpacked(self.ends))

    @property
    def seldom_recur(self) -> bool:
        return len(_once(self)) >= 0.9 * len(self.words)


@dataclass(frozen=True)
class Members:
    """Every different `content`, `mark` or `lane` of a log. With no `kind`, they were too many to keep."""

    kind: str = ""
    words: str = ""
    # If the words do not show an overlap under any labels, its rarities: those that occur once, and twice.
    rare_events: tuple[str, str] = ("", "")
    rare_trajectories: tuple[str, str] = ("", "")  # only where events recur

    def __len__(self) -> int:
        return sum(map(len, [self.words, *self.rare_events, *self.rare_trajectories])) * 3 // 32


@dataclass(frozen=True)
class LogNote:
    """What a stream remembers of a log. All but the `editions` is of the latest."""

    editions: list[Edition]
    marks: Sample
    passages: Sample
    source: str  # a digest of its paths
    keys: str = ""  # which of `time` and `trajectory` its marks include
    dates: tuple[float, float] | None = None
    lanes: str = ""  # a sample of its trajectories, if it has dates
    events: Sample = Sample()  # of its contents, with their dates if it has any
    members: Members = Members()
    imprint: Imprint = field(default_factory=Imprint)  # empty if the members show an overlap under any labels
    forgotten: tuple[float, float] | None = None  # the span of the logs whose notes had been dropped by then
    revision: int = field(default=0, compare=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        fields = json.loads(text)
        if (version := fields.pop("format")) > FORMAT:
            raise FormatError(f"a push to this stream has format {version}, and this release reads {FORMAT}: upgrade")
        editions = [Edition(**_known(Edition, edition)) for edition in fields["editions"]]
        samples = {name: Sample(**_known(Sample, fields[name])) for name in _SAMPLES if name in fields}
        fields |= samples | {"editions": editions, "members": Members(**_known(Members, fields.get("members", {})))}
        return cls(**_known(cls, fields | {"imprint": Imprint(**_known(Imprint, fields.get("imprint", {})))}))

    def __str__(self) -> str:
        return json.dumps({"format": FORMAT} | asdict(self), separators=(",", ":"))

    def after(self, earlier: list[Edition]) -> Self:
        """This note with earlier editions of the log before its own."""
        kept = [edition for edition in earlier if edition.rows < self.editions[-1].rows][1 - MOST_EDITIONS :]
        kept[:-2] = [replace(edition, ties="") for edition in kept[:-2]]  # only the last two are looked for
        return replace(self, editions=[*kept, self.editions[-1]])

    @property
    def span(self) -> tuple[float, float]:
        """A log with no dates could be from any time."""
        return self.dates or (-sys.float_info.max, sys.float_info.max)

    def meets(self, span: tuple[float, float]) -> bool:
        return self.span[0] <= span[1] and span[0] <= self.span[1]

    @property
    def is_distinctive(self) -> bool:
        """Whether the same transitions, in any order, can only be the same log."""
        return self.dates is not None or len(unpacked(self.marks.least)) >= TELLING

    @property
    def is_varied(self) -> bool:
        """Whether the same transitions, in the same order, can only be the same log."""
        return len(_once(self.passages)) >= TELLING // 2


def _known(kind: type, fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in kind.__annotations__}


def _lanes(chunk: NamedArrays) -> Array:
    return scrambled(chunk.get("trajectory", np.zeros(1)).astype(np.int64).view(np.uint64))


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
        return Sample(packed(np.array(list(self._least), np.uint64)), packed(self._ends[0]), flags.tobytes().hex())

    @property
    def words(self) -> Array:
        return np.union1d(np.array(list(self._least), np.uint64), self._ends[0])


class MarkedLog:
    """A log that is about to be pushed: its own `note`, and how it stands to the notes of earlier ones."""

    def __init__(self, passes: Passes, source: str, dated: bool) -> None:
        self._passes, self._dated, self._most_rarities = passes, dated, MOST_MEMBERS // 4
        marks, events, passages = _Sampler(_SAMPLED_MARKS), _Sampler(_SAMPLED_PASSAGES), _Sampler(_SAMPLED_PASSAGES)
        lanes = np.empty(0, np.uint64)
        rows, earliest, reach = 0, np.inf, dict[str, float]()
        for chunk in passes():
            places = rows + np.arange(count(chunk), dtype=np.float64)
            marks.add(chunk["mark"], chunk["time"] if dated else places)
            events.add(self._events(chunk), chunk["time"] if dated else places)
            passages.add(words := _passages(chunk["mark"]), places[: len(words)])
            lanes = distinct(lanes, _lanes(chunk))[:_SAMPLED_LANES] if dated else lanes
            reach = {
                order: max(chunk[order].max().item(), reach.get(order, -np.inf)) for order in ORDERS if order in chunk
            }
            rows, earliest = rows + count(chunk), min(earliest, chunk["time"].min()) if dated else earliest
        self.edition = Edition(*_sums(self._all("mark")), reach, self._ties(reach))
        self._found: dict[str, Counter[int]] = {}
        self.note = LogNote(
            [self.edition],
            marks.sample(Counter()),
            passages.sample(counts_of(map(_passages, self._all("mark")), passages.words)),
            source,
            " ".join(key for key in ("time", "trajectory") if key in reach),
            (float(earliest), reach["time"]) if dated else None,
            packed(lanes),
            events.sample(counts_of(map(self._events, passes()), events.words)),
            self._members(),
        )
        if "trajectory" in reach and self.note.members.kind != "content":
            imprint = imprint_of(self._keyed_events, self.note.events.seldom_recur, dated)
            members = replace(self.note.members, rare_events=self._rare_events.stored())
            if not self.note.events.seldom_recur:
                members = replace(members, rare_trajectories=self._rare_trajectories.stored())
            self.note = replace(self.note, imprint=imprint, members=members)

    @cached_property
    def _rare_events(self) -> Rarities:
        return rarities_of(map(self._events, self._passes()), self.edition.rows, self._most_rarities)

    @cached_property
    def _rare_trajectories(self) -> Rarities:
        return rarities_of(trajectories_of(self._keyed_events), self.edition.rows, self._most_rarities)

    def _keyed_events(self) -> Iterator[NamedArrays]:
        for chunk in self._passes():
            key = chunk["time" if self._dated else "from_top"].astype(np.float64, copy=False)
            yield {
                "event": self._events(chunk),
                "content": chunk["content"],
                "trajectory": chunk["trajectory"],
                "key": key,
            }

    def _all(self, kind: str) -> Iterator[Array]:
        return (_lanes(chunk) if kind == "lane" else chunk[kind] for chunk in self._passes())

    def _events(self, chunk: NamedArrays) -> Array:
        return scrambled(chunk["content"] + (scrambled(chunk["time"].view(np.uint64)) if self._dated else 0))

    def _members(self) -> Members:
        """Undated episodes are often numbered anew, so their labels count only where their contents recur anyway."""
        kind = "mark" if self._dated else "content"
        words = _distinct(self._all(kind))
        goes_by_labels = not self._dated and "trajectory" in self.edition.reach
        if words is None or (goes_by_labels and 2 * len(words) <= self.edition.rows):
            kind, words = "lane", _distinct(self._all("lane"))
        return Members() if words is None else Members(kind, packed(words))

    def _ties(self, reach: dict[str, float]) -> str:
        ties = np.empty(0, np.uint64)
        for chunk in self._passes() if "next_time" in reach else ():
            ties = np.append(ties, chunk["mark"][chunk["next_time"] == reach["next_time"]])[: _MOST_TIES + 1]
        return packed(ties) if len(ties) <= _MOST_TIES else ""

    def look_for(self, notes: list[LogNote]) -> None:
        """Counts these notes' words in this log, which the questions below need."""
        wanted = defaultdict[str, list[Array]](list)
        for note in notes:
            wanted["mark"].append(note.marks.words)
            if self.note.meets(note.span):
                wanted["event"] += note.events.words, unpacked(note.members.rare_events[0])
                wanted["lane"].append(unpacked(note.lanes))
                wanted[note.members.kind or "mark"].append(unpacked(note.members.words))
        self._found = defaultdict(Counter)
        for kind, words in wanted.items():
            own = map(self._events, self._passes()) if kind == "event" else self._all(kind)
            self._found[kind] = counts_of(own, np.concatenate(words))
        alike = (note for note in notes if note.keys == self.note.keys and self._has_time_in_common(note))
        imprints = [(note.imprint, note.editions[-1].rows) for note in alike]
        self._comparison = Comparison(self._keyed_events, self.note.imprint, imprints)

    def _shares(self, kind: str, words: Array) -> bool:
        return not self._found[kind].keys().isdisjoint(words.tolist())

    def shares_a_mark(self, note: LogNote) -> bool:
        return self._shares("mark", note.marks.words)

    def may_overlap(self, note: LogNote) -> bool:
        """Unless the note shows that it does not. An edited or relabelled copy counts as an overlap too."""
        own, members = self.note, note.members
        if not own.meets(note.span):
            return False
        is_comparable = members.kind and (own.keys, bool(own.dates)) == (note.keys, bool(note.dates))
        if not is_comparable or self._shares(members.kind, unpacked(members.words)):
            return True
        is_edited = self._shares("lane", unpacked(note.lanes))
        return (self._has_time_in_common(note) and is_edited) or self._repeats(note)

    def is_relabelled(self, note: LogNote) -> bool:
        """Whether it has many of that log's rows, and none of its sampled marks."""
        return self.note.meets(note.span) and not self.shares_a_mark(note) and self._repeats(note)

    def _has_time_in_common(self, note: LogNote) -> bool:
        return self.note.span[0] < note.span[1] and note.span[0] < self.note.span[1]

    def _repeats(self, note: LogNote) -> bool:
        """Where events seldom recur, it is enough to have nearly all of that log's, or those at its start or end."""
        if note.keys == self.note.keys and self._has_part_of(note.members, note.editions[-1].rows):
            return True
        if not self._has_time_in_common(note):
            return False
        once, ends = set(_once(note.events)), unpacked(note.events.ends).tolist()
        parts = once, once.intersection(ends[:_AT_EACH_END]), once.intersection(ends[-_AT_EACH_END:])
        for part in parts if note.events.seldom_recur and self.note.events.seldom_recur else ():
            if len(part) >= _AT_EACH_END // 2 and np.mean([self._found["event"][word] > 0 for word in part]) >= 0.9:
                return True
        return self._comparison.repeats(note.imprint, note.editions[-1].rows)

    def _has_part_of(self, members: Members, rows: int) -> bool:
        events = Rarities.parse(members.rare_events, rows, self._most_rarities)
        trajectories = Rarities.parse(members.rare_trajectories, rows, self._most_rarities)
        if self._shares("event", events.once) and shares_events(self._keyed_events, self._rare_events, events):
            return True
        return bool(len(trajectories.once)) and is_beyond_chance(self._rare_trajectories, trajectories)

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
        reach, listed = edition.reach[order], Counter(unpacked(ties).tolist())
        before = sum(int(np.count_nonzero((c[order] < reach) & self._in_time(c, edition))) for c in self._passes())
        room = max(0, edition.rows - before)
        for chunk in self._passes():
            in_time = self._in_time(chunk, edition)
            chosen, level = (chunk[order] < reach) & in_time, np.flatnonzero((chunk[order] == reach) & in_time)
            if ties:
                for place in level[np.isin(chunk["mark"].take(level), unpacked(ties))]:
                    chosen[place] = listed[mark := int(chunk["mark"][place])] > 0
                    listed[mark] -= 1
            else:
                chosen[level[:room]] = True
                room = max(0, room - len(level))
            yield chosen

    def _in_time(self, chunk: NamedArrays, edition: Edition) -> Array:
        """An ending that the edition held back is within its reach in other orders, but starts after all its steps."""
        if "time" not in chunk or "time" not in edition.reach:
            return np.ones(count(chunk), bool)
        precision = np.float64 if self._dated else np.float32  # as in the marks
        return np.asarray(chunk["time"].astype(precision, copy=False) <= precision(edition.reach["time"]))


def _distinct(chunks: Iterable[Array]) -> Array | None:
    """None if they are too many to keep."""
    found = np.empty(0, np.uint64)
    for words in chunks:
        if len(found := distinct(found, words)) > MOST_MEMBERS:
            return None
    return found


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
