"""Models that make choices from data, on a stream."""

import threading

import numpy as np
import pytest

import tdstream
from tdstream import Transitions
from tdstream.cli.status import _sections
from tdstream.data import labels
from tdstream.errors import ConflictError, InputError, NoEstimateError
from tdstream.estimators.design import sample
from tdstream.estimators.design.contest import should_replace, unknown
from tdstream.features import Tiles
from tdstream.service.manifest import latest_manifest
from tdstream.service.variants import designer
from tdstream.store.checkpoints import Checkpoints
from tests.estimators.samples import dense
from tests.service.helpers import (
    catch_up,
    design_step,
    drain,
    eventually,
    key,
    learning,
    meddled,
    raw,
    take_over,
    write,
)

GAMMA = 0.5
PAYS = {"free": 0.0, "pro": 2.0, "team": 6.0}
OLD, ALL = ["free", "pro"], list(PAYS)
TABLE = {"gamma": GAMMA, "lambda": 0.7, "features": {"kind": "tabular"}}
TILES = {"gamma": GAMMA, "lambda": 0.7, "features": {"kind": "tiles", "tilings": 2, "tiles": 8}}
AUTOMATIC = {"gamma": GAMMA}


def spec(name, model=TABLE, **more):
    return {"name": name, "state": {"plan": "label", "load": "number"}, "models": {"m": model}} | more


