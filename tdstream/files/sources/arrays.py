"""Named arrays with one row a step: a dict, or an npz archive read a piece at a time."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.buffers import empty
from tdstream.files.sources.columnar import as_cells, without_objects
from tdstream.files.sources.padding import check_padding, filled_length, zero_steps
from tdstream.files.sources.table import (
    HEAD_ROWS,
    Cells,
    Table,
    TableRequest,
    chunk_rows,
    flattened,
    numbered,
    opens,
    reading,
)
from tdstream.files.sources.wrapping import spans_by_position, spans_by_states

_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError)
_PIECE_BYTES = 1 << 18  # zipfile allocates all that it is asked for
_SCOPE_LENGTH = "step_per_trajectory"


def from_mapping(columns: Mapping[Any, Any], request: TableRequest) -> Table:
    columns = flattened(columns)
    indexes = [(name, column.index) for name, column in columns.items() if hasattr(column, "reindex")]
    for (first, index), (name, other) in pairwise(indexes):
        if not index.equals(other) and len(index) == len(other) and index.isin(other).all():
            problem = (
                f"its index is in another order than that of {first}: pass pandas.DataFrame(...), which aligns them"
            )
            raise InputError(problem, column=name)
    arrays = dict(part for name, column in columns.items() for part in without_objects(name, _sliceable(column)))
    return from_arrays(lambda: nullcontext(arrays), request)


def _sliceable(column: Any) -> Array:
    """A list keeps its own values: NumPy would turn a list with one text into all texts, and refuse ragged rows."""
    if isinstance(column, list | tuple):
        return np.fromiter(column, object, len(column))
    return column if np.ma.isMaskedArray(column) else np.asarray(column)


@opens(".npz")
def open_npz(path: Path, request: TableRequest) -> Table:
    @contextmanager
    def members() -> Iterator[Mapping[str, Any]]:
        with reading(path, *_DAMAGE), zipfile.ZipFile(path) as archive:
            stored = [name for name in archive.namelist() if name.endswith(".npy")]
            yield {name.removesuffix(".npy"): _Member(name, archive.open(name)) for name in stored}

    return from_arrays(members, request)


def from_arrays(opened: Callable[[], AbstractContextManager[Mapping[str, Any]]], request: TableRequest) -> Table:
    """`opened` gives arrays that have a `shape` and can be sliced.

    Two layouts tell their trajectories by shape alone, and gain a column for them: Stable-Baselines3's buffers have an
    axis of environments, and SCOPE-RL's trajectories all have the same length.
    """
    with opened() as arrays:
        shapes = {name: array.shape for name, array in arrays.items()}
        block = int(arrays[_SCOPE_LENGTH][()]) if shapes.get(_SCOPE_LENGTH) == () else 0
        spans = spans_by_position(arrays)
        if _is_sb3_buffer(shapes) and not request.columns.environments and not spans:
            _check_axes(arrays)
            _check_dones(arrays)
        if request.columns.padding == "skip" and not spans and len(zero := zero_steps(arrays)) and zero[-1]:
            spans = [range(filled_length(zero))]
        may_be_padded = not (spans or request.columns.padding)
        environments = _environments(shapes, request)
        axes = {shape[:2] for shape in shapes.values() if len(shape) > 1}
        if request.columns.environments and len(axes) == 1 and (both := axes.pop())[0] == environments != both[1]:
            block = environments = both[1]  # the environments come first, so each is a block of rows
        if not (spans or block):
            spans = spans_by_states(arrays, environments, _is_sb3_buffer(shapes), request)
    adds_lanes = bool(block or environments > 1) and "trajectory" not in shapes

    def chunks(names: list[str], most: float = math.inf) -> Iterator[dict[str, Cells]]:
        nonlocal may_be_padded
        stored = [name for name in names if name in shapes] or [max(shapes, key=lambda name: shapes[name][:1])]
        with opened() as arrays:
            for steps, part in _slices({name: arrays[name] for name in stored}, spans, most):
                is_last = steps.stop == shapes[stored[0]][0]
                if may_be_padded and is_last and all(np.all(array[-1:] == 0) for array in part.values()):
                    check_padding(arrays, _is_sb3_buffer(shapes))
                    may_be_padded = False
                if environments > 1:
                    part = {name: _merged_axes(array, environments, name) for name, array in part.items()}
                if adds_lanes:
                    rows = np.arange(steps.start * environments, steps.stop * environments)
                    part["trajectory"] = rows // block if block else rows % environments
                yield {name: array_cells(part[name]) for name in names}

    length = environments * max((shape[0] for shape in shapes.values() if shape), default=0)
    return Table(
        [*shapes] + ["trajectory"] * adds_lanes,
        length,
        lambda names: numbered(chunks(names)),
        lambda names: numbered(chunks(names, HEAD_ROWS)),
    )


def _is_sb3_buffer(shapes: dict[str, tuple[int, ...]]) -> bool:
    observed = any(name.partition("/")[0] == "observations" for name in shapes)
    return observed and any(len(shapes.get(flag, ())) == 2 for flag in ("dones", "episode_starts"))


def _environments(shapes: dict[str, tuple[int, ...]], request: TableRequest) -> int:
    if request.columns.environments:
        return request.columns.environments
    if _is_sb3_buffer(shapes):
        return shapes.get("dones", shapes.get("episode_starts", ()))[1]
    for name in [] if request.schema.signals else request.columns.named().get("reward", ["reward", "rewards"]):
        if len(shape := shapes.get(name, ())) > 1 and shape[1] > 1:
            raise _two_axes(name, shape)
    return 1


def _two_axes(name: str, shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"it has {shape[1]} values a row. If the axes are steps and environments, add environments = {shape[1]} to"
        " [columns]; if they are episodes and steps, join the episodes; if these are signals, list them in `rewards`",
        column=name,
    )


def _check_dones(arrays: Mapping[str, Any]) -> None:
    if "dones" in arrays and len(shape := arrays["dones"].shape) == 2 and min(shape) > 1:
        dones = arrays["dones"][0 : chunk_rows(shape[1])]
        if dones[:, -1].all() and not dones[:, :-1].any():
            raise _two_axes("dones", shape)


def _check_axes(arrays: Mapping[str, Any]) -> None:
    """With more environments than steps, the states must show that they follow one another along the first axis."""
    name = next(name for name in arrays if name.partition("/")[0] == "observations")
    if len(shape := arrays[name].shape) < 2 or shape[0] >= shape[1] or arrays[name][0:1].dtype.kind in "OSU":
        return
    steps = slice(0, 1 + chunk_rows(math.prod(shape[1:])))
    states = np.asarray(arrays[name][steps], np.float32)
    is_stored = f"next_{name}" in arrays
    reached = np.asarray(arrays[f"next_{name}"][steps], np.float32) if is_stored else states
    if shape[0] > 1 and reached.shape == states.shape:
        down, across = np.abs(states[1:] - reached[:-1]).mean(), np.abs(states[:, 1:] - reached[:, :-1]).mean()
        if down <= across * (1.25 if is_stored else 0.8):  # stored next states are right either way
            return
    choices = " or ".join(f"environments = {length}" for length in shape[:2])
    raise InputError(
        f"either of its first two axes may count the environments: add {choices} to [columns]", column=name
    )


def _merged_axes(array: Array, environments: int, name: str) -> Array:
    if array.shape[1:2] != (environments,):
        raise InputError(f"its second axis is not one of {environments} environments", column=name)
    return array.reshape(-1, *array.shape[2:])


class _Member:
    """An array in an npz archive. Slices are quickest in order."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name.removesuffix(".npy"), file
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(file)
        self._whole: Array | None = None
        self._start = file.tell()

    def __getitem__(self, rows: Any) -> Array:
        if self.dtype.hasobject:
            raise InputError("it holds pickled objects, which are never loaded: save plain arrays", column=self._name)
        if not self.shape:
            return self._next(())
        if not self._by_column:
            self._file.seek(self._start + rows.start * math.prod(self.shape[1:]) * self.dtype.itemsize)
            return self._next((min(rows.stop, self.shape[0]) - rows.start, *self.shape[1:]))
        if self._whole is None:  # stored column by column, so no row is complete before the end
            self._whole = self._next(self.shape[::-1]).T
        return np.asarray(self._whole[rows])

    def _next(self, shape: tuple[int, ...]) -> Array:
        stored = empty((math.prod(shape) * self.dtype.itemsize,), np.uint8)
        for start in range(0, len(stored), _PIECE_BYTES):
            piece = stored[start : start + _PIECE_BYTES]
            piece[:] = np.frombuffer(self._file.read(len(piece)), np.uint8).reshape(len(piece))
        return stored.view(self.dtype).reshape(shape)


