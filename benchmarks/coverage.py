"""python -m benchmarks.coverage [SEEDS] [WORD...]: how often 95% intervals hold the true value, by kind of problem."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.signal import lfilter

from tdstream import LSTD, LSTDQ, EmphaticLSTD, Transitions, lspi, sim
from tdstream.features import RBF, Fourier, Identity, Interpolated, Tabular, Tiles

WALK, BOYAN, ENDLESS, CHAIN = sim.random_walk(5), sim.boyan_chain(), sim.endless_chain(), sim.chain_walk(4)
MOSTLY_RIGHT = np.array([[0.2, 0.8]] * 4)


@dataclass(frozen=True)
class Kind:
    """`trial` takes a seed, and gives an estimate, some states and their true values."""

    name: str
    is_hard: bool
    trial: Callable[[int], tuple[Any, Any, Any]]


def fitted(model, batch):
    model.learn_many(batch)
    return model.estimate()


def reference(problem, features, sample, lam=0.5):
    truth = problem.values()
    return lambda seed: (fitted(LSTD(features, problem.gamma, lam), sample(seed)), np.arange(problem.states), truth)


def one_state(rewards, truth, gamma=1.0, **columns):
    """With no discount, each row is an episode."""
    zeros = np.zeros(len(rewards), int)
    return fitted(LSTD(Tabular(1), gamma), Transitions(zeros, rewards, zeros, gamma == 1, **columns)), [0], truth


def drawn(draw, truth):
    return lambda seed: one_state(draw(np.random.default_rng(seed)), truth)


def alike_within(trajectories, rows, interleaved, gamma):
    """Each trajectory has a mean reward of its own."""

    def trial(seed):
        rng, labels = np.random.default_rng(seed), np.arange(trajectories)
        labels = np.tile(labels, rows) if interleaved else labels.repeat(rows)
        rewards = rng.normal(size=trajectories)[labels] + rng.normal(size=len(labels))
        return one_state(rewards, 0.0, gamma, trajectory=labels + 1000 * seed)

    return trial


def slow_regime(seed):
    rng = np.random.default_rng(seed)
    regime = (rng.integers(2) + np.cumsum(rng.random(20_000) < 1 / 2000)) % 2
    return one_state(regime + rng.normal(size=20_000), 5.0, 0.9)


def zipf(seed):
    """Every step leads to a state drawn by its frequency, and rare states pay more."""
    rng, chances = np.random.default_rng(seed), 1 / np.arange(1, 1001)
    chances, rewards = chances / chances.sum(), 1 + np.log(np.arange(1, 1001)) / 6
    runs = rng.choice(1000, (2000, 6), p=chances)
    states, following = runs[:, :-1].ravel(), runs[:, 1:].ravel()
    batch = Transitions(states, rewards[states], following, truncated=np.arange(10_000) % 5 == 4)
    return fitted(LSTD(Tabular(1000), 0.99), batch), np.arange(10), rewards[:10] + 99 * chances @ rewards


def lacking_an_action(seed):
    batch = CHAIN.episodes(500, seed, time_limit=20)
    kept = (batch.state != 2) | (batch.action != 0)
    return fitted(LSTDQ(Tabular(4), 2, 0.9, [1, 1, 0, 0]), batch[kept]), np.arange(4), CHAIN.values([1, 1, 0, 0])


def action_values(seed):
    model = LSTDQ(Tabular(4), 2, 0.9, MOSTLY_RIGHT)
    return fitted(model, CHAIN.episodes(100, seed, time_limit=20)), np.arange(4), CHAIN.values(MOSTLY_RIGHT)


def with_ratios(seed):
    batch = CHAIN.episodes(200, seed, time_limit=20)
    batch = batch.replace(ratio=2 * MOSTLY_RIGHT[batch.state, batch.action])
    return fitted(LSTD(Tabular(4), 0.9, 0.5), batch), np.arange(4), CHAIN.values(MOSTLY_RIGHT)


def long_products(build):
    def trial(seed):
        batch = CHAIN.path(5000, seed)
        batch = batch.replace(ratio=2 * MOSTLY_RIGHT[batch.state, batch.action])
        return fitted(build(Tabular(4), 0.99, 0.0 if build is EmphaticLSTD else 1.0), batch), np.arange(4), truth

    truth = CHAIN.values(MOSTLY_RIGHT, gamma=0.99)
    return trial


def tied_actions(seed):
    rng, zeros = np.random.default_rng(seed), np.zeros(2000, int)
    batch = Transitions(zeros, rng.normal(size=2000), zeros, truncated=True, action=rng.integers(5, size=2000))
    return lspi(batch, Tabular(1), 5, 0.9), [0], 0.0


def one_best_action(seed):
    return (
        lspi(CHAIN.episodes(4000, seed, time_limit=1), Tabular(4), 2, 0.9),
        np.arange(4),
        CHAIN.optimal_q().max(axis=1),
    )


def linear_system(seed):
    """x' = 0.8 x + noise pays x₀ + noise, so V(x) = x₀ / (1 − 0.8 γ)."""
    rng = np.random.default_rng(seed)
    path = lfilter([1], [1, -0.8], rng.normal(size=(10_001, 3)), axis=0)
    batch, states = Transitions(path[:-1], path[:-1, 0] + rng.normal(size=10_000), path[1:]), rng.normal(size=(5, 3))
    return fitted(LSTD(Identity(3), 0.9, 0.5), batch), states, states[:, 0] / (1 - 0.72)


