"""Posting a model's estimates and reading them back, the latest or a fresh one."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from tdstream.errors import DeadlineError, FormatError, NoEstimateError, NoLearnerError, UnavailableError
from tdstream.estimators.estimate import Estimate
from tdstream.service.manifest import Stall
from tdstream.service.moments import spelled
from tdstream.service.publishing.staleness import (
    ShardReading,
    answered_through,
    covers,
    design_stall,
    holds_forgotten_rows,
    skipping_reason,
    stale_reason,
    stop_reason,
)
from tdstream.service.retry import after, patiently
from tdstream.store.estimates import Estimates, Kept, News, Posted
from tdstream.store.leases import attend
from tdstream.store.log import Log, Position
from tdstream.store.shard import Shard

GRACE_SECONDS = 1.5  # for a learner that is just starting, or a server that is just restarting
CHECK_SECONDS = 0.25


def stamped(estimate: Estimate, posted: Posted) -> Any:
    assert posted.record is not None
    record = posted.record
    return estimate.replace(version=posted.version, published=record["published"], coverage=record["coverage"])


def note_failure(
    estimates: Estimates, token: str, stall: Stall, positions: Sequence[Position], variant: str | None = None
) -> None:
    failure = {"error": stall.error, "problem": stall.reason, "positions": list(map(str, positions)), "lease": token}
    estimates.note(token, "failure", failure | {"variant": variant})


def failure_of(posted: Posted) -> Stall | None:
    return Stall(posted.failure["error"], posted.failure["problem"]) if posted.failure else None


def is_answer(failure: Stall | None) -> bool:
    """Whether the data decided the outcome of a solve, so that only new data could change it."""
    return failure is None or failure.error in ("NoValueError", "NoEstimateError")


def hindrance(model_id: str, readings: Sequence[ShardReading], posted: Posted) -> Stall | None:
    """What keeps the present learners from bringing the model's estimate up to date."""
    lineage = posted.lineage
    stalls = [reading.stall(lineage.serving_id or model_id) for reading in readings]
    if posted.has_forgotten_rows and lineage.successor:
        stalls += (reading.stall(lineage.successor.id) for reading in readings)
    if (
        lineage.failure
        and (not lineage.serving or posted.has_forgotten_rows)
        and readings[0].is_current(lineage.failure["lease"])
    ):
        stalls.append(design_stall(posted))
    if posted.failure and not is_answer(failure_of(posted)) and readings[0].is_current(posted.failure.get("lease")):
        stalls.append(failure_of(posted))
    return next(filter(None, stalls), None)


def has_answered(posted: Posted, targets: Sequence[Position]) -> bool:
    return not posted.has_forgotten_rows and is_answer(failure_of(posted)) and covers(answered_through(posted), targets)


def ask(shards: Sequence[Shard], model_id: str) -> list[Position]:
    """Asks for an estimate of all that is now in the logs, and returns where they end. The publisher hears last."""
    later = [Log(shard).ask(model_id) for shard in shards[1:]]
    return [Log(shards[0]).ask(model_id, later), *later]


