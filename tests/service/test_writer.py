import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tdstream import Transitions
from tdstream.errors import DeadlineError, InputError, NotFoundError, ServiceError, UnavailableError
from tdstream.service.entries import wire
from tdstream.service.producer import outbox
from tests.service.helpers import (
    assert_learned,
    drain,
    eventually,
    failing,
    key,
    learning,
    meddled,
    raw,
    spec,
    step,
    walk,
    write,
)


def append_all(writer, batch):
    for row in range(len(batch)):
        writer.append(**{name: column[row] for name, column in batch.columns().items()})


def test_append_and_extend_keep_their_order(client, name):
    stream, batch = client.create(spec(name)), walk(0, 300, durations=True)
    with stream.writer() as writer:
        append_all(writer, batch[:50])
        writer.extend(batch[50:200])
        writer.extend(batch[:0])
        append_all(writer, batch[200:])
    assert (writer.acknowledged, writer.unsent) == (300, 0)
    drain(client, name)
    assert_learned(stream, batch)
    with pytest.raises(ServiceError, match="closed"):
        writer.append(0, 0.0, 1)


def test_a_reused_buffer_gives_each_steps_own_values(client, name):
    stream, state = client.create({"name": name, "state_size": 2}), np.zeros((1, 2))
    with stream.writer() as writer:
        for number in range(6):
            state[:] = number
            writer.append(state[0], 0.0, state[0]) if number < 3 else writer.extend(Transitions(state, [0], state))
    assert Transitions.concatenate(list(stream.retained())).state[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


def test_a_slow_producers_rows_arrive_without_a_flush(client, name):
    writer = client.create(spec(name)).writer()
    for sent in (1, 2, 3):
        writer.append(0, 1.0, 1)
        eventually(lambda sent=sent: writer.acknowledged == sent)
    assert raw(client).xlen(key(name)) == 3


def test_bad_rows_are_named_and_change_nothing(client, name):
    stream = client.create(spec(name))
    with stream.writer() as writer:
        with pytest.raises(InputError, match="row 1, column reward"):
            writer.extend(Transitions([0, 1], [0, np.inf], [1, 2]))
        with pytest.raises(InputError, match="next_state"):
            writer.append(0, 1.0, 6)
    assert raw(client).xlen(key(name)) == 0


def test_threads_may_share_a_writer(client, name):
    stream = client.create(spec(name))
    batches = [walk(seed, 400, lanes=1).replace(trajectory=seed) for seed in range(4)]
    with stream.writer() as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda batch: append_all(writer, batch), batches))
    drain(client, name)
    assert_learned(stream, *batches)


def test_at_its_deadline_a_writer_raises_and_still_holds_its_rows(client, name, monkeypatch):
    monkeypatch.setattr(wire, "FRAME_BYTES", 4000)
    monkeypatch.setattr(outbox, "QUEUE_BYTES", 4000)
    monkeypatch.setattr(outbox, "FRAME_NUMBERS", 1000)
    stream, batch = client.create(spec(name, backlog_mb=0.005)), walk(0, 3000)
    writer = stream.writer(timeout=0.2)
    with pytest.raises(DeadlineError, match=r"backlog .* is full.*still holds"):
        writer.extend(batch)
    assert 0 < writer.unsent == len(batch) - writer.acknowledged
    assert stream.status().backlog_bytes < 3 * stream.status().backlog_limit_bytes
    with learning(client, name):
        writer.close(timeout=60)
    drain(client, name)
    assert_learned(stream, batch)


def test_room_that_a_dead_writer_reserved_blocks_nobody(client, name):
    stream = client.create(spec(name))
    raw(client).hset(key(name, "head"), "backlog", 2**40)
    write(stream, step())
    assert drain(client, name).transitions == 1


def test_a_batch_resent_after_a_lost_reply_counts_once(client, name):
    server, flaky = meddled(client)
    stream, batch = flaky.create(spec(name)), walk(0)
    server.after = failing("XADD", UnavailableError("lost reply"), at=(2, 3))
    write(stream, batch[:40], batch[40:80], batch[80:])
    assert drain(client, name).duplicates == 2
    assert_learned(stream, batch)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_repeats_nor_shadows_its_parent(client, name):
    stream, parent, child = client.create(spec(name)), walk(0), walk(1)
    with stream.writer() as writer:
        writer.extend(parent[:40])
        writer.flush()
        append_all(writer, parent[40:80])
        process = multiprocessing.get_context("fork").Process(target=append_all, args=(writer, child))
        process.start()
        process.join()
        writer.extend(parent[80:])
    assert drain(client, name).duplicates == 0
    assert_learned(stream, parent, child)


def test_writing_to_a_deleted_stream_says_so_and_leaves_no_key(client, name):
    writer = client.create(spec(name)).writer()
    writer.extend(step())
    writer.flush()
    client.delete(name)
    writer.extend(step())
    with pytest.raises(NotFoundError, match="deleted"):
        writer.flush()
    assert raw(client).keys(f"*{name}*") == []


def test_a_callers_numbered_batch_counts_once(client, name):
    stream, batch = client.create(spec(name, shards=3)), walk(0)
    for number, part in [(7, batch[:50]), (7, batch[:50]), (8, batch[50:])]:
        stream.send(part, "poster", number)
    status = drain(client, name)
    assert (status.duplicates, status.missing_batches) == (1, 0)
    assert_learned(stream, batch)


def test_an_interrupted_push_resumes_whatever_the_batching(client, name):
    server, flaky = meddled(client)
    stream, batch = flaky.create(spec(name, shards=2)), walk(0, 300)
    server.after = failing("push", KeyboardInterrupt(), at=(2,))
    with pytest.raises(KeyboardInterrupt):
        stream.push("log.csv", (batch[start : start + 70] for start in range(0, 300, 70)))
    drain(client, name)
    server.after = failing("push", UnavailableError("lost reply"))
    assert stream.push("log.csv", [batch[:100], batch[100:200], batch[200:]]) == (160, 140)
    assert stream.push("log.csv", [batch]) == (0, 300)
    drain(client, name)
    assert_learned(stream, batch)


def test_a_writer_of_a_deleted_stream_adds_nothing_to_its_namesake(client, name, tune):
    tune("producer.delivery.CREDIT_SECONDS", 3600)
    writer = client.create(spec(name)).writer()
    for _ in range(3):  # enough for it to have room in hand
        writer.extend(walk(0))
        writer.flush()
    client.delete(name)
    namesake = client.create(spec(name))
    writer.extend(step())
    with pytest.raises(NotFoundError, match="deleted"):
        writer.flush()
    assert list(namesake.retained()) == []
    assert drain(client, name).transitions == 0
