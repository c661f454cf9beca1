"""`spec_for` and `tdstream init`."""

import json

import numpy as np
import pandas as pd
import pytest

import tdstream
from tdstream import InputError
from tests.files.helpers import read_all, run

KEYS = {"gamma": 0.9, "reward": "paid", "trajectory": "member", "terminated": "left"}


@pytest.fixture(scope="module")
def log():
    random, rows = np.random.default_rng(0), np.arange(600)
    columns = {
        "line": rows,
        "member": rows // 10,
        "email": [f"m{row // 10}@example.org" for row in rows],
        "when": pd.date_range("2024-01-01", periods=600),
        "order_id": random.integers(0, 99, 600),
        "tier": random.choice(["basic", "plus"], 600),
        "town": random.choice([f"town {number}" for number in range(40)], 600),
        "minutes": np.where(rows % 7, 300 * random.random(600), np.nan),
        "r_0": random.random(600),
        "r_1": random.random(600),
        "vip": rows % 3 == 0,
        "action": random.choice(["wait", "call"], 600),
        "paid": random.random(600),
        "left": rows % 10 == 9,
    }
    return pd.DataFrame(columns)


def test_the_state_and_the_actions_are_inferred_alike_in_every_format(log, tmp_path):
    log.to_csv(tmp_path / "log.csv")
    log.to_parquet(tmp_path / "log.parquet")
    log.to_json(tmp_path / "log.jsonl", orient="records", lines=True, date_format="iso")
    state = {
        "tier": ["basic", "plus"],
        "town": "label",
        "minutes": "number",
        "r": {"size": 2},
        "vip": ["false", "true"],
    }
    for source in [log, *tmp_path.iterdir()]:
        spec = tdstream.spec_for(source, **KEYS)
        assert (spec.state, spec.actions, list(spec.models)) == (state, ["call", "wait"], ["auto"])
        assert '# Left out as times: "when"' in str(spec)
        assert len(read_all(source, spec)) == 600


def test_counts_are_not_taken_for_ids_nor_numbered_things_for_counts(log):
    counts = log[["member", "paid", "left"]].assign(sessions=log.order_id, steps=log.order_id, store=log.order_id)
    assert tdstream.spec_for(counts, **KEYS).state == {"sessions": "number", "steps": "number", "store": "label"}
    with pytest.raises(InputError, match=r"column customer: .* looks like an id"):
        tdstream.spec_for(counts.assign(customer=log.line), state=["customer"], **KEYS)


def test_codes_are_labels_and_unclear_ones_are_pointed_out(log):
    few = 101 + log.order_id % 5
    codes = ["product_code", "region", "Branch No", "campaign", "plan", "paymentType", "sales_region"]
    amounts = ["visits", "days_on_plan", "orders_per_branch", "plan_price", "age"]
    more = {"wing": few, "zone": few / 2, "market": log.line * 7}
    spec = tdstream.spec_for(
        log[["member", "paid", "left"]].assign(**dict.fromkeys(codes + amounts, few), **more), **KEYS
    )
    labels = ["101", "102", "103", "104", "105"]
    assert spec.state == dict.fromkeys(codes, labels) | dict.fromkeys([*amounts, *more], "number")
    assert 'may be labels. Change to "label" any whose size means nothing: "wing"\n' in str(spec)


def test_a_label_far_down_is_listed(log, monkeypatch):
    monkeypatch.setattr("tdstream.files.sources.table._CHUNK_ROWS", 100)
    late = log.assign(tier=[*log.tier[:-1], "gold"], extra=[None] * 599 + [2.5])
    spec = tdstream.spec_for(late, state=["tier", "extra"], features="auto", lam=0.5, **KEYS)
    assert spec.state == {"tier": ["basic", "gold", "plus"], "extra": "number"}
    assert spec.models["auto"].options.lam == 0.5


def test_it_asks_for_the_reward_and_the_endings(log):
    with pytest.raises(InputError, match=r'Give reward="...".*the candidates are .*minutes.*paid'):
        tdstream.spec_for(log, gamma=0.9, terminated="left")
    with pytest.raises(InputError, match=r'Give terminated="...".*the candidates are vip, left$'):
        tdstream.spec_for(log, gamma=0.9, reward="paid")


@pytest.mark.parametrize(("column", "problem"), [("email", "an id"), ("member", "trajectories"), ("when", "times")])
def test_a_column_that_cannot_be_state_is_named(log, column, problem):
    with pytest.raises(InputError, match=f"column {column}: .*{problem}"):
        tdstream.spec_for(log, state=["tier", column], **KEYS)


def test_a_stray_word_does_not_turn_numbers_into_labels(log):
    faulty = log.assign(minutes=[*log.minutes[:50], "soon", *log.minutes[51:]])
    with pytest.raises(InputError, match="row 50, column minutes: expected a number, got 'soon'"):
        tdstream.spec_for(faulty, **KEYS)
    assert tdstream.spec_for(faulty, missing=["soon"], **KEYS).state["minutes"] == "number"


