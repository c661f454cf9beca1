"""Where the rows of the automatic model's sample end, and what lies beyond."""

import numpy as np
import pytest

import tdstream

GAMMA = 0.9


def fitted(state, following, reward, terminated, **more):
    kinds = {name: "label" if column.dtype.kind == "U" else "number" for name, column in state.items()}
    spec = {"name": "s", "state": kinds, "models": {"m": {"gamma": GAMMA}}}
    log = state | {f"next_{name}": column for name, column in following.items()} | more
    spec |= {"columns": {"weight": "weight"}} if "weight" in more else {}
    return tdstream.fit(spec, log | {"reward": reward, "terminated": terminated})["m"]


@pytest.mark.parametrize("renewals", [[11], [11, 23]])
def test_a_tenure_that_the_log_cuts_off(renewals):
    rng, churn, worth = np.random.default_rng(0), np.full(300, 0.03), np.zeros(301)
    churn[renewals] = 0.33
    for month in reversed(range(300)):
        worth[month] = 15 + GAMMA * (1 - churn[month]) * worth[month + 1]
    leaves = rng.random((1000, 24)) < churn[:24]
    member, month = np.nonzero(leaves.cumsum(axis=1) - leaves == 0)
    usage = rng.normal(size=(1000, 25))
    states = [{"month": month + ahead, "usage": usage[member, month + ahead]} for ahead in (0, 1)]
    estimate = fitted(*states, rng.normal(15, 2, len(month)), leaves[member, month], trajectory=member)
    asked = {"month": np.arange(24), "usage": 0}
    low, high = estimate.interval(asked)
    assert np.mean((low <= worth[:24]) & (worth[:24] <= high)) > 0.9
    assert len(renewals) > 1 or estimate.value(asked) == pytest.approx(worth[:24], rel=0.12)
    assert estimate.unsupported(asked)[0] < 0.1 < estimate.unsupported(asked)[-1] < 0.5


@pytest.mark.parametrize("beyond", [{"plan": "closed"}, {"x": -50}, {"x": np.nan}])
def test_steps_to_a_state_with_no_rows_widen_the_states_before_it(beyond):
    rng = np.random.default_rng(0)
    state, leaves = {"plan": rng.choice(["a", "b"], 4000), "x": rng.random(4000)}, rng.random(4000) < 0.1
    following = state | {name: np.where(leaves, value, state[name]) for name, value in beyond.items()}
    estimate = fitted(state, following, rng.normal(10, 1, 4000), rng.random(4000) < 0.1)
    usual, stays = {"plan": "a", "x": 0.5}, GAMMA * 0.9 * 0.9
    low, high = estimate.interval(usual)
    assert low < 10 / (1 - stays) < 10 / (1 - GAMMA * 0.9) < high  # whether it is an ending, or like the others
    assert estimate.unsupported(usual) == pytest.approx([GAMMA * 0.9 * 0.1 / (1 - stays)], abs=0.06)
    assert np.isinf(estimate.interval(usual | beyond)).all()


def test_a_column_that_has_not_mattered_is_not_trusted_where_it_never_was():
    rng = np.random.default_rng(0)
    state = {"x": rng.normal(size=3000), "age": rng.integers(18, 80, 3000)}
    estimate = fitted(state, state, rng.normal(10 * state["x"]), np.ones(3000, bool))
    assert list(estimate.unsupported({"x": 0, "age": [40, 120, -999, None]})) == [0, 1, 1, 1]


def test_the_dearest_of_a_few_prices_is_no_placeholder():
    rng = np.random.default_rng(0)
    state = {"price": rng.choice([5, 9.99, 19.99, 49, 199], 2000), "x": rng.normal(size=2000)}
    estimate = fitted(state, state, rng.normal(state["price"]), np.ones(2000, bool))
    assert estimate.value({"price": 199, "x": 0}) == pytest.approx([199], abs=0.5)
    assert estimate.unsupported({"price": None, "x": 0}) == 1


def test_rows_of_no_weight_are_no_data():
    rng = np.random.default_rng(0)
    state = {"x": rng.uniform(0, 10, 3000)}
    counts = abs(state["x"] - 5) > 1
    estimate = fitted(state, state, rng.normal(1e6 * ~counts), np.ones(3000, bool), weight=1.0 * counts)
    low, high = estimate.interval({"x": [2, 5]})
    assert (-0.5 < low[0] < 0 < high[0] < 0.5, high[1]) == (True, np.inf)


