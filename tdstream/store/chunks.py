"""Large values as checksummed chunks in a hash, so that no command holds the server for long."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from tdstream.errors import FormatError
from tdstream.store.server import Argument, random_id
from tdstream.store.shard import Shard

CHUNK_BYTES = 2**20


class Blob(NamedTuple):
    """Names a stored value. As JSON it is a list, and `Blob(*that)` reads it back."""

    id: str
    size: int
    checksums: list[int]

    @classmethod
    def of(cls, data: bytes) -> Self:
        return cls(random_id(), len(data), [zlib.crc32(chunk) for chunk in _split(data)])

    def fields(self) -> list[str]:
        return [chunk_field(self.id, number) for number in range(len(self.checksums))]


def chunk_field(blob_id: str, number: int) -> str:
    return f"chunk:{blob_id}:{number}"


class Staged(NamedTuple):
    """The last chunks are not written yet: they go with the script that switches over, which saves a round trip."""

    written: str
    rest: list[Argument]


class Chunks:
    def __init__(self, shard: Shard, kind: str) -> None:
        self._shard = shard
        self._kind = kind
        self._key = shard.key(kind)

    def stage(self, token: str, values: Iterable[tuple[Blob, bytes]]) -> Staged:
        written: list[str] = []
        group: dict[str, memoryview] = {}
        for blob, data in values:
            for field, chunk in zip(blob.fields(), _split(data), strict=True):
                if sum(map(len, group.values())) + len(chunk) > CHUNK_BYTES:
                    self._shard.run("stage", (self._kind,), token, *_pairs(group))
                    written += group
                    group = {}
                group[field] = chunk
        return Staged(" ".join(written), _pairs(group))

    def sweep(self, token: str, *kept: str) -> None:
        """Deletes every chunk that is not in use, those that a crash left behind too. `kept` lists more blobs."""
        while self._shard.run("sweep", (self._kind, *kept), token):
            pass

    def read(self, blob: Blob, first: bytes | None = None) -> bytes:
        """`first` is its first chunk, if the caller has fetched that already."""
        return b"".join(self.each(blob, first))

    def each(self, blob: Blob, first: bytes | None = None) -> Iterator[bytes]:
        for field, checksum in zip(blob.fields(), blob.checksums, strict=True):
            chunk, first = first or self._shard.server.call("HGET", self._key, field), None
            if chunk is None or zlib.crc32(chunk) != checksum:
                raise FormatError(f"{field} of {self._key} is {'missing' if chunk is None else 'damaged'}")
            yield chunk


def _split(data: bytes) -> Iterator[memoryview]:
    return (memoryview(data)[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def _pairs(group: dict[str, memoryview]) -> list[Argument]:
    return [part for pair in group.items() for part in pair]
