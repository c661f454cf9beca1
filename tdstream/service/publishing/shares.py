"""Each shard's share of a model, and their sum."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING

from tdstream.errors import FormatError
from tdstream.service.manifest import Chain, Manifest, SavedModel, latest_manifest, restore_model
from tdstream.service.plan import Plan
from tdstream.service.progress import Progress
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.log import Position
from tdstream.store.shard import Shard

if TYPE_CHECKING:
    from tdstream.estimators.model import Model


@dataclass(frozen=True)
class Share:
    """Empty where the shard has not taken up the model yet."""

    model: Model | None = None
    position: Position = field(default_factory=Position)
    missed: int = 0
    skipped: int = 0
    lost_entries: int = 0

    @staticmethod
    def of(model: Model, saved: SavedModel, progress: Progress) -> Share:
        return Share(model, progress.position, saved.missed, saved.skipped, progress.lost_entries)


class Mirror:
    """A copy of one shard's model that follows its checkpoints, reading only the new deltas."""

    def __init__(self, plan: Plan, shard: Shard, name: str) -> None:
        self._plan = plan
        self._checkpoints = Checkpoints(shard)
        self._name = name
        self._id = plan.record.models[name].id
        self._model: Model | None = None
        self._chain: Chain = []

    def position(self) -> Position:
        manifest = latest_manifest(self._checkpoints)
        return manifest.progress.position if self._id in manifest.models else Position()

    def share(self) -> Share:
        manifest = latest_manifest(self._checkpoints)
        while True:
            try:
                return self._follow(manifest)
            except FormatError:  # damage, unless a later commit has swept what we were reading
                stale, manifest = manifest, latest_manifest(self._checkpoints)
                if manifest.number == stale.number:
                    raise

    def _follow(self, manifest: Manifest) -> Share:
        if not (saved := manifest.models.get(self._id)):
            return Share()
        model, self._model = self._model, None  # a failure part way leaves nothing to build on
        if model is None or saved.chain[: len(self._chain)] != self._chain:
            model, self._chain = self._plan.spec.build(self._name), []
        restore_model(model, self._checkpoints, saved.chain[len(self._chain) :])
        self._model, self._chain = model, saved.chain
        return Share.of(model, saved, manifest.progress)


def summed(plan: Plan, name: str, shares: Sequence[Share]) -> Model:
    models = [share.model for share in shares if share.model is not None]
    return reduce(operator.add, models) if models else plan.spec.build(name)
