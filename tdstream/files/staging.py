"""A log that is checked, marked and parked on disk, ready to be pushed in any arrangement."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np

from tdstream.data.columns import COLUMNS
from tdstream.data.digests import digests_and_contents, float_bits, scrambled
from tdstream.data.numbers import Array
from tdstream.data.transitions import Transitions
from tdstream.files.overlap import ORDERS, MarkedLog, unpacked_bits
from tdstream.files.reader import OnProgress, SourceReader
from tdstream.files.rows import NamedArrays, as_transitions, count, evenly, take
from tdstream.files.sources.table import chunk_rows
from tdstream.files.spill import Spool, sort
from tdstream.numerics.layout import DEFAULT_LANES
from tdstream.spec import Spec


class StagedLog:
    """A checked log on disk. `as_read` has the reader's order, and `spool` one that no size of chunk can change."""

    def __init__(self, reader: SourceReader, as_read: Spool, spool: Spool, source: Any) -> None:
        self.summary, self.as_read, self.spool = reader.summary, as_read, spool
        self._dated = reader.dated
        names = [str(path.absolute()) for path in paths_of(source)]
        self._source = hashlib.blake2b(os.fsencode("\0".join(names)), digest_size=8).hexdigest() if names else ""
        self.marked = self.marked_part(spool, spool.length)
        # A trajectory that is left open carries its trace into the next push, if the models have room for it.
        self._leaves_open = sum(int(rows["open"].sum()) for rows in spool.chunks(["open"])) <= DEFAULT_LANES

    def marked_part(self, spool: Spool, length: int) -> MarkedLog:
        last_place = self.summary.rows - self.summary.rows_left_out - 1

        def passes() -> Iterator[NamedArrays]:
            for rows in first_rows(spool.chunks(["mark", "content", "place", *ORDERS]), length):
                yield rows | {"from_end": last_place - rows["place"]}

        return MarkedLog(passes, self._source, self._dated)

    def arranged(self, roles: list[str], editions: list[list[Array]]) -> Iterator[NamedArrays]:
        """The rows of the first of these editions, then those that the next adds, and so on, and then the rest."""
        for tier in range(len(editions) + 1):
            for number, rows in enumerate(self.spool.chunks(roles)):
                chosen = unpacked_bits(editions[tier][number], rows) if editions[tier:] else np.ones(count(rows), bool)
                for earlier in editions[:tier]:
                    chosen &= ~unpacked_bits(earlier[number], rows)
                if chosen.any():
                    yield rows if chosen.all() else take(rows, np.flatnonzero(chosen))

    def batches(self, editions: list[list[Array]], progress: OnProgress) -> Iterator[Transitions]:
        for rows in self.arranged([*COLUMNS, "open"], editions):
            if self._leaves_open:
                rows["truncated"] = rows["truncated"] & ~rows["open"]
            yield as_transitions(rows)
            progress(count(rows) / self.spool.length)


@contextmanager
def staged(
    source: Any, spec: Spec, progress: OnProgress | None = None, every_ending: bool = False
) -> Iterator[StagedLog]:
    reader = SourceReader(source, spec, progress, placing=True, every_ending=every_ending)
    size = chunk_rows(2 * spec.schema.width + (spec.schema.signals or 1))
    with ExitStack() as cleanup:
        spool = as_read = cleanup.enter_context(Spool(evenly(_marked(reader), size)))
        if reader.interleaved:
            ordered = sort(as_read, ["time", "from_top"] if reader.forgets else ["from_top"])
            spool = cleanup.enter_context(Spool(evenly(ordered, size)))
        yield StagedLog(reader, as_read, spool, source)


def paths_of(source: Any) -> list[Path]:
    listed = source if isinstance(source, list | tuple) else [source]
    return [Path(path).expanduser() for path in listed if isinstance(path, str | os.PathLike) and str(path) != "-"]


def _marked(reader: SourceReader) -> Iterator[NamedArrays]:
    labels = reader.schema.named.label_places if reader.schema.named else []
    for batch in reader.batches():
        checked, steps = reader.checked(batch), batch.steps
        exact, content = digests_and_contents(checked, labels)
        rows = checked.columns() | {"open": steps["open"] & ~checked.terminated, "digest": exact}
        ends = steps["place"], steps.get("next_place", steps["place"])
        rows |= {"mark": exact, "place": np.minimum(*ends), "from_top": np.maximum(*ends)}
        rows["content"] = content
        if "time" in steps:
            moments = steps["time"].view(np.uint64) if reader.dated else float_bits(steps["time"])
            rows |= {"time": steps["time"], "next_time": steps.get("next_time", steps["time"])}
            rows["mark"] = scrambled(exact + scrambled(moments))
        yield rows


def first_rows(chunks: Iterable[NamedArrays], length: int) -> Iterator[NamedArrays]:
    for rows in chunks:
        if length <= 0:
            return
        yield {role: column[:length] for role, column in rows.items()}
        length -= count(rows)


def format_1_keys(spool: Spool, lengths: set[int]) -> Iterator[tuple[str, int]]:
    """The keys that the whole log and its starts of these lengths would have had, longest first.

    That format named a load by a hash of its arrays. For the whole, there is a key for each
    type of number that another file format might have given.
    """
    roles = sorted(COLUMNS.keys() & spool.kinds.keys())
    digests: dict[str, dict[np.dtype[Any], Any]] = {}
    for role in roles:
        others = ("f8", "f4", "i8", "u1") if COLUMNS[role].type in ("state", "reward", "number") else ()
        kinds = dict.fromkeys(map(np.dtype, (spool.kinds[role][0], *others)))
        digests[role] = {kind: hashlib.sha256(role.encode()) for kind in kinds}
    starts: dict[int, list[Any]] = {length: [] for length in sorted(lengths, reverse=True) if length < spool.length}
    first = 0
    for rows in spool.chunks(roles):
        for role, by_kind in digests.items():
            for length in (length for length in starts if first < length <= first + count(rows)):
                start = by_kind[spool.kinds[role][0]].copy()
                start.update(np.ascontiguousarray(rows[role][: length - first]).data)
                starts[length].append(start)
            with np.errstate(all="ignore"):
                for kind, digest in by_kind.items():
                    digest.update(np.ascontiguousarray(rows[role], kind).data)
        first += count(rows)
    wholes = ((spool.length, parts) for parts in product(*(by_kind.values() for by_kind in digests.values())))
    for length, parts in chain(wholes, starts.items()):
        yield hashlib.sha256(b"".join(digest.digest() for digest in parts)).hexdigest()[:32], length


def claimed_starts(path: Path, files: dict[str, int]) -> list[int]:
    """The lengths of the starts of this file that format 1 set out to push, longest first."""
    digest, found = hashlib.sha256(), list[int]()
    with path.open("rb") as file:
        for end in sorted({size for size in files.values() if size <= path.stat().st_size}):
            while block := file.read(min(end - file.tell(), 2**20)):
                digest.update(block)
            found += [end] * (digest.hexdigest()[:32] in files)
    return found[::-1]
