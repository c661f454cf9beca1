"""Kills writers, learners and the server at random, then checks that every acknowledged row counted exactly once.

python -m tests.service.chaos --kills 240 --seed 1
"""

import argparse
import itertools
import logging
import multiprocessing
import sys
import tempfile
import time
from collections import Counter

import numpy as np

import tdstream
from tdstream import Transitions
from tdstream.errors import UnavailableError
from tdstream.service.entries import numbering
from tdstream.service.learner import shard
from tdstream.store.local import LocalServer
from tests.estimators.samples import dense
from tests.service.helpers import STATES, drain, meddled, spec, sums, walk, write

WRITERS, LEARNERS, SHARDS = 3, 2, 2
BATCH_ROWS, MOST_BATCHES = 20, 5000
FORK = multiprocessing.get_context("fork")  # children start at once, with the kernels already loaded


def experience(life):
    """The rows of one writer process: two lanes whose traces run on from batch to batch."""
    rng, rows = np.random.default_rng(life), BATCH_ROWS * MOST_BATCHES
    path = rng.integers(STATES, size=rows + 2)
    return Transitions(path[:-2], rng.normal(size=rows), path[2:], rng.random(rows) < 0.03, None, np.arange(rows) % 2)


def run_writer(client, life, acknowledged):
    """Each batch also pays 1 into a state of this life's own, which tells afterwards how many were learned."""
    (server, flaky), rng, rows = meddled(client), np.random.default_rng(life), experience(life)
    tally = Transitions([STATES + life], [1.0], [0], [True], trajectory=[2])

    def lose_some_replies(what):
        if what == "XADD" and rng.random() < 0.05:
            raise UnavailableError("lost reply")

    server.after = lose_some_replies
    writer = until_reached(lambda: flaky.open("chaos")).writer(shard=life % SHARDS)
    for start in range(0, len(rows), BATCH_ROWS):
        writer.extend(Transitions.concatenate([rows[start : start + BATCH_ROWS], tally]))
        writer.flush()
        acknowledged[life] += 1
        time.sleep(0.005)


def run_learner(client):
    until_reached(lambda: tdstream.Learner(client, "chaos", lease_seconds=0.3).run())


def until_reached(action):
    while True:
        try:
            return action()
        except UnavailableError:
            time.sleep(0.01)


def started(target, *arguments):
    process = FORK.Process(target=target, args=arguments, daemon=True)
    process.start()
    return process


def end(process):
    if not process.is_alive():
        sys.exit(f"a process ended by itself, with code {process.exitcode}")
    process.kill()
    process.join()


def storm(server, client, kills, rng, acknowledged):
    lives = itertools.count()
    start = {
        "writer": lambda: started(run_writer, client, next(lives), acknowledged),
        "learner": lambda: started(run_learner, client),
    }
    running = {
        kind: [start[kind]() for _ in range(count)] for kind, count in [("writer", WRITERS), ("learner", LEARNERS)]
    }
    victims = rng.permutation(np.resize(["writer", "learner", "server"], kills)).tolist()
    for kind in victims:
        time.sleep(rng.uniform(0.02, 0.5))
        if kind == "server":
            server.kill()
            server.start()
        else:
            end(running[kind].pop(rng.integers(len(running[kind]))))
            running[kind].append(start[kind]())
    for process in itertools.chain(*running.values()):
        end(process)
    return Counter(victims)


def faults(stream, acknowledged):
    model, status = stream.statistics(), stream.status()
    learned = model.b[STATES:].round().astype(int)
    # A killed writer's last batch may have arrived without its acknowledgement.
    if not np.isin(learned - acknowledged, (0, 1)).all():
        yield f"batches learned: {learned}, but acknowledged: {list(acknowledged)}"
    if not status.transitions == model.transitions == learned.sum() * (BATCH_ROWS + 1):
        yield f"{model.transitions} transitions were learned, not {learned.sum() * (BATCH_ROWS + 1)}"
    a, b = sums(*(experience(life)[: count * BATCH_ROWS] for life, count in enumerate(learned)))
    for label, ours, expected in [("A", dense(model.A)[:STATES, :STATES], a), ("b", model.b[:STATES], b)]:
        error = np.abs(ours - expected).max() / np.abs(expected).max()
        print(f"{label} differs from the reference by {error:.1e}")
        if not error < 1e-9:
            yield f"{label} is wrong"
    if status.losses or status.set_aside:
        yield f"losses were reported: {status.losses} {status.set_aside_entries}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep-duplicates", action="store_true", help="switch de-duplication off, to see a failure")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    shard.COMMIT_SECONDS, shard.WORK_PER_COMMIT = 0, 1  # so that many kills land inside a commit
    if options.keep_duplicates:
        numbering.Numbering.admit_stamped = numbering.Numbering.admit_named = lambda *_: numbering.Admitted(salt=1)
    acknowledged = FORK.Array("q", WRITERS + options.kills // 3 + 1, lock=False)
    with tempfile.TemporaryDirectory() as folder, LocalServer(folder) as server:
        client = tdstream.connect(server.url)
        write(client.create(spec("warm-up", shards=SHARDS)), walk(0))
        drain(client, "warm-up")
        drain(client, "warm-up")
        stream = client.create(spec("chaos", states=STATES + len(acknowledged), shards=SHARDS, backlog_mb=0.2))
        victims = storm(server, client, options.kills, np.random.default_rng(options.seed), acknowledged)
        commits = sum(each.checkpoints for each in stream.status().shards)
        status = drain(client, "chaos")
        print(f"kills: {dict(victims)}; {commits} commits among them")
        print(f"{status.transitions:,} transitions, {status.duplicates} resent batches dropped")
        sys.exit("\n".join(faults(stream, acknowledged)) or 0)


if __name__ == "__main__":
    main()
