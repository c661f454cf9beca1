"""What a checkpoint consists of, and reading models back from one."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from tdstream.data.archive import unpack
from tdstream.errors import FormatError
from tdstream.service.progress import Progress
from tdstream.store.checkpoints import Checkpoints, Commit
from tdstream.store.chunks import Blob

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

FORMAT = 1
_LISTED_BYTES = 64  # about what naming one more blob adds to a manifest

Chain = list[Blob]  # a base, then its deltas in order


def outgrown(chain: Chain) -> bool:
    """Whether to write a new base: the deltas, and listing them in every manifest, have cost as much as one."""
    return not chain or sum(blob.size for blob in chain[1:]) + _LISTED_BYTES * len(chain) ** 2 // 2 >= chain[0].size


@dataclass
class SavedModel:
    chain: Chain = field(default_factory=list)
    missed: int = 0  # rows that had left the log before the model was added
    skipped: int = 0
    skip_reason: str | None = None
    transitions: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    stopped: str | None = None


@dataclass
class Manifest:
    progress: Progress = field(default_factory=Progress)
    sequences: Chain = field(default_factory=list)
    models: dict[str, SavedModel] = field(default_factory=dict)  # by model id
    number: int = 0
    time: float = 0.0
    written_bytes: int = 0
    rate: float = 0.0
    writers: int = 0

    def blobs(self) -> list[Blob]:
        return [*self.sequences, *(blob for model in self.models.values() for blob in model.chain)]

    def commit(self, commit_id: str, previous: str, new: list[tuple[Blob, bytes]], learned_bytes: int) -> Commit:
        progress = self.progress
        where = (progress.position, progress.seen, progress.trimmed.position)
        return Commit(commit_id, previous, self.to_json(), new, self.blobs(), *where, learned_bytes)

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @staticmethod
    def from_json(stored: dict[str, Any] | None) -> Manifest:
        if stored is None:
            return Manifest()
        fields = dict(stored)
        if (version := fields.pop("format")) > FORMAT:
            raise FormatError(f"the checkpoint has format {version}, from a later release; upgrade tdstream")
        saved = {key: SavedModel(**each | {"chain": _chain(each["chain"])}) for key, each in fields["models"].items()}
        fields.update(progress=Progress.from_json(fields["progress"]), sequences=_chain(fields["sequences"]))
        fields.update(models=saved)
        return Manifest(**fields)


def latest_manifest(checkpoints: Checkpoints) -> Manifest:
    return Manifest.from_json(checkpoints.latest()[1])


def restore_model(model: Model, checkpoints: Checkpoints, blobs: Chain) -> None:
    for blob in blobs:
        model.restore(unpack(checkpoints.chunks.read(blob)))


def _chain(stored: list[list[Any]]) -> Chain:
    return [Blob(*blob) for blob in stored]
