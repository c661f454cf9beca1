"""Rows become the right transitions, in whatever order they come and wherever chunks end."""

from itertools import accumulate

import numpy as np
import pandas as pd
import pytest

from tdstream.errors import InputError, SpecError
from tdstream.files import order, spill
from tdstream.files.episodes import ends_of
from tdstream.files.rows import evenly, join, successors
from tests.files.helpers import by_lane, expected_by_lane, read_all, spec_of, steps

TIMED = {"trajectory": "lane", "time": "time", "time_unit": "days"}


def random_records(random, arrangement):
    records = [
        {
            "lane": lane,
            "time": int(time),
            "state": int(random.integers(5)),
            "reward": float(random.integers(3)),
            "terminated": random.random() < 0.1,
            "truncated": random.random() < 0.1,
            "start": random.random() < 0.1,
        }
        for lane in random.permutation(8).tolist()
        for time in 1 + np.cumsum(random.choice([0, 1, 4, 11], random.integers(1, 15)))
    ]
    if arrangement == "grouped":
        return records
    if arrangement == "shuffled":
        return [records[place] for place in random.permutation(len(records))]
    return sorted(records, key=lambda record: record["time"])


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("arrangement", ["grouped", "interleaved", "too many lanes", "shuffled"])
def test_any_log_matches_the_slow_reading(small_chunks, monkeypatch, arrangement, seed):
    if arrangement == "too many lanes":
        monkeypatch.setattr(order, "DEFAULT_LANES", 2)
    records = random_records(np.random.default_rng(seed), arrangement)
    silence = {"every": 4, "states": [5, 6], "until": 40} if seed % 2 else None
    batch = read_all(pd.DataFrame(records), spec_of(TIMED | {"start": "start", "silence": silence}))
    assert by_lane(batch) == expected_by_lane(records, silence)


def test_no_next_state_comes_from_the_next_episode():
    log = {"state": [0, 1, 2, 100, 101], "reward": [1] * 5, "truncated": [0, 0, 1, 0, 0]}
    assert steps(read_all(log, spec_of())) == [(0, 1, 1, ""), (1, 1, 2, "cut"), (100, 1, 101, "cut")]


def test_repeated_rows_and_zero_gaps_are_kept_in_file_order():
    log = {"lane": ["a"] * 5, "time": [2, 2, 2, 9, 1], "state": [3, 1, 1, 4, 0], "reward": [7, 5, 5, 0, 1]}
    assert steps(read_all(log, spec_of(TIMED))) == [
        (0, 1, 3, "", 1),
        (3, 7, 1, "", 0),
        (1, 5, 1, "", 0),
        (1, 5, 4, "cut", 7),
    ]


def test_a_clock_that_restarts_with_each_episode_sorts_nothing():
    log = {"time": [0, 1, 0, 1], "state": [0, 1, 2, 3], "reward": [1] * 4, "terminated": [0, 1, 0, 1]}
    assert [step[2] for step in steps(read_all(log, spec_of()))] == [1, None, 3, None]


def test_several_columns_can_name_a_trajectory():
    log = {"run": ["a", "b", "a", "a", "b", "a"], "n": [1, 1, 2, 1, 1, 2], "state": range(6), "reward": [0] * 6}
    assert [step[:3:2] for step in steps(read_all(log, spec_of({"trajectory": ["run", "n"]})))] == [
        (0, 3),
        (1, 4),
        (2, 5),
    ]


def test_a_numbered_trajectory_stays_one_when_text_labels_appear(small_chunks):
    log = {"trajectory": ["7"] * 10 + ["x"] + [" 7"] * 10, "state": range(21), "reward": [0] * 21}
    assert [len(lane) for lane in by_lane(read_all(log, spec_of())).values()] == [19]


def test_given_next_states_take_only_their_durations_from_time():
    log = {"t": [0, 90, 120], "state": [0, 1, 2], "next_state": [5, 6, 7], "reward": [1, 1, 1]}
    batch = read_all(log, spec_of({"time": "t", "time_unit": "minute", "time_format": "unix"}))
    assert steps(batch) == [(0, 1, 5, "", 1.5), (1, 1, 6, "cut", 0.5)]


def endings(log, **columns):
    rows = range(len(next(iter(log.values()))))
    batch = read_all(log | {"state": rows, "next_state": rows, "reward": rows}, spec_of(columns))
    return {step[0]: step[3] for step in steps(batch) if step[3]}


def test_a_time_limit_tells_terminations_from_truncations(small_chunks):
    starts = np.isin(np.arange(25), [0, 10, 13, 23])
    assert endings({"episode_starts": starts}) == {9: "cut", 12: "cut", 22: "cut", 24: "cut"}
    expected = {9: "cut", 12: "end", 22: "cut", 24: "cut"}  # the log ends before the last episode does
    assert endings({"episode_starts": starts}, time_limit=10) == expected
    assert endings({"done": np.isin(np.arange(25), [9, 12, 22])}, terminated="done", time_limit=10) == expected
    assert endings({"episode": np.cumsum(starts)}, time_limit=10) == expected | {24: "end"}
    with pytest.raises(InputError, match="row 9: this episode is longer than the time_limit"):
        endings({"episode_starts": starts}, time_limit=9)


