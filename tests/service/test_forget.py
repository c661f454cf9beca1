"""`forget` must leave each model as if the rows had never come, or refuse."""

import re
import shlex
import time
from datetime import datetime
from itertools import chain, product

import numpy as np
import pytest
from click.testing import CliRunner

from tdstream import Transitions
from tdstream.cli.forget import forget
from tdstream.cli.history import history
from tdstream.cli.status import status
from tdstream.errors import ConflictError, InputError, UnavailableError
from tdstream.estimators.design import contest
from tdstream.features import Tabular
from tdstream.service.admin import forgetting
from tdstream.service.manifest import latest_manifest
from tdstream.store.checkpoints import Checkpoints
from tdstream.store.log import END, Log
from tests import reference
from tests.service.helpers import (
    GAMMA,
    LAMBDA,
    LSTD,
    STATES,
    assert_learned,
    catch_up,
    drain,
    eventually,
    key,
    learning,
    put,
    raw,
    retaining,
    spec,
    take_over,
    walk,
    write,
)

DAY = 1_699_920_000  # a midnight in UTC
HOUR = 3600


def shifted(batch, by):
    return batch.replace(reward=batch.reward + by)


def send(stream, writer, batch, shard=None):
    with stream.writer(name=writer, shard=shard) as open_writer:
        open_writer.extend(batch)


def committed(stream):
    eventually(lambda: not stream.status().lag_entries)
    return stream.status()


def manifest_of(stream, shard=0):
    return latest_manifest(Checkpoints(stream.plan.shards[shard]))


