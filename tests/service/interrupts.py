"""Sends Ctrl-C or SIGTERM to a writing process at random moments, and checks that every row it gave arrived once.

python -m tests.service.interrupts --runs 200
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np

import tdstream
from tdstream import Transitions
from tdstream.store.local import LocalServer
from tests.service.helpers import eventually

FORK = multiprocessing.get_context("fork")
CALLS = (1, 1, 1, 50, 20_000)  # rows a call, by run: `append`, and `extend` with small and large batches


def give_rows(stream, rows, given):
    """Each row's reward is its number."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job may start with these ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with suppress(KeyboardInterrupt), stream.writer() as writer:
        while True:
            if rows == 1:
                writer.append(0, given.value, 0)
            else:
                states = np.zeros(rows, int)
                writer.extend(Transitions(states, given.value + np.arange(rows), states))
            given.value += rows


def fault_in_run(client, run, number, rng):
    stream = client.create({"name": f"interrupted-{os.getpid()}-{number}-{run}", "states": 1})
    rows, given = CALLS[run % len(CALLS)], FORK.Value("q", lock=False)
    process = FORK.Process(target=give_rows, args=(stream, rows, given))
    process.start()
    eventually(lambda: given.value)
    time.sleep(rng.uniform(0, 0.15))
    os.kill(process.pid, number)
    process.join(60)
    code = process.exitcode
    process.kill()
    arrived = np.concatenate([[], *(batch.reward for batch in stream.retained())])
    client.delete(stream.name)
    if code != (0 if number == signal.SIGINT else -number):
        return f"run {run}: the process ended with {code}"
    # The call that was interrupted may have handed over its rows, or the first of them.
    if not given.value <= len(arrived) <= given.value + rows or (arrived != np.arange(len(arrived))).any():
        return f"run {run}: {given.value} rows were given, and {len(arrived)} arrived"
    return None


def faults(client, runs, number, seed=0):
    rng = np.random.default_rng(seed)
    return [fault for run in range(runs) if (fault := fault_in_run(client, run, number, rng))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--signal", choices=["SIGINT", "SIGTERM"], default="SIGINT")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, LocalServer(folder) as server:
        found = faults(tdstream.connect(server.url), options.runs, signal.Signals[options.signal], options.seed)
    print(f"{len(found)} of {options.runs} runs went wrong")
    sys.exit("\n".join(found) or 0)


if __name__ == "__main__":
    main()
