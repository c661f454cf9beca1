"""Batches that their producer numbers itself: in any order, from any thread, and after a restart."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import numpy as np
import pytest

from tdstream import Transitions
from tdstream.errors import ConflictError, InputError, UnavailableError
from tdstream.service.entries.numbering import Numbering
from tdstream.store import receipts
from tdstream.store.log import Position
from tests.service.helpers import (
    LSTD,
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
)
from tests.web.helpers import served


def chain(length):
    """One endless trajectory that stays in one state, so that only the numbering can end its trace."""
    return Transitions(np.zeros(length, int), np.arange(length) + 1.0, np.zeros(length, int))


def episodes(seed, rows=10):
    """No trace runs on from its end."""
    return walk(seed, rows, lanes=1).replace(truncated=np.arange(rows) == rows - 1)


def send_all(stream, batches, first=1):
    for number, batch in enumerate(batches, first):
        stream.send(batch, "sim", number)


def arrivals(rng, runs):
    """(number, reward) of runs that often agree by chance, with resends. Any of them may be held up for any time."""
    timed = []
    for run in range(runs):
        for number in range(rng.randint(1, 30)):
            batch = number, rng.randint(1, 3)
            for _ in range(rng.randint(1, 3)):
                timed.append((20 * run + number + rng.choice([0, 2, 60]) * rng.random(), batch))
    return [batch for _, batch in sorted(timed)]


def verdicts(batches, remembered):
    """The rule, with everything kept in one list."""
    learned, contested = [], -1
    for number, reward in batches:
        forgotten = max((number for number, _ in learned[:-remembered]), default=-1)
        if number > forgotten and number not in dict(learned):
            learned.append((number, reward))
            yield "new"
        elif number > contested and (number, reward) in learned[-remembered:]:
            yield "resend"
        else:
            contested = max(learned)[0]
            yield "refused"


@pytest.mark.parametrize("remembered", [4, 1000])
def test_no_number_is_learned_twice_whatever_comes_and_whenever_the_learner_restarts(monkeypatch, remembered):
    monkeypatch.setattr(receipts, "MOST_RECEIPTS", remembered)
    for seed in range(200):
        rng, numbering, saved, since, found = random.Random(seed), Numbering(), [], None, []
        batches = arrivals(rng, runs := 1 + seed % 4)
        for time, (number, reward) in enumerate(batches, 1):
            try:
                found.append("new" if numbering.admit_named(b"sim", number, reward, f"{time}-0") else "resend")
            except InputError:
                found.append("refused")
            if rng.random() < 0.05:
                saved.append(numbering.checkpoint(since))
                numbering, since = Numbering(), Position(time)
                for blob in saved:
                    numbering.restore(blob)
        assert found == list(verdicts(batches, remembered)), seed
        learned = Counter(number for (number, _), verdict in zip(batches, found, strict=True) if verdict == "new")
        assert set(learned.values()) == {1}
        if remembered == 1000:
            assert learned.keys() == dict(batches).keys()
            assert runs > 1 or "refused" not in found


@pytest.mark.parametrize("remembered", [4, 1000])
@pytest.mark.parametrize("runs", [1, 4])
def test_a_batch_is_learned_if_and_only_if_its_sender_is_told_so(client, name, monkeypatch, tmp_path, remembered, runs):
    monkeypatch.setattr(receipts, "MOST_RECEIPTS", remembered)
    stream, rng, found, taken = client.create(spec(name)), random.Random(runs), [], []
    batches, held = arrivals(rng, runs), take_over(stream)
    for place, (number, reward) in enumerate(batches):
        batch, verdict = step(number % 5, reward, terminated=True), "refused"
        with suppress(ConflictError):
            verdict = "new" if stream.send(batch, "sim", 2**63 - 40 + number) else "resend"
        found.append(verdict)
        taken += [batch] * (verdict == "new")
        if rng.random() < 0.1:
            catch_up(held)
            held.commit()
        if place == len(batches) // 2 and remembered == 1000:
            stream.backup(tmp_path / "backup.zip")
            stream = client.restore(tmp_path / "backup.zip", f"{name}-copy")
        if place == len(batches) // 2 or rng.random() < 0.05:
            held = take_over(stream)
    assert found == list(verdicts(batches, remembered))
    status = drain(client, stream.name)
    assert (status.duplicates, status.set_aside) == (found.count("resend"), 0)
    assert_learned(stream, *taken)


def test_http_learns_posts_from_threads_once_and_refuses_a_second_run_of_the_name(client, name):
    stream, batches = client.create(spec(name)), [episodes(seed) for seed in range(41)]

    def post(index, number=None, writer="sim"):
        columns = {column: values.tolist() for column, values in batches[index].columns().items()}
        body = columns | {"writer": writer, "sequence": number or 1 + index}
        return http.post(f"/streams/{name}/transitions", json=body)

    with served(client, name) as http, ThreadPoolExecutor(4) as pool:
        replies = pool.map(post, np.random.default_rng(0).permutation([*range(40), *range(0, 40, 5)]).tolist())
        assert Counter(reply.json()["duplicate"] for reply in replies) == {False: 40, True: 8}
        other, equal_by_chance = post(40, number=1), post(1)
        assert (other.status_code, equal_by_chance.status_code) == (409, 409)
        assert "Give each run of a producer a new name" in other.json()["detail"]
        assert post(40, number=1, writer="sim-2").json()["duplicate"] is False
    status = drain(client, name)
    assert (status.transitions, status.duplicates, status.missing_batches, status.losses) == (410, 8, 0, [])
    assert_learned(stream, *batches)


def test_a_lost_reply_does_not_make_a_new_batch_look_like_a_resend(client, name):
    server, flaky = meddled(client)
    stream = flaky.create(spec(name))
    server.after = failing("numbered", UnavailableError("lost reply"))
    assert [stream.send(step(), "sim", 1) for _ in range(2)] == [True, False]
    assert drain(client, name).transitions == 1


def test_a_trace_carries_to_the_next_number_if_that_comes_later(client, name):
    stream, batch = client.create(spec(name)), chain(12)
    for number in (1, 3, 2, 4, 6):
        stream.send(batch[2 * number - 2 : 2 * number], "sim", number)
    assert [(loss.kind, loss.count) for loss in drain(client, name).losses] == [("gap", 1)]
    stream.send(batch[8:10], "sim", 5)
    status = drain(client, name)
    assert (status.missing_batches, status.losses) == (0, [])
    assert_learned(stream, batch[:4], batch[4:10], batch[10:])


def test_plain_rows_of_a_second_run_are_all_set_aside_even_where_they_equal_the_firsts(client, name):
    stream, rng = client.create(spec(name)), np.random.default_rng(0)
    runs = [chain(60).replace(reward=[10 + run, *rng.integers(2, size=59)]) for run in range(2)]
    for run in runs:
        for number, reward in enumerate(run.reward.tolist()):
            fields = {"writer": "sim", "sequence": number, "state": 0, "reward": reward, "next_state": 0}
            raw(client).xadd(key(name), fields)
            if run is runs[0] and number % 10 == 0:
                raw(client).xadd(key(name), dict(reversed(fields.items())))
    status = drain(client, name)
    assert (status.duplicates, status.set_aside) == (6, 60)
    assert "Give each run of a producer a new name" in status.set_aside_entries[-1].reason
    assert_learned(stream, runs[0])


def test_a_producer_that_repeats_itself_from_the_start_adds_only_what_is_new(client, name):
    stream, batch = client.create(spec(name)), chain(50)
    for last in (40, 50):
        send_all(stream, [batch[row : row + 1] for row in range(last)])
        status = drain(client, name)
    assert (status.duplicates, status.losses) == (40, [])
    assert_learned(stream, batch)


def test_the_server_keeps_receipts_of_a_bounded_number_of_batches_and_names(client, name, monkeypatch):
    monkeypatch.setattr(receipts, "MOST_RECEIPTS", 5)
    monkeypatch.setattr(receipts, "MOST_WRITERS", 10)
    monkeypatch.setattr(receipts, "BUCKET_DIGITS", 0)
    stream = client.create(spec(name))
    for writer in range(40):
        stream.send(step(), str(writer), 1)
    assert raw(client).hlen(key(name, "receipts")) <= 5 + 2 * 10
    assert (raw(client).llen(key(name, "receipt_order")), raw(client).zcard(key(name, "names"))) == (5, 10)


@pytest.mark.parametrize(("names", "remembered"), [(2, 5), (5, 2)])
def test_no_late_resend_counts_among_many_names_whenever_the_learner_restarts(monkeypatch, names, remembered):
    monkeypatch.setattr(receipts, "MOST_WRITERS", names)
    monkeypatch.setattr(receipts, "MOST_RECEIPTS", remembered)
    for seed in range(50):
        rng, numbering, saved, since, sent = random.Random(seed), Numbering(), [], None, Counter()
        for time in range(1, 200):
            writer, admitted = b"%d" % rng.randrange(12), None
            is_new = not sent[writer] or rng.random() < 0.5
            with suppress(InputError):
                number = sent[writer] if is_new else rng.randrange(sent[writer])
                admitted = numbering.admit_named(writer, number, 1, f"{time}-0")
            assert bool(admitted) == is_new, seed
            sent[writer] += is_new
            if rng.random() < 0.1:
                saved = [numbering.checkpoint(None)] if rng.random() < 0.3 else [*saved, numbering.checkpoint(since)]
                numbering, since = Numbering(), Position(time)
                for blob in saved:
                    numbering.restore(blob)


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize(("names", "remembered"), [(2, 8), (8, 2)])
def test_a_resend_is_refused_after_its_name_and_its_receipt_have_gone(
    client, name, monkeypatch, tmp_path, is_plain, names, remembered
):
    monkeypatch.setattr(receipts, "MOST_WRITERS", names)
    monkeypatch.setattr(receipts, "MOST_RECEIPTS", remembered)

    def send(writer, number, is_late=False):
        if is_plain:
            fields = {"state": 0, "reward": 1, "terminated": 1, "writer": writer, "sequence": number}
            raw(client).xadd(key(stream.name), fields)
            return
        with pytest.raises(ConflictError, match=f"has used number {number} before") if is_late else nullcontext():
            assert stream.send(step(), writer, number)

    stream, firsts = client.create(spec(name)), {"a": 0, "b": 9, "c": 2**63 - 3}
    for writer, number in [*firsts.items(), *((f"other-{each}", 1) for each in range(20))]:
        send(writer, number)
    drain(client, name)
    stream.backup(tmp_path / "backup.zip")
    stream = client.restore(tmp_path / "backup.zip", f"{name}-copy")
    for writer, number in firsts.items():
        send(writer, number, is_late=True)
        send(writer, number + 1)
        send(writer, number, is_late=True)
    status = drain(client, stream.name)
    assert (status.transitions, status.set_aside, status.missing_batches) == (26, 6 * is_plain, 0)


def test_retired_names_take_bounded_room_and_never_refuse_a_new_name(client, name, monkeypatch):
    for constant, value in {"MOST_WRITERS": 2, "MOST_RECEIPTS": 2, "BUCKET_DIGITS": 0, "BUCKET_SIZE": 50}.items():
        monkeypatch.setattr(receipts, constant, value)
    stream, numbering = client.create(spec(name)), Numbering()
    for time in range(20):
        assert stream.send(step(), str(time), 1) and numbering.admit_named(b"%d" % time, 1, 1, f"{time}-0")
    (bucket,) = json.loads(numbering.checkpoint(None))["buckets"].values()
    assert len(bucket) == raw(client).hstrlen(key(name, "receipts"), ":retired") == 50


def test_a_model_added_later_joins_the_traces_of_a_writer_whose_start_is_gone(client, name):
    stream, batch = client.create(spec(name)), chain(6)
    send_all(stream, [batch[:2]])
    drain(client, name)
    client.update(spec(name, retain_mb=1))
    send_all(stream, [batch[2:4]], first=2)
    drain(client, name)
    stream.add_model("late", LSTD)
    drain(client, name)
    send_all(stream, [batch[4:]], first=3)
    drain(client, name)
    assert_learned(stream, batch[2:], model="late")
    assert_learned(stream, batch)


def test_a_resend_counts_once_however_its_values_are_typed(client, name):
    stream, row = client.create(spec(name)), {"state": [1, 2], "reward": [1.0, 0.0], "next_state": [2, 3]}
    same = [{}, {"reward": [1, 0]}, {"reward": np.float32([1, -0.0])}, {"state": [1.0, 2.0]}]
    same += [{"duration": [1, 1]}, {"truncated": [0, 0]}, {"trajectory": [0, 0]}]
    other = [{"reward": [1 + 1e-12, 0]}, {"duration": [1, 2]}, {"ratio": [1, 2]}, {"truncated": [0, 1]}]
    for writer, change in enumerate(same + other):
        stream.send(Transitions(**row), str(writer), 1)
        with pytest.raises(ConflictError) if writer >= len(same) else nullcontext():
            stream.send(Transitions(**row | change), str(writer), 1)
    status = drain(client, name)
    assert (status.duplicates, status.transitions) == (len(same), 2 * len(same + other))


def test_a_plain_resend_counts_once_however_its_values_are_spelt(client, name):
    client.create(spec(name))
    row = {"state": 0, "reward": 2, "next_state": 1, "truncated": 1, "sequence": 1}
    same = [{"reward": "2.0"}, {"reward": "[2e0]"}, {"state": "-0.0"}, {"truncated": "True"}]
    same += [{"duration": "1.0"}, {"terminated": "false"}, {"trajectory": ""}]
    other = [{"reward": "2.000000000001"}, {"duration": 2}, {"trajectory": "a"}]
    for writer, change in enumerate(same + other):
        for fields in (row, row | change):
            raw(client).xadd(key(name), fields | {"writer": writer})
    status = drain(client, name)
    assert (status.duplicates, status.set_aside, status.transitions) == (len(same), len(other), len(same + other))


def test_a_batch_that_was_taken_is_learned_though_a_plain_entry_had_its_number(client, name):
    stream, fields = client.create(spec(name)), {"state": 0, "reward": 1, "terminated": 1, "writer": "sim"}
    raw(client).xadd(key(name, "transitions"), fields | {"sequence": 1})
    assert [stream.send(episodes(0), "sim", 1) for _ in range(2)] == [True, False]
    status = drain(client, name)
    assert (status.models[0].transitions, status.set_aside) == (11, 0)