def _slices(
    arrays: Mapping[str, Any], spans: list[range] | None, most: float
) -> Iterator[tuple[range, dict[str, Array]]]:
    lengths = {name: array.shape[0] if array.shape else 1 for name, array in arrays.items()}
    first, length = next(iter(lengths.items()))
    for name, array in arrays.items():
        if not array.shape or lengths[name] != length:
            found = f"{lengths[name]:,} rows" if array.shape else "a single value"
            raise InputError(f"it has {found}, but {first} has {length:,} rows", column=name)
    rows = int(min(most, chunk_rows(sum(math.prod(array.shape[1:]) for array in arrays.values()))))
    for span in spans or [range(length)]:
        for start in span[::rows]:
            steps = range(start, min(start + rows, span.stop))
            yield steps, {name: array[start : steps.stop] for name, array in arrays.items()}


def gathered(parts: Iterable[dict[str, Array]], names: list[str]) -> Iterator[dict[str, Cells]]:
    """Small parts, such as episodes, joined into chunks. The first is small, because it is read several times."""
    held: list[dict[str, Array]] = []
    rows, most_parts = 0, 16
    for part in chain(parts, [{}]):
        held += [part] if part else []
        rows += len(part[names[0]]) if part else 0
        width = sum(math.prod(array.shape[1:]) for array in part.values())
        if held and (not part or rows >= chunk_rows(width) or len(held) == most_parts):
            yield {name: array_cells(np.concatenate([part[name] for part in held])) for name in names}
            held, rows, most_parts = [], 0, 4 * most_parts


def array_cells(array: Array) -> Cells:
    """Rows of several numbers become lists, without a copy. Shape (n, 1) is the same as (n,)."""
    if not array.size:
        return pa.nulls(len(array))
    flat = array.astype(array.dtype.newbyteorder("="), copy=False).reshape(-1)
    cells = pa.array(flat) if flat.dtype.kind in "iuf" else as_cells(flat)
    width = math.prod(array.shape[1:])
    return cells if width == 1 else pa.FixedSizeListArray.from_arrays(cells, width)
