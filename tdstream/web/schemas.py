"""What requests bring and what answers hold. The OpenAPI document is made from these."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Path
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from tdstream.numerics.jackknife import DEFAULT_LEVEL
from tdstream.service.admin.status import StreamStatus
from tdstream.service.entries.decoder import LARGEST_SEQUENCE, LONGEST_WRITER_NAME
from tdstream.web.limits import MOST_ROWS


def _cells(*types: str) -> Any:
    """Documents a column's cells but does not check them: the core does that on arrays, many times faster."""
    items = {"type": list(types)} | ({"items": {"type": "number"}} if "array" in types else {})
    return WithJsonSchema({"type": "array", "items": items, "maxItems": MOST_ROWS})


Column = Annotated[list[Any], Field(max_length=MOST_ROWS)]
States = Annotated[Column, _cells("number", "string", "array")]
Numbers = Annotated[Column, _cells("number")]
Flags = Annotated[Column, _cells("boolean", "integer")]
Level = Annotated[float, Field(gt=0, lt=1, description="The intervals' confidence level, such as 0.95.")]
StreamName = Annotated[str, Path(description="The stream.")]
ModelName = Annotated[str, Path(description="One of the stream's models.")]

Value = float | list[float | None] | None  # a list where the stream has several reward signals


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Query(_Body):
    states: States = Field(description="Each is a number, a label, or a list of numbers, as in the stream's spec.")
    fresh: bool = Field(False, description="Wait for an estimate that covers all that has been acknowledged.")
    level: Level | None = None


class SumQuery(Query):
    weights: list[float] = Field(max_length=MOST_ROWS, fail_fast=True, description="One for each state.")
    level: Level = DEFAULT_LEVEL


class Batch(_Body):
    """Transitions as columns, one cell a row."""

    writer: str = Field(min_length=1, max_length=LONGEST_WRITER_NAME, description="Unique to this run of the producer.")
    sequence: int = Field(ge=0, le=LARGEST_SEQUENCE, description="One more than in the writer's previous batch.")
    state: States
    reward: Annotated[Column, _cells("number", "array")]
    next_state: Annotated[Column, _cells("number", "string", "array", "null")]
    terminated: Flags | None = None
    truncated: Flags | None = None
    trajectory: Annotated[Column, _cells("integer", "string")] | None = None
    action: Numbers | None = None
    duration: Numbers | None = None
    ratio: Numbers | None = None


class Receipt(BaseModel):
    writer: str
    sequence: int
    rows: int


class Refusal(BaseModel):
    detail: str
    row: int | None = None
    column: str | None = None


class Staleness(BaseModel):
    stale: bool = Field(description="Whether this is the last that is known, and no longer kept up to date.")
    stale_reason: str | None


class Answer(Staleness):
    version: int
    age: float = Field(description="Seconds since the estimate was published.")
    transitions: int
    coverage: dict[str, Any]
    signals: list[str] | None


class Values(Answer):
    values: list[Value] = Field(description="null where there is no data.")
    low: list[Value] | None = Field(None, description="With `level`; null where the interval is unbounded.")
    high: list[Value] | None = None


class ActionValues(Answer):
    q: list[list[Value]] = Field(description="For each state, each action's value; null where there is no data.")
    greedy: list[int]
    low: list[list[Value]] | None = None
    high: list[list[Value]] | None = None


class Sum(Answer):
    value: Value
    low: Value
    high: Value


class Coefficients(Answer):
    coefficients: list[Value]
    offset: int
    count: int = Field(description="How many the model has in all.")


class EstimateFacts(Answer):
    algorithm: str
    gamma: float
    features: int
    has_intervals: bool
    state_range: list[list[float | None]] | None = Field(description="The lowest and highest of each number seen.")
    diagnostics: dict[str, Any]


class StreamList(Staleness):
    streams: list[str]
    served: str | None


class ModelFacts(BaseModel):
    name: str
    algorithm: str
    gamma: float
    lam: float | None = Field(alias="lambda")
    features: str
    has_q: bool


class StreamFacts(BaseModel):
    name: str
    id: str
    revision: str = Field(description="Changes when the stream is made anew, or gains or loses a model.")
    states: int | None
    labels: list[str] | None
    state_size: int | None
    actions: int | None
    rewards: list[str] | None
    models: list[ModelFacts]


@dataclass(frozen=True)
class Status(StreamStatus):
    """`age` is the seconds since it was read from the server."""

    revision: str
    age: float
    stale: bool
    stale_reason: str | None


class StreamHistory(BaseModel):
    intake: list[dict[str, float]]
    models: dict[str, list[dict[str, float | None]]]


def staleness(reason: str | None) -> dict[str, Any]:
    return {"stale": reason is not None, "stale_reason": reason}


REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Refusal, "description": "The request was refused, and nothing was changed."},
    503: {"model": Refusal, "description": "The server or the learner is away or behind. It is safe to try again."},
}
