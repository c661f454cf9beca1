"""Text that names something: a discrete state, or a trajectory."""

import re
import unicodedata
from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.numbers import Array
from tdstream.data.transitions import lane_id
from tdstream.errors import InputError
from tdstream.files.cells.text import as_numpy, by_distinct, is_text, plain, refuse, trimmed
from tdstream.files.sources.table import Cells, fold

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_REMEMBERED_LABELS = 1 << 17


class StateLabels:
    """Finds each cell among the spec's labels: as written, or else ignoring case and stray spaces."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self._shown = ", ".join(labels[:12]) + (", ..." if len(labels) > 12 else "")
        self._exact = {label: number for number, label in enumerate(labels)}
        counts = Counter(map(fold, labels))
        self._folded = {fold(label): number for label, number in self._exact.items() if counts[fold(label)] == 1}
        self._numeric = any(map(_WHOLE_NUMBER.fullmatch, labels))

    def __call__(self, cells: Cells) -> Array:
        """State numbers; NaN for an empty cell."""
        cells = plain(cells)
        if pa.types.is_integer(cells.type) and not self._numeric:
            return as_numpy(cells)
        return by_distinct(cells, self._numbers)

    def _numbers(self, cells: Cells) -> Array:
        refuse([pa.types.is_nested(cells.type)], cells, "a label")
        found = np.array([self._number(label) for label in cells.cast(pa.string()).to_pylist()])
        refuse(found < 0, cells, f"one of the spec's states ({self._shown})")
        return found

    def _number(self, label: str | None) -> float:
        if label in self._exact:
            return self._exact[label]
        # An apostrophe in front is how a label such as +1 stays text in a spreadsheet.
        key = fold(label or "").strip('"')
        return self._folded.get(key, self._folded.get(key.removeprefix("'"), -1)) if key else np.nan


class TrajectoryLabels:
    """Turns labels into lanes. A whole number is the same lane whether or not it is stored as text."""

    def __init__(self, similar: str | None) -> None:
        self._similar = similar
        self._forget()

    def _forget(self) -> None:
        self._known, self._lanes = pa.array([], pa.string()), np.empty(0, np.int64)
        self._spellings: dict[str, str] = {}

    def __call__(self, cells: Cells) -> Array:
        cells = plain(cells)
        if pa.types.is_floating(cells.type):
            refuse(as_numpy(cells.is_null(nan_is_null=True)), cells, "a trajectory's label")
        if pa.types.is_integer(cells.type) and not cells.null_count:
            return as_numpy(cells).astype(np.int64, copy=False)
        refuse([pa.types.is_nested(cells.type)], cells, "a trajectory's label")
        return by_distinct(cells.storage if isinstance(cells, pa.ExtensionArray) else cells, self._distinct_lanes)

    def _distinct_lanes(self, cells: Cells) -> Array:
        if pa.types.is_fixed_size_binary(cells.type):  # UUIDs
            cells = pa.array([value and value.hex() for value in cells.to_pylist()], pa.string())
        with suppress(pa.ArrowException):
            cells[:1].cast(pa.int64())  # failing on every cell would cost more than all the rest
            whole = cells.cast(pa.int64())
            if not cells.null_count and (not is_text(cells) or whole.cast(pa.string()).equals(cells)):
                return as_numpy(whole)
        return self._looked_up(trimmed(cells.cast(pa.string())))

    def _looked_up(self, text: Cells) -> Array:
        """Python sees each label only once, so long as it is remembered."""
        refuse(as_numpy(text.is_null()), text, "a trajectory's label")
        if len(self._known) > _REMEMBERED_LABELS:
            self._forget()
        places = as_numpy(pc.index_in(text, self._known).fill_null(-1)).copy()
        new = np.flatnonzero(places < 0)
        places[new] = len(self._known) + np.arange(len(new))
        labels = text.take(new)
        self._lanes = np.append(self._lanes, np.fromiter(map(self._lane, labels.to_pylist(), new.tolist()), np.int64))
        self._known = pa.concat_arrays([self._known, labels])
        return self._lanes.take(places)

    def _lane(self, label: str, row: int) -> int:
        spelling, loose = unicodedata.normalize("NFC", label), fold(label).rstrip(".")
        if self._similar is None and (other := self._spellings.setdefault(loose, spelling)) != spelling:
            raise InputError(
                f'{label!r} and {other!r} may be one trajectory or two: add similar_labels = "same" or "different" to'
                " [columns]",
                row=row,
            )
        name = spelling if self._similar == "different" else loose
        return lane_id(int(name) if _WHOLE_NUMBER.fullmatch(name) else name)
