"""The whole application, and running it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CollectorRegistry
from starlette.concurrency import run_in_threadpool

from tdstream.errors import TdstreamError, UnavailableError
from tdstream.service.client import Client
from tdstream.web import page, queries, schemas, streams
from tdstream.web.base import guarded_app
from tdstream.web.metrics import Timed, metrics_router
from tdstream.web.server import running
from tdstream.web.watch import Watcher, watcher_of

_router = APIRouter(responses=schemas.REFUSALS)


@_router.get("/readyz")
async def readyz(request: Request) -> dict[str, str]:
    """Ready while there is an estimate to answer from, or the server can be reached."""
    watcher = watcher_of(request)
    if not any(model.estimate for watched in list(watcher.streams.values()) for model in watched.models.values()):
        try:
            await run_in_threadpool(watcher.client.ping)
        except TdstreamError:  # the cause names the server, and this route needs no token
            raise UnavailableError("there is no estimate to answer from, and the server is away") from None
    return {"status": "ready"}


def create_app(watcher: Watcher, token: str | None = None) -> FastAPI:
    registry = CollectorRegistry()
    routers = [queries.router, streams.router, _router, metrics_router(registry, watcher.client), page.router]
    app = guarded_app(routers, token)
    app.add_middleware(Timed, registry=registry)
    app.state.watcher = watcher
    return app


@contextmanager
def serving(client: Client, served: str | None, listener: socket.socket, token: str | None = None) -> Iterator[str]:
    """Answers for every stream on the client's server until the block ends. Yields the URL."""
    import numba  # noqa: F401 (so that features compile as an estimate is first loaded, and not during a query)

    watcher = Watcher(client, served)
    with watcher.running(), running(create_app(watcher, token), listener) as url:
        yield url
