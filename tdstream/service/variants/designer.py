"""Designs the models that make choices from data: at first, and again as the data grows or leaves their range.

It also rebuilds any model that a `forget` or a change of its table has put out of date.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from tdstream.data.numbers import Floats, as_table
from tdstream.errors import (
    ConflictError,
    InputError,
    NoEstimateError,
    NotFoundError,
    NoValueError,
    ServiceError,
    TdstreamError,
    UnavailableError,
)
from tdstream.service.entries.census import Census
from tdstream.service.entries.decoder import Decoder, milliseconds_of, sift
from tdstream.service.entries.outliers import writers_of
from tdstream.service.manifest import Manifest, Stall, latest_manifest
from tdstream.service.periods import start_without
from tdstream.service.plan import FIRST_ROWS, FULL_ROWS, GROWTH, Plan, import_code
from tdstream.service.publishing.samples import Retained
from tdstream.service.publishing.solvers import checkpointed
from tdstream.service.publishing.staleness import covers, positions_of
from tdstream.service.publishing.subscription import note_failure
from tdstream.service.retry import after, pauses
from tdstream.service.variants.succession import Succession
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.estimates import Estimates
from tdstream.store.lineages import Lineage
from tdstream.store.log import END, MOST_REQUESTS, SETTLE, FreshRequest, Log, Position, size_of
from tdstream.store.server import FencedError

if TYPE_CHECKING:
    from tdstream.estimators.design.sample import Sample
    from tdstream.features import Features
    from tdstream.spec import Spec

log = logging.getLogger(__name__)

FIRST_SECONDS = 3.0  # fewer rows than FIRST_ROWS wait this long for more
BURST_SHARE = 0.375  # of the usual growth: no more rows may come, so a burst settles for less
EARLY = 1.5  # a design is early beside one from so many times its rows
UNKNOWN_SHARE = 0.01  # so many rows that a design does not suit, or FIRST_ROWS of them, call for another
FOLLOW_UP_ROWS = 2000
CORE_SHARE, SAVED_SECONDS, MOST_OWED_SECONDS = 0.1, 30.0, 300.0
BUSY_POLL_SECONDS, IDLE_POLL_SECONDS = 0.05, 0.5
SECONDS_A_SHARD = 0.005  # added to those, since each poll reads every manifest
LONGEST_RETRY_SECONDS = 300.0
LOOKED_BYTES, CHECKED_ROWS = 2**22, 4096  # how much of the newest data one look reads, and how much it checks
NAMED_COLUMNS = 8


class Budget:
    """Seconds of work, earned at CORE_SHARE. It starts with enough for the designs of a young stream."""

    def __init__(self) -> None:
        self._seconds, self._counted_at = SAVED_SECONDS, time.monotonic()

    @property
    def allows(self) -> bool:
        self.spend(0)
        return self._seconds > 0

    def spend(self, seconds: float) -> None:
        earned = CORE_SHARE * (time.monotonic() - self._counted_at)
        self._seconds = max(-MOST_OWED_SECONDS, min(SAVED_SECONDS, self._seconds + earned) - seconds)
        self._counted_at = time.monotonic()

    @contextmanager
    def working(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self.spend(time.thread_time() - began)


class ModelDesigner:
    """Takes one model's designs a step further at each call. All that must outlast it is on the server."""

    def __init__(self, name: str, token: str, budget: Budget) -> None:
        self.is_asked = False  # someone has wanted a fresh estimate
        self._name, self._token, self._budget = name, token, budget
        self._has_waited: Callable[[], bool] | None = None
        self._retry_pauses, self._may_retry = pauses(1.0, LONGEST_RETRY_SECONDS), after(0)
        self._level: set[int] = set()
        self._tried = 0  # the revision of the latest rebuild that it began
        self._polled_at = time.monotonic()
        self._features: tuple[str, Features] | None = None

    def step(self, plan: Plan, manifests: Sequence[Manifest], rows: int, burst: Sequence[Position] | None) -> None:
        """`rows` counts all that the stream has had. `burst` is where the logs ended when a burst last began."""
        moves = Succession(plan, self._name, self._token)
        waited, self._polled_at = time.monotonic() - self._polled_at, time.monotonic()
        try:
            with self._budget.working():
                if self._name in plan.outdated_models:
                    self._rebuild(moves, manifests)
                elif moves.lineage.successor:
                    self._budget.spend(waited)  # the shards have been working for it
                    self._judge(moves, manifests)
                elif moves.lineage.serving:
                    self._review(moves, manifests, rows, burst)
                elif self._first_is_due(moves.lineage, sum(map(_retained_rows, manifests))):
                    self._design(moves)
        except (FencedError, NotFoundError, UnavailableError):
            raise
        except Exception as error:
            stall, self._may_retry = Stall.of(error), after(next(self._retry_pauses))
            if (moves.lineage.failure or {}).get("problem") != stall.reason:
                is_known = isinstance(error, TdstreamError | MemoryError)
                log.error("model %s cannot be designed: %s", self._name, stall.reason, exc_info=not is_known)
            moves.fail(stall)
        finally:
            self._polled_at = time.monotonic()

    def _rebuild(self, moves: Succession, manifests: Sequence[Manifest]) -> None:
        """There is no contest: the successor takes over once it has caught up."""
        plan, lineage, name = moves.plan, moves.lineage, self._name
        if lineage.successor and lineage.successor.revision >= plan.revisions(name).wanted:
            self._level |= moves.level_shards(manifests)
            if len(self._level) == len(manifests):
                moves.promote()
                log.info("model %s has been rebuilt", name)
            return
        if lineage.failure and self._tried == plan.record.revision and not self._may_retry():
            return
        self._level, self._tried = set(), plan.record.revision
        if not plan.starts_afresh(name):
            rules = plan.unapplied(name) if plan.keeps_statistics(name) else []
            for shard, each in enumerate(manifests):
                if not start_without(each.state_of(plan.served(name)), rules, shard, each.progress.trimmed):
                    raise ConflictError("the rows that it needs have left the log; forget them again, with force")
            first = min((span.first.milliseconds for rule in rules for span in rule.spans if span), default=END[0])
            is_suspect = lineage.serving and lineage.serving.sampled >= first
            moves.propose_same(goes_on=True, **{"seen": 0} if is_suspect else {})  # which calls for a rival design
        elif name in plan.designed_models:
            self._design(moves)
        else:
            moves.propose(plan.spec.table_of(name), {})

    def _first_is_due(self, lineage: Lineage, rows: int) -> bool:
        if lineage.failure:
            return self._may_retry() and self._budget.allows
        self._has_waited = self._has_waited or (after(FIRST_SECONDS) if rows else None)
        return self.is_asked or rows >= FIRST_ROWS or bool(self._has_waited and self._has_waited())

    def _review(
        self, moves: Succession, manifests: Sequence[Manifest], rows: int, burst: Sequence[Position] | None
    ) -> None:
        """Designs again if that is due. The review that it keeps says what it has looked at, and found unknown."""
        plan, lineage, reached = moves.plan, moves.lineage, [each.progress.position for each in manifests]
        estimates = Estimates(plan.shards[0], plan.record.models[self._name].id)
        posted = estimates.posted()
        stored, coverage = posted.review or {}, (posted.record or {}).get("coverage", {})
        is_urgent = burst is not None and not covers(positions_of(stored.get("settled")), burst)
        if not (covers(reached, burst or ()) if is_urgent else self._budget.allows):
            return
        review = dict(stored) | ({} if stored.get("seen") == lineage.seen else {"seen": lineage.seen, "unknown": 0})
        if (looked := positions_of(stored.get("looked"))) != reached:
            review["unknown"] += self._count_unknown(plan, manifests, looked)
            review["looked"] = list(map(str, reached))
        has_grown = rows >= plan.rows_to_outgrow(self._name, BURST_SHARE if is_urgent else 1)
        fits_badly = coverage.get("variant") == lineage.serving_id and coverage.get("outgrown", False)
        if is_urgent and not fits_badly and rows > lineage.passed + lineage.seen:  # what is published may be older
            fits_badly = _is_outgrown(plan, self._name)
        strange = rows - lineage.passed - lineage.seen if fits_badly else review["unknown"]
        has_strayed = strange > min(UNKNOWN_SHARE * lineage.seen, FIRST_ROWS) * 2**lineage.strays
        # A design for a new kind of row has seen few of them, so it grows up as a young stream's does.
        since, then = rows - lineage.passed - lineage.shifted, lineage.seen - lineage.shifted
        has_grown |= (
            bool(lineage.shifted)
            and then < lineage.shifted
            and since >= max(GROWTH * then, FOLLOW_UP_ROWS, UNKNOWN_SHARE * lineage.seen)
        )
        is_due = self._may_retry() if lineage.failure else has_grown or has_strayed
        if is_urgent and not is_due:
            review["settled"] = list(map(str, reached))
        if review != stored:
            estimates.note(self._token, "review", review)
        if is_due:
            self._design(moves, has_strayed)

    def _count_unknown(self, plan: Plan, manifests: Sequence[Manifest], looked: Sequence[Position] | None) -> int:
        from tdstream.estimators.design.contest import unknown

        variant = plan.lineage(self._name).variants[0]
        if not self._features or self._features[0] != variant:
            self._features = variant, plan.spec_of(self._name, variant).features(self._name)
        states, stride = _newest_states(plan, manifests, looked)
        return stride * int(np.count_nonzero(unknown(self._features[1], states)))

    def _design(self, moves: Succession, has_strayed: bool = False) -> None:
        plan, lineage, name = moves.plan, moves.lineage, self._name
        first, model_id = plan.shards[0], plan.record.models[name].id
        ends, self.is_asked = [Log(shard).look().newest for shard in plan.shards], False
        gone = sum(latest_manifest(Checkpoints(shard)).progress.trimmed.rows for shard in plan.shards)
        import_code(plan.spec, name)
        sample, rows, sampled = _sample(plan, name)
        is_contest = lineage.serving and name not in plan.outdated_models
        forgotten = rows - sample.seen if plan.serving(name) else 0
        passed = lineage.passed if is_contest else gone + forgotten
        counts = {"passed": passed, "seen": gone + rows - passed, "strays": lineage.strays + has_strayed}
        counts["shifted"] = (counts["seen"] if has_strayed else lineage.shifted) if is_contest else 0
        if not is_contest and not sample.seen and plan.serving(name):
            if not plan.serves_table(name, plan.spec.table_of(name)):
                raise NoEstimateError("it makes its choices from data, and no rows are retained")
            moves.propose_same(goes_on=False, **counts)  # every row is forgotten, so any design will do for now
            return
        if not is_contest and not sample.seen:
            error = NoEstimateError(f"model {name} makes its choices from data, and has had no rows yet")
            self._has_waited = None
            note_failure(Estimates(first, model_id), self._token, Stall.of(error), ends)
            return
        if is_contest and lineage.serving and sample.seen < min(FIRST_ROWS, lineage.serving.about["rows"]):
            moves.dismiss(**counts)  # too little is retained
            return
        spec = plan.spec.designed(name, sample, is_final=False)
        spec.check_memory()
        table = spec.table_of(name)
        if is_contest and table == plan.spec_of(name, plan.served(name)).table_of(name):
            moves.dismiss(**counts)
            return
        self._level = set()
        moves.propose(table, _about(spec, name, sample.seen), sampled, None, **counts)
        self._retry_pauses = pauses(1.0, LONGEST_RETRY_SECONDS)

    def _judge(self, moves: Succession, manifests: Sequence[Manifest]) -> None:
        from tdstream.estimators.design.contest import should_replace

        plan, old, new = moves.plan, moves.lineage.serving, moves.lineage.successor
        assert old
        assert new
        for saved in filter(None, (manifest.models.get(new.id) for manifest in manifests)):
            if saved.stall and not saved.stall.may_pass:
                raise saved.stall.as_error()
        self._level |= moves.level_shards(manifests)
        if len(self._level) < len(manifests):
            return
        models = checkpointed(plan, self._name, [old.id, new.id])
        loses_rows = any(each.state_of(new.id).missed > each.state_of(old.id).missed for each in manifests)
        old_is_early = EARLY * old.about["rows"] <= min(new.about["rows"], FULL_ROWS)
        if loses_rows and (rogue := _new_rogue(plan, manifests)) is not None:
            moves.dismiss()  # forgetting that writer would not bring back the rows that the change gave up
            log.warning("model %s keeps its design, because writer %r is new and out of line", self._name, rogue)
        elif should_replace(models[0], models[1], old_is_early, _newest_states(plan, manifests, None)[0]):
            moves.promote()
            log.info("model %s now has a design from %d rows", self._name, new.about["rows"])
        else:
            moves.dismiss()


