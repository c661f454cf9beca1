"""From paths to one table: picks each file's source, and unpacks lists, folders, zip files and standard input."""

import json
import shutil
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from tdstream.data.words import fold
from tdstream.errors import InputError
from tdstream.files.sources.episodic import open_minari
from tdstream.files.sources.series import arranged, name_order
from tdstream.files.sources.table import (
    FILE_COLUMN,
    OPENERS,
    PART_ROWS,
    SIGNATURES,
    CellChunk,
    Table,
    TableRequest,
    in_file,
    opens,
    reading,
)
from tdstream.files.sources.text import DAMAGE, DECOMPRESSORS, open_bytes

_PICKLE = "a pickle, which could run code and is never loaded: load it yourself, and save its arrays with numpy.savez"
_UNREAD = {
    (".pkl", ".pickle", ".joblib", ".pt", ".pth", ".msh"): _PICKLE,
    (".npy",): "a single NumPy array, with no column names: save named arrays with numpy.savez",
    (".sqlite", ".sqlite3"): "an SQLite database: export a table with sqlite3 -header -csv FILE 'SELECT * FROM NAME'",
    (".duckdb",): "a DuckDB database: export a table with COPY NAME TO 'log.parquet'",
    (".numbers",): "an Apple Numbers document: export it as CSV or xlsx",
    (".rds", ".rda", ".rdata"): "an R data file: save the table with write.csv",
    (".mat",): "a MATLAB file: save the table with writetable",
    (".sav", ".dta", ".sas7bdat"): "an SPSS, Stata or SAS file: export it as CSV",
    (".orc", ".avro"): "an ORC or Avro file: convert it to Parquet",
    (".tfrecord", ".tfrecords"): "a TensorFlow record file: save its steps as Parquet or npz",
    (".tar", ".tgz", ".7z", ".rar"): "an archive other than zip: unpack it, and name the folder",
    (".pdf", ".html", ".htm", ".xml", ".docx"): "a document: save its table as CSV",
}
_REFUSALS = {suffix: refusal for suffixes, refusal in _UNREAD.items() for suffix in suffixes}
_OTHER_SIGNATURES = {
    b"SQLite format 3": ".sqlite",
    b"\x93NUMPY": ".npy",
    b"%PDF-": ".pdf",
    b"[{": ".json",
    b"[\n": ".json",
    b"\x1f\x8b": ".gz",
    b"\x28\xb5\x2f\xfd": ".zst",
} | {bytes([0x80, protocol]): ".pkl" for protocol in range(2, 6)}
# These keep a log of which files count, and files that no longer do.
_TABLE_FORMATS = {"_delta_log": "a Delta Lake", ".hoodie": "an Apache Hudi", "metadata/*.metadata.json": "an Iceberg"}
_STREAMED = (".csv", ".json")  # sources that read a compressed file as it is


class _Part(NamedTuple):
    """`constants` are columns that the path gives: its name, and partitions such as day=2024-01-31."""

    table: Table
    constants: dict[str, str | None]


def open_paths(paths: list[Path], request: TableRequest) -> Table:
    if len(paths) == 1:
        return _open_path(paths[0], request)
    paths = [file for path in paths for file in (_log_files(path, request) if path.is_dir() else [path])]
    if twice := [path for path, count in Counter(map(Path.resolve, paths)).items() if count > 1]:
        raise InputError(f"{twice[0]} is named twice, and would count twice")
    withdrawn = {folder / name for folder in {path.parent for path in paths} for name in _withdrawn(folder)}
    if stale := withdrawn.intersection(paths):
        raise InputError(f"{min(stale)} is a part that Databricks removed or never committed: name its folder instead")
    return _joined({path.as_posix(): path for path in paths}, request)


