"""Kills, interrupts and fails over at random, also during a forget and a rebuild, then checks that every acknowledged
row counted exactly once, and every forgotten one not at all.

python -m tests.service.chaos --faults 1000 --seed 1
"""

import argparse
import http.client
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress

import numpy as np

import tdstream
from tdstream import Transitions
from tdstream.errors import UnavailableError
from tdstream.jit.tiers import tiers
from tdstream.service.entries import numbering
from tdstream.service.learner import models
from tdstream.web.app import create_app
from tdstream.web.server import listen, running
from tdstream.web.watch import Watcher
from tests.estimators.samples import dense
from tests.service.failover import Pair
from tests.service.helpers import GAMMA, LSTD, STATES, drain, eventually, meddled, retaining, sums, walk, write

WRITERS, LEARNERS, POSTING_THREADS, SHARDS = 3, 2, 3, 2
BATCH_ROWS, MOST_BATCHES, PAUSE_SECONDS = 10, 5000, 0.02
FIXED_MODELS = "lstd", "flaky"
DESIGNED_MODELS = {  # each new life's own state lies beyond the bounds of the tiles, so they are designed often
    "automatic": {"gamma": GAMMA, "intervals": False},
    "tiles": LSTD | {"features": {"kind": "tiles", "tilings": 2, "tiles": 16}, "intervals": False},
}
ROGUE_ROWS = 40
LEASE_SECONDS = 1.0  # a shorter one lapses while a learner rebuilds its models, and no learner then gets far
MOST_CHANGES = 30  # each has models read the whole log again, so with more the learners would do nothing else
FORK = multiprocessing.get_context("fork")  # children start at once, with the kernels already loaded


class Tally:
    """For each life of a writer or a posting thread: the batches that it has begun, and those that must count."""

    def __init__(self, lives):
        self.begun, self.owed, self.posts = (FORK.Array("q", lives, lock=False) for _ in range(3))
        self._lives = itertools.count()

    def new_life(self, posts=False):
        life = next(self._lives)
        self.posts[life] = posts
        return life

    def rows(self, life):
        """Two lanes. A writer's traces run on from batch to batch; posts may come in any order, so theirs do not."""
        rng, rows = np.random.default_rng(life), np.arange(BATCH_ROWS * MOST_BATCHES)
        path, ends = rng.integers(STATES, size=len(rows) + 2), rng.random(len(rows)) < 0.03
        cut = (rows % BATCH_ROWS >= BATCH_ROWS - 2) & bool(self.posts[life])
        return Transitions(path[:-2], rng.normal(size=len(rows)), path[2:], ends, cut, rows % 2)

    def own_row(self, life):
        """Each batch also pays 1 into a state of this life's own, which tells afterwards how many were learned."""
        return Transitions([STATES + life], [1.0], [0], [True], trajectory=[2])

    def learned_rows(self, life, batches):
        return Transitions.concatenate([self.rows(life)[: batches * BATCH_ROWS], *[self.own_row(life)] * batches])

    def batches(self, life):
        rows, own = self.rows(life), self.own_row(life)
        for start in range(0, len(rows), BATCH_ROWS):
            time.sleep(PAUSE_SECONDS)
            self.begun[life] += 1
            yield Transitions.concatenate([rows[start : start + BATCH_ROWS], own])


def flaky_features(states):
    if random.random() < 0.05:
        raise ConnectionError("the database is away")
    return states


def run_writer(url, tally, life, given):
    (server, flaky), rng = meddled(tdstream.connect(url)), np.random.default_rng(life)

    def lose_some_replies(what):
        if what == "XADD" and rng.random() < 0.05:
            raise UnavailableError("lost reply")

    server.after = lose_some_replies
    logging.disable(logging.WARNING)  # a writer that gives up rows says so, which tells that from a silent loss
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt), until_reached(lambda: flaky.open("chaos")).writer(shard=life % SHARDS) as writer:
        for count, batch in enumerate(tally.batches(life), 1):
            writer.extend(batch)
            given.value = count
            if count % 5 == 0:
                writer.flush()
                tally.owed[life] = count


