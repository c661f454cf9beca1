"""Whole commands, from the start of the process to its end."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tdstream
from benchmarks.harness import Row
from tdstream import sim
from tdstream.store.local import LocalServer

TDSTREAM = Path(sysconfig.get_path("scripts"), "tdstream")
SPECS = Path(__file__).parent.parent / "specs"
BASELINE = [sys.executable, "-c", "import numpy, redis"]


@contextmanager
def learned_streams() -> Iterator[dict[str, str]]:
    """Yields the environment in which commands find them."""
    with tempfile.TemporaryDirectory() as folder, LocalServer(folder) as server, tdstream.connect(server.url) as client:
        million = {"gamma": 0.9, "features": {"kind": "tabular"}}
        for spec, batch in (
            (SPECS / "walk.toml", sim.random_walk().episodes(10_000, seed=0)),
            (SPECS / "pendulum.toml", sim.Pendulum().episodes(1000, seed=0)),
            ({"name": "large", "states": 10**6, "models": {"lstd": million}}, sim.endless_chain(10**6).path(10**6, 0)),
        ):
            stream = client.create(spec)
            with stream.writer() as writer:
                writer.extend(batch)
            tdstream.Learner(client, stream.name).run(burst=True)
        yield os.environ | {"TDSTREAM_URL": server.url}


def timed(words: str, environment: dict[str, str], target: float | None = None, repeats: int = 7) -> Row:
    """The command and the baseline take turns, so that both meet the same load."""
    seconds = np.empty((repeats, 2))
    for repeat, side in np.ndindex(seconds.shape):
        started = time.perf_counter()
        subprocess.run(([TDSTREAM, *words.split()], BASELINE)[side], env=environment, check=True, capture_output=True)
        seconds[repeat, side] = time.perf_counter() - started
    ours, baseline = 1 / seconds.min(axis=0)
    return Row(f"tdstream {words}", ours, baseline, "runs/s", 'python -c "import numpy, redis"', target)


def run() -> Iterator[Row]:
    with learned_streams() as environment:
        yield timed("value walk 2", environment, target=1 / 2.5)


def wide() -> Iterator[Row]:
    with learned_streams() as environment:
        for words in (
            "value pendulum 0.1,0",
            "value large 5",
            "value walk --level 0.9",
            "coefficients walk",
            "coefficients large",
            "status walk",
            "list",
            "--help",
            "simulate walk --transitions 1",
            "learn walk --burst",
        ):
            yield timed(words, environment, repeats=3)
