"""Intervals cover as often as they claim, and held-out error ranks models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.trust_quality import CHOICES, regret
from tdstream import LSTD, TD, Transitions, sim
from tdstream.features import Fourier, Identity, Interpolated, Polynomial, Tabular
from tests.estimators.samples import learned, rows

SEEDS = 300
WALK, BOYAN, ENDLESS = sim.random_walk(5), sim.boyan_chain(), sim.endless_chain()
PROBLEMS = {
    "walk, 32 episodes": (WALK, Tabular(5), lambda seed: WALK.episodes(32, seed)),
    "walk, 1000 episodes": (WALK, Tabular(5), lambda seed: WALK.episodes(1000, seed)),
    "boyan": (BOYAN, Interpolated([12, 8, 4, 0]), lambda seed: BOYAN.episodes(100, seed)),
    "endless": (ENDLESS, Tabular(ENDLESS.states), lambda seed: ENDLESS.path(20_000, seed)),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_95_percent_intervals_cover_90_to_98_percent(name):
    problem, features, sample = PROBLEMS[name]
    states, truth = np.arange(problem.states), problem.values()
    difference = np.r_[1, np.zeros(len(states) - 2), -1]
    covered, bounded, difference_covered = [], [], []
    for seed in range(SEEDS):
        estimate = learned(LSTD(features, problem.gamma, 0.5), sample(seed)).estimate()
        low, high = estimate.interval(states)
        covered.append((low <= truth) & (truth <= high))
        bounded.append(np.isfinite(high))
        low, high = estimate.sum_interval(states, difference)
        difference_covered.append(low <= truth @ difference <= high)
    print(f"{name}: {np.mean(covered):.3f} of values, {np.mean(difference_covered):.3f} of differences")
    assert np.mean(bounded) > 0.97
    assert 0.90 <= np.mean(covered) <= 0.98
    assert 0.90 <= np.mean(difference_covered) <= 0.98


def test_the_interval_of_a_mean_is_students():
    rewards = np.random.default_rng(0).normal(size=16)
    estimate = learned(LSTD(Tabular(1), 1.0), Transitions([0] * 16, rewards, [0] * 16, True)).estimate()
    for level in (0.95, 0.5):
        expected = stats.t.interval(level, 15, rewards.mean(), stats.sem(rewards))
        assert_allclose(np.ravel(estimate.interval([0], level)), expected, rtol=1e-4)


def test_a_large_table_has_the_intervals_of_a_small_one():
    batch = WALK.episodes(400, 0)
    small, large = (learned(LSTD(Tabular(size), 1.0, 0.5), batch).estimate() for size in (1000, 3000))
    assert_allclose(large.interval(range(6)), small.interval(range(6)))
    assert np.isfinite(large.interval(range(5))).all()


@pytest.mark.parametrize(
    ("features", "batch", "state"),
    [
        (Tabular(5), WALK.episodes(7, 0), 2),
        (Tabular(2), rows(*[(0, reward, "T") for reward in range(99)], (1, 3, "T"), (1, 4, "T")), 1),
        (Tabular(1), rows(*[(0, 0, "T")] * 40), 0),
        (
            Identity(30),
            Transitions(np.random.default_rng(0).normal(size=(20, 30)), range(20), [0] * 20, True),
            np.ones(30),
        ),
    ],
    ids=["few episodes", "a rare state", "no reward yet", "more features than rows"],
)
def test_too_little_data_gives_an_unbounded_interval(features, batch, state):
    assert_allclose(learned(LSTD(features, 1.0), batch).estimate().interval([state]), [[-np.inf], [np.inf]])


def test_intervals_follow_the_memory_budget_unless_told():
    kept = [
        LSTD(Tabular(size), 0.9, intervals=wanted)
        for size, wanted in ((5, None), (5, False), (10**5, None), (10**5, True))
    ]
    assert [learned(model, WALK.episodes(20, 0)).estimate().has_intervals for model in kept] == [
        True,
        False,
        False,
        True,
    ]


def test_held_out_error_usually_picks_a_lambda_within_a_tenth_of_the_best():
    regrets = [regret(CHOICES["λ, with ten groups of 100 states"], 5000, seed) for seed in range(10)]
    assert np.sum(np.array(regrets) <= 1.1) >= 8


def test_held_out_error_ranks_features_that_are_too_poor_or_too_rich_last():
    batch = sim.long_walk().episodes(300, 0)
    families = Fourier([0], [999], 3), Polynomial(1, 0), Tabular(1000)
    good, poor, rich = (learned(LSTD(features, 1.0, 1.0), batch).held_out() for features in families)
    assert (good.baseline, good.samples) == (rich.baseline, rich.samples)
    assert good.error < rich.error < poor.error
    assert poor.error == pytest.approx(poor.baseline, rel=0.01)


def test_held_out_error_is_not_fooled_by_a_model_that_memorises():
    rng = np.random.default_rng(0)
    batch = Transitions(rng.normal(size=(200, 100)), rng.normal(size=200), np.zeros((200, 100)), True)
    score = learned(LSTD(Identity(100), 1.0), batch).held_out()
    assert score.error > 1.2 * score.baseline


def test_held_out_returns_span_batches_and_leave_out_unfinished_ones():
    endless = Transitions(np.zeros(4000, int), np.ones((4000, 2)) * [1, 2], np.zeros(4000, int))
    score = learned(LSTD(Tabular(1), 0.9), *(endless[start : start + 7] for start in range(0, 4000, 7))).held_out()
    assert score.samples == 4000 - 43  # 0.9^44 is the first power below 1%
    shortfall = np.sqrt(np.sum((10 * 0.9 ** np.arange(44, 4001)) ** 2) / score.samples)
    assert_allclose(score.error, [shortfall, 2 * shortfall], rtol=1e-6)


def test_no_held_out_error_where_it_would_mislead():
    batch = WALK.episodes(100, 0)
    assert learned(TD(Tabular(5), 1.0), batch).held_out() is None
    assert learned(LSTD(Tabular(5), 1.0), batch.replace(ratio=0.5)).held_out() is None
    assert learned(LSTD(Tabular(5), 1.0), WALK.episodes(500, 0, time_limit=4)).held_out() is None
