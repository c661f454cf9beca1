"""The long-running learner: takes its share of a stream's shards, keeps their leases, and hands them back."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from tdstream.errors import ServiceError, UnavailableError
from tdstream.jit.tiers import tiers
from tdstream.service.learner.shard import Footprint, ShardThread
from tdstream.service.manifest import Stall, latest_manifest
from tdstream.service.plan import Plan
from tdstream.service.publishing.staleness import ShardReading, covers, design_stall, positions_of
from tdstream.service.publishing.subscription import ask, has_answered, hindrance
from tdstream.service.retry import after, patiently
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.estimates import Estimates, Posted
from tdstream.store.leases import LEASE_SECONDS, Lease, attend
from tdstream.store.log import NO_MODEL, SETTLE
from tdstream.store.server import random_id
from tdstream.store.settings import check_servers

if TYPE_CHECKING:
    from tdstream.service.client import Client

log = logging.getLogger(__name__)

BEATS_PER_LEASE = 10
TICK_SECONDS = 0.05
BURST_PATIENCE_SECONDS = 30.0
CORES_PER_BLAS_THREAD = 4


class Learner:
    """Start several on one stream: they share its shards, and any left over stand by.

    `threads` caps BLAS for the whole process while it runs. The default leaves three cores in four to the workers,
    because BLAS threads that wait for a busy core are slower than one thread alone.
    """

    def __init__(
        self, client: Client, name: str, *, threads: int | None = None, lease_seconds: float = LEASE_SECONDS
    ) -> None:
        self._plan = client.open(name).plan
        self._blas_threads = threads or max(1, _usable_cores() // CORES_PER_BLAS_THREAD)
        self._lease_seconds = lease_seconds
        self._owner = f"{socket.gethostname()}:{os.getpid()}"
        self._id = f"{time.time_ns()}-{random_id()} {self._owner}"  # sorts by age, so a newcomer is the standby
        self._held: dict[int, ShardThread] = {}
        self._footprints: dict[int, Footprint | None] = {}
        self._earlier_transitions = 0
        self._away_since: float | None = None

    @property
    def transitions(self) -> int:
        """Rows that this learner has read so far."""
        return self._earlier_transitions + sum(thread.transitions for thread in list(self._held.values()))

    @property
    def shards(self) -> list[int]:
        """Those that this learner holds now."""
        return sorted(self._held)

    def run(self, stop: threading.Event | None = None, burst: bool = False) -> None:
        """Until `stop` is set or, with `burst`, until what is in the log now has been learned and published.

        If a model cannot get there, a burst finishes the others and then raises that model's error.
        """
        check_servers(self._plan.shards)
        if not burst:
            tiers.work_ahead()
        try:
            attend(self._plan.shards[0], self._id, self._lease_seconds)  # before the slow imports
            import scipy.linalg  # noqa: F401 (its BLAS must be loaded for the limit to reach it)
            from threadpoolctl import threadpool_limits

            with threadpool_limits(self._blas_threads, "blas"):
                goal = BurstGoal(self._plan) if burst else None
                try:
                    self._supervise(stop or threading.Event(), goal)
                finally:
                    self._hand_back()
                if goal:
                    goal.raise_if_missed()
        finally:
            with suppress(ServiceError):
                attend(self._plan.shards[0], self._id, 0)

    def _supervise(self, stop: threading.Event, goal: BurstGoal | None) -> None:
        beat_is_due = after(0)
        while not stop.is_set():
            if self._reap() or beat_is_due() or any(thread.wants_plan for thread in self._held.values()):
                beat_is_due = after(self._lease_seconds / BEATS_PER_LEASE)
                self._beat()
            if goal and patiently(lambda: goal.is_reached(self._plan), after(BURST_PATIENCE_SECONDS)):
                return
            stop.wait(TICK_SECONDS / 5 if goal else TICK_SECONDS)

    def _beat(self) -> None:
        for thread in self._held.values():
            thread.wants_plan = False
        try:
            self._renew()
            self._plan = self._plan.latest()
            for thread in self._held.values():
                thread.follow(self._plan)
            self._balance(attend(self._plan.shards[0], self._id, self._lease_seconds))
        except UnavailableError as error:
            if self._away_since is None:
                self._away_since = time.monotonic()
                log.warning("%s; trying until it is back", error)
        else:
            if self._away_since is not None:
                log.info("the server is back after %.0f s", time.monotonic() - self._away_since)
            self._away_since = None

    def _renew(self) -> None:
        for thread in self._held.values():
            with suppress(UnavailableError):  # one node of a cluster must not cost the leases on the others
                thread.lease.renew()

    def _balance(self, learners: list[str]) -> None:
        each, extra = divmod(len(self._plan.shards), len(learners))
        share = each + (learners.index(self._id) < extra)
        for index in self.shards[share:]:
            self._held[index].end()
        for shard in self._plan.shards:
            if len(self._held) < share and shard.index not in self._held:
                self._try_to_take(Lease(shard, self._owner, self._lease_seconds))

    def _try_to_take(self, lease: Lease) -> None:
        with suppress(UnavailableError):
            if lease.take():
                index = lease.shard.index
                self._plan = self._plan.latest()  # an older plan would drop a model that the last owner had added
                log.info("learning %s, shard %d", lease.shard.stream, index)
                self._held[index] = ShardThread(lease, self._plan, self._footprints.get(index))
                self._held[index].start()

    def _reap(self) -> bool:
        """Forgets the threads that have ended, and says whether there were any."""
        ended = [self._held.pop(index) for index, thread in list(self._held.items()) if not thread.is_alive()]
        for thread in ended:
            self._earlier_transitions += thread.transitions
            self._footprints[thread.lease.shard.index] = thread.footprint
            if thread.error:
                self._plan.latest()  # if the stream was deleted, say so by name
                raise thread.error
        return bool(ended)

    def _hand_back(self) -> None:
        for thread in self._held.values():
            thread.end()
        for thread in self._held.values():
            while thread.is_alive():
                thread.join(self._lease_seconds / BEATS_PER_LEASE)
                with suppress(ServiceError):
                    self._renew()
        self._reap()


class BurstGoal:
    """Estimates and checkpoints that cover what is in the logs now, with designs that are fit for it."""

    def __init__(self, plan: Plan) -> None:
        self._targets = {model.id: ask(plan.shards, model.id) for model in plan.record.models.values()}
        self._reviewed_ends = ask(plan.shards, SETTLE) if plan.designed_models else []
        self._ends = ask(plan.shards, NO_MODEL)
        self._too_early: list[bytes | None] = []
        self._out_of_patience: dict[str, Callable[[], bool]] = {}
        self._given_up: dict[str, Stall] = {}  # by name

    def is_reached(self, plan: Plan) -> bool:
        checkpoints = list(map(Checkpoints, plan.shards))
        if (commits := [each.latest_id() for each in checkpoints]) == self._too_early:
            return False  # parsing the same manifests again and again would slow the shards' threads
        manifests = list(map(latest_manifest, checkpoints))
        if not covers([manifest.progress.position for manifest in manifests], self._ends):
            self._too_early = commits
            return False
        if any(manifest.models.keys() != plan.learned_models.keys() for manifest in manifests):
            return False
        self._given_up = {}
        models = [(name, model.id) for name, model in plan.record.models.items() if model.id in self._targets]
        return all([self._is_settled(plan, *model) for model in models])  # noqa: C419 (each model's clock must run)

    def _is_settled(self, plan: Plan, name: str, model_id: str) -> bool:
        posted = Estimates(plan.shards[0], model_id).posted()
        if has_answered(posted, self._targets[model_id]) and self._has_last_design(plan, name, posted):
            return True
        readings = list(map(ShardReading, plan.shards))
        stalls = (reading.stall(variant) for reading in readings for variant in posted.lineage.variants)
        stall = hindrance(model_id, readings, posted) or next(filter(None, stalls), None)
        if (
            (failure := posted.lineage.failure)
            and name in plan.outdated_models
            and readings[0].is_current(failure["lease"])
        ):
            stall = stall or design_stall(posted)
        if not stall:
            self._out_of_patience.pop(model_id, None)
        elif not stall.may_pass or self._out_of_patience.setdefault(model_id, after(BURST_PATIENCE_SECONDS))():
            self._given_up[name] = stall
        return name in self._given_up

    def _has_last_design(self, plan: Plan, name: str, posted: Posted) -> bool:
        if name in plan.outdated_models:
            return False
        is_reviewed = not (posted.lineage.serving and name in plan.designed_models) or covers(
            positions_of((posted.review or {}).get("settled")), self._reviewed_ends
        )
        return is_reviewed and posted.lineage == plan.lineage(name)

    def raise_if_missed(self) -> None:
        for name, stall in self._given_up.items():
            raise stall.as_error(f"model {name} has stopped, and its rows are kept: ")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
