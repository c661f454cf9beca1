"""`value` and `coefficients`, mostly on saved estimates with known answers."""

import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import tdstream
from tdstream import Transitions, sim
from tdstream.cli.output import figures
from tests.cli.helpers import ROOT
from tests.estimators.test_planning import planned


@pytest.fixture
def saved(tmp_path):
    def save(batch, features, algorithm="lstd", gamma=1.0, **stream):
        model = {"algorithm": algorithm, "gamma": gamma, "features": features}
        spec = tdstream.load_spec({"name": "s", "models": {"m": model}, **stream})
        if algorithm == "lspi":
            estimate = spec.improve("m", batch)
        else:
            learner = spec.build("m")
            learner.learn_many(batch)
            estimate = learner.estimate()
        estimate.save(tmp_path / "saved.npz")
        return tmp_path / "saved.npz"

    return save


@pytest.fixture
def customers(saved):
    batch = Transitions(["trial", "paid"], [[1, 0], [10, 2]], ["paid", "paid"], [False, True])
    return saved(batch, {"kind": "tabular"}, states=["trial", "paid", "new\x1b[2J"], rewards=["sales", "cost"])


@pytest.fixture
def plane(saved):
    """V(x, y) = 2x + 3y"""
    return saved(Transitions(np.eye(2), [2, 3], np.eye(2), True), {"kind": "identity"}, state_size=2)


def rows(result):
    """The table's cells, without the reasons that may follow them."""
    return [line.partition("  (")[0].split() for line in result.stdout.splitlines()]


def test_labels_signals_and_missing_data_in_a_table(cli, customers):
    assert rows(cli("value", customers))[1:] == [
        ["trial", "sales", "11", "too", "little", "data"],
        ["trial", "cost", "2", "too", "little", "data"],
        ["paid", "sales", "10", "too", "little", "data"],
        ["paid", "cost", "2", "too", "little", "data"],
        [r"new\x1b[2J", "sales", "no", "data", "-"],
        [r"new\x1b[2J", "cost", "no", "data", "-"],
    ]
    assert rows(cli("coefficients", customers))[:3] == [
        ["feature", "sales", "cost"],
        ["trial", "11", "2"],
        ["paid", "10", "2"],
    ]


def test_missing_data_is_null_in_json(cli, customers):
    answer = cli("value", customers, "paid", "new\x1b[2J", "--json")
    assert answer["states"] == ["paid", "new\x1b[2J"]
    assert answer["values"] == [pytest.approx([10, 2]), [None, None]]
    assert answer["low"][0] == [None, None]
    assert cli("coefficients", customers, "--json")["visited"] == [True, True, False]


@pytest.mark.parametrize("words", [["-1,0.5"], ["[-1, 0.5]"], ["-1", ".5"], ["-1,", "5e-1"], ["--", "-1 0.5"]])
def test_a_vector_can_be_typed_in_the_usual_ways(cli, plane, words):
    assert cli("value", "--json", plane, *words)["values"] == pytest.approx([-0.5])


def test_states_from_standard_input(cli, plane):
    assert cli("value", plane, "-", "--json", input="1,0\n\n0 1\n")["values"] == pytest.approx([2, 3])
    assert cli("value", plane, "-", "--json", input="")["values"] == []


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["1,2,3"], 1, "expected 2 numbers"),
        (["1,x"], 1, "expected 2 numbers"),
        (["1,1", "1,nan"], 1, "state 1,nan"),
        ([], 2, "such as 0,0"),
        (["--frsh", "1,1"], 2, "No such option"),
        (["--fresh", "1,1"], 2, "for streams"),
        (["--level", "95", "1,1"], 2, "--level"),
    ],
)
def test_a_bad_query_names_its_cause(cli, plane, words, status, message):
    assert message in cli("value", plane, *words, status=status).stderr


def test_an_unknown_label_lists_the_known_ones(cli, customers):
    assert "trial, paid" in cli("value", customers, "gone", status=1).stderr


def test_a_missing_or_damaged_file_is_one_line(cli, tmp_path):
    path = tmp_path / "x.npz"
    assert cli("value", path, 0, status=1).stderr == f"Error: {path}: No such file or directory\n"
    path.write_text("not an estimate")
    assert cli("value", path, 0, status=1).stderr.count("\n") == 1


