"""Logs that are easy to misread. Each is read right, or raises a question whose answer makes it so."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from tdstream.errors import InputError, SpecError
from tdstream.files.sources import records, workbook
from tests.files.helpers import by_lane, read_all, spec_of

ENDED = {"state": [0, 1, 2], "terminated": [1, 1, 1]}


def answered(source, question, answer, **columns):
    with pytest.raises(InputError, match=question):
        read_all(source, spec_of(columns))
    return read_all(source, spec_of(columns | answer))


def timed(times):
    return pd.DataFrame({"when": times, "state": range(len(times)), "reward": 1})


def durations(source, unit="days", **keys):
    return read_all(source, spec_of({"time": "when", "time_unit": unit} | keys)).duration.tolist()


@pytest.mark.parametrize(("frequency", "days"), [("M", [31, 29]), ("h", [1 / 24] * 2), ("W", [7, 7]), ("Q", [91, 91])])
def test_a_period_stands_for_its_start(tmp_path, frequency, days):
    log = timed(pd.period_range("2024-01-01", periods=3, freq=frequency))
    log.to_parquet(tmp_path / "log.parquet")
    log.to_feather(tmp_path / "log.feather")
    for source in log, log.astype({"when": "category"}), tmp_path / "log.parquet", tmp_path / "log.feather":
        assert durations(source) == pytest.approx(days)


def test_periods_in_a_process_that_has_not_loaded_pandas(tmp_path):
    timed(pd.period_range("2024-01", periods=3, freq="M")).to_parquet(path := tmp_path / "log.parquet")
    spec = spec_of({"time": "when", "time_unit": "days"})
    code = f"import sys, tdstream; print(next(tdstream.read(sys.argv[1], {spec})).duration.tolist())"
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "[31.0, 29.0]"


@pytest.mark.parametrize("cell", ["-999.0", "-999.000", "-9.99e+02", "-$999.00", "[-999.0]"])
def test_a_missing_number_in_any_spelling(saved, cell):
    rewards = ["[1.5]", cell, "[2]"] if "[" in cell else ["1.5", cell, "2"]
    path = saved(pd.DataFrame(ENDED | {"reward": rewards}).to_csv(index=False))
    assert read_all(path, spec_of({"missing": ["-999"], "blank": {"reward": 0}})).reward.tolist() == [1.5, 0, 2]


def test_missing_at_single_precision_in_a_label_and_under_a_mask(saved):
    keys = {"missing": ["-999.9", "-1"], "blank": {"reward": 0, "trajectory": "skip"}}
    for rewards in np.array([1.5, -999.9, 2], "f4"), np.ma.masked_equal([1.5, 7, 2], 7):
        assert read_all(ENDED | {"reward": rewards}, spec_of(keys)).reward.tolist() == [1.5, 0, 2]
    path = saved("episode,state,reward,terminated\n-1.0,0,1,1\n-01,0,2,1\n")
    assert read_all(path, spec_of(keys)).reward.tolist() == [2]


NEWEST_FIRST = {"episode": 1, "state": [2, 1, 0], "reward": [9, 1, 1], "terminated": [1, 0, 0]}
HOURS = {"date": "2024-01-01", "time": ["09:02", "09:01", "09:00"]}


@pytest.mark.parametrize(
    ("extra", "keys", "question", "answer"),
    [
        ({"date": ["2024-01-03", "2024-01-02", "2024-01-01"]}, {}, 'time = "date"', {"time": "date"}),
        ({"timestamp": 1_700_000_000 - np.arange(3)}, {}, 'time = "timestamp"', {"time": "timestamp"}),
        (HOURS, {"time": "date"}, r'time = \["date", "time"\]', {"time": ["date", "time"]}),
        ({}, {}, '"newest_first"', {"time_order": "newest_first"}),
        ({"day": 5}, {"time": "day"}, '"newest_first"', {"time_order": "newest_first"}),
    ],
)
def test_a_log_is_not_linked_backwards(saved, extra, keys, question, answer):
    path = saved(pd.DataFrame(NEWEST_FIRST | extra).to_csv(index=False))
    batch = answered(path, question, answer, state="state", **keys)
    assert (batch.state.tolist(), batch.next_state[:2].tolist()) == ([0, 1, 2], [1, 2])


def test_unused_clocks_that_agree_with_the_order_raise_no_question():
    log = {"state": [2, 1, 0], "reward": [1] * 3, "date": ["2024-01-02", "2024-01-01", "2024-01-01"]}
    newest_first = log | {"time": ["01:00", "23:00", "22:00"]}
    assert read_all(newest_first, spec_of({"time": "date"})).state.tolist() == [0, 1]
    both = {"time": ["date", "time"], "time_unit": "hours"}
    assert read_all(newest_first, spec_of(both)).duration.tolist() == [1, 2]
    oldest_first = {name: column[::-1] for name, column in newest_first.items()}
    for source in oldest_first, oldest_first | {"time": [30, 20, 10]}:
        assert read_all(source, spec_of({"state": "state"})).state.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("times", "pattern", "days"),
    [
        ([15012024, 1022024], "%d%m%Y", [17]),
        ([1152024, 2152024], "%m%d%Y", [31]),
        ([112024, 12025], "%m%Y", [61]),
        ([2024.09, 2024.10, 2025.01], "%Y.%m", [30, 92]),
        ([2024366, 2025001], "%Y%j", [1]),
        ([2024061900, 2024062012], "%Y%m%d%H", [1.5]),
    ],
)
def test_a_date_that_passes_for_a_number(saved, times, pattern, days):
    for source in timed(times), saved(timed(times).to_csv(index=False)):
        batch = answered(source, f'time_format = "{pattern}"', {"time_format": pattern}, time="when", time_unit="days")
        assert batch.duration.tolist() == days


@pytest.mark.parametrize(
    ("times", "given", "meant"),
    [
        ([1718755200, 1718841600000], "unix", "unix_ms"),
        ([1718755200000, 1718841600000], "unix", "unix_ms"),
        ([1718755200000, 1718841600], "unix_ms", "unix"),
    ],
)
def test_unix_times_in_another_unit(times, given, meant):
    with pytest.raises(InputError, match=f'time_format = "{meant}"'):
        durations(timed(times), time_format=given)


@pytest.mark.parametrize("pattern", [None, "%Y-%m-%d %H:%M:%S.%f %z", "%Y-%m-%d %H:%M:%S.%n %z"])
def test_an_offset_after_a_space(pattern):
    log = timed(["2024-06-19 00:00:00.1234567 +00:00", "2024-06-19 00:00:00.1234567 -0700"])
    assert durations(log, "hours", time_format=pattern) == [7]


def test_rounded_labels(tmp_path, saved):
    log = pd.DataFrame({"episode": np.array([0, 0, 1, 1]), "state": range(4), "reward": 1})
    (floats := log.assign(episode=log.episode + 1e17)).to_excel(tmp_path / "log.xlsx", index=False)
    singles, cut = log.assign(episode=(log.episode + 1e8).astype("f4")), log.assign(episode=4111111111111110.0)
    for source in floats, singles, cut, tmp_path / "log.xlsx", saved(floats.to_csv(index=False)):
        assert len(answered(source, "rounded it", {"similar_labels": "same"})) == 3
    for exact in log.episode + 10**17, log.episode + 4e15, ["12e45", "12e45", "1e+05", "1e+05"]:
        assert len(read_all(log.assign(episode=exact), spec_of())) == 2


def test_labels_of_bytes(tmp_path, small_chunks):
    labels = [b"\xff" * 16, b"anna", b"\0\t", b"\0\n"] * 3
    pq.write_table(pa.table({"episode": labels, "state": range(12), "reward": [1] * 12}), tmp_path / "log.parquet")
    assert sorted(read_all(tmp_path / "log.parquet", spec_of()).state) == list(range(8))


def test_merged_cells(tmp_path, small_chunks):
    log = pd.DataFrame({"episode": np.repeat(["a", "b"], 10), "n": range(20), "state": range(20), "reward": 1})
    log.set_index(["episode", "n"]).to_excel(path := tmp_path / "log.xlsx")
    batch = answered(path, 'trajectory = "above"', {"blank": {"trajectory": "above"}})
    assert batch.state.tolist() == [*range(9), *range(10, 19)]


@pytest.mark.parametrize("place", [0, 2, 3])
def test_stray_quotes_swallow_no_rows(saved, place):
    log = pd.DataFrame(ENDED | {"reward": [1, 2, 3]})
    log.insert(place, "query", ['"big tv', "sofa", 'screen 27"'])
    path = saved(log.to_csv(index=False, sep="\t", quoting=3), "log.tsv")
    assert answered(path, 'row 2.*quoting = "none"', {"quoting": "none"}).reward.tolist() == [1, 2, 3]


def test_a_note_of_several_lines_is_one_cell(saved):
    path = saved('state,reward,terminated,note\n0,1,1,"Dear all,\nred, green, blue, black"\n1,2,1,x\n')
    assert read_all(path, spec_of()).reward.tolist() == [1, 2]


@pytest.mark.parametrize("note", [r'"say \"hi\", ok"', r'"27\""'])
def test_quotes_escaped_with_a_backslash(saved, note):
    path = saved(f"state,reward,terminated,note\n0,1,1,{note}\n1,2,1,x\n2,3,1,x\n")
    assert answered(path, 'quoting = "backslash"', {"quoting": "backslash"}).reward.tolist() == [1, 2, 3]


def test_a_point_in_an_amount_of_euros(saved):
    path = saved("state,reward,terminated\n0,1.250 €,1\n1,20 €,1\n")
    assert answered(path, 'decimal = ","', {"decimal": ","}).reward.tolist() == [1250, 20]


@pytest.mark.parametrize("piece", [1, 13, 2**20])
@pytest.mark.parametrize("results", [(0, 0), ("", ""), (0, 6)])
def test_formulas_count_only_once_calculated(tmp_path, monkeypatch, results, piece):
    monkeypatch.setattr(workbook, "_PIECE_BYTES", piece)
    with xlsxwriter.Workbook(path := tmp_path / "log.xlsx") as book:
        book.add_worksheet().write("A1", "Notes")
        (sheet := book.add_worksheet()).write_row("C2", ["state", "terminated", "spare", "reward"])
        for row, result in enumerate(results):
            sheet.write_row(2 + row, 2, [row, 1, "=1+1"])
            sheet.write_formula(2 + row, 5, f"={row}*6", None, result)
    if any(results):
        assert read_all(path, spec_of()).reward.tolist() == [0, 6]
    else:
        with pytest.raises(InputError, match=r"row 3, column reward: .*never calculated"):
            read_all(path, spec_of())


@pytest.mark.parametrize("header", [False, ["state", "terminated", "Reward ($)"]])
def test_a_sheet_that_continues_the_log(tmp_path, header):
    log = pd.DataFrame(ENDED | {"reward": [6, 8, 10]})
    with pd.ExcelWriter(path := tmp_path / "log.xlsx") as book:
        log[:1].to_excel(book, sheet_name="One", index=False)
        pd.DataFrame({"plan": ["a"], "price": [1], "seats": [2]}).to_excel(book, sheet_name="Prices", index=False)
        log[1:].to_excel(book, sheet_name="Two", index=False, header=header)
    assert answered(path, "Two may continue One", {"table": "One"}).reward.tolist() == [6]


def test_environments_on_the_first_axis(small_chunks):
    states = np.arange(60).reshape(2, 30)
    log = {"observations": states, "rewards": np.ones((2, 30)), "dones": 0 * states, "timeouts": 0 * states}
    lanes = by_lane(answered(log, "environments = 2 or environments = 30", {"environments": 2}))
    assert [[step[2] for step in lane] for lane in lanes.values()] == states[:, 1:].tolist()
    many_environments = log | {"observations": states.reshape(30, 2).T}
    assert read_all(many_environments, spec_of()).next_state.tolist() == list(range(1, 60, 2))


@pytest.mark.parametrize(
    ("full", "stores_next", "expected"),
    [(False, True, range(9)), (True, True, [*range(9, 20), *range(9)]), (True, False, [*range(10, 20), *range(8)])],
)
def test_a_buffer_says_how_far_it_is_filled(tmp_path, small_chunks, full, stores_next, expected):
    states = np.arange(20)[:, None]
    log = {"observations": states, "rewards": 1 + 0 * states, "dones": 0 * states, "timeouts": 0 * states}
    np.savez(
        tmp_path / "log.npz", pos=9, full=full, **log, **({"next_observations": states + 1} if stores_next else {})
    )
    assert read_all(tmp_path / "log.npz", spec_of()).state.tolist() == list(expected)
    log |= {"next_observations": states + 1} if stores_next else {}
    only_pos = {name: array * (full | (states < 9)) for name, array in log.items()} | {"pos": 9}
    assert read_all(only_pos, spec_of()).state.tolist() == list(expected)


@pytest.mark.parametrize("flags", [["terminals"], ["terminated", "truncated"], ["Done", "timeouts"], []])
def test_a_position_counts_whatever_the_flags_are_named(flags):
    log = {"observations": [6, 7, 2, 3, 4, 5], "rewards": np.ones(6)} | dict.fromkeys(flags, np.zeros(6, bool))
    assert read_all(log | {"pos": 2, "full": True}, spec_of()).state.tolist() == [2, 3, 4, 5, 6]
    assert read_all(log | {"pos": 2, "full": False}, spec_of()).state.tolist() == [6]


def test_parts_that_databricks_has_withdrawn(tmp_path, saved):
    parts = [saved(f"state,reward,terminated\n0,{n},1\n", f"day=1/part-0-tid-{n}-c000.csv") for n in (1, 2, 3)]
    saved(json.dumps({"added": [parts[1].name], "removed": [parts[0].name]}), "day=1/_committed_2")
    for write in 2, 3:
        saved("", f"day=1/_started_{write}")
    assert read_all(tmp_path, spec_of()).reward.tolist() == [2]
    with pytest.raises(InputError, match="name its folder"):
        read_all(parts, spec_of())


def test_hours_are_not_taken_for_unix_times():
    with pytest.raises(InputError, match="%Y%m%d%H"):
        durations(timed([2024061900, 2024062000]), time_format="unix")


def test_series_in_different_orders():
    columns = {name: pd.Series(column) for name, column in ENDED.items()} | {"reward": pd.Series([1, 2, 3])[::-1]}
    with pytest.raises(InputError, match="column reward: its index is in another order"):
        read_all(columns, spec_of())
    assert read_all(pd.DataFrame(columns), spec_of()).reward.tolist() == [1, 2, 3]


def test_a_space_of_no_width_is_padding():
    assert len(read_all({"episode": ["7", "7\u200b"], "state": [0, 1], "reward": [1, 1]}, spec_of())) == 1


def test_endings_in_a_discount_and_time_limits_among_terminals():
    log = {"state": [0, 1, 2], "next_state": [1, 2, 3], "reward": [1] * 3}
    with pytest.raises(InputError, match="row 1, column discount: it may mark endings"):
        read_all(log | {"discount": [0.99, 0, 0.99]}, spec_of())
    log |= {"terminal": [0, 1, 1], "TimeLimit.truncated": [0, 0, 1]}
    batch = answered(log, 'done = "terminal"', {"done": "terminal", "truncated": "TimeLimit.truncated"})
    assert (batch.terminated.tolist(), batch.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


def replay(states, reached, padding=0):
    """A buffer with one environment, in which only a move is rewarded."""
    log = {"observations": states, "next_observations": reached, "rewards": np.not_equal(states, reached) * 1.0}
    log |= dict.fromkeys(["dones", "timeouts"], np.zeros(len(states)))
    return {name: np.pad(column, (0, padding))[:, None] for name, column in log.items()}


@pytest.mark.parametrize("padding", [1, 3, 12])
@pytest.mark.parametrize("keys", [{}, {"environments": 1}])
def test_a_little_padding_in_a_buffer_with_no_position(tmp_path, small_chunks, padding, keys):
    log = replay([0, 0, 0, 0, 1], [0, 0, 0, 1, 2], padding)
    np.savez(tmp_path / "log.npz", **log, infos=np.full(5 + padding, None))
    for source in tmp_path / "log.npz", {name: array[:, 0] for name, array in log.items()}:
        batch = answered(source, "steps from 5 on are all zeros", {"padding": "skip"}, **keys)
        assert batch.next_state.tolist() == [0, 0, 0, 1, 2]
        assert len(read_all(source, spec_of({"padding": "real"}))) == 5 + padding


def test_last_steps_of_zeros_that_are_like_earlier_ones_are_real():
    path = [0, 0, 0, 1, 0, 0, 0]
    assert read_all(replay(path[:-1], path[1:]), spec_of()).next_state.tolist() == path[1:]
    assert len(answered(replay(path[:-1], path[1:], 7), "all zeros", {"padding": "real"})) == 13
    assert read_all({"state": [2, 1, 0], "reward": [1, 1, 0], "terminated": [0] * 3}, spec_of()).state.tolist() == [
        2,
        1,
    ]


@pytest.mark.parametrize(
    ("times", "keys"),
    [
        *((["2024-01-01", day, "2024-01-03"], {}) for day in ("1970-01-01", "1969-12-31", "0001-01-01", "9999-12-31")),
        (np.array(["2024-01-01", "1900-01-01", "2024-01-03"], "M8[s]"), {}),
        ([1718755200, 0, 1718928000], {"time_format": "unix"}),
        ([45000, 0, 45002], {}),
    ],
)
def test_a_placeholder_for_an_unknown_date(times, keys):
    keys = {"time": "when", "time_unit": "days"} | keys
    batch = answered(timed(times), "row 1, column when: .*unknown one", {"placeholder_dates": "skip"}, **keys)
    assert (batch.state.tolist(), batch.next_state.tolist(), batch.duration.tolist()) == ([0], [2], [2])
    assert len(read_all(timed(times), spec_of(keys | {"placeholder_dates": "real"}))) == 2


def test_real_dates_around_1970(small_chunks):
    assert durations(timed([f"{year}-01-01" for year in range(1900, 2021, 10)]), "years") == [10] * 12
    assert durations(timed(pd.to_datetime([0, 1, 3], unit="D"))) == [1, 2]
    assert durations(timed([0, 40_000, 80_000])) == [40_000] * 2


@pytest.mark.parametrize("plain_rows", [1, 7])
def test_times_of_which_only_some_have_an_offset(small_chunks, plain_rows):
    log = timed([f"2024-06-19 0{hour}:00:00" for hour in range(plain_rows)] + ["2024-06-19 12:00:00+02:00"])
    batch = answered(log, "only some times have a zone", {"time_zones": {"local": 2}}, time="when", time_unit="hours")
    assert batch.duration.sum() == 12


def test_a_bad_cell_among_offsets_is_not_taken_for_a_local_time():
    with pytest.raises(InputError, match=r"row 1, column when: expected a date .*got 'soon'"):
        durations(timed(["2024-06-19T00:00:00Z", "soon", "2024-06-20T00:00:00Z"]))


def in_parts(saved, names, time=lambda state: ""):
    """One episode through states 0, 1, 2 and so on, two rows a file."""
    rows = [f"7,{state},1,{state == 2 * len(names) - 1},{time(state)}\n" for state in range(2 * len(names))]
    header = "episode,state,reward,terminated,when\n"
    return [saved(header + "".join(rows[2 * n : 2 * n + 2]), name) for n, name in enumerate(names)]


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (["log.10.csv", "log.2.csv", "log.1.csv", "log.csv"], "descending"),
        (["log.csv.2", "log.csv.1"], "descending"),
        (["log.csv", "log.1.csv", "log.2.csv"], "ascending"),
        (["log-1.csv", "log.csv"], "descending"),
        (["jan.csv", "feb.csv"], "descending"),
        (["31-01-2024.csv", "01-02-2024.csv"], "descending"),
    ],
)
def test_files_whose_names_give_no_order(tmp_path, saved, names, order):
    paths, states = in_parts(saved, names), list(range(2 * len(names)))
    for source in tmp_path, sorted(paths):
        assert answered(source, "is older, and a trajectory", {"file_order": order}).state.tolist() == states
    assert read_all(paths, spec_of({"file_order": "listed"})).state.tolist() == states
    in_parts(saved, names, time=lambda state: f"2024-01-1{state}")
    assert read_all(tmp_path, spec_of({"time": "when"})).state.tolist() == states
    in_parts(saved, names, time=lambda state: f"2024-01-1{(state + 1) // 2}")
    assert answered(tmp_path, "is older", {"file_order": order}, time="when").state.tolist() == states


@pytest.mark.parametrize("names", [["part-2.csv", "part-10.csv"], ["2023-12-31.csv", "2024-01-01.csv"], ["a", "b"]])
def test_files_whose_names_count(tmp_path, saved, names):
    paths = in_parts(saved, names)
    for source in tmp_path, paths, sorted(paths):
        assert read_all(source, spec_of()).state.tolist() == [0, 1, 2, 3]


def test_the_order_of_files_is_questioned_only_where_it_is_unknown_and_matters(tmp_path, saved):
    assert read_all(in_parts(saved, ["jan.csv", "feb.csv"]), spec_of()).state.tolist() == [0, 1, 2, 3]
    jumbled = in_parts(saved, ["2.csv", "3.csv", "1.csv"])
    assert answered(jumbled, "is older", {"file_order": "listed"}).state.tolist() == list(range(6))
    whole = [saved("episode,state,reward,terminated\n0,0,1,0\n0,1,1,1\n", name) for name in ("log.1.csv", "log.csv")]
    assert len(read_all(whole, spec_of())) == 4
    model = {"gamma": 0.9, "half_life": 10, "features": {"kind": "tabular"}}
    with pytest.raises(InputError, match="is older, and half_life"):
        read_all(whole, spec_of(states=2, models={"m": model}))


@pytest.mark.parametrize("labels", [("1000", "001000"), ("001000", "1000"), ("01000", "001000"), (1000, "001000")])
@pytest.mark.parametrize("rows", [2, 7])
def test_labels_that_differ_in_leading_zeros(saved, small_chunks, labels, rows):
    log = [{"episode": label, "state": 0, "reward": 1} for label in labels for _ in range(rows)]
    for source in pd.DataFrame(log), saved("\n".join(map(json.dumps, log)), "log.jsonl"):
        assert len(answered(source, "may be one trajectory or two", {"similar_labels": "same"})) == 2 * rows - 1
        assert len(read_all(source, spec_of({"similar_labels": "different"}))) == 2 * rows - 2
    assert len(read_all(pd.DataFrame(log).replace({labels[0]: "1001"}), spec_of())) == 2 * rows - 2


def test_a_flag_that_is_first_written_far_down(saved, monkeypatch):
    monkeypatch.setattr(records, "_SAMPLE_RECORDS", 3)
    flags = [{}, {"terminated": True}, {}, {}, {"truncated": True}, {}, {}]
    path = saved("\n".join(json.dumps({"state": n, "reward": 1} | flag) for n, flag in enumerate(flags)), "log.jsonl")
    assert read_all(path, spec_of()).state.tolist() == [0, 1, 2, 3, 5]


def ring(position, environments=2, ends=(4,)):
    """A buffer of twelve steps, whose oldest is at `position`. An episode ends at each of `ends`."""
    states = 1 + np.arange(12)[:, None] + 100 * np.arange(environments)
    dones = np.isin(states % 100, ends)
    log = {"observations": states, "next_observations": np.where(dones, 999, states + 1), "rewards": states * 1.0}
    return {
        name: np.roll(array, position, 0) for name, array in (log | {"dones": dones, "timeouts": dones & False}).items()
    }


FORGETTING = {"m": {"gamma": 0.5, "half_life": 5, "features": {"kind": "tabular"}}}


@pytest.mark.parametrize("position", [0, 1, 7, 8, 11])
def test_a_buffer_that_has_wrapped_round_and_has_no_position(tmp_path, small_chunks, position):
    np.savez(tmp_path / "log.npz", **ring(position))
    assert read_all(tmp_path / "log.npz", spec_of()).state.tolist() == ring(0)["observations"].ravel().tolist()
    flat = {name: array[:, 0] for name, array in ring(position).items()}
    if position != 8:  # where the last step of the file ends an episode
        assert read_all(flat, spec_of()).state.tolist() == list(range(1, 13))
    assert read_all(flat | {"pos": position}, spec_of()).state.tolist() == list(range(1, 13))


def test_a_buffer_whose_states_do_not_show_where_it_has_wrapped():
    log = {name: array for name, array in ring(5).items() if name != "next_observations"}
    assert len(answered(log, "may have wrapped round.*save `pos`", {"time_order": "sort"})) == 22
    assert len(read_all({name: np.roll(array, -5, 0) for name, array in log.items()}, spec_of())) == 22
    log = ring(5, ends=(4, 12))  # the newest step ends an episode, so only forgetting depends on the order
    assert len(read_all(log, spec_of())) == 24
    with pytest.raises(InputError, match="may have wrapped round"):
        read_all(log, spec_of(states=1000, models=FORGETTING))
    assert len(read_all(ring(0), spec_of(states=1000, models=FORGETTING))) == 24


def padded_episodes(stores_next):
    """Each ends after 2 to 4 steps, and has zeros up to the eighth."""
    episode, step = np.divmod(np.arange(48), 8)
    real = step <= 1 + episode % 3
    log = {"episode": episode, "state": (1 + step) * real, "reward": 1.0 * real, "terminated": step == 1 + episode % 3}
    return pd.DataFrame(log | ({"next_state": (2 + step) * real} if stores_next else {}))


@pytest.mark.parametrize(
    "log",
    [
        padded_episodes(False),
        padded_episodes(True).drop(columns="episode"),
        padded_episodes(True).iloc[np.arange(48).reshape(6, 8).T.ravel()],
        pd.DataFrame({name: array[:, 0] for name, array in replay([0, 1, 2], [1, 2, 3], 9).items()}),
        replay([0, 1, 2], [1, 2, 3], 9) | {"not_dones": np.ones((12, 1))},
        {"state": np.pad([3, 2, 1], (0, 40)), "reward": np.pad([1, 1, 1], (0, 40))},
    ],
    ids=["episodes", "unlabelled episodes", "interleaved", "a frame", "one array of ones", "no flags"],
)
def test_rows_of_zeros_that_nothing_follows(monkeypatch, log):
    monkeypatch.setattr("tdstream.files.sources.table._CHUNK_ROWS", 19)
    assert len(answered(log, "zero.*may be padding", {"padding": "real"})) > 10


def test_rows_of_zeros_that_are_a_state():
    absorbed = {"episode": np.arange(60) // 20, "state": np.tile(np.pad([2, 1], (0, 18)), 3), "reward": [0] * 60}
    assert len(read_all(absorbed, spec_of())) == 57
    waits = np.tile([0, 0, 0, 0, 1], 30)[:-1]  # each episode starts with a wait in state 0
    assert len(read_all(pd.DataFrame({"state": waits, "reward": waits, "terminated": waits}), spec_of())) == 148


def on_the_clock(start, zone, every="30min", rows=12):
    return pd.date_range(start, periods=rows, freq=every, tz=zone).tz_localize(None)


@pytest.mark.parametrize("spelled", [lambda times: times, lambda times: times.strftime("%d %b %Y %H:%M")])
@pytest.mark.parametrize(
    "times",
    [
        on_the_clock("2024-03-10", "America/New_York"),
        on_the_clock("2024-03-31 01:30", "Europe/Berlin", "h", 2),
        on_the_clock("2024-10-27", "Europe/London", "h"),
        on_the_clock("2024-11-03 01:40", None, "-30min", 2).insert(0, pd.Timestamp("2024-11-01")),
        on_the_clock("2023-06-01", "Australia/Sydney", "h", 9000),
        on_the_clock("2024-04-25 22:00", "Africa/Cairo"),
        on_the_clock("2024-03-09 22:00", "America/Havana"),
        on_the_clock("2024-03-23 22:00", "America/Asuncion", "h"),
    ],
)
def test_local_times_across_a_change_of_the_clocks(times, spelled):
    keys = {"time": "when", "time_unit": "hours"}
    log = timed(spelled(times)).assign(state=0)
    assert len(answered(log, "column when: .*daylight", {"time_zones": {"LOCAL": 0}}, **keys)) == len(times) - 1


@pytest.mark.parametrize(
    "columns",
    [
        lambda times: {"when": times},
        lambda times: {"when": times.astype(str)},
        lambda times: {"when": times.strftime("%d %b %Y %H:%M")},
        lambda times: {"when": [*times[:2].astype(str), "2024-10-27T11:00Z"]},
        lambda times: {"when": times.tz_localize("Europe/Berlin").tz_convert("Asia/Tokyo")},
        lambda times: {"when": times.date, "hour": times.strftime("%H:%M")},
    ],
)
def test_local_times_in_a_named_zone(columns):
    log = columns(pd.to_datetime(["2024-03-30 12:00", "2024-03-31 12:00", "2024-10-27 12:00"]))
    keys = {"time": [*log] if len(log) > 1 else "when", "time_unit": "hours", "time_zones": {"LOCAL": "Europe/Berlin"}}
    batch = read_all(pd.DataFrame(log | {"state": 0, "reward": 1}), spec_of(keys))
    assert batch.duration.tolist() == [23, 210 * 24 + 1]


@pytest.mark.parametrize(("day", "problem"), [("2024-03-31", "never came"), ("2024-10-27", "came twice")])
def test_a_time_that_its_zone_skipped_or_repeated(day, problem):
    with pytest.raises(InputError, match=f"row 1, column when: in Europe/Berlin, {day}T02:30:00 {problem}"):
        durations(timed([f"{day} 01:30", f"{day} 02:30"]), time_zones={"LOCAL": "Europe/Berlin"})


def test_spreadsheet_dates_in_a_named_zone():
    keys = {"time": "when", "time_unit": "days", "time_zones": {"LOCAL": "Europe/Berlin"}}
    batch = answered(timed([45_381.5, 45_382.5]), "must be a date", {"time_format": "spreadsheet"}, **keys)
    assert batch.duration.tolist() == [23 / 24]


@pytest.mark.parametrize("zones", [{"LOCAL": "Europe/Bonn"}, {"LOCAL": 25}, {"CST": "America/Chicago"}])
def test_a_zone_that_cannot_be_used(zones):
    with pytest.raises(SpecError, match="time_zones"):
        durations(timed(["2024-01-01", "2024-01-02"]), time_zones=zones)


def test_an_outage_in_an_hour_that_a_zone_skipped_in_only_one_of_the_years():
    times = on_the_clock("2023-01-01", "UTC", "h", 17_000).drop(pd.Timestamp("2024-04-26"))
    assert max(durations(timed(times).assign(state=0), "hours")) == 2


def test_times_that_float32_has_rounded():
    log = timed(1.7e9 + 37 * np.arange(9))
    assert set(durations(log, "seconds", time_format="unix")) == {37}
    for keys in {}, {"time_unit": "seconds", "time_format": "unix"}:
        with pytest.raises(InputError, match=r"row 0, column when: .*float32.* multiples of 128"):
            read_all(log.astype({"when": "f4"}), spec_of({"time": "when"} | keys))
    with pytest.raises(InputError, match=r"row 1, column when: .*float32"):
        durations(timed(np.float32([45_000, 45_000.01])), time_format="spreadsheet")
    assert set(durations(timed(np.float32([0.5, 2, 3.5])))) == {1.5}


def test_the_repeated_hour_is_not_sorted():
    log = timed(on_the_clock("2024-11-03", "America/New_York", "20min"))
    with pytest.raises(InputError, match=r"2024-11-03 01:00.*daylight"):
        read_all(log, spec_of({"time": "when"}))


def test_times_that_show_no_change_of_the_clocks():
    steady = on_the_clock("2024-01-01", "UTC", "h", 9000)
    zoned = pd.date_range("2024-03-10", periods=9, freq="h", tz="America/New_York")
    for times in steady, zoned, zoned.astype(str):
        assert set(durations(timed(times).assign(state=0), "hours")) == {1}
    assert max(durations(timed(steady.delete(2000)).assign(state=0), "hours")) == 2
    random = np.random.default_rng(0)
    for rows in 100, 3000, 20_000, 100_000:
        times = steady[0] + pd.to_timedelta(np.sort(random.integers(9000 * 3600, size=rows)), "s")
        assert len(durations(timed(times).assign(state=0))) == rows - 1


def test_flagged_cuts_are_questioned_whatever_ends_the_last_rows():
    random = np.random.default_rng(0)
    cut = random.random(600) < 0.1
    log = {"episode": np.arange(600) // 20, "state": np.ones(600), "truncated": cut}
    ends = spec_of({"last_row": "terminated"})
    with pytest.raises(InputError, match=r"unlike the rest.*truncated = false"):
        read_all(log | {"reward": 1 + 50 * cut}, ends)
    with pytest.raises(InputError, match=r"overstates the chance of ending.*truncated = false"):
        read_all(log | {"reward": np.ones(600)}, ends)
    assert len(read_all(log | {"reward": np.where(cut, np.nan, 1)}, ends)) == 600 - cut.sum()
    keys = {"time": "day", "time_unit": "days", "silence": {"every": 5, "states": [0]}}
    with pytest.raises(InputError, match="unlike the rest"):
        read_all(log | {"reward": 1 + 50 * cut, "day": np.arange(600) % 20}, spec_of(keys))
