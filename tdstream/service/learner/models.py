"""One model of one shard, as its learner holds it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tdstream.data.archive import pack
from tdstream.data.transitions import Transitions
from tdstream.errors import DivergedError, InputError
from tdstream.service.entries.decoder import sift
from tdstream.service.manifest import Ledger, NewBlobs, SavedModel, extended, outgrown
from tdstream.service.publishing.solvers import Share
from tdstream.store.log import Position

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

log = logging.getLogger(__name__)


class LiveModel:
    """The shard's thread changes it, holding `lock`. A publisher may ask for its `share`."""

    def __init__(self, name: str, model: Model, saved: SavedModel, ledger: Ledger, lock: threading.Lock) -> None:
        self.name, self.model, self.saved = name, model, saved
        self.changed = not saved.chain
        self._ledger, self._lock = ledger, lock

    def position(self) -> Position:
        return self._ledger.position

    def share(self) -> Share:
        with self._lock:
            return Share.of(self.model.copy(), self.saved, self._ledger)

    def learn(self, batches: Iterable[Transitions]) -> None:
        if self.model.stopped:
            return
        self.changed = True
        try:
            for batch in batches:
                list(sift(batch, self.model.learn_many, self._skip))
        except DivergedError as error:
            log.warning("model %s has stopped: %s", self.name, error)

    def _skip(self, _row: Transitions, error: InputError) -> None:
        reason = str(error.at_row(None))[:300]
        if not self.saved.skipped:
            log.warning("model %s skips rows that it cannot learn; status counts them: %s", self.name, reason)
        self.saved.skipped, self.saved.skip_reason = self.saved.skipped + 1, reason

    def end_traces(self) -> None:
        self.model.end_traces()
        self.changed = True

    def save(self, new: NewBlobs) -> SavedModel:
        if self.changed:
            full, model, saved = outgrown(self.saved.chain), self.model, self.saved
            with self._lock:
                arrays = model.checkpoint(full)
                saved.transitions, saved.counts, saved.stopped = model.transitions, model.counts, model.stopped
            saved.chain, self.changed = extended(saved.chain, full, pack(arrays), new), False
        return self.saved


class RefusedModel:
    """Stands for a model that cannot be built here, so that those who ask for its estimate hear why."""

    def __init__(self, error: Exception, ledger: Ledger) -> None:
        self.error, self._ledger = error, ledger

    def position(self) -> Position:
        return self._ledger.position

    def share(self) -> Share:
        raise self.error.with_traceback(None)
