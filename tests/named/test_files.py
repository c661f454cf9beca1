"""Named states in logs: every source gives the same rows, and bad cells are named."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tdstream
from tdstream import InputError, files
from tdstream.files.sources import delimited, table
from tests.files.helpers import read_all, run

STATE = {"tier": ["basic", "plus"], "town": "label", "minutes": "number", "readings": {"size": 2}}
SPEC = {"name": "log", "state": STATE, "actions": ["wait", "call"]}
STATES = [
    {"tier": "basic", "town": "NA", "minutes": 310.5, "readings": [1.0, 2.0]},
    {"tier": "plus", "town": None, "minutes": None, "readings": [3.0, 4.0]},
    {"tier": None, "town": "=1+1", "minutes": 0.0, "readings": [5.0, 6.5]},
    {"tier": "plus", "town": "101", "minutes": -2.0, "readings": [7.0, 8.0]},
]
REST = pd.DataFrame({"reward": [1.0, 2, 3, 4], "action": ["call", "wait", "wait", "call"], "terminated": [0, 0, 0, 1]})
FLAT = pd.DataFrame(STATES).join(REST)
PARTED = FLAT.drop(columns="readings").join(pd.DataFrame(FLAT.readings.tolist()).add_prefix("readings_"))
NESTED = REST.assign(state=STATES, next_state=[*STATES[1:], None])


def check(batch, spec=SPEC):
    normal = tdstream.load_spec(spec).schema.check_states(STATES)
    np.testing.assert_array_equal(batch.state, normal)
    np.testing.assert_array_equal(batch.next_state[:3], normal[1:])
    assert (batch.action.tolist(), batch.reward.tolist()) == ([1, 0, 0, 1], [1, 2, 3, 4])
    assert batch.terminated.tolist() == [False, False, False, True]


def written(frame, path):
    if path.suffix == ".xlsx":
        pl.from_pandas(frame).write_excel(path)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path)
    return path


def with_next(frame, pattern):
    states = frame.drop(columns=REST.columns)
    return frame.join(states.shift(-1).rename(columns=pattern.format))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "feather"])
@pytest.mark.parametrize("frame", [FLAT, PARTED, with_next(FLAT, "next_{}"), with_next(PARTED, "{} Next")])
def test_every_format_gives_the_same_rows(tmp_path, suffix, frame):
    check(read_all(written(frame, tmp_path / f"log.{suffix}"), SPEC))


def test_sheets_frames_and_nested_objects_give_them_too(tmp_path):
    sources = [FLAT, PARTED.rename(columns=str.upper), pl.from_pandas(FLAT), NESTED, NESTED.to_dict("list")]
    sources += [written(NESTED, tmp_path / name) for name in ("a.jsonl", "a.parquet")]
    for source in [*sources, written(PARTED, tmp_path / "a.xlsx"), FLAT.astype({"town": "category"})]:
        check(read_all(source, SPEC))


def test_a_first_record_may_lack_parts(tmp_path):
    first = {"state": {"tier": "plus"}, "next_state": None, "reward": 0, "action": "wait", "terminated": 1}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(first) + "\n" + NESTED.to_json(orient="records", lines=True))
    check(read_all(path, SPEC)[1:])


def test_columns_may_have_other_names():
    frame = with_next(FLAT, "to_{}").rename(columns={"tier": "plan"})
    columns = {"state": ["plan", *list(STATE)[1:]], "next_state": [f"to_{name}" for name in STATE]}
    check(read_all(frame, SPEC | {"columns": columns}))
    with pytest.raises(InputError, match=r"column tier: \[state\] has it, but the log does not"):
        read_all(frame, SPEC)


def test_a_vector_may_be_missing_and_a_column_serves_one_entry():
    log = {"v_1": ["[1, null]", "NA"], "reward": [0, 0], "terminated": [1, 1]}
    spec = {"name": "log", "state": {"v_1": {"size": 2}}}
    np.testing.assert_array_equal(read_all(log, spec).state, [[1, np.nan], [np.nan, np.nan]])
    with pytest.raises(InputError, match="column v_1: it could be either v_1 or v1"):
        read_all(log, spec | {"state": {"v_1": "number", "v1": "number"}})


def labels_read(cells, kind="label", **columns):
    spec = {"name": "log", "state": {"town": kind}, "columns": {"reward": 0, "last_row": "terminated"} | columns}
    return tdstream.load_spec(spec).schema.named.columns(read_all({"town": cells}, spec).state)["town"].tolist()


def test_spellings_of_labels():
    cells = ["101.0", "101", " Oslo ", "TRUE", "True", "None", "NA", "NULL", "", "nan"]
    assert labels_read(cells) == ["101", "101", "Oslo", "true", "true", "None", "NA", None, None, None]
    assert labels_read(["NA", "NULL"], missing=["NA"]) == [None, "NULL"]
    assert labels_read([101.0, np.nan, 1.5]) == ["101", None, "1.5"]
    assert labels_read([" OSLO", "NA", "n/a", "7.0"], ["Oslo", "NA", 7]) == ["Oslo", "NA", None, "7"]
    assert labels_read([True, False], ["false", "true"]) == ["true", "false"]
    for pair in (["Oslo", "oslo"], ["007", "7"], ["Zoë", "ZoÃ«"], ["Ely", "Ely\0"]):
        with pytest.raises(InputError, match=r"row 1, column town: .* may be one label or two"):
            labels_read(pair)
        assert labels_read(pair, similar_labels="same") == pair[:1] * 2
        assert labels_read(pair, similar_labels="different") == pair
    with pytest.raises(InputError, match="row 1, column town: expected one of the spec's labels for town"):
        labels_read([7, 0], ["Oslo", 7])


@pytest.mark.parametrize(
    ("column", "cell", "problem"),
    [
        ("minutes", "soon", "expected a number"),
        ("minutes", "inf", "inf is not a finite"),
        ("tier", "gold", "expected one of the spec's labels"),
        ("action", "run", "expected one of the spec's actions"),
        ("readings_1", "-inf", "-inf is not a finite"),
    ],
)
@pytest.mark.parametrize("has_next", [False, True])
def test_a_bad_cell_is_named(tmp_path, column, cell, problem, has_next):
    frame = (with_next(PARTED, "next_{}") if has_next else PARTED).astype(object)
    frame.loc[2, column] = cell
    with pytest.raises(InputError, match=f"row 4, column {column}: {problem}"):
        read_all(written(frame, tmp_path / "log.csv"), SPEC)


def test_next_states_that_were_never_seen_are_not_taken_for_missing_values():
    frame = with_next(FLAT, "next_{}").assign(terminated=0)
    with pytest.raises(InputError, match="row 3, column next_tier: the whole next state is blank"):
        read_all(frame, SPEC)
    assert len(read_all(frame, SPEC | {"columns": {"next_state": False, "last_row": "truncated"}})) == 3
    with pytest.raises(InputError, match="column next_tier: it may hold the next state"):
        read_all(frame.drop(columns="next_town"), SPEC)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "npz"])
@pytest.mark.parametrize("name", ["minutes", "reward", "@home"])
def test_exported_transitions_read_back(tmp_path, suffix, name):
    spec = SPEC | {"state": {name if key == "minutes" else key: kind for key, kind in STATE.items()}}
    batch, path = read_all(FLAT, SPEC), tmp_path / f"out.{suffix}"
    schema = tdstream.load_spec(spec).schema
    files.export.transitions([batch], schema, path)
    again = read_all(path, spec | {"columns": {"reward": "other"}})
    np.testing.assert_array_equal(again.state, batch.state)
    check(again)
    if (suffix, name) == ("csv", "minutes"):
        exported = pd.read_csv(path, keep_default_na=False)
        assert exported.town.tolist() == ["NA", "", "'=1+1", "101"]
        assert (exported.next_tier[0], exported.action[0]) == ("plus", "call")


def test_a_design_sees_the_whole_log_and_every_row_is_learned(tmp_path, monkeypatch):
    monkeypatch.setattr("tdstream.estimators.design.sample._MOST_ROWS", 500)
    monkeypatch.setattr(table, "_CHUNK_ROWS", 300)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 2048)
    towns = np.repeat(["Ayr", "Ely", "Rye"], 1000)
    log = pd.DataFrame({"town": towns, "reward": np.arange(3000.0), "terminated": 1, "action": np.arange(3000) % 2})
    tabular = {"gamma": 0.9, "features": {"kind": "tabular"}}
    models = {"auto": {"gamma": 0.9}, "policy": tabular | {"algorithm": "lspi"}}
    spec = {"name": "log", "state": {"town": "label"}, "actions": 2, "models": models}
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(log.to_csv().encode())))
    shares = []
    for source in (log, "-"):
        result = tdstream.fit(spec, source, progress=shares.append if source is log else None)
        asked = {"town": ["Ayr", "Ely", "Rye"]}
        np.testing.assert_allclose(result["auto"].value(asked), [499.5, 1499.5, 2499.5], rtol=1e-6)
        np.testing.assert_allclose(result["policy"].value(asked), [500, 1500, 2500], rtol=1e-4)
        assert result["auto"].transitions == 3000
    assert sum(shares) == pytest.approx(1)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each step ends its episode, so a value is the mean reward: 10 for plus, 1 for the upper bin, 5 for a call."""
    folder = tmp_path_factory.mktemp("named")
    rows = [(tier, x, action) for tier in ("basic", "plus") for x in (2, 8) for action in ("wait", "call")] * 40
    log = pd.DataFrame(rows, columns=["tier", "x", "action"]).assign(terminated=True)
    log["reward"] = 10 * (log.tier == "plus") + (log.x > 5) + 5 * (log.action == "call")
    log.to_csv(folder / "log.csv")
    (folder / "spec.toml").write_text(
        'name = "s"\nactions = ["wait", "call"]\n[state]\ntier = "label"\nx = { low = 0, high = 10, bins = 2 }\n'
        '[models.m]\nalgorithm = "lspi"\ngamma = 0.5\nfeatures = "tabular"\nridge = 0\n'
    )
    assert (
        "m is a table over tier, x"
        in run("fit", folder / "spec.toml", folder / "log.csv", "--out", folder / "m.npz").output
    )
    return folder / "m.npz"


