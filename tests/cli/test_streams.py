"""A stream's life through the commands, on a real server."""

import json
import signal
import sys
import urllib.request

import numpy as np
import pytest
import redis

from tdstream import sim
from tdstream.cli.main import COMMANDS
from tests.cli.helpers import TDSTREAM, finished, free_port, wait_for

ANOTHER_MODEL = '\n[models.late]\ngamma = 1.0\nfeatures = { kind = "tabular" }\n'


@pytest.fixture
def walk(cli, spec_file, name):
    """A stream that has learned 2,000 episodes."""
    cli("create", spec_file("walk"))
    cli("simulate", name, "walk", "--episodes", 2000, "--seed", 0)
    cli("learn", name, "--burst")
    return name


def test_help_covers_every_command(cli):
    overview = cli("--help").stdout
    for command in COMMANDS:
        assert f"\n  {command} " in overview
        assert cli(command, "--help").stdout.startswith("Usage:")


def test_from_create_to_delete(cli, spec_file, walk):
    assert "already matches" in cli("create", spec_file("walk")).stdout
    answer = cli("value", walk, "--json")
    np.testing.assert_allclose(answer["values"], sim.random_walk().values(), atol=0.04)
    assert (answer["version"] > 0, answer["diagnostics"]["episodes"]) == (True, 2000)
    assert cli("coefficients", walk, "--model", "td", "--json")["algorithm"] == "td"
    listed = {"name": walk, "models": ["lstd", "td"], "stale": [], "transitions": answer["transitions"], "learners": 0}
    assert listed in cli("list", "--json")
    assert f"{answer['transitions']:,}" in cli("list").stdout
    cli("delete", walk)
    assert "there is no stream" in cli("value", walk, status=1).stderr


def test_models_change_only_with_update(cli, client, spec_file, walk):
    before = cli("value", walk, "--json")["values"]
    assert "--update" in cli("create", spec_file("walk", ANOTHER_MODEL), status=1).stderr
    assert "added: late; removed: none" in cli("create", spec_file("walk", ANOTHER_MODEL), "--update").stdout
    cli("simulate", walk, "walk", "--transitions", 1)
    cli("learn", walk, "--burst")
    assert cli("value", walk, "--model", "late", "--json")["transitions"] == client.open(walk).status().transitions
    assert "added: none; removed: late" in cli("create", spec_file("walk"), "--update").stdout
    assert client.open(walk).model_names == ["lstd", "td"]
    assert cli("value", walk, "--json")["values"] == pytest.approx(before, abs=0.01)


def test_backup_and_restore(cli, walk, tmp_path):
    path = tmp_path / "walk.backup"
    cli("backup", walk, path)
    assert "--overwrite" in cli("backup", walk, path, status=1).stderr
    assert "exists" in cli("restore", path, status=1).stderr
    cli("restore", path, "--name", f"{walk}-copy")
    assert cli("value", f"{walk}-copy", "--json")["values"] == cli("value", walk, "--json")["values"]


def test_status_shows_set_aside_entries_and_losses_as_text(cli, walk, server_url):
    key = f"tdstream:{{{walk}:0}}:transitions"
    with redis.from_url(server_url) as server:
        for _ in range(3):
            server.xadd(key, {"state": 2, "reward": 0, "next_state": 3})
        server.xtrim(key, maxlen=1, approximate=False)
        server.xadd(key, {"state": "\x1b[2J", "reward": 0, "next_state": 1})
    cli("learn", walk, "--burst")
    shown = cli("status", walk, color=True).stdout
    assert "\x1b[2J" not in shown
    assert "trimmed" in shown
    assert "excerpt" in shown
    report = cli("status", walk, "--json")
    assert (report["set_aside"], report["lost_entries"]) == (1, 2)
    assert "2 entries" in cli("value", walk).stderr


def test_a_damaged_stream_does_not_hide_the_others(cli, client, walk, server_url):
    client.create({"name": f"{walk}-whole", "states": 5})
    with redis.from_url(server_url) as server:
        assert server.hset(f"tdstream:{{{walk}:0}}:head", "manifest", "damage") == 0
    listed = {each["name"]: each for each in cli("list", "--json")}
    assert listed[f"{walk}-whole"]["transitions"] == 0
    assert "damaged" in listed[walk]["problem"]
    assert "damaged" in cli("list").stdout
    cli("delete", walk)


def test_status_lists_shards(cli, client, name):
    client.create({"name": name, "states": 5, "shards": 3})
    assert [line.split()[0] for line in cli("status", name).stdout.splitlines()[-4:]] == ["shard", "0", "1", "2"]


def test_improve_needs_no_learner(cli, spec_file, name, tmp_path):
    cli("create", spec_file("chain"))
    cli("simulate", name, "chain", "--transitions", 50_000, "--seed", 0)
    result = cli("improve", name, "--out", tmp_path / "policy.npz", "--json")
    assert (result["outcome"], result["transitions"]) == ("converged", 50_000)
    for source in (name, tmp_path / "policy.npz"):
        assert cli("value", source, "--json")["greedy"] == [0] * 10 + [1] * 10


def test_errors_are_one_line_without_the_password(cli, tmp_path):
    error = cli("list", "--url", f"unix://:hunter2@{tmp_path}/none.sock", status=1).stderr
    assert error.count("\n") == 1
    assert "hunter2" not in error
    (tmp_path / "bad.toml").write_text('name = "x"\nstats = 5')
    assert "stats: unknown key" in cli("create", tmp_path / "bad.toml", status=1).stderr


def test_value_imports_nothing_heavy(start, walk):
    code = "import sys; from tdstream.cli.main import main; main(standalone_mode=False); print(*sys.modules)"
    imported = set(finished(start(sys.executable, "-c", code, "value", walk, 2)).split())
    assert "redis" in imported
    assert not imported & {"numba", "scipy", "pydantic", "rich", "fastapi", "duckdb", "plotly"}


def test_long_running_commands_stop_cleanly_and_lose_nothing(cli, client, start, spec_file, name):
    cli("create", spec_file("walk"))
    port = free_port()
    learner = start(*TDSTREAM, "learn", name, "--metrics-port", port)
    worker = start(*TDSTREAM, "simulate", name, "walk", "--rate", 2000)
    watcher = start(*TDSTREAM, "status", name, "--watch", "--json", "--every", 0.1)
    wait_for(lambda: json.loads(watcher.stdout.readline())["transitions"])
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
        assert name in reply.read().decode()
    for process in (watcher, worker):
        process.send_signal(signal.SIGINT)
    finished(watcher)
    sent = int(finished(worker).split()[1].replace(",", ""))
    assert cli("value", name, 2, "--fresh", "--json")["transitions"] == sent
    learner.terminate()
    assert finished(learner) == f"Learned {sent:,} transitions.\n"
    assert client.open(name).status().transitions == sent