def _is_outgrown(plan: Plan, name: str) -> bool:
    if not (plan.keeps_statistics(name) and plan.spec_of(name, plan.served(name)).features(name).prior()):
        return False
    try:
        return "outgrown" in checkpointed(plan, name, [plan.served(name)])[0].estimate().diagnostics
    except NoValueError:
        return False


def _new_rogue(plan: Plan, manifests: Sequence[Manifest]) -> str | None:
    """A writer that is out of line, and whose rows are all retained. One that has outlasted those belongs."""
    censuses = [Census(plan.spec.schema, each.census, each.progress.position.milliseconds) for each in manifests]
    for name in writers_of(censuses)[1]:
        tallies = zip((census.writers.get(name) for census in censuses), manifests, strict=True)
        if all(not tally or tally.first >= each.progress.trimmed.position.milliseconds for tally, each in tallies):
            return name
    return None


def _retained_rows(manifest: Manifest) -> int:
    return manifest.progress.reached.rows - manifest.progress.trimmed.rows


def _sample(plan: Plan, name: str) -> tuple[Sample, int, int]:
    """Of the retained rows that the model's family can take; how many rows are retained; and the last millisecond."""
    from tdstream.estimators.design.families import completed, family_of
    from tdstream.estimators.design.sample import Sample

    schema, retained, newest = plan.spec.schema, Retained(plan), 0
    sample, description = Sample(schema), completed(plan.spec.models[name].features, schema, Sample(schema))
    check, refusals = family_of(description, schema).check if description else None, deque[InputError](maxlen=1)
    for batch, entries, *_ in retained:
        newest = max(newest, milliseconds_of(entries[-1]))
        for part in sift(
            batch, lambda part: schema.check(part, check) if check else part, lambda _, why: refusals.append(why)
        ):
            sample.add(part)
    if refusals and not sample.seen:
        raise InputError(f"its features refuse every retained row: {refusals[0].at_row(None)}")
    return sample, retained.rows, newest


