"""Gathers a stream's status from its checkpoints, its logs and its published estimates."""

import time
from collections import Counter
from collections.abc import Sequence

from tdstream.service.admin.status import Loss, ModelStatus, Persistence, SetAside, ShardStatus, StreamStatus
from tdstream.service.entries.sequences import ACTIVE_SECONDS
from tdstream.service.manifest import Manifest, latest_manifest
from tdstream.service.plan import Plan
from tdstream.service.progress import RECENT
from tdstream.store import settings
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.estimates import Estimates
from tdstream.store.leases import attend
from tdstream.store.log import Log, Position
from tdstream.store.shard import Shard

RATE_LIFETIME_SECONDS = 3.0


def status(plan: Plan) -> StreamStatus:
    manifests = [latest_manifest(Checkpoints(shard)) for shard in plan.shards]
    shards = [_shard(shard, manifest) for shard, manifest in zip(plan.shards, manifests, strict=True)]
    models = [_model(plan, name, manifests) for name in plan.record.models]
    progress = [manifest.progress for manifest in manifests]
    losses = [Loss(index, **note) for index, each in enumerate(progress) for note in each.recent_losses]
    set_aside = [SetAside(index, **note) for index, each in enumerate(progress) for note in each.recent_set_aside]
    return StreamStatus(
        name=plan.record.name,
        transitions=sum(shard.transitions for shard in shards),
        rate=sum(shard.rate for shard in shards),
        lag_entries=sum(shard.lag_entries for shard in shards),
        lag_seconds=max(shard.lag_seconds for shard in shards),
        backlog_bytes=sum(shard.backlog_bytes for shard in shards),
        backlog_limit_bytes=plan.record.backlog_bytes,
        retained=sum(each.reached.rows - each.trimmed.rows for each in progress),
        writers=sum(manifest.writers for manifest in manifests if time.time() - manifest.time < ACTIVE_SECONDS),
        learners=[learner.partition(" ")[2] for learner in attend(plan.shards[0])],
        duplicates=sum(each.duplicates for each in progress),
        lost_entries=sum(each.lost_entries for each in progress),
        missing_batches=sum(each.missing_batches for each in progress),
        rollbacks=sum(each.rollbacks for each in progress),
        losses=sorted(losses, key=lambda loss: loss.time)[-RECENT:],
        cuts=max((model.counts.get("cuts", 0) for model in models), default=0),
        set_aside=sum(each.set_aside for each in progress),
        set_aside_entries=sorted(set_aside, key=lambda each: Position.parse(each.entry))[-RECENT:],
        persistence=Persistence(*settings.persistence(plan.shards)),
        shards=shards,
        models=models,
    )


def _shard(shard: Shard, manifest: Manifest) -> ShardStatus:
    log, progress = Log(shard), manifest.progress
    view = log.look()
    lag = max(0, view.added - progress.seen)
    oldest = log.first_after(progress.position) if lag else None
    is_busy = time.time() - manifest.time < RATE_LIFETIME_SECONDS or (lag and view.owner)
    return ShardStatus(
        shard=shard.index,
        owner=view.owner,
        transitions=progress.reached.rows,
        rate=manifest.rate if is_busy else 0.0,
        lag_entries=lag,
        lag_seconds=max(0.0, view.now - oldest.milliseconds / 1000) if oldest else 0.0,
        backlog_bytes=view.backlog_bytes if lag else 0,
        checkpoints=manifest.number,
        checkpoint_time=manifest.time or None,
        checkpoint_bytes=sum(blob.size for blob in manifest.blobs()),
        last_checkpoint_bytes=manifest.written_bytes,
    )


def _model(plan: Plan, name: str, manifests: Sequence[Manifest]) -> ModelStatus:
    model_id, algorithm = plan.record.models[name]
    saved = [manifest.models[model_id] for manifest in manifests if model_id in manifest.models]
    posted = Estimates(plan.shards[0], model_id).posted()
    record = posted.record or {}
    coverage, published = record.get("coverage", {}), record.get("published")
    stopped = next((each.stopped for each in saved if each.stopped), None)
    counts: Counter[str] = Counter()
    for each in saved:
        counts.update(each.counts)
    return ModelStatus(
        name=name,
        algorithm=algorithm,
        health="stopped" if stopped else "failing" if posted.failure else "ok" if record else "waiting",
        problem=stopped or (posted.failure["problem"] if posted.failure else None),
        transitions=sum(each.transitions for each in saved) if saved else coverage.get("transitions", 0),
        skipped=sum(each.skipped for each in saved) if saved else coverage.get("skipped", 0),
        skip_reason=next((each.skip_reason for each in saved if each.skip_reason), None),
        counts=dict(counts),
        version=posted.version,
        published=published,
        age=None if published is None else max(0.0, time.time() - published),
        coverage=coverage,
        diagnostics=record.get("diagnostics", {}),
        held_out=posted.held_out,
    )
