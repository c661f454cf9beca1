"""The producer's end of a stream."""

from collections.abc import Callable
from typing import Any, Self

from tdstream.data.packer import RowPacker
from tdstream.data.transitions import Transitions
from tdstream.errors import ServiceError
from tdstream.service.entries import wire
from tdstream.service.plan import Plan
from tdstream.service.producer.outbox import Outbox


class Writer:
    """Rows are checked and copied at once, and count as acknowledged when `flush` or `close` returns.

    A call waits when too much is unsent. After `timeout` seconds with no progress it raises DeadlineError; the writer
    still holds every row, that call's too, and goes on trying. Threads may share a writer if their lanes differ.
    """

    def __init__(self, plan: Plan, shard: int, timeout: float, name: str | None) -> None:
        self.spec, self._schema, self._bounds = plan.spec, plan.spec.schema, plan.spec.limits
        self.outbox = Outbox(plan.shards[shard], self._schema, plan.backlog_bytes, timeout, name)
        pack, check = RowPacker(self._schema).pack, self._bounds.check_packed
        self._pack: Callable[..., bytes] = (lambda *row: check(pack(*row))) if self._bounds else pack

    @property
    def acknowledged(self) -> int:
        """Rows that the server has taken."""
        return self.outbox.acknowledged

    @property
    def unsent(self) -> int:
        """Rows that were given, and that the server has not taken yet."""
        return self.outbox.unsent

    def append(
        self, state: Any, reward: Any, next_state: Any, terminated: Any = False, *more: Any, **named: Any
    ) -> None:
        """Adds one row. The optional columns of `Transitions` may follow, by position or by name."""
        if self.outbox.closed:
            raise ServiceError("the writer is closed")
        self.outbox.put_row(self._pack(state, reward, next_state, terminated, more, named))

    def extend(self, batch: Transitions) -> None:
        """Adds a batch of any size."""
        if self.outbox.closed:
            raise ServiceError("the writer is closed")
        checked = self.check(batch)
        if len(checked) > self.outbox.frame_rows // 2:
            self.outbox.put_frames(wire.frames(checked, self._schema.named))
        elif len(checked):
            for name, column in checked.columns().items():
                setattr(checked, name, column.copy())
            self.outbox.put_batch(checked)

    def check(self, batch: Transitions) -> Transitions:
        """The batch in normal form, or the InputError with which `extend` would refuse it."""
        return self._bounds.check(self._schema.check(batch))

    def flush(self, timeout: float | None = None) -> None:
        """Returns when the server has acknowledged every row so far."""
        self.outbox.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flushes, and refuses any more rows."""
        self.outbox.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
