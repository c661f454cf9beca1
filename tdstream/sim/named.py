"""A source of experience by name: a reference problem sized to a stream, or a Gymnasium id."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import SpecError
from tdstream.sim import problems
from tdstream.sim.behaviour import Behaviour, Seed
from tdstream.sim.gym import gym_source
from tdstream.sim.pendulum import Pendulum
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


class Source(NamedTuple):
    batches: Iterator[Transitions]
    lanes: int
    endless: bool


@contextmanager
def open_source(
    name: str, schema: Schema, seed: Seed, policy: Behaviour, lanes: int | None, most_lanes: int
) -> Iterator[Source]:
    """With `lanes` None, as many as run well and at most `most_lanes`."""
    if name in PROBLEMS:
        problem = _SIZED[name](schema.states) if name in _SIZED and schema.states else PROBLEMS[name]()
        lanes = lanes or min(DEFAULT_LANES, most_lanes)
        yield Source(problem.source(seed, policy=policy, lanes=lanes), lanes, problem.endless)
    else:
        lanes = lanes or min(GYM_LANES, most_lanes)
        with closing(_environment(name, lanes)) as env:
            yield Source(gym_source(env, seed, policy=policy), lanes, endless=False)


def _environment(name: str, lanes: int) -> Any:
    unknown = f"{name} is not one of {', '.join(PROBLEMS)}"
    try:
        import gymnasium
    except ImportError:
        raise SpecError(f"{unknown}, and Gymnasium is not installed: pip install gymnasium") from None
    try:
        return gymnasium.make_vec(name, lanes)
    except (gymnasium.error.Error, ImportError) as error:
        raise SpecError(f"{unknown}, and Gymnasium says: {error}") from None
