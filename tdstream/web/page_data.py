"""The page's own routes. They are no part of the API, and change with the page."""

import asyncio
import time
from collections.abc import Awaitable
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response

from tdstream.errors import NoEstimateError
from tdstream.web.intake import idle_senders
from tdstream.web.replies import JsonReply, staleness
from tdstream.web.requests import JsonRoute
from tdstream.web.views.answers import Fields
from tdstream.web.views.facts import spec_facts
from tdstream.web.views.questions import OneState, Question, check_signal
from tdstream.web.views.returns import challenge
from tdstream.web.views.space import Space, normal_state
from tdstream.web.watch import WatchedModel, WatchedStream, watcher_of

_BRIEF_SECONDS = 1.0  # to wait for what the page asks about again anyway

router = APIRouter(prefix="/streams/{name}/page", include_in_schema=False, route_class=JsonRoute)


@router.get("")
async def overview(request: Request, name: str) -> Response:
    """What the page reads every second. `surveyed` changes when its axes do."""
    watched = await watcher_of(request).stream(name)
    surveyed = await watched.surveyed(_BRIEF_SECONDS)
    status = vars(watched.status) | staleness(watched.stale_reason())
    status |= {"age": time.monotonic() - watched.polled, "outage": watched.outage}
    status |= {"rate": watched.intake.rate, "arriving": watched.intake.arriving}
    status |= {"idle": idle_senders(watched.status)}
    return JsonReply(
        spec_facts(watched.spec)
        | {"id": watched.plan.record.id, "revision": watched.revision, "names": watched.survey.names, "status": status}
        | {"surveyed": surveyed and surveyed.stamp, "progress": watched.progress}
        | {"stale": {name: watched.stale_reason(model) for name, model in watched.models.items()}}
        | {"challenges": {each.name: challenge(each.returns, each.best_version) for each in watched.status.models}}
    )


@router.get("/axes")
async def axes(request: Request, name: str) -> Response:
    space = await _space(await watcher_of(request).stream(name))
    return JsonReply({"axes": await asyncio.to_thread(space.described)})


@router.get("/comparison")
async def comparison(request: Request, name: str) -> Response:
    """`sentences` is null until the first comparison is done."""
    watched = await watcher_of(request).stream(name)
    return JsonReply({"sentences": await watched.survey.comparison.get(watched.progress, _BRIEF_SECONDS)})


@router.post("")
async def question(request: Request, name: str, asked: Annotated[Question, Body()]) -> Response:
    watched = await watcher_of(request).stream(name)
    shared, of_model = await asyncio.to_thread(asked.prepared, await _space(watched))
    names = [watched.plan.model_name(asked.model)] if asked.model else list(watched.models)
    answers = await asyncio.gather(*(watched.models[model].answer(of_model) for model in names))
    return await asyncio.to_thread(JsonReply, shared | {"models": answers})


@router.post("/past")
async def past(request: Request, name: str, asked: OneState) -> Response:
    """A state's value in each of the estimates that are kept, and each `forget`."""
    watched = await watcher_of(request).stream(name)
    check_signal(watched.spec.schema, asked.signal)
    state = normal_state(watched.spec.schema, asked.state)

    def of(model: WatchedModel) -> Awaitable[Fields]:
        return model.answer(lambda latest: model.timeline.of_state(latest, state, asked.signal))

    forgotten = [{"time": each.time, "rows": each.rows} for each in watched.plan.record.forgotten]
    return JsonReply({"models": await asyncio.gather(*map(of, watched.models.values())), "forgotten": forgotten})


async def _space(watched: WatchedStream) -> Space:
    if not (surveyed := await watched.surveyed()):
        raise NoEstimateError("the stream's states have not been read yet")
    return surveyed.space
