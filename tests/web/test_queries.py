import numpy as np
import pytest

from tdstream.features import Tabular
from tdstream.web import replies
from tdstream.web.requests import MOST_BODY_BYTES, MOST_ROWS
from tests import reference
from tests.web.conftest import SPECS
from tests.web.helpers import answer, ask

VALUES = "/streams/table/models/lstd/values"


def with_nulls(array):
    return np.where(np.isfinite(array), array, None).tolist()


def test_values_equal_the_reference_and_say_where_they_come_from(site):
    a, b = reference.lstd(Tabular(5), site.batches["table"], 0.5)
    found = answer(site.http, "table", [0, 1, 2, 3, 4])
    assert found["values"][:4] == pytest.approx(np.linalg.solve(a[:4, :4], b[:4]))
    assert found["values"][4] is None
    assert found["reasons"][:4] == [None] * 4 and "no data" in found["reasons"][4]
    assert not {"reasons", "unsupported"} & set(answer(site.http, "table", [0]))
    assert answer(site.http, "table", [0, 4], level=0.9)["unsupported"] == [0, 1]
    assert answer(site.http, "control", [0, 4], "lspi", "q")["reasons"][1]
    assert found["version"] == site.client.open("table").version() > 0
    assert found["transitions"] == found["coverage"]["transitions"] == 600
    assert found["age"] > 0
    assert (found["stale"], found["stale_reason"]) == (True, "no learner is running")


@pytest.mark.parametrize(
    ("name", "model", "states"),
    [
        ("table", "lstd", [3, 0.0, 4]),
        ("table", "lstd", []),
        ("table", "td", [0, 1]),
        ("plans", "lstd", ["trial", "7", 2, "unseen"]),
        ("cube", "lstd", [[0, 0.5, 1], [0.25, 0.5, 0.75]]),
        ("cube", "lstd", np.random.default_rng(0).random((5000, 3)).tolist()),
        ("control", "lspi", [0, 4]),
    ],
)
def test_values_and_intervals_are_the_estimates_own(site, name, model, states):
    estimate, given = site.client.open(name).estimate(model), np.array(states, object)
    found = answer(site.http, name, states, model, level=0.9)
    expected = [estimate.value(given), *estimate.interval(given, 0.9)]
    assert [found["values"], found["low"], found["high"]] == [with_nulls(each) for each in expected]
    replies.ValuesAnswer.model_validate(found)


@pytest.mark.parametrize("model", ["lspi", "lstdq"])
def test_action_values(site, model):
    policy, states = site.client.open("control").estimate(model), [0, 1, 2, 3, 4]
    found = answer(site.http, "control", states, model, "q", level=0.95)
    assert found["q"] == with_nulls(policy.q(states))
    assert found["greedy"] == policy.greedy(states).tolist()
    assert found["high"] == with_nulls(policy.q_interval(states)[1])


@pytest.mark.parametrize("name", ["table", "plans"])
def test_a_weighted_sum(site, name):
    estimate = site.client.open(name).estimate()
    found = answer(site.http, name, [0, 1], route="sum", weights=[1, -1])
    assert found["value"] == pytest.approx(np.subtract(*estimate.value([0, 1])))
    np.testing.assert_allclose([found["low"], found["high"]], estimate.sum_interval([0, 1], [1, -1]))


def test_coefficients_whole_and_in_parts(site):
    path, expected = "/streams/plans/models/lstd/coefficients", site.client.open("plans").estimate().coefficients
    assert site.http.get(path).json()["coefficients"] == expected.tolist()
    part = site.http.get(path, params={"offset": 1, "limit": 2}).json()
    assert (part["coefficients"], part["count"]) == (expected[1:3].tolist(), 5)
    assert part["signals"] == ["cost", "<i>sales</i>"]


