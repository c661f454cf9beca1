"""One model of one shard, as its learner holds it.

A model is usually in step: the shard's thread feeds it each page. It reads the log by itself, on a thread and from a
position of its own, while it is catching up, after it has failed, and always if it calls the user's code. So nothing
that one model does can stop the others.
"""

from __future__ import annotations

import gc
import logging
import operator
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from tdstream.data.archive import pack
from tdstream.data.numbers import Array
from tdstream.data.transitions import Transitions
from tdstream.errors import DeadlineError, DivergedError, InputError, TdstreamError, UnavailableError, UserCodeError
from tdstream.service import periods
from tdstream.service.entries.decoder import Decoder, blaming_rows_only, milliseconds_of, sift, stretches
from tdstream.service.entries.numbering import Numbering
from tdstream.service.learner.room import Room
from tdstream.service.manifest import (
    Bookmark,
    Ledger,
    Mark,
    NewBlobs,
    Period,
    SavedModel,
    Stall,
    Writers,
    extended,
    outgrown,
    restore_model,
)
from tdstream.service.plan import Plan
from tdstream.service.publishing.solvers import NotReadyError, Share
from tdstream.service.retry import Result, after, patiently, pauses
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.chunks import Blob
from tdstream.store.log import END, PAGE_BYTES, Entry, Log, Position, size_of

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

log = logging.getLogger(__name__)

COMMIT_SECONDS = 1.0
QUIET_SECONDS = 0.05  # a pause in the traffic this long brings a commit forward
WORK_PER_COMMIT = 5  # committing takes at most about one part in this many of the time
HANG_SECONDS = 10.0
CALL_SECONDS = 0.5  # the user's code is given about as many rows at a time as it takes this long for
FIRST_CALL_ROWS = 64
USER_PAGE_BYTES = 2**18  # a model is saved and solved only between pages, and the user's code may be slow
LONGEST_RETRY_SECONDS = 2.0
LONGEST_RELOAD_SECONDS = 300.0
REJOIN_SECONDS = 0.1
SEAL_PATIENCE_SECONDS = 5.0


def save_is_due(plan: Plan, unsaved_bytes: int, waited: float, last_took: float, is_quiet: bool) -> bool:
    """Soon, if saving is cheap; and in any case before the writers would have to wait for it."""
    is_affordable = waited >= WORK_PER_COMMIT * last_took
    return unsaved_bytes > plan.backlog_bytes // 4 or (is_affordable and (is_quiet or waited >= COMMIT_SECONDS))


@dataclass(frozen=True)
class ShardSource:
    """What a shard's models learn from. Only the shard's thread changes it."""

    checkpoints: Checkpoints
    ledger: Ledger
    numbering: Numbering
    room: Room


