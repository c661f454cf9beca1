"""`forget`: finding the rows, judging whether every model can do without them exactly, and saying so in the record.

That one write is all that the caller does. From then on every reader of the log passes over the rows, and the learners
replace each model by a successor that never had them.
"""

from __future__ import annotations

import json
import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.bounds import Bounds
from tdstream.errors import ConflictError, InputError, SpecError
from tdstream.service.admin.pinning import Pin, pinned
from tdstream.service.entries.census import Census
from tdstream.service.entries.decoder import Decoder
from tdstream.service.manifest import RECENT, Manifest, Mark, SavedModel
from tdstream.service.moments import Moment, seconds_of, spelled
from tdstream.service.periods import Start, saves_of, spans_of, start_without
from tdstream.service.plan import Plan
from tdstream.store.log import END, Log, Position, size_of
from tdstream.store.revisions import Forgetting, Span

_LAST_NUMBER = 2**64 - 1


@dataclass(frozen=True)
class Forgotten:
    """What `forget` has removed, or would."""

    rows: int
    writers: dict[str, int]  # those of the rows that are still retained, by writer
    first: float | None  # the times of the first and the last of those
    last: float | None
    until: float  # give this to a later call, and it takes no row that has come since
    models: dict[str, str]  # what happens to each
    notes: list[str]
    is_done: bool = False  # every model has been replaced


class Choice(NamedTuple):
    """Which rows. `since` is included and `until` is not."""

    writer: str | None
    since: int
    until: int
    row: tuple[int, Position, int] | None  # its shard, its entry, and its place there
    outside: dict[str, Any] | None

    @staticmethod
    def of(writer: str | None, since: Moment | None, until: Moment | None, row: str | None, outside: Any) -> Choice:
        if all(each is None for each in (writer, since, until, row, outside)):
            raise InputError("say what to forget: a writer, a period from `since` or up to `until`, a row, or outside")
        if outside is not None and not (isinstance(outside, dict) and outside):
            raise InputError(f'outside: expected bounds such as {{"reward": [-10, 10]}}, got {outside!r:.60}')
        outside = outside and {key: np.asarray(pairs, object).tolist() for key, pairs in outside.items()}
        if not isinstance(writer, str | None):
            raise InputError(f"writer: expected a name, got {writer!r:.60}")
        start = 0 if since is None else _milliseconds(seconds_of(since, "since"))
        end = END.milliseconds if until is None else _milliseconds(seconds_of(until, "until"))
        if start >= end:
            raise InputError(f"since ({spelled(start / 1000)}) must be before until ({spelled(end / 1000)})")
        if row is None:
            return Choice(writer, start, end, None, outside)
        if not (parts := re.fullmatch(r"(\d{1,4}):(\d{1,18}-\d{1,18}):(\d{1,9})", str(row))):
            raise InputError(f"row: expected SHARD:ENTRY:PLACE, as status and export give it, got {row!r:.60}")
        return Choice(writer, start, end, (int(parts[1]), Position.parse(parts[2]), int(parts[3])), outside)

    def span(self, shard: int, newest: Position) -> Span | None:
        first, last = Position(self.since), min(newest, Position(self.until - 1, _LAST_NUMBER))
        if self.row:
            first, last = max(first, self.row[1]), min(last, self.row[1])
        return Span(first, last, last) if first <= last and (not self.row or self.row[0] == shard) else None

    def __str__(self) -> str:
        parts = [
            self.row and f"row {':'.join(map(str, self.row))}",
            self.writer is not None and f"writer {self.writer!r}",
            self.outside and f"outside {json.dumps(self.outside)}",
            self.since and f"since {spelled(self.since / 1000)}",
            self.until < END.milliseconds and f"until {spelled(self.until / 1000)}",
        ]
        return ", ".join(part for part in parts if part) or "every row"


def _milliseconds(seconds: float) -> int:
    return math.ceil(round(seconds * 1000, 2))


@dataclass
class _Found:
    """Of one shard."""

    floor: Mark  # the log is whole after this
    span: Span | None = None
    writers: Counter[str] = field(default_factory=Counter)
    times: list[int] = field(default_factory=list)  # of the first and last retained rows
    through: dict[Position, int] = field(default_factory=dict)  # the retained rows up to each save's position


def forget(plan: Plan, choice: Choice, preview: bool, keep_traces: bool, force: bool) -> Forgotten:
    try:
        Bounds(choice.outside or {}, plan.spec.schema)
    except SpecError as error:
        raise InputError(str(error).replace("bounds.", "outside.", 1)) from None
    while True:
        with pinned(plan) as pin:
            plan = plan.latest()
            verdict = _Verdict(plan, choice, pin, keep_traces, force)
            if not pin.has_held() or plan.latest() is not plan:
                continue
            outcome = verdict.outcome()
            if preview or not verdict.touched:
                return replace(outcome, is_done=not preview)
            if verdict.write(outcome.rows):
                return outcome


