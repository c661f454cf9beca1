"""What text files and sheets have around their data: titles above the header, empty rows, and a row of totals."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.text import bytes_of
from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.sources.table import Cells, TableRequest

HEADER_ROWS = 100  # the header is among so many


def no_header(first: str, request: TableRequest) -> InputError:
    return InputError(
        f"no line near the top names the columns ({', '.join(request.named or ['state', 'reward'])}); the file starts"
        f' with {first[:80]!r}. Name its columns under [columns], or if it has no header add header = ["...", ...]'
    )


def without_blank_rows(columns: list[Cells], rows: Array) -> tuple[list[Cells], Array]:
    blank = np.ones(len(rows), bool)
    for column in columns:
        if column.type == pa.string():
            blank &= pc.binary_length(pc.ascii_trim_whitespace(column)).fill_null(0).to_numpy() == 0
        else:
            blank &= column.is_null().to_numpy(zero_copy_only=False)
        if not blank.any():
            return columns, rows
    return [column.filter(~blank) for column in columns], rows[~blank]


def refuse_totals(first_column: Cells, row: int) -> None:
    """Where its label is in a column that we do not read, or is a trajectory's, a row of totals would pass for data."""
    if last_cell(first_column).lower().strip(b" :") in (b"total", b"totals", b"grand total"):
        raise InputError("this is a row of totals: remove it", row=int(row))


def last_cell(column: Cells) -> bytes:
    cell = column[-1:].cast(pa.string())
    return b"" if cell.null_count else bytes_of(cell)
