"""Columns by name, from a data frame, a dict of columns, one dict, a list of dicts or a structured array."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError


def names_in(frame: Any) -> Collection[str] | None:
    """None if it is not something with named columns."""
    if isinstance(frame, np.ndarray | np.void):
        return frame.dtype.names
    if isinstance(frame, list | tuple):
        if not (frame and isinstance(frame[0], Mapping)):
            return None
        return dict.fromkeys(name for row in frame if isinstance(row, Mapping) for name in row)
    names = frame if isinstance(frame, Mapping) else getattr(frame, "column_names", getattr(frame, "columns", None))
    return dict.fromkeys(names) if names is not None and any(isinstance(name, str) for name in names) else None


def column_in(frame: Any, name: str, role: str) -> Array:
    """As numbers if it holds only those, and else as objects. `role` is for errors."""
    if not isinstance(frame, list | tuple):
        return _array(frame[name])
    for number, row in enumerate(frame):
        if not isinstance(row, Mapping) or name not in row:
            raise InputError(f"it lacks {name!r}; give None for a value that is missing", row=number, column=role)
    return _array([row[name] for row in frame])


def _array(values: Any) -> Array:
    if type(values).__name__ == "MaskedArray":  # by name, to spare importing numpy.ma
        values = values.tolist()
    elif type(getattr(values, "dtype", None)).__name__ == "CategoricalDtype" and values.isna().any():
        values = values.astype(object)  # NumPy would make floats of whole numbers, even at the ends of a bin
    try:
        array = np.asarray(values)
    except ValueError:  # vectors of several lengths, or some that are missing
        return np.fromiter(values, object, len(values))
    # NumPy turns the numbers in a list with any text into text too.
    return np.asarray(values, object) if array.dtype.kind in "UST" else array


def as_records(frame: Any, role: str) -> Array:
    """A structured array, which can be cut and joined like any other. A single value stands for every row."""
    if isinstance(frame, np.ndarray):
        return frame
    columns = {name: column_in(frame, name, role) for name in names_in(frame) or ()}
    types = [(str(name), column.dtype, column.shape[1:]) for name, column in columns.items()]
    records = np.zeros(common_length({name: column.shape[:1] for name, column in columns.items()}, role), types)
    for name, column in columns.items():
        records[str(name)] = column
    return records


def common_length(shapes: dict[str, tuple[int, ...]], role: str) -> int:
    """Of columns with these shapes, where that of a single value is empty."""
    lengths = {shape[0]: name for name, shape in shapes.items() if shape}
    if len(lengths) > 1:
        found = " and ".join(f"{name} has {length}" for length, name in list(lengths.items())[:2])
        raise InputError(f"its columns differ in length: {found}", column=role)
    return next(iter(lengths), 1)


def by_position(records: Array, names: Collection[str] | None = None) -> Array:
    """A structured array's columns side by side, for a state whose numbers have no names."""
    return np.column_stack([records[name] for name in names or records.dtype.names or ()])


def aligned(values: Any, frame: Any, role: str) -> Any:
    """A pandas Series goes with a pandas frame's rows by its index, as pandas has it. All else goes by position."""
    if not (hasattr(values, "reindex") and hasattr(frame, "reindex")) or values.index.equals(frame.index):
        return values
    if not (values.index.is_unique and frame.index.isin(values.index).all()):
        cure = "to go by position, give its .to_numpy()"
        raise InputError(f"the index of {role} does not match that of the rows; {cure}")
    return values.reindex(frame.index)
