"""Rows parked in a temporary file, for jobs that must see all of them before they act on the first."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import Any, Self

import numpy as np

from tdstream.data.columns import COLUMNS
from tdstream.data.numbers import Array
from tdstream.files.rows import Rows, count


class Spool:
    """Entering takes in all the chunks. They then come back alike: the same columns, each in its widest type."""

    def __init__(self, chunks: Iterable[Rows]) -> None:
        self.length = 0
        self.kinds: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {}  # each column's type, and a row's shape
        self._chunks = chunks
        self._places: list[dict[str, int]] = []

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self._file = cleanup.enter_context(TemporaryFile(buffering=0))
            for rows in self._chunks:
                self._park(rows)
            cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def _park(self, rows: Rows) -> None:
        self.length += count(rows)
        self._places.append({})
        for role, column in rows.items():
            self._places[-1][role] = self._file.tell()
            np.save(self._file, column, allow_pickle=False)
            earlier = self.kinds.get(role, (column.dtype,))[0]
            self.kinds[role] = np.promote_types(earlier, column.dtype), column.shape[1:]

    def __iter__(self) -> Iterator[Rows]:
        for places in self._places:
            rows = {role: self._load(place) for role, place in places.items()}
            rows |= {role: np.full(count(rows), COLUMNS[role].default) for role in self.kinds if role not in rows}
            yield {role: rows[role].astype(kind, copy=False) for role, (kind, _) in self.kinds.items()}

    def _load(self, place: int) -> Array:
        self._file.seek(place)
        column: Array = np.load(self._file)
        return column
