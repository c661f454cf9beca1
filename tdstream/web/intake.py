"""How fast a stream's rows have been arriving and being learned, from one reading of its status to the next."""

import time
from collections import deque
from itertools import pairwise
from statistics import fmean

from tdstream.service.admin.status import StreamStatus
from tdstream.service.entries.numbering import ACTIVE_SECONDS

MOST_SAMPLES = 600
RECENT_SECONDS = 5.0


class Intake:
    def __init__(self) -> None:
        self.samples: deque[dict[str, float]] = deque(maxlen=MOST_SAMPLES)
        self._learned = 0
        self._idle_at: float | None = None  # the latest reading with nothing to learn, if none has been learned since

    def note(self, status: StreamStatus, now: float) -> None:
        gained, is_idle = status.transitions - self._learned, not (status.lag_entries and status.learners)
        if not self.samples:
            rate = 0.0 if is_idle else status.rate
        elif gained <= 0:
            rate = 0.0 if is_idle else self.samples[-1]["rate"]  # rows count only at a checkpoint
        elif self._idle_at is None:
            rate = status.rate
        else:  # the learner's own figure is spread over all the time that it was idle
            rate = gained / (now - self._idle_at)
            for sample in self.samples:
                if sample["time"] > self._idle_at:
                    sample["rate"] = rate
        if is_idle or gained > 0:
            self._idle_at = now if is_idle else None
        self._learned = status.transitions
        self.samples.append({"time": now, "rate": rate, "waiting": status.lag_entries})

    @property
    def rate(self) -> float:
        """Transitions a second that have lately been learned."""
        return fmean([sample["rate"] for sample in self._recent()] or [0.0])

    @property
    def arriving(self) -> float | None:
        """Entries a second that have lately joined the backlog, which is all of them while none are learned."""
        if len(recent := self._recent()) < 2:
            return None
        joined = sum(max(0, later["waiting"] - earlier["waiting"]) for earlier, later in pairwise(recent))
        return joined / (recent[-1]["time"] - recent[0]["time"])

    def _recent(self) -> list[dict[str, float]]:
        return [sample for sample in list(self.samples) if sample["time"] > time.time() - RECENT_SECONDS]


def idle_senders(status: StreamStatus) -> list[str]:
    """Their rates only fade, and never reach 0. While entries wait, anyone may have written them."""
    since = time.time() - status.lag_seconds - ACTIVE_SECONDS
    return [sender.name for sender in status.senders if sender.last < since]
