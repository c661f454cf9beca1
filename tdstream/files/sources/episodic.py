"""The data sets of offline RL: HDF5 as D4RL, d3rlpy and Minari write it, and Minari's folders of Arrow or Parquet."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.buffers import empty
from tdstream.files.sources.arrays import from_arrays, gathered
from tdstream.files.sources.columnar import leaf, leaves
from tdstream.files.sources.table import Cells, Table, TableRequest, natural_order, numbered, opens, reading


@opens(".hdf5", ".h5", ".hdf", signature=b"\x89HDF")
def open_hdf5(path: Path, request: TableRequest) -> Table:
    @contextmanager
    def flat() -> Iterator[Mapping[str, Any]]:
        with _opened(path) as file:
            yield {name: _Dataset(file, name, *layout) for name, layout in stored.items()}

    with _opened(path) as file:
        if "num_episodes" in file and "rewards_0" in file:
            return _d3rlpy(path, file)
        if any("pandas_type" in item.attrs for item in islice(file.values(), 8)):
            raise InputError(f"{path.name} is a pandas HDF store, which may hold pickles: save it with to_parquet")
        groups = [int(found[1]) for name in file if (found := re.fullmatch(r"episode_(\d+)", name))]
        if not (groups and hasattr(file[f"episode_{groups[0]}"], "visititems")):
            stored = {name: (item.shape, item.dtype) for name, item in _datasets(file).items()}
            return from_arrays(flat, request)
        first = _datasets(file[f"episode_{groups[0]}"])
        names, steps = list(first), len(first.get("rewards", ()))

    def episodes(wanted: list[str]) -> Iterator[dict[str, Array]]:
        with _opened(path) as file:
            for number in sorted(groups):
                yield _minari_steps(partial(_whole, file[f"episode_{number}"]), number, wanted, padded=False)

    return _minari_table(names, steps * len(groups), episodes)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise InputError("reading HDF5 needs h5py: pip install 'tdstream[hdf5]'") from None
    with reading(path, OSError, KeyError, ValueError), h5py.File(path, "r") as file:
        yield file


class _Dataset:
    """An array in an HDF5 file. Opening one is slow, so that waits until it is read."""

    def __init__(self, file: Any, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._file, self._name, self.shape, self.dtype = file, name, shape, dtype

    @cached_property
    def _stored(self) -> Any:
        from h5py import h5d

        return h5d.open(self._file.id, self._name.encode())

    def __getitem__(self, rows: Any) -> Array:
        from h5py import h5s

        if not self.shape or self.dtype.kind not in "biuf":
            return np.asarray(self._file[self._name][rows])
        values = empty((len(range(self.shape[0])[rows]), *self.shape[1:]), self.dtype)
        if values.size:
            chosen = self._stored.get_space()
            chosen.select_hyperslab((rows.start,) + (0,) * (values.ndim - 1), values.shape)
            self._stored.read(h5s.create_simple(values.shape), chosen, values)
        return values


def _datasets(group: Any) -> dict[str, Any]:
    """Every array under the group, by its path, such as infos/qpos."""
    found: dict[str, Any] = {}
    group.visititems(found.__setitem__)
    return {name: item for name, item in found.items() if hasattr(item, "shape")}


def _whole(group: Any, name: str) -> Array:
    """Plain numbers go past h5py's own objects, which take several times as long to make as an episode to read."""
    from h5py import h5d, h5o, h5s

    stored = h5o.open(group.id, name.encode())
    if isinstance(stored, h5d.DatasetID) and (shape := stored.shape) is not None:
        values = np.empty(shape, stored.dtype)
        if values.dtype.kind in "biuf" and values.shape == shape:  # a type may have axes of its own
            stored.read(h5s.ALL, h5s.ALL, values)
            return values
    return np.asarray(group[name][()])


