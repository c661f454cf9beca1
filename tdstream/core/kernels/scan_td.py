"""TD(λ) in all its variants, on dense or sparse features.

Within a run of rows from one lane, the trace is `scale` × z, and the true weights are those stored plus `owed` × z.
Decaying the trace and updating the weights then each change one number, and a row touches only its own features.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tdstream.core.kernels.jit import Buffers, kernel, leaf
from tdstream.core.kernels.links import Links
from tdstream.core.kernels.steps import Steps
from tdstream.core.kernels.td_steps import StepRule, step_size
from tdstream.core.kernels.td_trace import Workspace, add_features, clear, enlist, load, products, settle, stored
from tdstream.features.base import Floats, Rows

_SCALES = 1e-4, 1e4  # beyond these, rounding would show in the weights


class Variant(NamedTuple):
    episodic: bool
    true_online: bool
    lam: float
    corrected_from: int  # the first row of this batch that gets the gradient correction


class Weights(NamedTuple):
    main: Floats  # (R, K)
    helper: Floats  # (R, K): the second weights of the gradient correction
    limits: Floats  # (R,) a squared value past this (plus `slack` × ‖φ‖²) has run away
    slack: float


@kernel
def scan_td(
    weights: Weights, work: Workspace, traces: Buffers, tally: Any, variant: Variant, rule: StepRule,
    rows: Rows, tails: Rows, rewards: Floats, links: Links, steps: Steps,
) -> int:  # fmt: skip
    """Returns the row at which the weights ran away, or -1."""
    row = 0
    while row < len(rewards):
        slot = steps.slots[links.lane[row]]
        length = load(work, traces[slot])
        row, length = _run(weights, work, length, tally[0], variant, rule, rows, tails, rewards, links, steps, row)
        if length < 0:
            return row
        traces[slot] = stored(work, length, traces[slot], links.ends[row - 1])
    return -1


@leaf
def _run(
    weights: Weights, work: Workspace, length: int, tally: Any, variant: Variant, rule: StepRule,
    rows: Rows, tails: Rows, rewards: Floats, links: Links, steps: Steps, row: int,
) -> tuple[int, int]:  # fmt: skip
    """Learn rows until the lane changes. Returns the next row and the trace's length, which is -1 after a runaway."""
    total, lane, scale = len(rewards), links.lane[row], 1.0
    w, z, owed = weights.main, work.trace, work.owed
    target = work.pending if variant.episodic else w
    while row < total and links.lane[row] == lane:
        if links.starts[row]:
            length, scale = clear(work, settle(work, length, target, scale), w), 1.0
        ratio, discount, following = steps.gain[row], steps.discount[row], links.following[row]
        source, place = (rows, following) if following < total else (tails, following - total)
        scale *= ratio
        if not _SCALES[0] < scale < _SCALES[1]:
            length, scale = settle(work, length, target, scale), 1.0
        length = enlist(work, length, rows, row, tally)
        along, value, square = products(rows, row, z, w[0])
        ahead, next_value, _ = products(source, place, z, w[0])
        overlap = scale * along
        alpha = step_size(rule, tally, max(overlap + ratio * square, square))
        added = alpha * (1 - overlap) if variant.true_online else ratio
        growth = added / scale
        for signal in range(len(w)):
            if signal:
                value, next_value = products(rows, row, z, w[signal])[1], products(source, place, z, w[signal])[1]
            if not variant.episodic:
                value, next_value = value + owed[signal] * along, next_value + owed[signal] * ahead
            error = rewards[row, signal] + discount * next_value - value
            by_trace, by_features = alpha * error, 0.0
            if variant.true_online:
                drift = value - work.old_values[signal]
                by_trace, by_features, work.old_values[signal] = error + drift, -alpha * drift, next_value
            moved = value + by_trace * (overlap + added * square) + by_features * square
            if not moved * moved <= weights.limits[signal] + weights.slack * square:
                return row, -1
            work.peaks[signal] = max(work.peaks[signal], abs(moved))
            add_features(rows, row, by_features - owed[signal] * growth, target[signal])
            owed[signal] += by_trace * scale
            work.errors[signal] = error
        add_features(rows, row, growth, z)
        if row >= variant.corrected_from:
            length, scale = settle(work, length, target, scale), 1.0
            cut_off = discount * (1.0 if links.ends[row] else 1 - variant.lam)
            _correct(weights, work, length, rows, row, source, place, alpha, cut_off)
        scale *= discount * variant.lam
        if links.ends[row]:
            length, scale = clear(work, settle(work, length, target, scale), w), 1.0
            tally.episodes += 1
        row += 1
    return row, settle(work, length, target, scale)


@leaf
def _correct(
    weights: Weights, work: Workspace, length: int, rows: Rows, row: int, source: Rows, place: int, alpha: float, cut_off: float
) -> None:  # fmt: skip
    """GTD(λ):  w −= α γ (1 − λ) (z·h) φ',  h += α (δ z − (h·φ) φ)."""
    z = work.trace
    for signal in range(len(weights.main)):
        helper, pull = weights.helper[signal], alpha * work.errors[signal]
        expected, shared = products(rows, row, z, helper)[1], 0.0
        if rows.indices.shape[1]:
            for feature in work.features[:length]:
                shared += z[feature] * helper[feature]
                helper[feature] += pull * z[feature]
        else:
            for feature in range(len(z)):
                shared += z[feature] * helper[feature]
                helper[feature] += pull * z[feature]
        add_features(source, place, -alpha * cut_off * shared, weights.main[signal])
        add_features(rows, row, -alpha * expected, helper)
