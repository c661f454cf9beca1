"""A model that has stalled says so everywhere, and holds up no other."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from tdstream.cli.main import main
from tests.service.helpers import drain, eventually, key, learning, raw, spec
from tests.web.helpers import answer, ask, database, ending, post, scrape, served, with_database


def test_a_model_whose_function_fails_is_stale_everywhere_until_it_recovers(client, name):
    def command(*words):
        return CliRunner().invoke(main, [*words, "--url", client.url]).output

    with with_database(client, name), learning(client, name), served(client, name) as http:
        post(http, name, 1, **ending(0, 1))
        assert not answer(http, name, [0], "mine", fresh=True)["stale"]
        eventually(lambda: http.get("/readyz").json() == {"status": "ready", "stale": False})
        eventually(lambda: all(model.transitions == 1 for model in client.open(name).status().models))

        database.is_away = True
        post(http, name, 2, **ending(1, 5))
        eventually(lambda: answer(http, name, [0], "mine")["stale"], 30)
        model = f"/streams/{name}/models/mine"
        for found in (
            answer(http, name, [0], "mine"),
            answer(http, name, [0], "mine", route="sum", weights=[1]),
            answer(http, name, [0], "mine")["coverage"],
            http.get(model).json(),
            http.get(f"{model}/coefficients").json(),
            http.get(f"/streams/{name}/status").json(),
        ):
            assert found["stale"] and "the database is away" in found["stale_reason"]
        assert not answer(http, name, [1], fresh=True)["stale"]
        refused = http.get("/readyz")
        assert refused.status_code == 503 and "database" not in refused.text and "mine" not in refused.text
        assert http.get("/readyz?allow_stale=true").json() == {"status": "ready", "stale": True}
        samples = scrape(http)
        assert [samples[f"tdstream_model_{kind}", "mine", name] for kind in ("stale", "healthy", "waiting")] == [
            1,
            0,
            1,
        ]
        assert [samples[f"tdstream_model_{kind}", "lstd", name] for kind in ("stale", "healthy", "waiting")] == [
            0,
            1,
            0,
        ]
        assert "mine: STALE" in (shown := command("status", name)) and "1 row waiting" in shown
        assert "STALE: " in command("value", name, "0", "--model", "mine")
        assert '"stale":true' in command("coefficients", name, "--model", "mine", "--json")
        assert "STALE" not in command("value", name, "0")
        assert "lstd, mine (stale)" in command("list")

        database.is_away = False
        eventually(lambda: http.get("/readyz").status_code == 200)
        assert answer(http, name, [1], "mine", fresh=True)["values"] == [pytest.approx(5)]


def test_rows_that_wait_with_no_learner_make_it_unready(client, name, http):
    post(http, name, 1, **ending(0, 1))
    drain(client, name)
    eventually(lambda: http.get("/readyz").json() == {"status": "ready", "stale": True})
    post(http, name, 2, **ending(0, 1))
    eventually(lambda: http.get("/readyz").status_code == 503, 10)
    assert "rows are waiting" in answer(http, name, [0])["stale_reason"]


def test_a_function_that_hangs_in_a_query_holds_up_only_its_own_model(client, name, monkeypatch):
    monkeypatch.setattr("tdstream.web.watch.USER_CODE_SECONDS", 0.5, raising=False)
    with with_database(client, name) as stream, served(client) as http, ThreadPoolExecutor(12) as pool:
        post(http, name, 1, **ending(0, 1))
        drain(client, name)
        answer(http, name, [0], "mine")
        database.answering.clear()
        stuck = [pool.submit(ask, http, name, [0], "mine") for _ in range(12)]
        try:
            assert {each.result(20).status_code for each in stuck} == {503}
            assert "mine's function has not returned" in stuck[0].result().text
            for sequence, reward in [(2, 3), (3, 5)]:  # each new estimate of `mine` is measured for the history
                post(http, name, sequence, **ending(0, reward))
                drain(client, name)
                eventually(lambda: answer(http, name, [0])["transitions"] == stream.status().transitions, 20)
            assert answer(http, name, [0] * 100_000, level=0.9)["values"][0] == pytest.approx(3)
        finally:
            database.answering.set()
        assert answer(http, name, [0], "mine")["values"] == [pytest.approx(3)]


def test_a_served_stream_that_is_gone_is_not_ready_and_not_up(client, name):
    with with_database(client, name) as stream, served(client, name) as http:
        spec = stream.spec
        client.delete(name)
        eventually(lambda: http.get("/readyz").status_code == 503, 10)
        assert http.get("/readyz?allow_stale=true").status_code == 503
        assert scrape(http)["tdstream_up",] == 0
        client.create(spec)
        eventually(lambda: http.get("/readyz").status_code == 200, 10)
        assert scrape(http)["tdstream_up",] == 1


def test_a_function_that_raises_in_a_query_asks_for_a_retry(client, name, monkeypatch):
    with with_database(client, name), served(client) as http:
        post(http, name, 1, **ending(0, 1))
        drain(client, name)
        assert ask(http, name, [7], "mine").status_code == 422
        monkeypatch.setattr(database, "answering", None)
        refused = ask(http, name, [0], "mine")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert "looked_up raised AttributeError" in refused.text


def test_an_unreadable_stream_does_not_hide_the_metrics_of_the_others(client, name):
    client.create(spec(name))
    client.create(spec(f"{name}x"))
    record = raw(client).getset(key(f"{name}x", "record"), '{"format": 99}')
    with served(client, name) as http:
        samples = scrape(http)
    raw(client).set(key(f"{name}x", "record"), record)
    assert (samples["tdstream_up",], samples["tdstream_transitions_total", name]) == (1, 0)
