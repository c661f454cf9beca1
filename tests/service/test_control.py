"""LSTDQ and LSPI on a stream."""

import numpy as np
import pytest

import tdstream
from tdstream import Transitions
from tdstream.errors import NoEstimateError, NotFoundError, UnavailableError
from tdstream.features import Tabular
from tests import reference
from tests.estimators.samples import dense
from tests.service.helpers import STATES, drain, eventually, failing, learning, meddled, retaining, walk, write

LSPI = {"algorithm": "lspi", "gamma": 0.9, "features": {"kind": "tabular"}}


def control_spec(name, model=LSPI, **more):
    return retaining(name, actions=2, models={"q": model}, **more)


def rewarding(action, rows=60, reward=1.0):
    """Every state and action in turn, where only `action` pays."""
    states, actions = np.arange(rows) % STATES, np.arange(rows) // STATES % 2
    return Transitions(states, reward * (actions == action), states, terminated=True, action=actions)


def test_streamed_lstdq_equals_the_reference_across_shards_and_restarts(client, name):
    table = np.random.default_rng(0).dirichlet([1, 1], STATES)
    stream = client.create(control_spec(name, LSPI | {"algorithm": "lstdq", "policy": table.tolist()}, shards=2))
    batches = [walk(seed, actions=2) for seed in range(3)]
    for batch in batches:
        write(stream, batch)
        drain(client, name)
    a, b = reference.lstdq(Tabular(STATES), Transitions.concatenate(batches), 2, 0.9, table.__getitem__)
    np.testing.assert_allclose(dense(stream.statistics().A), a, atol=1e-9)
    np.testing.assert_allclose(stream.estimate().q(range(STATES)).T.ravel(), np.linalg.solve(a, b), atol=1e-8)


def test_improve_uses_each_retained_sample_of_every_shard_once(client, name):
    server, flaky = meddled(client)
    stream, batches = flaky.create(control_spec(name, shards=2)), [walk(seed, actions=2) for seed in range(4)]
    with pytest.raises(NoEstimateError, match="no retained samples"):
        stream.improve()
    server.after = failing("XADD", UnavailableError("lost reply"), at=(1, 4))
    for number, batch in enumerate(batches):
        write(stream, batch)
        if number == 1:
            drain(client, name)
    policy, expected = stream.improve(), tdstream.lspi(Transitions.concatenate(batches), Tabular(STATES), 2, 0.9)
    assert (policy.coverage["samples"], policy.coverage["aged_out"], policy.converged) == (480, 0, True)
    np.testing.assert_allclose(policy.q(range(STATES)), expected.q(range(STATES)), atol=1e-8)
    assert client.open(name).estimate().version == policy.version


def test_the_learner_improves_on_the_newest_samples_and_counts_the_aged_out(client, name):
    stream = client.create(control_spec(name, LSPI | {"samples": 6000}, retain_mb=0.2))
    with learning(client, name):
        write(stream, *[rewarding(0, 6000)] * 8)
        assert stream.estimate(fresh=True).greedy(range(STATES)).tolist() == [0] * STATES
        eventually(lambda: stream.status().transitions == 48_000)
        write(stream, rewarding(1, 6000))
        policy = stream.estimate(fresh=True)
    coverage = policy.coverage
    assert policy.greedy(range(STATES)).tolist() == [1] * STATES
    assert (coverage["samples"], coverage["aged_out"] + coverage["unused"]) == (6000, 48_000)
    assert coverage["aged_out"] > 0


def test_samples_that_the_features_refuse_are_left_out(client, name):
    model = LSPI | {"features": {"kind": "sparse", "size": 4}}
    stream = client.create({"name": name, "state_size": 1, "actions": 2, "models": {"q": model}})
    write(stream, rewarding(1))
    policy = stream.improve()
    assert (policy.coverage["samples"], policy.coverage["skipped"]) == (40, 20)
    assert policy.greedy([0, 1, 2, 3]).tolist() == [1] * 4


def test_a_follower_explores_then_acts_on_each_new_policy(client, name):
    stream, states = client.create(control_spec(name, publish_seconds=0.05)), np.arange(6000) % STATES
    with learning(client, name), stream.follow(epsilon=0.2, seed=0) as act:
        assert act(states).mean() == pytest.approx(0.5, abs=0.05)
        write(stream, rewarding(1))
        first = eventually(lambda: act.version)
        assert act(states).mean() == pytest.approx(0.9, abs=0.03)
        write(stream, rewarding(0, reward=5.0))
        eventually(lambda: act.version > first)
        assert act(states).mean() == pytest.approx(0.1, abs=0.03)


def test_only_action_values_can_be_followed(client, name):
    with pytest.raises(NotFoundError, match="no lspi or lstdq model"):
        client.create(retaining(name)).follow()
