"""`fit` against reading a file's columns, its memory on a long file, and every reader against its own library."""

import gzip
import io
import json
import multiprocessing
import re
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import fastexcel
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq
import xlsxwriter

import tdstream
from benchmarks.harness import Row, best_seconds, in_turn, seconds

MILLION = 1_000_000
STATE = ["x", "speed", "angle", "spin"]
NEXT_STATE = [f"next_{name}" for name in STATE]
EPISODE_ROWS = 100
TIMING_SECONDS = 3  # for each job, unless two rounds take longer


def steps(rows: int, first: int = 0) -> dict[str, Any]:
    """Episodes of 100 steps with four float32 a state. Every other one terminates."""
    random = np.random.default_rng(first)
    episode, step = np.divmod(np.arange(first, first + rows), EPISODE_ROWS)
    ends = step == EPISODE_ROWS - 1
    columns = {name: random.standard_normal(rows, np.float32) for name in STATE}
    columns |= {"reward": random.random(rows), "episode": episode, "step": step}
    return columns | {"terminated": ends & (episode % 2 == 0), "truncated": ends & (episode % 2 == 1)}


def with_next_states(rows: int, first: int = 0) -> dict[str, Any]:
    columns = steps(rows, first)
    return columns | {following: np.roll(columns[name], -1) for name, following in zip(STATE, NEXT_STATE, strict=True)}


def spec(**columns: Any) -> dict[str, Any]:
    model = {"gamma": 0.99, "lambda": 0.9, "features": {"kind": "polynomial", "degree": 1}}
    return {"name": "log", "state_size": 4, "models": {"lstd": model}, "columns": {"state": STATE} | columns}


def write_parquet(path: Path, millions: int, make: Callable[[int, int], dict[str, Any]]) -> Path:
    tables = (pa.table(make(MILLION, part * MILLION)).drop_columns("step") for part in range(millions))
    with pq.ParquetWriter(path, (first := next(tables)).schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
    return path


def fit_and_peak_gb(path: Path) -> float:
    tdstream.fit(spec(), path)
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1e6


def peak_gb(path: Path) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(fit_and_peak_gb, path).result()


def run() -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "log.parquet")
        cases = ("stored", with_next_states, spec(next_state=NEXT_STATE)), ("from the next row", steps, spec())
        for how, make, described in cases:
            write_parquet(path, 10, make)
            ours, theirs = in_turn(partial(tdstream.fit, described, path), partial(pq.read_table, path), repeats=5)
            yield Row(
                f"fit, 10M-row Parquet, next state {how}", 1e7 / ours, 1e7 / theirs, "rows/s", "read_table", 1 / 3
            )
        short, long = (peak_gb(write_parquet(path, millions, steps)) for millions in (5, 50))
        yield Row("fit, peak memory at 50M rows", 1 / long, 1 / short, "runs/GB", "5M rows", 1 / 2)


def reading(
    job: str, source: Any, described: dict[str, Any], rows: int, against: str, other: Callable[[], object]
) -> Row:
    works = lambda: deque(tdstream.read(source, described), 0), other
    rounds = int(np.clip(TIMING_SECONDS / sum(map(seconds, works)), 2, 25))  # that first round also warms up
    ours, theirs = in_turn(*works, repeats=rounds)
    target = 1 / 3 if rows == MILLION else None
    return Row(f"read {job}, {rows:,} rows", rows / ours, rows / theirs, "rows/s", against, target)


def wide() -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        for rows in 1_000, MILLION:
            yield from formats(Path(folder), rows)
        yield from floors(Path(folder), MILLION)
        yield from arrangements(Path(folder, "log.parquet"), 2 * MILLION)
        yield from customers(Path(folder, "customers.csv"), MILLION)


def formats(folder: Path, rows: int, only: Sequence[str] = ()) -> Iterator[Row]:
    """Each format against its usual library, which only parses it."""
    table = pa.table(steps(rows))
    for name, (write, library, load) in FORMATS.items():
        if not only or name in only:
            write(table, path := folder / f"{rows}.{name}")
            described = spec(state="observations") if name.startswith(("minari", "d3rlpy", "rllib")) else spec()
            yield reading(name, path, described, rows, library, partial(load, path))
    if not only or "frame" in only:
        frame = table.to_pandas()
        shifted = lambda: frame.groupby("episode")[STATE].shift(-1)  # noqa: E731
        yield reading("a data frame", frame, spec(), rows, "groupby.shift", shifted)


def floors(folder: Path, rows: int) -> Iterator[Row]:
    """The least that NumPy needs for the same transitions: the library's parse, then bare copies with no checks."""
    table = pa.table(steps(rows))
    copying = best_seconds(partial(link_unchecked, arrays_of(table)))
    for name in "parquet", "feather", "npz", "hdf5":
        write, library, load = FORMATS[name]
        write(table, path := folder / f"{rows}.{name}")
        parsing = best_seconds(partial(load, path))
        yield Row(f"NumPy alone, {name}, {rows:,} rows", rows / (parsing + copying), rows / parsing, "rows/s", library)


def link_unchecked(columns: dict[str, Any], size: int = 1 << 15) -> None:
    """In pieces that stay in cache."""
    for start in range(0, len(columns["reward"]), size):
        part = {name: column[start : start + size + 1] for name, column in columns.items()}
        states = np.column_stack([part[name] for name in STATE])
        kept = np.flatnonzero(~part["truncated"][:-1])
        for array in states, part["reward"], part["episode"], part["terminated"], states[1:], part["truncated"][1:]:
            array.take(kept, axis=0)


def arrays_of(table: Any) -> dict[str, Any]:
    return {name: table[name].to_numpy() for name in table.column_names}


