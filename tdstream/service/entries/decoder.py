"""Turns a shard's entries into checked batches: drops resends, sets aside the malformed, and keeps lanes apart."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions, lane_id
from tdstream.errors import InputError
from tdstream.service.entries import plain, wire
from tdstream.service.entries.sequences import Sequences
from tdstream.service.progress import Progress
from tdstream.store.log import Entry, Fields, Position, fields_of

JOINED_BYTES = 2**19
LONGEST_WRITER_NAME = 128
LARGEST_SEQUENCE = 2**63 - 1

_ENVELOPE = frozenset((b"writer", b"sequence", b"batch"))


class _Run(NamedTuple):
    """Entries to be learned together: all plain, or all with a payload of frames."""

    entries: list[Entry]
    salts: list[int]  # added to each entry's lanes, to keep them apart from other writers'
    payloads: list[bytes]

    def halves(self) -> list["_Run"]:
        middle = len(self.entries) // 2
        return [_Run(self.entries[half], self.salts[half], self.payloads[half]) for half in np.s_[:middle, middle:]]

    def joined(self, schema: Schema) -> Transitions:
        salts = np.array(self.salts, np.int64)
        if self.payloads:
            decoded = list(map(wire.decode, self.payloads))
            batch = Transitions.concatenate(list(chain.from_iterable(decoded)))
            salts = salts.repeat([sum(map(len, parts)) for parts in decoded])
        else:
            batch = plain.parse(list(map(itemgetter(1), self.entries)), schema)
        batch.trajectory = salts if batch.trajectory is None else batch.trajectory + salts
        return batch


class Decoder:
    """A replay of the log passes the learner's table as `live`, so that its traces join those of later entries."""

    def __init__(self, schema: Schema, sequences: Sequences, progress: Progress, live: Sequences | None = None) -> None:
        self._schema = schema
        self._sequences = sequences
        self._progress = progress
        self._live = live

    @classmethod
    def for_replay(cls, schema: Schema, live: Sequences | None = None) -> "Decoder":
        return cls(schema, Sequences(), Progress(), live)

    def batches(self, entries: Sequence[Entry]) -> Iterator[Transitions]:
        names = list(chain.from_iterable(map(itemgetter(1), entries)))[::2]
        if _ENVELOPE.isdisjoint(names):  # bare plain entries need no work one by one
            yield from self._converted(_Run(list(entries), [0] * len(entries), []))
        else:
            for run in self._runs(entries):
                yield from self._converted(run)

    def _runs(self, entries: Sequence[Entry]) -> Iterator[_Run]:
        """Entries are joined, because each call to a model has a fixed cost, but only up to what stays in cache."""
        run, size = _Run([], [], []), 0
        for entry in entries:
            fields = fields_of(entry[1])
            if (salt := self._admit(entry, fields)) is None:
                continue
            payload = fields.get(b"batch")
            if run.entries and (size >= JOINED_BYTES or bool(run.payloads) == (payload is None)):
                yield run
                run, size = _Run([], [], []), 0
            run.entries.append(entry)
            run.salts.append(salt)
            if payload is not None:
                run.payloads.append(payload)
                size += len(payload)
        if run.entries:
            yield run

    def _admit(self, entry: Entry, fields: Fields) -> int | None:
        try:
            salt = self._salt_if_new(entry[0], fields)
        except InputError as error:
            self._progress.note_set_aside(entry, str(error))
            return None
        self._progress.duplicates += salt is None
        return salt

    def _salt_if_new(self, at: bytes, fields: Fields) -> int | None:
        if b"writer" not in fields and b"sequence" not in fields:
            return 0
        writer = fields.get(b"writer", b"")
        if not 0 < len(writer) <= LONGEST_WRITER_NAME:
            raise InputError(f"expected a name of 1 to {LONGEST_WRITER_NAME} bytes", column="writer")
        if b"sequence" not in fields:
            return _salt(writer, -1, False)
        sequence, stamp = _numbering(fields)
        if not (admitted := self._sequences.admit(writer, sequence, stamp, at)):
            return None
        if admitted.missing:
            self._progress.note_gap(writer, admitted.missing)
        live = self._live and self._live.get(writer, stamp is not None)
        return _salt(writer, live.run if live and sequence >= live.run else admitted.run, stamp is not None)

    def _converted(self, run: _Run) -> Iterator[Transitions]:
        """All at once, which is quick; halving on failure finds the entries at fault."""
        try:
            batch = self._schema.check(run.joined(self._schema))
        except ValueError as error:  # an InputError, or NumPy refusing to join unlike batches
            if len(run.entries) == 1:
                self._progress.note_set_aside(run.entries[0], str(error))
            else:
                for half in run.halves():
                    yield from self._converted(half)
        else:
            yield batch


def _numbering(fields: Fields) -> tuple[int, Position | None]:
    try:
        if not 0 <= (sequence := int(fields[b"sequence"])) <= LARGEST_SEQUENCE:
            raise ValueError
        return sequence, Position.parse(fields[b"after"]) if b"after" in fields else None
    except ValueError:
        raise InputError(f"expected a whole number from 0 to {LARGEST_SEQUENCE}", column="sequence") from None


@lru_cache(maxsize=1024)
def _salt(writer: bytes, run: int, stamped: bool) -> int:
    # Plain labels cannot start with a byte that is not UTF-8 by accident, so they never hash to a writer's salt.
    return lane_id(b"\xff%d %d %b" % (stamped, run, writer))
