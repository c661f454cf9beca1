"""Who may ask: this machine, or whoever has the token, and never another site's page."""

import hmac
import ipaddress
import re
from functools import lru_cache

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tdstream.errors import ServiceError
from tdstream.web.replies import refusal

Headers = dict[bytes, bytes]

_PAGE_FILES = re.compile(r"/static/[\w.]+")
_PUBLIC_PATHS = re.compile(rf"/|/healthz|/readyz|/openapi\.json|{_PAGE_FILES.pattern}")  # they hold no data
_PAGE_QUESTIONS = re.compile(r"/streams/[^/]+/page(/past)?")  # they change nothing


def is_loopback(host: str) -> bool:
    """Judged by the text alone: a name that merely resolves to this machine may belong to someone else."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_exposure(host: str, token: str | None) -> None:
    """Refuses a malformed token, and an address beyond loopback that has no token."""
    if token and not re.fullmatch(r"[!-~]+", token):
        raise ServiceError("a token is made of printable ASCII characters, with no spaces")
    if not token and not is_loopback(host):
        raise ServiceError(f"other machines could reach {host!r}, so it needs a token: set TDSTREAM_TOKEN or --token")


class Guard:
    """Middleware that refuses a request before any route sees it."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token.encode() if token else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._objection(scope) or self._app)(scope, receive, send)

    def _objection(self, scope: Scope) -> Response | None:
        headers: Headers = dict(scope["headers"])
        path = scope["path"]
        if _from_another_site(path, headers) and not _is_link_to_page(scope, headers):
            return refusal(403, "another site's page may not use this server")
        if self._token is None:
            # A site that points its own name at 127.0.0.1 passes for the same origin, but not for the same host.
            if not _names_loopback(headers.get(b"host", b"")):
                return refusal(403, "the Host header must be localhost or a loopback address, unless a token is set")
        elif not _bears(headers, self._token) and not _PUBLIC_PATHS.fullmatch(path):
            return refusal(
                401, "send the server's token as 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"}
            )
        return None


def _from_another_site(path: str, headers: Headers) -> bool:
    """Browsers set both headers themselves. Programs send neither."""
    if (site := headers.get(b"sec-fetch-site")) is not None:
        return site not in (b"same-origin", b"none")
    origin = headers.get(b"origin")
    return origin is not None and origin.partition(b"://")[2] != headers.get(b"host") and not _is_own(path, headers)


def _is_own(path: str, headers: Headers) -> bool:
    """On plain HTTP a browser sends only `Origin`, and a proxy may have replaced the `Host` that it should match.

    Another site cannot add a header without a preflight, which is refused. One that has pointed its own name at the
    proxy can, so the header opens nothing that writes.
    """
    return bool(_PAGE_FILES.fullmatch(path) or (_PAGE_QUESTIONS.fullmatch(path) and b"tdstream-page" in headers))


def _is_link_to_page(scope: Scope, headers: Headers) -> bool:
    return (scope["method"], scope["path"], headers.get(b"sec-fetch-dest")) == ("GET", "/", b"document")


@lru_cache(maxsize=16)
def _names_loopback(host_header: bytes) -> bool:
    return is_loopback(re.sub(r":\d+$", "", host_header.decode("latin-1")).removeprefix("[").removesuffix("]"))


def _bears(headers: Headers, token: bytes) -> bool:
    scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given.strip(), token)
