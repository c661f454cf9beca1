"""Turns a shard's entries into checked batches: drops resends, sets aside the malformed, and keeps lanes apart."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, TypeVar
from zlib import crc32

import numpy as np

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, UserCodeError
from tdstream.service.entries import plain, wire
from tdstream.service.entries.numbering import Numbering, salt_of
from tdstream.service.manifest import Ledger
from tdstream.store.log import Entry, Fields, Position, fields_of
from tdstream.store.shard import Shard

JOINED_BYTES = 2**19
LONGEST_WRITER_NAME = 128
LARGEST_SEQUENCE = 2**63 - 1

_ENVELOPE = frozenset((b"writer", b"sequence", b"batch"))


_Admitted = tuple[Entry, int, bytes | None]  # with the salt that keeps its lanes apart, and its frames unless plain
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


class Decoder:
    """Only the shard's learner gives a `ledger`. Other readers of the log find the same faults, and note nothing."""

    def __init__(
        self, shard: Shard, schema: Schema, numbering: Numbering | None = None, ledger: Ledger | None = None
    ) -> None:
        self._stream_id = shard.stream_id.encode()
        self._schema = schema
        self._content = plain.Content(schema)
        self._numbering = numbering or Numbering()
        self._ledger = ledger or Ledger()

    def batches(self, entries: Sequence[Entry]) -> Iterator[Transitions]:
        set_aside = self._ledger.note_set_aside
        if entries and _ENVELOPE.isdisjoint(list(chain.from_iterable(map(itemgetter(1), entries)))[::2]):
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
            run.append((entry, salt, payload))
            size += len(payload or b"")
        if run:
            yield run

    def _joined(self, run: list[_Admitted]) -> Transitions:
        entries, salts, payloads = (list(map(itemgetter(part), run)) for part in range(3))
        return self._checked(entries, salts, [] if payloads[0] is None else payloads)

    def _checked(self, entries: list[Entry], salts: Sequence[int] = (), payloads: Sequence[bytes] = ()) -> Transitions:
        lanes = np.array(salts, np.int64) if salts else np.zeros(len(entries), np.int64)
        try:
            if not payloads:
                batch = plain.parse(list(map(itemgetter(1), entries)), self._schema)
            else:
                decoded = list(map(wire.decode, payloads))
                batch = Transitions.concatenate(list(chain.from_iterable(decoded)))
                lanes = lanes.repeat([sum(map(len, parts)) for parts in decoded])
            batch.trajectory = lanes if batch.trajectory is None else batch.trajectory + lanes
            return self._schema.check(batch)
        except ValueError as error:  # an InputError, whose row is not an entry, or NumPy refusing unlike batches
            raise InputError(str(error)) from None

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
