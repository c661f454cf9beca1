"""One model's latest estimate, held in this process so that a query touches no server."""

import asyncio
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from starlette.concurrency import run_in_threadpool

from tdstream.errors import NoEstimateError, NotFoundError, TdstreamError, UnavailableError
from tdstream.estimators.estimate import Estimate
from tdstream.service.admin.status import ModelStatus
from tdstream.service.stream import Stream
from tdstream.web.history import History
from tdstream.web.limits import FRESH_WAIT_SECONDS

Result = TypeVar("Result")


class SharedCall(Generic[Result]):
    """Runs a blocking call once for all who are waiting.

    Nobody joins a call that is under way, because it may have begun before their last write. They share the next.
    """

    def __init__(self, call: Callable[[], Result]) -> None:
        self._call = call
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[Result] | None = None

    async def __call__(self) -> Result:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
        return await asyncio.shield(self._next)

    async def _run(self) -> Result:
        async with self._turn:
            self._next = None
            return await run_in_threadpool(self._call)


class CachedModel:
    def __init__(self, stream: Stream, name: str) -> None:
        self.id = stream.plan.record.models[name].id
        self.estimate: Estimate | None = None
        self.problem: str | None = None  # why no newer estimate is coming
        self.history = History()
        self.fresh = SharedCall(self._solve)
        self._stream = stream
        self._name = name
        self._replacing = threading.Lock()

    def update(self, status: ModelStatus) -> None:
        self.problem = status.problem
        try:
            self.history.record(self.load(), status.held_out)
        except (UnavailableError, NotFoundError):
            raise
        except NoEstimateError:
            pass
        except TdstreamError as error:  # one model's trouble is not the stream's
            self.problem = str(error)

    def load(self) -> Estimate:
        return self._keep(lambda: self._stream.estimate(self._name))

    def _solve(self) -> tuple[Estimate, str | None]:
        """Even a fresh answer is stale if its model has diverged, because it is the last good one."""
        estimate = self._keep(lambda: self._stream.estimate(self._name, fresh=True, timeout=FRESH_WAIT_SECONDS))
        return estimate, estimate.diagnostics.get("stopped")

    def _keep(self, fetch: Callable[[], Estimate]) -> Estimate:
        """A slow fetch must not undo a quicker, later one. Otherwise the server is right, even if it rolled back."""
        before = self.estimate
        fetched = fetch()
        with self._replacing:
            if self.estimate is None or self.estimate is before or fetched.version > self.estimate.version:
                self.estimate = fetched
        return fetched
