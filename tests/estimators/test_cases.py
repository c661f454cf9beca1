"""Small problems with known answers. Each stands for a kind of fault."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tdstream import LSTD, TD, Transitions, lspi, sim
from tdstream.errors import DivergedError, NoValueError
from tdstream.features import Identity, Interpolated, Polynomial, Sparse, Tabular, Tiles
from tests.estimators.samples import learned, rows

RIGHTWARD = rows((2, 0, 3), (3, 0, 4), (4, 1, "T"))


def values(model, batch, states):
    return learned(model, batch).estimate().value(states)


def loop(steps, state=0, reward=1.0, **columns):
    return Transitions(np.full(steps, state), np.full(steps, reward), np.full(steps, state), **columns)


def test_td_per_episode_follows_boyans_figure():
    model = TD(Tabular(5), gamma=1.0, lam=0.5, step=0.1, update="episode")
    assert_allclose(values(model, RIGHTWARD, [2, 3, 4]), [0.025, 0.05, 0.1])
    assert_allclose(values(model, RIGHTWARD, [2, 3, 4]), [0.0525, 0.1, 0.19])


def test_unvisited_states_have_no_value_and_finite_coefficients():
    estimate = learned(LSTD(Tabular(5), 1.0), RIGHTWARD, RIGHTWARD).estimate()
    assert_allclose(estimate.value(range(5)), [np.nan, np.nan, 1, 1, 1])
    assert_allclose(estimate.coefficients, [1, 1, 1, 1, 1])
    assert estimate.diagnostics["rank"] == 3


@pytest.mark.parametrize("build", [LSTD, TD])
def test_a_model_with_no_data_knows_nothing(build):
    estimate = build(Tiles([0], [1], 2, 3), 0.9).estimate()
    assert np.isnan(estimate.value([0.5])).all()
    assert_allclose(estimate.interval([0.5]), [[-np.inf], [np.inf]])


def test_lambda_one_is_regression_on_returns():
    batch = sim.long_walk().episodes(30, 0)
    features, returns, ahead = Polynomial(1, 2), np.zeros(len(batch)), 0.0
    for row in reversed(range(len(batch))):
        returns[row] = ahead = batch.reward[row] + (0 if batch.terminated[row] else 0.97 * ahead)
    fitted = np.polynomial.Polynomial.fit(batch.state, returns, 2)
    assert_allclose(values(LSTD(features, 0.97, 1.0), batch, [0, 500, 999]), fitted(np.array([0, 500, 999])), atol=1e-8)


def test_a_time_limit_is_not_an_ending():
    assert_allclose(values(LSTD(Tabular(1), 0.9, 0.5), loop(100, truncated=np.arange(100) % 10 == 9), [0]), [10])


def test_a_trace_ends_with_its_episode():
    assert_allclose(values(LSTD(Tabular(1), 1.0, 1.0), rows((0, 1, "T"), (0, 0, "T")), [0]), [0.5])


def test_lanes_have_their_own_traces():
    batch = rows((0, 0, 2), (1, 0, 2), (2, 1, "T"), (2, 0, "T"), trajectory=["a", "b", "a", "b"])
    assert_allclose(values(LSTD(Tabular(3), 1.0, 1.0), batch, [0, 1, 2]), [1, 0, 0.5], atol=1e-12)


def test_a_trace_decays_by_the_incoming_discount():
    assert_allclose(values(TD(Tabular(2), 0.9, 1.0, step=0.1), rows((0, 0, 1), (1, 1, "T")), [0, 1]), [0.09, 0.1])


def test_a_jump_cuts_the_trace_and_is_counted():
    model = learned(LSTD(Tabular(4), 1.0, 1.0), rows((0, 0, 1), (2, 0, 3)), rows((1, 1, "T")))
    assert model.estimate().diagnostics["cuts"] == 2
    assert_allclose(model.b, [0, 1, 0, 0])


def test_minus_zero_continues_a_trace():
    model = learned(LSTD(Identity(1), 0.9, 1.0), rows((1.0, 0, -0.0)), rows((0.0, 1, "T")))
    assert model.counts["cuts"] == 0


@pytest.mark.parametrize("degree", [4, 7])
@pytest.mark.parametrize("unit", [1e3, 1e-6])
def test_features_in_raw_units(degree, unit):
    rng = np.random.default_rng(0)
    path = rng.random(4001)
    scaled = Transitions(path[:-1], np.sin(6 * path[:-1]) + rng.normal(size=4000), path[1:])
    raw = scaled.replace(state=path[:-1] * unit, next_state=path[1:] * unit)
    basis, probe = np.polynomial.legendre.legvander(2 * path - 1, degree), np.linspace(0, 1, 9)
    weights = np.linalg.solve(basis[:-1].T @ (basis[:-1] - 0.9 * basis[1:]), basis[:-1].T @ scaled.reward)
    expected = np.polynomial.legendre.legval(2 * probe - 1, weights)
    assert_allclose(values(LSTD(Polynomial(1, degree), 0.9), raw, probe * unit), expected, atol=1e-5)


def test_dependent_features_give_right_values_and_their_rank():
    steps = rows((0.1, 1, 0.5), (0.5, 1, 0.9), (0.9, 1, "T"))
    tiled = learned(LSTD(Tiles([0], [1], 2, 2), 1.0, ridge=0), steps).estimate()
    assert_allclose(tiled.value([0.1, 0.5, 0.9]), [3, 2, 1])
    assert (tiled.diagnostics["rank"], tiled.diagnostics["condition"]) == (3, None)
    repeated = learned(LSTD(Identity(3), 1.0), rows(([1, 1, 0], 1, [0, 0, 1]), ([0, 0, 1], 1, "T"))).estimate()
    assert_allclose(repeated.coefficients, [1, 1, 1], atol=1e-4)
    assert repeated.diagnostics["rank"] == 2


def test_many_dependent_tiles_match_the_pseudo_inverse():
    rng = np.random.default_rng(1)
    path = rng.random((30_001, 2))
    batch = Transitions(path[:-1], path[:-1].sum(axis=1) + rng.normal(size=30_000), path[1:])
    model = learned(LSTD(Tiles([0, 0], [1, 1], 4, 6), 0.95, 0.5, ridge=0), batch)
    estimate = model.estimate()
    expected = model.features(path[:50]) @ np.linalg.pinv(model.A, rcond=1e-11) @ model.b
    assert_allclose(estimate.value(path[:50]), expected, atol=1e-8)
    assert estimate.diagnostics["rank"] == np.linalg.matrix_rank(model.features(path)) < 144
    assert np.abs(estimate.coefficients).max() < 20


def test_an_absorbing_state_with_no_reward_is_worth_nothing():
    batch = rows((0, 5, 1), (1, 0, 1), (1, 0, 1), (2, 1, "T"))
    assert_allclose(values(LSTD(Tabular(3), 1.0), batch, [0, 1, 2]), [5, 0, 1], atol=1e-9)


@pytest.mark.parametrize("features", [Tabular(4), Tabular(5000), Polynomial(1, 3)])
@pytest.mark.parametrize("batch", [loop(50), rows(*[(0, 1, 1), (1, 1, 0)] * 20)], ids=["loop", "cycle"])
def test_no_value_exists(features, batch):
    with pytest.raises(NoValueError, match="reward without end"):
        learned(LSTD(features, 1.0), batch).estimate()


def test_ridge_shrinks():
    assert_allclose(values(LSTD(Tabular(1), 1.0, ridge=3), rows((0, 1, "T")), [0]), [0.25])


@pytest.mark.parametrize("rows_a_call", [1, 500])
def test_td_stops_when_it_diverges_and_keeps_a_good_estimate(rows_a_call):
    model = learned(TD(Identity(1), 0.9, step=0.1), loop(2000, state=1.0))
    with pytest.raises(DivergedError, match=r"diverged at transition 2,00\d.*step below 0\.1"):
        learned(model, *[loop(rows_a_call, state=100.0)] * 20)
    estimate = model.estimate()
    assert_allclose(estimate.value([1.0]), [10], atol=1e-6)
    assert estimate.transitions == 2000
    assert estimate.diagnostics["stopped"] == model.stopped
    restored = TD(Identity(1), 0.9, step=0.1)
    restored.restore(model.checkpoint())
    with pytest.raises(DivergedError):
        restored.learn_one(1.0, 1.0, 1.0)


def test_states_outside_the_tiles_are_clipped_and_counted():
    estimate = learned(
        LSTD(Tiles([0], [1], 2, 4), 0.0, ridge=0), rows((1.0, 2, "T"), (1.01, 4, "T"), (-0.01, 7, "T"))
    ).estimate()
    assert_allclose(estimate.value([1.0, 50, 0, -50]), [3, 3, 7, 7])
    assert estimate.diagnostics["clipped"] == 2


@pytest.mark.parametrize("silence", [5_000, 50_000, 250_000, 360_000])
def test_forgetting_with_a_silent_feature(silence):
    model = LSTD(Identity(2), 0.9, 0.5, half_life=np.log(0.5) / np.log(0.998))
    for state, reward, steps in (([1.0, 1.0], 3.0, 500), ([1.0, 0.0], 1.0, silence)):
        model.learn_many(Transitions(np.tile(state, (steps, 1)), reward, np.tile(state, (steps, 1))))
    both, alone = model.estimate().value([[1, 1], [1, 0]])
    assert alone == pytest.approx(10)
    assert both == pytest.approx(30) or (silence > 250_000 and both == pytest.approx(10))


@pytest.mark.parametrize("half_life", [200, 3000])
def test_a_half_life_closes_half_the_gap_each_time(half_life):
    model = learned(LSTD(Tabular(1), 0.9, half_life=half_life), loop(300 * half_life, reward=1.0))
    for expected in (20, 25, 27.5):
        assert_allclose(values(model, loop(half_life, reward=3.0), [0]), [expected])


def test_learn_one_copies_a_reused_buffer():
    model, state = LSTD(Identity(2), 0.0), np.zeros(2)
    for step in range(6):
        state[:] = step % 2, 1 - step % 2
        model.learn_one(state, float(step % 2), state)
    assert_allclose(model.estimate().coefficients, [1, 0], atol=1e-12)


def test_importance_ratios_give_the_targets_value():
    estimate = learned(LSTD(Tabular(1), 1.0), rows((0, 1, "T"), (0, 0, "T"), ratio=[1.8, 0.2])).estimate()
    assert_allclose(estimate.value([0]), [0.9])
    assert estimate.diagnostics["effective_samples"] == pytest.approx(4 / (1.8**2 + 0.2**2))


def test_runaway_ratios_cut_the_trace_before_it_overflows():
    model = learned(LSTD(Tabular(1), 0.99, 1.0), loop(3000, ratio=2.0))
    assert np.isfinite(model.A).all()
    assert model.counts["cuts"] > 0


def test_a_duration_discounts_and_zero_is_legal():
    batch = rows((0, 1, 1), (1, 2, 2), (2, 8, "T"), duration=[0, 2, 1])
    assert_allclose(values(LSTD(Tabular(3), 0.5), batch, [0, 1, 2]), [5, 4, 8])


def test_lspi_does_not_bootstrap_through_an_ending():
    assert_allclose(lspi(rows((0, 1, "T"), action=[0]), Tabular(1), 1, 0.9).q([0]), [[1]])


def test_float32_input_is_summed_in_float64():
    state = np.full(100_000, 0.1, np.float32)
    assert_allclose(
        learned(LSTD(Identity(1), 0.0), Transitions(state, state, state)).b, 1e5 * float(state[0]) ** 2, rtol=1e-11
    )


def test_idle_lanes_are_evicted_and_counted():
    model = LSTD(Tabular(2), 0.9, 0.5, lanes=32)
    for start in range(0, 1000, 10):
        model.learn_many(loop(11, trajectory=[-1, *range(start, start + 10)]))
    assert model.counts["lanes"] <= 32
    assert model.counts["evicted"] == 1001 - model.counts["lanes"]
    busy_lane = sum(0.45**age * (100 - age) for age in range(100))
    assert_allclose(model.b[0], 1000 + busy_lane)


def test_boyans_chain():
    estimate = learned(LSTD(Interpolated([12, 8, 4, 0]), 1.0, 0.4), sim.boyan_chain().episodes(20_000, 0)).estimate()
    assert_allclose(estimate.coefficients, [-24, -16, -8, 0], atol=0.1)


@pytest.mark.parametrize(("lam", "fixed_point"), [(0, -0.693224), (1, -0.830053)])
def test_the_long_walks_fixed_point_depends_on_lambda(lam, fixed_point):
    batch = sim.long_walk().episodes(20_000, 0)
    grouped = batch.replace(state=batch.state // 100, next_state=batch.next_state // 100)
    assert_allclose(values(LSTD(Sparse(10, 1), 1.0, lam), grouped, [0]), [fixed_point], atol=0.02)


@pytest.mark.parametrize("lam", [0, 0.5, 1])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_million_states_in_memory_that_follows_the_data(lam, shuffled):
    path = np.random.default_rng(0).permutation(10**6)[:3001] if shuffled else np.arange(3001)
    batch = Transitions(path[:-1], 1.0, path[1:], terminated=np.arange(3000) == 2999)
    model = learned(LSTD(Tabular(10**6), 1.0, lam), batch)
    assert_allclose(model.estimate().value(path), [*range(3000, 0, -1), np.nan], rtol=1e-9)
    assert model.A.nnz < 3000 * 50


def test_a_large_well_mixed_table_solves_iteratively():
    rng = np.random.default_rng(0)
    truth, path = rng.normal(size=20_000), rng.integers(20_000, size=300_001)
    batch = Transitions(path[:-1], truth[path[:-1]] - 0.95 * truth[path[1:]], path[1:])
    assert_allclose(values(LSTD(Tabular(20_000), 0.95), batch, path[:1000]), truth[path[:1000]], atol=1e-9)


def test_a_large_slowly_mixing_table_falls_back_to_a_factorisation():
    rng = np.random.default_rng(0)
    names, truth = rng.permutation(9000), rng.normal(size=9000)
    path = names[np.r_[0:9000, 9000 - 1 : -1 : -1].repeat(2)]
    batch = Transitions(path[:-1], truth[path[:-1]] - 0.999999 * truth[path[1:]], path[1:])
    estimate = learned(LSTD(Tabular(9000), 0.999999), batch).estimate()
    assert_allclose(estimate.value(range(9000)), truth, atol=1e-6)


@pytest.mark.parametrize("build", [LSTD, TD])
def test_a_deep_copy_keeps_its_traces_and_goes_its_own_way(build):
    model = learned(build(Tabular(5), 1.0, 0.5), RIGHTWARD[:2])
    twin = copy.deepcopy(model)
    expected = values(build(Tabular(5), 1.0, 0.5), RIGHTWARD, [2, 3, 4])
    assert_allclose(values(twin, RIGHTWARD[2:], [2, 3, 4]), expected)
    assert_allclose(values(model, RIGHTWARD[2:], [2, 3, 4]), expected)


def test_the_exact_values_of_a_walk_over_a_million_states():
    """Its A is within 1e-11 of singular, which must not be taken for a trap."""
    size = 10**6
    states = np.arange(size).repeat(2)
    following = states + np.tile([-1, 1], size)
    batch = Transitions(states, following == size, following, (following < 0) | (following == size))
    assert_allclose(
        values(LSTD(Tabular(size), 1.0), batch, range(size)), np.arange(1, size + 1) / (size + 1), atol=1e-5
    )