def run_poster(port, tally, lives, earlier_name, own_name):
    """It starts its numbers again under the last run's name, and takes its own when refused. Its threads share them."""
    names, numbers = [earlier_name], {name: itertools.count(1) for name in (earlier_name, own_name)}

    def is_taken(columns):
        """None if a refusal leaves that unknown."""
        name, may_have_arrived = names[-1], False
        body = json.dumps(columns | {"writer": name, "sequence": next(numbers[name])})
        while (status := posted(port, body)) not in (200, 409) or (status == 200 and random.random() < 0.05):
            may_have_arrived = True  # as if the reply were lost
            time.sleep(PAUSE_SECONDS)
        return status == 200 or (None if may_have_arrived else False)

    def post_all(life):
        for batch in tally.batches(life):
            columns = {name: values.tolist() for name, values in batch.columns().items()}
            while (taken := is_taken(columns)) is False:
                names.append(own_name)
            if not taken:
                return
            tally.owed[life] += 1

    for life in lives:
        threading.Thread(target=post_all, args=(life,)).start()
    threading.Event().wait()


def posted(port, body):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("POST", "/streams/chaos/transitions", body, {"Content-Type": "application/json"})
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def run_http(url, listener):
    with running(create_app(Watcher(tdstream.connect(url))), listener):
        threading.Event().wait()


def run_learner(url):
    until_reached(lambda: tdstream.Learner(tdstream.connect(url), "chaos", lease_seconds=LEASE_SECONDS).run())


def forget(url, writer):
    until_reached(lambda: tdstream.connect(url).open("chaos").forget(writer, timeout=0))


def change_gamma(url, gamma):
    def edit(spec):
        return spec.with_design("changed", {"gamma": gamma})

    until_reached(lambda: tdstream.connect(url).open("chaos").change(edit))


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


def kill(process):
    if not process.is_alive():
        sys.exit(f"a process ended by itself, with code {process.exitcode}")
    process.kill()
    process.join()
    process.close()


