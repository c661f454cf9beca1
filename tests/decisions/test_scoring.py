import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tdstream
from benchmarks import decisions
from benchmarks.decision_problems import queue
from benchmarks.decisions import EPISODES, fitted
from tdstream import LSTD, AverageLSTD, credit, score
from tdstream.errors import InputError, SpecError
from tdstream.features import Tabular
from tdstream.files import crediting

TABULAR = {"m": {"gamma": 0.9, "features": "tabular"}}
PLANS = ["trial", "paid", "gold"]
COLUMNS = {
    "trajectory": "who",
    "time": "day",
    "time_unit": "days",
    "state": "plan",
    "reward": "paid",
    "terminated": "left",
}
SPEC = {"name": "shop", "states": PLANS, "models": TABULAR, "columns": COLUMNS}
NEW = ["value", "low", "high", "next_value", "added"]


def shop(customers=60):
    rng, rows = np.random.default_rng(0), []
    for who in range(customers):
        days = rng.integers(5) + np.cumsum(rng.integers(1, 4, size=rng.integers(1, 9)))
        rows += [
            (who, day, rng.choice(PLANS), rng.integers(9) - 2.5, day == days[-1] and who % 9 > 0, f"0{rng.integers(5)}")
            for day in days
        ]
    return pd.DataFrame(rows, columns=["who", "day", "plan", "paid", "left", "shop"])


LOG = shop()


@pytest.fixture(scope="module")
def estimate():
    return tdstream.fit(SPEC, LOG)["m"]


def by_hand(estimate, log):
    later = log.sort_values("day").groupby("who")[["plan", "day"]].shift(-1).reindex(log.index)
    values = dict(zip(PLANS, estimate.value(PLANS), strict=True))
    value, following = log.plan.map(values), later.plan.map(values).where(~log.left, 0)
    added = log.paid + (0.9 ** (later.day - log.day)).where(~log.left, 0) * following - value
    return np.column_stack([value, *estimate.interval(list(log.plan)), following, added])


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("order", ["grouped", "interleaved", "shuffled"])
def test_rows_come_back_in_their_order(estimate, order, tmp_path):
    log = {"grouped": LOG, "interleaved": LOG.sort_values("day"), "shuffled": LOG.sample(frac=1, random_state=0)}[order]
    scored = score(estimate, log)
    pd.testing.assert_frame_equal(scored.drop(columns=NEW), log)
    assert_allclose(scored[NEW], by_hand(estimate, log))
    assert 0 < scored.added.isna().sum() < 10
    log.to_csv(tmp_path / "log.csv", index=False)
    assert score(estimate, tmp_path / "log.csv", SPEC, out=tmp_path / "out.parquet") == len(log)
    for table in (score(estimate, tmp_path / "log.csv"), pq.read_table(tmp_path / "out.parquet")):
        assert_allclose(table.select(NEW).to_pandas(), scored[NEW])
        assert table.select(["who", "paid", "shop"]).to_pydict() == log[["who", "paid", "shop"]].to_dict("list")


def test_the_kind_of_frame_is_kept(estimate):
    for log in (pl.from_pandas(LOG), pa.table(LOG), LOG.to_dict("list")):
        scored, totals = score(estimate, log), credit(estimate, log, by="shop")
        assert type(scored) is type(totals) is type(log) is type(score(estimate, log, latest=True))
        assert_allclose(np.asarray(scored["added"]), by_hand(estimate, LOG)[:, -1])
    twice = LOG.set_index(np.zeros(len(LOG)))
    assert_allclose(score(estimate, twice).added, by_hand(estimate, LOG)[:, -1])


@pytest.mark.usefixtures("small_chunks")
def test_rows_that_the_reader_leaves_out_are_still_there(estimate):
    log = LOG.astype({"who": float})
    log.loc[[0, 20, len(log) - 1], "who"], log.loc[31, "plan"], log.loc[41, "paid"] = np.nan, None, np.nan
    spec = SPEC | {"columns": COLUMNS | {"blank": dict.fromkeys(("trajectory", "state", "reward"), "skip")}}
    scored = score(estimate, log, spec)
    assert list(np.flatnonzero(scored.value.isna())) == [0, 20, 31, len(log) - 1]
    assert scored.added.count() == tdstream.fit(spec, log).summary.transitions
    assert scored.added[[0, 20, 31, 41]].isna().all()
    totals = credit(estimate, log, spec, by="shop")
    assert (totals["count"].sum(), totals.unscored.sum()) == (scored.added.count(), scored.added.isna().sum())


