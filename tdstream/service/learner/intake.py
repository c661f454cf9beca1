"""Reads one shard into its models, notices what the log has lost, and commits."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tdstream.errors import FormatError, SpecError, UnavailableError, UntrustedCodeError
from tdstream.service.learner.state import ShardState
from tdstream.service.plan import Plan
from tdstream.service.progress import MARKS
from tdstream.service.retry import patiently
from tdstream.store.checkpoints import Checkpoints, Commit
from tdstream.store.leases import Lease
from tdstream.store.log import PAGE_BYTES, Entry, Log, Position, Request, View
from tdstream.store.server import FencedError, RolledBackError

COMMIT_SECONDS = 1.0
QUIET_SECONDS = 0.05  # a pause in the traffic this long brings a commit forward
IDLE_SECONDS = 0.5
WORK_PER_COMMIT = 5  # committing takes at most about one part in this many of the time
SMALLEST_PAGE_BYTES = 2**16


class Footprint(NamedTuple):
    """What a learner knows the server to have had, by which it can tell a rollback when it comes back."""

    added: int
    checkpoints: int


class Intake:
    """Raises FencedError when the lease is lost and RolledBackError when the server is; then it must be dropped.

    `give_up` says when to stop waiting for a server that is away.
    """

    def __init__(self, plan: Plan, lease: Lease, give_up: Callable[[], bool]) -> None:
        self.plan = plan
        self.refused: dict[str, Exception] = {}  # by id, the models added lately that cannot be built here
        self._lease = lease
        self._give_up = give_up
        self._log = Log(lease.shard)
        self._checkpoints = Checkpoints(lease.shard)
        self._view = self._log.look()
        self._committed_at = time.monotonic()
        self._commit_seconds = 0.0
        self.state = self._load()
        self._landed = self.state.manifest.number

    def footprint(self) -> Footprint:
        return Footprint(max(self._view.added, self.state.progress.seen), self._landed)

    def _load(self) -> ShardState:
        try:
            return ShardState(self.plan, self._checkpoints)
        except FormatError as error:
            self._check_lease(self._log.look())  # a successor's commit also makes chunks vanish
            raise FormatError(
                f"the checkpoint of {self.plan.record.name}, shard {self._lease.shard.index}, cannot be loaded: "
                f"{error}. It was left as it is; restore a backup, remove the model, or delete the stream"
            ) from None

    def begin(self, earlier: Footprint | None) -> None:
        """Squares the checkpoint with the log, and with what this learner knew of the shard before."""
        progress, view = self.state.progress, self._view
        unread = max(progress.seen, earlier.added if earlier else 0) - view.added
        if unread > 0 or (earlier and earlier.checkpoints > self._landed):
            progress.note_rollback(max(0, unread))
            self.state.changed = True
        while view.added < progress.seen or view.newest < progress.position:
            unlearned = sum(map(len, self._log.pages(progress.position, view.newest)))
            self._log.align(self._lease.token, view, progress.position, max(view.length, progress.seen + unlearned))
            view = self._log.look()
        self._view = view
        self.adopt(self.plan)
        for error in self.refused.values():
            raise error  # at the start there is time to mend it before the log is trimmed

    def adopt(self, plan: Plan) -> None:
        """Takes up added models, from what the log has retained, and drops removed ones."""
        self.plan, wanted, progress = plan, plan.learned_models, self.state.progress
        retention_step = max(SMALLEST_PAGE_BYTES, plan.retain_bytes // MARKS)
        self._log.page_bytes = min(PAGE_BYTES, retention_step) if plan.retain_bytes else PAGE_BYTES
        for model_id in self.state.models.keys() - wanted.keys():
            self.state.remove_model(model_id)
        for model_id in wanted.keys() - self.state.models.keys():
            try:
                self.state.add_model(plan, wanted[model_id], self._retained(progress.trimmed.position))
            except (SpecError, UntrustedCodeError) as error:
                self.refused[model_id] = error

    def _retained(self, after: Position) -> Iterator[list[Entry]]:
        for page in self._log.pages(after, self.state.progress.position):
            if self._give_up():
                raise UnavailableError("stopped while a new model was catching up")
            yield page

    def read(self) -> tuple[int, list[Request]]:
        """Learns the next entries, waiting briefly for some. Returns the rows learned and any new requests."""
        before, progress = self._view, self.state.progress
        seconds = QUIET_SECONDS if self.state.changed else IDLE_SECONDS
        entries, requests = patiently(lambda: self._log.wait(progress.position, seconds), self._give_up)
        view = patiently(self._log.look, self._give_up)
        self._check(view)
        self._view = view
        if (lost := view.added - view.length - progress.seen) > 0:
            self.state.lose(lost)  # what was just read may be among them, so read again
            return 0, requests
        rows = self.state.learn(entries, self.plan.retain_bytes) if entries else 0
        if not entries and before.newest > progress.position:  # the newest entries were deleted
            progress.advance(before.newest, 0, 0, self.plan.retain_bytes)
            self.state.changed = True
        if progress.position == view.newest and view.added > progress.seen:  # some were deleted from the middle
            self.state.lose(view.added - progress.seen)
        self._commit_if_due(quiet=not entries and not requests)
        return rows, requests

    def _check(self, view: View) -> None:
        self._check_lease(view)
        has_shrunk = view.added < self.footprint().added or view.newest < self.state.progress.position
        if has_shrunk or view.commit != self.state.commit_id:
            raise RolledBackError("the server has lost writes")

    def _check_lease(self, view: View) -> None:
        if view.token != self._lease.token:
            raise FencedError("another learner has the shard")

    def _commit_if_due(self, quiet: bool) -> None:
        waited = time.monotonic() - self._committed_at
        affordable = waited >= WORK_PER_COMMIT * self._commit_seconds
        writers_may_wait = self.state.progress.reached.size - self.state.committed.size > self.plan.backlog_bytes // 4
        if writers_may_wait or (affordable and (quiet or waited >= COMMIT_SECONDS)):
            self.commit()

    def commit(self) -> None:
        if not self.state.changed:
            return
        began, previous_time = time.monotonic(), self.state.manifest.time
        commit = self.state.checkpoint()
        preparing = time.monotonic() - began
        self._commit_seconds = preparing + patiently(lambda: self._timed_commit(commit), self._give_up)
        self._committed_at = time.monotonic()
        self._landed = self.state.manifest.number
        self.state.progress.log_news(self.plan.record.name, previous_time)

    def _timed_commit(self, commit: Commit) -> float:
        began = time.monotonic()
        self._checkpoints.commit(self._lease.token, commit)
        return time.monotonic() - began
