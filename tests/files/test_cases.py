"""Logs of kinds that are easy to misread, each with its right values or the question that it must raise."""

import io
import json
import sqlite3
import zipfile
from contextlib import closing

import h5py
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import tdstream
from tdstream.cli.main import main
from tdstream.errors import InputError
from tests.files.helpers import CUSTOMER_COLUMNS, fitting_spec, run, values_of

ORDERS = "customer,date,plan,amount,left\nZoë,2024-03-09,trial,0.0,no\nZoë,2024-03-11,paid,20.0,yes\n"
FRAME = pd.read_csv(io.StringIO(ORDERS))
WORTH = [16.2, 20]
SALES = {"trajectory": "id", "time": "date", "reward": "sales", "state_by_count": ["new", "repeat"], "time_limit": 99}
SPEC_FILE = """
name = "orders"
states = ["trial", "paid"]
models.m = { gamma = 0.9, features = { kind = "tabular" } }
[columns]
""" + "".join(f'{key} = "{value}"\n' for key, value in CUSTOMER_COLUMNS.items())


def orders(source, states=("trial", "paid"), **columns):
    return values_of(source, list(states), **CUSTOMER_COLUMNS | columns)


def sales(source, **columns):
    return values_of(source, ["new", "repeat"], gamma=1.0, **SALES | columns)


def hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_stable_baselines_terminates_where_done_is_no_timeout(tmp_path):
    log = {"observations": [0, 1, 0, 1], "next_observations": [1] * 4, "rewards": [1.0] * 4, "dones": [0.0, 1, 0, 1]}
    np.savez(tmp_path / "log.npz", **log, timeouts=[0.0] * 4)
    assert values_of(tmp_path / "log.npz", 2) == pytest.approx([1.9, 1])
    for columns in {}, {"terminated": "dones"}:  # V(1) = 1 + 0.9 V(1) / 2
        assert values_of(log | {"timeouts": [0, 0, 0, 1]}, 2, **columns)[1] == pytest.approx(1 / 0.55)


def test_rllib_names(tmp_path):
    log = {"eps_id": [7, 7, 8, 8], "obs": [0, 1, 0, 1], "new_obs": [1] * 4, "rewards": [1.0] * 4}
    pd.DataFrame(log | {"terminateds": [False, True] * 2, "truncateds": False}).to_parquet(tmp_path / "log.parquet")
    assert values_of(tmp_path / "log.parquet", 2) == pytest.approx([1.9, 1])


def test_d3rlpy_1_episodes_stay_apart(tmp_path):
    log = {"observations": [[0]] * 3 + [[1]] * 3, "rewards": [1.0] * 3 + [0] * 3, "terminals": [0.0] * 6}
    path = hdf5(tmp_path / "log.h5", **log, episode_terminals=[0.0, 0, 1] * 2)
    assert values_of(path, 2) == pytest.approx([10, 0])


def test_timeouts_that_would_drop_all_the_reward(tmp_path):
    states = np.arange(13) % 3
    path = hdf5(
        tmp_path / "log.hdf5", observations=states, rewards=states == 2, terminals=states > 2, timeouts=states == 2
    )
    with pytest.raises(InputError, match=r"row 2, column rewards: .*truncated = false if timeouts"):
        values_of(path, 3)
    assert values_of(path, 3, truncated=False) == pytest.approx([2.989, 3.321, 3.690], abs=5e-4)


def test_a_reward_on_each_last_row(saved):
    path = saved("visitor,state,reward\n1,ad,0\n1,mail,0\n1,bought,50\n2,ad,0\n2,bought,50\n")
    states, told = ["ad", "mail", "bought"], {"gamma": 1.0, "trajectory": "visitor"}
    with pytest.raises(InputError, match=r'row 4, column reward: .*last_row = "terminated"'):
        values_of(path, states, **told)
    assert values_of(path, states, **told, last_row="terminated") == pytest.approx([50, 50, 50])


