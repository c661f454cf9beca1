"""Every other path through the estimators, each beside the plain case that it should stay close to."""

import tracemalloc
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import Row, best_seconds
from benchmarks.inputs import GAMMA, LAMBDA, along, dense_path, interleaved, wandering_path
from tdstream import LSTD, LSTDQ, TD
from tdstream.features import RBF, Fourier, Function, Identity, Interpolated, Polynomial, Tabular, Tiles

ROWS = "transitions/s"
COUNT = 200_000


def wide() -> Iterator[Row]:
    with threadpool_limits(1):
        for job in (
            families,
            separate_arrays,
            options,
            td_variants,
            lanes,
            large_tables,
            small_calls,
            growth,
        ):
            yield from job()


def _rate(model, batch) -> float:
    return len(batch) / best_seconds(lambda: model.learn_many(batch), 3)


def families() -> Iterator[Row]:
    box, points = ([0] * 3, [1] * 3), wandering_path(COUNT, 3)
    for features, path in (
        (Polynomial(3, 4), points),
        (RBF(np.random.default_rng(0).random((49, 3)), 0.3), points),
        (Fourier(*box, 3), points),
        (Function(lambda states: np.tile(states, 10), 30, 3), points),
        (Interpolated(np.linspace(0, 1, 60)), points[:, 0]),
        (Tabular(60), (points[:, 0] * 60).astype(int)),
        (Tiles(*box, 4, 4), points),
    ):
        ready = along(features(path))
        for model in (LSTD, TD):
            ours = _rate(model(features, GAMMA, LAMBDA), along(path))
            baseline = _rate(model(Identity(len(features)), GAMMA, LAMBDA), ready)
            yield Row(f"{model.__name__}, {features}", ours, baseline, ROWS, "the same features, ready-made")


