"""What a shard remembers of its writers' numbers, which is what makes a resent batch count once.

There are two kinds of writer, each with a bounded table that forgets those who have been silent longest.

Our own writers send in order, and stamp each batch with a position that comes before every copy of it. A batch from an
unknown one is surely new if its stamp is not behind the last entry of any forgotten writer. Otherwise it is refused.

For writers that name themselves, each number is learned once, in whatever order the numbers come. A used number with
the same rows is a resend. With any other rows it shows that two runs share the name, so it is refused, and from then on
so is any repeat of the numbers used so far, which could be either run's. Rows are compared by the digest in a receipt;
a number whose receipt has been forgotten stays used, also once its name has left the table.
"""

import base64
import json
from collections import OrderedDict
from dataclasses import astuple, dataclass
from functools import lru_cache
from itertools import islice, takewhile
from string import digits
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tdstream.data.transitions import lane_id
from tdstream.errors import InputError
from tdstream.store import receipts
from tdstream.store.log import Position

ACTIVE_SECONDS = 60

_ANY_DIGEST = 0  # format 1 kept no digests


class Admitted(NamedTuple):
    salt: int  # added to the batch's lanes; traces carry from one batch to another only if their salts are equal
    missing: int = 0  # the numbers that it skipped, or -1 if it filled a gap


class StampedWriter(NamedTuple):
    sequence: int
    run: int  # the number that began its unbroken run of batches
    entry: str


@dataclass(slots=True)
class NamedWriter:
    lowest: int
    highest: int
    entry: str = ""  # its latest
    salt: int = 0  # of `highest`
    began: str = "0-0"  # the entry that first had that salt
    forgotten: int = -1  # the highest number whose receipt is gone
    contested: int = -1  # `highest` when a batch was last refused


Known = TypeVar("Known", StampedWriter, NamedWriter)


class RetiredNames:
    """The highest forgotten number of each name that has left the table.

    There may be a million, so they are packed into buckets of text, by the first digits of their digests. A record is a
    space, the rest of the digest and the number. A full bucket loses its start.
    """

    def __init__(self) -> None:
        self._buckets: dict[str, str] = {}
        self._unsaved: dict[str, int] = {}

    def forgotten(self, name: bytes) -> int:
        return self._find(receipts.hashed(name)) if self._buckets else -1

    def retire(self, name: bytes, number: int) -> None:
        if number > self._find(digest := receipts.hashed(name)):
            self._put(digest, number)
            self._unsaved[digest] = number

    def _find(self, digest: str) -> int:
        bucket, key = _place(digest)
        return int(self._buckets.get(bucket, "").partition(key)[2].partition(" ")[0] or -1)

    def _put(self, digest: str, number: int) -> None:
        bucket, key = _place(digest)
        before, _, after = self._buckets.get(bucket, "").partition(key)
        self._buckets[bucket] = f"{before}{after.lstrip(digits)}{key}{number}"[-receipts.BUCKET_SIZE :]

    def checkpoint(self, full: bool) -> dict[str, Any]:
        unsaved, self._unsaved = self._unsaved, {}
        return {"buckets": self._buckets} if full else {"retired": unsaved}

    def restore(self, saved: dict[str, Any]) -> None:
        self._buckets |= saved.get("buckets", {})
        for digest, number in saved.get("retired", {}).items():
            self._put(digest, max(number, self._find(digest)))
        self._unsaved = {}


def _place(digest: str) -> tuple[str, str]:
    return digest[: receipts.BUCKET_DIGITS], f" {digest[receipts.BUCKET_DIGITS :]}"


