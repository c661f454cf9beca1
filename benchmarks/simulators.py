"""The simulators beside a plain Python loop, and the adapter and `Record` beside the bare environment."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import islice

import gymnasium
import numpy as np

from benchmarks.harness import Row, best_seconds, in_turn
from benchmarks.streams import local_server
from tdstream import sim, spec_for

STEPS = 200_000


def walk_in_python() -> None:
    rows, state = [], 2
    for _ in range(STEPS):
        next_state = state + (1 if random.random() < 0.5 else -1)
        ended = next_state in (-1, 5)
        rows.append((state, float(next_state == 5), next_state, ended))
        state = 2 if ended else next_state


def rows_a_second(sample) -> float:
    return len(sample()) / best_seconds(sample)


def step_bare(env, steps: int) -> None:
    for _ in range(steps):
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if isinstance(env, gymnasium.Env) and (terminated or truncated):
            env.reset()


def beside_bare(client, job: str, make, calls: int, target: float | None = None) -> Iterator[Row]:
    """The three take turns, so that a change in the machine's speed falls on all alike."""
    bare, source = make(), sim.gym_source(make(), 0)
    recorded = sim.Record(make(), client.create(spec_for(bare, gamma=0.99, name=job.replace(" ", "-"))))
    bare.reset(seed=0)
    recorded.reset(seed=0)

    def record() -> None:
        step_bare(recorded, calls)
        recorded.writer.flush()

    works = partial(step_bare, bare, calls), lambda: list(islice(source, calls // 64)), record
    times = np.array(in_turn(*works, repeats=9))
    recorded.close()
    baseline, *rates = calls * getattr(bare, "num_envs", 1) / times
    for name, rate in zip(("Gymnasium adapter", "Record, until acknowledged"), rates, strict=True):
        yield Row(f"{name}: {job}", rate, baseline, "steps/s", "stepping and keeping nothing", target)


def run() -> Iterator[Row]:
    with local_server() as (client, _):
        yield from beside_bare(client, "CartPole", partial(gymnasium.make, "CartPole-v1"), 19_200, target=0.8)


def wide() -> Iterator[Row]:
    loop = STEPS / best_seconds(walk_in_python)
    for job, sample in {
        "random walk, endless": partial(next, sim.random_walk().source(0)),
        "random walk of 10⁶ states, endless": partial(next, sim.random_walk(10**6).source(0)),
        "1000-state walk, endless": partial(next, sim.long_walk().source(0)),
        "20-state chain, endless": partial(next, sim.chain_walk(20).source(0)),
        "pendulum, endless": partial(next, sim.Pendulum().source(0)),
        "random walk, 100,000 episodes": partial(sim.random_walk().episodes, 100_000, 0),
        "101-state walk, 30 episodes": partial(sim.random_walk(101).episodes, 30, 0),
        "random walk, one lane": partial(sim.random_walk().path, STEPS, 0),
    }.items():
        yield Row(f"Simulate: {job}", rows_a_second(sample), loop, "transitions/s", "the walk in a Python loop")
    with local_server() as (client, _):
        yield from beside_bare(client, "Blackjack", partial(gymnasium.make, "Blackjack-v1"), 3200)
        yield from beside_bare(client, "8 FrozenLakes", partial(gymnasium.make_vec, "FrozenLake-v1", 8), 1920)
        yield from beside_bare(client, "64 CartPoles", partial(gymnasium.make_vec, "CartPole-v1", 64), 1920)
