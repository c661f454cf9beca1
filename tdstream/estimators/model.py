"""The driver of every estimator. It owns the checks, the lanes, going back after a runaway, and checkpoints."""

from __future__ import annotations

import copy
import dataclasses
import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tdstream.data.archive import Arrays, as_json, pack, section, unpack, within
from tdstream.data.atomic import replacing
from tdstream.data.deltas import Deltas
from tdstream.data.numbers import Array, Floats
from tdstream.data.packer import RowPacker
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions, by_name
from tdstream.errors import DivergedError, FormatError, InputError, SpecError
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.held_out import HeldOut, Targets, predictions, score, targets_of
from tdstream.estimators.migrations import from_format_1, new_in_format_2
from tdstream.estimators.options import MOST_ACTIONS, MOST_SIGNALS, Options
from tdstream.estimators.target import TargetPolicy
from tdstream.features import Features, from_description
from tdstream.features.arguments import feature_count, whole
from tdstream.jit.interrupts import uninterrupted
from tdstream.jit.tiers import tiers
from tdstream.numerics.audit import MANY_CUTS
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.groups import FEWEST_GROUPS, Groups
from tdstream.numerics.handovers import Handovers
from tdstream.numerics.incremental import Runaway
from tdstream.numerics.lanes import Lanes
from tdstream.numerics.layout import Layout
from tdstream.numerics.memory import copied
from tdstream.numerics.observed import Background, Observed
from tdstream.numerics.outgrowing import checked_against_design
from tdstream.numerics.provenance import note_rows
from tdstream.numerics.restarts import find_restarts, new_history
from tdstream.numerics.returns import Probes, ReturnSample
from tdstream.numerics.starts import StartTable
from tdstream.numerics.steps import TOTALS, Steps, steps_of
from tdstream.numerics.stranding import allowing_for_stranded
from tdstream.numerics.sums import Sums
from tdstream.numerics.weights import Weights

if TYPE_CHECKING:
    from tdstream.numerics.fixed_point import FixedPoint, Setting

FORMAT = 2
_BUFFERED_ROWS = 2048
_FEW_NUMBERS = 16_384  # copying more would cost as much as the call that it saves
_CHUNK_NUMBERS, _LONGEST_CHUNK = 1 << 22, 32_768
_CHUNK_ENTRIES = 1 << 21  # the most that one chunk should add to a sparse A
_HALF_LIVES_BEFORE_RESCALING, _HALF_LIVES_A_CHUNK = 256, 128  # together they keep weights below 2^384
_COUNTS = ("transitions", "episodes", "cuts", "evicted", "clipped", "autoresets")


