"""Learning one shard: reading its log into the models, noticing what the log has lost, and committing."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from operator import methodcaller
from typing import NamedTuple

from tdstream.errors import FormatError, ServiceError, UnavailableError
from tdstream.service.entries.census import Census
from tdstream.service.entries.decoder import Decoder, milliseconds_of, stretches
from tdstream.service.entries.numbering import ACTIVE_SECONDS, Numbering
from tdstream.service.learner.models import QUIET_SECONDS, LiveModel, ShardSource, save_is_due
from tdstream.service.learner.read_ahead import ReadAhead
from tdstream.service.learner.room import Room
from tdstream.service.manifest import Bookmark, Manifest, Mark, NewBlobs, SavedModel, extended, outgrown
from tdstream.service.periods import start_without
from tdstream.service.plan import FIRST_ROWS, Plan
from tdstream.service.publishing.publisher import LAST_TURN_SECONDS, Publishers
from tdstream.service.retry import after, patiently
from tdstream.service.variants.designer import Designer
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.leases import Lease
from tdstream.store.log import (
    END,
    MOST_PAGE_ENTRIES,
    MOST_REQUESTS,
    NO_MODEL,
    Entry,
    FreshRequest,
    Log,
    Position,
    View,
    size_of,
)
from tdstream.store.server import FencedError, RolledBackError, random_id

log = logging.getLogger(__name__)

IDLE_SECONDS = 0.5
LAST_PAGE_SECONDS = 5.0
VIEW_SECONDS = 0.005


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
        self._lease = lease
        self._give_up = give_up
        self._log = Log(lease.shard)
        self._ahead = ReadAhead(self._log)
        self._checkpoints = Checkpoints(lease.shard)
        self._view, self._view_is_old = self._log.look(), after(0)
        self._room = Room(lease.shard)
        self._settled_pin = 0  # the latest that has ended, and whose change this learner's plan has
        self.has_begun = self._changed = False
        self._committed_at, self._commit_seconds = time.monotonic(), 0.0
        try:
            self._load()
        except BaseException as error:
            self.close()
            if not isinstance(error, FormatError):
                raise
            self._check_lease(self._log.look())  # a successor's commit also makes chunks vanish
            raise FormatError(
                f"the checkpoint of {plan.record.name}, shard {lease.shard.index}, cannot be loaded: "
                f"{error}. It was left as it is; restore a backup, remove the model, or delete the stream"
            ) from None

    def _load(self) -> None:
        self._commit_id, stored = self._checkpoints.latest()
        self._manifest = Manifest.from_json(stored)
        self.ledger = replace(self._manifest.progress, marks=self._manifest.progress.marks[:])
        self._numbering = Numbering()
        for blob in self._manifest.sequences:
            self._numbering.restore(self._checkpoints.chunks.read(blob))
        self._decoder = Decoder(self.plan, self._lease.shard, self._numbering, self.ledger)
        self._census = Census(self.plan.spec.schema, self._manifest.census, self.ledger.position.milliseconds)
        self._changed = any(saved.stall for saved in self._manifest.models.values())  # this learner tries afresh
        self.adopt(self.plan)

    @property
    def _committed(self) -> Mark:
        return self._manifest.progress.reached

    def footprint(self) -> Footprint:
        return Footprint(max(self._view.added, self.ledger.seen), self._manifest.number)

    def begin(self, earlier: Footprint | None) -> None:
        """Squares the checkpoint with the log, and with what this learner knew of the shard before."""
        ledger, view = self.ledger, self._view
        unread = max(ledger.seen, earlier.added if earlier else 0) - view.added
        if is_remade := view.remade > ledger.remade:
            with self._holding_models():
                ledger.note_deletion(view.remade, max(0, earlier.added - ledger.seen) if earlier else 0)
                self._in_step(LiveModel.end_traces)
            self._changed = True
        elif unread > 0 or (earlier and earlier.checkpoints > self._manifest.number):
            ledger.note_rollback(max(0, unread))
            self._changed = True
        while is_remade or view.added < ledger.seen or view.newest < ledger.position:
            unlearned = sum(map(len, self._log.pages(ledger.position, view.newest)))
            added = max(view.length, ledger.seen + unlearned)
            is_remade &= not self._log.align(self._lease.token, view, ledger.position, added)
            view = self._log.look()
        self._view, self.has_begun = view, True

    def adopt(self, plan: Plan) -> None:
        """Takes up the plan's models, from their checkpoints or from what the log has retained, and drops others."""
        self.plan, wanted = plan, plan.learned_models
        self._decoder.plan = plan
        self._measure_room()
        self._changed |= self._census.follow(plan.record.forgotten, self._lease.shard.index)
        for model_id in self.models.keys() - wanted.keys():
            if reader := self.models.pop(model_id).reader:
                reader.stop(save=False)
        for live in self.models.values():
            live.plan = plan
        source = ShardSource(self._checkpoints, self.ledger, self._numbering, self._room)
        for model_id in wanted.keys() - self.models.keys():
            self._take_up(model_id, LiveModel(plan, wanted[model_id], model_id, source))
        self._changed |= self.models.keys() != self._manifest.models.keys()

    def _take_up(self, model_id: str, live: LiveModel) -> None:
        saved = self._committed_state(model_id)
        assert saved.bookmark
        if live.runs_user_code or saved.bookmark.reached != self.ledger.reached or saved.stall:
            live.resume(saved)
        else:
            try:
                live.resume_in_step(saved)
            except (FormatError, UnavailableError):
                raise
            except Exception as error:
                self._send_back(model_id, live, error)
        self.models[model_id] = live

    def _committed_state(self, model_id: str) -> SavedModel:
        """Always with a bookmark. A model that has no checkpoint starts from its parent's, or from what is retained."""
        plan, manifest = self.plan, self._manifest
        name = plan.learned_models[model_id]
        successor = plan.lineage(name).successor
        if model_id not in manifest.models and successor and successor.id == model_id and successor.parent:
            parent, shard = manifest.state_of(successor.parent), self._lease.shard.index
            if start := start_without(parent, plan.unapplied(name), shard, self.ledger.trimmed):
                return start.saved
        return manifest.state_of(model_id)

    def _measure_room(self) -> None:
        ledger = self.ledger
        self._settle_pin()
        kept = self._committed.size - ledger.trimmed.size
        patiently(lambda: self._room.measure(self.plan, kept, ledger.reached.size), self._give_up)
        self._log.page_bytes = self._room.page_bytes
        ledger.gave_way = self._room.retain_bytes < self.plan.retain_bytes and bool(ledger.trimmed.rows)
        self._changed |= ledger.gave_way != self._manifest.progress.gave_way
        self._changed |= self._releasable(self._manifest.models) != ledger.trimmed

    def _send_back(self, model_id: str, live: LiveModel, error: Exception) -> None:
        """What the model holds in memory can no longer be trusted."""
        live.model = None
        live.note_stall(error)
        traceback.clear_frames(error.__traceback__)  # they hold on to the model
        live.go_back(self._committed_state(model_id))

    def _in_step(self, work: Callable[[LiveModel], None]) -> None:
        """Runs `work` on each model that is in step. One that fails leaves the step, and the others go on."""
        for model_id, live in self.models.items():
            if not live.reader:
                try:
                    work(live)
                except Exception as error:
                    self._send_back(model_id, live, error)

    def read(self) -> tuple[int, list[FreshRequest]]:
        """Learns the next entries, waiting briefly for some. Returns the rows learned and any new requests."""
        before, ledger = self._view, self.ledger
        is_busy, must_wait = self._tend_readers()
        position, seconds = END if must_wait else ledger.position, QUIET_SECONDS if is_busy else IDLE_SECONDS
        entries, requests = patiently(lambda: self._ahead.wait(position, seconds), self._give_up)
        if entries or self._view_is_old():  # a request often comes on the heels of its rows
            self._view, self._view_is_old = self._checked(patiently(self._log.look, self._give_up)), after(VIEW_SECONDS)
        view = self._view
        if (lost := view.added - view.length - ledger.seen) > 0:
            self._lose(lost)  # what was just read may be among them, so read again
            return 0, requests
        # Many small entries take their time in being parsed, which a second thread only slows.
        if 0 < len(entries) < MOST_PAGE_ENTRIES and (last := Position.parse(entries[-1][0])) < view.newest:
            self._ahead.begin(last)
        rows = self.learn(entries) if entries else 0
        found_none = not entries and not must_wait and before.newest > ledger.position
        if found_none and patiently(lambda: self._log.is_empty(ledger.position, before.newest), self._give_up):
            self._advance(before.newest, 0, 0)  # the newest entries were deleted
        if ledger.position == view.newest and view.added > ledger.seen:  # some were deleted from the middle
            self._lose(view.added - ledger.seen)
        waited, unsaved = time.monotonic() - self._committed_at, ledger.reached.size - self._committed.size
        if self._room.is_due(ledger.reached.size) or view.pin != self._settled_pin:
            self._measure_room()
        is_quiet, in_step = not entries and not requests, (live for live in self.models.values() if not live.reader)
        if any(live.wants_restart for live in in_step) or save_is_due(
            self.plan, unsaved, waited, self._commit_seconds, is_quiet
        ):
            self.commit()
        return rows, requests

    def _settle_pin(self) -> None:
        """Whoever pinned the log may have changed the record, on the strength of what the log then held."""
        view, record = self._view, self.plan.record
        if view.pin != self._settled_pin and view.pin <= 1000 * view.now + 1:
            latest = patiently(lambda: self.plan.catalog.get(record.name), self._give_up)
            self._settled_pin = view.pin if latest == record else self._settled_pin

    def _tend_readers(self) -> tuple[bool, bool]:
        """Says whether a commit will soon be due, and whether the shard must wait for a model that is merely slow."""
        is_busy, plan = False, self.plan
        farthest = plan.lag_bytes + self._room.slack_bytes
        must_wait = self._holds_all() and self.ledger.reached.size - self.ledger.trimmed.size > farthest
        for model_id, live in self.models.items():
            if reader := live.reader:
                live.try_to_rejoin()
                if reader.failed and not reader.is_alive():
                    live.go_back(self._committed_state(model_id))
                self._changed |= not live.reader or live.to_commit != self._manifest.models.get(model_id)
                if not live.is_left_behind:
                    is_busy |= reader.has_work
                    must_wait |= self.ledger.reached.size - live.reached.size > farthest
        return is_busy or self._changed, must_wait

    def _holds_all(self) -> bool:
        """Whether a variant is to come that needs all the log. One that has failed or stalled is left behind."""
        plan = self.plan
        undesigned = (name for name in plan.designed_models if not plan.serving(name))
        for name in (*undesigned, *filter(plan.keeps_statistics, plan.outdated_models)):
            lineage = plan.lineage(name)
            live = self.models.get(lineage.successor.id) if lineage.successor else None
            if not lineage.failure and not (live and live.is_left_behind):
                return True
        return self._view.pin != self._settled_pin

    def _releasable(self, models: dict[str, SavedModel]) -> Mark:
        """Through where the entries are neither retained nor needed by a model that is behind or to come."""
        needed = [Position() if self._holds_all() else END]
        stalled = [Position() if self._expects_design() or self.plan.outdated_models else END]
        for model_id, saved in models.items():
            if saved.bookmark:
                is_left = (live := self.models.get(model_id)) and live.is_left_behind
                (stalled if is_left else needed).append(saved.reached.position)
        through = self.ledger.releasable(self._room.retain_bytes, min(needed), min(stalled), self.plan.lag_bytes)
        # Stopping at a restart keeps a little more, so that all that is retained can be forgotten exactly.
        near = range(max(self.ledger.trimmed.size, through.size - self._room.slack_bytes), through.size + 1)
        restarts = ([each.reached for each in saved.restarts if each.reached.size in near] for saved in models.values())
        return min((marks[-1] for marks in restarts if marks), default=through)

    def _expects_design(self) -> bool:
        """Whether another design is sure to come soon, which should find all the rows that are here now."""
        plan, rows = self.plan, self.ledger.reached.rows
        return any(
            plan.lineage(name).seen < FIRST_ROWS or rows >= plan.rows_to_outgrow(name) for name in plan.designed_models
        )

    def learn(self, entries: Sequence[Entry]) -> int:
        """Returns how many rows the entries held."""
        decoder, first = self._decoder, self._decoder.rows
        with self._holding_models():
            for stretch in stretches(entries):
                before = decoder.rows
                self._in_step(methodcaller("begin", stretch))
                for decoded in decoder.decode(stretch):
                    self._in_step(methodcaller("note_writers", decoded.writers()))
                    self._in_step(methodcaller("learn", decoded.batch, decoded.salts))
                    if self.plan.spec.history_mb:
                        self._census.observe(decoded)
                    else:
                        self._census.blind_through = milliseconds_of(stretch[-1])
                self.ledger.seen += len(stretch)
                self._advance(Position.parse(stretch[-1][0]), size_of(stretch), decoder.rows - before)
        return decoder.rows - first

    def _advance(self, position: Position, size: int, rows: int) -> None:
        self.ledger.advance(position, size, rows, self._room.retain_bytes)
        self._changed = True
        for live in self.models.values():
            if live.reader:
                live.reader.nudge()
            else:
                live.reached = self.ledger.reached

    def _lose(self, entries: int) -> None:
        """Nobody knows whose entries they were, so every trace ends."""
        with self._holding_models():
            self.ledger.note_trimmed(entries)
            self._in_step(LiveModel.end_traces)
        self._changed = True

    @contextmanager
    def _holding_models(self) -> Iterator[None]:
        with ExitStack() as locks:
            for live in self.models.values():
                if not live.reader:
                    locks.enter_context(live.lock)
            try:
                yield
            except BaseException:
                for live in self.models.values():  # they are part way through a page, and no publisher may see that
                    if not live.reader:
                        live.model = None
                raise

    def finish(self) -> None:
        """Lets the models that read by themselves save what they have, and commits."""
        deadline = time.monotonic() + LAST_PAGE_SECONDS
        readers = {live.reader: live for live in self.models.values() if live.reader}
        for reader in readers:
            reader.stop(save=True)
        for reader, live in readers.items():
            reader.join(0 if live.stall else max(0, deadline - time.monotonic()))
        self._changed |= any(live.to_commit != self._manifest.models.get(key) for key, live in self.models.items())
        self.commit()

    def close(self) -> None:
        for live in self.models.values():
            if live.reader:
                live.reader.stop(save=False)

    def _checked(self, view: View) -> View:
        self._check_lease(view)
        if view.remade > self.ledger.remade:
            raise RolledBackError("the log's key has been deleted")
        if view.added < self.footprint().added or view.newest < self.ledger.position or view.commit != self._commit_id:
            raise RolledBackError("the server has lost writes")
        return view

    def _check_lease(self, view: View) -> None:
        if view.token != self._lease.token:
            raise FencedError("another learner has the shard")

    def commit(self) -> None:
        """Makes all that has been learned durable. The models count their changes from here, so if this fails, the
        learner must be dropped."""
        if not self._changed:
            return
        began, previous, ledger = time.monotonic(), self._manifest, self.ledger
        new: NewBlobs = []

        # 1. Save the writers' numbers.
        full = outgrown(previous.sequences)
        numbers = self._numbering.checkpoint(None if full else previous.progress.position)
        sequences = extended(previous.sequences, full, numbers, new)

        # 2. Save what has changed in the models that are in step. The others have saved themselves, at their bookmarks.
        self._in_step(methodcaller("save", Bookmark(ledger.reached, sequences, time.time())))
        models = {model_id: live.take_saved(new) for model_id, live in self.models.items()}
        unreleased = replace(ledger)
        models = self._with_restarts(models) if self._holds_all() else models

        # 3. Let go of the entries that nobody needs.
        ledger.release(self._releasable(models))

        # 4. Name the blobs and the positions in a manifest.
        manifest = Manifest(
            progress=replace(ledger, marks=ledger.marks[:]),
            sequences=sequences,
            models={model_id: saved.retaining(ledger.trimmed) for model_id, saved in models.items()},
            number=previous.number + 1,
            time=time.time(),
            written_bytes=sum(blob.size for blob, _ in new),
            rate=self._rate(),
            writers=self._active_writers(),
            lease=self._lease.token,
            census=self._census.packed(),
        )
        commit_id, preparing = random_id(), time.monotonic() - began

        # 5. Stage the blobs. One script then checks the lease, switches to the manifest and trims the log behind it.
        if not self._store(manifest, commit_id, new, self._view.pin):  # the log was pinned just now
            ledger.trimmed, ledger.marks = unreleased.trimmed, unreleased.marks[:]
            manifest = replace(manifest, progress=unreleased, models=self._with_restarts(models))
            self._store(manifest, commit_id, new, None)

        # 6. Only now count it as made.
        self._manifest, self._commit_id = manifest, commit_id
        self._committed_at, self._changed = time.monotonic(), False
        self._commit_seconds += preparing
        for live in self.models.values():
            live.let_go(ledger.trimmed)
        ledger.log_news(self.plan.record.name, previous.time)

    def _with_restarts(self, models: dict[str, SavedModel]) -> dict[str, SavedModel]:
        """A `forget` may count on going on from the last commit. Any earlier restart would do as well."""
        for model_id, saved in models.items():
            last = self._manifest.state_of(model_id)
            if model_id in self._manifest.models and all(each.reached > last.reached for each in saved.restarts):
                self.models[model_id].keep_earliest(restart := last.as_restart())
                models = models | {model_id: replace(saved, restarts=[restart, *saved.restarts])}
        return models

    def _store(self, manifest: Manifest, commit_id: str, new: NewBlobs, pin: int | None) -> bool:
        learned_bytes = self.ledger.reached.size - self._committed.size
        commit = replace(manifest.commit(commit_id, self._commit_id, new, learned_bytes), pin=pin)

        def attempt() -> bool:
            began = time.monotonic()
            is_made = self._checkpoints.commit(self._lease.token, commit)
            self._commit_seconds = time.monotonic() - began
            return is_made

        return patiently(attempt, self._give_up)

    def _rate(self) -> float:
        elapsed = max(1e-6, time.monotonic() - self._committed_at)
        weight = min(1.0, elapsed)  # a short interval says little about the rate
        return weight * (self.ledger.reached.rows - self._committed.rows) / elapsed + (1 - weight) * self._manifest.rate

    def _active_writers(self) -> int:
        return self._numbering.count_since(Position(max(0, self.ledger.position.milliseconds - 1000 * ACTIVE_SECONDS)))


