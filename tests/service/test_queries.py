import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tdstream import Transitions
from tdstream.errors import DeadlineError, NoEstimateError, NoLearnerError, NotFoundError, NoValueError
from tdstream.estimators.lstd import LSTD as LSTDModel
from tdstream.service.publishing import past, subscription
from tdstream.store.estimates import Estimates, News
from tests.service.helpers import LSTD, STATES, drain, eventually, learning, spec, step, sums, walk, write


def test_a_fresh_estimate_covers_everything_acknowledged(client, name):
    stream, batches = client.create(spec(name, publish_seconds=3600)), []
    with learning(client, name):
        for seed in range(4):
            batches.append(walk(seed))
            write(stream, batches[-1])
            estimate = stream.estimate("lstd", fresh=True, timeout=120)
            np.testing.assert_allclose(estimate.coefficients, np.linalg.solve(*sums(*batches)), rtol=1e-8)
            assert estimate.transitions == estimate.coverage["transitions"] == 120 * len(batches)
            assert estimate.version == stream.version() > seed
            assert 0 <= estimate.age < 60
    assert stream.estimate().version == estimate.version


def test_a_fresh_estimate_includes_rows_still_in_this_streams_writer(client, name):
    stream = client.create(spec(name))
    with learning(client, name), stream.writer() as writer:
        writer.append(2, 5.0, None, terminated=True)
        assert stream.estimate(fresh=True).value([2])[0] == pytest.approx(5)


def test_estimates_are_published_unasked(client, name):
    stream = client.create(spec(name, publish_seconds=0.05))
    with pytest.raises(NoEstimateError, match="tdstream learn"):
        stream.estimate()
    with learning(client, name):
        write(stream, walk(0, 600).replace(terminated=True))
        eventually(stream.version)
        assert stream.estimate().transitions == 600
        assert eventually(lambda: stream.status().models[0].held_out)["samples"] > 0


def test_a_fresh_query_says_when_there_is_no_learner(client, name, monkeypatch):
    monkeypatch.setattr(subscription, "GRACE_SECONDS", 0.05)
    stream = client.create(spec(name))
    write(stream, walk(0))
    with pytest.raises(NoLearnerError, match=f"tdstream learn {name}"):
        stream.estimate(fresh=True, timeout=600)
    drain(client, name)
    assert stream.estimate(fresh=True).transitions == 120  # what is published is already fresh


def test_a_learner_that_one_look_misses_is_still_waited_for(client, name, monkeypatch):
    stream, looks = client.create(spec(name)), []

    def attend(_):
        looks.append([] if len(looks) % 2 else ["a learner"])
        if len(looks) == 3:
            drain(client, name)
        return looks[-1]

    write(stream, walk(0))
    monkeypatch.setattr(subscription, "attend", attend)
    monkeypatch.setattr(subscription, "GRACE_SECONDS", 0)
    assert stream.estimate(fresh=True).transitions == 120


def test_a_fresh_estimate_is_scored_on_a_quiet_stream(client, name, tune):
    tune("publishing.publisher.SCORE_SECONDS", 0.05)
    stream = client.create(spec(name, publish_seconds=3600))
    with learning(client, name):
        for seed in range(2):
            write(stream, walk(seed, 1000))
            stream.estimate(fresh=True)
        score = eventually(lambda: stream.status().models[0].held_out)
    assert score == stream.past()[-1].held_out == stream.statistics().held_out().as_dict()


def test_an_estimate_that_a_learner_left_unscored_is_scored_by_the_next(client, name):
    stream = client.create(spec(name))
    write(stream, walk(0, 1000))
    score, estimate = drain(client, name).models[0].held_out, stream.published()
    past.publish(stream.plan, "lstd", "", estimate, estimate.coverage, unscored=True)
    assert stream.status().models[0].held_out is None
    with learning(client, name):
        assert eventually(lambda: stream.status().models[0].held_out) == score == stream.past()[-1].held_out


