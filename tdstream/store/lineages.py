"""A model's variants. Each is the model with a design of its own, and has its own statistics under its own id.

They are kept beside the model's estimate, so they go when it does, and writers never read them.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from tdstream.errors import FormatError, UnavailableError
from tdstream.store.server import Argument
from tdstream.store.shard import Shard, model_kind


class SupersededError(UnavailableError):
    """The lineage has moved on since the caller read it."""


@dataclass(frozen=True)
class Variant:
    id: str
    about: dict[str, Any]  # what status says of its design
    revision: int = 0  # the stream's, when it was proposed
    table: str = ""  # a digest of the model's table then; empty for the model's first
    parent: str | None = None  # the variant from whose sums it goes on
    sampled: int = 0  # the millisecond through which its design has seen rows


@dataclass(frozen=True)
class Lineage:
    """It is empty for a model that is just what its spec says."""

    serving: Variant | None = None
    successor: Variant | None = None  # it is catching up
    failure: dict[str, str] | None = None  # why the latest try gave no variant: `error`, `problem` and `lease`
    passed: int = 0  # rows that had left the log before the first design
    seen: int = 0  # rows since those, as of the latest design
    strays: int = 0  # times that the data's range has called for a design, since one last replaced the serving one
    shifted: int = 0  # `seen` when rows of a new kind last called for a design, or 0

    @property
    def variants(self) -> list[str]:
        return [variant.id for variant in (self.serving, self.successor) if variant]

    @property
    def serving_id(self) -> str | None:
        return self.serving.id if self.serving else None

    def to_text(self) -> str:
        fields = {key: value for key, value in asdict(self).items() if key != "shifted" or value}
        return "" if self == Lineage() else json.dumps(fields)

    @classmethod
    def from_text(cls, text: bytes | str | None) -> Self:
        fields = json.loads(text or "{}")
        return cls(**fields | {key: Variant(**fields[key]) for key in ("serving", "successor") if fields.get(key)})


def lineages_of(first: Shard, model_ids: Iterable[str]) -> list[Lineage]:
    return list(map(Lineage.from_text, first.run("lineages", tuple(map(model_kind, model_ids)))))


def swap_lineage(
    first: Shard, model_id: str, token: str, old: Lineage, new: Lineage, designs: Mapping[str, dict[str, Any]]
) -> None:
    """Stores `designs`, by variant, in the same step."""
    fields: list[Argument] = []
    for variant, design in designs.items():
        fields += f"design:{variant}", zlib.compress(json.dumps(design).encode(), 1)
    if not first.run("succeed", (model_kind(model_id),), token, old.to_text(), new.to_text(), *fields):
        raise SupersededError("someone else has just changed the model's design; try again")


def read_design(first: Shard, model_id: str, variant: str) -> dict[str, Any]:
    key = first.key(model_kind(model_id))
    data = first.server.call("HGET", key, f"design:{variant}")
    if data is None and variant not in lineages_of(first, [model_id])[0].variants:
        raise SupersededError("the model's design has just been replaced; try again")
    try:
        design: dict[str, Any] = json.loads(zlib.decompress(data or b""))
    except zlib.error:
        raise FormatError(f"design:{variant} of {key} is {'damaged' if data else 'missing'}") from None
    return design
