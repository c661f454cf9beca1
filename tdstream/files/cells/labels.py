"""Text that names something: a discrete state, an action, a part of a named state, or a trajectory."""

import re
import unicodedata
from contextlib import suppress
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.text import (
    EXACT_BELOW,
    as_numpy,
    by_distinct,
    is_text,
    may_hold,
    plain,
    refuse,
    trimmed,
    without,
)
from tdstream.data.labels import MOST_LABELS, label_code
from tdstream.data.named import Field
from tdstream.data.numbers import Array
from tdstream.data.transitions import lane_id
from tdstream.data.words import (
    MISSING_WORDS,
    NO_LABEL,
    ZERO_PADDED,
    ListedLabels,
    are_surely_one,
    canonical,
    fold,
    likeness_of,
    unescaped,
)
from tdstream.errors import InputError
from tdstream.files.sources.table import Cells
from tdstream.mapping import ABOVE, SKIP, ColumnMapping

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_ROUNDED = r"^\d([.,]\d{1,5})?E\+(1[1-9]|[2-9]\d)$"  # as a spreadsheet shows a long number
_AS_FLOAT = r"^-?(\d{16,}\.0+|\d(\.\d+[eE]\+?|[eE]\+)\d\d)$"
_SPREADSHEET_DIGITS = 15
_REMEMBERED_LABELS = 1 << 17
_SKIPPING = f'add blank = {{ trajectory = "{SKIP}" }} to [columns] to leave out such rows'
_FILLING = (
    f'if it stands for the label above, as merged cells do, add blank = {{ trajectory = "{ABOVE}" }} to [columns]; if'
    f' the row belongs to none, blank = {{ trajectory = "{SKIP}" }} leaves it out'
)
_UNROUNDING = 'so save the column as text, or add similar_labels = "same" if equal labels are one trajectory'


def _may_be_rounded(floats: Cells) -> Array:
    """Too large for its type to tell from the next, or cut to a spreadsheet's digits like all that are so long."""
    sizes = np.abs(as_numpy(floats).astype(np.float64))
    long = sizes >= 10**_SPREADSHEET_DIGITS
    rounded: Array = sizes >= EXACT_BELOW[floats.type]
    return rounded if rounded.any() or np.any(sizes[long] % 10) else long


def _one_or_two(label: str, other: str, row: int, what: str = "trajectory") -> InputError:
    cure = 'add similar_labels = "same" or "different" to [columns]'
    return InputError(f"{label!r} and {other!r} may be one {what} or two: {cure}", row=row)


class StateLabels(ListedLabels):
    """Finds whole columns of cells among the spec's labels."""

    def __init__(self, labels: tuple[str, ...], guessed_encoding: str | None, what: str = "states") -> None:
        super().__init__(labels)
        self.expected = f"one of the spec's {what} ({', '.join(labels[:12])}{', ...' * (len(labels) > 12)})"
        self._numeric = any(map(_WHOLE_NUMBER.fullmatch, labels))
        doubt = f'the text was taken for {guessed_encoding}; if it is not, add encoding = "..." to [columns]'
        self.cure = doubt if guessed_encoding else ""

    def __call__(self, cells: Cells) -> Array:
        """State numbers; NaN for a blank."""
        cells = plain(cells)
        if pa.types.is_integer(cells.type) and not self._numeric:
            return as_numpy(cells)
        return by_distinct(cells, self._known_numbers)

    def are_unknown(self, cells: Cells) -> Array:
        return by_distinct(cells, self._numbers) < 0

    def _known_numbers(self, cells: Cells) -> Array:
        found = self._numbers(cells)
        refuse(found < 0, cells, self.expected, self.cure)
        return found

    def _numbers(self, cells: Cells) -> Array:
        refuse([pa.types.is_nested(cells.type)], cells, "a label")
        return np.array([self.number(label) for label in cells.cast(pa.string()).to_pylist()])


