import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import tdstream
from benchmarks import decisions
from benchmarks.decision_problems import Decisions, drifting, mean_queue_length, queue
from benchmarks.decisions import fitted
from tdstream import LSTD, AverageLSTD, Transitions
from tdstream.errors import ConflictError, NoValueError, SpecError
from tdstream.features import Identity, Polynomial, Sparse, Tabular, Tiles
from tests.service.helpers import learning

QUEUE = queue(20_000, 0)


def path(states, rewards=None, **columns):
    states = np.asarray(states)
    return Transitions(states[:-1], states[:-1] * 1.0 if rewards is None else rewards, states[1:], **columns)


@pytest.mark.parametrize("lam", [0, 0.6])
def test_it_solves_the_equations_that_a_plain_loop_builds(lam):
    batch, a, b, c, z = QUEUE[:3000], np.zeros((11, 11)), np.zeros(11), np.zeros(11), np.zeros(11)
    for state, reward, following, wait in zip(batch.state, batch.reward, batch.next_state, batch.duration, strict=True):
        z = lam * z + np.eye(11)[state]
        a, b, c = a + np.outer(z, np.eye(11)[state] - np.eye(11)[following]), b + z * reward, c + z * wait
    solution = np.linalg.solve(np.block([[a, c[:, None]], [c, 0]]), np.append(b, 0))
    estimate = fitted(model := AverageLSTD(Tabular(11), lam), batch)
    assert_allclose([*estimate.value(np.arange(11)), estimate.gain], solution, rtol=1e-7)
    assert_allclose(model.b, b)


def test_a_cycle_has_its_exact_gain_and_relative_values():
    estimate = fitted(AverageLSTD(Tabular(2)), path([0, 1] * 500 + [0], [6, 0] * 500, duration=[1, 2] * 500))
    assert estimate.gain == pytest.approx(2)
    assert_allclose(estimate.value([0, 1]), [8 / 3, -4 / 3])


@pytest.mark.parametrize(
    "features", [Tabular(11), Tabular(5000), Tiles([0], [10], 4, 4), Sparse(11, 1), Identity(1)], ids=str
)
def test_units_of_time_and_a_fixed_cost_change_only_what_they_should(features, tmp_path):
    plain = fitted(AverageLSTD(features), QUEUE)
    low, high = plain.gain_interval()
    assert low < mean_queue_length() < high < low + 1
    changed = QUEUE.replace(reward=QUEUE.reward + 1000 * QUEUE.duration, duration=QUEUE.duration * 1e-6)
    fitted(AverageLSTD(features), changed).save(tmp_path / "estimate.npz")
    moved = tdstream.load(tmp_path / "estimate.npz")
    assert moved.gain * 1e-6 - 1000 == pytest.approx(plain.gain, rel=1e-5)
    assert_allclose(np.array(moved.gain_interval()) * 1e-6 - 1000, [low, high], atol=0.02)
    assert_allclose(moved.value([0, 5]), plain.value([0, 5]), rtol=1e-4)


def test_features_that_hold_a_constant_unannounced():
    def powers(x):
        return np.hstack([x**0, x, x**2])

    batch = drifting(5000, 0)
    own = fitted(AverageLSTD(Identity(3)), Transitions(powers(batch.state), batch.reward, powers(batch.next_state)))
    usual, states = fitted(AverageLSTD(Polynomial(1, 2)), batch), np.array([[0.0], [3.0]])
    assert_allclose(own.gain_interval(), usual.gain_interval(), rtol=1e-5)
    assert_allclose(own.value(powers(states)), usual.value(states), rtol=1e-5)


def test_signals_weights_and_shards():
    both = QUEUE.replace(reward=np.column_stack([QUEUE.reward, QUEUE.duration * (QUEUE.state == 0)]))
    parts = [AverageLSTD(Tabular(11)) for _ in range(2)]
    for model, part in zip(parts, (both[:5000], both[5000:]), strict=True):
        model.learn_many(part.replace(weight=3))
    low, high = (estimate := sum(parts).estimate()).gain_interval()
    assert estimate.gain[0] == pytest.approx(fitted(AverageLSTD(Tabular(11)), QUEUE).gain)
    assert low[1] < 0.2 / (1 - 0.8**11) < high[1]


