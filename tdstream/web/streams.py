"""Routes about whole streams: what there is, how it is doing, and posting transitions."""

import asyncio
import time
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from tdstream.errors import NotFoundError, UnavailableError
from tdstream.service.stream import Stream
from tdstream.web import replies
from tdstream.web.replies import JsonReply, staleness
from tdstream.web.requests import JsonRoute, PostedBatch, StreamName
from tdstream.web.views.facts import spec_facts
from tdstream.web.views.questions import check_signal
from tdstream.web.watch import WatchedModel, watcher_of

POST_WAIT_SECONDS = 5.0  # for room in the backlog

router = APIRouter(prefix="/streams", responses=replies.REFUSALS, route_class=JsonRoute)


@router.get("", response_model=replies.StreamList)
async def streams(request: Request) -> Response:
    """The streams' names. While the server is away, those that this process can still answer for."""
    watcher = watcher_of(request)
    names, outage = sorted(watcher.streams), watcher.outage
    if not outage:
        try:
            names = await run_in_threadpool(watcher.client.names)
        except UnavailableError as error:
            outage = str(error)
    return JsonReply({"streams": names, "served": watcher.served, **staleness(outage)})


@router.get("/{name}", response_model=replies.StreamFacts)
async def stream_facts(request: Request, name: StreamName) -> Response:
    """The shape of the stream's rows, and its models."""
    watched = await watcher_of(request).stream(name)
    return JsonReply(spec_facts(watched.spec) | {"id": watched.plan.record.id, "revision": watched.revision})


@router.get("/{name}/status", response_model=replies.StatusReply)
async def status(request: Request, name: StreamName) -> Response:
    """Rates, backlog, writers, losses and each model's health, as `tdstream status` shows them."""
    watched = await watcher_of(request).stream(name)
    currency = {"revision": watched.revision, "age": time.monotonic() - watched.polled}
    return JsonReply(vars(watched.status) | currency | staleness(watched.stale_reason()))


@router.get("/{name}/history", response_model=replies.StreamHistory)
async def history(request: Request, name: StreamName, signal: Annotated[int, Query(ge=0)] = 0) -> Response:
    """Recent intake, and how each model's estimates of one signal have settled. A long past takes a few calls."""
    watched = await watcher_of(request).stream(name)
    check_signal(watched.spec.schema, signal)
    surveyed = await watched.surveyed()

    async def series(model: WatchedModel) -> Any:
        found = surveyed and await model.answer(
            lambda estimate: {"points": model.timeline.convergence(estimate, surveyed.probes(estimate), signal)}
        )
        return found.get("points", []) if found else []

    points = dict(zip(watched.models, await asyncio.gather(*map(series, watched.models.values())), strict=True))
    return JsonReply({"intake": list(watched.intake.samples), "models": points})


@router.post("/{name}/transitions", response_model=replies.Receipt)
async def transitions(request: Request, body: PostedBatch, name: StreamName) -> Response:
    """Adds a batch. After any failure, post it again: the same `writer`, `sequence` and rows count once."""
    watcher = watcher_of(request)
    if watched := watcher.streams.get(name):
        with suppress(NotFoundError):  # the name may belong to a new stream by now
            return await run_in_threadpool(_send, watched.stream, body)
    return await run_in_threadpool(_send, (await watcher.look_again(name)).stream, body)


def _send(stream: Stream, body: PostedBatch) -> Response:
    batch = body.transitions(stream.spec.schema)
    is_new = stream.send(batch, body.writer, body.sequence, timeout=POST_WAIT_SECONDS)
    return JsonReply({"writer": body.writer, "sequence": body.sequence, "rows": len(batch), "duplicate": not is_new})
