"""`fit` gives known values."""

import json

import numpy as np
import pandas as pd
import pytest

import tdstream
from tdstream.errors import DivergedError, InputError, NoValueError
from tests.files.helpers import TABULAR, run, spec_of, walks

WALK_SPEC = """
name = "walk"
states = 5
[models.lstd]
gamma = 1.0
features = { kind = "tabular" }
[models.td]
algorithm = "td"
gamma = 1.0
features = { kind = "tabular" }
"""


def test_the_command_saves_values_and_shows_held_out_error(saved, tmp_path):
    spec, log = saved(WALK_SPEC, "walk.toml"), saved(walks(2000).to_csv())
    shown = run("fit", spec, log, "--out", tmp_path / "walk.npz")
    assert "2,000 terminated" in shown.output and "held-out error" in shown.output
    assert tdstream.load(tmp_path / "walk.npz").value(range(5)) == pytest.approx(np.arange(1, 6) / 6, abs=0.03)
    models = json.loads(run("fit", spec, log, "--json").stdout)["models"]
    # A return is 0 or 1: a constant is off by a half, and the true values by the root of 35/162.
    assert models["lstd"]["held_out"]["baseline"] == pytest.approx(0.5, abs=0.01)
    assert models["lstd"]["held_out"]["error"] == pytest.approx((35 / 162) ** 0.5, abs=0.02)
    assert models["td"]["coefficients"] == pytest.approx(np.arange(1, 6) / 6, abs=0.1)
    assert list(json.loads(run("fit", spec, log, "--model", "td", "--json").stdout)["models"]) == ["td"]


def test_the_command_ranks_the_models_and_says_why_a_state_has_no_value(saved):
    spec = saved(WALK_SPEC.replace("states = 5", "states = 6"), "walk.toml")
    log = saved(walks(500).to_csv())
    (ranking,) = tdstream.fit(spec, log).rankings
    assert sorted(ranking.order) == ["lstd", "td"]
    shown = run("fit", spec, log).output
    assert str(ranking) in shown and "No value for 5: " in shown


def test_the_command_never_writes_over_its_input(saved, tmp_path):
    np.savez(log := tmp_path / "log.npz", **walks(5))
    before = log.read_bytes()
    assert "would overwrite" in run("fit", saved(WALK_SPEC, "walk.toml"), log, "--out", log).output
    assert log.read_bytes() == before


def test_a_time_limit_is_no_ending():
    log = {"state": [0] * 100, "reward": [1] * 100, "episode_starts": np.arange(100) % 10 == 0}
    spec = spec_of({"time_limit": 10}, states=1, models={"m": {"gamma": 0.9, "features": TABULAR}})
    assert tdstream.fit(spec, log)["m"].value([0]) == pytest.approx([10])


def test_silence_keeps_customers_who_stopped_from_inflating_values():
    """Customers buy at random every 20 days on average, and stop for good after 3 purchases in 10."""
    random, rows = np.random.default_rng(0), []
    for customer in range(20_000):
        days = random.uniform(0, 300) + np.cumsum(random.exponential(20, random.geometric(0.3)))
        rows += [(customer, day, "bought", 1.0) for day in days[days < 400]]
    log = pd.DataFrame(rows, columns=["trajectory", "day", "state", "reward"])
    truth = 1 / (1 - 0.7 / (1 - 20 * np.log(0.99)))

    def fitted(**columns):
        states = ["bought", "quiet", "gone"]
        models = {"m": {"gamma": 0.99, "features": TABULAR}}
        return tdstream.fit(spec_of({"time": "day", "time_unit": "days"} | columns, states=states, models=models), log)

    naive, aware = fitted(), fitted(silence={"every": 60, "states": ["quiet", "gone"], "until": 400})
    assert naive["m"].value("bought") > 2 * truth and "columns.silence" in naive.summary.caution
    assert aware["m"].value("bought") == pytest.approx([truth], rel=0.02)
    assert aware.summary.caution is None


def test_control_models_share_one_reading(small_chunks):
    """Action 1 moves to state 1, which pays 1 a step; action 0 moves to state 0."""
    state, action = np.tile([0, 0, 1, 1], 10), np.tile([0, 1, 0, 1], 10)
    log = {"state": state, "action": action, "reward": state, "next_state": action}
    common = {"gamma": 0.5, "features": TABULAR}
    models = {
        "best": common | {"algorithm": "lspi"},
        "recent": common | {"algorithm": "lspi", "samples": 12},
        "stay_away": common | {"algorithm": "lstdq", "policy": [0, 0]},
    }
    result = tdstream.fit(spec_of(states=2, actions=2, models=models), log)
    assert result["best"].converged
    assert result["best"].q([0, 1]) == pytest.approx(np.array([[0.5, 1], [1.5, 2]]))
    assert result["stay_away"].q([0, 1]) == pytest.approx(np.array([[0, 0.5], [1, 1.5]]))
    assert result["recent"].coverage == {"samples": 12, "unused": 28}
    with pytest.raises(InputError, match="row 21, column action"):
        tdstream.fit(spec_of(states=2, actions=2, models=models), log | {"action": action + (np.arange(40) == 21)})


def test_a_model_that_fails_leaves_the_others():
    log = {"state": [100.0] * 2000, "reward": [1] * 2000}
    identity = {"features": {"kind": "identity"}}
    models = {
        "endless": identity | {"gamma": 1.0},
        "wild": identity | {"gamma": 0.9, "algorithm": "td", "step": 0.1},
        "fine": identity | {"gamma": 0.9},
    }
    result = tdstream.fit(spec_of(state_size=1, models=models), log)
    assert list(result) == ["fine"]
    assert result["fine"].value([100]) == pytest.approx([10])
    with pytest.raises(DivergedError):
        result["wild"]
    with pytest.raises(NoValueError):
        tdstream.fit(spec_of(state_size=1, models={"endless": models["endless"]}), log)


def test_bounds_refuse_a_row_as_a_stream_would():
    spec = {
        "name": "s",
        "states": 1,
        "bounds": {"reward": [0, 5]},
        "models": {"m": {"gamma": 0.5, "features": "tabular"}},
    }
    with pytest.raises(InputError, match="row 1, column reward: 6 is outside"):
        tdstream.fit(spec, {"state": [0, 0, 0], "reward": [5, 6, 0]})