class _Verdict:
    def __init__(self, plan: Plan, choice: Choice, pin: Pin, keep_traces: bool, force: bool) -> None:
        self._plan, self._choice, self._pin = plan, choice, pin
        self._keep_traces, self._force = keep_traces, force
        self._afresh: set[str] = set()
        self._notes: list[str] = []
        views = [Log(shard).look() for shard in plan.shards]
        self._until = min(choice.until, 1 + max(max(view.newest.milliseconds, int(1000 * view.now)) for view in views))
        spans = [choice.span(index, view.newest) for index, view in enumerate(views)]
        row, revision = choice.row and choice.row[2], plan.record.revision + 1
        rule = Forgetting(
            revision, time.time(), 0, str(choice), choice.since, self._until, choice.writer, row, choice.outside, spans
        )
        self._found = [self._search(rule, index, manifest) for index, manifest in enumerate(pin.manifests)]
        self._rule = rule._replace(spans=[found.span for found in self._found])
        self._rows = [found.writers.total() for found in self._found]
        self.touched = False

    def _search(self, rule: Forgetting, shard: int, manifest: Manifest) -> _Found:
        """Reads all that is retained, because a resent copy is known only by what came before it."""
        ledger, span = manifest.progress, rule.spans[shard]
        found = _Found(ledger.trimmed)
        if not span:
            return found
        log, decoder = Log(self._plan.shards[shard]), Decoder(self._plan, self._plan.shards[shard])
        saves = (save for variant in manifest.models for save in saves_of(manifest.state_of(variant), ledger.trimmed))
        marks = sorted(
            {ledger.trimmed, ledger.reached, *(save.reached for save in saves if save.reached > ledger.trimmed)}
        )
        matches, schema = list[Position](), self._plan.spec.schema
        for start, end in pairwise([*marks, Mark(max(span.end, ledger.position))]):
            size = 0
            for page in log.pages(start.position, end.position):
                size += size_of(page)
                self._pin.keep()
                for decoded in decoder.decode(page):
                    if (rows := decoded.matching(rule, shard, schema)) is not None and rows.any():
                        chosen = decoded.without(~rows)
                        found.writers.update(
                            {name: len(chosen.batch.reward[own]) for name, (_, _, own) in chosen.by_writer().items()}
                        )
                        ends = [Position.parse(chosen.origin_of(row)[0]) for row in (0, len(chosen.batch) - 1)]
                        matches = [(matches or ends)[0], ends[1]]
            found.through[end.position] = found.writers.total()
            found.floor = end if size < end.size - start.size else found.floor  # someone has removed entries
        found.times = [each.milliseconds for each in matches]
        if edges := matches + self._gone(span, manifest, found):
            found.span = Span(min(edges), max(edges), span.end)
        return found

    def _gone(self, span: Span, manifest: Manifest, found: _Found) -> list[Position]:
        """Between which positions there may be such rows that have left the log."""
        first, last, writer = span.first, min(span.last, found.floor.position), self._choice.writer
        if writer is not None:
            census = Census(self._plan.spec.schema, manifest.census, manifest.progress.position.milliseconds)
            known = [(0, census.blind_through)] if census.blind_through else []
            if tally := census.writers.get(writer):
                known.append((tally.first, tally.last))
            elif census.may_have_dropped(writer):
                known.append((0, last.milliseconds))
            ranges = [(max(first, Position(start)), min(last, Position(end, _LAST_NUMBER))) for start, end in known]
        else:
            ranges = [(first, last)]
        return [edge for start, end in ranges if found.floor.rows and start <= end for edge in (start, end)]

    def outcome(self) -> Forgotten:
        """ConflictError if a model cannot be made exact."""
        found, plan = self._found, self._plan
        models = {name: self._judge(name) for name in plan.record.models}
        writers = sum((each.writers for each in found), Counter[str]())
        times = [moment / 1000 for each in found for moment in each.times]
        self.touched |= bool(writers)
        first, last = min(times, default=None), max(times, default=None)
        return Forgotten(
            sum(self._rows), dict(writers.most_common()), first, last, self._until / 1000, models, self._notes
        )

    def _judge(self, name: str) -> str:
        plan, manifests = self._plan, self._pin.manifests
        spans = [span for rule in (*plan.unapplied(name), self._rule) for span in rule.spans if span]
        if not spans:
            return "has none of these rows"
        serving = plan.lineage(name).serving
        is_spoiled = name in plan.designed_models and (
            not serving or serving.sampled >= min(span.first.milliseconds for span in spans)
        )
        gone = sum(each.rows_gone(variant) for each in manifests) if (variant := plan.serving(name)) else 0
        if is_spoiled and variant and (missed := sum(each.state_of(variant).missed for each in manifests)):
            self._notes.append(
                f"model {name} got its design after such rows had come, and began again from what was then retained. "
                f"It lacks {missed:,} older rows, which forgetting does not bring back; only an earlier backup can"
            )
        if not variant or not plan.keeps_statistics(name) or plan.starts_afresh(name) or (is_spoiled and not gone):
            self._afresh |= {name} if is_spoiled else set()
            return "is designed again, and learns the retained rows" if is_spoiled else "learns the retained rows"
        rules = [*plan.unapplied(name), self._rule]
        saves = [manifest.state_of(variant) for manifest in manifests]
        starts = [start_without(saved, rules, index, self._found[index].floor) for index, saved in enumerate(saves)]
        if None in starts:
            if not self._force:
                raise ConflictError(self._refusal(name, gone, spans))
            self._afresh.add(name)
            self.touched = True
            return f"learns the retained rows alone, and loses {gone:,} older ones"
        if is_spoiled:
            self._notes.append(
                f"model {name} keeps a design that may have seen these rows, because a new one would cost it "
                f"{gone:,} rows that have left the log. Its sums are exact, and a new design will be tried against it"
            )
        return self._from_starts(name, [start for start in starts if start], saves)

    def _from_starts(self, name: str, starts: Sequence[Start], saves: Sequence[SavedModel]) -> str:
        if any(start.keeps_traces for start in starts):
            what = (
                f"model {name} has traces that ran across the ends of these periods, so its sums will not quite be "
                "those of the other rows alone: the last steps before each end keep the credit that they got after it"
            )
            if not self._keep_traces:
                raise ConflictError(f"nothing was forgotten: {what}. To accept that, give keep_traces (--keep-traces)")
            self._notes.append(what)
        dropped = 0
        for index, (start, saved, found) in enumerate(zip(starts, saves, self._found, strict=True)):
            anyway = start_without(saved, self._plan.unapplied(name), index, found.floor)
            own = max(0, start.dropped_rows - (anyway.dropped_rows if anyway else 0))
            later = found.writers.total() - found.through.get(start.saved.reached.position, 0)
            self._rows[index], dropped = max(self._rows[index], own + later), dropped + own
        again = sum(saved.reached.rows - start.saved.reached.rows for start, saved in zip(starts, saves, strict=True))
        self.touched |= bool(dropped)
        steps = [dropped and f"drops whole periods of {dropped:,} rows", again and f"reads {again:,} rows again"]
        return ", and ".join(step for step in steps if step) or "has learned none of these rows"

    def _refusal(self, name: str, gone: int, spans: Sequence[Span]) -> str:
        choice, offers = self._choice, []
        saves = [
            (index, each.state_of(variant))
            for model in self._plan.record.models
            if self._plan.keeps_statistics(model) and (variant := self._plan.serving(model))
            for index, each in enumerate(self._pin.manifests)
        ]
        oldest = (saves_of(saved, self._found[index].floor)[0] for index, saved in saves)
        since = 1 + max(save.reached.position.milliseconds for save in oldest)
        if not choice.row and any(moment >= since for found in self._found for moment in found.times):
            offers.append(f"forget those since {spelled(since / 1000)} exactly")
        start, end = min(span.first.milliseconds for span in spans), max(span.last.milliseconds for span in spans)
        periods = [(first, last.milliseconds) for _, saved in saves for first, last in spans_of(saved)]
        hit = [(a, b) for a, b in periods if a <= end and start <= b] or [(start, end)]
        start, end = min(a for a, _ in hit), max(b for _, b in hit)
        while wider := [(a, b) for a, b in periods if a <= end and start <= b and (a < start or end < b)]:
            start, end = min(start, *(a for a, _ in wider)), max(end, *(b for _, b in wider))
        if start > min(first for first, _ in periods) or end < max(last for _, last in periods):
            whole = f"since {spelled(start / 1000)} until {spelled((end + 1) / 1000)}"
            offers.append(f"drop the whole periods {whole}, with every writer's rows")
        offers.append(f"learn the retained rows alone, which loses {gone:,} older ones, if you give force (--force)")
        return (
            f"nothing was forgotten: model {name} cannot shed these rows exactly, because it would have to read rows "
            f"again that have left the log. It could {'; or '.join(offers)}"
        )

    def write(self, rows: int) -> bool:
        """False if someone else has changed the record meanwhile."""
        plan, rule = self._plan, self._rule._replace(rows=rows)
        record, revisions = plan.record, {}
        for name, model in record.models.items():
            own = plan.revisions(name)._replace(wanted=rule.revision)
            revisions[model.id] = own._replace(afresh=rule.revision) if name in self._afresh else own
        needed = (each for each in record.forgotten if each in record.forgotten[1 - RECENT :] or self._is_needed(each))
        new = replace(record, revision=rule.revision, revisions=revisions, forgotten=[*needed, rule])
        owing = [model.id for name, model in record.models.items() if plan.serving(name)]
        return plan.catalog.swap(record.name, record, new, owing)

    def _is_needed(self, rule: Forgetting) -> bool:
        plan, shards = self._plan, zip(rule.spans, self._pin.manifests, strict=True)
        is_retained = any(span and span.end > manifest.progress.trimmed.position for span, manifest in shards)
        return is_retained or any(rule in plan.unapplied(name) for name in plan.outdated_models)