@pytest.mark.parametrize("name", ["Next State", "nextState", "next-state", "state_next"])
def test_next_state_however_it_is_spelled(saved, name):
    path = saved(f"State,Reward,{name},Terminated\n0,1,1,0\n2,5,2,1\n1,1,2,1\n")
    assert values_of(path, 3) == pytest.approx([1.9, 1, 5])


def test_a_clock_that_restarts_a_little_differently(saved):
    path = saved("time,state,reward,terminated\n.016,0,0,0\n.033,1,0,0\n.05,2,1,1\n.017,0,0,0\n.034,1,0,0\n.051,2,1,1")
    assert values_of(path, 3) == pytest.approx([0.81, 0.9, 1])


def test_rows_of_one_day_in_a_newest_first_file(saved):
    path = saved("id,date,sales\n2,2024-01-09,30\n2,2024-01-08,10\n1,2024-01-01,30\n1,2024-01-01,10\n")
    assert sales(path) == pytest.approx([40, 30])
    assert sales(path, time_order="sort") == pytest.approx([40, 20])


@pytest.mark.parametrize("word", ["NULL", "NA", "nan", "\\N", "None"])
def test_a_word_for_a_missing_id(saved, word):
    ids = ["101", word, word, word, "102"]
    path = saved("id,date,sales\n" + "".join(f"{id},2024-01-0{day},10\n" for day, id in enumerate(ids, 1)))
    with pytest.raises(InputError, match=r'row 3, column id: .*trajectory = "skip".*missing = \[\]'):
        sales(path)
    assert sales(path, blank={"trajectory": "skip"})[0] == pytest.approx(10)
    assert sales(path, missing=[])[0] == pytest.approx(50 / 3)


def test_na_is_a_code_among_codes(saved):
    path = saved("id,date,sales\nEU,2024-01-01,10\nNA,2024-01-02,10\nNA,2024-01-03,10\n")
    assert sales(path) == pytest.approx([15, 10])


@pytest.mark.parametrize("spelling", ["101.0", "1.010000000000000000e+02"])
def test_an_id_that_has_been_a_float(saved, spelling):
    assert sales(saved(f"id,date,sales\n101,2024-01-01,10\n{spelling},2024-02-01,30\n")) == pytest.approx([40, 30])


def test_a_zone_name_with_several_meanings(saved):
    text = "when,state,reward,terminated\n2024-10-27 01:30:00 BST,0,0,0\n2024-10-27 01:00:00 GMT,1,1,1\n"
    told = {"gamma": 0.5, "time": "when", "time_unit": "hours"}
    with pytest.raises(InputError, match=r"row 2, column when: BST .* time_zones = \{ BST"):
        values_of(saved(text), 2, **told)
    assert values_of(saved(text), 2, **told, time_zones={"BST": 1}) == pytest.approx([0.5**0.5, 1])
    assert values_of(saved(text.replace("01:00:00 GMT", "02:30:00 BST")), 2, **told) == pytest.approx([0.5, 1])


def test_year_and_month_as_one_number(saved):
    path, told = saved("when,state,reward,terminated\n202312,0,0,0\n202401,1,1,1\n"), {"time": "when"}
    with pytest.raises(InputError, match='time_format = "%Y%m"'):
        values_of(path, 2, **told, time_unit="days")
    assert values_of(path, 2, **told, time_unit="days", time_format="%Y%m") == pytest.approx([0.9**31, 1])
    assert values_of(path, 2, **told, time_unit="months", time_format="%Y%m") == pytest.approx([0.9, 1])


def test_subfolders_are_read(tmp_path):
    (tmp_path / "older").mkdir()
    for name, reward in ("a.parquet", 1.0), ("older/b.parquet", 3.0):
        pd.DataFrame({"state": [0], "reward": [reward], "terminated": [1]}).to_parquet(tmp_path / name)
    assert values_of(tmp_path, 1) == pytest.approx([2])


def test_a_delta_table_is_refused_by_name(tmp_path):
    for folder in "_delta_log", "day=1":
        (tmp_path / "orders" / folder).mkdir(parents=True)
    FRAME.to_parquet(tmp_path / "orders/day=1/part-0.parquet")
    for folder in tmp_path, tmp_path / "orders", tmp_path / "orders/day=1":
        with pytest.raises(InputError, match="orders is a Delta Lake table"):
            orders(folder)


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("log.csv", ORDERS)
        archive.writestr("__MACOSX/._log.csv", "\0\5")


