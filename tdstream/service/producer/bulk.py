"""Bulk loads, whose rows the server counts as it adds them."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import ConflictError, InputError, ServiceError
from tdstream.service.entries import wire
from tdstream.service.plan import Plan
from tdstream.service.producer.delivery import gate_for, within
from tdstream.store.pushes import Pushes


class Pushed(NamedTuple):
    sent: int
    skipped: int  # rows that an earlier push with the same key had sent


def push(plan: Plan, key: str, batches: Iterable[Transitions], timeout: float) -> Pushed:
    """The server counts the load's rows as it adds them, so no learner has to remember this writer."""
    load = "push-" + hashlib.blake2b(key.encode(errors="backslashreplace"), digest_size=16).hexdigest()
    gate = gate_for(plan, load.encode())
    pushes = Pushes(gate.log.shard)
    done, sent, total = pushes.rows(load), 0, 0
    for first, batch in _checked(plan.spec.schema, batches):
        total = first + len(batch)
        while done < total:
            if done < first:
                raise ServiceError("the server lost rows that it had acknowledged; run the same push again")
            frame = next(wire.frames(batch[done - first :]))
            fields, end = {b"writer": load.encode(), b"batch": frame.data}, done + frame.rows
            within(timeout, partial(gate.admit, len(frame.data)))
            done = within(timeout, partial(pushes.add, load, done, end, fields))
            sent += frame.rows if done == end else 0
    return Pushed(sent, total - sent)


def claim_file(plan: Plan, path: Path) -> None:
    pushes, digest, size = Pushes(plan.shards[0]), hashlib.sha256(), path.stat().st_size
    earlier = pushes.files()
    with path.open("rb") as file:
        for end in sorted({size, *(length for length in earlier.values() if length < size)}):
            while block := file.read(min(end - file.tell(), 2**20)):
                digest.update(block)
            if end < size and digest.hexdigest()[:32] in earlier:
                raise ConflictError(
                    f"the first {end:,} bytes of {path.name} were pushed to {plan.record.name} before, and would "
                    "count twice; put the rows that are new in a file of their own, and push that"
                )
    pushes.note_file(digest.hexdigest()[:32], size)


def _checked(schema: Schema, batches: Iterable[Transitions]) -> Iterator[tuple[int, Transitions]]:
    first = 0
    for batch in batches:
        try:
            checked = schema.check(batch)
        except InputError as error:
            raise error.at_row(None if error.row is None else first + error.row) from None
        yield first, checked
        first += len(checked)
