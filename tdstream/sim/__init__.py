"""Sources of experience: reference problems with known answers, and any Gymnasium environment."""

from typing import TYPE_CHECKING, Any

from tdstream.sim.finite import FiniteProblem, OutcomeTable
from tdstream.sim.gym import gym_source, gym_table
from tdstream.sim.pendulum import Pendulum
from tdstream.sim.problems import BairdStar, boyan_chain, chain_walk, endless_chain, long_walk, random_walk
from tdstream.sim.simulator import Simulator
from tdstream.sim.sources import first_episodes, first_transitions

if TYPE_CHECKING:
    from tdstream.sim.record import Record as Record

__all__ = [
    "BairdStar",
    "FiniteProblem",
    "OutcomeTable",
    "Pendulum",
    "Simulator",
    "boyan_chain",
    "chain_walk",
    "endless_chain",
    "first_episodes",
    "first_transitions",
    "gym_source",
    "gym_table",
    "long_walk",
    "random_walk",
]


def __getattr__(name: str) -> Any:
    if name != "Record":
        raise AttributeError(f"module 'tdstream.sim' has no attribute {name!r}")
    from tdstream.sim.record import Record  # on first use, because it needs Gymnasium

    return Record
