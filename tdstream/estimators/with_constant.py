"""The gain is the weight of a constant feature, so a family that declares none is given one."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.features import Features, from_description
from tdstream.features.base import Rows


class WithConstant(Features):
    """The features of `family`, and then one that is always 1."""

    def __init__(self, family: Features | dict[str, Any]) -> None:
        self.inner = inner = family if isinstance(family, Features) else from_description(family)
        for name in ("state_size", "states", "codes", "largest", "fallible", "wants_ridge", "has_units", "places"):
            setattr(self, name, getattr(inner, name))
        self.count, self.active = inner.count + 1, inner.active and inner.active + 1
        self.code = getattr(inner, "code", None)

    def rows(self, states: Floats) -> Rows:
        indices, values = self.inner.compute(states)
        if indices.shape[1]:
            indices = np.column_stack([indices, np.full(len(states), self.inner.count, indices.dtype)])
        return Rows(indices, np.column_stack([values, np.ones(len(states))]) if values.shape[1] else values)

    def check(self, states: Array, column: str) -> None:
        self.inner.check(states, column)

    def known_labels(self) -> dict[int, list[Any]]:
        return self.inner.known_labels()

    def constant(self) -> Floats:
        return np.eye(1, self.count, self.count - 1).ravel()

    def bounds(self) -> tuple[Floats, Floats] | None:
        return self.inner.bounds()

    def names(self) -> list[str]:
        return [*self.inner.names(), "constant"]

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "family": self.inner.describe()}

    def stored(self) -> dict[str, Any]:
        return {"kind": self.kind, "family": self.inner.stored()}
