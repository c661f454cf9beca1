"""What the page is told, without a browser."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from tdstream import Transitions, load_spec, sim
from tdstream.cli.main import main
from tdstream.estimators.held_out import Targets, score
from tdstream.service.publishing.trials import VersionReturns
from tdstream.web.intake import Intake, idle_senders
from tdstream.web.views import questions
from tdstream.web.views.returns import challenge
from tdstream.web.views.space import Space, StateSample
from tdstream.web.views.verdict import comparison
from tests.service.helpers import drain, eventually, write
from tests.web.helpers import TABULAR, served

LINE = {"gamma": 0.5, "features": {"kind": "polynomial", "degree": 1}}


def fitted(spec, states, rewards):
    spec = load_spec({"name": "s"} | spec)
    batch, sample = Transitions(states, rewards, None, True), StateSample(spec.schema)
    model = spec.build(next(iter(spec.models)))
    model.learn_many(batch)
    sample.add(spec.schema.check(batch))
    return Space.of(spec.schema, list("abc")[: spec.schema.width], sample.states, [model.estimate()]), model.estimate()


def answer(question, space, estimate):
    return question.prepared(space).of_model(estimate)


@pytest.mark.parametrize("rows", [25, 3000])
@pytest.mark.parametrize("wild", [-9999, 1e40])
def test_one_outlier_moves_no_axis_and_no_slider(rows, wild):
    rng, schema = np.random.default_rng(0), load_spec({"name": "s", "state_size": 3}).schema
    states = np.column_stack([rng.uniform(101_300, 101_380, rows), rng.integers(3, size=rows), np.full(rows, 0.5)])
    before = Space.of(schema, list("abc"), states, [])
    after = Space.of(schema, list("abc"), np.vstack([states, [wild] * 3]), [], before)
    for key in ("low", "high", "stops", "typical"):
        assert [axis[key] for axis in after.described()] == [axis[key] for axis in before.described()]
    assert 101_300 <= after.axes[0].low < after.axes[0].high <= 101_380


def test_the_typical_state_has_data_and_the_axes_follow_a_real_move():
    rng, schema = np.random.default_rng(0), load_spec({"name": "s", "state_size": 2}).schema
    states = rng.normal(rng.choice([-50, 50], (2000, 1)) * [1, -1], 1)
    space = Space.of(schema, list("ab"), states, [])
    assert np.linalg.norm(states - space.typical, axis=1).min() < 0.1
    moved = Space.of(schema, list("ab"), states + 500, [], space)
    assert (moved.axes[0].low > 400, moved.typical.min() > 400) == (True, True)


def test_a_sample_is_of_the_whole_log():
    sample = StateSample(load_spec({"name": "s", "state_size": 1}).schema)
    for start in range(0, 200_000, 20_000):
        sample.add(Transitions(np.arange(start, start + 20_000.0), np.zeros(20_000), None, True))
    assert len(np.unique(sample.states)) == 16_384
    assert np.histogram(sample.states, 10, (0, 200_000))[0] == pytest.approx([1638] * 10, rel=0.1)


def test_drivers_come_in_order_with_their_true_effects():
    """Two uniform numbers differ by a third on average."""
    states = np.random.default_rng(0).random((4000, 3))
    curves = answer(questions.Drivers(), *fitted({"state_size": 3, "models": {"m": LINE}}, states, states @ [3, 0, 9]))
    assert [curve["place"] for curve in curves["curves"]] == [2, 0, 1]
    assert [curve["effect"] for curve in curves["curves"]] == pytest.approx([3, 1, 0], rel=0.1, abs=0.01)


@pytest.mark.parametrize(
    ("rows", "noise", "enough", "words"),
    [
        (40, 0.1, False, "100% of the states"),
        (800, 10, False, "times the data"),
        (800, 0.1, True, "differ between states by 1.1"),
    ],
)
def test_whether_there_is_enough_data(rows, noise, enough, words):
    rng = np.random.default_rng(0)
    states = rng.integers(4, size=rows)
    space, estimate = fitted({"states": 4, "models": {"m": TABULAR}}, states, rng.normal(states, noise))
    found = answer(questions.Quality(), space, estimate)
    assert (found["enough"], words in found["words"]) == (enough, True), found["words"]


def test_each_reward_has_its_own_verdict_and_a_tiny_gap_is_not_worse():
    """Both gaps are certain: the errors are 0.1% and 12% over the baseline."""
    rows = np.arange(8000)
    returns = np.tile((-1.0) ** rows[:, None], 2)
    part = rows // 2 % 8
    targets = Targets(np.zeros((8000, 1)), returns, np.ones(8000), part, part, rows, np.zeros(8000))
    found = score(targets, np.tile([0.045, 0.5], (8000, 1)), has_signals=True)
    assert np.divide(found.error, found.baseline) == pytest.approx([1.001, 1.118], abs=1e-4)
    assert (found.worse_by_signal, found.worse_than_baseline) == ([False, True], True)


@pytest.mark.parametrize(
    ("mean", "episodes", "words"),
    [(500, 4, "needs 10 greedy episodes to become the best, and it has 4"), (190, 12, "up to 30"), (185, 4, None)],
)
def test_why_a_version_that_earned_more_is_not_the_best(mean, episodes, words):
    found = challenge([VersionReturns(1, 20, 185, None, None), VersionReturns(2, episodes, mean, None, None)], 1)
    assert (found.startswith("Version 2") and words in found) if words else (found is None)


def test_intake_puts_a_burst_where_it_was_learned_and_follows_a_steady_flow():
    intake = Intake()
    readings = [(0, 0, 0), (0, 0, 0), (0, 1, 0), (300, 0, 0.84), (300, 0, 0.84)]  # rows, entries waiting, their rate
    readings += [(300, 5, 0), (1300, 5, 500), (1300, 9, 500), (2300, 5, 1000), (2300, 9, 1000)]
    for at, (rows, waiting, rate) in enumerate(readings):
        intake.note(SimpleNamespace(transitions=rows, lag_entries=waiting, rate=rate, learners=["one"]), at / 2)
    assert [sample["rate"] for sample in intake.samples] == [0, 0, 300, 300, 0, *[1000] * 5]


@pytest.mark.parametrize(("age", "lag", "idle"), [(5, 0, []), (360, 0, ["w"]), (360, 350, [])])
def test_a_writer_is_idle_after_a_minute_unless_its_entries_may_be_waiting(age, lag, idle):
    status = SimpleNamespace(lag_seconds=lag, senders=[SimpleNamespace(name="w", last=time.time() - age)])
    assert idle_senders(status) == idle


def test_a_table_over_bins_lists_its_cells_and_their_visits():
    state = {"a": {"low": 0, "high": 3, "bins": 3}, "b": "number"}
    table = TABULAR | {"features": {"kind": "tabular", "columns": ["a"]}}
    states = {"a": [0.2, 0.9, 2.5, 7, None], "b": [1, 2, 3, 4, 5]}
    found = answer(questions.Listing(), *fitted({"state": state, "models": {"m": table}}, states, [1, 3, 5, 9, 4]))
    assert [column["cells"] for column in found["columns"]] == [[0.5, 2.5, None]]
    assert (found["visits"].tolist(), found["values"].tolist()) == ([2, 2, 1], pytest.approx([2, 7, 4]))


def test_each_model_that_is_not_ranked_has_its_reason():
    models = {"a": TABULAR, "late": TABULAR, "far": TABULAR | {"gamma": 0.9}, "best": TABULAR | {"algorithm": "lspi"}}
    spec = load_spec({"name": "s", "states": 3, "actions": 2, "models": models})
    assert comparison(spec, [], {"a": 5000, "late": 200, "far": 5000}, {}) == [
        "Not ranked: a, late. The models saw different rows (a 5,000, late 200), so their errors cannot be compared.",
        "Not ranked: far. No other model has the same γ and half-life, so the values mean different things.",
        "Not ranked: best. The logged returns cannot judge the value of another policy.",
    ]


def test_a_stream_says_that_a_gap_is_noise_or_that_the_rows_differ(client, name):
    models = {"one": TABULAR, "twin": TABULAR | {"lambda": 0.1}}
    stream = client.create({"name": name, "states": 6, "retain_mb": 0, "models": models})
    batch = sim.random_walk(5).episodes(400, seed=0)
    write(stream, batch[:1500])
    drain(client, name)
    stream.add_model("late", TABULAR)
    write(stream, batch[1500:])
    drain(client, name)
    with served(client, name) as http:
        ranked, left_out = eventually(lambda: http.get(f"/streams/{name}/page/comparison").json()["sentences"])
    assert "may be chance" in ranked
    assert f"Not ranked: late. The models saw different rows (late {len(batch) - 1500:,}," in left_out


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"view": "slice", "places": [3]}, "have 3 axes"),
        ({"view": "slice", "places": [0], "ranges": {0: [2, 1]}}, "from a lower number"),
        ({"view": "slice", "places": [0], "held": {1: "many"}}, "expected a number"),
        ({"view": "slice", "places": [0], "ranges": {0: [0, 1e300]}}, "less than or equal"),
        ({"view": "state", "state": [1, 2]}, "expected 3 values"),
        ({"view": "table", "signal": 1}, "signal"),
        ({"view": "tabel"}, "tabel"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(site, question, cause):
    eventually(lambda: site.http.get("/streams/cube/page").json()["surveyed"] is not None)
    reply = site.http.post("/streams/cube/page", json=question)
    assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text


@pytest.mark.parametrize(
    "arguments", [["fit", "a.toml", "a.csv", "--report", "a.csv"], ["serve", "a.toml", "--prefix", "/streams"]]
)
def test_a_report_cannot_replace_its_log_nor_a_prefix_hide_a_route(arguments):
    result = CliRunner().invoke(main, arguments)
    assert (result.exit_code, arguments[-2] in result.stderr) == (2, True)
