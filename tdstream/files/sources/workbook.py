"""A sheet of an Excel or OpenDocument workbook. It is read whole, and its rows are numbered as the sheet shows them."""

import logging
import re
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from tdstream.data.words import fold
from tdstream.errors import InputError
from tdstream.files.sources.grid import HEADER_ROWS, no_header, refuse_totals, without_blank_rows
from tdstream.files.sources.table import CellChunk, Table, TableRequest, chunk_rows, opens, reading

logging.getLogger("fastexcel").addHandler(logging.NullHandler())  # it warns of every empty column

_PIECE_BYTES = 1 << 20
_CELL = b'<c r="'
_FORMULA = re.compile(_CELL + rb'([A-Z]+)(\d+)"[^>]*><f\b(?:[^>]*/>|[^<]*</f>)(?:<v>([^<]*))?')


class _SheetHeader(NamedTuple):
    sheet: str
    names: list[str]
    skipped: int  # rows above the data
    top: list[list[str]]  # the sheet's first rows that hold anything


@opens(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", signature=b"\xd0\xcf\x11\xe0")
def open_workbook(path: Path, request: TableRequest) -> Table:
    import fastexcel

    with reading(path, fastexcel.FastExcelError, pa.ArrowException), ThreadPoolExecutor(1, "tdstream-read") as pool:
        book = fastexcel.read_excel(path.read_bytes())
        header = _chosen_sheet(book, request)
        search = pool.submit(_uncalculated, path, header)  # it takes almost as long as loading the sheet
        sheet = book.load_sheet(header.sheet, header_row=None, skip_rows=header.skipped, schema_sample_rows=None)
        batch, errors = sheet.to_arrow_with_errors()
    with reading(path, zipfile.BadZipFile, KeyError, ElementTree.ParseError):
        uncalculated = search.result()
    columns, rows = without_blank_rows(batch.columns, header.skipped + 1 + np.arange(len(batch)))

    def chunks(names: list[str]) -> Iterator[CellChunk]:
        places = {header.names.index(name): name for name in names}
        for error in errors.errors if errors else ():
            if (name := places.get(error.position[1])) and "Error(" in error.detail and "(NA)" not in error.detail:
                raise InputError("the cell holds a formula's error", row=error.position[0] + 1, column=name)
        for place, name in places.items():
            if row := uncalculated.get(sheet.selected_columns[place].absolute_index):
                cure = (
                    "open the workbook in a spreadsheet, recalculate and save it, or write values in place of formulas"
                )
                raise InputError(f"the cell holds a formula that was never calculated: {cure}", row=row, column=name)
        if len(rows):
            refuse_totals(columns[0], rows[-1])
        size = chunk_rows(len(names))
        for start in range(0, len(rows), size):
            cells = {name: columns[place].slice(start, size) for place, name in places.items()}
            yield CellChunk(cells, rows[start : start + size])

    return Table(header.names, len(rows), chunks)


def _uncalculated(path: Path, header: _SheetHeader) -> dict[int, int]:
    """By column, the first row of formulas that all have 0 or nothing for a result, as libraries write them in xlsx."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist() or b"fullCalcOnLoad" not in (
            book := archive.read("xl/workbook.xml")
        ):
            return {}
        sheets = {item.get("name"): item.attrib for item in ElementTree.fromstring(book).iterfind(".//{*}sheet")}
        (link,) = (value for key, value in sheets[header.sheet].items() if key.endswith("}id"))
        parts = {
            item.get("Id"): item.attrib["Target"]
            for item in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        }
        first: dict[int, int] = {}
        calculated = set()
        for letters, row, result in _formulas(archive.open("xl/" + parts[link].removeprefix("/xl/"))):
            column = sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1
            if result not in (b"", b"0"):
                calculated.add(column)
            elif int(row) > header.skipped:
                first.setdefault(column, int(row))
    return {column: row for column, row in first.items() if column not in calculated}


def _formulas(sheet: IO[bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
    """Each one's column, row and result. The sheet's text is many times the size of the file, so it comes in pieces."""
    rest, has_any = b"", False
    with sheet:
        while text := rest + (piece := sheet.read(_PIECE_BYTES)):
            last = text.rfind(_CELL)  # it may be cut, and so may the start of the next
            end = len(text) if not piece else last if last >= 0 else max(0, len(text) - len(_CELL))
            has_any = has_any or b"</f>" in text  # a formula that others share comes before them
            yield from _FORMULA.findall(text, 0, end) if has_any else ()
            rest = text[end:]


def _chosen_sheet(book: Any, request: TableRequest) -> _SheetHeader:
    sheets = [name for name in book.sheet_names if fold(request.columns.table or name) == fold(name)]
    if not sheets:
        raise InputError(f"[columns] table names no sheet: the workbook has {', '.join(book.sheet_names)}")
    headers = [header for sheet in sheets if (header := _header(book, sheet, request))]
    best = max((request.merit(header.names) for header in headers), default=(0, 0))
    if not any(best) and not (request.takes_any_header and headers):
        raise no_header(", ".join(headers[0].names) if headers else "", request)
    first, *rivals = (header for header in headers if request.merit(header.names) == best)
    if rivals:
        names = ", ".join(header.sheet for header in (first, *rivals))
        raise InputError(f'several sheets have these columns ({names}): add table = "{first.sheet}" to [columns]')
    for other in headers:
        if other is not first and _may_continue(first, other):
            raise InputError(
                f"the sheet {other.sheet} may continue {first.sheet}: put all the rows in one sheet, or add table ="
                f' "{first.sheet}" to [columns] to read only that'
            )
    return first


def _may_continue(log: _SheetHeader, other: _SheetHeader) -> bool:
    """It is as wide, and has most of the same names, or starts with a row that has numbers where the log has them."""
    if len(other.names) != len(log.names):
        return False
    numbers = [[bool(re.match(r"-?\d", cell)) for cell in row] for row in (other.top[0], *log.top)]
    same_names = sum(name == own != "" for name, own in zip(other.names, log.names, strict=True))
    return (any(numbers[0]) and numbers[0] in numbers[1:]) or same_names >= max(2, len(log.names) - 1)


def _header(book: Any, sheet: str, request: TableRequest) -> _SheetHeader | None:
    """None for an empty sheet."""
    top = book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=HEADER_ROWS, dtypes="string").to_arrow()
    rows = [[(cell or "").strip() for cell in row.values()] for row in top.to_pylist()]
    if not (filled := [place for place, row in enumerate(rows) if any(row)]):
        return None
    kept = [rows[place] for place in filled]
    if given := request.columns.header:
        if len(given) != top.num_columns:
            raise InputError(f"[columns] header has {len(given)} names, but {sheet} has {top.num_columns} columns")
        return _SheetHeader(
            sheet, given, filled[0] + (list(map(fold, rows[filled[0]])) == list(map(fold, given))), kept
        )
    place = max(filled, key=lambda place: (request.merit(rows[place]), sum(map(bool, rows[place]))))
    return _SheetHeader(sheet, rows[place], place + 1, kept)
