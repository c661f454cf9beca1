"""The trace of the lane that TD is working on.

A lane's record holds its trace, R pending updates (for TD by episode), and R old values (for true online TD).
Each of those vectors is either whole, and worked on in place, or lists its values and has their features after them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.kernels.jit import FADED, FAINTEST, ZERO, leaf, unsigned, value_at, view
from tdstream.features.base import Rows


class Workspace(NamedTuple):
    record: Floats  # a whole record, into which listed ones are unpacked
    features: Array  # (K,) where that record may be non-zero; empty if lanes keep whole records
    listed: Array  # (K,) whether a feature is in `features`
    seen: Array  # (K,)
    owed: Floats  # (R,)
    now: Floats  # (R,) the present state's values

    @staticmethod
    def of(seen: Array, signals: int, listing: bool, episodic: bool) -> Workspace:
        record, room = np.zeros(signals + len(seen) * (1 + signals * episodic)), len(seen) * listing
        return Workspace(record, np.zeros(room, np.uint32), np.zeros(room, np.bool_), seen, *np.zeros((2, signals)))


class Trace(NamedTuple):
    """A whole record in its parts, with the rest of the workspace."""

    old: Floats
    values: Floats
    pending: Floats
    features: Array
    listed: Array
    seen: Array
    owed: Floats
    now: Floats


@view
def trace_in(record: Floats, work: Workspace) -> Trace:
    start, end = len(work.seen), len(record) - len(work.owed)
    values, pending, old = record[:start], record[start:end], record[end:]
    return Trace(old, values, pending, work.features, work.listed, work.seen, work.owed, work.now)


@view
def target_of(trace: Trace, weights: Floats, signal: int) -> Floats:
    """Where a signal's updates go."""
    size = len(trace.values)
    return trace.pending[signal * size : (signal + 1) * size] if len(trace.pending) else weights[signal]


@leaf
def enlist(trace: Trace, length: int, rows: Rows, row: int, tally: Any) -> int:
    for active in range(rows.indices.shape[1]):
        feature = rows.indices[row, active]
        if value_at(rows, row, active) == 0:
            continue
        if not trace.seen[feature]:
            trace.seen[feature] = True
            tally.seen += 1
        if len(trace.features) and not trace.listed[feature]:
            trace.features[length], trace.listed[feature] = feature, True
            length += 1
    return length


@leaf
def settle(trace: Trace, length: int, weights: Floats, scale: float) -> Any:
    """Pay what is owed, multiply the trace by `scale`, and drop what has faded from it."""
    z, features, whole = trace.values, trace.features[:length], 0 if len(trace.features) else len(trace.values)
    for signal in range(len(weights)):
        owed, target = trace.owed[signal], target_of(trace, weights, signal)
        trace.owed[signal] = 0.0
        for feature in range(whole):
            target[feature] += owed * z[feature]
        for feature in features:
            target[feature] += owed * z[feature]
    for feature in range(whole):
        value = scale * z[feature]
        z[feature] = value if abs(value) > FAINTEST else 0.0
    largest, kept = 0.0, ZERO
    for feature in features:
        z[feature] *= scale
        largest = max(largest, abs(z[feature]))
    for feature in features:
        stays = (abs(z[feature]) > FADED * largest) | (len(trace.pending) > 0)
        features[kept], trace.listed[feature] = feature, stays
        z[feature] *= stays
        kept += stays
    return kept


@leaf
def clear(trace: Trace, length: int, weights: Floats) -> Any:
    """End a settled episode: apply its pending update, and empty the trace."""
    features, whole = trace.features[:length], 0 if len(trace.features) else len(trace.values)
    for signal in range(len(weights)):
        trace.old[signal] = 0.0
        pending, target = target_of(trace, weights, signal), weights[signal]
        for place in range(whole + length if len(trace.pending) else 0):
            feature = place if whole else features[place]
            target[feature], pending[feature] = target[feature] + pending[feature], 0.0
    for feature in range(whole):
        trace.values[feature] = 0.0
    for feature in features:
        trace.values[feature], trace.listed[feature] = 0.0, False
    return ZERO


@leaf
def _vectors(work: Workspace) -> int:
    return (len(work.record) - len(work.owed)) // len(work.seen)


@leaf
def listed_size(work: Workspace, length: int) -> int:
    return len(work.owed) + length * (_vectors(work) + 1)


@leaf
def load(work: Workspace, record: Floats) -> int:
    """Unpack a listed record into the workspace, which `unload` left empty."""
    signals = min(len(work.owed), len(record))
    length = (len(record) - signals) // (_vectors(work) + 1)
    for signal in range(signals):
        work.record[-1 - signal] = record[-1 - signal]
    for place, feature in enumerate(record[_vectors(work) * length : len(record) - signals]):
        work.features[place], work.listed[unsigned(feature)] = feature, True
    for vector in range(_vectors(work)):
        whole, values = work.record[vector * len(work.seen) :], record[vector * length :]
        for place in range(length):
            whole[work.features[place]] = values[place]
    return length


@leaf
def unload(work: Workspace, length: int, record: Floats) -> None:
    signals = len(work.owed)
    for signal in range(signals):
        record[-1 - signal], work.record[-1 - signal] = work.record[-1 - signal], 0.0
    for vector in range(_vectors(work)):
        whole, values = work.record[vector * len(work.seen) :], record[vector * length :]
        for place in range(length):
            values[place], whole[work.features[place]] = whole[work.features[place]], 0.0
    listing = record[_vectors(work) * length :]
    for place in range(length):
        listing[place], work.listed[work.features[place]] = work.features[place], False