class LiveModel:
    """A model, with its place in the log and its latest save.

    It is learned and saved by its `reader` while it has one, and else by the shard's thread. A publisher may ask for
    its `position` and `share` at any time.
    """

    def __init__(self, plan: Plan, name: str, variant: str, source: ShardSource) -> None:
        self.name, self.variant = name, variant
        self.lock = threading.RLock()  # held while the model is part way through a page
        self.model: Model | None = None
        self.saved = SavedModel()  # as of the latest save, which may not be committed yet
        self.reached = Mark()
        self.reader: ModelReader | None = None
        self.source, self.plan = source, plan
        self.runs_user_code = plan.runs_user_code(name, variant)
        self._changed = False
        self._missed, self._skipped, self._skip_reason = 0, 0, self.saved.skip_reason
        self._skip_run, self._skip_began = 0, 0.0
        self._unwritten: NewBlobs = []
        self._writing: NewBlobs = []  # taken for the latest commit, which may be under way
        self._unsaved: NewBlobs = []  # of the periods that no save names yet
        self._restarts: list[SavedModel] = []
        self._declined = 0  # the log's size at the latest restart that there was no room for
        self._periods: list[Period] = []
        self._sealed: Model | None = None  # their sum, which the model itself lacks
        self._opened: int | None = None
        self._writers: Writers = []  # of the open period
        self._moment, self._sealed_through, self._needs_base = 0, 0, False
        self._saving = threading.Lock()
        self._stall: Stall | None = None
        self._stalled_at, self._stalled_since = Position(), 0.0
        self._reload_pauses = pauses(1.0, LONGEST_RELOAD_SECONDS)
        self._may_log = after(0)

    def resume(self, saved: SavedModel, delay: float = 0.0) -> None:
        """Drops what is in memory, and goes on from a committed state by reading the log after its bookmark."""
        assert saved.bookmark
        with self.lock:
            self._start_from(saved, saved.bookmark.reached)
        self.reader = ModelReader(self, saved.bookmark, delay)
        self.reader.start()

    def resume_in_step(self, saved: SavedModel) -> None:
        self._start_from(saved, self.source.ledger.reached)
        self.load()

    def _start_from(self, saved: SavedModel, reached: Mark) -> None:
        self.model, self.saved, self.reached, self._unwritten, self._changed = None, saved, reached, [], False
        self._missed, self._skipped, self._skip_reason = saved.missed, saved.skipped, saved.skip_reason
        self._skip_run, self._skip_began = saved.skip_run, saved.skip_began
        self._periods, self._opened, self._sealed_through = saved.periods, saved.opened, saved.sealed
        self._restarts, self._sealed, self._needs_base = saved.restarts or [saved.as_restart()], None, bool(saved.drops)
        self._unsaved, self._writers = [], [] if saved.opened is None else saved.writers

    def load(self, build: Callable[[], Model] | None = None) -> None:
        model = build() if build else self.plan.build(self.name, self.variant)
        restore_model(model, self.source.checkpoints, self.saved.chain)
        for drop in self.saved.drops:
            periods.apply_drop(model, drop)
        self._sealed = periods.summed(model, self._periods, self._read)
        self.model, self._changed = model, self.is_unsettled

    @property
    def is_unsettled(self) -> bool:
        """Whether it must be saved even if it learns nothing."""
        return not self.saved.chain or bool(self.saved.drops)

    def _read(self, blob: Blob) -> bytes:
        with self._saving:
            found = [data for each, data in self._unsaved + self._unwritten + self._writing if each.id == blob.id]
        read = partial(self.source.checkpoints.chunks.read, blob)
        return found[0] if found else patiently(read, after(SEAL_PATIENCE_SECONDS))

    def begin(self, stretch: Sequence[Entry]) -> None:
        """Comes before the rows of each stretch of entries, and seals the period that has ended."""
        moment, last = milliseconds_of(stretch[0]), self.reached.position.milliseconds
        if self._opened is not None and moment // periods.PERIOD_MS != last // periods.PERIOD_MS:
            self._seal(self._opened, last)
        self._moment = moment

    def _seal(self, first: int, last: int) -> None:
        """If there is no room for one more period, the open one goes on."""
        from tdstream.estimators import sealing

        model, budget = self.model, patiently(lambda: self.plan.sealed_bytes, after(SEAL_PATIENCE_SECONDS))
        assert model
        if not sealing.can_seal(model) or 2 * sealing.bytes_of(model) >= budget:
            return
        counts, part, new = sealing.counts_of(model), sealing.empty_part(model), NewBlobs()
        own = list(map(operator.sub, counts, periods.total_counts(self._periods, len(counts))))
        sealing.exchange(model, part)
        self._changed = self._needs_base = True
        latest = Period(first, last, periods.stored(part, new), own, sealing.has_traces(model), self._writers)

        def read(blob: Blob) -> bytes:
            return next((data for each, data in new if each.id == blob.id), None) or self._read(blob)

        barriers = [each.sealed for each in (*self._restarts, self.saved)]
        barriers += periods.edges_of(self.plan.unapplied(self.name), self.source.checkpoints.shard.index, self._periods)
        kept = periods.thinned(model, [*self._periods, latest], budget, barriers, read, new)
        if periods.size_of(kept) > budget:
            sealing.exchange(model, part)
            return
        self._periods, self._opened, self._writers, self._sealed_through = kept, None, [], last
        self._sealed = sealing.add_part(part, self._sealed)
        with self._saving:
            wanted = {period.blob.id for period in kept}
            self._unsaved = [(blob, data) for blob, data in self._unsaved + new if blob.id in wanted]

    def note_writers(self, names: Collection[str]) -> None:
        """Comes before their rows."""
        self._writers = periods.joined(self._writers, names)

    def learn(
        self, batch: Transitions, salts: Array, call: Callable[[Callable[[], None]], None] = lambda work: work()
    ) -> None:
        """Skips the rows that are bad for this model. After any error, the model must go back to its checkpoint."""
        model = self.model
        assert model
        if model.stopped:
            return
        self._changed, self._opened = True, self._moment if self._opened is None else self._opened
        learn = blaming_rows_only(lambda part: model.learn_now(part, salts if part is batch else None))
        try:
            if list(sift(batch, lambda part: call(partial(learn, part)), self._skip)):
                self._skip_run = 0
        except DivergedError as error:
            log.warning("model %s has stopped: %s", self.name, error)

    def _skip(self, _row: Transitions, error: InputError) -> None:
        reason = str(error.at_row(None))[:300]
        if not self._skipped:
            log.warning("model %s skips rows that it cannot learn; status counts them: %s", self.name, reason)
        self._skipped, self._skip_reason = self._skipped + 1, reason
        self._skip_run, self._skip_began = self._skip_run + 1, self._skip_began if self._skip_run else time.time()

    def end_traces(self) -> None:
        assert self.model
        self.model.end_traces()
        self._changed = True

    def pass_over(self, rows: int) -> None:
        """Those rows left the log before this model read them."""
        self._missed += max(0, rows)
        self.end_traces()

    @property
    def wants_restart(self) -> bool:
        """Whether it has come far enough for its next save to be kept, as one that a `forget` can go back to."""
        step, restarts = self.source.room.restart_bytes, self._restarts
        since = max(self._declined, restarts[-1].reached.size if restarts else 0)
        return bool(step) and self.reached.size // step > since // step

    def save(self, here: Bookmark, new: NewBlobs | None = None) -> None:
        """Readies what has changed for the next commit. The model counts its changes from here."""
        model = self.model
        assert model
        new, bookmark = new or [], here if self.reader else None
        saved = replace(
            self.saved, bookmark=bookmark, missed=self._missed, skipped=self._skipped, skip_reason=self._skip_reason
        )
        saved = replace(saved, skip_run=self._skip_run, skip_began=self._skip_began, drops=[])
        saved = replace(
            saved, periods=self._periods, opened=self._opened, writers=self._writers, sealed=self._sealed_through
        )
        if self._changed:
            full, self._needs_base = self._needs_base or outgrown(saved.chain), False
            with self.lock:
                arrays = model.checkpoint(full)
                saved = replace(saved, transitions=model.transitions, counts=model.counts, stopped=model.stopped)
            saved, self._changed = replace(saved, chain=extended(saved.chain, full, pack(arrays), new)), False
        with self._saving:
            self.saved, self._unwritten, self._unsaved = saved, self._unwritten + self._unsaved + new, []
            if self.wants_restart:
                self._keep_restart(saved.as_restart(here))
        if not self._stall and self.reached.position > self._stalled_at:
            self._reload_pauses = pauses(1.0, LONGEST_RELOAD_SECONDS)

    def _keep_restart(self, restart: SavedModel) -> None:
        """It costs no write, but keeps blobs that later saves would have replaced."""
        sizes = {blob.id: blob.size for each in (*self._restarts, restart) for blob in each.chain}
        if sum(sizes.values()) <= self.source.room.restarts_budget:
            self._restarts = [*self._restarts, restart]
        else:
            self._declined = self.reached.size

    def keep_earliest(self, restart: SavedModel) -> None:
        with self._saving:
            self._restarts = [restart, *self._restarts]

    def let_go(self, trimmed: Mark) -> None:
        """After a commit that has released the log through there."""
        with self._saving:
            self._restarts = replace(self.saved, restarts=self._restarts).retaining(trimmed).restarts
            self._writing = []

    def take_saved(self, new: NewBlobs) -> SavedModel:
        """For a commit, which must write the blobs that this adds to `new`."""
        with self._saving:
            new += self._unwritten
            self._writing, self._unwritten = self._unwritten, []
            return self.to_commit

    @property
    def to_commit(self) -> SavedModel:
        return replace(self.saved, stall=self.stall, restarts=self._restarts)

    @property
    def stall(self) -> Stall | None:
        """Why the model cannot go on at present."""
        if (reader := self.reader) and reader.call_seconds > HANG_SECONDS:
            return Stall.of(DeadlineError(f"its function has not returned for over {HANG_SECONDS:g} s"))
        return self._stall

    @property
    def is_left_behind(self) -> bool:
        """Whether the shard goes on without it however far behind it falls. A short stall is only a delay."""
        if not (stall := self.stall):
            return False
        return stall is not self._stall or not stall.may_pass or time.monotonic() - self._stalled_since > HANG_SECONDS

    def note_stall(self, error: BaseException) -> None:
        stall = Stall.of(error)
        if not self._stall:
            self._stalled_since = time.monotonic()
            if self._may_log():
                is_known, self._may_log = isinstance(error, TdstreamError | MemoryError), after(HANG_SECONDS)
                trace = None if is_known else error
                log.error("model %s has stopped, and will try again: %s", self.name, stall.reason, exc_info=trace)
        self._stall, self._stalled_at = stall, max(self._stalled_at, self.reached.position)

    def note_progress(self, position: Position | None) -> None:
        """None stands for one call that worked. A model that went back to its checkpoint needs more than that: it has
        recovered only once it passes the place where it failed."""
        if self._stall and (self._stall.may_pass if position is None else position > self._stalled_at):
            self._stall = None

    def go_back(self, saved: SavedModel) -> None:
        """After a failure. Each try costs a load, so the tries grow rare."""
        self.model = None
        gc.collect()  # a model refers to itself, and the others may need its memory now
        self.resume(saved, next(self._reload_pauses))

    def try_to_rejoin(self) -> None:
        """A reader can only follow the shard, so the shard waits a moment for one that is close."""
        reader, end = self.reader, self.source.ledger.reached
        is_close = self.model and not self._stall and end.size - self.reached.size <= 2 * PAGE_BYTES
        if not reader or self.runs_user_code or not is_close:
            return
        if reader.is_level.wait(REJOIN_SECONDS) and self.reached == end:
            reader.stop(save=False)
            reader.join()
            if not reader.failed:
                self.reader = None

    def position(self) -> Position:
        return self.reached.position

    def share(self) -> Share:
        from tdstream.estimators.sealing import add_part

        while not self.stall and self.model:
            if self.lock.acquire(timeout=QUIET_SECONDS):
                try:
                    if self.model and not self.stall:
                        lost, whole = self.source.ledger.lost_entries, add_part(self.model.copy(), self._sealed)
                        return Share(whole, self.position(), self._missed, self._skipped, lost)
                finally:
                    self.lock.release()
        raise NotReadyError


