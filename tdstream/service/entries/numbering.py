"""What a shard remembers of its writers' numbers, which is what makes a resent batch count once.

There are two kinds of writer, each with a bounded table that forgets those who have been silent longest.

Our own writers send in order, and stamp each batch with a position that comes before every copy of it. A batch from an
unknown one is surely new if its stamp is not behind the last entry of any forgotten writer. Otherwise it is refused.

Writers that name themselves may send in any order and may start their numbers again. Their batches are told apart by a
digest of the content. A known number with another digest begins a new life of that name.
"""

import base64
import json
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice, takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tdstream.data.transitions import lane_id
from tdstream.errors import InputError
from tdstream.store.log import Position

MOST_WRITERS = 10_000  # as many as a server takes connections by default
MOST_RECEIPTS = 200_000
OPENING_BATCHES = 16  # the first of a life keep their digests, since a producer that starts again starts there
EARLIER_LIVES, MOST_OVERLAPPING = 3, 256
CHANCE_BYTES = 1024  # up to this size, two runs of a producer may well send equal batches by chance
MOST_IN_FLIGHT = 64
ACTIVE_SECONDS = 60

_ANY_DIGEST = 0  # format 1 kept no digests
_NO_NUMBER = -2


class Admitted(NamedTuple):
    salt: int  # added to the batch's lanes; traces carry from one batch to another only if their salts are equal
    missing: int = 0  # the numbers that it skipped, or -1 if it filled a gap
    unchecked: int = 0  # batches just before it that were taken for resends with no digest to show it


class StampedWriter(NamedTuple):
    sequence: int
    run: int  # the number that began its unbroken run of batches
    entry: str


@dataclass(slots=True)
class NamedWriter:
    """The current life of a name."""

    lowest: int
    highest: int
    entry: str = ""  # its latest
    life: int = 0
    earlier_highest: int = _NO_NUMBER  # of the life before
    missing: int = 0  # numbers between `lowest` and `highest` that have not come
    digest: int = _ANY_DIGEST  # of `highest`
    salt: int = 0  # of `highest`
    began: str = "0-0"  # the entry that first had that salt
    resent: int = _NO_NUMBER  # the number of its latest entry, if that was a resend
    resent_life: int = 0  # the life that it repeated
    unchecked: int = 0
    is_unordered: bool = False  # whether this name has ever sent a number late, as threads do
    born: int = 0  # when this life began, in the server's milliseconds
    overlapping: int = 0  # the lives just before it, which may still have had batches in flight then
    opening: dict[int, int] = field(default_factory=dict)


Known = TypeVar("Known", StampedWriter, NamedWriter)


