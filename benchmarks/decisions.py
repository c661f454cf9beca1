"""python -m benchmarks.decisions coverage [SEEDS] | scoring [ROWS] | football LOG PYTHON

`football` takes a table of actions with the columns that docs/decisions.md shows, and a Python that has socceraction.
"""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import tdstream
from benchmarks.decision_problems import Decisions, drifting, mean_queue_length, queue
from benchmarks.harness import best_seconds, in_turn
from tdstream import LSTD, LSTDQ, AverageLSTD, Transitions, credit, difference, score
from tdstream.features import Features, Polynomial, Tabular, Tiles

EPISODES, ENDLESS = Decisions(), Decisions(ending=0)
NEW, OLD = Decisions.policies
ROWS = 10_000

Trial = Callable[[int], tuple]  # from a seed to lows, highs and the true figures


def fitted(model, batch: Transitions):
    model.learn_many(batch)
    return model.estimate()


def credits(by_action: bool) -> Trial:
    """A player's rows are those of one state and action, or else are drawn at random from those that go on."""

    def trial(seed: int) -> tuple:
        log, values = EPISODES.log(ROWS, seed), EPISODES.values()
        players = 2 * log.state + log.action if by_action else np.random.default_rng([seed, 1]).integers(12, size=ROWS)
        kept = by_action | ~log.terminated
        true = np.bincount(players, kept * (log.reward + ~log.terminated * values[log.next_state] - values[log.state]))
        found = credit(fitted(LSTD(Tabular(6), 1.0), log), log.columns() | {"player": players}, by="player", where=kept)
        return found["low"], found["high"], true[found["player"]]

    return trial


def credits_beside_a_gain(seed: int) -> tuple:
    log, gain = drifting(ROWS, seed), 1 / 0.19
    x, following = log.state[:, 0], log.next_state[:, 0]
    players = np.digitize(x, [-2, 0, 2])
    true = np.bincount(players, log.reward - gain + gain * (following**2 - x**2))
    found = credit(fitted(AverageLSTD(Polynomial(1, 2)), log), log.columns() | {"player": players}, by="player")
    return found["low"], found["high"], true[found["player"]]


def with_ratios(problem: Decisions, build: Callable) -> Callable:
    return lambda log: [fitted(build(), problem.towards(policy, log)) for policy in (NEW, OLD)]


def action_values(log: Transitions) -> list:
    return [fitted(LSTDQ(Tabular(6), 2, 1.0, policy), log) for policy in (NEW, OLD)]


