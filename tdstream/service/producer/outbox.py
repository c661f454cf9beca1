"""Rows on their way to the server. A thread sends them, so that the producer and the network work at once.

Ctrl-C or a signal handler can stop a caller between any two steps. So a caller takes no lock, and hands over its rows
by one append to a list. Only the sender removes them, and only once the server has acknowledged them.
"""

import logging
import threading
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from tdstream.data.packer import RowPacker
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import DeadlineError, ServiceError, UnavailableError
from tdstream.jit.interrupts import is_main_thread
from tdstream.service.entries import wire
from tdstream.service.producer import exits
from tdstream.service.producer.delivery import BacklogError, Delivery, Gate
from tdstream.service.retry import after, patiently
from tdstream.store.shard import Shard

log = logging.getLogger(__name__)

LINGER_SECONDS = 0.05
IDLE_SECONDS = 1.0
FRAME_NUMBERS = 2**15  # rows are gathered up to about this size, because each frame has a fixed cost
ENTRY_BYTES = 2**20
QUEUE_BYTES = 4 * 2**20


class _Flush:
    """Stands in the queue behind the rows that someone waits for."""

    done = False


class _Parcel(NamedTuple):
    """The first `items` of the queue as one entry."""

    payload: bytes
    items: int
    rows: int
    size: int  # as counted in `_put_bytes`


