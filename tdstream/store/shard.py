"""The keys of one shard. They share a hash tag, so one script can use them together on a cluster."""

from dataclasses import dataclass
from typing import Any

from tdstream.errors import NotFoundError
from tdstream.store.server import Argument, Server

KINDS = ("head", "transitions", "checkpoint", "requests", "pushes", "learners", "news", "turn", "refill")


def key_of(stream: str, shard: int, kind: str) -> str:
    return f"tdstream:{{{stream}:{shard}}}:{kind}"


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

    def run(self, script: str, kinds: tuple[str, ...], *arguments: Argument) -> Any:
        """Runs a script on the head and the other given keys; NotFoundError once the stream is deleted."""
        return self.server.run(script, [self.key(kind) for kind in ("head", *kinds)], [self.stream_id, *arguments])
