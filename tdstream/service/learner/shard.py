"""Learning one shard: reading its log into the models, noticing what the log has lost, and committing."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tdstream.errors import FormatError, ServiceError, SpecError, UnavailableError, UntrustedCodeError
from tdstream.service.entries.decoder import Decoder
from tdstream.service.entries.numbering import ACTIVE_SECONDS, Numbering
from tdstream.service.learner.models import LiveModel, RefusedModel
from tdstream.service.manifest import MARKS, Manifest, NewBlobs, SavedModel, extended, outgrown, restore_model
from tdstream.service.plan import Plan
from tdstream.service.publishing.publisher import Publishers
from tdstream.service.retry import patiently
from tdstream.store.checkpoints import Checkpoints, Commit
from tdstream.store.leases import Lease
from tdstream.store.log import MOST_REQUESTS, NO_MODEL, PAGE_BYTES, Entry, Log, Position, Request, View, size_of
from tdstream.store.server import FencedError, RolledBackError, random_id

log = logging.getLogger(__name__)

COMMIT_SECONDS = 1.0
QUIET_SECONDS = 0.05  # a pause in the traffic this long brings a commit forward
IDLE_SECONDS = 0.5
WORK_PER_COMMIT = 5  # committing takes at most about one part in this many of the time
SMALLEST_PAGE_BYTES = 2**16


class Footprint(NamedTuple):
    """What a learner knows the server to have had, by which it can tell a rollback when it comes back."""

    added: int
    checkpoints: int


class ShardLearner:
    """Raises FencedError when the lease is lost and RolledBackError when the server is; then it must be dropped.

    `give_up` says when to stop waiting for a server that is away.
    """

    def __init__(self, plan: Plan, lease: Lease, give_up: Callable[[], bool]) -> None:
        self.plan = plan
        self.models: dict[str, LiveModel] = {}  # by id
        self.refused: dict[str, RefusedModel] = {}
        self._lease = lease
        self._give_up = give_up
        self._log = Log(lease.shard)
        self._checkpoints = Checkpoints(lease.shard)
        self._lock = threading.Lock()
        self._view = self._log.look()
        self._changed = False
        self._committed_at, self._commit_seconds = time.monotonic(), 0.0
        try:
            self._load()
        except FormatError as error:
            self._check_lease(self._log.look())  # a successor's commit also makes chunks vanish
            raise FormatError(
                f"the checkpoint of {plan.record.name}, shard {lease.shard.index}, cannot be loaded: "
                f"{error}. It was left as it is; restore a backup, remove the model, or delete the stream"
            ) from None

    def _load(self) -> None:
        self._commit_id, stored = self._checkpoints.latest()
        self._manifest = Manifest.from_json(stored)
        self.ledger = self._manifest.progress
        self._committed = self.ledger.reached
        self._numbering = Numbering()
        for blob in self._manifest.sequences:
            self._numbering.restore(self._checkpoints.chunks.read(blob))
        self._decoder = Decoder(self.plan.spec.schema, self._numbering, self.ledger)
        for model_id, name in self.plan.learned_models.items():
            if saved := self._manifest.models.get(model_id):
                self.models[model_id] = LiveModel(name, self.plan.build(name), saved, self.ledger, self._lock)
                restore_model(self.models[model_id].model, self._checkpoints, saved.chain)

    def footprint(self) -> Footprint:
        return Footprint(max(self._view.added, self.ledger.seen), self._manifest.number)

    def begin(self, earlier: Footprint | None) -> None:
        """Squares the checkpoint with the log, and with what this learner knew of the shard before."""
        ledger, view = self.ledger, self._view
        unread = max(ledger.seen, earlier.added if earlier else 0) - view.added
        if unread > 0 or (earlier and earlier.checkpoints > self._manifest.number):
            ledger.note_rollback(max(0, unread))
            self._changed = True
        while view.added < ledger.seen or view.newest < ledger.position:
            unlearned = sum(map(len, self._log.pages(ledger.position, view.newest)))
            self._log.align(self._lease.token, view, ledger.position, max(view.length, ledger.seen + unlearned))
            view = self._log.look()
        self._view = view
        self.adopt(self.plan)
        for refused in self.refused.values():
            raise refused.error  # at the start there is time to mend it before the log is trimmed

    def adopt(self, plan: Plan) -> None:
        """Takes up added models, from what the log has retained, and drops removed ones."""
        self.plan, wanted = plan, plan.learned_models
        retention_step = max(SMALLEST_PAGE_BYTES, plan.retain_bytes // MARKS)
        self._log.page_bytes = min(PAGE_BYTES, retention_step) if plan.retain_bytes else PAGE_BYTES
        self._changed |= self.models.keys() != wanted.keys()
        for model_id in self.models.keys() - wanted.keys():
            del self.models[model_id]
        for model_id in wanted.keys() - self.models.keys():
            try:
                self.models[model_id] = self._caught_up(wanted[model_id])
            except (SpecError, UntrustedCodeError) as error:
                self.refused[model_id] = RefusedModel(error, self.ledger)

    def _caught_up(self, name: str) -> LiveModel:
        live = LiveModel(name, self.plan.build(name), SavedModel(), self.ledger, self._lock)
        decoder, rows = Decoder.for_replay(self.plan.spec.schema, self._numbering), 0
        for page in self._log.pages(self.ledger.trimmed.position, self.ledger.position):
            if self._give_up():
                raise UnavailableError("stopped while a new model was catching up")
            live.learn(batches := list(decoder.batches(page)))
            rows += sum(map(len, batches))
        live.saved.missed = max(0, self.ledger.reached.rows - rows)
        return live

    def read(self) -> tuple[int, list[Request]]:
        """Learns the next entries, waiting briefly for some. Returns the rows learned and any new requests."""
        before, ledger = self._view, self.ledger
        seconds = QUIET_SECONDS if self._changed else IDLE_SECONDS
        entries, requests = patiently(lambda: self._log.wait(ledger.position, seconds), self._give_up)
        self._view = view = self._checked(patiently(self._log.look, self._give_up))
        if (lost := view.added - view.length - ledger.seen) > 0:
            self._lose(lost)  # what was just read may be among them, so read again
            return 0, requests
        rows = self.learn(entries) if entries else 0
        if not entries and before.newest > ledger.position:  # the newest entries were deleted
            ledger.advance(before.newest, 0, 0, self.plan.retain_bytes)
            self._changed = True
        if ledger.position == view.newest and view.added > ledger.seen:  # some were deleted from the middle
            self._lose(view.added - ledger.seen)
        if self._commit_is_due(quiet=not entries and not requests):
            self.commit()
        return rows, requests

    def learn(self, entries: Sequence[Entry]) -> int:
        """Returns how many rows the entries held."""
        rows = 0
        with self._lock:
            for batch in self._decoder.batches(entries):
                rows += len(batch)
                for live in self.models.values():
                    live.learn([batch])
            self.ledger.seen += len(entries)
            self.ledger.advance(Position.parse(entries[-1][0]), size_of(entries), rows, self.plan.retain_bytes)
        self._changed = True
        return rows

    def _lose(self, entries: int) -> None:
        """Nobody knows whose entries they were, so every trace ends."""
        with self._lock:
            self.ledger.note_trimmed(entries)
            for live in self.models.values():
                live.end_traces()
        self._changed = True

    def _checked(self, view: View) -> View:
        self._check_lease(view)
        if view.added < self.footprint().added or view.newest < self.ledger.position or view.commit != self._commit_id:
            raise RolledBackError("the server has lost writes")
        return view

    def _check_lease(self, view: View) -> None:
        if view.token != self._lease.token:
            raise FencedError("another learner has the shard")

    def _commit_is_due(self, quiet: bool) -> bool:
        waited = time.monotonic() - self._committed_at
        affordable = waited >= WORK_PER_COMMIT * self._commit_seconds
        writers_may_wait = self.ledger.reached.size - self._committed.size > self.plan.backlog_bytes // 4
        return writers_may_wait or (affordable and (quiet or waited >= COMMIT_SECONDS))

    def commit(self) -> None:
        """Makes all that has been learned durable. The models count their changes from here, so if this fails, the
        learner must be dropped."""
        if not self._changed:
            return
        began, previous, ledger = time.monotonic(), self._manifest, self.ledger
        new: NewBlobs = []

        # 1. Save what has changed in each model.
        models = {model_id: live.save(new) for model_id, live in self.models.items()}

        # 2. Save the writers' numbers as of the same position.
        full = outgrown(previous.sequences)
        numbers = self._numbering.checkpoint(Position() if full else self._committed.position)
        sequences = extended(previous.sequences, full, numbers, new)

        # 3. Name those blobs and the position in a manifest.
        written, writers = sum(blob.size for blob, _ in new), self._active_writers()
        manifest = Manifest(ledger, sequences, models, previous.number + 1, time.time(), written, self._rate(), writers)
        commit = manifest.commit(random_id(), self._commit_id, new, ledger.reached.size - self._committed.size)
        preparing = time.monotonic() - began

        # 4. Stage the blobs. One script then checks the lease, switches to the manifest and trims the log behind it.
        self._commit_seconds = preparing + patiently(lambda: self._timed_commit(commit), self._give_up)

        # 5. Only now count it as made.
        self._manifest, self._commit_id, self._committed = manifest, commit.id, ledger.reached
        self._committed_at, self._changed = time.monotonic(), False
        ledger.log_news(self.plan.record.name, previous.time)

    def _timed_commit(self, commit: Commit) -> float:
        began = time.monotonic()
        self._checkpoints.commit(self._lease.token, commit)
        return time.monotonic() - began

    def _rate(self) -> float:
        elapsed = max(1e-6, time.monotonic() - self._committed_at)
        weight = min(1.0, elapsed)  # a short interval says little about the rate
        return weight * (self.ledger.reached.rows - self._committed.rows) / elapsed + (1 - weight) * self._manifest.rate

    def _active_writers(self) -> int:
        return self._numbering.count_since(Position(max(0, self.ledger.position.milliseconds - 1000 * ACTIVE_SECONDS)))


class ShardThread(threading.Thread):
    """Runs a shard's learner, and on the first shard the publishers, for as long as one lease lasts.

    It ends when asked to, or when the lease or the server's data is lost. `error` means learning cannot go on.
    """

    def __init__(self, lease: Lease, plan: Plan, earlier: Footprint | None) -> None:
        super().__init__(name=f"tdstream-shard-{lease.shard.index}", daemon=True)
        self.lease = lease
        self.plan = plan  # the owner replaces it when the spec changes
        self.ending = False
        self.transitions = 0
        self.footprint = earlier
        self.error: BaseException | None = None
        self._publishers = Publishers(lease.token) if lease.shard.index == 0 else None
        self._commit_at: list[Position] = []

    def end(self) -> None:
        if not self.ending:
            self.ending = True
            with suppress(ServiceError):
                Log(self.lease.shard).ask(NO_MODEL)  # wakes the thread from its read

    def run(self) -> None:
        shard = self.lease.shard
        try:
            self._serve(ShardLearner(self.plan, self.lease, lambda: self.ending))
        except (FencedError, RolledBackError, UnavailableError) as error:
            log.warning("%s, shard %d: %s; the last checkpoint stands", shard.stream, shard.index, error)
        except BaseException as error:
            self.error = error
        with suppress(ServiceError):
            self.lease.release()

    def _serve(self, learner: ShardLearner) -> None:
        learner.begin(self.footprint)
        try:
            while not self.ending:
                plan = self.plan
                learner.adopt(plan)
                if self._publishers:
                    self._publishers.match(plan, {**learner.refused, **learner.models})
                while not self.ending and self.plan is plan:
                    self._step(learner)
            learner.commit()
        finally:
            self.footprint = learner.footprint()
            if self._publishers:
                self._publishers.stop(last_turn=self.ending)

    def _step(self, learner: ShardLearner) -> None:
        rows, requests = learner.read()
        self.transitions += rows
        if self._publishers:
            self._publishers.hear(requests)
            requests = [request for request in requests if request.model_id == NO_MODEL]
        # The publishers see the other shards only through their checkpoints, and a burst waits for all of them.
        targets = [*self._commit_at, *(request.through[0] for request in requests)][-MOST_REQUESTS:]
        self._commit_at = [target for target in targets if target > learner.ledger.position]
        if len(self._commit_at) < len(targets):
            learner.commit()
