"""Each transition of a log enters a stream once, however often and in whatever form the log is pushed."""

import hashlib
import io
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest

import tdstream
from tdstream import Transitions, files
from tdstream.errors import ConflictError, InputError, UnavailableError
from tdstream.files import overlap, pushing, staging
from tests.files.helpers import TABULAR, run, walks
from tests.service.helpers import failing, key, meddled, raw

MODELS = {"m": {"gamma": 0.9, "lambda": 0.8, "features": TABULAR}}
DATED = {"trajectory": "customer", "time": "date", "time_unit": "days"}


@pytest.fixture
def create(client, name):
    def created(columns=None, **more):
        shape = {"states": 5, "retain_mb": 16, "models": MODELS, "columns": columns or {}}
        return client.create({"name": name} | shape | more)

    return created


def orders(seed=0, rows=300):
    """In date order, with many rows a day and rows that repeat exactly."""
    random = np.random.default_rng(seed)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.sort(random.integers(30, size=rows)), "D")
    customers = np.char.add("c", random.integers(12, size=rows).astype(str))
    log = {"customer": customers, "date": days, "state": random.integers(5, size=rows)}
    log = pd.DataFrame(log | {"reward": (random.integers(3, size=rows) / 10).astype(np.float32)})
    return log.loc[log.index.repeat(1 + 2 * (log.index % 20 == 0))].reset_index(drop=True)


def held(stream):
    return sum(map(len, stream.retained()))


def assert_holds(client, stream, *logs):
    """The stream has learned each log once, with every trace unbroken."""
    tdstream.Learner(client, stream.name).run(burst=True)
    learned, fits = stream.statistics(), [tdstream.fit(stream.spec, log) for log in logs]
    assert held(stream) == sum(fit.summary.transitions for fit in fits)
    assert pytest.approx(sum(fit.models["m"].A for fit in fits)) == learned.A
    assert learned.b == pytest.approx(sum(fit.models["m"].b for fit in fits))


