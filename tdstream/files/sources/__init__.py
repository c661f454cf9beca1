"""Files and data frames of every supported kind, opened as a `Table`. Each module here registers its suffixes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdstream.errors import InputError
from tdstream.files.sources import arrays, columnar, delimited, hdf5, records  # noqa: F401
from tdstream.files.sources.table import COMPRESSED, OPENERS, Request, Table, natural_order

_UNREADABLE = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".npy", ".pkl", ".pickle", ".pt", ".feather", ".arrow")


def open_table(source: Any, request: Request) -> Table:
    if isinstance(source, str | os.PathLike):
        return _open_path(Path(source).expanduser(), request)
    if isinstance(source, Mapping):
        return arrays.from_mapping(source)
    return columnar.from_frame(source)


def _open_path(path: Path, request: Request) -> Table:
    if path.is_dir():
        return _open_folder(path, request)
    if not path.is_file():
        problem = "is not a regular file, so it cannot be read twice" if path.exists() else "does not exist"
        raise InputError(f"{path} {problem}")
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    kind = (path.with_suffix("") if path.suffix in COMPRESSED else path).suffix.lower()
    if kind in _UNREADABLE:
        raise InputError(f"{kind} files cannot be read: save {path.name} as CSV, Parquet or npz")
    return OPENERS.get(kind, OPENERS[".csv"])(path, request)


def _open_folder(folder: Path, request: Request) -> Table:
    if (minari := folder / "data" / "main_data.hdf5").is_file():
        return hdf5.open_hdf5(minari, request)
    if parts := list(folder.glob("*.parquet")):
        return columnar.open_parts(sorted(parts, key=lambda part: natural_order(part.name)))
    raise InputError(f"{folder} is a folder with neither Parquet files nor a Minari data set in it: name a file")
