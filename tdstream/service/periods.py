"""A model's sums by period: sealing them each hour, merging the old within a budget, and going on without some rows."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from tdstream.data.archive import pack, unpack
from tdstream.service.manifest import Bookmark, Drop, Mark, NewBlobs, Period, SavedModel, Writers
from tdstream.store.chunks import Blob
from tdstream.store.log import Position
from tdstream.store.revisions import Forgetting

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

PERIOD_MS = 3_600_000
MOST_PERIODS = 48
MOST_WRITERS = 4  # that a period names, since every manifest lists them
_WIDTHS = (2, 4, 8, *(24 << doublings for doublings in range(16)))  # in periods. Each lies whole within the next

Read = Callable[[Blob], bytes]


def summed(model: Model, periods: Sequence[Period], read: Read) -> Model | None:
    """The periods of that model as one part."""
    from tdstream.estimators.sealing import add_part, empty_part

    total = None
    for period in periods:
        part = empty_part(model)
        part.restore(unpack(read(period.blob)))
        total = add_part(total or empty_part(model), part)
    return total


def total_counts(periods: Sequence[Period], length: int) -> list[int]:
    return [sum(period.counts[place] for period in periods) for place in range(length)]


def joined(some: Collection[str] | None, others: Collection[str] | None) -> Writers:
    if some is None or others is None or len(names := {*some, *others}) > MOST_WRITERS:
        return None
    return sorted(names)


def stored(part: Model, new: NewBlobs) -> Blob:
    data = pack(part.checkpoint(full=True))
    new.append((Blob.of(data), data))
    return new[-1][0]


def thinned(
    model: Model, periods: Sequence[Period], budget: int, barriers: Collection[int], read: Read, new: NewBlobs
) -> list[Period]:
    """Merged until they fit, as far as they can be. A period that ends at a barrier is not merged with a later one.

    Merges follow the calendar, so the periods of all shards and models nest.
    """
    periods = list(periods)
    while periods and (len(periods) > MOST_PERIODS or size_of(periods) > budget):
        costs = {
            place: _width(early.first, late.last) / (periods[-1].last - late.last + PERIOD_MS)
            for place, (early, late) in enumerate(pairwise(periods[:-1]))
            if not any(early.last <= barrier < late.last for barrier in barriers)
        }
        if not costs:
            break
        place = min(costs, key=costs.__getitem__)
        early, late = pair = periods[place : place + 2]
        merged = summed(model, pair, read)
        assert merged
        counts, writers = total_counts(pair, len(early.counts)), joined(early.writers, late.writers)
        blob = stored(merged, new)
        periods[place : place + 2] = [Period(early.first, late.last, blob, counts, late.is_traced, writers)]
    return periods


def edges_of(forgotten: Sequence[Forgetting], shard: int, periods: Sequence[Period]) -> list[int]:
    """The barriers that keep apart the periods that those rules have yet to drop."""
    spans = [span for rule in forgotten if (span := rule.spans[shard])]
    hit = [
        period
        for period in periods
        if any(span.first.milliseconds <= period.last and period.first <= span.last.milliseconds for span in spans)
    ]
    return [early.last for early, late in pairwise(periods) if early in hit or late in hit]


def size_of(periods: Sequence[Period]) -> int:
    return sum(period.blob.size for period in periods)


def _width(first: int, last: int) -> int:
    """Of the smallest block of the calendar that holds both moments."""
    sizes = (width * PERIOD_MS for width in _WIDTHS)
    return next((size for size in sizes if first // size == last // size), _WIDTHS[-1] * PERIOD_MS)


def apply_drop(model: Model, drop: Drop) -> None:
    from tdstream.estimators.sealing import counts_of, empty_part, exchange, uncount

    counts = drop.counts
    if drop.is_open_too:
        exchange(model, empty_part(model))
        model.end_traces()
        counts = [count - kept for count, kept in zip(counts_of(model), drop.kept, strict=True)]
    uncount(model, counts, drop.sampled)


class Start(NamedTuple):
    """A state that holds none of the forgotten rows, from which a model can read on."""

    saved: SavedModel
    keeps_traces: bool  # traces ran into or out of a dropped period, and stay as they ran
    dropped_rows: int


def start_without(saved: SavedModel, forgotten: Sequence[Forgetting], shard: int, trimmed: Mark) -> Start | None:
    """The latest of a model's saves that is exact, or else the nearest; None if each has rows that it cannot shed."""
    starts = [start for each in saves_of(saved, trimmed) if (start := _cleaned(each, forgotten, shard))]
    if not starts:
        return None
    best = min(reversed(starts), key=lambda start: (start.keeps_traces, start.dropped_rows > 0))
    earlier = [start.saved for start in starts if start.saved.reached < best.saved.reached]
    restarts = [each.as_restart() for each in earlier if each.periods == best.saved.periods[: len(each.periods)]]
    return best._replace(saved=replace(best.saved, restarts=[*restarts, best.saved.as_restart()], stall=None))