def _open_path(path: Path, request: TableRequest) -> Table:
    if str(path) == "-":
        path = _copied(sys.stdin.buffer, request.scratch() / "standard input")
    elif path.is_dir():
        return _open_folder(path, request)
    elif not path.exists():
        raise InputError(f"{path} does not exist")
    elif not path.is_file():  # a pipe can be read only once
        with reading(path, OSError), path.open("rb") as pipe:
            path = _copied(pipe, request.scratch() / path.name)
    if not path.stat().st_size:
        raise InputError(f"{path.name} is empty")
    kind = _kind(path)
    if kind in _REFUSALS:
        raise InputError(f"{path.name} is {_REFUSALS[kind]}")
    if kind in DECOMPRESSORS or (path.suffix.lower() in DECOMPRESSORS and _family(kind) not in _STREAMED):
        with reading(path, *DAMAGE), DECOMPRESSORS.get(kind, open_bytes)(path) as file:
            return _open_path(_copied(file, request.scratch() / path.stem), request)
    return OPENERS[kind](path, request)


def _copied(file: IO[bytes], path: Path) -> Path:
    with path.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    return path


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path).suffix.lower()


def _family(suffix: str) -> str:
    """The first of the suffixes that share a source."""
    return next(other for other, opener in OPENERS.items() if opener is OPENERS[suffix])


def _kind(path: Path) -> str:
    """The suffix, if it tells. Text goes by any name, so there the first bytes decide."""
    suffix = _suffix(path)
    if suffix in _REFUSALS or (suffix in OPENERS and _family(suffix) != ".csv"):
        return suffix
    with reading(path, *DAMAGE), open_bytes(path) as file:
        start = file.read(16)
    return next((kind for mark, kind in (SIGNATURES | _OTHER_SIGNATURES).items() if start.startswith(mark)), ".csv")


@opens(".zip", signature=b"PK\x03\x04")
def open_zip(path: Path, request: TableRequest) -> Table:
    with (
        reading(path, zipfile.BadZipFile, RuntimeError, NotImplementedError, *DAMAGE),
        zipfile.ZipFile(path) as archive,
    ):
        names = archive.namelist()
        if {"[Content_Types].xml", "mimetype"}.intersection(names):
            return OPENERS[".xlsx"](path, request)
        if names and all(name.endswith(".npy") for name in names):
            return OPENERS[".npz"](path, request)
        folder = request.scratch() / path.name
        folder.mkdir()
        if sum(member.file_size for member in archive.infolist()) > shutil.disk_usage(folder).free:
            raise InputError(f"there is no room to unpack {path.name} under {folder.parents[2]}: set TMPDIR")
        archive.extractall(folder)
    return _open_folder(folder, request)


def _open_folder(folder: Path, request: TableRequest) -> Table:
    visible = [path for path in folder.iterdir() if not _is_hidden(path.name)]
    for candidate in [folder, *(visible if len(visible) == 1 and visible[0].is_dir() else [])]:
        if minari := open_minari(candidate, request):
            return minari
    files = _log_files(folder, request)
    if len(files) == 1 and "=" not in str(files[0].relative_to(folder)):
        return _open_path(files[0], request)
    return _joined({path.relative_to(folder).as_posix(): path for path in files}, request)


def _log_files(folder: Path, request: TableRequest) -> list[Path]:
    """All the files of the one kind that holds the log. Those of other kinds, such as settings, are passed over."""
    for above in folder.resolve().parents:
        _refuse_table_format(above)
    files = sorted(_files_under(folder, set()), key=lambda path: name_order(path.as_posix()))
    families: dict[str, list[Path]] = {}
    for path in files:
        # Text goes by any name, so a file with a strange one counts if it has the log's columns.
        if _suffix(path) in OPENERS or _holds_a_log(path, request):
            families.setdefault(_family(kind) if (kind := _kind(path)) in OPENERS else kind, []).append(path)
    logs = [paths for paths in families.values() if len(families) == 1 or any(_holds_a_log(p, request) for p in paths)]
    if len(logs) > 1:
        examples = " and ".join(str(paths[0].relative_to(folder)) for paths in logs)
        raise InputError(f"{folder.name} holds logs of several kinds, such as {examples}: name the files to read")
    chosen = logs[0] if logs else next(iter(families.values()), files)
    if not chosen:
        raise InputError(f"{folder.name} holds no files")
    return chosen


def _is_hidden(name: str) -> bool:
    """Such as _SUCCESS, .DS_Store, __MACOSX, Excel's lock files and notes for people; but _day=1 is a partition."""
    is_note = name.upper().partition(".")[0] in ("README", "LICENSE", "LICENCE")
    return is_note or (name.startswith((".", "_", "~$")) and "=" not in name)


