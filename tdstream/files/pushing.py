"""Loads a log into a stream: nothing unless all of it is good, and nothing twice."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tdstream.data.transitions import Transitions
from tdstream.files.reader import LogReader, OnProgress, ReadSummary
from tdstream.files.rows import NamedArrays, count, join
from tdstream.files.sources.table import chunk_rows
from tdstream.files.spill import Spool
from tdstream.spec import Spec, load_spec


class Destination(Protocol):
    @property
    def spec(self) -> Spec: ...

    def push(self, key: str, batches: Iterable[Transitions]) -> Any: ...

    def claim_file(self, path: str | os.PathLike[str]) -> None: ...


@dataclass(frozen=True)
class Push:
    """`skipped` transitions were already in the stream, from an earlier push of the same data."""

    summary: ReadSummary
    sent: int
    skipped: int


def push(stream: Destination, source: Any, spec: Any = None, *, progress: OnProgress | None = None) -> Push:
    """Send a file, a data frame or a dict of arrays. `spec` supplies `[columns]` in place of the stream's own."""
    own = stream.spec if spec is None else stream.spec.model_copy(update={"columns": load_spec(spec).columns})

    def half(share: float) -> None:
        if progress:
            progress(share / 2)

    log = LogReader(source, own, half)
    with Spool(log.checked(batch).columns() for batch in log.batches()) as spool:
        if spool.length and isinstance(source, str | os.PathLike) and os.path.isfile(source):
            stream.claim_file(source)
        size = chunk_rows(2 * own.schema.width + (own.schema.signals or 1))

        def batches() -> Iterator[Transitions]:
            for rows in _evenly(spool, size):
                yield Transitions(**rows)
                half(count(rows) / spool.length)

        pushed = stream.push(_fingerprint(spool), batches())
    return Push(log.summary, pushed.sent, pushed.skipped)


def _fingerprint(spool: Spool) -> str:
    """It follows from the transitions alone, so a renamed or compressed copy of a file is still the same push."""
    digests = {role: hashlib.sha256(role.encode()) for role in sorted(spool.kinds)}
    for rows in spool:
        for role, digest in digests.items():
            digest.update(np.ascontiguousarray(rows[role]).data)
    return hashlib.sha256(b"".join(digest.digest() for digest in digests.values())).hexdigest()[:32]


def _evenly(chunks: Iterable[NamedArrays], size: int) -> Iterator[NamedArrays]:
    """A resumed push must cut its batches where the first one did, however the file happened to be read."""
    rest: list[NamedArrays] = []
    for chunk in chunks:
        rows = join([*rest, chunk])
        whole = count(rows) // size * size
        for start in range(0, whole, size):
            yield {role: column[start : start + size] for role, column in rows.items()}
        rest = [{role: column[whole:] for role, column in rows.items()}]
    yield from filter(count, rest)