def test_a_small_cluster_beyond_a_gap_gets_its_own_level():
    rng = np.random.default_rng(0)
    size = np.append(rng.uniform(0, 10, 10_000), rng.uniform(12, 15, 60))
    state = {"size": size, "x": rng.normal(size=len(size))}
    estimate = fitted(state, state, rng.normal(0.2 * size + 6 * (size > 11), 2), np.ones(len(size), bool))
    assert estimate.value({"size": [9.8, 12.2], "x": 0}) == pytest.approx([1.96, 8.44], abs=1)


def test_one_stray_row_leaves_a_total_bounded():
    rng = np.random.default_rng(0)
    x = np.append(rng.random(2999), 1.8)
    log = {"x": x, "next_x": x, "reward": rng.normal(x), "terminated": rng.random(3000) < 0.5, "shop": x > 0.5}
    spec = {"name": "s", "state": {"x": "number"}, "models": {"m": {"gamma": GAMMA}}}
    estimate = tdstream.fit(spec, log)["m"]
    assert estimate.unsupported({"x": 1.8}) == 1
    assert np.isfinite(np.asarray(tdstream.credit(estimate, log, spec, by="shop")["high"])).all()


def followed(rng, state, step, months):
    """The log of customers who are each watched for some `months`."""
    ids, parts = np.arange(len(months)), []
    for month in range(months.max()):
        reward, following, ends = step(state)
        parts.append(state | {f"next_{name}": column for name, column in following.items()})
        parts[-1] |= {"reward": 1.0 * reward, "terminated": ends, "trajectory": ids}
        stays = ~ends & (months[ids] > month + 1)
        ids, state = ids[stays], {name: column[stays] for name, column in following.items()}
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def error_and_coverage(log, names, gamma, worth):
    """The first is a share of the true values' standard deviation."""
    spec = {"name": "s", "state": dict.fromkeys(names, "number"), "models": {"m": {"gamma": gamma}}}
    estimate, asked = tdstream.fit(spec, log)["m"], {name: log[name][::20] for name in names}
    truth, (low, high) = worth(**asked), estimate.interval(asked)
    error = np.sqrt(np.square(estimate.value(asked) - truth).mean()) / truth.std()
    return error, np.mean((low <= truth) & (truth <= high)), estimate


@pytest.mark.parametrize(("period", "due", "way"), [(12, 11, 1), (7, 2, 1), (12, 5, -1)])
def test_a_fee_that_recurs_with_a_counter(period, due, way):
    rng = np.random.default_rng(period + due)

    def step(state):
        is_due = state["month"] % period == due
        leaves = is_due & (rng.random(len(is_due)) < 0.25)
        return 100 * state["seats"] * (is_due & ~leaves), state | {"month": state["month"] + way}, leaves

    def worth(month, seats):
        return 75 * seats * 0.98 ** (way * (due - month) % period) / (1 - 0.75 * 0.98**period)

    start = {"month": rng.integers(20, 68, 2000), "seats": rng.integers(1, 20, 2000)}
    error, covered, estimate = error_and_coverage(followed(rng, start, step, np.full(2000, 12)), start, 0.98, worth)
    assert error < 0.2 and covered > 0.9
    assert any(f"mod {period}" in name for name in estimate.coefficient_names)


def test_two_jackpots_or_a_trend_make_no_period():
    rng, month = np.random.default_rng(0), np.tile(np.arange(60), 200)
    reward = rng.normal(10 * np.exp(-month / 9), 1) + 500 * np.isin(np.arange(len(month)), [10, 90])
    estimate = fitted({"month": month}, {"month": month + 1}, reward, month == 59)
    assert estimate.design["kind"] == "automatic" and not any("mod" in name for name in estimate.coefficient_names)


def test_the_few_oldest_customers_do_not_decide_what_all_are_worth():
    def step(state):
        return state["fee"], state | {"month": state["month"] + 1}, rng.random(len(state["fee"])) < 0.04

    errors = []
    for rng in map(np.random.default_rng, range(4)):
        start = {"month": np.zeros(3000), "fee": rng.uniform(10, 50, 3000)}
        log = followed(rng, start, step, rng.integers(1, 37, 3000))
        errors.append(error_and_coverage(log, start, 1, lambda month, fee: fee / 0.04)[0])
    assert np.mean(errors) < 0.2 and max(errors) < 0.35


@pytest.mark.parametrize("seed", range(3))
def test_loans_are_worth_a_multiple_of_their_instalment(seed):
    rng = np.random.default_rng(seed)

    def step(state):
        fails = rng.random(len(state["left"])) < 0.006
        return state["pay"] * ~fails, state | {"left": state["left"] - 1}, fails | (state["left"] == 1)

    start = {"left": rng.choice([12, 24, 36, 60], 3000), "pay": rng.lognormal(5, 0.6, 3000).round()}
    log = followed(rng, start, step, rng.integers(1, 25, 3000))
    error, covered, estimate = error_and_coverage(log, start, 1, lambda left, pay: pay * (1 - 0.994**left) * 994 / 6)
    assert error < 0.25 and covered > 0.85 and estimate.design["size"] == "pay"
    assert tdstream.Estimate.from_bytes(estimate.to_bytes()).value(start) == pytest.approx(estimate.value(start))


