"""From the command line and over HTTP, on files and on real streams."""

import sys
import time
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tdstream
from benchmarks.decision_problems import mean_queue_length, queue
from benchmarks.decisions import EPISODES, NEW, OLD
from tdstream import files
from tests.cli.helpers import finished
from tests.decisions.test_starts import MONTHS, START
from tests.service.helpers import drain, learning, write
from tests.web.helpers import served

WORKER = """
import random, sys, tdstream
random.seed(int(sys.argv[2]))
with tdstream.connect() as client, client.open(sys.argv[1]).writer() as writer:
    length = 0
    for _ in range(30_000):
        arrivals, services = 0.8 * (length < 10), 1.0 * (length > 0)
        wait = random.expovariate(arrivals + services)
        following = length + (1 if random.random() * (arrivals + services) < arrivals else -1)
        writer.append({"length": length}, length * wait, {"length": following}, duration=wait)
        length = following
"""


def figures(reply):
    return [reply[key] for key in ("value", "low", "high")]


def test_three_workers_give_a_queues_mean_length(client, name, start, cli):
    state = {"length": {"low": -0.5, "high": 10.5, "bins": 11}}
    models = {"table": {"algorithm": "average", "features": "tabular"}, "auto": {"algorithm": "average"}}
    stream = client.create({"name": name, "state": state, "shards": 3, "models": models})
    with learning(client, name), served(client, name) as http:
        for worker in [start(sys.executable, "-c", WORKER, name, seed) for seed in range(3)]:
            finished(worker)
        for model in models:
            estimate = stream.estimate(model, fresh=True, timeout=200)
            low, high = estimate.gain_interval()
            assert estimate.transitions == 90_000 and low < mean_queue_length() < high < low + 0.4
        expected = [estimate.gain, low, high]
        assert_allclose(figures(http.get(f"/streams/{name}/models/auto/gain?fresh=true").json()), expected)
        assert_allclose(figures(http.get(f"/streams/{name}/models/auto").json()["gain"]), expected)
        assert_allclose(figures(cli("gain", name, "--model", "auto", "--json")), expected)
        assert f"Gain: {estimate.gain:.6g}; 95% interval" in cli("gain", name, "--model", "auto").stdout


def test_policies_are_compared_on_a_stream_with_shards(client, name, cli):
    table = {"gamma": 1, "features": "tabular"}
    models = {
        key: table | {"algorithm": "lstdq", "policy": each.tolist()} for key, each in (("new", NEW), ("old", OLD))
    }
    models["best"] = table | {"algorithm": "lspi"}
    stream = client.create(
        {"name": name, "states": 6, "actions": 2, "shards": 2, "publish_seconds": 1000, "models": models}
    )
    for seed in range(2):
        write(stream, EPISODES.log(5000, seed))
    drain(client, name)
    true = EPISODES.starts @ (EPISODES.values(NEW) - EPISODES.values(OLD))
    with learning(client, name), served(client, name) as http:
        new, old, best = (stream.estimate(model, fresh=True) for model in models)
        expected, route = tdstream.difference(new, old), f"/streams/{name}/models/new"
        assert 0 < expected.low < true < expected.high
        greedy = EPISODES.values(np.eye(2)[best.greedy(np.arange(6))])
        _, low, high = tdstream.difference(best, old)
        assert 0 < low < EPISODES.starts @ (greedy - EPISODES.values(OLD)) < high
        assert_allclose(figures(http.post(f"{route}/difference", json={"other": "old"}).json()), expected)
        assert_allclose(figures(cli("difference", "new", "old", "--stream", name, "--json")), expected)
        weighted = tdstream.difference(new, old, [0, 3], [1, -1], 0.9)
        body = {"other": "old", "states": [0, 3], "weights": [1, -1], "level": 0.9}
        assert_allclose(figures(http.post(f"{route}/difference", json=body).json()), weighted)
        words = "--stream", name, "--weights", "1,-1", "--level", 0.9, "--json"
        assert_allclose(figures(cli("difference", "new", "old", 0, 3, *words)), weighted)
        assert_allclose(figures(http.get(f"{route}/start").json()), new.start_value())
        assert_allclose(figures(cli("start", name, "--json")), new.start_value())
        then = time.time()
        assert_allclose(figures(http.get(f"{route}/start?at={then}").json()), new.start_value())
        assert_allclose(figures(cli("start", name, "--at", then, "--json")), new.start_value())
        body = {"states": [0], "at": datetime.fromtimestamp(then, UTC).isoformat()}
        assert http.post(f"{route}/values", json=body).json()["version"] == new.version
        assert http.get(f"{route}?at=2001-01-01T00:00:00Z").status_code == 409
        assert http.get(f"{route}/gain").status_code == 409
        assert http.post(f"{route}/difference", json={"other": "none"}).status_code == 404

        write(stream, EPISODES.log(5000, 2))
        assert stream.estimate("new", fresh=True).transitions > stream.estimate("old").transitions
        later = cli("difference", "new", "old", "--stream", name, "--json")
        assert later["transitions"] == 15_000 and later["low"] < true < later["high"]
        assert_allclose(
            figures(http.post(f"{route}/difference?", json={"other": "old", "fresh": True}).json()), figures(later)
        )


