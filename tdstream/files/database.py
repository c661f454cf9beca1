"""DuckDB, which parses JSON and dates and sorts out of core. Users' text reaches it only as parameters."""

import glob
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import duckdb

_MEMORY = "256MB"


def connect(spill: Path | None = None) -> "duckdb.DuckDBPyConnection":
    """With a `spill` folder, memory is bounded and the rest goes there."""
    import duckdb  # slow to load, and a well-ordered Parquet or CSV file never needs it

    connection = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": str(spill or "")})
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    if spill:
        connection.execute(f"SET threads = 2; SET memory_limit = '{_MEMORY}'")
    return connection


def literal_path(path: Path) -> str:
    """DuckDB takes a path as a pattern or an address; this is the form that means just that file."""
    return glob.escape(str(path.absolute()))
