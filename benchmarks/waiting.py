"""What users wait for: a first fit, a first answer, small batches, and a new model's first rows."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import Row, best_seconds, in_turn, seconds
from benchmarks.inputs import GAMMA, LAMBDA, along, dense_path, wandering_path
from benchmarks.streams import LEARNER, in_batches, local_server, new_stream, python_process, rollout
from tdstream import LSTD, TD
from tdstream.features import Identity

BOX = "low = [0, 0], high = [1, 1]"
TILES = f'features = {{ kind = "tiles", {BOX}, tilings = 8, tiles = 8 }}'
FOURIER = f'features = {{ kind = "fourier", {BOX}, order = 4 }}'
TABLE = 'features = { kind = "tabular" }'
DISCOUNTED = "gamma = 0.95"
TRACED = f"{DISCOUNTED}\nlambda = 0.8"
MODELS = {
    "automatic": DISCOUNTED,
    "LSTD(λ), table": f"{TRACED}\n{TABLE}",
    "LSTD(λ), Fourier": f"{TRACED}\n{FOURIER}",
    "LSTD(0), tiles": f"{DISCOUNTED}\n{TILES}",
    "LSTD(λ), tiles": f"{TRACED}\n{TILES}",
    "LSTD(λ), 12,800 tiles": f"{TRACED}\n{TILES.replace('tiles = 8', 'tiles = 40')}",
    "TD(λ), table": f'algorithm = "td"\n{TRACED}\n{TABLE}',
    "TD(λ), Fourier": f'algorithm = "td"\n{TRACED}\n{FOURIER}',
    "true-online TD(λ), tiles": f'algorithm = "td"\nupdate = "true_online"\n{TRACED}\n{TILES}',
    "emphatic LSTD(λ), table": f'algorithm = "emphatic_lstd"\n{TRACED}\n{TABLE}',
    "average reward, table": f'algorithm = "average"\n{TABLE}',
    "LSTDQ, table": f'algorithm = "lstdq"\n{DISCOUNTED}\npolicy = {[0] * 20}\n{TABLE}',
    "LSPI, Fourier": f'algorithm = "lspi"\n{DISCOUNTED}\n{FOURIER}',
    "LSPI, automatic": f'algorithm = "lspi"\n{DISCOUNTED}',
}


def run() -> Iterator[Row]:
    for job in (first_fits, first_answers, small_batches, default_threads, first_rows):
        yield from job()


def wide() -> Iterator[Row]:
    yield from ()


def first_fits() -> Iterator[Row]:
    path, actions = wandering_path(1000, 2), np.random.default_rng(0).integers(2, size=1000)
    for kind, model in MODELS.items():
        states, shape = ((20 * path[:, 0]).astype(int), "states = 20") if TABLE in model else (path, "state_size = 2")
        batch = along(states, action=actions if "lspi" in model or "lstdq" in model else None)
        with tempfile.TemporaryDirectory() as folder:
            shape += "" if batch.action is None else "\nactions = 2"
            Path(folder, "spec.toml").write_text(f'name = "log"\n{shape}\n[models.m]\n{model}\n')
            columns = {name: values.tolist() for name, values in batch.columns().items()}
            rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
            Path(folder, "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            command = [sys.executable, "-m", "tdstream", "fit", "spec.toml", "log.jsonl"]
            environment = os.environ | {"NUMBA_CACHE_DIR": folder}
            fit = partial(subprocess.run, command, cwd=folder, env=environment, check=True, capture_output=True)
            cold, warm = seconds(fit), seconds(fit)
        yield Row(f"First fit of 1,000 rows: {kind}", 1 / cold, 1 / warm, "runs/s", "the second", 0.5)


def first_answers() -> Iterator[Row]:
    """Nothing is compiled. After the first answer, 10,000 rows a second come for long enough to compile it all."""
    for kind, model in {"dense LSTD(λ)": None, "automatic": {"auto": {"gamma": 0.9}}}.items():
        batches, waits = in_batches(rollout(300_000), 1000), []
        with (
            tempfile.TemporaryDirectory() as cache,
            local_server() as (client, _),
            new_stream(client, **{"models": model} if model else {}) as stream,
            stream.writer() as writer,
            python_process(LEARNER, client.url, stream.name, "0", NUMBA_CACHE_DIR=cache),
        ):
            asked = time.perf_counter()
            while not stream.has_learner():
                time.sleep(0.01)
            for batch in batches:
                writer.extend(batch)
                writer.flush()
                stream.estimate(fresh=True, timeout=300)
                waits.append(time.perf_counter() - asked)
                time.sleep(max(0, 0.1 - waits[-1]))
                asked = time.perf_counter()
        yield Row(f"First fresh answer of a new learner: {kind}", 1 / waits[0], 1 / 3, "runs/s", "the target", 1)
        yield Row(f"Its longest wait after that: {kind}", 1 / max(waits[1:]), 1 / 3, "runs/s", "the target", 1)


def small_batches() -> Iterator[Row]:
    batches = in_batches(rollout(24 * 4000, 8, environments=24), 24)

    def learn(kind) -> None:
        model = kind(Identity(8), GAMMA, LAMBDA)
        for batch in batches:
            model.learn_many(batch)
        assert model.counts["transitions"] == 24 * len(batches)

    for kind in (LSTD, TD):
        rate = len(batches) / best_seconds(partial(learn, kind))
        yield Row(f"{kind.__name__}.learn_many, 24 rows a call", rate, 1 / 25e-6, "runs/s", "the target", 1)


def default_threads() -> Iterator[Row]:
    def learn(threads: int | None) -> None:
        with threadpool_limits(threads):
            LSTD(Identity(size), GAMMA, LAMBDA).learn_many(batch)

    for size in (100, 128):
        batch = along(dense_path(2**18, size))
        rates = (len(batch) / each for each in in_turn(partial(learn, None), partial(learn, 1)))
        yield Row(f"Dense LSTD(λ), K={size}, default threads", *rates, "transitions/s", "one thread", 1.4)


def first_rows() -> Iterator[Row]:
    batch, old = along(dense_path(100_000, 128)), TD(Identity(128), GAMMA, LAMBDA)
    times = in_turn(lambda: TD(Identity(128), GAMMA, LAMBDA).learn_many(batch), lambda: old.learn_many(batch))
    rates = (len(batch) / each for each in times)
    yield Row("A new dense TD model's first 100,000 rows, K=128", *rates, "transitions/s", "its later rows", 0.5)
