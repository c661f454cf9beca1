"""A model's latest published estimate, kept on the stream's first shard."""

import json
from typing import Any, NamedTuple

from tdstream.errors import FormatError, NotFoundError
from tdstream.store.chunks import Blob, Chunks
from tdstream.store.lineages import Lineage
from tdstream.store.shard import Shard, model_kind


class Posted(NamedTuple):
    """Everything about a model's estimate but its bytes."""

    version: int
    record: dict[str, Any] | None  # what the publisher said of it
    failure: dict[str, Any] | None  # a later solve that failed
    held_out: dict[str, Any] | None
    review: dict[str, Any] | None = None  # how far its designer has looked
    lineage: Lineage = Lineage()


class Estimates:
    def __init__(self, first: Shard, model_id: str) -> None:
        self._shard = first
        self._call = first.server.call
        self._kind = model_kind(model_id)
        self._chunks = Chunks(first, self._kind)

    def posted(self) -> Posted:
        version, *notes, lineage = self._call("HMGET", self._shard.key(self._kind), *Posted._fields)
        if version is None:
            raise NotFoundError("the model has been removed")
        record, failure, held_out, review = (json.loads(note) if note else None for note in notes)
        return Posted(int(version), record, failure, held_out, review, Lineage.from_text(lineage))

    def read(self, posted: Posted) -> tuple[Posted, bytes]:
        """The bytes of the posted estimate, or of a later one that has replaced it meanwhile."""
        while True:
            assert posted.record is not None
            try:
                return posted, self._chunks.read(Blob(*posted.record["blob"]))
            except FormatError:
                if (latest := self.posted()).record == posted.record:
                    raise
                posted = latest

    def publish(self, token: str, record: dict[str, Any], data: bytes) -> int:
        """Returns the new version."""
        blob = Blob.of(data)
        text = json.dumps(record | {"blob": blob})
        version = unswept = 0
        while not version:
            staged = self._chunks.stage(token, [(blob, data)])
            arguments = (token, text, blob.id, staged.written, *staged.rest)
            version, unswept = self._shard.run("publish", (self._kind, "news"), *arguments)
        if unswept:
            self._chunks.sweep(token)
        return version

    def skip_to(self, version: int) -> None:
        """Makes `version` the next one."""
        self._call("HSET", self._shard.key(self._kind), "version", version - 1)

    def note(self, token: str, field: str, value: dict[str, Any] | None) -> None:
        self._shard.run("note", (self._kind, "news"), token, field, json.dumps(value))

    def await_news(self, after: bytes, seconds: float) -> bytes:
        """Returns when any of the stream's models has news later than `after`, with the mark to pass next time."""
        reply = self._call("XREAD", "BLOCK", max(1, int(seconds * 1000)), "STREAMS", self._shard.key("news"), after)
        return bytes(reply[0][1][-1][0]) if reply else after
