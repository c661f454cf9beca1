"""What every feature family offers."""

from __future__ import annotations

import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tdstream.data.numbers import LARGEST, Array, Floats, as_table, check_choices, check_range, read_only
from tdstream.data.schema import Schema
from tdstream.errors import InputError, SpecError
from tdstream.features.code import name_of, run_user_code

MOST_FEATURES = 2**28  # a group, a row and a column of A then fit one 64-bit key
_GATHERED_NUMBERS = 1 << 19

NO_INDICES = np.empty((0, 0), np.int32)
NO_VALUES = np.empty((0, 0))
ARRAY_ARGUMENTS = "array arguments"  # in a description, the names of those that were NumPy arrays
FAMILIES: dict[str, type[Features]] = {}  # by kind


class Rows(NamedTuple):
    """φ for n states. Dense rows have no `indices`; rows whose active features all equal 1 have no `values`."""

    indices: NDArray[Any]
    values: NDArray[Any]

    @staticmethod
    def of(values: ArrayLike | None = None, indices: ArrayLike | None = None) -> Rows:
        """From (n, count) `values`, or from (n, active) `indices` and, unless they are all 1, their `values`."""
        return Rows(
            NO_INDICES if indices is None else np.asarray(indices), NO_VALUES if values is None else np.asarray(values)
        )

    @property
    def dense(self) -> bool:
        return not self.indices.shape[1]

    @property
    def length(self) -> int:
        return max(len(self.indices), len(self.values))

    def take(self, rows: NDArray[Any]) -> Rows:
        indices, values = (part.take(rows, axis=0) if part.shape[1] else part for part in self)
        return Rows(indices, values)

    def times(self, weights: NDArray[Any]) -> Floats:
        """Φ @ weights, for weights of shape (K, C)."""
        if self.dense:
            return np.asarray(self.values @ weights)
        # Blocks bound the gathered copy, which is `active` times the size of the product.
        block = max(1, _GATHERED_NUMBERS // (self.indices.shape[1] * weights.shape[1]))
        if len(self.indices) > block:
            parts = (Rows(*(part[at : at + block] for part in self)) for at in range(0, len(self.indices), block))
            return np.concatenate([part.times(weights) for part in parts])
        picked = weights.take(self.indices, axis=0)
        if self.values.shape[1]:
            return np.asarray(np.einsum("nm,nmc->nc", self.values, picked))
        return picked[:, 0] if picked.shape[1] == 1 else np.asarray(np.einsum("nmc->nc", picked))

    def with_values_like(self, other: Rows) -> Rows:
        """These rows, with their ones written out if `other` has values."""
        return Rows(self.indices, np.ones(self.indices.shape)) if other.values.shape[1] > self.values.shape[1] else self

    def squared(self) -> Rows:
        return Rows(self.indices, np.square(self.values))

    def touch(self, marked: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """(n, C): whether a row has a non-zero feature among those marked, for each column of the (K, C) marks."""
        if not self.values.shape[1]:
            return np.asarray(marked.take(self.indices, axis=0).any(axis=1))
        return self.squared().times(marked.astype(np.float64) if self.dense else marked) > 0

    def total(self, weights: Floats, count: int) -> Floats:
        """weights @ Φ, of shape (count,)."""
        if self.dense:
            return np.asarray(weights @ self.values)
        terms = weights[:, None] * (self.values if self.values.shape[1] else np.ones(self.indices.shape))
        return np.bincount(self.indices.ravel(), terms.ravel(), count).astype(np.float64)

    def matrix(self, count: int) -> Floats:
        if self.dense:
            return self.values
        matrix = np.zeros((len(self.indices), count))
        np.add.at(matrix, (np.arange(len(matrix))[:, None], self.indices), self.values if self.values.shape[1] else 1)
        return matrix


class Prior(NamedTuple):
    """What a design has found out about the weights and the values."""

    penalty: Floats  # (K, K) is added to A, times `ridge`
    scale: Floats  # (R,) the weights' standard deviation along a direction whose penalty is 1
    misfit: Floats  # (K,) φ·misfit times `scale` is the error that the features themselves may have anywhere
    inflation: float  # times the rows: the variance of the rest of that error, beside that of the sampling error
    deviation: Floats  # (R,) of the values
    noise: Floats  # (R,) the root mean square of the TD errors
    explained: Floats  # (2, R) how much of the rewards' reach below and above their mean follows from the state
    required: NDArray[np.bool_] | None  # as `Features.required`
    freedom: float  # how many weights the data decides, in effect
    lean: Floats  # (R,) the root of how much of their mean square the TD errors' strongest `Lean` accounts for
    inputs: Callable[[Floats], Floats]  # of states
    among: Array  # the inputs in which a lean is looked for
    # (A, K, R) For action values, whose TD errors depend on the policy: a fit of the rewards. `noise` and `lean` are
    # then of its errors.
    rewards: Floats | None
    lacks: Callable[[Floats], Array]  # (n, 2) which states are unlike any row's, and which just past a counter's end
    have_new_labels: Callable[[Floats], Array]
    drift: Floats  # (R,) how much more the states past a counter's end may be worth than the features say


class Novelty(NamedTuple):
    """Of states with labels or numbers that their features were not designed for."""

    rows: Rows  # for a typical state in their place
    share: Floats  # (n,) how much of each value rests on them
    reach: Floats  # (n,) how far each value may lie from the typical one, beside how far any state's does


class Features(ABC):
    """`count` features of states made of `state_size` numbers; at most `active` are non-zero, if they are sparse.

    A subclass sets those, keeps each argument of its constructor as an attribute of that name, and defines `rows`:

        class Seasons(Features):
            count, state_size = 2, 1

            def __init__(self, days=365):
                self.days = days

            def rows(self, states):
                angle = 2 * np.pi * states / self.days
                return Rows.of(np.hstack([np.cos(angle), np.sin(angle)]))
    """

    count: int
    state_size: int
    active: int | None = None
    states: int | None = None  # set if the family takes the whole numbers below it only
    codes: tuple[int, ...] | None = None  # or these whole numbers only
    largest = LARGEST  # states no larger than this are sure to pass `check`
    fallible: bool = False  # whether `rows` can fail on states that passed `check`
    wants_ridge: bool = False  # whether thin data leaves some weights loose enough to need one by default
    takes_indices: ClassVar[bool] = False  # whether `rows` takes an array of whole numbers too
    has_units: bool = True  # whether features can differ in size by orders of magnitude
    is_designed: ClassVar[bool] = False  # whether it was made from a sample, and so may meet what it does not know
    places: list[int] | None = None  # those of a named state that it looks at, if not all
    required: NDArray[np.bool_] | None = None  # flags: in a state that has one, an action needs data on that flag
    kind: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        is_ours = cls.__module__.startswith("tdstream.")
        cls.kind = cls.__name__.lower() if is_ours else name_of(cls)
        cls.fallible = cls.fallible or not is_ours
        if "arguments" not in vars(cls) and "__init__" in vars(cls):
            cls.arguments = tuple(inspect.signature(cls).parameters)
        FAMILIES[cls.kind] = cls

    @abstractmethod
    def rows(self, states: Floats) -> Rows:
        """φ of checked states, given as a C-ordered (n, state_size) array."""

    def known_labels(self) -> dict[int, list[Any]]:
        """Those that it tells apart, by their place in a named state."""
        return {}

    def compute(self, states: Floats) -> Rows:
        """`rows`, checked where the user's code made them: kernels trust their sizes and indices."""
        if self.kind.isalpha():
            return self.rows(states)
        width = self.per_state
        if not len(states):
            return Rows(np.empty((0, width), np.int32) if self.active else NO_INDICES, np.empty((0, width)))
        rows, expected = run_user_code(self.kind, self.rows, read_only(states)), (len(states), width)
        if not isinstance(rows, Rows) or (rows.indices if self.active else rows.values).shape != expected:
            raise InputError(
                f"{self.kind}.rows must return Rows with {expected} {'indices' if self.active else 'values'}"
            )
        if rows.values.shape[1] and rows.values.shape != expected:
            raise InputError(f"{self.kind}.rows must return {expected} values, not {rows.values.shape}")
        check_range(rows.values, "features", -LARGEST, LARGEST)
        indices = check_choices(rows.indices, "features", self.count) if self.active else NO_INDICES
        return Rows(np.array(indices, np.int32, order="C"), np.array(rows.values, np.float64, order="C"))

    def check(self, states: NDArray[Any], column: str) -> None:  # noqa: B027
        """Refuse finite states that this family cannot take."""

    def schema(self, actions: int | None = None) -> Schema:
        """Of the rows that a model on these features takes, where no spec says."""
        return Schema(self.states, None if self.states else self.state_size, actions, codes=self.codes)

    def constant(self) -> Floats | None:
        """The weights that give every state the value 1, if the family knows of such."""
        return None

    def bounds(self) -> tuple[Floats, Floats] | None:
        """The box to which states are clipped, if they are."""
        return None

    def prior(self) -> Prior | None:
        """If the features bring a ridge of their own."""
        return None

    def novelty(self, states: Floats, rows: Rows, visits: Floats) -> Novelty | None:
        """None if the features know all of these states. `visits` says how much data each feature has."""
        return None

    def findings(self) -> dict[str, Any] | None:
        """What was chosen, if these features were."""
        return None

    def names(self) -> list[str]:
        """One for each feature."""
        return self.names_over([f"state[{place}]" for place in range(self.state_size)])

    def names_over(self, columns: list[str]) -> list[str]:
        """One for each feature, if the state's numbers are called `columns`."""
        return [f"{type(self).__name__.lower()} {number}" for number in range(self.count)]

    @property
    def per_state(self) -> int:
        """How many features are held for one state, which is what its work and memory follow."""
        return self.active or self.count

    def __len__(self) -> int:
        return self.count

    def __call__(self, states: ArrayLike) -> Floats:
        """The (n, K) matrix Φ, for a look at it. Models never build it for sparse families."""
        return self._checked_rows(states).matrix(self.count)

    def indices(self, states: ArrayLike) -> NDArray[np.int32]:
        """The (n, active) features that each state touches, for a sparse family."""
        return self._checked_rows(states).indices

    def _checked_rows(self, states: ArrayLike) -> Rows:
        table = as_table(np.asarray(states).reshape(-1, self.state_size))
        self.schema().check_states(table, self.check)
        return self.compute(table)

    def describe(self) -> dict[str, Any]:
        """The JSON from which `from_description` builds the same features."""
        for name in (name for name in self.arguments if not hasattr(self, name)):
            raise SpecError(f"{self.kind} must keep each argument of its constructor as an attribute, and lacks {name}")
        values = {name: _plain(getattr(self, name)) for name in self.arguments}
        return {"kind": self.kind, **values}

    def stored(self) -> dict[str, Any]:
        """The description to save. Of the user's own family, it is first made sure to build the same features."""
        description = self.describe()
        if self.kind.isalpha():
            return description
        arrays = [name for name in self.arguments if isinstance(getattr(self, name), np.ndarray)]
        try:
            copied = json.loads(json.dumps(description))
        except TypeError:
            copied = {}
        arguments = {
            name: np.array(copied.get(name)) if name in arrays else copied.get(name) for name in self.arguments
        }
        if copied != description or type(self)(**arguments).describe() != description:
            raise SpecError(
                f"{self.kind} would not load as it is saved: keep its arguments unchanged, and let each be a number, "
                "a text, an array, a list of such, or a dict with texts for keys"
            )
        return description | ({ARRAY_ARGUMENTS: arrays} if arrays else {})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.count} features)"


def for_actions(penalty: Floats, actions: int) -> Floats:
    """A penalty for each action's block of weights. Most of a state's value is taken to be common to its actions."""
    own = 0.3
    return np.kron(np.linalg.inv(1 - own + own * np.eye(actions)), penalty) if actions > 1 else penalty


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
