"""Replacing a model by another variant of it, while the old one goes on serving.

A new design, a changed table and a `forget` all go this way. A successor is one more model to every shard. It starts
empty or from an earlier save of its parent, learns the retained log under its own id, and then keeps in step.
Each move here is one write to the model's lineage, and the shards follow that, so a kill at any point loses nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tdstream.service.manifest import Manifest, Stall
from tdstream.service.plan import Plan, digest_of
from tdstream.store.lineages import Lineage, Variant, swap_lineage
from tdstream.store.server import random_id


class Succession:
    """The moves that are open to one model, as of one plan. Each raises SupersededError if that is out of date."""

    def __init__(self, plan: Plan, name: str, token: str) -> None:
        self.plan, self.name, self.lineage = plan, name, plan.lineage(name)
        self._token = token

    def propose(
        self, table: dict[str, Any], about: dict[str, Any], sampled: int = 0, parent: str | None = None, **counts: Any
    ) -> None:
        """`table` is the model's, with its design. With nothing to catch up with, it serves at once."""
        plan, lineage = self.plan, replace(self.lineage, failure=None, **counts)
        variant = Variant(
            random_id(), about, plan.record.revision, digest_of(plan.spec.table_of(self.name)), parent, sampled
        )
        has_rival = plan.serving(self.name) and plan.keeps_statistics(self.name)
        new = replace(lineage, successor=variant) if has_rival else replace(lineage, serving=variant, strays=0)
        self._write(new, {variant.id: table})

    def propose_same(self, goes_on: bool, **counts: Any) -> None:
        """The serving variant's table and design again. If it `goes_on`, it keeps the sums that are not forgotten."""
        old, serving = self.plan.served(self.name), self.lineage.serving or Variant("", {})
        table = self.plan.spec_of(self.name, old).table_of(self.name)
        self.propose(table, serving.about, serving.sampled, old if goes_on else None, **counts)

    def level_shards(self, manifests: Sequence[Manifest]) -> set[int]:
        """Those on which the successor has come as far as the model that it would replace."""
        assert self.lineage.successor
        old, new = self.plan.served(self.name), self.lineage.successor.id
        return {
            index
            for index, manifest in enumerate(manifests)
            if {old, new} <= manifest.models.keys()
            and not (manifest.models[new].drops or manifest.models[new].stall)
            and manifest.bookmark_of(new).reached.position >= manifest.bookmark_of(old).reached.position
        }

    def promote(self) -> None:
        self._write(replace(self.lineage, serving=self.lineage.successor, successor=None, strays=0), {})

    def dismiss(self, **counts: Any) -> None:
        self._write(replace(self.lineage, successor=None, failure=None, **counts), {})

    def fail(self, stall: Stall) -> None:
        failure = {"error": stall.error, "problem": stall.reason, "lease": self._token}
        self._write(replace(self.lineage, successor=None, failure=failure), {})

    def _write(self, new: Lineage, designs: dict[str, dict[str, Any]]) -> None:
        swap_lineage(
            self.plan.shards[0], self.plan.record.models[self.name].id, self._token, self.lineage, new, designs
        )