def assert_like(stream, *batches, model="lstd"):
    """Against the model itself, for options and sizes that the reference lacks."""
    learned, expected = stream.statistics(model), stream.spec.build(model)
    for batch in batches:
        expected.learn_many(batch)
        expected.end_traces()
    assert learned.transitions == expected.transitions
    assert learned.counts["episodes"] == expected.counts["episodes"]
    if hasattr(learned, "A"):
        assert abs(learned.A - expected.A).max() <= 1e-9 * abs(expected.A).max()
        np.testing.assert_allclose(learned.b, expected.b, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(stream.estimate(model).coefficients, expected.estimate().coefficients, atol=1e-8)


def test_a_writer_ten_minutes_and_one_row_are_pointed_at_and_forgotten_while_the_shards_run(client, name):
    stream, start = client.create(retaining(name, shards=2)), time.time() // 60 * 60 - HOUR
    rows = {writer: walk(seed, 2400) for seed, writer in enumerate("abc")}
    huge = rows["c"].replace(reward=np.where(np.arange(2400) == 1007, 1e40, rows["c"].reward))
    for minute in range(40):
        for shard, (writer, batch) in zip((0, 1, 1), (rows | {"c": huge}).items(), strict=True):
            part = batch[60 * minute : 60 * minute + 60]
            put(client, name, start + 60 * minute, writer, shifted(part, 3 * (20 <= minute < 30)), shard)
    kept = dict.fromkeys(rows, np.r_[:1200, 1800:2400])
    kept["c"] = kept["c"][kept["c"] != 1007]
    with learning(client, name, lease_seconds=1), stream.writer(name="live", shard=0) as live:
        live.extend(walk(5, 300)[:100])
        stream.estimate(fresh=True)
        found = {each.kind: each for each in committed(stream).suspects}
        assert found["row"].forget["row"].startswith("1:")
        assert found["period"].forget == {"since": start + 1200, "until": pytest.approx(start + 1740.001, abs=1e-4)}
        assert stream.forget(**found["period"].forget, preview=True).writers == dict.fromkeys("abc", 600)
        assert stream.estimate(fresh=True).transitions == 7300

        assert stream.forget(**found["row"].forget).rows == 1
        live.extend(walk(5, 300)[100:200])
        assert stream.forget(since=datetime.fromtimestamp(start + 1200), until=start + 1800).is_done
        for shard in (0, 1):
            send(stream, "sim-7", shifted(walk(7 + shard, 200), 50), shard)
        assert [each.name for each in committed(stream).senders if each.out_of_line] == ["sim-7"]
        assert stream.forget("sim-7").writers == {"sim-7": 400}
        live.extend(walk(5, 300)[200:])
        send(stream, "sim-7", walk(9))  # it has been repaired
        estimate = stream.estimate(fresh=True)
    remaining = [*(rows[writer][kept[writer]] for writer in rows), walk(5, 300), walk(9)]
    assert_learned(stream, *remaining)
    assert_like(stream, *remaining)
    assert estimate.transitions == sum(map(len, stream.retained())) == sum(map(len, remaining))
    assert abs(np.array(estimate.interval(range(STATES)))).max() < 5
    shown = stream.status()
    assert ([each.rows for each in shown.forgotten], shown.suspects) == ([1, 1800, 400], [])
    assert (shown.models[0].health, shown.models[0].design, shown.models[0].rebuilding) == ("ok", None, None)


@pytest.mark.parametrize("fault", ["writer", "period", None])
def test_forgetting_some_rows_neither_hides_a_suspect_nor_makes_one(client, name, fault):
    stream, rng = client.create(retaining(name)), np.random.default_rng(0)
    for minute, writer in product(range(6), "abc"):
        is_wrong = {"writer": writer == "c", "period": minute == 3}.get(fault, False)
        rewards = rng.normal(41 if is_wrong else 1, 1, 200)
        if (minute, writer) == (3, "c"):
            rewards[7] = 1e9
        if (minute, writer) == (5, "b"):
            rewards += 5
        put(client, name, DAY + 60 * minute, writer, Transitions([0] * 200, rewards, None, True))
    (row,) = (each for each in drain(client, name).suspects if each.kind == "row")
    stream.forget(**row.forget)
    stream.forget("b", since=DAY + 300)
    left = {"writer": [{"writer": "c"}], "period": [{"since": DAY + 180, "until": DAY + 180.001}], None: []}
    assert [each.forget for each in drain(client, name).suspects] == left[fault]


def test_sensors_that_failed_together_are_forgotten_together(client, name):
    stream = client.create({"name": name, "state_size": 2, "models": {"m": LSTD | {"features": {"kind": "identity"}}}})
    states = np.random.default_rng(0).normal(size=(1001, 2))
    states[500:520] = -9999
    send(stream, "sim", Transitions(states[:-1], 1.0, states[1:]))
    one, _ = drain(client, name).suspects
    assert (stream.forget(**one.forget).rows, stream.status().suspects) == (21, [])


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_forget_that_loses_the_server_says_how_to_tell_and_can_be_repeated(client, name, monkeypatch, is_recorded):
    stream, words = client.create(retaining(name)), [name, "--writer=bad", "--yes", "--url", client.url]
    send(stream, "good", walk(0))
    send(stream, "bad", walk(1))
    drain(client, name)
    write = forgetting._Verdict.write

    def dying(verdict, rows):
        assert not is_recorded or write(verdict, rows)
        raise UnavailableError("cannot reach the server")

    with monkeypatch.context() as patch:
        patch.setattr(forgetting._Verdict, "write", dying)
        message = str(CliRunner().invoke(forget, words).exception)
    assert f"`tdstream status {name}` lists it under `forgotten`" in message
    assert len(stream.status().forgotten) == is_recorded
    time.sleep(0.002)
    send(stream, "bad", walk(2))
    for _ in range(2):
        assert CliRunner().invoke(forget, [*words, re.search(r"--until=\S+", message)[0]]).exit_code == 0
        assert [each.rows for each in drain(client, name).forgotten] == [120]
    assert_learned(stream, walk(0), walk(2))


def test_every_kind_of_model_forgets_retained_rows_after_older_ones_have_left_the_log(client, name):
    function = {"kind": "function", "function": "numpy:asarray", "size": STATES, "active": 1}
    models = {
        "lstd": LSTD,
        "td": LSTD | {"algorithm": "td", "step": 0.01},
        "fading": LSTD | {"half_life": 5000},
        "mine": LSTD | {"features": function},
    }
    stream, good = client.create(retaining(name, retain_mb=0.5, models=models)), []
    with stream.writer(name="good") as writer:
        for number in range(90):
            writer.extend(walk(number % 3, 1000))
            writer.flush()
            good.append(walk(number % 3, 1000))
            if number in (60, 80):  # the later copy comes after a restart of the learner
                drain(client, name)
                stream.send(shifted(walk(4), 1e30), "bad", 1)
    assert drain(client, name).retained < 60_000
    assert stream.forget("bad").is_done is False
    assert "forgotten rows" in stream.estimate().coverage["stale_reason"]
    drain(client, name)
    for model in models:
        assert_like(stream, Transitions.concatenate(good), model=model)
    # The successor has saves of its own to go back to.
    stream.forget(since=stream.past()[0].published)
    rest = 90_000 - stream.status().forgotten[-1].rows
    assert 60_000 < rest < 62_000
    drain(client, name)
    for model in models:
        assert_like(stream, Transitions.concatenate(good)[:rest], model=model)


def by_the_hour(client, name, batches, **more):
    """A stream that has learned a batch an hour on each of two shards, and retains nothing."""
    stream = client.create(retaining(name, **{"shards": 2, "retain_mb": 0} | more))
    for hour, batch in enumerate(batches):
        for shard in range(stream.spec.shards):
            put(client, name, DAY + hour * HOUR + 60 + shard, "sim", batch, shard)
    drain(client, name)
    return stream


def ended(batch):
    last = np.zeros(len(batch), bool)
    last[[np.flatnonzero(batch.trajectory == lane)[-1] for lane in np.unique(batch.trajectory)]] = True
    return batch.replace(terminated=batch.terminated | last)


def test_whole_periods_are_dropped_after_their_rows_have_gone(client, name):
    batches = [ended(walk(hour)) for hour in range(6)]
    large = LSTD | {"lambda": 0.0, "features": {"kind": "sparse", "size": 3000}}
    models = {"lstd": LSTD, "large": large}
    sent = [shifted(batch, 1e40 * (hour in (2, 5))) for hour, batch in enumerate(batches)]
    stream = by_the_hour(client, name, sent, models=models)
    assert stream.status().retained == 0
    with pytest.raises(ConflictError, match="drop the whole periods since 2023-11-14T02:01:00Z until") as refusal:
        stream.forget(since=DAY + 2 * HOUR, until=DAY + 2 * HOUR + 90, outside={"reward": [-1e9, 1e9]})
    since, until = map(
        datetime.fromisoformat, re.search(r"periods since (\S+) until (\S+),", str(refusal.value)).groups()
    )
    assert stream.forget(since=since, until=until).rows == 240
    assert stream.forget(since=DAY + 5 * HOUR).rows == 240  # the open period, before the first has been applied
    write(stream, walk(9))
    drain(client, name)
    remaining = [*(batches[hour] for hour in (0, 1, 3, 4) for _ in range(2)), walk(9)]
    assert_learned(stream, *remaining)
    assert_like(stream, *remaining, model="large")
    estimate = stream.estimate("lstd")
    assert abs(np.array(estimate.interval(range(STATES)))).max() < 5
    assert stream.statistics().held_out().error < 100


def test_a_writer_that_had_whole_periods_to_itself_is_forgotten_by_name(client, name):
    function = {"kind": "function", "function": "numpy:asarray", "size": STATES, "active": 1}
    stream = client.create(spec(name, shards=2, models={"lstd": LSTD, "mine": LSTD | {"features": function}}))
    hours, good = ["ab", "X", "ab", "X", "a"], []
    for hour, writers in enumerate(hours):
        for shard, writer in product((0, 1), writers):
            batch = shifted(ended(walk(hour)), 1e30 * (writer == "X"))
            put(client, name, DAY + hour * HOUR + 60, writer, batch, shard)
            good += [batch] * (writer != "X")
    status = drain(client, name)
    assert (status.retained, status.suspects[0].forget) == (0, {"writer": "X"})
    with pytest.raises(ConflictError, match="cannot shed"):
        stream.forget("b")
    assert stream.forget("X").rows == 480
    drain(client, name)
    for model in stream.model_names:
        assert_learned(stream, *good, model=model)


def test_a_period_that_is_to_be_dropped_is_not_merged_meanwhile(client, name, tune):
    tune("periods.MOST_PERIODS", 3)
    batches = [ended(walk(hour)) for hour in range(8)]
    stream = by_the_hour(client, name, batches[:4], shards=1)
    assert stream.forget(since=DAY + HOUR, until=DAY + 2 * HOUR).rows == 120
    for hour in range(4, 8):
        put(client, name, DAY + hour * HOUR, "sim", batches[hour])
    catch_up(held := take_over(stream))
    held.finish()
    drain(client, name)
    assert_learned(stream, batches[0], *batches[2:])


def test_sealing_changes_no_sum_and_dropping_says_when_traces_cross(client, name):
    rows = walk(0, 600, cuts=False)
    stream = by_the_hour(client, name, [rows[start : start + 100] for start in range(0, 600, 100)], shards=1)
    assert len(next(iter(manifest_of(stream).models.values())).periods) == 5
    assert_learned(stream, rows)
    period = {"since": DAY + HOUR, "until": DAY + 2 * HOUR}
    with pytest.raises(ConflictError, match="keep_traces"):
        stream.forget(**period)
    assert "traces" in stream.forget(**period, keep_traces=True).notes[0]
    drain(client, name)
    parts = [reference.lstd(Tabular(STATES), rows[:end], GAMMA, LAMBDA)[1] for end in (100, 200, 600)]
    np.testing.assert_allclose(stream.statistics().b, parts[0] + parts[2] - parts[1], atol=1e-9)


@pytest.mark.parametrize("model", [{"algorithm": "td", "step": 0.01}, {"half_life": 500}, {}], ids=str)
def test_what_cannot_be_exact_is_refused_and_changes_nothing(client, name, model):
    stream = by_the_hour(client, name, [ended(walk(hour)) for hour in range(3)], shards=1, models={"m": LSTD | model})
    record, choice = (
        stream.plan.latest().record,
        {"since": DAY + HOUR, "until": DAY + 2 * HOUR} if model else {"outside": {"reward": [-99, 99]}},
    )
    with pytest.raises(
        ConflictError, match=r"model m cannot shed .* exactly, .* loses 360 older ones, if you give force"
    ) as refusal:
        stream.forget(**choice)
    assert "forget those since" not in str(refusal.value)  # none is retained
    assert stream.plan.latest().record == record
    assert stream.forget("nobody").rows == 0
    write(stream, walk(7))
    assert "loses 360" in stream.forget(**choice, force=True).models["m"]
    drain(client, name)
    assert_like(stream, walk(7), model="m")
    assert stream.estimate().coverage["missed"] == 360


def test_a_commit_that_was_prepared_before_the_forget_lets_go_of_nothing(client, name):
    stream = client.create(retaining(name, retain_mb=0))
    send(stream, "bad", walk(1))
    send(stream, "good", walk(0))
    held = take_over(stream)
    held.learn(list(chain.from_iterable(Log(stream.plan.shards[0]).pages(held.ledger.position, END))))
    assert stream.forget("bad").rows == 120
    held.commit()
    write(stream, walk(2))
    catch_up(held)  # it has seen the pin end, but not the new plan
    held.commit()
    assert stream.status().retained == 360
    drain(client, name)
    assert_learned(stream, walk(0), walk(2))


@pytest.mark.parametrize("choice", [{"since": DAY + HOUR}, {"writer": "late"}], ids=["open period", "backlog"])
def test_the_save_that_a_forget_counts_on_outlasts_later_commits(client, name, choice):
    stream = by_the_hour(client, name, [ended(walk(0))], shards=1)
    held = take_over(stream)
    put(client, name, DAY + HOUR, "sim", ended(walk(1)))
    catch_up(held)
    held.commit()
    put(client, name, DAY + HOUR + 1, "late", walk(2))
    stream.forget(**choice, until=DAY + HOUR + 2, timeout=0)
    put(client, name, DAY + HOUR + 2, "sim", walk(3))
    held.learn(list(chain.from_iterable(Log(stream.plan.shards[0]).pages(held.ledger.position, END))))
    held.commit()
    drain(client, name)
    assert_learned(stream, ended(walk(0)), *[ended(walk(1))] * ("writer" in choice), walk(3))


def test_a_caller_that_dies_before_its_write_changes_nothing(client, name, tune):
    tune("admin.pinning.PIN_SECONDS", 1)
    stream = client.create(retaining(name, retain_mb=0))
    send(stream, "bad", walk(1))
    forgetting.Pin(stream.plan)
    assert drain(client, name).retained == 120
    time.sleep(1)
    assert drain(client, name).retained == 0
    assert_learned(stream, walk(1))


def test_rows_that_someone_removed_from_the_log_are_not_counted_on(client, name):
    stream = client.create(retaining(name))
    for writer in ("good", "bad"):
        send(stream, writer, walk(0))
    drain(client, name)
    raw(client).xtrim(key(name), maxlen=1, approximate=False)
    with pytest.raises(ConflictError, match="cannot shed"):
        stream.forget("bad")


def test_backups_resends_and_pushes_do_not_bring_rows_back(client, name, tmp_path):
    stream = client.create(retaining(name))
    stream.send(walk(1), "poster", 1)
    stream.push("monday.csv", [walk(2)])
    write(stream, walk(0))
    drain(client, name)
    stream.backup(tmp_path / "before.zip")
    assert stream.forget("poster").rows == stream.forget("monday.csv").rows == 120
    stream.backup(tmp_path / "during.zip")
    for each in (stream, client.restore(tmp_path / "during.zip", f"{name}-copy")):
        assert each.estimate().coverage["stale"]
        assert (each.send(walk(1), "poster", 1), each.push("monday.csv", [walk(2)]).sent) == (False, 0)
        each.add_model("late", LSTD)
        drain(client, each.name)
        assert_learned(each, walk(0))
        assert_learned(each, walk(0), model="late")
        assert each.forget("poster").rows == 0
    assert client.restore(tmp_path / "before.zip", f"{name}-old").statistics().transitions == 360


def test_designs_and_policies_are_made_again_without_the_rows(client, name):
    rng = np.random.default_rng(0)
    path = rng.random((501, 1))
    good = Transitions(path[:-1], path[1:, 0], path[1:], action=rng.integers(2, size=500))
    bad = Transitions([[0.5], [-9999.0]], 1.0, [[-9999.0], [0.5]], action=0)
    features = {"kind": "fourier", "order": 2}
    models = {"lstd": LSTD | {"features": features}, "lspi": {"algorithm": "lspi", "gamma": 0.5, "features": features}}
    found = []
    for each, batches in ((name, [good, bad]), (f"{name}-clean", [good])):
        stream = client.create({"name": each, "state_size": 1, "actions": 2, "models": models})
        for batch in batches:
            send(stream, f"{len(batch)} rows", batch)
        drain(client, each)
        if bad in batches:
            (suspect,) = stream.status().suspects
            assert suspect.detail.startswith("a state of -9999 came from writer '2 rows'")
            assert stream.forget(**suspect.forget).models["lstd"].startswith("is designed again")
            assert stream.status().suspects == []
            assert stream.improve().transitions == 500  # with no learner
            drain(client, each)
        found.append([stream.estimate(model).value(path[:9]) for model in models])
    np.testing.assert_allclose(*found, rtol=1e-9)


@pytest.mark.parametrize("is_out_of_line", [True, False])
def test_a_rogue_does_not_cost_a_design_its_older_rows_in_silence(client, name, is_out_of_line, monkeypatch):
    def rows(count, high=1, reward=0):
        states = rng.uniform(0, high, (count, 1))
        return Transitions(states, reward + rng.normal(size=count), None, True)

    rng, model = np.random.default_rng(0), LSTD | {"features": {"kind": "fourier", "order": 2}}
    stream = client.create({"name": name, "state_size": 1, "retain_mb": 0.1, "models": {"m": model}})
    monkeypatch.setattr(contest, "should_replace", lambda *_: False)
    for batches in (4, 6):
        for _ in range(batches):
            send(stream, "good", rows(1000))
        assert drain(client, name).models[0].missed == 0
    monkeypatch.setattr(contest, "should_replace", lambda *_: True)
    send(stream, "bad", rows(500, high=1e5, reward=1e3 * is_out_of_line))
    missed = drain(client, name).models[0].missed
    assert (missed == 0) == is_out_of_line
    for outcome in (stream.forget("bad", preview=True), stream.forget("bad")):
        assert any(f"lacks {missed:,} older rows" in note for note in outcome.notes) != is_out_of_line
    assert drain(client, name).models[0].transitions == 10_000 - missed


def test_each_estimate_has_its_own_held_out_error(client, name):
    stream, scores = client.create(retaining(name)), []

    def score():
        shown = drain(client, name).models[0].held_out
        own = stream.statistics().held_out()
        assert shown == stream.past()[-1].held_out == (own and own.as_dict())
        scores.append(own and own.error)

    send(stream, "good", walk(0, 2000))
    score()
    send(stream, "bad", shifted(walk(1, 2000), 1e3))
    score()
    stream.forget("bad")
    assert stream.status().models[0].held_out is None
    score()
    client.update(retaining(name, models={"lstd": LSTD | {"gamma": 0.1}}))
    score()
    assert scores[1] > 100 * scores[0] == pytest.approx(100 * scores[2])
    assert scores[3] < scores[2]
    for kept in stream.past():
        assert kept.held_out is None or (kept.held_out["error"] > scores[1] / 2) == (
            kept.coverage["transitions"] > 2000
        )
    stream.forget("good")
    assert drain(client, name).models[0].held_out is None


def test_a_writer_may_be_among_rows_that_nobody_counted(client, name):
    stream = client.create(retaining(name, retain_mb=0, history_mb=0))
    send(stream, "bad", walk(0))
    send(stream, "good", walk(2))
    drain(client, name)
    client.update(retaining(name))
    time.sleep(0.002)
    send(stream, "bad", walk(1))
    drain(client, name)
    with pytest.raises(ConflictError, match="forget those since") as refusal:
        stream.forget("bad")
    assert stream.forget("bad", datetime.fromisoformat(re.search(r"since (\S+) ex", str(refusal.value))[1])).rows == 120
    drain(client, name)
    assert_learned(stream, walk(0), walk(2))


def test_the_command_shows_first_and_takes_what_status_suggests(client, name):
    def run(command, *words):
        result = CliRunner().invoke(command, [*words, "--url", client.url], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    stream = client.create(retaining(name, watch={"start": 0}))
    send(stream, "good", walk(0, 400))
    send(stream, "it's bad", Transitions([0, 1], [-1e9, -1e12], None, True))
    drain(client, name)
    _, _, *words = shlex.split(re.search("tdstream forget .*", run(status, name))[0])
    assert re.search(r"Found 2 rows.*it's bad +2.*Nothing was changed", run(forget, *words), re.DOTALL)
    assert stream.status().forgotten == []
    assert "Forgot 2 rows" in run(forget, *words, "--yes")
    drain(client, name)
    assert_learned(stream, walk(0, 400))
    heading, before, _ = map(str.split, run(history, name).splitlines())
    assert (heading[-1], stream.estimate(at=datetime.fromisoformat(before[0])).transitions) == ("start", 402)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({}, "say what"),
        ({"since": 5, "until": 5}, "before"),
        ({"since": "yesterday"}, "datetime or Unix"),
        ({"since": 1.8e12}, "datetime or Unix"),
        ({"until": float("nan")}, "datetime or Unix"),
        ({"row": "7"}, "SHARD:ENTRY:PLACE"),
        ({"outside": {"state": [0, 1]}}, "outside.state: expected one of"),
        ({"writer": 7}, "a name"),
    ],
)
def test_a_bad_choice_is_named(client, name, choice, message):
    with pytest.raises(InputError, match=message):
        client.create(retaining(name)).forget(**choice)
