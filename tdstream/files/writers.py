"""Writes columns as CSV, TSV, JSON Lines, Parquet or npz. The file appears whole or not at all."""

import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from numpy.lib import format as npy

from tdstream.data.atomic import replacing
from tdstream.errors import InputError
from tdstream.files.rows import Rows
from tdstream.files.spool import Spool

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


def write(chunks: Iterable[Rows], path: str | os.PathLike[str], if_empty: str = "there are no rows") -> int:
    """Returns the count of rows. In a table, a column of vectors becomes name_0, name_1 and so on."""
    kind = Path(path).suffix.lower()
    if kind not in _WRITERS:
        raise InputError(f"cannot tell what to write to {path}: end its name with one of {', '.join(_WRITERS)}")
    with Spool(chunks) as spool:
        if not spool.length:
            raise InputError(f"nothing was written, because {if_empty}")
        with replacing(path) as draft:
            _WRITERS[kind](spool, draft)
    return spool.length


def _tables(spool: Spool, as_text: bool = True) -> Iterator[Any]:
    """NaN, which stands for no data, becomes null."""
    for rows in spool:
        columns: dict[str, Any] = {}
        for name, column in rows.items():
            if as_text and column.dtype.kind == "f":  # a float32's digits would read back as another float64
                column = column.astype(np.float64)
            parts = {f"{name}_{n}": part for n, part in enumerate(column.T)} if column.ndim == 2 else {name: column}
            columns |= {part: pa.array(values, from_pandas=True) for part, values in parts.items()}
        yield pa.table(columns)


def _inert(text: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. After an apostrophe, it stays text."""
    return pc.replace_substring_regex(text, _FORMULA, r"'\1", max_replacements=1)


def _write_delimited(spool: Spool, path: Path, separator: str) -> None:
    with path.open("wb") as file:
        for place, table in enumerate(_tables(spool)):
            cells = [_inert(column) if column.type == pa.string() else column for column in table.columns]
            safe = pa.table(cells, names=_inert(pa.array(table.column_names)).to_pylist())
            pyarrow.csv.write_csv(safe, file, pyarrow.csv.WriteOptions(include_header=not place, delimiter=separator))


def _write_jsonl(spool: Spool, path: Path) -> None:
    with path.open("wb") as file:
        for table in _tables(spool):
            file.writelines(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in table.to_pylist())


def _write_parquet(spool: Spool, path: Path) -> None:
    tables = _tables(spool, as_text=False)
    first = next(tables)
    labels = [field.name for field in first.schema if field.type == pa.string()]
    with pq.ParquetWriter(path, first.schema, use_dictionary=labels) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_npz(spool: Spool, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, (kind, shape) in spool.kinds.items():
            header = {"descr": npy.dtype_to_descr(kind), "fortran_order": False, "shape": (spool.length, *shape)}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                member.writelines(rows[name].tobytes() for rows in spool)


_WRITERS: dict[str, Callable[[Spool, Path], None]] = {
    ".csv": lambda spool, path: _write_delimited(spool, path, ","),
    ".tsv": lambda spool, path: _write_delimited(spool, path, "\t"),
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
    ".npz": _write_npz,
}