class Model(ABC):
    """An estimator declares the class attributes below, and defines `_update` and `estimate`.

    One thread at a time may use a model. Without a `schema`, the first rewards decide how many signals there are.
    """

    algorithm: ClassVar[str]  # its name in a spec
    takes: ClassVar[tuple[str, ...]]  # its options, beside gamma
    keeps: ClassVar[type[Sums] | type[Weights]]  # sums add across shards, and weights do not
    learns_actions: ClassVar[bool] = False  # whether it has one block of weights for each action
    needs_all_samples: ClassVar[bool] = False  # then it cannot be checkpointed, and a stream retains its rows instead
    uses_ratios: ClassVar[bool] = True
    is_discounted: ClassVar[bool] = True  # if not, it takes no gamma
    lane_numbers: ClassVar[int] = 0  # how many numbers each lane carries beside its trace

    def __init__(
        self, features: Features, gamma: float, lam: float = 0.0, *, schema: Schema | None = None, **options: Any
    ) -> None:
        self._start(features, schema, None, options | {"gamma": gamma, "lam": lam})

    @abstractmethod
    def _update(self, chunk: Chunk, steps: Steps) -> None:
        """Learn a chunk of checked rows."""

    @abstractmethod
    def estimate(self) -> Estimate:
        """The values that the rows so far give. Raises NoValueError if no value function fits them."""

    # Setting up

    def _start(self, features: Features, schema: Schema | None, actions: Any, options: dict[str, Any]) -> None:
        if not isinstance(features, Features):
            raise SpecError(f"features: expected a family from tdstream.features, such as Tabular(5); got {features!r}")
        self.features, self.options = features, Options.of(self.algorithm, self.takes, options)
        self._signals_known = schema is not None
        if schema is None:
            actions = whole("actions", actions, most=MOST_ACTIONS) if self.learns_actions else None
            schema = features.schema(actions)
        if "policy" in self.takes and not isinstance(self.options.policy, TargetPolicy):
            self.options = dataclasses.replace(self.options, policy=TargetPolicy(self.options.policy, schema))
        self._fallible = features.fallible or bool(self.options.policy and self.options.policy.fallible)
        self._reset(schema)

    @classmethod
    def plan(cls, features: Features, schema: Schema, options: Options) -> tuple[int, int, Layout]:
        """The number of weights and of signals, and the layout, of a new model."""
        blocks = schema.actions or 1 if cls.learns_actions else 1
        unknowns, signals = feature_count(features.count * blocks, "use fewer actions"), schema.signals or 1
        layout = Layout.choose(features, unknowns, signals, options.lam, options.half_life, options.intervals)
        return unknowns, signals, layout if cls.keeps is Sums else dataclasses.replace(layout, groups=FEWEST_GROUPS)

    def _reset(self, schema: Schema, layout: Layout | None = None) -> None:
        """Start again with nothing learned."""
        options = self.options
        self._unknowns, signals, chosen = self.plan(self.features, schema, options)
        layout = layout or chosen
        if self.keeps is Sums:
            self._state: Any = Sums(self._unknowns, signals, layout)
        else:
            self._state = Weights(self._unknowns, signals, options.initial, not options.step, self.features.has_units)
        self.schema, self._layout = schema, layout
        self._totals, self._stopped_at, self._restarts = np.zeros(1, TOTALS), np.zeros(1, np.int64), new_history()
        self._observed, self._groups = Observed(self.features, signals), Groups(layout.groups, options.half_life)
        self._starts, self._handovers = StartTable(schema.width, schema.states), Handovers()
        is_scored = (layout.groups > 1 or options.lam > 0 or not self.is_discounted) and not self.learns_actions
        self._sample = None
        if is_scored or (self.learns_actions and self.features.prior()):
            self._sample = ReturnSample(schema.width, signals + self.learns_actions, layout.sampled, options.half_life)
        self._detach()

    def _detach(self) -> None:
        """Make anew all that a copy must not share."""
        width = len(self._state.w) if self.options.update == "true_online" else self.lane_numbers
        self._lanes = Lanes(self.options.lanes or self._layout.lane_limit(self.features), width)
        self._buffer = bytearray()
        self._deltas = Deltas()
        self._last_sound: tuple[Arrays, int] | None = None
        for name in ("_trace", "_chunk_rows", "_most_to_buffer", "_packer"):
            vars(self).pop(name, None)

    # Reading

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.features}, gamma={self.options.gamma}, {self.transitions:,} transitions)"

    @property
    def transitions(self) -> int:
        """How many rows have been learned."""
        return self._clock + (len(self._buffer) // self._packer.row_bytes if self._buffer else 0)

    @property
    def counts(self) -> dict[str, int]:
        """Rows, episodes, cut traces, evicted lanes, clipped states, and the lanes that are open now."""
        self._catch_up()
        return {name: int(self._totals[name][0]) for name in _COUNTS} | {"lanes": len(self._lanes)}

    @property
    def stopped(self) -> str | None:
        """Why the model learns no more, if it does not."""
        self._catch_up()
        if not self._stopped_at[0]:
            return None
        cure = f"use a step below {self.options.step:g}, leave it out" if self.options.step else "lower lambda"
        cause = "its values outgrew any sum of the rewards"
        return f"TD diverged at transition {self._stopped_at[0]:,}: {cause}; {cure}, or use LSTD"

    @property
    def A(self) -> Any:
        """Σ z (φ − γφ')ᵀ: an array, or a SciPy sparse array for a large sparse model."""
        return self._sums().matrices()[0] / self._newest_weight

    @property
    def b(self) -> Floats:
        """Σ z r: (K,), or (K, R)."""
        b: Floats = self._sums().b.sum(axis=0).T / self._newest_weight
        return b if self.schema.signals else b[:, 0]

    def held_out(self, estimate: Estimate | None = None) -> HeldOut | None:
        """The error of `estimate` (by default a new one) on returns that it did not learn from, if that is known."""
        scored = self.scored_rows(estimate)
        return scored and score(*scored, self.schema.signals is not None)

    def scored_rows(self, estimate: Estimate | None = None) -> tuple[Targets, Floats] | None:
        """The rows behind `held_out`, and their predicted values."""
        self._catch_up()
        # Off-policy returns belong to the behaviour policy, so they say nothing of the target's values.
        if self._sample is None or self.learns_actions or self._totals[0].off_policy:
            return None
        targets = targets_of(self._sample.probes, self._layout.groups)
        if self.keeps is Weights:
            clock, earlier = self._state.upkeep[0].earlier_at, self._state.earlier[0].T
            targets = targets.after(clock)
            return (targets, predictions(self.features, targets, lambda _: earlier)) if clock else None
        estimate = estimate or self.estimate()
        weights, jackknife = estimate.weights, estimate.jackknife
        if jackknife is None or not jackknife.is_known:
            return None
        return targets, predictions(self.features, targets, lambda group: weights + jackknife.shifts[:, group])

    def sampled_states(self) -> Floats:
        """(n, width): a uniform sample of the states that it has learned from, if it keeps one."""
        self._catch_up()
        if self._sample is None:
            return np.empty((0, self.schema.width))
        probes = self._sample.probes
        return probes.states[probes.weight > 0]

    def rows_seen(self) -> tuple[int, int]:
        """Two models that give the same have, as far as can be told, learned the same rows in the same order."""
        self._catch_up()
        return self.transitions, self._sample.digest() if self._sample else id(self)

    def _sums(self) -> Sums:
        if not isinstance(self._state, Sums):
            raise AttributeError(f"{self.algorithm} keeps weights, not the sums A and b")
        self._catch_up()
        return self._state

    @property
    def _clock(self) -> int:
        return int(self._totals["transitions"][0])

    @property
    def _newest_weight(self) -> float:
        """With a half-life, new rows weigh more instead of old ones less, so only what a row touches changes."""
        return float(2.0 ** ((self._clock - int(self._totals["origin"][0])) / (self.options.half_life or np.inf)))

    def _background(self) -> Background:
        self._catch_up()
        return self._observed.background(self.features, self.options.gamma, self._totals[0], self._groups.latest_block)

    def _solved(self, sums: Sums | None = None, among: slice = slice(None)) -> FixedPoint:
        """The solution of A θ = b, for this model's sums or others like them."""
        from tdstream.numerics.fixed_point import FixedPoint  # SciPy is slow to import, and a writer lacks it
        from tdstream.numerics.penalised import PenalisedPoint

        if (prior := self.features.prior()) and self.options.ridge != 0:
            return PenalisedPoint(sums or self._sums(), self._setting(), among, prior)
        return FixedPoint(sums or self._sums(), self._setting(), among)

    def _setting(self) -> Setting:
        from tdstream.numerics.fixed_point import Setting

        background, options = self._background(), self.options
        ages = self._newest_weight, options.half_life
        return Setting(background, options.ridge, *ages, self.features.count, options.gamma, options.lam)

    def _probes(self, fields: dict[str, Any]) -> Probes | None:
        """The sampled steps, with the rewards that the values in `fields` add up."""
        return self._sample.probes if self._sample else None

    def _described(self, fields: dict[str, Any], **diagnostics: Any) -> dict[str, Any]:
        """`fields`, with those of an estimate that do not depend on the algorithm."""
        if prior := self.features.prior():
            probes = self._probes(fields)
            fields = checked_against_design(
                fields, self.features, prior, probes, self._background(), not self.is_discounted
            )
            fields = allowing_for_stranded(fields, self.features, prior, probes) if probes else fields
            if fields["diagnostics"].get("outgrown"):
                note = "the rows differ from those that the features were chosen on, so the intervals are wider"
                diagnostics["notes"] = [*diagnostics.get("notes", ()), note]
        totals, counts = self._totals[0], self.counts
        del counts["lanes"]
        if totals.off_policy:
            diagnostics["effective_samples"] = float(totals.ratio_sum**2 / max(totals.ratio_square_sum, 1e-300))
        if not self.options.autoresets:
            diagnostics["learns_autoresets"] = True  # so `score` does too
        if counts["autoresets"]:
            note = (
                f"{counts['autoresets']:,} rows were left out as the steps in which a Gymnasium vector environment "
                "resets: each has no reward, and starts from the next_state on which the episode before it ended. "
                "If they are real steps, set the model's `autoresets` to false"
            )
            diagnostics["notes"] = [*diagnostics.get("notes", ()), note]
        if self.options.lam and counts["cuts"] > MANY_CUTS * counts["transitions"] + 10:
            note = (
                f"{counts['cuts']:,} rows do not start where their lane's last row led. With lambda above 0 the values "
                "need each trajectory's rows in the order in which they happened: give `trajectory`, or use lambda 0"
            )
            diagnostics["notes"] = [*diagnostics.get("notes", ()), note]
        if (named := self.schema.named) and (places := self.features.places):
            used = {named.owners[place].name for place in places}
            if unused := [name for name in named.places if name not in used]:
                note = f"these features take no account of {', '.join(unused)}; the automatic ones would"
                diagnostics["notes"] = [*diagnostics.get("notes", ()), note]
        if self.stopped:
            diagnostics["stopped"] = self.stopped
        about = {"features": self.features.count, "lambda": self.options.lam} | diagnostics
        return fields | {
            "features": self.features,
            "schema": self.schema,
            "algorithm": self.algorithm,
            "gamma": self.options.gamma,
            "transitions": counts.pop("transitions"),
            "state_range": self._observed.state_range,
            "starts": self._starts.starts(counts["episodes"], counts["cuts"] + counts["evicted"], self._handovers),
            "checksums": [f"{int(totals[name]) % 2**64:x}" for name in ("row_sum", "group_sum")],
            "diagnostics": about | fields.get("diagnostics", {}) | counts,
        }

    # Learning

    def learn_many(self, batch: Transitions) -> None:
        """Learn all the rows; or, if any is bad, none. A few are checked and copied, to be learned with later ones."""
        if isinstance(batch, Transitions) and 0 < len(batch) <= self._most_to_buffer and self._can_buffer():
            self._keep(self._packer.pack_checked(self._check(batch)))
        else:
            self.learn_now(batch)

    def learn_now(self, batch: Transitions, salts: Array | None = None) -> None:
        """As `learn_many`, but no row waits. A stream gives the `salts` by which it keeps its writers' lanes apart."""
        self._learn_buffered()
        self._learn(batch, salts)

    def learn_one(
        self, state: Any, reward: Any, next_state: Any, terminated: Any = False, *more: Any, **named: Any
    ) -> None:
        """Check and copy one row, with the columns of `Transitions`.

        Rows are learned in runs, and always before the model is read.
        """
        if self._can_buffer() and (self.options.update == "step" or by_name(more, named).get("ratio") is None):
            self._keep(self._packer.pack(state, reward, next_state, terminated, more, named))
        else:
            self.learn_now(Transitions.of_row(state, reward, next_state, terminated, by_name(more, named)))

    @cached_property
    def _packer(self) -> RowPacker:
        """It refers back to the model, and a copy that is only solved should be freed at once."""
        return RowPacker(self.schema, self.features.largest, self._check)

    def _can_buffer(self) -> bool:
        return self._signals_known and not (self._fallible or self._stopped_at[0])

    @cached_property
    def _most_to_buffer(self) -> int:
        """A given step may diverge, and a sparse A outgrow memory. The call that brought the rows should say so."""
        if self.options.step or self._has_sparse_a:
            return 0
        return min(_BUFFERED_ROWS // 4, _FEW_NUMBERS // (self.schema.width + (self.schema.signals or 1)))

    def _keep(self, packed: bytes) -> None:
        self._buffer += packed
        if len(self._buffer) >= _BUFFERED_ROWS * self._packer.row_bytes:
            self._learn_buffered()

    def end_traces(self) -> None:
        """Let no later row continue an earlier one."""
        self._catch_up()
        self._lanes.close_idlest(len(self._lanes))
        self._handovers.end_pieces()

    def _catch_up(self) -> None:
        with suppress(DivergedError):  # `stopped` tells of it
            self._learn_buffered()

    def _learn_buffered(self) -> None:
        if self._buffer:
            with uninterrupted():  # the calls that brought these rows have returned
                rows, self._buffer = bytes(self._buffer), bytearray()
                self._learn(self._packer.unpack([rows]))

    def _learn(self, batch: Transitions, salts: Array | None = None) -> None:
        if self._stopped_at[0]:
            raise DivergedError(self.stopped)
        schema = self.schema if self._signals_known else self._schema_for(batch)
        checked = self._check(batch, schema)
        tiers.expect(len(checked) * self._steps_a_row)
        policy, size = self.options.policy and self.options.policy.shares, self._chunk_rows
        chunks: Iterable[Chunk] = (
            Chunk(checked, slice(start, start + size), self.features, policy) for start in range(0, len(checked), size)
        )
        if self._fallible:  # the user's code can fail on any row, so it runs on all before the first is learned
            chunks = list(chunks)
        if len(checked) and not self._signals_known:
            if schema != self.schema:
                self._reset(schema)
            self._signals_known = True
        for chunk in chunks:
            with uninterrupted():
                self._prepare(len(chunk))
                self._handovers.observe(chunk, salts)
                try:
                    self._learn_chunk(chunk)
                except Runaway as runaway:
                    self._go_back(len(chunk) - runaway.args[0] - 1)
                    raise DivergedError(self.stopped) from None

    def _schema_for(self, batch: Transitions) -> Schema:
        rewards: Array = getattr(batch, "reward", np.empty(0))
        if rewards.ndim == 2 and not 0 < rewards.shape[1] <= MOST_SIGNALS:
            raise InputError(f"expected 1 to {MOST_SIGNALS} signals, got {rewards.shape[1]}", column="reward")
        return dataclasses.replace(self.schema, signals=rewards.shape[1] if rewards.ndim == 2 else None)

    def _check(self, batch: Transitions, schema: Schema | None = None) -> Transitions:
        checked = (schema or self.schema).check(batch, self.features.check)
        if self.options.update != "step" and checked.ratio is not None:
            for row in np.flatnonzero(checked.ratio != 1):
                raise InputError('TD learns from ratios only with update="step"', row=int(row), column="ratio")
        if not self.uses_ratios:
            checked.ratio = None
        return checked

    @cached_property
    def _chunk_rows(self) -> int:
        rows = max(_CHUNK_NUMBERS // max(self.features.per_state, self.features.state_size), 1024)
        if self._has_sparse_a:
            rows = min(rows, max(256, _CHUNK_ENTRIES // self._entries_a_row))
        return int(min(rows, _LONGEST_CHUNK, _HALF_LIVES_A_CHUNK * (self.options.half_life or np.inf)))

    @cached_property
    def _steps_a_row(self) -> int:
        """About how many the interpreter would take."""
        if self.keeps is Weights:
            return 250 + 5 * self.features.per_state
        if not self.features.active:
            return 50 + 2 * self.features.per_state
        return 50 + (
            self._entries_a_row if self._has_sparse_a else 2 * self.features.per_state**2 + self._unknowns // 16
        )

    @property
    def _has_sparse_a(self) -> bool:
        return self.keeps is Sums and not self._layout.dense

    @property
    def _entries_a_row(self) -> int:
        """About the most that a row adds to a sparse A."""
        decay = self.options.gamma * self.options.lam
        return int(self.features.per_state**2 * (min(31 / (1 - decay), 1000) if 0 < self.options.lam < 1 else 2))

    def _prepare(self, rows: int) -> None:
        """What must happen between chunks, while no lane is part way through one."""
        if self._has_sparse_a:
            self._state.check_growth(min(rows * self._entries_a_row, _CHUNK_ENTRIES))
        if self.options.half_life and self._newest_weight > 2.0**_HALF_LIVES_BEFORE_RESCALING:
            self._state.scale(1 / self._newest_weight)
            self._starts.scale(1 / self._newest_weight)
            self._totals["origin"] = self._clock
        if self.keeps is Weights and self._state.is_sound:
            # Copying the weights must not cost more than learning the rows since the last copy did.
            since = self._clock - self._last_sound[1] if self._last_sound else np.inf
            if since * self.features.per_state >= self.features.count:
                self._last_sound = copy.deepcopy(self._state.answering()), self._clock

    def _learn_chunk(self, chunk: Chunk) -> None:
        options, lanes, links, clock = self.options, self._lanes, chunk.links, self._clock
        slots, are_new, cuts = lanes.enter(links, chunk.states)
        rows = chunk.states, chunk.rewards, chunk.next_states, chunk.terminated
        kind = self.schema.is_discrete, options.autoresets
        resumes, autoresets = find_restarts(self._restarts, *rows, chunk.column("duration"), links, clock, *kind)
        weights = chunk.weights_without(autoresets)
        columns = chunk.terminated, chunk.column("duration"), chunk.column("ratio"), weights
        rates = options.gamma, options.lam, options.half_life or np.inf
        self._starts.observe(chunk, are_new, autoresets, clock, self._newest_weight, rates[2])
        steps = steps_of(lanes.records, self._totals, links, slots, *columns, *rates)
        clipped = self._observed.observe(chunk, steps, weights, clock)
        if self._layout.groups > 1:
            self._groups.deal(lanes.records, links, steps, resumes)
        self._update(chunk, steps)
        # These come last, since they jump about in rows that the update has then brought into the cache.
        note_rows(self._totals, chunk.states, chunk.rewards, chunk.terminated, steps.group, self._layout.groups)
        if self._sample:
            self._sample.observe(chunk, steps, weights, clock, len(lanes.records))
        evicted = lanes.leave(links, slots, chunk.next_states, clock + len(chunk))
        for name, count in (
            ("cuts", cuts),
            ("autoresets", len(autoresets)),
            ("clipped", clipped),
            ("evicted", evicted),
        ):
            if count:
                self._totals[name] += count

    def _go_back(self, rows_left: int) -> None:
        """Stop, with the last weights that were sound."""
        assert self._last_sound is not None
        self._stopped_at[0] = self._clock - rows_left
        arrays, self._totals["transitions"] = self._last_sound
        live = self._state.arrays()
        for name, array in arrays.items():
            live[name][...] = array

    # Copying and adding

    def copy(self) -> Self:
        """An independent model with what has been learned so far, and no open traces."""
        self._catch_up()
        twin = copy.copy(self)
        twin._state, twin._sample = self._state.copy(), self._sample and self._sample.copy()
        for name in ("_totals", "_stopped_at", "_restarts", "_groups", "_observed", "_starts", "_handovers"):
            setattr(twin, name, _with_own_arrays(getattr(self, name)))
        twin._detach()
        twin._handovers.end_pieces()
        return twin

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def solving_with(self, **options: Any) -> Self:
        """This model, or a copy if it differs in these options, which must play no part in learning."""
        if all(getattr(self.options, name) == value for name, value in options.items()):
            return self
        twin = self.copy()
        twin.options = dataclasses.replace(self.options, **options)
        return twin

    def __add__(self, other: Self) -> Self:
        """The model of both models' data. With a half-life, each has aged by its own rows."""
        if not isinstance(other, Model):
            return NotImplemented
        if self.keeps is not Sums or self.needs_all_samples:
            raise SpecError(f"{self.algorithm} models do not add: only least-squares statistics are sums")
        both_begun = self._signals_known and other._signals_known
        mine, theirs = (
            [type(each), each.options, each.features.describe(), getattr(each.features, "code", None)]
            + [each._identity(), each._layout.dense, dataclasses.replace(each.schema, actions=None)] * both_begun
            for each in (self, other)
        )
        if mine != theirs:
            raise SpecError("only models with the same features, signals and settings add; their labels must match too")
        if not both_begun:
            return (self if self._signals_known else other).copy()
        if self._layout.groups > other._layout.groups:  # groups can be merged, but not split
            return other + self
        total = self.copy()
        total._state.add(other._sums(), total._newest_weight / other._newest_weight)
        total._starts.merge(other._starts, total._newest_weight / other._newest_weight)
        total._observed.merge(other._observed)
        total._handovers.merge(other._handovers)
        if total._sample and other._sample and other.transitions:
            groups = total._layout.groups, other._layout.groups
            total._sample.merge(other._sample, *groups, total.transitions, other.transitions)
        for name in TOTALS.names or ():
            total._totals[name] += other._totals["transitions" if name == "origin" else name]
        return total

    def __radd__(self, zero: int) -> Self:
        """Lets `sum` add models."""
        return self.copy() if zero == 0 else NotImplemented

    # Checkpoints and files

    def checkpoint(self, full: bool = True) -> Arrays:
        """Everything, or what changed since the last `checkpoint` or `restore`."""
        arrays = self._stored(self._deltas, full)
        self._lanes.mark_saved()
        if self._has_sparse_a:
            self._state.sparse.mark_saved()
        return arrays

    def restore(self, arrays: Arrays) -> None:
        """Apply a full checkpoint, or the delta that came next."""
        header = _header(arrays)
        if is_format_1 := header["format"] == 1:
            header, arrays = from_format_1(header, arrays, self.features)
        schema = self.schema
        if not self._signals_known:
            schema = dataclasses.replace(schema, signals=header["model"]["signals"])
        if header["model"] != (identity := self._identity() | {"signals": schema.signals}):
            raise FormatError(f"the checkpoint is of another model: {header['model']}, not {identity}")
        if header["full"]:
            self._reset(schema, Layout(**header["layout"]))
        self._signals_known, self._last_sound = True, None
        for name, value in header["totals"].items():
            self._totals[name] = value
        self._deltas.apply(self._arrays(), arrays, header["full"])
        if is_format_1:
            self._deltas.apply(self._arrays(), new_in_format_2(self._arrays(), self.features), False)
        self._lanes.restore(section(arrays, "lanes"))
        if self._has_sparse_a:
            self._state.sparse.restore(arrays["keys"], arrays["values"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole model, open traces too, as an npz file that `load` reads."""
        options = {name: getattr(self.options, name) for name in ("gamma", *self.takes)}
        if self.options.policy:
            options["policy"] = self.options.policy.describe()
        definition = {
            "features": self.features.stored(),
            "options": options,
            "schema": dataclasses.asdict(self.schema),
        }
        data = pack(self._stored(Deltas(), True) | {"definition": as_json(definition)})
        with replacing(path) as draft:
            draft.write_bytes(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model that `save` wrote, to go on learning. No code is run or imported."""
        return cls.from_arrays(unpack(Path(path).read_bytes()))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        if (algorithm := algorithm_of(arrays)) != cls.algorithm:
            raise FormatError(f"the file holds a model of {algorithm}, not of {cls.algorithm}")
        definition = json.loads(arrays["definition"].tobytes())
        schema, options = Schema.from_json(definition["schema"]), definition["options"]
        if "policy" in options:
            options["policy"] = TargetPolicy.from_description(options["policy"], schema, Estimate.from_bytes)
        return cls.build(from_description(definition["features"]), schema, options, arrays)

    @classmethod
    def build(cls, features: Features, schema: Schema, options: dict[str, Any], stored: Arrays | None = None) -> Self:
        """A model of any estimator, from the same arguments."""
        model = object.__new__(cls)
        model._start(features, schema, None, options)
        if stored:
            model.restore(stored)
            model._signals_known = _header(stored)["signals_known"]
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets a model be deep-copied, or cross to another process."""
        return self.build, (self.features, self.schema, vars(self.options), self._stored(Deltas(), True))

    def _stored(self, deltas: Deltas, full: bool) -> Arrays:
        if self.needs_all_samples:
            raise SpecError(f"{self.algorithm} has no statistics to store; save its estimate")
        self._catch_up()
        header = {
            "format": FORMAT,
            "full": full,
            "model": self._identity(),
            "signals_known": self._signals_known,
            "layout": dataclasses.asdict(self._layout),
            "totals": {name: self._totals[name][0].item() for name in TOTALS.names or ()},
        }
        arrays = deltas.collect(self._arrays(), full) | within("lanes", self._lanes.stored(full))
        if self._has_sparse_a:
            arrays["keys"], arrays["values"] = self._state.sparse.read(changed_only=not full)
        return {"header": as_json(header)} | arrays

    def _arrays(self) -> Arrays:
        """The live arrays of fixed size."""
        arrays = {"stopped_at": self._stopped_at, "restarts": self._restarts}
        for part in (self._observed, self._groups, self._state, self._sample, self._starts, self._handovers):
            arrays |= part.arrays() if part else {}
        return arrays

    def _identity(self) -> dict[str, Any]:
        """What must match for statistics to be restored or added."""
        sizes = {"features": self.features.count, "unknowns": self._unknowns, "signals": self.schema.signals}
        options = {name: getattr(self.options, name) for name in ("gamma", "lam", "half_life", "update")}
        return {"algorithm": self.algorithm, **sizes, **options}


def _with_own_arrays(part: Any) -> Any:
    """A copy of arrays, and of the named tuples and objects that hold them, in a third of `deepcopy`'s time."""
    if isinstance(part, np.ndarray):
        return copied(part)
    if isinstance(part, tuple):
        return type(part)(*map(_with_own_arrays, part))
    if isinstance(part, int | float):
        return part
    twin = object.__new__(type(part))
    vars(twin).update({name: _with_own_arrays(value) for name, value in vars(part).items()})
    return twin


def _header(arrays: Arrays) -> dict[str, Any]:
    header: dict[str, Any] = json.loads(arrays["header"].tobytes())
    if header["format"] > FORMAT:
        raise FormatError(f"the checkpoint has format {header['format']}, which a later release wrote: upgrade")
    return header


def algorithm_of(arrays: Arrays) -> str:
    """Of the model that `Model.save` wrote."""
    if "definition" not in arrays:
        raise FormatError("this npz archive is not a saved tdstream model")
    return str(_header(arrays)["model"]["algorithm"])
