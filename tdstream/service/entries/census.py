"""Who has sent what to a shard: rewards by writer and by time, and each column's extremes. It has a bounded size."""

from __future__ import annotations

import base64
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
FEWEST_ROWS = 30
FAR, RARE = 20, 1e-3  # times the other values' range or size, and a share of the rows
_FEW_HUGE = 64  # more rewards than this are no accident
_CLASSES = 64  # a batch's rows are dealt to this many classes, and only each class's extremes are looked at
_NAME_BITS = 2**14


@dataclass
class Tally:
    """Of some rows. `weighed` counts those behind the rewards' figures, which start again after a `forget`.

    The `sturdy` figures leave out huge rewards and outlast a `forget`, so that neither hides what else is wrong.
    """

    first: int  # this and `last` are milliseconds
    last: int
    rows: int = 0
    weighed: int = 0
    rewards: list[list[float]] = field(default_factory=list)  # by signal: mean, mean size, Σ(r − mean)², least, most
    rate: float = 0.0  # rows a second, as of `last`
    sturdy: Tally | None = None  # None while they are the same as these
    huge: int = 0  # rows that were left out
    doubted: int = 0  # at most so many of the weighed rows have been forgotten

    @staticmethod
    def from_json(fields: dict[str, Any]) -> Tally:
        return replace(Tally(**fields), sturdy=Tally(**sturdy) if (sturdy := fields.get("sturdy")) else None)

    def add(self, other: Tally) -> None:
        if self.sturdy or other.sturdy:
            self.sturdy = self.sturdy or replace(self)
            self.sturdy._weigh(theirs := other.sturdy or other)
            self.sturdy.huge += theirs.huge
            self.sturdy.doubted += theirs.doubted
        self._weigh(other)
        last = max(self.last, other.last)
        self.rate = self.rate_at(last) + other.rate_at(last)
        self.first, self.last, self.rows = min(self.first, other.first), last, self.rows + other.rows

    def _weigh(self, other: Tally) -> None:
        before, total = self.weighed, self.weighed + other.weighed
        share = other.weighed / (total or 1)
        self.weighed = total
        self.rewards = [
            [
                a[0] + (b[0] - a[0]) * share,
                a[1] + (b[1] - a[1]) * share,
                a[2] + b[2] + (b[0] - a[0]) ** 2 * share * before,
                min(a[3], b[3]),
                max(a[4], b[4]),
            ]
            for a, b in zip(self.rewards, other.rewards, strict=False)
        ] or (self.rewards or other.rewards)

    def start_again(self, forgotten_rows: int) -> None:
        sturdy = self.sturdy or replace(self)
        sturdy.doubted += forgotten_rows
        self.weighed, self.rewards, self.sturdy = 0, [], sturdy if 2 * sturdy.doubted < sturdy.weighed else None

    def dwarfs(self, other: Tally) -> bool:
        """Whether it has a reward that is huge beside all of the other's."""
        pairs = zip(self.rewards, other.rewards, strict=False)
        return any(max(a[4], -a[3]) > FAR * max(b[4], -b[3]) for a, b in pairs)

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
        self.writers = {name: Tally.from_json(each) for name, each in saved.get("writers", {}).items()}  # latest last
        self.minutes, self.hours = (list(map(Tally.from_json, saved.get(key, ()))) for key in ("minutes", "hours"))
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
            theirs, known = rewards[rows], self._writer(name, first, last)
            tally = _tally_of(theirs, first, last)
            _leave_out_huge(theirs, tally, known)
            known.add(tally)
            _add_by_time(self.minutes, tally, MINUTE_MS)
        while len(self.minutes) > MINUTES:
            _add_by_time(self.hours, self.minutes.pop(0), HOUR_MS)
            del self.hours[:-HOURS]
        self._note_extremes(decoded, 0, rewards)
        if places := self._state_places:
            tables = batch.state, batch.next_state
            if len(places) < batch.state.shape[1]:
                tables = batch.state[:, places], batch.next_state[:, places]
            self._note_extremes(decoded, rewards.shape[1], *tables)

    def _writer(self, name: str, first: int, last: int) -> Tally:
        known = self.writers.pop(name, None) or Tally(0 if self.may_have_dropped(name) else first, last)
        self.writers[name] = known
        if len(self.writers) > MOST_NAMES:
            del self.writers[oldest := next(iter(self.writers))]
            self._dropped_names |= 1 << _bit_of(oldest)
        return known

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

    def _note_extremes(self, decoded: Decoded, start: int, table: Array, following: Array | None = None) -> None:
        """`table` has the columns from number `start` on. For states, `following` has the next states."""
        has_new = np.zeros(len(self._values), np.bool_)
        _find_extremes(_as_floats(table), self._values, self._hits, start, has_new, True)
        if following is not None:  # a next state is counted when it comes as a state
            _find_extremes(_as_floats(following), self._values, self._hits, start, has_new, False)
        for side in has_new.nonzero()[0].tolist():
            is_low, place = divmod(side, len(self.columns))
            numbers = table[None, :, place - start].astype(np.float64)
            if following is not None:
                numbers = np.vstack([numbers, np.where(decoded.batch.terminated, np.nan, following[:, place - start])])
            self._add_extremes(decoded, side, -numbers if is_low else numbers)

    def _add_extremes(self, decoded: Decoded, side: int, numbers: Floats) -> None:
        """`numbers` has a line for the column, and for a state another for the next state."""
        known, floor, latest = self.extremes[side], self._values[side, -1], numbers[0, -_CLASSES:]
        if len(passed := np.unique(latest[latest > floor])) > EXTREMES:  # a rising column need not all be sorted
            floor = passed[-EXTREMES - 1]
        for each, hits in zip(known, self._hits[side].tolist(), strict=False):
            each.hits += hits
        for value in set(np.unique(numbers[numbers > floor])[-EXTREMES:].tolist()) - {each.value for each in known}:
            matches = numbers == value
            origin = decoded.origin_of(int(matches.any(axis=0).argmax()))
            known.append(Extreme(value, int(max(map(np.count_nonzero, matches))), *origin))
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

        def rows_of(side: int, extreme: Extreme) -> tuple[str, str, int, int]:
            """Sensors that failed together have the same rows, and a `forget` by one of them takes all."""
            return self.columns[side % len(self.columns)][0], extreme.entry, extreme.row, extreme.hits

        for name, tally in list(self.writers.items()):
            if rule.writer in (None, name) and overlaps(tally):
                tally.start_again(rule.rows)
                if rule.row is None and not rule.outside and rule.since <= tally.first and tally.last < rule.until:
                    del self.writers[name]
        for tally in filter(overlaps, self.minutes + self.hours):
            tally.start_again(rule.rows)
        self.minutes, self.hours = (
            [each for each in kept if each.weighed or each.sturdy] for kept in (self.minutes, self.hours)
        )
        self._count_hits()
        sides = list(enumerate(self.extremes))
        gone = {rows_of(side, each) for side, known in sides for each in known if is_forgotten(side, each)}
        self.extremes = [[each for each in known if rows_of(side, each) not in gone] for side, known in sides]
        self._index_extremes()


