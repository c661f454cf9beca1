"""A stream as one version of its record, and of its models' lineages, describes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tdstream.errors import NoEstimateError, NotFoundError
from tdstream.features.code import UserFunction
from tdstream.store.catalog import Catalog, Record
from tdstream.store.lineages import Lineage, lineages_of, read_design
from tdstream.store.shard import Shard

if TYPE_CHECKING:
    from tdstream.estimators.model import Model
    from tdstream.spec import Spec

MEGABYTE = 2**20
FIRST_ROWS = 300  # a design from fewer is a stopgap
FULL_ROWS = 120_000  # a design's sample holds no more
GROWTH, GROWTH_WHEN_FULL = 4, 16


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

    def rows_to_outgrow(self, name: str, share: float = 1.0) -> float:
        """How many rows the stream will have had when the model is next designed, with `share` of the usual growth."""
        lineage = self.lineage(name)
        grown = max(1, lineage.seen) * share * (GROWTH_WHEN_FULL if lineage.seen >= FULL_ROWS else GROWTH)
        return lineage.passed + (min(grown, FIRST_ROWS) if lineage.seen < FIRST_ROWS else grown)

    def serving(self, name: str) -> str | None:
        """The variant that answers for the model; None until it has a design. If it needs none, its own id."""
        return self.lineage(name).serving_id or (None if name in self.designed_models else self.record.models[name].id)

    def served(self, name: str) -> str:
        """As `serving`, but NoEstimateError until the model has a design."""
        if not (variant := self.serving(name)):
            why = (self.lineage(name).failure or {}).get("problem", "it needs transitions and a learner")
            raise NoEstimateError(f"model {name} of {self.record.name} has no design yet: {why}")
        return variant

    def spec_of(self, name: str, variant: str) -> Spec:
        """With that variant's design in the model's table."""
        if variant == (model_id := self.record.models[name].id):
            return self.spec
        return self.spec.with_design(name, read_design(self.shards[0], model_id, variant))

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

    def runs_user_code(self, name: str) -> bool:
        """Whether it may: through a function, a class of features, or the features of a policy that it follows."""
        return any({"function", "estimate"} & part.keys() or ":" in str(part.get("kind")) for part in self._parts(name))

    def build(self, name: str, variant: str) -> Model:
        """An empty model that is sure to be able to learn here: any function of the user's is imported now."""
        self.import_code(name)
        return self.spec_of(name, variant).build(name)

    def import_code(self, name: str) -> None:
        for part in self._parts(name):
            if "function" in part:
                UserFunction(part["function"]).resolve()

    def _parts(self, name: str) -> list[dict[str, Any]]:
        return [part for _, part in self.spec.models[name] if isinstance(part, dict)]

    def latest(self) -> Plan:
        record = self.catalog.get(self.record.name)
        if record is None or record.id != self.record.id or record.state == "deleting":
            raise NotFoundError(f"stream {self.record.name} has been deleted, or the server has lost its data")
        found = lineages_of(self.shards[0], (model.id for model in record.models.values()))
        lineages = {name: each for name, each in zip(record.models, found, strict=True) if each != Lineage()}
        return self if (record, lineages) == (self.record, self.lineages) else Plan(self.catalog, record, lineages)
