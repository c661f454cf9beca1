"""The last batch number of each writer, which is what makes a resent batch count once.

The table is bounded, so it forgets the writers that have been silent longest. Our own writers stamp each batch with a
position that comes before every copy of it. A batch from an unknown writer is therefore surely new if its stamp is not
behind the last entry of any forgotten writer; otherwise it is refused rather than risk counting it twice. Writers
that name themselves have no stamp. They get a table of their own, which ours cannot crowd.
"""

import json
from collections import OrderedDict
from itertools import takewhile
from typing import NamedTuple

from tdstream.errors import InputError
from tdstream.store.log import Position

MOST_WRITERS = 10_000  # as many as a server takes connections by default
ACTIVE_SECONDS = 60


class LastBatch(NamedTuple):
    sequence: int
    run: int  # the number that began its unbroken run of batches; traces do not carry from one run to the next
    entry: bytes


class Admitted(NamedTuple):
    run: int
    missing: int


class Numbering:
    def __init__(self) -> None:
        self._stamped: OrderedDict[bytes, LastBatch] = OrderedDict()
        self._named: OrderedDict[bytes, LastBatch] = OrderedDict()
        self._forgotten_through = Position()

    def get(self, writer: bytes, stamped: bool) -> LastBatch | None:
        return (self._stamped if stamped else self._named).get(writer)

    def admit(self, writer: bytes, sequence: int, stamp: Position | None, entry: bytes) -> Admitted | None:
        """None for a batch whose number the writer has passed."""
        if known := self.get(writer, stamp is not None):
            if sequence <= known.sequence:
                return None
            missing = sequence - known.sequence - 1
        elif stamp is not None and stamp < self._forgotten_through:
            raise InputError("it was delayed until its writer may have been forgotten, so it could be a resend")
        else:
            never_seen = stamp is not None and self._forgotten_through == Position()
            missing = max(0, sequence - 1) if never_seen else 0
        run = known.run if known and not missing else sequence
        self._remember(self._named if stamp is None else self._stamped, writer, LastBatch(sequence, run, entry))
        return Admitted(run, missing)

    def _remember(self, table: OrderedDict[bytes, LastBatch], name: bytes, writer: LastBatch) -> None:
        table[name] = writer
        table.move_to_end(name)
        if len(table) > MOST_WRITERS:
            _, forgotten = table.popitem(last=False)
            if table is self._stamped:
                self._forgotten_through = max(self._forgotten_through, Position.parse(forgotten.entry))

    def count_since(self, position: Position) -> int:
        return sum(len(_since(table, position)) for table in (self._stamped, self._named))

    def checkpoint(self, since: Position) -> bytes:
        """The writers heard from after `since`."""
        stamped, named = (
            [(name.decode("latin-1"), sequence, run, entry.decode()) for name, (sequence, run, entry) in writers]
            for writers in (_since(self._stamped, since), _since(self._named, since))
        )
        saved = {"stamped": stamped, "named": named, "forgotten_through": self._forgotten_through}
        return json.dumps(saved, separators=(",", ":")).encode()

    def restore(self, data: bytes) -> None:
        saved = json.loads(data)
        for table, writers in ((self._stamped, saved["stamped"]), (self._named, saved["named"])):
            for name, sequence, run, entry in writers:
                self._remember(table, name.encode("latin-1"), LastBatch(sequence, run, entry.encode()))
        self._forgotten_through = Position(*saved["forgotten_through"])


def _since(table: OrderedDict[bytes, LastBatch], position: Position) -> list[tuple[bytes, LastBatch]]:
    return list(takewhile(lambda item: Position.parse(item[1].entry) > position, reversed(table.items())))[::-1]
