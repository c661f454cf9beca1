"""A connection, and the streams on it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tdstream.errors import NotFoundError, ServiceError
from tdstream.service.plan import Plan
from tdstream.service.stream import Stream
from tdstream.store.catalog import Catalog
from tdstream.store.server import Server

if TYPE_CHECKING:
    from tdstream.spec import Spec
    from tdstream.store.addresses import RedisClient

SpecSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Spec"


def connect(url: str | RedisClient | None = None, *, cluster: bool = False) -> Client:
    """A client of the server at a URL, or of the one that your own redis-py client reaches.

    With neither: `TDSTREAM_URL`, or else the private local server, which is started if need be.
    """
    if url := url or os.environ.get("TDSTREAM_URL"):
        return Client(Server(url, cluster=cluster))
    if cluster:
        raise ServiceError("the private local server is not a cluster; give the URL of a cluster node")
    if sys.platform == "win32":
        raise ServiceError("there is no private local server on Windows; give a server's URL, or set TDSTREAM_URL")
    from tdstream.store.local import PrivateServer

    private = PrivateServer()
    return Client(Server(private.url, diagnose=private.revive), on_close=private.close)


class Client:
    """The streams on one server or cluster. Threads may share it.

    `url` may hold a password: pass it to child processes, and show `display_url`. It is None for a client that was
    made from a redis-py client.
    """

    def __init__(self, server: Server, on_close: Callable[[], None] = lambda: None) -> None:
        self._on_close = on_close
        self.url = server.url
        self.display_url = server.display_url
        self.cluster = server.cluster
        self._server = server
        self._catalog = Catalog(server)

    def __repr__(self) -> str:
        return f"Client({self.display_url!r})"

    def create(self, spec: SpecSource) -> Stream:
        """Creating the same stream again changes nothing. One that contradicts the stored stream is refused."""
        from tdstream.service.admin.changes import create
        from tdstream.spec import load_spec

        return Stream(create(self._catalog, load_spec(spec)))

    def update(self, spec: SpecSource, *, force: bool = False) -> Stream:
        """Makes an existing stream match `spec` while it runs: it adds, removes and rebuilds models.

        ConflictError if that would lose learning whose rows have left the log, unless `force` is given.
        """
        from tdstream.spec import load_spec

        wanted = load_spec(spec)
        stream = self.open(wanted.name)
        stream.change(lambda _: wanted, force)
        return stream

    def open(self, name: str) -> Stream:
        """The stream of that name, or NotFoundError."""
        if (record := self._catalog.get(name)) is None:
            raise self._not_found(name)
        if record.state != "ready":
            raise NotFoundError(f"stream {name} is part way through {record.state}; wait, or delete it")
        return Stream(Plan(self._catalog, record))

    def names(self) -> list[str]:
        """The names of the server's streams, in order."""
        return self._catalog.names()

    def delete(self, name: str) -> None:
        """Deletes a stream, with its log, checkpoints and estimates."""
        if not self._catalog.delete(name):
            raise self._not_found(name)

    def restore(self, path: str | os.PathLike[str], name: str | None = None) -> Stream:
        """A new stream from a backup, under its old name or `name`."""
        from tdstream.service.admin.backup import restore

        return Stream(restore(self._catalog, Path(path), name))

    def ping(self) -> None:
        """Raises UnavailableError unless the server answers."""
        self._server.call("PING")

    def close(self) -> None:
        """Closes tdstream's connections. A redis-py client that was given to `connect` stays open."""
        self._server.close()
        self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _not_found(self, name: str) -> NotFoundError:
        known = self.names()
        others = f"it has {', '.join(known[:10])}" if known else "create one with `tdstream create SPEC`"
        return NotFoundError(f"there is no stream {name!r:.80} on this server; {others}")
