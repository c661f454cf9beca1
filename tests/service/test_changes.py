"""Creating, changing and deleting streams, and models that go their own way."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tdstream
from tdstream import Learner, Transitions
from tdstream.errors import CapacityError, ConflictError, NotFoundError, SpecError, UntrustedCodeError
from tdstream.features import Tabular
from tdstream.spec import Spec
from tests.service.helpers import (
    GAMMA,
    LAMBDA,
    LSTD,
    STATES,
    assert_learned,
    catch_up,
    drain,
    eventually,
    learning,
    meddled,
    raw,
    spec,
    take_over,
    walk,
    write,
)


def test_creating_a_stream_again_changes_nothing(client, name):
    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(client.create, [spec(name)] * 4))
    write(streams[0], walk(0))
    drain(client, name)
    assert {stream.id for stream in streams} == {client.create(spec(name)).id}
    assert_learned(client.open(name), walk(0))
    assert name in client.names()


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"states": 7}, "states"),
        ({"shards": 2}, "shards"),
        ({"retain_mb": 5}, "retain_mb"),
        ({"models": {}}, "models"),
        ({"models": {"lstd": LSTD | {"lambda": 0.1}}}, "models.lstd.lambda"),
    ],
)
def test_a_conflicting_spec_is_refused_by_its_key(client, name, change, key):
    stored = client.create(spec(name)).spec
    with pytest.raises(ConflictError, match=f"^{key}:"):
        client.create(spec(name, **change))
    assert client.open(name).spec == stored


def test_streams_that_cannot_work_are_refused(client, name):
    with pytest.raises(SpecError, match="do not add"):
        client.create(spec(name, shards=2, models={"td": LSTD | {"algorithm": "td"}}))
    with pytest.raises(CapacityError):
        client.create({"name": name, "state_size": 2**17, "models": {"a": LSTD | {"features": {"kind": "identity"}}}})
    assert raw(client).keys(f"*{name}*") == []


def test_a_name_used_again_is_another_stream(client, name):
    old = client.create(spec(name))
    write(old, walk(0))
    drain(client, name)
    client.delete(name)
    assert name not in client.names()
    assert client.create(spec(name)).status().transitions == 0
    for action in (old.version, old.status, lambda: write(old, walk(1))):
        with pytest.raises(NotFoundError, match="deleted"):
            action()


def test_an_added_model_learns_what_was_retained_and_its_traces_go_on(client, name):
    stream, batch = client.create(spec(name, retain_mb=1)), walk(0, 300)
    with learning(client, name, lease_seconds=1), stream.writer() as writer:
        writer.extend(batch[:150])
        stream.estimate(fresh=True)
        client.open(name).add_model("late", LSTD)
        assert stream.estimate("late", fresh=True).coverage["missed"] == 0
        writer.extend(batch[150:])
        stream.estimate("late", fresh=True)
    assert_learned(stream, batch, model="late")
    assert_learned(stream, batch)


def test_an_added_model_says_what_it_missed(client, name):
    stream, batch = client.create(spec(name, retain_mb=0.1)), walk(0, 2000)
    write(stream, *[batch] * 12)
    status = drain(client, name)
    stream.add_model("late", LSTD)
    drain(client, name)
    coverage = stream.estimate("late").coverage
    assert 0 < coverage["transitions"] == status.retained == sum(map(len, stream.retained())) < 24_000
    assert coverage["missed"] == 24_000 - status.retained


def test_a_learner_that_paused_before_its_lease_keeps_a_model_added_meanwhile(client, name):
    stream, (server, paused) = client.create(spec(name)), meddled(client)

    def add_and_learn(what):
        if what == "lease" and "late" not in stream.model_names:
            stream.add_model("late", LSTD)
            write(stream, walk(0))
            held = take_over(stream)
            catch_up(held)
            held.commit()

    server.before = add_and_learn
    with learning(paused, name):
        eventually(lambda: "late" in stream.model_names and stream.status().transitions)
        write(stream, walk(1))
        stream.estimate("late", fresh=True)
    assert_learned(stream, walk(0), walk(1), model="late")


def test_a_removed_model_leaves_nothing_for_its_namesake(client, name):
    stream = client.create(spec(name, models={"lstd": LSTD, "other": LSTD}))
    reader = client.open(name)
    with learning(client, name, lease_seconds=1):
        write(stream, walk(0))
        eventually(lambda: stream.status().transitions == 120)
        reader.estimate("other", fresh=True)
        stream.remove_model("other", force=True)
        with pytest.raises(NotFoundError, match="no model 'other'"):
            reader.estimate("other")
        assert client.update(spec(name, models={"other": LSTD}), force=True).model_names == ["other"]
        assert reader.estimate("other", fresh=True).transitions == 0
        write(stream, walk(1))
        reader.estimate("other", fresh=True)
    assert_learned(stream, walk(1), model="other")
    assert len(raw(client).keys(f"*{name}*model*")) == 1


def test_a_diverging_td_stops_and_the_others_go_on(client, name):
    lstd = {"gamma": 0.9, "features": {"kind": "identity"}}
    models = {"td": lstd | {"algorithm": "td", "step": 0.1}, "lstd": lstd}
    stream, loop = client.create({"name": name, "state_size": 1, "models": models}), np.full(500, 100.0)
    for _ in range(2):
        write(stream, Transitions(loop, np.ones(500), loop))
        td, other = drain(client, name).models
        assert (td.health, other.health) == ("stopped", "ok")
        assert "step" in td.problem
        assert np.isfinite(stream.estimate("td").coefficients).all()
    assert other.transitions == 1000
    assert stream.estimate("lstd").value([100.0])[0] == pytest.approx(10)


def test_rows_that_one_model_refuses_are_skipped_by_it_alone(client, name):
    models = {size: {"gamma": 0.9, "features": {"kind": "sparse", "size": int(size)}} for size in ("4", "8")}
    stream, states = client.create({"name": name, "state_size": 1, "models": models}), np.arange(400) % 8
    write(stream, Transitions(states, states, states, terminated=True))
    narrow, wide = drain(client, name).models
    assert (narrow.transitions, narrow.skipped, wide.transitions, wide.skipped) == (200, 200, 400, 0)
    assert "state" in narrow.skip_reason
    np.testing.assert_allclose(stream.estimate("4").coefficients, range(4), atol=1e-9)


def test_stored_data_cannot_make_a_learner_import_code(client, name):
    stream = client.create(spec(name))
    theirs = LSTD | {"features": {"kind": "function", "function": "this:s", "size": 2}}
    stored = Spec.model_validate(spec(name, models={"lstd": LSTD, "theirs": theirs}))  # as another machine would
    with learning(client, name):
        write(stream, walk(0))
        stream.estimate(fresh=True)
        client.update(stored)
        write(stream, walk(1))
        with pytest.raises(UntrustedCodeError, match="this:s"):
            stream.estimate("theirs", fresh=True)
        assert stream.estimate("lstd", fresh=True).transitions == 240
    write(stream, walk(2))
    with pytest.raises(UntrustedCodeError, match="this:s"):
        Learner(client, name).run(burst=True)
    assert stream.estimate("lstd").transitions == 360


def test_a_new_ridge_is_solved_with_and_nothing_is_relearned(client, name):
    stream, batch = client.create(spec(name, shards=2, publish_seconds=3600)), walk(0)
    write(stream, batch)
    for ridge, change in [(50.0, client.update), (2.0, client.create)]:
        expected = tdstream.LSTD(Tabular(STATES), GAMMA, LAMBDA, ridge=ridge)
        expected.learn_many(batch)
        with learning(client, name):
            stream.estimate(fresh=True)
            change(spec(name, shards=2, publish_seconds=3600, models={"lstd": LSTD | {"ridge": ridge}}))
            np.testing.assert_allclose(stream.estimate(fresh=True).coefficients, expected.estimate().coefficients)
