"""A sheet of an Excel or OpenDocument workbook. It is read whole, and its rows are numbered as the sheet shows them."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tdstream.errors import InputError
from tdstream.files.sources.grid import HEADER_ROWS, no_header, refuse_totals, without_blank_rows
from tdstream.files.sources.table import CellChunk, Table, TableRequest, chunk_rows, fold, opens, reading

logging.getLogger("fastexcel").addHandler(logging.NullHandler())  # it warns of every empty column


class _SheetHeader(NamedTuple):
    sheet: str
    names: list[str]
    skipped: int  # rows above the data


@opens(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", signature=b"\xd0\xcf\x11\xe0")
def open_workbook(path: Path, request: TableRequest) -> Table:
    import fastexcel

    with reading(path, fastexcel.FastExcelError, pa.ArrowException):
        book = fastexcel.read_excel(path.read_bytes())
        header = _chosen_sheet(book, request)
        sheet = book.load_sheet(header.sheet, header_row=None, skip_rows=header.skipped, schema_sample_rows=None)
        batch, errors = sheet.to_arrow_with_errors()
    columns, rows = without_blank_rows(batch.columns, header.skipped + 1 + np.arange(len(batch)))

    def chunks(names: list[str]) -> Iterator[CellChunk]:
        places = {header.names.index(name): name for name in names}
        for error in errors.errors if errors else ():
            if (name := places.get(error.position[1])) and "Error(" in error.detail and "(NA)" not in error.detail:
                raise InputError("the cell holds a formula's error", row=error.position[0] + 1, column=name)
        if len(rows):
            refuse_totals(columns[0], rows[-1])
        size = chunk_rows(len(names))
        for start in range(0, len(rows), size):
            cells = {name: columns[place].slice(start, size) for place, name in places.items()}
            yield CellChunk(cells, rows[start : start + size])

    return Table(header.names, len(rows), chunks)


def _chosen_sheet(book: Any, request: TableRequest) -> _SheetHeader:
    sheets = [name for name in book.sheet_names if fold(request.columns.table or name) == fold(name)]
    if not sheets:
        raise InputError(f"[columns] table names no sheet: the workbook has {', '.join(book.sheet_names)}")
    headers = [header for sheet in sheets if (header := _header(book, sheet, request))]
    best = max((request.merit(header.names) for header in headers), default=(0, 0))
    if not any(best):
        raise no_header(", ".join(headers[0].names) if headers else "", request)
    first, *rivals = (header for header in headers if request.merit(header.names) == best)
    if rivals:
        names = ", ".join(header.sheet for header in (first, *rivals))
        raise InputError(f'several sheets have these columns ({names}): add table = "{first.sheet}" to [columns]')
    return first


def _header(book: Any, sheet: str, request: TableRequest) -> _SheetHeader | None:
    """None for an empty sheet."""
    top = book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=HEADER_ROWS, dtypes="string").to_arrow()
    rows = [[(cell or "").strip() for cell in row.values()] for row in top.to_pylist()]
    if not (filled := [place for place, row in enumerate(rows) if any(row)]):
        return None
    if given := request.columns.header:
        if len(given) != top.num_columns:
            raise InputError(f"[columns] header has {len(given)} names, but {sheet} has {top.num_columns} columns")
        return _SheetHeader(sheet, given, filled[0] + (list(map(fold, rows[filled[0]])) == list(map(fold, given))))
    place = max(filled, key=lambda place: request.merit(rows[place]))
    return _SheetHeader(sheet, rows[place], place + 1)
