"""What replies hold, and the status that each kind of error gets. The OpenAPI document is made from these."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import orjson
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from tdstream import errors
from tdstream.service.admin.status import StreamStatus
from tdstream.web.extents import Extent

Value = float | list[float | None] | None  # a list where the stream has several reward signals


class Receipt(BaseModel):
    """The server has the whole batch."""

    writer: str
    sequence: int
    rows: int
    duplicate: bool = Field(description="It had this writer, sequence and rows already, so they do not count again.")


class Refusal(BaseModel):
    """Why a request was refused, and the bad cell if there is one."""

    detail: str
    row: int | None = None
    column: str | None = None


class Staleness(BaseModel):
    """Whether a reply is kept up to date."""

    stale: bool = Field(description="Whether this is the last that is known, and no longer kept up to date.")
    stale_reason: str | None


class Answer(Staleness):
    """Which estimate an answer comes from."""

    version: int
    age: float = Field(description="Seconds since the estimate was published.")
    transitions: int
    coverage: dict[str, Any]
    signals: list[str] | None


class _PerState(Answer):
    reasons: list[str | None] | None = Field(None, description="If any value is null: why each state has none.")
    unsupported: list[float] | None = Field(
        None, description="With `level`: from 0 to 1, how much of each value rests on states or actions with no data."
    )


class ValuesAnswer(_PerState):
    """One value for each state."""

    values: list[Value] = Field(description="null where there is no data.")
    low: list[Value] | None = Field(None, description="With `level`; null where the interval is unbounded.")
    high: list[Value] | None = None


class ActionValuesAnswer(_PerState):
    """Each state's action values and best action."""

    q: list[list[Value]] = Field(description="For each state, each action's value; null where there is no data.")
    actions: list[str] = Field(description="Their names, or their numbers as text, in the order of each list in `q`.")
    greedy: list[int]
    greedy_names: list[str]
    low: list[list[Value]] | None = None
    high: list[list[Value]] | None = None


class Bounded(BaseModel):
    """A number and its interval."""

    value: Value
    low: Value = Field(description="null where the interval is unbounded.")
    high: Value


class SumAnswer(Answer, Bounded):
    """A weighted sum of values, a difference or a gain, with its interval."""


class CoefficientsAnswer(Answer):
    """Some or all of an estimate's coefficients."""

    coefficients: list[Value]
    names: list[str] | None = Field(description="One for each; null if the model has over 250,000.")
    offset: int
    count: int = Field(description="How many the model has in all.")


class CellsAnswer(Answer):
    """The cells of a table over a named state that have data."""

    names: list[str]
    states: dict[str, list[Any]] = Field(description="A state in each cell, as columns that a query takes.")
    count: int = Field(description="How many there are in all.")


class EstimateFacts(Answer):
    """What an estimate is, and its diagnostics."""

    algorithm: str
    gamma: float
    features: int
    has_intervals: bool
    state_range: list[list[float | None]] | None = Field(
        description="The lowest and highest of each number seen; null for a named state."
    )
    columns: list[Extent] | None = Field(description="For a named state: each label's choices and each number's range.")
    design: dict[str, Any] | None = Field(description="What was chosen from the data, and each column's share.")
    gain: Bounded | None = Field(description="For average reward: the reward per unit of time, and its 95% interval.")
    diagnostics: dict[str, Any]


class StreamList(Staleness):
    """The streams, and the one that this process was started for."""

    streams: list[str]
    served: str | None


class ModelFacts(BaseModel):
    """A model's settings."""

    name: str
    algorithm: str
    gamma: float
    lam: float | Literal["auto"] | None = Field(alias="lambda")
    features: str
    has_q: bool
    has_intervals: bool = Field(description="Whether it may have them; an estimate says whether it does.")


class StateField(BaseModel):
    """One entry of the spec's `[state]`."""

    name: str
    kind: Literal["label", "number", "vector"]
    labels: list[str] | None = Field(description="If only these are allowed.")
    size: int | None
    low: float | None
    high: float | None
    bins: int | None


class StreamFacts(BaseModel):
    """The shape of a stream's rows, and its models."""

    name: str
    id: str
    revision: str = Field(description="Changes when the stream is made anew, or gains or loses a model.")
    states: int | None
    labels: list[str] | None
    codes: list[int] | None = Field(description="The states, where the spec lists them as whole numbers.")
    state_size: int | None
    state: list[StateField] | None = Field(description="The columns of a named state.")
    actions: int | None
    action_names: list[str] | None
    rewards: list[str] | None
    models: list[ModelFacts]


@dataclass(frozen=True)
class StatusReply(StreamStatus):
    """`age` is the seconds since it was read from the server."""

    revision: str
    age: float
    stale: bool
    stale_reason: str | None


class StreamHistory(BaseModel):
    """The series behind the charts of intake and convergence."""

    intake: list[dict[str, float]]
    models: dict[str, list[dict[str, float | None]]]


def staleness(reason: str | None) -> dict[str, Any]:
    """The fields of `Staleness`."""
    return {"stale": reason is not None, "stale_reason": reason}


REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Refusal, "description": "The request was refused, and nothing was changed."},
    503: {"model": Refusal, "description": "The server or the learner is away or behind. It is safe to try again."},
}
EXPECTED_ERRORS = (errors.TdstreamError, HTTPException, RequestValidationError)
_CONFLICTS = (
    errors.ConflictError,
    errors.NoEstimateError,
    errors.NoValueError,
    errors.DivergedError,
    errors.UntrustedCodeError,
    errors.SpecError,
)
_REWORDED = {"extra_forbidden": "unknown key", "model_attributes_type": "expected a JSON object"}


class JsonReply(Response):
    """Takes arrays and dataclasses too. NaN and infinity become null."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content, _contiguous, orjson.OPT_SERIALIZE_NUMPY)


def _contiguous(array: Any) -> Any:
    """orjson writes only C-ordered arrays by itself."""
    return array.tolist() if array.flags.c_contiguous else array.copy()


def refusal(status: int, detail: str, headers: Mapping[str, str] | None = None, **place: Any) -> Response:
    """A reply in the shape of `Refusal`."""
    return JsonReply({"detail": detail, **place}, status, headers)


async def explanation(_request: Request, error: Exception) -> Response:
    """The reply to one of `EXPECTED_ERRORS`."""
    match error:
        case HTTPException():
            return refusal(error.status_code, error.detail, error.headers)
        case RequestValidationError():
            # A misspelt key also makes the right one missing; the misspelling is the cause.
            first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
            key = ".".join(map(str, first["loc"][1:])) or "body"
            return refusal(422, f"{key:.80}: {_REWORDED.get(first['type'], first['msg'])}")
        case errors.InputError() if not isinstance(error, errors.UserCodeError):
            return refusal(422, str(error), row=error.row, column=error.column)
        case errors.NotFoundError():
            return refusal(404, str(error))
    if isinstance(error, _CONFLICTS):
        return refusal(409, str(error))
    return refusal(503, str(error), {"Retry-After": "1"})
