"""Who has sent what to a shard: rewards by writer and by time, and each column's extremes. It has a bounded size."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import orjson

from tdstream.data.bounds import Bounds, numbers_of
from tdstream.data.numbers import Array, Floats
from tdstream.data.schema import Schema
from tdstream.service.entries.decoder import MINUTE_MS, Decoded
from tdstream.store.log import Position
from tdstream.store.revisions import Forgetting

MOST_NAMES, MOST_SIGNALS, MOST_COLUMNS = 256, 16, 64
MINUTES, HOURS = 180, 168  # how many of each are kept
HOUR_MS = 60 * MINUTE_MS
RATE_MS = 10_000
EXTREMES = 8
_CLASSES = 64  # a batch's rows are dealt to this many classes, and only each class's extremes are looked at
_NAME_BITS = 2**14


@dataclass
class Tally:
    """Of some rows. `weighed` counts those behind the rewards' figures, which start again after a `forget`."""

    first: int  # this and `last` are milliseconds
    last: int
    rows: int = 0
    weighed: int = 0
    rewards: list[list[float]] = field(default_factory=list)  # for each signal: Σr, Σ|r|, Σr², the least and the most
    rate: float = 0.0  # rows a second, as of `last`

    def add(self, other: Tally) -> None:
        last = max(self.last, other.last)
        self.rate = self.rate_at(last) + other.rate_at(last)
        self.first, self.last = min(self.first, other.first), last
        self.rows, self.weighed = self.rows + other.rows, self.weighed + other.weighed
        self.rewards = [
            [a[0] + b[0], a[1] + b[1], a[2] + b[2], min(a[3], b[3]), max(a[4], b[4])]
            for a, b in zip(self.rewards, other.rewards, strict=False)
        ] or (self.rewards or other.rewards)

    def rate_at(self, moment: float) -> float:
        return self.rate * math.exp(min(0, self.last - moment) / RATE_MS)


@dataclass
class Extreme:
    """One of the highest values of a column, or of its negative, and the first row that was noted with it."""

    value: float
    hits: int
    entry: str
    row: int
    writer: str