def _tally_of(rewards: Array, first: int, last: int) -> Tally:
    rows = len(rewards)
    figures = [list(_figures(_as_floats(column))) for column in rewards.T] if rows else []
    return Tally(first, last, rows, rows, figures, 1000 * rows / RATE_MS)


def _leave_out_huge(rewards: Array, tally: Tally, known: Tally) -> None:
    """Of the sturdy figures in the `tally` of these `rewards`. `known` has their writer's earlier rows."""
    usual = known.sturdy or known
    if known.rows < FEWEST_ROWS or not usual.weighed:
        sizes = np.sort(abs(rewards[:256]), axis=0)
        bulk = _tally_of(sizes[: 1 + (len(sizes) - 1) * 3 // 4], 0, 0)
        if usual.dwarfs(bulk):  # it was the first that were huge
            usual = known.sturdy = Tally(0, 0, huge=usual.weighed)
        usual = usual if usual.weighed else replace(bulk, huge=usual.huge)
    if tally.dwarfs(usual) and usual.huge <= _FEW_HUGE + RARE * usual.weighed:
        limits = FAR * abs(np.array(usual.rewards)[:, 3:]).max(axis=1)
        tally.sturdy = _tally_of(rewards[(abs(rewards) <= limits).all(axis=1)], 0, 0)
        tally.sturdy.huge = tally.rows - tally.sturdy.rows


def _as_floats(numbers: Array) -> Array:
    """Kernels are compiled for each type that they meet, and widening singles would cost more than looking at them."""
    return read_only(np.ascontiguousarray(numbers, np.float32 if numbers.dtype == np.float32 else np.float64))


@kernel
def _find_extremes(table: Array, known: Floats, hits: Array, start: int, has_new: Array, counts: bool) -> None:
    """Marks the sides that have a new extreme. If it `counts`, it adds to the hits of the known ones."""
    numbers, width, classes = table.reshape(-1), table.shape[1], min(len(table), _CLASSES)
    high, low = np.full(classes * width, -np.inf, table.dtype), np.full(classes * width, np.inf, table.dtype)
    for first in range(0, len(numbers), len(high)):
        _widen(high, low, numbers[first : first + len(high)])
    for place in range(2 * len(high)):
        is_low, at = divmod(place, len(high))
        side, value = start + at % width + is_low * len(known) // 2, np.float64(-low[at] if is_low else high[at])
        if value >= known[side, -1] and value > -np.inf:
            rank, least = 0, known[side, -1]
            while known[side, rank] > value:
                rank += 1
            if known[side, rank] != value:
                has_new[side] = True
            elif counts and start and 0 < FAR * (least + known[side - len(known) // 2, -1]) < value - least:
                equal, stuck = 0, low[at] if is_low else high[at]  # its share of the rows matters
                for number in numbers[at :: len(high)]:
                    equal += number == stuck
                hits[side, rank] += equal
            elif counts:
                hits[side, rank] += 1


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
    centre, rows = np.float64(rewards[0]), len(rewards)  # squares about 0 would cancel
    for place in range(rows):
        reward = np.float64(rewards[place])
        total, size, square = total + (reward - centre), size + abs(reward), square + (reward - centre) ** 2
    mean, square = centre + total / rows, max(square - total * total / rows, 0.0)
    high, low = rewards[:_CLASSES].copy(), rewards[:_CLASSES].copy()
    for start in range(_CLASSES, len(rewards), _CLASSES):
        _widen(high, low, rewards[start : start + _CLASSES])
    return float(mean), float(size / rows), float(square), float(low.min()), float(high.max())


def _add_by_time(tallies: list[Tally], tally: Tally, width: int) -> None:
    if not tallies or tallies[-1].last // width != tally.last // width:
        tallies.append(Tally(tally.first, tally.last))
    tallies[-1].add(tally)


def _bit_of(name: str) -> int:
    return zlib.crc32(name.encode()) % _NAME_BITS
