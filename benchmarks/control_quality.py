"""How good the learned policies are. Each row sets a score against its goal, and is not a speed.

A closed loop's policy is the one that the stream holds as its best when the steps are spent, scored on new episodes.
`python -m benchmarks.control_quality ENV SEED...` runs single loops, and shows each version's realised returns.
"""

import subprocess
import sys
import tempfile
import time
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

PENDULUM_GOAL = 2850
TASKS = {"MountainCar-v0": (60_000, -110), "Acrobot-v1": (50_000, -100), "CartPole-v1": (100_000, 475)}
UNTUNED = {"LunarLander-v3": (100_000, 200)}  # needs Box2D


def pendulum_steps(seed: int) -> float:
    pendulum, rng = sim.Pendulum(), np.random.default_rng(seed)
    policy = tdstream.lspi(pendulum.episodes(1000, rng), RBF(pendulum.centers, 1.0), actions=3, gamma=pendulum.gamma)
    return pendulum.steps_balanced(policy.greedy, seed=rng)


def mean_return(name: str, policy, episodes: int = 100) -> float:
    source = sim.gym_source(gymnasium.make_vec(name, episodes), seed=2**40, policy=policy)
    return sum(batch.reward.sum() for batch in sim.first_episodes(source, episodes, lanes=episodes)) / episodes


def drafted(name: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spec.toml")
        command = [sys.executable, "-m", "tdstream", "init", "--env", name, "--control", "--out", path]
        subprocess.run(command, check=True, capture_output=True)
        return tomllib.loads(path.read_text("utf-8"))


def closed_loop(name: str, seed: int):
    """A worker process follows the policy that a learner process keeps improving. Gives a score, and the status."""
    steps, _ = (TASKS | UNTUNED)[name]
    with temporary_service(drafted(name)) as service:
        service.await_learner()
        service.simulate([[name, "--follow", f"--transitions={steps}", f"--seed={seed}"]])
        policy, [status] = service.stream.best_policy(), service.stream.status().models
    return mean_return(name, policy.greedy), status


def _rows(tasks: dict, seeds: range) -> Iterator[Row]:
    for name, (steps, goal) in tasks.items():
        scores = [closed_loop(name, seed)[0] for seed in seeds]
        job = f"{name} in {steps:,} steps, seeds that reach {goal} ({', '.join(f'{each:.0f}' for each in scores)})"
        yield Row(job, sum(each >= goal for each in scores), 0.8 * len(seeds), "seeds", "four in five", 1)


def run() -> Iterator[Row]:
    steps = np.mean([pendulum_steps(seed) for seed in range(20)])
    yield Row("Pendulum from 1,000 random episodes, 20 sets", steps, PENDULUM_GOAL, "steps", "the paper", 1)
    yield from _rows(TASKS, range(5))


def wide() -> Iterator[Row]:
    yield from _rows(UNTUNED, range(5))


if __name__ == "__main__":
    for seed in map(int, sys.argv[2:]):
        began = time.monotonic()
        score, status = closed_loop(sys.argv[1], seed)
        tried = " ".join(f"{each.version}:{each.mean:.0f}×{each.episodes}" for each in status.returns)
        seconds = time.monotonic() - began
        print(f"{sys.argv[1]} seed {seed}: {score:.1f}, version {status.best_version}, {seconds:.0f} s; {tried}")
