"""One model's trouble is its own: it keeps its rows, the others go on, and nothing reports it as healthy."""

import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import tdstream
from tdstream import Learner, Transitions
from tdstream.errors import CapacityError, DeadlineError, UntrustedCodeError, UserCodeError
from tdstream.features import Features, Rows, Tabular, code
from tests.service.helpers import (
    LSTD,
    STATES,
    assert_learned,
    drain,
    eventually,
    key,
    learning,
    raw,
    spec,
    step,
    walk,
    write,
)

database = SimpleNamespace()


@pytest.fixture(autouse=True)
def working_database():
    database.before, database.bad_state, database.answer = lambda states: None, None, lambda table: table


def one_hot(states):
    database.before(states)
    return database.answer(np.where(states == database.bad_state, np.nan, np.eye(STATES)[states[:, 0].astype(int)]))


def first_action(states):
    database.before(states)
    return np.zeros(len(states), int)


def away(_states):
    raise ConnectionError("the database is away")


def is_back():
    database.before, database.answer = lambda states: None, lambda table: table


FUNCTION = {"kind": "function", "function": f"{__name__}:one_hot", "size": STATES}
THEIRS = LSTD | {"features": FUNCTION}


def two_models(name, theirs=THEIRS, **more):
    return spec(name, models={"theirs": theirs, "lstd": LSTD}, publish_seconds=0.05, **more)


def theirs(stream):
    return stream.status().models[0]


def learned(stream, theirs, lstd):
    return lambda: [model.transitions for model in stream.status().models] == [theirs, lstd]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("trouble", ["raises", "returns nothing"])
def test_a_model_waits_for_its_function_with_its_rows_kept(client, name, trouble, shards):
    stream, batch = client.create(two_models(name, shards=shards)), walk(0, 300)
    with stream.writer(shard=shards - 1) as writer:
        with learning(client, name):
            writer.extend(batch[:100])
            assert stream.estimate("theirs", fresh=True).transitions == 100
            eventually(lambda: theirs(stream).transitions == 100)  # saved too, or those would count as waiting
            if trouble == "raises":
                database.before = away
            else:
                database.answer = lambda table: None
            writer.extend(batch[100:200])
            eventually(learned(stream, 100, 200))
            assert theirs(stream).skipped == 0
            eventually(lambda: theirs(stream).stale)
            model, other = stream.status().models
            assert (model.health, model.waiting, other.health, other.stale) == ("stopped", 100, "ok", False)
            assert "one_hot" in model.stale_reason
            assert stream.estimate("theirs").coverage["stale_reason"] == stream.stale_reason("theirs") == model.problem
            with pytest.raises(DeadlineError, match=r"theirs has stopped.*one_hot"):
                stream.estimate("theirs", fresh=True, timeout=0.1)
        with learning(client, name):
            writer.extend(batch[200:])
            eventually(learned(stream, 100, 300))
            is_back()
            assert stream.estimate("theirs", fresh=True).transitions == 300
            eventually(lambda: not stream.estimate("theirs").coverage["stale"])
            eventually(lambda: raw(client).xlen(key(name, shard=shards - 1)) == 0)
    assert_learned(stream, batch, model="theirs")


def test_a_burst_waits_for_a_policy_function_and_at_last_names_its_model(client, name, tune):
    policy = {"function": f"{__name__}:first_action"}
    model = {"algorithm": "lstdq", "gamma": 0.9, "features": {"kind": "tabular"}, "policy": policy}
    stream, failures = client.create(two_models(name, model, actions=2, retain_mb=0)), iter(range(4))
    write(stream, walk(0, actions=2))
    database.before = lambda states: next(failures, None) is not None and away(states)
    assert [(model.transitions, model.skipped) for model in drain(client, name).models] == [(120, 0)] * 2
    tune("learner.learner.BURST_PATIENCE_SECONDS", 0.3)
    database.before = away
    write(stream, walk(1, actions=2))
    with pytest.raises(UserCodeError, match=r"model theirs has stopped.*database is away"):
        drain(client, name)
    is_back()
    assert drain(client, name).models[0].transitions == 240


def test_only_a_row_that_is_itself_bad_is_skipped(client, name):
    stream, states = client.create(two_models(name)), np.arange(600) % STATES
    database.bad_state = 2
    write(stream, Transitions(states, states, states, terminated=True))
    model = drain(client, name).models[0]
    assert (model.transitions, model.skipped, model.health) == (500, 100, "ok")