def test_intervals_are_the_estimates_own(cli, saved):
    path = saved(sim.random_walk().episodes(500, seed=0), {"kind": "tabular"}, states=5)
    answer = cli("value", path, 1, 3, "--level", 0.8, "--json")
    np.testing.assert_allclose([answer["low"], answer["high"]], tdstream.load(path).interval([1, 3], 0.8))
    assert "80% interval" in cli("value", path, "--level", 0.8).stdout


def test_a_policy_shows_q_and_greedy_actions(cli, saved):
    chain = sim.chain_walk()
    path = saved(chain.path(20_000, seed=0), {"kind": "tabular"}, "lspi", 0.9, states=4, actions=2)
    answer = cli("value", path, "--json")
    assert answer["greedy"] == [1, 1, 0, 0]
    np.testing.assert_allclose(answer["q"], chain.optimal_q(), atol=0.15)
    result = cli("value", path)
    assert [row[-3] for row in rows(result)] == ["greedy", "1", "1", "0", "0"]
    assert "converged" in result.stderr
    assert [row[:2] for row in rows(cli("coefficients", path))[4:6]] == [["0", "3"], ["1", "0"]]


def test_a_planned_policy_is_printed_with_its_action_even_where_it_has_no_values(cli, tmp_path):
    policy = planned(0.0)
    policy.save(path := tmp_path / "plan.npz")
    result = cli("value", path, -0.5, 0.8)
    assert [row[5] for row in rows(result)[1:]] == ["1", "0"]
    assert result.stderr.endswith("LSPI on 2,000 transitions; planned\n")
    policy.replace(weights=policy.weights + 1e6).save(path)  # far more than the rewards could add up to
    printed = cli("value", path, -0.5, "--json")
    assert (printed["q"], printed["greedy"]) == ([[None, None]], [1])
    assert rows(cli("value", path, -0.5))[1][:5] == ["-0.5", "no", "data", "-", "1"]


@pytest.mark.parametrize(
    ("numbers", "shown"),
    [
        ([1000229.61, 1000226.52, 1000232.64], "1000229.6 1000226.5 1000232.6"),
        ([1000229.61, 999000, 1001000], "1000230 999000 1001000"),
        ([0.123456789, 0.1, 0.2], "0.123457 0.1 0.2"),
        ([-3.00000121e-7, -3.00000212e-7, -3.00000044e-7], "-3.0000012e-07 -3.0000021e-07 -3.0000004e-07"),
        ([2.5, 2.5 - 1e-10, 2.5 + 1e-10], "2.5 2.5 2.5"),
        ([1000229.61, -np.inf, np.inf], "1000230 -inf inf"),
        ([np.nan, None, None], "no data - -"),
        ([0.0, -0.012, 0.013], "0 -0.012 0.013"),
    ],
)
def test_digits_follow_the_intervals_width(numbers, shown):
    assert " ".join(figures(*numbers)) == shown


def test_every_command_prints_enough_digits_to_tell_a_value_from_its_bounds(cli, client, name):
    table = {"gamma": 0.5, "features": {"kind": "tabular"}}
    models = {"near": table, "rate": {"algorithm": "average", "features": {"kind": "tabular"}}}
    stream = client.create({"name": name, "states": 2, "watch": {"first": 0}, "models": models})
    rng = np.random.default_rng(0)
    path = rng.integers(2, size=3001)
    with stream.writer() as writer:
        writer.extend(Transitions(path[:-1], rng.normal(1e6, 10, 3000), path[1:], truncated=np.arange(3000) % 10 == 9))
    cli("learn", name, "--burst")
    near, rate = stream.estimate("near"), stream.estimate("rate")
    first = np.ravel([near.value([0]), *near.interval([0])])
    expected = {
        ("value", name, 0): first,
        ("status", name): first,
        ("history", name): first[:1],
        ("start", name): near.start_value(),
        ("gain", name, "--model", "rate"): [rate.gain, *rate.gain_interval()],
    }
    for command, numbers in expected.items():
        printed = np.array(re.findall(r"\d{6,}(?:\.\d+)?", cli(*command).stdout), float)
        assert max(abs(printed - number).min(initial=np.inf) for number in numbers) < 0.06, command


