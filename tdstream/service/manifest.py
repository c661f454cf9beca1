"""What a shard's checkpoint consists of: its place in the log, its counts, and the blobs of its models."""

from __future__ import annotations

import logging
import time
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tdstream.data.archive import unpack
from tdstream.errors import FormatError
from tdstream.store.checkpoints import Checkpoints, Commit
from tdstream.store.chunks import Blob
from tdstream.store.log import Entry, Position

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

log = logging.getLogger(__name__)

FORMAT = 1
RECENT = 20
MARKS = 64  # retention is exact to one part in this many
_LISTED_BYTES = 64  # about what naming one more blob adds to a manifest

Chain = list[Blob]  # a base, then its deltas in order
NewBlobs = list[tuple[Blob, bytes]]


class Mark(NamedTuple):
    """A position with the totals up to it."""

    position: Position = Position()
    size: int = 0
    rows: int = 0

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        return cls(Position(*fields[0]), *fields[1:])


@dataclass
class Ledger:
    """How far a shard has been read, and what happened on the way."""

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


def outgrown(chain: Chain) -> bool:
    """Whether to write a new base: the deltas, and listing them in every manifest, have cost as much as one."""
    return not chain or sum(blob.size for blob in chain[1:]) + _LISTED_BYTES * len(chain) ** 2 // 2 >= chain[0].size


def extended(chain: Chain, full: bool, data: bytes, new: NewBlobs) -> Chain:
    """The chain with `data` as its new base or next delta. The blob is added to `new`, to be written."""
    new.append((Blob.of(data), data))
    return [new[-1][0]] if full else [*chain, new[-1][0]]


@dataclass
class SavedModel:
    chain: Chain = field(default_factory=list)
    missed: int = 0  # rows that had left the log before the model was added
    skipped: int = 0
    skip_reason: str | None = None
    transitions: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    stopped: str | None = None


@dataclass
class Manifest:
    progress: Ledger = field(default_factory=Ledger)
    sequences: Chain = field(default_factory=list)
    models: dict[str, SavedModel] = field(default_factory=dict)  # by model id
    number: int = 0
    time: float = 0.0
    written_bytes: int = 0
    rate: float = 0.0
    writers: int = 0

    def blobs(self) -> list[Blob]:
        return [*self.sequences, *(blob for model in self.models.values() for blob in model.chain)]

    def commit(self, commit_id: str, previous: str, new: NewBlobs, learned_bytes: int) -> Commit:
        progress = self.progress
        where = (progress.position, progress.seen, progress.trimmed.position)
        return Commit(commit_id, previous, self.to_json(), new, self.blobs(), *where, learned_bytes)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @staticmethod
    def from_json(stored: dict[str, Any] | None) -> Manifest:
        if stored is None:
            return Manifest()
        fields = dict(stored)
        if (version := fields.pop("format")) > FORMAT:
            raise FormatError(f"the checkpoint has format {version}, from a later release; upgrade tdstream")
        saved = {key: SavedModel(**each | {"chain": _chain(each["chain"])}) for key, each in fields["models"].items()}
        fields.update(progress=Ledger.from_json(fields["progress"]), sequences=_chain(fields["sequences"]))
        fields.update(models=saved)
        return Manifest(**fields)


def latest_manifest(checkpoints: Checkpoints) -> Manifest:
    return Manifest.from_json(checkpoints.latest()[1])


def restore_model(model: Model, checkpoints: Checkpoints, blobs: Chain) -> None:
    for blob in blobs:
        model.restore(unpack(checkpoints.chunks.read(blob)))


def _chain(stored: list[list[Any]]) -> Chain:
    return [Blob(*blob) for blob in stored]