def separate_arrays() -> Iterator[Row]:
    for size in (16, 128):
        views = along(dense_path(2**24 // size, size))
        for model in (LSTD, TD):
            ours = _rate(model(Identity(size), GAMMA, LAMBDA), views.replace(next_state=views.next_state.copy()))
            baseline = _rate(model(Identity(size), GAMMA, LAMBDA), views)
            yield Row(f"{model.__name__}, K={size}, next_state a separate array", ours, baseline, ROWS, "views of one")


def options() -> Iterator[Row]:
    rng, batch = np.random.default_rng(0), along(dense_path(COUNT // 4, 200))
    features = Identity(200)
    baseline = _rate(LSTD(features, GAMMA, LAMBDA), batch)
    acting = batch.replace(action=rng.integers(4, size=len(batch)))
    for name, model, rows in (
        ("no intervals", LSTD(features, GAMMA, LAMBDA, intervals=False), batch),
        ("half-life", LSTD(features, GAMMA, LAMBDA, half_life=5000), batch),
        ("durations", LSTD(features, GAMMA, LAMBDA), batch.replace(duration=rng.random(len(batch)))),
        ("ratios", LSTD(features, GAMMA, LAMBDA), batch.replace(ratio=2 * rng.random(len(batch)))),
        ("100 signals", LSTD(features, GAMMA, LAMBDA), batch.replace(reward=rng.random((len(batch), 100)))),
        ("float32 states", LSTD(features, GAMMA, LAMBDA), along(dense_path(len(batch), 200).astype(np.float32))),
        ("LSTDQ, 4 actions", LSTDQ(features, 4, GAMMA, lambda states: states[:, :4].argmax(axis=1)), acting),
    ):
        yield Row(f"Least squares, K=200, {name}", _rate(model, rows), baseline, ROWS, "plain LSTD")


def td_variants() -> Iterator[Row]:
    for features, path in (
        (Identity(50), dense_path(COUNT, 50)),
        (Tiles([0] * 4, [1] * 4, 8, 6), wandering_path(COUNT, 4)),
    ):
        batch = along(path, truncated=np.arange(COUNT) % 200 == 199)
        baseline = _rate(TD(features, GAMMA, LAMBDA), batch)
        for name, update, rows in (
            ("true online", "true_online", batch),
            ("per episode", "episode", batch),
            ("gradient-corrected", "step", batch.replace(ratio=np.random.default_rng(0).uniform(0.8, 1.2, COUNT))),
        ):
            ours = _rate(TD(features, GAMMA, LAMBDA, update=update), rows)
            yield Row(f"TD, {features}, {name}", ours, baseline, ROWS, "plain TD")


def lanes() -> Iterator[Row]:
    for features, path in (
        (Identity(24), dense_path(COUNT, 24)),
        (Tiles([0] * 2, [1] * 2, 4, 9), wandering_path(COUNT, 2)),
    ):
        for model in (LSTD, TD):
            baseline = _rate(model(features, GAMMA, LAMBDA), interleaved(path, 1))
            for count in (16, 10_000):
                ours = _rate(model(features, GAMMA, LAMBDA), interleaved(path, count))
                yield Row(f"{model.__name__}, {features}, {count:,} lanes", ours, baseline, ROWS, "one lane")


def large_tables() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    steps = rng.integers(-3, 4, 10 * COUNT).cumsum()
    for name, path, lam in (
        ("random jumps", rng.integers(10**6, size=10 * COUNT), 0.0),
        ("a local walk", steps % 10**6, 0.0),
        ("a local walk", steps[:COUNT] % 10**6, LAMBDA),
    ):
        model = LSTD(Tabular(10**6), GAMMA, lam)
        ours, baseline = _rate(model, along(path)), _rate(LSTD(Tabular(100), GAMMA, lam), along(path % 100))
        yield Row(f"LSTD, 10⁶ states, {name}, λ={lam:g}", ours, baseline, ROWS, "100 states")
        solving = (len(path) - 1) / best_seconds(model.estimate, 1)
        yield Row(f"Solving it, {model.A.nnz:,} entries", solving, ours, ROWS, "learning it")


def small_calls() -> Iterator[Row]:
    tiles, path = Tiles([0] * 2, [1] * 2, 4, 9), wandering_path(20_000, 2)
    batch, model = along(path), LSTD(tiles, GAMMA, LAMBDA)
    baseline = _rate(model, batch)
    steps = list(zip(batch.state, batch.reward, batch.next_state, strict=True))
    ours = len(steps) / best_seconds(lambda: [model.learn_one(*step) for step in steps], 3)
    yield Row("learn_one", ours, baseline, ROWS, "one batch")
    parts = [batch[start : start + 32] for start in range(0, len(batch), 32)]
    ours = len(batch) / best_seconds(lambda: [model.learn_many(part) for part in parts], 3)
    yield Row("learn_many, 32 rows a call", ours, baseline, ROWS, "one batch")
    estimate, singles = model.estimate(), path[:1000, None].tolist()
    baseline = len(path) / best_seconds(lambda: estimate.value(path))
    ours = len(singles) / best_seconds(lambda: [estimate.value(state) for state in singles])
    yield Row("value, one state a call", ours, baseline, "states/s", "one batch")
    yield Row("interval", len(path) / best_seconds(lambda: estimate.interval(path)), baseline, "states/s", "value")


def growth() -> Iterator[Row]:
    for model in (LSTD, TD):
        rates, peaks = [], []
        for rows in (2 * COUNT, 20 * COUNT):
            batch, learner = along(wandering_path(rows, 3)), model(Polynomial(3, 3), GAMMA, LAMBDA)
            rates.append(_rate(learner, batch))
            tracemalloc.start()
            learner.learn_many(batch)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        yield Row(f"{model.__name__}, ten times the rows", rates[1], rates[0], ROWS, "a tenth", 10 / 11)
        yield Row(f"{model.__name__}, ten times the rows", 1e9 / peaks[1], 1e9 / peaks[0], "runs/GB", "a tenth", 0.99)
