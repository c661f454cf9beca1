"""The returns that workers have realised with each version of a policy, and the best version so far."""

from collections.abc import Sequence
from typing import NamedTuple

from tdstream.store.shard import Shard, model_kind

MOST_EPISODES, MOST_VERSIONS = 100, 200


class Realised(NamedTuple):
    best: int  # a version; 0 until there is one
    returns: dict[int, list[float]]  # by version, oldest first


class Returns:
    """They are fields of the model's hash, and so go when it does."""

    def __init__(self, first: Shard, model_id: str) -> None:
        self._shard, self._kind = first, model_kind(model_id)

    def add(self, version: int, returns: Sequence[float]) -> None:
        self._shard.run("returns", (self._kind,), version, " ".join(map(repr, returns)), MOST_EPISODES, MOST_VERSIONS)

    def read(self, only: Sequence[int] | None = None) -> Realised:
        """Of every version; or of the best and `only` these."""
        best, tried = self._get("best_version", "tried")
        versions = sorted({*(map(int, (tried or b"").split()) if only is None else only), int(best or 0)} - {0})
        texts = self._get(*(f"returns:{version}" for version in versions)) if versions else []
        found = zip(versions, texts, strict=True)
        return Realised(int(best or 0), {version: list(map(float, text.split())) for version, text in found if text})

    def best_policy(self) -> bytes | None:
        return self._get("best_policy")[0]

    def replace_best(self, old: int, new: int, policy: bytes) -> bool:
        return bool(self._shard.run("best", (self._kind,), old, new, policy))

    def _get(self, *fields: str) -> list[bytes | None]:
        return list(self._shard.server.call("HMGET", self._shard.key(self._kind), *fields))
