"""Routes about whole streams: what there is, how it is doing, and posting transitions."""

import time
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from tdstream.data.named import Field
from tdstream.errors import InputError, NotFoundError, UnavailableError
from tdstream.service.stream import Stream
from tdstream.spec import ModelSpec
from tdstream.web import replies
from tdstream.web.replies import JsonReply, staleness
from tdstream.web.requests import JsonRoute, PostedBatch, StreamName
from tdstream.web.watch import watcher_of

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
    spec, schema = watched.spec, watched.spec.schema
    return JsonReply(
        {
            "name": name,
            "id": watched.plan.record.id,
            "revision": watched.revision,
            "states": schema.states,
            "labels": list(schema.label_numbers) or None,
            "codes": schema.codes,
            "state_size": schema.state_size,
            "state": schema.named and [_field_facts(field) for field in schema.named.fields],
            "actions": schema.actions,
            "action_names": schema.action_names,
            "rewards": schema.signal_names,
            "models": [_model_facts(key, model) for key, model in spec.models.items()],
        }
    )


def _field_facts(field: Field) -> dict[str, Any]:
    kind = "label" if field.is_label else "vector" if field.size else "number"
    return {"kind": kind} | {key: getattr(field, key) for key in ("name", "labels", "size", "low", "high", "bins")}


def _model_facts(name: str, model: ModelSpec) -> dict[str, Any]:
    takes, options = model.estimator.takes, model.options
    return {
        "name": name,
        "algorithm": model.algorithm,
        "gamma": model.gamma,
        "lambda": "auto" if model.leaves_lambda else options.lam if "lam" in takes else None,
        "features": model.features["kind"].lower(),
        "has_q": model.estimator.learns_actions,
        "has_intervals": "intervals" in takes and options.intervals is not False,
    }


@router.get("/{name}/status", response_model=replies.StatusReply)
async def status(request: Request, name: StreamName) -> Response:
    """Rates, backlog, writers, losses and each model's health, as `tdstream status` shows them."""
    watched = await watcher_of(request).stream(name)
    currency = {"revision": watched.revision, "age": time.monotonic() - watched.polled}
    return JsonReply(vars(watched.status) | currency | staleness(watched.stale_reason()))


@router.get("/{name}/history", response_model=replies.StreamHistory)
async def history(request: Request, name: StreamName, signal: Annotated[int, Query(ge=0)] = 0) -> Response:
    """The recent intake rate, and how each model's estimates of one reward signal have settled."""
    watched = await watcher_of(request).stream(name)
    if signal >= (signals := watched.spec.schema.signals or 1):
        raise InputError(f"signal: expected 0 to {signals - 1}")
    points = {key: model.history.points(signal) for key, model in watched.models.items()}
    return JsonReply({"intake": list(watched.intake), "models": points})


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
