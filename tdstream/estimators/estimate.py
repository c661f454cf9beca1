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
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tdstream.data.archive import Arrays, as_json, as_record, fields_in, pack, section, unpack
from tdstream.data.atomic import replacing
from tdstream.data.frames import aligned
from tdstream.data.numbers import LARGEST, Array, Floats, as_array, as_table, check_numbers
from tdstream.data.schema import Schema
from tdstream.data.spelling import Spelling
from tdstream.errors import FormatError, InputError, NoValueError
from tdstream.estimators import with_constant  # noqa: F401 (a stored estimate may name its family)
from tdstream.estimators.actions import ActionValues, blend, one_hot
from tdstream.estimators.tables import frame_of
from tdstream.estimators.target import TargetPolicy
from tdstream.features import Features, from_description
from tdstream.features.base import Novelty, Rows
from tdstream.numerics.jackknife import DEFAULT_LEVEL, Jackknife
from tdstream.numerics.starts import Starts
from tdstream.numerics.support import CHANCY, REFUTED, Support
from tdstream.numerics.totals import Total, check_level

FORMAT_VERSION = 2
_VISITS_TO_CHOOSE = 30
_QUERY_NUMBERS = 1 << 20  # features held at a time while answering
_CACHED_ROWS = 8192  # an interval takes many passes over its rows, so they should stay in the cache
_FACTS = (
    "algorithm",
    "gamma",
    "transitions",
    "diagnostics",
    "version",
    "published",
    "coverage",
    "columns",
    "checksums",
)
_PARTS: dict[str, Any] = {"jackknife": Jackknife, "support": Support, "starts": Starts}
_STOOD_IN = 0.1  # a mean over the starts has a value if no more than this share of them have none


class Bounded(NamedTuple):
    """A number and its interval; with several reward signals, an array of each."""

    value: Any
    low: Any
    high: Any


class Terms(NamedTuple):
    """Some values that are asked for."""

    rows: Rows  # their product with the weights is the values
    no_data: Any  # (n,) whether all that is asked for has no data; or False, for all of them
    optimism: Floats | None = None  # (n, 1) how much of each value may come from choosing the best of noisy actions
    novelty: Novelty | None = None


class Asked(NamedTuple):
    """Checked states, and their features."""

    states: Array
    rows: Rows
    novelty: Novelty | None


class _Remembering(Rows):
    """A value and its interval ask for some products several times."""

    @cached_property
    def _products(self) -> list[tuple[Array, Floats]]:
        return []

    @cached_property
    def _squared(self) -> Rows:
        return _Remembering(*super().squared())

    def squared(self) -> Rows:
        return self._squared

    def times(self, weights: Array) -> Floats:
        for known, product in self._products:
            if known is weights:
                return product
        self._products.append((weights, super().times(weights)))
        return self._products[-1][1]


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]


@dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """Values and their intervals, from `model.estimate()`, `stream.estimate()`, `fit` or `load`.

        estimate.value([0, 2, 4])
        low, high = estimate.interval([0, 2, 4], level=0.95)

    `weights` is (K, R) and `visited` is (K,); a `Policy` has one block of K rows for each action.
    """

    features: Features
    schema: Schema
    weights: Floats
    visited: Array
    algorithm: str
    gamma: float
    transitions: int
    diagnostics: dict[str, Any] = field(default_factory=dict)
    jackknife: Jackknife | None = None
    support: Support | None = None
    state_range: tuple[Floats, Floats] | None = None
    version: int = 0
    published: float | None = None
    coverage: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] | None = None  # the `[columns]` of the log that it was fitted on
    starts: Starts | None = None
    checksums: list[str] | None = None  # of its rows, and of how they were dealt to groups

    def __post_init__(self) -> None:
        self.weights.setflags(write=False)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.algorithm}, {self.features}, {self.transitions:,} transitions)"

    @property
    def coefficients(self) -> Floats:
        """(K,), or (K, R) with R reward signals."""
        return self._per_signal(self.weights)

    @property
    def coefficient_names(self) -> list[str]:
        """One for each row of `coefficients`."""
        if self.features.states and self.schema.label_numbers:
            return list(self.schema.label_numbers)
        return list(map(str, range(self.features.count))) if self.features.states else self.features.names()

    @property
    def design(self) -> dict[str, Any] | None:
        """What was chosen from the data, if the features were. `columns` has each one's share in the values."""
        findings = self.features.findings()
        return findings and findings | {"features": self.features.count, "lambda": self.diagnostics.get("lambda")}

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

    @property
    def notes(self) -> list[str]:
        """What a user should know of how this estimate came about."""
        return list(self.diagnostics.get("notes", ()))

    def value(self, states: Any) -> Floats:
        """(n,), or (n, R). NaN where the data gives no value: `reasons` says why."""
        return self._per_signal(self.values_at(self.checked(states)))

    def values_at(self, checked: Array) -> Floats:
        """(n, R)"""
        return self._in_parts(checked, lambda asked: self.values_of(self._terms(asked)))

    def interval(self, states: Any, level: float = DEFAULT_LEVEL) -> tuple[Floats, Floats]:
        """Bounds on `value`, for sampling error and for what rests on no data; infinite where there is too little."""
        return self._bounds(self._answer(states, lambda asked: self._interval(self._terms(asked), level)))

    def answers(self, checked: Array, level: float = DEFAULT_LEVEL) -> Floats:
        """(3, n, R): `value` and `interval` together."""

        def both(asked: Asked) -> Floats:
            terms = self._terms(asked)
            values = self.values_of(terms := terms._replace(rows=_Remembering(*terms.rows)))
            return np.concatenate([values[:, :, None], self._interval(terms, level, values)], axis=2)

        return self._in_parts(checked, both).transpose(2, 0, 1)

    def to_frame(self, states: Any = None, level: float = DEFAULT_LEVEL) -> Any:
        """A table of states with their visits, value, low and high; by default, of every discrete state or cell.

        It is the kind of frame that `states` is, and otherwise an Arrow table, which has `to_pandas()`.
        """
        return frame_of(self, states, level)

    def plot(self, x: str | None = None, y: str | None = None, *, at: Any = None, signal: str | int = 0) -> Any:
        """A plotly figure of the values over one or two of the state's columns, with the others as in `at`."""
        from tdstream.estimators.display import plot

        return plot(self, x, y, at, signal)

    def _repr_html_(self) -> str:
        from tdstream.estimators.display import as_html

        return as_html(self)

    def headline(self, level: float = DEFAULT_LEVEL) -> dict[str, Any]:
        """The one figure that sums it up, if it has one, as JSON: an average-reward model's `gain`."""
        return {}

    def unsupported(self, states: Any) -> Floats:
        """(n,) from 0 to 1: how much of each value rests on states or actions with no data."""
        return self._answer(states, lambda asked: self._unsupported(self._terms(asked)))

    def reasons(self, states: Any) -> list[str | None]:
        """For each state, why it has no value, or None if it has one."""
        return list(self._answer(states, lambda asked: self._reasons(self._terms(asked))))

    def visits(self, states: Any) -> Floats:
        """(n,) how many rows started from each state's cell. NaN unless it is a table that has intervals."""
        checked = self.checked(states)
        if self.features.active != 1 or self.features.has_units or not (self.jackknife and self.jackknife.mass.any()):
            return np.full(len(checked), np.nan)
        by_cell = self.jackknife.mass.reshape(-1, self.features.count).sum(axis=0)
        return self.features.compute(as_table(checked)).times(by_cell[:, None])[:, 0].round(6)

    def sum_interval(self, states: Any, weights: ArrayLike, level: float = DEFAULT_LEVEL) -> tuple[Any, Any]:
        """Bounds on Σ weights × value(states), such as a mean over some states or the difference of two."""
        total = self.sum_of(states, weights)
        return self.with_bounds(total.value, total.margins(level))[1:]

    def start_value(self, level: float = DEFAULT_LEVEL) -> Bounded:
        """The mean value of the states in which the log's episodes started, with bounds on that of a new episode."""
        total, deviations = self.sum_of_starts()
        return self.with_bounds(total.value, total.margins(level, np.linalg.norm(deviations, axis=0)))

    def with_bounds(self, value: Floats, margins: Floats) -> Bounded:
        """From an (R,) value and its (2, R) margins."""
        low, high = np.where(np.isnan(value), [[-np.inf], [np.inf]], [value - margins[0], value + margins[1]])
        return Bounded(*(each if self.schema.signals else float(each[0]) for each in (value, low, high)))

    def sum_of(self, states: Any, weights: ArrayLike | None) -> Total:
        """Σ weights × value(states), and all that its interval is made from. The weights default to a mean's."""
        checked = self.checked(states)
        if weights is None and not len(checked):
            raise InputError("there are no states to take the mean of", column="state")
        weights = np.full(len(checked), 1 / len(checked)) if weights is None else aligned(weights, states, "weights")
        given = np.atleast_1d(as_array(weights, "weights"))
        shares = check_numbers(given, "weights", -LARGEST, LARGEST).astype(np.float64)
        if shares.shape != (len(checked),):
            raise InputError(f"expected one weight for each of {len(checked)} states, got shape {shares.shape}")
        return self._sum(checked, shares, 0)[0]

    def sum_of_starts(self) -> tuple[Total, Floats]:
        """As `sum_of`; and the (n, R) independent parts of the error that comes from which starts were drawn."""
        if (starts := self.starts) is None:
            raise NoValueError("this estimate knows of no start states: it has no rows, or release 0.1 saved it")
        if doubt := starts.doubt(self._blind_spot):
            raise NoValueError(f"it is not known where episodes start: {doubt}; or name the start states yourself")
        total, values = self._sum(self.checked(starts.states), starts.shares, _STOOD_IN)
        deviations = values - starts.shares @ values
        allowance = total.allowance + starts.unsure_share(self._blind_spot) * abs(deviations).max(axis=0)
        return dataclasses.replace(total, allowance=allowance), np.sqrt(starts.squares)[:, None] * deviations

    @property
    def _blind_spot(self) -> str | None:
        """What keeps a stream's model from seeing where trajectories came from."""
        if any(self.coverage.get(name) for name in ("missed", "aged_out", "unused")):
            return "the model did not read all of the stream's rows"
        if "samples" in self.coverage and self.starts and len(self.starts.states) > 1:
            return "an lspi model does not follow trajectories from one writer or push to another"
        return None

    def _sum(self, checked: Array, weights: Floats, tolerated: float) -> tuple[Total, Floats]:
        """The total, and each state's value. Up to a `tolerated` share of them may be anything that a value can be."""
        counted = (weights != 0) & ~np.isin(checked, self.schema.terminal) if self.schema.terminal else weights != 0
        places, size, signals = np.flatnonzero(counted), np.abs(weights[counted]).sum(), self.weights.shape[1]
        total, extra, lacking = np.zeros(len(self.weights)), np.zeros((2, 2, signals)), np.zeros(signals)
        values = np.zeros((len(checked), signals))
        for part in (places[each] for each in self.parts(len(places))):
            terms, shares = self.terms(checked[part]), weights[part] / size
            values[part] = terms.rows.times(self.weights)
            is_lacking = np.isnan(self.values_of(terms))
            sides = np.where(is_lacking, np.inf, self._allowance(terms))
            smoothing = np.where(np.isfinite(sides), self.support.smoothing(terms.rows) if self.support else 0, 0)
            if tolerated and self.support:
                sides = np.where(np.isinf(sides), abs(self.support.bounds[:, None] - values[part]), sides)
            total += terms.rows.total(shares * ~is_lacking.all(axis=1), len(total))
            lacking += abs(shares) @ is_lacking
            both = np.stack([sides, smoothing])
            extra += np.einsum("n,ksnr->ksr", abs(shares), np.where(shares[:, None] > 0, both, both[:, ::-1]))
        if tolerated and self.support and self.support.unseen is not None:
            # The allowance covers a few features with no data, which would leave the sampling error unbounded.
            total *= self.visited | (abs(total) @ ~self.visited > tolerated * abs(total).sum())
        used = np.flatnonzero(total)
        rows = Rows(used[None].astype(np.int32), total[None, used]) if len(used) else None
        value = np.where(lacking > tolerated, np.nan, weights @ values)
        return Total(value, size * extra[0], rows, self.jackknife, weights[places], size * extra[1]), values

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def checked(self, states: Any) -> Array:
        """The states of a query, in normal form. If it was fitted on a log, they are read as that log's cells were."""
        if self.spelling:
            return self.spelling.checked(states, self.features.check)
        return self.schema.check_states(states, self.features.check)

    @cached_property
    def spelling(self) -> Spelling | None:
        if self.columns is None:
            return None
        is_of_stream = self.published is not None  # each of its logs may have had another decimal mark
        return Spelling(self.schema, self.columns, self.features.known_labels(), self.state_range, is_of_stream)

    def terms(self, checked: Array) -> Terms:
        return self._terms(self._asked(checked))

    def _asked(self, states: Array) -> Asked:
        table = as_table(states)
        rows = self.features.compute(table)
        novelty = self.features.novelty(table, rows, self._visits) if self.features.is_designed else None
        return Asked(states, novelty.rows if novelty else rows, novelty)

    @cached_property
    def _visits(self) -> Floats:
        """How much data each feature has, whatever the action."""
        mass = self.jackknife.mass if self.jackknife and self.jackknife.is_known else self.visited
        return np.asarray(mass.reshape(-1, self.features.count).sum(axis=0))

    def parts(self, count: int) -> list[slice]:
        """Of so many states, those whose features may be held at a time."""
        return _slices(count, self._part_rows)

    @cached_property
    def _part_rows(self) -> int:
        return max(1, _QUERY_NUMBERS // self.features.per_state)

    def _answer(self, states: Any, query: Callable[[Asked], Array]) -> Array:
        return self._in_parts(self.checked(states), query)

    def _in_parts(self, checked: Array, query: Callable[[Asked], Array]) -> Array:
        if len(checked) > (size := min(self._part_rows, _CACHED_ROWS)):
            return np.concatenate([self._in_parts(checked[part], query) for part in _slices(len(checked), size)])
        answers = query(self._asked(checked))
        if self.schema.terminal:
            answers[np.isin(checked, self.schema.terminal)] = None if answers.dtype == object else 0
        return answers

    def _terms(self, asked: Asked) -> Terms:
        no_data = np.False_ if self._all_visited else ~asked.rows.touch(self.visited[:, None])[:, 0]
        return Terms(asked.rows, no_data, novelty=asked.novelty)

    @cached_property
    def _all_visited(self) -> bool:
        return bool(self.visited.all())

    def values_of(self, terms: Terms) -> Floats:
        """(n, R)"""
        values = terms.rows.times(self.weights)
        if self.support and (withheld := self.support.withheld(terms.rows, values)) is not None:
            values[withheld] = np.nan
        if not self._all_visited:
            values[terms.no_data] = np.nan
        return values

    def _unsupported(self, terms: Terms) -> Floats:
        shares = self.support.unsupported(terms.rows) if self.support else np.zeros(terms.rows.length)
        if terms.novelty:
            shares = shares + (1 - shares) * terms.novelty.share
        return np.where(terms.no_data, 1.0, shares)

    def _reasons(self, terms: Terms) -> Array:
        reasons, shares = np.full(terms.rows.length, None), self._unsupported(terms)
        no_data, trapped = np.broadcast_to(terms.no_data, len(reasons)), self.support.trapped if self.support else None
        in_trap = np.zeros(len(reasons)) if trapped is None else terms.rows.touch(trapped[:, None])[:, 0]
        for row in np.flatnonzero(np.isnan(self.values_of(terms)).any(axis=1)):
            if in_trap[row]:
                reasons[row] = "with no discount it has no value, since the data shows no way from it to an ending"
            elif no_data[row]:
                reasons[row] = "it has no data"
            elif self.support and shares[row] > self.support.tolerated:
                lacking = (
                    "what has not been learned yet"
                    if "update" in self.diagnostics
                    else "states or actions with no data"
                )
                reasons[row] = f"{shares[row]:.0%} of its value rests on {lacking}"
            elif self.support and self.support.refuted is not None:
                reasons[row] = REFUTED if self.support.chancy is None else CHANCY
            else:
                reasons[row] = "the fit there is far outside what the rewards could add up to"
        return reasons

    def _interval(self, terms: Terms, level: float, values: Floats | None = None) -> Floats:
        """(n, R, 2)"""
        values = self.values_of(terms) if values is None else values
        sides = self._margins(terms.rows, values, level) + self._allowance(terms)
        low, high, unknown = values - sides[0], values + sides[1], np.isnan(values)
        if self.support:
            least, most = self.support.bounds
            unknown |= (low > most + 1e-7 * abs(most)) | (high < least - 1e-7 * abs(least))
        low[unknown], high[unknown] = -np.inf, np.inf
        return np.stack([low, high], axis=-1)

    def _margins(self, rows: Rows, values: Floats, level: float) -> Floats:
        """(2, n, R): the sampling error, below and above."""
        check_level(level)
        return self.jackknife.margins(rows, values, level) if self.jackknife else np.full((2, *values.shape), np.inf)

    def _allowance(self, terms: Terms) -> Floats:
        """(2, n, R): what an interval adds to the sampling error, below and above."""
        if not self.support:
            return np.zeros((2, terms.rows.length, self.weights.shape[1]))
        sides = self.support.allowance(terms.rows)
        if terms.novelty:
            reach = terms.novelty.reach[:, None]
            sides = sides + np.where(reach > 0, self.support.room[:, None] + 1e-300, 0) * reach
        return sides

    def _bounds(self, intervals: Floats) -> tuple[Floats, Floats]:
        return self._per_signal(intervals[..., 0]), self._per_signal(intervals[..., 1])

    def _per_signal(self, values: Floats) -> Floats:
        return values if self.schema.signals else values[..., 0]

    def _facts(self) -> dict[str, Any]:
        facts = {name: getattr(self, name) for name in _FACTS}
        return facts | {"features": self.features.stored(), "shape": dataclasses.asdict(self.schema)}

    def to_bytes(self) -> bytes:
        return pack({"facts": as_json({"format": FORMAT_VERSION, **self._facts()})} | self._arrays())

    def _arrays(self) -> Arrays:
        arrays: Arrays = {"weights": self.weights, "visited": self.visited}
        if self.state_range is not None:
            arrays["state_range"] = np.array(self.state_range)
        return arrays | {name: as_record(part.arrays()) for name in _PARTS if (part := getattr(self, name))}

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
        facts |= {name: part(**fields_in(arrays[name])) for name, part in _PARTS.items() if name in arrays}
        if "spread.shifts" in arrays:
            facts["jackknife"] = Jackknife.from_format_1(section(arrays, "spread"))
        fields = facts | {
            "features": from_description(facts["features"]),
            "schema": schema,
            "weights": arrays["weights"],
            "visited": arrays["visited"],
            "state_range": tuple(arrays["state_range"]) if "state_range" in arrays else None,
        }
        if "rate" in arrays:
            rate = fields_in(arrays["rate"])
            own = Jackknife(**fields_in(arrays["rate_jackknife"])) if "rate_jackknife" in arrays else None
            return Average(**fields, rate=Total.of_one(rate["value"], rate["allowance"], own, rate["weights"].item()))
        if "target" not in facts:
            return Estimate(**fields)
        target = facts["target"] and TargetPolicy.from_description(facts["target"], schema, Estimate.from_bytes)
        plan = Estimate.from_bytes(arrays["plan"].tobytes()) if "plan" in arrays else None
        return Policy(**fields | {"target": target, "cross_fit": arrays.get("cross_fit"), "plan": plan})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an npz file. An older file of that name stays whole until the new one is."""
        with replacing(path) as draft:
            draft.write_bytes(self.to_bytes())


@dataclass(frozen=True, eq=False, repr=False)
class Average(Estimate):
    """The long-run reward per unit of time. `value` is relative: what a state earns beyond that, with a mean of 0."""

    rate: Total = field(kw_only=True)

    @property
    def gain(self) -> Any:
        """A number, or (R,) with R reward signals."""
        return self.rate.value if self.schema.signals else float(self.rate.value[0])

    def gain_interval(self, level: float = DEFAULT_LEVEL) -> tuple[Any, Any]:
        return self.with_bounds(self.rate.value, self.rate.margins(level))[1:]

    def headline(self, level: float = DEFAULT_LEVEL) -> dict[str, Any]:
        return {"gain": Bounded(self.gain, *self.gain_interval(level))._asdict()}

    def _arrays(self) -> Arrays:
        rate = as_record({name: getattr(self.rate, name) for name in ("value", "allowance", "weights")})
        own = {"rate_jackknife": as_record(self.rate.jackknife.arrays())} if self.rate.jackknife else {}
        return super()._arrays() | {"rate": rate} | own


@dataclass(frozen=True, eq=False, repr=False)
class Policy(Estimate):
    """Action values. `value` is that of the `target` policy if there is one (LSTDQ), else of the greedy one (LSPI)."""

    target: TargetPolicy | None = None
    # (2, 2, K·A): for each half of the data, the weights that chose a policy and the other half's weights for it.
    cross_fit: Floats | None = None
    plan: Policy | None = None  # if there is one, it chooses the actions, and these are the values of following it

    @property
    def actions(self) -> int:
        return len(self.weights) // self.features.count

    @property
    def action_names(self) -> list[str]:
        return list(self.schema.action_names or map(str, range(self.actions)))

    @property
    def coefficient_names(self) -> list[str]:
        names = super().coefficient_names
        return [f"{action}: {name}" for action in self.action_names for name in names]

    @property
    def outcome(self) -> str | None:
        """How it ended: "converged", "cycling", "cap", "planned", or "uninformed" if no action is better."""
        return self.diagnostics.get("outcome")

    @property
    def converged(self) -> bool:
        return self.outcome == "converged"

    @property
    def iterations(self) -> int:
        return int(self.diagnostics.get("iterations", 0))

    def q(self, states: Any) -> Floats:
        """(n, A), or (n, A, R). NaN for an action whose value the data does not give."""
        if self.support and self.support.can_withhold:
            return self._per_signal(self._for_each_action(states, self.values_of))
        return self._per_signal(self._answer(states, lambda asked: self._action_values.of(asked.rows)))

    def greedy(self, states: Any) -> Array:
        """The best action among those with data, by the first reward signal; action 0 if none has any."""
        if self.plan and self._all_visited:
            return self.plan.greedy(self.checked(states))
        return self._answer(states, self._chosen)

    def _chosen(self, asked: Asked) -> Array:
        values = self._action_values
        return values.best_tried(asked.rows, self.plan.q(asked.states)) if self.plan else values.best(asked.rows)

    def greedy_names(self, states: Any) -> list[str]:
        """`greedy`, by the actions' names."""
        return list(map(self.action_names.__getitem__, self.greedy(states).tolist()))

    def q_interval(self, states: Any, level: float = DEFAULT_LEVEL) -> tuple[Floats, Floats]:
        """Bounds on `q`, as `interval` gives them on `value`."""
        return self._bounds(self._for_each_action(states, lambda terms: self._interval(terms, level)))

    @cached_property
    def _action_values(self) -> ActionValues:
        return ActionValues(self.weights, self.visited, self.actions, self.features.required)

    def _for_each_action(self, states: Any, query: Callable[[Terms], Floats]) -> Floats:
        def stacked(asked: Asked) -> Floats:
            choices = (np.tile(choice, (len(asked.states), 1)) for choice in np.eye(self.actions))
            return np.stack([query(self._terms_for(asked, choice, False)) for choice in choices], axis=1)

        return self._answer(states, stacked)

    def _terms(self, asked: Asked) -> Terms:
        if self.target:
            return self._terms_for(asked, self.target.shares(asked.states), False)
        return self._terms_for(asked, one_hot(self._chosen(asked), self.actions), True)

    def _terms_for(self, asked: Asked, shares: Floats, is_greedy: bool) -> Terms:
        rows = asked.rows
        blended = blend(rows, shares, self.features.count)
        no_data: Any = np.False_
        if not self._all_visited:
            lacking = (shares > 0) & np.isnan(self._action_values.of(rows)[:, :, 0])
            # Without a typical value to stand in for an action, a policy that ever takes it has no value.
            is_filled = self.support is not None and self.support.tolerated < 1
            no_data = (lacking == (shares > 0)).all(axis=1) if is_filled else lacking.any(axis=1)
        if self.plan:
            gap = blended.times(self.weights) - (shares * self.plan.q(asked.states)).sum(axis=1, keepdims=True)
            return Terms(blended, no_data, abs(gap) + (np.inf if self.outcome == "uninformed" else 0), asked.novelty)
        if self.cross_fit is None:
            return Terms(blended, no_data, None, asked.novelty)
        fair = 0.0
        for chooser, judge in self._cross_values:
            chosen = one_hot(chooser.best(rows), self.actions) if is_greedy else shares
            fair += np.einsum("na,nar->nr", chosen, judge.of(rows, 0)) / 2
        return Terms(blended, no_data, np.maximum(blended.times(self.weights) - fair, 0), asked.novelty)

    @cached_property
    def _cross_values(self) -> list[list[ActionValues]]:
        assert self.cross_fit is not None
        return [
            [ActionValues(weights[:, None], self.visited, self.actions, self.features.required) for weights in half]
            for half in self.cross_fit
        ]

    def _allowance(self, terms: Terms) -> Floats:
        sides = super()._allowance(terms)
        if terms.optimism is not None and self.plan:
            sides += terms.optimism  # a plan's own values may lie on either side
        elif terms.optimism is not None and self.jackknife:
            sides[0] += terms.optimism
            # Among actions that were each tried a few times, the best is one that has been lucky in both halves.
            sides[:, self.jackknife.evidence(terms.rows)[0] < _VISITS_TO_CHOOSE] = np.inf
        return sides

    def _arrays(self) -> Arrays:
        arrays = super()._arrays() | ({} if self.cross_fit is None else {"cross_fit": self.cross_fit})
        return arrays | ({"plan": np.frombuffer(self.plan.to_bytes(), np.uint8)} if self.plan else {})

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"target": self.target and self.target.describe()}


def load(path: str | os.PathLike[str]) -> Estimate:
    """Read an estimate that `save` wrote. No code is run or imported."""
    try:
        return Estimate.from_bytes(Path(path).read_bytes())
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
