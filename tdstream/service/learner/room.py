"""How much of its log a shard retains: what the spec says, unless the server is short of memory."""

from tdstream.service.manifest import MARKS
from tdstream.service.plan import MEGABYTE, Plan
from tdstream.service.retry import after
from tdstream.store import settings
from tdstream.store.log import PAGE_BYTES
from tdstream.store.shard import Shard

FULLEST = 0.6  # of the server's memory. The rest is for the backlog, for checkpoints and for its own buffers
MEASURE_SECONDS = 0.25
RESTARTS = 4  # in what is retained
SMALLEST_PAGE_BYTES = 2**16
SMALLEST_RESTARTS_BUDGET = 64 * MEGABYTE


class Room:
    def __init__(self, shard: Shard) -> None:
        self.retain_bytes = self.restarts_budget = 0
        self.is_due = after(0)
        self._shard = shard
        self._probed_at = 0
        self._blind_limit: int | None = None

    def measure(self, plan: Plan, kept_bytes: int) -> None:
        """Each shard that retains anything takes its part of what is spare, or gives back its part of the excess."""
        allowed, self.is_due = plan.retain_bytes, after(MEASURE_SECONDS)
        if allowed and (memory := settings.memory(self._shard)):
            used, limit = memory
            allowed = max(0, kept_bytes + int(FULLEST * limit - used) // len(plan.shards))
        elif allowed:  # the server keeps its figures to itself, so only its refusals tell
            if kept_bytes > self._probed_at and settings.is_full(self._shard):
                self._blind_limit = kept_bytes // 2
            self._probed_at = kept_bytes
            allowed = allowed if self._blind_limit is None else self._blind_limit
        self.retain_bytes = min(plan.retain_bytes, allowed)
        is_ample = self.retain_bytes == plan.retain_bytes
        self.restarts_budget = max(self.retain_bytes, SMALLEST_RESTARTS_BUDGET * is_ample)

    @property
    def page_bytes(self) -> int:
        """The log is trimmed only between pages."""
        step = max(SMALLEST_PAGE_BYTES, self.retain_bytes // MARKS)
        return min(PAGE_BYTES, step) if self.retain_bytes else PAGE_BYTES

    @property
    def restart_bytes(self) -> int:
        """How far apart the saves are that a model keeps; 0 for none."""
        return self.retain_bytes and max(self.retain_bytes // RESTARTS, SMALLEST_PAGE_BYTES)

    @property
    def slack_bytes(self) -> int:
        """How much more may be kept, so that the log begins at such a save."""
        return self.retain_bytes // (RESTARTS - 1)
