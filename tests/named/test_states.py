"""Named states, from Python: every way to give one, and the families that take them."""

from itertools import permutations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tdstream
from tdstream import InputError, SpecError, Transitions

STATE = {"tier": ["basic", "plus"], "town": "label", "minutes": {"low": 0, "high": 100, "bins": 2}}
COLUMNS = {
    "tier": ["basic", "plus", "plus", "basic"],
    "town": ["Oslo", "Oslo", "7", None],
    "minutes": [10.0, 80.0, None, 60.0],
}
WORTH = [1.0, 2.0, 3.0, 4.0]


def spec_with(features, state=STATE, **more):
    return tdstream.load_spec(
        {"name": "s", "state": state, "models": {"m": {"gamma": 0.9, "features": features}}} | more
    )


def fitted(spec, batch):
    model = (spec.designed("m", batch) if spec.needs_design("m") else spec).build("m")
    model.learn_many(batch)
    return model.estimate()


@pytest.fixture(scope="module")
def table():
    return fitted(spec_with("tabular"), Transitions(COLUMNS, WORTH, None, True))


def reordered(columns):
    return {"unused": [0.5] * 4} | dict(reversed(columns.items()))


def as_dicts(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


FORMS = {
    "dict": dict,
    "dicts": as_dicts,
    "pandas": pd.DataFrame,
    "nullable pandas": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "categories": lambda columns: pd.DataFrame(columns).astype({"tier": "category", "town": "category"}),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "records": lambda columns: pd.DataFrame(columns).to_records(),
}


@pytest.mark.parametrize("form", FORMS)
def test_columns_are_matched_by_name_in_any_container(table, form):
    states = FORMS[form](reordered(COLUMNS))
    assert table.value(states) == pytest.approx(WORTH)
    assert fitted(spec_with("tabular"), Transitions(states, WORTH, states, True)).value(COLUMNS) == pytest.approx(WORTH)


def test_one_state_may_be_a_dict_or_a_row_and_a_whole_number_is_its_text(table):
    assert table.value({"minutes": np.nan, "town": 7.0, "tier": "plus"}) == pytest.approx([3])
    assert table.value(pd.DataFrame(COLUMNS).iloc[1]) == pytest.approx([2])
    assert table.value({"tier": ["basic", "plus"], "town": " Oslo ", "minutes": [0, 100]}) == pytest.approx([1, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"minutes": [1, 2, "many", 4]}, "row 2, column state.minutes: expected a number"),
        ({"minutes": [1, np.inf, 3, 4]}, "row 1, column state.minutes: inf is not a finite"),
        ({"town": ["a", "b", "c", 2.5]}, "row 3, column state.town: expected a label"),
        ({"tier": ["basic", "gold", "plus", "plus"]}, "row 1, column state.tier: 'gold' is not one of its labels"),
        ({"town": ["a", "b"]}, "differ in length"),
        ({"town": ["x" * 300] * 4}, "column state.town: a label has at most 256"),
    ],
)
def test_a_bad_cell_is_named(table, change, message):
    with pytest.raises(InputError, match=message):
        table.value(COLUMNS | change)


def test_a_missing_column_is_named(table):
    with pytest.raises(InputError, match="lacks 'town'"):
        table.value({"tier": "plus", "minutes": 3})
    with pytest.raises(InputError, match="by name"):
        table.value([1.0, 2.0])


def test_a_new_label_gets_the_mean_of_the_states_like_it():
    states = {"tier": ["plus"] * 400, "town": ["Oslo"] * 300 + ["Bern"] * 100, "minutes": 5}
    rewards = np.repeat([10.0, 30.0], [300, 100]) + np.tile([-1, 1], 200)
    estimate = fitted(spec_with("tabular"), Transitions(states, rewards, None, True))
    asked = {"tier": "plus", "town": ["Oslo", "Lima"], "minutes": 5}
    low, high = estimate.interval(asked)
    assert estimate.value(asked) == pytest.approx([10, 15])
    assert estimate.unsupported(asked)[0] == 0 < estimate.unsupported(asked)[1]
    assert high[0] < 12 and low[1] <= 10 and high[1] >= 30


def test_traces_run_through_missing_numbers_and_single_rows_equal_a_batch():
    spec = spec_with("tabular", {"room": ["hall", "door"], "load": {"low": 0, "high": 1, "bins": 1}})
    spec = spec.with_design("m", {"lambda": 1.0})
    hall, door = {"room": "hall", "load": None}, {"load": float("nan"), "room": "door"}
    rows = [(hall, 0.0, door, False), (door, 1.0, None, True), (door, 0.0, None, True)]
    one, many = spec.build("m"), spec.build("m")
    for row in rows:
        one.learn_one(*row)
    many.learn_many(Transitions(*map(list, zip(*rows, strict=True))))
    for model in (one, many):
        assert model.estimate().value([hall, door]) == pytest.approx([0.9, 0.5])
        assert model.counts["cuts"] == 0


