"""Runs an application on a thread of its own."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from tdstream.errors import ServiceError
from tdstream.web.guard import check_exposure
from tdstream.web.replies import refusal

_GRACE_SECONDS = 2  # for requests in flight at a stop
_KEEP_ALIVE_SECONDS = 75  # longer than common proxies keep theirs, so that it is they who close


def listen(host: str, port: int, token: str | None = None) -> socket.socket:
    """An open socket for `running`, if the address is safe to serve on."""
    check_exposure(host, token)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise ServiceError(f"cannot listen on {host} port {port} ({cause}); choose another port or host") from None


@contextmanager
def running(app: ASGIApp, listener: socket.socket) -> Iterator[str]:
    """Yields the URL. The listener is already open, so a request made at once waits and is answered."""
    config = uvicorn.Config(
        _refusing_when_cut_off(app),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        headers=[("X-Content-Type-Options", "nosniff")],
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = uvicorn.Server(config)
    host, port = listener.getsockname()[:2]
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        server.should_exit = True
        thread.join()


def under(prefix: str, app: ASGIApp) -> ASGIApp:
    """Answers under `prefix` too, for a proxy that passes paths on whole."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == prefix:  # the page's own links are relative to a folder
            return await RedirectResponse(f"{prefix.rpartition('/')[2]}/")(scope, receive, send)
        if scope["path"].startswith(f"{prefix}/"):
            scope["path"] = scope["path"].removeprefix(prefix)
        return await app(scope, receive, send)

    return wrapped if prefix else app


def _refusing_when_cut_off(app: ASGIApp) -> ASGIApp:
    """Uvicorn cancels the requests that outlast the grace, and would answer them with 500."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:
            await refusal(503, "this process is stopping; it is safe to try again")(scope, receive, send)

    return wrapped
