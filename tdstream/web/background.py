"""Slow work that must hold up no request."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from starlette.concurrency import run_in_threadpool

log = logging.getLogger(__name__)

_REST = 10  # times as long as the work took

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


def on_own_thread(work: Callable[[], Result]) -> Future[Result]:
    """For work that may never return. On a pool's thread it would hold up other work, and the process's exit."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    future.set_running_or_notify_cancel()
    threading.Thread(target=run, name="user code", daemon=True).start()
    return future


class Latest(Generic[Result]):
    """The latest result of work that is done again in the background, only while someone asks for it."""

    def __init__(self, work: Callable[[], Result]) -> None:
        self.result: Result | None = None
        self._work = work
        self._inputs: Hashable = None
        self._running: Future[None] | None = None
        self._rests_until = 0.0

    async def get(self, inputs: Hashable, patience: float) -> Result | None:
        """Starts the work if its `inputs` have changed and it has rested. It waits only for a first result."""
        if inputs != self._inputs and time.monotonic() >= self._rests_until:
            self._inputs, self._rests_until = inputs, float("inf")
            self._running = on_own_thread(self._run)
        if self.result is None and self._running:
            await asyncio.wait([asyncio.wrap_future(self._running)], timeout=patience)
        return self.result

    def _run(self) -> None:
        began = time.thread_time()
        try:
            self.result = self._work()
        except Exception as error:
            log.warning("the page is not brought up to date: %r", error)
            self._inputs = None
        self._rests_until = time.monotonic() + _REST * (time.thread_time() - began)
