"""TD's step sizes: constant, Boyan's schedule, or automatic."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.jit import leaf
from tdstream.jit.primitives import record_type

TALLY = record_type(rows="<i8", episodes="<i8", seen="<i8", rate="<f8", reach="<f8")
_FIRST_RATE = 0.5
_CORRECTED_RATE = 0.2  # the gradient correction lags behind larger steps
_NEARLY = 0.9
RATE_ROWS = 64  # the rate is worked out once in so many rows
_REACH_ROWS = 4096  # the mean reach follows about so many


class StepRule(NamedTuple):
    step: float  # 0 for automatic
    decay: float  # Boyan's n₀; 0 for a constant step
    gamma: float
    lam: float
    active: int  # features a state; 0 if dense
    episodic: bool
    unit: int  # the unit signal, if the rate waits for it to be learned; else −1
    averages: bool  # whether the estimate is an average of the weights over time


@leaf
def step_size(
    rule: StepRule, tally: Any, overlap: float, gain: float, interest: float, square: float, corrected: bool
) -> Any:
    """`overlap` is φ·z before φ is added, and `square` is φ·φ.

    A row's reach, φ·z, is how far a unit step moves its state's value for each unit of error. The automatic step is a
    rate over the mean reach, so it has no units; and it never carries a value past its target.
    """
    if rule.step:
        return rule.step * (rule.decay + 1) / (rule.decay + tally.episodes + 1) if rule.decay else rule.step
    reach = max(overlap + gain * square, interest * square)
    if gain > interest:  # the noise grows with the square of the ratio
        reach *= gain / interest
    if reach <= 0:
        return 0.0
    tally.rows += 1
    if tally.rows < _REACH_ROWS:
        tally.reach += (reach - tally.reach) / tally.rows
    else:
        tally.reach += (reach - tally.reach) * (1 / _REACH_ROWS)
    rate = min(tally.rate, _CORRECTED_RATE) if corrected else tally.rate
    return rate / max(tally.reach, rate * reach)


@leaf
def update_rate(rule: StepRule, tally: Any, learned: float) -> None:
    """It falls as rows^(−2/3), once news has had time to cross the states seen so far.

    That can take far longer than it seems, so it also waits for `learned`, the unit signal's mean, to near 1.
    """
    length = (tally.rows + RATE_ROWS) / (tally.episodes + 1)
    horizon = length / max(1.0, length * (1 - rule.gamma))
    states = max(1.0, tally.seen / max(1, rule.active))
    hops = (1 - rule.lam) * horizon  # the trace's own length covers the rest of the horizon
    patience = max(states * max(5.0, hops), 10 * horizon / (1 + hops))
    tally.rate = _FIRST_RATE * (1 + tally.rows / patience) ** (-2 / 3)
    if rule.unit >= 0:
        tally.rate = max(tally.rate, _CORRECTED_RATE * min(1.0, _NEARLY - learned) / _NEARLY)
    if rule.episodic:  # an episode's updates all land at once, so those of one state must not add up to too much
        tally.rate = min(tally.rate, (min(states, np.sqrt(length)) if rule.active else 1.0) / length)
