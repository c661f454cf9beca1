"""Named arrays as bytes: the npz container of estimates and checkpoints."""

from __future__ import annotations

import io
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdstream.errors import FormatError

Arrays = dict[str, NDArray[Any]]


def pack(arrays: Arrays) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack(data: bytes) -> Arrays:
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            # NumPy checks a member's CRC only if it reads to the end, which a damaged header can prevent.
            if archive.zip is not None and (member := archive.zip.testzip()):
                raise FormatError(f"the data is damaged: bad checksum in {member}")
            return dict(archive)
    except (zipfile.BadZipFile, ValueError, EOFError, OSError, RuntimeError, NotImplementedError) as error:
        raise FormatError(f"the data is damaged, or is not an npz archive: {error}") from None


def section(arrays: Arrays, name: str) -> Arrays:
    """The arrays that `within(name, ...)` put there."""
    return {key.removeprefix(f"{name}."): array for key, array in arrays.items() if key.startswith(f"{name}.")}


def within(name: str, arrays: Arrays) -> Arrays:
    return {f"{name}.{key}": array for key, array in arrays.items()}