@pytest.mark.parametrize(
    ("pays", "step", "period"),
    [
        (lambda count: 8.0 * (count % 7 >= 5), 86_400, "6.048e+05"),
        (lambda count: 5 * np.sin(count * np.pi / 48), 0.25, "24"),
        (lambda count: 40.0 * (count**2 % 61 == 1) * (count % 3 > 0) + 9.0 * (count % 61 < 9), 1, None),
    ],
)
def test_a_pattern_in_the_time_of_one_long_run(pays, step, period):
    rng, count, ahead = np.random.default_rng(0), np.arange(6000), np.arange(200)
    times = ({"clock": step * (count + later)} for later in (0, 1))
    estimate = fitted(*times, rng.normal(pays(count)), np.zeros(len(count), bool))
    asked = rng.choice(count, 500)
    truth, (low, high) = pays(asked[:, None] + ahead) @ GAMMA**ahead, estimate.interval({"clock": step * asked})
    assert np.isfinite(high).all() and np.mean((low <= truth) & (truth <= high)) > 0.85
    if period:
        assert f"phase of clock mod {period}" in estimate.coefficient_names
        assert np.std(estimate.value({"clock": step * asked}) - truth) < 0.1 * truth.std()


@pytest.mark.parametrize("churn", [0.7 / np.arange(3, 2003), (0.002 + (np.arange(2000) / 100) ** 3).clip(max=1)])
def test_intervals_allow_for_a_trend_that_goes_on_past_the_log(churn):
    rng, worth = np.random.default_rng(0), np.zeros(2001)
    for month in reversed(range(2000)):
        worth[month] = 1 + 0.99 * (1 - churn[month]) * worth[month + 1]

    def step(state):
        return (
            state["fee"],
            state | {"month": state["month"] + 1},
            rng.random(len(state["fee"])) < churn[state["month"]],
        )

    start = {"month": np.zeros(5000, int), "fee": rng.uniform(10, 30, 5000)}
    log = followed(rng, start, step, np.full(5000, 24))
    assert error_and_coverage(log, start, 0.99, lambda month, fee: fee * worth[month])[1] > 0.9


def test_with_no_noise_the_intervals_hold_the_features_own_error():
    rng = np.random.default_rng(0)

    def step(state):
        fails = state["wear"] + state["rate"] > 1
        return 10 - 100 * fails, state | {"wear": state["wear"] + state["rate"]}, fails

    def worth(wear, rate):
        steps = np.floor((1 - wear) / rate)
        return 10 * (1 - 0.95 ** (steps + 1)) / 0.05 - 100 * 0.95**steps

    start = {"wear": np.zeros(1000), "rate": rng.uniform(0.01, 0.05, 1000)}
    error, covered, _ = error_and_coverage(followed(rng, start, step, np.full(1000, 101)), start, 0.95, worth)
    assert error < 0.1 and covered > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_relative_values_do_not_lean_on_a_clock(seed):
    rng, day, x = np.random.default_rng(seed), np.arange(10_000), np.zeros(10_001)
    for each in day:
        x[each + 1] = 0.8 * x[each] + rng.normal()
    spec = {"name": "s", "state": {"day": "number", "x": "number"}, "models": {"m": {"algorithm": "average"}}}
    log = {"day": day, "x": x[:-1], "next_day": day + 1, "next_x": x[1:], "reward": rng.normal(10 + x[:-1])}
    errors = tdstream.fit(spec, log)["m"].value({"day": day, "x": x[:-1]}) - x[:-1] / 0.2
    assert errors.std() < 1


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_number_that_never_varies_beside_many_labels():
    rng = np.random.default_rng(0)
    state = {"shop": rng.integers(90, size=4000).astype(str), "fee": np.ones(4000), "x": rng.random(4000)}
    estimate = fitted(state, state, rng.normal(10, 1, 4000), rng.random(4000) < 0.5)
    low, high = estimate.interval({"shop": "7", "fee": 1, "x": 0.5})
    assert 14 < low < 10 / 0.55 < high < 22


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_log_in_which_no_row_has_weight_gives_no_value():
    state = {"x": np.linspace(0, 1, 300)}
    estimate = fitted(state, state, state["x"], np.ones(300, bool), weight=np.zeros(300))
    assert np.isnan(estimate.value({"x": 0.5})).all()
