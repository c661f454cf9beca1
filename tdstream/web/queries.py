"""Routes that answer from a model's estimate."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi import Query as Parameter

from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.estimators.difference import difference, read_the_same
from tdstream.estimators.estimate import Average, Estimate, Policy
from tdstream.features.named import Table
from tdstream.numerics.jackknife import DEFAULT_LEVEL
from tdstream.web import replies, requests
from tdstream.web.extents import extents
from tdstream.web.replies import JsonReply, staleness
from tdstream.web.requests import JsonRoute, ModelName, StreamName
from tdstream.web.watch import ModelReading, may_run_user_code, watcher_of

Fields = dict[str, Any]

MOST_ANSWER_NUMBERS = 2_000_000  # states × actions × reward signals
MOST_NAMES = 250_000  # they are made all at once
_BRIEF_PRODUCTS = 500_000  # about a millisecond; longer work goes to a thread, so that other queries can pass it
_INTERVAL_COST = 16  # in values
_PAIR_SECONDS = 5.0
_NAMED_COST = 100  # of reading one cell of a named state, in products

router = APIRouter(prefix="/streams/{name}/models/{model}", responses=replies.REFUSALS, route_class=JsonRoute)


@router.post("/values", response_model=replies.ValuesAnswer)
async def values(request: Request, body: requests.Query, name: StreamName, model: ModelName) -> Response:
    """The states' values, and with `level` their intervals."""

    def answer(estimate: Estimate, states: Any) -> Fields:
        bounds = _bounds(*estimate.interval(states, body.level)) if body.level else {}
        values = estimate.value(states)
        return {"values": values, **bounds, **_support(estimate, states, values, body)}

    return await _query(request, body, name, model, answer)


@router.post("/q", response_model=replies.ActionValuesAnswer)
async def action_values(request: Request, body: requests.Query, name: StreamName, model: ModelName) -> Response:
    """Each action's value and the greedy action, from an lstdq or lspi model."""

    def answer(estimate: Estimate, states: Any) -> Fields:
        if not isinstance(estimate, Policy):
            raise HTTPException(409, f"{model} is a {estimate.algorithm} model; only lstdq and lspi have action values")
        bounds = _bounds(*estimate.q_interval(states, body.level)) if body.level else {}
        q, greedy, names = estimate.q(states), estimate.greedy(states), estimate.action_names
        choices = {"actions": names, "greedy": greedy, "greedy_names": list(map(names.__getitem__, greedy.tolist()))}
        return {"q": q, **choices, **bounds, **_support(estimate, states, q, body)}

    return await _query(request, body, name, model, answer)


@router.post("/sum", response_model=replies.SumAnswer)
async def weighted_sum(request: Request, body: requests.SumQuery, name: StreamName, model: ModelName) -> Response:
    """A weighted sum of values with its interval, such as a mean start value or the difference of two states."""

    def answer(estimate: Estimate, states: Any) -> Fields:
        bounds = _bounds(*estimate.sum_interval(states, body.weights, body.level))
        return {"value": body.weights @ estimate.value(states), **bounds}

    return await _query(request, body, name, model, answer)


