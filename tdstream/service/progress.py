"""How far a shard has been learned, and what happened on the way. It is saved with every checkpoint."""

import logging
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from tdstream.store.log import Entry, Position

log = logging.getLogger(__name__)

RECENT = 20
MARKS = 64  # retention is exact to one part in this many


class Mark(NamedTuple):
    """A position with the totals up to it."""

    position: Position = Position()
    size: int = 0
    rows: int = 0

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        return cls(Position(*fields[0]), *fields[1:])


@dataclass
class Progress:
    reached: Mark = field(default_factory=Mark)
    trimmed: Mark = field(default_factory=Mark)  # the log is kept after this
    marks: list[Mark] = field(default_factory=list)  # where it can be trimmed later
    seen: int = 0  # entries read or known to be lost
    duplicates: int = 0
    lost_entries: int = 0
    missing_batches: int = 0
    rollbacks: int = 0
    set_aside: int = 0
    recent_losses: list[dict[str, Any]] = field(default_factory=list)
    recent_set_aside: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        ends: dict[str, Any] = {name: Mark.from_json(fields[name]) for name in ("reached", "trimmed")}
        return replace(cls(**fields | ends), marks=[Mark.from_json(mark) for mark in fields["marks"]])

    @property
    def position(self) -> Position:
        return self.reached.position

    def advance(self, position: Position, size: int, rows: int, retain_bytes: int) -> None:
        """Moves on, and lets go of what the newest `retain_bytes` no longer include."""
        self.reached = Mark(position, self.reached.size + size, self.reached.rows + rows)
        if self.reached.size - (self.marks[-1] if self.marks else self.trimmed).size >= retain_bytes // MARKS:
            self.marks.append(self.reached)
        while self.marks and self.reached.size - self.marks[0].size >= retain_bytes:
            self.trimmed = self.marks.pop(0)

    def note_trimmed(self, entries: int) -> None:
        self.seen += entries
        self.lost_entries += entries
        self._note_loss("trimmed", entries, f"{entries:,} entries were removed from the log before they were learned")

    def note_gap(self, writer: bytes, batches: int) -> None:
        self.missing_batches += batches
        self._note_loss("gap", batches, f"{batches:,} batches of writer {_printable(writer)} never arrived")

    def note_rollback(self, entries: int) -> None:
        self.rollbacks += 1
        self._note_loss(
            "rollback", entries, f"the server lost acknowledged writes, {entries:,} or more of them entries"
        )

    def note_set_aside(self, entry: Entry, reason: str) -> None:
        self.set_aside += 1
        at, words = entry
        excerpt = " ".join(map(_printable, words[:24]))
        note = {"entry": at.decode(), "time": time.time(), "reason": reason[:300], "excerpt": excerpt[:300]}
        self.recent_set_aside = [*self.recent_set_aside, note][-RECENT:]

    def _note_loss(self, kind: str, count: int, detail: str) -> None:
        note = {"time": time.time(), "kind": kind, "count": count, "detail": detail}
        self.recent_losses = [*self.recent_losses, note][-RECENT:]

    def log_news(self, stream: str, since: float) -> None:
        """One line a kind and checkpoint, so that a broken producer cannot flood the log."""
        if self.recent_losses and self.recent_losses[-1]["time"] > since:
            log.warning("%s: %s", stream, self.recent_losses[-1]["detail"])
        if self.recent_set_aside and (latest := self.recent_set_aside[-1])["time"] > since:
            log.warning(
                "%s: set aside entry %s (%d so far): %s", stream, latest["entry"], self.set_aside, latest["reason"]
            )


def _printable(text: bytes) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text[:64].decode(errors="replace"))