def smooth(features):
    """The true weights are random, so the features can represent the values, and only the ridge is in the way."""

    def trial(seed):
        rng = np.random.default_rng(seed)
        path, weights, states = rng.random(5001), rng.normal(size=len(features)), rng.random(10)
        values = features(path) @ weights
        batch = Transitions(path[:-1], values[:-1] - 0.9 * values[1:] + rng.normal(size=5000), path[1:])
        return fitted(LSTD(features, 0.9), batch), states, features(states) @ weights

    return trial


def with_half_life(seed):
    return (
        fitted(LSTD(Tabular(10), 0.9, 0.5, half_life=3000), ENDLESS.path(20_000, seed)),
        np.arange(10),
        ENDLESS.values(),
    )


def customers(moves, rewards, starts, months, seed):
    """One trajectory for each start. What a row of `moves` lacks of 1 is the chance of ending."""
    rng, moves, parts = np.random.default_rng(seed), np.array(moves), []
    state, lane, months = np.array(starts), np.arange(len(starts)), np.broadcast_to(months, len(starts))
    while len(lane):
        following = (rng.random((len(lane), 1)) > moves.cumsum(axis=1)[state]).sum(axis=1)
        ended = following == len(moves)
        parts.append(Transitions(state, np.take(rewards, state), following * ~ended, ended, trajectory=lane))
        stays = ~ended & (months[lane] > len(parts))
        state, lane = following[stays], lane[stays]
    return Transitions.concatenate(parts)


def subscriptions(moves, rewards, gamma, starts, months, asked=slice(None), jackpot=1.0, lam=0.0):
    """With `jackpot` below 1, only that share of the rows pay, and they pay all the more."""
    truth = np.linalg.solve(np.eye(len(moves)) - gamma * np.array(moves), rewards)

    def trial(seed):
        batch = customers(moves, rewards, starts, months, seed)
        pays = np.random.default_rng([seed, 1]).random(len(batch)) < jackpot
        estimate = fitted(LSTD(Tabular(len(moves)), gamma, lam), batch.replace(reward=batch.reward * pays / jackpot))
        return estimate, np.arange(len(moves))[asked], truth[asked]

    return trial


def far_outside(seed):
    """Pressure stays within about 6 of 1013, and is its own reward."""
    path = 1013 + lfilter([1], [1, -0.95], np.random.default_rng(seed).normal(0, 2, 3001))
    batch = Transitions(path[:-1], path[:-1], path[1:])
    return fitted(LSTD(Fourier([950], [1080], 8), 0.9), batch), [1035], 10_130 + 22 / (1 - 0.9 * 0.95)