class FieldLabels:
    """The codes of one label of a named state, for both of its columns. Each spelling is worked out only once.

    With `is_exact`, text is taken as it stands, spaces and all.
    """

    def __init__(self, field: Field, columns: ColumnMapping, guessed_encoding: str | None, is_exact: bool) -> None:
        self._field, self._similar, self._is_exact = field, columns.similar_labels, is_exact
        self._listed = field.labels and StateLabels(field.labels, guessed_encoding, f"labels for {field.name}")
        self._no_label = NO_LABEL if columns.missing is None else frozenset()
        self._codes: dict[str | None, float] = {None: np.nan}
        self._first_spellings: dict[str, str] = {}

    def __call__(self, cells: Cells) -> Array:
        """NaN for a missing label."""
        return by_distinct(plain(cells), self._distinct_codes)

    def _distinct_codes(self, cells: Cells) -> Array:
        refuse([pa.types.is_nested(cells.type)], cells, "a label")
        if self._similar is None and cells.type in EXACT_BELOW:
            refuse(_may_be_rounded(cells), cells, "a label with all its digits", "save the column as text")
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        text = cells.cast(pa.string())
        labels = as_numpy(text if self._is_exact else trimmed(text)).tolist()
        codes = np.fromiter(map(self._codes.get, labels, repeat(np.inf)), np.float64, len(labels))
        for row in np.flatnonzero(np.isinf(codes)).tolist():
            codes[row] = self._codes[labels[row]] = self._code(labels[row], row)
        if self._listed:
            refuse(np.isinf(codes), text, self._listed.expected, self._listed.cure)
        return codes

    def _code(self, label: str, row: int) -> float:
        """Infinite for one that is not listed."""
        if self._listed:
            number = self._listed.number(label)
            return float(self._field.codes[int(number)]) if number >= 0 else np.inf if number < 0 else np.nan
        if label in self._no_label:
            return np.nan
        if len(self._first_spellings if self._similar != "different" else self._codes) > MOST_LABELS:
            raise InputError(f"it has over {MOST_LABELS:,} labels; if it is an id, take it out of [state]", row=row)
        label = unescaped(label)
        label = label if self._similar == "different" else self._first_spelling(canonical(label), row)
        try:
            return label_code(label)
        except ValueError as error:
            raise InputError(str(error), row=row) from None

    def _first_spelling(self, label: str, row: int) -> str:
        first = self._first_spellings.setdefault(likeness_of(label), label)
        if first != label and self._similar is None and not are_surely_one(label, first):
            raise _one_or_two(label, first, row, "label")
        return first


