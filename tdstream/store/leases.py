"""Who learns: the lease on each shard, and the roll of a stream's live learners."""

from dataclasses import dataclass, field

from tdstream.store.server import random_id
from tdstream.store.shard import Shard

LEASE_SECONDS = 5.0


@dataclass(frozen=True)
class Lease:
    shard: Shard
    owner: str
    seconds: float = LEASE_SECONDS
    token: str = field(default_factory=random_id)

    def take(self) -> bool:
        return self._run("take")

    def renew(self) -> bool:
        return self._run("renew")

    def release(self) -> None:
        self._run("release")

    def _run(self, action: str) -> bool:
        return bool(self.shard.run("lease", (), action, self.token, self.owner, int(self.seconds * 1000)))


def attend(first: Shard, learner: str = "", seconds: float = 0) -> list[str]:
    """The live learners, sorted, after marking `learner` as alive for `seconds` more."""
    return sorted(name.decode() for name in first.run("attend", ("learners",), learner, int(seconds * 1000)))
