"""States unlike those that the automatic features were chosen on, though each column is in range."""

import numpy as np
import pytest

import tdstream
from tdstream import Transitions
from tdstream.estimators.estimate import Estimate
from tests.service.helpers import eventually, learning, write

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