class Storm:
    """The running processes. Each method in `FAULTS` or `CHANGES` does one kind of harm, and replaces what it ended."""

    FAULTS = (
        "kill_writer",
        "interrupt_writer",
        "terminate_writer",
        "restart_poster",
        "kill_http",
        "kill_learner",
        "kill_server",
        "fail_over",
    )
    CHANGES = "forget_rogue", "rebuild"

    def __init__(self, pair, tally, rng):
        self._pair, self._tally, self._rng = pair, tally, rng
        self._listener = listen("127.0.0.1", 0)
        self._http = started(run_http, pair.url, self._listener)
        self._learners = [started(run_learner, pair.url) for _ in range(LEARNERS)]
        self._writers = [self._new_writer() for _ in range(WRITERS)]
        self._names = itertools.pairwise(f"{run} poster" for run in itertools.count())
        self._poster = self._new_poster()
        self.rogues, self.gamma, self.blows = [], GAMMA, Counter()

    def _new_writer(self):
        life, given = self._tally.new_life(), FORK.Value("q", lock=False)
        return started(run_writer, self._pair.url, self._tally, life, given), life, given

    def _new_poster(self):
        lives = [self._tally.new_life(posts=True) for _ in range(POSTING_THREADS)]
        return started(run_poster, self._listener.getsockname()[1], self._tally, lives, *next(self._names))

    def _replace_writer(self):
        self._writers.append(self._new_writer())
        return self._writers.pop(self._rng.integers(WRITERS))

    def kill_writer(self):
        kill(self._replace_writer()[0])

    def interrupt_writer(self, number=signal.SIGINT, code=0):
        """All that it was given must count, flushed or not."""
        process, life, given = self._replace_writer()
        eventually(lambda: given.value)
        os.kill(process.pid, number)
        process.join(60)
        if process.exitcode != code:
            sys.exit(f"a writer ended with code {process.exitcode} after {number.name}")
        self._tally.owed[life] = given.value
        process.close()

    def terminate_writer(self):
        self.interrupt_writer(signal.SIGTERM, -signal.SIGTERM)

    def restart_poster(self):
        kill(self._poster)
        self._poster = self._new_poster()

    def kill_http(self):
        kill(self._http)
        self._http = started(run_http, self._pair.url, self._listener)

    def kill_learner(self):
        kill(self._learners.pop(self._rng.integers(LEARNERS)))
        self._learners.append(started(run_learner, self._pair.url))

    def kill_server(self):
        self._pair.servers[0].kill()
        self._pair.servers[0].start()

    def fail_over(self):
        """A replica that has just synced has nothing on disk until it has rewritten its log, so that comes first."""
        self._pair.await_replica()
        replica = self._pair.nodes[1]
        eventually(lambda: not any(map(replica.info().get, ("aof_rewrite_in_progress", "aof_rewrite_scheduled"))))
        self._pair.fail_over()

    def forget_rogue(self):
        """A rogue writes rewards of 1e40 to every shard. Once it is forgotten, no trace of them may be left."""
        self.rogues.append(name := f"rogue {len(self.rogues)}")
        with tdstream.connect(self._pair.url) as client:
            stream = until_reached(lambda: client.open("chaos"))
            for shard in range(SHARDS):
                with stream.writer(name=name, shard=shard) as writer:
                    writer.extend(walk(shard, ROGUE_ROWS).replace(reward=1e40))
        time.sleep(self._rng.uniform(0, 0.2))
        self._disturb("forget", forget, name)

    def rebuild(self):
        self.gamma = round(self._rng.uniform(0.5, 0.95), 3)
        self._disturb("rebuild", change_gamma, self.gamma)

    def _disturb(self, what, change, argument):
        """Kills the caller part way and calls again. Then it kills the learners or the server amid the rebuilding."""
        caller = started(change, self._pair.url, argument)
        caller.join(self._rng.uniform(0, 0.1))
        self.blows[f"callers of a {what}"] += caller.is_alive()
        caller.kill()
        caller.join()
        (caller := started(change, self._pair.url, argument)).join()
        if caller.exitcode:
            sys.exit(f"a {what} failed")
        time.sleep(self._rng.uniform(0, 0.15))
        with tdstream.connect(self._pair.url) as client:
            is_under_way = bool(until_reached(lambda: client.open("chaos").plan.latest()).outdated_models)
        blow = self._rng.choice(["kill_learners", "kill_learners", "kill_server", "fail_over"])
        getattr(self, blow)()
        self.blows[f"{blow} during a {what}"] += is_under_way

    def kill_learners(self):
        for learner in self._learners:
            kill(learner)
        self._learners = [started(run_learner, self._pair.url) for _ in range(LEARNERS)]

    def end(self):
        for process in [self._poster, self._http, *self._learners, *(writer for writer, _, _ in self._writers)]:
            kill(process)


