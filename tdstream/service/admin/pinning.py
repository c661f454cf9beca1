"""Keeping the logs as they are while a change is judged by what they hold."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tdstream.errors import ServiceError
from tdstream.service.manifest import Manifest, latest_manifest
from tdstream.service.plan import Plan
from tdstream.service.retry import after
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.log import Log

PIN_SECONDS = 10


class Pin:
    def __init__(self, plan: Plan) -> None:
        self._shards = plan.shards
        self._is_due = after(0)
        self.keep()
        self.manifests = self._read()

    def _read(self) -> list[Manifest]:
        return [latest_manifest(Checkpoints(shard)) for shard in self._shards]

    def keep(self) -> None:
        if self._is_due():
            self.set(PIN_SECONDS)

    def set(self, seconds: int) -> None:
        self._is_due = after(PIN_SECONDS / 10)
        for shard in self._shards:
            Log(shard).pin(seconds)

    def has_held(self) -> bool:
        """It may have lapsed, or been ended by another caller's. If it has not, it now lasts a while longer."""
        self.set(PIN_SECONDS)
        pairs = zip(self.manifests, self._read(), strict=True)
        return all(then.progress.trimmed == now.progress.trimmed for then, now in pairs)


@contextmanager
def pinned(plan: Plan) -> Iterator[Pin]:
    """If the caller dies, the pin lapses by itself."""
    pin = Pin(plan)
    try:
        yield pin
    finally:
        with suppress(ServiceError):
            pin.set(0)
