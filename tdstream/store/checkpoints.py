"""A shard's checkpoint: a manifest in its head, which names blobs in its chunk hash."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

from tdstream.errors import FormatError, NotFoundError
from tdstream.store.chunks import Blob, Chunks
from tdstream.store.log import Position
from tdstream.store.shard import Shard


@dataclass(frozen=True)
class Commit:
    id: str
    previous: str  # empty for the first
    manifest: dict[str, Any]
    new: Sequence[tuple[Blob, bytes]]
    live: Sequence[Blob]
    position: Position
    seen: int
    trim_through: Position
    learned_bytes: int
    pin: int | None = None  # the latest that the learner knows of; None if the commit is fit for any


class Checkpoints:
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.chunks = Chunks(shard, "checkpoint")

    def latest_id(self) -> bytes | None:
        return cast("bytes | None", self.shard.server.call("HGET", self.shard.key("head"), "commit"))

    def latest(self) -> tuple[str, dict[str, Any] | None]:
        """The latest commit's id and manifest; ("", None) before the first."""
        head = self.shard.key("head")
        stream, commit, text = self.shard.server.call("HMGET", head, "stream", "commit", "manifest")
        if stream != self.shard.stream_id.encode():
            raise NotFoundError("the stream has been deleted")
        if commit is None and text is None:
            return "", None
        checksum, _, manifest = (text or b"").partition(b" ")
        if commit is None or checksum != b"%d" % zlib.crc32(manifest):
            raise FormatError(f"the manifest in {head} is damaged")
        return commit.decode(), json.loads(manifest)

    def commit(self, token: str, commit: Commit) -> bool:
        """Stages, switches, sweeps. It is safe to repeat after any failure. False if the log was pinned just now."""
        staged = self.chunks.stage(token, commit.new)
        manifest = json.dumps(commit.manifest, separators=(",", ":"), default=vars).encode()
        unswept = self.shard.run(
            "commit",
            ("checkpoint", "transitions"),
            token,
            commit.previous,
            commit.id,
            b"%d %b" % (zlib.crc32(manifest), manifest),
            " ".join(blob.id for blob in commit.live),
            str(commit.position),
            commit.seen,
            str(commit.trim_through.next),
            commit.learned_bytes,
            "" if commit.pin is None else commit.pin,
            staged.written,
            *staged.rest,
        )
        if unswept > 0:
            self.chunks.sweep(token)
        return bool(unswept >= 0)