def daily_files(folder):
    folder.mkdir()
    for day in 0, 1:
        FRAME[day : day + 1].to_csv(folder / f"{day}.csv", index=False)


R_TABLE = '"customer","date","plan","amount","left"\n"1","c1","2024-03-09","trial",0,FALSE\n'
R_TABLE += '"2","c1","2024-03-11","paid",20,TRUE\n'
SAVED = {
    "cp1252.csv": ORDERS.replace(",", ";").replace(".", ",").encode("cp1252"),
    "utf16.txt": ORDERS.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "log.xlsx": lambda path: FRAME.to_excel(path, index=False, engine="xlsxwriter"),
    "r-write-table.txt": R_TABLE,
    "r-write-table-with-spaces.txt": R_TABLE.replace(",", " ").replace("c1", "Ann Lee"),
    "quoted-spaces.txt": R_TABLE.replace('"1",', "").replace('"2",', "").replace(",", " ").replace("c1", "Ann Lee"),
    "na-flag.csv": ORDERS.replace("no", "NA").replace("yes", "TRUE"),
    "log.feather": FRAME.to_feather,
    "log.csv.zip": zipped,
    "days": daily_files,
    "partitioned": lambda path: FRAME.to_parquet(path, partition_cols=["date", "plan"]),
    "wrapped.json": json.dumps({"count": 2, "orders": FRAME.to_dict("records")}, indent=1),
    "currency.csv": ORDERS.replace(",0.0", ",$0.00").replace(",20.0", ",$20.00"),
    "iso-am-pm.csv": ORDERS.replace("-09", "-09 01:00 PM").replace("-11", "-11 01:00 PM"),
    "edt.csv": ORDERS.replace("-09", "-09 10:00:00 EST").replace("-11", "-11 11:00:00 EDT"),
} | {
    f"pandas-{orient}.json": FRAME.to_json(orient=orient)
    for orient in ("columns", "index", "split", "table", "records")
}


@pytest.mark.parametrize("name", SAVED)
def test_as_programs_save_it(saved, tmp_path, name):
    SAVED[name](tmp_path / name) if callable(SAVED[name]) else saved(SAVED[name], name)
    assert orders(tmp_path / name) == pytest.approx(WORTH)


@pytest.mark.parametrize(
    "content",
    [ORDERS.encode(), FRAME.to_parquet(), FRAME.to_json(orient="records").encode()],
    ids=["csv", "parquet", "json"],
)
def test_standard_input(saved, content):
    shown = CliRunner().invoke(main, ["fit", str(saved(SPEC_FILE, "spec.toml")), "-", "--json"], input=content)
    assert json.loads(shown.stdout)["models"]["m"]["coefficients"] == pytest.approx(WORTH)


def test_several_files(saved, tmp_path):
    daily_files(days := tmp_path / "days")
    shown = run("fit", saved(SPEC_FILE, "spec.toml"), days / "1.csv", days / "0.csv", "--json")
    assert json.loads(shown.stdout)["models"]["m"]["coefficients"] == pytest.approx(WORTH)


def test_a_database_is_named_with_the_way_to_export_it(tmp_path):
    with closing(sqlite3.connect(tmp_path / "log.db")) as database:
        FRAME.to_sql("orders", database)
    with pytest.raises(InputError, match="is an SQLite database: export a table with sqlite3"):
        orders(tmp_path / "log.db")


@pytest.mark.parametrize("states", [["1", "2"], [10, 20], [-2, 8]])
def test_labels_that_look_like_numbers(saved, states):
    path = saved(ORDERS.replace("trial", str(states[0])).replace("paid", str(states[1])))
    assert orders(path, states) == pytest.approx(WORTH)