def test_commands_on_a_saved_estimate(cli, tmp_path):
    batch, (log, spec, saved, out) = queue(3000, 0), (tmp_path / name for name in ("l.csv", "s.toml", "e.npz", "o.csv"))
    frame = pd.DataFrame(batch.columns()).assign(clerk=np.arange(3000) % 3, late=np.arange(3000) > 1000)
    frame.to_csv(log, index=False)
    spec.write_text('name = "q"\nstates = 11\n[models.m]\nalgorithm = "average"\nfeatures = "tabular"\n')
    cli("fit", spec, log, "--out", saved)
    cli("score", saved, log, "--out", out)
    totals = pd.read_csv(out).query("late").groupby("clerk").added.sum().sort_values(ascending=False)
    groups = cli("credit", saved, log, "--by", "clerk", "--where", "late=true", "--json")["groups"]
    assert {each["clerk"]: each["added"] for each in groups} == pytest.approx(totals.to_dict())
    assert (
        cli("credit", saved, log, "--by", "clerk", "--where", "late=true")
        .stdout.split("\n")[1]
        .startswith(f"{totals.index[0]} ")
    )
    assert cli("difference", saved, saved, "--json")["value"] == 0
    assert "Gain: " in cli("value", saved, 3).stderr
    assert "overwrite" in cli("score", saved, log, "--out", log, status=2).stderr


@pytest.mark.parametrize("shards", [1, 2, 6])
def test_a_trajectory_that_another_writer_takes_up_is_not_a_new_start(client, name, shards):
    spec = {"states": 2, "shards": shards, "models": {"m": {"gamma": 0.9, "features": "tabular"}}}
    monthly, whole = (client.create(spec | {"name": name + end}) for end in ("", "-whole"))
    for month in MONTHS:
        write(monthly, month)
    write(whole, tdstream.Transitions.concatenate(MONTHS))
    for stream in (monthly, whole):
        drain(client, stream.name)
    with pytest.raises(tdstream.NoValueError, match="another writer or push"):
        monthly.estimate().start_value()
    _, low, high = whole.estimate().start_value()
    assert low < START < high < low + 4


def test_files_with_no_next_states_that_are_pushed_alone_give_no_start_value(client, name):
    features = {"kind": "polynomial", "degree": 1}
    spec = {"name": name, "shards": 2, "state": {"x": {"low": -20, "high": 40}}}
    stream = client.create(spec | {"models": {"m": {"gamma": 0.5, "features": features}}})
    x = np.random.default_rng(0).normal(1, 1, (500, 6)).cumsum(axis=1)
    for days in np.hsplit(x, 2):
        log = pd.DataFrame({"episode": np.arange(500).repeat(3), "x": days.ravel(), "reward": days.ravel()})
        files.push(stream, log.assign(terminated=False), overlap="new")
    drain(client, name)
    with pytest.raises(tdstream.NoValueError, match="another writer or push"):
        stream.estimate().start_value()


def test_a_growing_log_with_more_trajectories_than_stay_open(client, name):
    stream = client.create({"name": name, "states": 2, "models": {"m": {"gamma": 0.9, "features": "tabular"}}})
    plans = np.random.default_rng(0).integers(2, size=(3, 33_000)) * [[0], [1], [1]]
    log = pd.DataFrame({"episode": np.tile(range(33_000), 3), "time": np.arange(3).repeat(33_000)})
    log = log.assign(state=plans.ravel(), reward=1.0, terminated=False)
    files.push(stream, log[log.time < 2])
    files.push(stream, log)
    drain(client, name)
    with pytest.raises(tdstream.NoValueError, match="another writer or push"):
        stream.estimate().start_value()


def test_lspi_gives_no_start_value_where_trajectories_may_have_changed_writers(client, name):
    model = {"gamma": 0.9, "features": "tabular", "algorithm": "lspi"}
    stream = client.create({"name": name, "states": 2, "actions": 2, "models": {"m": model}})
    for month in MONTHS:
        write(stream, month.replace(action=np.arange(len(month)) % 2))
    drain(client, name)
    with pytest.raises(tdstream.NoValueError, match="one writer or push to another"):
        stream.estimate().start_value()


def test_simulators_that_use_the_same_labels_keep_their_start_value(client, name):
    stream = client.create({"name": name, "states": 2, "models": {"m": {"gamma": 1, "features": "tabular"}}})
    rng = np.random.default_rng(0)
    with stream.writer() as one, stream.writer() as two:
        for writer in [one, two] * 100:
            starts = rng.integers(2, size=16)
            writer.extend(tdstream.Transitions(starts, 1.0, 1 - starts, trajectory=range(16)))
            writer.extend(
                tdstream.Transitions(
                    1 - starts, 1.0, starts, truncated=starts, terminated=1 - starts, trajectory=range(16)
                )
            )
            writer.flush()
    drain(client, name)
    estimate = stream.estimate()
    assert estimate.start_value().value == pytest.approx(estimate.value([0, 1]).mean(), rel=0.02)
