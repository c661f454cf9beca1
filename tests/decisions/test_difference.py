import numpy as np
import pytest
from numpy.testing import assert_allclose

import tdstream
from benchmarks import decisions
from benchmarks.decisions import EPISODES, NEW, OLD, fitted
from tdstream import LSTD, LSTDQ, TD, AverageLSTD, Transitions, difference
from tdstream.errors import InputError, NoValueError
from tdstream.features import Identity, Tabular

LOG = EPISODES.log(10_000, 0)
FIRSTS = LOG.state[np.append(True, LOG.terminated[:-1])]
TRUE = EPISODES.starts @ (EPISODES.values(NEW) - EPISODES.values(OLD))


def by_ratios(policy, features=Tabular(6), log=LOG, **options):  # noqa: B008
    return fitted(LSTD(features, 1.0, **options), EPISODES.towards(policy, log))


def test_pairing_tells_apart_what_separate_intervals_cannot(tmp_path):
    new, old = by_ratios(NEW), by_ratios(OLD)
    assert new.start_value().low < old.start_value().high
    new.save(tmp_path / "new.npz")
    value, low, high = difference(tdstream.load(tmp_path / "new.npz"), old)
    assert 0 < low < TRUE < high
    assert value == pytest.approx(np.mean(new.value(FIRSTS) - old.value(FIRSTS)))
    assert_allclose(difference(old, new), [-value, -high, -low])
    assert_allclose(difference(new, new), 0, atol=1e-8)


def test_the_interval_is_that_of_refitting_without_each_group():
    """With 8 trajectories, each is a group."""
    log = LOG.replace(trajectory=np.arange(len(LOG)) % 8)
    states, weights = [0, 4], [2.0, -0.5]

    def gap(rows):
        return difference(by_ratios(NEW, log=rows), by_ratios(OLD, log=rows), states, weights)

    without = [gap(log[log.trajectory != group]).value for group in range(8)]
    _, low, high = gap(log)
    assert (high - low) / 2 == pytest.approx(2.365 * np.sqrt(7 * np.var(without)), rel=0.1)


@pytest.mark.parametrize(
    "other",
    [
        lambda: by_ratios(OLD, Tabular(500)),  # which has 8 groups, not 32
        lambda: by_ratios(OLD, lam=0.5),
        lambda: fitted(LSTDQ(Tabular(6), 2, 1.0, OLD), LOG),
    ],
)
def test_models_of_different_kinds_pair(other):
    _, low, high = difference(by_ratios(NEW), other(), level=0.99)
    assert 0 < low < TRUE < high < low + 0.3


def test_other_rows_are_refused():
    reward = LOG.reward.copy()
    reward[5000] += 1
    for log in (LOG[:-1], LOG.replace(reward=reward), LOG.replace(state=LOG.state[::-1]), EPISODES.log(10_000, 1)):
        with pytest.raises(InputError, match="did not read the same rows"):
            difference(by_ratios(NEW), by_ratios(OLD, log=log), [0])
    with pytest.raises(InputError, match=r"release 0\.1"):
        difference(*[tdstream.load("tests/fixtures/0.1/estimate-dense.npz")] * 2)
    endless = LOG.replace(terminated=False)
    with pytest.raises(InputError, match="do not compare"):
        difference(fitted(AverageLSTD(Tabular(6)), endless), fitted(LSTD(Tabular(6), 0.9), endless))


def test_the_same_rows_in_another_order_give_a_wider_interval():
    new, shuffled = by_ratios(NEW), by_ratios(OLD, log=LOG[np.random.default_rng(0).permutation(len(LOG))])
    paired, loose = difference(new, by_ratios(OLD), [0]), difference(new, shuffled, [0])
    assert loose.value == pytest.approx(paired.value)
    assert loose.high - loose.low >= np.ptp(new.interval([0])) + np.ptp(shuffled.interval([0])) - 1e-9
    with pytest.raises(NoValueError, match="not known where episodes start"):
        shuffled.start_value()