@pytest.mark.parametrize("pages", list(permutations(["home", "shop", "cart"])))
def test_the_codes_of_labels_are_not_taken_for_the_leap_of_an_autoreset(pages):
    states = {"page": list(pages) * 50, "device": "phone"}
    following = {"page": np.roll(states["page"], -1), "device": "phone"}  # an ending holds the next start
    model = spec_with("tabular", {"page": list(pages), "device": ["phone"]}).build("m")
    model.learn_many(Transitions(states, [0, 0, 1] * 50, following, [False, False, True] * 50))
    assert model.counts["autoresets"] == 0
    assert model.estimate().value({"page": pages[0], "device": "phone"}) == pytest.approx([0.81])


def test_other_families_take_the_numbers_with_bounds_from_the_data(tmp_path):
    rng = np.random.default_rng(0)
    states = {"kind": ["a"] * 3000, "pressure": rng.uniform(101_300, 101_380, 3000), "v": rng.normal(size=(3000, 2))}
    spec = spec_with(
        {"kind": "fourier", "order": 6, "columns": ["pressure"]},
        {"kind": "label", "pressure": "number", "v": {"size": 2}},
    )
    fitted(spec, Transitions(states, states["pressure"] - 101_300, None, True)).save(tmp_path / "e.npz")
    estimate = tdstream.load(tmp_path / "e.npz")
    assert estimate.value({"v": [0, 0], "pressure": 101_345, "kind": "a"}) == pytest.approx([45], abs=0.5)
    assert "kind, v" in estimate.notes[0]
    with pytest.raises(InputError, match=r"state\.pressure: it is missing"):
        estimate.value({"v[0]": 0, "v[1]": 0, "pressure": None, "kind": "a"})


def test_coefficients_and_actions_have_names(table):
    assert dict(zip(table.coefficient_names, table.coefficients, strict=True))[
        "tier=plus, town=Oslo, minutes=50..100"
    ] == pytest.approx(2)
    spec = spec_with({"kind": "polynomial", "degree": 1}, {"x": "number"})
    line = fitted(spec, Transitions({"x": [0, 1]}, [3, 5], None, True))
    assert dict(zip(line.coefficient_names, line.coefficients, strict=True)) == pytest.approx({"constant": 3, "x": 2})
    batch = Transitions(
        {"light": ["red", "red", "green", "green"]}, [1, -5, 0, 1], None, True, action=["stop", "go"] * 2
    )
    policy = tdstream.lspi(batch, "auto", actions=["go", "stop"], gamma=0.9)
    assert policy.greedy_names({"light": ["red", "green"]}) == ["stop", "go"]
    assert policy.coefficient_names[0] == "go: light=green"


def test_an_unnamed_state_is_matched_by_its_logs_column_names():
    spec = {"name": "s", "state_size": 2, "columns": {"state": ["a", "b"]}}
    spec["models"] = {"m": {"gamma": 0.9, "features": {"kind": "identity"}}}
    estimate = tdstream.fit(spec, {"a": [1, 0], "b": [0, 1], "reward": [10, 0], "terminated": [True, True]})["m"]
    assert estimate.value(pd.DataFrame({"b": [0], "a": [1]})) == pytest.approx([10])
    with pytest.raises(InputError, match="lacks 'a'"):
        estimate.value(pd.DataFrame({"b": [0], "c": [1]}))


@pytest.mark.parametrize(
    ("state", "features", "message"),
    [
        ({"x": "float"}, "auto", "state.x: expected"),
        ({"x": ["a", "a"]}, "auto", "state.x: expected one or more labels, all different"),
        ({"x": {"low": 2, "high": 1}}, "auto", "state.x: low"),
        ({"x": "number", "wide": {"size": 5000}}, "auto", "state.wide: .* over 4,096"),
        ({"x": "number"}, "tabular", "features.columns: .*`bins`"),
        ({"x": "label"}, {"kind": "tiles", "tilings": 2, "tiles": 2}, "features.columns: these features take numbers"),
        ({"x": "number"}, {"kind": "tiles", "tiling": 2, "tiles": 2}, "features.tiling: unknown key"),
    ],
)
def test_a_mistake_in_the_state_is_named(state, features, message):
    with pytest.raises(SpecError, match=message):
        spec_with(features, state)