def test_lspi_waits_for_its_function_and_leaves_out_only_bad_samples(client, name):
    stream = client.create(
        two_models(name, {"algorithm": "lspi", "gamma": 0.9, "features": FUNCTION}, actions=2, retain_mb=1)
    )
    batch, database.before, database.bad_state = walk(0, 600, actions=2), away, 2
    write(stream, batch)
    with learning(client, name):
        eventually(lambda: "database is away" in (theirs(stream).problem or ""))
        is_back()
        eventually(lambda: stream.version("theirs"), 30)  # with no new row to prompt it
        policy = stream.estimate("theirs")
    good = (batch.state != 2) & (batch.terminated | (batch.next_state != 2))
    assert (policy.coverage["samples"], policy.coverage["skipped"]) == (good.sum(), 600 - good.sum())
    expected = tdstream.lspi(batch[good], Tabular(STATES), 2, 0.9)
    assert policy.greedy([0, 1, 3, 4, 5]).tolist() == expected.greedy([0, 1, 3, 4, 5]).tolist()


@pytest.fixture
def hanging():
    """Calls wait from `start()` until `end()`."""
    released = threading.Event()
    yield SimpleNamespace(start=lambda: setattr(database, "before", lambda _: released.wait(45)), end=released.set)
    released.set()


@pytest.mark.parametrize("algorithm", ["lstd", "lspi"])
def test_a_function_that_hangs_stops_only_its_model(client, name, tune, hanging, algorithm):
    tune("learner.models.HANG_SECONDS", 0.3)
    tune("publishing.publisher.OVERDUE_SECONDS", 0.3)
    model = THEIRS if algorithm == "lstd" else {"algorithm": "lspi", "gamma": 0.9, "features": FUNCTION}
    stream, batches = (
        client.create(two_models(name, model, actions=2, retain_mb=1)),
        [walk(seed, actions=2) for seed in range(2)],
    )
    hanging.start()
    with learning(client, name):
        for count, batch in enumerate(batches, 1):
            write(stream, batch)
            assert stream.estimate("lstd", fresh=True).transitions == 120 * count
        eventually(lambda: " has not " in (theirs(stream).problem or ""), 20)
        hanging.end()
        assert stream.estimate("theirs", fresh=True).transitions == 240
        eventually(lambda: theirs(stream).health == "ok")


def test_a_function_that_is_not_allowed_after_a_restart_stops_only_its_model(client, name, monkeypatch):
    stream = client.create(two_models(name))
    write(stream, walk(0))
    drain(client, name)
    write(stream, walk(1))
    with monkeypatch.context() as restarted:
        restarted.setattr(code, "_allowed", {})
        with learning(client, name):
            assert stream.estimate("lstd", fresh=True).transitions == 240
            with pytest.raises(UntrustedCodeError, match=r"model theirs has stopped.*--allow"):
                stream.estimate("theirs", fresh=True)
    assert (theirs(stream).health, theirs(stream).waiting) == ("stopped", 120)
    assert drain(client, name).models[0].health == "ok"
    assert_learned(stream, walk(0), walk(1), model="theirs")


@pytest.mark.parametrize("where", ["learn_now", "checkpoint", "restore"])
@pytest.mark.parametrize("error", [MemoryError(), CapacityError("it needs 9 GB")], ids=["raw", "foreseen"])
def test_a_model_that_runs_out_of_memory_goes_back_to_its_checkpoint(client, name, monkeypatch, where, error):
    stream, batch = client.create(two_models(name, LSTD | {"half_life": 1e50})), walk(0, 300)
    original = getattr(tdstream.LSTD, where)

    def failing_at_the_end(model, *arguments):
        result = original(model, *arguments)
        if getattr(model, "options", None) and model.options.half_life:
            raise error
        return result

    stream.send(batch[:100], "sim", 1)
    drain(client, name)
    stream.send(batch[100:200], "sim", 2)
    with monkeypatch.context() as full:
        full.setattr(tdstream.LSTD, where, failing_at_the_end)
        with learning(client, name):
            assert stream.estimate("lstd", fresh=True).transitions == 200
            eventually(lambda: theirs(stream).health == "stopped")
    assert (theirs(stream).transitions, theirs(stream).waiting) == (100, 100)
    stream.send(batch[100:200], "sim", 2)
    stream.send(batch[200:], "sim", 3)
    drain(client, name)
    assert_learned(stream, batch, model="theirs")
    assert_learned(stream, batch)


