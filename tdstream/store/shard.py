"""The keys of one shard. They share a hash tag, so one script can use them together on a cluster."""

from dataclasses import dataclass
from typing import Any

from tdstream.errors import NotFoundError
from tdstream.store.server import Argument, Server

_SENDERS_KINDS = ("pushes", "receipts", "receipt_order", "names")
KINDS = ("head", "transitions", "checkpoint", "requests", "learners", "news", "turn", "refill", *_SENDERS_KINDS)


def key_of(stream: str, shard: int, kind: str) -> str:
    return f"tdstream:{{{stream}:{shard}}}:{kind}"


def model_kind(model_id: str) -> str:
    return f"model:{model_id}"


def past_kind(model_id: str) -> str:
    return f"past:{model_id}"


@dataclass(frozen=True)
class Shard:
    """`stream_id` tells this stream from an earlier or later one of the same name."""

    server: Server
    stream: str
    stream_id: str
    index: int

    def key(self, kind: str) -> str:
        return key_of(self.stream, self.index, kind)

    def check_exists(self) -> None:
        if self.server.call("HGET", self.key("head"), "stream") != self.stream_id.encode():
            raise NotFoundError("the stream has been deleted")

    def scan(self, kind: str) -> dict[str, bytes]:
        """A whole hash, a page at a time."""
        found, cursor = dict[str, bytes](), 0
        while True:
            cursor, page = self.server.call("HSCAN", self.key(kind), cursor, "COUNT", 256)
            found |= {name.decode(): value for name, value in page.items()}
            if not cursor:
                return found

    def run(self, script: str, kinds: tuple[str, ...], *arguments: Argument) -> Any:
        """Runs a script on the head and the other given keys; NotFoundError once the stream is deleted."""
        return self.server.run(script, [self.key(kind) for kind in ("head", *kinds)], [self.stream_id, *arguments])
