"""Turns a shard's entries into checked batches: drops resends, sets aside the malformed, and keeps lanes apart."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar
from zlib import crc32

import numpy as np

from tdstream.data.bounds import Bounds
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, UserCodeError
from tdstream.service.entries import plain, wire
from tdstream.service.entries.numbering import Numbering, salt_of
from tdstream.service.manifest import Ledger
from tdstream.service.plan import Plan
from tdstream.store.log import Entry, Fields, Position, all_words, fields_of
from tdstream.store.revisions import Forgetting
from tdstream.store.shard import Shard

JOINED_BYTES = 2**19
MINUTE_MS = 60_000
LONGEST_WRITER_NAME = 128
LARGEST_SEQUENCE = 2**63 - 1

_ENVELOPE = frozenset((b"writer", b"sequence", b"batch"))


# An entry, the salt that keeps its lanes apart, its frames unless it is plain, and its writer's name.
_Admitted = tuple[Entry, int, bytes | None, bytes]
Part = TypeVar("Part", Transitions, list[Any])
Result = TypeVar("Result")


def sift(whole: Part, take: Callable[[Part], Result], refuse: Callable[[Part, InputError], None]) -> Iterator[Result]:
    """Yields what `take` makes of the stretches that it accepts, in order. `refuse` gets each bad item alone."""
    parts = [whole]
    while parts:
        part = parts.pop()
        try:
            result = take(part)
        except UserCodeError:
            raise  # it may pass, so it is no reason to refuse a row
        except InputError as error:
            if error.row is None and len(part) > 1:
                before, rest = part[:0], part
            else:
                row = error.row or 0
                before, rest = part[:row], part[row + 1 :]
                refuse(part[row : row + 1], error)
            # Halving also keeps many bad rows from costing quadratic time.
            parts += filter(len, [rest[len(rest) // 2 :], rest[: len(rest) // 2], before])
        else:
            yield result


def blaming_rows_only(take: Callable[[Transitions], Result]) -> Callable[[Transitions], Result]:
    """For checked rows, an InputError that names none is the fault of the user's code, as when it returns None."""

    def taking(batch: Transitions) -> Result:
        try:
            return take(batch)
        except InputError as error:
            raise error if error.row is not None else UserCodeError(str(error)) from error.__cause__

    return taking


def milliseconds_of(entry: Entry) -> int:
    return int(entry[0].partition(b"-")[0])