def test_a_push_that_failed_is_not_recorded_as_done(client, create, saved):
    stream, log = create(), walks(40)
    server, other = meddled(client)
    server.before = failing("push", KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        files.push(other.open(stream.name), saved(log[:150].to_csv()))
    assert files.push(stream, saved(log.to_csv())).skipped == 0
    assert_holds(client, stream, log)


def test_the_same_rows_in_another_format_count_once(client, create, saved):
    stream, log = create(DATED), orders()
    assert files.push(stream, saved(log.to_csv())).skipped == 0
    assert files.push(stream, saved(log.to_parquet(), "log.parquet")).sent == 0
    assert_holds(client, stream, log)


EXPORTS = {
    "as it was written": lambda log: log,
    "by customer": lambda log: log.sort_values("customer", kind="stable"),
    "newest first": lambda log: log[::-1],
}


@pytest.mark.parametrize("first", EXPORTS)
@pytest.mark.parametrize("second", EXPORTS)
def test_a_longer_or_sorted_export_sends_just_the_new_rows(client, create, saved, first, second):
    stream, log = create(DATED), orders()
    sent = files.push(stream, saved(EXPORTS[first](log[:101]).to_csv())).sent
    for length in 101, 215, len(log):
        pushed = files.push(stream, saved(EXPORTS[second](log[:length]).to_parquet(), "log.parquet"))
        assert pushed.skipped == sent
        sent += pushed.sent
    assert files.push(stream, log[:215]).sent == 0
    assert_holds(client, stream, log)


@pytest.mark.parametrize("labelled", [False, True])
def test_an_episode_continues_when_its_file_grows(client, create, saved, labelled):
    stream, log = create(shards=3), walks(40).drop(columns=[] if labelled else "episode")
    for length in 3, 100, 101, len(log):
        files.push(stream, saved(log[:length].to_csv()))
    assert_holds(client, stream, log)


def test_silence_goes_on_as_the_log_grows(client, create):
    stream, log = create(DATED | {"silence": {"every": 2.5, "states": [0]}}), orders()
    for day in 12, 20, 31:
        files.push(stream, log[log["date"].dt.day <= day])
    assert_holds(client, stream, log)


def test_other_episodes_of_the_same_process_all_count(client, create):
    stream, log = create(), walks(120)
    parts = [part for _, part in log.groupby(log["episode"] // 30)]
    for part in parts:
        assert files.push(stream, part).skipped == 0
    assert_holds(client, stream, *parts)


def test_logs_that_may_agree_by_chance_count_once_they_are_said_to_be_new(client, create, saved):
    stream, log = create(), walks(90).drop(columns="episode")
    first, second = saved(log[:300].to_csv(), "a.csv"), saved(log[400:600].to_csv(), "b.csv")
    files.push(stream, first)
    with pytest.raises(ConflictError, match="--overlap new"):
        files.push(stream, second)
    files.push(stream, second, overlap="new")
    saved(log[400:].to_csv(), "b.csv")
    with pytest.raises(ConflictError, match="the rows that it has gained are new, push with --overlap grown"):
        files.push(stream, second)
    files.push(stream, second, overlap="grown")
    assert_holds(client, stream, first, second)


def test_other_customers_over_the_same_days_all_count(client, create):
    stream, logs = create(DATED), [orders(), orders(1).assign(customer=lambda log: "d" + log["customer"])]
    for log in logs:
        files.push(stream, log)
    assert_holds(client, stream, *logs)


def test_the_parts_of_a_log_all_count(client, create):
    stream, log = create(DATED), orders()
    parts = [part for _, part in log.groupby(log["date"].dt.day // 8)]
    for part in parts:
        files.push(stream, part)
    assert_holds(client, stream, *parts)
    with pytest.raises(ConflictError, match="may share rows"):
        files.push(stream, log)


CHANGES = {
    "a window that moved on": lambda log: log[2990:],
    "a row edited": lambda log: log.assign(reward=log["reward"] + (log.index == 1500)),
    "a row removed": lambda log: log.drop(1500),
    "a few of its rows": lambda log: log[1000:1100],
    "a few of its rows among others": lambda log: pd.concat(
        [log[1000:1014], log.assign(customer="d" + log["customer"])]
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_overlap_that_cannot_be_settled_asks(create, change):
    stream, log = create(DATED), orders(rows=4000)
    log["date"] += pd.to_timedelta(log.index, "s")
    before = files.push(stream, log[:3020]).sent
    with pytest.raises(ConflictError, match=r"nothing was sent.*--overlap new"):
        files.push(stream, CHANGES[change](log))
    assert held(stream) == before
    assert files.push(stream, CHANGES[change](log), overlap="new").skipped == 0
    assert files.push(stream, CHANGES[change](log), overlap="new").sent == 0


@pytest.mark.parametrize("budget", [2**18, 5])
@pytest.mark.parametrize("labelled", [(True, True), (False, False), (True, False)])
def test_any_overlap_of_undated_rows_that_all_recur_asks(create, monkeypatch, labelled, budget):
    monkeypatch.setattr(overlap, "MOST_MEMBERS", budget)
    stream, (old, new) = create(), (walks(200).drop(columns=[] if each else "episode") for each in labelled)
    files.push(stream, old[:1000])
    renumbered = [new[new["episode"] == number].assign(episode=0) for number in range(1, 5) if labelled[1]]
    for part in new[500:502], new[990:], pd.concat([new[1100:1300], new[700:705], new[1300:]]), *renumbered:
        with pytest.raises(ConflictError, match="may share rows"):
            files.push(stream, part)


def purchases(seed=0, rows=3000):
    """No dates, and amounts that hardly ever repeat."""
    random = np.random.default_rng(seed)
    states = {name: random.integers(5, size=rows) for name in ("state", "next_state")}
    return pd.DataFrame({"episode": random.integers(20, size=rows), "reward": random.random(rows)} | states)


REPEATS = {
    "every other row": lambda log: log[::2],
    "one trajectory": lambda log: log[log["episode"] == 7],
    "one row from the middle": lambda log: log[1500:1501],
    "three rows among new ones": lambda log: pd.concat([purchases(1, 500), log[1500:1503], purchases(2, 500)]),
    "a window with its last row": lambda log: pd.concat([log[-1:], purchases(1)]),
    "a window with its last 20 rows": lambda log: pd.concat([log[-20:], purchases(1)]),
    "other labels": lambda log: log.assign(episode=log["episode"] + 100),
}


@pytest.mark.parametrize("repeat", REPEATS)
def test_undated_rows_that_come_again_ask(create, repeat):
    stream, log = create(), purchases()
    files.push(stream, log)
    with pytest.raises(ConflictError, match="may share rows"):
        files.push(stream, REPEATS[repeat](log))
    assert held(stream) == len(log)


def test_undated_logs_with_no_row_in_common_all_count(create):
    stream = create()
    for seed, rows in enumerate([3000, 30, 300]):
        assert files.push(stream, purchases(seed, rows)).sent == rows


def test_a_log_too_long_to_list_is_told_from_others_by_its_trajectories(create, monkeypatch):
    monkeypatch.setattr(overlap, "MOST_MEMBERS", 100)
    stream, log = create(), purchases()
    files.push(stream, log)
    with pytest.raises(ConflictError, match="may share rows"):
        files.push(stream, log[1500:1501])
    assert files.push(stream, purchases(1).assign(episode=log["episode"] + 20)).sent == len(log)


@pytest.mark.parametrize("part", [slice(200), slice(300), slice(150, 300)])
def test_a_dated_log_with_its_labels_respelled_asks(create, part):
    stream, log = create(DATED), orders()
    files.push(stream, log[:200])
    with pytest.raises(ConflictError, match="may share rows"):
        files.push(stream, log[part].assign(customer=log["customer"].str[1:]))


def chains(seed, rows, move=0.5, lanes=4):
    """Interleaved trajectories that never end."""
    random = np.random.default_rng(seed)
    steps = random.integers(1, 5, (rows // lanes, lanes)) * (random.random((rows // lanes, lanes)) < move)
    return pd.DataFrame({"episode": np.arange(rows) % lanes, "state": steps.cumsum(0).ravel() % 5, "reward": 1.0})


def months(seed, rows):
    """So many customers at each date that every event recurs."""
    log = chains(seed, rows, 0.3, lanes=rows // 20).rename(columns={"episode": "customer"})
    return log.assign(date=pd.Timestamp("2024-01-01") + pd.to_timedelta(log.index // (rows // 20) * 30, "D"))


def pulls(seed, rows):
    """Episodes of one step, and of four kinds."""
    state, reward = np.random.default_rng(seed).integers(2, size=(2, rows))
    return pd.DataFrame({"episode": range(rows), "state": state, "reward": reward, "terminated": True})


def relabelled(log, seed=0, sort=False):
    column = "customer" if "customer" in log else "episode"
    codes, labels = pd.factorize(log[column])
    log = log.assign(**{column: np.random.default_rng(seed).permutation(len(labels))[codes] + (1 + seed) * 10**6})
    return log.sort_values(column, kind="stable") if sort else log


WALKS = walks(2400)
RECURRING = {"walks": lambda seed, rows: WALKS[seed * 4000 :][:rows], "chains": chains, "months": months}
LATER = {"same": slice(2000), "grown": slice(None), "moved on": slice(1000, None), "a part": slice(500, 1500)}


@pytest.mark.parametrize("process", RECURRING)
def test_recurring_rows_under_new_labels_ask(create, monkeypatch, process):
    monkeypatch.setattr(staging, "chunk_rows", lambda _: 700)
    log = RECURRING[process](0, 4000)
    stream = create(DATED if "date" in log else None)
    before = files.push(stream, log[:2000]).sent
    for part, sort in product(LATER.values(), [False, True]):
        with pytest.raises(ConflictError, match="repeats under other trajectory labels"):
            files.push(stream, relabelled(log[part], sort=sort))
    assert held(stream) == before


@pytest.mark.parametrize(
    ("log", "rows", "later"),
    [
        (walks(12), 50, slice(None)),
        (chains(0, 4000, move=0.02), 1000, slice(None)),
        (pulls(0, 12_000), 8000, slice(4000, None)),
    ],
    ids=["a short log", "little chance", "one step each"],
)
def test_trajectories_that_tell_little_are_known_by_their_order(create, log, rows, later):
    stream = create()
    files.push(stream, log[:rows])
    with pytest.raises(ConflictError, match="repeats under other trajectory labels"):
        files.push(stream, relabelled(log[later]))


@pytest.mark.parametrize("process", [*RECURRING.values(), pulls, partial(chains, move=0.02)])
def test_other_runs_of_a_process_whose_rows_all_recur_raise_no_question(create, process):
    logs = [relabelled(process(seed, rows), seed) for seed, rows in enumerate([200, 4000, 200, 1000, 4000])]
    stream = create(DATED if "date" in logs[0] else None)
    assert [files.push(stream, log).skipped for log in logs] == [0] * len(logs)


def shop(seed, customers=1000, spending=1.0):
    """Dated visits, of which the share that is `spending` have an amount in cents."""
    random = np.random.default_rng(seed)
    customer = np.repeat(np.arange(customers), random.geometric(0.15, customers))
    days = pd.Series(random.integers(1, 4, len(customer))).groupby(customer).cumsum()
    days += random.integers(60, size=customers)[customer]
    amounts = random.integers(50_000, size=len(days)) / 100 * (random.random(len(days)) < spending)
    log = {"customer": customer, "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")}
    return pd.DataFrame(log | {"state": random.integers(5, size=len(days)), "reward": amounts})


@pytest.mark.parametrize(("spending", "budget"), [(1, 2**18), (0.2, 2**18), (0, 2**18), (1, 8000)])
def test_some_of_a_dated_logs_customers_under_new_labels_ask(create, monkeypatch, spending, budget):
    monkeypatch.setattr(overlap, "MOST_MEMBERS", budget)
    stream, log = create(DATED), shop(0, spending=spending)
    others = shop(1, 500, spending).assign(customer=lambda log: log["customer"] + 1000)
    files.push(stream, log)
    half, tenth = (log[log["customer"] % every == 0] for every in (2, 10))
    one = log[log["customer"] == log["customer"].mode()[0]]
    for part in half, tenth, pd.concat([half, others]), *[one, pd.concat([one, others])] * (spending == 1):
        with pytest.raises(ConflictError, match="repeats under other trajectory labels"):
            files.push(stream, relabelled(part, sort=True))
    assert files.push(stream, others).sent > 0


def test_a_log_too_long_to_list_asks_when_a_part_comes_under_new_labels(create, monkeypatch):
    monkeypatch.setattr(overlap, "MOST_MEMBERS", 100)
    stream, log = create(), purchases()
    files.push(stream, log)
    with pytest.raises(ConflictError, match="repeats under other trajectory labels"):
        files.push(stream, relabelled(log[1000:1600]))


def test_older_notes_make_room_and_then_cannot_rule_out_an_overlap(create, monkeypatch):
    monkeypatch.setattr(pushing, "_ROOM_FOR_MEMBERS", 250)
    stream = create()
    for seed, rows in enumerate([100, 100, 40, 200]):
        files.push(stream, purchases(seed, rows))
    notes = sorted(map(pushing.LogNote.parse, stream.push_ledger().notes.values()), key=lambda note: note.revision)
    assert [len(note.members) for note in notes] == [0, 0, 40, 200]
    assert files.push(stream, purchases(0, 100)).sent == 0
    with pytest.raises(ConflictError, match="may share rows"):
        files.push(stream, purchases(0, 100)[50:51])


def test_rows_that_are_all_alike_ask_whether_the_log_has_grown(create, saved, server_url):
    stream, rows = create(), "state,reward,terminated\n" + "0,1,1\n" * 100
    files.push(stream, saved(rows, "monday.csv"))
    longer = saved(rows + "0,1,1\n" * 50, "tuesday.csv")
    assert "--overlap grown" in run("push", stream.name, longer, "--url", server_url).output
    assert "Sent 50 " in run("push", stream.name, longer, "--url", server_url, "--overlap", "grown").output


def test_rows_that_another_push_sent_first_are_reported_as_skipped(create):
    stream, batch = create(), Transitions([1, 2], [0, 1], [2, 3])

    def overtaken():
        assert stream.push("key", [batch]) == (2, 0)
        yield batch

    assert stream.push("key", overtaken()) == (0, 2)


@pytest.mark.parametrize("sequence", [1.5, "3", None, float("nan"), -1])
def test_a_sequence_that_is_no_whole_number_is_refused(create, sequence):
    stream, batch = create(), Transitions([1], [0], [2])
    with pytest.raises(InputError, match="a sequence number is a whole number"):
        stream.send(batch, "writer", sequence)
    assert [stream.send(batch, "writer", same) for same in (1.0, np.int64(1), 1)] == [True, False, False]


def test_a_key_that_is_reused_with_other_rows_is_refused(create):
    stream, batch = create(), Transitions(state=[0, 1, 2], reward=[1, 2, 3], next_state=[1, 2, 3])
    assert stream.push("monday", [batch[:2]]) == (2, 0)
    for other in batch[1:], batch[:1], batch.replace(reward=7):
        with pytest.raises(ConflictError, match="'monday' was used for another load"):
            stream.push("monday", [other])
    assert stream.push("monday", [batch[:1], batch[1:].replace(duration=1.0)]) == (1, 2)
    assert held(stream) == 3


def test_a_bad_cell_at_the_end_pushes_nothing(create, small_chunks):
    stream, log = create(), walks(20)
    log.loc[len(log) - 1, "state"] = 5
    with pytest.raises(InputError, match=f"row {len(log) - 1}, column state"):
        files.push(stream, log)
    assert not held(stream)


@pytest.mark.parametrize("seed", range(4))
def test_interruptions_at_any_point_while_the_log_grows(client, create, small_chunks, seed):
    stream, log, random = create(DATED), orders(seed, 100), np.random.default_rng(seed)
    server, other = meddled(client)
    export = list(EXPORTS.values())[seed % 2]
    for length in np.sort(random.integers(20, len(log), 6)):
        error = random.choice([KeyboardInterrupt(), KeyboardInterrupt(), UnavailableError("lost reply")])
        hook = failing(random.choice(["push", "push", "push_note"]), error, at=(int(random.integers(1, 3)),))
        server.before, server.after = (hook, id) if random.random() < 0.5 else (id, hook)
        with suppress(KeyboardInterrupt):
            files.push(other.open(stream.name), export(log[:length]))
    files.push(stream, export(log))
    assert_holds(client, stream, log)


def test_pushes_at_the_same_time(client, create, small_chunks):
    stream, log = create(DATED), orders(rows=150)
    before = files.push(stream, log[:50]).sent
    with ThreadPoolExecutor(3) as pool:
        sent = sum(pool.map(lambda _: files.push(stream, log).sent, range(3)))
    assert before + sent == held(stream)
    assert_holds(client, stream, log)


def test_the_server_keeps_a_bounded_note_of_a_bounded_number_of_logs(client, create, monkeypatch):
    monkeypatch.setattr(pushing, "MOST_NOTES", 2)
    monkeypatch.setattr(overlap, "MOST_MEMBERS", 100)
    stream, log = create(DATED), orders(rows=5000)
    for days in 0, 50, 100, 150:
        files.push(stream, log.assign(date=log["date"] + pd.Timedelta(days=days)))
    notes = [text for name, text in raw(client).hgetall(key(stream.name, "pushes")).items() if name.startswith(b"log-")]
    assert len(notes) == 2 and max(map(len, notes)) < 10_000
    with pytest.raises(ConflictError, match="a log from before the last 2"):
        files.push(stream, log[100:200])
    assert files.push(stream, log).sent == 0


# Release 0.1 gave this key to the 7 transitions of this file.
OLD_FILE = "customer,date,state,reward\n" + "".join(f"c{n % 2},2024-01-0{n + 1},{n % 5},{n}\n" for n in range(9))
OLD_KEY = "23e39b717d3040af5aaa7f4a537993f2"
MORE = "c0,2024-01-20,1,5\nc1,2024-01-21,2,5\n"


def as_release_0_1_left_it(client, stream, rows, old_key=OLD_KEY):
    """Its records for the file, without the entries."""
    load = "push-" + hashlib.blake2b(old_key.encode(), digest_size=16).hexdigest()
    raw(client).hset(
        key(stream.name, "pushes"), "file-" + hashlib.sha256(OLD_FILE.encode()).hexdigest()[:32], len(OLD_FILE)
    )
    if rows:
        raw(client).hset(key(stream.name, "pushes", zlib.crc32(load.encode()) % stream.spec.shards), load, rows)


@pytest.mark.parametrize("rows", [0, 3, 7])
@pytest.mark.parametrize("form", ["same", "parquet", "grown"])
def test_pushes_of_release_0_1_are_honoured(client, create, saved, rows, form):
    stream = create(DATED, shards=2)
    as_release_0_1_left_it(client, stream, rows)
    path = saved(OLD_FILE + MORE * (form == "grown"))
    pushed = files.push(stream, saved(pd.read_csv(path).to_parquet(), "log.parquet") if form == "parquet" else path)
    assert (pushed.skipped, pushed.sent) == (rows, 7 - rows + 2 * (form == "grown"))
    files.push(stream, saved(OLD_FILE + MORE))
    assert held(stream) == 9 - rows


def test_a_file_that_release_0_1_read_differently_asks(client, create, saved):
    stream = create(DATED | {"last_row": "terminated"})
    as_release_0_1_left_it(client, stream, 7)
    with pytest.raises(ConflictError, match=r"release 0\.1 began to push"):
        files.push(stream, saved(OLD_FILE))
    assert files.push(stream, saved(OLD_FILE), overlap="new").sent == 9
    assert files.push(stream, saved(OLD_FILE)).sent == 0


def old_log():
    return pd.read_csv(io.StringIO(OLD_FILE))


@pytest.mark.parametrize(
    "export",
    [
        lambda log: log.sort_values("customer", ascending=False, kind="stable"),
        lambda log: log[2:],
        lambda log: log.assign(reward=log["reward"].replace(1, 9)),
        lambda log: log[:8],
    ],
    ids=["another order", "window", "edited", "first part"],
)
def test_a_log_that_may_overlap_a_push_of_release_0_1_asks(client, create, saved, export):
    stream = create(DATED)
    as_release_0_1_left_it(client, stream, 7)
    with pytest.raises(ConflictError, match=r"release 0\.1 pushed"):
        files.push(stream, export(old_log()))
    assert held(stream) == 0


def test_the_questions_end_once_each_push_of_release_0_1_has_a_note(client, create, saved):
    stream, later = create(DATED), saved(OLD_FILE.replace("2024", "2025").replace("c1", "c2"), "later.csv")
    as_release_0_1_left_it(client, stream, 7)
    with pytest.raises(ConflictError, match=r"release 0\.1 pushed \(7 transitions\).* --overlap new"):
        files.push(stream, later)
    assert [files.push(stream, each).sent for each in (saved(OLD_FILE), later)] == [0, 7]


def test_what_a_log_has_gained_may_be_another_push_of_release_0_1(client, create, saved):
    stream = create(DATED)
    as_release_0_1_left_it(client, stream, 7)
    as_release_0_1_left_it(client, stream, 2, "another file")
    with pytest.raises(ConflictError, match=r"\(2 transitions\).* --overlap grown"):
        files.push(stream, saved(OLD_FILE + MORE))
    assert files.push(stream, saved(OLD_FILE + MORE), overlap="grown").sent == held(stream) == 2


@pytest.mark.parametrize("is_retained", [True, False])
def test_a_key_of_release_0_1_skips_no_row_that_it_cannot_compare(client, create, is_retained):
    stream, rows = create(retain_mb=int(is_retained)), Transitions([0, 1, 2], [0.1, 0.2, 0.3], [1, 2, 3])
    stream.push("daily", [rows[:2]])
    as_release_0_1_left_it(client, stream, 2, "daily")
    tdstream.Learner(client, stream.name).run(burst=True)
    with pytest.raises(ConflictError, match="were other ones" if is_retained else "after its first 2 under a new key"):
        stream.push("daily", [rows.replace(reward=77.0)])
    with pytest.raises(ConflictError, match="these are only 1"):
        stream.push("daily", [rows[:1]])
    assert stream.status().lag_entries == 0
    if is_retained:
        assert [stream.push("daily", [rows]) for _ in range(2)] == [(1, 2), (0, 3)]
