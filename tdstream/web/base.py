"""What the full application and a learner's metrics port have in common."""

from collections.abc import Iterable
from importlib.metadata import version

from fastapi import APIRouter, FastAPI

from tdstream.web.guard import Guard
from tdstream.web.replies import explain_errors

_router = APIRouter()


@_router.get("/healthz")
async def healthz() -> dict[str, str]:
    """Answers while this process does, whatever the state of the server and the learner."""
    return {"status": "ok"}


def guarded_app(routers: Iterable[APIRouter], token: str | None) -> FastAPI:
    # No documentation pages: FastAPI's load their scripts from another host.
    app = FastAPI(title="tdstream", version=version("tdstream"), docs_url=None, redoc_url=None, redirect_slashes=False)
    # Flat, and ahead of the built-in route: routes are tried in turn, and each included router adds to every request.
    app.router.routes[:0] = [route for router in (*routers, _router) for route in router.routes]
    app.add_middleware(Guard, token=token)
    explain_errors(app)
    return app