def test_value_takes_and_prints_states_by_name(saved):
    def values(*words):
        return json.loads(run("value", saved, *words, "--json").stdout)

    pairs = values("tier=plus", "X=9", "x=1", "tier=basic")
    assert pairs["states"] == [{"tier": "plus", "x": 9}, {"tier": "basic", "x": 1}]
    assert (pairs["values"], pairs["greedy_names"]) == (pytest.approx([16, 5]), ["call", "call"])
    assert values('{"x": 9, "tier": "plus"}')["values"] == pytest.approx([16])
    assert values(saved.with_name("log.csv"))["values"][:4] == pytest.approx([5, 5, 6, 6])
    heading, *rows = (line.split() for line in run("value", saved).stdout.splitlines())
    assert heading[:3] + heading[-3:] == ["tier", "x", "value", "greedy", "Q(wait)", "Q(call)"]
    assert [row[:3] for row in rows] == [
        ["basic", "2.5", "5"],
        ["basic", "7.5", "6"],
        ["plus", "2.5", "15"],
        ["plus", "7.5", "16"],
    ]
    for words, problem in [(["tier=plus"], "lacks 'x'"), (["x=high"], "expected a number"), (["y=1"], "no part of")]:
        assert problem in run("value", saved, *words).stderr


def test_an_argument_is_read_like_a_cell_of_a_file(tmp_path):
    state = {"tier": ["basic", "plus"], "town": "label", "minutes": "number", "r": {"size": 2}}
    log = {"tier": ["basic", "plus"] * 20, "town": ["NA", "7"] * 20, "minutes": range(40), "r": np.ones((40, 2))}
    spec = {"name": "s", "state": state, "models": {"m": {"gamma": 0}}, "columns": {"reward": 1, "missing": ["?"]}}
    tdstream.fit(spec, log | {"terminated": [True] * 40})["m"].save(saved := tmp_path / "m.npz")
    rows = [("Plus", "NA", "NA", "[1,2]"), ("null", "7.0", "$1,200.50", ""), ("BASIC", "?", "?", "[NA,2]")]
    pd.DataFrame(rows, columns=list(state)).to_csv(tmp_path / "q.csv")
    words = [f"{name}={cell.strip('[]')}" for row in rows for name, cell in zip(state, row, strict=True)]
    typed, filed = (json.loads(run("value", saved, *each, "--json").stdout) for each in (words, [tmp_path / "q.csv"]))
    assert typed == filed
    assert typed["states"][0] == {"tier": "plus", "town": "NA", "minutes": None, "r": [1, 2]}
    assert json.loads(run("value", saved, *words[:3], "r=,2", "--json").stdout)["states"][0]["r"] == [None, 2]


