"""Who sent what, bounds, kept estimates, retention that gives way, and changing a model safely."""

import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

import tdstream
from tdstream import Transitions, files
from tdstream.errors import ConflictError, InputError, NoEstimateError, SpecError, UntrustedCodeError
from tdstream.features import Tabular
from tdstream.service.admin.suspects import survey
from tdstream.service.entries.census import MOST_NAMES, Census
from tdstream.service.entries.decoder import Decoded
from tdstream.service.learner.room import Room
from tdstream.spec import Spec
from tdstream.store.local import LocalServer
from tests import reference
from tests.service import year
from tests.service.helpers import (
    LAMBDA,
    LSTD,
    STATES,
    assert_learned,
    catch_up,
    design_step,
    drain,
    eventually,
    key,
    learning,
    raw,
    retaining,
    step,
    take_over,
    walk,
    write,
)

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "0.1"


def test_status_and_exports_say_who_sent_what(client, name, tmp_path):
    stream, began = client.create(retaining(name, shards=2)), time.time()
    for shard in (0, 1):
        with stream.writer(name="sim-7", shard=shard) as writer:
            writer.extend(walk(shard))
    stream.send(walk(2)[:50], "poster", 1)
    for fields in ({"writer": "plain"}, {}, {"writer": "plain"}):
        raw(client).xadd(key(name), {"state": 0, "reward": 2, "next_state": 1} | fields)
    senders = drain(client, name).senders
    assert [(each.name, each.rows) for each in senders] == [("sim-7", 240), ("poster", 50), ("plain", 2), ("", 1)]
    rewards = np.r_[walk(0).reward, walk(1).reward]
    found = [getattr(senders[0], f"reward_{what}")[0] for what in ("mean", "sd", "low", "high")]
    np.testing.assert_allclose(found, [rewards.mean(), rewards.std(), rewards.min(), rewards.max()])
    assert 0 < senders[0].rate <= 24
    files.export.transitions(stream.retained_with_origins(), stream.spec.schema, path := tmp_path / "rows.csv")
    rows = pyarrow.csv.read_csv(path).to_pylist()
    assert sum(row["tdstream_writer"] == "poster" for row in rows) == 50
    assert all(began - 0.01 <= row["tdstream_time"] <= time.time() for row in rows)
    assert tdstream.fit(stream.spec, path)["lstd"].transitions == 293
    stream.forget(row=rows[17]["tdstream_row"])
    assert np.concatenate([each.reward for each in stream.retained()]).tolist() == [
        row["reward"] for row in rows[:17] + rows[18:]
    ]


def surveyed(draw, writers=8, minutes=30, rows=200):
    schema, rng = Spec(name="a", state_size=2).schema, np.random.default_rng(0)
    census = Census(schema)
    for minute in range(minutes):
        for writer in range(writers):
            states = rng.normal(size=(rows + 1, 2)) * [1, 1000]
            batch = Transitions(states[:-1], draw(rng, rows, writer), states[1:])
            entry = b"%d-%d" % (60_000 * (1000 + minute), writer), []
            census.observe(Decoded(batch, [entry], [b"%d" % writer], np.array([rows]), np.zeros(rows, int)))
    return survey("a", [Census(schema, census.packed())], writers * minutes * rows, 0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, rows, _: rng.normal(size=rows),
        lambda rng, rows, _: rng.lognormal(0, 2, rows),
        lambda rng, rows, _: 1000.0 * (rng.random(rows) < 2e-4),
        lambda rng, rows, _: rng.normal(size=rows // 50).repeat(50),
        lambda rng, rows, _: np.ones(rows),
    ],
    ids=["normal", "heavy-tailed", "rare", "correlated", "constant"],
)
def test_writers_that_are_alike_are_not_pointed_at(draw):
    assert surveyed(draw)[1] == []


@pytest.mark.parametrize("writers", [2, 8])
@pytest.mark.parametrize("fault", [lambda rewards: rewards + 1, lambda rewards: rewards * 10, np.zeros_like])
def test_a_writer_with_other_rewards_is_pointed_at(writers, fault):
    suspects = surveyed(lambda rng, rows, who: (fault if who == 1 else np.array)(rng.normal(size=rows)), writers)[1]
    assert [each.command for each in suspects] == ["tdstream forget a --writer=1"]


def observed(*runs):
    """Each run is learned at once. It lists entries as (second, writer, states, rewards), with one more state."""
    schema = Spec(name="a", state_size=1).schema
    census = Census(schema)
    for run in runs:
        batch = Transitions.concatenate([Transitions(x[:-1, None], r, x[1:, None]) for *_, x, r in run])
        entries, counts = [(b"%d-0" % (1000 * each[0]), []) for each in run], np.array([len(each[3]) for each in run])
        census.observe(Decoded(schema.check(batch), entries, [each[1] for each in run], counts, np.zeros(len(batch))))
    return Census(schema, census.packed())


