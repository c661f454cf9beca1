"""`simulate`, the worker scripts and the shipped specs."""

import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import tdstream
from benchmarks.control_quality import drafted, mean_return
from tdstream import Transitions, sim
from tdstream.cli.processes import temporary_service
from tdstream.store.local import LocalServer, server_program
from tests.cli.helpers import ROOT, TDSTREAM, finished


@pytest.fixture
def own_client(tmp_path):
    """On a server of its own, where streams can have the names that the scripts expect."""
    with LocalServer(tmp_path / "server") as server, tdstream.connect(server.url) as client:
        yield client


def learned(client, name, model=None):
    tdstream.Learner(client, name).run(burst=True)
    return client.open(name).estimate(model)


def retained(stream):
    return Transitions.concatenate(list(stream.retained()))


@pytest.mark.parametrize("path", sorted((ROOT / "specs").iterdir()), ids=lambda path: path.name)
def test_every_shipped_spec_is_valid(path):
    spec = tdstream.load_spec(path)
    spec.check_memory()
    assert path.stem.startswith(spec.name)


def test_limits_are_exact_and_a_seed_repeats(cli, client, name):
    stream = client.create({"name": name, "states": 9, "retain_mb": 1})
    for _ in range(2):
        cli("simulate", name, "walk", "--transitions", 5001, "--seed", 7)
    first, again = retained(stream).state.reshape(2, 5001)
    np.testing.assert_array_equal(first, again)
    assert set(first) == set(range(9))
    cli("simulate", name, "walk", "--episodes", 33)
    assert retained(stream)[10_002:].terminated.sum() == 33


def test_the_rate_is_a_ceiling(cli, client, name):
    client.create({"name": name, "states": 5})
    started = time.monotonic()
    cli("simulate", name, "walk", "--transitions", 300, "--rate", 1000)
    assert time.monotonic() - started >= 0.3


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "name a problem"),
        (["endless", "--episodes", 1], 2, "never ends"),
        (["walk", "--epsilon", 0.2], 2, "--follow"),
        (["pendulum"], 1, "does not fit"),
        (["Nowhere-v0"], 1, "not one of walk"),
        (["walk", "--follow"], 1, "no lspi"),
    ],
)
def test_a_mistake_sends_nothing(cli, client, name, words, status, message):
    stream = client.create({"name": name, "states": 5})
    assert message in cli("simulate", name, *words, status=status).stderr
    assert stream.status().lag_entries == 0


def test_a_follower_acts_on_the_published_policy(cli, client, spec_file, name):
    stream = client.create(spec_file("chain"))
    cli("simulate", name, "chain", "--transitions", 20_000, "--seed", 0)
    policy = stream.improve()
    cli("simulate", name, "chain", "--transitions", 10_000, "--seed", 1, "--follow", "--epsilon", 0.2)
    followed = retained(stream)[20_000:]
    assert np.mean(followed.action == policy.greedy(followed.state)) == pytest.approx(0.9, abs=0.02)


def test_frozen_lake_from_several_processes_converges_to_its_exact_values(own_client, start):
    own_client.create(ROOT / "specs/frozenlake.toml")
    command = (*TDSTREAM, "simulate", "frozenlake", "FrozenLake-v1", "--transitions", 50_000, "--seed")
    commands = [(*command, 0), (*command, 1), (sys.executable, "workers/frozenlake.py", 20_000)]
    for worker in [start(*each, env={"TDSTREAM_URL": own_client.url}) for each in commands]:
        finished(worker)
    estimate = learned(own_client, "frozenlake", "random")
    exact = sim.gym_table(gymnasium.make("FrozenLake-v1")).values(0.99)
    values = estimate.value(range(16))
    assert estimate.transitions == 120_000
    assert np.flatnonzero(np.isnan(values)).tolist() == [5, 7, 11, 12, 15]  # the holes and the goal are never left
    # One worker is unseeded, so each bound is over five standard errors.
    assert values[0] == pytest.approx(exact[0], abs=0.005)
    np.testing.assert_allclose(np.nan_to_num(values), exact, atol=0.12)


def test_a_cartpole_vector_environment_with_tile_coding(cli, client, spec_file, name):
    cli("create", spec_file("cartpole-tiles"))
    cli("simulate", name, "CartPole-v1", "--transitions", 100_000, "--seed", 0)
    estimate = learned(client, name)
    source = sim.gym_source(gymnasium.make_vec("CartPole-v1", 2000), seed=1)
    lengths = np.bincount(Transitions.concatenate(list(sim.first_episodes(source, 2000, 2000))).trajectory)
    starts = np.random.default_rng(0).uniform(-0.05, 0.05, (500, 4))
    assert estimate.value(starts).mean() == pytest.approx(np.mean((1 - 0.99**lengths) / 0.01), rel=0.1)
    assert estimate.diagnostics["cuts"] == 0


@pytest.mark.long
def test_the_closed_loop_solves_cartpole():
    assert mean_return("CartPole-v1", None) < 30
    with temporary_service(drafted("CartPole-v1")) as service:
        service.await_learner()
        for seed in range(10):
            service.simulate([["CartPole-v1", "--follow", "--transitions=10000", "--lanes=2", f"--seed={seed}"]])
            [status] = service.stream.status().models
            if any(each.version == status.best_version and each.mean > 490 for each in status.returns):
                break
        assert mean_return("CartPole-v1", service.stream.best_policy().greedy) >= 450


def test_the_other_worker_scripts(own_client, start):
    for spec in ("walk", "cartpole"):
        own_client.create(ROOT / f"specs/{spec}.toml")
    redis_cli = Path(server_program()).with_name(Path(server_program()).name.replace("server", "cli"))
    environment = {"TDSTREAM_URL": own_client.url, "REDIS_CLI": str(redis_cli)}
    commands = [
        (sys.executable, "workers/walk.py", 3000),
        (sys.executable, "workers/cartpole.py", 1000),
        ("sh", "workers/xadd.sh", "-s", own_client.url.removeprefix("unix://")),
    ]
    for worker in [start(*command, env=environment) for command in commands]:
        finished(worker)
    walk = learned(own_client, "walk")
    assert walk.diagnostics["episodes"] == 3001
    np.testing.assert_allclose(walk.value(range(5)), sim.random_walk().values(), atol=0.06)
    assert len(retained(own_client.open("cartpole"))) == 1000