@pytest.mark.parametrize(
    ("unit", "times"), [("years", [0, 2]), ("years", ["2023-03-15", "2025-03-15"]), ("months", ["2024-01", "2024-03"])]
)
def test_months_and_years(unit, times):
    log = {"when": times, "state": [0, 1], "reward": [0, 1], "terminated": [0, 1]}
    assert values_of(log, 2, time="when", time_unit=unit) == pytest.approx([0.81, 1])


def test_a_blank_reward(saved):
    path = saved(ORDERS.replace(",0.0", ","))
    with pytest.raises(InputError, match=r"row 2, column amount: .*blank = \{ reward = 0 \}"):
        orders(path)
    assert orders(path, blank={"reward": 0}) == pytest.approx(WORTH)


def test_a_blank_id(saved):
    path = saved(ORDERS + ",2024-03-10,paid,5,no\n")
    with pytest.raises(InputError, match=r'row 4, column customer: .*blank = \{ trajectory = "skip" \}'):
        orders(path)
    assert orders(path, blank={"trajectory": "skip"}) == pytest.approx(WORTH)
    shown = run("fit", saved(SPEC_FILE + 'blank.trajectory = "skip"', "spec.toml"), path)
    assert "3 rows gave 2 transitions (1 terminated, 0 truncated); 1 row with a blank left out" in shown.output


def test_a_missing_state(saved):
    path = saved("id,state,reward\n1,a,1\n1,b,0\n1,NA,NA\n1,b,0\n1,a,1\n")
    with pytest.raises(InputError, match=r'row 4, column state: .*blank = \{ state = "skip" \}'):
        values_of(path, ["a", "b"], trajectory="id")
    result = tdstream.fit(fitting_spec(["a", "b"], trajectory="id", blank={"state": "skip"}), path)
    assert result["m"].value(["a", "b"]) == pytest.approx([5.263, 4.737], abs=5e-4)
    assert result.summary.steps_left_out == 2


def test_a_constant_reward_gives_the_time_to_an_event(saved):
    path, told = saved("case,activity\n1,in\n1,out\n"), {"trajectory": "case", "state": "activity", "time_limit": 99}
    with pytest.raises(InputError, match="a constant such as reward = 1"):
        values_of(path, ["in", "out"], gamma=1.0, **told)
    assert values_of(path, ["in", "out"], gamma=1.0, reward=1, **told) == pytest.approx([2, 1])


def test_a_state_that_is_never_left_is_the_end(saved):
    path = saved("id,state,reward\n1,home,1\n1,cart,1\n1,exit,0\n2,home,1\n2,exit,0\n")
    assert values_of(path, ["home", "cart", "exit"], gamma=1.0, trajectory="id")[:2] == pytest.approx([1.5, 1])


def weights(source, **columns):
    models = {"m": {"gamma": 0.9, "features": {"kind": "identity"}}}
    return tdstream.fit({"name": "log", "state_size": 2, "models": models, "columns": columns}, source)["m"].value(
        np.eye(2)
    )


def test_rllib_writes_a_batch_a_line(saved):
    batch = {"dones": [False, True], "rewards": [0.0, 1], "obs": [[1.0, 0], [0, 1]], "new_obs": [[0, 1], [0, 0]]}
    line = json.dumps({"type": "SampleBatch"} | batch) + "\n"
    for lines in 1, 40:
        assert weights(saved(line * lines, "log.json"), terminated="dones") == pytest.approx([0.9, 1])


def test_d3rlpy_2_writes_an_array_an_episode(tmp_path):
    episode = {"observations": np.eye(2), "rewards": [[0.0], [1.0]], "terminated": True}
    arrays = {f"{name}_{number}": array for number in range(3) for name, array in episode.items()}
    assert weights(hdf5(tmp_path / "log.h5", num_episodes=3, version="2.1", **arrays)) == pytest.approx([0.9, 1])


def test_stable_baselines_has_an_axis_of_environments(tmp_path):
    states, ones = np.eye(2)[:, None].repeat(3, axis=1), np.ones((2, 3))
    np.savez(tmp_path / "log.npz", observations=states, next_observations=0 * states, rewards=ones, dones=ones)
    assert weights(tmp_path / "log.npz", terminated="dones") == pytest.approx([1, 1])
