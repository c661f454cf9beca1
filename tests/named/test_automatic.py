"""The automatic model, against true values."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import tdstream
from tdstream import InputError, SpecError, Transitions, sim
from tdstream.estimators.design.folds import Folds
from tdstream.estimators.design.sample import Sample
from tdstream.features.automatic import Basis

GAMMA, KEEP = 0.9, 0.8
STATE = {"level": "number", "idle": "number", "plan": ["free", "paid"]}


def spec_with(state, gamma=GAMMA, **model):
    return tdstream.load_spec({"name": "s", "state": state, "models": {"m": {"gamma": gamma, **model}}})


def learned(spec, batch):
    model = spec.build("m")
    model.learn_many(batch)
    return model


def fitted(state, batch, **model):
    return learned(spec_with(state, **model).designed("m", batch), batch).estimate()


def paths(rng, lanes, steps):
    """Standard normal, and each step keeps KEEP of the last."""
    x = rng.normal(size=(steps + 1, lanes))
    for step in range(steps):
        x[step + 1] = KEEP * x[step] + np.sqrt(1 - KEEP**2) * x[step + 1]
    return x


def members(seed, lanes=400, steps=20):
    """All are still active. A paid plan earns x² a step, and an unknown `idle` earns 1."""
    rng = np.random.default_rng(seed)
    x, paid = paths(rng, lanes, steps), rng.random(lanes) < 0.5
    idle = np.where(rng.random(lanes) < 0.2, np.nan, rng.normal(size=lanes))

    def states(x):
        fixed = {"idle": idle, "plan": np.where(paid, "paid", "free")}
        return {"level": 101_300 + 20 * x.ravel()} | {name: np.tile(each, steps) for name, each in fixed.items()}

    reward = paid * x[:-1] ** 2 + np.isnan(idle) + 0.3 * rng.normal(size=(steps, lanes))
    batch = Transitions(states(x[:-1]), reward.ravel(), states(x[1:]), trajectory=np.tile(range(lanes), steps))
    truth = (np.isnan(idle) + 1.0 * paid) / (1 - GAMMA) + paid * (x[:-1] ** 2 - 1) / (1 - GAMMA * KEEP**2)
    return batch, truth.ravel()


@pytest.fixture(scope="module")
def designed():
    return spec_with(STATE).designed("m", members(0)[0])


@pytest.fixture(scope="module")
def estimate(designed):
    return learned(designed, members(0)[0]).estimate()


def test_it_finds_the_true_values_of_unfinished_trajectories_and_says_what_matters(estimate):
    batch, truth = members(1, lanes=100, steps=5)
    low, high = estimate.interval(batch.state)
    assert np.sqrt(np.mean((estimate.value(batch.state) - truth) ** 2)) < 0.1 * truth.std()
    assert np.mean((low <= truth) & (truth <= high)) > 0.85
    assert np.median(high - low) < 0.5 * truth.std()
    assert next(iter(estimate.design["columns"])) == "plan"
    assert estimate.design["lambda"] == 0
    assert len(set(estimate.coefficient_names)) == len(estimate.coefficients)


def test_held_out_error_and_the_range_allow_for_gaps(designed, estimate):
    score = learned(designed, members(0)[0]).held_out()
    assert score.error < 0.7 * score.baseline
    assert np.isfinite(estimate.state_range).all()


def test_it_is_deterministic_and_its_statistics_add(designed, estimate):
    batch = members(0)[0]
    assert spec_with(STATE).designed("m", batch).design_of("m") == designed.design_of("m")
    again = spec_with(STATE).with_design("m", json.loads(json.dumps(designed.design_of("m"))))
    total = learned(designed, batch[batch.trajectory < 150]) + learned(again, batch[batch.trajectory >= 150])
    assert total.estimate().value(batch.state[:50]) == pytest.approx(estimate.value(batch.state[:50]), abs=1e-5)


def test_a_saved_estimate_answers_without_numba(estimate, tmp_path):
    estimate.save(tmp_path / "e.npz")
    state = {"plan": "paid", "idle": None, "level": 101_310}
    code = "import sys, tdstream; sys.modules['numba'] = sys.modules['scipy'] = None\n"
    code += f"e = tdstream.load(sys.argv[1]); print(e.value({state})[0], e.interval({state})[1][0])"
    words = subprocess.run([sys.executable, "-c", code, tmp_path / "e.npz"], capture_output=True, check=True).stdout
    assert list(map(float, words.split())) == pytest.approx([estimate.value(state)[0], estimate.interval(state)[1][0]])


def test_far_from_the_data_it_is_not_confident(estimate):
    state = {"plan": "paid", "idle": 0, "level": 101_300 + 20 * 9}
    low, high = estimate.interval(state)
    assert low <= 1 / (1 - GAMMA) + 80 / (1 - GAMMA * KEEP**2) <= high or np.isnan(estimate.value(state))
    assert estimate.unsupported(state) > 0.1


def test_noisy_readings_get_a_high_lambda():
    rng = np.random.default_rng(0)
    x = paths(rng, 100, 100)
    seen = x + rng.normal(size=x.shape)
    batch = Transitions(
        {"x": seen[:-1].ravel()}, x[:-1].ravel(), {"x": seen[1:].ravel()}, trajectory=np.tile(range(100), 100)
    )
    estimate = fitted({"x": "number"}, batch)
    assert estimate.design["lambda"] >= 0.9
    assert np.diff(estimate.value({"x": [-1, 1]})) == pytest.approx(1 / (1 - GAMMA * KEEP), rel=0.15)


def test_labels_by_the_thousand_and_a_new_one():
    rng = np.random.default_rng(0)
    worth, shops = rng.normal(50, 10, 1500), rng.integers(1500, size=15_000)
    names = np.array([f"shop {number}" for number in range(1500)], object)
    estimate = fitted({"shop": "label"}, Transitions({"shop": names[shops]}, rng.normal(worth[shops], 3), None, True))
    low, high = estimate.interval({"shop": names})
    assert np.sqrt(np.mean((estimate.value({"shop": names}) - worth) ** 2)) < 1.5
    assert np.mean((low <= worth) & (worth <= high)) > 0.85
    low, high = estimate.interval({"shop": "new"})
    assert estimate.value({"shop": "new"}) == pytest.approx([50], abs=2)
    assert estimate.unsupported({"shop": "new"}) == 1
    assert low < 35 and high > 65


def test_a_few_columns_among_many_that_matter_only_together():
    x = np.random.default_rng(0).normal(size=(4000, 30))
    estimate = fitted({"v": {"size": 30}}, Transitions({"v": x}, x[:, 3] * x[:, 17] + x[::-1, 0] / 3, None, True))
    assert set(list(estimate.design["columns"])[:2]) == {"v[3]", "v[17]"}
    assert np.std(estimate.value({"v": x}) - x[:, 3] * x[:, 17]) < 0.1


def _three_together(x):
    return x[..., 0], x[..., 1] * x[..., 2] * x[..., 3], KEEP**3


def _mixed_into_all(x):
    one, other = np.moveaxis(x @ np.linalg.qr(np.random.default_rng(1).normal(size=(x.shape[-1], 2)))[0], -1, 0)
    return one, other**2 - 1, KEEP**2


@pytest.mark.parametrize(("terms", "width"), [(_three_together, 60), (_mixed_into_all, 40)])
def test_what_no_single_sensor_shows_is_found_and_covered(terms, width):
    rng = np.random.default_rng(0)
    x = paths(rng, 150 * width, 100).reshape(101, 150, width)
    raw = ((x + rng.uniform(-30, 30, width)) * 10 ** rng.uniform(-2, 4, width)).reshape(-1, width)
    plain, hidden, keep = terms(x[:-1])
    reward, lanes = rng.normal(0.5 * plain + hidden, 0.3).ravel(), np.tile(range(150), 100)
    batch = Transitions({"v": raw[:-150]}, reward, {"v": raw[150:]}, trajectory=lanes)
    estimate, some = fitted({"v": {"size": width}}, batch), {"v": raw[:-150:7]}
    hidden = hidden.ravel()[::7] / (1 - GAMMA * keep)
    truth, (low, high) = 0.5 * plain.ravel()[::7] / (1 - GAMMA * KEEP) + hidden, estimate.interval(some)
    assert np.std(estimate.value(some) - truth) < 0.6 * hidden.std()
    assert np.mean((low <= truth) & (truth <= high)) > 0.85


@pytest.mark.parametrize("seed", range(4))
def test_intervals_allow_for_what_labels_add_that_the_noise_hides(seed):
    rng = np.random.default_rng(seed)
    worth, shops, x = rng.normal(0, 0.2, 1500), rng.integers(1500, size=3000), rng.normal(size=3000)
    states, truth = {"shop": np.char.mod("shop %d", shops), "x": x}, x + worth[shops]
    estimate = fitted({"shop": "label", "x": "number"}, Transitions(states, rng.normal(truth), None, True))
    low, high = estimate.interval(states)
    assert np.mean((low <= truth) & (truth <= high)) > 0.85
    assert np.median(high - low) < 2


@pytest.mark.parametrize("state", [{"room": "label"}, {"room": "number"}])
def test_a_small_discrete_state_gets_the_exact_table(state):
    walk = sim.random_walk(5).episodes(300, seed=0)
    named = walk.replace(state={"room": walk.state}, next_state={"room": walk.next_state})
    exact = tdstream.LSTD(tdstream.features.Tabular(5), 1.0)
    exact.learn_many(walk)
    estimate = fitted(state, named, gamma=1.0)
    assert estimate.design["kind"] == "table"
    assert estimate.value({"room": range(5)}) == pytest.approx(exact.estimate().value(range(5)))


def test_policy_iteration_balances_the_pendulum():
    pendulum = sim.Pendulum()
    policy = tdstream.lspi(pendulum.episodes(500, 0), "auto", actions=3, gamma=pendulum.gamma)
    assert pendulum.steps_balanced(policy.greedy, seed=1) > 2850


def test_no_action_is_chosen_or_valued_where_it_was_never_taken():
    rng = np.random.default_rng(0)
    wear = rng.uniform(0, 20, 3000)
    repairs = (wear > 8) & (rng.random(3000) < 0.5)  # they look ever better towards low wear, where none was tried
    batch = Transitions({"wear": wear}, rng.normal(repairs * (14 - wear)), None, True, action=1 * repairs)
    policy = tdstream.lspi(batch, "auto", actions=2, gamma=0.9)
    assert list(policy.greedy({"wear": [2, 7.5, 10, 18]})) == [0, 0, 1, 0]
    assert np.isnan(policy.q({"wear": [2, 10]})).tolist() == [[False, True], [False, False]]
    model = tdstream.LSTDQ(
        policy.features, 2, 0.9, lambda states: np.ones(len(states["wear"]), int), schema=policy.schema
    )
    model.learn_many(batch.replace(next_state={"wear": wear - 12 * (wear > 15)}, terminated=wear <= 15))
    assert model.estimate().unsupported({"wear": [2, 11, 18]}) == pytest.approx([1, 0, 0.9], abs=0.2)


def _codes(rng, rows):
    code = rng.integers(200, size=rows)
    return {"code": 1000 + code}, np.random.default_rng(1).normal(size=200)[code]


def _routes(rng, rows):
    start, end = rng.integers(15, size=(2, rows))
    names = np.array(list("abcdefghijklmno"), object)
    return {"start": names[start], "end": names[end]}, np.random.default_rng(1).normal(size=(15, 15))[start, end]


def _parity(rng, rows):
    flags = rng.integers(2, size=(8, rows))
    return dict(zip("abcdefgh", flags, strict=True)), 2.0 * (flags[:3].sum(axis=0) % 2)


def _placeholders(rng, rows):
    x, is_unknown = rng.random(rows), rng.random(rows) < 0.05
    return {"x": np.where(is_unknown, -999, x)}, np.where(is_unknown, 2, np.sin(6 * x))


@pytest.mark.parametrize("make", [_codes, _routes, _parity, _placeholders])
def test_values_that_are_not_smooth_in_the_columns(make):
    rng = np.random.default_rng(0)
    states, truth = make(rng, 6000)
    states["noise"] = rng.normal(size=6000)
    kinds = {name: "label" if column.dtype == object else "number" for name, column in states.items()}
    estimate = fitted(kinds, Transitions(states, rng.normal(truth, 0.5), None, True))
    low, high = estimate.interval(states)
    assert np.std(estimate.value(states) - truth) < 0.15
    assert np.mean((low <= truth) & (truth <= high)) > 0.85


def test_the_value_of_a_label_reaches_those_that_lead_to_it():
    rng, pages = np.random.default_rng(0), 120
    names, pay = np.array([f"page {number}" for number in range(pages)], object), rng.normal(size=pages)
    here, noise = rng.integers(pages, size=6000), rng.normal(size=(2, 6000))
    states = {"page": names[here], "noise": noise[0]}, {"page": names[(here + 1) % pages], "noise": noise[1]}
    estimate = fitted(
        {"page": "label", "noise": "number"}, Transitions(states[0], rng.normal(pay[here], 0.3), states[1])
    )
    truth = np.linalg.solve(np.eye(pages) - GAMMA * np.roll(np.eye(pages), 1, axis=1), pay)
    assert np.std(estimate.value({"page": names, "noise": 0}) - truth) < 0.15 * truth.std()


def test_a_number_in_a_column_that_was_always_missing_is_not_trusted():
    x = np.random.default_rng(0).normal(5, 1, 300)
    estimate = fitted({"x": "number", "never": "number"}, Transitions({"x": x, "never": np.nan}, x, None, True))
    assert estimate.value({"x": 5, "never": [None, 0]}) == pytest.approx([5, 5], abs=0.01)
    assert list(estimate.unsupported({"x": 5, "never": [None, 0]})) == [0, 1]


def turn_up(states):
    return np.where(states["x"] > 0, "up", "down")


def test_a_policy_is_evaluated_on_what_only_its_actions_show():
    rng = np.random.default_rng(0)
    x, up = rng.normal(size=4001), rng.integers(2, size=4000)
    batch = Transitions({"x": x[:-1]}, (2 * up - 1) * x[:-1], {"x": x[1:]}, action=up)
    model = {"algorithm": "lstdq", "gamma": 0.5, "policy": {"function": f"{__name__}:turn_up"}}
    spec = tdstream.load_spec(
        {"name": "s", "state": {"x": "number"}, "actions": ["down", "up"], "models": {"m": model}}
    )
    values = learned(spec.designed("m", batch), batch).estimate().value({"x": [-1, 0.5]})
    assert values == pytest.approx(np.array([1, 0.5]) + np.sqrt(2 / np.pi), abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_steep_column_does_not_hide_what_two_others_do_together(seed):
    def worth(x):
        return x["c"] + np.sin(3 * x["a"]) * np.cos(2 * x["b"])

    rng, rows = np.random.default_rng(seed), 1500
    now, then = (dict(zip("abc", x.T, strict=True)) for x in rng.normal(size=(2, rows, 3)))
    batch = Transitions(now, worth(now) + 0.2 * rng.normal(size=rows), then, rng.random(rows) < 0.8)
    asked = dict(zip("abc", rng.normal(size=(3, 500)), strict=True))
    low, high = fitted(dict.fromkeys("abc", "number"), batch).interval(asked)
    assert np.mean((low <= worth(asked)) & (worth(asked) <= high)) > 0.9  # the next state's mean worth is 0


def subscribers(rng, state, pay):
    """Each keeps a state, and 30% leave at every step. Returns the values' RMS error, and the share that is covered."""
    rows = len(pay)
    batch = Transitions(state, pay + rng.normal(size=rows), state, rng.random(rows) < 0.3)
    estimate = fitted({name: {"size": x.shape[1]} if x.ndim > 1 else "number" for name, x in state.items()}, batch)
    asked, truth = {name: x[:2000] for name, x in state.items()}, pay[:2000] / (1 - 0.7 * GAMMA)
    low, high = estimate.interval(asked)
    return np.sqrt(np.mean(np.square(estimate.value(asked) - truth))), np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("seed", range(3))
