"""HDF5 files: flat arrays as D4RL has them, or one group an episode as Minari does."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.sources.arrays import array_cells, sliced
from tdstream.files.sources.table import Cells, Request, Table, chunk_rows, natural_order, numbered, opens, reading

_EPISODE = "episode_"
_MOST_EPISODES = 64  # in a chunk: opening a group is slow, and the first chunk is read twice


@opens(".hdf5", ".h5")
def open_hdf5(path: Path, _request: Request) -> Table:
    with _opened(path) as file:
        episodes = sorted(
            (name for name in file if name.startswith(_EPISODE) and name.removeprefix(_EPISODE).isdigit()),
            key=natural_order,
        )
        shapes = _shapes(file[episodes[0]] if episodes else file)
    length = max((shape[0] for shape in shapes.values() if shape), default=0)
    if not episodes:
        return Table(list(shapes), length, lambda names: numbered(_flat(path, names)))
    following = [f"next_{name}" for name in shapes if _is_observation(name)]
    names = [*shapes, *following, "episode"]
    return Table(names, length * len(episodes), lambda names: numbered(_joined(path, episodes, names)))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import h5py
    except ImportError:
        raise InputError("reading HDF5 needs h5py: pip install 'tdstream[hdf5]'") from None
    with reading(path, OSError, KeyError), h5py.File(path, "r") as file:
        yield file


def _shapes(group: Any) -> dict[str, tuple[int, ...]]:
    """Every array under the group, by its path, such as infos/qpos."""
    found: dict[str, Any] = {}
    group.visititems(found.__setitem__)
    return {name: item.shape for name, item in found.items() if hasattr(item, "shape")}


def _is_observation(name: str) -> bool:
    return name.partition("/")[0] == "observations"


def _flat(path: Path, names: list[str]) -> Iterator[dict[str, Cells]]:
    with _opened(path) as file:
        yield from sliced({name: file[name] for name in names})


def _joined(path: Path, episodes: list[str], names: list[str]) -> Iterator[dict[str, Cells]]:
    """Whole episodes, enough of them to make a chunk."""
    with _opened(path) as file:
        parts: list[dict[str, Array]] = []
        rows = 0
        for episode in episodes:
            parts.append(_steps(file[episode], int(episode.removeprefix(_EPISODE)), names))
            rows += len(parts[-1][names[0]])
            width = sum(math.prod(array.shape[1:]) for array in parts[-1].values())
            if rows >= chunk_rows(width) or len(parts) == _MOST_EPISODES or episode == episodes[-1]:
                yield {name: array_cells(np.concatenate([part[name] for part in parts])) for name in names}
                parts, rows = [], 0


def _steps(group: Any, number: int, names: list[str]) -> dict[str, Array]:
    """An episode of T steps has T + 1 observations."""
    stored = {name.removeprefix("next_") for name in names if name != "episode"} | {"rewards"}
    arrays = {name: group[name][()] for name in stored}
    steps = len(arrays["rewards"])
    arrays["episode"] = np.full(steps, number)
    for name, array in arrays.items():
        if len(array) != steps + _is_observation(name) and not name.startswith("infos/"):
            raise InputError(f"episode {number} has {len(array)} of them for {steps} rewards", column=name)
    return {name: arrays[name][:steps] if name in arrays else arrays[name.removeprefix("next_")][1:] for name in names}
