"""The producer's end of a stream. A thread sends, so that the simulator and the network work at the same time."""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Self

from tdstream.core.buffer import RowBuffer
from tdstream.core.shape import Shape
from tdstream.core.transitions import Transitions
from tdstream.errors import DeadlineError, ServiceError, UnavailableError
from tdstream.service import wire
from tdstream.service.delivery import Delivery, Gate
from tdstream.service.retry import patiently
from tdstream.store.shard import Shard

log = logging.getLogger(__name__)

LINGER_SECONDS = 0.05
ENTRY_BYTES = 2**20
QUEUE_BYTES = 4 * 2**20
BUFFER_NUMBERS = 2**15


class Writer:
    """Rows are checked and copied at once, and count as acknowledged when `flush` or `close` returns.

    A call waits when too much is unsent. After `timeout` seconds with no progress it raises DeadlineError; the writer
    still holds every row, that call's too, and goes on trying. Threads may share a writer if their lanes differ.
    """

    def __init__(self, shard: Shard, shape: Shape, backlog_bytes: int, timeout: float) -> None:
        self.timeout = timeout
        self._shard = shard
        self._shape = shape
        self._backlog_bytes = backlog_bytes
        self._buffer_rows = max(1, BUFFER_NUMBERS // (shape.width + (shape.signals or 1)))
        self._closed = False
        self._start_afresh()
        _WRITERS.add(self)

    def _start_afresh(self) -> None:
        """Also runs in a forked child, which must not send its parent's rows or use its parent's numbers."""
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._delivery = Delivery(Gate(self._shard, self._backlog_bytes))
        self._buffer = RowBuffer(self._shape)
        self._room = 0  # rows that `append` may take before it has more to do
        self._queue: deque[wire.Frame] = deque()
        self._in_flight: list[wire.Frame] = []
        self._queued_bytes = self._accepted = self.acknowledged = 0
        self._sending = False
        self._progressed = time.monotonic()
        self._trouble: Exception | None = None

    @property
    def unsent(self) -> int:
        """Rows that the server has not acknowledged."""
        with self._lock:
            return self._accepted - self.acknowledged + len(self._buffer)

    def append(
        self,
        state: Any,
        reward: Any,
        next_state: Any,
        terminated: Any = False,
        truncated: Any = False,
        trajectory: Any = 0,
        action: Any = None,
        duration: float | None = None,
        ratio: float | None = None,
    ) -> None:
        with self._lock:
            if self._closed:
                raise ServiceError("the writer is closed")
            self._buffer.append(state, reward, next_state, terminated, truncated, trajectory, action, duration, ratio)
            self._room -= 1
            if self._room <= 0:
                if len(self._buffer) >= self._buffer_rows:
                    self._seal()
                self._await(self._has_room)
                self._room = self._buffer_rows - len(self._buffer)

    def extend(self, batch: Transitions) -> None:
        frames = wire.frames(self._shape.check(batch))
        if self._closed:
            raise ServiceError("the writer is closed")
        for frame in frames:
            with self._lock:
                self._seal()
                self._enqueue(frame)
                try:
                    self._await(self._has_room)
                except ServiceError:
                    self._enqueue(*frames)
                    raise

    def flush(self, timeout: float | None = None) -> None:
        """Returns when the server has acknowledged every row so far."""
        with self._lock:
            self._seal()
            target = self._accepted
            self._await(lambda: self.acknowledged >= target, timeout)

    def close(self) -> None:
        self.flush()
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _has_room(self) -> bool:
        return self._queued_bytes <= QUEUE_BYTES

    def _seal(self) -> None:
        if len(self._buffer):
            self._enqueue(*wire.frames(self._buffer.take()))

    def _enqueue(self, *frames: wire.Frame) -> None:
        self._queue += frames
        self._queued_bytes += sum(len(frame.data) for frame in frames)
        self._accepted += sum(frame.rows for frame in frames)
        self._changed.notify_all()

    def _await(self, done: Callable[[], bool], timeout: float | None = None) -> None:
        """Sees that what is unsent is being sent, and waits for `done`. The lock is held."""
        began, timeout = time.monotonic(), self.timeout if timeout is None else timeout
        while True:
            if not self._sending and (self._queued_bytes or len(self._buffer)):
                self._start_sending()
            if done():
                return
            if (left := max(began, self._progressed) + timeout - time.monotonic()) <= 0:
                raise DeadlineError(
                    f"nothing could be sent for {timeout:g} s: {self._trouble or 'the server does not answer'}. "
                    f"The writer still holds {self._accepted - self.acknowledged:,} rows; flush() sends them"
                )
            self._changed.wait(min(left, 60))

    def _start_sending(self) -> None:
        trouble, self._trouble = self._trouble, None
        if trouble and not isinstance(trouble, UnavailableError):
            raise trouble
        self._sending, self._progressed = True, time.monotonic()
        # Not a daemon: a program that ends without closing its writer still delivers its rows.
        threading.Thread(target=self._send_until_idle, name="tdstream-writer", daemon=False).start()

    def _send_until_idle(self) -> None:
        try:
            while frames := self._next_entry():
                payload = b"".join(frame.data for frame in frames)
                patiently(lambda: self._attempt(payload), self._is_abandoned)  # noqa: B023
                self._acknowledge(frames)
        except Exception as error:
            log.error("%d rows for %s are unsent: %s", self.unsent, self._shard.stream, error)
            with self._lock:
                self._trouble = error
                self._stop_sending()

    def _next_entry(self) -> list[wire.Frame]:
        with self._lock:
            if not self._in_flight:
                self._changed.wait_for(lambda: self._queue or self._closed, LINGER_SECONDS)
                if not self._queue:
                    self._seal()
                size = 0
                while self._queue and (not size or size + len(self._queue[0].data) <= ENTRY_BYTES):
                    size += len(self._queue[0].data)
                    self._in_flight.append(self._queue.popleft())
            if not self._in_flight:
                self._stop_sending()
            return list(self._in_flight)

    def _attempt(self, payload: bytes) -> None:
        try:
            self._delivery.attempt(payload)
        except UnavailableError as error:
            self._trouble = error
            raise

    def _is_abandoned(self) -> bool:
        """Only once the program has ended: until then the rows may yet get through."""
        return not threading.main_thread().is_alive() and time.monotonic() - self._progressed > self.timeout

    def _acknowledge(self, frames: list[wire.Frame]) -> None:
        with self._lock:
            self._queued_bytes -= sum(len(frame.data) for frame in frames)
            self.acknowledged += sum(frame.rows for frame in frames)
            self._in_flight, self._trouble, self._progressed = [], None, time.monotonic()
            self._changed.notify_all()

    def _stop_sending(self) -> None:
        self._sending, self._room = False, 0
        self._changed.notify_all()


_WRITERS: weakref.WeakSet[Writer] = weakref.WeakSet()


def _after_fork() -> None:
    for writer in _WRITERS:
        writer._start_afresh()


os.register_at_fork(after_in_child=_after_fork)
