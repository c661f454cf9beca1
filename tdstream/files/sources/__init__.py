"""Files and data frames of every supported kind, opened as a `Table`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdstream.errors import InputError
from tdstream.files.sources import arrays, columnar, delimited, hdf5, jsonl
from tdstream.files.sources.header import COMPRESSED
from tdstream.files.sources.table import Table, natural_order

_UNREADABLE = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".npy", ".pkl", ".pickle", ".pt", ".feather", ".arrow")


def open_table(source: Any, expected: list[str], header: list[str] | None) -> Table:
    """`expected` names help to find a text file's header; `header` stands in for a missing one."""
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source).expanduser(), expected, header)
    if isinstance(source, Mapping):
        return arrays.from_mapping(source)
    return columnar.from_frame(source)


def _open_path(path: Path, expected: list[str], header: list[str] | None) -> Table:
    if path.is_dir():
        return _open_folder(path)
    if not path.is_file():
        problem = "is not a regular file, so it cannot be read twice" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    kind = (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()
    if kind in _UNREADABLE:
        raise InputError(f"{kind} files cannot be read: save {path.name} as CSV, Parquet or npz")
    match kind:
        case ".parquet" | ".pq":
            return columnar.open_parquet([path])
        case ".jsonl" | ".ndjson" | ".json":
            return jsonl.open_jsonl(path, expected)
        case ".npz":
            return arrays.open_npz(path)
        case ".hdf5" | ".h5":
            return hdf5.open_hdf5(path)
    return delimited.open_delimited(path, expected, header)


def _open_folder(folder: Path) -> Table:
    if (minari := folder / "data" / "main_data.hdf5").is_file():
        return hdf5.open_hdf5(minari)
    if parts := list(folder.glob("*.parquet")):
        return columnar.open_parquet(sorted(parts, key=lambda part: natural_order(part.name)))
    raise InputError(f"{folder} is a folder with neither Parquet files nor a Minari data set in it: name a file")