class Numbering:
    """A reader that is behind the learner passes the learner's table as `ahead`, so that their traces can join."""

    def __init__(self, ahead: "Numbering | None" = None) -> None:
        self._ahead = ahead
        self._stamped: OrderedDict[bytes, StampedWriter] = OrderedDict()
        self._named: OrderedDict[bytes, NamedWriter] = OrderedDict()
        self._receipts: OrderedDict[tuple[bytes, int], int] = OrderedDict()  # salt << 32 | digest, by name and number
        self._retired = RetiredNames()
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
            self._forgotten_through = max(self._forgotten_through, Position.parse(forgotten[1].entry))
        return Admitted(salt_of(name, run, stamped=True), missing)

    def admit_named(
        self, name: bytes, sequence: int, digest: int, entry: str, is_plain: bool = False
    ) -> Admitted | None:
        """None for a resend. The lowest bit of a stored digest says whether it is of a plain entry."""
        receipt = self._receipts.get((name, sequence))
        if receipt is not None and receipt & 1 and not is_plain:
            # The server cannot see plain entries' numbers, so it has told the sender that this batch is new.
            return self.admit_named(b"\xfd" + name, sequence, digest, entry)
        digest = (digest << 1 | is_plain) & 0xFFFFFFFF or 2
        if not (writer := self._named.get(name)):
            writer = NamedWriter(sequence, sequence - (receipt is None), forgotten=self._retired.forgotten(name))
            if receipt is None and sequence <= writer.forgotten:  # to go on from this number would show a false gap
                raise InputError(used_number(name, sequence))
        salt, writer.entry = self._salt(name, writer, sequence, entry), entry
        self._remember_named(name, writer)
        if receipt is not None and receipt & 0xFFFFFFFF in (digest, _ANY_DIGEST) and sequence > writer.contested:
            return None
        if receipt is not None or sequence <= writer.forgotten:
            writer.contested = writer.highest
            raise InputError(used_number(name, sequence))
        if sequence > writer.highest:
            missing = sequence - writer.highest - 1
            writer.began = writer.began if salt == writer.salt else entry
            writer.highest, writer.salt = sequence, salt
        elif sequence < writer.lowest:
            missing, writer.lowest = writer.lowest - sequence - 1, sequence
        else:
            missing = -1
        self._keep_receipt(name, sequence, salt, digest)
        return Admitted(salt, missing)

    def _remember_named(self, name: bytes, writer: NamedWriter) -> None:
        if oldest := _remember(self._named, name, writer):
            self._retired.retire(oldest[0], oldest[1].forgotten)

    def _salt(self, name: bytes, writer: NamedWriter, sequence: int, entry: str) -> int:
        """A batch continues the traces of the number before it, if that has come."""
        if writer.salt and sequence == writer.highest + 1:
            return writer.salt
        if (receipt := self._receipts.get((name, sequence - 1))) is not None:
            return receipt >> 32
        ahead = self._ahead and self._ahead._named.get(name)
        if ahead and sequence > writer.highest and Position.parse(ahead.began) <= Position.parse(entry):
            return ahead.salt
        return lane_id(b"\xfe%b %b" % (entry.encode(), name))

    def _keep_receipt(self, name: bytes, sequence: int, salt: int, digest: int) -> None:
        self._receipts[name, sequence] = salt << 32 | digest
        self._unsaved_receipts += 1
        if len(self._receipts) > receipts.MOST_RECEIPTS:
            (name, sequence), _ = self._receipts.popitem(last=False)
            if writer := self._named.get(name):
                writer.forgotten = max(writer.forgotten, sequence)
            else:
                self._retired.retire(name, sequence)

    def highest_sent(self) -> dict[bytes, int]:
        """Each named writer's highest number, unless that came in a plain entry."""
        highest = ((name, writer.highest) for name, writer in self._named.items())
        return dict(each for each in highest if not self._receipts.get(each, 0) & 1)

    def count_since(self, position: Position) -> int:
        return len(_since(self._stamped, position)) + len(_since(self._named, position))

    def checkpoint(self, since: Position | None) -> bytes:
        """Everything; or, given the position of the checkpoint before, what has changed."""
        count = len(self._receipts) if since is None else self._unsaved_receipts
        newest = list(islice(reversed(self._receipts.items()), count))[::-1]
        names: dict[bytes, int] = {}
        rows = [(names.setdefault(name, len(names)), number, *divmod(kept, 2**32)) for (name, number), kept in newest]
        retired = self._retired.checkpoint(full=since is None)
        self._unsaved_receipts, since = 0, since or Position()
        saved = {
            "stamped": [(name, *writer) for name, writer in _since(self._stamped, since)],
            "numbered": [(name, *astuple(writer)) for name, writer in _since(self._named, since)],
            "names": [name.decode("latin-1") for name in names],
            "receipts": base64.b64encode(np.array(rows, "<i8").tobytes()).decode(),
            "forgotten_through": self._forgotten_through,
        }
        return json.dumps(saved | retired, separators=(",", ":")).encode()

    def restore(self, data: bytes) -> None:
        saved = json.loads(data)
        for name, *fields in saved["stamped"]:
            _remember(self._stamped, name.encode("latin-1"), StampedWriter(*fields))
        for name, *fields in saved.get("numbered", ()):
            self._remember_named(name.encode("latin-1"), NamedWriter(*fields))
        names = [name.encode("latin-1") for name in saved.get("names", ())]
        rows = np.frombuffer(base64.b64decode(saved.get("receipts", "")), "<i8").reshape(-1, 4)
        for whose, *receipt in rows.tolist():
            self._keep_receipt(names[whose], *receipt)
        for text, sequence, run, entry in saved.get("named", ()):  # format 1
            name = text.encode("latin-1")
            if earlier := self._named.get(name):
                self._receipts.pop((name, earlier.highest), None)
            writer = NamedWriter(0, sequence, entry, salt_of(name, run), forgotten=sequence)
            self._remember_named(name, writer)
            self._keep_receipt(name, sequence, writer.salt, _ANY_DIGEST)
        self._retired.restore(saved)
        self._forgotten_through = Position(*saved["forgotten_through"])
        self._unsaved_receipts = 0


def used_number(name: bytes, sequence: int) -> str:
    return (
        f"writer {name.decode(errors='replace')!r:.60} has used number {sequence} before, and this is not known to be a"
        " resend. If it is one, its rows have been counted. Give each run of a producer a new name"
    )


@lru_cache(maxsize=4096)
def salt_of(name: bytes, run: int, stamped: bool = False) -> int:
    # Plain labels cannot start with a byte that is not UTF-8 by accident, so they never hash to a writer's salt.
    return lane_id(b"\xff%d %d %b" % (stamped, run, name))


def _remember(table: OrderedDict[bytes, Known], name: bytes, writer: Known) -> tuple[bytes, Known] | None:
    """Returns the writer that had to make room, if any."""
    table[name] = writer
    table.move_to_end(name)
    return table.popitem(last=False) if len(table) > receipts.MOST_WRITERS else None


def _since(table: OrderedDict[bytes, Known], position: Position) -> list[tuple[str, Known]]:
    heard = takewhile(lambda item: Position.parse(item[1].entry) > position, reversed(table.items()))
    return [(name.decode("latin-1"), writer) for name, writer in heard][::-1]