def test_noise_in_a_wide_vector_is_not_fitted_and_its_faint_slopes_are_covered(seed):
    rng = np.random.default_rng(seed)
    embedding = rng.normal(size=(5000, 200))
    pay = 20 + embedding @ rng.normal(0, 0.2, 200)
    error, covered = subscribers(rng, {"embedding": embedding}, pay)
    assert error < 1.15 * pay.std() / (1 - 0.7 * GAMMA)  # which is one constant's
    assert covered > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_a_staircase_too_fine_for_the_td_errors_is_covered(seed):
    rng = np.random.default_rng(seed)
    usage, age = rng.uniform(0, 1000, (2, 30_000))
    assert subscribers(rng, {"usage": usage, "age": age}, 10 + 5 * (usage // 100))[1] > 0.85


def test_prices_that_recur_act_as_codes():
    rng = np.random.default_rng(0)
    prices, margins, sold = (
        rng.uniform(5, 100, 200).round(2),
        rng.uniform(0.1, 0.4, 200),
        rng.integers(200, size=50_000),
    )
    error, covered = subscribers(rng, {"price": prices[sold]}, (prices * margins)[sold])
    assert error < 5  # a smooth fit's is about 12
    assert covered > 0.9


@pytest.mark.parametrize("rows", [1, 3, 12, 200])
@pytest.mark.parametrize("reward", [0.0, 2.0])
def test_thin_and_flat_data_is_covered(rows, reward):
    x = np.random.default_rng(rows).normal(size=rows + 1)
    rest = {"same": 5, "never": np.nan}
    batch = Transitions({"x": x[:-1]} | rest, reward, {"x": x[1:]} | rest)
    low, high = fitted(dict.fromkeys(["x", *rest], "number"), batch).interval({"x": x[0]} | rest)
    assert low - 1e-9 <= reward / (1 - GAMMA) <= high + 1e-9


@pytest.mark.parametrize(("ids", "each"), [(np.arange(2000), "row"), (np.arange(2000) // 2, "trajectory")])
def test_an_id_is_named(ids, each):
    batch = Transitions({"user": ids, "x": ids % 7}, 1, None, True, trajectory=np.arange(2000) // 2)
    with pytest.raises(InputError, match=f"column user: it has a label for each {each}"):
        spec_with({"user": "label", "x": "number"}).designed("m", batch)


def test_too_many_labels_are_refused_by_name():
    with pytest.raises(InputError, match="column user: it has over 200,000 labels"):
        Sample.of(spec_with({"user": "label"}).schema, Transitions({"user": np.arange(200_001)}, 1, None, True))


def test_the_sample_is_bounded_and_spread_over_a_sorted_log():
    sample, rows = Sample(spec_with({"x": "number"}).schema, limit=20_000), np.arange(400_000.0)[:, None]
    for part in np.split(rows, 40):
        sample.add(Transitions(part, 0, part + 1))
    kept = sample.batch().state[:, 0]
    assert len(kept) == 20_000
    assert np.histogram(kept, 4, (0, 400_000))[0].min() > 2000
    assert np.mean(np.diff(kept) == 1) > 0.99


def test_thinning_the_sample_takes_little_more_memory_than_it_holds():
    sample, part = Sample(spec_with({"v": {"size": 50}}).schema, limit=4000), np.zeros((200, 50))
    tracemalloc.start()
    for _ in range(100):
        sample.add(Transitions(part, 0, part))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.6 * 2 * sample.batch().state.nbytes


def test_a_model_that_needs_a_design_says_so():
    with pytest.raises(SpecError, match=r"spec\.designed"):
        spec_with(STATE).build("m")
    with pytest.raises(SpecError, match="td needs them named"):
        spec_with(STATE, algorithm="td")


def test_each_signal_has_its_own_effects_of_many_labels():
    rng = np.random.default_rng(0)
    worth, shops = rng.normal(size=(100, 2)), rng.integers(100, size=5000)
    states = {"shop": shops.astype(str), "x": rng.random(5000)}
    spec = {
        "name": "s",
        "state": {"shop": "label", "x": "number"},
        "rewards": ["a", "b"],
        "models": {"m": {"gamma": GAMMA}},
    }
    batch = Transitions(states, rng.normal(worth[shops], 0.5), None, True)
    model = tdstream.load_spec(spec).designed("m", batch).build("m")
    model.learn_many(batch)
    assert (np.std(model.estimate().value(states) - worth[shops], axis=0) < 0.15).all()


def test_the_best_action_may_differ_among_many_labels():
    rng = np.random.default_rng(0)
    gain, shops, offers = rng.normal(size=100), rng.integers(100, size=6000), rng.integers(2, size=6000)
    states = {"shop": shops.astype(str), "x": rng.random(6000)}
    batch = Transitions(states, rng.normal(offers * gain[shops], 0.5), None, True, action=offers)
    assert np.mean(tdstream.lspi(batch, "auto", actions=2, gamma=0.9).greedy(states) == (gain[shops] > 0)) > 0.9


def test_relative_values_of_a_slow_queue_are_not_taken_for_a_change():
    rng, lengths = np.random.default_rng(0), [0]
    for arrives in rng.random(20_000) < 0.45:
        lengths.append(min(40, max(0, lengths[-1] + (1 if arrives else -1))))
    path = {"n": np.array(lengths), "noise": rng.random(20_001)}
    log = {name: column[:-1] for name, column in path.items()} | {f"next_{n}": each[1:] for n, each in path.items()}
    spec = {"name": "s", "state": dict.fromkeys(path, "number"), "models": {"m": {"algorithm": "average"}}}
    assert tdstream.fit(spec, log | {"reward": 1.0 * log["n"]})["m"].notes == []


@pytest.mark.parametrize("actions", [None, 2])
def test_sums_that_build_on_known_ones_equal_fresh_sums(actions):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(601, 3))
    folds = Folds(Transitions(x[:-1], x[:-1, 0], x[1:], False, action=rng.integers(2, size=600)), 0.9, actions, 600)
    old = Basis([0, 1], [[0, 0.5]], [], [0, 1], np.eye(2), rng.normal(size=(12, 2)))
    new = old.replace(linear=[1, 2], pairs=[[0, 2]], centres=old.centres[1:])
    built = folds.sums(new, folds.states, 0.6, (old, folds.sums(old, folds.states, 0.6)))
    np.testing.assert_allclose(built, folds.sums(new, folds.states, 0.6), atol=1e-9)


def _machines(rng, count):
    """A high load moves a machine, for good, to a line that pays 5 more. The load is an AR(1) process."""
    load, is_moved = np.empty((41, count)), np.zeros((41, count), bool)
    load[0], is_moved[0], is_old = rng.normal(size=count), rng.random(count) < 0.3, rng.random(count) < 0.25
    for step in range(40):
        load[step + 1] = 0.9 * load[step] + 0.436 * rng.normal(size=count)
        is_moved[step + 1] = is_moved[step] | (is_old & (load[step] > 1.2))
    state, following = (
        {"load": load[part].T.ravel(), "moved": 1.0 * is_moved[part].T.ravel(), "old": 1.0 * is_old.repeat(40)}
        for part in (slice(-1), slice(1, None))
    )
    return Transitions(state, rng.normal(5 * state["moved"]), following, trajectory=np.arange(count).repeat(40))


@pytest.mark.parametrize(("machines", "tolerance"), [(1500, 2.5), (120, np.inf)])
def test_values_on_the_way_to_a_jump_in_where_a_state_leads(machines, tolerance):
    grid, worth = np.linspace(-5, 5, 1000), np.zeros(1000)
    chances = np.exp(-np.square((grid - 0.9 * grid[:, None]) / 0.436) / 2)
    for _ in range(200):
        worth = 0.9 * np.where(grid > 1.2, 50, chances @ worth / chances.sum(axis=1))
    batch = _machines(np.random.default_rng(0), machines)
    estimate = fitted(dict.fromkeys(("load", "moved", "old"), "number"), batch, gamma=0.9)
    near = abs(grid - 1.2) < 0.5
    asked = {"load": grid[near], "moved": 0, "old": 1}
    low, high = estimate.interval(asked)
    assert np.mean((low <= worth[near]) & (worth[near] <= high)) > 0.9
    assert np.sqrt(np.square(estimate.value(asked) - worth[near]).mean()) < tolerance


def offer(states):
    return np.ones(len(states["shop"]), int)


def _error_and_coverage_of_an_offer(algorithm, rng):
    usual, gain = rng.normal([20, 0], [5, 6], (200, 2)).T
    shops, taken = rng.integers(200, size=60_000), 1 * (rng.random(60_000) < 0.2)
    log = {"shop": shops, "next_shop": shops, "action": taken, "terminated": rng.random(60_000) < 0.04}
    log |= dict.fromkeys(("x", "next_x"), rng.random(60_000)) | {
        "reward": rng.normal(usual[shops] + taken * gain[shops], 4)
    }
    model = {"algorithm": algorithm, "gamma": 0.95}
    model |= {"policy": {"function": f"{__name__}:offer"}} if algorithm == "lstdq" else {}
    spec = {"name": "s", "state": {"shop": "label", "x": "number"}, "actions": 2, "models": {"m": model}}
    estimate, asked = tdstream.fit(spec, log)["m"], {"shop": np.arange(200), "x": 0.5}
    truth = (usual + gain * (estimate.greedy(asked) if algorithm == "lspi" else 1)) / (1 - 0.95 * 0.96)
    low, high = estimate.interval(asked)
    error = np.sqrt(np.square(estimate.value(asked) - truth).mean())
    return error / truth.std(), np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("algorithm", ["lstdq", "lspi"])
def test_an_offer_whose_effect_differs_among_many_labels(algorithm):
    """The states of one log miss together, so it takes more than one."""
    error, covered = np.mean(
        [_error_and_coverage_of_an_offer(algorithm, np.random.default_rng(seed)) for seed in (0, 1)], axis=0
    )
    assert error < 0.25 and covered > 0.85
