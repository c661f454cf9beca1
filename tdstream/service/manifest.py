"""What a shard's checkpoint consists of: its place in the log, its counts, and the blobs of its models."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tdstream import errors
from tdstream.data.archive import unpack
from tdstream.errors import CapacityError, FormatError, ServiceError, TdstreamError
from tdstream.store.checkpoints import Checkpoints, Commit
from tdstream.store.chunks import Blob
from tdstream.store.log import Entry, Position

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

log = logging.getLogger(__name__)

FORMAT = 2
RECENT = 20
MARKS = 64  # retention is exact to one part in this many
_LISTED_BYTES = 64  # about what naming one more blob adds to a manifest

Chain = list[Blob]  # a base, then its deltas in order
NewBlobs = list[tuple[Blob, bytes]]
Writers = list[str] | None  # all who sent a period's rows; None if they are many, or unknown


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
    breaks: list[Mark] = field(default_factory=list)  # the latest few places after which entries were lost
    seen: int = 0  # entries read or known to be lost
    duplicates: int = 0
    lost_entries: int = 0
    missing_batches: int = 0
    rollbacks: int = 0
    remade: int = 0  # the log's latest deletion that has been noted
    set_aside: int = 0
    gave_way: bool = False  # it retains less than the spec says, because the server is short of memory
    recent_losses: list[dict[str, Any]] = field(default_factory=list)
    recent_set_aside: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        ends: dict[str, Any] = {name: Mark.from_json(fields[name]) for name in ("reached", "trimmed")}
        lists: dict[str, Any] = {name: list(map(Mark.from_json, fields.get(name, ()))) for name in ("marks", "breaks")}
        return cls(**fields | ends | lists)

    @property
    def position(self) -> Position:
        return self.reached.position

    def advance(self, position: Position, size: int, rows: int, retain_bytes: int) -> None:
        self.reached = Mark(position, self.reached.size + size, self.reached.rows + rows)
        step = min(retain_bytes, self.reached.size - self.trimmed.size) // MARKS
        if self.reached.size - (self.marks[-1] if self.marks else self.trimmed).size >= step:
            self.marks.append(self.reached)

    def releasable(self, retain_bytes: int, needed: Position, stalled: Position, lag_bytes: int) -> Mark:
        """What leaves the newest `retain_bytes`, all after `needed`, and the newest `lag_bytes` after `stalled`."""
        through = self.trimmed
        for mark in self.marks:
            kept = self.reached.size - mark.size
            if kept < retain_bytes or mark.position > needed or (mark.position > stalled and kept < lag_bytes):
                break
            through = mark
        return through

    def release(self, through: Mark) -> None:
        self.trimmed = through
        self.marks = [mark for mark in self.marks if mark.position > self.trimmed.position]
        if len(self.marks) > 2 * MARKS:  # keep the last one of each step
            step = 1 + (self.reached.size - self.trimmed.size) // MARKS
            self.marks = list({mark.size // step: mark for mark in self.marks}.values())

    def note_trimmed(self, entries: int) -> None:
        self.seen += entries
        self.lost_entries += entries
        self.breaks = [*self.breaks, self.reached][-RECENT:]
        self._note_loss("trimmed", entries, f"{entries:,} entries were removed from the log before they were learned")

    def note_gap(self, writer: bytes, batches: int) -> None:
        """A writer has one note, which goes away if its late batches all come: for those, `batches` is negative."""
        self.missing_batches += batches
        whose = f" batches of writer {_printable(writer)} have not arrived"
        earlier = [note for note in self.recent_losses if note["detail"].endswith(whose)]
        self.recent_losses = [note for note in self.recent_losses if note not in earlier]
        if (count := batches + sum(note["count"] for note in earlier)) > 0:
            self._note_loss("gap", count, f"{count:,}{whose}")

    def note_rollback(self, entries: int) -> None:
        self.rollbacks += 1
        self._note_loss(
            "rollback", entries, f"the server lost acknowledged writes, {entries:,} or more of them entries"
        )

    def note_deletion(self, remade: int, entries: int = 0) -> None:
        """The log's count went with it, so `entries` is only what a learner had seen waiting."""
        self.rollbacks, self.remade = self.rollbacks + 1, remade
        self.breaks = [*self.breaks, self.reached][-RECENT:]
        self._note_loss("rollback", entries, "the log's key was deleted, and any unlearned entries with it")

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


class Bookmark(NamedTuple):
    """The place of a model that reads the log by itself."""

    reached: Mark
    sequences: Chain  # the writers' numbers as of there
    time: float  # when it got there


class Stall(NamedTuple):
    """An error that keeps a model from learning or solving, in a form that can be stored and raised elsewhere."""

    error: str  # the name of its class
    reason: str

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, MemoryError):
            error = CapacityError("it has outgrown the memory that its learner may use")
        kind = type(error).__name__
        return cls(kind, (str(error) if isinstance(error, TdstreamError) else f"{kind}: {error}")[:500])

    @property
    def may_pass(self) -> bool:
        """Whether it is worth waiting for."""
        return self.error in ("UserCodeError", "DeadlineError")

    def as_error(self, context: str = "") -> TdstreamError:
        kind = getattr(errors, self.error, None)
        is_ours = isinstance(kind, type) and issubclass(kind, TdstreamError)
        error: TdstreamError = (kind if kind and is_ours else ServiceError)(context + self.reason)
        return error