class Numbering:
    """A reader that is behind the learner passes the learner's table as `ahead`, so that their traces can join."""

    def __init__(self, ahead: "Numbering | None" = None) -> None:
        self._ahead = ahead
        self._stamped: OrderedDict[bytes, StampedWriter] = OrderedDict()
        self._named: OrderedDict[bytes, NamedWriter] = OrderedDict()
        self._receipts: OrderedDict[int, int] = OrderedDict()  # salt << 32 | digest, by name, life and number
        self._forgotten_through = Position()
        self._unsaved_receipts = 0

    def admit_stamped(self, name: bytes, sequence: int, stamp: Position, entry: str) -> Admitted | None:
        """None for a resend."""
        if known := self._stamped.get(name):
            if sequence <= known.sequence:
                return None
            missing = sequence - known.sequence - 1
        elif stamp < self._forgotten_through:
            raise InputError("it was delayed until its writer may have been forgotten, so it could be a resend")
        else:
            missing = max(0, sequence - 1) if self._forgotten_through == Position() else 0
        if known and not missing:
            run = known.run
        else:
            ahead = self._ahead and self._ahead._stamped.get(name)
            run = min(sequence, ahead.run) if ahead else sequence
        if forgotten := _remember(self._stamped, name, StampedWriter(sequence, run, entry)):
            self._forgotten_through = max(self._forgotten_through, Position.parse(forgotten.entry))
        return Admitted(salt_of(name, run, stamped=True), missing)

    def admit_named(self, name: bytes, sequence: int, digest: int, size: int, entry: str) -> Admitted | None:
        """None for a resend."""
        digest, unchecked = digest or 1, 0
        writer = self._named.get(name) or NamedWriter(sequence, sequence - 1)
        known = self._digest_of(name, writer, sequence)
        writer.is_unordered |= known is None and sequence < writer.highest
        life = self._life_repeated(name, writer, sequence, known, digest, size)
        if life is None and writer.is_unordered and _is_young(writer, entry):
            life = self._life_in_flight(name, writer, sequence, digest)
        if life is not None:
            writer.resent, writer.resent_life, writer.entry = sequence, life, entry
            _remember(self._named, name, writer)
            return None
        if known is not None:
            unchecked, earlier = writer.unchecked, writer
            writer = NamedWriter(sequence, sequence - 1, life=earlier.life + 1, earlier_highest=earlier.highest)
            writer.is_unordered, writer.born = earlier.is_unordered, Position.parse(entry)[0]
            writer.overlapping = min(1 + earlier.overlapping * _is_young(earlier, entry), MOST_OVERLAPPING)
        salt = self._salt(name, writer, sequence, entry)
        if sequence > writer.highest:
            missing = sequence - writer.highest - 1
            writer.began = writer.began if salt == writer.salt else entry
            writer.highest, writer.digest, writer.salt = sequence, digest, salt
        elif sequence < writer.lowest:
            missing, writer.lowest = writer.lowest - sequence - 1, sequence
        else:
            missing = -1 if writer.missing else 0
        writer.missing += missing
        writer.entry, writer.resent, writer.unchecked = entry, _NO_NUMBER, 0
        if len(writer.opening) < OPENING_BATCHES:
            writer.opening[sequence] = digest
        _remember(self._named, name, writer)
        self._keep_receipt(_key(name, writer.life, sequence), salt, digest)
        return Admitted(salt, missing, unchecked)

    def _digest_of(self, name: bytes, writer: NamedWriter, sequence: int) -> int | None:
        """Of the batch that had this number in the writer's current life, if that is remembered."""
        if (receipt := self._receipts.get(_key(name, writer.life, sequence))) is not None:
            return receipt & 0xFFFFFFFF
        return writer.digest if sequence == writer.highest else writer.opening.get(sequence)

    def _life_repeated(
        self, name: bytes, writer: NamedWriter, sequence: int, known: int | None, digest: int, size: int
    ) -> int | None:
        """The life that has sent this batch already, or None if it is new."""
        if known == digest:
            return writer.life
        if known == _ANY_DIGEST:  # its last batch under 0.1, unless the writer has been through its numbers again
            return None if _key(name, writer.life, sequence - 1) in self._receipts else writer.life
        replaying = writer.resent_life if sequence == writer.resent + 1 else None
        if known is None and replaying == writer.life and sequence < writer.highest and not writer.missing:
            writer.unchecked += 1  # it repeats its batches in order, and has reached those whose digests are gone
            return writer.life
        may_be_chance = known is None and size <= CHANCE_BYTES and _is_due(writer, sequence)
        for life in range(max(0, writer.life - EARLIER_LIVES), writer.life):
            if self._has_sent(name, life, sequence, digest) and (replaying == life or not may_be_chance):
                return life
        return None

    def _life_in_flight(self, name: bytes, writer: NamedWriter, sequence: int, digest: int) -> int | None:
        """The recent life that had this among its last batches.

        When the requests of a stopped run and of its successor arrive mixed, each clash of numbers begins another life.
        """
        is_opening = len(writer.opening) < OPENING_BATCHES  # it may have filled a gap in the life before
        for life in range(writer.life - writer.overlapping, writer.life):
            if self._has_sent(name, life, sequence, digest):
                later = sum(_key(name, life, sequence + step) in self._receipts for step in range(2 * MOST_IN_FLIGHT))
                if is_opening or later <= MOST_IN_FLIGHT:
                    return life
        return None

    def _has_sent(self, name: bytes, life: int, sequence: int, digest: int) -> bool:
        return self._receipts.get(_key(name, life, sequence), 0) & 0xFFFFFFFF == digest

    def _salt(self, name: bytes, writer: NamedWriter, sequence: int, entry: str) -> int:
        """A batch continues the traces of the number before it, if that has come."""
        if writer.entry and sequence == writer.highest + 1:
            return writer.salt
        if (receipt := self._receipts.get(_key(name, writer.life, sequence - 1))) is not None:
            return receipt >> 32
        ahead = self._ahead and self._ahead._named.get(name)
        if ahead and sequence > writer.highest and Position.parse(ahead.began) <= Position.parse(entry):
            return ahead.salt
        return lane_id(b"\xfe%b %b" % (entry.encode(), name))

    def _keep_receipt(self, key: int, salt: int, digest: int) -> None:
        self._receipts[key] = salt << 32 | digest
        self._receipts.move_to_end(key)
        self._unsaved_receipts += 1
        if len(self._receipts) > MOST_RECEIPTS:
            self._receipts.popitem(last=False)

    def count_since(self, position: Position) -> int:
        return len(_since(self._stamped, position)) + len(_since(self._named, position))

    def checkpoint(self, since: Position | None) -> bytes:
        """Everything; or, given the position of the checkpoint before, what has changed."""
        count = len(self._receipts) if since is None else self._unsaved_receipts
        newest = list(islice(reversed(self._receipts.items()), count))[::-1]
        receipts = np.array([(key, receipt >> 32, receipt & 0xFFFFFFFF) for key, receipt in newest], "<i8")
        self._unsaved_receipts, since = 0, since or Position()
        saved = {
            "stamped": [(name, *writer) for name, writer in _since(self._stamped, since)],
            "lives": [(name, *_fields(writer)) for name, writer in _since(self._named, since)],
            "receipts": base64.b64encode(receipts.tobytes()).decode(),
            "forgotten_through": self._forgotten_through,
        }
        return json.dumps(saved, separators=(",", ":")).encode()

    def restore(self, data: bytes) -> None:
        saved = json.loads(data)
        for name, *fields in saved["stamped"]:
            _remember(self._stamped, name.encode("latin-1"), StampedWriter(*fields))
        for name, *fields, opening in saved.get("lives", ()):
            _remember(self._named, name.encode("latin-1"), writer := NamedWriter(*fields))
            writer.opening = dict(opening)
        for receipt in np.frombuffer(base64.b64decode(saved.get("receipts", "")), "<i8").reshape(-1, 3).tolist():
            self._keep_receipt(*receipt)
        for text, sequence, run, entry in saved.get("named", ()):  # format 1
            name = text.encode("latin-1")
            _remember(self._named, name, writer := NamedWriter(0, sequence, entry, salt=salt_of(name, run)))
            self._receipts.pop(_key(name, 0, sequence - 1), None)
            self._keep_receipt(_key(name, 0, sequence), writer.salt, _ANY_DIGEST)
        self._forgotten_through = Position(*saved["forgotten_through"])
        self._unsaved_receipts = 0


