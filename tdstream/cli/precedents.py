"""What the user's code was, and what it gave, so that no later process silently runs other code."""

import hashlib
import importlib.util
import json
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from tdstream.data.numbers import Array
from tdstream.errors import UserCodeError
from tdstream.features.base import Rows

MOST_EXAMPLES = 8
_CALLS_SAMPLED = 64
_REPEATS = 30  # in which a policy that draws its actions gives itself away
_FOLDER = "TDSTREAM_PRECEDENTS"  # by which `serve` shares them with its learners


class Precedents:
    """The first value that was given for each key, in this process or in any that shares the folder."""

    def __init__(self, folder: str | None) -> None:
        self._folder, self._known = folder, dict[str, Any]()

    def get(self, key: str) -> Any:
        if self._folder and key not in self._known:
            with suppress(OSError), open(f"{self._folder}/{key}", "rb") as file:
                self._known[key] = pickle.load(file)
        return self._known.get(key)

    def settle(self, key: str, value: Any) -> Any:
        if self._folder and self.get(key) is None:
            with suppress(OSError), tempfile.NamedTemporaryFile(dir=self._folder) as file:
                pickle.dump(value, file)
                file.flush()
                os.link(file.name, f"{self._folder}/{key}")  # whole or not at all, and never over another's
                self._known[key] = value
        self.get(key)
        return self._known.setdefault(key, value)

    def check_source(self, name: str) -> None:
        try:
            found = importlib.util.find_spec(name.partition(":")[0])
            source = Path((found and found.origin) or "").read_bytes()
        except Exception:  # it has no file, or loading it will say what is wrong
            return
        if self.settle(_digest(name.encode()), digest := _digest(source)) != digest:
            raise UserCodeError(
                f"the module of {name} has been edited since this command started. Put it back, or start the command"
                " again; if its results have changed, give the model a new name too"
            )


@contextmanager
def shared_precedents() -> Iterator[Precedents]:
    with ExitStack() as stack:
        if _FOLDER not in os.environ:
            with suppress(OSError):  # nowhere to write
                os.environ[_FOLDER] = stack.enter_context(tempfile.TemporaryDirectory(prefix="tdstream-"))
                stack.callback(os.environ.pop, _FOLDER)
        yield Precedents(os.environ.get(_FOLDER))


class Examples:
    """Holds one process to what a function, or the `family` so described, has given for a few states in any other."""

    def __init__(self, precedents: Precedents, name: str, family: Any) -> None:
        self._precedents, self._name = precedents, name
        self._key = _digest(json.dumps([name, family], sort_keys=True, default=str).encode())
        self._agreed, self._calls = list[bytes](), 0

    def check(self, call: Callable[[Any], Any]) -> None:
        """Last first, which shows up a function that numbers states as it meets them."""
        places = range(len(self._agreed), MOST_EXAMPLES)
        new = list(takewhile(bool, (self._precedents.get(f"{self._key}-{place}") for place in places)))
        for state, before in reversed(new):
            now = _row(call(state), 0, 1)
            if _differ(before, now) and not any(_differ(now, _row(call(state), 0, 1)) for _ in range(_REPEATS)):
                raise UserCodeError(
                    f"{self._name} gives other results in a new process than it gave for the same state before. They"
                    " must depend on the state alone: not on earlier calls, other rows, or files that change"
                )
        self._agreed += [pickle.dumps(state) for state, _ in new]

    def note(self, states: Any, output: Any) -> None:
        self._calls += 1
        if self._calls > _CALLS_SAMPLED or len(self._agreed) == MOST_EXAMPLES:
            return
        columns = list(states.values()) if isinstance(states, Mapping) else [states]
        count = len(columns[0]) if np.ndim(columns[0]) else 0
        for row in range(0, count, count // (2 * MOST_EXAMPLES) | 1):
            parts = [np.array(column[row : row + 1]) for column in columns]
            state = dict(zip(states, parts, strict=True)) if isinstance(states, Mapping) else parts[0]
            result, place = _row(output, row, count), len(self._agreed)
            if result and place < MOST_EXAMPLES and pickle.dumps(state) not in self._agreed:
                if self._precedents.settle(f"{self._key}-{place}", example := (state, result)) is not example:
                    return
                self._agreed.append(pickle.dumps(state))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _row(output: Any, row: int, count: int) -> list[Array]:
    """Empty if the output is of no use, which is for the caller to say."""
    with suppress(Exception):
        tables = [table for table in map(np.asarray, output if isinstance(output, Rows) else [output]) if table.size]
        parts = [table[row : row + 1].copy() for table in tables if len(table) == count]
        if len(parts) == len(tables) and all(part.dtype.kind != "f" or np.isfinite(part).all() for part in parts):
            return parts
    return []


def _differ(before: list[Array], now: list[Array]) -> bool:
    """By more than rounding, even at single precision. A wrong shape is refused elsewhere, and may pass."""
    for old, new in zip(before, now, strict=False):
        are_real = old.dtype.kind == new.dtype.kind == "f"
        agree = partial(np.allclose, rtol=1e-3, atol=1e-5 * (1 + abs(old).max())) if are_real else np.array_equal
        if old.shape == new.shape and not agree(old, new):
            return True
    return False
