"""Servers that die, fill up and go back in time; learners that die and stop."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import tdstream
from tdstream.errors import DeadlineError, NotFoundError, ServiceError, UnavailableError
from tdstream.store.local import LocalServer
from tests.service.helpers import assert_learned, drain, eventually, key, learning, raw, spec, walk, write

LEARNER = "import sys, tdstream; tdstream.Learner(tdstream.connect(sys.argv[1]), sys.argv[2], lease_seconds=1).run()"


@pytest.fixture
def server(tmp_path):
    with LocalServer(tmp_path / "data") as server:
        yield server


@pytest.fixture
def own_client(server):
    with tdstream.connect(server.url) as client:
        yield client


def test_writers_and_learners_ride_out_a_killed_server(server, own_client):
    stream, batch = own_client.create(spec("walk")), walk(0, 300)
    with learning(own_client, "walk"), stream.writer() as writer:
        for start in (0, 100, 200):
            writer.extend(batch[start : start + 50])
            writer.flush()
            server.kill()
            writer.extend(batch[start + 50 : start + 100])
            with pytest.raises(UnavailableError, match="cannot reach"):
                stream.version()
            server.start()
        assert stream.estimate(fresh=True).transitions == 300
    assert_learned(stream, batch)
    assert stream.status().losses == []


@pytest.mark.parametrize("retain_mb", [0, 1])
def test_a_server_that_has_rewritten_its_file_comes_back_whole(server, own_client, retain_mb):
    stream, batches = own_client.create(spec("walk", retain_mb=retain_mb)), [walk(0), walk(1)]
    write(stream, batches[0])
    drain(own_client, "walk")
    raw(own_client).bgrewriteaof()
    eventually(lambda: not raw(own_client).info()["aof_rewrite_in_progress"])
    assert raw(own_client).info()["aof_last_bgrewrite_status"] == "ok"
    server.kill()
    server.start()
    write(stream, batches[1])
    status = drain(own_client, "walk")
    assert (status.losses, status.rollbacks, status.retained) == ([], 0, 240 * retain_mb)
    assert_learned(stream, *batches)


def test_a_rollback_is_reported_and_doubles_nothing(server, own_client, tmp_path):
    stream, batch = own_client.create(spec("walk")), walk(0, 300)
    with learning(own_client, "walk"), stream.writer() as writer:
        writer.extend(batch[:100])
        eventually(lambda: stream.status().transitions == 100)
        server.kill()
        shutil.copytree(server.folder / "appendonlydir", tmp_path / "replica")
        server.start()
        writer.extend(batch[100:200])
        eventually(lambda: stream.status().transitions == 200)
        server.kill()
        shutil.rmtree(server.folder / "appendonlydir")
        shutil.move(tmp_path / "replica", server.folder / "appendonlydir")
        server.start()
        writer.extend(batch[200:])
        assert stream.estimate(fresh=True).transitions == 200
    status = stream.status()
    assert (status.rollbacks, status.missing_batches) == (1, 1)
    assert_learned(stream, batch[:100], batch[200:])


def test_a_full_server_still_drains(own_client):
    stream, batch, connection = own_client.create(spec("walk")), walk(0, 2000), raw(own_client)
    write(stream, batch)
    connection.config_set("maxmemory", 1)
    writer = stream.writer(timeout=0.2)
    writer.extend(batch)
    with pytest.raises(DeadlineError, match="memory limit"):
        writer.flush()
    assert drain(own_client, "walk").lag_entries == 0
    assert stream.estimate().transitions == 2000
    connection.config_set("maxmemory", 0)
    writer.close(timeout=60)
    drain(own_client, "walk")
    assert_learned(stream, batch, batch)


def test_a_server_that_can_evict_our_keys_is_refused(own_client):
    own_client.create(spec("walk"))
    raw(own_client).config_set("maxmemory", 2**30, "maxmemory-policy", "allkeys-lru")
    for action in (lambda: own_client.create(spec("other")), tdstream.Learner(own_client, "walk").run):
        with pytest.raises(ServiceError, match=r"allkeys-lru.*noeviction"):
            action()
    assert own_client.names() == ["walk"]


def test_status_says_what_the_server_can_lose(own_client):
    stream = own_client.create(spec("walk"))
    assert stream.status().persistence.durable is True
    for setting, value in [("appendfsync", "everysec"), ("appendonly", "no")]:
        raw(own_client).config_set(setting, value)
        persistence = stream.status().persistence
        assert persistence.durable is False
        assert f"{setting} {value}" in persistence.can_lose


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
def test_a_standby_takes_over(client, name, blow):
    stream, batch = client.create(spec(name)), walk(0, 300)
    with subprocess.Popen([sys.executable, "-c", LEARNER, client.url, name]) as first, stream.writer() as writer:
        try:
            writer.extend(batch[:100])
            eventually(lambda: stream.status().transitions == 100)
            with learning(client, name, lease_seconds=1):
                eventually(lambda: len(stream.status().learners) == 2)
                writer.extend(batch[100:150])
                first.send_signal(blow)
                writer.extend(batch[150:200])
                eventually(lambda: stream.status().transitions == 200)
                first.send_signal(signal.SIGCONT)
                writer.extend(batch[200:])
                eventually(lambda: stream.status().transitions == 300)
        finally:
            first.kill()
    assert_learned(stream, batch)


def test_a_stopped_learner_commits_publishes_and_frees_its_shard(client, name):
    stream, batch = client.create(spec(name, publish_seconds=3600)), walk(0)
    with learning(client, name) as learner:
        write(stream, batch)
        eventually(lambda: learner.transitions == 120)
    status = stream.status()
    assert (status.learners, status.shards[0].owner, status.lag_entries) == ([], None, 0)
    assert np.isfinite(stream.estimate().coefficients).all()
    assert_learned(stream, batch)


def test_a_learner_ends_when_its_stream_is_deleted_and_leaves_no_key(client, name):
    stream = client.create(spec(name, shards=2))
    with pytest.raises(NotFoundError, match=f"{name} has been deleted"), learning(client, name) as learner:
        write(stream, walk(0))
        stream.estimate(fresh=True)
        client.delete(name)
        eventually(lambda: not learner.shards)
    assert raw(client).keys(f"*{name}*") == []


@pytest.mark.parametrize(("learned", "later"), [(0, 0), (0, 2), (1, 4), (3, 1)])
def test_a_deleted_log_is_reported_once_however_far_it_has_grown_again(client, name, learned, later):
    stream, server = client.create(spec(name)), raw(client)

    def add(entries):
        for _ in range(entries):
            server.xadd(key(name), {"state": 1, "reward": 1, "next_state": 2})

    if learned:
        add(learned)
        drain(client, name)
    add(3)
    server.delete(key(name))
    add(later)
    for status in (stream.status(), drain(client, name), drain(client, name)):
        assert status.rollbacks == 1 and ["was deleted" in loss.detail for loss in status.losses] == [True]
    assert (status.transitions, status.lag_entries, status.lost_entries) == (learned + later, 0, 0)