class Census:
    def __init__(self, schema: Schema, packed: str = "", reached: int = 0) -> None:
        """`reached` is the shard's latest millisecond, which matters if this census is its first."""
        saved = orjson.loads(zlib.decompress(base64.b64decode(packed))) if packed else {}
        self._schema = schema
        self.blind_through: int = saved.get("blind_through", reached)  # rows until then may not have been counted
        self.revision: int = saved.get("revision", 0)
        self.writers = {name: Tally(**each) for name, each in saved.get("writers", {}).items()}  # the latest last
        self.minutes, self.hours = ([Tally(**each) for each in saved.get(key, ())] for key in ("minutes", "hours"))
        self.columns = numbers_of(schema)
        self.columns = [each for each in self.columns if each[0] == "state" or each[1] < MOST_SIGNALS][:MOST_COLUMNS]
        # The high end of each column, then the low end of each.
        sides = saved.get("extremes") or [[] for _ in range(2 * len(self.columns))]
        self.extremes = [[Extreme(**each) for each in side] for side in sides]
        self._dropped_names = int(saved.get("dropped_names", "0"), 16)  # a bit for the hash of each
        self._state_places = [place for role, place, _ in self.columns if role == "state"]
        self._index_extremes()

    def packed(self) -> str:
        self._count_hits()
        saved: dict[str, Any] = {
            key: vars(self)[key] for key in ("blind_through", "revision", "writers", "minutes", "hours", "extremes")
        }
        text = orjson.dumps(saved | {"dropped_names": f"{self._dropped_names:x}"})
        return base64.b64encode(zlib.compress(text, 1)).decode()

    def may_have_dropped(self, name: str) -> bool:
        return bool(self._dropped_names >> _bit_of(name) & 1)

    def observe(self, decoded: Decoded) -> None:
        """Its entries must be of one minute."""
        batch = decoded.batch
        rewards = np.asarray(batch.reward.reshape(len(batch), -1)[:, :MOST_SIGNALS], np.float64)
        for name, (first, last, rows) in decoded.by_writer().items():
            theirs = rewards[rows]
            tally = Tally(first, last, len(theirs), len(theirs), _figures(theirs), 1000 * len(theirs) / RATE_MS)
            self._add_writer(name, tally)
            _add_by_time(self.minutes, tally, MINUTE_MS)
        while len(self.minutes) > MINUTES:
            _add_by_time(self.hours, self.minutes.pop(0), HOUR_MS)
            del self.hours[:-HOURS]
        self._note_extremes(decoded, rewards, 0)
        if self._state_places:
            for states, ended in ((batch.state, None), (batch.next_state, batch.terminated)):
                table = states if len(self._state_places) == states.shape[1] else states[:, self._state_places]
                self._note_extremes(decoded, table, rewards.shape[1], ended)

    def _add_writer(self, name: str, tally: Tally) -> None:
        known = self.writers.pop(name, None) or Tally(0 if self.may_have_dropped(name) else tally.first, tally.last)
        known.add(tally)
        self.writers[name] = known
        if len(self.writers) > MOST_NAMES:
            del self.writers[oldest := next(iter(self.writers))]
            self._dropped_names |= 1 << _bit_of(oldest)

    def _index_extremes(self) -> None:
        self._values = np.full((len(self.extremes), EXTREMES), -np.inf)
        self._hits = np.zeros(self._values.shape, np.int64)
        for side, known in enumerate(self.extremes):
            self._values[side, : len(known)] = [each.value for each in known]

    def _count_hits(self) -> None:
        for side, known in enumerate(self.extremes):
            for each, hits in zip(known, self._hits[side].tolist(), strict=False):
                each.hits += hits
        self._hits[:] = 0

    def _note_extremes(self, decoded: Decoded, table: Array, start: int, ended: Array | None = None) -> None:
        """`table` has the columns from number `start` on. Rows that have `ended` do not count."""
        whole, width = len(table) - len(table) % _CLASSES, table.shape[1]
        classes = table[:whole].reshape(-1, _CLASSES * width)
        for sign, reduce, first in ((1, np.fmax.reduce, start), (-1, np.fmin.reduce, start + len(self.columns))):
            found = np.vstack([reduce(classes).reshape(-1, width), table[whole:]]) if whole else table
            found, known = sign * found.astype(np.float64), self._values[first : first + width]
            if not (found >= known[:, -1]).any():
                continue
            is_known = found[:, :, None] == known
            if ended is None:
                self._hits[first : first + width] += is_known.sum(axis=0)
            is_new = (found > known[:, -1]) & ~is_known.any(axis=2)
            for place in np.flatnonzero(is_new.any(axis=0)).tolist():
                column = sign * table[:, place].astype(np.float64)
                column = column if ended is None else np.where(ended, np.nan, column)
                self._add_extremes(decoded, first + place, column, found[is_new[:, place], place])

    def _add_extremes(self, decoded: Decoded, side: int, column: Floats, values: Floats) -> None:
        known = self.extremes[side]
        for each, hits in zip(known, self._hits[side].tolist(), strict=False):
            each.hits += hits
        for value in np.unique(values)[-EXTREMES:].tolist():
            if len(rows := np.flatnonzero(column == value)):
                known.append(Extreme(value, len(rows), *decoded.origin_of(int(rows[0]))))
        known.sort(key=lambda each: -each.value)
        del known[EXTREMES:]
        self._hits[side], self._values[side, : len(known)] = 0, [each.value for each in known]

    def follow(self, forgotten: Sequence[Forgetting], shard: int) -> bool:
        """Says whether there was a `forget` that it did not know of."""
        new = [rule for rule in forgotten if rule.revision > self.revision]
        for rule in new:
            self._forget(rule, shard)
        return bool(new)

    def _forget(self, rule: Forgetting, shard: int) -> None:
        """Figures that may hold those rows cannot be corrected, so they start again."""
        self.revision = rule.revision
        if not (span := rule.spans[shard]):
            return

        def overlaps(tally: Tally) -> bool:
            return tally.first <= span.last.milliseconds and span.first.milliseconds <= tally.last

        def is_forgotten(side: int, extreme: Extreme) -> bool:
            (role, place, _), sign = self.columns[side % len(self.columns)], 1 if side < len(self.columns) else -1
            if rule.outside and not Bounds(rule.outside, self._schema).excludes(role, place, sign * extreme.value):
                return False
            is_within = span.first <= Position.parse(extreme.entry) <= span.end
            return is_within and rule.writer in (None, extreme.writer) and rule.row in (None, extreme.row)

        for name, tally in list(self.writers.items()):
            if rule.writer in (None, name) and overlaps(tally):
                tally.weighed, tally.rewards = 0, []
                if rule.row is None and not rule.outside and rule.since <= tally.first and tally.last < rule.until:
                    del self.writers[name]
        self.minutes, self.hours = (
            [each for each in kept if not overlaps(each)] for kept in (self.minutes, self.hours)
        )
        self._count_hits()
        self.extremes = [
            [each for each in known if not is_forgotten(side, each)] for side, known in enumerate(self.extremes)
        ]
        self._index_extremes()


def _figures(rewards: Floats) -> list[list[float]]:
    return [
        [float(each) for each in (column.sum(), np.abs(column).sum(), column @ column, column.min(), column.max())]
        for column in rewards.T
    ]


def _add_by_time(tallies: list[Tally], tally: Tally, width: int) -> None:
    if not tallies or tallies[-1].last // width != tally.last // width:
        tallies.append(Tally(tally.first, tally.last))
    tallies[-1].add(tally)


def _bit_of(name: str) -> int:
    return zlib.crc32(name.encode()) % _NAME_BITS
