"""The HTTP API beside routes on the same stack that do less. Server, learner and caller are separate processes."""

import gc
import multiprocessing
import re
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory

import numba  # noqa: F401 (`tdstream serve` has it loaded too)
import numpy as np
import orjson
import redis
from fastapi import APIRouter, Request, Response

import tdstream
from benchmarks.harness import Row, best_seconds
from tdstream.service.client import Client
from tdstream.store.local import LocalServer
from tdstream.web.app import create_app
from tdstream.web.server import listen, running
from tdstream.web.watch import Watcher

BATCH = 10_000
CONNECTIONS = 16
ROUNDS, ROUND_SECONDS = 7, 0.25

BOX = {"low": [0] * 4, "high": [1] * 4}
SPECS = {
    "small": {"states": 5, "models": {"m": {"features": {"kind": "tabular"}}}},
    "table": {"states": 1000, "models": {"m": {"features": {"kind": "tabular"}}}},
    "tiles": {"state_size": 4, "models": {"m": {"features": {"kind": "tiles", **BOX, "tilings": 8, "tiles": 3}}}},
    "fourier": {"state_size": 4, "models": {"m": {"features": {"kind": "fourier", **BOX, "order": 2}}}},
}

rng = np.random.default_rng(0)
baselines = APIRouter()
ANSWER = {"values": rng.normal(size=BATCH)}


@baselines.post("/empty")
async def empty() -> Response:
    return Response()


@baselines.post("/json")
async def json_only(request: Request) -> Response:
    return Response(parse_and_write(await request.body()))


def parse_and_write(body: bytes) -> bytes:
    orjson.loads(body)
    return orjson.dumps(ANSWER, option=orjson.OPT_SERIALIZE_NUMPY)


def serve(url: str, listener: socket.socket) -> None:
    watcher = Watcher(tdstream.connect(url))
    app = create_app(watcher)
    app.router.routes[:0] = baselines.routes  # first, so that they are the quickest to find
    with watcher.running(), running(app, listener):
        gc.freeze()  # as `tdstream serve` does
        multiprocessing.parent_process().join()


def learn(url: str) -> None:
    tdstream.Learner(tdstream.connect(url), "small").run()


def states(name: str, count: int) -> np.ndarray:
    spec = SPECS[name]
    return rng.integers(spec["states"], size=count) if "states" in spec else rng.random((count, spec["state_size"]))


class Caller:
    """Plain sockets, so that the server and not the caller sets the pace."""

    def __init__(self, address: tuple[str, int], cleanup: ExitStack) -> None:
        self._sockets = [cleanup.enter_context(socket.create_connection(address)) for _ in range(CONNECTIONS)]
        self._readers = [cleanup.enter_context(each.makefile("rb")) for each in self._sockets]

    def job(self, path: str, body: dict, connections: int = 1) -> Callable[[], None]:
        """Posts once on each connection, then reads every reply."""
        content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        request = (
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
        )

        def post() -> None:
            for each in self._sockets[:connections]:
                each.sendall(request)
            for reader in self._readers[:connections]:
                head = b"".join(iter(reader.readline, b"\r\n"))
                reply = reader.read(int(re.search(rb"content-length: (\d+)", head)[1]))
                assert head.startswith(b"HTTP/1.1 200"), reply

        return post


@contextmanager
def deployment() -> Iterator[tuple[Caller, Client]]:
    with ExitStack() as cleanup:
        url = cleanup.enter_context(LocalServer(cleanup.enter_context(TemporaryDirectory()))).url
        client = cleanup.enter_context(tdstream.connect(url))
        for name, spec in SPECS.items():
            stream = client.create(spec | {"name": name, "models": {"m": spec["models"]["m"] | {"gamma": 0.9}}})
            path = states(name, 50_001)
            batch = tdstream.Transitions(path[:-1], rng.normal(size=50_000), path[1:], rng.random(50_000) < 0.05)
            stream.push("samples", [batch])
            tdstream.Learner(client, name).run(burst=True)
        listener = cleanup.enter_context(listen("127.0.0.1", 0))
        for target, arguments in [(serve, (url, listener)), (learn, (url,))]:
            process = multiprocessing.get_context("spawn").Process(target=target, args=arguments, daemon=True)
            process.start()
            cleanup.callback(process.kill)
        while not client.open("small").has_learner():
            time.sleep(0.05)
        gc.freeze()  # for the baseline that is timed in this process
        cleanup.callback(gc.unfreeze)
        yield Caller(listener.getsockname(), cleanup), client


