"""Which states of a table lead to an ending, as with no discount they must to have a value. A's pattern says."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components, dijkstra

from tdstream.data.numbers import Array, Floats

_ROUNDING = 1e-11  # of an entry of A, beside its state's visits
_SURELY_RECURRENT = 30  # visits


def sort_out(matrix: Any, b: Floats, mass: Floats, visited: Array, row_weight: float) -> tuple[Array, Array]:
    """Returns the states that lead to an ending, and those that are endings themselves and so worth 0.

    A state whose row of A adds up to more than nothing has ended an episode. States from which neither a reward nor a
    way out can be reached are absorbing. If there are no endings of either kind, those that are only ever reached are.
    """
    exits = visited & (matrix @ np.ones(len(mass)) > _ROUNDING * mass)
    if (exits == visited).all():
        return visited, np.zeros(len(mass), bool)
    backwards = _backwards(matrix, mass, visited)
    reached = ~visited & (np.diff(backwards.indptr) > 0)
    endings = visited & ~_leading_to(exits | reached | (visited & b.any(axis=0)), backwards)
    if not (exits.any() or endings.any()):
        endings = reached & _are_ends(-(np.ones(len(mass)) @ matrix)[reached] / row_weight, mass[visited] / row_weight)
    return visited & ~endings & _leading_to(exits | endings, backwards), endings


def never_seen_to_end(matrix: Any, mass: Floats, visited: Array, ended: Array) -> Floats:
    """For each state that leads to none that has `ended`, the visits to the states that it circles among; else 0."""
    visits = np.zeros(len(mass))
    if ended.all():
        return visits
    backwards = _backwards(matrix, mass, visited)
    stuck = np.flatnonzero(visited & ~_leading_to(ended, backwards))
    if len(stuck):
        classes = connected_components(backwards[stuck][:, stuck], connection="strong")[1]
        visits[stuck] = np.bincount(classes, mass[stuck])[classes]
    return visits


def recurrent_classes(matrix: Any, mass: Floats, visits: Floats) -> tuple[Array, Array]:
    """For each state the number of its recurrent class, or -1; and which states lead to such a class.

    Any run stops somewhere, so a set with few visits counts for nothing: neither as a class nor as a way out of one.
    """
    backwards = _backwards(matrix, mass, mass > 0)
    sets = connected_components(backwards, connection="strong")[1]
    recurs = (np.bincount(sets) > 1) | (np.bincount(sets, matrix.diagonal() < mass * (1 - _ROUNDING)) > 0)
    sizes = np.bincount(sets, visits) * recurs
    is_large = (recurs & (sizes >= min(_SURELY_RECURRENT, sizes.max())))[sets]
    known = _leading_to(is_large, backwards)
    later, earlier = backwards.nonzero()
    left = sets[earlier[known[later] & (sets[later] != sets[earlier])]]
    return np.where(is_large & ~np.isin(sets, left), sets, -1), known


def _backwards(matrix: Any, mass: Floats, visited: Array) -> Any:
    """The graph with an edge from each state to those that lead to it."""
    entries = sparse.coo_array(matrix)
    real = (np.abs(entries.data) > _ROUNDING * mass[entries.row]) & visited[entries.row]
    rows, columns = entries.row[real].astype(np.int32), entries.col[real].astype(np.int32)
    return sparse.csr_array((np.ones(len(rows)), (columns, rows)), matrix.shape)


def _leading_to(targets: Array, backwards: Any) -> Array:
    if not targets.any():
        return targets
    steps = dijkstra(backwards, indices=np.flatnonzero(targets), min_only=True, unweighted=True)
    return np.asarray(np.isfinite(steps))


def _are_ends(arrivals: Array, visits: Floats) -> bool:
    """An endless run also stops somewhere new, but not again and again at the same few states."""
    return bool(2 * arrivals[arrivals > 1.5].sum() >= arrivals.sum() or visits.max() < 1.5)
