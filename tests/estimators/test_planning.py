"""The automatic model on states that move a little and predictably, against what its policies really earn."""

from functools import cache

import gymnasium
import numpy as np
import pytest

import tdstream
from tdstream import LSTDQ, Transitions, sim
from tdstream.estimators.design import sample
from tdstream.estimators.design.regions import untried_regions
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


def wearing(machines, chance):
    """Machines earn less as they wear. A fix costs 30 and is made with a `chance` that depends on the wear."""
    rng, steps = np.random.default_rng(0), []
    wear = rng.uniform(0, 99, machines)
    for _ in range(100):
        fixes = rng.random(machines) < chance(wear)
        reward, after = worn(wear, fixes, rng)
        reward += rng.normal(size=machines)
        steps.append(
            Transitions(wear[:, None], reward, after[:, None], False, action=1 * fixes, trajectory=np.arange(machines))
        )
        wear = after
    return Transitions.concatenate(steps)


def worn(wear, fixes, rng, cost=30):
    after = np.minimum(wear + rng.uniform(0, 4, len(wear)), 99)
    return np.where(fixes, -cost, 12 * (1 - (wear / 100) ** 2)), np.where(fixes, 0, after)


def from_new(policy, cost=30):
    rng, wear, total = np.random.default_rng(0), np.zeros(200), 0.0
    for step in range(150):
        reward, wear = worn(wear, policy.greedy(wear[:, None]), rng, cost)
        total += 0.95**step * reward.mean()
    return total


@pytest.mark.parametrize("sampled", [120_000, 3000])
def test_a_plan_neither_takes_nor_values_an_action_where_the_log_never_does(monkeypatch, sampled):
    monkeypatch.setattr(sample, "_MOST_ROWS", sampled)
    log = wearing(300, lambda wear: 0.3 * (wear >= 60))
    log = log.replace(reward=log.reward + 45 * log.action)  # now fixing at every step would be best, if it is allowed
    policy = tdstream.lspi(log, "auto", actions=2, gamma=0.95)
    states = np.array([[0.0], [10], [30], [50], [70]])
    assert policy.outcome == "planned"
    assert list(policy.greedy(states)) == [0, 0, 0, 0, 1]
    assert np.isnan(policy.q(states)).tolist() == [[False, True]] * 4 + [[False, False]]
    assert policy.value(states[:1]) == pytest.approx(from_new(policy, -15), rel=0.02)


def test_one_early_fix_does_not_make_fixing_a_new_machine_look_good():
    log = wearing(100, lambda wear: 0.3 * (wear >= 60))
    first = tdstream.lspi(log, "auto", actions=2, gamma=0.95)
    early = Transitions([[52.0]], [-30.0], [[0.0]], False, action=[1], trajectory=[100])  # data for the whole region
    policy = tdstream.lspi(Transitions.concatenate([log, early]), "auto", actions=2, gamma=0.95, start=first)
    assert policy.outcome == "planned"
    assert from_new(policy) > 205


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("ramp", [1e-9, 30])
def test_a_region_is_found_though_its_edge_is_not_exact(seed, ramp):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 100, (60_000, 1))
    regions = untried_regions(x, 1 * (rng.random(len(x)) < 0.3 * np.clip((x[:, 0] - 60) / ramp, 0, 1)))
    assert any(all((wear > at) == above for _, at, above in region for wear in (0, 59)) for region in regions)
