"""What a request may bring: its limits, its JSON body, and the body's lists as arrays."""

import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import datetime
from itertools import compress, starmap
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import orjson
from fastapi import HTTPException, Path, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, WrapValidator, create_model
from starlette.requests import ClientDisconnect

from tdstream.data.columns import COLUMNS, Column, ColumnType
from tdstream.data.frames import common_length
from tdstream.data.named import NamedState
from tdstream.data.numbers import Array
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError
from tdstream.numerics.jackknife import DEFAULT_LEVEL
from tdstream.service.entries.decoder import LARGEST_SEQUENCE, LONGEST_WRITER_NAME
from tdstream.service.entries.objects import Columns, columns_of, keys_of, normal_states

# docs/http.md lists the limits.
MOST_BODY_BYTES = 16 << 20
MOST_ROWS = 100_000  # states in a query, or transitions in a post
MOST_STATE_CELLS = MOST_BODY_BYTES // 2  # as many as a body can spell out; one value can stand for far more
MOST_LABEL_CHARACTERS = 256

_JSON_TYPES: dict[ColumnType, list[str]] = {
    "state": ["number", "string", "array", "object"],
    "reward": ["number", "array"],
    "flag": ["boolean", "integer"],
    "label": ["integer", "string"],
    "choice": ["number", "string"],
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
    alone = [kind for kind in kinds if kind["type"] == "object" or (or_one and "items" not in kind)]
    return WithJsonSchema({"anyOf": [column, *alone]})


_OR_OBJECT = WrapValidator(lambda given, as_list: given if isinstance(given, dict) else as_list(given))
States = Annotated[list[Any], Field(max_length=MOST_ROWS), _OR_OBJECT, _cells(_JSON_TYPES["state"])]
Level = Annotated[float, Field(gt=0, lt=1, description="The intervals' confidence level, such as 0.95.")]
Moment = Annotated[
    Annotated[float, Field(allow_inf_nan=False)] | Annotated[datetime, Field(strict=False)],
    Field(description="Answer as was published then: Unix seconds, or ISO 8601."),
]
StreamName = Annotated[str, Path(description="The stream.")]
ModelName = Annotated[str, Path(description="One of the stream's models.")]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Query(_Body):
    """States to ask a model about."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"states": [0, 2], "level": 0.95}]})

    states: States = Field(
        description="Each is a number, a label, a list of numbers or an object, as in the stream's spec. Named states "
        "may also be one object: a single state, or columns in which a single value stands for every row."
    )
    fresh: bool = Field(False, description="Wait for an estimate that covers all that has been acknowledged.")
    at: Moment | None = None
    level: Level | None = None


class SumQuery(Query):
    """States whose values are to be weighted and added up."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"states": [0, 2], "weights": [1, -1]}]})

    weights: list[float] = Field(max_length=MOST_ROWS, fail_fast=True, description="One for each state.")
    level: Level = DEFAULT_LEVEL


class DifferenceQuery(_Body):
    """A second model of the stream, to take away from this one."""

    other: str
    states: States | None = Field(None, description="By default the start states, or for average reward, the gains.")
    weights: list[float] | None = Field(
        None, max_length=MOST_ROWS, description="One for each state; by default a mean's."
    )
    fresh: bool = Field(False, description="Wait for estimates that cover all that has been acknowledged.")
    level: Level = DEFAULT_LEVEL


class _Numbered(_Body):
    writer: str = Field(min_length=1, max_length=LONGEST_WRITER_NAME, description="A new name for each run.")
    sequence: int = Field(ge=0, le=LARGEST_SEQUENCE, description="The batch's number, counted by the producer.")

    def transitions(self, schema: Schema) -> Transitions:
        given = vars(self)
        rows = count_states(given["state"], schema)
        columns = {"state": state_array(given["state"], schema, "state", rows)}
        if schema.named:
            columns["next_state"] = columns["state"]  # until the endings are known
        for name, column in COLUMNS.items():
            if name not in columns and (given[name] is not None or column.type in ("state", "reward")):
                cells = given[name] if isinstance(given[name], list) else [given[name]] * rows
                # Lane labels never pass through floats, which would merge large whole numbers.
                columns[name] = (_plain_column if column.type == "label" else column_array)(cells, name)
        batch = Transitions(**columns)
        if schema.named:
            batch.next_state = _named_next_states(given["next_state"], schema.named, batch)
        return batch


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


def count_states(given: Any, schema: Schema) -> int:
    """Of a list of states, or of an object of columns. It refuses too many before any work is done on them."""
    if not schema.named:
        if isinstance(given, dict):
            raise InputError("this stream's states have no named columns, so give a list of them", column="state")
        return len(given)
    rows = len(given)
    if isinstance(given, dict):
        rows = common_length({key: (len(given[key]),) for key in _listed(given, schema.named, "state")}, "state")
    if rows > (most := min(MOST_ROWS, MOST_STATE_CELLS // schema.width)):
        raise InputError(f"it has {rows:,} rows, and a request takes at most {most:,} of these states", column="state")
    return rows


def state_array(given: Any, schema: Schema, role: str, rows: int) -> Array | list[Any]:
    """What `count_states` has counted, as the core takes it."""
    if not schema.named:
        return column_array(given, role)
    return normal_states(schema.named, _columns(given, schema.named, role, rows), role)


def _listed(given: dict[str, Any], named: NamedState, role: str) -> list[str]:
    """The keys that hold a value for each row. A vector's flat list is one value."""
    return [
        key
        for key, field in keys_of(named, given, role)
        if type(cells := given[key]) is list
        and (not field.size or list in map(type, cells) or cells.count(None) == len(cells) != field.size)
    ]


def _columns(given: Any, named: NamedState, role: str, rows: int) -> Columns:
    if not isinstance(given, dict):
        return columns_of(named, given, role)
    listed = {key: given[key] for key in _listed(given, named, role)}
    for key in (key for key, cells in listed.items() if len(cells) != rows):
        raise InputError(f"it has {len(listed[key])} rows, but state has {rows}", column=f"{role}.{key}")
    return {key: [given[key]] * rows for key, _ in keys_of(named, given, role)} | listed


def _named_next_states(given: Any, named: NamedState, batch: Transitions) -> Array:
    """What follows a termination may be anything. Where all of it is a state, it is kept."""
    role, rows, ended = "next_state", len(batch), batch.terminated.tolist()
    if not isinstance(given, dict):
        given = given if isinstance(given, list) else [given] * rows
        if len(given) != rows:
            raise InputError(f"it has {len(given)} rows, but state has {rows}", column=role)

    def read(kept: list[bool]) -> Array:
        following = batch.state.copy()
        columns = _columns(given, named, role, rows) if isinstance(given, dict) else None
        try:
            if columns:
                columns = {key: list(compress(cells, kept)) for key, cells in columns.items()}
            following[kept] = normal_states(
                named, columns or columns_of(named, list(compress(given, kept)), role), role
            )
        except InputError as error:
            raise error.at_row(int(np.flatnonzero(kept)[error.row]) if error.row is not None else None) from None
        return following

    if any(ended):
        with suppress(InputError):
            states = [given] * rows if isinstance(given, dict) else given
            return read([not is_end or state is not None for is_end, state in zip(ended, states, strict=True)])
    return batch.state if all(ended) else read([not is_end for is_end in ended])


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
