"""Each row's factors in the equations: its discount, and what its trace keeps and gains."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.jit import kernel, leaf
from tdstream.jit.primitives import record_type
from tdstream.numerics.links import Links

TOTALS = record_type(
    **dict.fromkeys(("transitions", "episodes", "terminations", "cuts", "evicted", "clipped", "autoresets"), "<i8"),
    off_policy="<i8",  # rows whose ratio was not 1
    ratio_sum="<f8",  # of ratio × weight
    ratio_square_sum="<f8",
    shortfall="<f8",  # Σ (1 − ratio) × weight
    shortfall_square="<f8",
    origin="<i8",  # the clock at which a row weighs 1; later rows weigh more, instead of old ones less
    row_sum="<i8",  # this and the next are the checksums of `provenance`
    group_sum="<i8",
)
_GREATEST_REACH = 1e30  # a trace is cut here, well before it could overflow the sums


class Steps(NamedTuple):
    """With c the trace carried into a row: z = keep·c + gain·φ, and discount·z is carried on."""

    slots: Array  # (L,) where each lane keeps its trace
    discount: Floats  # γ^duration, or 0 at a termination
    keep: Floats  # ρλ, or 0 where a trace starts
    interest: Floats  # how much the visit counts
    gain: Floats  # ρ × interest
    group: Array  # the row's group in the jackknife


@kernel
def steps_of(
    lanes: Array, totals: Array, links: Links, slots: Array, terminated: Array, durations: Floats, ratios: Floats,
    weights: Floats, gamma: float, lam: float, half_life: float,
) -> Steps:  # fmt: skip
    """Also counts the rows in `totals`. An empty column is all 1, and an infinite `half_life` forgets nothing."""
    count, total = len(terminated), totals[0]
    discount, keep, interest = np.empty(count), np.empty(count), np.ones(count)
    episodes, terminations = 0, 0
    for row in range(count):
        discount[row] = 0.0 if terminated[row] else gamma
        keep[row] = 0.0 if links.starts[row] else lam
        episodes += int(links.ends[row])
        terminations += int(terminated[row])
    for row in range(len(durations)):
        discount[row] = 0.0 if terminated[row] else gamma ** durations[row]
    for row in range(len(weights)):
        interest[row] = weights[row]
    gain = np.empty(count) if len(ratios) else interest
    steps = Steps(slots, discount, keep, interest, gain, np.zeros(count, np.uint8))
    if len(ratios):
        _apply_ratios(lanes, total, links, steps, ratios)
    gains, squares = 0.0, 0.0
    for row in range(count):
        each = interest[row] * ratios[row] if len(ratios) else interest[row]
        gains, squares = gains + each, squares + each * each
    total.ratio_sum += gains
    total.ratio_square_sum += squares
    if half_life < np.inf:
        _apply_ages(lanes, total, links, steps, half_life)
    for row in range(len(ratios)):
        gain[row] = ratios[row] * interest[row]
    total.transitions += count
    total.episodes += episodes
    total.terminations += terminations
    total.cuts += links.cuts
    return steps


@leaf
def _apply_ratios(lanes: Array, total: Any, links: Links, steps: Steps, ratios: Floats) -> None:
    for row in range(len(ratios)):
        lane, ratio = lanes[steps.slots[links.lane[row]]], ratios[row]
        if steps.keep[row] * lane.reach > _GREATEST_REACH:
            links.starts[row], steps.keep[row] = True, 0.0
            total.cuts += 1
        lane.reach = steps.discount[row] * ratio * max(steps.keep[row] * lane.reach, 1.0)
        steps.keep[row] *= ratio
        total.off_policy += ratio != 1
        total.shortfall += (1 - ratio) * steps.interest[row]
        total.shortfall_square += ((1 - ratio) * steps.interest[row]) ** 2


@leaf
def _apply_ages(lanes: Array, total: Any, links: Links, steps: Steps, half_life: float) -> None:
    weight, growth = 2.0 ** ((total.transitions - total.origin) / half_life), 2.0 ** (1 / half_life)
    for row in range(len(steps.interest)):
        weight *= growth
        steps.interest[row] *= weight
    for number in range(len(steps.slots)):
        lane = lanes[steps.slots[number]]
        steps.keep[links.first[number]] *= 2.0 ** ((lane.origin - total.origin) / half_life)
        lane.origin = total.origin