def rates(*jobs: Callable[[], object]) -> list[float]:
    """Calls a second of each job: the median of rounds in which they take turns, so that noise falls on all alike."""

    def one_round(job: Callable[[], object]) -> float:
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
            job()
            calls += 1
        return calls / elapsed

    for job in jobs:
        best_seconds(job)  # warms up, and compiles
    return [
        statistics.median(each) for each in zip(*([one_round(job) for job in jobs] for _ in range(ROUNDS)), strict=True)
    ]


def values(name: str) -> str:
    return f"/streams/{name}/models/m/values"


def single(caller: Caller, name: str, target: float | None = None, **options: float) -> Row:
    body = {"states": states(name, 1), **options}
    ours, baseline = rates(caller.job(values(name), body, CONNECTIONS), caller.job("/empty", body, CONNECTIONS))
    job = f"HTTP, one state, {name}{' with an interval' * bool(options)}"
    return Row(job, ours * CONNECTIONS, baseline * CONNECTIONS, "requests/s", "an empty route", target)


def many(caller: Caller, name: str, target: float | None = None) -> Iterator[Row]:
    body = {"states": states(name, BATCH)}
    text = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    ours, route, bare = rates(caller.job(values(name), body), caller.job("/json", body), lambda: parse_and_write(text))
    job = f"HTTP, {BATCH:,} states, {name}"
    yield Row(job, ours, route, "requests/s", "a route that only parses and writes that JSON", target)
    yield Row(job, ours, bare, "requests/s", "orjson alone on that JSON, with no HTTP")


def run() -> Iterator[Row]:
    with deployment() as (caller, client):
        for name in ("table", "tiles"):
            yield single(caller, name, 0.7)
            yield from many(caller, name, 0.5)
        ask, server = caller.job(values("small"), {"states": [0], "fresh": True}), redis.Redis.from_url(client.url)
        ours, baseline = rates(ask, lambda: server.xadd("baseline", {"state": 0}))
        yield Row("HTTP, a fresh answer from a small idle model", ours, baseline, "answers/s", "one XADD", 1 / 20)


def wide() -> Iterator[Row]:
    with deployment() as (caller, client):
        yield single(caller, "fourier")
        yield single(caller, "tiles", level=0.95)
        yield from many(caller, "fourier")
        fresh, server = {"states": [0], "fresh": True}, redis.Redis.from_url(client.url)
        ask, crowd = (caller.job(values("small"), fresh, connections) for connections in (1, CONNECTIONS))

        def write_then_ask() -> None:
            server.xadd("tdstream:{small:0}:transitions", {"state": 0, "reward": 0, "next_state": 1})
            ask()

        solving, sharing, alone, baseline = rates(write_then_ask, crowd, ask, lambda: server.xadd("baseline", {"a": 0}))
        yield Row("HTTP, a write and a fresh answer that covers it", solving, baseline, "answers/s", "one XADD")
        yield Row(
            f"HTTP, {CONNECTIONS} fresh requests at once", sharing * CONNECTIONS, alone, "answers/s", "one at a time"
        )
        path = states("tiles", BATCH + 1)
        batch = {"writer": "w", "sequence": 1, "state": path[:-1], "reward": ANSWER["values"], "next_state": path[1:]}
        posting = caller.job("/streams/tiles/transitions", batch)
        ours, baseline = (BATCH / best_seconds(job, 20) for job in (posting, caller.job("/json", batch)))
        yield Row(
            f"HTTP, posting {BATCH:,} transitions", ours, baseline, "rows/s", "a route that only parses and writes JSON"
        )
