"""Where a server is and how to log in to it, from a URL or from the user's own redis-py client.

Either way tdstream opens connections of its own. It needs replies in one shape, and no command resent behind its back.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import unquote

import redis
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import SentinelConnectionPool

from tdstream.errors import ServiceError

RedisClient: TypeAlias = redis.Redis | redis.RedisCluster

CONNECT_SECONDS = 3.0
REPLY_SECONDS = 10.0
LEAST_REPLY_SECONDS = 2.0  # a learner's reads block for a while on purpose

# Options that shape replies, resend commands or size the pool. The user's values for them are not used.
_REPLACED = re.compile(
    r"protocol|decode_responses|legacy_responses|encoding.*|parser_class|retry.*|cache.*|max_connections|timeout"
    r"|connection_pool|himport_registry|driver_info|lib_name|lib_version|.*maint.*|orig_.*"
)
# The other options that can be written as text.
_IN_A_URL = re.compile(
    r"host|port|path|db|username|password|client_name|health_check_interval"
    r"|socket_(timeout|connect_timeout|keepalive|read_size)"
    r"|ssl_(keyfile|certfile|password|cert_reqs|ca_certs|ca_path|ca_data|check_hostname|min_version|ciphers"
    r"|(in|ex)clude_verify_flags|validate_ocsp|validate_ocsp_stapled|ocsp_expected_cert)"
)


@dataclass(frozen=True)
class Address:
    """`open` makes a new redis-py client for the server. Only `display` is safe to show."""

    display: str
    cluster: bool
    open: Callable[[], RedisClient] = field(repr=False)
    url: str | None = field(default=None, repr=False)
    passwords: tuple[str, ...] = field(default=(), repr=False)

    def without_passwords(self, text: str) -> str:
        for password in self.passwords:
            text = text.replace(password, "***")
        return text


def address_of(source: str | RedisClient, cluster: bool) -> Address:
    """Checks a URL or a client, without connecting."""
    if isinstance(source, str):
        return _from_url(source, cluster)
    if isinstance(source, redis.RedisCluster):
        return _from_cluster_client(source)
    if not isinstance(source, redis.Redis):
        raise ServiceError(
            f"connect takes a URL, a redis.Redis (such as Sentinel.master_for gives) or a redis.RedisCluster, "
            f"not a {type(source).__module__}.{type(source).__name__}"
        )
    if cluster:
        raise ServiceError("for a cluster, give a redis.RedisCluster or a URL")
    return _from_client(source)


def _from_url(url: str, cluster: bool) -> Address:
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise ServiceError("a server's URL starts with redis://, rediss:// or unix://")
    display = _without_secrets(url)
    try:
        options = _url_options(url)
        options["connection_class"](**{name: value for name, value in options.items() if name != "connection_class"})
        opener = _cluster_opener(options) if cluster else partial(_open_node, redis.ConnectionPool, options)
    except ServiceError as error:
        raise ServiceError(f"cannot use {display}: {error}") from None
    except (ValueError, TypeError, redis.RedisError):  # their words can quote a password
        raise ServiceError(
            f"cannot read the URL of {display}; check its port and options, and percent-encode any / ? # or @ in "
            "its password"
        ) from None
    written = ["".join(found) for found in re.findall(r"(?s)//[^:]*:(.+)@|password=([^&]+)", url)]
    return Address(display, cluster, opener, url, (*written, *map(unquote, written)))


def _url_options(url: str) -> dict[str, Any]:
    given = parse_url(url)  # type: ignore[no-untyped-call]
    kind = given.pop("connection_class", redis.Connection)
    if (ssl := given.pop("ssl", None)) is not None:
        wants_tls = ssl.lower() not in ("0", "f", "false", "n", "no", "off")
        if kind is (redis.UnixDomainSocketConnection if wants_tls else redis.SSLConnection):
            raise ServiceError("its ssl option contradicts its scheme")
        kind = redis.SSLConnection if wants_tls else kind
    for name in given:
        if not (_IN_A_URL.fullmatch(name) or _REPLACED.fullmatch(name)):
            if "@" in url.partition("?")[2]:
                raise ValueError  # the name may be part of a password
            raise ServiceError(f"a URL has no option {name!r:.40}; for more settings, give connect a redis-py client")
        if name.startswith("ssl_") and kind is not redis.SSLConnection:
            raise ServiceError(f"{name} needs TLS, so start the URL with rediss://")
    reply_seconds = max(given.get("socket_timeout", REPLY_SECONDS), LEAST_REPLY_SECONDS)
    return _own_options(given) | {"connection_class": kind, "socket_timeout": reply_seconds}


def _cluster_opener(options: dict[str, Any]) -> Callable[[], RedisClient]:
    if "path" in options or options.pop("db", 0):
        raise ServiceError("a cluster needs a host and port, and has only database 0")
    return partial(_open_cluster, [(options.pop("host", "localhost"), options.pop("port", 6379))], options)


def _from_client(client: redis.Redis) -> Address:
    pool = client.connection_pool
    given = pool.connection_kwargs
    options = _client_options(given) | {"connection_class": pool.connection_class}
    make_pool: Callable[..., redis.ConnectionPool] = redis.ConnectionPool
    display = given.get("path") or f"{given.get('host', 'localhost')}:{given.get('port', 6379)}"
    if isinstance(pool, SentinelConnectionPool):
        make_pool = partial(SentinelConnectionPool, pool.service_name, pool.sentinel_manager)
        display = f"Sentinel's {pool.service_name}"
    return Address(display, False, partial(_open_node, make_pool, options), passwords=_passwords(given))


def _from_cluster_client(client: redis.RedisCluster) -> Address:
    given = client.get_connection_kwargs()  # type: ignore[no-untyped-call]
    options = _client_options(given) | {
        "redis_connect_func": client.user_on_connect_func,
        "address_remap": client.nodes_manager.address_remap,
    }
    options.pop("db", None)
    nodes = [(node.host, node.port) for node in client.startup_nodes]
    options |= {"host": None, "port": None}
    return Address("{}:{}".format(*nodes[0]), True, partial(_open_cluster, nodes, options), passwords=_passwords(given))


def _passwords(options: Mapping[str, Any]) -> tuple[str, ...]:
    return (password,) if isinstance(password := options.get("password"), str) and password else ()


def _client_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """A client's timeouts suit its owner's commands, and may be endless."""
    return _own_options(given) | {"socket_connect_timeout": CONNECT_SECONDS, "socket_timeout": REPLY_SECONDS}


def _own_options(given: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in given.items() if not _REPLACED.fullmatch(name)}
    ours = {"protocol": 2, "retry": Retry(NoBackoff(), 0), "driver_info": None}
    return {"socket_connect_timeout": CONNECT_SECONDS} | kept | ours


def _open_node(make_pool: Callable[..., redis.ConnectionPool], options: Mapping[str, Any]) -> redis.Redis:
    return _leave_entries_flat(redis.Redis.from_pool(make_pool(max_connections=2**16, **options)))


def _open_cluster(nodes: list[tuple[str, int]], options: Mapping[str, Any]) -> redis.RedisCluster:
    # By default the given addresses are forgotten once the nodes are known, and then all nodes may move.
    seeds = [ClusterNode(*node) for node in nodes]  # type: ignore[no-untyped-call]
    return _FlatCluster(startup_nodes=seeds, dynamic_startup_nodes=False, max_connections=2**16, **options)


def _leave_entries_flat(node: redis.Redis) -> redis.Redis:
    """Making a dict of each entry would take a third of the time that a learner has for it."""
    for command in ("XREAD", "XRANGE"):
        node.response_callbacks.pop(command, None)
    return node


class _FlatCluster(redis.RedisCluster):
    def get_redis_connection(self, node: Any) -> redis.Redis:
        return _leave_entries_flat(super().get_redis_connection(node))


def _without_secrets(url: str) -> str:
    """A password can come before an @ or after a ?, and can itself hold either."""
    scheme, _, rest = url.partition("://")
    start, end = rest.rfind("@") + 1, (rest + "?").index("?")
    return f"{scheme}://{rest[start:end] or '...'}"
