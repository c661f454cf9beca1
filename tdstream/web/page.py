"""The live page's files. Plotly comes from its Python package, so nothing is fetched from another host."""

from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

_FOLDER = Path(__file__).with_name("static")
_PLOTLY = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
FILES = {path.name: path for path in (*_FOLDER.iterdir(), _PLOTLY)}
# Plotly needs inline styles, and draws heat maps as data images.
_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
)

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> FileResponse:
    return await static("index.html")


@router.get("/static/{name}")
async def static(name: str) -> FileResponse:
    if name not in FILES:
        raise HTTPException(404, "no such file")
    return FileResponse(FILES[name], headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"})
