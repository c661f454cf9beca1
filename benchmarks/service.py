"""The service on a real local server that syncs every write, with the learner in a process of its own."""

import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import redis

import tdstream
from benchmarks.harness import Row, best_seconds, in_turn, seconds
from benchmarks.streams import (
    BATCH_ROWS,
    in_batches,
    learned_stream,
    local_server,
    new_stream,
    python_process,
    rollout,
    write,
)
from tdstream import Transitions
from tdstream.service.client import Client
from tdstream.service.stream import Stream

RATE = "transitions/s"


def run() -> Iterator[Row]:
    with local_server() as (client, bare):
        json_rate = _json_rate(bare)
        yield from _end_to_end(client, bare, json_rate)
        yield _append(client, json_rate)
        yield _plain(client, bare)
        yield _fresh(client, bare)
    yield from _history()


def wide() -> Iterator[Row]:
    with local_server() as (client, bare):
        yield from _shapes(client)
        yield from _writers(client)
        yield from _large_model(client, bare)
        yield _shared_cores(client)


def _to_fresh(stream: Stream, rows: int, send: Callable[[], object]) -> None:
    expected = stream.estimate().transitions + rows
    send()
    assert stream.estimate(fresh=True, timeout=300).transitions == expected


def _rate_to_fresh(stream: Stream, rows: int, send: Callable[[], object], repeats: int = 3) -> float:
    return rows / best_seconds(partial(_to_fresh, stream, rows, send), repeats)


def _written_rate(stream: Stream, batches: list[Transitions], repeats: int = 3) -> float:
    return _rate_to_fresh(stream, sum(map(len, batches)), lambda: write(stream, batches), repeats)


def _steps(count: int) -> list[tuple[Any, float, Any, bool]]:
    rows = rollout(count)
    return list(zip(rows.state, rows.reward.tolist(), rows.next_state, rows.terminated.tolist(), strict=True))


def _json_rate(bare: redis.Redis) -> float:
    def send() -> None:
        for state, reward, next_state, ended in steps:
            step = {"state": state.tolist(), "reward": reward, "next_state": next_state.tolist(), "terminated": ended}
            bare.xadd("json", {"step": json.dumps(step)})

    steps = _steps(1000)
    return len(steps) / best_seconds(send, 3)


def _end_to_end(client: Client, bare: redis.Redis, json_rate: float) -> Iterator[Row]:
    usual, five = rollout(400 * BATCH_ROWS), rollout(400 * BATCH_ROWS, 5)
    ours, baseline = _beside_xadd(client, bare, usual, None)
    yield Row("Writer to fresh estimate", ours, baseline, RATE, "bare XADD of the raw rows, unread", 2)
    yield Row("Writer to fresh estimate", ours, json_rate, RATE, "one JSON XADD a transition", 100)
    rates = _beside_xadd(client, bare, five, 64)
    yield Row("Writer to fresh estimate, five float32", *rates, RATE, "bare XADD with maxlen", 1.2)
    rates = _beside_xadd(client, bare, five.replace(next_state=five.state[::-1].copy()), 64)
    yield Row("The same, no row continuing the last", *rates, RATE, "bare XADD with maxlen")


def _beside_xadd(client: Client, bare: redis.Redis, rows: Transitions, maxlen: int | None) -> list[float]:
    def send_bare() -> None:
        for batch in batches:
            bare.xadd("bare", {name: column.tobytes() for name, column in batch.columns().items()}, maxlen=maxlen)
        bare.unlink("bare")

    batches = in_batches(rows)
    with learned_stream(client, state_size=rows.state.shape[1]) as stream:
        works = partial(_to_fresh, stream, len(rows), partial(write, stream, batches)), send_bare
        return [len(rows) / each for each in in_turn(*works)]


def _history() -> Iterator[Row]:
    """Each stream first takes more than it retains, as one that runs for months has.

    Each has its own server, since what a server has held decides how often it rewrites its file. They take long turns,
    so that each pays for its own rewrites.
    """
    batches = in_batches(rollout(400 * BATCH_ROWS)) * 12
    rows, works = len(batches) * BATCH_ROWS, []
    with ExitStack() as stack:
        for spec in ({}, {"history_mb": 0}, {"retain_mb": 0, "history_mb": 0}):
            client, _ = stack.enter_context(local_server())
            stream = stack.enter_context(learned_stream(client, **spec))
            works.append(partial(_to_fresh, stream, rows, partial(write, stream, batches)))
        times = [[seconds(work) for work in works] for _ in range(7)][1:]
    ours, *baselines = rows / np.mean(times, axis=0)
    for baseline, against in zip(baselines, ("history_mb = 0", "that and retain_mb = 0"), strict=True):
        yield Row("Writer to fresh estimate, with history", ours, baseline, RATE, against, 0.9)


def _append(client: Client, json_rate: float) -> Row:
    def send() -> None:
        with stream.writer() as writer:
            for state, reward, next_state, ended in steps:
                writer.append(state, reward, next_state, ended)

    steps = _steps(200_000)
    with new_stream(client) as stream:
        return Row("writer.append", len(steps) / best_seconds(send, 3), json_rate, RATE, "one JSON XADD a step", 100)


