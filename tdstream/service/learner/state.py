"""Everything a learner holds for one shard: models, writers' numbers and position, loaded and saved as one."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tdstream.data.archive import pack
from tdstream.data.transitions import Transitions
from tdstream.errors import DivergedError
from tdstream.service.entries.decoder import Decoder
from tdstream.service.entries.sequences import ACTIVE_SECONDS, Sequences
from tdstream.service.learner.refusals import feed
from tdstream.service.manifest import Chain, Manifest, SavedModel, outgrown, restore_model
from tdstream.service.plan import Plan
from tdstream.service.publishing.shares import Share
from tdstream.store.checkpoints import Checkpoints, Commit
from tdstream.store.chunks import Blob
from tdstream.store.log import Entry, Position, size_of
from tdstream.store.server import random_id

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

log = logging.getLogger(__name__)


@dataclass
class LiveModel:
    name: str
    model: Model
    saved: SavedModel
    changed: bool = False

    def learn(self, batch: Transitions) -> None:
        if self.model.stopped:
            return
        self.changed = True
        try:
            for reason in feed(batch, self.model.learn_many):
                if not self.saved.skipped:
                    log.warning("model %s skips rows that it cannot learn; status counts them: %s", self.name, reason)
                self.saved.skipped, self.saved.skip_reason = self.saved.skipped + 1, reason
        except DivergedError as error:
            log.warning("model %s has stopped: %s", self.name, error)

    def end_traces(self) -> None:
        self.model.end_traces()
        self.changed = True


class ShardState:
    """One thread changes it. Others may call `share`."""

    def __init__(self, plan: Plan, checkpoints: Checkpoints) -> None:
        self.commit_id, stored = checkpoints.latest()
        self.manifest = Manifest.from_json(stored)
        self.progress = self.manifest.progress
        self.committed = self.progress.reached
        self.sequences = Sequences()
        for blob in self.manifest.sequences:
            self.sequences.restore(checkpoints.chunks.read(blob))
        self.models: dict[str, LiveModel] = {}
        for model_id, name in plan.learned_models.items():
            if saved := self.manifest.models.get(model_id):
                self.models[model_id] = LiveModel(name, plan.build(name), saved)
                restore_model(self.models[model_id].model, checkpoints, saved.chain)
        self.changed = False
        self._decoder = Decoder(plan.spec.schema, self.sequences, self.progress)
        self._lock = threading.Lock()
        self._last_commit = time.monotonic()

    def learn(self, entries: Sequence[Entry], retain_bytes: int) -> int:
        """Returns how many rows the entries held."""
        rows = 0
        with self._lock:
            for batch in self._decoder.batches(entries):
                rows += len(batch)
                for live in self.models.values():
                    live.learn(batch)
            self.progress.seen += len(entries)
            self.progress.advance(Position.parse(entries[-1][0]), size_of(entries), rows, retain_bytes)
        self.changed = True
        return rows

    def lose(self, entries: int) -> None:
        """Nobody knows whose entries they were, so every trace ends."""
        with self._lock:
            self.progress.note_trimmed(entries)
            for live in self.models.values():
                live.end_traces()
        self.changed = True

    def add_model(self, plan: Plan, name: str, retained: Iterable[Sequence[Entry]]) -> None:
        live = LiveModel(name, plan.build(name), SavedModel(), changed=True)
        decoder, rows = Decoder.for_replay(plan.spec.schema, self.sequences), 0
        for entries in retained:
            for batch in decoder.batches(entries):
                live.learn(batch)
                rows += len(batch)
        live.saved.missed = max(0, self.progress.reached.rows - rows)
        self.models[plan.record.models[name].id] = live
        self.changed = True

    def remove_model(self, model_id: str) -> None:
        del self.models[model_id]
        self.changed = True

    def share(self, model_id: str) -> Share:
        with self._lock:
            live = self.models.get(model_id)
            return Share.of(live.model.copy(), live.saved, self.progress) if live else Share()

    def checkpoint(self) -> Commit:
        """The next commit. The models count their changes from here, so it must land or this state be dropped."""
        new: list[tuple[Blob, bytes]] = []

        def extended(chain: Chain, full: bool, data: bytes) -> Chain:
            new.append((Blob.of(data), data))
            return [new[-1][0]] if full else [*chain, new[-1][0]]

        for live in self.models.values():
            if live.changed:
                full, model, saved = outgrown(live.saved.chain), live.model, live.saved
                with self._lock:
                    arrays = model.checkpoint(full)
                    saved.transitions, saved.counts, saved.stopped = model.transitions, model.counts, model.stopped
                saved.chain, live.changed = extended(saved.chain, full, pack(arrays)), False
        full = outgrown(self.manifest.sequences)
        writers = self.sequences.checkpoint(Position() if full else self.committed.position)
        self.manifest = self._next_manifest(extended(self.manifest.sequences, full, writers), new)
        commit = self.manifest.commit(
            random_id(), self.commit_id, new, self.progress.reached.size - self.committed.size
        )
        self.commit_id, self.committed, self.changed = commit.id, self.progress.reached, False
        return commit

    def _next_manifest(self, sequences: Chain, new: list[tuple[Blob, bytes]]) -> Manifest:
        elapsed, self._last_commit = time.monotonic() - self._last_commit, time.monotonic()
        rate = (self.progress.reached.rows - self.committed.rows) / elapsed
        weight = min(1.0, elapsed)  # a short interval says little about the rate
        lately = Position(max(0, self.progress.position.milliseconds - 1000 * ACTIVE_SECONDS))
        return Manifest(
            progress=self.progress,
            sequences=sequences,
            models={model_id: live.saved for model_id, live in self.models.items()},
            number=self.manifest.number + 1,
            time=time.time(),
            written_bytes=sum(blob.size for blob, _ in new),
            rate=weight * rate + (1 - weight) * self.manifest.rate,
            writers=self.sequences.count_since(lately),
        )
