"""The two sources of a model's estimates: summed statistics, or policy iteration on retained samples."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tdstream.data.numbers import as_table
from tdstream.data.transitions import Transitions
from tdstream.errors import FormatError, InputError, NoEstimateError, NotFoundError, ServiceError, UserCodeError
from tdstream.estimators.estimate import Estimate, Policy
from tdstream.service.entries.decoder import blaming_rows_only, sift
from tdstream.service.manifest import Chain, Manifest, Period, latest_manifest, restore_model
from tdstream.service.periods import summed
from tdstream.service.plan import Plan
from tdstream.service.publishing.samples import SampleWindow
from tdstream.service.retry import after
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.estimates import Estimates
from tdstream.store.lineages import SupersededError
from tdstream.store.log import Position
from tdstream.store.shard import Shard

if TYPE_CHECKING:
    from tdstream.estimators.model import Model
    from tdstream.spec import Spec

PLAN_SECONDS = 0.5

Solved = tuple[Estimate, dict[str, Any]]  # with its coverage


class NotReadyError(ServiceError):
    """The model is loading, or has stalled, which its checkpoint reports."""


@dataclass(frozen=True)
class Share:
    """One shard's part of a model. It is empty where the shard has not taken up the model yet."""

    model: Model | None = None
    position: Position = field(default_factory=Position)
    missed: int = 0
    skipped: int = 0
    lost_entries: int = 0


class ShareSource(Protocol):
    """Where a solve gets one shard's share of a model."""

    def position(self) -> Position: ...

    def share(self) -> Share: ...


class CheckpointedShare:
    """A copy of one shard's model that follows its checkpoints, reading only the new deltas."""

    def __init__(self, plan: Plan, shard: Shard, name: str, variant: str) -> None:
        self._plan = plan
        self._checkpoints = Checkpoints(shard)
        self._name = name
        self._id = variant
        self._model: Model | None = None
        self._chain: Chain = []
        self._sealed: tuple[list[Period], Model | None] = [], None

    def position(self) -> Position:
        return self._position(latest_manifest(self._checkpoints))

    def _position(self, manifest: Manifest) -> Position:
        return manifest.bookmark_of(self._id).reached.position if self._id in manifest.models else Position()

    def share(self) -> Share:
        manifest = latest_manifest(self._checkpoints)
        while True:
            try:
                return self._follow(manifest)
            except FormatError:  # damage, unless a later commit has swept what we were reading
                stale, manifest = manifest, latest_manifest(self._checkpoints)
                if manifest.number == stale.number:
                    raise

    def _follow(self, manifest: Manifest) -> Share:
        if not (saved := manifest.models.get(self._id)):
            return Share()
        model, self._model = self._model, None  # a failure part way leaves nothing to build on
        if model is None or saved.chain[: len(self._chain)] != self._chain:
            model, self._chain = self._plan.spec_of(self._name, self._id).build(self._name), []
        restore_model(model, self._checkpoints, saved.chain[len(self._chain) :])
        self._model, self._chain = model, saved.chain
        if saved.periods:
            from tdstream.estimators.sealing import add_part

            if self._sealed[0] != saved.periods:
                self._sealed = saved.periods, summed(model, saved.periods, self._checkpoints.chunks.read)
            model = add_part(model.copy(), self._sealed[1])
        return Share(model, self._position(manifest), saved.missed, saved.skipped, manifest.progress.lost_entries)


def _summed(plan: Plan, name: str, variant: str, shares: Sequence[Share]) -> Model:
    """With the plan's options for solving, which may have changed since the shares' models were built."""
    options = plan.solving_options[name]
    models = [share.model.solving_with(**options) for share in shares if share.model is not None]
    return reduce(operator.add, models) if models else plan.spec_of(name, variant).build(name)


def checkpointed(plan: Plan, name: str, variants: Sequence[str]) -> list[Model]:
    """Each variant, summed over the shards."""
    shares = [[CheckpointedShare(plan, shard, name, variant).share() for variant in variants] for shard in plan.shards]
    _latest(plan, name, *variants)
    return [_summed(plan, name, variant, each) for variant, *each in zip(variants, *shares, strict=True)]


def _latest(plan: Plan, name: str, *variants: str) -> Plan:
    """A shard drops a variant only after its lineage has, so shares that were read before this are whole."""
    latest = plan.latest()
    if latest.record.models.get(name) != plan.record.models[name]:
        raise NotFoundError("the model has been removed")
    if not {*variants} <= {latest.serving(name), *latest.lineage(name).variants}:
        raise SupersededError("the model's design has just been replaced; try again")
    return latest


class Solver(Protocol):
    variant: str | None  # None for a model that is just what its spec says
    plan: Plan  # as of the latest solve

    def positions(self) -> list[Position]:
        """How far into each shard a solve would reach now."""

    def solve(self, same_spec: bool = False) -> Solved:
        """`same_spec` spares a round trip, where nothing suggests that the model's ridge has changed."""

    def held_out(self) -> dict[str, Any] | None:
        """The latest solve's score, if it has one that was not yet asked for."""


