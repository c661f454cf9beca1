"""With no discount, which states of a table have a value. A's pattern says which states lead to which."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from tdstream.data.numbers import Array, Floats

_ROUNDING = 1e-11  # of an entry of A, beside its state's visits


def sort_out(matrix: Any, b: Floats, mass: Floats, visited: Array, row_weight: float) -> tuple[Array, Array]:
    """Returns the states that lead to an ending, and those that are endings themselves and so worth 0.

    A state whose row of A adds up to more than nothing has ended an episode. States from which neither a reward nor a
    way out can be reached are absorbing. If there are no endings of either kind, those that are only ever reached are.
    """
    rounding = _ROUNDING * mass
    exits = visited & (matrix @ np.ones(len(mass)) > rounding)
    if (exits == visited).all():
        return visited, np.zeros(len(mass), bool)
    entries = sparse.coo_array(matrix)
    real = (np.abs(entries.data) > rounding[entries.row]) & visited[entries.row]
    rows, columns = entries.row[real].astype(np.int32), entries.col[real].astype(np.int32)
    backwards = sparse.csr_array((np.ones(len(rows)), (columns, rows)), matrix.shape)
    reached = ~visited & (np.bincount(columns, minlength=len(mass)) > 0)
    endings = visited & ~_leading_to(exits | reached | (visited & b.any(axis=0)), backwards)
    if not (exits.any() or endings.any()):
        endings = reached & _are_ends(-(np.ones(len(mass)) @ matrix)[reached] / row_weight, mass[visited] / row_weight)
    return visited & ~endings & _leading_to(exits | endings, backwards), endings


def _leading_to(targets: Array, backwards: Any) -> Array:
    if not targets.any():
        return targets
    steps = dijkstra(backwards, indices=np.flatnonzero(targets), min_only=True, unweighted=True)
    return np.asarray(np.isfinite(steps))


def _are_ends(arrivals: Array, visits: Floats) -> bool:
    """An endless run also stops somewhere new, but not again and again at the same few states."""
    return bool(2 * arrivals[arrivals > 1.5].sum() >= arrivals.sum() or visits.max() < 1.5)