def mistakes(stream, tally, storm):
    status, expected = stream.status(), {}
    transitions = status.transitions - len(storm.rogues) * SHARDS * ROGUE_ROWS
    for name in FIXED_MODELS:
        model = stream.statistics(name)
        learned = model.b[STATES:].round().astype(int)
        # The batches that were under way at a kill may or may not have arrived.
        for life in np.flatnonzero((learned < tally.owed) | (learned > tally.begun)):
            yield f"{name}: life {life} has {learned[life]} batches, not {tally.owed[life]} to {tally.begun[life]}"
        if not transitions == model.transitions == learned.sum() * (BATCH_ROWS + 1):
            yield f"{name}: {model.transitions} transitions were learned, not {learned.sum() * (BATCH_ROWS + 1)}"
        if (counts := tuple(learned)) not in expected:
            lives = (tally.rows(life)[: count * BATCH_ROWS] for life, count in enumerate(counts) if count)
            expected[counts] = sums(*lives)
        ours = dense(model.A)[:STATES, :STATES], model.b[:STATES]
        for label, found, right in zip("Ab", ours, expected[counts], strict=True):
            error = np.abs(found - right).max() / np.abs(right).max()
            print(f"{name}: {label} differs from the reference by {error:.1e}")
            if not error < 1e-9:
                yield f"{name}: {label} is wrong"
    lives = [tally.learned_rows(life, count) for life, count in enumerate(counts) if count]
    for name, shown in zip([*DESIGNED_MODELS, "changed"], status.models[len(FIXED_MODELS) :], strict=True):
        model = stream.statistics(name)
        total = tdstream.LSTD(
            model.features, storm.gamma if name == "changed" else GAMMA, model.options.lam, intervals=False
        )
        for rows in lives:
            total.learn_many(rows)
            total.end_traces()
        error = max(
            abs(model.A - total.A).max() / abs(total.A).max(), abs(model.b - total.b).max() / abs(total.b).max()
        )
        made = f"designed from {shown.design['rows']:,} rows" if shown.design else f"gamma {model.options.gamma}"
        print(f"{name}: {made}; A and b differ from offline by {error:.1e}")
        if not error < 1e-9 or model.transitions != transitions or shown.health != "ok":
            yield f"{name}: it is wrong, with {model.transitions} transitions; {shown.problem}"
    # A poster that is killed leaves the numbers that its threads had taken, and those are rightly reported.
    if (losses := [loss for loss in status.losses if "poster have not arrived" not in loss.detail]) or status.set_aside:
        yield f"losses were reported: {losses} {status.set_aside_entries}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=240)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep-duplicates", action="store_true", help="switch de-duplication off, to see a failure")
    options = parser.parse_args(arguments)
    logging.disable(logging.ERROR)
    tiers.compile_from_now()  # or each forked learner would load the kernels for itself
    models.COMMIT_SECONDS, models.WORK_PER_COMMIT = 0, 1  # so that many kills land inside a commit
    if options.keep_duplicates:
        numbering.Numbering.admit_stamped = numbering.Numbering.admit_named = lambda *_: numbering.Admitted(salt=1)
    rng = np.random.default_rng(options.seed)
    changes = np.resize(Storm.CHANGES, min(options.faults // 5, MOST_CHANGES))
    faults = rng.permutation([*np.resize(Storm.FAULTS, options.faults - len(changes)), *changes]).tolist()
    lives = WRITERS + sum(fault.endswith("writer") for fault in faults)
    tally = Tally(lives + POSTING_THREADS * (1 + faults.count("restart_poster")))
    states = STATES + len(tally.owed)
    # The second model calls a function that sometimes fails, so it reads the log by itself.
    function = {"kind": "function", "function": f"{__name__}:flaky_features", "size": states, "active": 1}
    both = {"lstd": LSTD | {"intervals": False}, "flaky": LSTD | {"features": function, "intervals": False}}
    every = both | DESIGNED_MODELS | {"changed": both["lstd"]}
    with tempfile.TemporaryDirectory() as folder, Pair(folder) as pair:
        with tdstream.connect(pair.url) as client:
            write(client.create(retaining("warm-up", states=states, shards=SHARDS, models=every)), walk(0))
            drain(client, "warm-up")
            drain(client, "warm-up")
            client.delete("warm-up")
            client.create(retaining("chaos", states=states, shards=SHARDS, models=every, backlog_mb=0.5))
        storm = Storm(pair, tally, rng)
        for fault in faults:
            time.sleep(rng.uniform(0.02, 0.4))
            getattr(storm, fault)()
        storm.end()
        client = tdstream.connect(pair.url)
        stream = client.open("chaos")
        commits = sum(shard.checkpoints for shard in stream.status().shards)
        status = drain(client, "chaos")
        print(f"faults: {dict(Counter(faults))}; {commits} commits among them")
        print(f"of those: {dict(+storm.blows)}")
        posted = sum(count for count, posts in zip(tally.owed, tally.posts, strict=True) if posts)
        print(f"{status.transitions:,} transitions, {posted:,} posts, {status.duplicates} resent batches dropped")
        sys.exit("\n".join(mistakes(stream, tally, storm)) or 0)


if __name__ == "__main__":
    main()