def rows(count, seed=0, plans=OLD, most=10.0, slope=0.0, actions=False):
    """Trajectories of five steps that keep their plan and load. Action 1 pays 3 less, but 3 more on the last plan."""
    rng, step = np.random.default_rng(seed), np.arange(count)
    plan, load = rng.choice(plans, count)[step // 5], rng.uniform(0, most, count)[step // 5]
    action = rng.integers(2, size=count)
    reward = np.array([PAYS[each] for each in plan]) + slope * abs(load - 4) + rng.normal(0, 0.3, count)
    reward += actions * action * np.where(plan == plans[-1], 3, -3)
    state = {"plan": plan, "load": load}
    return Transitions(state, reward, state, np.zeros(count, bool), step % 5 == 4, action=action if actions else None)


def truth(plan, load=0.0, slope=0.0):
    return (np.array([PAYS[each] for each in plan]) + slope * abs(np.asarray(load) - 4)) / (1 - GAMMA)


def values(estimate, plans=ALL):
    return estimate.value({"plan": plans, "load": [1.0] * len(plans)})


def shown(stream):
    return stream.status().models[0]


def assert_exact(stream, *batches):
    """It equals an offline model with its final design, on all the rows."""
    live = stream.statistics("m")
    offline = tdstream.LSTD(live.features, GAMMA, live.options.lam, schema=stream.spec.schema)
    for batch in batches:
        offline.learn_many(batch)
        offline.end_traces()
    assert live.transitions == offline.transitions
    np.testing.assert_allclose(dense(live.A), dense(offline.A), rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(live.b, offline.b, rtol=1e-9, atol=1e-9)


def assert_tidy(client, stream):
    """The server holds one design, and one variant's chunks."""
    plan = stream.plan.latest()
    fields = raw(client).hkeys(key(stream.name, f"model:{plan.record.models['m'].id}"))
    assert [field for field in fields if field.startswith(b"design:")] == [f"design:{plan.serving('m')}".encode()]
    for shard in plan.shards:
        manifest = latest_manifest(Checkpoints(shard))
        assert list(manifest.models) == [plan.serving("m")]
        chunks = {field.decode() for field in raw(client).hkeys(shard.key("checkpoint"))} - {"live"}
        assert chunks == {field for blob in manifest.blobs() for field in blob.fields()}


def test_a_first_model_that_designs_itself_makes_a_stream_retain_rows(client, name):
    stream = client.create(spec(name, retain_mb=0) | {"models": {}})
    stream.add_model("m", TABLE)
    assert client.create(spec(name)).spec.retain_mb == 256


@pytest.mark.parametrize("state", [{"plan": "label", "cost": "number"}, {"load": "number", "plan": "label"}])
def test_a_streams_columns_cannot_change(client, name, state):
    client.create(spec(name))
    with pytest.raises(ConflictError, match=r"^state: "):
        client.update(spec(name, state=state))


def test_it_answers_unasked_and_follows_growth_and_range_to_the_true_values(client, name):
    stream = client.create(spec(name, AUTOMATIC, shards=2, publish_seconds=3600))
    batches = rows(300, slope=1), rows(1500, 1, slope=1), rows(1500, 2, ALL, most=20, slope=1)
    versions, total, done = [], 0, threading.Event()

    def keep_asking():
        while not done.wait(0.05):
            estimate = client.open(name).estimate(fresh=True)
            versions.append((estimate.version, estimate.transitions))

    asking = threading.Thread(target=keep_asking)
    with learning(client, name):
        for batch in batches:
            stream.send(batch, f"writer {total}", 1)
            total += len(batch)
            eventually(lambda: (shown(stream).design or {}).get("rows") == total)  # noqa: B023
            eventually(lambda: stream.version() and stream.published().transitions == total)  # noqa: B023
            if not asking.ident:
                asking.start()
        assert asking.is_alive()
        done.set()
        asking.join()
        estimate = stream.estimate(fresh=True)
    assert all(list(each) == sorted(each) for each in zip(*versions, strict=True))
    asked = {"plan": np.repeat(ALL, 3), "load": np.tile([1.0, 7.0, 17.0], 3)}
    np.testing.assert_allclose(estimate.value(asked), truth(**asked, slope=1), atol=0.5)
    assert_exact(stream, *batches)
    assert_tidy(client, stream)
    assert "m: a design from 3,300 rows: automatic, " in "\n".join(_sections(stream.status(), ()))


@pytest.mark.parametrize("change", ["first rewards", "inside the range"])
def test_a_design_that_stops_fitting_is_covered_and_then_replaced(client, name, change):
    early, late = rows(3000), rows(3000, 1)
    if change == "first rewards":
        early, worth = early.replace(reward=0), truth(OLD) / 2
    else:
        early = early[abs(early.state["load"] - 1) > 0.5]
        late = late.replace(reward=late.reward + 20 * (abs(late.state["load"] - 1) < 0.4))
        worth = truth(OLD) + 20 / (1 - GAMMA)
    model = tdstream.load_spec(spec(name, AUTOMATIC)).designed("m", early).build("m")
    model.learn_many(early)
    assert not model.estimate().notes
    model.learn_many(late)
    assert "rows differ" in model.estimate().notes[0]
    if change == "first rewards":
        assert np.isinf(model.estimate().interval({"plan": OLD, "load": 1.0})).all()
    stream = client.create(spec(name, AUTOMATIC, publish_seconds=0.05))
    write(stream, early)
    with learning(client, name):
        stream.estimate(fresh=True)
        write(stream, late)
        eventually(lambda: shown(stream).design["rows"] == len(early) + len(late))
        np.testing.assert_allclose(values(stream.estimate(fresh=True), OLD), worth, rtol=0.1, atol=0.3)


@pytest.mark.parametrize("model", [TABLE, TILES, TABLE | {"lambda": "auto"}], ids=["table", "tiles", "lambda"])
def test_no_row_is_missed_before_the_first_real_design_though_none_are_retained(client, name, model):
    stream, batches = client.create(spec(name, model, retain_mb=0)), [rows(5), rows(400, 1, ALL, most=20)]
    with learning(client, name):
        with pytest.raises(NoEstimateError, match="no rows yet"):
            stream.estimate(fresh=True)
        assert (shown(stream).health, shown(stream).stale) == ("waiting", False)
        write(stream, batches[0])
        assert stream.estimate(fresh=True).transitions == 5
    write(stream, batches[1])
    status = drain(client, name)
    assert (status.retained, status.models[0].design["rows"], status.models[0].missed) == (0, 405, 0)
    assert_exact(stream, *batches)


def test_rows_that_are_too_few_get_an_answer_after_a_wait(client, name, monkeypatch):
    monkeypatch.setattr(designer, "FIRST_SECONDS", 0.1)
    stream = client.create(spec(name))
    write(stream, rows(20))
    with learning(client, name):
        eventually(stream.version)


def test_a_burst_ends_with_the_answer_of_fit_though_little_is_retained(client, name):
    stream, batches = client.create(spec(name, TILES, retain_mb=0.01)), [rows(300, most=2, slope=1)]
    write(stream, batches[0])
    drain(client, name)
    batches += [rows(1000, seed, slope=1) for seed in range(1, 6)]
    write(stream, *batches[1:])
    assert drain(client, name).retained < 4000
    live = stream.estimate()
    assert live.features.bounds()[1][1] > 9.9
    everything = Transitions.concatenate([stream.spec.schema.check(batch) for batch in batches])[-live.transitions :]
    offline = stream.spec.designed("m", everything).build("m")
    offline.learn_many(everything)
    assert live.transitions >= 5000
    np.testing.assert_allclose(values(live), values(offline.estimate()), rtol=1e-9)


def moves_of_a_redesign(stream, held):
    """Yields after each thing that a learner does, from the rows that call for a design to the old one's removal."""

    def adopt(shard):
        held[shard].adopt(stream.plan.latest())
        held[shard].commit()

    def level(shard):
        while any(live.reader for live in held[shard].models.values()):
            held[shard].read()
        held[shard].commit()

    for shard in (0, 1):
        catch_up(held[shard], shard)
        held[shard].commit()
    yield
    design_step(stream, "m")
    yield
    for move, shard in ((adopt, 0), (level, 0), (adopt, 1), (level, 1)):
        design_step(stream, "m")
        assert (shown(stream).design["rows"], shown(stream).candidate["rows"]) == (300, 700)
        move(shard)
        yield
    design_step(stream, "m")
    assert (shown(stream).design["rows"], shown(stream).candidate) == (700, None)
    yield
    adopt(1)
    yield


def halted_in_a_redesign(client, name, moves):
    """Each shard has a writer that is part way through a trajectory. Returns the stream, and a way to send the rest."""
    stream = client.create(spec(name, shards=2))
    own = [
        Transitions.concatenate([stream.spec.schema.check(part) for part in (rows(150, n), rows(250, n + 2, ALL))])
        for n in (0, 1)
    ]
    own[1], writers = own[1][:-1], [stream.writer(shard=shard) for shard in (0, 1)]

    def send(*parts):
        for writer, batch, part in zip(writers, own, parts, strict=True):
            writer.extend(batch[part])
            writer.flush()

    send(slice(150), slice(150))
    drain(client, name)
    send(slice(150, 348), slice(150, 352))
    held = [take_over(stream, shard) for shard in (0, 1)]
    assert len(list(zip(range(moves), moves_of_a_redesign(stream, held), strict=False))) == moves
    for each in held:
        each.close()
    send(slice(348, None), slice(352, None))
    for writer in writers:
        writer.close()
    return stream, own


@pytest.mark.parametrize("moves", range(1, 9))
def test_a_kill_at_each_step_of_a_redesign_loses_and_doubles_nothing(client, name, moves, tmp_path):
    stream, batches = halted_in_a_redesign(client, name, moves)
    before = stream.version()
    if moves % 3 == 1:
        stream.backup(tmp_path / "backup.zip")
        client.delete(name)
        assert not raw(client).keys(f"*{name}*")
        stream = client.restore(tmp_path / "backup.zip")
    client.create(spec(name, shards=2))
    drain(client, name)
    assert_exact(stream, *batches)
    assert_tidy(client, stream)
    assert stream.version() > before
    np.testing.assert_allclose(values(stream.estimate()), truth(ALL), atol=0.25)


def test_a_model_that_is_removed_in_a_redesign_leaves_nothing(client, name):
    stream, _ = halted_in_a_redesign(client, name, 4)
    client.update(spec(name, shards=2, retain_mb=256) | {"models": {}})
    drain(client, name)
    assert not raw(client).keys(key(name, "model:*"))
    assert not any(latest_manifest(Checkpoints(shard)).models for shard in stream.plan.shards)


def test_a_backup_that_a_swap_overtakes_starts_again(client, name, tmp_path):
    _, batches = halted_in_a_redesign(client, name, 6)
    (server, slow), swaps = meddled(client), [name]
    server.before = lambda what: what == "hold" and swaps and drain(client, swaps.pop())
    slow.open(name).backup(tmp_path / "backup.zip")
    client.delete(name)
    assert_exact(client.restore(tmp_path / "backup.zip"), *batches)


@pytest.mark.parametrize(
    ("model", "later"), [(TILES, {"most": 14}), (TABLE, {"plans": ["team"]})], ids=["a tie", "better on new rows alone"]
)
def test_much_learning_is_not_traded_for_the_little_that_is_retained(client, name, model, later):
    stream, batches = client.create(spec(name, model, retain_mb=0.01)), [rows(500, seed) for seed in range(20)]
    write(stream, *batches)
    drain(client, name)
    batches.append(rows(500, 20, **later))
    write(stream, batches[-1])
    status, lineage = drain(client, name), stream.plan.latest().lineage("m")
    assert status.retained < 1500
    assert (lineage.seen, lineage.strays, status.models[0].design["rows"]) == (10_500, 1, 10_000)
    assert "outside its design's range" in "\n".join(_sections(status, ()))
    assert_exact(stream, *batches)
    assert_tidy(client, stream)


def test_a_design_that_is_really_worse_loses_with_the_same_rows_or_fewer():
    x = np.random.default_rng(0).uniform(0, 10, (3000, 1))
    batch = Transitions(x, np.random.default_rng(1).normal(x[:, 0]), None, terminated=True)

    def learned(high, count):
        model = tdstream.LSTD(Tiles([0], [high], tilings=2, tiles=8), GAMMA)
        model.learn_many(batch[:count])
        return model

    assert unknown(learned(8, 1).features, x).tolist() == (x[:, 0] > 8).tolist()
    for count in (3000, 600):
        assert should_replace(learned(7, 3000), learned(10, count), False, x)
        assert not should_replace(learned(10, 3000), learned(7, count), True, x)


def test_a_tie_costs_no_learned_row():
    x = np.random.default_rng(0).uniform(0, 10, (3000, 1))
    batch = Transitions(x, np.random.default_rng(1).normal(size=3000), None, terminated=True)
    old, whole, short = (tdstream.LSTD(Tiles([0], [10], tilings=2, tiles=8), GAMMA) for _ in range(3))
    for model, first in ((old, 0), (whole, 0), (short, 100)):
        model.learn_many(batch[first:])
    assert should_replace(old, whole, False, x)
    assert not should_replace(old, short, False, x)


def half_and_half(states):
    return np.full((len(states["plan"]), 2), 0.5)


def test_action_values_and_their_followers_carry_on_across_a_redesign(client, name):
    table = {"gamma": GAMMA, "features": {"kind": "tabular"}}
    models = {
        "m": table | {"algorithm": "lspi"},
        "q": table | {"algorithm": "lstdq", "policy": {"function": f"{__name__}:half_and_half"}},
    }
    stream, asked = client.create(spec(name, actions=2, models=models)), {"plan": ALL, "load": [1, 1, 1]}
    write(stream, rows(300, actions=True))
    assert stream.improve().greedy(asked)[:2].tolist() == [0, 1]
    assert shown(stream).design["rows"] == 300
    drain(client, name)
    with stream.follow(epsilon=0) as follower:
        write(stream, rows(900, 1, ALL, actions=True))
        assert [model.design["rows"] for model in drain(client, name).models] == [1200, 1200]
        eventually(lambda: follower.version == stream.version("m"))
        assert follower(asked)[[0, 2]].tolist() == [0, 1]
    assert stream.estimate("q").transitions == 1200
    np.testing.assert_allclose(values(stream.estimate("q"))[[0, 2]], [-3, 15], atol=0.3)


def test_improve_designs_again_with_no_learner(client, name):
    stream = client.create(spec(name, {"gamma": GAMMA, "algorithm": "lspi", "features": "tabular"}, actions=2))
    for plans, count in ((OLD, 300), (ALL, 100)):
        write(stream, rows(count, plans=plans, actions=True))
        assert stream.improve().unsupported({"plan": plans[-1], "load": 1}).tolist() == [0]


def test_a_design_that_fails_is_a_stall_with_its_message_and_keeps_its_rows(client, name, monkeypatch):
    stream, batches = client.create(spec(name, retain_mb=0)), [rows(300), rows(1000, 1, ALL)]
    write(stream, batches[0])
    monkeypatch.setattr(sample, "MOST_LABELS", 1)
    with pytest.raises(InputError, match=r"cannot be designed: .*plan.*over 1 labels"):
        drain(client, name)
    assert (shown(stream).health, shown(stream).waiting) == ("stopped", 300)
    with learning(client, name), pytest.raises(InputError, match="over 1 labels"):
        stream.estimate(fresh=True)
    monkeypatch.setattr(sample, "MOST_LABELS", 2)
    assert drain(client, name).models[0].health == "ok"
    write(stream, batches[1])
    assert drain(client, name).models[0].health == "failing"
    assert "cannot be designed again" in stream.estimate().coverage["stale_reason"]
    assert_exact(stream, *batches)


def test_rows_that_its_family_refuses_do_not_stop_a_design(client, name):
    stream = client.create(spec(name, TILES | {"lambda": "auto"}))
    write(stream, Transitions({"plan": ["pro"], "load": [None]}, [1.0], None, terminated=True))
    with pytest.raises(InputError, match=r"refuse every retained row.*missing"):
        drain(client, name)
    write(stream, rows(300))
    model = drain(client, name).models[0]
    assert (model.health, model.transitions, model.skipped) == ("ok", 300, 1)


def test_a_label_whose_text_is_unknown_keeps_its_code():
    code = float(labels.FIRST_HASH + 12345)
    assert labels.label_code(labels.label_text(code)) == code


def test_designing_takes_a_bounded_share_of_the_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(designer, "time", type("Clock", (), {"monotonic": staticmethod(lambda: now[0])}))
    budget, worked = designer.Budget(), 0
    while now[0] < 10_000:
        seconds = 5 * budget.allows
        now[0], worked = now[0] + (seconds or 1), worked + seconds
        budget.spend(seconds)
    assert 1000 <= worked <= 1040
