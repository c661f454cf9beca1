"""Serves the routes that take a body, reading it within its limit."""

from collections.abc import Iterable
from typing import get_type_hints

import orjson
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from tdstream.web.limits import MOST_BODY_BYTES
from tdstream.web.replies import EXPECTED_ERRORS, explanation


class Posts:
    """Middleware that calls each POST route's `endpoint(request, body, **path)` itself.

    FastAPI still documents those routes from their signatures, but its dispatch would cost more than most answers.
    """

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        posts = [route for route in routes if isinstance(route, APIRoute) and route.methods == {"POST"}]
        self._routes = [(route, get_type_hints(route.endpoint).get("body")) for route in posts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (await self._answer(scope, receive) or self._app)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive) -> Response | None:
        for route, schema in self._routes if scope["method"] == "POST" else ():
            if schema and (match := route.path_regex.match(scope["path"])):
                scope["route"] = route
                try:
                    body = schema.model_validate(orjson.loads(await _read(receive)))
                    response: Response = await route.endpoint(Request(scope), body, **match.groupdict())
                except EXPECTED_ERRORS as error:
                    return explanation(error)
                return response
        return None


async def _read(receive: Receive) -> bytearray:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "the connection closed before the body was complete")
        body += message.get("body", b"")
        if len(body) > MOST_BODY_BYTES:
            raise HTTPException(413, f"a body is at most {MOST_BODY_BYTES >> 20} MB; send smaller batches")
        if not message.get("more_body"):
            return body
