"""Whether a model's estimate has stopped following its stream, and why. Status and every answer ask here."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from tdstream.service.manifest import Manifest, Stall, latest_manifest
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.estimates import Posted
from tdstream.store.log import Log, Position
from tdstream.store.shard import Shard

STALE_SECONDS = 10.0  # longer than a standby needs to take over
STALE_SKIPS = 10  # fewer in a row may just be bad rows


class ShardReading:
    """A shard's checkpoint, and its log just after."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.manifest: Manifest = latest_manifest(Checkpoints(shard))
        self.view = Log(shard).look()
        self._first_after = cache(Log(shard).first_after)

    def oldest_after(self, position: Position) -> Position | None:
        return self._first_after(position) if position < self.view.newest else None

    def seconds_waiting(self, position: Position) -> float:
        """The age of the oldest entry after `position`."""
        oldest = self.oldest_after(position)
        return max(0.0, self.view.now - oldest.milliseconds / 1000) if oldest else 0.0

    def stall(self, model_id: str) -> Stall | None:
        """As the shard's present owner has found it. An earlier learner's trouble may not be this one's."""
        saved = self.manifest.models.get(model_id)
        return saved.stall if saved and self.is_current(self.manifest.lease) else None

    def is_current(self, lease: Any) -> bool:
        return self.view.owner is not None and lease == self.view.token


def answered_through(posted: Posted) -> list[Position] | None:
    """The positions behind the serving variant's latest solve, whether it gave an estimate or an error."""
    latest = posted.failure or (posted.record and posted.record["coverage"])
    return positions_of(latest["positions"]) if latest and latest.get("variant") == posted.lineage.serving_id else None


def holds_forgotten_rows(posted: Posted) -> bool:
    """Whether the model does, or its successor has not yet answered in its place."""
    return posted.has_forgotten_rows or bool(
        posted.record and posted.record.get("revision", 0) < posted.owed and answered_through(posted) is None
    )


def positions_of(texts: Sequence[str] | None) -> list[Position] | None:
    return None if texts is None else list(map(Position.parse, texts))


def design_stall(posted: Posted) -> Stall | None:
    if not (failure := posted.lineage.failure):
        return None
    what = "rebuilt" if posted.has_forgotten_rows else "designed" + " again" * bool(posted.lineage.serving)
    return Stall(failure["error"], f"it cannot be {what}: {failure['problem']}")


def covers(positions: Sequence[Position] | None, targets: Sequence[Position]) -> bool:
    return positions is not None and all(reached >= target for reached, target in zip(positions, targets, strict=True))


def stop_reason(model_id: str, readings: Sequence[ShardReading]) -> str | None:
    """Why the model has stopped learning on some shard, if it has."""
    for reading in readings:
        if (saved := reading.manifest.models.get(model_id)) and (saved.stopped or saved.stall):
            return saved.stall.reason if saved.stall else saved.stopped
    return None


def skipping_reason(model_id: str, readings: Sequence[ShardReading]) -> str | None:
    """Why the model has long learned nothing on some shard, although it reads every row."""
    for reading in readings:
        saved = reading.manifest.models.get(model_id)
        if saved and saved.skip_run >= STALE_SKIPS and time.time() - saved.skip_began > STALE_SECONDS:
            return f"it has skipped all of its latest {saved.skip_run:,} rows: {saved.skip_reason}"
    return None


def stale_reason(model_id: str, readings: Sequence[ShardReading], posted: Posted, has_learner: bool) -> str | None:
    model_id = posted.lineage.serving_id or model_id
    if reason := stop_reason(model_id, readings):
        return reason
    if stall := design_stall(posted):
        return stall.reason
    if holds_forgotten_rows(posted):
        return "it still holds forgotten rows, " + (
            "and is being rebuilt" if has_learner else "and no learner is running"
        )
    if posted.failure and any(reading.view.added for reading in readings):  # an empty stream is only waiting
        return str(posted.failure["problem"])
    answered = answered_through(posted) or [Position()] * len(readings)
    if not has_learner and not covers(answered, [reading.view.newest for reading in readings]):
        has_lapsed = any(reading.view.token for reading in readings)  # a learner that stops gives its leases back
        return "rows are waiting, and " + ("the learner has died or hangs" if has_lapsed else "no learner is running")
    for reading in readings:
        bookmark = reading.manifest.bookmark_of(model_id)
        is_idle = time.time() - bookmark.time > STALE_SECONDS
        if has_learner and is_idle and reading.seconds_waiting(bookmark.reached.position) > STALE_SECONDS:
            return f"rows have waited over {STALE_SECONDS:g} s on shard {reading.shard.index}, and none were learned"
    return skipping_reason(model_id, readings)