def test_next_states_are_found_and_never_join_the_state():
    log = {"start_x": [1.5, 2], "end_x": [2.0, 3.5], "reward": [0, 1], "terminated": [False, True]}
    spec = tdstream.spec_for(log, gamma=1)
    assert (spec.state, read_all(log, spec).next_state[0].tolist()) == ({"start_x": "number"}, [2])
    with pytest.raises(InputError, match=r'column end_x: .* next_state=\["end_x", "size"\]'):
        tdstream.spec_for(log | {"size": [5, 7]}, gamma=1)
    spec = tdstream.spec_for(log | {"size": [5, 7]}, gamma=1, state=["start_x", "size"], next_state=["end_x", "size"])
    assert read_all(log | {"size": [5, 7]}, spec).next_state[0].tolist() == [2, 5]


def test_names_and_labels_stay_text_in_the_file(tmp_path):
    odd = ['a"\n[models.x]\ngamma = 1 #', "back\\slash\x7f", "é\u2028😀"]
    log = pd.DataFrame({odd[0]: odd, "a.b": [1, 2, 3], f"{odd[0]} id": [1, 2, 3], "reward": 1, "terminated": True})
    spec = tdstream.spec_for(log, gamma=np.float32(0.5))
    (path := tmp_path / "spec.toml").write_text(spec.to_toml(), encoding="utf-8")
    assert tdstream.load_spec(path).to_stored() == spec.to_stored()
    assert spec.state == {odd[0]: odd, "a.b": "number"}


def test_init_writes_a_spec_that_fit_takes(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log.assign(paid=log.minutes.fillna(150), left=True).drop(columns="action").to_csv("members.csv", sep=";")
    assert "Give --reward ..." in run("init", "members.csv").stderr
    options = ["--reward", "paid", "--terminated", "left", "--trajectory", "member", "--state", "minutes,r_0"]
    assert run("init", "members.csv", *options, "--set", "missing=[]").exit_code == 0
    written = (tmp_path / "members.toml").read_text()
    keys = KEYS | {"gamma": 0.99, "state": ["minutes", "r_0"], "missing": []}
    assert written == tdstream.spec_for("members.csv", **keys).to_toml()
    assert "add --overwrite" in run("init", "members.csv", *options).stderr
    assert run("init", "members.csv", *options, "--out", "members.csv", "--overwrite").exit_code == 2
    assert (tmp_path / "members.toml").read_text() == written
    assert "its values to minutes 100%" in run("fit", "members.toml", "members.csv").stdout
    design = json.loads(run("fit", "members.toml", "members.csv", "--json").stdout)["models"]["auto"]["design"]
    assert design["columns"]["minutes"] > 0.99


def test_where_an_exported_row_came_from_is_no_part_of_the_state(log):
    exported = log.assign(tdstream_writer=log.tier + "-sim", tdstream_time=log.paid * 9, tdstream_row=log.order_id)
    assert tdstream.spec_for(exported, **KEYS).state == tdstream.spec_for(log, **KEYS).state


def one_step_log(**columns):
    return pd.DataFrame({"reward": np.arange(300.0) % 7, "terminated": True, **columns})


@pytest.mark.parametrize("pattern", ["P-{}", "ABC{}", "#{}", "/p/{}", "/{}", "{}-A", "[{}, 100)", "({}, 100]"])
def test_tagged_numbers_and_bins_are_labels(pattern):
    log = one_step_log(page=[pattern.format(row % 60) for row in range(300)])
    assert tdstream.spec_for(log, gamma=0.9).state == {"page": "label"}


@pytest.mark.parametrize("pattern", ["{} kg", "Rs {}.50"])
def test_amounts_in_unknown_units_are_no_labels(pattern):
    with pytest.raises(InputError, match="expected a number"):
        tdstream.spec_for(one_step_log(size=[pattern.format(row % 60) for row in range(300)]), gamma=0.9)


def test_the_bins_of_a_frame_are_labels():
    log = one_step_log(band=pd.cut(np.arange(300) % 7, [-1, 0, 6]))
    spec = tdstream.spec_for(log, gamma=0.9)
    assert spec.state == {"band": ["(-1, 0]", "(0, 6]"]}
    assert tdstream.fit(spec, log)["auto"].value(log[:2]) == pytest.approx([0, 3.5], abs=0.05)


@pytest.mark.parametrize("role", ["duration", "ratio"])
def test_an_everyday_name_takes_no_role_unasked(role):
    log = one_step_log(x=np.arange(300) % 5 / 2, **{role: 0.5 + np.arange(300) % 3})
    with pytest.raises(InputError, match=f'Give {role}="{role}" if so, or {role}=False'):
        tdstream.spec_for(log, gamma=0.9)
    as_state, as_role = (tdstream.spec_for(log, gamma=0.9, **{role: answer}) for answer in (False, role))
    assert (list(as_state.state), role in as_state.columns.named()) == (["x", role], False)
    assert (list(as_role.state), role in as_role.columns.named()) == (["x"], True)
    plain = log.rename(columns={"x": "state"}).assign(next_state=0.5)
    assert role in tdstream.spec_for(plain, gamma=0.9).columns.named()
