"""An immutable result that answers queries by itself."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tdstream.data.archive import Arrays, pack, section, unpack, within
from tdstream.data.atomic import replacing
from tdstream.data.numbers import LARGEST, Array, Floats, as_table, check_range
from tdstream.data.schema import Schema
from tdstream.errors import FormatError, InputError
from tdstream.estimators.actions import ActionValues, blend, one_hot
from tdstream.estimators.target import TargetPolicy
from tdstream.features import Features, from_description
from tdstream.features.base import Rows
from tdstream.numerics.jackknife import DEFAULT_LEVEL, Jackknife

FORMAT_VERSION = 2
_QUERY_NUMBERS = 1 << 20  # features held at a time while answering
_FACTS = ("algorithm", "gamma", "transitions", "diagnostics", "version", "published", "coverage", "columns")


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """`weights` is (K, R) and `visited` is (K,); a `Policy` has one block of K rows for each action."""

    features: Features
    schema: Schema
    weights: Floats
    visited: Array
    algorithm: str
    gamma: float
    transitions: int
    diagnostics: dict[str, Any] = field(default_factory=dict)
    jackknife: Jackknife | None = None
    state_range: tuple[Floats, Floats] | None = None
    version: int = 0
    published: float | None = None
    coverage: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] | None = None  # the `[columns]` of the log that it was fitted on

    def __post_init__(self) -> None:
        self.weights.setflags(write=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.algorithm}, {self.features}, {self.transitions:,} transitions)"

    @property
    def coefficients(self) -> Floats:
        """(K,), or (K, R) with R reward signals."""
        return self._per_signal(self.weights)

    @property
    def labels(self) -> tuple[str, ...] | None:
        return self.schema.labels

    @property
    def signals(self) -> tuple[str, ...] | None:
        return self.schema.signal_names

    @property
    def has_intervals(self) -> bool:
        return self.jackknife is not None

    @property
    def age(self) -> float | None:
        """Seconds since it was published."""
        return None if self.published is None else max(0.0, time.time() - self.published)

    def value(self, states: Any) -> Floats:
        """(n,), or (n, R). NaN for a state none of whose features was ever visited."""
        return self._per_signal(self._answer(states, self._values))

    def interval(self, states: Any, level: float = DEFAULT_LEVEL) -> tuple[Floats, Floats]:
        """Bounds on the sampling error of `value`; infinite where there is too little data."""
        return self._bounds(self._answer(states, lambda part, rows: self._interval(self._terms(part, rows), level)))

    def sum_interval(self, states: Any, weights: ArrayLike, level: float = DEFAULT_LEVEL) -> tuple[Any, Any]:
        """Bounds on Σ weights × value(states), such as a mean start value or the difference of two states."""
        checked, shares = self._checked(states), np.atleast_1d(np.asarray(weights, np.float64))
        if shares.shape != (len(checked),):
            raise InputError(f"expected one weight for each of {len(checked)} states, got shape {shares.shape}")
        check_range(shares, "weights", -LARGEST, LARGEST)
        total = np.zeros(len(self.weights))
        for part in self._parts(len(checked)):
            rows = self.features.compute(as_table(checked[part]))
            total += self._terms(checked[part], rows).total(shares[part], len(total))
        used = np.flatnonzero(total) if total.any() else np.zeros(1, int)
        low, high = self._bounds(self._interval(Rows(used[None].astype(np.int32), total[None, used]), level))
        return low[0], high[0]

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def _checked(self, states: Any) -> Array:
        return self.schema.check_states(states, self.features.check)

    def _parts(self, count: int) -> list[slice]:
        return [slice(start, start + self._part_rows) for start in range(0, count, self._part_rows)]

    @cached_property
    def _part_rows(self) -> int:
        return max(1, _QUERY_NUMBERS // self.features.per_state)

    def _answer(self, states: Any, query: Callable[[Array, Rows], Array]) -> Array:
        checked = self._checked(states)
        if len(checked) <= self._part_rows:
            return query(checked, self.features.compute(as_table(checked)))
        return np.concatenate([self._answer(checked[part], query) for part in self._parts(len(checked))])

    def _values(self, states: Array, rows: Rows) -> Floats:
        values = rows.times(self.weights)
        if not self._all_visited:
            values[~rows.touch(self.visited[:, None])[:, 0]] = np.nan
        return values

    @cached_property
    def _all_visited(self) -> bool:
        return bool(self.visited.all())

    def _terms(self, states: Array, rows: Rows) -> Rows:
        """The rows whose product with the weights is each state's value."""
        return rows

    def _interval(self, terms: Rows, level: float) -> Floats:
        """(n, R, 2)"""
        if not 0 < level < 1:
            raise InputError(f"level must lie between 0 and 1, such as 0.95; got {level}")
        values = terms.times(self.weights)
        margins = self.jackknife.margins(terms, values, level) if self.jackknife else np.inf
        return np.stack([values - margins, values + margins], axis=-1)

    def _bounds(self, intervals: Floats) -> tuple[Floats, Floats]:
        return self._per_signal(intervals[..., 0]), self._per_signal(intervals[..., 1])

    def _per_signal(self, values: Floats) -> Floats:
        return values if self.schema.signals else values[..., 0]

    def _facts(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in _FACTS}
        return facts | {"features": self.features.describe(), "shape": dataclasses.asdict(self.schema)}

    def to_bytes(self) -> bytes:
        facts = json.dumps({"format": FORMAT_VERSION, **self._facts()}).encode()
        arrays: Arrays = {"facts": np.frombuffer(facts, np.uint8), "weights": self.weights, "visited": self.visited}
        if self.state_range is not None:
            arrays["state_range"] = np.array(self.state_range)
        return pack(arrays | (within("spread", self.jackknife.arrays()) if self.jackknife else {}))

    @staticmethod
    def from_bytes(data: bytes) -> Estimate:
        return Estimate.from_arrays(unpack(data))

    @staticmethod
    def from_arrays(arrays: Arrays) -> Estimate:
        if "facts" not in arrays:
            raise FormatError("this npz archive is not a tdstream estimate")
        facts = json.loads(arrays["facts"].tobytes())
        if (version := facts.pop("format")) > FORMAT_VERSION:
            raise FormatError(f"the estimate has format {version}, and this release reads {FORMAT_VERSION}: upgrade")
        schema = Schema.from_json(facts.pop("shape"))
        spread = section(arrays, "spread")
        fields = facts | {
            "features": from_description(facts["features"]),
            "schema": schema,
            "weights": arrays["weights"],
            "visited": arrays["visited"],
            "jackknife": Jackknife(**spread) if spread else None,
            "state_range": tuple(arrays["state_range"]) if "state_range" in arrays else None,
        }
        if "target" not in facts:
            return Estimate(**fields)
        target = facts["target"] and TargetPolicy.from_description(facts["target"], schema, Estimate.from_bytes)
        return Policy(**fields | {"target": target})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an npz file. An older file of that name stays whole until the new one is."""
        with replacing(path) as draft:
            draft.write_bytes(self.to_bytes())


@dataclass(frozen=True, eq=False, repr=False)
class Policy(Estimate):
    """Action values. `value` is that of the `target` policy if there is one (LSTDQ), else of the greedy one (LSPI)."""

    target: TargetPolicy | None = None

    @property
    def actions(self) -> int:
        return len(self.weights) // self.features.count

    @property
    def outcome(self) -> str | None:
        """How policy iteration ended: "converged", "cycling" or "cap"."""
        return self.diagnostics.get("outcome")

    @property
    def converged(self) -> bool:
        return self.outcome == "converged"

    @property
    def iterations(self) -> int:
        return int(self.diagnostics.get("iterations", 0))

    def q(self, states: Any) -> Floats:
        """(n, A), or (n, A, R). NaN for an action with no data in a state."""
        return self._per_signal(self._answer(states, lambda _, rows: self._action_values.of(rows)))

    def greedy(self, states: Any) -> Array:
        """The best action among those with data, by the first reward signal; action 0 if none has any."""
        return self._answer(states, lambda _, rows: self._action_values.best(rows))

    def q_interval(self, states: Any, level: float = DEFAULT_LEVEL) -> tuple[Floats, Floats]:
        def intervals(part: Array, rows: Rows) -> Floats:
            choices = (np.tile(choice, (len(part), 1)) for choice in np.eye(self.actions))
            terms = (blend(rows, choice, self.features.count) for choice in choices)
            return np.stack([self._interval(each, level) for each in terms], axis=1)

        return self._bounds(self._answer(states, intervals))

    @cached_property
    def _action_values(self) -> ActionValues:
        return ActionValues(self.weights, self.visited, self.actions)

    def _shares(self, states: Array, rows: Rows) -> Floats:
        return self.target.shares(states) if self.target else one_hot(self._action_values.best(rows), self.actions)

    def _values(self, states: Array, rows: Rows) -> Floats:
        shares = self._shares(states, rows)[:, :, None]
        values: Floats = np.where(shares > 0, shares * self._action_values.of(rows), 0).sum(axis=1)
        return values

    def _terms(self, states: Array, rows: Rows) -> Rows:
        return blend(rows, self._shares(states, rows), self.features.count)

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"target": self.target and self.target.describe()}


def load(path: str | os.PathLike[str]) -> Estimate:
    """Read an estimate that `save` wrote. No code is run or imported."""
    try:
        return Estimate.from_bytes(Path(path).read_bytes())
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
