"""A learner's time in charge of one shard, on a thread of its own."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from tdstream.errors import ServiceError, UnavailableError
from tdstream.service.learner.intake import Footprint, Intake
from tdstream.service.plan import Plan
from tdstream.service.publishing.publisher import Publishers
from tdstream.store.leases import Lease
from tdstream.store.log import MOST_REQUESTS, NO_MODEL, Log, Position, Request
from tdstream.store.server import FencedError, RolledBackError

log = logging.getLogger(__name__)


class Tenure(threading.Thread):
    """It ends when asked to, or when the lease or the server's data is lost. `error` means learning cannot go on."""

    def __init__(self, lease: Lease, plan: Callable[[], Plan], earlier: Footprint | None) -> None:
        super().__init__(name=f"tdstream-shard-{lease.shard.index}", daemon=True)
        self.lease = lease
        self.ending = False
        self.transitions = 0
        self.footprint = earlier
        self.error: BaseException | None = None
        self._plan = plan
        self._commit_at: list[Position] = []

    def end(self) -> None:
        if not self.ending:
            self.ending = True
            with suppress(ServiceError):
                Log(self.lease.shard).ask(NO_MODEL)  # wakes the thread from its read

    def run(self) -> None:
        shard = self.lease.shard
        try:
            self._serve(Intake(self._plan(), self.lease, lambda: self.ending))
        except (FencedError, RolledBackError, UnavailableError) as error:
            log.warning("%s, shard %d: %s; the last checkpoint stands", shard.stream, shard.index, error)
        except BaseException as error:
            self.error = error
        with suppress(ServiceError):
            self.lease.release()

    def _serve(self, intake: Intake) -> None:
        intake.begin(self.footprint)
        publishers = Publishers(intake, self.lease.token) if self.lease.shard.index == 0 else None
        try:
            if publishers:
                publishers.match_plan()
            while not self.ending:
                self._step(intake, publishers)
            intake.commit()
        finally:
            self.footprint = intake.footprint()
            if publishers:
                publishers.stop(last_turn=self.ending)

    def _step(self, intake: Intake, publishers: Publishers | None) -> None:
        if (plan := self._plan()) is not intake.plan:
            intake.adopt(plan)
            if publishers:
                publishers.match_plan()
        rows, requests = intake.read()
        self.transitions += rows
        if publishers:
            publishers.hear(requests)
        self._commit_for([each for each in requests if each.model_id == NO_MODEL or not publishers], intake)

    def _commit_for(self, requests: list[Request], intake: Intake) -> None:
        """The publisher sees the other shards only through their checkpoints, and a burst waits for all of them."""
        self._commit_at = [*self._commit_at, *(request.through[0] for request in requests)][-MOST_REQUESTS:]
        unreached = [target for target in self._commit_at if target > intake.state.progress.position]
        if len(unreached) < len(self._commit_at):
            intake.commit()
        self._commit_at = unreached