def test_forgetting_follows_a_change():
    model = AverageLSTD(Tabular(11), half_life=2000)
    model.learn_many(QUEUE)
    low, high = fitted(model, queue(30_000, 1, arrivals=0.3)).gain_interval()
    assert low < mean_queue_length(0.3) < high < 0.7


def test_ratios_give_another_policys_gain():
    problem, policy = Decisions(ending=0), np.array([[0.0, 1.0]] * 6)
    log = problem.log(20_000, 0)
    low, high = fitted(AverageLSTD(Tabular(6)), problem.towards(policy, log)).gain_interval()
    assert low < problem.gain(policy) < high < low + 0.1
    lacking = fitted(AverageLSTD(Tabular(6)), log.replace(ratio=np.where(log.state == 2, 0.5, 1)))
    assert lacking.gain_interval() == (-np.inf, np.inf)


@pytest.mark.parametrize("features", [Tabular(22), Tiles([0], [21], 2, 22), Sparse(22, 1)], ids=str)
@pytest.mark.parametrize("lam", [0, 0.5])
def test_two_recurrent_classes_have_no_single_gain(features, lam):
    other = queue(5000, 1, arrivals=0.5)
    other = other.replace(state=other.state + 11, next_state=other.next_state + 11, trajectory=1)
    low_states = QUEUE[(QUEUE.state < 9) & (QUEUE.next_state < 9)]
    with pytest.raises(NoValueError, match="no single gain"):
        fitted(AverageLSTD(features, lam), Transitions.concatenate([low_states, other]))


def test_where_a_run_happens_to_stop_is_no_class_and_no_way_out_of_one():
    rng = np.random.default_rng(0)
    estimate = fitted(AverageLSTD(Tabular(9)), path([*rng.integers(2, size=3000), 8, 8, 8]))
    assert estimate.gain == pytest.approx(0.5, abs=0.03)
    assert np.isnan(estimate.value([8])) and "no way from them" in estimate.notes[0]
    runs = path([*rng.integers(2, size=3000), 8]), path(2 + rng.integers(2, size=3000), trajectory=1)
    with pytest.raises(NoValueError, match="2 sets"):
        fitted(AverageLSTD(Tabular(9)), Transitions.concatenate(runs))


def test_states_that_are_left_for_good_do_not_count():
    rng = np.random.default_rng(0)
    runs = [path([*rng.integers(2, size=200), *(2 + rng.integers(2, size=200))], trajectory=n) for n in range(40)]
    low, high = fitted(AverageLSTD(Tabular(4)), Transitions.concatenate(runs)).gain_interval()
    assert 2.45 < low < 2.5 < high < 2.55


def test_too_little_data_gives_no_interval_or_no_gain():
    assert fitted(AverageLSTD(Tabular(11)), QUEUE[:300]).gain_interval() == (-np.inf, np.inf)
    slow = np.repeat([0, 1, 0, 1, 0], 2000)
    estimate = fitted(AverageLSTD(Tabular(2)), path(slow))
    assert estimate.gain_interval() == (-np.inf, np.inf) and "too seldom" in estimate.notes[0]
    for batch, reason in (
        (QUEUE[:0], "no time"),
        (path([0, 1, 2]), "come back"),
        (QUEUE.replace(duration=0), "no time"),
    ):
        with pytest.raises(NoValueError, match=reason):
            fitted(AverageLSTD(Tabular(11)), batch)


def test_what_does_not_apply_is_refused():
    with pytest.raises(NoValueError, match="never ends, and 1 "):
        fitted(AverageLSTD(Tabular(11)), QUEUE.replace(terminated=np.arange(len(QUEUE)) == 7))
    with pytest.raises(NoValueError, match='algorithm = "average"'):
        fitted(LSTD(Tabular(11), 1.0), QUEUE)
    for options in ({"gamma": 0.9}, {"lam": 1}, {"ridge": 1}):
        with pytest.raises(SpecError, match=r"gamma|lambda|ridge"):
            AverageLSTD(Tabular(11), **options)


