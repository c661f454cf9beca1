"""A connection, and the streams on it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tdstream.errors import NotFoundError, ServiceError
from tdstream.service.plan import Plan
from tdstream.service.stream import Stream
from tdstream.store.catalog import Catalog
from tdstream.store.local import PrivateServer
from tdstream.store.server import Server

if TYPE_CHECKING:
    from tdstream.spec import Spec

SpecSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | Spec"


def connect(url: str | None = None, *, cluster: bool = False) -> Client:
    """With no URL: `TDSTREAM_URL`, or else the private local server, which is started if need be."""
    if url := url or os.environ.get("TDSTREAM_URL"):
        return Client(Server(url, cluster=cluster))
    if cluster:
        raise ServiceError("the private local server is not a cluster; give the URL of a cluster node")
    private = PrivateServer()
    return Client(Server(private.url, share=private))


class Client:
    """Threads may share it. `url` may hold a password: pass it to child processes, and show `display_url`."""

    def __init__(self, server: Server) -> None:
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

    def update(self, spec: SpecSource) -> Stream:
        """Makes an existing stream match `spec`, adding and removing models, while it runs."""
        from tdstream.spec import load_spec

        wanted = load_spec(spec)
        stream = self.open(wanted.name)
        stream.change(lambda _: wanted)
        return stream

    def open(self, name: str) -> Stream:
        if (record := self._catalog.get(name)) is None:
            raise self._not_found(name)
        if record.state != "ready":
            raise NotFoundError(f"stream {name} is part way through {record.state}; wait, or delete it")
        return Stream(Plan(self._catalog, record))

    def names(self) -> list[str]:
        return self._catalog.names()

    def delete(self, name: str) -> None:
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
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _not_found(self, name: str) -> NotFoundError:
        known = self.names()
        others = f"it has {', '.join(known[:10])}" if known else "create one with `tdstream create SPEC`"
        return NotFoundError(f"there is no stream {name!r:.80} on this server; {others}")