LIMITED_LEARNER = """
import re, resource, sys, tdstream
client = tdstream.connect(sys.argv[1])
tdstream.Learner(client, sys.argv[2] + "-warm").run(burst=True)
used = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
tdstream.Learner(client, sys.argv[2]).run(burst=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_model_that_outgrows_a_real_memory_limit_stops_by_name(client, name):
    small = LSTD | {"features": {"kind": "interpolated", "knots": [0, 10**5]}}
    models = {"large": LSTD | {"gamma": 0.99, "lambda": 0.9}, "small": small}
    path = np.random.default_rng(0).integers(10**5, size=500_001)
    for suffix, rows in [("-warm", 10), ("", 500_000)]:
        stream = client.create(spec(name + suffix, states=10**5, models=models))
        write(stream, Transitions(path[:rows], np.ones(rows), path[1 : rows + 1]))
    result = subprocess.run([sys.executable, "-c", LIMITED_LEARNER, client.url, name], capture_output=True, text=True)
    large, small = stream.status().models
    assert small.transitions == 500_000, result.stderr
    assert "CapacityError: model large has stopped" in result.stderr
    assert (large.health, large.transitions + large.waiting) == ("stopped", 500_000)
    client.delete(name)


def test_a_stopped_model_keeps_a_bounded_log_and_says_what_it_missed(client, name, tune):
    tune("learner.models.HANG_SECONDS", 0.2)
    stream, batch = client.create(two_models(name, backlog_mb=0.1)), walk(0, 1000)
    database.before = away
    with learning(client, name):
        write(stream, *[batch] * 40)
        eventually(lambda: stream.status().transitions == 40_000 and theirs(stream).missed > 20_000)
    model = theirs(stream)
    assert 0 < model.waiting == 40_000 - model.missed
    assert sum(len(fields[b"batch"]) for _, fields in raw(client).xrange(key(name))) < 2 * 0.1 * 2**20
    is_back()
    drain(client, name)
    coverage = stream.estimate("theirs").coverage
    assert (coverage["transitions"], coverage["missed"]) == (model.waiting, model.missed)


def test_a_model_that_is_merely_slow_holds_the_writers_back_and_misses_nothing(client, name, tune, hanging):
    tune("learner.models.HANG_SECONDS", 60)
    stream, batch = client.create(two_models(name, backlog_mb=0.02)), walk(0, 8000)
    hanging.start()
    with learning(client, name), stream.writer() as writer:
        stream.estimate("lstd", fresh=True)
        parts = (batch[start : start + 200] for start in range(0, len(batch), 200))
        with pytest.raises(DeadlineError, match="backlog"):
            for part in parts:
                writer.extend(part)
                writer.flush(timeout=1)
        hanging.end()
        for part in parts:
            writer.extend(part)
            writer.flush()
        stream.estimate("theirs", fresh=True)
    assert_learned(stream, batch, model="theirs")


def test_a_model_that_is_behind_is_backed_up_with_its_rows(client, name, tmp_path):
    stream = client.create(two_models(name))
    write(stream, walk(0))
    drain(client, name)
    database.before = away
    with learning(client, name):
        write(stream, walk(1))
        eventually(learned(stream, 120, 240))
        stream.backup(tmp_path / "behind.zip")
    is_back()
    copy = client.restore(tmp_path / "behind.zip", f"{name}-copy")
    drain(client, copy.name)
    assert_learned(copy, walk(0), walk(1), model="theirs")


def test_a_model_that_reads_by_itself_ends_its_traces_where_entries_were_lost(client, name):
    stream = client.create(two_models(name))
    batch = Transitions([0] * 10, np.arange(10.0), [0] * 10)
    for row in range(10):
        raw(client).xadd(key(name), {"state": 0, "reward": row, "next_state": 0})
        if row == 4:
            drain(client, name)
    raw(client).xtrim(key(name), 2, approximate=False)
    drain(client, name)
    assert_learned(stream, batch[:5], batch[8:], model="theirs")


def test_a_new_model_catches_up_while_the_others_go_on_and_then_rejoins_them(client, name, monkeypatch):
    stream, batch = client.create(spec(name, retain_mb=1)), walk(0, 300)
    learn_now, is_catching_up, may_go_on = tdstream.LSTD.learn_now, threading.Event(), threading.Event()

    def slowly(model, *given):
        if not model.transitions:
            is_catching_up.set()
            may_go_on.wait(45)
        learn_now(model, *given)

    with learning(client, name, lease_seconds=1), stream.writer() as writer:
        writer.extend(batch[:100])
        stream.estimate(fresh=True)
        monkeypatch.setattr(tdstream.LSTD, "learn_now", slowly)
        stream.add_model("late", LSTD)
        assert is_catching_up.wait(30)
        writer.extend(batch[100:200])
        assert stream.estimate("lstd", fresh=True).transitions == 200
        may_go_on.set()
        eventually(lambda: "tdstream-model-late" not in [thread.name for thread in threading.enumerate()])
        writer.extend(batch[200:])
        stream.estimate("late", fresh=True)
    assert_learned(stream, batch, model="late")


def test_rows_that_wait_with_no_learner_make_the_answer_stale(client, name):
    stream = client.create(spec(name))
    write(stream, walk(0))
    assert drain(client, name).models[0].health == "ok"
    write(stream, step())
    assert theirs(stream).health == "stale"
    assert "no learner" in stream.estimate().coverage["stale_reason"]
    drain(client, name)
    assert stream.estimate().coverage["stale"] is False


def test_a_learner_that_is_alive_and_stuck_makes_the_answer_stale(client, name, tune, monkeypatch):
    tune("publishing.staleness.STALE_SECONDS", 0.3)
    stream, learn_now, released = client.create(spec(name)), tdstream.LSTD.learn_now, threading.Event()
    with learning(client, name):
        write(stream, walk(0))
        stream.estimate(fresh=True)
        eventually(lambda: stream.status().lag_entries == 0)
        time.sleep(0.4)
        assert theirs(stream).health == "ok"  # idle is not stale
        monkeypatch.setattr(tdstream.LSTD, "learn_now", lambda *given: released.wait(45) and learn_now(*given))
        write(stream, step())
        eventually(lambda: theirs(stream).health == "stale", 20)
        assert "none were learned" in stream.estimate().coverage["stale_reason"]
        released.set()
        eventually(lambda: theirs(stream).health == "ok")


def test_a_learner_with_a_stopped_model_still_stops_promptly(client, name, tune, hanging):
    tune("learner.models.HANG_SECONDS", 0.1)
    stream, stop = client.create(two_models(name)), threading.Event()
    hanging.start()
    write(stream, walk(0))
    thread = threading.Thread(target=Learner(client, name).run, args=[stop], daemon=True)
    thread.start()
    eventually(lambda: theirs(stream).health == "stopped", 20)
    stop.set()
    thread.join(30)
    assert (thread.is_alive(), stream.status().shards[0].owner) == (False, None)


def test_a_model_that_skips_every_row_is_stale_until_it_learns_one(client, name, monkeypatch):
    stream, database.bad_state = client.create(spec(name, models={"lstd": LSTD, "theirs": THEIRS})), 5

    def reasons(*batches):
        write(stream, *batches)
        drain(client, name)
        fresh = stream.estimate("theirs", fresh=True).coverage["stale_reason"]
        return {fresh, stream.stale_reason("theirs"), stream.status().models[1].stale_reason}

    monkeypatch.setattr("tdstream.service.publishing.staleness.STALE_SECONDS", 0)
    assert reasons(step(0)) == reasons(*[step(5)] * 9) == {None}
    (reason,) = reasons(step(5))
    assert "skipped all of its latest 10 rows" in reason and stream.stale_reason("lstd") is None
    monkeypatch.undo()
    assert reasons(step(0)) == reasons(Transitions([5] * 20, [0] * 20, [1] * 20)) == {None}  # too brief


class Holed(Features):
    """One-hot, with no features for state 2."""

    count, state_size = STATES, 1

    def rows(self, states):
        return Rows.of(np.where(states == 2, np.nan, states == np.arange(STATES)))


def test_lspi_leaves_out_the_samples_that_the_users_family_fails_on(client, name):
    stream = client.create(
        two_models(name, {"algorithm": "lspi", "gamma": 0.9, "features": Holed()}, actions=2, retain_mb=1)
    )
    write(stream, batch := walk(0, 600, actions=2))
    good = (batch.state != 2) & (batch.terminated | (batch.next_state != 2))
    assert stream.improve("theirs").coverage["samples"] == good.sum()
