"""`tdstream serve`, as real processes."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import tdstream
from tdstream.store.local import LocalServer
from tdstream.web.server import listen
from tests.service.helpers import drain, eventually
from tests.web.helpers import (
    TABULAR,
    answer,
    ask,
    ending,
    learner_pid,
    post,
    scrape,
    serve_command,
    serve_process,
    served,
)


@pytest.fixture
def spec_file(tmp_path, name):
    path = tmp_path / "spec.toml"
    path.write_text(f'name = "{name}"\nstates = 3\n[models.lstd]\ngamma = 0.5\nfeatures = {{ kind = "tabular" }}\n')
    return path


@pytest.fixture
def hasty(tmp_path):
    """The environment of a `serve` that soon gives up on a learner, and that imports from `tmp_path`."""
    (tmp_path / "sitecustomize.py").write_text(
        "import tdstream.store.leases as leases, tdstream.cli.serve as serve\n"
        "leases.LEASE_SECONDS, serve.HUNG_SECONDS, serve.SHORTEST_PAUSE_SECONDS = 1, 3, 0"
    )
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


def assert_stops_with_a_checkpoint(process, stream, number, transitions):
    process.send_signal(number)
    process.communicate(timeout=60)  # the learner shares its output, so this waits for both
    assert process.returncode == (-number if number == signal.SIGKILL else 0)
    assert (stream.status().transitions, stream.status().learners) == (transitions, [])


@contextmanager
def query_load(http, name):
    """Yields the growing list of replies. A request that fails outright is raised on leaving."""
    replies, stop = [], threading.Event()

    def keep_asking():
        while not stop.wait(0.005):
            replies.append(ask(http, name, [0]))

    with ThreadPoolExecutor(2) as pool:
        askers = [pool.submit(keep_asking) for _ in range(2)]
        try:
            yield replies
        finally:
            stop.set()
    for asker in askers:
        asker.result()


def test_killing_the_learner_and_then_the_server_fails_no_cached_query(tmp_path, spec_file, name, hasty):
    with (
        LocalServer(tmp_path / "server") as server,
        tdstream.connect(server.url) as client,
        serve_process(spec_file, TDSTREAM_URL=server.url, **hasty) as (process, http),
    ):
        stream = client.open(name)
        post(http, name, **ending(0, 3))
        first_learner = eventually(lambda: learner_pid(stream))
        answer(http, name, [0], fresh=True)
        with query_load(http, name) as replies:
            eventually(lambda: len(replies) > 20 and not replies[-1].json()["stale"])
            os.kill(first_learner, signal.SIGKILL)
            asked = len(replies)
            eventually(lambda: len(replies) > asked + 100)
            server.kill()
            eventually(lambda: "cannot reach" in str(replies[-1].json().get("stale_reason")))
            assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/streams")] == [200] * 3
            assert http.get(f"/streams/{name}/status").json()["stale"]
            assert scrape(http)["tdstream_up",] == 0
            assert ask(http, name, [0], fresh=True).status_code == 503
            server.start()
            eventually(lambda: not replies[-1].json()["stale"])
        assert {reply.status_code for reply in replies} == {200}
        assert {round(reply.json()["values"][0], 9) for reply in replies} == {3}

        post(http, name, 2, **ending(0, 5))
        eventually(lambda: learner_pid(stream) not in (None, first_learner))
        assert answer(http, name, [0], fresh=True)["values"] == [pytest.approx(4)]
        assert_stops_with_a_checkpoint(process, stream, signal.SIGINT, 2)


def test_a_server_that_hangs_holds_up_no_cached_query(tmp_path, monkeypatch):
    monkeypatch.setattr("tdstream.web.watch.OVERDUE_SECONDS", 1)
    with LocalServer(tmp_path) as server, tdstream.connect(server.url) as client:
        client.create({"name": "s", "states": 1, "models": {"lstd": TABULAR}})
        with served(client, "s") as http:
            post(http, "s", **ending(0, 3))
            drain(client, "s")
            answer(http, "s", [0])
            os.kill(server.pid, signal.SIGSTOP)
            eventually(lambda: answer(http, "s", [0])["stale_reason"] == "the server is slow to answer")
            os.kill(server.pid, signal.SIGCONT)


def test_with_no_estimate_and_no_server_it_is_alive_but_not_ready(tmp_path):
    with LocalServer(tmp_path) as server, tdstream.connect(server.url) as client, served(client) as http:
        assert http.get("/readyz").status_code == 200
        server.kill()
        assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/streams/s")] == [200, 503, 503]


def test_with_no_url_it_serves_from_the_private_server_and_runs_the_specs_own_code(tmp_path, name):
    (tmp_path / "mine.py").write_text("def doubled(states):\n    return 2 * states\n")
    features = '{ kind = "function", function = "mine:doubled", size = 1 }'
    (spec := tmp_path / "s.toml").write_text(
        f'name = "{name}"\nstate_size = 1\n[models.lstd]\ngamma = 0.5\nfeatures = {features}'
    )
    with serve_process(spec, PYTHONPATH=str(tmp_path), TDSTREAM_TOKEN="s3cret") as (process, http):
        assert post(http, name, **ending(1, 3)).status_code == 401
        http.headers["Authorization"] = "Bearer s3cret"
        post(http, name, **ending(1, 3))
        assert answer(http, name, [2], fresh=True)["values"] == [pytest.approx(6)]
        with tdstream.connect() as client:
            assert_stops_with_a_checkpoint(process, client.open(name), signal.SIGKILL, 1)


def test_a_replica_answers_from_what_another_process_learns(client, spec_file, name):
    with serve_process(spec_file, "--no-learner", "--url", client.url) as (_, http):
        post(http, name, **ending(0, 3))
        assert ask(http, name, [0], fresh=True).status_code == 503
        drain(client, name)
        assert answer(http, name, [0])["values"] == [pytest.approx(3)]


def test_a_port_in_use_is_one_line_and_creates_nothing(client, spec_file, name):
    with listen("127.0.0.1", 0) as taken:
        command = serve_command(spec_file, "--url", client.url, "--port", taken.getsockname()[1])
        result = subprocess.run(**command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("Error: cannot listen on 127.0.0.1")
    assert name not in client.names()


def test_a_learner_that_is_frozen_is_replaced_and_does_not_delay_a_stop(client, name, spec_file, hasty):
    with serve_process(spec_file, "--url", client.url, **hasty) as (process, http):
        stream = client.open(name)
        post(http, name, **ending(1, 3))
        answer(http, name, [1], fresh=True)
        os.kill(learner_pid(stream), signal.SIGSTOP)
        post(http, name, 2, **ending(1, 3))
        eventually(lambda: "the learner has died or hangs" in str(stream.stale_reason()))
        eventually(lambda: stream.status().models[0].transitions == 2)
        os.kill(eventually(lambda: learner_pid(stream)), signal.SIGSTOP)
        process.terminate()
        assert process.wait(20) == 0


RUNAWAY = """
import os, re
from tdstream.features import Features, Rows
def spin(states):
    if (states == 7).any():
        re.match("(a+)+$", "a" * 99 + "b")
    return states
