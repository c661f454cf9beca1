"""The transitions that a stream has retained, each once: the sample set of policy iteration."""

from collections import deque
from collections.abc import Iterator

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.service.entries.decoder import Decoder
from tdstream.service.manifest import latest_manifest
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.log import Log, Position
from tdstream.store.shard import Shard


def retained(shard: Shard, schema: Schema) -> Iterator[Transitions]:
    log, decoder = Log(shard), Decoder(shard, schema)
    start = latest_manifest(Checkpoints(shard)).progress.trimmed.position
    for page in log.pages(start, log.look().newest):
        yield from decoder.batches(page)


class SampleWindow:
    """The newest `limit` retained rows of a shard, kept in memory so that each refresh reads only what is new."""

    def __init__(self, shard: Shard, schema: Schema) -> None:
        self.batches: deque[Transitions] = deque()
        self.position = Position()
        self.rows = 0
        self.total = 0  # rows that the shard has ever had, through `position`
        self.aged_out = 0
        self._log = Log(shard)
        self._checkpoints = Checkpoints(shard)
        self._decoder = Decoder(shard, schema)
        self._limit = 0

    def newest(self) -> Position:
        return self._log.look().newest

    def refresh(self, limit: int) -> None:
        self._limit = limit
        progress = latest_manifest(self._checkpoints).progress
        if self.position < progress.trimmed.position:
            self._keep(0)
            self.position = progress.trimmed.position
        if self.position <= progress.position:
            self._read_through(progress.position)
            self.total = progress.reached.rows
        self._read_through(self.newest())
        self.aged_out = progress.trimmed.rows
        self._keep(self.total - self.aged_out)

    def _read_through(self, end: Position) -> None:
        for page in self._log.pages(self.position, end):
            for batch in self._decoder.batches(page):
                self.batches.append(batch)
                self.rows += len(batch)
                self.total += len(batch)
            self.position = Position.parse(page[-1][0])
            self._keep(self._limit)
        self.position = max(self.position, end)

    def _keep(self, rows: int) -> None:
        while self.rows > rows:
            oldest = self.batches.popleft()
            dropped = min(len(oldest), self.rows - rows)
            if dropped < len(oldest):
                self.batches.appendleft(oldest[dropped:])
            self.rows -= dropped