def _files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Links are followed, and nothing comes twice."""
    _refuse_table_format(folder)
    withdrawn = _withdrawn(folder)
    for path in sorted(folder.iterdir()):
        if _is_hidden(path.name) or path.name in withdrawn or path.resolve() in seen:
            continue
        seen |= {folder.resolve(), path.resolve()}
        if path.is_dir():
            yield from _files_under(path, seen)
        elif not path.is_file() or path.stat().st_size:
            yield path


def _withdrawn(folder: Path) -> set[str]:
    """Databricks leaves behind the parts that a later write removed, and those of a write that never committed."""
    names: set[str] = set()
    for commit in folder.glob("_committed_*"):
        with reading(commit, OSError, ValueError, AttributeError, TypeError):
            names.update(json.loads(commit.read_bytes()).get("removed", ()))
    for write in (start.name.removeprefix("_started_") for start in folder.glob("_started_*")):
        if not (folder / f"_committed_{write}").exists():
            names.update(part.name for part in folder.iterdir() if f"-tid-{write}-" in part.name)
    return names


def _refuse_table_format(folder: Path) -> None:
    for pattern, name in _TABLE_FORMATS.items():
        with suppress(PermissionError):
            if any(folder.glob(pattern)):
                raise InputError(
                    f"{folder.name} is {name} table, whose folder also keeps rows that were removed: export its current"
                    " rows as Parquet, or in Python pass them as an Arrow table"
                )


def _holds_a_log(path: Path, request: TableRequest) -> bool:
    with suppress(InputError):
        return sum(request.merit(_open_path(path, request).names)) > 1
    return False


def _joined(paths: dict[str, Path], request: TableRequest) -> Table:
    """The files one after another. Each must have every column that is read, in any order."""
    parts = []
    files, in_sure_order = arranged(list(paths), request.columns.file_order)
    for name in files:
        try:
            table = _open_path(paths[name], request)
        except InputError as error:
            raise in_file(error, name) from None
        if table.files:
            raise InputError(f"{name} holds several files of its own: unpack it, or read it alone")
        partitions = (folder.partition("=") for folder in Path(name).parts[:-1] if "=" in folder)
        constants = {
            key: None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, _, value in partitions
        }
        parts.append(_Part(table, constants | {FILE_COLUMN: name}))
    later = {fold(name): name for part in parts for name in (*part.table.names, *part.constants)}
    first = set(map(fold, parts[0].table.names))
    names = parts[0].table.names + [name for key, name in later.items() if key not in first]

    def chunks(wanted: list[str]) -> Iterator[CellChunk]:
        for number, part in enumerate(parts, 1):
            try:
                yield from _part_chunks(part, wanted, number * PART_ROWS)
            except InputError as error:
                raise in_file(error, str(part.constants[FILE_COLUMN])) from None

    tables = [part.table for part in parts]
    return Table(
        names,
        sum(table.length for table in tables),
        chunks,
        textual=any(table.textual for table in tables),
        semicolons=any(table.semicolons for table in tables),
        guessed_encoding=next(filter(None, (table.guessed_encoding for table in tables)), None),
        periods={
            name: kind
            for name, kind in tables[0].periods.items()
            if all(each.periods.get(name) == kind for each in tables)
        },
        files=files,
        in_sure_order=in_sure_order,
        one_data_set=len(paths) == 1 or all(_suffix(path) in (".parquet", ".pq") for path in paths.values()),
    )


def _part_chunks(part: _Part, wanted: list[str], first_row: int) -> Iterator[CellChunk]:
    spellings = {fold(name): name for name in part.table.names}
    spellings |= {name: name for name in part.table.names}
    own = {name: spellings.get(name, spellings.get(fold(name))) for name in wanted}
    if missing := [name for name in wanted if own[name] is None and name not in part.constants]:
        raise InputError("other files have this column, but this one does not", column=missing[0])
    for cells, rows in part.table.chunks([name for name in own.values() if name] or part.table.names[:1]):
        constants = {name: pa.scalar(part.constants[name], pa.string()) for name in wanted if own[name] is None}
        given = {name: pa.repeat(value, len(rows)) for name, value in constants.items()}
        yield CellChunk(given | {name: cells[spelling] for name, spelling in own.items() if spelling}, first_row + rows)
