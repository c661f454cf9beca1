"""Named states and actions over HTTP, against the library's own answers."""

import re

import numpy as np
import pytest

import tdstream
from tdstream import Transitions
from tdstream.web.extents import extents
from tests.named.test_wire import BAD, MEMBERS, SPEC, TABLE, assert_members, retained
from tests.service.helpers import drain
from tests.web.helpers import answer, ask, post, scrape, served

COLUMNS = {key: [member[key] for member in MEMBERS] for key in MEMBERS[0]}
MODELS = {"table": TABLE, "q": TABLE | {"algorithm": "lspi"}}


@pytest.fixture(scope="module")
def site(server_url):
    """A member is worth its row's number if one waits, and ten more if one calls."""
    with tdstream.connect(server_url) as client:
        stream = client.create(SPEC | {"name": "members-over-http", "models": MODELS})
        rows, actions = np.arange(600) % 3, np.arange(600) % 2
        stream.send(
            Transitions([MEMBERS[row] for row in rows], rows + 10 * actions, None, True, action=actions), "a", 1
        )
        drain(client, stream.name)
        with served(client, stream.name) as http:
            yield http, stream


@pytest.mark.parametrize(
    ("states", "values"),
    [
        (MEMBERS[1], [6]),
        (MEMBERS[0] | {"other": [1, "ignored"]}, [5]),
        ([dict(reversed(member.items())) for member in MEMBERS[:3]], [5, 6, 7]),
        ({key: cells[:3] for key, cells in COLUMNS.items()}, [5, 6, 7]),
        (MEMBERS[2] | {"tier": ["7", "plus"]}, [7, 5]),
        ({"tier": "plus", "town": 1, "minutes": 2, "readings[0]": [1, 2], "readings[1]": None}, [5, 5]),
        ([], []),
    ],
)
def test_states_are_taken_in_every_form(site, states, values):
    http, stream = site
    assert answer(http, stream.name, states, "table", level=0.9)["values"] == pytest.approx(values)
    total = answer(http, stream.name, states, "table", "sum", weights=[2.0] * len(values))
    assert total["value"] == pytest.approx(2 * sum(values))


def test_replies_give_names(site):
    http, stream = site
    reply = answer(http, stream.name, MEMBERS[1], "q", "q")
    assert (reply["actions"], reply["greedy_names"]) == (["wait", "call"], ["call"])
    assert reply["q"][0] == pytest.approx([1, 11], abs=0.01)
    facts = http.get(path := f"/streams/{stream.name}").json()
    assert facts["action_names"] == ["wait", "call"]
    assert [(field["name"], field["kind"], field["labels"], field["size"]) for field in facts["state"]] == [
        ("tier", "label", ["basic", "plus", "7"], None),
        ("town", "label", None, None),
        ("minutes", "number", None, None),
        ("readings", "vector", None, 2),
    ]
    part = http.get(f"{path}/models/table/coefficients?offset=1&limit=2").json()
    assert dict(zip(part["names"], part["coefficients"], strict=True)) == pytest.approx({"tier=plus": 5, "tier=7": 7})
    model = http.get(f"{path}/models/table").json()
    assert model["design"] == stream.estimate("table").design
    assert model["columns"][2] == {"name": "minutes", "labels": None, "low": 0, "high": 310}
    cells = http.get(f"{path}/models/table/cells").json()
    assert cells["names"] == ["tier=basic", "tier=plus", "tier=7"]
    assert answer(http, stream.name, cells["states"], "table")["values"] == pytest.approx([6, 5, 7])
    assert 5 < http.get(f"{path}/history").json()["models"]["table"][-1]["mean"] < 7


