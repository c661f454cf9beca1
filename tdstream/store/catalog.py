"""The streams on a server, each described by one record that only ever changes by compare-and-swap."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

from tdstream.errors import FormatError, ServiceError, UnavailableError
from tdstream.store.log import Log
from tdstream.store.revisions import Forgetting, Revisions
from tdstream.store.server import Server, random_id
from tdstream.store.shard import KINDS, Shard, key_of, model_kind, past_kind

FORMAT = 2
NAMES_KEY = "tdstream:streams"
PROBED_SHARDS = 2
SCANNED_KEYS, FIRST_SCANS = 5000, 200
_NEW_IN_FORMAT_2 = ("revision", "revisions", "forgotten", "bounds")


class ModelRecord(NamedTuple):
    id: str  # new each time a model is added, so that a reused name never meets old statistics
    algorithm: str


@dataclass(frozen=True)
class Record:
    """It repeats the few facts of the spec that a query needs, because parsing a spec is slow."""

    name: str
    id: str
    spec: str
    shards: int
    backlog_bytes: int
    models: dict[str, ModelRecord]
    state: str = "ready"  # or "creating", "restoring", "deleting"
    revision: int = 0
    revisions: dict[str, Revisions] = field(default_factory=dict)  # by model id
    forgotten: list[Forgetting] = field(default_factory=list)
    bounds: list[list[Any]] = field(default_factory=list)  # each `[bounds]` table, after the millisecond that it began

    def to_text(self) -> str:
        """As format 1 while that can hold it."""
        fields = {key: value for key, value in asdict(self).items() if value or key not in _NEW_IN_FORMAT_2}
        return json.dumps({"format": 1 if fields.keys().isdisjoint(_NEW_IN_FORMAT_2) else FORMAT, **fields})

    @staticmethod
    def from_text(text: bytes | str) -> "Record":
        try:
            fields = json.loads(text)
            if (version := fields.pop("format")) > FORMAT:
                raise FormatError(f"the stream has format {version}, from a later release; upgrade tdstream")
            fields["models"] = {name: ModelRecord(*model) for name, model in fields["models"].items()}
            fields["revisions"] = {key: Revisions(*each) for key, each in fields.get("revisions", {}).items()}
            return Record(**fields | {"forgotten": list(map(Forgetting.from_json, fields.get("forgotten", ())))})
        except (ValueError, TypeError, KeyError, AttributeError):
            raise FormatError("the stream's record is damaged") from None


class Catalog:
    def __init__(self, server: Server) -> None:
        self.server = server
        self._scans: dict[str, tuple[int, frozenset[int]]] = {}  # by stream: the cursor, and the logs' numbers

    def names(self) -> list[str]:
        listed = sorted(name.decode() for name in self.server.call("SMEMBERS", NAMES_KEY))
        return [name for name in listed if self._is_ready(name)]

    def _is_ready(self, name: str) -> bool:
        try:
            return (record := self.get(name)) is not None and record.state == "ready"
        except FormatError:  # one unreadable stream must not hide the others; opening it says what is wrong
            return True

    def get(self, name: str) -> Record | None:
        text = self.server.call("GET", key_of(name, 0, "record")) if name.isascii() else None
        return Record.from_text(text) if text else None

    def swap(self, name: str, old: Record | None, new: Record | None, owing: Iterable[str] = ()) -> bool:
        """The estimates of the models whose ids are in `owing` count as stale until they are of the new revision."""
        texts = [record.to_text() if record else "" for record in (old, new)]
        keys = [key_of(name, 0, kind) for kind in ("record", *map(model_kind, owing))]
        return bool(self.server.run("swap", keys, [*texts, new.revision if new else 0]))

    def shards(self, record: Record) -> list[Shard]:
        return [Shard(self.server, record.name, record.id, index) for index in range(record.shards)]

    def strays(self, name: str, shards: int) -> dict[int, int]:
        """How many entries plain producers have written to each log from number `shards` on, where they have any.

        It looks at the next few numbers, and scans the server's keys: up to a million at first, then a few more a call.
        """
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):  # it is no stream's name, and must not act as a pattern
            return {}
        before, after = key_of(name, -1, "transitions").rsplit("-1}", 1)
        scans, (cursor, seen) = 1 if name in self._scans else FIRST_SCANS, self._scans.get(name, (0, frozenset()))
        with suppress(ServiceError):  # the user may not be allowed to scan, or a node that we do not need is down
            for _ in range(scans):
                cursor, keys = self.server.call("SCAN", cursor, "MATCH", f"{before}*}}{after}", "COUNT", SCANNED_KEYS)
                seen |= {int(number) for key in keys if (number := key[len(before) : -len(after) - 1]).isdigit()}
                cursor = 0 if self.server.cluster else cursor  # there each node has its own
                self._scans[name] = cursor, seen
                if not cursor:
                    break
        numbers = {number for number in seen if number >= shards}.union(range(shards, shards + PROBED_SHARDS))
        found = {}
        for index in sorted(numbers):
            with suppress(ServiceError):
                found[index] = self.server.call("XLEN", key_of(name, index, "transitions"))
        return {index: entries for index, entries in found.items() if entries}

    def furnish(self, record: Record) -> None:
        """Makes the keys that a new stream needs. Entries that plain producers sent early are kept."""
        self.server.call("SADD", NAMES_KEY, record.name)
        for shard in self.shards(record):
            self.server.call("HSET", shard.key("head"), "stream", record.id)
            Log(shard).look()
        self.add_models(record.name, record.models.values())

    def add_models(self, name: str, models: Iterable[ModelRecord]) -> None:
        for model in models:
            self.server.call("HSETNX", key_of(name, 0, model_kind(model.id)), "version", 0)

    def drop_models(self, name: str, models: Iterable[ModelRecord]) -> None:
        for model in models:
            self.server.call("UNLINK", *(key_of(name, 0, kind(model.id)) for kind in (model_kind, past_kind)))

    def next_turn(self, name: str) -> int:
        """Counts up, so that new writers go round the shards. Any number will do while the server is away or full."""
        try:
            return int(self.server.call("INCR", key_of(name, 0, "turn")))
        except UnavailableError:
            return int(random_id(), 16)

    def delete(self, name: str, keep_logs: bool = False) -> bool:
        """False if there was nothing of that name. The record goes last, so an interrupted delete can be run again."""
        while (record := self.get(name)) and not self.swap(name, record, replace(record, state="deleting")):
            pass
        strays = {} if keep_logs else self.strays(name, record.shards if record else 0)
        for index in strays:
            self.server.call("UNLINK", key_of(name, index, "transitions"))
        if record is None:
            return bool(strays)
        for shard in self.shards(record):
            for kind in KINDS:  # the head is first, and without it no script writes
                if kind != "transitions" or not keep_logs or not self.server.call("XLEN", shard.key(kind)):
                    self.server.call("UNLINK", shard.key(kind))
        self.drop_models(name, record.models.values())
        self.server.call("SREM", NAMES_KEY, name)
        self.swap(name, replace(record, state="deleting"), None)
        return True
