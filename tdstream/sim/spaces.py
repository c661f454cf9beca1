"""What a Gymnasium environment's spaces are in a spec, and its observations as states."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from math import prod
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from tdstream.data.named import MOST_NUMBERS
from tdstream.errors import InputError, SpecError
from tdstream.sim.policies import Array

MOST_LISTED = 64  # past this many, a column's labels are taken as they come
WHOLE = "observation"  # the name of an observation that has no parts

_BINARY = {"low": 0, "high": 1, "bins": 2}


def spaces_of(env: Any) -> tuple[Space[Any], Space[Any]]:
    """Of one lane's observations and actions."""
    if hasattr(env, "single_observation_space"):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def may_be_reused(space: Space[Any]) -> bool:
    """Whether an environment could change such an observation after it has given it."""
    if isinstance(space, spaces.Tuple):
        return any(map(may_be_reused, space.spaces))
    return not isinstance(space, spaces.Discrete)


class _Column(NamedTuple):
    """An entry of `[state]`, the keys that lead to it in an observation, and its place in a MultiDiscrete there."""

    name: str
    kind: Any
    path: tuple[str | int, ...]
    place: tuple[int, ...] = ()
    size: int | None = None

    @property
    def in_record(self) -> tuple[str, type, tuple[int, ...]]:
        return self.name, float if self.size or self.kind == "number" else int, (self.size,) if self.size else ()

    def of_one(self, observation: Any) -> Any:
        part = reduce(getitem, self.path + self.place, observation)
        return np.array(part).reshape(self.size) if self.size else part.item() if type(part) is np.ndarray else part

    def of_many(self, observations: Any) -> Any:
        part: Any = np.asarray(reduce(getitem, self.path, observations))
        return part.reshape(len(part), self.size) if self.size else part[:, *self.place]


class Observations:
    """Reads a space's observations into new objects, since an environment may reuse its own.

    A Discrete one stays a number, and a Box is flattened. The parts of any other are named columns.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self._columns = list(_columns_of(space, ()))
        self._is_named = not isinstance(space, spaces.Discrete | spaces.Box)
        if len({column.name for column in self._columns}) < len(self._columns):
            raise SpecError("two parts of the observation have one name once their keys are joined by '/': rename one")
        self._type = np.dtype([column.in_record for column in self._columns] if self._is_named else space.dtype)
        self._is_box = isinstance(space, spaces.Box)
        self._shape: tuple[int, ...] = (prod(space.shape or ()),) if self._is_box else ()
        self.one: Callable[[Any], Any] = self._parts if self._is_named else self._bytes if self._is_box else int

    def in_spec(self) -> dict[str, Any]:
        """A Box's bounds stay out. A stream refuses rows beyond stated bounds, and environments overstep theirs."""
        space = self.space
        if isinstance(space, spaces.Discrete):
            return {"states": _values(space.start, space.n) if space.start else int(space.n)}
        if isinstance(space, spaces.Box) and len(space.shape) <= 1:
            return {"state_size": prod(space.shape)}
        if (width := sum(column.size or 1 for column in self._columns)) > MOST_NUMBERS:
            raise SpecError(
                f"an observation has {width:,} numbers, and a state takes {MOST_NUMBERS:,}: "
                "wrap the environment so that it gives a smaller picture or an embedding"
            )
        return {"state": {column.name: column.kind for column in self._columns}}

    def many(self, observations: Any) -> Array:
        """The states in what a vector environment gives."""
        if not self._is_named:
            return np.array(observations, self._type).reshape(len(observations), *self._shape)
        parts = {column.name: column.of_many(observations) for column in self._columns}
        states = np.empty(len(parts[self._columns[0].name]), self._type)
        for name, part in parts.items():
            states[name] = part
        return states

    def stacked(self, states: Sequence[Any]) -> Array:
        """Results of `one` as `many` would give them."""
        if not self._is_box:
            return np.array(list(states), self._type)
        numbers = np.frombuffer(bytearray(b"".join(states)), self._type)
        if len(numbers) != len(states) * self._shape[0]:
            raise InputError(f"an observation does not have its space's shape, {self.space.shape}", column="state")
        return numbers.reshape(len(states), -1)

    def for_policy(self, states: Array) -> Any:
        """Named states go back into the form in which a vector environment gives them."""
        return _rebuilt(self.space, (states[column.name] for column in self._columns)) if self._is_named else states

    def _parts(self, observation: Any) -> tuple[Any, ...]:
        return tuple([column.of_one(observation) for column in self._columns])

    def _bytes(self, observation: Any) -> bytes:
        return np.asarray(observation, self._type).tobytes()


def _values(first: Any, count: Any) -> list[int]:
    return list(range(int(first), int(first) + int(count)))


def _labels(first: Any, count: Any) -> list[int] | str:
    return _values(first, count) if count <= MOST_LISTED else "label"


def _columns_of(space: Space[Any], path: tuple[str | int, ...]) -> Iterator[_Column]:
    name = "/".join(map(str, path)) or WHOLE
    match space:
        case spaces.Dict():
            for key, part in space.spaces.items():
                yield from _columns_of(part, (*path, key))
        case spaces.Tuple():
            for number, part in enumerate(space.spaces):
                yield from _columns_of(part, (*path, number))
        case spaces.Discrete():
            yield _Column(name, _labels(space.start, space.n), path)
        case spaces.MultiDiscrete():
            for place in np.ndindex(space.shape):
                labels = _labels(space.start[place], space.nvec[place])
                yield _Column(f"{name}[{','.join(map(str, place))}]", labels, path, place)
        case spaces.Box() if not space.shape:
            yield _Column(name, "number", path)
        case spaces.Box() | spaces.MultiBinary():
            kind: dict[str, Any] = {"shape": list(space.shape)} if space.shape[1:] else {"size": space.shape[0]}
            kind |= _BINARY if isinstance(space, spaces.MultiBinary) else {}
            yield _Column(name, kind, path, size=prod(space.shape))
        case _:
            raise SpecError(
                f"{name} is a {type(space).__name__} space, and a state is made of Box, Discrete, MultiDiscrete, "
                "MultiBinary, Tuple and Dict: leave it out with FilterObservation, or use TransformObservation"
            )


def _rebuilt(space: Space[Any], columns: Iterator[Array]) -> Any:
    """It takes the columns in the order of `_columns_of`."""
    if isinstance(space, spaces.Dict):
        return {key: _rebuilt(part, columns) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_rebuilt(part, columns) for part in space.spaces)
    shape = space.shape or ()
    parts = [next(columns) for _ in range(prod(shape) if isinstance(space, spaces.MultiDiscrete) else 1)]
    return np.stack(parts, axis=1).astype(space.dtype).reshape(-1, *shape)
