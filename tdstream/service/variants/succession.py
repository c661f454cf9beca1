"""Replacing a model by another variant of it, while the old one goes on serving.

A successor is one more model to every shard, which learns the retained log under its own id and then keeps in step.
Each move here is one write to the model's lineage, and the shards follow that, so a kill at any point loses nothing.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tdstream.service.manifest import Manifest, Stall
from tdstream.service.plan import Plan
from tdstream.store.lineages import Lineage, Variant, swap_lineage
from tdstream.store.server import random_id


class Succession:
    """The moves that are open to one model, as of one plan. Each raises SupersededError if that is out of date."""

    def __init__(self, plan: Plan, name: str, token: str) -> None:
        self.plan, self.name, self.lineage = plan, name, plan.lineage(name)
        self._token = token

    def propose(self, design: dict[str, Any], about: dict[str, Any], **counts: Any) -> None:
        """`design` has the keys of the model's table that differ. With nothing to catch up with, it serves at once."""
        variant, lineage = Variant(random_id(), about), replace(self.lineage, failure=None, **counts)
        has_rival = lineage.serving and self.plan.keeps_statistics(self.name)
        new = replace(lineage, successor=variant) if has_rival else replace(lineage, serving=variant, strays=0)
        self._write(new, {variant.id: design})

    def level_shards(self, manifests: Sequence[Manifest]) -> set[int]:
        """Those on which the successor has come as far as the model that it would replace."""
        old, new = self.lineage.variants
        return {
            index
            for index, manifest in enumerate(manifests)
            if {old, new} <= manifest.models.keys()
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