@router.post("/difference", response_model=replies.SumAnswer)
async def paired_difference(
    request: Request, body: requests.DifferenceQuery, name: StreamName, model: ModelName
) -> Response:
    """This model less another that read the same rows, with a paired interval."""
    watcher = watcher_of(request)
    (watched, a, stale_reason), (_, b, other_reason) = [
        await watcher.estimate(name, each, body.fresh) for each in (model, body.other)
    ]
    if not read_the_same(a, b):  # each is published in its own time
        stream = await asyncio.to_thread(watcher.client.open, name)
        a, b = await asyncio.to_thread(stream.estimates, model, body.other, timeout=_PAIR_SECONDS)
    rows = 0 if body.states is None else requests.count_states(body.states, a.schema)
    _check_size(rows * a.weights.size // a.features.count, "ask about fewer states at a time")

    def reply() -> Response:
        states = None if body.states is None else _states(body.states, a.schema, rows)
        return _reply(difference(a, b, states, body.weights, body.level)._asdict(), a, stale_reason or other_reason)

    return await (watched.run_user_code(reply) if any(map(may_run_user_code, (a, b))) else asyncio.to_thread(reply))


@router.get("/start", response_model=replies.SumAnswer)
async def start_value(
    request: Request,
    name: StreamName,
    model: ModelName,
    fresh: bool = False,
    at: requests.Moment | None = None,
    level: requests.Level = DEFAULT_LEVEL,
) -> Response:
    """The mean value of the states in which the logged episodes started."""
    watched, estimate, stale_reason = await _reading(request, name, model, fresh, at)

    def reply() -> Response:
        return _reply(estimate.start_value(level)._asdict(), estimate, stale_reason)

    return await (watched.run_user_code(reply) if may_run_user_code(estimate) else asyncio.to_thread(reply))


@router.get("/gain", response_model=replies.SumAnswer)
async def gain(
    request: Request,
    name: StreamName,
    model: ModelName,
    fresh: bool = False,
    at: requests.Moment | None = None,
    level: requests.Level = DEFAULT_LEVEL,
) -> Response:
    """The long-run reward per unit of time, from an average model."""
    _, estimate, stale_reason = await _reading(request, name, model, fresh, at)
    if not isinstance(estimate, Average):
        raise HTTPException(409, f"{model} is a {estimate.algorithm} model; only an average model has a gain")
    return _reply(estimate.headline(level)["gain"], estimate, stale_reason)


@router.get("", response_model=replies.EstimateFacts)
async def estimate_facts(
    request: Request, name: StreamName, model: ModelName, fresh: bool = False, at: requests.Moment | None = None
) -> Response:
    """What the model's estimate covers, what was chosen from the data, and its diagnostics."""
    _, estimate, stale_reason = await _reading(request, name, model, fresh, at)
    names = ("algorithm", "gamma", "has_intervals", "state_range", "design", "diagnostics")
    facts = {name: getattr(estimate, name) for name in names} | {"columns": None, "gain": None} | estimate.headline()
    if named := estimate.schema.named:
        facts |= {"state_range": None, "columns": extents(estimate, named)}
    return _reply(facts | {"features": estimate.features.count}, estimate, stale_reason)


@router.get("/coefficients", response_model=replies.CoefficientsAnswer)
async def coefficients(
    request: Request,
    name: StreamName,
    model: ModelName,
    fresh: bool = False,
    at: requests.Moment | None = None,
    offset: Annotated[int, Parameter(ge=0, lt=2**63)] = 0,
    limit: Annotated[int | None, Parameter(ge=0, lt=2**63)] = None,
) -> Response:
    """All the coefficients, or `limit` of them from `offset`."""
    _, estimate, stale_reason = await _reading(request, name, model, fresh, at)
    part = estimate.coefficients[offset:][:limit]
    _check_size(part.size, "fetch them in parts, with offset and limit")
    count = len(estimate.weights)
    names = await asyncio.to_thread(
        lambda: estimate.coefficient_names[offset:][:limit] if count <= MOST_NAMES else None
    )
    return _reply({"coefficients": part, "names": names, "offset": offset, "count": count}, estimate, stale_reason)


@router.get("/cells", response_model=replies.CellsAnswer)
async def cells(
    request: Request,
    name: StreamName,
    model: ModelName,
    limit: Annotated[int, Parameter(ge=0, le=requests.MOST_ROWS)] = 1000,
) -> Response:
    """The first `limit` cells with data of a table over a named state, and states with which to ask about them."""
    _, estimate, stale_reason = await watcher_of(request).estimate(name, model, False)
    table, named = estimate.features, estimate.schema.named
    if not (named and isinstance(table, Table) and table.count <= MOST_NAMES):
        raise HTTPException(409, f"{model} is not a table of up to {MOST_NAMES:,} cells over a named state")
    visited = np.flatnonzero(estimate.visited.reshape(-1, table.count).any(axis=0))
    _check_size(len(visited[:limit]) * table.state_size, "give a lower limit")

    def reply() -> Response:
        (shown, states), names = table.cell_states(visited[:limit]), table.names()
        fields = {"names": [names[cell] for cell in shown], "states": named.columns(states), "count": len(visited)}
        return _reply(fields, estimate, stale_reason)

    return await asyncio.to_thread(reply)


async def _reading(request: Request, name: str, model: str, fresh: bool, at: requests.Moment | None) -> ModelReading:
    watcher = watcher_of(request)
    if at is None:
        return await watcher.estimate(name, model, fresh)
    watched = await watcher.look_again(name)
    past = await asyncio.to_thread(watched.stream.estimate, model, fresh=fresh, at=at)
    return ModelReading(watched.models[watched.plan.model_name(model)], past, None)


async def _query(
    request: Request, body: requests.Query, name: str, model: str, answer: Callable[[Estimate, Any], Fields]
) -> Response:
    watched, estimate, stale_reason = await _reading(request, name, model, body.fresh, body.at)
    features, schema = estimate.features, estimate.schema
    rows = requests.count_states(body.states, schema)
    size = rows * estimate.weights.size // features.count
    _check_size(size, "ask about fewer states at a time")

    def reply() -> Response:
        return _reply(answer(estimate, _states(body.states, schema, rows)), estimate, stale_reason)

    if may_run_user_code(estimate):
        return await watched.run_user_code(reply)
    products = size * features.per_state * (_INTERVAL_COST if body.level else 1)
    products += rows * schema.width * _NAMED_COST if schema.named else 0
    return await asyncio.to_thread(reply) if products > _BRIEF_PRODUCTS else reply()


def _states(given: Any, schema: Schema, rows: int) -> Any:
    """JSON has numbers of its own, so text is refused in their place, though an estimate could read it."""
    states = requests.state_array(given, schema, "state", rows)
    return states if schema.named else schema.check_states(states)


def _check_size(numbers: int, cure: str) -> None:
    if numbers > MOST_ANSWER_NUMBERS:
        raise HTTPException(413, f"that asks for {numbers:,} numbers, over {MOST_ANSWER_NUMBERS:,}; {cure}")


def _support(estimate: Estimate, states: Any, values: Array, body: requests.Query) -> Fields:
    """Why some values are missing, if any are; and with intervals, how much of each rests on no data."""
    reasons = {"reasons": estimate.reasons(states)} if np.isnan(values).any() else {}
    return reasons | ({"unsupported": estimate.unsupported(states)} if body.level else {})


def _bounds(low: Any, high: Any) -> Fields:
    return {"low": low, "high": high}


def _reply(fields: Fields, estimate: Estimate, stale_reason: str | None) -> Response:
    stale = staleness(stale_reason)
    provenance = {
        "version": estimate.version,
        "age": estimate.age,
        "transitions": estimate.transitions,
        "coverage": estimate.coverage | stale,
        "signals": estimate.signals,
    }
    return JsonReply(fields | provenance | stale)