def test_a_verdict_names_the_reward_that_it_is_of(cli, client, name):
    """A line through the origin has all of one reward, and cannot reach the other."""
    line = {"gamma": 0.5, "features": {"kind": "identity"}}
    models = {"bare": line, "full": line | {"features": {"kind": "polynomial", "degree": 1}}}
    stream = client.create({"name": name, "state_size": 1, "rewards": ["sales", "risk"], "models": models})
    rng = np.random.default_rng(0)
    states = rng.normal(size=(2000, 1))
    with stream.writer() as writer:
        writer.extend(Transitions(states, rng.normal(states * [3, 0] + [0, 5]), None, True))
    cli("learn", name, "--burst")
    ranked = cli("rank", name).stdout
    assert "most accurate for sales." in ranked and "the mean return: bare (for risk)." in ranked
    shown = cli("status", name).stdout
    assert "bare: its held-out error for risk is worse" in shown and "full: its held-out" not in shown
    assert "held-out error (sales risk)" in shown


def doubled(states):
    return 2 * states


def test_code_in_a_saved_estimate_runs_only_when_allowed(saved):
    function = f"{__name__}:doubled"
    path = saved(
        Transitions([1.0], [4], [0.0], True), {"kind": "function", "function": function, "size": 1}, state_size=1
    )
    command = [sys.executable, "-m", "tdstream", "value", path, "3"]
    refused = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert refused.returncode == 1
    assert f"--allow {function}" in refused.stderr
    assert subprocess.check_output([*command, "--allow", function], text=True, cwd=ROOT).split()[5] == "12"


def test_states_that_are_codes_are_listed_and_asked_by_them(cli, tmp_path):
    spec = {"name": "coded", "states": [20, 10], "models": {"m": {"gamma": 0.5, "features": {"kind": "tabular"}}}}
    log = {"state": [10, 20], "reward": [1, 2], "next_state": [10, 20], "terminated": [True, True]}
    tdstream.fit(spec, pa.table(log))["m"].save(saved := tmp_path / "coded.npz")
    listed = cli("value", saved, "--json")
    assert (listed["states"], listed["values"]) == ([20, 10], pytest.approx([2, 1]))
    assert cli("value", saved, 10, "--json")["values"] == pytest.approx([1])
    assert cli("coefficients", saved).stdout.split()[2:] == ["20", "2", "10", "1"]


def test_value_says_what_rests_on_no_data_and_why_a_state_has_no_value(cli, saved):
    """One row in 500 from state 0 leads to state 1, which has no rows of its own."""
    following = (np.arange(5000) % 500 == 0).astype(int)
    batch = Transitions(np.zeros(5000, int), np.ones(5000), following, truncated=True)
    file = saved(batch, {"kind": "tabular"}, gamma=0.9, states=2)
    estimate = tdstream.load(file)
    share, reason = estimate.unsupported([0])[0], estimate.reasons([1])[0]
    assert 0 < share < 0.1 and reason
    heading, first, second = cli("value", file).stdout.splitlines()
    assert heading.endswith("unsupported") and first.endswith(f"{100 * share:.3g}%") and second.endswith(f"({reason})")
    found = cli("value", file, "--json")
    assert (found["unsupported"][0], found["reasons"]) == (share, [None, reason])
    assert "reasons" not in cli("value", file, 0, "--json")


def test_rank_puts_the_better_model_first_and_leaves_out_those_with_no_statistics(cli, client, name):
    table = {"gamma": 1.0, "features": {"kind": "tabular"}}
    flat = table | {"features": {"kind": "polynomial", "degree": 0}}
    models = {"flat": flat, "table": table, "online": table | {"algorithm": "td"}}
    stream = client.create({"name": name, "states": 5, "models": models})
    with stream.writer() as writer:
        writer.extend(sim.random_walk().episodes(3000, seed=0))
    cli("learn", name, "--burst")
    shown = cli("rank", name).stdout
    assert shown.index("table") < shown.index("flat") and "online" not in shown
    assert [each["best"] for each in cli("rank", name, "--json")] == ["table"]
    stream.remove_model("flat")
    assert "nothing to rank" in cli("rank", name, status=1).stderr
