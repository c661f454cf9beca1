"""Frames on their way to the server. A thread sends them, so that the producer and the network work at once."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from tdstream.errors import DeadlineError, UnavailableError
from tdstream.service.entries.wire import Frame
from tdstream.service.producer.delivery import Delivery
from tdstream.service.retry import patiently

log = logging.getLogger(__name__)

LINGER_SECONDS = 0.05
ENTRY_BYTES = 2**20
QUEUE_BYTES = 4 * 2**20


class Outbox:
    """Callers hold `lock`. With nothing to send for `LINGER_SECONDS` the thread calls `collect` for loose rows, and
    ends if there are none; `wait` starts it again."""

    def __init__(self, delivery: Delivery, collect: Callable[[], Iterable[Frame]], timeout: float) -> None:
        self.lock = threading.Lock()
        self.timeout = timeout
        self.accepted = self.acknowledged = 0
        self.is_sending = False
        self._changed = threading.Condition(self.lock)
        self._delivery = delivery
        self._collect = collect
        self._queue: deque[Frame] = deque()
        self._in_flight: list[Frame] = []
        self._bytes = 0
        self._progressed = time.monotonic()
        self._trouble: Exception | None = None

    def put(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            self._queue.append(frame)
            self._bytes += len(frame.data)
            self.accepted += frame.rows
            self._changed.notify_all()

    def has_room(self) -> bool:
        return self._bytes <= QUEUE_BYTES

    def wait(self, done: Callable[[], bool], timeout: float | None = None) -> None:
        """Until `done`, for as long as the server keeps taking entries."""
        began, timeout = time.monotonic(), self.timeout if timeout is None else timeout
        while True:
            if not self.is_sending:
                self._start()
            if done():
                return
            if (left := max(began, self._progressed) + timeout - time.monotonic()) <= 0:
                raise DeadlineError(
                    f"nothing could be sent for {timeout:g} s: {self._trouble or 'the server does not answer'}. "
                    "The writer still holds its unsent rows, and flush() waits for them again"
                )
            self._changed.wait(min(left, 60))

    def _start(self) -> None:
        trouble, self._trouble = self._trouble, None
        if trouble and not isinstance(trouble, UnavailableError):
            raise trouble
        # Not a daemon: a program that ends without closing its writer still delivers its rows.
        threading.Thread(target=self._send_until_idle, name="tdstream-writer", daemon=False).start()
        self.is_sending, self._progressed = True, time.monotonic()

    def _send_until_idle(self) -> None:
        try:
            while payload := self._next_entry():
                patiently(partial(self._attempt, payload), self._is_abandoned)
                self._acknowledge()
        except Exception as error:
            with self.lock:
                self.put(self._collect())
                self._trouble, self.is_sending = error, False
                self._changed.notify_all()
                log.error("a writer has stopped with %d rows unsent: %s", self.accepted - self.acknowledged, error)

    def _next_entry(self) -> bytes:
        """An entry that was not acknowledged goes again exactly as it was."""
        with self.lock:
            if not self._in_flight:
                if not self._changed.wait_for(lambda: self._queue, LINGER_SECONDS):
                    self.put(self._collect())
                self._fill_entry()
            self.is_sending = bool(self._in_flight)
            parts = [frame.data for frame in self._in_flight]
        return b"".join(parts)

    def _fill_entry(self) -> None:
        size = 0
        while self._queue and (not size or size + len(self._queue[0].data) <= ENTRY_BYTES):
            size += len(self._queue[0].data)
            self._in_flight.append(self._queue.popleft())

    def _attempt(self, payload: bytes) -> None:
        try:
            self._delivery.attempt(payload)
        except UnavailableError as error:
            self._trouble = error
            raise

    def _is_abandoned(self) -> bool:
        """Only once the program has ended: until then the rows may yet get through."""
        return not threading.main_thread().is_alive() and time.monotonic() - self._progressed > self.timeout

    def _acknowledge(self) -> None:
        with self.lock:
            self._bytes -= sum(len(frame.data) for frame in self._in_flight)
            self.acknowledged += sum(frame.rows for frame in self._in_flight)
            self._in_flight, self._trouble, self._progressed = [], None, time.monotonic()
            self._changed.notify_all()
