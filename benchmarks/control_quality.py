"""How good the learned policies are. Each row sets a score against its goal, and is not a speed.

Every policy is the last one of a fixed budget, scored on new episodes: none is picked for its score.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np

import tdstream
from benchmarks.harness import Row
from tdstream import sim
from tdstream.cli.processes import temporary_service
from tdstream.features import RBF

CARTPOLE_SPEC = Path(__file__).parent.parent / "specs" / "cartpole.toml"
CARTPOLE_GOAL, PENDULUM_GOAL = 475, 2850


def pendulum_steps(seed: int) -> float:
    pendulum, rng = sim.Pendulum(), np.random.default_rng(seed)
    policy = tdstream.lspi(pendulum.episodes(1000, rng), RBF(pendulum.centers, 1.0), actions=3, gamma=pendulum.gamma)
    return pendulum.steps_balanced(policy.greedy, seed=rng)


def cartpole_return(policy, episodes: int = 100) -> float:
    source = sim.gym_source(gymnasium.make_vec("CartPole-v1", episodes), seed=2**40, policy=policy)
    return sum(batch.reward.sum() for batch in sim.first_episodes(source, episodes, lanes=episodes)) / episodes


def closed_loop(seed: int, transitions: int = 300_000, rate: int = 50_000):
    """Two worker processes follow the policy that a learner process keeps improving. Gives the last policy."""
    with temporary_service(tomllib.loads(CARTPOLE_SPEC.read_text())) as service:
        service.await_learner()
        worker = [
            "CartPole-v1",
            "--follow",
            "--epsilon=0.5",
            f"--transitions={transitions // 2}",
            f"--rate={rate // 2}",
        ]
        service.simulate([[*worker, f"--seed={2 * seed + index}"] for index in range(2)])
        return service.stream.estimate(fresh=True, timeout=120)


def run() -> Iterator[Row]:
    steps = np.mean([pendulum_steps(seed) for seed in range(20)])
    yield Row("Pendulum from 1,000 random episodes, 20 sets", steps, PENDULUM_GOAL, "steps", "the paper", 1)
    returns = [cartpole_return(closed_loop(seed).greedy) for seed in range(5)]
    for seed, score in enumerate(returns):
        yield Row(f"CartPole-v1 closed loop, seed {seed}", score, CARTPOLE_GOAL, "return", "the solved threshold")
    solved = sum(score >= CARTPOLE_GOAL for score in returns)
    yield Row("CartPole-v1 closed loop, seeds solved of five", solved, 4, "seeds", "the goal", 1)


def wide() -> Iterator[Row]:
    for seed, (transitions, rate) in enumerate([(100_000, 20_000), (5_000_000, 10**7)], start=5):
        score = cartpole_return(closed_loop(seed, transitions, rate).greedy)
        job = f"CartPole-v1 closed loop, {transitions:,} transitions"
        yield Row(job, score, CARTPOLE_GOAL, "return", "the solved threshold")
