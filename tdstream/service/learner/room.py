"""How much of its log a shard retains: what the spec says, unless the server is short of memory."""

from tdstream.service.manifest import MARKS
from tdstream.service.plan import MEGABYTE, Plan
from tdstream.service.retry import after
from tdstream.store import settings
from tdstream.store.log import PAGE_BYTES
from tdstream.store.shard import Shard

FULLEST = 0.6  # of the server's memory. The rest is for the backlog, for checkpoints and for its own buffers
LEAST = 1 / 16  # of it, which a stream may retain until the server is really full: LSPI and designs need rows
NEARLY_FULL = 0.9
MEASURE_SECONDS, PROBE_SECONDS = 0.25, 10.0
RESTARTS = 4  # in what is retained
SMALLEST_PAGE_BYTES = 2**16
SMALLEST_RESTARTS_BUDGET = 64 * MEGABYTE


class Room:
    def __init__(self, shard: Shard) -> None:
        self.retain_bytes = self.restarts_budget = 0
        self._is_old, self._measured_size = after(0), 0
        self._shard = shard
        self._probed_bytes, self._may_probe = 0, after(0)
        self._halved: int | None = None  # since the server was last found full

    def is_due(self, reached_size: int) -> bool:
        """By size too, since a quick writer can fill a small server between two measures by the clock."""
        return self._is_old() or 0 < self.restart_bytes <= reached_size - self._measured_size

    def measure(self, plan: Plan, kept_bytes: int, reached_size: int) -> None:
        """Each shard takes its part of what is spare, or gives back its part of the excess."""
        allowed, self._is_old, self._measured_size = plan.retain_bytes, after(MEASURE_SECONDS), reached_size
        memory = settings.memory(self._shard) if allowed else None
        if memory:
            spare = int(FULLEST * memory[1] - memory[0])
            fitting = (kept_bytes * len(plan.shards) + spare) * (RESTARTS - 1) // RESTARTS  # the slack must fit too
            allowed = max(int(LEAST * memory[1]), fitting) // len(plan.shards)
        if memory and spare > 0:
            self._halved = None
        elif allowed and kept_bytes and (not memory or memory[0] > NEARLY_FULL * memory[1] - settings.PROBE_BYTES):
            self._probe(kept_bytes)
        self.retain_bytes = min(plan.retain_bytes, allowed, allowed if self._halved is None else self._halved)
        is_ample = self.retain_bytes == plan.retain_bytes
        self.restarts_budget = max(self.retain_bytes, SMALLEST_RESTARTS_BUDGET * is_ample)

    def _probe(self, kept_bytes: int) -> None:
        """Only a refusal shows that a server is full, since it may hide its figures or evict others' keys."""
        if kept_bytes > self._probed_bytes or self._may_probe():
            if is_full := settings.is_full(self._shard):
                self._halved = min(kept_bytes, self.retain_bytes or kept_bytes) // 2
            self._may_probe = after(1 if is_full else PROBE_SECONDS)
        self._probed_bytes = kept_bytes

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
