"""The Gymnasium adapter. Gymnasium is optional, so it is imported on first use."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tdstream.data.transitions import Transitions
from tdstream.errors import SpecError
from tdstream.sim.behaviour import Behaviour, Seed
from tdstream.sim.table import OutcomeTable


def gym_source(env: Any, seed: Seed = None, *, policy: Behaviour = None, steps: int = 64) -> Iterator[Transitions]:
    """Endless batches from a single or vector environment, one for every `steps` calls of `env.step`.

    Each sub-environment is a lane. Box observations are flattened; Discrete observations and actions count from 0.
    A policy function takes a batch of such states, also for a single environment, and gives an action for each.
    """
    from gymnasium.vector import VectorEnv

    from tdstream.sim.stepping import single_batches, vector_batches

    batches = vector_batches if isinstance(env, VectorEnv) else single_batches
    return batches(env, policy, np.random.default_rng(seed), steps)


def gym_table(env: Any) -> OutcomeTable:
    """The model that FrozenLake, CliffWalking and Taxi publish as `env.unwrapped.P`. It knows no time limit."""
    model = getattr(env.unwrapped, "P", None)
    if model is None:
        raise SpecError(f"{type(env.unwrapped).__name__} has no table of transitions P, so it has no exact values")
    widest = max(len(outcomes) for actions in model.values() for outcomes in actions.values())
    cells = np.zeros((len(model), len(model[0]), widest, 4))
    for state, actions in model.items():
        for action, outcomes in actions.items():
            cells[state, action, : len(outcomes)] = outcomes
    probability, next_state, reward, terminated = np.moveaxis(cells, -1, 0)
    return OutcomeTable(probability, next_state.astype(int), reward, terminated.astype(bool))
