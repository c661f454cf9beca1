"""Named states and actions on their way into a stream: the writer, frames, and plain entries."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import tdstream
from tdstream import Transitions
from tdstream.data import labels
from tdstream.errors import ConflictError, InputError
from tdstream.service.entries import wire
from tests.service.helpers import drain, key, raw

STATE = {"tier": ["basic", "plus", 7], "town": "label", "minutes": "number", "readings": {"size": 2}}
TABLE = {"gamma": 0.5, "features": {"kind": "tabular", "columns": ["tier"]}}
SPEC = {"state": STATE, "actions": ["wait", "call"], "retain_mb": 100, "models": {"table": TABLE}}
MEMBERS = [
    {"tier": "plus", "town": "Tromsø", "minutes": 310, "readings": [0.5, None]},
    {"tier": "basic", "town": None, "minutes": None, "readings": None},
    {"tier": 7, "town": 12, "minutes": 0, "readings": [1, 2]},
    {"tier": None, "town": "<b>Oslo</b>", "minutes": 1.5, "readings": [3, 4]},
]


@pytest.fixture
def stream(client, name):
    return client.create(SPEC | {"name": name})


def retained(stream):
    """As a process that has met none of the labels reads them."""
    schema = stream.spec.schema
    labels._codes.clear()
    labels._texts.clear()
    batch = Transitions.concatenate(list(stream.retained()))
    return batch, schema.named.columns(batch.state), schema.named.columns(batch.next_state)


def assert_members(columns, order):
    assert columns["town"].tolist() == [["Tromsø", None, "12", "<b>Oslo</b>"][row] for row in order]
    np.testing.assert_array_equal(columns["minutes"], np.array([310, np.nan, 0, 1.5])[order])
    np.testing.assert_array_equal(columns["readings"], np.array([[0.5, np.nan], [np.nan] * 2, [1, 2], [3, 4]])[order])


def xadd(client, name, state, next_state=MEMBERS[0], **more):
    texts = [each if isinstance(each, str) else json.dumps(each) for each in (state, next_state)]
    raw(client).xadd(key(name), {"state": texts[0], "reward": 1, "next_state": texts[1], "action": "wait"} | more)


@pytest.mark.parametrize("way", ["append", "extend", "extend many", "send", "push", "xadd"])
def test_rows_and_the_texts_of_their_labels_arrive(client, stream, way):
    copies, actions = 1000 if way == "extend many" else 1, ["call", 0, "wait"]
    frame = pd.DataFrame(MEMBERS)
    batch = Transitions(frame[:-1], 1.0, frame[1:], action=np.array(actions, object))[[0, 1, 2] * copies]
    with stream.writer() as writer:
        for row, action in enumerate(actions):
            if way == "append":
                writer.append(MEMBERS[row], 1.0, MEMBERS[row + 1], action=action)
            elif way == "xadd":
                xadd(client, stream.name, MEMBERS[row], MEMBERS[row + 1], action=action)
        if way.startswith("extend"):
            writer.extend(batch)
    if way == "send":
        stream.send(batch, "me", 1)
    elif way == "push":
        assert [stream.push("load", [batch]) for _ in range(2)] == [(3, 0), (0, 3)]
    found, states, following = retained(stream)
    assert_members(states, [0, 1, 2] * copies)
    assert_members(following, [1, 2, 3] * copies)
    assert found.action.tolist() == [1, 0, 0] * copies
    assert drain(client, stream.name).set_aside == 0
    assert stream.estimate().value(MEMBERS[:1]) > 1


def test_a_frame_has_each_open_label_once_and_no_next_state_that_follows():
    schema = tdstream.load_spec(SPEC | {"name": "any"}).schema
    path = schema.check_states(MEMBERS * 250)
    (frame,) = wire.frames(Transitions(path[:-1], np.zeros(999, np.float32), path[1:].copy()), schema.named)
    assert [frame.data.count(text.encode()) for text in ("Tromsø", "Oslo", "plus")] == [1, 1, 0]
    assert len(frame.data) < 45 * 999  # 40 of state, 4 of reward
    np.testing.assert_array_equal(wire.decode(frame.data)[0].next_state, path[1:])
    for size in range(len(frame.data) - 32, len(frame.data) - 8):
        with pytest.raises(InputError, match="cannot be decoded"):
            wire.decode(frame.data[:size])


def test_long_labels_never_make_an_entry_too_large(client, name, monkeypatch):
    monkeypatch.setattr(wire, "FRAME_BYTES", 2**12)
    monkeypatch.setattr(wire, "MOST_ENTRY_BYTES", 2**14)
    stream = client.create({"name": name, "state": {"town": "label"}, "retain_mb": 10})
    towns = [f"{'🏔' * 250}\udc80{number}" for number in range(100)]
    with stream.writer() as writer:
        for town in towns:
            writer.append({"town": town}, 0, None, terminated=True)
    assert retained(stream)[1]["town"].tolist() == towns


def test_a_resend_with_missing_numbers_is_a_resend(stream):
    path = stream.spec.schema.check_states(MEMBERS * 100)
    other_nans = np.where(np.isnan(path), -np.nan, path)
    assert stream.send(Transitions(path[:-1], 1, path[1:], action=0), "me", 1)
    assert not stream.send(Transitions(other_nans[:-1], 1, other_nans[1:], action="wait"), "me", 1)
    path[1, 2] = 0
    with pytest.raises(ConflictError):
        stream.send(Transitions(path[:-1], 1, path[1:], action=0), "me", 1)


BAD = [
    (MEMBERS[0] | {"tier": "gold"}, "state.tier.*'gold' is not one of its labels"),
    (MEMBERS[0] | {"tier": 8}, "state.tier.*'8' is not one of its labels"),
    (MEMBERS[0] | {"town": 1.5}, "state.town.*expected a label"),
    (MEMBERS[0] | {"town": {"a": 1}}, "state.town.*expected a label"),
    (MEMBERS[0] | {"town": "x" * 257}, "state.town.*at most 256"),
    (MEMBERS[0] | {"minutes": "12"}, "state.minutes.*expected a number"),
    (MEMBERS[0] | {"minutes": 1e60}, "state.minutes.*1e\\+50"),
    (MEMBERS[0] | {"readings": [1, 2, 3]}, "state.readings.*2 numbers"),
    (MEMBERS[0] | {"readings": [1, "2"]}, "state.readings.*expected a number"),
    ({"tier": "plus", "minutes": 1, "readings": None}, "state.*town"),
]


def test_the_writer_refuses_a_bad_row_by_name_and_keeps_the_others(stream):
    with stream.writer() as writer:
        for state, cause in BAD:
            writer.append(MEMBERS[0], 1, None, terminated=True, action="call")
            with pytest.raises(InputError, match=cause):
                writer.append(state, 1, MEMBERS[0], action=0)
            with pytest.raises(InputError, match=f"next_{cause}"):
                writer.extend(Transitions(MEMBERS[:1], 1, [state], action=0))
        with pytest.raises(InputError, match=r"action.*'shout' is not one of the actions"):
            writer.append(MEMBERS[0], 1, MEMBERS[0], action="shout")
    assert_members(retained(stream)[1], [0] * len(BAD))


def test_a_bad_entry_is_set_aside_alone_and_by_name(client, stream):
    good = json.dumps(MEMBERS[0])
    broken = [f"{good},{good}", '{"note": [1', f"2], {good[1:]}", "[1, 2, 3, 4, 5]", good.replace("310", "NaN")]
    faults = [*BAD, *((text, "state.*JSON object") for text in broken)]
    for group in (faults[:5], faults[5:10], faults[10:]):
        for state, _ in group:
            xadd(client, stream.name, state)
        xadd(client, stream.name, MEMBERS[0], "junk", terminated=1)
        status = drain(client, stream.name)
        reasons = [entry.reason for entry in sorted(status.set_aside_entries, key=lambda e: (e.time, e.entry))]
        for (_, cause), reason in zip(group, reasons[-5:], strict=True):
            assert re.search(cause, reason), reason
    xadd(client, stream.name, MEMBERS[0], action="shout")
    status = drain(client, stream.name)
    assert any("action: expected one of the actions (wait, call)" in each.reason for each in status.set_aside_entries)
    assert (status.set_aside, status.transitions) == (len(faults) + 1, 3)


def test_a_numbered_entry_is_a_resend_however_it_is_spelt(client, stream):
    spellings = [
        '{"tier": 7, "town": "Oslo", "minutes": 0, "readings": [100, null]}',
        '{"readings":[1e2,null],"minutes":-0.0,"town":"\\u004fslo","tier":"7","sent":"later"}',
        '{"tier": 7.0, "town": "Oslo", "minutes": 0, "readings_0": 100.0, "readings_1": null}',
    ]
    for state, action in zip(spellings, ["call", "1", "1.0"], strict=True):
        xadd(client, stream.name, state, action=action, writer="me", sequence=1)
    xadd(client, stream.name, spellings[0].replace("Oslo", "Bodø"), action="call", writer="me", sequence=1)
    status = drain(client, stream.name)
    assert (status.transitions, status.duplicates, status.set_aside) == (1, 2, 1)


def test_a_light_worker_writes_named_states(client, stream):
    code = f"""
import sys
sys.modules.update(numba=None, scipy=None, pyarrow=None, pandas=None)
import tdstream
members, stream = {MEMBERS!a}, tdstream.connect({client.url!r}).open({stream.name!r})
batch = tdstream.Transitions(members[1:], 1, members[:-1], action="call")
with stream.writer() as writer:
    writer.append(members[0], 1, members[1], action="wait")
    writer.extend(batch)
stream.send(batch, "me", 1)
stream.push("load", [batch])
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_members(retained(stream)[1], [0] + [1, 2, 3] * 3)
