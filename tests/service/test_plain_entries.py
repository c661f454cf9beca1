import json

import numpy as np
import pytest

from tdstream import Transitions
from tdstream.store import catalog
from tests.estimators.samples import experience
from tests.service.helpers import LSTD, assert_learned, drain, eventually, key, raw, spec, step, walk, write


def add(client, name, *entries):
    with raw(client).pipeline(transaction=False) as pipeline:
        for fields in entries:
            pipeline.xadd(key(name), fields)
        pipeline.execute()


def as_entries(batch):
    columns = {name: column.tolist() for name, column in batch.columns().items()}
    return [{name: json.dumps(column[row]) for name, column in columns.items()} for row in range(len(batch))]


def test_plain_entries_give_the_references_sums(client, name):
    batch = walk(0, 500, durations=True, ratios=True)
    add(client, name, *as_entries(batch[:100]))  # a producer may start before the stream exists
    stream = client.create(spec(name))
    add(client, name, *as_entries(batch[100:]))
    assert drain(client, name).set_aside == 0
    assert_learned(stream, batch)


def test_entries_may_differ_in_their_fields_and_order(client, name):
    stream, batch = client.create(spec(name)), walk(0, 200, durations=True)
    entries = [{key: text for key, text in row.items() if text != "false"} for row in as_entries(batch)]
    add(client, name, *(dict(reversed(row.items())) if number % 3 else row for number, row in enumerate(entries)))
    drain(client, name)
    assert_learned(stream, batch)


def test_vectors_signals_and_actions_are_read(client, name):
    stream = client.create({"name": name, "state_size": 3, "rewards": ["a", "b"], "actions": 2})
    batch = experience(lambda rng: rng.normal(size=3), 0, signals=2, actions=2)
    add(client, name, *as_entries(batch))
    found, going_on = Transitions.concatenate(list(stream.retained())), ~batch.terminated
    for column in ("state", "reward", "action", "terminated", "truncated"):
        np.testing.assert_array_equal(getattr(found, column), getattr(batch, column))
    np.testing.assert_array_equal(found.next_state[going_on], batch.next_state[going_on])


def test_labels_are_read_and_an_ending_needs_no_next_state(client, name):
    stream = client.create(spec(name, states=["trial", "paid"]))
    add(
        client,
        name,
        {"state": "trial", "reward": 0, "next_state": "paid"},
        {"state": "paid", "reward": "+10.", "terminated": "True"},
    )
    drain(client, name)
    np.testing.assert_allclose(stream.estimate().value(["trial", "paid"]), [9, 10])


def test_a_numbered_entry_counts_once_and_an_unnumbered_one_each_time(client, name):
    client.create(spec(name))
    row = {"state": 1, "reward": 1, "terminated": 1}
    add(client, name, *(row | {"writer": "w", "sequence": number} for number in (0, 1, 1, 0, 2, 5)), row, row)
    status = drain(client, name)
    assert (status.transitions, status.duplicates, status.missing_batches, status.writers) == (6, 2, 2, 1)


def test_equal_labels_from_different_producers_are_different_lanes(client, name):
    stream = client.create(spec(name))
    write(stream, step(0, 1.0, 1))
    for state, producer in enumerate([{}, {"writer": "a"}, {"writer": "b"}, {"trajectory": 0}], start=1):
        add(client, name, {"state": state, "reward": 1, "next_state": state + 1} | producer)
    drain(client, name)
    assert_learned(stream, *(step(state, 1.0, state + 1) for state in range(5)))


GOOD = {"state": 1, "reward": 1, "next_state": 2}
MALFORMED = [
    (GOOD | {"reward": "nan"}, "reward"),
    (GOOD | {"reward": "1,5"}, "expected a number, got '1,5'"),
    (GOOD | {"state": 6}, "state"),
    (GOOD | {"state": 1.5}, "whole number"),
    (GOOD | {"terminated": "yes"}, "true or false"),
    (GOOD | {"terminate": 1}, "unknown field 'terminate'"),
    (GOOD | {"duration": -1}, "duration"),
    (GOOD | {"sequence": 1}, "writer"),
    (GOOD | {"writer": "w", "sequence": "x"}, "sequence"),
    ({"state": 1, "reward": 1}, "next_state: it is missing"),
    ({"batch": b"\x00\x1b[31m garbage"}, "cannot be decoded"),
    ({"batch": b""}, "cannot be decoded"),
]


