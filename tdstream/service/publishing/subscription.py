"""Posting a model's estimates and reading them back, the latest or a fresh one."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from tdstream import errors
from tdstream.errors import DeadlineError, NoEstimateError, NoLearnerError, ServiceError, TdstreamError
from tdstream.estimators.estimate import Estimate
from tdstream.service.retry import after, patiently
from tdstream.store.estimates import Estimates, Posted
from tdstream.store.leases import attend
from tdstream.store.log import Log, Position
from tdstream.store.shard import Shard

GRACE_SECONDS = 1.5  # for a learner that is just starting, or a server that is just restarting
CHECK_SECONDS = 0.25


def publish(estimates: Estimates, token: str, estimate: Estimate, coverage: dict[str, Any]) -> Posted:
    record = {"published": time.time(), "coverage": coverage, "diagnostics": estimate.diagnostics}
    return Posted(estimates.publish(token, record, estimate.to_bytes()), record, None, None)


def stamped(estimate: Estimate, posted: Posted) -> Any:
    assert posted.record is not None
    record = posted.record
    return estimate.replace(version=posted.version, published=record["published"], coverage=record["coverage"])


def note_failure(estimates: Estimates, token: str, error: Exception, positions: Sequence[Position]) -> None:
    failure = {"error": type(error).__name__, "problem": str(error)[:500], "positions": list(map(str, positions))}
    estimates.note(token, "failure", failure)


def answered_through(posted: Posted) -> list[Position] | None:
    """The positions behind the latest solve, whether it gave an estimate or an error."""
    latest = posted.failure or (posted.record and posted.record["coverage"])
    return [Position.parse(text) for text in latest["positions"]] if latest else None


def covers(positions: Sequence[Position] | None, targets: Sequence[Position]) -> bool:
    return positions is not None and all(reached >= target for reached, target in zip(positions, targets, strict=True))


def ask(shards: Sequence[Shard], model_id: str) -> list[Position]:
    """Asks for an estimate of all that is now in the logs, and returns where they end. The publisher hears last."""
    later = [Log(shard).ask(model_id) for shard in shards[1:]]
    return [Log(shards[0]).ask(model_id, later), *later]


class Subscription:
    """A client's view of one model's estimates. It keeps the latest, so asking again costs one small read."""

    def __init__(self, shards: Sequence[Shard], name: str, model_id: str) -> None:
        self.estimates = Estimates(shards[0], model_id)
        self._shards = shards
        self._name = name
        self._model_id = model_id
        self._kept: tuple[Any, Estimate] | None = None

    def latest(self) -> Estimate:
        posted = self.estimates.posted()
        if posted.record is not None:
            return self._read(posted)
        if posted.failure:
            raise _error(posted.failure)
        stream = self._shards[0].stream
        raise NoEstimateError(
            f"model {self._name} of {stream} has published nothing yet; it needs transitions and a learner "
            f"(`tdstream learn {stream}`)"
        )

    def fresh(self, timeout: float) -> Estimate:
        deadline = time.monotonic() + timeout
        posted = self._await_answer(deadline, timeout)
        if posted.failure:
            raise _error(posted.failure)
        return self._read(posted)

    def _await_answer(self, deadline: float, timeout: float) -> Posted:
        grace = min(timeout, GRACE_SECONDS)
        past_grace, stream, news = after(grace), self._shards[0].stream, b"0-0"
        targets = patiently(lambda: ask(self._shards, self._model_id), past_grace)
        while not covers(answered_through(posted := patiently(self.estimates.posted, after(grace))), targets):
            if past_grace() and not patiently(lambda: attend(self._shards[0]), after(grace)):
                raise NoLearnerError(f"no learner is running for {stream}; start one with `tdstream learn {stream}`")
            if (left := deadline - time.monotonic()) <= 0:
                raise DeadlineError(f"no fresh estimate within {timeout:g} s; `tdstream status {stream}` shows the lag")
            news = patiently(partial(self.estimates.await_news, news, min(left, CHECK_SECONDS)), after(grace))
        return posted

    def _read(self, posted: Posted) -> Estimate:
        kept = self._kept
        if kept is None or kept[0] != posted.record:
            posted, data = self.estimates.read(posted)
            kept = self._kept = posted.record, stamped(Estimate.from_bytes(data), posted)
        return kept[1]


def _error(failure: dict[str, Any]) -> TdstreamError:
    kind = getattr(errors, failure["error"], ServiceError)
    return (kind if isinstance(kind, type) and issubclass(kind, TdstreamError) else ServiceError)(failure["problem"])
