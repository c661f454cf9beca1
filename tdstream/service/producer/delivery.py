"""The three ways a batch enters a log, each safe to repeat: a writer's own numbers, a caller's, and a bulk load."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import ConflictError, DeadlineError, InputError, ServiceError, UnavailableError
from tdstream.service.entries import wire
from tdstream.service.entries.decoder import LARGEST_SEQUENCE, LONGEST_WRITER_NAME
from tdstream.service.plan import Plan
from tdstream.service.retry import Result, after, patiently
from tdstream.store.log import Fields, Log, Position
from tdstream.store.server import random_id
from tdstream.store.shard import Shard

CREDIT_SECONDS = 1.0


class BacklogError(UnavailableError):
    """The learner is too far behind."""


class Pushed(NamedTuple):
    sent: int
    skipped: int  # rows that an earlier push with the same key had sent


class Gate:
    """Holds a producer back while the backlog is over its cap. It reserves room ahead, to spare most round trips."""

    def __init__(self, shard: Shard, cap: int) -> None:
        self.log = Log(shard)
        self.newest = Position()  # no entry that is added from now on can come before this
        self._cap = cap
        self._credit = self._spent = 0
        self._expired = after(0)

    def admit(self, size: int) -> None:
        if size > self._credit or self._expired():
            ahead = min(2 * self._spent, self._cap // 32)
            wanted = max(0, size + ahead - self._credit)
            if (newest := self.log.reserve(wanted, self._cap)) is None:
                name = self.log.shard.stream
                raise BacklogError(f"the backlog of {name} is full; start a learner (`tdstream learn {name}`)")
            self.newest, self._expired = newest, after(CREDIT_SECONDS)
            self._credit, self._spent = self._credit + wanted, 0
        self._credit -= size
        self._spent += size

    def add(self, fields: Fields) -> None:
        while (added := self.log.add(fields)) is None:
            self.log.look()  # raises if the stream was deleted; makes the log again if only that was
        self.newest = added


class Delivery:
    """One writer's numbered batches."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._writer = random_id().encode()
        self._sequence = 1
        self._stamp: bytes | None = None

    def attempt(self, payload: bytes) -> None:
        """After a failure, the next call must bring the same payload."""
        if self._stamp is None:
            self._gate.admit(len(payload))
            self._stamp = str(self._gate.newest).encode()
        numbering = {b"writer": self._writer, b"sequence": b"%d" % self._sequence, b"after": self._stamp}
        self._gate.add(numbering | {b"batch": payload})
        self._sequence += 1
        self._stamp = None


def send(plan: Plan, batch: Transitions, writer: str, sequence: int, timeout: float) -> None:
    name = writer.encode(errors="backslashreplace")
    if not 0 < len(name) <= LONGEST_WRITER_NAME:
        raise InputError(f"a writer's name has 1 to {LONGEST_WRITER_NAME} bytes")
    if not 0 <= sequence <= LARGEST_SEQUENCE:
        raise InputError(f"a sequence number lies between 0 and {LARGEST_SEQUENCE}")
    payload = b"".join(frame.data for frame in wire.frames(plan.spec.schema.check(batch)))
    if not 0 < len(payload) <= wire.MOST_ENTRY_BYTES:
        raise InputError(f"a numbered batch holds from one row to {wire.MOST_ENTRY_BYTES >> 20} MB of rows")
    gate = _gate_for(plan, name)
    _within(timeout, partial(gate.admit, len(payload)))
    _within(timeout, partial(gate.add, {b"writer": name, b"sequence": b"%d" % sequence, b"batch": payload}))


def push(plan: Plan, key: str, batches: Iterable[Transitions], timeout: float) -> Pushed:
    """The server counts the load's rows as it adds them, so no learner has to remember this writer."""
    load = "push-" + hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=16).hexdigest()
    gate = _gate_for(plan, load.encode())
    done, sent, total = gate.log.pushed(load), 0, 0
    for first, batch in _checked(plan.spec.schema, batches):
        total = first + len(batch)
        while done < total:
            if done < first:
                raise ServiceError("the server lost rows that it had acknowledged; run the same push again")
            frame = next(wire.frames(batch[done - first :]))
            fields, end = {b"writer": load.encode(), b"batch": frame.data}, done + frame.rows
            _within(timeout, partial(gate.admit, len(frame.data)))
            done = _within(timeout, partial(gate.log.push, load, done, end, fields))
            sent += frame.rows if done == end else 0
    return Pushed(sent, total - sent)


def claim_file(plan: Plan, path: Path) -> None:
    log, digest, size = Log(plan.shards[0]), hashlib.sha256(), path.stat().st_size
    earlier = log.pushed_files()
    with path.open("rb") as file:
        for end in sorted({size, *(length for length in earlier.values() if length < size)}):
            while block := file.read(min(end - file.tell(), 2**20)):
                digest.update(block)
            if end < size and digest.hexdigest()[:32] in earlier:
                raise ConflictError(
                    f"the first {end:,} bytes of {path.name} were pushed to {plan.record.name} before, and would "
                    "count twice; put the rows that are new in a file of their own, and push that"
                )
    log.note_pushed_file(digest.hexdigest()[:32], size)


def _checked(schema: Schema, batches: Iterable[Transitions]) -> Iterator[tuple[int, Transitions]]:
    first = 0
    for batch in batches:
        try:
            checked = schema.check(batch)
        except InputError as error:
            raise error.at_row(None if error.row is None else first + error.row) from None
        yield first, checked
        first += len(checked)


def _gate_for(plan: Plan, writer: bytes) -> Gate:
    return Gate(plan.shards[zlib.crc32(writer) % len(plan.shards)], plan.backlog_bytes)


def _within(timeout: float, attempt: Callable[[], Result]) -> Result:
    try:
        return patiently(attempt, after(timeout))
    except UnavailableError as error:
        raise DeadlineError(f"gave up after {timeout:g} s, and it is safe to try again: {error}") from error
