"""A stream as one version of its record, and of its models' lineages, describes it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tdstream.errors import NoEstimateError, NotFoundError
from tdstream.features.code import UserFunction
from tdstream.store import settings
from tdstream.store.catalog import Catalog, Record
from tdstream.store.lineages import Lineage, lineages_of, read_design
from tdstream.store.revisions import Forgetting, Revisions
from tdstream.store.shard import Shard

if TYPE_CHECKING:
    from tdstream.data.bounds import Bounds
    from tdstream.data.transitions import Transitions
    from tdstream.estimators.model import Model
    from tdstream.spec import Spec

MEGABYTE = 2**20
FIRST_ROWS = 300  # a design from fewer is a stopgap
FULL_ROWS = 120_000  # a design's sample holds no more
GROWTH, GROWTH_WHEN_FULL = 4, 16
HISTORY_SHARE = 1 / 8  # of a server's memory, at most, for one stream
ESTIMATES_SHARE = 1 / 4  # of the history; the rest is for sealed sums


@dataclass(frozen=True)
class Plan:
    catalog: Catalog
    record: Record
    lineages: dict[str, Lineage] = field(default_factory=dict)  # by name; only `latest` reads them

    @cached_property
    def spec(self) -> Spec:
        from tdstream.spec import Spec  # pydantic is slow to import, and a query does not need it

        return Spec.from_stored(self.record.spec)

    @cached_property
    def shards(self) -> list[Shard]:
        return self.catalog.shards(self.record)

    @property
    def retain_bytes(self) -> int:
        """For each shard."""
        return int(self.spec.retain_mb * MEGABYTE / self.record.shards)

    @property
    def backlog_bytes(self) -> int:
        """For each shard."""
        return self.record.backlog_bytes // self.record.shards

    @property
    def lag_bytes(self) -> int:
        """How far behind its shard a model may be, and still find all its rows in the log."""
        return self.retain_bytes + self.backlog_bytes

    @cached_property
    def _history_bytes(self) -> float:
        """For each model."""
        memory, wanted = settings.memory(self.shards[0]), self.spec.history_mb * MEGABYTE
        return (min(wanted, HISTORY_SHARE * memory[1]) if memory else wanted) / max(1, len(self.record.models))

    @property
    def past_bytes(self) -> int:
        """For one model's kept estimates."""
        return int(self._history_bytes * ESTIMATES_SHARE)

    @property
    def sealed_bytes(self) -> int:
        """For one model's sealed sums on one shard."""
        return int(self._history_bytes * (1 - ESTIMATES_SHARE) / self.record.shards)

    @cached_property
    def bounds(self) -> list[tuple[int, Bounds]]:
        """Those that the stream has had, each with the millisecond at which it began."""
        from tdstream.data.bounds import Bounds

        return [(began, Bounds(table, self.spec.schema)) for began, table in self.record.bounds]

    @cached_property
    def solving_options(self) -> dict[str, dict[str, Any]]:
        """By model. Every solve needs them, and the spec would check them each time."""
        return {name: self.spec.solving_options(name) for name in self.spec.models}

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The `[columns]` table, which an estimate keeps for its queries."""
        return self.spec.columns.model_dump(mode="json", exclude_none=True)

    @cached_property
    def watched(self) -> dict[str, Any]:
        return self.spec.watched

    def within_bounds(self, batch: Transitions) -> Transitions:
        return self.bounds[-1][1].check(batch) if self.bounds else batch

    @cached_property
    def designed_models(self) -> list[str]:
        """Those that make choices from data."""
        return list(filter(self.spec.needs_design, self.record.models))

    @property
    def learned_models(self) -> dict[str, str]:
        """The names of the models that the shards learn, by the id of each variant."""
        return {
            variant: name
            for name in filter(self.keeps_statistics, self.record.models)
            for variant in {self.serving(name), *self.lineage(name).variants}
            if variant
        }

    def keeps_statistics(self, name: str) -> bool:
        """LSPI works from the retained samples instead."""
        return not self.spec.models[name].estimator.needs_all_samples

    def lineage(self, name: str) -> Lineage:
        return self.lineages.get(name, Lineage())

    def revisions(self, name: str) -> Revisions:
        return self.record.revisions.get(self.record.models[name].id, Revisions())

    def _served_revision(self, name: str) -> int:
        serving = self.lineage(name).serving
        return serving.revision if serving else self.revisions(name).born

    @cached_property
    def outdated_models(self) -> list[str]:
        """Those that have yet to follow a `forget` or a change of their table."""
        behind = (name for name in self.record.models if self._served_revision(name) < self.revisions(name).wanted)
        return [name for name in behind if self.serving(name) or name not in self.designed_models]

    @property
    def tended_models(self) -> list[str]:
        """Those whose lineage may have to move."""
        return list(dict.fromkeys([*self.outdated_models, *self.designed_models]))

    def unapplied(self, name: str) -> list[Forgetting]:
        """What the serving variant has yet to forget."""
        return [each for each in self.record.forgotten if each.revision > self._served_revision(name)]

    def serves_table(self, name: str, table: dict[str, Any]) -> bool:
        """Whether the serving variant was made from that table."""
        serving, first = self.lineage(name).serving, self.revisions(name).first_table
        return digest_of(table) == ((serving and serving.table) or digest_of(first or self.spec.table_of(name)))

    def starts_afresh(self, name: str) -> bool:
        """Whether the serving variant's successor must begin with nothing but the retained rows."""
        is_spoiled = self._served_revision(name) < self.revisions(name).afresh
        return is_spoiled or not self.serving(name) or not self.serves_table(name, self.spec.table_of(name))

    def rows_to_outgrow(self, name: str, share: float = 1.0) -> float:
        """How many rows the stream will have had when the model is next designed, with `share` of the usual growth."""
        lineage = self.lineage(name)
        grown = max(1, lineage.seen) * share * (GROWTH_WHEN_FULL if lineage.seen >= FULL_ROWS else GROWTH)
        return lineage.passed + (min(grown, FIRST_ROWS) if lineage.seen < FIRST_ROWS else grown)

    def serving(self, name: str) -> str | None:
        """The variant that answers for the model; None until it has a design. If it needs none, its own id."""
        if variant := self.lineage(name).serving_id:
            return variant
        is_designed = (
            self._as_born(name).needs_design(name) if self._has_changed(name) else name in self.designed_models
        )
        return None if is_designed else self.record.models[name].id

    def _has_changed(self, name: str) -> bool:
        return self.revisions(name).first_table is not None

    def _as_born(self, name: str) -> Spec:
        table = self.revisions(name).first_table
        return self.spec.with_design(name, table) if table else self.spec

    def served(self, name: str) -> str:
        """As `serving`, but NoEstimateError until the model has a design."""
        if not (variant := self.serving(name)):
            why = (self.lineage(name).failure or {}).get("problem", "it needs transitions and a learner")
            raise NoEstimateError(f"model {name} of {self.record.name} has no design yet: {why}")
        return variant

    def spec_of(self, name: str, variant: str) -> Spec:
        """With that variant's design in the model's table."""
        if variant == (model_id := self.record.models[name].id):
            return self._as_born(name)
        return self._as_born(name).with_design(name, read_design(self.shards[0], model_id, variant))

    def model_name(self, name: str | None, *algorithms: str) -> str:
        """`name`, or else the first model, preferring `algorithms` in their order and allowing no others."""
        models = self.record.models
        fitting = [key for kind in algorithms for key in models if models[key].algorithm == kind]
        choices = fitting if algorithms else list(models)
        if name in choices or (name is None and choices):
            return name or choices[0]
        wanted = f"{' or '.join(algorithms)} model".strip() + ("" if name is None else f" {name!r:.80}")
        have = ", ".join(f"{key} ({model.algorithm})" for key, model in models.items()) or "none"
        raise NotFoundError(f"stream {self.record.name} has no {wanted}; its models: {have}")

    def algorithms(self, fits: Callable[[type[Model]], bool]) -> list[str]:
        """Those that fit, with the ones that improve a policy first."""
        from tdstream.estimators.registry import ESTIMATORS

        fitting = (name for name, estimator in ESTIMATORS.items() if fits(estimator))
        return sorted(fitting, key=lambda name: not ESTIMATORS[name].needs_all_samples)

    def runs_user_code(self, name: str, variant: str) -> bool:
        """Whether it may: through a function, a class of features, or the features of a policy that it follows."""
        parts = _parts(self.spec_of(name, variant) if self._has_changed(name) else self.spec, name)
        return any({"function", "estimate"} & part.keys() or ":" in str(part.get("kind")) for part in parts)

    def build(self, name: str, variant: str) -> Model:
        """An empty model that is sure to be able to learn here: any function of the user's is imported now."""
        spec = self.spec_of(name, variant)
        import_code(spec, name)
        return spec.build(name)

    def latest(self) -> Plan:
        record = self.catalog.get(self.record.name)
        if record is None or record.id != self.record.id or record.state == "deleting":
            raise NotFoundError(f"stream {self.record.name} has been deleted, or the server has lost its data")
        found = lineages_of(self.shards[0], (model.id for model in record.models.values()))
        if any(each.revision > record.revision for one in found for each in (one.serving, one.successor) if each):
            return self.latest()  # the record changed between the two reads
        lineages = {name: each for name, each in zip(record.models, found, strict=True) if each != Lineage()}
        return self if (record, lineages) == (self.record, self.lineages) else Plan(self.catalog, record, lineages)


def digest_of(table: dict[str, Any]) -> str:
    return hashlib.blake2b(json.dumps(table, sort_keys=True).encode(), digest_size=8).hexdigest()


def import_code(spec: Spec, name: str) -> None:
    for part in _parts(spec, name):
        if "function" in part:
            UserFunction(part["function"]).resolve()


def _parts(spec: Spec, name: str) -> list[dict[str, Any]]:
    return [part for _, part in spec.models[name] if isinstance(part, dict)]
