"""The two sources of a model's estimates: summed statistics, or policy iteration on retained samples."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from tdstream.data.transitions import Transitions
from tdstream.errors import FormatError, NoEstimateError
from tdstream.estimators.estimate import Estimate, Policy
from tdstream.service.learner.refusals import feed
from tdstream.service.learner.state import ShardState
from tdstream.service.plan import Plan
from tdstream.service.publishing.samples import Window
from tdstream.service.publishing.shares import Mirror, summed
from tdstream.store.estimates import Estimates
from tdstream.store.log import Position

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

Solved = tuple[Estimate, dict[str, Any]]  # with its coverage


class Solver(Protocol):
    def positions(self) -> list[Position]:
        """How far into each shard a solve would reach now."""

    def solve(self) -> Solved: ...

    def held_out(self) -> dict[str, Any] | None:
        """The latest solve's score, if it has one that was not yet asked for."""


class StatisticsSolver:
    """Runs beside the first shard's intake, and follows the other shards through their checkpoints."""

    def __init__(self, plan: Plan, name: str, first: ShardState, refusal: Exception | None) -> None:
        self._plan = plan
        self._name = name
        self._id = plan.record.models[name].id
        self._first = first
        self._refusal = refusal
        self._mirrors = [Mirror(plan, shard, name) for shard in plan.shards[1:]]
        self._unscored: tuple[Model, Estimate] | None = None

    def positions(self) -> list[Position]:
        return [self._first.progress.position, *(mirror.position() for mirror in self._mirrors)]

    def solve(self) -> Solved:
        if self._refusal:
            raise self._refusal.with_traceback(None)
        self._unscored = None
        shares = [self._first.share(self._id), *(mirror.share() for mirror in self._mirrors)]
        model = summed(self._plan, self._name, shares)
        estimate = model.estimate()
        self._unscored = model, estimate
        counts = {key: sum(getattr(share, key) for share in shares) for key in ("missed", "skipped", "lost_entries")}
        return estimate, _coverage([share.position for share in shares], estimate.transitions, counts)

    def held_out(self) -> dict[str, Any] | None:
        unscored, self._unscored = self._unscored, None
        score = unscored and unscored[0].held_out(unscored[1])
        return score.as_dict() if score else None


class PolicySolver:
    """LSPI, started from the latest published policy."""

    def __init__(self, plan: Plan, name: str) -> None:
        self._spec = plan.spec
        self._name = name
        self._estimates = Estimates(plan.shards[0], plan.record.models[name].id)
        limit = -(-plan.spec.sample_limit(name) // len(plan.shards))
        self._windows = [Window(shard, plan.spec.schema, limit) for shard in plan.shards]

    def positions(self) -> list[Position]:
        return [window.newest() for window in self._windows]

    def solve(self) -> Solved:
        for window in self._windows:
            window.refresh()
        if not (batches := [batch for window in self._windows for batch in window.batches]):
            raise NoEstimateError(
                f"stream {self._spec.name} has no retained samples; send some, and keep retain_mb above 0"
            )
        offered = Transitions.concatenate(batches)
        samples = self._acceptable(offered)
        policy = self._spec.improve(self._name, samples, self._published())
        aged_out = sum(window.aged_out for window in self._windows)
        unused = sum(window.total for window in self._windows) - aged_out - len(offered)
        counts = {
            "samples": len(samples),
            "aged_out": aged_out,
            "unused": max(0, unused),
            "skipped": len(offered) - len(samples),
        }
        return policy, _coverage([window.position for window in self._windows], len(samples), counts)

    def _acceptable(self, samples: Transitions) -> Transitions:
        """Without the rows whose states this model's features refuse."""
        schema, features = self._spec.schema, self._spec.features(self._name)
        kept: list[Transitions] = []
        reasons = list(feed(samples, lambda part: kept.append(schema.check(part, features.check))))
        if not kept:
            raise NoEstimateError(f"model {self._name} refuses every retained sample: {reasons[-1]}")
        return Transitions.concatenate(kept)

    def _published(self) -> Policy | None:
        if (posted := self._estimates.posted()).record:
            with suppress(FormatError):  # a damaged policy only costs the head start
                policy = Estimate.from_bytes(self._estimates.read(posted)[1])
                return policy if isinstance(policy, Policy) else None
        return None

    def held_out(self) -> None:
        return None


def _coverage(positions: Sequence[Position], transitions: int, counts: dict[str, int]) -> dict[str, Any]:
    newest = max(positions).milliseconds / 1000 or None
    return {"transitions": transitions, **counts, "through": newest, "positions": list(map(str, positions))}
