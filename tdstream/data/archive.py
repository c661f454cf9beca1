"""Named arrays as bytes: the npz container of estimates and checkpoints."""

from __future__ import annotations

import io
import json
import zipfile
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdstream.errors import FormatError

Arrays = dict[str, NDArray[Any]]
_COUNT = "array_count"  # a zip's own directory has no checksum, so damage there could hide arrays


def pack(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in ({_COUNT: np.array(len(arrays))} | arrays).items():
            is_fortran = np.isfortran(array)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                member.write(_header_text(array.shape, is_fortran, array.dtype))
                member.write(array.ravel("F" if is_fortran else "C").view(np.uint8).data)  # which refuses objects
    return buffer.getvalue()


@lru_cache(maxsize=256)
def _header_text(shape: tuple[int, ...], is_fortran: bool, dtype: np.dtype[Any]) -> bytes:
    """NumPy takes longer over a header than over a small array, and the same headers come again and again."""
    file, header = io.BytesIO(), {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": is_fortran}
    np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
    return file.getvalue()


def unpack(data: bytes) -> Arrays:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # Each member is read whole first: np.load skips the checksum if a damaged header stops it early.
            arrays = {name.removesuffix(".npy"): _array(archive.read(name)) for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, EOFError, OSError, RuntimeError, NotImplementedError) as error:
        raise FormatError(f"the data is damaged, or is not an npz archive: {error}") from None
    arrays.pop("allow_pickle", None)  # under NumPy 2.1, format 1 stored that argument as one more array
    if not np.array_equal(arrays.pop(_COUNT, -1), len(arrays)):
        raise FormatError("the npz archive has lost some of its arrays, or tdstream did not write it")
    return arrays


def _array(member: bytes) -> NDArray[Any]:
    start = member.index(b"\n", 12) + 1
    shape, is_fortran, dtype = _header(member[:start])
    return np.frombuffer(member, dtype, prod(shape), start).reshape(shape, order="F" if is_fortran else "C").copy("K")


@lru_cache(maxsize=256)
def _header(text: bytes) -> Any:
    file = io.BytesIO(text)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(file)


def as_json(value: Any) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def as_record(arrays: Arrays) -> NDArray[np.void]:
    """Several arrays as the fields of one, since each member of an archive has a fixed cost."""
    fields = [(name, array.dtype, array.shape) for name, array in arrays.items()]
    record = np.zeros((), np.dtype(fields, align=True))
    for name, array in arrays.items():
        record[name] = array
    return record


def fields_in(record: NDArray[np.void]) -> Arrays:
    return {name: record[name] for name in record.dtype.names or ()}


def section(arrays: Arrays, name: str) -> Arrays:
    """The arrays that `within(name, ...)` put there."""
    return {key.removeprefix(f"{name}."): array for key, array in arrays.items() if key.startswith(f"{name}.")}


def within(name: str, arrays: Arrays) -> Arrays:
    return {f"{name}.{key}": array for key, array in arrays.items()}
