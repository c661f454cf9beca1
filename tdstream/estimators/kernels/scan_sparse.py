"""LSTD(λ) on sparse features, by their indices.

Summed by parts, A = Σ (z_t − γ z_{t−1}) φ_tᵀ, less γ z φ'ᵀ wherever a run of rows ends. A row then adds to the
columns of φ alone, not to those of φ' too; and at λ = 1 it adds just φ φᵀ, however long the trace.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.kernels.entries import Pending, column_key, flush
from tdstream.estimators.kernels.jit import (
    FADED,
    FAINTEST,
    NO,
    ZERO,
    Buffers,
    kernel,
    leaf,
    part,
    signed,
    unsigned,
    value_at,
)
from tdstream.estimators.kernels.links import Links, continues
from tdstream.estimators.kernels.steps import Steps
from tdstream.features.base import Rows

_PENDING = 8192


class Trace(NamedTuple):
    """The trace being worked on: all K `values` if `whole`, else a list of the features that it holds."""

    whole: bool
    values: Floats
    features: Array
    fades: Floats
    places: Array  # (K,) where a feature is in the list, if it is; empty if no trace outlives its row


@kernel
def scan_sparse(
    table: Floats,
    entries: Buffers,
    places: Array,
    traces: Buffers,
    rows: Rows,
    tails: Rows,
    rewards: Floats,
    links: Links,
    steps: Steps,
) -> None:
    size, active, traced = table.shape[2], rows.indices.shape[1], len(places) > 0
    whole = traced and _holds_a(table, rewards)
    longest = 0
    for slot in steps.slots:
        longest = max(longest, len(traces[slot]) // 3)
    room = size if whole else min(size, longest + rows.indices.size) if traced else 2 * active + 1
    trace = Trace(whole, np.empty(room), np.empty(room, np.uint32), np.empty(room), places)
    waiting = 0 if _holds_a(table, rewards) else _PENDING + active * (2 * room + active)
    pending, count = Pending(np.empty(waiting, np.int64), np.empty(waiting)), ZERO
    for lane, slot in enumerate(steps.slots):
        length = _load(trace, traces[slot])
        row, carry, joined = signed(links.first[lane]), 1.0, NO
        while row >= 0:
            row, carry, joined, length, count = _scan(
                table, pending, trace, rows, tails, rewards, links, steps, row, carry, joined, length, count
            )
            if count >= _PENDING:
                flush(entries, pending, count)
                count = ZERO
        if traced and not links.ends[links.last[lane]]:
            traces[slot] = _stored(trace, length, carry)
    flush(entries, pending, count)


@leaf
def _holds_a(table: Floats, rewards: Floats) -> bool:
    return bool(table.shape[1] > rewards.shape[1] + 1)


@leaf
def _scan(
    table: Floats, pending: Pending, trace: Trace, rows: Rows, tails: Rows, rewards: Floats, links: Links, steps: Steps,
    row: int, carry: float, joined: bool, length: int, count: int,
) -> tuple[int, float, bool, int, int]:  # fmt: skip
    """Scan a lane until it ends or enough additions wait. `carry` × the trace is what the last row passed on."""
    total = len(rewards)
    while row >= 0 and count < _PENDING:
        group, keep, discount = steps.group[row], steps.keep[row], steps.discount[row]
        gain, change = steps.gain[row], carry * (keep - joined)
        if len(trace.places):
            count = _add_columns(table, pending, count, group, rows, row, change, trace, length)
            length = _decay(trace, length, carry * keep)
            length, count = _add_visit(table, pending, count, group, rows, row, gain, trace, length)
        else:
            length = _blend(trace, length if change else 0, change, rows, row, gain)
            count = _add_columns(table, pending, count, group, rows, row, 1.0, trace, length)
            length = _blend(trace, ZERO, 0.0, rows, row, gain)
        for active in range(rows.indices.shape[1]):
            table[group, -1, rows.indices[row, active]] += gain * value_at(rows, row, active) ** 2
        for signal in range(rewards.shape[1]):
            column = table.shape[1] - 1 - rewards.shape[1] + signal
            _add_trace(table[group, column], rewards[row, signal], trace, length)
        following = signed(links.following[row])
        joined = continues(links, row) and steps.group[following] == group
        if not joined:
            source, place = (rows, following) if following < total else (tails, following - total)
            count = _add_columns(table, pending, count, group, source, place, -discount, trace, length)
        row, carry = signed(links.after[row]), discount
    return row, carry, joined, length, count


@leaf
def _blend(trace: Trace, length: int, factor: float, rows: Rows, row: int, gain: float) -> int:
    """At λ = 0 the trace is the last φ: make it factor · that + gain · φ. A tile that stayed then adds to A once."""
    total = max(length, rows.indices.shape[1])
    for active in range(rows.indices.shape[1]):
        feature, value = rows.indices[row, active], gain * value_at(rows, row, active)
        if length:
            old = factor * trace.values[active]
            stayed = trace.features[active] == feature
            trace.features[total], trace.values[total] = trace.features[active], old
            total += not stayed
            value += old * stayed
        trace.features[active], trace.values[active] = feature, value
    return total


@leaf
def _add_trace(column: Floats, factor: float, trace: Trace, length: int) -> None:
    if factor == 0:
        return
    if trace.whole:
        for feature in range(len(column)):
            column[feature] += factor * trace.values[feature]
    else:
        for place in range(length):
            column[trace.features[place]] += factor * trace.values[place]


@leaf
def _add_columns(
    table: Floats,
    pending: Pending,
    count: int,
    group: int,
    rows: Rows,
    row: int,
    factor: float,
    trace: Trace,
    length: int,
) -> int:
    """A += factor · z φᵀ"""
    for active in range(rows.indices.shape[1] if factor != 0 else 0):
        column, scale = rows.indices[row, active], factor * value_at(rows, row, active)
        if len(pending.keys) == 0:
            _add_trace(table[group, column], scale, trace, length)
        elif scale != 0:
            for place in range(length):
                pending.keys[count] = column_key(group, column) + trace.features[place]
                pending.values[count] = scale * trace.values[place]
                count += trace.values[place] != 0
    return count


@leaf
def _add_visit(
    table: Floats,
    pending: Pending,
    count: int,
    group: int,
    rows: Rows,
    row: int,
    gain: float,
    trace: Trace,
    length: int,
) -> tuple[int, int]:
    """A += gain · φ φᵀ, and z += gain · φ"""
    for active in range(rows.indices.shape[1]):
        feature, value = rows.indices[row, active], value_at(rows, row, active)
        if gain * value == 0:
            continue
        count = add_row(table, pending, count, group, feature, gain * value, rows, row, ZERO)
        if trace.whole:
            trace.values[feature] += gain * value
            continue
        place = trace.places[feature]
        if place >= length or trace.features[place] != feature:
            place, length = length, length + 1
            trace.features[place], trace.values[place] = feature, 0.0
            trace.places[feature] = place
        trace.values[place] += gain * value
        trace.fades[place] = 1.0
    return length, count


@leaf
def add_row(
    table: Floats,
    pending: Pending,
    count: int,
    group: int,
    column: int,
    factor: float,
    rows: Rows,
    row: int,
    offset: int,
) -> int:
    """A[offset:, column] += factor · φ. Returns how many additions now wait."""
    if len(pending.keys) == 0:
        target = table[group, column, offset:]
        for active in range(rows.indices.shape[1]):
            target[rows.indices[row, active]] += factor * value_at(rows, row, active)
        return count
    for active in range(rows.indices.shape[1]):
        pending.keys[count] = column_key(group, column) + offset + rows.indices[row, active]
        pending.values[count] = factor * value_at(rows, row, active)
        count += pending.values[count] != 0
    return count


@leaf
def _decay(trace: Trace, length: int, factor: float) -> int:
    if factor == 1:
        return length
    if trace.whole:
        for feature in range(len(trace.values)):
            value = factor * trace.values[feature]
            trace.values[feature] = value if abs(value) > FAINTEST else 0.0
        return length
    kept = 0
    for place in range(length if factor != 0 else 0):
        fade, feature = factor * trace.fades[place], trace.features[place]
        if fade > FADED:
            trace.features[kept], trace.values[kept], trace.fades[kept] = feature, factor * trace.values[place], fade
            if kept != place:
                trace.places[feature] = kept
            kept += 1
    return kept


@leaf
def _load(trace: Trace, stored: Floats) -> int:
    if trace.whole:
        for feature in range(len(trace.values)):
            trace.values[feature] = stored[feature] if len(stored) else 0.0
        return 0
    for place in range(len(stored) // 3):
        feature = unsigned(stored[3 * place])
        trace.features[place], trace.places[feature] = feature, place
        trace.values[place], trace.fades[place] = stored[3 * place + 1], stored[3 * place + 2]
    return len(stored) // 3


@part
def _stored(trace: Trace, length: int, carry: float) -> Floats:
    """K values, or (feature, value, fade) for each listed feature."""
    length = _decay(trace, length, carry)
    if trace.whole:
        return trace.values.copy()
    stored = np.empty(3 * length)
    for place in range(length):
        stored[3 * place] = trace.features[place]
        stored[3 * place + 1], stored[3 * place + 2] = trace.values[place], trace.fades[place]
    return stored
