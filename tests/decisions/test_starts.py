"""The start value is right or withheld, however the rows were split."""

import numpy as np
import pytest

from benchmarks.decisions import EPISODES, fitted
from tdstream import LSTD, NoValueError, Transitions
from tdstream.features import Identity, Tabular

START = 0.27 * 10 / 0.19 / (1 - 0.54)


def months_of_members(members=3000, months=6):
    """All start on trial, and a third move on to pay each month. At γ = 0.9 a new one is worth START."""
    rng, plan, ids = np.random.default_rng(0), np.zeros(members, int), np.arange(members)
    for _ in range(months):
        then, left = np.maximum(plan, rng.random(len(ids)) < 1 / 3), rng.random(len(ids)) < 0.1
        yield Transitions(plan, 10.0 * plan, then, left, trajectory=ids)
        plan, ids = then[~left], ids[~left]


MONTHS = list(months_of_members())
WHOLE = Transitions.concatenate(MONTHS)


def learned(rows, features=Tabular(2), gamma=0.9):  # noqa: B008
    model = LSTD(features, gamma)
    model.learn_many(rows)
    return model


def assert_withheld(model):
    with pytest.raises(NoValueError, match="left the same trajectory"):
        model.estimate().start_value()


@pytest.mark.parametrize("order", [range(6), range(5, -1, -1), [3, 0, 5, 1, 4, 2]])
def test_months_that_are_added_in_any_order_and_saved(order, tmp_path):
    total = sum(learned(MONTHS[month]) for month in order)
    total.save(tmp_path / "sum.npz")
    loaded = LSTD.load(tmp_path / "sum.npz")
    assert_withheld(loaded)
    counts = [each.estimate().starts.handovers for each in (total, loaded)]
    assert counts[0] == counts[1] == pytest.approx(len(WHOLE) - 3000, rel=0.2)


def test_months_that_end_with_a_truncation():
    assert_withheld(sum(learned(month.replace(truncated=~month.terminated)) for month in MONTHS))


def test_shards_that_keep_each_trajectory_whole_are_right():
    total = sum(learned(WHOLE[WHOLE.trajectory % 4 == shard]) for shard in range(4))
    value, low, high = total.estimate().start_value()
    assert value == pytest.approx(fitted(LSTD(Tabular(2), 0.9), WHOLE).value([0])[0]) and low < START < high


def test_a_saved_model_goes_on_with_its_trajectories_and_a_copy_does_not(tmp_path):
    model = learned(Transitions.concatenate(MONTHS[:3]))
    model.save(tmp_path / "model.npz")
    loaded, twin = LSTD.load(tmp_path / "model.npz"), model.copy()
    model.end_traces()
    for each in (loaded, twin, model):
        each.learn_many(Transitions.concatenate(MONTHS[3:]))
    assert loaded.estimate().start_value() == pytest.approx(learned(WHOLE).estimate().start_value(), rel=0.02)
    assert_withheld(twin)
    assert_withheld(model)


def test_a_step_that_is_lost_between_the_pieces():
    x = np.random.default_rng(0).normal(1, 1, (6, 500, 1)).cumsum(axis=0)
    steps = [Transitions(x[day], x[day, :, 0], x[day + 1], trajectory=range(500)) for day in (0, 1, 3, 4)]
    assert_withheld(sum(learned(Transitions.concatenate(part), Identity(1), 0.5) for part in (steps[:2], steps[2:])))


def test_a_log_with_no_labels_may_be_cut_in_few_places():
    log = EPISODES.log(10_000, 0)

    def in_pieces(rows):
        return sum(learned(log[start : start + rows], Tabular(6), 1.0) for start in range(0, len(log), rows))

    _, low, high = in_pieces(1000).estimate().start_value()
    assert low < EPISODES.starts @ EPISODES.values() < high
    assert_withheld(in_pieces(100))


@pytest.mark.parametrize("coverage", [{"missed": 3000}, {"aged_out": 3000}, {"unused": 3000}])
def test_a_model_that_did_not_read_the_first_rows(coverage):
    late = learned(Transitions.concatenate(MONTHS[1:])).estimate().replace(coverage=coverage)
    with pytest.raises(NoValueError, match="did not read all"):
        late.start_value()
    one_lane = learned(EPISODES.log(2000, 0), Tabular(6), 1.0).estimate()
    assert one_lane.replace(coverage=coverage).start_value() == pytest.approx(one_lane.start_value(), abs=0.01)


def test_false_starts_that_are_too_few_to_withhold_it_widen_the_interval():
    """One member in a hundred has a second row, in a state worth 100, which another model reads."""
    ids, noise = np.arange(50_000), np.random.default_rng(0).normal(size=50_000)
    goes_on = ids % 100 == 0
    first = Transitions(0 * ids, noise, 1 + 0 * ids, ~goes_on, trajectory=ids)
    second = Transitions(1 + 0 * ids, 100.0, None, True, trajectory=ids)[goes_on]
    _, low, high = (learned(first, gamma=0.1) + learned(second, gamma=0.1)).estimate().start_value()
    assert low < 0.1 < high < 4