def test_malformed_entries_are_set_aside_with_their_reasons(client, name):
    stream, batch = client.create(spec(name)), walk(0, len(MALFORMED))
    for good, (bad, _) in zip(as_entries(batch), MALFORMED, strict=True):
        add(client, name, bad, good)
    status = drain(client, name)
    assert status.set_aside == len(MALFORMED)
    for entry, (_, reason) in zip(status.set_aside_entries, MALFORMED, strict=True):
        assert reason in entry.reason
        assert entry.excerpt.isprintable()
    assert_learned(stream, batch)


@pytest.mark.parametrize("texts", [("[1,2],[3", "4]"), ("[1,2],null,[3", "4]"), ("[1,2,3]", "[4]"), ("{}", '"a"')])
def test_broken_vectors_cannot_mend_each_other(client, name, texts):
    model = LSTD | {"features": {"kind": "identity"}}
    client.create({"name": name, "state_size": 2, "models": {"lstd": model}})
    add(client, name, *({"state": text, "reward": 1, "terminated": 1} for text in ["[0,1]"] * 5 + [*texts, "[0,1]"]))
    status = drain(client, name)
    assert (status.transitions, status.set_aside) == (6, 2)


def test_set_aside_entries_are_counted_but_only_a_few_are_kept(client, name):
    client.create(spec(name))
    add(client, name, *[{"junk": "x" * 2000}] * 300)
    status = drain(client, name)
    assert (status.set_aside, len(status.set_aside_entries)) == (300, 20)
    assert raw(client).xlen(key(name)) == 0


def test_entries_for_a_shard_that_does_not_exist_are_reported(client, name):
    stream = client.create(spec(name, shards=2))
    for shard in (2, 700, 700):
        raw(client).xadd(key(name, shard=shard), GOOD)
    status = stream.status()
    assert [(loss.kind, loss.shard, loss.count) for loss in status.losses] == [("stray", 2, 1), ("stray", 700, 2)]
    assert status.stray_entries == 3
    client.delete(name)
    assert raw(client).keys(f"*{name}*") == []


def test_a_shard_that_does_not_exist_is_found_among_many_other_keys(client, name, monkeypatch):
    monkeypatch.setattr(catalog, "SCANNED_KEYS", 1 + raw(client).dbsize() // 50)
    stream, shards = client.create(spec(name)), range(10, 30)
    for shard in shards:
        raw(client).xadd(key(name, shard=shard), GOOD)
    assert stream.status().stray_entries == len(shards)
    raw(client).xadd(key(name, shard=99), GOOD)
    eventually(lambda: stream.status().stray_entries == len(shards) + 1)


@pytest.mark.parametrize(("given", "kept"), [("[5,6]", [5, 6]), (None, [3, 4]), ("null", [3, 4]), ("[7]", [3, 4])])
def test_a_next_state_after_a_termination_is_kept_if_it_can_be_read(client, name, given, kept):
    stream, row = client.create({"name": name, "state_size": 2}), {"state": "[1,2]", "reward": 1, "next_state": "[3,4]"}
    add(client, name, row, {"state": "[3,4]", "reward": 1, "terminated": 1} | ({"next_state": given} if given else {}))
    assert Transitions.concatenate(list(stream.retained())).next_state.tolist() == [[3, 4], kept]


def test_weights_travel_in_plain_entries_and_in_frames(client, name):
    stream, weighted = client.create(spec(name, retain_mb=1)), step().replace(weight=[3.0])
    add(client, name, GOOD | {"weight": 2}, GOOD)
    write(stream, weighted, step())
    assert Transitions.concatenate(list(stream.retained())).weight.tolist() == [2, 1, 3, 1]
    assert [fields[b"batch"][3] for _, fields in raw(client).xrange(key(name))[2:]] == [2, 1]  # the frames' formats
