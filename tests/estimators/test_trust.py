"""Intervals cover as often as they claim, and held-out error ranks models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks import coverage
from benchmarks.trust_quality import CHOICES, regret
from tdstream import LSTD, TD, Transitions, rank, sim
from tdstream.estimators.ranking import _consensus
from tdstream.features import Fourier, Identity, Polynomial, Tabular, Tiles
from tests.estimators.samples import learned, rows

WALK = sim.random_walk(5)


@pytest.mark.parametrize("kind", coverage.KINDS, ids=lambda kind: kind.name)
def test_95_percent_intervals_cover(kind):
    """With 100 seeds the share itself is known to 2%. `python -m benchmarks.coverage` uses 300."""
    covered, declined, _ = coverage.measure(kind, range(30 if "Zipf" in kind.name else 100))  # which is slow to solve
    assert covered >= 0.89
    if not kind.is_hard:
        assert covered <= 0.99
        assert declined < 0.01


def test_intervals_of_differences_cover():
    covered, weights = [], [1, 0, 0, 0, -1]
    for seed in range(300):
        low, high = (
            learned(LSTD(Tabular(5), 1.0, 0.5), WALK.episodes(200, seed)).estimate().sum_interval(range(5), weights)
        )
        covered.append(low <= WALK.values() @ weights <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_the_interval_of_a_mean_is_students():
    rewards, zeros = np.random.default_rng(0).normal(size=(8, 30)), np.zeros(240, int)
    batch = Transitions(zeros, rewards.T.ravel(), zeros, True, trajectory=np.arange(240) % 8)
    estimate = learned(LSTD(Tabular(1), 1.0), batch).estimate()
    for level in (0.95, 0.5):
        expected = stats.t.interval(level, 7, rewards.mean(), stats.sem(rewards.mean(axis=1)))
        assert_allclose(np.ravel(estimate.interval([0], level)), expected, rtol=1e-3)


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


def test_ranking_usually_picks_a_lambda_within_a_tenth_of_the_best():
    regrets = [regret(CHOICES["λ, with ten groups of 100 states"], 5000, seed) for seed in range(10)]
    assert np.sum(np.array(regrets) <= 1.1) >= 8


def test_the_gaps_between_models_correct_their_consensus_unless_they_are_bias():
    """The second model has the first one's error in the first state, and also shows that error in the second."""
    rng, errors = np.random.default_rng(0), []
    for bias in (0, 100):
        for _ in range(200):
            chance, parts = rng.normal(), rng.normal(size=32) / np.sqrt(32)
            pattern = np.array([[1, 0], [1, 0.1]])
            values = pattern * chance + [[0, 0], [0, bias]]
            truth, _ = _consensus(values, pattern[:, :, None] * parts, np.ones(2))
            errors.append([truth[0], chance, truth[0] - chance])
    fair, biased = np.sqrt(np.square(errors).reshape(2, 200, 3).mean(axis=1))
    assert fair[0] < 0.5 * fair[1]
    assert biased[2] < 1e-3


def test_a_value_that_rests_on_one_way_out_has_a_wide_interval_at_any_lambda():
    moves, rewards = coverage.DORMANT
    for lam in (0.0, 0.8, 1.0):
        estimate, _, truth = coverage.subscriptions(moves, rewards, 1.0, [0] * 100, 12, lam=lam)(1013)
        low, high = estimate.interval([0, 1])
        assert ((low < truth[:2]) & (truth[:2] < high) & np.isfinite(high)).all()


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
    assert score.worse_than_baseline


def test_held_out_returns_span_batches_and_leave_out_unfinished_ones():
    endless = Transitions(np.zeros(4000, int), np.ones((4000, 2)) * [1, 2], np.zeros(4000, int))
    score = learned(LSTD(Tabular(1), 0.9), *(endless[start : start + 7] for start in range(0, 4000, 7))).held_out()
    assert score.samples == 4000 - 43  # 0.9^44 is the first power below 1%
    shortfall = np.sqrt(np.sum((10 * 0.9 ** np.arange(44, 4001)) ** 2) / score.samples)
    assert_allclose(score.error, [shortfall, 2 * shortfall], rtol=1e-6)


def test_no_held_out_error_where_it_would_mislead():
    assert learned(LSTD(Tabular(5), 1.0), WALK.episodes(100, 0).replace(ratio=0.5)).held_out() is None