class Outbox:
    def __init__(self, shard: Shard, schema: Schema, backlog_bytes: int, timeout: float, name: str | None) -> None:
        self.timeout = timeout
        self.closed = False
        self._named = schema.named
        labels = len(schema.named.label_places) if schema.named else 0  # which count twice, for their texts
        self.frame_rows = max(1, FRAME_NUMBERS // (schema.width + labels + (schema.signals or 1)))
        self._row_bytes = 8 * (2 * schema.width + (schema.signals or 1) + 1)  # roughly
        self._unpack = RowPacker(schema).unpack
        self._shard, self._backlog_bytes, self._name = shard, backlog_bytes, name
        self.reset()
        exits.watch(self)

    def reset(self) -> None:
        """Also runs in a forked child, which must not send its parent's rows or use its parent's numbers."""
        self.acknowledged = 0
        self._queue: list[Any] = []  # packed rows, raw ones, small batches, frames and flushes
        self._put_bytes = self._sent_bytes = 0  # of batches and frames
        self._rows_to_frame = self.frame_rows
        self._sending = threading.Lock()  # held by the sender for as long as it runs
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._waiting: list[SimpleQueue[None]] = []
        self._delivery = Delivery(Gate(self._shard, self._backlog_bytes), self._name)
        self._parcel: _Parcel | None = None
        self._started = self._progressed = time.monotonic()
        self._patience = self.timeout  # of the caller that started the sender
        self._trouble: Exception | None = None

    @property
    def unsent(self) -> int:
        return sum(map(_rows_in, self._queue[:]))

    def put_row(self, row: bytes) -> None:
        self._queue.append(row)
        self._rows_to_frame -= 1
        if self._rows_to_frame <= 0 or not self._sending.locked():
            self._hand_over()

    def put_raw(self, item: tuple[Any, ...]) -> None:
        """Rows that the sender converts, many at once, which costs a simulator's loop far less than packing each.

        The tuple is `(build, rows, *cells)`. Given a list of its tuples, `build` gives a checked batch and never fails.
        """
        if self.closed:
            raise ServiceError("the writer is closed")
        self._queue.append(item)
        self._put_bytes += item[1] * self._row_bytes
        self._rows_to_frame -= item[1]
        if self._rows_to_frame <= 0 or not self._sending.locked():
            self._hand_over()

    def put_batch(self, batch: Transitions) -> None:
        self._queue.append(batch)
        self._put_bytes += self._size_of(batch)
        self._rows_to_frame -= len(batch)
        self._hand_over()

    def put_frames(self, frames: Iterator[wire.Frame]) -> None:
        """A frame at a time, so that memory stays bounded however many there are, unless the wait fails."""
        failure = None
        for frame in frames:
            self._queue.append(frame)
            self._put_bytes += self._size_of(frame)
            self._rows_to_frame = 0
            try:
                if not failure:
                    self._hand_over()
            except ServiceError as error:
                failure = error
        if failure:
            raise failure

    def flush(self, timeout: float | None = None) -> None:
        if self._queue:
            self._queue.append(flush := _Flush())
            self._wake.put(None)
            self._wait(lambda: flush.done, timeout)

    def close(self, timeout: float | None = None) -> None:
        self.flush(timeout)
        self.closed = True
        self._wake.put(None)
        exits.unwatch()

    def stop_gathering(self) -> None:
        """Makes every call look whether it is the last moment."""
        self.frame_rows = self._rows_to_frame = 1

    def _hand_over(self) -> None:
        if self._rows_to_frame <= 0:
            self._rows_to_frame = self.frame_rows
            self._wake.put(None)
        if exits.is_last_moment():
            self.flush()
        elif not (self._sending.locked() and self._has_room()):
            self._wait(self._has_room)

    def _has_room(self) -> bool:
        return self._put_bytes - self._sent_bytes + len(self._queue) * self._row_bytes <= QUEUE_BYTES

    def _wait(self, done: Callable[[], bool], timeout: float | None = None) -> None:
        """Until `done`, for as long as the server keeps taking entries. It starts the sender if need be."""
        began, timeout = time.monotonic(), self.timeout if timeout is None else timeout
        progress: SimpleQueue[None] = SimpleQueue()
        try:
            self._waiting.append(progress)
            while True:
                if self._queue and not self._sending.locked():
                    self._start(timeout)
                if done():
                    return
                if (left := max(began, self._progressed) + timeout - time.monotonic()) <= 0:
                    raise DeadlineError(
                        f"nothing could be sent for {timeout:g} s: {self._trouble or 'the server does not answer'}. "
                        "The writer still holds its unsent rows, and flush() waits for them again"
                    )
                with suppress(Empty):
                    progress.get(timeout=min(left, 1))
        finally:
            with suppress(ValueError):
                self._waiting.remove(progress)

    def _start(self, timeout: float) -> None:
        trouble, self._trouble = self._trouble, None
        if trouble and not isinstance(trouble, UnavailableError):
            raise trouble
        self._started, self._patience = time.monotonic(), timeout
        if is_main_thread() and exits.program_has_ended():
            return self._send()
        exits.watch(self)  # again, for a forked child or a writer that was opened on another thread
        try:
            # Not a daemon: a program that ends without closing its writer still delivers its rows.
            threading.Thread(target=self._send, name="tdstream-writer", daemon=False).start()
        except RuntimeError:  # from 3.12 on, Python starts no threads while it shuts down
            self._send()

    def _send(self) -> None:
        # A caller that found the lock held has left its rows to this thread, so look again after letting go.
        while self._queue and self._sending.acquire(blocking=False):
            try:
                self._send_until_idle()
            except Exception as error:
                self._trouble = error
                log.error("a writer has stopped with %d rows unsent: %s", self.unsent, error)
                return
            finally:
                self._sending.release()
                self._tell_waiting()

    def _send_until_idle(self) -> None:
        is_idle = after(IDLE_SECONDS)
        while self._queue or not (self.closed or is_idle() or exits.program_has_ended()):
            with suppress(Empty):
                self._wake.get(timeout=LINGER_SECONDS)
                while True:
                    self._wake.get_nowait()
            due = len(self._queue)  # later rows wait for company
            while due > 0:
                due -= self._send_parcel()
                is_idle = after(IDLE_SECONDS)

    def _send_parcel(self) -> int:
        """An entry that was not acknowledged goes again exactly as it was. Returns the items that it held."""
        parcel = self._parcel = self._parcel or self._next_parcel(max(1, ENTRY_BYTES // self._row_bytes))
        last, *following = self._queue[parcel.items - 1 : parcel.items + 1]
        if parcel.payload:
            is_midstream = _rows_in(last) and any(map(_rows_in, following))
            patiently(partial(self._attempt, parcel.payload, confirm=not is_midstream), self._is_abandoned)
        self.acknowledged += parcel.rows
        del self._queue[: parcel.items]
        self._sent_bytes += parcel.size
        self._parcel, self._trouble, self._progressed = None, None, time.monotonic()
        if isinstance(last, _Flush):
            last.done = True
        self._tell_waiting()
        return parcel.items

    def _next_parcel(self, most_items: int) -> _Parcel:
        """About `ENTRY_BYTES` of the queue, and no further than a flush."""
        parts: list[Any] = []
        items = size = 0
        for kind, group in groupby(self._queue[:most_items], type):
            if kind is _Flush or size >= ENTRY_BYTES:
                items += kind is _Flush and size < ENTRY_BYTES
                break
            if kind is bytes:
                parts.append(self._unpack(rows := list(group)))
                items += len(rows)
                continue
            if kind is tuple:
                raw = list(group)
                counts = list(accumulate(map(itemgetter(1), raw)))
                del raw[bisect_left(counts, (ENTRY_BYTES - size) / self._row_bytes) + 1 :]
                items, size = items + len(raw), size + counts[len(raw) - 1] * self._row_bytes
                parts += _built(raw)
                continue
            while size < ENTRY_BYTES and (part := next(group, None)) is not None:
                parts.append(part)
                items, size = items + 1, size + self._size_of(part)
        frames: list[Any] = []
        for kind, group in groupby(parts, type):
            alike = list(group)
            frames += wire.frames(Transitions.concatenate(alike), self._named) if kind is Transitions else alike
        payload = b"".join(frame.data for frame in frames)
        if len(payload) > wire.MOST_ENTRY_BYTES and items > 1:  # by the texts of long labels
            return self._next_parcel(items // 2)
        return _Parcel(payload, items, sum(frame.rows for frame in frames), size)

    def _size_of(self, part: Transitions | wire.Frame) -> int:
        return len(part.data) if isinstance(part, wire.Frame) else len(part) * self._row_bytes

    def _attempt(self, payload: bytes, confirm: bool) -> None:
        try:
            try:
                self._delivery.attempt(payload, confirm)
            except BacklogError:
                if not (exits.is_pressed() or self._is_abandoned()):
                    raise
                self._delivery.attempt(payload, confirm, past_cap=True)  # the cap is not worth losing rows for
        except UnavailableError as error:
            self._trouble = error
            raise

    def _is_abandoned(self) -> bool:
        """Only once the program has ended: until then the rows may yet get through."""
        return exits.program_has_ended() and time.monotonic() - max(self._started, self._progressed) > self._patience

    def _tell_waiting(self) -> None:
        for progress in self._waiting[:]:
            progress.put(None)


def _built(raw: list[tuple[Any, ...]]) -> list[Transitions]:
    """Each `build` has lanes of its own, so its rows may overtake another's."""
    by_build = defaultdict[Any, list[Any]](list)
    for build, items in groupby(raw, itemgetter(0)):
        by_build[build] += items
    return [batch for build, items in by_build.items() if len(batch := build(items))]


def _rows_in(item: Any) -> int:
    if type(item) is tuple:
        return int(item[1])
    return len(item) if isinstance(item, Transitions) else getattr(item, "rows", isinstance(item, bytes))
