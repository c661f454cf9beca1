"""Named arrays with one row a step: a dict, or an npz archive read a piece at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.sources.columnar import as_cells
from tdstream.files.sources.table import Cells, Request, Table, chunk_rows, numbered, opens, reading

_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError)


def from_mapping(columns: Mapping[Any, Any]) -> Table:
    arrays = {str(name): _sliceable(column) for name, column in columns.items()}
    length = max((array.shape[0] for array in arrays.values() if array.shape), default=0)
    return Table(list(arrays), length, lambda names: numbered(sliced({name: arrays[name] for name in names})))


def _sliceable(column: Any) -> Array:
    """A list keeps its own values: NumPy would turn a list with one text into all texts, and refuse ragged rows."""
    return np.fromiter(column, object, len(column)) if isinstance(column, list | tuple) else np.asarray(column)


@opens(".npz")
def open_npz(path: Path, _request: Request) -> Table:
    def members(archive: zipfile.ZipFile) -> dict[str, "_Member"]:
        stored = [name for name in archive.namelist() if name.endswith(".npy")]
        return {name.removesuffix(".npy"): _Member(name, archive.open(name)) for name in stored}

    def chunks(names: list[str]) -> Iterator[dict[str, Cells]]:
        with reading(path, *_DAMAGE), zipfile.ZipFile(path) as archive:
            arrays = members(archive)
            yield from sliced({name: arrays[name] for name in names})

    with reading(path, *_DAMAGE), zipfile.ZipFile(path) as archive:
        shapes = {name: member.shape for name, member in members(archive).items()}
    length = max((shape[0] for shape in shapes.values() if shape), default=0)
    return Table(list(shapes), length, lambda names: numbered(chunks(names)))


class _Member:
    """An array in an npz archive. Slices must be taken in order."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name.removesuffix(".npy"), file
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._by_column, self._dtype = read_header(file)
        self._whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self._dtype.hasobject:
            raise InputError("it holds pickled objects, which are never loaded: save plain arrays", column=self._name)
        if not self._by_column:
            return self._next((min(rows.stop, self.shape[0]) - rows.start, *self.shape[1:]))
        if self._whole is None:  # stored column by column, so no row is complete before the end
            self._whole = self._next(self.shape[::-1]).T
        return self._whole[rows]

    def _next(self, shape: tuple[int, ...]) -> Array:
        return np.frombuffer(self._file.read(math.prod(shape) * self._dtype.itemsize), self._dtype).reshape(shape)


def sliced(arrays: Mapping[str, Any]) -> Iterator[dict[str, Cells]]:
    """Chunks of arrays that have a `shape` and can be sliced."""
    lengths = {name: array.shape[0] if array.shape else 1 for name, array in arrays.items()}
    first, length = next(iter(lengths.items()))
    for name, array in arrays.items():
        if not array.shape or lengths[name] != length:
            found = f"{lengths[name]:,} rows" if array.shape else "a single value"
            raise InputError(f"it has {found}, but {first} has {length:,} rows", column=name)
    rows = chunk_rows(sum(math.prod(array.shape[1:]) for array in arrays.values()))
    for start in range(0, length, rows):
        yield {name: array_cells(array[start : start + rows]) for name, array in arrays.items()}


def array_cells(array: Array) -> Cells:
    """Rows of several numbers become lists, without a copy. Shape (n, 1) is the same as (n,)."""
    if not array.size:
        return pa.nulls(len(array))
    flat = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(-1)
    cells = pa.array(flat) if flat.dtype.kind in "biuf" else as_cells(flat)
    width = math.prod(array.shape[1:])
    return cells if width == 1 else pa.FixedSizeListArray.from_arrays(cells, width)
