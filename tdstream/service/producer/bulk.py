"""Bulk loads. The server tallies a load's rows as it adds them, so no learner has to remember this writer."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from tdstream.data.digests import added, row_digests
from tdstream.data.transitions import Transitions
from tdstream.errors import ConflictError, InputError, ServiceError
from tdstream.service.entries import wire
from tdstream.service.entries.decoder import LONGEST_WRITER_NAME
from tdstream.service.plan import Plan
from tdstream.service.producer.delivery import checked_name, gate_for, within
from tdstream.store.log import Log, Position, fields_of
from tdstream.store.pushes import FILE, LOAD, NOTE, REVISION, LoadTally, Pushes


class Pushed(NamedTuple):
    sent: int
    skipped: int  # rows that an earlier push with the same key had sent


def push(
    plan: Plan, key: str, batches: Iterable[Transitions], timeout: float, name: str | None, is_vouched: bool = False
) -> Pushed:
    """Passes over the rows that the key has sent, checks that they are the same ones, and sends the rest.

    Format 1 kept no checksum, so its rows are checked against the log, unless the load `is_vouched` for.
    """
    load, schema = _load_name(key), plan.spec.schema
    gate = gate_for(plan, load.encode())
    shown = checked_name(name) if name is not None else key.encode(errors="backslashreplace")[:LONGEST_WRITER_NAME]
    pushes = Pushes(gate.log.shard)
    stored = within(timeout, partial(pushes.tally, load))
    rows = checksum = sent = 0  # of those given so far
    for given in batches:
        batch = _checked(plan, given, rows, stored.rows)
        digests, first = row_digests(batch, schema.named.label_places if schema.named else ()), rows
        while (start := rows - first) < len(batch):
            if rows == stored.rows:
                frame = next(wire.frames(batch[start:], schema.named))
                checksum_after = added(checksum, digests[start : start + frame.rows])
                wanted = stored._replace(rows=rows + frame.rows, checksum=checksum_after)
                within(timeout, partial(gate.admit, len(frame.data)))
                fields = {b"writer": load.encode(), b"name": shown, b"batch": frame.data}
                stored, is_ours = _once(timeout, partial(pushes.add, load, stored, wanted, fields))
                sent += frame.rows * (is_ours and stored == wanted)
            if stored.rows < rows:
                raise ServiceError("the server lost rows that it had acknowledged; run the same push again")
            known = digests[start : stored.rows - first]
            rows, checksum = rows + len(known), added(checksum, known)
            must_match = rows == stored.rows and not (is_vouched and stored.checksum is None)
            if must_match and checksum != within(timeout, partial(_checksum, plan, gate.log, key, stored)):
                raise _reused(key, f"its first {rows:,} rows were other ones")
    if 0 < rows < stored.rows:
        raise _reused(key, f"it has sent {stored.rows:,} rows, and these are only {rows:,}")
    return Pushed(sent, rows - sent)


def _once(timeout: float, add: Callable[[], tuple[LoadTally, bool]]) -> tuple[LoadTally, bool]:
    """An entry that is there already is another push's, unless a reply to this one was lost."""
    attempts = count()
    failures, (tally, is_added) = within(timeout, lambda: (next(attempts), add()))
    return tally, is_added or failures > 0


def _checksum(plan: Plan, log: Log, key: str, stored: LoadTally) -> int:
    if stored.checksum is not None:
        return stored.checksum
    load, rows, checksum = _load_name(key).encode(), 0, 0
    for page in log.pages(Position(), log.look().newest):
        entries = (fields_of(words) for _, words in page)
        for fields in (each for each in entries if each.get(b"writer") == load and b"batch" in each):
            for batch in wire.decode(fields[b"batch"]):
                rows, checksum = rows + len(batch), added(checksum, row_digests(plan.spec.schema.check(batch)))
    if rows != stored.rows:
        raise ConflictError(
            f"nothing was sent: release 0.1 sent {stored.rows:,} rows under the key {key!r:.60}, and they have left "
            f"the log, so these cannot be compared with them. If this is that load, push any rows after its first "
            f"{stored.rows:,} under a new key. If it is another, push all of it under a new key"
        )
    return checksum


def _reused(key: str, how: str) -> ConflictError:
    return ConflictError(f"the key {key!r:.60} was used for another load: {how}. Give new rows a key of their own")


def _load_name(key: str) -> str:
    return LOAD + hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=16).hexdigest()


def _checked(plan: Plan, batch: Transitions, first: int, sent: int) -> Transitions:
    """`first` is its place in the load. The rows that were `sent` are not held to bounds that have changed since."""
    try:
        batch = plan.spec.schema.check(batch)
        known = max(0, sent - first)
        first += known
        if known < len(batch):
            plan.within_bounds(batch[known:] if known else batch)
    except InputError as error:
        raise error.at_row(None if error.row is None else first + error.row) from None
    return batch


class PushLedger:
    """What a stream remembers of its bulk loads, as of one look.

    `notes` are by the load's key. `files` has the size of each file that format 1 pushed, by its digest.
    """

    def __init__(self, plan: Plan, timeout: float) -> None:
        self._plan, self._first, self._timeout = plan, Pushes(plan.shards[0]), timeout
        shards = [within(timeout, Pushes(shard).fields) for shard in plan.shards]
        self.revision = int(shards[0][REVISION])
        self.notes = {key: text.decode() for key, text in _under(NOTE, shards[0])}
        self.files = {digest: int(size) for digest, size in _under(FILE, shards[0])}
        self._tallies = {LOAD + name: LoadTally.parse(text) for fields in shards for name, text in _under(LOAD, fields)}

    def tally(self, key: str) -> LoadTally:
        return self._tallies.get(_load_name(key), LoadTally())

    def push(self, key: str, batches: Iterable[Transitions], name: str | None = None) -> Pushed:
        """For a caller that knows, by a note or by the key itself, that the batches start with the key's rows."""
        return push(self._plan, key, batches, self._timeout, name, is_vouched=True)

    def unnoted_loads(self) -> set[int]:
        """The lengths of the loads that format 1 began, and that no note describes."""
        noted = set(map(_load_name, self.notes))
        return {tally.rows for name, tally in self._tallies.items() if tally.from_format_1 and name not in noted}

    def note(self, key: str, text: str, dropped: Iterable[str]) -> bool:
        """False if someone else has stored a note since the look."""
        stored = within(self._timeout, partial(self._first.note, self.revision, key, text, list(dropped)))
        self.revision += stored
        return stored


def _under(prefix: str, fields: dict[str, bytes]) -> Iterator[tuple[str, bytes]]:
    return ((name.removeprefix(prefix), value) for name, value in fields.items() if name.startswith(prefix))
