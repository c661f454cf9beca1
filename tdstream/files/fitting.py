"""Runs a spec's models over a log, with no server."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tdstream.data.transitions import Transitions
from tdstream.errors import DivergedError, NoValueError, SpecError
from tdstream.estimators.design.sample import Sample
from tdstream.estimators.estimate import Estimate
from tdstream.files.reader import NumberedBatch, OnProgress, ReadSummary, SourceReader
from tdstream.files.roles import Roles
from tdstream.files.rows import NamedArrays, as_transitions, count, evenly
from tdstream.files.sources.table import chunk_rows
from tdstream.files.spill import Spool
from tdstream.spec import Spec, load_spec

if TYPE_CHECKING:
    from tdstream.estimators.held_out import HeldOut
    from tdstream.estimators.model import Model
    from tdstream.estimators.ranking import Ranking


@dataclass(eq=False, repr=False)
class Fit(Mapping[str, Estimate]):
    """Estimates by model name. A model in `failures` has none: asking for it raises its error."""

    summary: ReadSummary
    columns: Roles
    models: dict[str, Model]
    estimates: dict[str, Estimate] = field(default_factory=dict)
    failures: dict[str, NoValueError | DivergedError] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Estimate:
        if name in self.failures:
            raise self.failures[name]
        return self.estimates[name]

    def __contains__(self, name: object) -> bool:
        return name in self.estimates

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    def __repr__(self) -> str:
        return f"Fit({self.estimates | self.failures})"

    @cached_property
    def rankings(self) -> list[Ranking]:
        """Which model is the most accurate, for each set of models that can be compared."""
        from tdstream.estimators.ranking import rank

        return rank({name: model for name, model in self.models.items() if name in self}, self.estimates)

    def held_out(self, name: str) -> HeldOut | None:
        """The model's error on returns that it did not learn from, beside a constant's. None if there is no telling."""
        estimate = self[name]
        for ranking in self.rankings if len(self.models) > 1 else ():
            if name in ranking.held_out:
                return ranking.held_out[name]
        return self.models[name].held_out(estimate) if name in self.models else None


def fit(
    spec: Any, source: Any, *, progress: OnProgress | None = None, on_batch: Callable[[Transitions], None] | None = None
) -> Fit:
    """Learn all of the spec's models in one reading of a log: files, a data frame or a dict of arrays.

    If a model makes choices from data, the rows wait on disk until a sample of the whole log has settled them.
    A model that fails does not stop the others. If all fail, the first one's error is raised.
    `on_batch` sees each batch of checked transitions.
    """
    spec = load_spec(spec)
    if not spec.models:
        raise SpecError("models: there is nothing to fit; add a [models.NAME] table")
    spec.check_memory()
    undesigned = list(filter(spec.needs_design, spec.models))

    def advance(share: float) -> None:
        if progress:
            progress(share / (2 if undesigned else 1))

    log = SourceReader(source, spec, advance)
    with ExitStack() as cleanup:
        batches = log.batches()
        if undesigned:
            sample = Sample(log.schema)
            spool = cleanup.enter_context(Spool(_sampled(log, batches, sample)))
            for name in undesigned:
                spec = spec.designed(name, sample)
            del sample  # learning needs the room
            spec.check_memory()
            batches = _replayed(spool, advance)
        improved = [name for name, model in spec.models.items() if model.estimator.needs_all_samples]
        models = {name: spec.build(name) for name in spec.models if name not in improved}
        keep = max(map(spec.sample_limit, improved), default=0)
        samples = _learn(log, batches, list(models.values()), keep, on_batch)
    result = Fit(log.summary, {role: list(dict.fromkeys(names)) for role, names in log.roles.items()}, models)
    columns = spec.columns.model_dump(mode="json", exclude_none=True)  # so that the log can be valued later
    columns |= {"likely_decimal": log.proven_mark} if log.proven_mark else {}
    for name in spec.models:
        try:
            estimate = _solved(models[name]) if name in models else _improved(spec, name, samples)
            # The row after a step that was left out looks like the start of an episode.
            starts = estimate.starts and replace(
                estimate.starts, breaks=estimate.starts.breaks + log.summary.steps_left_out
            )
            if log.summary.caution and spec.models[name].estimator.is_discounted:  # a gain allows for it
                notes = [*estimate.notes, log.summary.caution]
                estimate = estimate.replace(diagnostics=estimate.diagnostics | {"notes": notes})
            result.estimates[name] = estimate.replace(columns=columns, starts=starts)
        except (NoValueError, DivergedError) as error:
            result.failures[name] = error
    if not result.estimates:
        raise next(iter(result.failures.values()))
    return result


def _sampled(log: SourceReader, batches: Iterable[NumberedBatch], sample: Sample) -> Iterator[NamedArrays]:
    """In chunks of one size, so that the file's format has no say in the sample."""
    checked = (log.checked(batch).columns() | {"row": batch.steps["row"]} for batch in batches)
    for steps in evenly(checked, chunk_rows(2 * log.schema.width + (log.schema.signals or 1))):
        sample.add(as_transitions(steps))
        yield steps


def _replayed(spool: Spool, progress: OnProgress) -> Iterator[NumberedBatch]:
    for steps in spool:
        yield NumberedBatch(as_transitions(steps), steps)
        progress(count(steps) / spool.length)


def _learn(
    log: SourceReader,
    batches: Iterable[NumberedBatch],
    models: list[Model],
    keep: int,
    on_batch: Callable[[Transitions], None] | None,
) -> _Newest:
    samples = _Newest(keep)
    for batch in batches:
        if on_batch or keep or log.has_limits:
            checked = log.checked(batch)
        if on_batch:
            on_batch(checked)
        if keep:
            samples.add(checked)
        for model in models:
            with log.naming(batch), suppress(DivergedError):  # it stays stopped, and says so when it is solved
                model.learn_many(batch.transitions)
    return samples


def _solved(model: Model) -> Estimate:
    if model.stopped:
        raise DivergedError(model.stopped)
    return model.estimate()


def _improved(spec: Spec, name: str, samples: _Newest) -> Estimate:
    batch = samples.last(spec.sample_limit(name))
    return spec.improve(name, batch).replace(coverage={"samples": len(batch), "unused": samples.seen - len(batch)})


class _Newest:
    """The latest transitions, for models that need all their samples at once."""

    def __init__(self, limit: int) -> None:
        self.seen = 0
        self._limit, self._held = limit, 0
        self._batches = deque[Transitions]()

    def add(self, batch: Transitions) -> None:
        self.seen += len(batch)
        self._held += len(batch)
        self._batches.append(batch)
        while self._held - len(self._batches[0]) >= self._limit:
            self._held -= len(self._batches.popleft())

    def last(self, count: int) -> Transitions:
        return Transitions.concatenate(list(self._batches))[-count:]