def test_endings_that_are_held_back_have_a_value_and_add_nothing():
    rng = np.random.default_rng(0)
    rows = [
        (who, day, "paid", 1.0, day == last)
        for who, last in enumerate(rng.geometric(0.3, 300))
        for day in range(1, min(last, 3) + 1)
    ]
    log = pd.DataFrame(rows, columns=list(LOG)[:5])
    result = tdstream.fit(SPEC, log)
    scored, today = score(result["m"], log), score(result["m"], log, latest=True)
    assert result.summary.endings_held_back > 10 and scored.value.notna().all()
    assert_array_equal(scored.added.isna(), log.day == 3)
    assert scored.added.sum() == pytest.approx(0, abs=1e-8)
    assert_array_equal(today.ended, today.left)
    assert_array_equal(today.value == 0, today.left)


@pytest.mark.usefixtures("small_chunks")
def test_the_state_today_may_be_one_that_silence_made():
    silence = {"every": 5, "states": ["quiet", "lapsed"], "until": 22}
    spec = SPEC | {"states": [*PLANS, "quiet", "lapsed"], "columns": COLUMNS | {"silence": silence}}
    log = LOG.assign(left=LOG.left & (LOG.who % 4 == 0)).sample(frac=1, random_state=1)
    estimate = tdstream.fit(spec, log)["m"]
    today, last = score(estimate, log, latest=True), log[log.day == log.groupby("who").day.transform("max")]
    assert_array_equal(today.index, last.index)
    states = np.select([last.day <= 12, last.day <= 17], ["lapsed", "quiet"], last.plan)
    assert {"lapsed", "quiet", "paid"} <= set(states)
    assert list(today.now_state[~last.left]) == list(states[~last.left]) and today.now_state[last.left].isna().all()
    assert_allclose(today.value, np.where(last.left, 0, estimate.value(states)))
    scored = score(estimate, log)
    assert_allclose(scored.value, estimate.value(list(log.plan)))
    assert_allclose(scored.next_value[last.index[(last.day < 10) & ~last.left]], estimate.value(["quiet"])[0])


@pytest.mark.parametrize("features", ["tabular", "auto"])
def test_named_states_with_gaps_unseen_labels_and_two_rewards(features):
    rng, count = np.random.default_rng(0), 2000
    log = pd.DataFrame(
        {"town": rng.choice(["a", "b", None], count), "x": rng.choice([*rng.random(300), *[np.nan] * 30], count)}
    )
    log = log.assign(
        next_town=rng.choice(["a", "b"], count),
        next_x=rng.random(count),
        cost=rng.normal(size=count),
        sales=log.town == "a",
    )
    state = {"town": "label", "x": {"low": 0, "high": 1, "bins": 2}}
    spec = {
        "name": "s",
        "state": state,
        "rewards": ["cost", "sales"],
        "models": {"m": {"gamma": 0.5, "features": features}},
    }
    estimate = tdstream.fit(spec, log)["m"]
    for other in (log, log.assign(town=log.town.replace("b", "new"))):
        scored = score(estimate, other)
        expected = np.hstack([estimate.value(other), *estimate.interval(other)])
        assert_allclose(scored[[f"{name}_{signal}" for name in NEW[:3] for signal in spec["rewards"]]], expected)
        following = estimate.value({"town": other.next_town, "x": other.next_x})[:, 1]
        assert_allclose(scored.added_sales, other.sales + 0.5 * following - expected[:, 1], atol=1e-12)
        totals = credit(estimate, other, by="town").set_index("town")
        assert_allclose(
            totals.added_cost.sort_index(), scored.groupby("town", dropna=False).added_cost.sum(), atol=1e-9
        )
        assert np.isfinite(totals.low_cost["a"])
    assert (
        score(estimate, log, latest=True).iloc[0][["now_town", "now_x"]].tolist()
        == log.iloc[-1][["next_town", "next_x"]].tolist()
    )