class ShardThread(threading.Thread):
    """Runs a shard's learner, and on the first shard the publishers and the designer, while one lease lasts.

    It ends when asked to, or when the lease or the server's data is lost. `error` means learning cannot go on.
    """

    def __init__(self, lease: Lease, plan: Plan, earlier: Footprint | None) -> None:
        super().__init__(name=f"tdstream-shard-{lease.shard.index}", daemon=True)
        self.lease = lease
        self.plan = plan
        self.wants_plan = False  # the designer has changed a lineage
        self.ending = False
        self.transitions = 0
        self.footprint = earlier
        self.error: BaseException | None = None
        self._publishers = Publishers(lease.token) if lease.shard.index == 0 else None
        self._designer = Designer(lease.token, self._want_plan) if lease.shard.index == 0 else None
        self._commit_at: list[Position] = []

    def _want_plan(self) -> None:
        self.wants_plan = True

    def follow(self, plan: Plan) -> None:
        if plan is not self.plan:
            self.plan = plan
            self._wake()

    def end(self) -> None:
        if not self.ending:
            self.ending = True
            self._wake()

    def _wake(self) -> None:
        with suppress(ServiceError):
            Log(self.lease.shard).ask(NO_MODEL)  # ends the thread's read

    def run(self) -> None:
        shard = self.lease.shard
        try:
            self._serve(ShardLearner(self.plan, self.lease, lambda: self.ending))
        except (FencedError, RolledBackError, UnavailableError, MemoryError) as error:
            reason = "out of memory" if isinstance(error, MemoryError) else error
            log.warning("%s, shard %d: %s; the last checkpoint stands", shard.stream, shard.index, reason)
        except BaseException as error:
            self.error = error
        with suppress(ServiceError):
            self.lease.release()

    def _serve(self, learner: ShardLearner) -> None:
        try:
            learner.begin(self.footprint)
            while not self.ending:
                plan = self.plan
                learner.adopt(plan)
                if self._publishers and self._designer:
                    self._publishers.match(plan, learner.models)
                    self._designer.match(plan)
                while not self.ending and self.plan is plan:
                    self._step(learner)
            learner.finish()
        finally:
            learner.close()
            self.footprint = learner.footprint() if learner.has_begun else self.footprint
            if self._publishers and self._designer:
                self._publishers.stop(last_turn=self.ending)
                self._designer.stop(LAST_TURN_SECONDS if self.ending else 0)

    def _step(self, learner: ShardLearner) -> None:
        rows, requests = learner.read()
        self.transitions += rows
        if self._publishers and self._designer:
            self._publishers.hear(requests, learner.ledger.position)
            self._designer.hear(requests)
            requests = [request for request in requests if request.model_id == NO_MODEL]
        # The publishers see the other shards only through their checkpoints, and a burst waits for all of them.
        targets = [*self._commit_at, *(request.through[0] for request in requests)][-MOST_REQUESTS:]
        self._commit_at = [target for target in targets if target > learner.ledger.position]
        if len(self._commit_at) < len(targets):
            learner.commit()
