"""A model's published estimates, the latest and some earlier ones, kept on the stream's first shard."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from tdstream.errors import FormatError, NotFoundError
from tdstream.store.chunks import Blob, Chunks, chunk_field
from tdstream.store.lineages import Lineage
from tdstream.store.log import fields_of
from tdstream.store.shard import Shard, model_kind, past_kind

_LISTED = ("published", "coverage", "held_out", "watched", "blob")
_LISTING_BYTES = 256  # what a kept estimate costs the server beside its listing and its chunks


class Posted(NamedTuple):
    """What the server says of a model's estimate."""

    version: int
    record: dict[str, Any] | None  # what the publisher said of it
    failure: dict[str, Any] | None  # a later solve that failed
    held_out: dict[str, Any] | None  # of this very estimate
    review: dict[str, Any] | None = None  # how far its designer has looked
    lineage: Lineage = Lineage()
    owed: int = 0  # the revision of the latest `forget` that bears on it
    unscored: bool = False  # its held-out score is still to come
    first_chunk: bytes | None = None  # of its bytes, if that came along

    @property
    def has_forgotten_rows(self) -> bool:
        return self.owed > (self.lineage.serving.revision if self.lineage.serving else 0)


class Kept(NamedTuple):
    """An estimate that can still be read."""

    version: int
    published: float
    coverage: dict[str, Any]
    held_out: dict[str, Any] | None  # None if it has none, or was replaced before it was scored
    watched: list[dict[str, Any]]
    blob: Blob
    size: int  # on the server


class News(NamedTuple):
    """The latest that is known of any of a stream's models."""

    mark: bytes = b"0-0"
    blob_id: str = ""  # of the estimate that it announces, if any


class Published(NamedTuple):
    version: int
    kept: int
    kept_bytes: int


class Estimates:
    def __init__(self, first: Shard, model_id: str) -> None:
        self._shard = first
        self._call = first.server.call
        self._kind, self._past = model_kind(model_id), past_kind(model_id)
        self._chunks = Chunks(first, self._kind)

    def posted(self, announced: str = "") -> Posted:
        """If `announced` is the id of its blob, a small estimate needs no further round trip."""
        fields = *Posted._fields[:-1], chunk_field(announced, 0)
        version, *notes, lineage, owed, unscored, chunk = self._call("HMGET", self._shard.key(self._kind), *fields)
        if version is None:
            raise NotFoundError("the model has been removed")
        record, failure, held_out, review = (json.loads(note) if note else None for note in notes)
        rest = Lineage.from_text(lineage), int(owed or 0), unscored == b"1"
        first_chunk = chunk if record and Blob(*record["blob"]).id == announced else None
        return Posted(int(version), record, failure, held_out, review, *rest, first_chunk)

    def read(self, posted: Posted) -> tuple[Posted, bytes]:
        """The bytes of the posted estimate, or of a later one that has replaced it meanwhile."""
        while True:
            assert posted.record is not None
            try:
                return posted, self._chunks.read(Blob(*posted.record["blob"]), posted.first_chunk)
            except FormatError:
                if (latest := self.posted()).record == posted.record:
                    raise
                posted = latest

    def publish(self, token: str, record: dict[str, Any], data: bytes, unscored: bool = False) -> Published:
        """The estimates before it stay until they are thinned out."""
        blob = Blob.of(data)
        record = record | {"blob": blob}
        listing, score = _listing(record), (json.dumps(record.get("held_out")), int(unscored))
        about = (json.dumps(record), blob.id, listing, blob.size + len(listing) + _LISTING_BYTES, *score)
        while True:
            staged = self._chunks.stage(token, [(blob, data)])
            reply = self._shard.run(
                "publish", (self._kind, "news", self._past), token, *about, staged.written, *staged.rest
            )
            if reply[0]:
                return Published(*reply)

    def score(self, token: str, posted: Posted, held_out: dict[str, Any] | None) -> None:
        """It does nothing if that estimate is no longer the latest."""
        assert posted.record is not None
        blob, listing = Blob(*posted.record["blob"]), _listing(posted.record | {"held_out": held_out})
        self._shard.run(
            "score", (self._kind, self._past), token, posted.version, blob.id, listing, json.dumps(held_out)
        )

    def kept(self) -> list[Kept]:
        """Oldest first, and so ending with the latest."""
        found = [_kept(*text.split(b" ", 1)) for text in self._shard.scan(self._past).values()]
        if not found and (posted := self.posted()).record:  # format 1 listed none
            return [_kept(b"%d" % posted.version, json.dumps(posted.record).encode())]
        return sorted(found, key=lambda each: each.version)

    def read_kept(self, kept: Kept) -> bytes | None:
        """None if it has been thinned out since it was listed."""
        try:
            return self._chunks.read(kept.blob)
        except FormatError:
            if any(each.blob == kept.blob for each in self.kept()):
                raise
            return None

    def thin(self, token: str, dropped: Sequence[Kept], bytes_left: int) -> None:
        self._shard.run("thin", (self._kind, self._past), token, bytes_left, *(each.blob.id for each in dropped))
        self._chunks.sweep(token, self._past)

    def owe(self, revision: int) -> None:
        self._call("HSET", self._shard.key(self._kind), "owed", revision)

    def skip_to(self, version: int) -> None:
        """Makes `version` the next one."""
        self._call("HSET", self._shard.key(self._kind), "version", version - 1)

    def note(self, token: str, field: str, value: dict[str, Any] | None) -> None:
        self._shard.run("note", (self._kind, "news"), token, field, json.dumps(value))

    def await_news(self, after: News, seconds: float) -> News:
        """Returns as soon as there is any later than `after`."""
        key = self._shard.key("news")
        if not (reply := self._call("XREAD", "BLOCK", max(1, int(seconds * 1000)), "STREAMS", key, after.mark)):
            return News(after.mark)
        mark, words = reply[0][1][-1]
        return News(mark, fields_of(words).get(b"blob", b"").decode())


def _listing(record: dict[str, Any]) -> str:
    return json.dumps({key: record.get(key) for key in _LISTED})


def _kept(version: bytes, listing: bytes) -> Kept:
    published, coverage, held_out, watched, blob = map(json.loads(listing).get, _LISTED)
    return Kept(
        int(version), published, coverage, held_out, watched or [], Blob(*blob), blob[1] + len(listing) + _LISTING_BYTES
    )