def _newest_states(plan: Plan, manifests: Sequence[Manifest], since: Sequence[Position] | None) -> tuple[Floats, int]:
    """Some of the newest states after `since`, and how many rows each stands for."""
    schema, share = plan.spec.schema, LOOKED_BYTES // len(manifests)
    tables = [np.empty((0, schema.width))]
    for shard, manifest in zip(plan.shards, manifests, strict=True):
        ledger, decoder, size = manifest.progress, Decoder(plan, shard), 0
        far = [mark.position for mark in ledger.marks if ledger.reached.size - mark.size >= share]
        start = max(ledger.trimmed.position, since[shard.index] if since else Position(), *far)
        for page in Log(shard).pages(start, ledger.position):
            tables += (as_table(batch.state) for batch in decoder.batches(page))
            if (size := size + size_of(page)) > 3 * share:  # where much is retained, the marks are far apart
                break
    states = np.vstack(tables)
    stride = (1 + len(states) // CHECKED_ROWS) | 1  # odd, so that two lanes in turn are both seen
    return np.ascontiguousarray(states[::stride]), stride


def _about(spec: Spec, name: str, rows: int) -> dict[str, Any]:
    features = spec.features(name)
    found = features.findings() or {}
    return {
        "kind": found.get("kind") or spec.models[name].features["kind"],
        "features": features.count,
        "lambda": spec.models[name].options.lam,
        "columns": dict(islice(found.get("columns", {}).items(), NAMED_COLUMNS)),
        "rows": rows,
    }


def design_now(plan: Plan, name: str) -> Plan:
    """For a model that keeps no statistics, and so needs no learner: the plan with a design fit for all the rows."""
    manifests = [latest_manifest(Checkpoints(shard)) for shard in plan.shards]
    designer, ends = ModelDesigner(name, "", Budget()), [Log(shard).look().newest for shard in plan.shards]
    designer.is_asked = True
    rows = sum(manifest.progress.trimmed.rows for manifest in manifests)
    deque(retained := Retained(plan), maxlen=0)
    rows += retained.rows
    for manifest, end in zip(manifests, ends, strict=True):  # as if a learner had read them
        manifest.progress.reached = manifest.progress.reached._replace(position=end)
    designer.step(plan, manifests, rows, ends)
    plan = plan.latest()
    if (failure := plan.lineage(name).failure) and (name in plan.outdated_models or not plan.serving(name)):
        raise Stall(failure["error"], failure["problem"]).as_error()
    return plan


class Designer:
    """Designs all of a stream's models, on one thread. The learner that holds the first shard runs it."""

    def __init__(self, token: str, on_change: Callable[[], None]) -> None:
        self._token, self._on_change = token, on_change
        self._budget = Budget()
        self._models: dict[str, ModelDesigner] = {}  # by id
        self._requests: deque[FreshRequest] = deque(maxlen=MOST_REQUESTS)
        self._burst: Sequence[Position] | None = None
        self._wake = threading.Event()
        self._is_stopping = self._is_settling = self._is_first_awaited = False
        self._thread: threading.Thread | None = None

    def match(self, plan: Plan) -> None:
        if plan.tended_models and not self._thread:
            self._thread = threading.Thread(target=self._run, args=(plan,), name="tdstream-design", daemon=True)
            self._thread.start()
        self._is_first_awaited = not all(map(plan.serving, plan.designed_models))
        self._wake.set()

    def hear(self, requests: Iterable[FreshRequest]) -> None:
        for request in requests:
            if request.model_id == SETTLE or self._is_first_awaited:
                self._requests.append(request)
                self._wake.set()

    def stop(self, seconds: float) -> None:
        """A design cannot be interrupted, but without the lease it changes nothing."""
        self._is_stopping = True
        self._wake.set()
        if self._thread:
            self._thread.join(seconds)

    def _run(self, plan: Plan) -> None:
        while not self._is_stopping:
            self._wake.clear()
            try:
                plan = self._turn(plan.latest())
            except FencedError:
                return
            except ServiceError as error:  # the shard's thread meets the same, and deals with it
                log.debug("designing must wait: %s", error)
            except Exception:
                log.exception("designing must wait")
            lineages = map(plan.lineage, plan.designed_models)
            is_busy = any(len(each.variants) != 1 and not each.failure for each in lineages)
            is_busy |= any(not plan.lineage(name).failure for name in plan.outdated_models)
            pause = BUSY_POLL_SECONDS if is_busy or self._is_settling else IDLE_POLL_SECONDS
            self._wake.wait(pause + SECONDS_A_SHARD * len(plan.shards))

    def _turn(self, plan: Plan) -> Plan:
        names = {plan.record.models[name].id: name for name in plan.tended_models}
        self._models = {
            key: self._models.get(key) or ModelDesigner(name, self._token, self._budget) for key, name in names.items()
        }
        while self._requests:
            request = self._requests.popleft()
            if request.model_id == SETTLE and len(request.through) == len(plan.shards):
                self._burst = request.through
            elif designer := self._models.get(request.model_id):
                designer.is_asked = True
        manifests = [latest_manifest(Checkpoints(shard)) for shard in plan.shards if names]
        rows = sum(manifest.progress.reached.rows for manifest in manifests)
        self._is_settling = bool(names and self._burst) and not covers(
            [each.progress.position for each in manifests], self._burst or ()
        )
        for designer in self._models.values():
            if self._is_stopping:
                break
            designer.step(plan, manifests, rows, self._burst)
            if (latest := plan.latest()) is not plan:
                self._on_change()
                self._wake.set()
                return latest
        return plan