def test_a_time_limit_counts_each_lane_apart(small_chunks):
    log = {"trajectory": [0, 1] * 12, "episode_starts": np.isin(np.arange(24), [0, 1, 7, 20])}
    assert endings(log, time_limit=10) == {5: "end", 18: "cut", 22: "cut", 23: "cut"}


def test_a_model_that_forgets_gets_the_oldest_rows_first(small_chunks):
    log = {
        "lane": np.repeat([0, 1, 2], 10),
        "time": np.tile(range(10), 3),
        "reward": np.tile(range(10), 3),
        "state": [0] * 30,
    }
    models = {"recent": {"gamma": 0.5, "half_life": 5, "features": {"kind": "tabular"}}}
    assert read_all(log, spec_of(TIMED, states=1, models=models)).reward.tolist() == np.repeat(range(9), 3).tolist()


def test_a_log_with_no_states_counts_its_rows(small_chunks):
    log = {"trajectory": [0, 1] * 8, "reward": [1] * 16, "terminated": np.arange(16) == 8}
    lanes = by_lane(
        read_all(log, spec_of({"state_by_count": ["new", "back", "regular"]}, states=["new", "back", "regular"]))
    )
    assert [[step[0] for step in lane] for lane in lanes.values()] == [[0, 1, 2, 2, 2, 0, 1], [0, 1, 2, 2, 2, 2, 2]]


def test_silence_runs_to_a_date_or_to_the_end_of_the_log():
    log = {"lane": ["a", "b"], "time": [19970101, 19970125], "state": ["buys"] * 2, "reward": [5, 7]}
    for until, last in (None, [(1, 0, 1, "cut", 10)]), ("1997-01-31", [(1, 0, 1, "", 10), (1, 0, 1, "cut", 10)]):
        silence = {"every": 10, "states": ["idle"], "until": until}
        assert steps(read_all(log, spec_of(TIMED | {"silence": silence}, states=["buys", "idle"]))) == [
            (0, 5, 1, "", 10),
            *last,
        ]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"states": [1000]}, SpecError, "columns.silence.states"),
        ({"until": "soon"}, SpecError, "columns.silence.until"),
        ({"until": 1e9}, InputError, "row 1: over 100,000 steps of silence"),
    ],
)
def test_mistaken_silence(changes, error, message):
    log = {"lane": [0, 0], "time": [1, 2], "state": [0, 0], "reward": [0, 0]}
    with pytest.raises(error, match=message):
        read_all(log, spec_of(TIMED | {"silence": {"every": 1, "states": [1]} | changes}))


@pytest.mark.parametrize("size", [1, 3, 50])
def test_steps_are_counted_across_chunks(size):
    stops = np.random.default_rng(size).random(200) < 0.15
    expected = list(accumulate(stops[:-1], lambda step, stopped: 1 if stopped else step + 1, initial=1))
    chunks = evenly([{"terminated": stops, "truncated": np.zeros(200, bool)}], size)
    lengths = np.concatenate([ends["step"] for _, _, ends in ends_of(chunks, counting=True, interleaved=False)])
    assert lengths.tolist() == np.array(expected)[stops].tolist()


@pytest.mark.parametrize("run", [1, 2, 5])
@pytest.mark.parametrize("lanes", [1, 3, 40])
def test_successors_in_short_runs_and_long(lanes, run):
    listed = np.random.default_rng(0).integers(lanes, size=30).repeat(run).tolist()
    expected = [listed.index(lane, row + 1) if lane in listed[row + 1 :] else -1 for row, lane in enumerate(listed)]
    assert successors(np.array(listed)).tolist() == expected


@pytest.mark.parametrize("spread", [1, 2**30, 2**58, 2**61])
def test_successors_among_labels_of_any_size(spread):
    listed = [(lane - 4) * spread for lane in np.random.default_rng(0).integers(8, size=60).tolist()]
    expected = [listed.index(lane, row + 1) if lane in listed[row + 1 :] else -1 for row, lane in enumerate(listed)]
    assert successors(np.array(listed)).tolist() == expected


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("room", [0, 2**20], ids=["on disk", "in memory"])
def test_a_sort_is_the_same_wherever_it_is_done(monkeypatch, room, reverse):
    monkeypatch.setattr(spill, "_SORTED_BYTES", room)
    random = np.random.default_rng(0)
    lanes, times = random.choice([-(2**63), -1, 0, 2**63 - 1], 500), random.choice([-1.5, -0.0, 0.0, 1e18], 500)
    rows = {"trajectory": lanes, "time": times, "row": np.arange(500), "state": random.random((500, 2), np.float32)}
    expected = sorted(range(500), key=lambda row: (lanes[row], times[row], -row if reverse else row))
    ordered = join(list(spill.sort(evenly([rows], 70), ["trajectory", "time"], reverse)))
    for role, column in rows.items():
        np.testing.assert_array_equal(ordered[role], column[expected], strict=True)
