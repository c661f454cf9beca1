"""A follower explores by held actions, judges policies by their realised returns, and never loses the best."""

import numpy as np
import pytest
from click.testing import CliRunner

import tdstream
from tdstream import Transitions
from tdstream.cli.main import main
from tdstream.errors import NoEstimateError
from tdstream.service.publishing.trials import is_better, summary
from tdstream.store.returns import MOST_EPISODES, MOST_VERSIONS, Realised, Returns
from tests.service.helpers import eventually, learning, write

MODELS = {"m": {"algorithm": "lspi", "gamma": 0.9, "features": "tabular"}}


def create(client, name):
    return client.create({"name": name, "states": 1, "actions": 2, "models": MODELS, "publish_seconds": 1000})


def publish(stream, preferred, reward):
    """A policy that takes this action, whatever it is really worth."""
    action = np.arange(40) % 2
    write(stream, Transitions(np.zeros(40, int), reward * (action == preferred), None, True, action=action))
    return stream.improve().version


def play(follower, steps, lanes=4, length=5):
    """Action 1 pays 1, and action 0 nothing."""
    taken = []
    for step in range(steps):
        taken.append(follower(np.zeros(lanes, int)))
        follower.observe(taken[-1], np.full(lanes, step % length == length - 1))
    return np.array(taken)


def test_a_worse_policy_does_not_replace_the_best_and_a_backup_keeps_it(client, name, tmp_path):
    stream = create(client, name)
    with pytest.raises(NoEstimateError, match="has been tried"):
        stream.best_policy()
    versions = []
    for preferred, reward in [(0, 1.0), (1, 10.0), (0, 100.0)]:
        versions.append(publish(stream, preferred, reward))
        with stream.follow(seed=0) as follower:
            play(follower, 200)
    stream.backup(tmp_path / "backup.zip")
    for each in (stream, client.restore(tmp_path / "backup.zip", f"{name}-again")):
        [status], best = each.status().models, each.best_policy()
        assert [(tried.version, tried.mean) for tried in status.returns] == list(zip(versions, [0, 5, 0], strict=True))
        assert (status.best_version, best.version, best.greedy([0])) == (versions[1], versions[1], [1])
        assert each.estimate().greedy([0]) == [0]
    shown = CliRunner().invoke(main, ["status", name, "--url", client.url]).output
    assert f"version {versions[1]} returned 5 (5 to 5)" in " ".join(shown.split())
    CliRunner().invoke(main, ["best", name, "--url", client.url, "--out", str(tmp_path / "best.npz")])
    assert tdstream.load(tmp_path / "best.npz").greedy([0]) == [1]


def test_random_actions_are_held_and_are_epsilon_of_the_steps(client, name):
    stream = create(client, name)
    publish(stream, 1, 1.0)
    with stream.follow(epsilon=0.2, seed=0) as follower:
        taken = play(follower, 3000, lanes=16, length=500)
    is_random = taken[500:] == 0  # half of the random actions
    assert is_random.mean() == pytest.approx(0.1, abs=0.03)
    assert is_random[1:][is_random[:-1]].mean() > 0.8


def test_short_episodes_do_not_speak_for_a_policy_and_a_reset_ends_one(client, name):
    stream = create(client, name)
    publish(stream, 1, 1.0)
    with stream.follow(epsilon=0) as follower:
        follower.observe([0, 0, 0], [True, True, True])
        for _ in range(3):
            follower.observe([1, 1, 1], [False, True, False])
        follower.close()
        assert stream.status().models[0].returns == []
        follower.cut([False, False, True])
        follower.observe([1, 1, 1], [True, False, False])
    [tried] = stream.status().models[0].returns
    assert (tried.episodes, tried.mean) == (5, (4 + 1 + 3 + 1 + 1) / 5)


def test_returns_that_come_in_together_at_the_end_still_choose_the_best(client, name):
    stream = create(client, name)
    publish(stream, 0, 1.0)
    with stream.follow(epsilon=0) as follower:
        play(follower, 50)
    better = publish(stream, 1, 10.0)
    with stream.follow(epsilon=0) as follower:
        follower.observe(np.zeros(40), np.ones(40, bool))
        for lane in range(40):  # each ends by a reset, after which no episode does
            follower.observe(np.arange(40) == lane, np.zeros(40, bool))
        follower.cut(np.ones(40, bool))
    assert stream.best_policy().version == better


def test_a_table_tries_every_action_where_it_has_few_tries(client, name):
    stream = client.create({"name": name, "states": 2, "actions": 2, "models": MODELS})
    action = np.arange(400) % 2
    write(stream, Transitions(np.arange(400) // 398, 1.0 * action, None, True, action=action))
    stream.improve()
    with stream.follow(epsilon=0.001, seed=0) as follower:
        follower.observe(np.zeros(4000), np.ones(4000, bool))
        assert follower(np.zeros(4000, int)).mean() > 0.99
        assert follower(np.ones(4000, int)).mean() == pytest.approx(0.75, abs=0.03)  # half are on trial


def test_a_greedy_episode_that_never_ends_is_judged_all_the_same(client, name):
    stream = create(client, name)
    publish(stream, 1, 1.0)
    with stream.follow(epsilon=0) as follower:
        follower.observe(0, True)
        for _ in range(1100):
            follower.observe(-1, False)
    assert stream.status().models[0].returns[0].mean < -1000


def test_a_follower_that_waits_acts_on_what_it_has_sent(client, name):
    stream, states = create(client, name), np.zeros(1500, int)
    with learning(client, name), stream.follow(epsilon=0, seed=0, wait=True) as follower:
        eventually(stream.has_learner)
        action = follower(states)
        write(stream, Transitions(states, 1.0 * action, None, True, action=action))
        assert follower(states).all()


def test_what_is_stored_is_bounded_and_keeps_the_best(client, name):
    plan = create(client, name).plan
    store = Returns(plan.shards[0], plan.record.models["m"].id)
    store.add(1, list(map(float, range(150))))
    assert store.replace_best(0, 1, b"one")
    assert not store.replace_best(0, 2, b"two")
    for version in range(2, MOST_VERSIONS + 10):
        store.add(version, [0.5])
    best, returns = store.read()
    assert (best, len(returns), returns[1]) == (1, MOST_VERSIONS, list(range(150 - MOST_EPISODES, 150)))


@pytest.mark.parametrize("episodes", [3, 5, 30])
def test_the_interval_of_a_mean_return_covers(episodes):
    rng = np.random.default_rng(0)
    found = summary(Realised(0, {each: rng.normal(7, 3, episodes).tolist() for each in range(2000)}))
    assert np.mean([each.low < 7 < each.high for each in found]) == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize(("lead", "least", "most"), [(-1, 0, 0.01), (1, 0.97, 1)])
def test_a_contest_picks_the_better_policy(lead, least, most):
    rng, wins = np.random.default_rng(0), 0
    for _ in range(300):
        best, new = rng.normal(size=30).tolist(), []
        while (verdict := is_better(new, best)) is None:
            new.append(rng.normal(lead))
        wins += verdict
    assert least <= wins / 300 <= most