def _d3rlpy(path: Path, file: Any) -> Table:
    """Episode 7 is rewards_7, terminated_7 and so on. The parts of a tuple are observations_7_0, observations_7_1."""
    count = int(file["num_episodes"][()])
    matches = filter(None, (re.fullmatch(r"([a-z_]+)_0(?:_(\d+))?", name) for name in file))
    patterns = {f"{m[1]}/{m[2]}" if m[2] else m[1]: m[1] + "_{}" + (f"_{m[2]}" if m[2] else "") for m in matches}

    def episodes(names: list[str]) -> Iterator[dict[str, Array]]:
        with _opened(path) as file:
            for number in range(count):
                stored = dict.fromkeys(name for name in ["rewards", *names] if name in patterns)
                arrays = {name: _whole(file, patterns[name].format(number)) for name in stored}
                steps = len(arrays["rewards"])
                if "terminated" in arrays:  # one flag for the whole episode
                    arrays["terminated"] = (np.arange(steps) == steps - 1) & bool(arrays["terminated"])
                yield _of_length(arrays | {"episode": np.full(steps, number)}, steps, number)

    length = count * len(file["rewards_0"])
    return Table([*patterns, "episode"], length, lambda names: numbered(gathered(episodes(names), names)))


def open_minari(folder: Path, request: TableRequest) -> Table | None:
    """None if the folder is no Minari data set."""
    data = folder / "data" if (folder / "data").is_dir() else folder
    if (data / "main_data.hdf5").is_file():
        return open_hdf5(data / "main_data.hdf5", request)
    if not (data / "metadata.json").is_file() or not (data / "0" / "metadata.json").is_file():
        return None
    with reading(folder, OSError, ValueError, KeyError):
        facts = json.loads((data / "metadata.json").read_bytes())
        kind, count, length = facts["data_format"], facts["total_episodes"], facts["total_steps"]
    load = pq.read_table if kind == "parquet" else lambda path: pa.ipc.open_file(path.read_bytes()).read_all()

    def episode(number: int) -> Any:
        parts = sorted((data / str(number)).glob("part-*"), key=lambda part: natural_order(part.name))
        with reading(data / str(number), pa.ArrowException, OSError):
            return pa.concat_tables(map(load, parts))

    paths = dict(leaves(episode(0).schema))

    def column(table: Any, name: str) -> Array:
        return _as_rows(leaf(table, paths[name]).combine_chunks())

    def episodes(names: list[str]) -> Iterator[dict[str, Array]]:
        with reading(folder, KeyError, ValueError):
            for number in range(count):
                yield _minari_steps(partial(column, episode(number)), number, names, padded=True)

    return _minari_table(list(paths), length, episodes)


def _as_rows(cells: Cells) -> Array:
    if pa.types.is_fixed_size_list(cells.type):
        return _as_rows(cells.flatten()).reshape(len(cells), -1)
    return np.asarray(cells.to_numpy(zero_copy_only=False))


def _is_observation(name: str) -> bool:
    return name.partition("/")[0] == "observations"


def _minari_table(stored: list[str], length: int, episodes: Callable[[list[str]], Iterator[dict[str, Array]]]) -> Table:
    names = [*stored, *(f"next_{name}" for name in stored if _is_observation(name)), "episode"]
    return Table(names, length, lambda names: numbered(gathered(episodes(names), names)))


def _minari_steps(load: Callable[[str], Array], number: int, names: list[str], padded: bool) -> dict[str, Array]:
    """An episode of T steps has T + 1 observations. In Arrow and Parquet, all else is `padded` to that length."""
    stored = {name: load(name) for name in {name.removeprefix("next_") for name in names} - {"episode"} | {"rewards"}}
    steps = len(stored["rewards"]) - padded
    arrays = {"episode": np.full(steps, number)}
    for name, array in stored.items():
        if _is_observation(name):
            arrays |= {name: array[:-1], f"next_{name}": array[1:]}
        else:
            arrays[name] = array[:steps] if padded or name.startswith("infos/") else array
    return _of_length(arrays, steps, number)


def _of_length(arrays: dict[str, Array], steps: int, number: int) -> dict[str, Array]:
    for name, array in arrays.items():
        if array.shape[:1] != (steps,):
            raise InputError(f"episode {number} has too many or too few of them for its {steps} rewards", column=name)
    return arrays