class ModelReader(threading.Thread):
    """Feeds one model the entries between its bookmark and the shard's position. It ends if the model `failed`."""

    def __init__(self, live: LiveModel, bookmark: Bookmark, delay: float) -> None:
        super().__init__(name=f"tdstream-model-{live.name}", daemon=True)
        self.failed = False
        self.is_level = threading.Event()
        self._live, self._bookmark, self._delay = live, bookmark, delay
        self._ledger = live.source.ledger
        self._log = Log(live.source.checkpoints.shard)
        self._log.page_bytes = min(USER_PAGE_BYTES if live.runs_user_code else PAGE_BYTES, live.source.room.page_bytes)
        self._numbering = Numbering(ahead=live.source.numbering)
        self._decoder = Decoder(live.plan, self._log.shard, self._numbering)
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._last_save = True
        self._call_began: float | None = None
        self._call_rows = FIRST_CALL_ROWS
        self._saved_at, self._save_seconds = time.monotonic(), 0.0

    @property
    def call_seconds(self) -> float:
        """How long the user's code has been running, if it is."""
        began = self._call_began
        return 0.0 if began is None else time.monotonic() - began

    @property
    def has_work(self) -> bool:
        return self._bookmark.reached != self._ledger.reached

    def nudge(self) -> None:
        """The shard has moved on."""
        self.is_level.clear()
        self._wake.set()

    def stop(self, save: bool) -> None:
        self._last_save = save
        self._stopping.set()
        self._wake.set()

    def run(self) -> None:
        try:
            if not self._stopping.wait(self._delay):
                patiently(self._load, self._stopping.is_set)
                self._follow()
        except BaseException as error:  # the user's code may even call sys.exit
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self.failed, self._live.model = True, None
        if not self._stopping.is_set():
            self._live.note_stall(error)

    def _load(self) -> None:
        live = self._live
        for blob in self._bookmark.sequences:
            self._numbering.restore(live.source.checkpoints.chunks.read(blob))
        live.load(lambda: self._timed(partial(live.plan.build, live.name, live.variant)))

    def _follow(self) -> None:
        live, is_quiet = self._live, False
        while not self._stopping.is_set():
            waited, unsaved = time.monotonic() - self._saved_at, live.reached.size - self._bookmark.reached.size
            if live.wants_restart or save_is_due(live.plan, unsaved, waited, self._save_seconds, is_quiet):
                self._save()
            self._wake.clear()
            if live.reached != self._ledger.reached:
                is_quiet = False
                self._learn_page()
                live.note_progress(live.reached.position)
            else:
                live.note_progress(END)
                self.is_level.set()
                is_quiet = self._stopping.is_set() or not self._wake.wait(QUIET_SECONDS if self.has_work else 1)
        self._end_traces_at_break()
        if self._last_save:
            self._save()

    def _end_traces_at_break(self) -> None:
        if any(mark.position == self._live.reached.position for mark in self._ledger.breaks):
            with self._live.lock:
                self._live.end_traces()

    def _learn_page(self) -> None:
        live, ledger, start = self._live, self._ledger, self._live.reached
        end = ledger.reached
        end = min([end, *(mark for mark in ledger.breaks if mark.position > start.position)])
        self._end_traces_at_break()
        page = patiently(lambda: next(self._log.pages(start.position, end.position), []), self._stopping.is_set)
        with live.lock:
            try:
                if (trimmed := ledger.trimmed).position > start.position:  # it fell further behind than the log is kept
                    live.pass_over(trimmed.rows - start.rows)
                    live.reached = trimmed
                    return
                self._decoder.plan = live.plan
                for stretch in stretches(page):
                    self._learn_stretch(stretch)
                reached = live.reached
                if not page or reached.position == end.position:
                    if reached.size != end.size:  # someone removed entries that the shard had read
                        live.pass_over(end.rows - reached.rows)
                    reached = end
                live.reached = reached
            except BaseException:
                live.model = None  # it is part way through the page, and no publisher may see that
                raise

    def _learn_stretch(self, stretch: Sequence[Entry]) -> None:
        live, start, before = self._live, self._live.reached, self._decoder.rows
        live.begin(stretch)
        for decoded in self._decoder.decode(stretch):
            live.note_writers(decoded.writers())
            self._learn(decoded.batch, decoded.salts)
        rows = start.rows + self._decoder.rows - before
        live.reached = Mark(Position.parse(stretch[-1][0]), start.size + size_of(stretch), rows)

    def _learn(self, batch: Transitions, salts: Array) -> None:
        if not self._live.runs_user_code:
            return self._live.learn(batch, salts, self._until_it_passes)
        done = 0
        while done < len(batch):  # in parts, so that a slow function is not taken for one that hangs
            part, began = batch[done : done + self._call_rows], time.monotonic()
            self._live.learn(part, salts[done:], self._until_it_passes)
            fitting = int(len(part) * CALL_SECONDS / max(time.monotonic() - began, 1e-6))
            self._call_rows = max(1, min(fitting, 4 * self._call_rows, 2**20))
            done += len(part)
        return None

    def _until_it_passes(self, work: Callable[[], None]) -> None:
        """An error in the user's code changes nothing, so the same rows can be tried again."""
        for pause in pauses(0.01, LONGEST_RETRY_SECONDS):
            if self._stopping.is_set() and not self._last_save:
                break
            try:
                self._timed(work)
                return self._live.note_progress(None)
            except UserCodeError as error:
                self._live.note_stall(error)
            if self._stopping.wait(pause):
                break
        raise UnavailableError("the learner is stopping")

    def _timed(self, work: Callable[[], Result]) -> Result:
        self._call_began = time.monotonic() if self._live.runs_user_code else None
        try:
            return work()
        finally:
            self._call_began = None

    def _save(self) -> None:
        live, before, began = self._live, self._bookmark, time.monotonic()
        if live.reached != before.reached or live.is_unsettled or live.wants_restart:
            new: NewBlobs = []
            full = outgrown(before.sequences)
            numbers = self._numbering.checkpoint(None if full else before.reached.position)
            bookmark = Bookmark(live.reached, extended(before.sequences, full, numbers, new), time.time())
            live.save(bookmark, new)
            self._bookmark, self._save_seconds = bookmark, time.monotonic() - began
            self._saved_at = time.monotonic()
