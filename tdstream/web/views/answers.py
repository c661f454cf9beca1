"""All that one model says of some states, for one reward signal."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.estimate import Average, Estimate, Policy

MOST_ACTIONS = 32  # beyond these, only a single state gets each action's value
ROUNDING = 1e-9  # of the values' size

Fields = dict[str, Any]


def of_signal(estimate: Estimate, numbers: Floats, signal: int) -> Floats:
    return numbers[..., signal] if estimate.schema.signals else numbers


def values(estimate: Estimate, states: Array, signal: int) -> Fields:
    """With no `low` and `high` if the model has no intervals at all."""
    found: Fields = {"values": of_signal(estimate, estimate.value(states), signal)}
    if estimate.has_intervals:
        found["low"], found["high"] = (of_signal(estimate, bound, signal) for bound in estimate.interval(states))
    return found


def figure(estimate: Estimate, bounded: Iterable[Any], signal: int) -> Fields:
    """A value and its bounds, in the form of `values`."""
    keys = ("values", "low", "high") if estimate.has_intervals else ("values",)
    return {key: [np.ravel(each)[signal]] for key, each in zip(keys, bounded, strict=False)}


def gain(estimate: Estimate, signal: int) -> Fields:
    """Of an average-reward model, whose values are relative to it."""
    if not isinstance(estimate, Average):
        return {}
    return {"gain": figure(estimate, (estimate.gain, *estimate.gain_interval()), signal)}


def answers(estimate: Estimate, states: Array, signal: int) -> Fields:
    """A policy adds `greedy`, which is NaN where it has nothing to choose by, and the values of the `actions`."""
    found = values(estimate, states, signal) | {"unsupported": estimate.unsupported(states)} | gain(estimate, signal)
    if np.isnan(found["values"]).any():
        found["reasons"] = estimate.reasons(states)
    if not isinstance(estimate, Policy):
        return found
    # A policy's choice may be sound where its values are withheld.
    is_idle = np.isin(states[:, 0], estimate.schema.terminal) | (np.array(found.get("reasons")) == "it has no data")
    if estimate.actions <= MOST_ACTIONS or len(states) == 1:
        columns = {"values": estimate.q(states)}
        if estimate.has_intervals:
            columns["low"], columns["high"] = estimate.q_interval(states)
        columns = {key: of_signal(estimate, numbers, signal) for key, numbers in columns.items()}
        found["actions"] = [{key: each[:, at] for key, each in columns.items()} for at in range(estimate.actions)]
    return found | {"greedy": np.where(is_idle, np.nan, estimate.greedy(states))}
