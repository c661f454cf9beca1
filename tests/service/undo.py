"""Writes, learns and forgets at random over days, and compares every `forget` that is accepted with offline models.

python -m tests.service.undo --seeds 20
"""

import argparse
import sys
import tempfile
from collections import Counter

import numpy as np

import tdstream
from tdstream import Transitions
from tdstream.errors import ConflictError
from tdstream.store.local import LocalServer
from tests.service.helpers import GAMMA, LSTD, STATES, put, retaining

START, ROWS, WRITERS = 1_699_920_000, 1500, "abc"
MODELS = {"traced": LSTD, "plain": LSTD | {"lambda": 0.0, "intervals": False}}


def mistakes(client, seed, outcomes):
    """Episodes end with their entry for an even seed, and run on for an odd one, which has fewer periods dropped."""
    rng, name, now, entries = np.random.default_rng(seed), f"undo-{seed}", START, []
    stream = client.create(
        retaining(name, shards=2, retain_mb=rng.choice([0.03, 0.12]), history_mb=rng.choice([4, 256]), models=MODELS)
    )
    at = dict.fromkeys(WRITERS, 0)
    for _ in range(8):
        for _ in range(rng.integers(1, 14)):
            now, writer = now + int(rng.choice([20, 600, 4000])), str(rng.choice(list(WRITERS)))
            path, ends = np.r_[at[writer], rng.integers(STATES, size=ROWS)], rng.random(ROWS) < 0.05
            ends[-1], at[writer] = seed % 2 == 0, path[-1]
            entries.append((now, writer, Transitions(path[:-1], rng.normal(size=ROWS), path[1:], ends)))
            put(client, name, *entries[-1], shard=ord(writer) % 2)
        if rng.random() < 0.8:
            learn(client, name)
        for _ in range(rng.integers(1, 3)):
            since = now - int(rng.choice([3000, 20_000, 60_000]) * rng.random())
            since -= since % rng.choice([1, 3600, 3600])
            until, writer = since + int(rng.choice([600, 3600, 7200])), rng.choice([None, None, None, None, *WRITERS])
            try:
                done = stream.forget(writer, since, until)
            except ConflictError:
                outcomes["refused"] += 1
                continue
            before = len(entries)
            entries = [each for each in entries if not (since <= each[0] < until and writer in (None, each[1]))]
            outcomes["periods" if "drops" in done.models["plain"] else "rows" if done.rows else "nothing"] += 1
            if done.rows != ROWS * (before - len(entries)):
                yield f"seed {seed}: it counted {done.rows} rows, not {ROWS * (before - len(entries))}"
        if rng.random() < 0.7:
            yield from compared(client, stream, entries)
    yield from compared(client, stream, entries)
    client.delete(name)


def learn(client, name):
    tdstream.Learner(client, name, lease_seconds=1).run(burst=True)


def compared(client, stream, entries):
    learn(client, stream.name)
    for model in MODELS:
        found = stream.statistics(model)
        expected = tdstream.LSTD(found.features, GAMMA, found.options.lam)
        for _, writer, batch in entries:
            expected.learn_many(batch.replace(trajectory=writer))
        are_close = all(np.allclose(getattr(found, each), getattr(expected, each), 1e-9, 1e-9) for each in "Ab")
        if not are_close or found.transitions != expected.transitions:
            yield f"{stream.name}: {model} has {found.transitions} rows of {expected.transitions}; close: {are_close}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first", type=int, default=0)
    options, outcomes = parser.parse_args(), Counter()
    with tempfile.TemporaryDirectory() as folder, LocalServer(folder) as server, tdstream.connect(server.url) as client:
        seeds = range(options.first, options.first + options.seeds)
        found = [line for seed in seeds for line in mistakes(client, seed, outcomes)]
    print(f"forgets: {dict(outcomes)}")
    sys.exit("\n".join(found) or 0)


if __name__ == "__main__":
    main()