class Period(NamedTuple):
    """The sums of the rows that came from one millisecond through another, set apart so that they can be dropped."""

    first: int
    last: int
    blob: Blob
    counts: list[int]  # its rows, and then the model's other counts
    is_traced: bool  # traces ran on past its end
    writers: Writers = None


class Drop(NamedTuple):
    """Periods that a checkpoint still counts, and that its model must take out once it is loaded."""

    counts: list[int]  # of the sealed ones
    sampled: int  # the row through which the model's sample of returns is spoiled
    is_open_too: bool
    kept: list[int]  # the counts of the sealed periods that stay


@dataclass(frozen=True)
class SavedModel:
    chain: Chain = field(default_factory=list)
    missed: int = 0  # rows that left the log before the model read them
    skipped: int = 0
    skip_reason: str | None = None
    skip_run: int = 0  # rows skipped since it last learned one
    skip_began: float = 0.0  # when the first of those was
    transitions: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    stopped: str | None = None  # for good
    stall: Stall | None = None
    bookmark: Bookmark | None = None  # None when it is at the shard's position
    opened: int | None = None  # the millisecond of the first entry that the chain has and no period does
    writers: Writers = None  # of the rows since then
    sealed: int = 0  # the last millisecond of the latest period that it has sealed
    periods: list[Period] = field(default_factory=list)
    drops: list[Drop] = field(default_factory=list)
    restarts: list[SavedModel] = field(default_factory=list)  # earlier saves, oldest first, which share its periods

    @property
    def reached(self) -> Mark:
        assert self.bookmark
        return self.bookmark.reached

    def as_restart(self, bookmark: Bookmark | None = None) -> SavedModel:
        return replace(self, bookmark=bookmark or self.bookmark, stall=None, periods=[], restarts=[])

    def retaining(self, trimmed: Mark) -> SavedModel:
        """Without the restarts whose next rows have left the log."""
        return replace(self, restarts=[each for each in self.restarts if each.reached.position >= trimmed.position])

    def blobs(self) -> list[Blob]:
        own = [*self.chain, *(self.bookmark.sequences if self.bookmark else ()), *(each.blob for each in self.periods)]
        return own + [blob for each in self.restarts for blob in each.blobs()]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        stall, bookmark = fields.get("stall"), fields.get("bookmark")
        return replace(
            cls(**fields),
            chain=_chain(fields["chain"]),
            stall=stall and Stall(*stall),
            bookmark=bookmark and Bookmark(Mark.from_json(bookmark[0]), _chain(bookmark[1]), *bookmark[2:]),
            opened=fields.get("opened", 0 if fields["transitions"] else None),  # format 1 did not note when
            periods=[Period(*each)._replace(blob=Blob(*each[2])) for each in fields.get("periods", ())],
            drops=[Drop(*each) for each in fields.get("drops", ())],
            restarts=list(map(cls.from_json, fields.get("restarts", ()))),
        )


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
    lease: str = ""  # the token under which it was committed
    census: str = ""  # who has sent what, packed

    def bookmark_of(self, model_id: str) -> Bookmark:
        """The model's own, or else the shard's."""
        saved = self.models.get(model_id)
        return (saved and saved.bookmark) or Bookmark(self.progress.reached, self.sequences, self.time)

    def state_of(self, variant: str) -> SavedModel:
        """Always with a bookmark. A variant that has no checkpoint starts with what the log has retained."""
        if saved := self.models.get(variant):
            return replace(saved, bookmark=self.bookmark_of(variant))
        trimmed = self.progress.trimmed
        return SavedModel(missed=trimmed.rows, bookmark=Bookmark(trimmed, [], time.time()))

    def rows_gone(self, variant: str) -> int:
        """How many rows the variant has learned that have since left the log."""
        saved = self.state_of(variant)
        return min(saved.transitions, max(0, min(saved.reached.rows, self.progress.trimmed.rows) - saved.missed))

    def blobs(self) -> list[Blob]:
        chains = [self.sequences, *(model.blobs() for model in self.models.values())]
        return list({blob.id: blob for chain in chains for blob in chain}.values())

    def commit(self, commit_id: str, previous: str, new: NewBlobs, learned_bytes: int) -> Commit:
        progress = self.progress
        where = (progress.position, progress.seen, progress.trimmed.position)
        return Commit(commit_id, previous, self.to_json(), new, self.blobs(), *where, learned_bytes)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **vars(self)}

    @staticmethod
    def from_json(stored: dict[str, Any] | None) -> Manifest:
        if stored is None:
            return Manifest()
        fields = dict(stored)
        if (version := fields.pop("format")) > FORMAT:
            raise FormatError(f"the checkpoint has format {version}, from a later release; upgrade tdstream")
        saved = {key: SavedModel.from_json(each) for key, each in fields["models"].items()}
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
