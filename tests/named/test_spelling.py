"""A state that is written as it was in the log gets the value that it was fitted with."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import tdstream
from tdstream import InputError
from tdstream.cli.main import main

WORTH = np.tile([10.0, 20, 30], 40)
BINS = {"low": 0, "high": 3, "bins": 3}
TABLE = {"gamma": 0.5, "features": "tabular"}
# The kind, the keys of [columns], and cells that are worth 10, 20, 30, 10, ...
CASES = {
    "placeholder": (BINS, {"missing": ["-1"]}, [0.5, 1.5, -1]),
    "single precision": (BINS, {"missing": ["-9.9"]}, np.array([0.5, 1.5, -9.9], np.float32)),
    "stand-in": (BINS, {"missing": ["-1"], "blank": {"state": 2.5}}, [0.5, 1.5, -1, 0.5, 1.5, None]),
    "words": (BINS, {"missing": ["?"]}, ["0.5", "1.5", "?", "0.5", "1.5", "NA"]),
    "money": (BINS, {}, ["$0.50", "$1.50", "$2.50"]),
    "percent": (BINS, {}, ["50%", "150%", "250%"]),
    "commas": (BINS | {"high": 3000}, {}, ["500,5", "1.500", "2.500"]),
    "similar": ("label", {"similar_labels": "same"}, ["a", "007", "C", "A", "7", "c."]),
    "null": ("label", {}, ["a", "NA", "null"]),
    "missing label": ("label", {"missing": ["-1"]}, ["a", "null", "-1"]),
    "escaped": ("label", {}, ["'=a", "1.01e+02", "e\u0301", "=a", "101", "é"]),
    "fractions": ("label", {}, [0.5, 1.5, 2.5]),
    "bins": ("label", {}, pd.cut([1, 3, np.nan], [0, 2, 4])),
    "listed": (["a", "b"], {"missing": ["?"]}, ["A", "b", "?", "a", " B", "None"]),
}


def log_of(cells, name="x"):
    return pd.DataFrame({name: pd.Series(cells).take(np.arange(len(WORTH)) % len(cells)).array, "reward": WORTH})


def fitted(shape, columns, log, model=TABLE):
    spec = {"name": "log", **shape, "columns": columns, "models": {"m": model}}
    return tdstream.fit(spec, log.assign(terminated=True))["m"]


@pytest.mark.parametrize("model", [TABLE, {"gamma": 0.5}], ids=["table", "auto"])
@pytest.mark.parametrize("case", CASES)
def test_the_logs_own_cells_get_their_values(case, model, tmp_path):
    kind, columns, cells = CASES[case]
    fitted({"state": {"x": kind}}, columns, log := log_of(cells), model).save(path := tmp_path / "e.npz")
    estimate = tdstream.load(path)
    assert_allclose(values := estimate.value(log), WORTH, atol=0.5)
    assert_allclose(estimate.value(estimate.checked(log)), values)
    for row in range(6):  # alone, a cell shows neither the decimal mark nor the first spelling
        assert_allclose(estimate.value(one := log[row : row + 1]), values[row])
        assert_allclose(tdstream.score(estimate, one.assign(terminated=True)).value, values[row])
        assert not estimate.unsupported(one).any()
        if isinstance(cell := log.x[row], str):
            printed = CliRunner().invoke(main, ["value", str(path), f"x={cell}", "--json"]).stdout
            assert_allclose(json.loads(printed)["values"], values[row])


@pytest.mark.parametrize(
    ("shape", "columns", "cells"),
    [
        ({"states": ["a", "b", "c"]}, {"missing": ["?"], "blank": {"state": "c"}}, ["A", " b", "?"]),
        ({"states": 3}, {"missing": ["-1"], "blank": {"state": 2}}, [0, 1, -1]),
        ({"state_size": 1}, {"missing": ["-1"], "blank": {"state": 3}}, [1, 2, -1]),
        ({"state_size": 1}, {}, ["$1", "$2", "$3"]),
        ({"state_size": 2}, {}, ["[1, 0]", "[2, 1]", "[3, 0]"]),
        ({"state": {"state": {"size": 2}}}, {}, ["[1, 0]", "[2, 1]", "[3, 0]"]),
    ],
)
def test_other_states_are_read_likewise(shape, columns, cells):
    estimate = fitted(shape, columns, log := log_of(cells, "state"), {"gamma": 0.5})
    assert_allclose(estimate.value(log[["state"]]), WORTH, atol=0.5)


def test_what_cannot_be_read_is_named():
    estimate = fitted({"state": {"x": BINS, "y": ["a"]}}, {}, log_of([0.5, 1.5, 2.5]).assign(y="a"))
    with pytest.raises(InputError, match=r"row 2, column state\.x: expected a number, got 'high'"):
        estimate.value({"x": ["$1", None, "high"], "y": "a"})
    with pytest.raises(InputError, match=r"row 1, column state\.y: 'b' is not one of its labels"):
        estimate.value({"x": 1, "y": ["A", "b"]})
    columns = {"missing": ["-1"], "blank": {"state": "skip"}}
    with pytest.raises(InputError, match="-1 is listed as missing"):
        fitted({"state_size": 1}, columns, log_of([1, 2, -1], "state"), {"gamma": 0.5}).value([-1])


def test_a_frame_is_read_by_the_logs_columns():
    log = log_of([0.5, 1.5, 2.5], "start").assign(x=0.5)
    estimate = fitted({"state": {"x": BINS}}, {"state": "start", "ignore": "x"}, log)
    assert_allclose(estimate.value(log), WORTH)
    assert_allclose(estimate.value({"x": 2.5}), 30)


def test_what_a_model_learned_as_it_stands_stays():
    spec = tdstream.load_spec({"name": "s", "state": {"x": BINS, "y": "label"}, "models": {"m": TABLE}})
    batch = tdstream.Transitions(states := {"x": [-1, None, 1], "y": ["a", "a", "null"]}, WORTH[:3], None, True)
    model = spec.designed("m", batch).build("m")
    model.learn_many(batch)
    assert_allclose(model.estimate().replace(columns={"missing": ["-1", "null"]}).value(states), WORTH[:3])


def test_only_numbers_in_text_need_more_than_a_worker_has(tmp_path):
    log = log_of([0.5, 1.5, -1]).assign(y="town")
    columns = {"missing": ["-1", "?"], "similar_labels": "same"}
    fitted({"state": {"x": BINS, "y": "label"}}, columns, log).save(tmp_path / "e.npz")
    program = """
import sys
sys.modules.update(dict.fromkeys(["numba", "scipy", "pyarrow", "pandas"]))
from tdstream.estimators.estimate import load
print(load("e.npz").value({"x": [-1, "?", 0.5], "y": "TOWN"}).round().tolist())
load("e.npz").value({"x": "$1", "y": "town"})
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[30.0, 30.0, 10.0]\n"
    assert done.stderr.endswith("expected a number, got '$1': text is read only with PyArrow\n")
