"""States unlike those that the automatic features were chosen on, though each column is in range."""

import re

import numpy as np
import pytest

import tdstream
from tdstream import Transitions
from tdstream.estimators.estimate import Estimate
from tests.service.helpers import drain, eventually, learning, write

SPEC = {"name": "s", "state": {"plan": ["a", "b"], "x": "number"}, "models": {"m": {"gamma": 0.9}}}
WORTH = 22 / 0.37  # of plan a at 9


def accounts(count, mixed, seed=0):
    """Plan a is sold below 5 and b above, but for a `mixed` share. Above 5, plan a pays more."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, count)
    plan = np.where(rng.random(count) < mixed, rng.choice(["a", "b"], count), np.where(x < 5, "a", "b"))
    reward = rng.normal(10 + 3 * (plan == "a") * (x - 5).clip(0), 2)
    return Transitions({"plan": plan, "x": x}, reward, {"plan": plan, "x": x}, rng.random(count) < 0.3)


def fitted(state, rewards):
    kinds = {name: "label" if column.dtype.kind == "U" else "number" for name, column in state.items()}
    spec, batch = tdstream.load_spec(SPEC | {"state": kinds}), Transitions(state, rewards, None, True)
    model = spec.designed("m", batch).build("m")
    model.learn_many(batch)
    return Estimate.from_bytes(model.estimate().to_bytes())


@pytest.mark.parametrize("hole", ["label and number", "gap", "two numbers", "two labels", "missing"])
def test_a_state_in_a_hole_is_unsupported(hole):
    rng = np.random.default_rng(0)
    u, v = rng.uniform(0, 10, (2, 3000))
    plan = np.where(u < 5, "a", "b")
    one, other, asked = {
        "label and number": (plan, u, (["a", "a"], [2, 9])),
        "gap": (np.where(u < 5, u, u + 8), v, ([2, 9], [5, 5])),
        "two numbers": (u, u + v / 10, ([2, 2], [2.5, 8])),
        "two labels": (plan, np.where((u < 5) | (v < 5), "c", "d"), (["a", "a"], ["c", "d"])),
        "missing": (plan, np.where((u > 5) & (v < 5), np.nan, u % 5), (["b", "a"], [np.nan, np.nan])),
    }[hole]
    estimate = fitted({"one": one, "other": other, "third": rng.normal(size=3000)}, rng.normal(size=3000))
    states = {"one": asked[0], "other": asked[1], "third": [0, 0]}
    assert list(estimate.unsupported(states)) == [0, 1]
    assert list(np.isfinite(estimate.interval(states)[1])) == [True, False]


def test_ordinary_states_of_forty_related_columns_keep_their_intervals():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 3)) @ rng.normal(size=(3, 40)) + 0.5 * rng.normal(size=(10_000, 40))
    x[:, 5:10], x[:, 10] = np.exp(x[:, 5:10] / 3), rng.integers(3, size=10_000)
    seen, new = ({f"x{place}": column for place, column in enumerate(half.T)} for half in np.split(x, 2))
    estimate = fitted(seen, rng.normal(x[:5000, 0]))
    assert np.isfinite(estimate.interval(new)[1]).mean() > 0.997


def test_rows_that_the_design_saw_too_few_of_widen_the_intervals_soon():
    early = accounts(30_000, 0.001)
    model = tdstream.load_spec(SPEC).designed("m", early).build("m")
    for batch in early, accounts(60_000, 0.001, 1):
        model.learn_many(batch)
        assert not model.estimate().notes
    model.learn_many(accounts(8000, 1, 2))
    low, high = model.estimate().interval({"plan": "a", "x": 9})
    assert "rows differ" in model.estimate().notes[0]
    assert low < WORTH < high


def test_a_stream_designs_again_when_rows_fill_a_hole(client, name):
    stream = client.create(SPEC | {"name": name})
    write(stream, accounts(10_000, 0))
    with learning(client, name):
        stream.estimate(fresh=True)
        write(stream, accounts(800, 1, 1))
        eventually(lambda: stream.status().models[0].design["rows"] == 10_800)
        estimate = stream.estimate(fresh=True)
    assert estimate.transitions == 10_800
    assert estimate.value({"plan": "a", "x": 9}) == pytest.approx(WORTH, rel=0.2)


def named(points):
    return {f"x{place}": column for place, column in enumerate(points.T)}


def pays(points, region):
    return 3 * np.sin(3 * points[:, 0]) * points[:, 1] + 10 * region(points)


def steps(points, region, rng, **more):
    """A state stays as it is, and ends with a chance of a half. So it is worth its pay over 0.55."""
    rewards, ends = rng.normal(pays(points, region)), rng.random(len(points)) < 0.5
    return Transitions(named(points), rewards, named(points), ends, **more)


def spec_of(width, **more):
    return SPEC | {"state": {f"x{place}": "number" for place in range(width)}} | more


def learned(batch, **more):
    model = tdstream.load_spec(spec_of(len(batch.state.dtype.names), **more)).designed("m", batch).build("m")
    model.learn_many(batch)
    return model


def answers(estimate, points, region):
    """The share of the points whose intervals hold their values, the share that are finite, and the median error."""
    (low, high), worth = estimate.interval(named(points)), pays(points, region) / 0.55
    error = np.median(abs(estimate.value(named(points)) - worth))
    return np.mean((low <= worth) & (worth <= high)), np.isfinite(high).mean(), error


def first_action(states):
    return np.zeros(len(states["x0"]), int)


def band(points):
    return abs(points[:, 0] - 0.5) < 0.05


REGIONS = {
    "band": (2, band),
    "narrow band in an idle column": (6, lambda points: abs(points[:, 4] - 0.3) < 0.01),
    "corner of three": (5, lambda points: (points[:, [0, 2, 4]] > 0.55).all(axis=1)),
    "corner of four": (4, lambda points: (points > 0.5).all(axis=1)),
    "square": (2, lambda points: (abs(points - 0.4) < 0.1).all(axis=1)),
    "every other eighth": (3, lambda points: (points > 0.5).sum(axis=1) % 2 == 1),
}


@pytest.mark.parametrize("strays", [0, 3])
@pytest.mark.parametrize("shape", REGIONS)
def test_no_interval_vouches_for_a_box_that_the_rows_have_left_out(shape, strays):
    (width, region), rng = REGIONS[shape], np.random.default_rng(0)
    seen, asked = rng.random((2, 12_000, width))
    seen = seen[~region(seen) | (region(seen).cumsum() <= strays)]
    estimate = Estimate.from_bytes(learned(steps(seen, region, rng)).estimate().to_bytes())
    assert answers(estimate, asked[region(asked)], region)[0] > 0.85
    covered, finite, _ = answers(estimate, asked[~region(asked)], region)
    assert covered > 0.9
    assert finite > 0.997


@pytest.mark.parametrize("shape", REGIONS)
def test_values_jump_where_the_rows_show_that_they_do(shape):
    (width, region), rng = REGIONS[shape], np.random.default_rng(0)
    seen, asked = rng.random((2, 6000, width))
    estimate = Estimate.from_bytes(learned(steps(seen, region, rng)).estimate().to_bytes())
    for points, most in (asked[region(asked)], 2.5), (asked[~region(asked)], 0.6):
        covered, finite, error = answers(estimate, points, region)
        assert (covered > 0.85, finite > 0.95, error < most) == (True, True, True)


def test_a_jump_in_the_chance_of_ending_is_found_and_named():
    rng = np.random.default_rng(0)
    months, fee = rng.uniform(0, 40, 12_000), rng.uniform(5, 10, 12_000)
    state, asked = {"x0": months, "x1": fee}, {"x0": [10, 25, 25, 35], "x1": [7, 6, 9, 7]}
    ends = rng.random(12_000) < np.where((months > 24) & (months < 26), 0.1, 0.6)
    estimate = learned(Transitions(state, fee, state, ends)).estimate()
    assert estimate.value(asked) == pytest.approx([7 / 0.64, 6 / 0.19, 9 / 0.19, 7 / 0.64], rel=0.2)
    [edges] = {re.findall(r"\[x0 > (.*), x0 ≤ (.*)\]", name)[0] for name in estimate.coefficient_names if "[" in name}
    assert list(map(float, edges)) == pytest.approx([24, 26], abs=0.1)


def test_a_few_far_rows_do_not_stretch_the_range():
    rng = np.random.default_rng(0)
    seen = rng.random((4000, 2)) * [0.3, 1]
    seen[:3, 0] = 0.6, 0.8, 1
    estimate = learned(steps(seen, band, rng)).estimate()
    assert list(estimate.unsupported({"x0": [0.2, 0.5], "x1": [0.5, 0.5]})) == [0, 1]


@pytest.mark.parametrize("kind", ["whole", "tenths", "prices", "long tail", "customers"])
def test_the_usual_spaces_between_numbers_are_no_holes(kind):
    rng = np.random.default_rng(0)
    seen, asked = {
        "whole": (rng.integers(50, size=6000), rng.uniform(0, 49, 2000)),
        "tenths": (rng.uniform(0, 5, 6000).round(1), rng.uniform(0, 5, 2000)),
        "prices": (rng.choice(rng.uniform(0, 100, 200), 6000), rng.uniform(2, 98, 2000)),
        "long tail": (rng.lognormal(size=6000), rng.lognormal(size=2000)),
        "customers": (rng.random(100).repeat(60) + rng.normal(0, 1e-5, 6000), rng.uniform(0.05, 0.95, 2000)),
    }[kind]
    batch = Transitions({"x0": seen[:-1]}, rng.normal(seen[:-1] / seen.std()), {"x0": seen[1:]}, False)
    assert (learned(batch).estimate().unsupported({"x0": asked}) == 1).mean() < 0.003


@pytest.mark.parametrize("noise", ["rare prizes", "long tails", "uneven", "each customer's own"])
def test_noise_makes_no_patch_and_no_alarm(noise):
    rng = np.random.default_rng(0)
    points = rng.random((400, 3)).repeat(30, axis=0) if "customer" in noise else rng.random((12_000, 3))
    rewards = {
        "rare prizes": 100.0 * (rng.random(12_000) < 0.02 * points[:, 0]),
        "long tails": rng.standard_t(2, 12_000),
        "uneven": rng.normal(0, np.exp(4 * points[:, 0])),
        "each customer's own": rng.normal(rng.normal(0, 3, 400).repeat(30)),
    }[noise]
    batch = Transitions(named(points), rewards, named(points), False, trajectory=np.arange(12_000) // 30)
    estimate = learned(batch).estimate()
    assert (estimate.design["patches"], "outgrown" in estimate.diagnostics) == (0, False)


@pytest.mark.parametrize(
    "model", [{}, {"algorithm": "lstdq", "policy": {"function": "tests.named.test_holes:first_action"}}]
)
def test_a_few_rows_that_belie_the_design_widen_the_intervals(model):
    rng, more = np.random.default_rng(0), {"models": {"m": {"gamma": 0.9} | model}} | ({"actions": 2} if model else {})

    def rows(count, has_band):
        points = rng.random((count, 2))
        points = points if has_band else points[~band(points)]
        return steps(points, band, rng, **{"action": rng.integers(2, size=len(points))} if model else {})

    learner = learned(rows(6000, False), **more)
    learner.learn_many(rows(2000, False))
    assert not learner.estimate().notes
    learner.learn_many(rows(200, True))
    assert "rows differ" in learner.estimate().notes[0]


def test_a_burst_mends_the_values_in_a_narrow_gap_once_rows_reach_it(client, name):
    stream, rng = client.create(spec_of(2, name=name)), np.random.default_rng(1)
    early, asked = rng.random((8000, 2)), rng.random((100, 2)) * [0.08, 1] + [0.46, 0]
    for points, is_known in (early[~band(early)], False), (rng.random((300, 2)), True), (rng.random((4000, 2)), True):
        write(stream, steps(points, band, rng, trajectory=np.arange(len(points))).replace(terminated=True))
        drain(client, name)
        estimate = stream.estimate()
        assert (abs(estimate.value(named(asked)) - pays(asked, band)) < 1.5).all() == is_known
        assert is_known or (estimate.unsupported(named(asked)) == 1).all()
    assert np.isfinite(estimate.interval(named(asked))).all()


def test_a_design_for_a_few_rows_of_a_new_kind_is_followed_up(client, name):
    stream = client.create(SPEC | {"name": name})
    for seed, (count, mixed, seen) in enumerate([(8000, 0, 8000), (600, 1, 8600), (500, 0, 8600), (1600, 0, 10_700)]):
        write(stream, accounts(count, mixed, seed))
        assert drain(client, name).models[0].design["rows"] == seen


def test_rows_with_a_new_label_that_pay_otherwise_widen_the_intervals():
    rng = np.random.default_rng(0)

    def rows(count, plans, more=0):
        state = {"plan": rng.choice(plans, count), "x": rng.random(count)}
        return Transitions(state, rng.normal(state["x"] + more), None, True)

    early = rows(5000, ["a", "b"])
    model = tdstream.load_spec(SPEC | {"state": {"plan": "label", "x": "number"}}).designed("m", early).build("m")
    model.learn_many(early)
    model.learn_many(rows(12, ["gold"], 3))
    low, high = model.estimate().interval({"plan": "gold", "x": 0.5})
    assert low < 3.5 < high