def suspects_of(census):
    return survey("a", [census], sum(each.rows for each in census.writers.values()), 0)[1]


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(
    ("strays", "since"),
    [({200: -9999}, 1), ({0: -9999, 300: -9999}, 1), ({10: -9998, 266: -9999}, 1), ({201: 9999}, 2)],
)
def test_the_suggested_forget_begins_at_the_first_row_with_a_stray(strays, since, at_once):
    x = np.random.default_rng(0).normal(size=401)
    x[list(strays)] = list(strays.values())
    entries = [(1, b"w", x[:201], np.ones(200)), (2, b"w", x[200:], np.ones(200))]
    (suspect,) = suspects_of(observed(*([entries] if at_once else [[each] for each in entries])))
    assert suspect.forget["since"] == since


@pytest.mark.parametrize(("share", "suspects"), [(0.002, 1), (0.04, 1), (0.07, 0), (0.5, 0)])
@pytest.mark.parametrize("is_scattered", [True, False])
def test_a_stuck_sensor_is_pointed_at_up_to_a_twentieth_of_the_rows(share, suspects, is_scattered):
    rng, rows = np.random.default_rng(0), 4000
    x = rng.normal(size=(4, rows + 1))
    x.flat[rng.random(x.size) < share if is_scattered else slice(5000, 5000 + int(share * x.size))] = -9999
    assert len(suspects_of(observed(*([(1, b"w", each, np.ones(rows))] for each in x)))) == suspects


def test_flags_and_goals_in_a_hundredth_of_the_rows_are_not_pointed_at():
    rng = np.random.default_rng(0)
    runs = [
        [(1, b"%d" % rows, 1e4 * (rng.random(rows + 1) < 0.01), rng.random(rows) + 1e3 * (rng.random(rows) < 0.01))]
        for rows in [50] * 40 + [500] * 8 + [5000]
    ]
    assert suspects_of(observed(*runs)) == []


@pytest.mark.parametrize("places", [[0], [1], [77], range(40, 100, 5)])
@pytest.mark.parametrize("rows", [1, 100])
def test_huge_rewards_do_not_hide_a_writer(places, rows):
    rng, runs = np.random.default_rng(0), []
    for writer, mean in [(b"good", 1), (b"bug", 41)]:
        rewards = rng.normal(mean, 1, 100)
        rewards[places] *= 1e9 if writer == b"bug" else 1
        runs += [[(1, writer, np.zeros(rows + 1), part)] for part in rewards.reshape(-1, rows)]
    assert [each.forget for each in suspects_of(observed(*runs)) if each.kind == "writer"] == [{"writer": "bug"}]


def test_the_deviation_of_rewards_survives_a_large_offset():
    rewards = 1e12 + np.random.default_rng(0).normal(size=(5, 100))
    (sender,), _ = survey("a", [observed(*([(1, b"w", np.zeros(101), each)] for each in rewards))], 500, 0)
    assert sender.reward_sd == pytest.approx([rewards.std()], rel=1e-4)


def test_names_that_come_and_go_leave_the_census_bounded():
    senders, _ = surveyed(lambda rng, rows, _: rng.normal(size=rows), writers=2 * MOST_NAMES, minutes=2, rows=1)
    assert (len(senders), {each.first for each in senders}) == (MOST_NAMES, {None})  # it may have come before


def test_rows_outside_the_bounds_are_refused_on_every_way_in(client, name):
    table = {"name": name, "state": {"tier": "label", "age": "number"}, "models": {}}
    stream = client.create(table | {"bounds": {"reward": [-1, 1], "age": [0, 120]}})
    fine, gap, wrong = ({"tier": "a", "age": age} for age in (120, None, -9999))
    with stream.writer() as writer:
        for row, column in [
            ((wrong, 0, fine), "state.age"),
            ((fine, 0, wrong), "next_state.age"),
            ((gap, 1e40, gap), "reward"),
        ]:
            batch = Transitions(*zip((fine, 0, fine), row, strict=True))
            with pytest.raises(InputError, match=f"^column {column}: .* outside the spec's bounds"):
                writer.append(*row)
            for way in (writer.extend, lambda rows: stream.send(rows, "a", 1), lambda rows: stream.push("a", [rows])):
                with pytest.raises(InputError, match=f"^row 1, column {column}: "):
                    way(batch)
        writer.append(gap, 1, wrong, terminated=True)
    entry = {"state": '{"tier":"a","age":1}', "reward": 5, "terminated": 1}
    raw(client).xadd(key(name), entry)
    time.sleep(0.002)
    client.update(table)
    raw(client).xadd(key(name), entry)
    status = drain(client, name)
    assert (status.transitions, sum(map(len, stream.retained()))) == (2, 2)
    assert "bounds" in status.set_aside_entries[0].reason


