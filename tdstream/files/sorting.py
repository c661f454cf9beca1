"""Sorts rows that need not fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tdstream.data.numbers import Array
from tdstream.files import database
from tdstream.files.rows import Rows, count
from tdstream.files.sources.table import Cells, chunk_rows
from tdstream.files.spool import Spool


def sort(chunks: Iterable[Rows], keys: Sequence[str]) -> Iterator[Rows]:
    """In order of the `keys`, which are roles. Ties keep their order."""
    with Spool(chunks) as spool, TemporaryDirectory(prefix="tdstream-") as folder:
        if not spool.length:
            return
        record = np.dtype([(role, *kind) for role, kind in spool.kinds.items()])
        path = Path(folder, "rows.parquet")
        _write(spool, record, keys, path)
        query = (
            f"SELECT record FROM read_parquet(?, file_row_number = true) ORDER BY {', '.join(keys)}, file_row_number"
        )
        with database.connect(spill=Path(folder, "spill")) as connection:
            ordered = connection.sql(query, params=[database.literal_path(path)])
            for batch in ordered.to_arrow_reader(chunk_rows(record.itemsize // 8)):
                records = _unpacked(batch["record"], record)
                yield {role: np.ascontiguousarray(records[role]) for role in spool.kinds}


def _write(chunks: Iterable[Rows], record: np.dtype[np.void], keys: Sequence[str], path: Path) -> None:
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
