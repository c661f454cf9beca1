"""Files and data frames of every supported kind, opened as a `Table`. Each module here registers its suffixes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tdstream.files.sources import arrays, columnar, containers, delimited, episodic, records, workbook  # noqa: F401
from tdstream.files.sources.table import Table, TableRequest


def open_table(source: Any, request: TableRequest) -> Table:
    """A path, a list of paths, a dict of arrays or a data frame. The path - is standard input."""
    paths = source if isinstance(source, list | tuple) else [source]
    if paths and all(isinstance(path, str | os.PathLike) for path in paths):
        return containers.open_paths([Path(path).expanduser() for path in paths], request)
    if isinstance(source, Mapping):
        return arrays.from_mapping(source, request)
    return columnar.from_frame(source)