def _is_young(writer: NamedWriter, entry: str) -> bool:
    return writer.born > 0 and Position.parse(entry)[0] - writer.born < 1000 * ACTIVE_SECONDS


def _is_due(writer: NamedWriter, sequence: int) -> bool:
    """Whether this life is due to send that number, and the life before can no longer have it in flight."""
    if writer.is_unordered:
        may_be_in_flight = abs(writer.earlier_highest - sequence) < MOST_IN_FLIGHT
    else:
        may_be_in_flight = sequence == writer.earlier_highest and len(writer.opening) < OPENING_BATCHES
    return writer.lowest < sequence <= writer.highest + 1 and not may_be_in_flight


@lru_cache(maxsize=4096)
def salt_of(name: bytes, run: int, stamped: bool = False) -> int:
    # Plain labels cannot start with a byte that is not UTF-8 by accident, so they never hash to a writer's salt.
    return lane_id(b"\xff%d %d %b" % (stamped, run, name))


def _key(name: bytes, life: int, sequence: int) -> int:
    return (salt_of(name, life) + sequence) % 2**63


def _fields(writer: NamedWriter) -> list[Any]:
    return [*(getattr(writer, name) for name in NamedWriter.__slots__[:-1]), list(writer.opening.items())]


def _remember(table: OrderedDict[bytes, Known], name: bytes, writer: Known) -> Known | None:
    """Returns the writer that had to make room, if any."""
    table[name] = writer
    table.move_to_end(name)
    return table.popitem(last=False)[1] if len(table) > MOST_WRITERS else None


def _since(table: OrderedDict[bytes, Known], position: Position) -> list[tuple[str, Known]]:
    heard = takewhile(lambda item: Position.parse(item[1].entry) > position, reversed(table.items()))
    return [(name.decode("latin-1"), writer) for name, writer in heard][::-1]