def text_of(table: Any) -> bytes:
    pyarrow.csv.write_csv(table, text := io.BytesIO())
    return text.getvalue()


def episodes_of(table: Any) -> Iterator[dict[str, Any]]:
    """As offline data sets have them: in episodes of 1,000 steps."""
    columns = arrays_of(table)
    states = np.column_stack([columns[name] for name in STATE])
    for start in range(0, len(table), 1000):
        part = slice(start, start + 1000)
        yield {"observations": states[part], "rewards": columns["reward"][part], "terminations": np.arange(1000) == 999}


def write_zip(table: Any, path: Path) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("log.csv", text_of(table))


def write_json(table: Any, path: Path) -> None:
    table.to_pandas().to_json(path, orient="records", lines=path.suffix == ".jsonl")


def write_workbook(table: Any, path: Path) -> None:
    with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        for place, row in enumerate([table.column_names, *zip(*table.to_pydict().values(), strict=True)]):
            sheet.write_row(place, 0, row)


def write_hdf5(table: Any, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file.update(arrays_of(table))


def write_minari(table: Any, path: Path) -> None:
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes_of(table)):
            longer = np.pad(episode["observations"], ((0, 1), (0, 0)))
            file.create_group(f"episode_{number}").update(episode | {"observations": longer})


def write_d3rlpy(table: Any, path: Path) -> None:
    with h5py.File(path, "w") as file:
        file["num_episodes"] = len(table) // 1000
        for number, episode in enumerate(episodes_of(table)):
            file.update({f"{name}_{number}": episode[name] for name in ("observations", "rewards")})
            file[f"terminated_{number}"] = True


def write_rllib(table: Any, path: Path) -> None:
    with path.open("w") as file:
        for episode in episodes_of(table):
            print(json.dumps({"type": "SampleBatch"} | {k: v.tolist() for k, v in episode.items()}), file=file)


def load_hdf5(path: Path) -> None:
    with h5py.File(path) as file:
        for item in file.values():
            for array in item.values() if isinstance(item, h5py.Group) else [item]:
                array[()]


# How to write each, and the library that users would parse it with.
FORMATS: dict[str, tuple[Callable[[Any, Path], object], str, Callable[[Path], object]]] = {
    "parquet": (pq.write_table, "pyarrow", pq.read_table),
    "feather": (pyarrow.feather.write_feather, "pyarrow", pyarrow.feather.read_table),
    "npz": (lambda table, path: np.savez(path, **arrays_of(table)), "numpy", lambda path: dict(np.load(path))),
    "hdf5": (write_hdf5, "h5py", load_hdf5),
    "minari.hdf5": (write_minari, "h5py", load_hdf5),
    "d3rlpy.h5": (write_d3rlpy, "h5py", load_hdf5),
    "csv": (pyarrow.csv.write_csv, "pyarrow", pyarrow.csv.read_csv),
    "csv.gz": (lambda table, path: path.write_bytes(gzip.compress(text_of(table), 1)), "pyarrow", pyarrow.csv.read_csv),
    "csv.zip": (write_zip, "pandas", pd.read_csv),
    "utf-16.csv": (
        lambda table, path: path.write_text(text_of(table).decode(), "utf-16"),
        "pandas",
        partial(pd.read_csv, encoding="utf-16"),
    ),
    "spaces.txt": (
        lambda table, path: path.write_bytes(text_of(table).replace(b",", b"  ")),
        "pandas",
        partial(pd.read_csv, sep=r"\s+"),
    ),
    "jsonl": (write_json, "pyarrow", pyarrow.json.read_json),
    "array.json": (write_json, "json.loads", lambda path: json.loads(path.read_bytes())),
    "rllib.json": (write_rllib, "json.loads", lambda path: list(map(json.loads, path.read_bytes().splitlines()))),
    "xlsx": (write_workbook, "fastexcel", lambda path: fastexcel.read_excel(path).load_sheet(0).to_arrow()),
}


def arrangements(path: Path, rows: int) -> Iterator[Row]:
    """The baseline is the window query that finds each row's next state."""
    table = pa.table(steps(rows))
    following = ", ".join(f"lead({name}) OVER lane" for name in STATE)
    query = f"SELECT *, {following} FROM '{path}' WINDOW lane AS (PARTITION BY episode ORDER BY step)"
    orders = {
        "grouped": np.arange(rows),
        "interleaved": np.argsort(table["step"], kind="stable"),
        "shuffled": np.random.default_rng(0).permutation(rows),
    }
    for name, order in orders.items():
        pq.write_table(table.take(order), path)
        yield reading(
            f"{name} episodes", path, spec(time="step"), rows, "DuckDB", lambda: duckdb.sql(query).to_arrow_table()
        )


def customers(path: Path, rows: int) -> Iterator[Row]:
    """Text labels, dates and durations, against the few lines of pandas that do the same."""
    random = np.random.default_rng(0)
    plans = ["trial", "paid", "paused"]
    days = pd.date_range("2020-01-01", periods=1000).strftime("%d/%m/%Y")
    log = {
        "customer": np.char.add("c-", random.integers(rows // 20, size=rows).astype(str)),
        "date": days[np.sort(random.integers(1000, size=rows))],
        "plan": random.choice(plans, rows),
        "amount": random.integers(10_000, size=rows) / 100,
    }
    pyarrow.csv.write_csv(pa.table(log), path)

    def by_hand() -> object:
        frame = pd.read_csv(path, parse_dates=["date"], dayfirst=True)
        return frame.groupby("customer")[["plan", "date"]].shift(-1)

    columns = {"trajectory": "customer", "time": "date", "time_unit": "days", "state": "plan", "reward": "amount"}
    yield reading("a customer CSV", path, {"name": "log", "states": plans, "columns": columns}, rows, "pandas", by_hand)
