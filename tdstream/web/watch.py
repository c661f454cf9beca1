"""Follows streams in the background and holds their latest estimates, so that a query touches no server."""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from tdstream.errors import (
    DeadlineError,
    NoEstimateError,
    NotFoundError,
    TdstreamError,
    UnavailableError,
    UserCodeError,
)
from tdstream.estimators.estimate import Estimate
from tdstream.service.admin.status import ModelStatus
from tdstream.service.client import Client
from tdstream.service.stream import Stream
from tdstream.web.background import Result, SharedCall, on_own_thread
from tdstream.web.intake import Intake
from tdstream.web.survey import Survey, Surveyed
from tdstream.web.timeline import Timeline
from tdstream.web.views.answers import Fields

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
OVERDUE_SECONDS = 5.0  # a server that hangs gives no error for a good while
FRESH_WAIT_SECONDS = 30.0
USER_CODE_SECONDS = 30.0
PAGE_SECONDS = 12.0  # before the page gives up on the whole answer
USER_CODE_THREADS = 4  # for each model


def may_run_user_code(estimate: Estimate) -> bool:
    """Whether answering may call the user's own feature function or policy."""
    return estimate.features.fallible or estimate.algorithm == "lstdq"


class ModelReading(NamedTuple):
    """An estimate to answer from, and why it is stale if it is."""

    model: WatchedModel
    estimate: Estimate
    stale_reason: str | None


class WatchedModel:
    """One model's latest estimate, its past, and whether it is kept up to date."""

    def __init__(self, stream: Stream, name: str) -> None:
        self.id = stream.plan.record.models[name].id
        self.estimate: Estimate | None = None
        self.problem: str | None = None  # why no newer estimate is coming
        self.timeline = Timeline(stream, name)
        self.fresh = SharedCall(self._solve)
        self._stream = stream
        self._name = name
        self._replacing = threading.Lock()
        self._user_code_turns = asyncio.Semaphore(USER_CODE_THREADS)

    def update(self, status: ModelStatus) -> None:
        problem = status.stale_reason
        try:
            self.load()
        except (UnavailableError, NotFoundError):
            raise
        except NoEstimateError:
            pass
        except TdstreamError as error:  # one model's trouble is not the stream's
            problem = str(error)
        self.problem = problem

    async def answer(self, work: Callable[[Estimate], Fields]) -> Fields:
        """For the page, where one model's trouble is an `error` beside the others' answers."""
        if not ((estimate := self.estimate) and estimate.transitions):
            return {"name": self._name, "error": self.problem or "it has no estimate yet"}
        run = self.run_user_code if may_run_user_code(estimate) else asyncio.to_thread
        try:
            return {"name": self._name} | await asyncio.wait_for(run(partial(work, estimate)), PAGE_SECONDS)
        except TimeoutError:
            return {"name": self._name, "error": f"it has not answered in {PAGE_SECONDS:g} s"}
        except TdstreamError as error:
            return {"name": self._name, "error": str(error)}

    async def run_user_code(self, work: Callable[[], Result]) -> Result:
        """A function that hangs uses up only this model's threads."""
        try:
            async with asyncio.timeout(USER_CODE_SECONDS):
                await self._user_code_turns.acquire()
                running = asyncio.wrap_future(on_own_thread(work))
                running.add_done_callback(lambda _: self._user_code_turns.release())
                return await asyncio.shield(running)
        except TimeoutError:
            raise DeadlineError(f"model {self._name}'s function has not returned in {USER_CODE_SECONDS:g} s") from None
        except UserCodeError as error:
            raise UserCodeError(f"model {self._name}: {error}") from error

    def load(self) -> Estimate:
        return self._keep(lambda: self._stream.published(self._name))

    def _solve(self) -> ModelReading:
        """Even a fresh answer is stale if its model has diverged, because it is the last good one."""
        estimate = self._keep(lambda: self._stream.estimate(self._name, fresh=True, timeout=FRESH_WAIT_SECONDS))
        return ModelReading(self, estimate, estimate.coverage["stale_reason"])

    def _keep(self, fetch: Callable[[], Estimate]) -> Estimate:
        """A slow fetch must not undo a quicker, later one. Otherwise the server is right, even if it rolled back."""
        before = self.estimate
        fetched = fetch()
        with self._replacing:
            if self.estimate is None or self.estimate is before or fetched.version > self.estimate.version:
                self.estimate = fetched
        return fetched


