"""Servers, streams, learners and experience for the benchmarks of the service."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import redis

import tdstream
from tdstream import Transitions
from tdstream.service.client import Client
from tdstream.service.stream import Stream
from tdstream.store.local import LocalServer

BATCH_ROWS = 8192
MODEL = {"gamma": 0.99, "lambda": 0.9, "features": {"kind": "identity"}}
LEARNER = "import sys, tdstream as t; t.Learner(t.connect(sys.argv[1]), sys.argv[2], threads=int(sys.argv[3])).run()"


@contextmanager
def local_server() -> Iterator[tuple[Client, redis.Redis]]:
    with tempfile.TemporaryDirectory() as folder, LocalServer(folder) as server, tdstream.connect(server.url) as client:
        yield client, redis.Redis.from_url(server.url, protocol=2)


@contextmanager
def new_stream(client: Client, state_size: int = 4, **spec: Any) -> Iterator[Stream]:
    shape = {} if "states" in spec else {"state_size": state_size}
    yield client.create({"name": "bench", "models": {"lstd": MODEL}} | shape | spec)
    client.delete("bench")


@contextmanager
def python_process(program: str, *arguments: str, **variables: str) -> Iterator[None]:
    """BLAS is left at its defaults, whatever the benchmark's own process has set."""
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_NUM_THREADS")}
    with subprocess.Popen([sys.executable, "-c", program, *arguments], env=environment | variables) as process:
        try:
            yield
        finally:
            process.kill()


@contextmanager
def learned_stream(client: Client, threads: int = 0, **spec: Any) -> Iterator[Stream]:
    """With 0 `threads`, the learner chooses how many BLAS gets."""
    with new_stream(client, **spec) as stream, python_process(LEARNER, client.url, stream.name, str(threads)):
        while not stream.has_learner():
            pass
        stream.estimate(fresh=True, timeout=300)
        yield stream


def rollout(rows: int, size: int = 4, environments: int = 1) -> Transitions:
    """Episodes of about 200 steps."""
    rng = np.random.default_rng(0)
    path = rng.standard_normal((rows + environments, size), np.float32)
    rewards, ended = rng.standard_normal(rows, np.float32), rng.random(rows) < 0.005
    next_states = path[environments:].copy()
    next_states[ended] = 0
    lanes = np.arange(rows) % environments if environments > 1 else None
    return Transitions(path[:rows], rewards, next_states, ended, trajectory=lanes)


def in_batches(rows: Transitions, size: int = BATCH_ROWS) -> list[Transitions]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def write(stream: Stream, batches: list[Transitions]) -> None:
    with stream.writer(timeout=300) as writer:
        for batch in batches:
            writer.extend(batch)