def test_news_of_a_replaced_estimate_does_not_bring_its_bytes(client, name):
    stream = client.create(spec(name))
    estimates, announced = Estimates(stream.plan.shards[0], stream.plan.record.models["lstd"].id), []
    for data in b"earlier", b"later":
        estimates.publish("", {}, data)
        announced.append(estimates.await_news(News(), 1).blob_id)
    found = list(map(estimates.posted, announced))
    assert [posted.first_chunk for posted in found] == [None, b"later"]
    assert [estimates.read(posted)[1] for posted in found] == [b"later", b"later"]
    client.delete(name)  # other tests read every stream on the server, and these are no real estimates


def test_an_empty_stream_has_no_data_anywhere(client, name):
    stream = client.create(spec(name))
    with learning(client, name):
        assert np.isnan(stream.estimate(fresh=True).value(range(STATES))).all()


def test_a_missing_value_function_reaches_the_query_and_passes(client, name):
    stream = client.create(spec(name, models={"lstd": LSTD | {"gamma": 1.0}}))
    with learning(client, name):
        write(stream, Transitions([0] * 5, [1.0] * 5, [0] * 5))
        for fresh in (True, False):
            with pytest.raises(NoValueError):
                stream.estimate(fresh=fresh)
        assert stream.status().models[0].health == "failing"
        write(stream, step(0, 1.0, 0, terminated=True))
        assert np.isfinite(stream.estimate(fresh=True).value([0])).all()
        assert stream.status().models[0].health == "ok"


@pytest.fixture
def held_solves(monkeypatch):
    """Solves of models with λ=0 wait for `release`. `started` lists them."""
    solve, release, started = LSTDModel.estimate, threading.Event(), []

    def estimate(model):
        if model.options.lam == 0:
            started.append(model.transitions)
            release.wait(60)
        return solve(model)

    monkeypatch.setattr(LSTDModel, "estimate", estimate)
    return release, started


def test_a_slow_solve_stalls_neither_intake_nor_other_models(client, name, held_solves):
    release, started = held_solves
    stream = client.create(spec(name, models={"slow": LSTD | {"lambda": 0.0}, "lstd": LSTD}))
    with learning(client, name):
        write(stream, walk(0))
        eventually(lambda: started)
        write(stream, walk(1))
        assert stream.estimate("lstd", fresh=True).transitions == 240
        eventually(lambda: stream.status().transitions == 240)
        with pytest.raises(DeadlineError):
            stream.estimate("slow", fresh=True, timeout=0.05)
        release.set()
        assert stream.estimate("slow", fresh=True).transitions == 240


def test_many_fresh_requests_share_one_solve(client, name, held_solves):
    release, started = held_solves
    stream = client.create(spec(name, models={"slow": LSTD | {"lambda": 0.0}}))
    write(stream, walk(0))
    with learning(client, name), ThreadPoolExecutor(20) as pool:
        answers = [pool.submit(stream.estimate, fresh=True) for _ in range(20)]
        eventually(lambda: started)
        release.set()
        assert {answer.result().version for answer in answers} == {1}
    assert started == [120]


def test_unknown_names_are_refused_with_the_known_ones(client, name):
    stream = client.create(spec(name))
    with pytest.raises(NotFoundError, match="its models: lstd"):
        stream.estimate("other")
    with pytest.raises(NotFoundError, match="no stream 'nothing'"):
        client.open("nothing")


def test_writing_and_querying_import_nothing_heavy(client, name):
    write(client.create(spec(name)), walk(0))
    drain(client, name)
    program = f"""
import sys, tdstream
stream = tdstream.connect({client.url!r}).open({name!r})
stream.estimate().value([1])
assert "pydantic" not in sys.modules
stream.writer().append(1, 1.0, 2)  # never closed
assert not {{"numba", "scipy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert drain(client, name).transitions == 121