def test_streams_describe_themselves(site):
    assert site.http.get("/streams").json()["streams"] == sorted([*SPECS, "empty"])
    assert site.http.get("/streams/plans").json()["labels"][1] == "<b>paid</b>"
    assert site.http.get("/streams/cube/status").json()["models"][0]["transitions"] == 600
    seen = site.batches["cube"].state
    low, high = site.http.get("/streams/cube/models/lstd").json()["state_range"]
    np.testing.assert_allclose([low, high], [seen.min(axis=0), seen.max(axis=0)])


@pytest.mark.parametrize(
    ("name", "states", "options", "status", "cause"),
    [
        ("nowhere", [0], {}, 404, "no stream 'nowhere'"),
        ("table", [0], {"model": "other"}, 404, "its models: lstd"),
        ("empty", [0], {}, 409, "published nothing yet"),
        ("table", [0], {"route": "q"}, 409, "only lstdq and lspi"),
        ("table", [0, 5], {}, 422, "row 1, column state: 5 is outside"),
        ("table", [0, 1.5], {}, 422, "whole number"),
        ("table", [0, 2**64], {}, 422, "row 1"),
        ("table", [0, None], {}, 422, "row 1"),
        ("table", [0, "1"], {}, 422, "row 1"),
        ("table", [0, {}], {}, 422, "row 1"),
        ("table", 0, {}, 422, "states"),
        ("table", [0], {"level": 1}, 422, "level"),
        ("table", [0], {"fresh": "no"}, 422, "fresh"),
        ("table", [0], {"frehs": True}, 422, "frehs: unknown key"),
        ("table", [0] * (MOST_ROWS + 1), {}, 422, f"at most {MOST_ROWS}"),
        ("table", [0], {"route": "sum", "weights": [1, 2]}, 422, "one weight for each"),
        ("table", [0], {"route": "sum", "weights": ["1"]}, 422, "weights.0"),
        ("table", [0], {"route": "sum", "weights": [[]]}, 422, "weights.0"),
        ("plans", ["trial", "gold"], {}, 422, "'gold' is not one of the states"),
        ("plans", ["trial", "x" * 1000], {}, 422, "row 1"),
        ("cube", [[0, 0]], {}, 422, "expected 3 values"),
        ("cube", [[0, 0, 0], [0, 0]], {}, 422, "row 1"),
        ("cube", [[0, 0, 0], [0, "0", 0]], {}, 422, "row 1"),
        ("cube", [[0, 0, 0], [0, [0], 0]], {}, 422, "row 1"),
        ("cube", [[0, 0, 1e300]], {}, 422, "state[2]"),
        ("cube", [[], ""], {}, 422, "state"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_query_is_told_why(site, name, states, options, status, cause):
    reply = ask(site.http, name, states, **options)
    assert reply.status_code == status
    assert cause in reply.json()["detail"]


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"\xff\xfe", 400),
        (b'{"states": [NaN]}', 400),
        (b'{"states": ["\\ud800"]}', 400),
        (b"[1]", 422),
        (b'{"states": ' + b"[" * 500 + b"]" * 500 + b"}", 422),
        (b'{"states": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400),
        (b" " * (MOST_BODY_BYTES + 1), 413),
    ],
    ids=range(8),
)
def test_a_malformed_body_is_refused(site, content, status):
    reply = site.http.post(VALUES, content=content)
    assert reply.status_code == status
    assert reply.json()["detail"]


def test_a_body_of_unstated_length_is_limited_too(site):
    assert site.http.post(VALUES, content=(b" " * 2**20 for _ in range(17))).status_code == 413


def test_an_answer_is_limited_in_size(site, monkeypatch):
    monkeypatch.setattr("tdstream.web.queries.MOST_ANSWER_NUMBERS", 8)
    assert ask(site.http, "plans", [0] * 4).status_code == 200
    assert ask(site.http, "plans", [0] * 5).status_code == 413
    assert "offset and limit" in site.http.get("/streams/plans/models/lstd/coefficients").json()["detail"]


def test_a_fresh_query_with_no_learner_says_so(site):
    reply = ask(site.http, "empty", [0], fresh=True)
    assert reply.status_code == 503
    assert "no learner" in reply.json()["detail"]
