"""The automatic model on states that move a little and predictably, against what its policies really earn."""

from functools import cache

import gymnasium
import numpy as np
import pytest

import tdstream
from tdstream import LSTDQ, Transitions, sim
from tdstream.estimators.estimate import Estimate

GAMMA = 0.9
STARTS = np.linspace(-0.8, 0.8, 17)


def slide(x, action):
    return np.clip(x + 0.05 * (2 * action - 1), -1, 1)


def sliding(noise=0.0, offset=0.0, scale=1.0):
    """It pays to stay near 0.3."""
    rng = np.random.default_rng(0)
    x, action = rng.uniform(-1, 1, 2000), rng.integers(2, size=2000)
    reward = offset + scale * (noise * rng.normal(size=2000) - abs(x - 0.3))
    return Transitions(x[:, None], reward, slide(x, action)[:, None], False, True, action=action)


def earned(choose):
    x, total = STARTS, 0.0
    for step in range(120):
        total, x = total - GAMMA**step * abs(x - 0.3), slide(x, choose(x[:, None]))
    return total


@cache
def planned(*arguments):
    return tdstream.lspi(sliding(*arguments), "auto", actions=2, gamma=GAMMA)


@pytest.mark.parametrize(("noise", "loss"), [(0.0, 0.05), (0.3, 0.5)])
def test_the_plan_is_nearly_optimal_and_its_intervals_hold_what_it_earns(noise, loss):
    policy = planned(noise)
    truth, (low, high) = earned(policy.greedy), policy.interval(STARTS[:, None])
    assert policy.outcome == "planned"
    assert truth.mean() > earned(lambda x: 1 * (x[:, 0] < 0.3)).mean() - loss
    assert np.isfinite(high - low).all()
    assert np.mean((low <= truth) & (truth <= high)) > 0.85


def test_an_offset_and_a_scale_change_no_action():
    np.testing.assert_array_equal(
        planned(0.0, -70.0, 1e3).greedy(STARTS[:, None]), planned(0.0).greedy(STARTS[:, None])
    )


def test_a_saved_plan_chooses_the_same_and_can_be_evaluated():
    policy, states = planned(0.0), STARTS[:, None]
    np.testing.assert_array_equal(Estimate.from_bytes(policy.to_bytes()).greedy(states), policy.greedy(states))
    model = LSTDQ(policy.features, 2, GAMMA, policy, schema=policy.schema)
    model.learn_many(sliding())
    np.testing.assert_allclose(model.estimate().value(states), policy.value(states), atol=1e-6)


def test_states_that_jump_about_are_left_to_policy_iteration():
    jumping = sliding().replace(next_state=np.random.default_rng(1).uniform(-1, 1, (2000, 1)))
    assert tdstream.lspi(jumping, "auto", actions=2, gamma=GAMMA).plan is None


def test_with_nothing_to_go_by_the_plan_goes_further_than_chance_did():
    def steps(policy, count):
        source = sim.gym_source(gymnasium.make_vec("MountainCar-v0", 10), seed=0, policy=policy)
        return Transitions.concatenate(list(sim.first_transitions(source, count)))

    random = steps(None, 2000)
    policy = tdstream.lspi(random, "auto", actions=3, gamma=0.99)
    assert (policy.outcome, random.terminated.any()) == ("uninformed", False)
    assert np.isinf(policy.interval(random.state[:5])).all()
    assert np.ptp(steps(policy.greedy, 2000).state[:, 0]) > 1.5 * np.ptp(random.state[:, 0])