def test_a_resend_is_not_held_to_bounds_that_came_after_it(client, name):
    stream, rows = client.create(retaining(name)), Transitions([0, 1, 2], [50, 1, 60], None, True)
    assert (stream.send(rows, "a", 1), stream.push("load", [rows[:1]])) == (True, (1, 0))
    stream = client.update(retaining(name, bounds={"reward": [0, 10]}))
    assert (stream.send(rows, "a", 1), stream.push("load", [rows[:2]])) == (False, (1, 1))
    for way in (
        lambda: stream.send(rows.replace(reward=[1, 1, 60]), "a", 1),
        lambda: stream.send(rows.replace(reward=[1, 1, 60]), "a", 2),
        lambda: stream.push("load", [rows]),
    ):
        with pytest.raises(InputError, match=r"^row 2, column reward"):
            way()
    assert drain(client, name).transitions == 5


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"bounds": {"state": [0, 1]}}, "bounds.state: expected one of the numbers reward"),
        ({"bounds": {"reward": [1, 0]}}, "low must not be above high"),
        ({"bounds": {"reward": ["a", 1]}}, "two finite numbers"),
        ({"watch": {"start": STATES}}, "watch.start: .*outside"),
    ],
)
def test_bad_bounds_and_watched_states_are_named(more, message):
    with pytest.raises(SpecError, match=message):
        tdstream.load_spec(retaining("a", **more))


def test_earlier_estimates_are_read_by_time_and_survive_a_backup(client, name, tmp_path):
    stream, moments = client.create(retaining(name, watch={"start": 0, "unseen": 5})), [time.time()]
    for reward in (1, 3, 8):
        write(stream, step(0, reward, 0, True))
        drain(client, name)
        moments.append(time.time())
    stream.backup(tmp_path / "all.zip")
    for each in (stream, client.restore(tmp_path / "all.zip", f"{name}-copy")):
        assert [each.estimate(at=moment).value(0)[0] for moment in moments[1:]] == pytest.approx([1, 2, 4])
        assert each.estimate(at=datetime.fromtimestamp(moments[1], UTC)).coverage["thinned"] == 0
        with pytest.raises(NoEstimateError, match="earliest kept"):
            each.estimate(at=moments[0])
    with pytest.raises(InputError, match="either"):
        stream.estimate(at=moments[1], fresh=True)
    start, unseen = stream.status().models[0].watched
    assert (start["name"], start["value"], unseen["value"]) == ("start", pytest.approx(4), None)
    client.delete(name)
    assert raw(client).keys(f"*{name}:*") == []


def test_a_year_stays_within_the_budget(client, name):
    assert year.mistakes(client, name, steps=100, history_mb=0.5) == []


@pytest.mark.parametrize("may_ask", [True, False], ids=["INFO", "no INFO"])
def test_retention_gives_way_before_the_server_fills(tmp_path, may_ask):
    path, model = np.random.default_rng(0).normal(size=(2001, 32)), {"gamma": 0.5, "features": {"kind": "identity"}}
    batch, table = Transitions(path[:-1], 1.0, path[1:]), {"name": "walk", "state_size": 32, "models": {"m": model}}
    with LocalServer(tmp_path) as server, tdstream.connect(server.url) as client:
        stream, connection = client.create(table | {"backlog_mb": 2}), raw(client)
        connection.config_set("maxmemory", connection.info()["used_memory"] + 48 * 2**20)
        if not may_ask:
            connection.execute_command("ACL", "SETUSER", "default", "-info")
        with learning(client, "walk"):
            write(stream, *[batch] * 130)
            assert stream.estimate(fresh=True).transitions == 260_000
        status = stream.status()
        assert status.retention_gave_way
        assert 10_000 < status.retained < 180_000
        assert not may_ask or "errorstat_OOM" not in connection.info("errorstats")


def test_the_slack_fits_in_the_room_and_a_quick_writer_brings_the_next_measure_forward(client, name, tune):
    tune("learner.room.MEASURE_SECONDS", 3600)
    tune("learner.room.settings.memory", lambda _: (20 * 2**20, 100 * 2**20))
    plan = client.create(retaining(name)).plan
    (room := Room(plan.shards[0])).measure(plan, kept_bytes=8 * 2**20, reached_size=2**30)
    assert room.retain_bytes + room.slack_bytes == (60 - 20 + 8) * 2**20
    assert [room.is_due(2**30 + more * 2**20) for more in (1, 10)] == [False, True]


