"""Reads the states of a query as the cells of the fitted log were read.

Most of it works on the normal form, so it also serves states that were checked elsewhere, as over HTTP. It changes
nothing the second time. What the model has learned as it stands, as a writer may have sent it, stays as it is.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import numpy as np

from tdstream.data import words
from tdstream.data.labels import is_missing, label_code, label_text
from tdstream.data.named import Field
from tdstream.data.numbers import LARGEST, Array, Floats
from tdstream.data.schema import Schema, StateCheck
from tdstream.errors import InputError

_FEW_ROWS = 64  # so few are quicker in a set than sorted


class Spelling:
    """`columns` is the log's `[columns]`. `labels` has the model's own, by place, and `extremes` its range of states.

    With `doubts_marks`, nothing is known of the log's decimal mark but what `columns` says.
    """

    def __init__(
        self,
        schema: Schema,
        columns: Mapping[str, Any],
        labels: Mapping[int, list[Any]],
        extremes: tuple[Floats, Floats] | None,
        doubts_marks: bool,
    ) -> None:
        self._schema, self._columns, self._labels, self._doubts_marks = schema, columns, labels, doubts_marks
        self._missing = frozenset(columns.get("missing") or ())
        self._missing_numbers = set(words.numbers_in(self._missing))
        stand_in = (columns.get("blank") or {}).get("state")
        self._stand_in = None if stand_in == "skip" else stand_in
        owners = schema.named.owners if schema.named else []
        self._known = {
            place: set(map(label_code, labels.get(place, ())))
            for place, field in enumerate(owners)
            if field.is_label and not field.labels
        }
        self._is_number = np.array([not field.is_label for field in owners] or [schema.states is None] * schema.width)
        # Each has a number for each place, and NaN where it does not apply.
        self._placeholders = [
            np.where(self._is_number & np.all(np.array(extremes or [[np.nan]]) != number, axis=0), number, np.nan)
            for spelled in self._missing_numbers
            for number in {spelled, float(np.float32(np.clip(spelled, -3e38, 3e38)))}
            if self._is_number.any() and abs(number) <= LARGEST
        ]

    def checked(self, states: Any, also: StateCheck) -> Array:
        """As `Schema.check_states`."""
        schema, names, checked = self._schema, self._columns.get("state") or (), None
        try:  # noqa: SIM105 (a query of one state would notice the cost)
            checked = schema.check_states(states, None, names)
        except InputError:
            pass
        if checked is None:
            checked = schema.check_states(states, None, names, self._read)
        if schema.states is None:
            checked = self._with_blanks(self.with_known_labels(checked))
        also(checked.reshape(len(checked), schema.width), "state")
        return checked

    def with_known_labels(self, states: Floats) -> Floats:
        """Checked states, with each open label in the spelling that the model has, or missing."""
        for place, known in self._known.items():
            codes = states[:, place]
            unknown = set((codes if len(codes) <= _FEW_ROWS else np.unique(codes)).tolist()) - known
            pairs = ((code, self._code_meant(code, place)) for code in unknown if code == code)
            if changes := sorted(pair for pair in pairs if pair[0] != pair[1]):
                (old, new), states = np.transpose(changes), states.copy()
                rows = np.isin(codes, old)
                states[rows, place] = new[np.searchsorted(old, codes[rows])]
        return states

    def _code_meant(self, code: float, place: int) -> float:
        label, similar = str(label_text(code)).strip(words.PADDING), self._columns.get("similar_labels")
        if self._is_blank(label) or (label in words.NO_LABEL and self._columns.get("missing") is None):
            return np.nan
        label = words.unescaped(label)
        label = label if similar == "different" else words.canonical(label)
        if similar == "same" or (similar is None and not label.isascii()):
            known = self._by_likeness[place].get(words.likeness_of(label))
            label = known if known and (similar == "same" or words.are_surely_one(label, known)) else label
        return label_code(label)

    @cached_property
    def _by_likeness(self) -> dict[int, dict[str, str]]:
        texts = {
            place: [str(each) for each in self._labels.get(place, ()) if each is not None] for place in self._known
        }
        return {place: {words.likeness_of(label): label for label in each[::-1]} for place, each in texts.items()}

    def _is_blank(self, text: str) -> bool:
        """Whether it is empty, or `missing` lists it."""
        is_number = self._missing_numbers and re.match(words.PLAIN_NUMBER, text)
        return (
            not text or text in self._missing or bool(is_number and self._missing_numbers & {*words.numbers_in([text])})
        )

    def _with_blanks(self, states: Floats) -> Floats:
        for numbers in self._placeholders:
            if (blank := states == numbers).any():
                if not self._schema.named and self._stand_in is None:
                    row, place = np.argwhere(blank)[0]
                    problem = f"{states[row, place]:g} is listed as missing, and no state with a gap has a value"
                    raise InputError(problem, row=int(row), column="state")
                states = np.where(blank, np.nan, states)
        if isinstance(self._stand_in, int | float):
            return np.where(np.isnan(states) & self._is_number, self._stand_in, states)
        return states

    def _read(self, field: Field | None, cells: Array) -> Array:
        """A column that may be refused as it stands. What cannot be read stays, for the check to name it."""
        if field:
            return self._read_labels(field, cells) if field.is_label else self._read_numbers(field, cells, "state.")
        schema = self._schema
        whole = Field("state", labels=schema.labels, size=schema.width if schema.width > 1 else None)
        if schema.labels:
            cells = self._read_labels(whole, cells)
        else:
            cells = self._read_numbers(whole, cells[:, 0] if cells.shape[1:] == (1,) else cells, "")
        if self._stand_in is None:
            return cells
        blank = np.reshape([is_missing(cell) or self._is_blank(str(cell)) for cell in cells.flat], cells.shape)
        return np.where(blank, self._stand_in, cells.astype(object))

    def _read_labels(self, field: Field, cells: Array) -> Array:
        if cells.dtype.kind in "mM":
            return cells
        listed = words.ListedLabels(labels := field.labels or ())
        known = self._known[self._schema.named.places[field.name].start] if self._schema.named and not labels else ()

        @cache
        def label_of(text: str) -> str | None:
            if not labels:  # such as 1.5 or a pandas Interval, which the log's reader took by its text
                return text if label_code(text) in known else None
            number = np.nan if self._is_blank(text := text.strip(words.PADDING)) else listed.number(text)
            return labels[int(number)] if number >= 0 else None if number < 0 else ""

        def read(cell: Any) -> Any:
            with suppress(ValueError):
                if not is_missing(cell) and (label := label_of(str(cell))) is not None:
                    return label or None
            return cell

        return np.fromiter(map(read, cells.flat), object, cells.size).reshape(cells.shape)

    def _read_numbers(self, field: Field, cells: Array, prefix: str) -> Array:
        if cells.dtype.kind not in "OUT":
            return cells
        read = cells.astype(object).reshape(-1)
        places = np.flatnonzero([isinstance(cell, str) for cell in read])
        texts = [text.strip(words.PADDING) for text in read[places]]
        is_blank = cache(lambda text: self._is_blank(text) or text.lower() in words.MISSING_WORDS)
        blank = np.array(list(map(is_blank, texts)), bool)
        read[places[blank]] = np.nan
        if blank.all():
            return read.reshape(cells.shape)
        places, texts = places[~blank], [text for text in texts if not is_blank(text)]
        are_lists = bool(field.size and cells.ndim < 2 and texts[0][0] in "[(")
        try:
            numbers = self._numbers_of(texts, field.width if are_lists else 1)
        except InputError as error:
            row = int(places[error.row or 0]) // (1 if are_lists else field.width)
            raise InputError(error.problem, row=row, column=prefix + field.name) from None
        read = np.repeat(read[:, None], numbers.shape[1], axis=1)
        read[places] = numbers
        return read if are_lists else read.reshape(cells.shape)

    def _numbers_of(self, texts: list[str], width: int) -> Floats:
        try:
            import pyarrow as pa

            from tdstream.data.arrow.numbers import Numbers, decimal_marks
        except ImportError:
            raise InputError(f"expected a number, got {texts[0]!r:.60}: text is read only with PyArrow") from None
        cells, columns = pa.array([text.encode(errors="replace") for text in texts], pa.string()), self._columns
        marks = columns.get("decimal") or decimal_marks([cells], self._doubts_marks, columns.get("likely_decimal"))
        return Numbers(marks).vectors(cells, width)
