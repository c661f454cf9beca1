"""Where a log stops, or a time limit cuts it, endings count no more than the rows that go on."""

import numpy as np
import pandas as pd
import pytest

import tdstream
from tdstream.errors import ConflictError, InputError
from tests.files.helpers import fitting_spec, read_all, run, spec_of
from tests.files.test_push import MODELS, as_release_0_1_left_it, assert_holds

KEYS = {"trajectory": "customer", "terminated": "left"}
TRUTH = 10 / (1 - 0.9 * 0.75)


def panel(months=3, cohorts=(0,)):
    """Everyone pays 10, and exactly a quarter of each cohort and billing day leaves each month."""
    rows = [
        (f"{cohort}-{day}-{number}", cohort + age, age, f"2024-{cohort + age + 1:02}-{day}", number >= 48 * 0.75**age)
        for cohort in cohorts
        for day in (10, 20)
        for number in range(64)
        for age in range(months - cohort)
        if number < 64 * 0.75**age
    ]
    log = pd.DataFrame(rows, columns=["customer", "month", "age", "date", "left"]).assign(state=0, reward=10.0)
    return log.sort_values("date", kind="stable", ignore_index=True)


def fitted(log, **keys):
    result = tdstream.fit(fitting_spec(1, **KEYS | keys), log)
    return result["m"].value(0)[0], result.summary.endings_held_back


@pytest.mark.parametrize("time", ["date", "month"])
@pytest.mark.parametrize("order", ["date", "customer", "shuffled"])
def test_the_last_period_does_not_inflate_churn(monkeypatch, time, order):
    monkeypatch.setattr("tdstream.files.sources.table._CHUNK_ROWS", 100)
    log = panel(cohorts=(0, 1, 2))
    log = log.sample(frac=1, random_state=0) if order == "shuffled" else log.sort_values(order, kind="stable")
    expected = pytest.approx(TRUTH, rel=1e-4), log.left[log.month == 2].sum()
    assert fitted(log, time=time, time_order="sort") == expected


def test_rows_that_need_a_successor_only_for_their_duration_are_held_back_too():
    log = panel().assign(next_state=0)
    assert fitted(log, time="month", time_unit="months") == (pytest.approx(TRUTH, rel=1e-4), 18)
    assert fitted(log, time="month") == (pytest.approx(TRUTH, rel=1e-4), 0)


@pytest.mark.parametrize("keys", [{}, {"time_limit": 3}, {"trajectory": False}, {"time": "age", "trajectory": False}])
def test_a_time_limit_does_not_inflate_endings(small_chunks, keys):
    log = panel().sort_values(["customer", "age"]).drop(columns="date")
    assert fitted(log.assign(truncated=log.age == 2), **keys) == (pytest.approx(TRUTH, rel=1e-4), 18)


def test_episodes_that_nearly_all_end_at_one_step_keep_their_endings():
    log = panel().assign(left=lambda log: log.left | ((log.month == 2) & (log.index % 6 > 0)))
    batch = read_all(log, spec_of(KEYS | {"time": "month", "last_row": "truncated"}))
    assert batch.terminated.sum() == log.left.sum()


def test_one_period_alone_gives_no_value():
    with pytest.raises(InputError, match="none is seen to go on"):
        fitted(panel(1), time="date")


def test_it_asks_where_nothing_shows_the_edge():
    log = panel(cohorts=(0, 1)).drop(columns="date")
    with pytest.raises(InputError, match=r'126 rows .* by about 32%. Add time = "month"'):
        fitted(log)
    with pytest.raises(InputError, match=r"72 rows .* throughout age: .* such as month"):
        fitted(log, time="age")
    is_cut = (log.month == 2) & ~log.left
    with pytest.raises(InputError, match=r"72 rows .* overstates"):
        fitted(log.assign(truncated=is_cut))
    observed = fitted(log, last_row="truncated")
    for nothing in 0, np.nan:
        assert fitted(log.assign(reward=log.reward.mask(is_cut, nothing))) == observed


def test_fit_says_what_it_held_back(saved):
    spec = 'name = "s"\nstates = 1\n[models.m]\ngamma = 0.9\nfeatures = "tabular"\n[columns]\ntime = "date"\n'
    spec += 'trajectory = "customer"\nterminated = "left"\n'
    assert "\nHeld back 18 endings in" in run("fit", saved(spec, "s.toml"), saved(panel().to_csv())).stdout


@pytest.mark.parametrize("time", ["date", "month"])
@pytest.mark.parametrize("order", ["date", "customer"])
def test_push_sends_each_held_back_ending_once(client, name, time, order):
    stream = client.create(spec_of(KEYS | {"time": time}, name=name, states=1, retain_mb=16, models=MODELS))
    log = panel(5, cohorts=(0, 1, 2))
    log = log[(log.customer != "0-10-0") | ~log.month.isin([1, 2])]  # an open row from before the edge goes on later
    log, sent = log.sort_values(order, kind="stable"), 0
    for month in 1, 2, 2, 3, 4:
        pushed = tdstream.push(stream, log[log.month <= month])
        assert (pushed.skipped, pushed.summary.endings_held_back) == (sent, log.left[log.month == month].sum())
        sent += pushed.sent
    assert_holds(client, stream, log)


def test_endings_that_release_0_1_sent_are_not_sent_again(client, name):
    stream = client.create(spec_of(KEYS | {"time": "date"}, name=name, states=1))
    as_release_0_1_left_it(client, stream, 242, "0dd2585d08fbadb6dc1dc7aa8a60b831")  # its key for panel()
    with pytest.raises(ConflictError, match="earlier push of 242"):
        tdstream.push(stream, panel())
    pushed = tdstream.push(stream, panel(4))
    assert (pushed.skipped, pushed.sent) == (242, 54)
