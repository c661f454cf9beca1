"""Checkpoints: a crash at every step, fencing, damage, and what they cost."""

import itertools

import numpy as np
import pytest

from tdstream import Learner, Transitions
from tdstream.data.archive import pack
from tdstream.errors import FormatError, UnavailableError
from tdstream.service.manifest import latest_manifest
from tdstream.store import chunks
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.log import Log
from tdstream.store.server import FencedError
from tests.service.helpers import (
    LSTD,
    Crash,
    assert_learned,
    catch_up,
    drain,
    key,
    meddled,
    raw,
    spec,
    take_over,
    walk,
    write,
)


def learn_without_committing(held):
    log = Log(held.plan.shards[0])
    for page in log.pages(held.ledger.position, log.look().newest):
        held.learn(page)


def stored_chunks(client, name):
    return {field.decode() for field in raw(client).hkeys(key(name, "checkpoint"))} - {"live"}


def needed_chunks(stream):
    manifest = latest_manifest(Checkpoints(stream.plan.shards[0]))
    return {field for blob in manifest.blobs() for field in blob.fields()}


@pytest.mark.parametrize("fault", [Crash(), UnavailableError("dropped")], ids=["crash", "dropped connection"])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_fault_at_each_step_of_a_commit_neither_loses_nor_doubles(client, name, monkeypatch, moment, fault):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 6000)
    server, flaky = meddled(client)
    batch, steps_seen = walk(0), set()
    for step in itertools.count(1):
        stream, steps = flaky.create(spec(f"{name}-{step}")), []
        writer, held = stream.writer(), take_over(stream)
        writer.extend(batch[:40])
        writer.flush()
        catch_up(held)
        held.commit()
        # An earlier crash left chunks, enough that the sweep takes steps of its own.
        raw(client).hset(key(stream.name, "checkpoint"), mapping={f"chunk:left:{n}": "x" for n in range(40)})
        writer.extend(batch[40:80])
        writer.flush()
        learn_without_committing(held)

        def hook(what, steps=steps, step=step):
            steps.append(what)
            if len(steps) == step:
                steps_seen.add(what)
                raise fault

        setattr(server, moment, hook)
        try:
            held.commit()
        except Crash:
            held = None
        setattr(server, moment, lambda what: None)
        held = held or take_over(stream)
        writer.extend(batch[80:])
        writer.close()
        catch_up(held)
        held.commit()
        assert_learned(stream, batch)
        assert stored_chunks(client, stream.name) == needed_chunks(stream)
        assert raw(client).xlen(key(stream.name)) == 0
        if len(steps) < step:
            break
    assert steps_seen == {"stage", "commit", "sweep"}


def test_a_learner_paused_past_its_lease_can_change_nothing(client, name):
    stream, first, second = client.create(spec(name)), walk(0), walk(1)
    write(stream, first)
    paused = take_over(stream)
    learn_without_committing(paused)
    successor = take_over(stream)
    write(stream, second)
    catch_up(successor)
    successor.commit()
    for action in (paused.commit, paused.read):
        with pytest.raises(FencedError):
            action()
    assert_learned(stream, first, second)
    assert stored_chunks(client, name) == needed_chunks(stream)


def flip_a_bit(connection, name, field):
    data = bytearray(connection.hget(name, field))
    data[len(data) // 2] ^= 1
    connection.hset(name, field, bytes(data))


@pytest.mark.parametrize("damage", ["flipped chunk", "missing chunk", "flipped manifest", "missing manifest"])
def test_a_damaged_checkpoint_is_named_and_left_alone(client, name, damage):
    stream, connection = client.create(spec(name)), raw(client)
    write(stream, walk(0))
    drain(client, name)
    write(stream, walk(1))
    place = (
        (key(name, "checkpoint"), min(needed_chunks(stream))) if "chunk" in damage else (key(name, "head"), "manifest")
    )
    flip_a_bit(connection, *place) if "flipped" in damage else connection.hdel(*place)

    def stored():
        return connection.hgetall(key(name, "checkpoint")), connection.hmget(key(name, "head"), "manifest", "commit")

    before = stored()
    client.create(spec(name))
    with pytest.raises(FormatError, match=f"checkpoint of {name}, shard 0.*{place[1]}"):
        Learner(client, name).run()
    assert stored() == before
    assert connection.xlen(key(name)) == 1
    assert stream.estimate().transitions == 120


def test_a_checkpoints_cost_follows_what_changed(client, name):
    states, rng = 1_000_000, np.random.default_rng(0)
    stream = client.create(spec(name, states=states, models={"lstd": LSTD | {"lambda": 0.0}}))

    def scattered(rows):
        return Transitions(rng.integers(states, size=rows), rng.normal(size=rows), rng.integers(states, size=rows))

    write(stream, scattered(1_600_000))
    held = take_over(stream)
    catch_up(held)
    held.commit()
    (live,) = held.models.values()
    assert live.model.A.nnz > 2_000_000
    written = []
    for _ in range(3):  # the first may be a compaction that was due
        write(stream, scattered(200))
        catch_up(held)
        held.commit()
        written.append(stream.status().shards[0].last_checkpoint_bytes)
    assert max(written[1:]) < 0.01 * live.saved.chain[0].size
    assert max(raw(client).hstrlen(key(name, "checkpoint"), field) for field in needed_chunks(stream)) <= 2**20
    restored = stream.statistics()
    assert (restored.A != live.model.A).nnz == 0
    np.testing.assert_array_equal(restored.b, live.model.b)
    client.delete(name)


def test_deltas_are_compacted(client, name):
    """The model itself grows while its sample of returns fills, so the measure is a base written at that moment."""
    stream = client.create(spec(name))
    held = take_over(stream)
    with stream.writer() as writer:
        for seed in range(40):
            writer.extend(walk(seed, 10))
            writer.flush()
            catch_up(held)
            held.commit()
            base = len(pack(stream.statistics().checkpoint(True)))
            shard = stream.status().shards[0]
            assert shard.checkpoint_bytes < 2 * base + shard.last_checkpoint_bytes
