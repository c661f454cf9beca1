"""What a log's columns hold, for drafting a spec: numbers, labels, vectors, times or ids."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.numbers import UNIT, Numbers, decimal_marks, flags, width_of
from tdstream.data.arrow.text import as_numpy, is_blank, is_text, plain, trimmed, without
from tdstream.data.labels import LONGEST_LABEL, label_text
from tdstream.data.named import Field
from tdstream.errors import InputError
from tdstream.files.cells.clock import find_clock, time_of_day_or_nan
from tdstream.files.cells.labels import FieldLabels
from tdstream.files.parser import cell_of
from tdstream.files.sources.table import CellChunk, Cells, Table, loose
from tdstream.mapping import ColumnMapping

MOST_LISTED = 24
_ID_NAME = re.compile(r"(?i:(^|[ _./-])(id|uuid|guid|index|idx)$|^unnamed: \d+$|^__index_level)|[a-z]I[dD]$")
_NUMBERED_THING = re.compile(
    "customer|user|member|client|account|patient|team|player|employee|driver"
    "|store|shop|product|item|sku|machine|vehicle|zip|zipcode|postcode"
)
# By the words of a name: what is most often a code, what says that it is one, and what says that it is an amount.
_CODED_THING = re.compile(
    "region|branch|campaign|plan|country|county|province|city|district|zone|territory|market|site|location|warehouse"
    "|department|division|channel|segment|brand|vendor|supplier|merchant|carrier|route|device|platform|variant"
    f"|promotion|offer|language|currency|industry|occupation|{_NUMBERED_THING.pattern}"
)
_CODE_WORD = re.compile("code|cd|type|kind|category|class|status")
_AMOUNT_WORD = re.compile(
    "n|num|count|total|sum|mean|avg|max|min|per|in|on|at|to|since|with|age|tenure|day|week|month|year|hour"
    "|time|step|price|cost|amount|paid|spend|revenue|balance|score|rating|rank|level|size|length|quantity|qty|stock"
)
_TELLING_ROWS, _TELLING_TRAJECTORIES = 50, 50
_ROWS_FOR_MARKS = 200
_DIGITS = r"^[-+(]?\D{0,3}\d[\d.,' ]*([eE][-+]?\d+)?\D{0,3}$"
_BIN = r"^(\([^][(),]+,[^][(),]+\]|\[[^][(),]+,[^][(),]+\))$"  # as pandas and R write one: (0, 5] or [0, 5)
# A whole number behind a tag, or before one that is joined on. A unit follows its number, and a currency is no tag.
_TAGGED = r"^[^\d\p{Sc}]*[\pL#/_@№][^\d\p{Sc}]*\d+\D*$|^\d+[-/_#]\D*$"


class ColumnKinds:
    """Judges each column by its first cells that hold anything."""

    def __init__(self, table: Table, columns: ColumnMapping, names: list[str], trajectory: list[str]) -> None:
        self._table, self._columns, self._trajectory = table, columns, trajectory
        head = table.head(list(dict.fromkeys([*trajectory, *names])))
        self._stored_as_labels = {name for name, cells in head.cells.items() if pa.types.is_dictionary(cells.type)}
        self._head = self._cleaned(head)
        self._first = {name: _filled(self._head, name) for name in names}
        empty = [name for name in names if not len(self._first[name].rows)]
        for chunk in self._scan(empty) if empty else ():
            self._first |= {name: _filled(chunk, name) for name in empty if not len(self._first[name].rows)}
        samples = [self._cells(name)[:_ROWS_FOR_MARKS] for name in names]
        self._marks = columns.decimal or decimal_marks(samples, table.semicolons)

    def kind(self, name: str) -> Any:
        """As `[state]` would give it, with labels left open; or "empty", "time" or "text", which it cannot take."""
        cells = self._cells(name)
        if not len(cells):
            return "empty"
        if pa.types.is_temporal(cells.type):
            return "time"
        if _matches(cells[:100], _BIN).all():
            return "label"
        if (size := width_of(cells)) > 1 and self._are_numbers(cells, size):
            return {"size": size}
        if pa.types.is_nested(cells.type):
            return "number" if self._are_numbers(cells) else "text"
        if is_text(cells) and pc.max(pc.utf8_length(cells)).as_py() > LONGEST_LABEL:
            return "text"
        if name in self._stored_as_labels or cells.type == pa.bool_() or _matches(cells, r"^(true|false|0\d+)$").any():
            return "label"
        if self._are_numbers(cells):
            is_no_quantity = self.is_named_as_id(name) or _NUMBERED_THING.fullmatch(loose(name)) or self._is_code(name)
            return "label" if is_no_quantity and self.is_whole(name) else "number"
        if is_text(cells) and _are_times(cells):
            return "time"
        self._refuse_stray_text(name)
        return "label"

    def _is_code(self, name: str) -> bool:
        """Both its name and its values say so."""
        *before, last = _words(name)
        if last in ("no", "nr", "number") and before and _CODED_THING.fullmatch(before[-1]):
            *before, last = before
        is_thing = _CODED_THING.fullmatch(last) and not any(map(_AMOUNT_WORD.fullmatch, before))
        is_named = _CODE_WORD.fullmatch(last) or (is_thing and (not before or self.distinct(name) <= MOST_LISTED))
        return bool(is_named) and self._has_values_of_codes(name)

    def may_be_code(self, name: str) -> bool:
        """For a column of numbers: its values allow it, and its name is not that of an amount."""
        words = _words(name)
        is_amount = any(_AMOUNT_WORD.fullmatch(word) or re.search("[^su]s$", word) for word in words)
        is_likely = 2 < self.distinct(name) <= MOST_LISTED or any(map(_CODED_THING.fullmatch, words))
        return is_likely and not is_amount and self._has_values_of_codes(name)

    def _has_values_of_codes(self, name: str) -> bool:
        """Whole numbers that recur. None is negative, but for a -1 that stands for no label."""
        cells = self._cells(name)
        recur = len(cells) < _TELLING_ROWS or 2 * self.distinct(name) <= len(cells)
        return recur and self.is_whole(name) and bool(Numbers(self._marks)(cells).min() >= -1)

    def is_whole(self, name: str) -> bool:
        with suppress(InputError):
            return bool(np.all(Numbers(self._marks)(self._cells(name)) % 1 == 0))
        return False

    def is_flag(self, name: str) -> bool:
        with suppress(InputError, pa.ArrowException):
            flags(self._cells(name))
            return len(self._cells(name)) > 0
        return False

    def is_named_as_id(self, name: str) -> bool:
        return bool(_ID_NAME.search(name))

    def distinct(self, name: str) -> int:
        return int(pc.count_distinct(self._cells(name)).as_py())

    def counts_rows(self, name: str) -> bool:
        values = Numbers(self._marks).vectors(self._cells(name), 1)[:, 0]
        return len(values) >= _TELLING_ROWS and bool(np.all(np.diff(values) == 1))

    def tells_apart(self, name: str) -> str | None:
        """What a column of labels has a label for each of, if it is an id."""
        rows, labels = len(self._cells(name)), self.distinct(name)
        if rows >= _TELLING_ROWS and labels > 0.99 * rows:
            return "row"
        if not self._trajectory or labels < _TELLING_TRAJECTORIES:
            return None
        head = pa.table(self._head.cells)
        lanes, pairs = (len(head.group_by(self._trajectory + more).aggregate([])) for more in ([], [name]))
        return "trajectory" if labels == lanes == pairs else None

    def few_labels(self, groups: dict[str, list[str]], most: int, ended: list[str]) -> dict[str, list[str]]:
        """All the labels in each group of columns that has at most so many, by a pass over the whole log.

        A group's second column is a next state, which counts for nothing where the flag `ended` is set.
        """
        groups = {key: names for key, names in groups.items() if self.distinct(names[0]) <= 2 * most}
        readers = {key: FieldLabels(Field(key, True), self._columns, None, False) for key in groups}
        found: dict[str, set[str | None]] = {key: {None} for key in groups}
        wanted = [name for names in groups.values() for name in names]
        for chunk in self._scan(wanted + ended) if groups else ():
            live = np.ones(len(chunk.rows), bool)
            for name in ended:
                with cell_of(name, chunk.rows):
                    live = ~flags(chunk.cells[name])
            for key in list(found):
                for place, name in enumerate(groups[key]):
                    with cell_of(name, chunk.rows):
                        codes = readers[key](pc.if_else(live, chunk.cells[name], None) if place else chunk.cells[name])
                    found[key].update(map(label_text, np.unique(codes)[: most + 2].tolist()))
                if len(found[key]) > most + 1:
                    del found[key]
        return {key: sorted(filter(None, labels), key=_reading_order) for key, labels in found.items()}

    def _cells(self, name: str) -> Cells:
        return self._first[name].cells[name]

    def _scan(self, names: list[str]) -> Iterator[CellChunk]:
        return map(self._cleaned, self._table.scan(list(dict.fromkeys(names))))

    def _cleaned(self, chunk: CellChunk) -> CellChunk:
        words = self._columns.missing
        cells = {name: without(plain(each), words) if words else plain(each) for name, each in chunk.cells.items()}
        return CellChunk(cells, chunk.rows)

    def _are_numbers(self, cells: Cells, size: int = 1) -> bool:
        with suppress(InputError, pa.ArrowException):
            Numbers(self._marks).vectors(cells, size)
            return True
        return False

    def _refuse_stray_text(self, name: str) -> None:
        """Many numbers and a little text are a column of numbers with a fault, not labels."""
        cells = self._cells(name)
        distinct = pc.unique(cells)
        numeric = _matches(distinct, _DIGITS) & ~_matches(distinct, r"^[a-z]{1,2}\d|\d[a-z]{1,2}$")
        numeric &= ~_matches(distinct, _TAGGED) | _matches(distinct, rf"^({UNIT}) ?\d|\d-$")
        has_fractions = _matches(distinct, r"\d[.,]\d").any()
        if numeric.mean() > 0.5 and (numeric.sum() > MOST_LISTED or has_fractions):
            try:
                with cell_of(name, self._first[name].rows):
                    Numbers(self._marks)(cells)
            except InputError as error:
                cure = 'List any word for a missing number under missing; if these are labels, give the kind "label"'
                raise InputError(f"{error.problem}. {cure}", row=error.row, column=name) from None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)] or [name]


def _filled(chunk: CellChunk, name: str) -> CellChunk:
    kept = ~is_blank(chunk.cells[name])
    return CellChunk({name: chunk.cells[name].filter(kept)}, chunk.rows[kept])


def _matches(cells: Cells, pattern: str) -> Any:
    if not is_text(cells):
        return np.zeros(len(cells), bool)
    return as_numpy(pc.match_substring_regex(trimmed(cells), pattern, ignore_case=True).fill_null(False))


def _are_times(text: Cells) -> bool:
    if _matches(text[:100], r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}").all():  # even if day and month cannot be told apart
        return True
    with suppress(InputError, pa.ArrowException):
        is_hour = np.isfinite(time_of_day_or_nan(text[:100])).all()
        return bool(is_hour or find_clock(text[:100], (), ColumnMapping(), ".").is_dated)
    return False


def _reading_order(label: str) -> tuple[int, int, str]:
    return (0, int(label), "") if re.fullmatch(r"-?\d{1,15}", label) else (1, 0, label)