class Subscription:
    """A client's view of one model's estimates. It keeps the latest, so asking again costs only small reads."""

    def __init__(self, shards: Sequence[Shard], name: str, model_id: str) -> None:
        self.estimates = Estimates(shards[0], model_id)
        self._shards = shards
        self._name = name
        self._model_id = model_id
        self._news = News()  # kept between calls, or each would first be woken by old news
        self._kept: tuple[Any, Estimate] | None = None
        self._last_marked: tuple[Estimate, Estimate] | None = None

    def latest(self) -> Estimate:
        return self._latest(self.estimates.posted())

    def at(self, moment: float) -> Estimate:
        """The latest kept estimate that had been published by then, or whose time is shown as that millisecond."""
        while True:
            kept = self.estimates.kept()
            if not kept:
                self.latest()  # which says why there is none
            elif not (count := sum(each.published <= moment or round(each.published, 3) == moment for each in kept)):
                first, asked = spelled(kept[0].published), spelled(moment)
                raise NoEstimateError(
                    f"the earliest kept estimate of model {self._name} is from {first}, after {asked}"
                )
            elif estimate := self.read_kept(found := kept[count - 1]):
                thinned = kept[count].version - found.version - 1 if count < len(kept) else 0
                return estimate.replace(
                    coverage=found.coverage | {"thinned": thinned, "stale": False, "stale_reason": None}
                )

    def read_kept(self, kept: Kept) -> Estimate | None:
        """None if it has been thinned out since it was listed."""
        if (data := self.estimates.read_kept(kept)) is None:
            return None
        return Estimate.from_bytes(data).replace(version=kept.version, published=kept.published, coverage=kept.coverage)

    def judged(self) -> Estimate:
        """The latest estimate, with `stale` and `stale_reason` in its coverage."""
        posted = self.estimates.posted()
        return self._marked(self._latest(posted), self.stale_reason(posted))

    def stale_reason(self, posted: Posted | None = None) -> str | None:
        posted = posted or self.estimates.posted()
        try:
            return stale_reason(self._model_id, self._readings(), posted, bool(attend(self._shards[0])))
        except (UnavailableError, FormatError) as error:  # the estimate itself may still be there
            return str(error)

    def holds_forgotten_rows(self) -> bool:
        return holds_forgotten_rows(self.estimates.posted())

    def is_hindered(self) -> bool:
        stall = hindrance(self._model_id, self._readings(), self.estimates.posted())
        return bool(stall and not stall.may_pass)

    def _readings(self) -> list[ShardReading]:
        return list(map(ShardReading, self._shards))

    def _marked(self, estimate: Estimate, reason: str | None) -> Estimate:
        """The same object as last time if nothing has changed, since an estimate keeps what it has worked out."""
        marked = self._last_marked
        if marked is None or marked[0] is not estimate or marked[1].coverage["stale_reason"] != reason:
            coverage = estimate.coverage | {"stale": reason is not None, "stale_reason": reason}
            marked = self._last_marked = estimate, estimate.replace(coverage=coverage)
        return marked[1]

    def _latest(self, posted: Posted) -> Estimate:
        if posted.record is not None:
            return self._read(posted)
        if failure := design_stall(posted) or failure_of(posted):
            raise failure.as_error()
        if reason := stop_reason(posted.lineage.serving_id or self._model_id, self._readings()):
            raise NoEstimateError(f"model {self._name} has published nothing, and has stopped: {reason}")
        stream = self._shards[0].stream
        raise NoEstimateError(
            f"model {self._name} of {stream} has published nothing yet; it needs transitions and a learner "
            f"(`tdstream learn {stream}`)"
        )

    def fresh(self, timeout: float) -> Estimate:
        deadline = time.monotonic() + timeout
        posted = self._await_answer(deadline, timeout)
        if failure := failure_of(posted):
            raise failure.as_error()
        estimate = self._read(posted)
        variant, stall = posted.lineage.serving_id or self._model_id, design_stall(posted)
        skipping = skipping_reason(variant, self._readings()) if estimate.coverage.get("skipped") else None
        return self._marked(
            estimate, estimate.diagnostics.get("stopped") or skipping or (stall.reason if stall else None)
        )

    def _await_answer(self, deadline: float, timeout: float) -> Posted:
        grace = min(timeout, GRACE_SECONDS)
        past_grace, is_slow, stream = after(grace), after(CHECK_SECONDS), self._shards[0].stream
        news, was_absent = self._news, False
        targets = patiently(lambda: ask(self._shards, self._model_id), past_grace)
        posted = patiently(self.estimates.posted, after(grace))
        while not has_answered(posted, targets):
            left, stall = deadline - time.monotonic(), None
            if is_slow() or left <= 0:
                # One look is no proof: a pause of the server or the machine also keeps a live learner from answering.
                is_absent = not patiently(lambda: attend(self._shards[0]), after(grace))
                if is_absent and past_grace() and (was_absent or left <= 0):
                    raise NoLearnerError(
                        f"no learner is running for {stream}; start one with `tdstream learn {stream}`"
                    )
                is_slow, was_absent = after(CHECK_SECONDS), is_absent
                stall = hindrance(self._model_id, patiently(self._readings, after(grace)), posted)
            if stall and not stall.may_pass:
                raise stall.as_error(f"model {self._name} has stopped: ")
            if left <= 0:
                why = f"model {self._name} has stopped: {stall.reason}" if stall else None
                raise DeadlineError(
                    f"no fresh estimate within {timeout:g} s; {why or f'`tdstream status {stream}` shows the lag'}"
                )
            news = patiently(partial(self.estimates.await_news, news, min(left, CHECK_SECONDS)), after(grace))
            posted = patiently(partial(self.estimates.posted, news.blob_id), after(grace))
        self._news = news
        return posted

    def _read(self, posted: Posted) -> Estimate:
        kept = self._kept
        if kept is None or kept[0] != posted.record:
            posted, data = self.estimates.read(posted)
            kept = self._kept = posted.record, stamped(Estimate.from_bytes(data), posted)
        return kept[1]