class TrajectoryLabels:
    """Turns labels into lanes. A whole number is the same lane, whether it is stored as text, a float or an integer."""

    def __init__(self, columns: ColumnMapping, textual: bool) -> None:
        self._similar, self._textual = columns.similar_labels, textual
        self._numbers = [np.empty(0, np.int64)]  # the labels that were plain numbers, in case 007 follows 7
        self._padded: dict[int, str] = {}
        self._missing_words: list[str] | None = (
            None if columns.missing is None else []
        )  # None until the labels show what NA is
        self._forget()

    def _forget(self) -> None:
        self._known, self._lanes = pa.array([], pa.string()), np.empty(0, np.int64)
        self._spellings: dict[str, str] = {}

    def __call__(self, cells: Cells) -> Array:
        cells = plain(cells)
        if cells.null_count or pa.types.is_floating(cells.type):
            refuse(as_numpy(cells.is_null(nan_is_null=True)), cells, "a trajectory's label", _FILLING)
        if pa.types.is_integer(cells.type) and not self._textual:
            return as_numpy(cells).astype(np.int64, copy=False)
        refuse([pa.types.is_nested(cells.type)], cells, "a trajectory's label")
        return by_distinct(cells, self._distinct_lanes)

    def are_blank(self, cells: Cells) -> Array:
        cells = plain(cells)
        return by_distinct(cells, self._blanks) if is_text(cells) else as_numpy(cells.is_null(nan_is_null=True))

    def _blanks(self, labels: Cells) -> Array:
        """NA is missing, but among other short capitals, such as EU and APAC, it is one more code."""
        lowered, words = pc.utf8_lower(labels := trimmed(labels)), self._missing_words
        if words is None:
            words = list(MISSING_WORDS)
            if pc.any(pc.equal(labels, "NA")).as_py():
                codes = pc.match_substring_regex(without(labels, ["NA", "NULL"]).drop_null(), "^[A-Z]{2,5}$")
                words = self._missing_words = [word for word in words if word != "na" or not pc.all(codes).as_py()]
        return as_numpy(without(lowered, words).is_null())

    def _distinct_lanes(self, cells: Cells) -> Array:
        if pa.types.is_fixed_size_binary(cells.type):  # UUIDs
            cells = pa.array([value.hex() for value in cells.to_pylist()], pa.string())
        if self._similar is None and cells.type in EXACT_BELOW:
            cure = f"a float or a spreadsheet may have rounded it, {_UNROUNDING}"
            refuse(_may_be_rounded(cells), cells, "a label with all its digits", cure)
        with suppress(pa.ArrowException):
            cells[:1].cast(pa.int64())  # failing on every cell would cost more than all the rest
            whole = cells.cast(pa.int64())
            if not is_text(cells) or whole.cast(pa.string()).equals(cells):
                return self._unpadded(as_numpy(whole))
        text = trimmed(cells.cast(pa.string()))
        refuse(as_numpy(text.is_null()), text, "a trajectory's label", _FILLING)
        cure = f"if that stands for no label, {_SKIPPING}; if it is a real one, add missing = []"
        refuse(self._blanks(text), text, "a trajectory's label", cure)
        if self._similar is None and may_hold(text, b".+"):
            floats = pc.if_else(pc.match_substring_regex(text, _AS_FLOAT), text, None).cast(pa.float64())
            rounded = as_numpy(pc.match_substring_regex(text, _ROUNDED)) | _may_be_rounded(floats)
            refuse(
                rounded, text, "a label with all its digits", f"a float or a spreadsheet has rounded it, {_UNROUNDING}"
            )
        known = len(self._padded)
        lanes = self._looked_up(text)
        if len(self._padded) > known:
            for number in np.intersect1d(list(self._padded)[known:], np.concatenate(self._numbers)).tolist():
                raise _one_or_two(self._padded[number], str(number), pc.index(text, self._padded[number]).as_py())
        return lanes

    def _unpadded(self, numbers: Array) -> Array:
        if self._similar is None:
            for row in np.flatnonzero(np.isin(numbers, list(self._padded))).tolist():
                raise _one_or_two(str(numbers[row]), self._padded[numbers[row]], row)
            self._numbers.append(numbers)
            if sum(map(len, self._numbers)) > 2 * len(self._numbers[0]):
                self._numbers = [as_numpy(pc.unique(np.concatenate(self._numbers)))]
        return numbers

    def _looked_up(self, text: Cells) -> Array:
        """Python sees each label only once, so long as it is remembered."""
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
        label = label if self._similar == "different" else canonical(label)
        spelling, loose = unicodedata.normalize("NFC", label), fold(label).rstrip(".")
        likeness = likeness_of(label)
        if ZERO_PADDED.fullmatch(loose):
            if self._similar is None:
                self._padded[int(loose)] = label
            loose = likeness if self._similar == "same" else loose
        if self._similar is None and (other := self._spellings.setdefault(likeness, spelling)) != spelling:
            if fold(other).rstrip(".\0").lstrip("0") != loose.rstrip(".\0").lstrip("0"):
                raise InputError(
                    f"{label!r} and {other!r} are one label in two encodings: save the file in one", row=row
                )
            raise _one_or_two(label, other, row)
        name = spelling if self._similar == "different" else loose
        return lane_id(int(name) if _WHOLE_NUMBER.fullmatch(name) else name)