def stretches(entries: Sequence[Entry]) -> list[Sequence[Entry]]:
    """The entries of each minute."""
    if not entries or milliseconds_of(entries[0]) // MINUTE_MS == milliseconds_of(entries[-1]) // MINUTE_MS:
        return [entries] if entries else []
    return [list(alike) for _, alike in groupby(entries, lambda entry: milliseconds_of(entry) // MINUTE_MS)]


def name_text(name: bytes) -> str:
    return name[:LONGEST_WRITER_NAME].decode(errors="backslashreplace")


class Decoded(NamedTuple):
    """The rows of some entries, and where each came from."""

    batch: Transitions
    entries: Sequence[Entry]
    names: Sequence[bytes]  # of each entry's writer; empty for a plain entry that gives none
    counts: Array  # each entry's rows, forgotten ones included
    salts: Array  # what was added to the lane of each row of the batch
    kept: Array | None = None  # the places of the batch's rows among those, if some are forgotten

    def for_each_row(self, values: Any) -> Array:
        """`values` has one for each entry."""
        repeated = np.repeat(values, self.counts)
        return repeated if self.kept is None else repeated[self.kept]

    def origin_of(self, row: int) -> tuple[str, int, str]:
        """The id of the row's entry, its place there, and its writer."""
        row, ends = row if self.kept is None else int(self.kept[row]), self.counts.cumsum()
        place = int(ends.searchsorted(row, "right"))
        return (
            self.entries[place][0].decode(),
            row - int(ends[place] - self.counts[place]),
            name_text(self.names[place]),
        )

    def origins(self, shard: int) -> dict[str, Array]:
        entries = self.for_each_row([f"{shard}:{entry[0].decode()}:" for entry in self.entries])
        return {
            "writer": self.for_each_row(list(map(name_text, self.names))),
            "time": self.for_each_row(list(map(milliseconds_of, self.entries))) / 1000,
            "row": np.strings.add(entries, self._places().astype("U9")),
        }

    def _places(self) -> Array:
        """Of each row in its entry."""
        places = np.arange(len(self.batch)) if self.kept is None else self.kept
        return np.asarray(places - self.for_each_row(self.counts.cumsum() - self.counts))

    def writers(self) -> Collection[str]:
        return set(map(name_text, set(self.names))) if self.kept is None else self.by_writer().keys()

    def by_writer(self) -> dict[str, tuple[int, int, Array | slice]]:
        """The first and last millisecond of each writer's entries, and which rows are its own."""
        entries, names = self.entries, self.names
        if self.kept is None and names.count(names[0]) == len(names):
            return {name_text(names[0]): (milliseconds_of(entries[0]), milliseconds_of(entries[-1]), slice(None))}
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        owners = self.for_each_row(list(map(numbers.__getitem__, names)))
        order, places = owners.argsort(kind="stable"), self.for_each_row(np.arange(len(entries)))
        parts = np.split(order, np.bincount(owners, minlength=len(numbers)).cumsum()[:-1])
        return {
            name_text(name): (
                milliseconds_of(entries[places[rows[0]]]),
                milliseconds_of(entries[places[rows[-1]]]),
                rows,
            )
            for name, rows in zip(numbers, parts, strict=True)
            if len(rows)
        }

    def matching(self, rule: Forgetting, shard: int, schema: Schema) -> Array | None:
        """Which of the batch's rows the rule forgets; None if it is sure to be none."""
        span, entries = rule.spans[shard], self.entries
        if not span or Position.parse(entries[-1][0]) < span.first or Position.parse(entries[0][0]) > span.end:
            return None
        chosen = self.for_each_row([
            span.first <= Position.parse(entry[0]) <= span.end and rule.writer in (None, name_text(name))
            for entry, name in zip(entries, self.names, strict=True)
        ])  # fmt: skip
        if rule.outside:
            chosen &= Bounds(rule.outside, schema).outside(self.batch)
        return chosen if rule.row is None else chosen & (self._places() == rule.row)

    def without(self, rows: Array) -> "Decoded":
        left = np.flatnonzero(~rows)
        kept = left if self.kept is None else self.kept[left]
        return self._replace(batch=self.batch[left], salts=self.salts[left], kept=kept)


class Decoder:
    """Only the shard's learner gives a `ledger`. Other readers of the log find the same faults, and note nothing."""

    def __init__(
        self, plan: Plan, shard: Shard, numbering: Numbering | None = None, ledger: Ledger | None = None
    ) -> None:
        self.plan = plan  # which says what is forgotten
        self.rows = 0  # that it has read, forgotten ones included
        self._shard, self._stream_id = shard.index, shard.stream_id.encode()
        self._schema = plan.spec.schema
        self._content = plain.Content(self._schema)
        self._numbering = numbering or Numbering()
        self._ledger = ledger or Ledger()

    def batches(self, entries: Sequence[Entry]) -> Iterator[Transitions]:
        return (decoded.batch for decoded in self.decode(entries))

    def decode(self, entries: Sequence[Entry]) -> Iterator[Decoded]:
        """Forgotten entries are numbered like any other, so a resent copy of one is still known for a copy."""
        for decoded in self._everything(entries):
            self.rows += len(decoded.batch)
            for rule in self.plan.record.forgotten:
                if (rows := decoded.matching(rule, self._shard, self._schema)) is not None and rows.any():
                    decoded = decoded.without(rows)
            if len(decoded.batch):
                yield decoded

    def _everything(self, entries: Sequence[Entry]) -> Iterator[Decoded]:
        set_aside = self._ledger.note_set_aside
        if entries and _ENVELOPE.isdisjoint(all_words(map(itemgetter(1), entries))[::2]):
            # Bare plain entries need no work one by one.
            yield from sift(list(entries), self._checked, lambda bad, error: set_aside(bad[0], str(error)))
        else:
            for run in self._runs(entries):
                yield from sift(run, self._joined, lambda bad, error: set_aside(bad[0][0], str(error)))

    def _runs(self, entries: Sequence[Entry]) -> Iterator[list[_Admitted]]:
        """Entries of one kind are joined, since each call to a model has a fixed cost, up to what stays in cache."""
        run: list[_Admitted] = []
        size = 0
        for entry in entries:
            fields = fields_of(entry[1])
            if (salt := self._admit(entry, fields)) is None:
                continue
            payload = fields.get(b"batch")
            if run and (size >= JOINED_BYTES or (run[0][2] is None) != (payload is None)):
                yield run
                run, size = [], 0
            run.append((entry, salt, payload, fields.get(b"name") or fields.get(b"writer", b"")))
            size += len(payload or b"")
        if run:
            yield run

    def _joined(self, run: list[_Admitted]) -> Decoded:
        entries, salts, payloads, names = (list(map(itemgetter(part), run)) for part in range(4))
        return self._checked(entries, salts, [] if payloads[0] is None else payloads, names)

    def _checked(
        self,
        entries: list[Entry],
        salts: Sequence[int] = (),
        payloads: Sequence[bytes] = (),
        names: Sequence[bytes] = (),
    ) -> Decoded:
        lanes = np.array(salts, np.int64) if salts else np.zeros(len(entries), np.int64)
        try:
            if not payloads:
                batch = plain.parse(list(map(itemgetter(1), entries)), self._schema)
                counts = np.ones(len(entries), np.int64)
            else:
                decoded = list(map(wire.decode, payloads))
                batch = Transitions.concatenate(list(chain.from_iterable(decoded)))
                lanes = lanes.repeat(counts := np.array([sum(map(len, parts)) for parts in decoded]))
            batch.trajectory = lanes if batch.trajectory is None else batch.trajectory + lanes
            batch = self._schema.check(batch)
            if not payloads:
                self._check_bounds(batch, entries)
            return Decoded(batch, entries, names or [b""] * len(entries), counts, lanes)
        except ValueError as error:  # an InputError, whose row is not an entry, or NumPy refusing unlike batches
            raise InputError(str(error)) from None

    def _check_bounds(self, batch: Transitions, entries: Sequence[Entry]) -> None:
        """No writer has checked a plain entry. It is held to the bounds of its own time, whenever it is read."""
        end = len(entries)
        for began, bounds in reversed(self.plan.bounds):
            start = bisect_left(entries, began, hi=end, key=milliseconds_of)
            bounds.check(batch[start:end])
            end = start

    def _admit(self, entry: Entry, fields: Fields) -> int | None:
        try:
            salt = self._salt_if_new(entry[0], fields)
        except InputError as error:
            self._ledger.note_set_aside(entry, str(error))
            return None
        self._ledger.duplicates += salt is None
        return salt

    def _salt_if_new(self, at: bytes, fields: Fields) -> int | None:
        if b"writer" not in fields and b"sequence" not in fields:
            return 0
        if b"batch" in fields and fields.get(b"stream", self._stream_id) != self._stream_id:
            raise InputError("it was written for an earlier stream of this name, which has been deleted")
        writer = fields.get(b"writer", b"")
        if not 0 < len(writer) <= LONGEST_WRITER_NAME:
            raise InputError(f"expected a name of 1 to {LONGEST_WRITER_NAME} bytes", column="writer")
        if b"sequence" not in fields:
            return salt_of(writer, -1)
        sequence, stamp = _numbers(fields)
        if stamp is None:
            digest = wire.digest(fields[b"batch"]) if b"batch" in fields else crc32(self._content(fields))
            admitted = self._numbering.admit_named(writer, sequence, digest, at.decode(), b"batch" not in fields)
        else:
            admitted = self._numbering.admit_stamped(writer, sequence, stamp, at.decode())
        if admitted is None:
            return None
        if admitted.missing:
            self._ledger.note_gap(writer, admitted.missing)
        return admitted.salt


def _numbers(fields: Fields) -> tuple[int, Position | None]:
    try:
        if not 0 <= (sequence := int(fields[b"sequence"])) <= LARGEST_SEQUENCE:
            raise ValueError
        return sequence, Position.parse(fields[b"after"]) if b"after" in fields else None
    except ValueError:
        raise InputError(f"expected a whole number from 0 to {LARGEST_SEQUENCE}", column="sequence") from None
