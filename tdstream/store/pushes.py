"""How far each bulk load into a shard has come."""

from itertools import chain

from tdstream.store.log import Fields
from tdstream.store.shard import Shard

_FILE = "file-"


class Pushes:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._call = shard.server.call
        self._key = shard.key("pushes")

    def add(self, key: str, first: int, last: int, fields: Fields) -> int:
        """Adds rows `first` to `last` of a bulk load if it stands at `first`. Returns where it stands."""
        words = chain.from_iterable(fields.items())
        return int(self._shard.run("push", ("transitions", "pushes"), key, first, last, *words))

    def rows(self, key: str) -> int:
        return int(self._call("HGET", self._key, key) or 0)

    def files(self) -> dict[str, int]:
        """The size of each file that was pushed, by its digest."""
        noted = ((name.decode(), size) for name, size in self._call("HGETALL", self._key).items())
        return {name.removeprefix(_FILE): int(size) for name, size in noted if name.startswith(_FILE)}

    def note_file(self, digest: str, size: int) -> None:
        self._call("HSET", self._key, _FILE + digest, size)
