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
from tdstream.data.numbers import Array, Floats, read_only
from tdstream.data.schema import Schema
from tdstream.jit import disjoint, kernel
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
        rewards = batch.reward.reshape(len(batch), -1)[:, :MOST_SIGNALS]
        for name, (first, last, rows) in decoded.by_writer().items():
            theirs = rewards[rows]
            figures = [list(_figures(_as_floats(column))) for column in theirs.T]
            tally = Tally(first, last, len(theirs), len(theirs), figures, 1000 * len(theirs) / RATE_MS)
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
        hits = self._hits if ended is None else self._hits.copy()  # a next state is counted when it comes as a state
        new, sides = _new_extremes(_as_floats(table), self._values, hits, start)
        for side in sides.nonzero()[0].tolist():
            is_low, place = divmod(side, len(self.columns))
            column = (-1 if is_low else 1) * table[:, place - start].astype(np.float64)
            column = column if ended is None else np.where(ended, np.nan, column)
            self._add_extremes(decoded, side, column, new[side][new[side] > -np.inf])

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


def _as_floats(numbers: Array) -> Array:
    """Kernels are compiled for each type that they meet, and widening singles would cost more than looking at them."""
    return read_only(np.ascontiguousarray(numbers, np.float32 if numbers.dtype == np.float32 else np.float64))


@kernel
def _new_extremes(table: Array, known: Floats, hits: Array, start: int) -> tuple[Floats, Array]:
    """For each side: the extreme of each class if it is new, or else −∞; and whether any is. It counts the others."""
    numbers, width, classes = table.reshape(-1), table.shape[1], min(len(table), _CLASSES)
    high, low = np.full(classes * width, -np.inf, table.dtype), np.full(classes * width, np.inf, table.dtype)
    for first in range(0, len(numbers), len(high)):
        _widen(high, low, numbers[first : first + len(high)])
    new, sides = np.full((len(known), classes), -np.inf), np.zeros(len(known), np.bool_)
    for place in range(2 * len(high)):
        is_low, at = divmod(place, len(high))
        side, value = start + at % width + is_low * len(known) // 2, np.float64(-low[at] if is_low else high[at])
        if value >= known[side, -1] and value > -np.inf:
            rank = 0
            while known[side, rank] > value:
                rank += 1
            if known[side, rank] == value:
                hits[side, rank] += 1
            else:
                new[side, at // width], sides[side] = value, True
    return new, sides


@disjoint
def _widen(high: Array, low: Array, numbers: Array) -> None:
    for place in range(len(numbers)):
        value = numbers[place]  # which may be NaN
        high[place] = value if value > high[place] else high[place]
        low[place] = value if value < low[place] else low[place]


@kernel
def _figures(rewards: Array) -> tuple[float, float, float, float, float]:
    """As in `Tally.rewards`."""
    total = size = square = 0.0
    for place in range(len(rewards)):
        reward = np.float64(rewards[place])
        total, size, square = total + reward, size + abs(reward), square + reward * reward
    high, low = rewards[:_CLASSES].copy(), rewards[:_CLASSES].copy()
    for start in range(_CLASSES, len(rewards), _CLASSES):
        _widen(high, low, rewards[start : start + _CLASSES])
    return float(total), float(size), float(square), float(low.min()), float(high.max())


def _add_by_time(tallies: list[Tally], tally: Tally, width: int) -> None:
    if not tallies or tallies[-1].last // width != tally.last // width:
        tallies.append(Tally(tally.first, tally.last))
    tallies[-1].add(tally)


def _bit_of(name: str) -> int:
    return zlib.crc32(name.encode()) % _NAME_BITS
