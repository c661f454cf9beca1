"""The whole application, the smaller one on a learner's metrics port, and their health checks."""

import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CollectorRegistry
from starlette.concurrency import run_in_threadpool

from tdstream.errors import TdstreamError, UnavailableError
from tdstream.jit.tiers import tiers
from tdstream.service.client import Client
from tdstream.web import page, page_data, queries, replies, streams
from tdstream.web.guard import Guard
from tdstream.web.metrics import RequestTimer, metrics_router
from tdstream.web.server import listen, running, under
from tdstream.web.watch import Watcher, watcher_of

_liveness = APIRouter()
_readiness = APIRouter(responses=replies.REFUSALS)


@_liveness.get("/healthz")
async def healthz() -> dict[str, str]:
    """Answers while this process does, whatever the state of the server and the learner."""
    return {"status": "ok"}


@_readiness.get("/readyz")
async def readyz(request: Request, allow_stale: bool = False) -> dict[str, str | bool]:
    """Ready while it can answer, and no model of the served stream has stopped or stalled (unless `allow_stale`)."""
    # This route needs no token, so its refusals name no server, model or cause.
    watcher = watcher_of(request)
    served = watcher.streams.get(watcher.served or "")
    if watcher.served and not served:
        raise UnavailableError("the served stream is gone, or has never been read")
    if served and not allow_stale and any(model.problem for model in served.models.values()):
        raise UnavailableError("a model is stale; the stream's status says which, and why")
    if not any(model.estimate for watched in list(watcher.streams.values()) for model in watched.models.values()):
        try:
            await run_in_threadpool(watcher.client.ping)
        except TdstreamError:
            raise UnavailableError("there is no estimate to answer from, and the server is away") from None
    return {"status": "ready", "stale": bool(served and served.stale_reason())}


def create_app(watcher: Watcher, token: str | None = None) -> FastAPI:
    """The API, the page and the metrics, answered from what `watcher` holds."""
    registry = CollectorRegistry()
    metrics = metrics_router(registry, watcher.client, [watcher.served] if watcher.served else [], and_others=True)
    app = _guarded_app([queries.router, streams.router, _readiness, metrics, page.router, page_data.router], token)
    app.add_middleware(RequestTimer, registry=registry)
    app.state.watcher = watcher
    return app


def _guarded_app(routers: Iterable[APIRouter], token: str | None) -> FastAPI:
    # No documentation pages: FastAPI's load their scripts from another host.
    app = FastAPI(title="tdstream", version=version("tdstream"), docs_url=None, redoc_url=None, redirect_slashes=False)
    for router in (*routers, _liveness):
        app.include_router(router)
    app.add_middleware(Guard, token=token)
    for kind in replies.EXPECTED_ERRORS:
        app.add_exception_handler(kind, replies.explanation)
    return app


@contextmanager
def serving(
    client: Client, served: str | None, listener: socket.socket, token: str | None = None, prefix: str = ""
) -> Iterator[str]:
    """Answers for every stream on the client's server until the block ends. Yields the URL."""
    tiers.compile_from_now()  # so that features compile as an estimate is loaded, not in a query

    watcher = Watcher(client, served)
    with watcher.running(), running(under(prefix, create_app(watcher, token)), listener) as url:
        yield url + prefix


@contextmanager
def serving_metrics(
    client: Client, names: Sequence[str], port: int, host: str = "127.0.0.1", token: str | None = None
) -> Iterator[str]:
    """Serves only /metrics and /healthz, for a learner that runs alone. Yields the URL."""
    with listen(host, port, token) as listener:
        app = _guarded_app([metrics_router(CollectorRegistry(), client, names)], token)
        with running(app, listener) as url:
            yield url
