"""How far each bulk load into a shard has come. The first shard also has a note on each log that was pushed."""

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple, Self

from tdstream.store.log import Fields
from tdstream.store.shard import Shard

LOAD, NOTE, FILE, REVISION = "push-", "log-", "file-", "notes"  # the fields of the hash, or how they start


class LoadTally(NamedTuple):
    """The rows that a load has sent, and the sum of their digests. Format 1 kept no sum."""

    rows: int = 0
    checksum: int | None = 0
    from_format_1: bool = False

    @classmethod
    def parse(cls, text: bytes | None) -> Self:
        rows, *rest = (text or b"0 0").split()
        return cls(int(rows), int(rest[0], 16) if rest else None, len(rest) != 1)

    def __str__(self) -> str:
        if self.checksum is None:
            return str(self.rows)
        return f"{self.rows} {self.checksum:x}{' 1' * self.from_format_1}" if self.rows else ""


class Pushes:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._call = shard.server.call
        self._key = shard.key("pushes")

    def add(self, load: str, before: LoadTally, after: LoadTally, fields: Fields) -> tuple[LoadTally, bool]:
        """Adds an entry of a bulk load if the load stands at `before`. Returns where it stands, and if it was added."""
        words = chain.from_iterable(fields.items())
        tally, is_added = self._shard.run("push", ("transitions", "pushes"), load, str(before), str(after), *words)
        return LoadTally.parse(tally), bool(is_added)

    def tally(self, load: str) -> LoadTally:
        return LoadTally.parse(self._call("HGET", self._key, load))

    def fields(self) -> dict[str, bytes]:
        """All of them. The revision is read first, so that it is never later than the notes."""
        revision = self._call("HGET", self._key, REVISION) or b"0"
        return self._shard.scan("pushes") | {REVISION: revision}

    def note(self, revision: int, key: str, text: str, dropped: Iterable[str]) -> bool:
        """False if another note has been stored since `revision`."""
        return bool(
            self._shard.run("push_note", ("pushes",), revision, NOTE + key, text, *(NOTE + old for old in dropped))
        )
