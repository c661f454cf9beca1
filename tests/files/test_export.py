"""Into a real stream and out again."""

import json

import numpy as np
import pandas as pd
import pytest

import tdstream
from tdstream import Transitions, files
from tdstream.errors import FormatError
from tests.files.helpers import TABULAR, by_lane, read_all, run, spec_of, steps, walks

MODELS = {"lstd": {"gamma": 1.0, "lambda": 0.5, "features": TABULAR}}
FORMATS = [".csv", ".tsv", ".jsonl", ".parquet", ".npz"]


@pytest.fixture
def stream(client, name):
    return client.create({"name": name, "states": 5, "retain_mb": 16, "models": MODELS})


def drain(client, stream):
    tdstream.Learner(client, stream.name).run(burst=True)
    return stream.estimate()


def test_push_and_the_learner_give_what_fit_gives(client, stream, server_url, saved, tmp_path):
    log = walks(200)
    pushed = run("push", stream.name, saved(log.to_csv()), "--url", server_url, "--json")
    assert json.loads(pushed.stdout)["sent"] == len(log)
    again = run("push", stream.name, saved(log.to_csv(sep=";"), "renamed.csv"), "--url", server_url)
    assert f"Sent 0 to {stream.name}; {len(log):,} were there" in again.output
    expected = tdstream.fit(stream.spec, log)
    assert drain(client, stream).coefficients == pytest.approx(expected["lstd"].coefficients, rel=1e-12)

    for what, out in (
        ("statistics", "sums.npz"),
        ("statistics", "sums.csv"),
        ("values", "v.csv"),
        ("transitions", "t.csv"),
    ):
        assert run("export", stream.name, what, "--out", tmp_path / out, "--url", server_url).exit_code == 0
    model, entries = expected.models["lstd"], pd.read_csv(tmp_path / "sums.csv").groupby("matrix")
    with np.load(tmp_path / "sums.npz") as sums:
        assert np.linalg.solve(sums["A"], sums["b"]) == pytest.approx(expected["lstd"].coefficients)
    a = entries.get_group("A").pivot(index="row", columns="column", values="value").fillna(0)
    assert a.to_numpy() == pytest.approx(model.A)
    values = pd.read_csv(tmp_path / "v.csv")
    assert values["value"].to_numpy() == pytest.approx(expected["lstd"].value(range(5)))
    assert (values["low"] < values["value"]).all() and (values["value"] < values["high"]).all()
    assert steps(read_all(tmp_path / "t.csv", stream.spec)) == steps(read_all(log, stream.spec))


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    "top", [{"states": ["=1+1", "-x", "7"]}, {"state_size": 1}, {"state_size": 3, "rewards": ["a", "b"]}]
)
def test_exported_transitions_read_back(tmp_path, small_chunks, suffix, top):
    random = np.random.default_rng(0)
    spec = tdstream.load_spec(spec_of({"state": "theirs", "time_limit": 2, "decimal": ","}, actions=2, **top))
    states = (
        random.integers(3, size=(2, 20)) if "states" in top else random.random((2, 20, spec.schema.width), np.float32)
    )
    rewards = random.random((20, 2) if "rewards" in top else 20)
    ends, lanes = random.integers(4, size=20), random.choice(["a", "b"], 20)
    whole = Transitions(states[0], rewards, states[1], ends == 0, ends == 1, lanes, random.integers(2, size=20))
    batches = [whole[:9], whole[9:].replace(duration=random.random(11), weight=2)]
    path = tmp_path / f"out{suffix}"
    assert files.export.transitions(batches, spec.schema, path) == 20
    back = read_all(path, spec)
    assert by_lane(back) == by_lane(Transitions.concatenate(batches))
    assert back.weight.tolist() == [1] * 9 + [2] * 11
    assert back.action.tolist() == whole.action.tolist()


def test_the_first_export_format_stays_readable(saved):
    text = "state,reward,next_state,terminated,truncated,tdstream_format\n3,0.5,4,false,true,1\n"
    assert steps(read_all(saved(text), spec_of({"state": "theirs"}))) == [(3, 0.5, 4, "cut")]
    with pytest.raises(FormatError, match="upgrade"):
        read_all(saved(text.replace("true,1", "true,3")), spec_of())


def test_csv_is_safe_in_a_spreadsheet(tmp_path):
    labels = ["=SUM(A1)", "+A1", " @x", "never seen"]
    log = {"state": labels[:3], "-cost": [-1, -2, -3], "sales": [4, 5, 6], "terminated": [1] * 3}
    tdstream.fit(spec_of(states=labels, rewards=["-cost", "sales"], models=MODELS), log)["lstd"].save(
        tmp_path / "e.npz"
    )
    run("export", tmp_path / "e.npz", "values", "--out", tmp_path / "values.csv")
    table = pd.read_csv(tmp_path / "values.csv")
    assert table["state"][::2].tolist() == ["'=SUM(A1)", "'+A1", "' @x", "never seen"]
    assert table["unsupported"].tolist() == pytest.approx([0] * 6 + [1] * 2)
    assert table["signal"][:2].tolist() == ["'-cost", "sales"]
    assert table["value"].tolist() == pytest.approx([-1, 4, -2, 5, -3, 6, np.nan, np.nan], nan_ok=True)


def test_the_file_that_was_fitted_can_be_valued(saved, tmp_path):
    log, estimate, out = saved("Title\nwho;where;paid\n1;b;2\n1;a;1\n"), tmp_path / "e.npz", tmp_path / "out.csv"
    columns = {"trajectory": "who", "state": "where", "reward": "paid", "last_row": "terminated"}
    tdstream.fit(spec_of(columns, states=["a", "b"], models=MODELS), log)["lstd"].save(estimate)
    run("export", estimate, "values", "--out", out, "--states", log)
    assert pd.read_csv(out)["value"].tolist() == pytest.approx([3, 1])


def test_a_policy_is_exported_at_the_states_of_a_file(tmp_path, saved):
    log = {"state": [1.0, 1.0], "action": [0, 1], "reward": [2, 3], "terminated": [1, 1]}
    models = {"best": {"algorithm": "lspi", "gamma": 0.9, "features": {"kind": "identity"}}}
    tdstream.fit(spec_of(state_size=1, actions=2, models=models), log)["best"].save(policy := tmp_path / "policy.npz")
    out = tmp_path / "out.csv"
    assert "--states" in run("export", policy, "values", "--out", out).output
    run("export", policy, "values", "--out", out, "--states", saved("state\n2\n-1\n"))
    assert pd.read_csv(out)[["greedy", "q_0", "q_1"]].to_numpy() == pytest.approx(np.array([[1, 4, 6], [0, -2, -3]]))
    run("export", policy, "coefficients", "--out", out)
    assert pd.read_csv(out).to_numpy() == pytest.approx(np.array([[0, 0, 2], [1, 0, 3]]))
