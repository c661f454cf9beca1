"""What a request may bring: its limits, its JSON body, and the body's lists as arrays."""

import struct
from collections.abc import Callable, Coroutine
from itertools import starmap
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import orjson
from fastapi import HTTPException, Path, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, create_model
from starlette.requests import ClientDisconnect

from tdstream.data.columns import COLUMNS, Column, ColumnType
from tdstream.data.numbers import Array
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError
from tdstream.numerics.jackknife import DEFAULT_LEVEL
from tdstream.service.entries.decoder import LARGEST_SEQUENCE, LONGEST_WRITER_NAME

# docs/http.md lists the limits.
MOST_BODY_BYTES = 16 << 20
MOST_ROWS = 100_000  # states in a query, or transitions in a post
MOST_LABEL_CHARACTERS = 256

_JSON_TYPES: dict[ColumnType, list[str]] = {
    "state": ["number", "string", "array"],
    "reward": ["number", "array"],
    "flag": ["boolean", "integer"],
    "label": ["integer", "string"],
    "choice": ["number"],
    "number": ["number"],
}


class JsonRoute(APIRoute):
    """A route whose body is limited in size, and is read as JSON whatever its content type says, as `curl -d` needs."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def with_json_body(request: Request) -> Response:
            return await handler(_ParsedRequest(request, await _read_body(request)))

        return with_json_body if self.body_field else handler


class _ParsedRequest(Request):
    """orjson parses several times faster than the standard library, which FastAPI would use."""

    def __init__(self, request: Request, body: bytes) -> None:
        headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
        super().__init__({**request.scope, "headers": [*headers, (b"content-type", b"application/json")]})
        self._content = body
        try:
            self._parsed = orjson.loads(body)
        except orjson.JSONDecodeError as error:
            raise HTTPException(400, f"the body is not JSON: {error}") from None

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> Any:
        return self._parsed


async def _read_body(request: Request) -> bytes:
    chunks, size = [], 0
    try:
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MOST_BODY_BYTES:
                raise HTTPException(413, f"a body is at most {MOST_BODY_BYTES >> 20} MB; send smaller batches")
    except ClientDisconnect:
        raise HTTPException(400, "the connection closed before the body was complete") from None
    return b"".join(chunks)


def _cells(types: list[str], or_one: bool = False) -> WithJsonSchema:
    """Documents a column's cells but does not check them: the core does that on arrays, many times faster."""
    kinds = [{"type": kind, "items": {"type": "number"}} if kind == "array" else {"type": kind} for kind in types]
    column = {"type": "array", "items": {"anyOf": kinds}, "maxItems": MOST_ROWS}
    return WithJsonSchema({"anyOf": [column, *(kind for kind in kinds if "items" not in kind)]} if or_one else column)


States = Annotated[list[Any], Field(max_length=MOST_ROWS), _cells(_JSON_TYPES["state"])]
Level = Annotated[float, Field(gt=0, lt=1, description="The intervals' confidence level, such as 0.95.")]
StreamName = Annotated[str, Path(description="The stream.")]
ModelName = Annotated[str, Path(description="One of the stream's models.")]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Query(_Body):
    """States to ask a model about."""

    states: States = Field(description="Each is a number, a label, or a list of numbers, as in the stream's spec.")
    fresh: bool = Field(False, description="Wait for an estimate that covers all that has been acknowledged.")
    level: Level | None = None


class SumQuery(Query):
    """States whose values are to be weighted and added up."""

    weights: list[float] = Field(max_length=MOST_ROWS, fail_fast=True, description="One for each state.")
    level: Level = DEFAULT_LEVEL


class _Numbered(_Body):
    writer: str = Field(min_length=1, max_length=LONGEST_WRITER_NAME, description="A new name for each run.")
    sequence: int = Field(ge=0, le=LARGEST_SEQUENCE, description="The batch's number, counted by the producer.")

    def transitions(self) -> Transitions:
        columns, given = {}, vars(self)
        for name, column in COLUMNS.items():
            if given[name] is not None or column.type in ("state", "reward"):
                cells = given[name] if isinstance(given[name], list) else [given[name]] * len(given["state"])
                # Lane labels never pass through floats, which would merge large whole numbers.
                columns[name] = (_plain_column if column.type == "label" else column_array)(cells, name)
        return Transitions(**columns)


def _field(name: str, column: Column) -> Any:
    is_required = column.type in ("state", "reward")
    types = _JSON_TYPES[column.type] + ["null"] * (column.type == "state")  # what follows a termination
    cells = States if name == "state" else Annotated[Any, _cells(types, or_one=True)]
    return cells, Field(... if is_required else None, description=column.meaning)


if TYPE_CHECKING:
    PostedBatch = _Numbered
else:
    PostedBatch = create_model(
        "PostedBatch",
        __base__=_Numbered,
        __doc__="Transitions as columns, one cell a row. In any but `state`, a single value stands for every row.",
        **{name: _field(name, column) for name, column in COLUMNS.items()},
    )


def column_array(cells: list[Any], name: str) -> Array | list[Any]:
    """An array if the cells are all numbers, or all rows of as many numbers. The core judges any others."""
    try:
        return _rows(cells) if cells and isinstance(cells[0], list) else _numbers(cells)
    except (struct.error, TypeError):
        return _plain_column(cells, name)


def _rows(cells: list[Any]) -> Array:
    width = len(cells[0])
    return np.ndarray((len(cells), width), np.float64, b"".join(starmap(struct.Struct(f"{width}d").pack, cells)))


def _numbers(cells: list[Any]) -> Array:
    try:
        return np.frombuffer(struct.pack(f"{len(cells)}q", *cells), np.int64)
    except struct.error:
        return np.frombuffer(struct.pack(f"{len(cells)}d", *cells), np.float64)


def _plain_column(cells: list[Any], name: str) -> Array | list[Any]:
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
