"""Labels as numbers, so that a named state is a row of floats like any other.

A whole number is its own code. Other text is hashed, so every process agrees without asking. A missing label is NaN.
"""

from __future__ import annotations

import hashlib
import re
from typing import Any

import numpy as np

from tdstream.data.digests import mixed
from tdstream.data.numbers import Array, Floats
from tdstream.errors import InputError

MOST_LABELS = 200_000  # in one column
LONGEST_LABEL = 256
FIRST_HASH = 2**52  # a float holds every whole number up to twice this

_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,14})(\.0+)?")
_CODE = re.compile(r"[0-9]{16}")
_MOST_REMEMBERED = 5 * MOST_LABELS
# A hash cannot be undone, so the process remembers the labels that it has met. Only names depend on this, no value.
_codes: dict[str, float] = {}
_texts: dict[float, str] = {}


def is_missing(value: Any) -> bool:
    """By name, since pandas may not be installed."""
    is_nan = isinstance(value, float | np.floating) and value != value
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def label_code(label: Any) -> float:
    """Raises ValueError for what cannot be a label."""
    if isinstance(label, str):
        return _codes.get(label) or _text_code(label)
    if is_missing(label):
        return np.nan
    if isinstance(label, bool | np.bool_):
        return label_code(str(label))
    if isinstance(label, int | np.integer) or (isinstance(label, float | np.floating) and label.is_integer()):
        return _text_code(str(int(label)))
    raise ValueError(f"expected a label, which is text or a whole number, got {label!r:.60}")


def _text_code(label: str) -> float:
    if not (text := label.strip()):
        return np.nan
    # The second kind is a code, as `label_text` shows a label that its process has never met.
    if _WHOLE.fullmatch(text) or (_CODE.fullmatch(text) and FIRST_HASH <= int(text) < 2 * FIRST_HASH):
        return float(text)
    if len(label) > LONGEST_LABEL:
        raise ValueError(f"a label has at most {LONGEST_LABEL} characters, and {label[:40]!r}... has {len(label):,}")
    text = text.lower() if text.lower() in ("true", "false") else text  # each tool spells these its own way
    digest = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).digest()
    code = float(FIRST_HASH + int.from_bytes(digest, "little") % FIRST_HASH)
    if len(_codes) >= _MOST_REMEMBERED:
        _codes.clear()
        _texts.clear()
    _codes[label], _texts[code] = code, text
    return code


def label_text(code: float) -> str | None:
    """The inverse of `label_code`. A label that this process has never met is shown by its code."""
    return None if code != code else _texts.get(code) or str(int(code))


def label_codes(labels: Array, column: str) -> Floats:
    if labels.dtype.kind in "iuf" and are_codes(labels, 10**15).all():
        return labels.astype(np.float64)
    if labels.dtype.kind in "mM" and len(labels):
        raise InputError("expected labels, got times: give each as the text that the log had", row=0, column=column)
    listed = labels.tolist()
    try:
        codes = {label: label_code(label) for label in set(listed)}
        return np.fromiter(map(codes.__getitem__, listed), np.float64, len(listed))
    except (ValueError, TypeError):
        for row, label in enumerate(listed):
            try:
                label_code(label)
            except ValueError as error:
                raise InputError(str(error), row=row, column=column) from None
        raise


def label_texts(codes: Floats) -> Array:
    distinct, places = np.unique(codes, return_inverse=True)
    return np.array([label_text(code) for code in distinct.tolist()], object)[places]


def are_codes(values: Array, limit: float = 2 * FIRST_HASH) -> Array:
    return np.asarray((values != values) | ((np.abs(values) < limit) & (values == np.round(values))))


def cell_codes(columns: Floats) -> Floats:
    """One code for each row's combination of labels or whole numbers."""
    bits = np.zeros(len(columns), np.uint64)
    for column in columns.T:
        bits = mixed(bits ^ np.where(column == column, column + 0.0, 0.5).view(np.uint64))
    return (bits >> np.uint64(12)).astype(np.float64)


class Vocabulary:
    """Finds codes in a list of them, which may hold NaN."""

    def __init__(self, codes: Floats) -> None:
        self.codes, self._order = codes, np.argsort(codes).astype(np.int32)
        self._sorted = codes[self._order]

    @staticmethod
    def of(labels: list[Any] | None) -> Vocabulary:
        return Vocabulary(np.array([label_code(label) for label in labels or ()]))

    def __len__(self) -> int:
        return len(self.codes)

    def places(self, codes: Floats) -> Array:
        """One past the last for a code that is not listed."""
        if not len(self):
            return np.zeros(len(codes), np.int32)
        ranks = np.searchsorted(self._sorted, codes).clip(max=len(self) - 1)
        found = self._sorted[ranks]
        return np.where((found == codes) | ((found != found) & (codes != codes)), self._order[ranks], len(self))
