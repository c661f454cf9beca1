"""What a server's settings mean for our data. Hosted servers often hide CONFIG, so INFO is asked first."""

from collections.abc import Sequence

from tdstream.errors import ServiceError
from tdstream.store.server import FullError, Server
from tdstream.store.shard import Shard

OLDEST_MAJOR_VERSION = 7  # the first that counts the entries ever added to a log
PROBE_BYTES = 2 * 2**20


def check_servers(shards: Sequence[Shard]) -> None:
    """Refuses a server that is too old, or that may evict our keys. None of them has an expiry."""
    for server, key in _nodes(shards):
        _check(server, key)


def persistence(shards: Sequence[Shard]) -> tuple[bool | None, str]:
    """Whether acknowledged entries survive a crash, and in words what the weakest node can lose."""
    found = [_persistence(server, key) for server, key in _nodes(shards)]
    return min(found, key=lambda each: [False, None, True].index(each[0]))


def memory(shard: Shard) -> tuple[int, int] | None:
    """The bytes that the shard's node uses, and may use. With no limit of its own, that is half of its machine's."""
    info = shard.server.ask_node_of(shard.key("head"), "INFO", "memory")
    limit = info.get("maxmemory") or info.get("total_system_memory", 0) // 2
    return (info["used_memory"], limit) if limit and "used_memory" in info else None


def is_full(shard: Shard) -> bool:
    """Whether it would refuse a large entry."""
    try:
        return not shard.run("probe", (), bytes(PROBE_BYTES))
    except FullError:
        return True


def _nodes(shards: Sequence[Shard]) -> list[tuple[Server, str]]:
    return [(shard.server, shard.key("head")) for shard in (shards if shards[0].server.cluster else shards[:1])]


def _check(server: Server, key: str) -> None:
    info = server.ask_node_of(key, "INFO")
    version = str(info.get("redis_version", OLDEST_MAJOR_VERSION))
    if int(version.partition(".")[0]) < OLDEST_MAJOR_VERSION:
        raise ServiceError(f"{server.display_url} runs Redis {version}; use Redis {OLDEST_MAJOR_VERSION}+ or Valkey")
    if info.get("cluster_enabled") and not server.cluster:
        raise ServiceError(f"{server.display_url} is a cluster node; connect with cluster=True or --cluster")
    policy = info.get("maxmemory_policy", "")
    if info.get("maxmemory") and policy.startswith("allkeys"):
        raise ServiceError(
            f"{server.display_url} has maxmemory-policy {policy}, which can delete a whole stream; set it to noeviction"
        )


def _persistence(server: Server, key: str) -> tuple[bool | None, str]:
    info = server.ask_node_of(key, "INFO")
    failover = "; a failover can lose what the replica had not received" if info.get("connected_slaves") else ""
    if "aof_enabled" not in info:
        return None, "unknown: this user may not read the server's settings"
    if not info["aof_enabled"]:
        return False, "a crash loses everything since the last snapshot, if any (appendonly no)" + failover
    match server.ask_node_of(key, "CONFIG GET", "appendfsync").get("appendfsync"):
        case "always":
            return not failover, "a crash loses nothing that was acknowledged (appendfsync always)" + failover
        case "everysec":
            return False, "a crash can lose the last second or two (appendfsync everysec)" + failover
        case "no":
            return False, "a crash can lose what the operating system had not written (appendfsync no)" + failover
    return None, "the append-only file is on, but the server hides how often it is synced" + failover
