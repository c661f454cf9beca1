"""The trace of the lane that TD is working on, and the vector operations on it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.core.kernels.jit import FADED, FAINTEST, kernel, leaf, value_at
from tdstream.core.transitions import Array
from tdstream.features.base import Floats, Rows


class Workspace(NamedTuple):
    """For sparse features, `features` lists where the trace and the pending update may be non-zero."""

    trace: Floats  # (K,)
    pending: Floats  # (R, K): the update that waits for the episode's end; (0, K) for other variants
    features: Array  # (K,); empty for dense features
    listed: Array  # (K,)
    seen: Array  # (K,)
    owed: Floats  # (R,), as are the rest
    old_values: Floats
    errors: Floats
    peaks: Floats

    @staticmethod
    def of(seen: Array, signals: int, sparse: bool, episodic: bool) -> Workspace:
        size = len(seen)
        lists = np.zeros(size * sparse, np.uint32), np.zeros(size * sparse, np.bool_)
        return Workspace(np.zeros(size), np.zeros((signals * episodic, size)), *lists, seen, *np.zeros((4, signals)))


@leaf
def products(rows: Rows, row: int, trace: Floats, weights: Floats) -> tuple[float, float, float]:
    """φ·trace, φ·weights and φ·φ"""
    along = value = square = 0.0
    if rows.indices.shape[1]:
        for active in range(rows.indices.shape[1]):
            feature, number = rows.indices[row, active], value_at(rows, row, active)
            along += number * trace[feature]
            value += number * weights[feature]
            square += number * number
    else:
        phi = rows.values[row]
        for feature in range(len(phi)):
            along += phi[feature] * trace[feature]
            value += phi[feature] * weights[feature]
            square += phi[feature] * phi[feature]
    return along, value, square


@leaf
def add_features(rows: Rows, row: int, factor: float, vector: Floats) -> None:
    if rows.indices.shape[1]:
        for active in range(rows.indices.shape[1]):
            vector[rows.indices[row, active]] += factor * value_at(rows, row, active)
    else:
        phi = rows.values[row]
        for feature in range(len(phi)):
            vector[feature] += factor * phi[feature]


@leaf
def enlist(work: Workspace, length: int, rows: Rows, row: int, tally: Any) -> int:
    for active in range(rows.indices.shape[1]):
        feature = rows.indices[row, active]
        if not work.listed[feature] and value_at(rows, row, active) != 0:
            work.features[length], work.listed[feature] = feature, True
            length += 1
            tally.seen += not work.seen[feature]
            work.seen[feature] = True
    return length


@leaf
def settle(work: Workspace, length: int, target: Floats, scale: float) -> int:
    """Pay what is owed into `target`, multiply the trace by `scale`, and drop what has faded from it."""
    trace, features = work.trace, work.features[:length]
    for signal in range(len(target)):
        owed, vector = work.owed[signal], target[signal]
        work.owed[signal] = 0.0
        if len(work.features) == 0:
            for feature in range(len(trace)):
                vector[feature] += owed * trace[feature]
        for feature in features:
            vector[feature] += owed * trace[feature]
    if len(work.features) == 0:
        for feature in range(len(trace)):
            value = scale * trace[feature]
            trace[feature] = value if abs(value) > FAINTEST else 0.0
        return 0
    largest, kept = 0.0, 0
    for feature in features:
        trace[feature] *= scale
        largest = max(largest, abs(trace[feature]))
    for feature in features:
        stays = (abs(trace[feature]) > FADED * largest) | (len(work.pending) > 0)
        features[kept], work.listed[feature] = feature, stays
        trace[feature] *= stays
        kept += stays
    return kept


@leaf
def clear(work: Workspace, length: int, weights: Floats) -> int:
    """End a settled episode: apply its pending update, and empty the trace."""
    for place in range(length if len(work.features) else len(work.trace)):
        feature = work.features[place] if len(work.features) else place
        for signal in range(len(work.pending)):
            weights[signal, feature] += work.pending[signal, feature]
        _forget(work, feature)
    for signal in range(len(work.old_values)):
        work.old_values[signal] = 0.0
    return 0


@leaf
def _forget(work: Workspace, feature: int) -> None:
    work.trace[feature] = 0.0
    for signal in range(len(work.pending)):
        work.pending[signal, feature] = 0.0
    if len(work.listed):
        work.listed[feature] = False


# Between runs a lane keeps: its old values, its trace, its pending update, and if sparse, the features they are at.


@leaf
def load(work: Workspace, kept: Floats) -> int:
    """Fill the workspace, which `stored` left empty."""
    signals, sparse = len(work.old_values), len(work.features) > 0
    if len(kept) == 0:
        return 0
    length = (len(kept) - signals) // (1 + len(work.pending) + sparse)
    for signal in range(signals):
        work.old_values[signal] = kept[signal]
    listing = kept[len(kept) - length * sparse :]
    for place in range(len(listing)):
        work.features[place] = listing[place]
        work.listed[work.features[place]] = True
    for part in range(1 + len(work.pending)):
        vector, values = work.pending[part - 1] if part else work.trace, kept[signals + part * length :]
        if sparse:
            for place in range(length):
                vector[work.features[place]] = values[place]
        else:
            for feature in range(length):
                vector[feature] = values[feature]
    return length * sparse


@kernel
def stored(work: Workspace, length: int, spare: Floats, ended: bool) -> Floats:
    """Empty the workspace into a lane's record, reusing `spare` if it fits."""
    sparse = len(work.features) > 0
    length = length if sparse else len(work.trace)
    size = 0 if ended else len(work.old_values) + length * (1 + len(work.pending) + sparse)
    kept = spare if len(spare) == size else np.empty(size)
    if not ended:
        _unload(work, length, kept)
    return kept


@leaf
def _unload(work: Workspace, length: int, kept: Floats) -> None:
    signals, sparse = len(work.old_values), len(work.features) > 0
    for signal in range(signals):
        kept[signal], work.old_values[signal] = work.old_values[signal], 0.0
    for part in range(1 + len(work.pending)):
        vector, values = work.pending[part - 1] if part else work.trace, kept[signals + part * length :]
        if sparse:
            for place in range(length):
                values[place], vector[work.features[place]] = vector[work.features[place]], 0.0
        else:
            for feature in range(length):
                values[feature], vector[feature] = vector[feature], 0.0
    listing = kept[len(kept) - length * sparse :]
    for place in range(len(listing)):
        listing[place], work.listed[work.features[place]] = work.features[place], False
