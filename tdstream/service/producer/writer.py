"""The producer's end of a stream."""

import os
import weakref
from collections.abc import Iterable
from typing import Any, Self

from tdstream.data.packer import RowPacker
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import ServiceError
from tdstream.service.entries import wire
from tdstream.service.producer.delivery import Delivery, Gate
from tdstream.service.producer.outbox import Outbox
from tdstream.store.shard import Shard

LOOSE_NUMBERS = 2**15  # rows are gathered up to about this size, because each frame has a fixed cost


class Writer:
    """Rows are checked and copied at once, and count as acknowledged when `flush` or `close` returns.

    A call waits when too much is unsent. After `timeout` seconds with no progress it raises DeadlineError; the writer
    still holds every row, that call's too, and goes on trying. Threads may share a writer if their lanes differ.
    """

    def __init__(self, shard: Shard, schema: Schema, backlog_bytes: int, timeout: float) -> None:
        self._shard = shard
        self._schema = schema
        self._backlog_bytes = backlog_bytes
        self._most_loose = max(1, LOOSE_NUMBERS // (schema.width + (schema.signals or 1)))
        self._packer = RowPacker(schema)
        self._closed = False
        self._start_afresh(timeout)
        _WRITERS.add(self)

    def _start_afresh(self, timeout: float) -> None:
        """Also runs in a forked child, which must not send its parent's rows or use its parent's numbers."""
        self._outbox = Outbox(Delivery(Gate(self._shard, self._backlog_bytes)), self._take_loose, timeout)
        self._batches: list[Transitions] = []
        self._rows: list[bytes] = []  # they come after those of `_batches`
        self._loose = 0

    @property
    def acknowledged(self) -> int:
        """Rows that the server has taken."""
        return self._outbox.acknowledged

    @property
    def unsent(self) -> int:
        with self._outbox.lock:
            return self._outbox.accepted - self._outbox.acknowledged + self._loose

    def append(
        self, state: Any, reward: Any, next_state: Any, terminated: Any = False, *more: Any, **named: Any
    ) -> None:
        with self._outbox.lock:
            if self._closed:
                raise ServiceError("the writer is closed")
            self._rows.append(self._packer.pack(state, reward, next_state, terminated, more, named))
            self._loose += 1
            if self._loose >= self._most_loose or not self._outbox.is_sending:
                self._hand_over()

    def extend(self, batch: Transitions) -> None:
        if self._closed:
            raise ServiceError("the writer is closed")
        checked = self._schema.check(batch)
        if len(checked) > self._most_loose // 2:
            self._send_large(checked)
        elif len(checked):
            copied = _copied(checked)
            with self._outbox.lock:
                self._close_buffer()
                self._batches.append(copied)
                self._loose += len(copied)
                self._hand_over()

    def flush(self, timeout: float | None = None) -> None:
        """Returns when the server has acknowledged every row so far."""
        outbox = self._outbox
        with outbox.lock:
            outbox.put(self._take_loose())
            if (target := outbox.accepted) > outbox.acknowledged:
                outbox.wait(lambda: outbox.acknowledged >= target, timeout)

    def close(self, timeout: float | None = None) -> None:
        self.flush(timeout)
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send_large(self, batch: Transitions) -> None:
        """A frame at a time, so that memory stays bounded however large the batch."""
        frames = wire.frames(batch)
        for frame in frames:
            with self._outbox.lock:
                self._outbox.put([*self._take_loose(), frame])
                try:
                    self._outbox.wait(self._outbox.has_room)
                except ServiceError:
                    self._outbox.put(frames)
                    raise

    def _hand_over(self) -> None:
        if self._loose >= self._most_loose:
            self._outbox.put(self._take_loose())
        self._outbox.wait(self._outbox.has_room)

    def _close_buffer(self) -> None:
        if self._rows:
            self._batches.append(self._packer.unpack(self._rows))
            self._rows = []

    def _take_loose(self) -> Iterable[wire.Frame]:
        self._close_buffer()
        batches, self._batches, self._loose = self._batches, [], 0
        return wire.frames(Transitions.concatenate(batches)) if batches else ()


def _copied(batch: Transitions) -> Transitions:
    copied = batch[:]
    for name, column in batch.columns().items():
        setattr(copied, name, column.copy())
    return copied


_WRITERS: weakref.WeakSet[Writer] = weakref.WeakSet()


def _after_fork() -> None:
    for writer in _WRITERS:
        writer._start_afresh(writer._outbox.timeout)


os.register_at_fork(after_in_child=_after_fork)
