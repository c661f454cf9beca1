"""What `stream.status()` reports. `dataclasses.asdict` makes any of these ready for JSON.

Counts are those of the latest checkpoints, so they trail a live learner by about a second. Times are epoch seconds.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SetAside:
    """A malformed entry. `reason` and `excerpt` hold a producer's text: escape them for display."""

    shard: int
    entry: str
    time: float
    reason: str
    excerpt: str


@dataclass(frozen=True)
class Loss:
    """Data that never reached the models."""

    shard: int
    time: float
    kind: str  # "trimmed", "gap" or "rollback"
    count: int
    detail: str


@dataclass(frozen=True)
class ShardStatus:
    shard: int
    owner: str | None  # the learner that holds the lease, as host:pid
    transitions: int
    rate: float
    lag_entries: int
    lag_seconds: float
    backlog_bytes: int
    checkpoints: int
    checkpoint_time: float | None
    checkpoint_bytes: int  # the base and its deltas
    last_checkpoint_bytes: int  # what the latest commit wrote


@dataclass(frozen=True)
class ModelStatus:
    name: str
    algorithm: str
    health: str  # "waiting" (nothing published), "ok", "stopped" (diverged) or "failing" (the latest solve failed)
    problem: str | None
    transitions: int  # learned; for LSPI, the samples behind the latest policy
    skipped: int  # rows that this model alone refused
    skip_reason: str | None
    counts: dict[str, int]  # episodes, cuts, evicted, clipped, lanes
    version: int  # of the latest estimate; 0 before the first
    published: float | None
    age: float | None
    coverage: dict[str, Any]
    diagnostics: dict[str, Any]
    held_out: dict[str, Any] | None  # error, baseline, samples


@dataclass(frozen=True)
class Persistence:
    """What the server's settings can lose."""

    durable: bool | None  # whether acknowledged entries survive a crash; None when the server does not say
    can_lose: str


@dataclass(frozen=True)
class StreamStatus:
    name: str
    transitions: int  # learned, each counted once
    rate: float  # transitions learned a second, lately
    lag_entries: int  # entries that no checkpoint covers yet
    lag_seconds: float  # the age of the oldest of them
    backlog_bytes: int  # roughly their size, without plain XADD entries
    backlog_limit_bytes: int
    retained: int  # learned transitions still in the log
    writers: int  # numbered writers heard from in the last minute
    learners: list[str]  # live ones, standbys included
    duplicates: int  # resent entries that were dropped
    lost_entries: int  # removed from the log before they were learned
    missing_batches: int  # numbers that writers' sequences skipped; a lost entry can show in both counts
    rollbacks: int
    losses: list[Loss]  # the latest few
    cuts: int  # traces ended because a state was not its lane's previous next state
    set_aside: int
    set_aside_entries: list[SetAside]  # the latest few
    persistence: Persistence
    shards: list[ShardStatus]
    models: list[ModelStatus]