def saves_of(saved: SavedModel, trimmed: Mark) -> list[SavedModel]:
    """Those from which the log reaches the present, oldest first, each with its periods."""
    earlier = [each for each in saved.retaining(trimmed).restarts if each.reached < saved.reached]
    earlier = [each for each in earlier if not any(one.first <= each.sealed < one.last for one in saved.periods)]
    sealed = [replace(each, periods=[one for one in saved.periods if one.last <= each.sealed]) for each in earlier]
    empty = SavedModel(missed=trimmed.rows, bookmark=Bookmark(trimmed, [], time.time()))
    has_lost_nothing = saved.missed >= trimmed.rows and trimmed < (sealed or [saved])[0].reached
    return [*[empty] * has_lost_nothing, *sealed, saved]


def spans_of(saved: SavedModel) -> list[tuple[int, Position]]:
    """The first millisecond and the last position of each sealed period, and then of the open one if it has rows."""
    spans = [(period.first, Position(period.last, 2**64)) for period in saved.periods]
    return spans if saved.opened is None else [*spans, (saved.opened, saved.reached.position)]


def _cleaned(saved: SavedModel, forgotten: Sequence[Forgetting], shard: int) -> Start | None:
    touched = [(rule, span) for rule in forgotten if (span := rule.spans[shard])]
    goes = []
    everyone = [*(period.writers for period in saved.periods), saved.writers]
    for (first, last), writers in zip(spans_of(saved), everyone, strict=False):
        rules = [rule for rule, span in touched if span.first <= last and first <= span.last.milliseconds]
        rules = [rule for rule in rules if not writers or rule.writer in (None, *writers)]
        names: Sequence[str | None] = writers or [None]
        if rules and not all(any(rule.covers(first, last.milliseconds, name) for rule in rules) for name in names):
            return None
        goes.append(bool(rules))
    if not any(goes):
        return Start(saved, False, 0)
    if all(goes):
        empty = SavedModel(missed=saved.missed, bookmark=saved.bookmark, sealed=saved.sealed)
        return Start(empty, False, saved.transitions)
    periods, is_open_too = saved.periods, saved.opened is not None and goes[-1]
    kept = [period for period, gone in zip(periods, goes, strict=False) if not gone]
    dropped = [period for period in periods if period not in kept]
    edges = zip(periods, pairwise([*goes, False]), strict=False)
    keeps_traces = any(period.is_traced and before != after for period, (before, after) in edges)
    counts, kept_counts = (total_counts(each, len(periods[0].counts)) for each in (dropped, kept))
    rows = saved.transitions - kept_counts[0] if is_open_too else counts[0]
    spoiled = (
        saved.transitions if is_open_too else sum(each.counts[0] for each in periods if each.last <= dropped[-1].last)
    )
    drops, opened = (
        [*saved.drops, Drop(counts, spoiled, is_open_too, kept_counts)],
        None if is_open_too else saved.opened,
    )
    cleaned = replace(saved, periods=kept, drops=drops, opened=opened, transitions=saved.transitions - rows)
    return Start(cleaned, keeps_traces, rows)