def test_no_data_and_no_intervals():
    new, old = by_ratios(NEW, Tabular(7)), by_ratios(OLD, Tabular(7))
    assert_allclose(difference(new, old, [0, 6]), [np.nan, -np.inf, np.inf])
    value, *bounds = difference(fitted(LSTD(Tabular(6), 1.0), LOG), fitted(TD(Tabular(6), 1.0, step=0.01), LOG))
    assert abs(value) < 1 and bounds == [-np.inf, np.inf]
    with pytest.raises(NoValueError, match="no start states"):
        LSTD(Tabular(6), 1.0).estimate().start_value()


@pytest.mark.parametrize("name", ["Difference of two policies, by ratios", "The same, over four shards", "Start value"])
def test_intervals_cover(name):
    low, high, true = np.array([decisions.TRIALS[name](seed) for seed in range(30)]).T
    assert np.mean((low < true) & (true < high)) >= 0.85 and np.mean(high - low) < 0.6


def test_what_a_ridge_holds_back_from_both_cancels():
    low, high, true = decisions.TRIALS["LSTDQ on automatic features"](1)
    assert 0 < low < true < high < low + 2


def test_differences_on_tiles_are_bounded_and_no_wider_than_their_errors_ask():
    trial = decisions.TRIALS["LSTDQ on tiles, with the default ridge"]
    low, high, true = np.array([trial(seed) for seed in range(1000, 1060)]).T
    assert np.isfinite(high - low).all() and np.mean((low < true) & (true < high)) >= 0.9
    assert np.mean(high - low) / 2 < 2.7 * np.std((low + high) / 2 - true)  # Student's t for 8 groups is 2.4


def test_lspi_beats_the_logged_policy():
    low, high, true = decisions.improvement(0)
    assert 0 < low < true < high


def test_starts_follow_endings_weights_and_forgetting():
    batch = Transitions([0, 2, 1, 2, 1], [0, 1, 0, 1, 9], [2, 0, 2, 0, 0], [0, 1, 0, 0, 1], [0, 0, 0, 1, 0])
    starts = fitted(LSTD(Tabular(3), 0.5), batch.replace(weight=[4, 4, 1, 1, 1])).starts
    assert dict(zip(starts.states[:, 0], starts.shares, strict=True)) == pytest.approx({0: 2 / 3, 1: 1 / 3})
    changing = Transitions(np.repeat([0, 1], [30_000, 100]), np.repeat([0, 1], [30_000, 100]), None, True)
    assert fitted(LSTD(Tabular(2), 1.0, half_life=100), changing).start_value().value == pytest.approx(0.5)


def test_a_vector_environments_reset_leads_to_the_start():
    rows = [(0, 1, 1, False), (1, 1, 2, True), (2, 0, 0, False)] * 200
    assert fitted(LSTD(Tabular(3), 1.0), Transitions(*zip(*rows, strict=True))).start_value().value == pytest.approx(2)


def test_more_starts_than_the_table_holds():
    """The values are exact, so all of the error comes from which starts were drawn and which were kept."""
    errors = []
    for seed in range(20):
        x = np.random.default_rng(seed).exponential(size=(60_000, 1))
        x[::2] = 5
        value, low, high = fitted(LSTD(Identity(1), 1.0), Transitions(x, x[:, 0], None, True)).start_value()
        errors.append((value - 3) / (high - low) * 4)
        assert high - low < 0.12
    assert 0.3 < np.sqrt(np.mean(np.square(errors))) < 1.4


def test_a_rare_start_with_no_value_widens_the_interval():
    rng = np.random.default_rng(0)
    states, actions = np.append(rng.integers(2, size=2000), [2] * 20), np.append(rng.integers(2, size=2000), [0] * 20)
    batch = Transitions(states, rng.integers(2, size=2020), None, True, action=actions)
    value, low, high = fitted(LSTDQ(Tabular(3), 2, 1.0, [1, 1, 1]), batch).start_value()
    assert 0.4 < low < value < high < 0.6
