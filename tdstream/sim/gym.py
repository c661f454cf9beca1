"""The Gymnasium adapter's entry points. Gymnasium is optional, so it is imported on first use."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tdstream.data.transitions import Transitions
from tdstream.errors import SpecError
from tdstream.sim.finite import OutcomeTable
from tdstream.sim.policies import Behaviour, Seed


def gym_source(env: Any, seed: Seed = None, *, policy: Behaviour = None, steps: int = 64) -> Iterator[Transitions]:
    """Endless batches from a single or vector environment, one for every `steps` calls of `env.step`.

    Each sub-environment is a lane, and the states are those of `spec_for(env)`. A policy function takes a batch of
    observations as a vector environment gives them, except that a lone Box is flattened. It gives an action for each,
    and counts Discrete ones from 0. If it has a method `observe(rewards, ended)`, that is called after each step.
    """
    from tdstream.sim.driving import batches

    return batches(env, policy, np.random.default_rng(seed), steps)


def make_environment(name: str, lanes: int | None = None) -> Any:
    """A single one without `lanes`."""
    try:
        import gymnasium
    except ImportError:
        raise SpecError("Gymnasium is not installed: pip install gymnasium") from None
    try:
        return gymnasium.make_vec(name, lanes) if lanes else gymnasium.make(name)
    except (gymnasium.error.Error, ImportError) as error:
        raise SpecError(f"Gymnasium says: {error}") from None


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