def test_push_tells_long_numbered_labels_apart(client, name):
    stream = client.create({"name": name, "state": {"shop": "label"}})
    for first in 2**40, 2**40 + 50:
        log = {"shop": first + np.arange(50), "reward": [1] * 50, "terminated": [True] * 50}
        assert [tdstream.push(stream, log).sent for _ in range(2)] == [50, 0]


def test_results_are_exported_by_name(saved, tmp_path):
    run("export", saved, "values", "--out", tmp_path / "v.csv")
    values = pd.read_csv(tmp_path / "v.csv")
    assert values[["tier", "x", "greedy"]].values.tolist()[3] == ["plus", 7.5, "call"]
    assert values.q_wait.tolist() == pytest.approx([0, 1, 10, 11], abs=1e-6)
    run("export", saved, "values", "--states", tmp_path / "v.csv", "--out", tmp_path / "again.csv")
    assert (tmp_path / "again.csv").read_text() == (tmp_path / "v.csv").read_text()
    run("export", saved, "coefficients", "--out", tmp_path / "c.csv")
    coefficients = pd.read_csv(tmp_path / "c.csv").set_index(["action", "feature"]).coefficient
    assert coefficients["call", "tier=plus, x=5..10"] == pytest.approx(16)
    assert "call    tier=plus, x=5..10" in run("coefficients", saved).stdout
