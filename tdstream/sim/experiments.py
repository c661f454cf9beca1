"""TD against LSTD on problems with exact values. Every method sees the same episodes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tdstream.core.lstd import LSTD
from tdstream.core.model import Model
from tdstream.core.td import TD
from tdstream.features import Features, Interpolated, Tabular
from tdstream.sim.behaviour import Array
from tdstream.sim.finite import FiniteProblem
from tdstream.sim.problems import boyan_chain, random_walk

Methods = dict[str, Callable[[Features], Model]]

EPISODES = (1, 2, 5, 10, 20, 50, 100, 200, 500)
SIZES = (5, 11, 21, 51, 101)
EPISODES_PER_SIZE = 100

_lstd = partial(LSTD, gamma=1.0, intervals=False)
_td = partial(TD, gamma=1.0)
_tuned_by_itself: Methods = {"LSTD λ=0.5": partial(_lstd, lam=0.5), "TD λ=0.5, default step": partial(_td, lam=0.5)}
ON_THE_WALK: Methods = {
    **{f"LSTD λ={lam}": partial(_lstd, lam=lam) for lam in (0.5, 0.1)},
    **{f"TD λ={lam}, α=0.1": partial(_td, lam=lam, step=0.1, update="episode") for lam in (0.5, 0.1)},
}
ON_BOYANS_CHAIN: Methods = _tuned_by_itself | {
    "TD λ=0.5, α=0.1 decaying": partial(_td, lam=0.5, step=0.1, step_decay=100, update="episode")
}


@dataclass(frozen=True)
class Experiment:
    """A figure for each method at each `x`, averaged over the runs."""

    title: str
    x_label: str
    y_label: str
    x: Sequence[int]
    curves: dict[str, list[float]]


def compare(runs: int, seed: int, after_run: Callable[[], None]) -> list[Experiment]:
    rng = np.random.default_rng(seed)
    walk, boyan, by_size = [], [], []
    _measure(random_walk(), Tabular(5), _tuned_by_itself, [1], rng)  # so that compiling is not timed
    for _ in range(runs):
        walk.append(_measure(random_walk(), Tabular(5), ON_THE_WALK, EPISODES, rng))
        boyan.append(_measure(boyan_chain(), Interpolated([12, 8, 4, 0]), ON_BOYANS_CHAIN, EPISODES, rng))
        sized = [_measure(random_walk(n), Tabular(n), _tuned_by_itself, [EPISODES_PER_SIZE], rng) for n in SIZES]
        by_size.append(np.concatenate(sized, axis=2))
        after_run()

    def curves(methods: Methods, figures: Array) -> dict[str, list[float]]:
        return dict(zip(methods, figures.tolist(), strict=True))

    size_errors, size_times = np.mean(by_size, axis=0)[0], np.median(by_size, axis=0)[1] * 1000
    longer = f"Longer walks, {EPISODES_PER_SIZE} episodes"
    return [
        Experiment("Five-state walk", "episodes", "RMS error", EPISODES, curves(ON_THE_WALK, np.mean(walk, 0)[0])),
        Experiment("Boyan's chain", "episodes", "RMS error", EPISODES, curves(ON_BOYANS_CHAIN, np.mean(boyan, 0)[0])),
        Experiment(longer, "states", "RMS error", SIZES, curves(_tuned_by_itself, size_errors)),
        Experiment(longer, "states", "milliseconds to learn and solve", SIZES, curves(_tuned_by_itself, size_times)),
    ]


def _measure(
    problem: FiniteProblem, features: Features, methods: Methods, episodes: Sequence[int], rng: np.random.Generator
) -> Array:
    """(2, methods, episodes): the RMS error after that many episodes, and the seconds since the count before."""
    truth = problem.values()
    parts = [problem.episodes(int(count), rng) for count in np.diff(episodes, prepend=0)]
    figures = np.empty((2, len(methods), len(parts)))
    for row, build in enumerate(methods.values()):
        model = build(features)
        for column, part in enumerate(parts):
            started = time.perf_counter()
            model.learn_many(part)
            estimate = model.estimate()
            seconds = time.perf_counter() - started
            # A state with no data counts as 0, where TD starts, so that skipping it earns nothing.
            values = np.nan_to_num(estimate.value(np.arange(problem.states)))
            figures[:, row, column] = np.sqrt(np.mean((values - truth) ** 2)), seconds
    return figures
