"""Thin and awkward data, against true values: a value is right, or its interval covers, or there is a reason."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.coverage import customers
from tdstream import LSTD, LSTDQ, TD, EmphaticLSTD, EmphaticTD, Estimate, Transitions, lspi, sim
from tdstream.errors import NoValueError
from tdstream.features import RBF, Fourier, Identity, Interpolated, Polynomial, Sparse, Tabular, Tiles
from tdstream.sim.finite import FiniteProblem
from tests.estimators.samples import learned, round_the_star, rows

CHAIN = sim.chain_walk(4)


def assert_covered(estimate, states, truth):
    low, high = estimate.interval(states)
    assert ((low <= truth) & (truth <= high)).all()
    for value, reason in zip(estimate.value(states), estimate.reasons(states), strict=True):
        assert np.isnan(value) == (reason is not None)


def leaking(count=10_000, every=100):
    return Transitions(np.zeros(count, int), 1.0, 1 * (np.arange(count) % every == every - 1), truncated=True)


@pytest.mark.parametrize("features", [Tabular(2), Tabular(5000), Sparse(2, 1), Interpolated([0, 1])])
@pytest.mark.parametrize("lam", [0, 0.9])
def test_a_next_state_with_no_data_takes_the_typical_value(features, lam):
    estimate = learned(LSTD(features, 0.99, lam), leaking()).estimate()
    assert_allclose(estimate.value([0, 1]), [100, np.nan])
    assert_allclose(estimate.unsupported([0, 1]), [0.0099 / 0.0199, 1])
    assert estimate.reasons([0, 1]) == [None, "it has no data"]
    if features.active == 1:
        assert_covered(estimate, [0], 1 / 0.0199)  # which is the truth if state 1 is an ending that nobody marked


def test_ready_made_one_hot_features_are_a_table_too():
    batch, one_hot = leaking(), np.eye(2)
    batch = batch.replace(state=one_hot[batch.state], next_state=one_hot[batch.next_state])
    assert_allclose(learned(LSTD(Identity(2), 0.99), batch).estimate().value(one_hot), [100, np.nan])


def test_td_does_not_count_it_as_zero_either():
    assert_allclose(learned(TD(Tabular(2), 0.99), leaking(100_000, 200)).estimate().value([0]), [100])


def test_a_value_that_rests_mostly_on_no_data_is_withheld():
    estimate = learned(LSTD(Tabular(2), 0.99), leaking(every=10)).estimate()
    assert estimate.reasons([0]) == ["91% of its value rests on states or actions with no data"]
    assert np.isnan(estimate.value([0])).all()
    assert_array_equal(estimate.sum_interval([0], [1]), [-np.inf, np.inf])


def test_a_ridge_of_zero_gives_the_plain_solve():
    assert_allclose(learned(LSTD(Tabular(2), 0.99, ridge=0), leaking(every=10)).estimate().value([0]), [1 / 0.109])


def test_costs_do_not_make_the_unknown_attractive():
    policy = lspi(rows(*[(0, -1, 0), (0, -2, 1)] * 50, action=[0, 1] * 50, truncated=True), Tabular(2), 2, 0.9)
    assert_array_equal(policy.greedy([0]), [0])
    assert_allclose(policy.q([0]), [[-10, np.nan]])


@pytest.mark.parametrize("policy", [[[0, 1], [0, 1], [1, 0], [1, 0]], [[0, 1], [0, 1], [0.6, 0.4], [1, 0]]])
def test_the_log_lacks_an_action_that_the_policy_takes(policy):
    batch, policy = CHAIN.episodes(2000, 0, time_limit=20), np.array(policy, float)
    batch = batch[(batch.state != 2) | (batch.action != 0)]
    ratios = policy[batch.state, batch.action] / np.where(batch.state == 2, 1, 0.5)
    models = LSTDQ(Tabular(4), 2, 0.9, policy), LSTD(Tabular(4), 0.9), LSTD(Tabular(4), 0.9, 0.5), TD(Tabular(4), 0.9)
    for model in models:
        estimate = learned(model, batch.replace(ratio=ratios)).estimate()
        assert_covered(estimate, range(4), CHAIN.values(policy))
        assert np.isnan(estimate.value([1, 2, 3])).all()


def test_an_action_that_the_policy_seldom_takes_only_widens_the_interval():
    batch, policy = CHAIN.episodes(5000, 0, time_limit=20), np.array([[0, 1], [0, 1], [0.98, 0.02], [1, 0]])
    batch = batch[(batch.state != 2) | (batch.action != 1)]
    ratios = policy[batch.state, batch.action] / np.where(batch.state == 2, 1, 0.5)
    for model in (LSTDQ(Tabular(4), 2, 0.9, policy), LSTD(Tabular(4), 0.9)):
        estimate = learned(model, batch.replace(ratio=ratios)).estimate()
        assert_covered(estimate, range(4), CHAIN.values(policy))
        assert_allclose(estimate.value(range(4)), CHAIN.values(policy), atol=0.2)
        assert_allclose(estimate.unsupported([2]), [0.1], atol=0.03)


@pytest.mark.parametrize("build", [LSTD, TD])
@pytest.mark.parametrize("features", [Tiles([0], [1], 8, 10), RBF(np.linspace(0, 1, 11), 0.05), Fourier([0], [1], 12)])
def test_beyond_the_data_there_is_the_right_value_or_none(build, features):
    path = np.random.default_rng(0).uniform(0, 0.5, 20_001)
    estimate = learned(build(features, 0.9), Transitions(path[:-1], 10.0, path[1:])).estimate()
    values = estimate.value([0.25, 0.52, 0.55, 0.9])
    assert_allclose(values[0], 100)
    assert_allclose(values[~np.isnan(values)], 100)
    assert np.isnan(values[-1]) or build is TD


@pytest.mark.parametrize("features", [RBF(np.linspace(0, 1, 11), 0.1), Fourier([0], [1], 20), Polynomial(1, 6)])
def test_extrapolation_is_never_presented_as_known(features):
    rng = np.random.default_rng(0)
    states = rng.uniform(0, 0.5, 5000)
    batch = Transitions(states, rng.random(5000) < states, None, terminated=True)
    probes = np.linspace(0.6, 1, 9)
    assert_covered(learned(LSTD(features, 1.0), batch).estimate(), probes, probes)


def test_a_state_outside_the_span_of_the_data_has_no_value():
    estimate = learned(LSTD(Polynomial(1, 4), 0.9), rows(*[(1, 1, 2), (2, 0, 3), (3, 5, "T")] * 100)).estimate()
    assert_allclose(estimate.value([1, 2, 3, 4]), [5.05, 4.5, 5, np.nan])


@pytest.mark.parametrize("features", [Tabular(3), Tabular(5000)])
@pytest.mark.parametrize("lam", [0, 0.5, 1])
@pytest.mark.parametrize("reward", [1, 1e8])
def test_a_small_trap_costs_only_its_own_states(features, lam, reward):
    batch = rows(*[(0, reward, "T")] * 1000, (2, 0, 1), (1, 1, 1))
    estimate = learned(LSTD(features, 1.0, lam), batch).estimate()
    assert_allclose(estimate.value([0, 1, 2]), [reward, np.nan, np.nan])
    assert "no way from it to an ending" in estimate.reasons([1])[0]


def test_a_state_that_seldom_leads_to_a_trap_keeps_its_value():
    estimate = learned(LSTD(Tabular(2), 1.0), rows(*[(0, 1, "T")] * 999, (0, 1, 1), (1, 1, 1))).estimate()
    assert_allclose(estimate.value([0]), [1], atol=0.002)
    assert_allclose(estimate.unsupported([0]), [0.001])


@pytest.mark.parametrize("others", [[0], [1], [1, 2]])
@pytest.mark.parametrize("features", [Polynomial(1, 2), Tiles([0], [3], 2, 8), Interpolated([0, 1, 2, 3])])
def test_a_trap_with_other_features(others, features):
    states = np.r_[np.resize(others, 199_999), 3]
    batch = Transitions(states, 1.0, states, terminated=states != 3)
    estimate = learned(LSTD(features, 1.0), batch).estimate()
    assert_allclose(estimate.value([*others, 3]), [1] * len(others) + [np.nan], atol=1e-3)


@pytest.mark.parametrize("lam", [0, 0.5, 1])
def test_an_absorbing_state_with_no_reward_is_an_ending(lam):
    estimate = learned(LSTD(Tabular(3), 1.0, lam), rows((0, 1, 1), (1, 1, 2), (2, 0, 2))).estimate()
    assert_allclose(estimate.value([0, 1, 2]), [2, 1, 0])


def test_so_is_a_state_that_is_only_reached_when_nothing_else_could_be():
    journeys = rows((0, 1, 1), (1, 1, 2), (0, 1, 2))
    assert_allclose(learned(LSTD(Tabular(3), 1.0), journeys).estimate().value([0, 1, 2]), [1.5, 1, 0])
    with pytest.raises(NoValueError):  # an endless run that happens to stop somewhere new
        learned(LSTD(Tabular(3), 1.0), rows(*[(0, 1, 1), (1, 1, 0)] * 50, (0, 1, 2))).estimate()


def fifty_states():
    state = np.arange(50)[:, None, None]
    moves = np.outer([-1, 1], [1] * 9 + [-1])
    return FiniteProblem((state + moves).clip(0, 49), np.isin(state, [9, 40]), False, starts=state.ravel(), gamma=0.9)


@pytest.mark.parametrize(("samples", "sets"), [(10_000, 40), (200_000, 6)])
def test_lspi_finds_a_good_policy_on_the_fifty_state_chain(samples, sets):
    chain, features = fifty_states(), RBF(np.linspace(0, 49, 10), 4.0)
    best, shares = chain.optimal_q().max(axis=1).mean(), []
    for seed in range(sets):
        policy = lspi(chain.episodes(samples, seed, time_limit=1), features, 2, 0.9, intervals=False)
        shares.append(chain.values(policy.greedy(range(50))).mean() / best)
    print(f"{samples} samples: the worst policy has {min(shares):.3f} of the optimal value")
    assert min(shares) >= 0.95


@pytest.mark.parametrize("features", [Tiles([0], [1], 4, 5), RBF([0, 0.5, 1], 0.3)])
def test_lspi_says_when_it_has_learned_nothing(features):
    rng = np.random.default_rng(0)
    path = rng.random(3001)
    policy = lspi(Transitions(path[:-1], -1.0, path[1:], action=rng.integers(3, size=3000)), features, 3, 0.99)
    assert (policy.outcome, policy.converged) == ("uninformed", False)
    assert "no episode has ended" in policy.notes[0]


def test_one_ratio_does_not_ruin_td():
    chain = sim.endless_chain()
    batch = chain.path(10**6, 0).replace(ratio=np.r_[1.0000001, np.ones(10**6 - 1)])
    assert_allclose(
        learned(TD(Tabular(10), 0.99), batch).estimate().value(range(10)), chain.values(gamma=0.99), atol=0.15
    )


@pytest.mark.parametrize("lam", [0, 0.5])
def test_off_policy_td_with_a_long_horizon(lam):
    batch, policy = CHAIN.path(10**6, 0), np.array([[0.2, 0.8]] * 4)
    estimate = learned(TD(Tabular(4), 0.99, lam), batch.replace(ratio=2 * policy[batch.state, batch.action])).estimate()
    assert_allclose(estimate.value(range(4)), CHAIN.values(policy, gamma=0.99), rtol=0.01)


def test_off_policy_td_reaches_the_values_of_bairds_star():
    star = sim.BairdStar()
    batch = round_the_star(star, 10**6).replace(reward=1.0)
    assert_allclose(learned(TD(Identity(8), 0.99), batch).estimate().value(star.features), 100, rtol=0.02)


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e6, 1), (0, 1e-6)])
@pytest.mark.parametrize("update", ["step", "true_online", "episode"])
def test_td_on_raw_units(offset, unit, update):
    batch = sim.long_walk().path(100_000, 0)
    batch = batch.replace(state=offset + unit * batch.state, next_state=offset + unit * batch.next_state)
    ends = offset + unit * np.array([0, 999])
    assert_allclose(
        learned(TD(Polynomial(1, 1), 1.0, update=update), batch).estimate().value(ends), [-0.92, 0.92], atol=0.12
    )


def test_td_on_sparse_features_in_raw_units():
    rng = np.random.default_rng(0)
    sizes = rng.uniform(1, 2, (50_000, 2)) * [1e-3, 1e4]
    states = np.c_[np.tile([0, 1], (50_000, 1)), sizes]
    batch = Transitions(states, sizes @ [1e3, 1e-4], None, terminated=True)
    assert_allclose(
        learned(TD(Sparse(2, 2, weighted=True), 0.9), batch).estimate().coefficients, [1e3, 1e-4], rtol=0.03
    )


def test_a_sums_interval_scales_with_its_weights():
    estimate = learned(LSTD(Tabular(5), 1.0), sim.random_walk(5).episodes(2000, 0)).estimate()
    low, high = estimate.sum_interval([2], [1])
    assert_allclose([low, high], np.ravel(estimate.interval([2])))
    assert_allclose(estimate.sum_interval([2], [100]), [100 * low, 100 * high])
    assert_allclose(estimate.sum_interval([2], [-1e-6]), [-1e-6 * high, -1e-6 * low])


@pytest.mark.parametrize("labelled", [False, True])
def test_the_order_of_the_rows_does_not_change_the_diagnostics(labelled):
    rewards, zeros, margins = 1.0 * (np.arange(500_000) < 100_000), np.zeros(500_000, int), []
    for ordered in (rewards, rewards[::-1], *(np.random.default_rng(seed).permutation(rewards) for seed in range(6))):
        batch = Transitions(zeros, ordered, zeros, True, trajectory=np.arange(500_000) if labelled else None)
        model = learned(LSTD(Tabular(1), 1.0), batch)
        assert model.held_out().error == pytest.approx(0.4, abs=0.008)  # three standard errors of the sample
        margins.append(np.ptp(model.estimate().interval([0])) / 2)
    assert_allclose([*margins[:2], np.mean(margins[2:])], 0.0011, rtol=0.2)  # one margin is known to about 14%


def test_lstdq_ignores_ratios_row_by_row_too():
    model = LSTDQ(Tabular(1), 1, 0.9, [0])
    for reward, ratio in [(10, 4.0), (0, 1.0), (0, 0.0)]:
        model.learn_one(0, reward, None, terminated=True, action=0, ratio=ratio)
    assert_allclose(model.estimate().value([0]), [10 / 3])


def vector_loop(name, steps, lanes=8):
    """What a loop that knows nothing of autoreset writes, and which of its rows are real."""
    env, rng = gym.make_vec(name, num_envs=lanes, vectorization_mode="sync"), np.random.default_rng(0)
    state, ended, parts, real = env.reset(seed=0)[0], np.zeros(lanes, bool), [], []
    for _ in range(steps):
        following, reward, terminated, truncated, _ = env.step(rng.integers(env.single_action_space.n, size=lanes))
        parts.append(Transitions(state, reward, following, terminated, truncated, np.arange(lanes)))
        real.append(~ended)
        state, ended = following, terminated | truncated
    return Transitions.concatenate(parts), np.concatenate(real)


def test_autoreset_rows_are_left_out():
    batch, real = vector_loop("CartPole-v1", 2000)
    clean, starts = learned(LSTD(Polynomial(4, 2), 0.99), batch[real]).estimate(), batch.state[:8]
    whole, single = learned(LSTD(Polynomial(4, 2), 0.99), batch).estimate(), LSTD(Polynomial(4, 2), 0.99)
    assert_allclose(whole.value(starts), clean.value(starts))
    assert (whole.diagnostics["autoresets"], clean.notes) == (np.count_nonzero(~real), [])
    assert "Gymnasium vector environment" in whole.notes[0]
    columns = batch.columns()
    for row in range(len(batch)):
        single.learn_one(**{name: column[row] for name, column in columns.items()})
    assert_allclose(single.estimate().value(starts), clean.value(starts), rtol=0.01)


def test_the_smallest_autoreset_example():
    batch = rows(*[(0.0, 1, 1.0), (1.0, 1, 2.0), (2.0, 0, 0.0)] * 20).replace(terminated=np.arange(60) % 3 == 1)
    assert_allclose(learned(LSTD(Polynomial(1, 1), 0.9), batch).estimate().value([0]), [1.9])


@pytest.mark.parametrize("first_row", [0, 1, 5])
@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1"])
def test_real_first_steps_are_kept_when_an_ending_holds_the_next_start(name, first_row):
    batch, real = vector_loop(name, 3000, lanes=1)
    batch = batch[real]
    ends = batch.terminated | batch.truncated
    batch = batch.replace(next_state=np.roll(batch.state, -1, axis=0), reward=batch.reward * ~np.roll(ends, 1))
    features = Polynomial(4, 1) if name == "CartPole-v1" else Tabular(16)
    assert learned(LSTD(features, 0.99), batch[first_row:-1]).counts["autoresets"] == 0


def test_a_new_plan_that_nobody_has_left_yet():
    batch = customers([[0.9, 0], [0, 0.9]], [10, 50], [0] * 1000 + [1] * 10, [12] * 1000 + [1] * 10, seed=0)
    batch = batch[~(batch.terminated & (batch.state == 1))]
    assert_covered(learned(LSTD(Tabular(2), 0.99), batch).estimate(), [1], 50 / (1 - 0.99 * 0.9))


def test_with_no_discount_a_state_may_only_seem_to_have_no_way_out():
    batch = customers([[0.9, 0.01], [0, 1]], [10, 10], [0] * 300, 12, seed=0)
    estimate = learned(LSTD(Tabular(2), 1.0), batch).estimate()
    assert estimate.interval([0])[1] >= 300  # which is the truth if one in 200 leaves state 1 each month


def test_autoresets_are_found_where_most_rows_have_no_reward():
    batch, real = vector_loop("FrozenLake-v1", 1000)
    assert learned(LSTD(Tabular(16), 0.99), batch).counts["autoresets"] == np.count_nonzero(~real)
    assert learned(LSTD(Tabular(16), 0.99, autoresets=False), batch).counts["autoresets"] == 0


def test_lspi_does_not_vouch_for_an_action_that_it_saw_a_few_times():
    rng = np.random.default_rng(0)
    states = np.repeat([0, 1], [2000, 24])
    batch = Transitions(states, rng.normal(size=len(states)), states, True, action=rng.integers(2, size=len(states)))
    low, high = lspi(batch, Tabular(2), actions=2, gamma=0.9).interval([0, 1])
    assert_array_equal(np.isfinite(high - low), [True, False])


PLANS = np.array([[0.5, 0.3, 0], [0, 0.93, 0.05], [0, 0.03, 0.96]]), np.array([0, 10, 30])
PLAN_VALUES = np.linalg.solve(np.eye(3) - 0.95 * PLANS[0], PLANS[1])
ORDERS = {
    "ending": lambda log: [log.terminated],
    "next state": lambda log: [log.next_state],
    "state and next state": lambda log: [log.next_state, log.state],
    "each customer's total": lambda log: [log.trajectory, np.bincount(log.trajectory, log.reward)[log.trajectory]],
}


@pytest.fixture(scope="module")
def subscriptions():
    return customers(*PLANS, [0] * 2000, 100, seed=0)


@pytest.mark.parametrize("order", ORDERS)
def test_a_log_sorted_by_outcome(order, subscriptions):
    batch = subscriptions[np.lexsort(ORDERS[order](subscriptions))].replace(trajectory=0)
    for lam in (0, 0.8, 1):
        low, high = learned(LSTD(Tabular(3), 0.95, lam), batch).estimate().interval(range(3), 0.99)
        assert ((low <= PLAN_VALUES) & (high >= PLAN_VALUES) & np.isfinite(high - low)).all()
    for model in (TD(Tabular(3), 0.95), TD(Tabular(5000), 0.95, 0.8), EmphaticTD(Tabular(3), 0.95)):
        estimate = Estimate.from_bytes(learned(model, batch).estimate().to_bytes())
        assert np.isnan(estimate.value(range(3))).all()
        assert any("out of order" in reason for reason in estimate.reasons(range(3)))


def test_emphatic_td_is_audited_against_its_own_fixed_point():
    batch = sim.chain_walk(6).path(100_000, seed=0)
    batch = batch.replace(ratio=np.where(batch.action == 1, 1.4, 0.6))
    found, exact = (learned(each(Interpolated([0, 5]), 0.7), batch).estimate() for each in (EmphaticTD, EmphaticLSTD))
    assert_allclose(found.value([0, 5]), exact.value([0, 5]), atol=0.05)


def test_with_no_interval_to_widen_lstd_withholds(subscriptions):
    batch = subscriptions[np.argsort(subscriptions.next_state, kind="stable")].replace(trajectory=0)
    estimate = learned(LSTD(Tabular(3), 0.95, 0.8, intervals=False), batch).estimate()
    assert np.isnan(estimate.value(range(3))).all()
    assert "order in which they happened" in estimate.notes[0]


def test_cuts_that_say_nothing_of_the_outcome_withhold_nothing(subscriptions):
    batch = subscriptions[np.random.default_rng(0).permutation(len(subscriptions))].replace(trajectory=0)
    for model in (TD(Tabular(3), 0.95, 0.8), LSTD(Tabular(3), 0.95, 0.8, intervals=False)):
        assert_allclose(learned(model, batch).estimate().value(range(3)), PLAN_VALUES, rtol=0.1)


@pytest.mark.parametrize("lam", [0, 0.5])
def test_off_policy_td_on_nearly_dependent_features_gives_no_wrong_number(lam):
    chain, policy = sim.chain_walk(20), np.array([[0.2, 0.8]] * 20)
    batch = chain.path(300_000, 0)
    model = learned(TD(Polynomial(1, 6), 0.99, lam), batch.replace(ratio=2 * policy[batch.state, batch.action]))
    assert not (abs(model.estimate().value(range(20)) / chain.values(policy, gamma=0.99) - 1) > 0.05).any()


def test_effective_samples_count_the_weights_too():
    batch = rows(*[(0, 1, "T")] * 4, ratio=[2, 1, 1, 0], weight=[3, 1, 0, 5])
    assert learned(LSTD(Tabular(1), 1.0), batch).estimate().diagnostics["effective_samples"] == pytest.approx(49 / 37)


@pytest.mark.parametrize("build", [LSTD, TD])
@pytest.mark.parametrize("features", [Tiles([0], [1], 8, 10), RBF(np.linspace(0, 1, 11), 0.05), Fourier([0], [1], 12)])
def test_the_quick_look_withholds_what_the_whole_check_does(build, features):
    path, states = np.random.default_rng(0).uniform(0, 0.5, 20_001), np.linspace(0, 1, 60)
    estimate = learned(build(features, 0.9), Transitions(path[:-1], path[:-1], path[1:])).estimate()
    singly = np.concatenate([estimate.value([state]) for state in states])
    assert_allclose(singly, estimate.value(states))
    assert np.isnan(singly[estimate.unsupported(states) > estimate.support.tolerated]).all()
    assert np.isfinite(singly[:25]).all()


@pytest.mark.parametrize("features", [Interpolated(range(8)), Tiles([0], [7], 4, 12), Fourier([0], [7], 7)])
def test_members_who_never_change_may_leave_where_none_has_left_yet(features):
    rng, states = np.random.default_rng(0), np.repeat(np.arange(8.0), [1000] * 7 + [40])[:, None]
    ends = (rng.random(len(states)) < 0.005) & (states[:, 0] < 7)
    batch = Transitions(states, 100.0, states, ends)[rng.permutation(len(states))]
    estimate = Estimate.from_bytes(learned(LSTD(features, 0.99), batch).estimate().to_bytes())
    assert estimate.value([[7]]) > 9000
    assert_covered(estimate, [[7]], 100 / (1 - 0.99 * 0.995))
    assert estimate.interval([[7]])[0] > 0


@pytest.mark.parametrize(("estimator", "lam"), [(LSTD, 0), (LSTD, 0.8), (LSTD, 1), (EmphaticLSTD, 0)])
def test_endings_by_an_action_that_the_target_never_takes_show_nothing(estimator, lam):
    """The target's action ends one time in 200, which has not come up. The other always ends."""
    taken = np.random.default_rng(0).random(400) < 0.3
    batch = Transitions(np.zeros(400, int), 2.0, np.zeros(400, int), ~taken, ratio=taken / 0.3)
    assert_covered(learned(estimator(Tabular(1), 0.99, lam), batch).estimate(), [0], 2 / (1 - 0.99 * 0.995))


def test_a_dormant_state_that_one_customer_has_left_covers_with_traces():
    covered = []
    for seed in range(60):
        batch = customers([[0.8, 0.1], [0.001, 0.999]], [10, 0], [0] * 100, 40, seed)
        if np.count_nonzero((batch.state == 1) & (batch.next_state == 0)) == 1:
            low, high = learned(LSTD(Tabular(2), 1.0, 0.8), batch).estimate().interval([0, 1])
            covered.append(((low < 100) & (high > 100)).all())
    assert len(covered) > 15
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize("estimator", [TD, EmphaticTD])
@pytest.mark.parametrize(("payments", "is_given"), [(0, False), (3, False), (300, True)])
def test_td_gives_no_value_that_a_few_payments_decide(estimator, payments, is_given):
    rewards = np.random.default_rng(0).permutation(3000) < payments
    batch = Transitions(np.zeros(3000, int), rewards, None, terminated=True)
    estimate = learned(estimator(Tabular(1), 0.9), batch).estimate()
    if is_given:
        assert estimate.value([0]) == pytest.approx(0.1, rel=0.5)
    else:
        assert np.isnan(estimate.value([0]))
        assert "too few rows decide" in estimate.reasons([0])[0]