def changed(name, table, **more):
    return retaining(name, models={"lstd": LSTD | table, "other": LSTD}, **more)


def test_a_changed_model_is_rebuilt_while_the_old_one_answers(client, name):
    stream, rows = client.create(changed(name, {})), walk(0, 300)
    with stream.writer() as writer:
        writer.extend(rows[:100])
        writer.flush()
        version = drain(client, name).models[0].version
        client.update(changed(name, {"gamma": 0.5}))
        design_step(stream, "lstd")
        writer.extend(rows[100:200])
        writer.flush()
        catch_up(held := take_over(stream))
        held.finish()
        assert_learned(stream, rows[:200])
        assert_learned(stream, rows[:200], model="other")
        model = stream.status().models[0]
        assert (model.rebuilding["why"], stream.estimate().gamma) == ("update", 0.9)
        with learning(client, name, lease_seconds=1):
            eventually(lambda: stream.estimate(fresh=True).gamma == 0.5)
            writer.extend(rows[200:])
            assert stream.estimate(fresh=True).version > version
    a, b = reference.lstd(Tabular(STATES), rows, 0.5, LAMBDA)
    np.testing.assert_allclose(stream.statistics().A, a, atol=1e-9)
    np.testing.assert_allclose(stream.statistics().b, b, atol=1e-9)
    assert stream.estimate(at=stream.past()[0].published).gamma == 0.9


def test_a_model_can_leave_its_lambda_to_the_data_and_take_it_back(client, name):
    stream = client.create(changed(name, {}, shards=2))
    write(stream, walk(0, 400))
    for table, is_designed in [({}, False), ({"lambda": "auto"}, True), ({}, False)]:
        client.update(changed(name, table, shards=2))
        model = drain(client, name).models[0]
        assert (model.health, model.transitions, model.design is not None) == ("ok", 400, is_designed)
    assert_learned(stream, walk(0, 400))


def test_learning_that_cannot_be_rebuilt_is_lost_only_by_force(client, name):
    stream = client.create(changed(name, {}, retain_mb=0))
    write(stream, walk(0))
    drain(client, name)
    for action in (lambda: client.update(changed(name, {"gamma": 0.5})), lambda: stream.remove_model("other")):
        with pytest.raises(ConflictError, match=r"120 of the 120 rows .* force"):
            action()
    assert client.create(changed(name, {})).spec.retain_mb == 0
    client.update(changed(name, {"ridge": 2.0}, retain_mb=0))
    assert stream.plan.latest().outdated_models == []
    # A change that cannot be built leaves the old model in place, and can be taken back.
    broken = changed(name, {"features": {"kind": "function", "function": "this:s", "size": 2}}, retain_mb=0)
    client.update(Spec.model_validate(broken), force=True)
    with pytest.raises(UntrustedCodeError):
        drain(client, name)
    assert stream.status().models[0].health == "failing"
    client.update(changed(name, {}, retain_mb=0))
    assert drain(client, name).models[0].health == "ok"
    assert_learned(stream, walk(0))
    client.update(changed(name, {"gamma": 0.5}), force=True)
    write(stream, walk(1))
    assert [model.missed for model in drain(client, name).models] == [120, 0]


def test_a_stream_of_format_1_has_history_from_then_on(client, name):
    stream, rows = client.restore(FORMAT_1 / "backup.zip", name), Transitions(**np.load(FORMAT_1 / "rows.npz"))
    first = stream.estimate("dense")
    drain(client, name)
    before = {model: stream.estimate(model).coefficients for model in stream.model_names}
    stream.send(rows[300:], "late", 1)
    assert drain(client, name).senders[0].rows == 100
    assert stream.forget("late").rows == 100
    drain(client, name)
    for model, coefficients in before.items():
        np.testing.assert_allclose(stream.estimate(model).coefficients, coefficients, atol=1e-9)
    np.testing.assert_array_equal(stream.estimate("dense", at=first.published).coefficients, first.coefficients)


@pytest.mark.parametrize(("age", "active"), [(5, 1), (360, 0)])
def test_status_counts_only_the_writers_of_the_last_minute(client, name, age, active):
    client.create(retaining(name))
    fields = {"writer": "w", "sequence": 1, "state": 0, "reward": 1, "next_state": 1}
    raw(client).xadd(key(name), fields, f"{round(1000 * (time.time() - age))}-*")
    assert drain(client, name).writers == active
