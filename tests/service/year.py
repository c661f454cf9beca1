"""Learns and publishes through a simulated year, and checks that history stays within its budget.

python -m tests.service.year --steps 8760
"""

import argparse
import gc
import sys
import tempfile
import time
from unittest import mock

import numpy as np
import psutil

import tdstream
from tdstream.service.manifest import latest_manifest
from tdstream.service.publishing import past
from tdstream.service.publishing.solvers import StatisticsSolver
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.local import LocalServer
from tdstream.store.log import Log
from tests.service.helpers import put, raw, spec, sums, take_over, walk

YEAR = 365 * 86400
BESIDE_THE_BUDGET = 2**16  # the manifest and the record, beside the model's own checkpoint
LEARNER_GROWTH = 2**24


def mistakes(client, name, steps, history_mb, publications=1, report=lambda line: None):
    """Each step brings a batch from a new writer, a commit, and some `publications` spread over its time."""
    stream, start = client.create(spec(name, retain_mb=0, history_mb=history_mb)), time.time() - YEAR
    held, connection, log = take_over(stream), raw(client), Log(stream.plan.shards[0])
    solver, batch = StatisticsSolver(held.plan, "lstd", next(iter(held.models.values()))), walk(0, 40)
    server, learner, found = [], [], []
    for number, moment in enumerate(start + YEAR * np.arange(steps) / steps):
        put(client, name, moment, f"run {number}", batch)
        held.learn(next(log.pages(held.ledger.position, log.look().newest)))
        held.commit()
        estimate, coverage = solver.solve()
        for part in range(publications):
            with mock.patch.object(past.time, "time", return_value=moment + YEAR / steps * part / publications):
                past.publish(held.plan, "lstd", "", estimate, coverage)
        if number % max(10, steps // 100) == 0 or number == steps - 1:
            keys = connection.keys(f"*{name}:*")
            hashes = (connection.hgetall(key) for key in keys if connection.type(key) == b"hash")
            (saved,) = latest_manifest(Checkpoints(stream.plan.shards[0])).models.values()
            stored = sum(len(field) + len(value) for fields in hashes for field, value in fields.items())
            server.append(stored - sum(blob.size for blob in saved.chain))
            gc.collect()
            learner.append(psutil.Process().memory_info().rss)
    times = np.array([each.published for each in stream.past()])
    gaps = np.diff(times) / (times[-1] - times[1:] + YEAR / steps)
    growth = max(learner[len(learner) // 2 :]) - learner[len(learner) // 2]
    report(
        f"{steps * publications:,} estimates published and {len(times)} kept, with gaps of at most {gaps.max():.0%} of "
        f"their age; {len(saved.periods)} periods; the server held at most {max(server) / 2**20:.2f} MB of a budget of "
        f"{history_mb:g}; the learner grew by {growth / 2**20:.2f} MB in the second half"
    )
    if max(server) > history_mb * 2**20 + BESIDE_THE_BUDGET:
        found.append(f"the server held {max(server):,} bytes")
    if growth > LEARNER_GROWTH:
        found.append(f"the learner grew by {growth:,} bytes")
    if times[0] != start or len(times) < 8 or gaps.max() > 1000 / len(times) ** 2 + 0.3:
        found.append(f"the kept estimates do not span the year: {times - start}")
    if len(saved.periods) < 4 or saved.periods[-1].first < 1000 * (start + YEAR * (1 - 2.5 / steps)):
        found.append(f"sealing has not kept up: {saved.periods}")
    model, (a, b) = stream.statistics(), sums(batch)
    if not (np.allclose(model.A, steps * a, 1e-9, 0) and np.allclose(model.b, steps * b, 1e-9, 0)):
        found.append("the periods do not add up to the reference's sums")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8760)
    parser.add_argument("--publications", type=int, default=6, help="for each step")
    parser.add_argument("--history-mb", type=float, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, LocalServer(folder) as server, tdstream.connect(server.url) as client:
        sys.exit("\n".join(mistakes(client, "year", **vars(options), report=print)) or 0)


if __name__ == "__main__":
    main()
