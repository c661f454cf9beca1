"""Prints the tables of docs/scaling.md for this machine: `python -m benchmarks.sizing`."""

import math
import time
from functools import partial
from typing import Any, NamedTuple

import redis

import tdstream
from benchmarks.harness import seconds
from benchmarks.streams import BATCH_ROWS, MODEL, in_batches, local_server, new_stream, rollout, write
from tdstream.service.client import Client

TILES = {"kind": "tiles", "low": [-3, -3], "high": [3, 3], "tilings": 8, "tiles": 10}
WORKLOADS = {  # numbers in a state, batches to time, the model
    "4 dense features, λ=0.9": (4, 400, MODEL),
    "8 tilings of 10 × 10, λ=0": (2, 1000, MODEL | {"features": TILES, "lambda": 0.0}),
    "128 dense features, λ=0.9": (128, 20, MODEL),
}
TARGETS_A_MINUTE = (10**7, 10**8, 10**9)
LOAD = 0.5  # leaves room to catch up after an outage


class Rates(NamedTuple):
    """Transitions a second."""

    writer_core: float
    server_core: float
    shard: float  # by the clock, so with the disk's syncs
    learner: float
    row_bytes: float


def _server_seconds(bare: redis.Redis) -> float:
    used: Any = bare.info("cpu")
    return sum(used[f"used_cpu_{kind}{whose}"] for kind in ("sys", "user") for whose in ("", "_children"))


def measure(client: Client, bare: redis.Redis, size: int, count: int, model: dict[str, Any]) -> Rates:
    """Writing and learning take turns, so that neither takes the other's core. The best of three."""
    rows, batches, tries = count * BATCH_ROWS, in_batches(rollout(count * BATCH_ROWS, size)), []
    with new_stream(client, size, models={"lstd": model}) as stream:
        for _ in range(3):
            server, writer, received = _server_seconds(bare), time.process_time(), bare.info()["total_net_input_bytes"]
            writing = seconds(partial(write, stream, batches))
            writer, received = time.process_time() - writer, bare.info()["total_net_input_bytes"] - received
            learning = seconds(partial(tdstream.Learner(client, stream.name, threads=1).run, burst=True))
            times = (writer, _server_seconds(bare) - server, writing, learning)
            tries.append(Rates(*(rows / spent for spent in times), received / rows))
    return Rates(*map(max, zip(*tries, strict=True)))


def _table(heading: list[str], rows: list[list[str]]) -> None:
    print(*("| " + " | ".join(cells) + " |" for cells in (heading, ["---"] * len(heading), *rows)), "", sep="\n")


def _needs(rates: Rates, target: int) -> list[str]:
    rate = target / 60
    learners, nodes = (math.ceil(rate / LOAD / each) for each in (rates.learner, min(rates.shard, rates.server_core)))
    return [f"{target:,}", str(max(learners, nodes)), str(nodes), f"{rate * rates.row_bytes / 1e6:,.0f}"]


def main() -> None:
    with local_server() as (client, bare):
        found = {name: measure(client, bare, *workload) for name, workload in WORKLOADS.items()}
    _table(
        ["Model", "Writer core", "Server core", "One shard, synced", "Learner core", "Bytes a row"],
        [
            [
                name,
                *(f"{rate / 1e6:.2g}M/s" if rate < 1e7 else f"{rate / 1e6:.0f}M/s" for rate in rates[:4]),
                f"{rates.row_bytes:.0f}",
            ]
            for name, rates in found.items()
        ],
    )
    _table(
        ["Model", "Transitions a minute", "Shards and learner cores", "Server nodes", "MB/s to disk"],
        [[name, *_needs(rates, target)] for name, rates in found.items() for target in TARGETS_A_MINUTE],
    )


if __name__ == "__main__":
    main()
