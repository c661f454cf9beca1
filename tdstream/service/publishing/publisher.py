"""Solves and publishes, on a thread for each model, so that a slow solve stalls neither learning nor another model."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

from tdstream.errors import DeadlineError, NotFoundError, ServiceError, TdstreamError, UnavailableError
from tdstream.service.manifest import Stall
from tdstream.service.plan import Plan
from tdstream.service.publishing.past import publish
from tdstream.service.publishing.solvers import NotReadyError, PolicySolver, ShareSource, Solver, StatisticsSolver
from tdstream.service.publishing.staleness import answered_through, covers, positions_of
from tdstream.service.publishing.subscription import failure_of, is_answer, note_failure
from tdstream.service.retry import after, pauses
from tdstream.store.estimates import Estimates, Posted
from tdstream.store.log import END, MOST_REQUESTS, FreshRequest, Position
from tdstream.store.server import FencedError

log = logging.getLogger(__name__)

REST_PER_SOLVE = 2  # unasked solves take at most a third of a core
QUICKEST_POLL_SECONDS = 0.005
QUICK_SOLVE_SECONDS = 2.0
LAST_TURN_SECONDS = 5.0
OVERDUE_SECONDS = 30.0
LONGEST_RETRY_SECONDS = 5.0
SCORE_SECONDS = 1.0  # an estimate that someone waited for is scored once it has stood this long

Targets = deque[tuple[Position, ...]]


class Publisher:
    def __init__(self, plan: Plan, name: str, solver: Solver, token: str, wanted: Targets) -> None:
        self.plan = plan
        self._shards = len(plan.shards)
        self.wake = threading.Event()
        self._name = name
        self.solver = solver  # replaced when the model gets a new variant
        self._estimates = Estimates(plan.shards[0], plan.record.models[name].id)
        self._token = token
        self._arriving = wanted
        self._waiting: Targets = deque(maxlen=MOST_REQUESTS)
        self._solve_seconds = self._asked_at = 0.0
        self._turn_began: float | None = None
        self._retry_pauses, self._may_retry = pauses(0.1, LONGEST_RETRY_SECONDS), after(0)
        self._is_failing = self._is_outdated = False
        self._stopping = self._last_turn = False
        self._unscored: tuple[Solver, int] | None = None  # with the version that it solved
        self._may_score = after(0)
        self.thread = threading.Thread(target=self._run, name=f"tdstream-publish-{name}", daemon=True)

    @property
    def interval(self) -> float:
        return self.plan.spec.publish_seconds

    def is_wanted(self, reached: Position) -> bool:
        """Whether a request is new, or the first shard has now come as far as one asks."""
        return bool(self._arriving) or any(targets[0] <= reached for targets in self._waiting.copy())

    def report_if_overdue(self) -> None:
        """Called from another thread, because a solve that hangs cannot say so itself."""
        began, limit = self._turn_began, max(OVERDUE_SECONDS, 3 * self._solve_seconds)
        if began is not None and time.monotonic() - began > limit:
            self._turn_began = None
            self._report(DeadlineError(f"its solve has not finished after {limit:.0f} s"))

    def _report(self, error: Exception) -> None:
        """A failure that answers no request."""
        with suppress(ServiceError):
            note_failure(self._estimates, self._token, Stall.of(error), [Position()] * self._shards)

    def stop(self, last_turn: bool = False) -> None:
        """A last turn publishes what has been learned since the one before, if solves are quick."""
        self._last_turn, self._stopping = last_turn, True
        self.wake.set()

    def _run(self) -> None:
        due = time.monotonic() + min(self.interval, 0.1)
        with suppress(FencedError, NotFoundError):  # the lease, the model or the stream is gone
            while self._sleep(until=due):
                is_due = time.monotonic() >= due
                self._guarded_turn(is_due)
                if is_due:
                    due = time.monotonic() + max(self.interval, REST_PER_SOLVE * self._solve_seconds)
            if self._last_turn:
                self._guarded_turn(self._solve_seconds < QUICK_SOLVE_SECONDS)

    def _sleep(self, until: float) -> bool:
        """Returns whether to go on."""
        longest = 0.1 if self._is_failing or self._is_outdated else SCORE_SECONDS if self._unscored else 60
        if self._waiting:  # for another shard's checkpoint or a model that is behind; less often as the request ages
            longest = min(longest, max(QUICKEST_POLL_SECONDS, (time.monotonic() - self._asked_at) / 10))
        self.wake.wait(min(longest, until - time.monotonic()))
        self.wake.clear()
        return not self._stopping

    def _guarded_turn(self, is_due: bool) -> None:
        self._turn_began = time.monotonic()
        try:
            self._turn(is_due)
        except (FencedError, NotFoundError):
            raise
        except Exception as error:
            if not isinstance(error, UnavailableError | NotReadyError):
                self._report(error)
                log.error(
                    "model %s cannot publish: %s", self._name, error, exc_info=not isinstance(error, TdstreamError)
                )
            if not self._stopping:
                time.sleep(0.2)
                self.wake.set()
        finally:
            self._turn_began = None

    def _turn(self, is_due: bool) -> None:
        """One solve answers every request that the data has reached."""
        while self._arriving:
            self._waiting.append(self._arriving.popleft())
            self._asked_at = time.monotonic()
        solver = self.solver
        posted, reached = self._estimates.posted(), solver.positions()
        answered, self._is_failing = answered_through(posted), not is_answer(failure_of(posted))
        self._waiting = deque((each for each in self._waiting if not covers(answered, each)), MOST_REQUESTS)
        self._is_outdated = bool(solver.variant) and answered is None and not self._is_failing
        if self._is_outdated:  # a new variant speaks as soon as it can do so without going back
            published = positions_of((posted.record and posted.record["coverage"]["positions"]) or None)
            if solver.variant != posted.lineage.serving_id or not covers(reached, published or reached):
                return
        is_news = reached != (answered or [Position()] * len(reached))
        is_asked = any(covers(reached, targets) for targets in self._waiting)
        # A learner that died before it had scored its estimate left nothing to score it from.
        is_news |= posted.unscored and not posted.failure and not self._unscored
        if ((is_due or self._is_outdated) and is_news) or is_asked or (self._is_failing and self._may_retry()):
            # A change of ridge is posted as a failure, once there is an estimate.
            self._solve(solver, reached, posted, is_asked)
            self._waiting = deque((each for each in self._waiting if not covers(reached, each)), MOST_REQUESTS)
        if self._unscored and (is_due or self._stopping or self._may_score()):
            self._score(*self._unscored)

    def _score(self, solver: Solver, version: int) -> None:
        self._unscored = None
        if (posted := self._estimates.posted()).version == version:
            self._estimates.score(self._token, posted, solver.held_out())

    def _solve(self, solver: Solver, reached: list[Position], posted: Posted, is_asked: bool) -> None:
        began, self._unscored = time.monotonic(), None
        try:
            estimate, coverage = solver.solve(same_spec=bool(posted.version and not posted.failure))
        except (UnavailableError, NotFoundError, NotReadyError):
            raise
        except Exception as error:  # whatever it is, those who wait must hear of it
            if self._estimates.posted().failure is None:
                log.warning("model %s has no estimate: %s", self._name, error)
            note_failure(self._estimates, self._token, Stall.of(error), reached, solver.variant)
            rest = REST_PER_SOLVE * (time.monotonic() - began)
            self._is_failing, self._may_retry = True, after(max(rest, next(self._retry_pauses)))
        else:
            post = partial(publish, solver.plan, self._name, self._token, estimate, coverage)
            if is_asked and isinstance(solver, StatisticsSolver):  # nobody should wait for a score
                self._unscored, self._may_score = (solver, post(unscored=True).version), after(SCORE_SECONDS)
            else:
                score = None
                try:
                    score = solver.held_out()
                finally:  # a score that fails must not cost the estimate
                    post(score)
            self._retry_pauses, self._may_retry = pauses(0.1, LONGEST_RETRY_SECONDS), after(0)
        self._solve_seconds = time.monotonic() - began


class Publishers:
    """The publishers of all a stream's models. The learner that holds the first shard runs them."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._shards = 0
        self._running: dict[str, Publisher] = {}
        self._wanted: defaultdict[str, Targets] = defaultdict(lambda: deque(maxlen=MOST_REQUESTS))

    def match(self, plan: Plan, live: Mapping[str, ShareSource]) -> None:
        """Runs a publisher for each model that can be built. `live` has the variants that keep statistics."""
        self._shards = len(plan.shards)
        names = {model.id: name for name, model in plan.record.models.items()}
        for model_id in self._running.keys() - names.keys():
            self._running.pop(model_id).stop()
            del self._wanted[model_id]
        for model_id, name in names.items():
            if not (variant := plan.serving(name)):
                continue
            publisher = self._running.get(model_id)
            if not publisher or publisher.solver.variant != plan.lineage(name).serving_id:
                solver = StatisticsSolver(plan, name, live[variant]) if variant in live else PolicySolver(plan, name)
                publisher = publisher or Publisher(plan, name, solver, self._token, self._wanted[model_id])
                self._running[model_id], publisher.solver = publisher, solver
                if solver.variant:
                    publisher.wake.set()
            publisher.plan = plan
            if publisher.thread.ident is None:
                publisher.thread.start()
        self.hear((), END)

    def hear(self, requests: Iterable[FreshRequest], reached: Position) -> None:
        """Called after each read, since either a request or new data may make an answer possible."""
        for request in requests:
            if len(request.through) == self._shards:
                self._wanted[request.model_id].append(request.through)
        for publisher in self._running.values():
            publisher.report_if_overdue()
            if publisher.is_wanted(reached):
                publisher.wake.set()

    def stop(self, last_turn: bool) -> None:
        deadline = time.monotonic() + (LAST_TURN_SECONDS if last_turn else 0)
        for publisher in self._running.values():
            publisher.stop(last_turn)
        for publisher in self._running.values():
            publisher.thread.join(max(0, deadline - time.monotonic()))