def in_shards(log: Transitions) -> list:
    models = [[LSTDQ(Tabular(6), 2, 1.0, policy) for _ in range(4)] for policy in (NEW, OLD)]
    for shards in models:
        for number, model in enumerate(shards):
            model.learn_many(log[number * ROWS // 4 : (number + 1) * ROWS // 4])
    return [sum(shards).estimate() for shards in models]


def differences(pair: Callable) -> Trial:
    true = EPISODES.starts @ (EPISODES.values(NEW) - EPISODES.values(OLD))
    return lambda seed: (*difference(*pair(EPISODES.log(ROWS, seed)))[1:], true)


def smooth_policies(features: Features | None) -> Trial:
    """Action 1 pays x more. One policy always takes it with a chance of a half, and the other more where x > 0."""

    def chances(x: np.ndarray) -> np.ndarray:
        return 0.5 + 0.1 * np.tanh(x) * [-1, 1]

    # From a start that is drawn as all states are, each step gains the same.
    grid = np.linspace(-6, 6, 2001)
    density = np.exp(-(grid**2) / 2)
    true = 0.1 * (np.tanh(grid / 0.19**0.5) * grid / 0.19**0.5) @ density / density.sum() / (1 - 0.9)
    spec = tdstream.load_spec(
        {"name": "s", "state_size": 1, "actions": 2, "models": {"m": {"gamma": 0.9, "algorithm": "lspi"}}}
    )

    def trial(seed: int) -> tuple:
        log, actions = drifting(ROWS, seed), np.random.default_rng([seed, 1]).integers(2, size=ROWS)
        log = log.replace(
            action=actions, reward=log.reward + actions * log.state[:, 0], truncated=np.arange(ROWS) % 50 == 49
        )
        chosen = features or spec.designed("m", log).features("m")
        pair = (fitted(LSTDQ(chosen, 2, 0.9, policy), log) for policy in (chances, lambda x: chances(0 * x)))
        return (*difference(*pair)[1:], true)

    return trial


def improvement(seed: int) -> tuple:
    log = EPISODES.log(ROWS, seed)
    best = tdstream.lspi(log, Tabular(6), 2, 1.0)
    true = EPISODES.starts @ (EPISODES.values(np.eye(2)[best.greedy(np.arange(6))]) - EPISODES.values())
    return (*difference(best, fitted(LSTD(Tabular(6), 1.0), log))[1:], true)


def gain_difference(seed: int) -> tuple:
    pair = with_ratios(ENDLESS, lambda: AverageLSTD(Tabular(6)))(ENDLESS.log(ROWS, seed))
    return (*difference(*pair)[1:], ENDLESS.gain(NEW) - ENDLESS.gain(OLD))


def start_value(seed: int) -> tuple:
    estimate = fitted(LSTDQ(Tabular(6), 2, 1.0, NEW), EPISODES.log(ROWS, seed))
    return (*estimate.start_value()[1:], EPISODES.starts @ EPISODES.values(NEW))


def queues(events: int, **options) -> Trial:
    def trial(seed: int) -> tuple:
        return (*fitted(AverageLSTD(Tabular(11), **options), queue(events, seed)).gain_interval(), mean_queue_length())

    return trial


def busy_queue(seed: int) -> tuple:
    """M/M/1 at 90% load, whose mean length is 9."""
    return (*fitted(AverageLSTD(Tabular(200)), queue(2 * ROWS, seed, 0.9, np.inf)).gain_interval(), 9)


TRIALS: dict[str, Trial] = {
    "Credit by state and action": credits(True),
    "Credit by player, without the endings": credits(False),
    "Credit under average reward": credits_beside_a_gain,
    "Difference of two policies, by ratios": differences(with_ratios(EPISODES, lambda: LSTD(Tabular(6), 1.0))),
    "The same, by LSTDQ": differences(action_values),
    "The same, over four shards": differences(in_shards),
    "LSTDQ on tiles, with the default ridge": smooth_policies(Tiles([-9], [9], 8, 8)),
    "LSTDQ on automatic features": smooth_policies(None),
    "LSPI's policy less the logged one": improvement,
    "Difference of two gains": gain_difference,
    "Start value": start_value,
    "Gain of an M/M/1/10 queue, 20,000 events": queues(20_000),
    "The same, with λ = 0.7 and a half-life of 5,000": queues(20_000, lam=0.7, half_life=5000),
    "The same queue, 2,000 events": queues(2000),
    "Gain of an M/M/1 queue at 90% load, 20,000 events": busy_queue,
    "Gain of a linear system with a squared cost, 20,000 rows": lambda seed: (
        *fitted(AverageLSTD(Polynomial(1, 2)), drifting(2 * ROWS, seed)).gain_interval(),
        1 / 0.19,
    ),
}


def coverage(seeds: str = "300", *words: str) -> None:
    print("| Interval | Covered | Unbounded | Mean width |\n|---|---|---|---|")
    for name, trial in TRIALS.items():
        if not words or any(word in name for word in words):
            low, high, true = np.array([trial(seed) for seed in range(int(seeds))]).swapaxes(0, 1)
            widths, covered = high - low, np.mean((low <= true) & (true <= high))
            figures = f"{covered:.1%} | {np.isinf(widths).mean():.1%} | {widths[np.isfinite(widths)].mean():.3g}"
            print(f"| {name} | {figures} |", flush=True)


def scoring(rows: str = "10000000", *words: str) -> None:
    rng, count = np.random.default_rng(0), int(rows)
    places = rng.random((4, count))
    log = pd.DataFrame({"episode": np.arange(count) // 50, "cell": (100 * places[0]).astype(int)})
    log = log.assign(**dict(zip("xyzw", places, strict=True)), reward=places[0] + rng.normal(size=count))
    log["terminated"] = np.arange(count) % 50 == 49
    binned, numbers = {"low": 0, "high": 1, "bins": 16}, {name: {"low": 0, "high": 1} for name in "xyzw"}
    shapes = {
        "A table of 100 states": ({"states": 100, "columns": {"state": "cell"}}, {"kind": "tabular"}),
        "A table of 16 × 16 bins": ({"state": {"x": binned, "y": binned}}, {"kind": "tabular"}),
        "A quadratic in 4 numbers": ({"state": numbers}, {"kind": "polynomial", "degree": 2}),
        "8 tilings of 4 numbers": ({"state": numbers}, {"kind": "tiles", "tilings": 8, "tiles": 3}),
        "81 Fourier features": ({"state": numbers}, {"kind": "fourier", "order": 2}),
        "Automatic features": ({"state": numbers}, {"kind": "auto"}),
    }
    print("| Model | Log | Fit | Score | Ratio |\n|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        log.to_parquet(path := Path(folder, "log.parquet"))
        for name, (shape, features) in shapes.items():
            spec = tdstream.load_spec(shape | {"name": "log", "models": {"m": {"gamma": 0.9, "features": features}}})
            if not words or any(word in name for word in words):
                _fit_and_score(spec, log[:5000])  # compiles
                for kind, source in {"pandas": log, "Parquet": path}.items():
                    fit, scored = _fit_and_score(spec, source)
                    print(f"| {name} | {kind} | {fit:.2f} s | {scored:.2f} s | {scored / fit:.2f} |", flush=True)


def _fit_and_score(spec, source) -> list[float]:
    fits = []
    return in_turn(lambda: fits.append(tdstream.fit(spec, source)["m"]), lambda: score(fits[0], source), repeats=3)


_RIVAL = """
import sys, time, pandas as pd
from socceraction import spadl, xthreat
log = pd.read_parquet(sys.argv[1])
is_shot = log.goal > 0  # to its equations, a miss is the same as any other loss of the ball
types, results = spadl.config.actiontypes, spadl.config.results
log["type_id"] = is_shot.map({True: types.index("shot"), False: types.index("pass")})
log["result_id"] = ((log.goal > 0) | ~log.lost).map({True: results.index("success"), False: results.index("fail")})
times = []
for _ in range(6):
    start = time.perf_counter()
    model = xthreat.ExpectedThreat(l=16, w=12).fit(log)
    times.append(time.perf_counter() - start)
print(min(times[1:]), model.xT.max())
"""


def football(path: str, python: str) -> None:
    """Both start from a data frame in memory."""
    log = pd.read_parquet(path)

    def job() -> pd.DataFrame:
        pitch = {"start_x": {"low": 0, "high": 105, "bins": 16}, "start_y": {"low": 0, "high": 68, "bins": 12}}
        columns = {"next_state": ["end_x", "end_y"], "reward": "goal", "terminated": "lost"}
        spec = {"name": "xt", "state": pitch, "columns": columns, "models": {"xt": {"gamma": 1, "features": "tabular"}}}
        return credit(tdstream.fit(spec, log)["xt"], log, by="player", where={"lost": False})

    ours = best_seconds(job)
    output = subprocess.run([python, "-c", _RIVAL, path], capture_output=True, text=True, check=True).stdout
    theirs, highest = map(float, output.split()[-2:])
    print(job().head(3), f"\nsocceraction's highest value: {highest:.6f}")
    print(f"Fit and credit: {ours:.3f} s. socceraction's fit: {theirs:.3f} s. Ratio: {ours / theirs:.2f}")


if __name__ == "__main__":
    {"coverage": coverage, "scoring": scoring, "football": football}[sys.argv[1]](*sys.argv[2:])