def test_a_named_state_with_automatic_features():
    batch, rng = drifting(6000, 1), np.random.default_rng(0)
    shift = rng.choice(["day", "night", None], len(batch))
    log = pd.DataFrame({"x": batch.state[:, 0], "shift": shift, "reward": batch.reward + 2 * (shift == "night")})
    spec = {"name": "s", "state": {"x": "number", "shift": "label"}, "models": {"m": {"algorithm": "average"}}}
    estimate = tdstream.fit(spec, log)["m"]
    low, high = estimate.gain_interval()
    assert low < 1 / 0.19 + 2 / 3 < high < low + 2
    assert np.diff(estimate.value({"x": [0, 3], "shift": "day"})) == pytest.approx(9 / 0.19, rel=0.2)
    fleet = log.assign(shift=np.repeat(["day", "night"], 3000), episode=np.arange(6000) // 300)
    with pytest.raises(NoValueError, match="no single gain"):
        tdstream.fit(spec, fleet.assign(reward=batch.reward + 10 * (fleet["shift"] == "night")))


def test_gain_intervals_cover():
    low, high, true = np.array([decisions.queues(3000)(seed) for seed in range(60)]).T
    assert np.mean((low < true) & (true < high)) >= 0.88 and np.mean(high - low) < 1.6


def repairs(a_year, machines):
    """Each costs 100, and the machines are watched for a year."""
    rng = np.random.default_rng(0)
    machine = np.repeat(np.arange(machines), rng.poisson(a_year, machines))
    days, faults = rng.uniform(0, 365, len(machine)), rng.integers(2, size=len(machine))
    return pd.DataFrame({"machine": machine, "time": days, "state": faults, "reward": 100.0}).sort_values("time")


def repair_spec(model=None, **columns):
    columns |= {"trajectory": "machine", "time": "time", "time_unit": "days"}
    return {"name": "m", "states": 3, "models": {"m": model or {"algorithm": "average"}}, "columns": columns}


def test_a_few_events_at_uneven_times_have_no_gain_until_it_is_said_what_came_after():
    log = repairs(5, 1000)
    with pytest.raises(NoValueError, match=r"columns.silence.*last_row"):
        tdstream.fit(repair_spec(), log)
    low, high = tdstream.fit(repair_spec(silence={"every": 7, "states": [2]}), log)["m"].gain_interval()
    assert low < 500 / 365 < high < low + 0.15
    assert not tdstream.fit(repair_spec(last_row="truncated"), log)["m"].notes
    discounted = tdstream.fit(repair_spec({"gamma": 0.99}), log)
    assert discounted["m"].notes == [discounted.summary.caution]


def test_a_running_stream_can_be_told_that_its_log_was_whole_but_not_that_it_had_silence(client, name):
    log, whole = repairs(5, 1000), repair_spec(last_row="truncated")
    tdstream.push(stream := client.create(repair_spec() | {"name": name}), log)
    with learning(client, name):
        with pytest.raises(NoValueError, match="last_row"):
            stream.estimate(fresh=True)
        with pytest.raises(ConflictError, match="would lack their silence"):
            client.update(repair_spec(silence={"every": 7, "states": [2]}) | {"name": name})
        client.update(whole | {"name": name})
        assert stream.estimate(fresh=True).gain == pytest.approx(tdstream.fit(whole, log)["m"].gain)


@pytest.mark.parametrize("lam", [0, 0.95])
def test_with_more_events_the_interval_allows_for_the_time_after_the_last(lam):
    spec = tdstream.load_spec(repair_spec({"algorithm": "average", "lambda": lam}))
    estimate = tdstream.fit(spec, repairs(50, 1000))["m"]
    low, high = estimate.gain_interval()
    assert low < 5000 / 365 < high < low * 1.1
    assert "last row" in estimate.notes[0]


@pytest.mark.parametrize("is_regular", [False, True])
def test_regular_clocks_and_long_trajectories_need_no_allowance(is_regular):
    log = repairs(5, 1000) if is_regular else repairs(3000, 10)
    if is_regular:
        log = log.assign(time=0.1 * log.groupby("machine").cumcount(), reward=log.state * 1.0)
    usual, said = (tdstream.fit(repair_spec(**each), log)["m"] for each in ({}, {"last_row": "truncated"}))
    assert usual.gain_interval() == said.gain_interval()
    assert not usual.notes


def test_a_busy_queue_is_covered_though_most_runs_lack_its_longest_excursions():
    low, high, true = np.array([decisions.busy_queue(seed) for seed in range(150)]).T
    assert np.mean((low <= true) & (true <= high)) >= 0.92
    assert np.isinf(high).mean() < 0.05