DORMANT = [[0.8, 0.02, 0], [0, 0.99, 0.01], [0, 0, 0.9]], [10, 0, 50]
KINDS = [
    Kind("5-state walk, 32 episodes", False, reference(WALK, Tabular(5), lambda seed: WALK.episodes(32, seed))),
    Kind("5-state walk, 1,000 episodes", False, reference(WALK, Tabular(5), lambda seed: WALK.episodes(1000, seed))),
    Kind(
        "Boyan's chain, 100 episodes",
        False,
        reference(BOYAN, Interpolated([12, 8, 4, 0]), lambda seed: BOYAN.episodes(100, seed)),
    ),
    Kind(
        "Endless chain, 20,000 steps", False, reference(ENDLESS, Tabular(10), lambda seed: ENDLESS.path(20_000, seed))
    ),
    Kind("The same, with a half-life", False, with_half_life),
    Kind("200 customers with 20 alike episodes each", False, alike_within(200, 20, False, 1.0)),
    Kind("20 long lanes that differ, interleaved", False, alike_within(20, 1000, True, 0.9)),
    Kind("20 long lanes that differ, one after another", False, alike_within(20, 1000, False, 0.9)),
    Kind("5,000 episodes, sorted by reward", False, drawn(lambda rng: np.sort(rng.random(5000) < 0.2), 0.2)),
    Kind("A linear system, on its own numbers", False, linear_system),
    Kind("Tiles, with the default ridge", False, smooth(Tiles([0], [1], 4, 6))),
    Kind("RBF, with the default ridge", False, smooth(RBF(np.linspace(0, 1, 8), 0.15))),
    Kind("Fourier, with the default ridge", False, smooth(Fourier([0], [1], 7))),
    Kind("LSTDQ on the 4-state chain", False, action_values),
    Kind("Importance ratios on that chain", False, with_ratios),
    Kind("LSPI on that chain", False, one_best_action),
    Kind("LSPI with five tied actions", True, tied_actions),
    Kind("1,000 states of Zipf frequency, in runs of 5", True, zipf),
    Kind("A log that lacks one of the policy's actions", True, lacking_an_action),
    Kind("0.1% conversion, 1,000 rows", True, drawn(lambda rng: rng.random(1000) < 0.001, 0.001)),
    Kind(
        "1% beside a small noisy cost, 100 rows",
        True,
        drawn(lambda rng: (rng.random(100) < 0.01) - rng.normal(0.005, 0.002, 100), 0.005),
    ),
    Kind(
        "The same, 400 rows", True, drawn(lambda rng: (rng.random(400) < 0.01) - rng.normal(0.005, 0.002, 400), 0.005)
    ),
    Kind("Lognormal rewards, σ = 2, 1,000 rows", True, drawn(lambda rng: rng.lognormal(0, 2, 1000), np.exp(2))),
    Kind("Pareto rewards, index 1.5, 1,000 rows", True, drawn(lambda rng: 1 + rng.pareto(1.5, 1000), 3.0)),
    Kind("A hidden regime that lasts 2,000 of 20,000 rows", True, slow_regime),
    Kind("0.5% churn, 200 rows, so often no ending at all", True, subscriptions([[0.995]], [10], 0.99, [0] * 20, 10)),
    Kind(
        "A new plan with 10 rows, beside an old one that ends",
        True,
        subscriptions([[0.9, 0], [0, 0.9]], [10, 50], 0.99, [0] * 1000 + [1] * 10, [12] * 1000 + [1] * 10, [1]),
    ),
    Kind(
        "0.5% of the rows pay, in a 3-state chain",
        True,
        subscriptions(
            [[0.5, 0.3, 0], [0, 0.93, 0.05], [0, 0.03, 0.96]], [0, 10, 30], 0.95, [0] * 100, 20, jackpot=0.005
        ),
    ),
    Kind("A dormant state, γ = 1", True, subscriptions(*DORMANT, 1.0, [0] * 100, 12, [0, 1])),
    Kind("The same, γ = 0.99", True, subscriptions(*DORMANT, 0.99, [0] * 100, 12, [0, 1])),
    Kind("The same, γ = 1 and λ = 1", True, subscriptions(*DORMANT, 1.0, [0] * 100, 12, [0, 1], lam=1.0)),
    Kind("Fourier, 3.4 standard deviations from the data's mean", True, far_outside),
    Kind("Products of ratios, λ = 1, γ = 0.99", True, long_products(LSTD)),
    Kind("The same, in emphatic LSTD(0)", True, long_products(EmphaticLSTD)),
]


def measure(kind: Kind, seeds: range) -> tuple[float, float, float]:
    """The share that is covered, the share with no finite interval (which counts as covered), and the mean width."""
    covered, widths = [], []
    for seed in seeds:
        estimate, states, truth = kind.trial(seed)
        low, high = estimate.interval(states)
        covered.append((low <= truth) & (truth <= high))
        widths.append(high - low)
    finite = np.isfinite(widths)
    return (
        float(np.mean(covered)),
        float(1 - finite.mean()),
        float(np.mean(np.array(widths)[finite])) if finite.any() else np.nan,
    )


if __name__ == "__main__":
    count, words = int(sys.argv[1]) if sys.argv[1:] else 300, sys.argv[2:]
    print("| Problem | Kind | Covered | Declined | Mean width |\n|---|---|---|---|---|")
    for kind in KINDS:
        if not words or any(word in kind.name for word in words):
            share, declined, width = measure(kind, range(count))
            cells = "hard" if kind.is_hard else "ordinary", f"{share:.1%}", f"{declined:.1%}", f"{width:.3g}"
            print(f"| {kind.name} | {' | '.join(cells).replace('nan', '')} |", flush=True)