class StatisticsSolver:
    """Adds the first shard's live share to those in the other shards' checkpoints."""

    def __init__(self, plan: Plan, name: str, first: ShareSource) -> None:
        self.plan = plan
        self._name = name
        self.variant = plan.lineage(name).serving_id
        self._id = plan.served(name)
        self._sources = [first, *(CheckpointedShare(plan, shard, name, self._id) for shard in plan.shards[1:])]
        self._plan_is_old = after(0)
        self._unscored: tuple[Model, Estimate] | None = None

    def positions(self) -> list[Position]:
        return [source.position() for source in self._sources]

    def solve(self, same_spec: bool = False) -> Solved:
        self._unscored = None
        shares = [source.share() for source in self._sources]
        if not same_spec or self._plan_is_old() or not all(share.model for share in shares):
            self.plan, self._plan_is_old = _latest(self.plan, self._name, self._id), after(PLAN_SECONDS)
        model = _summed(self.plan, self._name, self._id, shares)
        estimate = model.estimate()
        self._unscored = model, estimate
        counts = {key: sum(getattr(share, key) for share in shares) for key in ("missed", "skipped", "lost_entries")}
        return estimate, _coverage([share.position for share in shares], estimate, counts, self.variant)

    def held_out(self) -> dict[str, Any] | None:
        unscored, self._unscored = self._unscored, None
        score = unscored and unscored[0].held_out(unscored[1])
        return score.as_dict() if score else None


class PolicySolver:
    """LSPI, started from the latest published policy."""

    def __init__(self, plan: Plan, name: str) -> None:
        self.plan = plan
        self._name = name
        self._estimates = Estimates(plan.shards[0], plan.record.models[name].id)
        self.variant = plan.lineage(name).serving_id
        self._id = plan.served(name)
        self._windows = [SampleWindow(plan, shard) for shard in plan.shards]

    def positions(self) -> list[Position]:
        return [window.newest() for window in self._windows]

    def solve(self, same_spec: bool = False) -> Solved:
        self.plan = _latest(self.plan, self._name, self._id)
        spec = self.plan.spec_of(self._name, self._id)
        for window in self._windows:
            window.refresh(self.plan, -(-spec.sample_limit(self._name) // len(self._windows)))
        if not (batches := [batch for window in self._windows for batch in window.batches]):
            raise NoEstimateError(
                f"stream {self.plan.spec.name} has no retained samples; send some, and keep retain_mb above 0"
            )
        offered = Transitions.concatenate(batches)
        improve = blaming_rows_only(partial(spec.improve, self._name, start=self._published()))
        samples = self._acceptable(spec, offered, with_features=False)
        try:
            policy = improve(samples)
        except UserCodeError:
            raise
        except InputError:  # the user's function gave bad features for some row; finding those costs a second pass
            policy = improve(samples := self._acceptable(spec, samples, with_features=True))
        aged_out = sum(window.aged_out for window in self._windows)
        unused = sum(window.total - window.forgotten for window in self._windows) - aged_out - len(offered)
        counts = {
            "samples": len(samples),
            "aged_out": aged_out,
            "unused": max(0, unused),
            "skipped": len(offered) - len(samples),
        }
        return policy, _coverage([window.position for window in self._windows], policy, counts, self.variant)

    def _acceptable(self, spec: Spec, samples: Transitions, with_features: bool) -> Transitions:
        """Without the rows whose states this model's features refuse."""
        schema, features = spec.schema, spec.features(self._name)

        def checked(part: Transitions) -> Transitions:
            part = schema.check(part, features.check)
            if with_features:
                going_on = np.flatnonzero(~part.terminated)
                features.compute(as_table(part.state))
                try:
                    features.compute(as_table(part.next_state[going_on]))
                except InputError as error:
                    raise error if error.row is None else error.at_row(int(going_on[error.row])) from error.__cause__
            return part

        reasons: list[InputError] = []
        kept = list(sift(samples, blaming_rows_only(checked), lambda _, why: reasons.append(why)))
        if not kept:
            raise NoEstimateError(f"model {self._name} refuses every retained sample: {reasons[-1].at_row(None)}")
        return Transitions.concatenate(kept)

    def _published(self) -> Policy | None:
        if (posted := self._estimates.posted()).record:
            with suppress(FormatError):  # a damaged policy only costs the head start
                posted, data = self._estimates.read(posted)
                policy, is_ours = (
                    Estimate.from_bytes(data),
                    (posted.record or {})["coverage"].get("variant") == self.variant,
                )
                return policy if isinstance(policy, Policy) and is_ours else None
        return None

    def held_out(self) -> None:
        return None


def _coverage(
    positions: Sequence[Position], estimate: Estimate, counts: dict[str, int], variant: str | None
) -> dict[str, Any]:
    newest = max(positions).milliseconds / 1000 or None
    coverage = {
        "transitions": estimate.transitions,
        **counts,
        "through": newest,
        "positions": list(map(str, positions)),
    }
    return coverage | ({"variant": variant, "outgrown": "outgrown" in estimate.diagnostics} if variant else {})
