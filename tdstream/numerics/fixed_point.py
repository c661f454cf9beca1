"""From the sums to weights, with the jackknife."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.errors import NoValueError
from tdstream.numerics.jackknife import Jackknife
from tdstream.numerics.solve import NO_VALUE, System
from tdstream.numerics.sums import Sums

_FEWEST_GROUPS = 8


def fixed_point(
    sums: Sums, visited: Array, ridge: float, one_hot: bool, endless: bool, unit: float, intervals: bool = True
) -> dict[str, Any]:
    """The fields of an estimate. `unit` is what the newest row weighs."""
    b = sums.b.sum(axis=0)
    if not visited.any():
        return {"weights": np.zeros(b.T.shape), "visited": visited, "diagnostics": {"visited": 0, "rank": 0}}
    if endless and b.any():
        raise NoValueError(NO_VALUE)
    matrix, by_group = sums.matrices()
    system = System(matrix, b, sums.mass.sum(axis=0), visited, ridge * unit, one_hot)
    fields = {"weights": np.ascontiguousarray(system.weights.T), "visited": visited}
    if not intervals:
        return fields
    jackknife = _jackknife(sums, system, by_group, visited, unit) if len(sums.table) > 1 else None
    return fields | {"jackknife": jackknife, "diagnostics": system.diagnostics()}


def _jackknife(
    sums: Sums, system: System, by_group: Callable[[Floats], Floats], visited: Array, unit: float
) -> Jackknife:
    """Leaving out group g moves the weights by d, where A d = A_g (θ + d) − b_g.

    A group is a small part of A, so iterating that equation with A's own factors soon settles.
    """
    b, mass = sums.b, sums.mass
    shifts = np.zeros(b.shape)
    if np.count_nonzero(mass.any(axis=1)) < _FEWEST_GROUPS:
        return Jackknife.unknown(shifts.transpose(2, 0, 1))
    for _ in range(4 if b.shape[2] <= 256 else 2):
        pull = by_group(system.weights + shifts) - b
        shifts = system.solve(pull.reshape(-1, b.shape[2])).reshape(b.shape)
    return Jackknife.of(np.ascontiguousarray(shifts.transpose(2, 0, 1)), mass * visited / unit)
