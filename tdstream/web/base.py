"""What the full application and a learner's metrics port have in common."""

from collections.abc import Iterable
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response

from tdstream.web.bodies import Posts
from tdstream.web.guard import Guard
from tdstream.web.replies import EXPECTED_ERRORS, explanation

_router = APIRouter()


@_router.get("/healthz")
async def healthz() -> dict[str, str]:
    """Answers while this process does, whatever the state of the server and the learner."""
    return {"status": "ok"}


async def _explain(_request: Request, error: Exception) -> Response:
    return explanation(error)


def guarded_app(routers: Iterable[APIRouter], token: str | None) -> FastAPI:
    # No documentation pages: FastAPI's load their scripts from another host.
    app = FastAPI(title="tdstream", version=version("tdstream"), docs_url=None, redoc_url=None, redirect_slashes=False)
    app.routes.extend(route for router in (*routers, _router) for route in router.routes)
    app.add_middleware(Posts, routes=app.routes)
    app.add_middleware(Guard, token=token)  # the last added is the first to see a request
    for kind in EXPECTED_ERRORS:
        app.add_exception_handler(kind, _explain)
    return app
