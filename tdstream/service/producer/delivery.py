"""Adding numbered batches to a log, in a way that is safe to repeat."""

import os
import socket
import sys
import zlib
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real

from tdstream.data.transitions import Transitions
from tdstream.errors import ConflictError, DeadlineError, InputError, UnavailableError
from tdstream.service.entries import wire
from tdstream.service.entries.decoder import LARGEST_SEQUENCE, LONGEST_WRITER_NAME
from tdstream.service.entries.numbering import used_number
from tdstream.service.plan import Plan
from tdstream.service.producer.inheritance import used_numbers
from tdstream.service.retry import Result, after, patiently
from tdstream.store.log import Fields, Log, Position
from tdstream.store.receipts import Receipts
from tdstream.store.server import random_id
from tdstream.store.shard import Shard

CREDIT_SECONDS = 1.0


class BacklogError(UnavailableError):
    """The learner is too far behind."""


class Gate:
    """Holds a producer back while the backlog is over its cap. It reserves room ahead, to spare most round trips."""

    def __init__(self, shard: Shard, cap: int) -> None:
        self.log = Log(shard)
        self.newest = Position()  # no entry that is added from now on can come before this
        self._cap = cap
        self._credit = self._spent = 0
        self._expired = after(0)

    def admit(self, size: int, past_cap: bool = False) -> None:
        if size > self._credit or self._expired():
            ahead = min(2 * self._spent, self._cap // 32)
            wanted = max(0, size + ahead - self._credit)
            if (newest := self.log.reserve(wanted, sys.maxsize if past_cap else self._cap)) is None:
                name = self.log.shard.stream
                raise BacklogError(f"the backlog of {name} is full; start a learner (`tdstream learn {name}`)")
            self.newest, self._expired = newest, after(CREDIT_SECONDS)
            self._credit, self._spent = self._credit + wanted, 0
        self._credit -= size
        self._spent += size

    def add(self, fields: Fields, confirm: bool) -> None:
        """A plain XADD is quick, but cannot check that the log is still this stream's and not a namesake's.

        So the entry carries the stream's id, which the learner checks. To `confirm` is to look afterwards, which
        vouches for the earlier entries too.
        """
        shard = self.log.shard
        while (added := self.log.add({b"stream": shard.stream_id.encode(), **fields})) is None:
            self.log.look()  # raises if the stream was deleted; makes the log again if only that was
        if confirm:
            shard.check_exists()
        self.newest = added


class Delivery:
    """One writer's numbered batches."""

    def __init__(self, gate: Gate, name: str | None = None) -> None:
        self._gate = gate
        self._name = checked_name(f"{socket.gethostname():.64}:{os.getpid()}" if name is None else name)
        self._writer = random_id().encode()
        self._sequence = 1
        self._stamp: bytes | None = None

    def attempt(self, payload: bytes, confirm: bool = True, past_cap: bool = False) -> None:
        """After a failure, the next call must bring the same payload."""
        if self._stamp is None:
            self._gate.admit(len(payload), past_cap)
            self._stamp = str(self._gate.newest).encode()
        numbering = {b"writer": self._writer, b"sequence": b"%d" % self._sequence, b"after": self._stamp}
        self._gate.add(numbering | {b"name": self._name, b"batch": payload}, confirm)
        self._sequence += 1
        self._stamp = None


def checked_name(name: str) -> bytes:
    if not isinstance(name, str) or not 0 < len(text := name.encode(errors="backslashreplace")) <= LONGEST_WRITER_NAME:
        raise InputError(f"a writer's name has 1 to {LONGEST_WRITER_NAME} bytes of text, got {name!r:.60}")
    return text


def send(plan: Plan, batch: Transitions, writer: str, sequence: int, timeout: float) -> bool:
    name = checked_name(writer)
    is_whole = isinstance(sequence, Integral) or (isinstance(sequence, Real) and float(sequence).is_integer())
    if not is_whole or not 0 <= (sequence := int(sequence)) <= LARGEST_SEQUENCE:
        raise InputError(f"a sequence number is a whole number between 0 and {LARGEST_SEQUENCE}, got {sequence!r:.60}")
    schema = plan.spec.schema
    batch = schema.check(batch)
    payload = b"".join(frame.data for frame in wire.frames(batch, schema.named))
    if not 0 < len(payload) <= wire.MOST_ENTRY_BYTES:
        raise InputError(f"a numbered batch holds from one row to {wire.MOST_ENTRY_BYTES >> 20} MB of rows")
    gate = gate_for(plan, name)
    receipts, digest = Receipts(gate.log.shard), wire.digest(payload)
    try:
        plan.within_bounds(batch)
    except InputError:
        if within(timeout, partial(receipts.has, name, sequence, digest)):  # it came before the bounds changed
            return False
        raise
    within(timeout, partial(gate.admit, len(payload)))
    fields = {b"writer": name, b"sequence": b"%d" % sequence, b"batch": payload}
    add = partial(receipts.add, fields, digest, random_id())
    while (verdict := within(timeout, add)) == "unprepared":
        within(timeout, lambda: receipts.prepare(used_numbers(gate.log.shard)))
    if verdict == "refused":
        raise ConflictError(
            f"nothing was added: {used_number(name, sequence)}. Any batch of this run that was taken for a resend was"
            " not added either"
        )
    return verdict == "new"


def gate_for(plan: Plan, writer: bytes) -> Gate:
    return Gate(plan.shards[zlib.crc32(writer) % len(plan.shards)], plan.backlog_bytes)


def within(timeout: float, attempt: Callable[[], Result]) -> Result:
    try:
        return patiently(attempt, after(timeout))
    except UnavailableError as error:
        raise DeadlineError(f"gave up after {timeout:g} s, and it is safe to try again: {error}") from error
