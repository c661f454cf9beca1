"""One stream, as a program uses it. Methods import what they need, because a query must start quickly."""

from __future__ import annotations

import dataclasses
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdstream.data.numbers import Array
from tdstream.data.transitions import Transitions
from tdstream.errors import ConflictError, InputError, NoEstimateError, NotFoundError, UnavailableError
from tdstream.estimators.estimate import Estimate, Policy
from tdstream.service.moments import Moment, seconds_of
from tdstream.service.plan import Plan
from tdstream.service.publishing.subscription import Subscription, stamped
from tdstream.service.retry import Result, after
from tdstream.store.estimates import Kept
from tdstream.store.leases import attend
from tdstream.store.lineages import SupersededError

if TYPE_CHECKING:
    from tdstream.estimators.model import Model
    from tdstream.service.admin.forgetting import Forgotten
    from tdstream.service.admin.status import StreamStatus
    from tdstream.service.producer.bulk import Pushed, PushLedger
    from tdstream.service.producer.outbox import Outbox
    from tdstream.service.producer.writer import Writer
    from tdstream.service.publishing.follower import Follower
    from tdstream.spec import Spec

TIMEOUT_SECONDS = 30.0
FORGET_SECONDS, POLL_SECONDS = 300.0, 0.05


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

    def writer(self, *, name: str | None = None, timeout: float = TIMEOUT_SECONDS, shard: int | None = None) -> Writer:
        """A writer keeps to one shard. Without `shard`, new writers take the shards in turn.

        `name` is for `status` and `forget`, and writers may share one. By default it is host:pid.
        """
        from tdstream.service.producer.writer import Writer

        with suppress(UnavailableError):  # the bounds may have changed, but a writer can wait for the server
            self._refreshed()
        plan, count = self.plan, self.plan.record.shards
        if shard is None:
            shard = plan.catalog.next_turn(self.name) % count if count > 1 else 0
        if not 0 <= shard < count:
            raise InputError(f"shard must lie between 0 and {count - 1}, got {shard}")
        writer = Writer(plan, shard, timeout, name)
        self._outboxes.add(writer.outbox)
        return writer

    def send(self, batch: Transitions, writer: str, sequence: int, *, timeout: float = TIMEOUT_SECONDS) -> bool:
        """One batch from a caller that numbers its own. False if it is a resend, which changes nothing.

        ConflictError if the number has been used for other rows: each run of a producer needs its own `writer`.
        """
        from tdstream.service.producer.delivery import send

        return send(self.plan, batch, writer, sequence, timeout)

    def push(
        self, key: str, batches: Iterable[Transitions], *, name: str | None = None, timeout: float = TIMEOUT_SECONDS
    ) -> Pushed:
        """A bulk load. With the same key again, at any time, it sends only the rows after those that it has sent.

        ConflictError if the batches do not start with those rows. Its writer's `name` is by default the key.
        """
        from tdstream.service.producer.bulk import push

        return push(self.plan, key, batches, timeout, name)

    def push_ledger(self, *, timeout: float = TIMEOUT_SECONDS) -> PushLedger:
        """What the stream remembers of its bulk loads, by which `tdstream.push` knows a log again."""
        from tdstream.service.producer.bulk import PushLedger

        return PushLedger(self.plan, timeout)

    def estimate(
        self,
        model: str | None = None,
        *,
        fresh: bool = False,
        at: Moment | None = None,
        timeout: float = TIMEOUT_SECONDS,
    ) -> Estimate:
        """The latest published estimate of `model`, by default the first. Its `coverage` says whether it is stale.

        A fresh one covers all that was acknowledged before the call, and all that this object's writers were given.
        With `at`, a datetime or Unix seconds, it is the latest kept one that had been published by then.
        """
        if at is not None:
            if fresh:
                raise InputError("an estimate is either fresh or from an earlier time: give `fresh` or `at`")
            return self._subscribed(model, lambda subscription: subscription.at(seconds_of(at, "at")))
        if not fresh:
            return self._subscribed(model, Subscription.judged)
        self._flush(timeout)
        return self._subscribed(model, lambda subscription: subscription.fresh(timeout))

    def estimates(self, *models: str, fresh: bool = False, timeout: float = TIMEOUT_SECONDS) -> list[Estimate]:
        """Of several models, as of the same rows, which is what `difference` needs."""
        from tdstream.service.publishing.together import together

        return together(self._refreshed(), models, partial(self.estimate, fresh=fresh, timeout=timeout), timeout)

    def _flush(self, timeout: float) -> None:
        for outbox in list(self._outboxes):
            outbox.flush(timeout)

    def past(self, model: str | None = None) -> list[Kept]:
        """The estimates that are kept, oldest first. Each has its `version`, `published` and `coverage`."""
        return self._subscribed(model, lambda subscription: subscription.estimates.kept())

    def kept_estimate(self, kept: Kept, model: str | None = None) -> Estimate | None:
        """One of those that `past` listed; None if it has been thinned out since."""
        return self._subscribed(model, lambda subscription: subscription.read_kept(kept))

    def forget(
        self,
        writer: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        *,
        row: str | None = None,
        outside: dict[str, Any] | None = None,
        preview: bool = False,
        keep_traces: bool = False,
        force: bool = False,
        timeout: float = FORGET_SECONDS,
    ) -> Forgotten:
        """Takes the rows that match all that is given out of every model. `since` is included, and `until` is not.

        `outside` has the keys of `[bounds]`, and matches the rows that those would refuse.
        With `preview` it changes nothing. ConflictError says what is possible, if the result would not be exact.
        While a learner is running, it waits up to `timeout` for the new models; `is_done` says whether they answer.
        """
        from tdstream.service.admin.forgetting import Choice, forget

        choice = Choice.of(writer, since, until, row, outside)
        self._flush(TIMEOUT_SECONDS)
        outcome, is_late = forget(self.plan, choice, preview, keep_traces, force), after(timeout)
        while not (preview or outcome.is_done):
            owing = [name for name in self.model_names if self._subscription(name).holds_forgotten_rows()]
            if not owing or is_late() or not self.has_learner():
                return dataclasses.replace(outcome, is_done=not owing)
            if any(self._subscription(name).is_hindered() for name in owing):
                break
            time.sleep(POLL_SECONDS)
        return outcome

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
        from tdstream.spec import RETAINED_MB

        def added(spec: Spec) -> Spec:
            more = spec.with_models({**spec.models, name: model})
            if name in spec.models and more.table_of(name) != spec.table_of(name):
                raise ConflictError(
                    f"models.{name}: stream {self.name} has another model of this name; `update` changes it"
                )
            needs_rows = more.needs_design(name) and not any(map(spec.needs_design, spec.models))
            return more.model_copy(update={"retain_mb": spec.retain_mb or RETAINED_MB}) if needs_rows else more

        self.change(added)

    def remove_model(self, name: str, *, force: bool = False) -> None:
        """ConflictError if it has learned rows that have left the log, unless `force` is given."""
        self._refreshed().model_name(name)
        self.change(
            lambda spec: spec.with_models({key: kept for key, kept in spec.models.items() if key != name}), force
        )

    def change(self, edit: Callable[[Spec], Spec], force: bool = False) -> None:
        from tdstream.service.admin.changes import change

        self.plan = change(self.plan, edit, force)

    def backup(self, path: str | os.PathLike[str]) -> None:
        from tdstream.service.admin.backup import write

        write(self._refreshed(), Path(path))

    def retained(self) -> Iterator[Transitions]:
        """What is still in the log, learned or not, each row once. `trajectory` tells apart all writers' lanes."""
        from tdstream.service.publishing.samples import Retained

        return (decoded.batch for decoded in Retained(self._refreshed()))

    def retained_with_origins(self) -> Iterator[tuple[Transitions, dict[str, Array]]]:
        """As `retained`, with each row's `writer`, its `time`, and the `row` by which `forget` knows it."""
        from tdstream.service.publishing.samples import Retained

        retained = Retained(self._refreshed())
        return ((decoded.batch, decoded.origins(retained.shard)) for decoded in retained)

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
        from tdstream.service.publishing.past import publish
        from tdstream.service.publishing.solvers import PolicySolver
        from tdstream.service.variants.designer import design_now

        while True:
            plan = self._refreshed()
            name = plan.model_name(model, *plan.algorithms(lambda estimator: estimator.needs_all_samples))
            with suppress(SupersededError):
                plan = design_now(plan, name) if name in plan.tended_models else plan
                policy, coverage = (solver := PolicySolver(plan, name)).solve()
                published: Policy = stamped(policy, publish(solver.plan, name, "", policy, coverage))
                return published

    def follow(
        self, model: str | None = None, epsilon: float = 0.1, seed: int | None = None, *, wait: bool = False
    ) -> Follower:
        """With `wait`, it pauses now and then until the policy has learned from the steps so far."""
        from tdstream.service.publishing.follower import Follower

        plan = self._refreshed()
        name = plan.model_name(model, *plan.algorithms(lambda estimator: estimator.learns_actions))
        model_id = plan.record.models[name].id
        return Follower(self._subscription(name), plan.shards[0], model_id, self.spec.schema, epsilon, seed, wait)

    def best_policy(self, model: str | None = None) -> Policy:
        """The version with the best returns that followers have realised. `estimate` gives the latest."""
        from tdstream.service.publishing.trials import best_policy
        from tdstream.store.returns import Returns

        plan = self._refreshed()
        name = plan.model_name(model, *plan.algorithms(lambda estimator: estimator.learns_actions))
        if not (policy := best_policy(Returns(plan.shards[0], plan.record.models[name].id))):
            raise NoEstimateError(
                f"no policy of model {name} has been tried on whole episodes yet: run `tdstream simulate --follow`, "
                "or give a follower to `sim.Record`. A task that never ends has trials only with a TimeLimit or resets"
            )
        return policy

    def _refreshed(self) -> Plan:
        self.plan = self.plan.latest()
        current = {model.id for model in self.plan.record.models.values()}
        self._subscriptions = {key: kept for key, kept in self._subscriptions.copy().items() if key in current}
        return self.plan

    def _subscription(self, model: str | None) -> Subscription:
        plan = self.plan
        name = plan.model_name(model)
        model_id = plan.record.models[name].id
        known = self._subscriptions
        return known.get(model_id) or known.setdefault(model_id, Subscription(plan.shards, name, model_id))

    def _subscribed(self, model: str | None, use: Callable[[Subscription], Result]) -> Result:
        try:
            return use(self._subscription(model))
        except NotFoundError:  # the models may have changed since we looked
            self._refreshed()
            return use(self._subscription(model))