class WatchedStream:
    """A stream with one set of models. If they change, a successor takes over what still applies."""

    def __init__(self, stream: Stream, earlier: WatchedStream | None) -> None:
        self.stream = stream
        self.status = stream.status()
        self.plan = stream.plan  # the stream moves on to later plans by itself
        self.spec = stream.spec
        self.polled = time.monotonic()
        self.failure: str | None = None  # of the latest poll
        self.intake: Intake = Intake()
        self.survey = Survey(stream, lambda: {name: model.estimate for name, model in self.models.items()})
        if earlier and earlier.plan.record.id == self.plan.record.id:
            self.intake = earlier.intake
            self.survey.space.result = earlier.survey.space.result
        kept = {model.id: model for model in earlier.models.values()} if earlier else {}
        self.models: dict[str, WatchedModel] = {
            name: kept.get(model.id) or WatchedModel(stream, name) for name, model in self.plan.record.models.items()
        }

    @property
    def revision(self) -> str:
        """Changes when the stream is made anew, or gains or loses a model."""
        return "-".join([self.plan.record.id, *(model.id for model in self.models.values())])

    @property
    def outage(self) -> str | None:
        is_overdue = time.monotonic() - self.polled > OVERDUE_SECONDS
        return self.failure or ("the server is slow to answer" if is_overdue else None)

    @property
    def progress(self) -> Hashable:
        """Changes with whatever could change an answer."""
        published = (model.estimate and model.estimate.published for model in self.models.values())
        return self.status.transitions, bool(self.outage), *published

    async def surveyed(self, patience: float = PAGE_SECONDS) -> Surveyed | None:
        """Where the data is, as last seen. Asking starts another look, if one is due."""
        return await self.survey.space.get(self.progress, patience)

    def stale_reason(self, model: WatchedModel | None = None) -> str | None:
        """Why a model's answers are not kept up to date; with no model, why any of the stream's are not."""
        named = (f"model {name}: {each.problem}" for name, each in self.models.items() if each.problem)
        problem = model.problem if model else next(named, None)
        return self.outage or problem or (None if self.status.learners else "no learner is running")

    def update(self) -> None:
        self.status, self.polled = self.stream.status(), time.monotonic()
        if self.failure:
            self.failure = None
            log.info("%s can be read again", self.stream.name)
        if not self.intake.samples or time.time() - self.intake.samples[-1]["time"] >= POLL_SECONDS:
            self.intake.note(self.status, time.time())
        for status in self.status.models:
            if status.name in self.models:
                self.models[status.name].update(status)


class Watcher:
    """Watches the `served` stream from the start, and any other from the first request about it."""

    def __init__(self, client: Client, served: str | None = None) -> None:
        self.client = client
        self.served = served
        self.streams: dict[str, WatchedStream] = {}
        self._polling = threading.Lock()

    @property
    def outage(self) -> str | None:
        """Why the server is out of reach, if no watched stream can be read."""
        outages = [watched.outage for watched in list(self.streams.values())]
        return outages[0] if outages and all(outages) else None

    async def stream(self, name: str) -> WatchedStream:
        return self.streams.get(name) or await self.look_again(name)

    async def look_again(self, name: str) -> WatchedStream:
        return await run_in_threadpool(self.poll, name)

    async def estimate(self, name: str, model: str, fresh: bool) -> ModelReading:
        watched = self.streams.get(name)
        if watched and (cached := watched.models.get(model)) and cached.estimate:
            if not fresh:
                return ModelReading(cached, cached.estimate, watched.stale_reason(cached))
            with suppress(NotFoundError):  # the name may belong to a new stream by now
                return await cached.fresh()
        watched = await self.look_again(name)
        cached = watched.models[watched.plan.model_name(model)]
        if fresh:
            return await cached.fresh()
        return ModelReading(
            cached, cached.estimate or await run_in_threadpool(cached.load), watched.stale_reason(cached)
        )

    def poll(self, name: str) -> WatchedStream:
        with self._polling:
            watched = self.streams.get(name)
            try:
                stream = self.client.open(name)
                if watched is None or watched.plan.record != stream.plan.record:
                    watched = WatchedStream(stream, watched)
                watched.update()
            except NotFoundError:
                self.streams.pop(name, None)
                raise
            except TdstreamError as error:
                if watched and not watched.failure:
                    log.warning("answering for %s from the last estimates: %s", name, error)
                    watched.failure = str(error)
                raise
            self.streams[name] = watched
            return watched

    def poll_all(self) -> None:
        for name in dict.fromkeys(filter(None, [self.served, *self.streams])):
            try:
                self.poll(name)
            except TdstreamError:
                continue  # `poll` has noted it
            except Exception:
                log.exception("could not read %s", name)

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = threading.Event()

        def watch(pause: float) -> None:
            while not stop.wait(pause):
                self.poll_all()

        self.poll_all()
        thread = threading.Thread(target=watch, args=[POLL_SECONDS], name="watcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(POLL_SECONDS)


def watcher_of(request: Request) -> Watcher:
    """The watcher of the application that got the request."""
    watcher: Watcher = request.app.state.watcher
    return watcher
