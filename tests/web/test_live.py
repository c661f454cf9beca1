"""Posting, fresh answers, and streams that change while they are served."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tdstream import Transitions
from tdstream.web.watch import SharedCall, Watcher
from tests.service.helpers import drain, eventually, learning, meddled, step, write
from tests.web.helpers import TABULAR, answer, ask, ending, post, served


def test_a_batch_posted_twice_counts_once(client, name, http):
    with learning(client, name):
        for sequence, reward in [(1, 1), (2, 0), (2, 0), (1, 1)]:
            assert post(http, name, sequence, **ending(0, reward)).json()["rows"] == 1
        found = answer(http, name, [0], fresh=True)
    assert (found["values"], found["transitions"], found["stale"]) == ([pytest.approx(0.5)], 2, False)


def test_a_single_value_stands_for_every_row(client, name, http):
    assert post(http, name, state=[0, 1], reward=2.5, next_state=None, terminated=True, trajectory="a").is_success
    assert post(http, name, 2, state=[0, 1], reward=1, next_state=2, duration=3).is_success
    rows = Transitions.concatenate(list(client.open(name).retained()))
    assert (rows.reward.tolist(), rows.terminated.tolist()) == ([2.5, 2.5, 1, 1], [True, True, False, False])
    assert (rows.next_state[2:].tolist(), rows.duration.tolist()) == ([2, 2], [1, 1, 3, 3])
    for bad in None, {}, "much":
        assert post(http, name, 3, state=[0], reward=bad, next_state=1).json()["column"] == "reward"


def test_a_poll_reads_each_shard_once(client, stream):
    write(stream, step())
    drain(client, stream.name)
    server, counted = meddled(client)
    watcher, commands = Watcher(counted), []
    watcher.poll(stream.name)
    server.before = commands.append
    watcher.poll(stream.name)
    assert commands.count("look") == commands.count("attend") == 1


def test_every_column_arrives_as_it_was_posted(client, name, http):
    spec = {"name": f"{name}-wide", "state_size": 2, "actions": 2, "rewards": ["a", "b"]}
    stream = client.create(spec)
    columns = {
        "state": [[0.1, 1], [2, 3], [4, 5]],
        "reward": [[1, 2], [3, 4.5], [5, 6]],
        "terminated": [False, 1, False],
        "truncated": [True, False, 0],
        "action": [1, 0, 1],
        "duration": [0, 2.5, 1],
        "ratio": [1, 0.5, 2],
        "weight": [3, 1, 0.25],
    }
    lanes = [2**63, 2**63 + 1, "text"]
    assert post(http, stream.name, next_state=[[6, 7], None, [8, 9]], trajectory=lanes, **columns).status_code == 200
    (arrived,) = stream.retained()
    assert {key: getattr(arrived, key).tolist() for key in columns} == columns
    assert arrived.next_state[[0, 2]].tolist() == [[6, 7], [8, 9]]
    assert len(set(arrived.trajectory)) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"state": [0, 5]}, "row 1, column state"),
        ({"reward": [0, None]}, "row 1, column reward"),
        ({"reward": [0]}, "column reward"),
        ({"next_state": [0, None]}, "row 1, column next_state"),
        ({"terminated": [0, "yes"]}, "row 1, column terminated"),
        ({"trajectory": [0, {}]}, "row 1, column trajectory"),
        ({"terminal": [0, 1]}, "terminal: unknown key"),
        ({"sequence": -1}, "sequence"),
        ({"writer": ""}, "writer"),
    ],
)
def test_a_bad_batch_is_refused_whole(site, change, cause):
    reply = post(site.http, "empty", **{"state": [0, 1], "reward": [0, 0], "next_state": [1, 2]} | change)
    assert reply.status_code == 422
    assert cause in reply.json()["detail"]
    assert site.client.open("empty").status().lag_entries == 0


def test_each_fresh_answer_covers_its_callers_own_post(client, name, http):
    def post_then_ask(state):
        for sequence in range(1, 11):
            post(http, name, sequence, f"writer{state}", **ending(state, sequence))
            mean_so_far = (sequence + 1) / 2
            assert answer(http, name, [state], fresh=True)["values"] == [pytest.approx(mean_so_far)]

    with learning(client, name), ThreadPoolExecutor(3) as pool:
        list(pool.map(post_then_ask, range(3)))


def test_callers_share_the_next_call_and_never_the_one_under_way():
    started, release, calls = threading.Event(), threading.Event(), []

    def solve():
        started.set()
        release.wait()
        calls.append(1)
        return len(calls)

    async def crowd():
        shared = SharedCall(solve)
        first = asyncio.create_task(shared())
        await asyncio.to_thread(started.wait)
        impatient, *later = (asyncio.create_task(shared()) for _ in range(100))
        await asyncio.sleep(0)
        impatient.cancel()
        release.set()
        return await first, set(await asyncio.gather(*later))

    assert asyncio.run(crowd()) == (1, {2})


def test_the_cache_and_the_history_follow_what_is_published(client, name, http):
    def point_after(count, reward):
        def find():
            points = http.get(f"/streams/{name}/history").json()["models"]["lstd"]
            return next((point for point in points if point["transitions"] == count), None)

        post(http, name, count, **ending(0, reward))
        return eventually(find)

    with learning(client, name):
        first, second = point_after(1, reward=1), point_after(2, reward=4)
    assert (first["mean"], second["mean"], second["change"]) == pytest.approx((1, 2.5, 1.5))
    assert answer(http, name, [0])["values"] == [pytest.approx(2.5)]


def test_a_stream_made_anew_is_not_answered_from_the_old_one(client, stream, name, http):
    post(http, name, **ending(0, 1))
    drain(client, name)
    assert answer(http, name, [0])["values"] == [pytest.approx(1)]
    client.delete(name)
    client.create(stream.spec)
    assert post(http, name, **ending(0, 5)).status_code == 200
    with learning(client, name):
        assert answer(http, name, [0], fresh=True)["values"] == [pytest.approx(5)]
    client.delete(name)
    eventually(lambda: ask(http, name, [0]).status_code == 404)


def test_models_come_and_go(client, stream, name, http):
    stream.add_model("later", TABULAR)
    post(http, name, **ending(0, 2))
    drain(client, name)
    assert answer(http, name, [0], "later")["values"] == [pytest.approx(2)]
    stream.remove_model("later")
    eventually(lambda: ask(http, name, [0], "later").status_code == 404)
    assert answer(http, name, [0])["values"] == [pytest.approx(2)]


def test_a_model_with_no_value_function_does_not_spoil_the_others(client, stream, name, http):
    stream.add_model("endless", TABULAR | {"gamma": 1.0})
    write(stream, Transitions([0], [1], [0]))
    with learning(client, name):
        refused = ask(http, name, [0], "endless", fresh=True)
        assert refused.status_code == 409
        assert "no value function" in refused.json()["detail"]
        eventually(lambda: ask(http, name, [0]).json().get("stale") is False)


def test_the_history_survives_a_restart_and_counts_missing_intervals(client, stream, name):
    for reward in (1, 3, 8):
        write(stream, Transitions([0], [reward], [0], [True]))
        drain(client, name)
    with served(client, name) as http:
        eventually(lambda: len(http.get(f"/streams/{name}/history").json()["models"]["lstd"]) == 3)
        points = http.get(f"/streams/{name}/history").json()["models"]["lstd"]
    assert [point["mean"] for point in points] == pytest.approx([1, 2, 4])
    assert (points[0]["bounded"], points[0]["margin"]) == (0, None)


def test_a_diverged_model_is_stale_even_when_asked_afresh(client, stream, name, http):
    stream.add_model("wild", TABULAR | {"algorithm": "td", "step": 50.0})
    write(stream, Transitions([0] * 200, [1] * 200, [0] * 200))
    with learning(client, name):
        assert "diverged" in answer(http, name, [0], "wild", fresh=True)["stale_reason"]
        eventually(lambda: "diverged" in str(answer(http, name, [0], "wild")["stale_reason"]))


def test_code_that_only_the_server_names_is_not_run(client, name, http, monkeypatch):
    features = {"kind": "function", "function": "numpy:negative", "size": 1}
    other = client.create(
        {"name": f"{name}-code", "state_size": 1, "models": {"lstd": TABULAR | {"features": features}}}
    )
    write(other, Transitions([1], [1], [1], terminated=True))
    drain(client, other.name)
    monkeypatch.setattr("tdstream.features.code._allowed", {})
    refused = ask(http, other.name, [1])
    assert refused.status_code == 409
    assert "--allow numpy:negative" in refused.json()["detail"]


def test_a_fresh_query_that_is_still_waiting_at_a_stop_gets_503(client, stream, monkeypatch):
    waiting, answered = threading.Event(), threading.Event()
    monkeypatch.setattr("tdstream.web.server._GRACE_SECONDS", 0)
    monkeypatch.setattr("tdstream.web.watch.WatchedModel._solve", lambda _: (waiting.set(), answered.wait(60)))
    with ThreadPoolExecutor(1) as pool, httpx.Client(trust_env=False, timeout=60) as caller:
        with served(client) as http:
            caller.base_url = http.base_url
            reply = pool.submit(ask, caller, stream.name, [0], fresh=True)
            reply.add_done_callback(lambda _: answered.set())
            assert waiting.wait(60)
        assert reply.result().status_code == 503
