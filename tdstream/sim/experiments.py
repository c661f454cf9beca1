"""TD against LSTD on problems with exact values. Every method sees the same episodes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tdstream.estimators.lstd import LSTD
from tdstream.estimators.model import Model
from tdstream.estimators.td import TD
from tdstream.features import Features, Function, Interpolated, Tabular
from tdstream.sim.finite import FiniteProblem
from tdstream.sim.policies import Array
from tdstream.sim.problems import boyan_chain, random_walk

Methods = dict[str, Callable[[Features], Model]]

EPISODES = (1, 2, 5, 10, 20, 50, 100, 200, 500)
SIZES = (5, 11, 21, 51, 101)
EPISODES_PER_SIZE = 30


def _lstd(features: Features, lam: float = 0.5) -> Model:
    return LSTD(features, gamma=1.0, lam=lam, intervals=False)


def _dense_lstd(features: Features) -> Model:
    """One-hot features as whole vectors: the textbook algorithm, which takes K² operations a step."""
    one_hot = np.eye(features.count)
    return _lstd(Function(lambda states: one_hot[states[:, 0].astype(int)], features.count))


_td = partial(TD, gamma=1.0, lam=0.5)
_UNTUNED: Methods = {"LSTD λ=0.5": _lstd, "TD λ=0.5, default step": _td}
ON_THE_WALK: Methods = {
    **{f"LSTD λ={lam}": partial(_lstd, lam=lam) for lam in (0.5, 0.1)},
    **{f"TD λ={lam}, α=0.1": partial(_td, lam=lam, step=0.1, update="episode") for lam in (0.5, 0.1)},
}
ON_BOYANS_CHAIN = _UNTUNED | {"TD λ=0.5, α=0.1 decaying": partial(_td, step=0.1, step_decay=100, update="episode")}
BY_SIZE = _UNTUNED | {"LSTD λ=0.5, dense features": _dense_lstd}


@dataclass(frozen=True)
class Experiment:
    """A figure for each method at each `x`: the mean error, or the median time, of the runs."""

    title: str
    x_label: str
    y_label: str
    x: Sequence[int]
    curves: dict[str, list[float]]


def compare(runs: int, seed: int, after_run: Callable[[], None]) -> list[Experiment]:
    """The four experiments that `tdstream compare` shows. `after_run` is called after each of the runs."""
    rng = np.random.default_rng(seed)
    walk, boyan, by_size = [], [], []
    _measure(random_walk(), Tabular(5), BY_SIZE, [1], rng)  # so that compiling is not timed
    for _ in range(runs):
        walk.append(_measure(random_walk(), Tabular(5), ON_THE_WALK, EPISODES, rng))
        boyan.append(_measure(boyan_chain(), Interpolated([12, 8, 4, 0]), ON_BOYANS_CHAIN, EPISODES, rng))
        by_size.append(
            np.dstack([_measure(random_walk(n), Tabular(n), BY_SIZE, [EPISODES_PER_SIZE], rng) for n in SIZES])
        )
        after_run()
    longer, milliseconds = f"Longer walks, {EPISODES_PER_SIZE} episodes", np.median(by_size, axis=0)[1] * 1000
    return [
        Experiment("Five-state walk", "episodes", "RMS error", EPISODES, _errors(ON_THE_WALK, walk)),
        Experiment("Boyan's chain", "episodes", "RMS error", EPISODES, _errors(ON_BOYANS_CHAIN, boyan)),
        Experiment(longer, "states", "RMS error", SIZES, _errors(_UNTUNED, by_size)),
        Experiment(longer, "states", "milliseconds to learn and solve", SIZES, _curves(BY_SIZE, milliseconds)),
    ]


def _errors(methods: Methods, runs: list[Array]) -> dict[str, list[float]]:
    return _curves(methods, np.mean(runs, axis=0)[0, : len(methods)])


def _curves(methods: Methods, figures: Array) -> dict[str, list[float]]:
    return dict(zip(methods, figures.tolist(), strict=True))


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
