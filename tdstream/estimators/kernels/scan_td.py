"""TD(λ) in all its variants, on dense or sparse features.

Within a run of rows from one lane, the trace is `scale` × z, and the true weights are those stored plus `owed` × z.
Decaying the trace and updating the weights then each change one number, and a row touches only its own features.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.estimators.kernels.jit import ZERO, Buffers, kernel, leaf, unsigned
from tdstream.estimators.kernels.links import Links
from tdstream.estimators.kernels.steps import Steps
from tdstream.estimators.kernels.td_steps import StepRule, step_size
from tdstream.estimators.kernels.td_trace import (
    Trace,
    Workspace,
    clear,
    enlist,
    listed_size,
    load,
    settle,
    target_of,
    trace_in,
    unload,
)
from tdstream.estimators.kernels.vectors import add_and_look_ahead, add_features, products
from tdstream.features.base import Rows

_LEAST_SCALE, _GREATEST_SCALE = 1e-4, 1e4  # beyond these, rounding would show in the weights


class Variant(NamedTuple):
    episodic: bool
    true_online: bool
    lam: float
    corrected_from: int  # the first row of this batch that gets the gradient correction
    # Empty for plain TD on dense features and one signal. A tuple's length is part of its type, so that case is
    # compiled apart, with the other branches gone.
    general: tuple[int, ...]


class Weights(NamedTuple):
    main: Floats  # (R, K)
    helper: Floats  # (R, K): the second weights of the gradient correction
    limits: Floats  # (R,) a squared value past this (plus `slack` × ‖φ‖²) has run away
    slack: float
    peaks: Floats  # (R + 1,) the largest value met so far for each signal, then the largest ‖φ‖²


@kernel
def scan_td(
    weights: Weights, work: Workspace, records: Buffers, tally: Any, variant: Variant, rule: StepRule,
    rows: Rows, tails: Rows, rewards: Floats, links: Links, steps: Steps,
) -> int:  # fmt: skip
    """Returns the row at which the weights ran away, or -1."""
    row, listing = ZERO, len(work.features) > 0
    while row < len(rewards):
        slot = steps.slots[links.lane[row]]
        if not listing and len(records[slot]) == 0:
            records[slot] = np.zeros(len(work.record))
        record = records[slot]
        length = load(work, record) if listing else ZERO
        row, length = _run(
            weights, work, record, length, tally[0], variant, rule, rows, tails, rewards, links, steps, row
        )
        if length < 0:
            return int(row)
        if listing:
            size = listed_size(work, length)
            records[slot] = record if len(record) == size else np.empty(size)
            unload(work, length, records[slot])
    return -1


@leaf
def _run(
    weights: Weights, work: Workspace, record: Floats, length: int, tally: Any, variant: Variant, rule: StepRule,
    rows: Rows, tails: Rows, rewards: Floats, links: Links, steps: Steps, row: int,
) -> tuple[Any, Any]:  # fmt: skip
    """Learn rows until the lane changes. Returns the next row and the trace's length, which is -1 after a runaway."""
    general = len(variant.general) > 0
    episodic, true_online = general and variant.episodic, general and variant.true_online
    signals, sparse = len(weights.main) if general else 1, general and rows.indices.shape[1] > 0
    trace = trace_in(work.record if len(work.features) else record, work)
    total, lane, w, z = len(rewards), links.lane[row], weights.main, trace.values
    scale, overlap, square, known = 1.0, 0.0, 0.0, False
    while True:
        at = unsigned(row)
        leaving = row >= total or links.lane[at] != lane
        closing = row > 0 and links.ends[unsigned(row - 1)] and links.lane[unsigned(row - 1)] == lane
        closing = closing or (not leaving and links.starts[at])
        ratio = 1.0 if leaving else steps.gain[at]
        scale *= ratio
        if leaving or closing or not _LEAST_SCALE < scale < _GREATEST_SCALE:
            length, scale = settle(trace, length, w, scale), 1.0
            if closing:
                length, known = clear(trace, length, w), False
            if leaving:
                return row, length
        if sparse:
            length = enlist(trace, length, rows, at, tally)
        if not known:  # otherwise the last row, looking ahead, has found these already
            for signal in range(signals):
                along, value, square = products(rows, at, z, w[signal])
                trace.now[signal] = value if episodic else value + trace.owed[signal] * along
            overlap = scale * along
        else:
            overlap *= ratio
        discount, following = steps.discount[at], unsigned(links.following[at])
        source, place = (rows, following) if following < total else (tails, unsigned(following - total))
        corrected = general and row >= variant.corrected_from
        alpha = step_size(rule, tally, overlap, ratio, square, corrected)
        added = alpha * (1 - overlap) if true_online else ratio
        growth, reach = added / scale, overlap + added * square
        weights.peaks[-1] = max(weights.peaks[-1], square)
        for signal in range(signals):
            owed, value, into_z = trace.owed[signal], trace.now[signal], 0.0 if signal else growth
            if episodic or sparse:
                add_features(rows, at, into_z, z)
                add_features(rows, at, -owed * growth, target_of(trace, w, signal))
                ahead, next_value, next_square = products(source, place, z, w[signal])
            else:
                here, there = rows.values[at], source.values[place]
                ahead, next_value, next_square = add_and_look_ahead(here, into_z, z, -owed * growth, w[signal], there)
            next_value += 0.0 if episodic else owed * ahead
            error = rewards[at, signal] + discount * next_value - value
            by_trace, moved = alpha * error, value
            if true_online:
                drift, trace.old[signal] = value - trace.old[signal], next_value
                add_features(rows, at, -alpha * drift, w[signal])
                by_trace, moved = error + drift, value - alpha * drift * square
            moved += by_trace * reach
            if not moved * moved <= weights.limits[signal] + weights.slack * square:
                return row, -1
            weights.peaks[signal] = max(weights.peaks[signal], abs(moved))
            trace.owed[signal] = owed + by_trace * scale
            trace.now[signal] = next_value if episodic else next_value + by_trace * scale * ahead
            if corrected:
                cut_off = discount * (1.0 if links.ends[at] else 1 - variant.lam)
                _correct(weights, signal, trace, length, scale, rows, at, source, place, alpha, error, cut_off)
        tally.episodes += links.ends[at]
        scale *= discount * variant.lam
        row += 1
        overlap, square, known = scale * ahead, next_square, following == row and not (true_online or corrected)


@leaf
def _correct(
    weights: Weights, signal: int, trace: Trace, length: int, scale: float,
    rows: Rows, row: int, source: Rows, place: int, alpha: float, error: float, cut_off: float,
) -> None:  # fmt: skip
    """GTD(λ):  w −= α γ (1 − λ) (z·h) φ',  h += α (δ z − (h·φ) φ)."""
    z, helper, pull, shared = trace.values, weights.helper[signal], alpha * error * scale, 0.0
    expected = products(rows, row, z, helper)[1]
    for feature in trace.features[:length]:
        shared += z[feature] * helper[feature]
        helper[feature] += pull * z[feature]
    for feature in range(0 if len(trace.features) else len(z)):
        shared += z[feature] * helper[feature]
        helper[feature] += pull * z[feature]
    add_features(source, place, -alpha * cut_off * scale * shared, weights.main[signal])
    add_features(rows, row, -alpha * expected, helper)