def test_transitions_are_posted_in_every_form(site, client, name):
    http, stream = site[0], client.create(SPEC | {"name": name})
    rows = {"reward": 1, "action": ["call", 0, "wait", 1], "terminated": [False, False, False, True]}
    shifted = {key: [*cells[1:], "junk"] for key, cells in COLUMNS.items()}
    receipts = [
        post(http, name, 1, state=MEMBERS, next_state=[*MEMBERS[1:], None], **rows),
        post(http, name, 1, state=COLUMNS, next_state=shifted, **rows),
        post(http, name, 2, state=MEMBERS[0], next_state=MEMBERS[3], reward=1, action="call"),
        post(http, name, 3, state=MEMBERS[1:3], next_state=None, reward=1, action="wait", terminated=True),
    ]
    assert [receipt.json().get("duplicate") for receipt in receipts] == [False, True, False, False]
    batch, states, following = retained(stream)
    assert_members(states, [0, 1, 2, 3, 0, 1, 2])
    assert_members(following, [1, 2, 3, 3, 3, 1, 2])
    assert batch.action.tolist() == [1, 0, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(("state", "cause"), [*BAD, (None, "JSON object"), ([7, 12, 0, 1, 2], "JSON object")])
def test_a_bad_state_is_refused_by_row_and_column(site, state, cause):
    http, stream = site
    rows = {"reward": 0, "action": 0, "terminated": [True, False]}
    for reply in (
        ask(http, stream.name, [MEMBERS[0], state], "table"),
        post(http, stream.name, state=[MEMBERS[0], state], next_state=MEMBERS[0], **rows),
        post(http, stream.name, state=MEMBERS[:2], next_state=[None, state], **rows),
    ):
        assert reply.status_code == 422
        assert re.search(cause, reply.json()["detail"])
        assert reply.json()["row"] in (1, None)


def test_no_shape_of_a_column_gives_a_server_error(site):
    http, stream = site
    shapes = [[], [[]], [[[1]]], [{}], {}, [None] * 3, [1, [1, 2]], [[1, 2], "x"], True, "", 2**64 - 1, [1e308, "a"]]
    for state in (MEMBERS[0] | {key: shape} for key in COLUMNS for shape in shapes):
        for reply in (
            ask(http, stream.name, state, "table"),
            ask(http, stream.name, [state], "table"),
            post(http, stream.name, state=MEMBERS[:2], next_state=state, reward=0, action="shout"),
        ):
            assert reply.status_code == 200 or (reply.status_code == 422 and reply.json()["column"]), reply.text


def test_single_values_cannot_outgrow_the_limits(site, client, name):
    http, stream = site
    assert "at most 100,000" in ask(http, stream.name, MEMBERS[0] | {"minutes": [0] * 100_001}, "table").text
    assert "differ in length" in ask(http, stream.name, COLUMNS | {"minutes": [0]}, "table").text
    client.create({"name": name, "state": {"x": "number", "wide": {"size": 4095}}})
    reply = post(http, name, state={"x": [0] * 2049, "wide": None}, next_state=None, reward=0, terminated=True)
    assert (reply.status_code, "at most 2,048" in reply.text) == (422, True)


def test_a_model_with_no_design_yet_is_described(site, client, name):
    client.create(SPEC | {"name": name, "models": {"auto": {"gamma": 0.5}}})
    http = site[0]
    (model,) = http.get(f"/streams/{name}").json()["models"]
    assert (model["features"], model["lambda"]) == ("auto", "auto")
    assert ask(http, name, MEMBERS, "auto").status_code == 409
    assert http.get(f"/streams/{name}/history").json()["models"] == {"auto": []}
    assert scrape(http)["tdstream_model_transitions", "auto", name] == 0


def test_a_lone_vector_of_one_number_is_posted(site, client, name):
    stream = client.create({"name": name, "state": {"v": {"size": 1}}, "retain_mb": 1})
    assert post(site[0], name, state={"v": [[1], [2]]}, next_state={"v": [3]}, reward=0).status_code == 200
    assert retained(stream)[1]["v"].tolist() == [[1], [2]]


def test_a_column_that_is_never_given_hides_no_other_range():
    model = {"gamma": 0.5, "features": {"kind": "identity", "columns": ["x"]}}
    spec = tdstream.load_spec({"name": "any", "state": {"x": "number", "y": "number"}, "models": {"line": model}})
    line = spec.build("line")
    line.learn_many(Transitions({"x": [3, 5], "y": None}, 1, None, True))
    assert [(each.low, each.high) for each in extents(line.estimate(), spec.schema.named)] == [(3, 5), (None, None)]


def test_a_pushed_logs_cells_get_their_values(client, name):
    log = {"x": [0.5, -1, 0.5] * 40, "town": ["oslo", "Oslo", "?"] * 40, "reward": [1, 2, 3] * 40}
    spec = {
        "name": name,
        "state": {"x": {"low": 0, "high": 1, "bins": 1}, "town": "label"},
        "columns": {"missing": ["-1", "?"], "similar_labels": "same"},
        "models": {"table": {"gamma": 0.5, "features": "tabular"}},
    }
    tdstream.push(stream := client.create(spec), log | {"terminated": [True] * 120})
    drain(client, name)
    states = {key: log[key][:3] for key in ("x", "town")}
    assert stream.estimate().value(states) == pytest.approx([1, 2, 3])
    with served(client, name) as http:
        assert answer(http, name, states, "table")["values"] == pytest.approx([1, 2, 3])
