"""JSON replies, and the status that each kind of error gets."""

from collections.abc import Mapping
from typing import Any

import orjson
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from tdstream import errors

EXPECTED_ERRORS = (errors.TdstreamError, HTTPException, orjson.JSONDecodeError, ValidationError, RequestValidationError)
_ABOUT_THE_MODEL = (
    errors.NoEstimateError,
    errors.NoValueError,
    errors.DivergedError,
    errors.UntrustedCodeError,
    errors.SpecError,
)
_REWORDED = {"extra_forbidden": "unknown key", "model_type": "expected a JSON object"}


class JsonReply(Response):
    """Takes arrays and dataclasses too. NaN and infinity become null."""

    def __init__(self, content: Any, status_code: int = 200) -> None:
        # Not the base class's constructor, which takes longer than writing a small answer.
        self.status_code, self.background = status_code, None
        self.body = orjson.dumps(content, _contiguous, orjson.OPT_SERIALIZE_NUMPY)
        self.raw_headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(self.body))]


def _contiguous(array: Any) -> Any:
    """orjson writes only C-ordered arrays by itself."""
    return array.tolist() if array.flags.c_contiguous else array.copy()


def refusal(status: int, detail: str, headers: Mapping[str, str] | None = None, **place: Any) -> Response:
    reply = JsonReply({"detail": detail, **place}, status)
    reply.headers.update(headers or {})
    return reply


def explanation(error: Exception) -> Response:
    """The reply to one of `EXPECTED_ERRORS`."""
    match error:
        case HTTPException():
            return refusal(error.status_code, error.detail, error.headers)
        case orjson.JSONDecodeError():
            return refusal(400, f"the body is not JSON: {error}")
        case ValidationError() | RequestValidationError():
            # A misspelt key also makes the right one missing; the misspelling is the cause.
            first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
            key = ".".join(map(str, first["loc"])) or "body"
            return refusal(422, f"{key:.80}: {_REWORDED.get(first['type'], first['msg'])}")
        case errors.InputError():
            return refusal(422, str(error), row=error.row, column=error.column)
        case errors.NotFoundError():
            return refusal(404, str(error))
    if isinstance(error, _ABOUT_THE_MODEL):
        return refusal(409, str(error))
    return refusal(503, str(error), {"Retry-After": "1"})