@pytest.mark.parametrize("build", [LSTD, TD])
def test_held_out_error_on_episodes_that_were_cut_short(build):
    """Runs of three steps from anywhere. The exact values would score the spread of the three-step returns."""
    walk, rng = sim.random_walk(9), np.random.default_rng(0)
    paths = rng.integers(9, size=(10_000, 1)) + np.c_[np.zeros(10_000, int), rng.choice([-1, 1], (10_000, 3)).cumsum(1)]
    inside = np.minimum.accumulate((paths >= 0) & (paths < 9), axis=1)
    live, ends = inside[:, :-1], ~inside[:, 1:]
    columns = (
        paths[:, :-1],
        paths[:, 1:] == 9,
        paths[:, 1:].clip(0, 8),
        ends,
        np.tile([False, False, True], (10_000, 1)),
    )
    batch = Transitions(*(column[live] for column in columns))
    final = np.r_[0, walk.values(), 1][np.take_along_axis(paths, inside.sum(1, keepdims=True).clip(max=3), 1) + 1]
    noise = np.sqrt(np.mean((final - walk.values()[paths[:, :-1].clip(0, 8)])[live] ** 2))
    good, constant = (learned(build(features, 1.0), batch).held_out() for features in (Tabular(9), Polynomial(1, 0)))
    assert good.error == pytest.approx(noise, rel=0.05)
    assert good.bootstrapped > 0.7
    assert constant.error == pytest.approx(good.baseline, rel=0.05)
    assert constant.baseline == pytest.approx(good.baseline)


def test_tds_held_out_error_is_not_fooled_by_memorising():
    rng = np.random.default_rng(0)
    batch = Transitions(rng.integers(300, size=3000), rng.normal(size=3000), None, True)
    score = learned(TD(Tabular(300), 1.0, step=1.0), batch).held_out()
    assert score.error == pytest.approx(2**0.5, rel=0.1)
    assert score.worse_than_baseline


def hopping(seed, count=3000):
    """One long run that stays put half of the time, with a smooth value and noisy rewards."""
    rng = np.random.default_rng(seed)
    moved_at = np.maximum.accumulate(np.arange(count + 1) * (rng.random(count + 1) < 0.5))
    path = rng.random((count + 1, 1))[moved_at]
    return Transitions(path[:-1], np.sin(5 * path[:-1, 0]) + rng.normal(size=count), path[1:])


@pytest.mark.parametrize("rival", [TD(Fourier([0], [1], 8), 0.9), LSTD(Tiles([0], [1], 8, 400), 0.9)])
def test_a_noisy_rival_seldom_comes_first_by_luck(rival):
    winners = []
    for seed in range(8):
        models = {"line": LSTD(Polynomial(1, 1), 0.9), "curve": LSTD(Polynomial(1, 5), 0.9), "rival": rival.copy()}
        winners += [each.best for each in rank({name: learned(model, hopping(seed)) for name, model in models.items()})]
    assert winners.count("curve") == 8


def test_a_ranking_says_which_gaps_are_real():
    batch = sim.long_walk().episodes(2000, 0)
    families = {
        "flat": Polynomial(1, 0),
        "line": Polynomial(1, 1),
        "again": Polynomial(1, 1),
        "halves": Tiles([0], [999], 1, 2),
    }
    [ranking] = rank({name: learned(LSTD(features, 1.0, 0.9), batch) for name, features in families.items()})
    assert (ranking.order, ranking.ties) == (["line", "again", "halves", "flat"], ["again"])
    assert "Its lead over halves, flat is real" in str(ranking)
    [ranking] = rank(
        {"td": learned(TD(Polynomial(1, 1), 1.0), batch), "flat": learned(LSTD(Polynomial(1, 0), 1.0), batch)}
    )
    assert (ranking.best, ranking.ties) == ("td", [])


def test_models_that_saw_different_rows_are_never_ranked():
    batch = WALK.episodes(500, 0)
    others = {
        "fewer": batch[:-1],
        "another log": WALK.episodes(900, 1)[: len(batch)],
        "other rewards": batch.replace(reward=1.0),
    }
    models = {name: learned(LSTD(Tabular(5), 1.0), part) for name, part in (others | {"a": batch}).items()}
    models["other gamma"] = learned(LSTD(Tabular(5), 0.9), batch)
    assert rank(models) == []
    models["b"] = learned(LSTD(Tabular(5), 1.0, 1.0), batch[:100], batch[100:])
    assert [sorted(ranking.order) for ranking in rank(models)] == [["a", "b"]]
