"""Turns a shard's entries into checked batches: drops resends, sets aside the malformed, and keeps lanes apart."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from tdstream.core.shape import Shape
from tdstream.core.transitions import Array, Transitions, lane_id
from tdstream.errors import InputError
from tdstream.service import plain, wire
from tdstream.service.progress import Progress
from tdstream.service.sequences import Sequences
from tdstream.store.log import Entry, Fields, Position

LONGEST_WRITER_NAME = 128
LARGEST_SEQUENCE = 2**63 - 1

_Salted = tuple[Entry, int]  # the salt is added to the entry's lanes


class Decoder:
    """A replay of the log passes the learner's table as `live`, so that its traces join those of later entries."""

    def __init__(self, shape: Shape, sequences: Sequences, progress: Progress, live: Sequences | None = None) -> None:
        self._shape = shape
        self._sequences = sequences
        self._progress = progress
        self._live = live

    @classmethod
    def for_replay(cls, shape: Shape, live: Sequences | None = None) -> "Decoder":
        return cls(shape, Sequences(), Progress(), live)

    def batches(self, entries: Sequence[Entry]) -> Iterator[Transitions]:
        runs = groupby(self._admitted(entries), lambda salted: b"batch" in salted[0][1])
        for _, run in runs:
            yield from self._converted(list(run))

    def _admitted(self, entries: Sequence[Entry]) -> Iterator[_Salted]:
        for entry in entries:
            if b"writer" not in entry[1] and b"sequence" not in entry[1]:
                yield entry, 0
                continue
            try:
                if (salt := self._salt_if_new(*entry)) is None:
                    self._progress.duplicates += 1
                else:
                    yield entry, salt
            except InputError as error:
                self._progress.note_set_aside(entry, str(error))

    def _salt_if_new(self, at: bytes, fields: Fields) -> int | None:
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

    def _converted(self, entries: list[_Salted]) -> Iterator[Transitions]:
        """All at once, which is quick; halving on failure finds the entries at fault."""
        try:
            batch = self._shape.check(self._joined(entries))
        except ValueError as error:  # an InputError, or NumPy refusing to join unlike batches
            if len(entries) == 1:
                self._progress.note_set_aside(entries[0][0], str(error))
            else:
                yield from self._converted(entries[: len(entries) // 2])
                yield from self._converted(entries[len(entries) // 2 :])
        else:
            yield batch

    def _joined(self, entries: list[_Salted]) -> Transitions:
        if b"batch" not in entries[0][0][1]:
            batch = plain.parse([fields for (_, fields), _ in entries], self._shape)
            return _salted(batch, np.array([salt for _, salt in entries], np.int64))
        parts = [(part, salt) for (_, fields), salt in entries for part in wire.decode(fields[b"batch"])]
        salts = np.array([salt for _, salt in parts], np.int64).repeat([len(part) for part, _ in parts])
        return _salted(Transitions.concatenate([part for part, _ in parts]), salts)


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


def _salted(batch: Transitions, salts: Array) -> Transitions:
    batch.trajectory = salts if batch.trajectory is None else batch.trajectory + salts
    return batch
