"""Rows on disk, for jobs that must see them all before acting on the first: a spool, and a sort."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile, TemporaryDirectory
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tdstream.data.columns import COLUMNS
from tdstream.data.numbers import Array
from tdstream.files import database
from tdstream.files.buffers import counted, empty
from tdstream.files.rows import NamedArrays, count, join, sorted_order, take
from tdstream.files.sources.table import Cells, chunk_rows

_HELD_BYTES = 1 << 20  # so few are not worth a file
_SORTED_BYTES = 100 << 20  # so many are sorted in memory, in about the room that DuckDB takes for more


class Spool:
    """Entering takes in all the chunks. They then come back alike: the same columns, each in its widest type."""

    def __init__(self, chunks: Iterable[NamedArrays]) -> None:
        self.length = 0
        self.kinds: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}  # each column's type, and a row's shape
        self._chunks = chunks
        self._places: list[dict[str, tuple[int, np.dtype[Any], tuple[int, ...]]]] = []  # offsets, types and shapes

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._file = cleanup.enter_context(SpooledTemporaryFile(_HELD_BYTES))
            for rows in self._chunks:
                self._park(rows)
            cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _park(self, rows: NamedArrays) -> None:
        self.length += count(rows)
        self._places.append({})
        for role, column in rows.items():
            self._places[-1][role] = self._file.tell(), column.dtype, column.shape
            self._file.write(np.ascontiguousarray(column).reshape(-1).view(np.uint8).data)
            earlier = self.kinds.get(role, (column.dtype,))[0]
            self.kinds[role] = np.promote_types(earlier, column.dtype), column.shape[1:]

    def __iter__(self) -> Iterator[NamedArrays]:
        return self.chunks(self.kinds)

    def chunks(self, wanted: Collection[str]) -> Iterator[NamedArrays]:
        """Those of the wanted columns that there are."""
        kinds = {role: kind for role, (kind, _) in self.kinds.items() if role in wanted}
        for places in self._places:
            rows = {role: self._load(*place) for role, place in places.items() if role in kinds}
            rows |= {role: np.full(count(rows), COLUMNS[role].default) for role in kinds if role not in rows}
            yield {role: rows[role].astype(kind, copy=False) for role, kind in kinds.items()}

    def _load(self, offset: int, kind: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        column = empty(shape, kind)
        self._file.seek(offset)
        self._file.readinto(column.reshape(-1).view(np.uint8).data)
        return column


def sort(chunks: Iterable[NamedArrays], keys: Sequence[str], reverse_ties: bool = False) -> Iterator[NamedArrays]:
    """In order of the `keys`, which are roles. Ties keep their order, or have it reversed."""
    with Spool(chunks) as spool:
        if not spool.length:
            return
        record = np.dtype([(role, *kind) for role, kind in spool.kinds.items()])
        size = chunk_rows(record.itemsize // 8)
        if spool.length * record.itemsize <= _SORTED_BYTES:
            yield from _sorted_in_memory(join(list(spool)), keys, reverse_ties, size)
        else:
            yield from _sorted_on_disk(spool, record, keys, reverse_ties, size)


def _sorted_in_memory(rows: NamedArrays, keys: Sequence[str], reverse_ties: bool, size: int) -> Iterator[NamedArrays]:
    order = counted(0, count(rows))[:: -1 if reverse_ties else 1]
    for key in reversed(keys):
        order = order.take(sorted_order(rows[key].take(order)))
    for start in range(0, len(order), size):
        yield take(rows, order[start : start + size])


def _sorted_on_disk(
    spool: Spool, record: np.dtype[np.void], keys: Sequence[str], reverse_ties: bool, size: int
) -> Iterator[NamedArrays]:
    with TemporaryDirectory(prefix="tdstream-") as folder:
        path = Path(folder, "rows.parquet")
        _write(spool, record, keys, path)
        order = f"{', '.join(keys)}, file_row_number {'DESC' if reverse_ties else 'ASC'}"
        query = f"SELECT record FROM read_parquet(?, file_row_number = true) ORDER BY {order}"
        with database.connect(spill=Path(folder, "spill")) as connection:
            ordered = connection.sql(query, params=[database.literal_path(path)])
            for batch in ordered.to_arrow_reader(size):
                records = _unpacked(batch["record"], record)
                yield {role: np.ascontiguousarray(records[role]) for role in spool.kinds}


def _write(chunks: Iterable[NamedArrays], record: np.dtype[np.void], keys: Sequence[str], path: Path) -> None:
    """Each row travels as one opaque value beside its keys, which keeps its types and is the quickest to move."""
    fields = [(key, pa.from_numpy_dtype(record[key])) for key in keys]
    schema = pa.schema([*fields, ("record", pa.binary(record.itemsize))])
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False, write_statistics=False) as writer:
        for rows in chunks:
            records = np.empty(count(rows), record)
            for role, column in rows.items():
                records[role] = column
            packed = pa.Array.from_buffers(
                schema.field("record").type, len(records), [None, pa.py_buffer(records.view(np.uint8))]
            )
            writer.write_batch(pa.record_batch([*(rows[key] for key in keys), packed], schema=schema))


def _unpacked(cells: Cells, record: np.dtype[np.void]) -> Array:
    return np.frombuffer(cells.buffers()[2], record, len(cells), cells.offset * record.itemsize)
