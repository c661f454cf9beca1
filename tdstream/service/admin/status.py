"""What `stream.status()` reports. `dataclasses.asdict` makes any of these ready for JSON.

Counts are those of the latest checkpoints, so they trail a live learner by about a second. Times are epoch seconds.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tdstream.service.admin.suspects import Sender, Suspect, survey
from tdstream.service.entries.census import Census
from tdstream.service.entries.numbering import ACTIVE_SECONDS
from tdstream.service.manifest import RECENT, Manifest
from tdstream.service.plan import Plan
from tdstream.service.publishing.staleness import ShardReading, stale_reason, stop_reason
from tdstream.service.publishing.trials import VersionReturns, summary
from tdstream.store import settings
from tdstream.store.estimates import Estimates
from tdstream.store.leases import attend
from tdstream.store.lineages import SupersededError
from tdstream.store.log import Position
from tdstream.store.returns import Realised, Returns

RATE_LIFETIME_SECONDS = 3.0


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
    kind: str  # "trimmed", "gap", "rollback" or "stray"
    count: int
    detail: str


@dataclass(frozen=True)
class Undone:
    """One `forget`."""

    time: float
    rows: int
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
    health: str  # "waiting" (nothing published), "ok", "stopped" (learning), "failing" (solving), or else "stale"
    problem: str | None  # the same as `stale_reason`
    stale: bool  # it has stopped, is failing, or is not advancing while rows wait
    stale_reason: str | None
    transitions: int  # learned; for LSPI, the samples behind the latest policy
    waiting: int  # rows that the stream has read and keeps for this model, which is behind
    missed: int  # rows that left the log before this model read them
    skipped: int  # rows that this model alone refused
    skip_reason: str | None
    counts: dict[str, int]  # episodes, cuts, evicted, clipped, lanes
    version: int  # of the latest estimate; 0 before the first
    published: float | None
    age: float | None
    coverage: dict[str, Any]
    diagnostics: dict[str, Any]
    held_out: dict[str, Any] | None  # error, baseline, samples
    design: dict[str, Any] | None  # what it chose from data: kind, features, lambda, its main columns, rows, outgrown
    candidate: dict[str, Any] | None  # the same of a design that is catching up, with the rows that are `waiting`
    rebuilding: dict[str, Any] | None  # `why`, "forget" or "update", and the rows that are `waiting` for its successor
    watched: list[dict[str, Any]]  # name, signal, value, low and high of each state in `[watch]`, as last published
    returns: list[VersionReturns]  # that followers have realised, oldest version first
    best_version: int | None  # of those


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
    missing_batches: int  # numbers that writers have skipped so far; a lost entry can show in both counts
    stray_entries: int  # written to a shard that the stream does not have
    rollbacks: int
    losses: list[Loss]  # the latest few
    cuts: int  # traces ended because a state was not its lane's previous next state
    set_aside: int
    set_aside_entries: list[SetAside]  # the latest few
    persistence: Persistence
    shards: list[ShardStatus]
    models: list[ModelStatus]
    senders: list[Sender]  # most rows first
    suspects: list[Suspect]  # what is out of line with the rest
    forgotten: list[Undone]  # the latest few
    retained_since: float | None  # the time of the oldest entry in the log
    retention_gave_way: bool  # less is retained than the spec says, because the server is short of memory


def status(plan: Plan) -> StreamStatus:
    learners, readings = attend(plan.shards[0]), list(map(ShardReading, plan.shards))
    manifests, shards = [reading.manifest for reading in readings], list(map(_shard, readings))
    models = [_model(plan, name, readings, bool(learners)) for name in plan.record.models]
    progress = [manifest.progress for manifest in manifests]
    for reading, ledger in zip(readings, progress, strict=True):
        if reading.view.remade > ledger.remade:  # no learner has noted it yet
            ledger.note_deletion(reading.view.remade)
    losses = [Loss(index, **note) for index, each in enumerate(progress) for note in each.recent_losses]
    strays = plan.catalog.strays(plan.record.name, plan.record.shards)
    for index, entries in strays.items():
        detail = f"{entries:,} entries were written to shard {index}, and the last shard is {plan.record.shards - 1}"
        losses.append(Loss(index, time.time(), "stray", entries, detail))
    set_aside = [SetAside(index, **note) for index, each in enumerate(progress) for note in each.recent_set_aside]
    censuses = [Census(plan.spec.schema, each.census, each.progress.position.milliseconds) for each in manifests]
    for index, census in enumerate(censuses):
        census.follow(plan.record.forgotten, index)
    senders, suspects = survey(
        plan.record.name, censuses, sum(shard.transitions for shard in shards), readings[0].view.now
    )
    oldest = [reading.oldest_after(reading.manifest.progress.trimmed.position) for reading in readings]
    # A learner counts writers back from the latest entry, however old that is.
    since = readings[0].view.now - max(shard.lag_seconds for shard in shards) - ACTIVE_SECONDS
    is_idle = bool(senders) and all(sender.last < since for sender in senders)
    writers = sum(manifest.writers for manifest in manifests if time.time() - manifest.time < ACTIVE_SECONDS)
    return StreamStatus(
        name=plan.record.name,
        transitions=sum(shard.transitions for shard in shards),
        rate=sum(shard.rate for shard in shards),
        lag_entries=sum(shard.lag_entries for shard in shards),
        lag_seconds=max(shard.lag_seconds for shard in shards),
        backlog_bytes=sum(shard.backlog_bytes for shard in shards),
        backlog_limit_bytes=plan.record.backlog_bytes,
        retained=sum(each.reached.rows - each.trimmed.rows for each in progress),
        writers=0 if is_idle else writers,
        learners=[learner.partition(" ")[2] for learner in learners],
        duplicates=sum(each.duplicates for each in progress),
        lost_entries=sum(each.lost_entries for each in progress),
        missing_batches=sum(each.missing_batches for each in progress),
        stray_entries=sum(strays.values()),
        rollbacks=sum(each.rollbacks for each in progress),
        losses=sorted(losses, key=lambda loss: loss.time)[-RECENT:],
        cuts=max((model.counts.get("cuts", 0) for model in models), default=0),
        set_aside=sum(each.set_aside for each in progress),
        set_aside_entries=sorted(set_aside, key=lambda each: Position.parse(each.entry))[-RECENT:],
        persistence=Persistence(*settings.persistence(plan.shards)),
        shards=shards,
        models=models,
        senders=senders,
        suspects=suspects,
        forgotten=[Undone(each.time, each.rows, each.detail) for each in plan.record.forgotten[-RECENT:]],
        retained_since=min((each.milliseconds / 1000 for each in oldest if each), default=None),
        retention_gave_way=any(each.gave_way for each in progress),
    )


def _shard(reading: ShardReading) -> ShardStatus:
    manifest, progress, view = reading.manifest, reading.manifest.progress, reading.view
    lag = max(0, view.added - progress.seen)
    is_busy = time.time() - manifest.time < RATE_LIFETIME_SECONDS or (lag and view.owner)
    return ShardStatus(
        shard=reading.shard.index,
        owner=view.owner,
        transitions=progress.reached.rows,
        rate=manifest.rate if is_busy else 0.0,
        lag_entries=lag,
        lag_seconds=reading.seconds_waiting(progress.position) if lag else 0.0,
        backlog_bytes=view.backlog_bytes if lag else 0,
        checkpoints=manifest.number,
        checkpoint_time=manifest.time or None,
        checkpoint_bytes=sum(blob.size for blob in manifest.blobs()),
        last_checkpoint_bytes=manifest.written_bytes,
    )


def _model(plan: Plan, name: str, readings: Sequence[ShardReading], has_learner: bool) -> ModelStatus:
    manifests = [reading.manifest for reading in readings]
    model_id, algorithm = plan.record.models[name]
    posted = Estimates(plan.shards[0], model_id).posted()
    lineage, variant = plan.lineage(name), plan.serving(name) or model_id  # the plan is no later than the manifests
    if posted.lineage.serving != lineage.serving:
        raise SupersededError("the model's design has just been replaced; try again")
    saved = [manifest.models[variant] for manifest in manifests if variant in manifest.models]
    record = posted.record or {}
    coverage, published = record.get("coverage", {}), record.get("published")
    reason = stale_reason(model_id, readings, posted, has_learner)
    ailing = "failing" if reason and (posted.failure or lineage.failure) else None
    if stop_reason(variant, readings) or (lineage.failure and not plan.serving(name)):
        ailing = "stopped"
    is_learned = plan.keeps_statistics(name)
    waiting, overrun = _behind(variant, manifests) if is_learned else (0, 0)
    sampled = {} if is_learned else coverage  # LSPI has no checkpoint to count from
    successor, is_outdated = lineage.successor, name in plan.outdated_models
    to_go = _behind(successor.id if successor else "", manifests)[0] if is_learned else 0
    if is_outdated and successor and (trouble := stop_reason(successor.id, readings)):
        reason, ailing = reason or f"its successor has stopped: {trouble}", ailing or "failing"
    counts: Counter[str] = Counter()
    for each in saved:
        counts.update(each.counts)
    realised = Returns(plan.shards[0], model_id).read() if plan.spec.schema.actions else Realised(0, {})
    return ModelStatus(
        returns=summary(realised),
        best_version=realised.best or None,
        name=name,
        algorithm=algorithm,
        health=ailing or ("waiting" if not record else "stale" if reason else "ok"),
        problem=reason,
        stale=reason is not None,
        stale_reason=reason,
        waiting=waiting,
        missed=sum(each.missed for each in saved) + overrun,
        transitions=sum(each.transitions for each in saved) + sampled.get("transitions", 0),
        skipped=sum(each.skipped for each in saved) + sampled.get("skipped", 0),
        skip_reason=next((each.skip_reason for each in saved if each.skip_reason), None),
        counts=dict(counts),
        version=posted.version,
        published=published,
        age=None if published is None else max(0.0, time.time() - published),
        coverage=coverage,
        diagnostics=record.get("diagnostics", {}),
        held_out=None if record.get("revision", 0) < posted.owed else posted.held_out,  # not of forgotten rows
        design=lineage.serving.about | {"outgrown": lineage.strays > 0 or coverage.get("outgrown", False)}
        if lineage.serving and lineage.serving.about
        else None,
        candidate=successor.about | {"waiting": to_go} if successor and not is_outdated else None,
        rebuilding={"why": "forget" if plan.unapplied(name) else "update", "waiting": to_go} if is_outdated else None,
        watched=record.get("watched", []),
    )


def _behind(variant: str, manifests: Sequence[Manifest]) -> tuple[int, int]:
    """The rows that wait for it, and those that have left the log since it last read any."""
    waiting = overrun = 0
    for manifest in manifests:
        ledger = manifest.progress
        rows = (manifest.bookmark_of(variant).reached if variant in manifest.models else ledger.trimmed).rows
        waiting += max(0, ledger.reached.rows - max(rows, ledger.trimmed.rows))
        overrun += max(0, ledger.trimmed.rows - rows)
    return waiting, overrun
