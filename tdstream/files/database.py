"""DuckDB, which parses JSON and dates and sorts out of core. Users' text reaches it only as parameters."""

import glob
import os
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb

_MEMORY = "256MB"


def connect(spill: Path | None = None) -> "duckdb.DuckDBPyConnection":
    """With a `spill` folder, memory is bounded and the rest goes there."""
    connection = _started(str(spill)) if spill else _shared(os.getpid()).cursor()
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    if spill:
        connection.execute(f"SET threads = 2; SET memory_limit = '{_MEMORY}'")
    return connection


@cache
def _shared(_process: int) -> "duckdb.DuckDBPyConnection":
    """Starting a database takes longer than reading a small file. Its threads do not survive a fork."""
    return _started("")


def _started(spill: str) -> "duckdb.DuckDBPyConnection":
    import duckdb  # slow to load, and a well-ordered Parquet file never needs it

    return duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": spill})


def literal_path(path: Path) -> str:
    """DuckDB takes a path as a pattern or an address; this is the form that means just that file."""
    return glob.escape(str(path.absolute()))
