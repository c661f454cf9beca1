"""JSON replies, and the status that each kind of error gets."""

from collections.abc import Mapping
from typing import Any

import orjson
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from tdstream import errors

# The first that matches. What the request cannot cure, and a retry might, is 503.
_STATUSES: dict[type[Exception], int] = {
    errors.InputError: 422,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.NoEstimateError: 409,
    errors.NoValueError: 409,
    errors.DivergedError: 409,
    errors.UntrustedCodeError: 409,
    errors.SpecError: 409,
    errors.TdstreamError: 503,
}


class JsonReply(Response):
    """Takes arrays and dataclasses too. NaN and infinity become null."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content, _contiguous, orjson.OPT_SERIALIZE_NUMPY)


def _contiguous(array: Any) -> Any:
    """orjson writes only C-ordered arrays by itself."""
    return array.tolist() if array.flags.c_contiguous else array.copy()


def refusal(status: int, detail: str, headers: Mapping[str, str] | None = None, **place: Any) -> Response:
    return JsonReply({"detail": detail, **place}, status, headers)


def explain_errors(app: FastAPI) -> None:
    @app.exception_handler(errors.TdstreamError)
    async def ours(_request: Request, error: errors.TdstreamError) -> Response:
        status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
        place = {"row": error.row, "column": error.column} if isinstance(error, errors.InputError) else {}
        return refusal(status, str(error), {"Retry-After": "1"} if status == 503 else None, **place)

    @app.exception_handler(RequestValidationError)
    async def invalid(_request: Request, error: RequestValidationError) -> Response:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        key = ".".join(map(str, first["loc"])) or "body"
        return refusal(422, f"{key:.80}: {'unknown key' if first['type'] == 'extra_forbidden' else first['msg']}")

    @app.exception_handler(ClientDisconnect)
    async def abandoned(_request: Request, _error: ClientDisconnect) -> Response:
        return refusal(400, "the connection closed before the body was complete")
