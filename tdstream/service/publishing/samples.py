"""The transitions that a stream has retained, each once: the sample set of policy iteration."""

from collections import deque
from collections.abc import Iterator

from tdstream.data.transitions import Transitions
from tdstream.service.entries.decoder import Decoded, Decoder
from tdstream.service.manifest import latest_manifest
from tdstream.service.plan import Plan
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.log import Log, Position
from tdstream.store.shard import Shard


class Retained:
    """What is in the logs, shard by shard. `rows` counts what has been read, forgotten rows included."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.rows = self.shard = 0

    def __iter__(self) -> Iterator[Decoded]:
        for shard in self._plan.shards:
            self.shard, log, decoder = shard.index, Log(shard), Decoder(self._plan, shard)
            start = latest_manifest(Checkpoints(shard)).progress.trimmed.position
            for page in log.pages(start, log.look().newest):
                yield from decoder.decode(page)
            self.rows += decoder.rows


class SampleWindow:
    """The newest `limit` retained rows of a shard, kept in memory so that each refresh reads only what is new."""

    def __init__(self, plan: Plan, shard: Shard) -> None:
        self.batches: deque[Transitions] = deque()
        self.position = Position()
        self.rows = 0
        self.total = 0  # rows that the shard has ever had, through `position`
        self.aged_out = 0
        self._log = Log(shard)
        self._checkpoints = Checkpoints(shard)
        self._decoder = Decoder(plan, shard)
        self._limit = 0
        self._gaps: list[
            tuple[Position, int]
        ] = []  # the end of each retained page with forgotten rows, and their count

    @property
    def forgotten(self) -> int:
        return sum(rows for _, rows in self._gaps)

    def newest(self) -> Position:
        return self._log.look().newest

    def refresh(self, plan: Plan, limit: int) -> None:
        self._decoder.plan, self._limit = plan, limit
        progress = latest_manifest(self._checkpoints).progress
        if self.position < progress.trimmed.position:
            self._keep(0)
            self.position = progress.trimmed.position
        if self.position <= progress.position:
            self._read_through(progress.position)
            self.total = progress.reached.rows
        self._read_through(self.newest())
        self.aged_out = progress.trimmed.rows
        self._gaps = [gap for gap in self._gaps if gap[0] > progress.trimmed.position]
        self._keep(self.total - self.aged_out - self.forgotten)

    def _read_through(self, end: Position) -> None:
        for page in self._log.pages(self.position, end):
            before, batches = self._decoder.rows, list(self._decoder.batches(page))
            read, kept = self._decoder.rows - before, sum(map(len, batches))
            self.batches += batches
            self.rows, self.total, self.position = self.rows + kept, self.total + read, Position.parse(page[-1][0])
            if kept < read:
                self._gaps.append((self.position, read - kept))
            self._keep(self._limit)
        self.position = max(self.position, end)

    def _keep(self, rows: int) -> None:
        while self.rows > rows:
            oldest = self.batches.popleft()
            dropped = min(len(oldest), self.rows - rows)
            if dropped < len(oldest):
                self.batches.appendleft(oldest[dropped:])
            self.rows -= dropped