def _plain(client: Client, bare: redis.Redis) -> Row:
    def fill() -> None:
        for start in range(0, len(entries), 10_000):
            pipeline = bare.pipeline(transaction=False)
            for fields in entries[start : start + 10_000]:
                pipeline.xadd(key, fields)
            pipeline.execute()

    def only_read() -> None:
        position = b"0-0"
        while reply := bare.xread({key: position}, count=1000):
            position = reply[0][1][-1][0]

    key, reading, learning = "tdstream:{bench:0}:transitions", [], []
    entries = [
        {"state": str(state.tolist()), "reward": reward, "next_state": str(after.tolist()), "terminated": int(ended)}
        for state, reward, after, ended in _steps(200_000)
    ]
    with new_stream(client) as stream:
        for _ in range(3):
            fill()
            reading.append(seconds(only_read))
            learning.append(seconds(lambda: tdstream.Learner(client, stream.name).run(burst=True)))
        assert stream.estimate().transitions == 3 * len(entries)
    rates = len(entries) / min(learning), len(entries) / min(reading)
    return Row("Learner draining plain XADD entries", *rates, "entries/s", "XREAD alone", 0.5)


def _fresh(client: Client, bare: redis.Redis) -> Row:
    """A new row comes before each request, so each needs a solve. Medians of interleaved tries."""
    answers, writes = [], []
    with learned_stream(client) as stream, stream.writer() as writer:
        writer.extend(rollout(10_000))
        for step in _steps(300):
            writes.append(seconds(lambda: bare.xadd("small", {"field": "value"})))
            writer.append(*step)
            writer.flush()
            answers.append(seconds(lambda: stream.estimate(fresh=True)))
    rates = 1 / statistics.median(answers), 1 / (20 * statistics.median(writes))
    return Row("Fresh answer from a small model", *rates, "runs/s", "20 write round trips", 1)


def _shapes(client: Client) -> Iterator[Row]:
    rows, against = 200 * BATCH_ROWS, "one environment, batches of 8,192"
    batches = in_batches(rollout(rows))
    with learned_stream(client) as stream:
        usual, loads = _written_rate(stream, batches), iter(range(100))
        for job, others in [
            ("ten times the rows", batches * 10),
            ("64 environments", in_batches(rollout(rows, environments=64))),
            ("batches of 64", in_batches(rollout(rows // 8), 64)),
        ]:
            yield Row(f"Writer to fresh estimate, {job}", _written_rate(stream, others, 1), usual, RATE, against)
        pushed = _rate_to_fresh(stream, rows, lambda: stream.push(str(next(loads)), batches))
        yield Row("Push to fresh estimate", pushed, usual, RATE, against)


def _writers(client: Client) -> Iterator[Row]:
    def rate(count: int) -> float:
        with ThreadPoolExecutor(count) as pool:
            shares = [batches[index::count] for index in range(count)]
            return _rate_to_fresh(stream, rows, lambda: list(pool.map(lambda share: write(stream, share), shares)), 2)

    rows = 400 * BATCH_ROWS
    batches = in_batches(rollout(rows))
    with learned_stream(client) as stream:
        one = rate(1)
        for count in (10, 200):
            yield Row(f"{count} writers to fresh estimate", rate(count), one, RATE, "one writer")


def _large_model(client: Client, bare: redis.Redis) -> Iterator[Row]:
    """A million states, with about three million entries in A."""

    def burst_after(rows: int) -> int:
        states = rng.integers(10**6, size=(2, rows))
        write(stream, [Transitions(states[0], rng.normal(size=rows), states[1])])
        tdstream.Learner(client, stream.name).run(burst=True)
        return stream.status().shards[0].last_checkpoint_bytes

    def store_bare() -> None:
        for number in range(size >> 20):
            bare.hset("bare", str(number), bytes(2**20))

    rng, model = np.random.default_rng(0), {"gamma": 0.5, "features": {"kind": "tabular"}}
    with new_stream(client, states=10**6, models={"lstd": model}) as stream, tempfile.TemporaryDirectory() as folder:
        burst_after(2 * 10**6)
        delta = min(burst_after(200), burst_after(200))  # one of them may be a compaction
        size, path = stream.status().shards[0].checkpoint_bytes, Path(folder, "backup.zip")
        yield Row("Checkpoint after 200 scattered rows", 1e9 / delta, 1e9 / size, "runs/GB", "a full checkpoint", 20)
        baseline = size / 1e6 / seconds(store_bare)
        for job, work, amount in [
            ("Loading a large checkpoint", stream.statistics, lambda: size),
            ("Backup", lambda: stream.backup(path), lambda: path.stat().st_size),
            ("Restore", lambda: client.restore(path, "copy"), lambda: path.stat().st_size),
        ]:
            elapsed = seconds(work)
            yield Row(job, amount() / 1e6 / elapsed, baseline, "MB/s", "bare HSET of 1 MB chunks")
        client.delete("copy")
        bare.unlink("bare")


def _shared_cores(client: Client) -> Row:
    """Dense K=128 while a busy process runs on every core."""

    batches, rates = in_batches(rollout(8 * BATCH_ROWS, 128)), []
    with ExitStack() as workers:
        for _ in range(os.cpu_count() or 1):
            workers.enter_context(python_process("while True: pass"))
        for threads in (0, os.cpu_count() or 1):
            with learned_stream(client, threads, state_size=128) as stream:
                rates.append(_written_rate(stream, batches))
    return Row("Learner on busy cores", *rates, RATE, "the same with BLAS on every core", 1)
