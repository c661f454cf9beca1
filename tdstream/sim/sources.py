"""Endless sources of batches: opening one by name, and taking a finite part of one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import SpecError
from tdstream.sim import problems
from tdstream.sim.gym import gym_source, make_environment
from tdstream.sim.pendulum import Pendulum
from tdstream.sim.policies import Behaviour, Seed
from tdstream.sim.simulator import DEFAULT_LANES, Simulator

GYM_LANES = 32
_SIZED: dict[str, Callable[..., Simulator]] = {
    "walk": problems.random_walk,
    "long-walk": problems.long_walk,
    "boyan": problems.boyan_chain,
    "endless": problems.endless_chain,
    "chain": problems.chain_walk,
}
PROBLEMS = _SIZED | {"pendulum": Pendulum, "baird": problems.BairdStar}


class NamedSource(NamedTuple):
    """The batches of a problem, and whether its episodes never end."""

    batches: Iterator[Transitions]
    lanes: int
    endless: bool


@contextmanager
def open_source(
    name: str, schema: Schema, seed: Seed, policy: Behaviour, lanes: int | None, most_lanes: int
) -> Iterator[NamedSource]:
    """A reference problem sized to the stream, or a Gymnasium id.

    With `lanes` None, it has as many as run well and at most `most_lanes`.
    """
    if name in PROBLEMS:
        problem = _SIZED[name](schema.states) if name in _SIZED and schema.states else PROBLEMS[name]()
        lanes = lanes or min(DEFAULT_LANES, most_lanes)
        yield NamedSource(problem.source(seed, policy=policy, lanes=lanes), lanes, problem.endless)
    else:
        lanes = lanes or min(GYM_LANES, most_lanes)
        with closing(_environment(name, lanes)) as env:
            yield NamedSource(gym_source(env, seed, policy=policy), lanes, endless=False)


def _environment(name: str, lanes: int) -> Any:
    try:
        return make_environment(name, lanes)
    except SpecError as error:
        raise SpecError(f"{name} is not one of {', '.join(PROBLEMS)}, and {error}") from None


def first_transitions(source: Iterable[Transitions], count: int) -> Iterator[Transitions]:
    """The source's batches, up to exactly `count` rows."""
    for batch in source:
        yield batch[:count]
        count -= len(batch)
        if count <= 0:
            return


def first_episodes(source: Iterable[Transitions], count: int, lanes: int = 1) -> Iterator[Transitions]:
    """Exactly `count` whole episodes from one of this package's sources, which has `lanes` lanes.

    Each lane has its share fixed beforehand: taking the first episodes to finish would favour short ones.
    """
    wanted = (count - np.arange(lanes) + lanes - 1) // lanes
    for batch in source:
        lane = np.zeros(len(batch), np.int64) if batch.trajectory is None else batch.trajectory
        ended = batch.terminated if batch.truncated is None else batch.terminated | batch.truncated
        endings_before = ended.cumsum() - ended
        endings_in_lane = endings_before - endings_before[lane.searchsorted(lane)]
        yield batch[endings_in_lane < wanted[lane]]
        wanted -= np.bincount(lane[ended], minlength=lanes)
        if (wanted <= 0).all():
            return
