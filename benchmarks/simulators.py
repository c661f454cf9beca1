"""The simulators beside a plain Python loop, and the adapter beside the bare environment."""

import random
from collections.abc import Iterator
from functools import partial

import gymnasium

from benchmarks.harness import Row, best_seconds
from tdstream import sim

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


def run() -> Iterator[Row]:
    yield from ()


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
    for job, env in {
        "CartPole": gymnasium.make("CartPole-v1"),
        "64 CartPoles": gymnasium.make_vec("CartPole-v1", 64),
        "8 FrozenLakes": gymnasium.make_vec("FrozenLake-v1", 8),
    }.items():
        steps = 1000 * getattr(env, "num_envs", 1)
        adapted = best_seconds(partial(next, sim.gym_source(env, 0, steps=1000)))
        bare = best_seconds(partial(step_bare, env, 1000))
        yield Row(f"Gymnasium adapter: {job}", steps / adapted, steps / bare, "steps/s", "stepping and keeping nothing")