def test_text_stays_text_and_numbers_stay_numbers(estimate, saved, tmp_path):
    path = saved('who,day,plan,paid,left,note\n007,1,paid,-2.50,no,=1+1\n007,2,gold,1,yes,"a, ""b"""\n')
    score(estimate, path, out=tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert (list(written.who), list(written.paid), list(written.note)) == (
        ["007"] * 2,
        ["-2.50", "1"],
        ["'=1+1", 'a, "b"'],
    )
    score(estimate, path, out=tmp_path / "out.jsonl")
    assert (
        json.loads((tmp_path / "out.jsonl").read_text().split("\n")[0]).items() >= {"who": "007", "paid": -2.5}.items()
    )


def test_arrays_with_vectors_and_scalars(tmp_path):
    batch = decisions.drifting(300, 0)
    arrays = {"obs": np.tile(batch.state, 2) * [1, 0.5] + [0, 1], "rewards": batch.reward}
    np.savez(tmp_path / "log.npz", **arrays, seed=3, settings=[1, 2])
    spec = {
        "name": "s",
        "state_size": 2,
        "models": {"m": {"gamma": 0.5, "features": {"kind": "polynomial", "degree": 1}}},
    }
    estimate = tdstream.fit(spec, arrays)["m"]
    assert_array_equal(score(estimate, arrays)["obs"], arrays["obs"])
    score(estimate, tmp_path / "log.npz", out=tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv")
    assert list(written) == ["obs", "rewards", *NEW]
    assert_allclose(written.value, estimate.value(arrays["obs"]))


def test_mistakes_are_named(estimate, tmp_path):
    with pytest.raises(InputError, match=r"column value.*prefix"):
        score(estimate, LOG.assign(value=1))
    assert score(estimate, LOG.assign(value=1), prefix="td_").value.eq(1).all()
    with pytest.raises(InputError, match=f"row {LOG.left.idxmax()}, column paid"):
        score(estimate, LOG.assign(paid=LOG.paid.where(~LOG.left)), out=tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())
    with pytest.raises(SpecError, match="other states"):
        score(estimate, LOG, {"name": "s", "state_size": 1})
    assert_allclose(score(estimate, LOG, SPEC | {"states": PLANS[::-1]}).value, score(estimate, LOG).value)
    for wrong, problem in (
        ({"by": "till"}, "only who"),
        ({"where": {"shop": "9"}}, "no row"),
        ({"where": [True]}, "1 rows"),
    ):
        with pytest.raises(InputError, match=problem):
            credit(estimate, LOG, **{"by": "shop"} | wrong)


@pytest.mark.usefixtures("small_chunks")
def test_credit_totals_what_score_gives(estimate, monkeypatch, tmp_path):
    log = LOG.sample(frac=1, random_state=0)
    log.assign(left=log.left.map({True: "yes", False: "no"})).to_csv(tmp_path / "log.csv", index=False)
    kept = ~log.left & log.plan.isin(PLANS[:2])
    expected = score(estimate, log)[kept].groupby(["shop", "plan", "who"]).added.agg(["count", "sum"])
    whole = credit(estimate, log, by=["shop", "plan", "who"], where=kept)
    assert whole.added.is_monotonic_decreasing
    assert_allclose(whole.set_index(["shop", "plan", "who"]).sort_index()[["count", "added"]], expected)
    monkeypatch.setattr(crediting, "_NUMBERS_A_PASS", 2000)
    in_passes = credit(
        estimate, tmp_path / "log.csv", by=["Shop", "plan", "who"], where={"left": False, "plan": PLANS[:2]}
    )
    pd.testing.assert_frame_equal(in_passes.to_pandas(), whole)


def test_where_matches_long_ids_and_dates_exactly(estimate):
    log = LOG.assign(card=2**60 + LOG.who, week=pd.Timestamp("2024-01-01") + pd.to_timedelta(LOG.who % 2 * 7, "D"))
    assert list(credit(estimate, log, by="who", where={"card": [2**60 + 3, 2**60 + 4], "week": "2024-01-08"}).who) == [
        3
    ]


def rows_in(table):
    return int((table["count"] + table.unscored).sum())


@pytest.mark.parametrize(
    ("cells", "wanted", "meant"),
    [
        (["1.1", "1.10"], "1.10", ["1.10"]),
        (["007", "7"], "007", ["007"]),
        (["1e3", "1000"], 1000, ["1000"]),
        (["7.0", "7", "8.0"], 7, ["7.0", "7"]),
        (["1e3", "5"], 1000, ["1e3"]),
        ([7.0, 8.5], 7, [7.0]),
        (["none", "mail", None], None, [None]),
        (["a", "b", "c"], pd.Series(["a", "c"]), ["a", "c"]),
        (["NA", "mail"], None, ["NA"]),
        ([True, False, None], False, [False]),
        ([True, False], 0, [False]),
        (["yes", "no", None], False, ["no"]),
        (["yes", None], False, [None]),
        (["True", "TRUE", "maybe"], "true", ["True", "TRUE"]),
        ([pd.Period("2024-01"), pd.Period("2024-02")], pd.Period("2024-02"), [pd.Period("2024-02")]),
        ([pd.Timestamp("2024-01-01"), pd.NaT], pd.NaT, [pd.NaT]),
    ],
)
def test_where_keeps_apart_the_labels_that_by_does(estimate, cells, wanted, meant):
    column = [cells[row % len(cells)] for row in range(len(LOG))]
    found = credit(estimate, LOG.assign(tag=column), by="plan", where={"tag": wanted})
    assert rows_in(found) == sum(repr(cell) in map(repr, meant) for cell in column)


def test_groups_keep_their_labels(estimate, tmp_path):
    ids = pd.array([[2**60 + 1, 2**60 + 2, None][row % 3] for row in range(len(LOG))], "Int64")
    assert set(credit(estimate, LOG.assign(tag=ids), by="tag").tag) == {2**60 + 1, 2**60 + 2, None}
    bins = pd.cut(LOG.paid, [-3, 0, 6])
    found = credit(estimate, LOG.assign(tag=bins), by="tag").set_index("tag")
    assert dict(found["count"] + found.unscored) == dict(bins.value_counts())
    LOG.assign(tag=np.where(LOG.who % 2, "1.1", "1.10")).to_csv(tmp_path / "log.csv", index=False)
    assert set(score(estimate, tmp_path / "log.csv")["tag"].to_pylist()) == {"1.1", "1.10"}


def test_a_series_goes_with_a_frame_by_its_index(estimate):
    shuffled, mask = LOG.sample(frac=1, random_state=0), LOG.paid > 1
    expected = by_hand(estimate, LOG)[mask, 4]
    assert credit(estimate, shuffled, by="plan", where=mask).added.sum() == pytest.approx(np.nansum(expected))
    with pytest.raises(InputError, match="index of where"):
        credit(estimate, shuffled, by="plan", where=mask.set_axis(LOG.index + 1))
    states, weights = pd.Series(PLANS), pd.Series([1, 20, 300])
    assert estimate.sum_interval(states, weights[::-1]) == estimate.sum_interval(PLANS, [1, 20, 300])
    with pytest.raises(InputError, match="weights"):
        tdstream.difference(estimate, estimate, PLANS, {"trial": 1})


def test_a_weight_counts_as_copies_and_a_ratio_is_not_needed():
    log = LOG.assign(copies=1 + 2 * (LOG.who % 2), chance=1.0)
    estimate = tdstream.fit(SPEC | {"columns": COLUMNS | {"weight": "copies", "ratio": "chance"}}, log)["m"]
    expected = (log.copies * by_hand(estimate, log)[:, 4]).groupby(log.shop).sum()
    for rows in (log, log.drop(columns="chance")):
        assert_allclose(credit(estimate, rows, by="shop").set_index("shop").added[expected.index], expected)


def test_a_credits_interval_is_that_of_its_sum_of_values():
    log = EPISODES.log(5000, 0)
    estimate, mine = fitted(LSTD(Tabular(6), 0.9), log), log[log.state == 2]
    totals = credit(estimate, log, by="state", where={"state": 2}).to_pylist()[0]
    weights = np.append(-np.ones(len(mine)), 0.9 * ~mine.terminated)
    bounds = mine.reward.sum() + np.array(estimate.sum_interval(np.append(mine.state, mine.next_state), weights))
    assert_allclose([totals["low"], totals["high"]], bounds, rtol=0.02)


def test_average_reward_takes_the_gain_away():
    log = queue(5000, 0)
    estimate = fitted(AverageLSTD(Tabular(11)), log)
    expected = log.reward - estimate.gain * log.duration + estimate.value(log.next_state) - estimate.value(log.state)
    assert_allclose(score(estimate, log)["added"], expected)


@pytest.mark.parametrize("name", ["Credit by state and action", "Credit under average reward"])
def test_credit_intervals_cover(name):
    low, high, true = np.array([decisions.TRIALS[name](seed) for seed in range(20)]).swapaxes(0, 1)
    assert np.mean((low < true) & (true < high)) >= 0.88
    assert 3 < np.mean(high - low) / np.std((low + high) / 2 - true) < 5.5


def test_a_frame_a_plot_and_a_notebook(estimate):
    frame = estimate.to_frame().to_pandas()
    stepping = LOG[score(estimate, LOG).added.notna()]
    assert list(frame.state) == PLANS and list(frame.visits) == list(stepping.plan.value_counts()[PLANS])
    assert_allclose(frame[NEW[:3]].T, [estimate.value(PLANS), *estimate.interval(PLANS)])
    [points] = estimate.plot().data
    assert list(points.x) == PLANS
    assert_allclose(points.y + points.error_y.array, frame.high)
    assert f"<td>gold</td><td>{frame.visits[2]:g}</td><td>{frame.value[2]:.6g}</td>" in estimate._repr_html_()


def test_plots_of_named_states():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"x": rng.random(900), "<y>": rng.random(900), "terminated": True})
    log["reward"] = log.x + 10 * log["<y>"]
    state = {"x": {"low": 0, "high": 1, "bins": 2}, "<y>": {"low": 0, "high": 1, "bins": 3}}
    models = {"table": TABULAR["m"], "plane": {"gamma": 1, "features": {"kind": "polynomial", "degree": 1}}}
    result = tdstream.fit({"name": "s", "state": state, "models": models}, log)
    [cells], line = result["table"].plot().data, result["plane"].plot("x", at={"<y>": 0.5}).data[-1]
    assert_allclose(cells.z, np.add.outer(10 * np.array(cells.y), cells.x), atol=0.3)
    assert_allclose(line.y, 5 + np.array(line.x))
    assert "<y>" not in result["table"]._repr_html_() and "start states" in result["plane"]._repr_html_()
    assert_allclose(result["plane"].to_frame(log[:3]).value, log.reward[:3])
    with pytest.raises(InputError, match="not a table"):
        result["plane"].to_frame()


