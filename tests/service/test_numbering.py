"""Batches that their producer numbers itself: in any order, from any thread, and after a restart."""

import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tdstream import Transitions
from tdstream.service.entries.numbering import Numbering
from tests.service.helpers import LSTD, assert_learned, catch_up, drain, key, raw, spec, take_over, walk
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


def test_http_posts_from_threads_and_after_a_restart_are_each_learned_once(client, name):
    stream, batches = client.create(spec(name)), [episodes(seed) for seed in range(80)]

    def post(index):
        columns = {column: values.tolist() for column, values in batches[index].columns().items()}
        body = columns | {"writer": "sim", "sequence": 1 + index % 40}
        assert http.post(f"/streams/{name}/transitions", json=body).status_code == 200

    rng = np.random.default_rng(0)
    with served(client, name) as http, ThreadPoolExecutor(4) as pool:
        for run in (0, 40):
            list(pool.map(post, rng.permutation([*range(run, run + 40), *range(run, run + 40, 5)]).tolist()))
    status = drain(client, name)
    assert (status.transitions, status.duplicates, status.missing_batches, status.losses) == (800, 16, 0, [])
    assert_learned(stream, *batches)


@pytest.mark.parametrize("seed", range(8))
def test_any_order_resend_restart_and_takeover_learns_each_batch_once(client, name, seed):
    stream, rng, sent = client.create(spec(name)), np.random.default_rng(seed), []
    held = take_over(stream)
    for run in range(3):
        batches = [episodes(100 * run + number) for number in range(rng.integers(3, 25))]
        numbers = rng.permutation([*range(len(batches)), *rng.integers(len(batches), size=6)]).tolist()
        # A run must open with a number that the one before has used, as a producer that starts again does.
        for number in [0, *numbers]:
            stream.send(batches[number], "sim", number)
            if rng.random() < 0.2:
                catch_up(held)
                held.commit()
            if rng.random() < 0.1:
                held = take_over(stream)
        sent += batches
    assert drain(client, name).losses == []
    assert_learned(stream, *sent)


def test_a_trace_carries_to_the_next_number_if_that_comes_later(client, name):
    stream, batch = client.create(spec(name)), chain(12)
    for number in (1, 3, 2, 4, 6):
        stream.send(batch[2 * number - 2 : 2 * number], "sim", number)
    assert [(loss.kind, loss.count) for loss in drain(client, name).losses] == [("gap", 1)]
    stream.send(batch[8:10], "sim", 5)
    status = drain(client, name)
    assert (status.missing_batches, status.losses) == (0, [])
    assert_learned(stream, batch[:4], batch[4:10], batch[10:])


def test_a_restart_begins_new_traces_and_a_late_copy_from_before_it_is_dropped(client, name):
    stream, old, new = client.create(spec(name)), chain(2), chain(3).replace(reward=-1.0)
    for number, batch in [(1, old[:1]), (2, old[1:]), (1, new[:1]), (2, old[1:]), (2, new[1:2]), (3, new[2:])]:
        stream.send(batch, "sim", number)
    assert drain(client, name).duplicates == 1
    assert_learned(stream, old, new)


def test_plain_rows_of_a_restarted_producer_count_even_where_they_equal_the_last_runs(client, name):
    stream, rng, runs = client.create(spec(name)), np.random.default_rng(0), []
    for run in range(3):
        runs.append(chain(60).replace(reward=[10 + run, *rng.integers(2, size=59)]))
        for number, reward in enumerate(runs[-1].reward.tolist()):
            fields = {"writer": "sim", "sequence": number, "state": 0, "reward": reward, "next_state": 0}
            raw(client).xadd(key(name), fields)
            if number % 7 == 0:
                raw(client).xadd(key(name), dict(reversed(fields.items())))
    assert drain(client, name).transitions == 180
    assert_learned(stream, *runs)


@pytest.mark.parametrize("remembered", [1000, 5])
def test_a_producer_that_repeats_itself_from_the_start_adds_only_what_is_new(client, name, tune, remembered):
    tune("entries.numbering.MOST_RECEIPTS", remembered)
    stream, batch = client.create(spec(name)), chain(50)
    for last in (40, 50):
        send_all(stream, [batch[row : row + 1] for row in range(last)])
        status = drain(client, name)
    assert (status.duplicates, status.losses) == (40, [])
    assert_learned(stream, batch)


def test_a_restart_is_seen_after_the_digests_are_forgotten(client, name, tune):
    tune("entries.numbering.MOST_RECEIPTS", 5)
    stream, batches = client.create(spec(name)), [episodes(seed) for seed in range(90)]
    send_all(stream, batches[:40])
    send_all(stream, batches[40:80])
    send_all(stream, batches[80:], first=20)  # from a saved counter
    assert drain(client, name).losses == []
    assert_learned(stream, *batches)


def test_a_repeat_that_parts_from_the_original_where_nothing_can_be_checked_is_reported(client, name, tune):
    tune("entries.numbering.MOST_RECEIPTS", 5)
    stream, batches = client.create(spec(name)), [episodes(seed) for seed in range(50)]
    send_all(stream, batches[:40])
    send_all(stream, batches[:30] + batches[40:])
    (loss,) = drain(client, name).losses
    assert "19 batches of writer sim were taken for resends" in loss.detail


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
        stream.send(Transitions(**row | change), str(writer), 1)
    status = drain(client, name)
    assert (status.duplicates, status.transitions) == (len(same), 2 * len(same) + 4 * len(other))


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
    assert (status.duplicates, status.transitions) == (len(same), len(same) + 2 * len(other))


def mixed_runs(rng):
    """Short runs of three threads under one name, with resends, through a server that holds some requests up."""
    sent, start = [(0.0, 2, 2), (0.1, 1, 1)], 1.0
    for _ in range(6):
        ready, end = [start + 0.02 * rng.random() for _ in range(3)], start + rng.choice([0.05, 0.2, 1])
        for number in itertools.count(1):
            thread, digest = ready.index(min(ready)), rng.getrandbits(32)
            if ready[thread] > end:
                break
            for _ in range(rng.choice([1, 1, 1, 2, 3])):
                ready[thread] += rng.random() * (0.2 if rng.random() < 0.05 or ready[thread] > end - 0.03 else 0.02)
                sent.append((ready[thread], number, digest))
                ready[thread] += 0.02
        start = end
    return sorted(sent)


def test_runs_whose_requests_arrive_mixed_count_each_batch_once():
    for seed in range(300):
        numbering, counted = Numbering(), Counter()
        for place, (time, number, digest) in enumerate(mixed_runs(random.Random(seed))):
            entry = f"{int(1000 * time) + 1}-{place}"
            counted[digest] += numbering.admit_named(b"poster", number, digest, 300, entry) is not None
        assert set(counted.values()) == {1}, seed
