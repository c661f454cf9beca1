"""Finds the entries of fixed-size arrays that changed since the last checkpoint."""

from __future__ import annotations

import numpy as np

from tdstream.data.archive import Arrays
from tdstream.errors import FormatError


class Deltas:
    """An array is stored whole under its name, or as `name.at` and `name.to` if few entries changed.

    A full checkpoint is the change from all zeros.
    """

    def __init__(self) -> None:
        self._saved: Arrays = {}

    def collect(self, live: Arrays, full: bool) -> Arrays:
        changes: Arrays = {}
        for name, array in live.items():
            if full or name not in self._saved or self._saved[name].shape != array.shape:
                self._saved[name] = np.zeros(array.shape, array.dtype)
            now, saved = array.reshape(-1), self._saved[name].reshape(-1)
            differs = now != saved
            count = np.count_nonzero(differs)
            if count * (8 + now.itemsize) >= now.nbytes:
                saved[:] = now
                changes[name] = array.copy()
            elif count:
                places = np.flatnonzero(differs)
                changes[f"{name}.at"] = places
                changes[f"{name}.to"] = saved[places] = now[places]
        return changes

    def apply(self, live: Arrays, changes: Arrays, full: bool) -> None:
        for name, array in live.items():
            if full or name not in self._saved:
                array[...] = np.zeros((), array.dtype)
                self._saved[name] = np.zeros(array.shape, array.dtype)
            for target in (array, self._saved[name]):
                try:
                    if name in changes:
                        target[...] = changes[name].reshape(target.shape)
                    elif f"{name}.at" in changes:
                        target.flat[changes[f"{name}.at"]] = changes[f"{name}.to"]
                except (ValueError, IndexError):
                    raise FormatError(f"the checkpoint's {name} do not fit this model") from None
