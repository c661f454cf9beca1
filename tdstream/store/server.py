"""The connection to a server or a cluster. Every failure of redis-py leaves here as one of our errors."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from redis import exceptions

from tdstream.errors import NotFoundError, ServiceError, TdstreamError, UnavailableError
from tdstream.store.addresses import RedisClient, address_of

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
    """Connects on first use, and may be shared between threads.

    It never resends a command that may have run: callers decide that. `diagnose` may say why the server is away.
    """

    def __init__(
        self, source: str | RedisClient, *, cluster: bool = False, diagnose: Callable[[], str | None] = lambda: None
    ) -> None:
        self._address = address_of(source, cluster)
        self.url = self._address.url
        self.display_url = self._address.display
        self.cluster = self._address.cluster
        self._diagnose = diagnose
        self._connection: Any = None
        self._process = os.getpid()
        self._takes_script_flags = True

    def call(self, *command: Argument, **options: Any) -> Any:
        try:
            try:
                return self._execute(command, options)
            except exceptions.ReadOnlyError:  # a former primary ran nothing, and the address may lead to the new one
                return self._execute(command, options)
        except (exceptions.RedisError, *_PASSING) as error:
            # The original is left out because it can quote the URL.
            raise self._translated(error) from None

    def run(self, script: str, keys: Sequence[str], arguments: Sequence[Argument]) -> Any:
        """Runs one of the scripts in `lua/`."""
        source, digest = _script(script, self._takes_script_flags)
        try:
            return self.call("EVALSHA", digest, len(keys), *keys, *arguments)
        except _NoScriptError:
            pass
        try:
            return self.call("EVAL", source, len(keys), *keys, *arguments)
        except _ScriptFlagsError:  # fakeredis, which is never full and so needs none
            self._takes_script_flags = False
            return self.call("EVAL", _script(script, False)[0], len(keys), *keys, *arguments)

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

    def _execute(self, command: Sequence[Argument], options: dict[str, Any]) -> Any:
        if self._process != os.getpid():  # a thread of the parent may have held the pool's lock at the fork
            self._connection, self._process = None, os.getpid()
        if (connection := self._connection) is None:
            connection = self._connection = self._address.open()
        try:
            return connection.execute_command(*command, **options)
        except (exceptions.RedisError, OSError) as error:
            # The address may lead elsewhere by now, so no socket of this pool is used again, not even a busy one.
            # A cluster client finds its own way.
            if _is_passing(error) and not self.cluster and self._connection is connection:
                self._connection = None
                connection.connection_pool.disconnect(inuse_connections=False)
            raise

    def _translated(self, error: Exception) -> TdstreamError:
        cause = error.__cause__ if isinstance(error.__cause__, exceptions.AuthenticationError) else error
        text, where = self._address.without_passwords(str(cause)), self.display_url
        if isinstance(cause, exceptions.NoScriptError):
            return _NoScriptError()
        if "unexpected symbol near '#'" in text:
            return _ScriptFlagsError(f"{where} answered: {text}")
        if "unknown command 'evalsha'" in text.lower():
            return ServiceError(f"{where} cannot run Lua scripts; for fakeredis, install fakeredis[lua]")
        if isinstance(cause, exceptions.AuthenticationError | exceptions.NoPermissionError):
            return ServiceError(f"{where} refused this user ({text}); check the user and password, and the ACL")
        if isinstance(cause, exceptions.OutOfMemoryError):
            return FullError(f"{where} is at its memory limit; run a learner, lower retain_mb or raise maxmemory")
        if isinstance(cause, exceptions.AskError) and not self.cluster:
            return ServiceError(f"{where} is a cluster node; connect with cluster=True or --cluster")
        if "Cluster mode is not enabled" in text:
            return ServiceError(f"{where} is not a cluster; connect without cluster=True or --cluster")
        if isinstance(cause, exceptions.ReadOnlyError):
            return UnavailableError(f"{where} is a replica; wait for its failover to end, or connect to the primary")
        if _is_passing(cause):
            return UnavailableError(
                self._diagnose() or f"cannot reach {where} ({text}); check the URL and that the server is running"
            )
        code, _, detail = text.partition(" ")
        if code == "GONE":
            return NotFoundError(f"{detail} has been deleted")
        if ours := {"FENCED": FencedError, "ROLLEDBACK": RolledBackError}.get(code):
            return ours(detail)
        return ServiceError(f"{where} answered: {text}")


def _is_passing(error: BaseException) -> bool:
    return isinstance(error, _PASSING) or str(error).startswith(_PASSING_REPLIES)


class _NoScriptError(ServiceError):
    pass


class _ScriptFlagsError(ServiceError):
    pass


def random_id() -> str:
    """16 random hexadecimal digits."""
    return os.urandom(8).hex()


@cache
def _script(name: str, with_flags: bool) -> tuple[str, str]:
    """A script's source and digest. A full server must still drain, so it refuses only a script that adds data."""
    folder = Path(__file__).with_name("lua")
    flags = "#!lua\n" if name.startswith(("push", "refill", "numbered", "probe")) else "#!lua flags=allow-oom\n"
    prelude = "" if name == "swap" else (folder / "prelude.lua").read_text("utf-8")
    source = (flags if with_flags else "") + prelude + (folder / f"{name}.lua").read_text("utf-8")
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
