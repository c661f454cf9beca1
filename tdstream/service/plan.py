"""A stream as one version of its record describes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tdstream.errors import NotFoundError
from tdstream.features.code import UserFunction
from tdstream.store.catalog import Catalog, Record
from tdstream.store.shard import Shard

if TYPE_CHECKING:
    from tdstream.estimators.model import Model
    from tdstream.spec import Spec

MEGABYTE = 2**20


@dataclass(frozen=True)
class Plan:
    catalog: Catalog
    record: Record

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

    @property
    def learned_models(self) -> dict[str, str]:
        """The names, by id, of the models that keep statistics. LSPI works from the retained samples instead."""
        learned = self.algorithms(lambda estimator: not estimator.needs_all_samples)
        return {model.id: name for name, model in self.record.models.items() if model.algorithm in learned}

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

    def build(self, name: str) -> Model:
        """An empty model that is sure to be able to learn here: any function of the user's is imported now."""
        for part in self._parts(name):
            if "function" in part:
                UserFunction(part["function"]).resolve()
        return self.spec.build(name)

    def _parts(self, name: str) -> list[dict[str, Any]]:
        return [part for _, part in self.spec.models[name] if isinstance(part, dict)]

    def latest(self) -> Plan:
        record = self.catalog.get(self.record.name)
        if record is None or record.id != self.record.id or record.state == "deleting":
            raise NotFoundError(f"stream {self.record.name} has been deleted, or the server has lost its data")
        return self if record == self.record else Plan(self.catalog, record)
