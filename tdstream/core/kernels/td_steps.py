"""TD's step sizes: constant, Boyan's schedule, or automatic."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.core.kernels.jit import leaf

TALLY = np.dtype([("rows", "<i8"), ("episodes", "<i8"), ("seen", "<i8"), ("rate", "<f8"), ("reach", "<f8")])
_FIRST_RATE = 0.5
_RATE_ROWS = 64  # the rate is worked out once in so many rows
_REACH_ROWS = 4096  # the mean reach follows about so many


class StepRule(NamedTuple):
    step: float  # 0 for automatic
    decay: float  # Boyan's n₀; 0 for a constant step
    gamma: float
    active: int  # features a state; 1 if dense
    episodic: bool
    dense: bool


@leaf
def step_size(rule: StepRule, tally: Any, reach: float) -> float:
    """`reach` is φ·z: how far a unit step moves this state's value for each unit of error.

    The automatic step is a rate over the mean reach, so it has no units, and it never carries a value past its target.
    """
    if rule.step:
        return float(rule.step * (rule.decay + 1) / (rule.decay + tally.episodes + 1) if rule.decay else rule.step)
    if tally.rows % _RATE_ROWS == 0:
        tally.rate = _rate(rule, tally)
    tally.rows += 1
    tally.reach += (reach - tally.reach) * (1 / tally.rows if tally.rows < _REACH_ROWS else 1 / _REACH_ROWS)
    return float(tally.rate / max(tally.reach, tally.rate * reach, 1e-300))


@leaf
def _rate(rule: StepRule, tally: Any) -> float:
    """It falls as rows^(−2/3), once news has had time to cross the states seen so far."""
    length = (tally.rows + _RATE_ROWS) / (tally.episodes + 1)
    states = max(1.0, tally.seen / rule.active)
    patience = states * max(10.0, length / max(1.0, length * (1 - rule.gamma)))
    rate = _FIRST_RATE * (1 + tally.rows / patience) ** (-2 / 3)
    if rule.episodic:
        # An episode's updates all land at once, so share the rate among a state's visits.
        rate /= max(1.0, length / (1.0 if rule.dense else min(states, np.sqrt(length))))
    return float(rate)
