"""Reading request bodies: bounded, and at the speed of the JSON parser."""

import struct
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from itertools import starmap
from typing import Any, get_type_hints

import numpy as np
import orjson
from fastapi import HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from tdstream.core.transitions import Array
from tdstream.errors import InputError
from tdstream.web.limits import MOST_BODY_BYTES, MOST_LABEL_CHARACTERS


class BodyRoute(APIRoute):
    """A route to `endpoint(request, body, **path)`.

    FastAPI documents the signature but does not fill it in, which would cost more than answering a query.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint: Callable[..., Awaitable[Response]] = self.endpoint
        schema: type[BaseModel] = get_type_hints(endpoint)["body"]

        async def handle(request: Request) -> Response:
            return await endpoint(request, _parse(await _read(request), schema), **request.path_params)

        return handle


async def _read(request: Request) -> bytes:
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        if size > MOST_BODY_BYTES:
            raise HTTPException(413, f"a body is at most {MOST_BODY_BYTES >> 20} MB; send smaller batches")
    return b"".join(chunks)


def _parse(text: bytes, schema: type[BaseModel]) -> BaseModel:
    try:
        return schema.model_validate(orjson.loads(text))
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_input=False)) from None


def column(cells: list[Any], name: str) -> Array | list[Any]:
    """An array if the cells are all numbers, or all rows of as many numbers. The core judges any others."""
    if cells and isinstance(cells[0], list):
        with suppress(struct.error, TypeError):
            row = struct.Struct(f"{len(cells[0])}d")
            return np.frombuffer(b"".join(starmap(row.pack, cells))).reshape(len(cells), len(cells[0]))
    for number_type in "qd":
        with suppress(struct.error):
            return np.frombuffer(struct.pack(f"{len(cells)}{number_type}", *cells), number_type)
    return plain_column(cells, name)


def plain_column(cells: list[Any], name: str) -> Array | list[Any]:
    """Refuses what NumPy must not see: it would nest as deep as the input, and pad every cell to the longest text."""
    for row, cell in enumerate(cells):
        if not _is_plain(cell):
            problem = f"expected a number, a list of numbers, or a label of up to {MOST_LABEL_CHARACTERS} characters"
            raise InputError(problem, row=row, column=name)
    return cells if list in set(map(type, cells)) else np.array(cells, object)


def _is_plain(cell: Any) -> bool:
    if isinstance(cell, list):
        return all(item is None or isinstance(item, int | float) for item in cell)
    return len(cell) <= MOST_LABEL_CHARACTERS if isinstance(cell, str) else not isinstance(cell, dict)
