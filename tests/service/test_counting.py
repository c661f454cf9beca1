"""However the rows travel, each counts once."""

import numpy as np
import pytest

from tdstream import TD, Transitions
from tdstream.errors import UnavailableError
from tdstream.features import Tabular
from tdstream.service.entries.wire import frames
from tdstream.service.producer.delivery import Delivery, Gate
from tdstream.store import receipts
from tests import reference
from tests.estimators.samples import FAMILIES, dense, experience, split
from tests.service.helpers import (
    GAMMA,
    LAMBDA,
    LSTD,
    STATES,
    assert_learned,
    catch_up,
    drain,
    failing,
    key,
    meddled,
    raw,
    spec,
    step,
    take_over,
    walk,
    write,
)


def payload(batch):
    return b"".join(frame.data for frame in frames(batch))


def delivery(stream):
    return Delivery(Gate(stream.plan.shards[0], stream.plan.backlog_bytes))


@pytest.mark.parametrize("seed", range(16))
def test_any_batching_interleaving_resend_or_restart_gives_the_references_sums(client, name, seed):
    rng = np.random.default_rng(seed)
    features, draw = FAMILIES[["tabular", "identity", "tiles", "rbf"][seed % 4]]
    shape = {"states": features.states} if features.states else {"state_size": features.state_size}
    model = LSTD | {"features": features.describe()}
    server, flaky = meddled(client)
    stream = flaky.create({"name": name, "models": {"lstd": model}, "retain_mb": seed % 2, **shape})
    batches = [experience(draw, 10 * seed + number, 60, durations=seed % 3 == 0) for number in range(3)]
    writers = [(stream.writer(), split(batch, seed, 8)) for batch in batches]
    held = take_over(stream)
    for turn in rng.permutation(np.repeat(range(3), 8)):
        writer, parts = writers[turn]
        server.after = failing("XADD", UnavailableError("lost reply"), at=(rng.integers(1, 4),))
        writer.extend(parts.pop(0))
        writer.flush()
        if rng.random() < 0.5:
            catch_up(held)
        if rng.random() < 0.3:
            held.commit()
        if rng.random() < 0.3:
            held = take_over(stream)
    catch_up(held)
    held.commit()
    learned, expected = stream.statistics(), [reference.lstd(features, batch, GAMMA, LAMBDA) for batch in batches]
    assert learned.transitions == 180
    np.testing.assert_allclose(dense(learned.A), sum(a for a, _ in expected), atol=1e-9)
    np.testing.assert_allclose(learned.b, sum(b for _, b in expected), atol=1e-9)


def test_td_resumes_from_its_checkpoint_as_if_never_stopped(client, name):
    stream, batch = client.create(spec(name, models={"td": LSTD | {"algorithm": "td"}})), walk(0, 300)
    with stream.writer() as writer:
        for part in split(batch, 0, 4):
            writer.extend(part)
            writer.flush()
            drain(client, name)
    model = TD(Tabular(STATES), GAMMA, LAMBDA)
    model.learn_many(batch)
    np.testing.assert_allclose(stream.estimate().coefficients, model.estimate().coefficients, rtol=1e-9)


def chain(length):
    """One endless trajectory, so that only a loss can end its trace."""
    states = np.arange(length + 1) % 2
    return Transitions(states[:-1], np.arange(length) + 1.0, states[1:])


def test_entries_trimmed_by_someone_else_are_reported_and_end_the_traces(client, name):
    stream, batch = client.create(spec(name)), Transitions([0] * 10, np.arange(10.0), [0] * 10)
    for row in range(10):
        raw(client).xadd(key(name), {"state": 0, "reward": row, "next_state": 0})
        if row == 4:
            drain(client, name)
    raw(client).xtrim(key(name), 2, approximate=False)
    status = drain(client, name)
    assert (status.lost_entries, status.lag_entries, status.losses[0].kind) == (3, 0, "trimmed")
    assert stream.estimate().coverage["lost_entries"] == 3
    assert_learned(stream, batch[:5], batch[8:])


@pytest.mark.parametrize("deleted", [1, 3])
def test_an_entry_deleted_from_the_log_is_reported(client, name, deleted):
    stream, batch = client.create(spec(name, retain_mb=1)), chain(8)
    write(stream, *(batch[start : start + 2] for start in range(0, 8, 2)))
    raw(client).xdel(key(name), raw(client).xrange(key(name))[deleted][0])
    status = drain(client, name)
    assert (status.lost_entries, status.missing_batches) == (1, deleted == 1)
    assert_learned(stream, batch[: 2 * deleted], batch[2 * deleted + 2 :])


def test_learning_goes_on_after_someone_deletes_the_log(client, name):
    stream, batch = client.create(spec(name)), chain(8)
    with stream.writer() as writer:
        for start in (0, 2, 4, 6):
            writer.extend(batch[start : start + 2])
            writer.flush()
            if start == 2:
                drain(client, name)
            if start == 4:
                raw(client).delete(key(name))
    status = drain(client, name)
    assert (status.rollbacks, status.missing_batches) == (1, 1)
    assert_learned(stream, batch[:4], batch[6:])


def test_a_forgotten_writer_goes_on_but_is_never_counted_twice(client, name, monkeypatch):
    monkeypatch.setattr(receipts, "MOST_WRITERS", 3)
    server, flaky = meddled(client)
    stream = flaky.create(spec(name))
    sleeper, first, second = delivery(stream), walk(0), walk(1)
    server.after = failing("XADD", UnavailableError("lost reply"))
    with pytest.raises(UnavailableError):
        sleeper.attempt(payload(first))
    for _ in range(5):
        write(stream, step())
    assert drain(client, name).writers == 3
    sleeper.attempt(payload(first))
    sleeper.attempt(payload(second))
    status = drain(client, name)
    assert (status.set_aside, status.missing_batches) == (1, 0)
    assert_learned(stream, first, second, *[step()] * 5)


def test_many_short_lived_writers_do_not_crowd_out_a_named_one(client, name, monkeypatch):
    monkeypatch.setattr(receipts, "MOST_WRITERS", 3)
    stream = client.create(spec(name))
    stream.send(step(), "named", 1)
    for _ in range(5):
        write(stream, step())
    stream.send(step(), "named", 1)
    assert drain(client, name).transitions == 6