def with_resets(steps=400, lanes=4):
    """A vector environment's loop: each lane walks right until it ends, and spends a step on going back."""
    random, rows = np.random.default_rng(0), []
    places, ended = random.random(lanes), np.zeros(lanes, bool)
    for _ in range(steps):
        reached = np.where(ended, random.random(lanes), places + random.random(lanes))
        rows += zip(range(lanes), places, reached, 1.0 * ~ended, reached > 5, ended, strict=True)
        places, ended = reached, reached > 5
    return pd.DataFrame(rows, columns=["trajectory", "x", "next_x", "reward", "terminated", "is_reset"])


@pytest.mark.parametrize("chunk", [1 << 17, 500])
def test_autoresets_are_scored_only_by_a_model_that_learns_them(chunk, monkeypatch):
    monkeypatch.setattr("tdstream.files.sources.table._CHUNK_ROWS", chunk)
    log, models = with_resets(), {"a": {"gamma": 0.9}, "all": {"gamma": 0.9, "autoresets": False}}
    spec = {"name": "walk", "state": {"x": "number"}, "models": models, "columns": {"ignore": ["is_reset"]}}
    estimate, learns_all = tdstream.fit(spec, log).values()
    for part in (log, log[:80]):  # the second is too short to prove anything by itself
        assert part.is_reset.any()
        assert_array_equal(score(estimate, part).added.isna(), part.is_reset)
    found, clean = (credit(estimate, each, by="trajectory") for each in (log, log[~log.is_reset]))
    assert_allclose(found[["count", "added", "low", "high"]], clean[["count", "added", "low", "high"]])
    assert found.unscored.sum() == log.is_reset.sum() == estimate.diagnostics["autoresets"]
    assert_array_equal(score(tdstream.fit(spec, log[~log.is_reset])["a"], log).added.isna(), log.is_reset)
    assert score(learns_all, log).added.notna().all()


def test_periods_and_bins_come_back_as_they_were(estimate, tmp_path):
    quarters = pd.Series(pd.period_range("2024Q1", periods=3, freq="Q")[np.arange(len(LOG)) % 3], LOG.index)
    log = LOG.assign(quarter=quarters, band=pd.qcut(LOG.paid, 2), objects=quarters.astype(object))
    for name in ("quarter", "band", "objects"):
        found = credit(estimate, log, by=name).set_index(name)
        assert dict(found["count"] + found.unscored) == dict(log[name].value_counts())
    log.drop(columns=["band", "objects"]).to_parquet(stored := tmp_path / "log.parquet")
    assert set(credit(estimate, stored, by="quarter").to_pandas().quarter) == set(quarters)
    for name, read in {"o.csv": pd.read_csv, "o.jsonl": lambda path: pd.read_json(path, lines=True)}.items():
        score(estimate, log, out=tmp_path / name)
        assert_array_equal(read(tmp_path / name)[["quarter", "band"]], log[["quarter", "band"]].astype(str))
    score(estimate, log, out=tmp_path / "o.parquet")
    assert_array_equal(pd.read_parquet(tmp_path / "o.parquet").quarter, quarters)
