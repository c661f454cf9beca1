"""The connection to a server or a cluster. Every failure of redis-py leaves here as one of our errors."""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from tdstream.errors import NotFoundError, ServiceError, TdstreamError, UnavailableError
from tdstream.store.local import PrivateServer

CONNECT_SECONDS = 3.0
REPLY_SECONDS = 10.0

_PASSING = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.ReadOnlyError,
    exceptions.RedisClusterException,
    OSError,
)
_PASSING_REPLIES = ("BUSY", "MISCONF", "NOREPLICAS", "UNBLOCKED", "Script attempted to access a non local key")

Argument = bytes | memoryview | str | int


class FullError(UnavailableError):
    """The server is at its memory limit."""


class FencedError(ServiceError):
    """The caller's lease has passed to another learner."""


class RolledBackError(ServiceError):
    """The server has lost writes that it had acknowledged."""


class Server:
    """Connects on first use, and may be shared between threads. It never resends a command: callers decide that."""

    def __init__(self, url: str, *, cluster: bool = False, share: PrivateServer | None = None) -> None:
        self.url = url
        self.cluster = cluster
        self.display_url = _without_secrets(url)
        self._share = share  # keeps the private server up for as long as this is in use
        self._connection: Any = None
        self._process = os.getpid()
        if not url.startswith(("redis://", "rediss://", "unix://")):
            raise ServiceError("a server's URL starts with redis://, rediss:// or unix://")

    def call(self, *command: Argument, **options: Any) -> Any:
        try:
            return self._connected().execute_command(*command, **options)
        except (exceptions.RedisError, *_PASSING) as error:
            # The original is left out because it can quote the URL.
            raise self._translated(error) from None

    def run(self, script: str, keys: Sequence[str], arguments: Sequence[Argument]) -> Any:
        """Runs one of the scripts in `lua/`."""
        source, digest = _script(script)
        try:
            return self.call("EVALSHA", digest, len(keys), *keys, *arguments)
        except _NoScriptError:
            return self.call("EVAL", source, len(keys), *keys, *arguments)

    def ask_node_of(self, key: str, *command: str) -> dict[str, Any]:
        """INFO or CONFIG GET from the node that holds a key. Empty where the user may not ask."""
        self.call("EXISTS", key)
        options = {"target_nodes": self._connection.get_node_from_key(key)} if self.cluster else {}
        try:
            return dict(self.call(*command, **options))
        except UnavailableError:
            raise
        except ServiceError:
            return {}

    def close(self) -> None:
        if self._connection is not None:
            with suppress(exceptions.RedisError):
                self._connection.close()
        if self._share:
            self._share.close()

    def _connected(self) -> Any:
        if self._process != os.getpid():  # a thread of the parent may have held the pool's lock at the fork
            self._connection, self._process = None, os.getpid()
        if self._connection is None:
            kind: Any = _Cluster if self.cluster else _Node
            try:
                self._connection = kind.from_url(
                    self.url,
                    protocol=2,
                    retry=Retry(NoBackoff(), 0),
                    socket_connect_timeout=CONNECT_SECONDS,
                    socket_timeout=REPLY_SECONDS,
                    max_connections=2**16,
                    driver_info=None,
                )
            except (ValueError, TypeError):
                raise ServiceError(
                    f"cannot read the URL of {self.display_url}; percent-encode any / ? # or @ in its password"
                ) from None
        return self._connection

    def _translated(self, error: Exception) -> TdstreamError:
        cause = error.__cause__ if isinstance(error.__cause__, exceptions.AuthenticationError) else error
        text, where = self._without_password(str(cause)), self.display_url
        if isinstance(cause, exceptions.NoScriptError):
            return _NoScriptError()
        if isinstance(cause, exceptions.AuthenticationError | exceptions.NoPermissionError):
            return ServiceError(f"{where} refused this user ({text}); check the URL's user and password, and the ACL")
        if isinstance(cause, exceptions.OutOfMemoryError):
            return FullError(f"{where} is at its memory limit; run a learner, lower retain_mb or raise maxmemory")
        if isinstance(cause, exceptions.AskError) and not self.cluster:
            return ServiceError(f"{where} is a cluster node; connect with cluster=True or --cluster")
        if "Cluster mode is not enabled" in text:
            return ServiceError(f"{where} is not a cluster; connect without cluster=True or --cluster")
        if isinstance(cause, _PASSING) or text.startswith(_PASSING_REPLIES):
            return UnavailableError(f"cannot reach {where} ({text}); check the URL and that the server is running")
        code, _, detail = text.partition(" ")
        if code == "GONE":
            return NotFoundError(f"{detail} has been deleted")
        if ours := {"FENCED": FencedError, "ROLLEDBACK": RolledBackError}.get(code):
            return ours(detail)
        return ServiceError(f"{where} answered: {text}")

    def _without_password(self, text: str) -> str:
        for found in re.findall(r"(?s)//[^:]*:(.+)@|password=([^&]+)", self.url):
            password = "".join(found)
            text = text.replace(password, "***").replace(unquote(password), "***")
        return text


def _leave_entries_flat(node: redis.Redis) -> redis.Redis:
    """Making a dict of each entry would take a third of the time that a learner has for it."""
    for command in ("XREAD", "XRANGE"):
        node.response_callbacks.pop(command, None)
    return node


class _Node(redis.Redis):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _leave_entries_flat(self)


class _Cluster(redis.RedisCluster):
    def get_redis_connection(self, node: Any) -> redis.Redis:
        return _leave_entries_flat(super().get_redis_connection(node))


class _NoScriptError(ServiceError):
    pass


def _without_secrets(url: str) -> str:
    """A password can come before an @ or after a ?, and can itself hold either."""
    scheme, _, rest = url.partition("://")
    start, end = rest.rfind("@") + 1, (rest + "?").index("?")
    return f"{scheme}://{rest[start:end] or '...'}"


def random_id() -> str:
    return os.urandom(8).hex()


@cache
def _script(name: str) -> tuple[str, str]:
    """A full server must still drain, so only a script that adds data is refused by one."""
    folder = Path(__file__).with_name("lua")
    flags = "#!lua\n" if name in ("push", "refill") else "#!lua flags=allow-oom\n"
    prelude = "" if name == "swap" else (folder / "prelude.lua").read_text()
    source = flags + prelude + (folder / f"{name}.lua").read_text()
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