class Crash(Features):
    count = state_size = 1
    def __init__(self, at):
        self.at = at
    def rows(self, states):
        if (states == self.at).any():
            os._exit(11)
        return Rows.of(states)
"""
RUNAWAY_MODELS = """
state_size = 1
models.spin = { gamma = 0.5, features = { kind = "function", function = "runaway:spin", size = 1 } }
models.crash = { gamma = 0.5, features = { kind = "runaway:Crash", at = 7 } }
models.lstd = { gamma = 0.5, features = { kind = "tiles", low = [0], high = [9], tilings = 1, tiles = 1 } }
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a function that hangs outlives a killed parent")
def test_code_that_holds_the_interpreter_lock_or_crashes_stops_only_its_model(client, name, tmp_path):
    (tmp_path / "runaway.py").write_text(RUNAWAY)
    (tmp_path / "sitecustomize.py").write_text("""
import sys
if "learn" in sys.orig_argv:
    import tdstream.service.learner.models as models
    models.HANG_SECONDS = 2
elif "serve" in sys.orig_argv:
    import tdstream.web.watch as watch
    watch.USER_CODE_SECONDS = 3
""")
    (spec := tmp_path / "s.toml").write_text(f'name = "{name}"{RUNAWAY_MODELS}')
    path = os.pathsep.join([str(tmp_path), *sys.path])
    with serve_process(spec, "--url", client.url, PYTHONPATH=path) as (process, http), ThreadPoolExecutor() as pool:
        stream = client.open(name)
        post(http, name, **ending(1, 3))
        for model in "spin", "crash":
            values = eventually(lambda model=model: ask(http, name, [2], model, fresh=True).json().get("values"))
            assert values == [pytest.approx(6)]
        learner, stuck = learner_pid(stream), pool.submit(ask, http, name, [7], "spin")
        post(http, name, 2, **ending(7, 5))
        eventually(lambda: [model.health for model in stream.status().models] == ["stopped", "stopped", "ok"])
        post(http, name, 3, **ending(1, 7))
        assert answer(http, name, [1], fresh=True)["values"] == [pytest.approx(5)]
        assert "has not returned" in stream.stale_reason("spin")
        assert "runaway:Crash ended its process, with status 11" in stream.stale_reason("crash")
        assert [stuck.result().status_code, ask(http, name, [7], "crash").status_code] == [503, 503]
        eventually(lambda: http.get("/readyz").status_code == 503)
        assert learner_pid(stream) == learner
        os.kill(learner, signal.SIGKILL)
        process.terminate()
        process.communicate(timeout=20)  # every process shares its output, so none is left spinning
        assert process.returncode == 0
