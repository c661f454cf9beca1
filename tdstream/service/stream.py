"""One stream, as a program uses it. Methods import what they need, because a query must start quickly."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, NotFoundError
from tdstream.estimators.estimate import Estimate, Policy
from tdstream.service.plan import Plan
from tdstream.service.publishing.subscription import Subscription, publish, stamped
from tdstream.service.retry import Result
from tdstream.store.leases import attend
from tdstream.store.lineages import SupersededError

if TYPE_CHECKING:
    from tdstream.estimators.model import Model
    from tdstream.service.admin.status import StreamStatus
    from tdstream.service.producer.bulk import Pushed, PushLedger
    from tdstream.service.producer.outbox import Outbox
    from tdstream.service.producer.writer import Writer
    from tdstream.service.publishing.follower import Follower
    from tdstream.spec import Spec

TIMEOUT_SECONDS = 30.0


class Stream:
    """Threads may share it. Once the stream is deleted its methods raise NotFoundError, even if the name is reused."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.name = plan.record.name
        self.id = plan.record.id
        self._subscriptions: dict[str, Subscription] = {}
        self._outboxes: weakref.WeakSet[Outbox] = weakref.WeakSet()

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"

    @property
    def spec(self) -> Spec:
        """As of the last call that looked; `model_names` and `status` always look."""
        return self.plan.spec

    @property
    def model_names(self) -> list[str]:
        return list(self._refreshed().record.models)

    def writer(self, *, timeout: float = TIMEOUT_SECONDS, shard: int | None = None) -> Writer:
        """A writer keeps to one shard. Without `shard`, new writers take the shards in turn."""
        from tdstream.service.producer.writer import Writer

        plan, count = self.plan, self.plan.record.shards
        if shard is None:
            shard = plan.catalog.next_turn(self.name) % count if count > 1 else 0
        if not 0 <= shard < count:
            raise InputError(f"shard must lie between 0 and {count - 1}, got {shard}")
        writer = Writer(plan.shards[shard], plan.spec.schema, plan.backlog_bytes, timeout)
        self._outboxes.add(writer.outbox)
        return writer

    def send(self, batch: Transitions, writer: str, sequence: int, *, timeout: float = TIMEOUT_SECONDS) -> bool:
        """One batch from a caller that numbers its own. False if it is a resend, which changes nothing.

        ConflictError if the number has been used for other rows: each run of a producer needs its own `writer`.
        """
        from tdstream.service.producer.delivery import send

        return send(self.plan, batch, writer, sequence, timeout)

    def push(self, key: str, batches: Iterable[Transitions], *, timeout: float = TIMEOUT_SECONDS) -> Pushed:
        """A bulk load. With the same key again, at any time, it sends only the rows after those that it has sent.

        ConflictError if the batches do not start with those rows.
        """
        from tdstream.service.producer.bulk import push

        return push(self.plan, key, batches, timeout)

    def push_ledger(self, *, timeout: float = TIMEOUT_SECONDS) -> PushLedger:
        """What the stream remembers of its bulk loads, by which `tdstream.push` knows a log again."""
        from tdstream.service.producer.bulk import PushLedger

        return PushLedger(self.plan, timeout)

    def estimate(self, model: str | None = None, *, fresh: bool = False, timeout: float = TIMEOUT_SECONDS) -> Estimate:
        """The latest published estimate of `model`, by default the first. Its `coverage` says whether it is stale.

        A fresh one covers all that was acknowledged before the call, and all that this object's writers were given.
        """
        if not fresh:
            return self._subscribed(model, Subscription.judged)
        for outbox in list(self._outboxes):
            outbox.flush(timeout)
        return self._subscribed(model, lambda subscription: subscription.fresh(timeout))

    def published(self, model: str | None = None) -> Estimate:
        """The latest estimate, without the reads that tell whether it is stale."""
        return self._subscribed(model, Subscription.latest)

    def version(self, model: str | None = None) -> int:
        """Of the latest estimate; 0 before the first."""
        return self._subscribed(model, lambda subscription: subscription.estimates.posted().version)

    def stale_reason(self, model: str | None = None) -> str | None:
        """Why the model's estimate has stopped following the stream, or None. It costs a few small reads a shard."""
        return self._subscribed(model, Subscription.stale_reason)

    def has_learner(self) -> bool:
        """One live learner is enough: it takes over any shard that has none."""
        return bool(self.learners())

    def learners(self) -> list[str]:
        """The live ones, standbys included, as host:pid."""
        return [learner.partition(" ")[2] for learner in attend(self.plan.shards[0])]

    def status(self) -> StreamStatus:
        from tdstream.service.admin.status import status

        while True:
            with suppress(SupersededError):
                try:
                    return status(self._refreshed())
                except NotFoundError:  # perhaps only a model, removed just now
                    return status(self._refreshed())

    def add_model(self, name: str, model: dict[str, Any]) -> None:
        """`model` has the keys of a spec's `[models.NAME]`. It first learns from what the stream has retained."""

        def added(spec: Spec) -> Spec:
            more = spec.with_models({**spec.models, name: model})
            is_usual = spec.retain_mb == spec.usual_retain_mb
            return more.model_copy(update={"retain_mb": more.usual_retain_mb}) if is_usual else more

        self.change(added)

    def remove_model(self, name: str) -> None:
        self._refreshed().model_name(name)
        self.change(lambda spec: spec.with_models({key: kept for key, kept in spec.models.items() if key != name}))

    def change(self, edit: Callable[[Spec], Spec]) -> None:
        from tdstream.service.admin.changes import change

        self.plan = change(self.plan, edit)

    def backup(self, path: str | os.PathLike[str]) -> None:
        from tdstream.service.admin.backup import write

        write(self._refreshed(), Path(path))

    def retained(self) -> Iterator[Transitions]:
        """What is still in the log, learned or not, each row once. `trajectory` tells apart all writers' lanes."""
        from tdstream.service.publishing.samples import retained

        for shard in self.plan.shards:
            yield from retained(shard, self.spec.schema)

    def statistics(self, model: str | None = None) -> Model:
        """The model as of the latest checkpoints, summed over the shards."""
        from tdstream.service.publishing.solvers import checkpointed

        while True:
            plan = self._refreshed()
            name = plan.model_name(model, *plan.algorithms(lambda estimator: not estimator.needs_all_samples))
            with suppress(SupersededError):
                return checkpointed(plan, name, [plan.served(name)])[0]

    def improve(self, model: str | None = None) -> Policy:
        """Runs an lspi model here, on the retained samples, and publishes the policy. It needs no learner."""
        from tdstream.service.publishing.solvers import PolicySolver
        from tdstream.service.variants.designer import design_now

        while True:
            plan = self._refreshed()
            name = plan.model_name(model, *plan.algorithms(lambda estimator: estimator.needs_all_samples))
            with suppress(SupersededError):
                plan = design_now(plan, name) if name in plan.designed_models else plan
                policy, coverage = PolicySolver(plan, name).solve()
                published: Policy = stamped(policy, publish(self._subscription(name).estimates, "", policy, coverage))
                return published

    def follow(self, model: str | None = None, epsilon: float = 0.1, seed: int | None = None) -> Follower:
        from tdstream.service.publishing.follower import Follower

        plan = self._refreshed()
        name = plan.model_name(model, *plan.algorithms(lambda estimator: estimator.learns_actions))
        return Follower(self._subscription(name), self.spec.schema, epsilon, seed)

    def _refreshed(self) -> Plan:
        self.plan = self.plan.latest()
        current = {model.id for model in self.plan.record.models.values()}
        self._subscriptions = {key: kept for key, kept in self._subscriptions.copy().items() if key in current}
        return self.plan

    def _subscription(self, model: str | None) -> Subscription:
        plan = self.plan
        name = plan.model_name(model)
        model_id = plan.record.models[name].id
        return self._subscriptions.setdefault(model_id, Subscription(plan.shards, name, model_id))

    def _subscribed(self, model: str | None, use: Callable[[Subscription], Result]) -> Result:
        try:
            return use(self._subscription(model))
        except NotFoundError:  # the models may have changed since we looked
            self._refreshed()
            return use(self._subscription(model))
