"""Drafts a spec from a Gymnasium environment's spaces."""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from tdstream.draft_text import DraftedSpec, as_name, auto_model
from tdstream.errors import SpecError
from tdstream.estimators.options import MOST_ACTIONS
from tdstream.sim.spaces import Observations, spaces_of


def spec_for(
    env: Any,
    *,
    gamma: float,
    name: str | None = None,
    features: Any = None,
    lam: float | None = None,
    control: bool = False,
    **keys: Any,
) -> DraftedSpec:
    """A spec for a single or vector environment, with one model, `auto`. With `control`, the model learns a policy."""
    for key in keys:
        raise SpecError(f"{key}: it says how to read a log, and an environment's spaces say all that is needed")
    observations, actions = spaces_of(env)
    count = int(actions.n) if isinstance(actions, spaces.Discrete) and actions.n <= MOST_ACTIONS else None
    if control and not count:
        raise SpecError(
            f"a policy chooses among at most {MOST_ACTIONS:,} Discrete actions, and these are {actions}: "
            "wrap the environment in gymnasium.wrappers.TransformAction, or leave out control"
        )
    name = name or as_name(env.unwrapped.spec.id if env.unwrapped.spec else type(env.unwrapped).__name__) or "env"
    content = {"name": name, **Observations(observations).in_spec(), "actions": count}
    return DraftedSpec.of(content | {"models": {"auto": auto_model(gamma, features, lam, control)}})
