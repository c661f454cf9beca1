"""Turns steps taken in many lanes at once into a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tdstream.data.transitions import Transitions
from tdstream.sim.behaviour import Array


class Step(NamedTuple):
    """One step of every lane."""

    state: Array
    reward: Array
    next_state: Array
    terminated: Array
    truncated: Array
    action: Array | None


def by_lane(steps: Sequence[Step]) -> Transitions:
    """Each lane's rows stay together, which is the layout that the wire and the learner handle fastest."""
    columns = {name: _flat(arrays) for name, arrays in _columns(steps).items()}
    return Transitions(**columns, trajectory=np.arange(len(steps[0].state)).repeat(len(steps)))


def by_episode(steps: Sequence[Step], episodes: Sequence[Array]) -> Transitions:
    """One episode after another in one lane. `episodes` says, step by step, which episode each row is of."""
    order = np.concatenate(episodes).argsort(kind="stable")
    return Transitions(**{name: np.concatenate(arrays).take(order, axis=0) for name, arrays in _columns(steps).items()})


def _columns(steps: Sequence[Step]) -> dict[str, Sequence[Array]]:
    columns = zip(Step._fields, zip(*steps, strict=True), strict=True)
    return {name: arrays for name, arrays in columns if arrays[0] is not None}


def _flat(arrays: Sequence[Array]) -> Array:
    return np.array(arrays).swapaxes(0, 1).reshape(-1, *arrays[0].shape[1:])
